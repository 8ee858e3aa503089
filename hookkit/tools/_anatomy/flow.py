"""Recording which tensor was computed from which, and in which module's call. No tensor is kept."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from hookkit._torch.tables import has_forward
from hookkit._torch.tensors import base_of
from hookkit._tree.walk import leaves, leaves_under
from hookkit._types import Args, Kwargs
from hookkit.tools._inside.following import attach_inside
from hookkit.tools._inside.notes import TensorNotes
from hookkit.tools._runtime.requests import Request
from hookkit.tools._runtime.tool import Call, Tap, Tool

_ALWAYS_WEIGHTED = re.compile(r"linear|bilinear|conv.*|lstm.*|gru.*|rnn.*")
_PRODUCT = re.compile(r".*(mm|matmul|einsum|tensordot).*")
# These read only the shape, dtype or device of their last tensor.
_LIKE_ANOTHER = re.compile(r"to|.*_as|new_.*|(zeros|ones|full|rand|randn)_like")
_LINEAR = re.compile(
    r"view.*|reshape.*|.*flatten|.*squeeze|transpose|permute|contiguous|clone|to|type.*|float"
    r"|.*dropout.*|add|getitem|split|chunk"
)
_MAY_DO_NOTHING = "contiguous", "to", "float", "type", "type_as", "dropout", "flatten"


@dataclass(eq=False)
class Value:
    """One tensor as it is between two writes. A write in place makes a new `Value`."""

    number: int
    """Its place in `Flow.values`, which is later than that of each parent."""
    shape: tuple[int, ...]
    is_float: bool
    operation: str = ""
    parents: Sequence[Value] = ()
    is_weight: bool = False
    """Whether it is a parameter or a buffer, or was computed from those alone."""
    is_projection: bool = False
    """Whether it is a product with a matrix of weights, as a `Linear` or a convolution gives."""
    is_product: bool = False
    """Whether it is a product of matrices, with or without weights."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class FlowCall:
    """One call of a module. The values that it computed are `Flow.values[start:end]`."""

    name: str
    module: nn.Module
    start: int
    inputs: list[Value]
    end: int = 0
    outputs: dict[str, Value] = field(default_factory=dict)
    """The floating-point tensors that it returned, by path."""
    children: list[FlowCall] = field(default_factory=list)
    attends: bool = False
    """Whether it has `attention.*` paths."""

    def holds(self, value: Value) -> bool:
        """Whether the value was computed during this call, by the module or by a child."""
        return self.start <= value.number < self.end

    def with_descendants(self) -> list[FlowCall]:
        calls = [self]
        for call in calls:
            calls += call.children
        return sorted(calls, key=lambda call: call.start)


class Flow:
    """The record of one call of a model: all values in the order of their making, and the calls."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.calls: list[FlowCall] = []
        """The outermost calls. The others are among their descendants."""

    def inside(self, call: FlowCall) -> list[Value]:
        return self.values[call.start : call.end]

    def after(
        self, seeds: Iterable[Value], end: int, through: Callable[[Value], bool] = lambda _: True
    ) -> set[Value]:
        """`seeds` and the values before number `end` that were computed from them.

        The search goes on only through values for which `through` is true.
        """
        reached = set(seeds)
        for value in self.values[min((each.number for each in reached), default=end) : end]:
            if not reached.isdisjoint(value.parents) and through(value):
                reached.add(value)
        return reached


def before(seeds: Iterable[Value], among: Callable[[Value], bool]) -> set[Value]:
    """`seeds` and the values that they were computed from, through values that `among` accepts."""
    reached = set(seeds)
    waiting = [*reached]
    for value in waiting:
        new = [parent for parent in value.parents if parent not in reached and among(parent)]
        reached.update(new)
        waiting += new
    return reached


def is_second_layer(value: Value, own: set[Value], passes: Callable[[Value], bool]) -> bool:
    """Whether a projection comes after another of `own`, with something nonlinear between them."""
    waiting, seen = [(parent, False) for parent in value.parents], set()
    for each, is_nonlinear in waiting:
        if each in own:
            if is_nonlinear:
                return True
        elif passes(each) and each.is_float and (each, is_nonlinear) not in seen:
            seen.add((each, is_nonlinear))
            is_nonlinear = is_nonlinear or not _LINEAR.fullmatch(each.operation)
            waiting += [(p, is_nonlinear) for p in each.parents]
    return False


class Recorder(Tool[None]):
    """Fills a `Flow` from the operations that every module runs on this thread."""

    name = "anatomy"

    def __init__(self, model: nn.Module) -> None:
        self.flow, self._model, self._thread = Flow(), model, threading.get_ident()
        self._known: TensorNotes[Value] = TensorNotes()
        self._buffers = {id(buffer) for buffer in model.buffers()}
        self._open: list[FlowCall] = []
        self._latest: Value | None = None
        """The latest result that is no weight."""

    def taps(self) -> Iterator[Tap]:
        for name, module in self._model.named_modules():
            if has_forward(module) and not isinstance(module, ScriptModule):
                yield Tap(name, module, inside=attach_inside)

    def requests(self, module_call: Call[None]) -> list[Request]:
        if threading.get_ident() != self._thread:
            return []
        call = FlowCall(module_call.name, module_call.module, 0, [])
        request = Request.for_everything(self._on_operation, partial(self._on_part, call))
        request.on_inputs = partial(self._begin, call)
        request.on_output = partial(self._end, call)
        request.sees_kernels = True
        return [request]

    def _begin(self, call: FlowCall, args: Args, kwargs: Kwargs) -> None:
        call.inputs = [
            self._value_of(t) for _, t in leaves((args, kwargs)) if t.is_floating_point()
        ]
        call.start = call.end = len(self.flow.values)
        (self._open[-1].children if self._open else self.flow.calls).append(call)
        self._open.append(call)

    def _end(self, call: FlowCall, output: Any) -> None:
        found = leaves_under("output", output)
        call.outputs = {path: self._value_of(t) for path, t in found if t.is_floating_point()}
        call.end = len(self.flow.values)
        del self._open[self._open.index(call) :]  # with any child whose error was caught

    def _on_part(self, call: FlowCall, *_: object) -> None:
        call.attends = True

    def _on_operation(self, point: str, _: object, arguments: Any, result: Any, __: int) -> None:
        results = [result] if isinstance(result, Tensor) else [t for _, t in leaves(result)]
        if not results:
            return
        operation = point.split(".")[1]
        parents = [self._value_of(tensor) for tensor in _tensors_among(*arguments)]
        if _LIKE_ANOTHER.fullmatch(operation):
            parents = parents[:1] if operation == "to" or operation.endswith("_as") else []
        weights = [each for each in parents if each.is_weight]
        always = bool(_ALWAYS_WEIGHTED.fullmatch(operation))
        is_product = always or bool(_PRODUCT.fullmatch(operation))
        is_projection = always or (is_product and any(len(w.shape) > 1 for w in weights))
        is_weight = bool(weights) and not (
            always
            or any(each.is_float and not each.is_weight for each in parents)
            # The rows of a table are data. The matrices of chosen experts are still weights.
            or (len(parents) > len(weights) and len(weights[0].shape) == 2)
            or operation == "embedding"
        )
        for tensor in results:
            value = self._add(tensor, operation, parents, is_weight)
            value.is_product, value.is_projection = is_product, is_projection
            self._latest = self._latest if is_weight else value
            # A write into a view, as in `out[:, :16] += x`, is one into its base.
            is_write = (
                arguments[0] and tensor is arguments[0][0] and operation not in _MAY_DO_NOTHING
            )
            if is_write and not is_weight and (base := base_of(tensor)) is not None:
                self._add(base, "setitem", [self._value_of(base), value], is_weight=False)

    def _value_of(self, tensor: Tensor) -> Value:
        if (value := self._known.get(tensor)) is not None:
            return value
        is_weight = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
        # No recorded operation made this tensor, so a hook that edits may have. If it has the shape
        # of the latest result, it is taken to be computed from that.
        latest = self._latest
        parents = [latest] if latest and not is_weight and latest.shape == _shape_of(tensor) else []
        return self._add(tensor, "", parents, is_weight)

    def _add(self, tensor: Tensor, operation: str, parents: list[Value], is_weight: bool) -> Value:
        values = self.flow.values
        shape, is_float = _shape_of(tensor), tensor.is_floating_point() or tensor.is_complex()
        value = self._known[tensor] = Value(
            len(values), shape, is_float, operation, parents, is_weight
        )
        values.append(value)
        return value


def _tensors_among(args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    """The tensors among an operation's arguments. These nest one level, and `leaves` is slower."""
    for argument in *args, *kwargs.values():
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from (each for each in argument if isinstance(each, Tensor))


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(), 1) if tensor.is_nested else tuple(tensor.shape)
