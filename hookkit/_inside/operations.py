"""The mode that sees each operation of one call, and hands the wanted ones to the tools."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode

from hookkit._backward import unseen_write, watch_arguments, watch_value
from hookkit._errors import HookError, PathError, warn
from hookkit._inside.attention import STEPS, Attention
from hookkit._inside.names import name_of, parameters_of, written_argument
from hookkit._inside.ownership import Owner, origin_of
from hookkit._inside.requests import EVERYTHING, Locate, Request, Source
from hookkit._signature import ForwardParameters
from hookkit._text import module_label
from hookkit._torch.checkpoints import Recomputation, enclosing_recomputations
from hookkit._torch.engine import backward_pass_id, next_node_number
from hookkit._torch.operations import (
    HAVE_FUSED_PATHS,
    insert_mode,
    remove_mode,
    run_body_of,
    would_take_fused_path,
)
from hookkit._torch.tensors import write_detector
from hookkit._tree.walk import join, leaves
from hookkit._types import Args, Kwargs


class FollowedCall(TorchFunctionMode):
    """One run of one `forward`."""

    away: tuple[nn.Module | None, int | None] | None = None
    """While a child runs: that child, and how many modes lay above this one."""
    is_finished = False
    """Whether all that was wanted has been reached, so that the rest can run with no mode."""
    _frame: FrameType | None = None

    def __init__(self, module: nn.Module, requests: Sequence[Request]) -> None:
        self.module, self._all = module, requests
        self._requests: dict[str, list[Request]] = {}
        self._listeners: list[Request] = []
        self._names: set[str] = set()
        wants_attention, self._only_watches = False, True
        for request in requests:
            if request.point == EVERYTHING:
                self._listeners.append(request)
            else:
                self._requests.setdefault(request.point, []).append(request)
                if request.point.startswith("ops."):
                    self._names.add(request.point.split(".")[1])
                else:
                    wants_attention = True
            if request.on_part is not None:
                wants_attention = True
            if request.effect != "watch" or request.side != "output" or request.on_gradient:
                self._only_watches = False
        self.attention = Attention(weakref.proxy(self)) if wants_attention else None
        self._counts: dict[str, int] = defaultdict(int)
        self._reached: set[str] = set()
        self._edited_views: list[tuple[Request, Callable[[], bool]]] = []

    # --- One call -----------------------------------------------------------------------------

    def run(self, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if isinstance(self.module, HAVE_FUSED_PATHS) and self._must_stay_fused(args, kwargs):
            return forward(*args, **kwargs)
        self._frame = sys._getframe()
        try:
            insert_mode(self)
            output = forward(*args, **kwargs)
        finally:
            self._frame = None
            remove_mode(self)
        if backward_pass_id() == -1:
            self._check_at_end()
        return output

    def _must_stay_fused(self, args: Args, kwargs: Kwargs) -> bool:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not would_take_fused_path(self.module, tensors):
            return False
        remedy = "Call torch.backends.mha.set_fastpath_enabled(False) to run it so throughout."
        if tensors[0].is_nested:
            if self._requests:
                raise HookError(
                    f"{self.subject(self._all[0])} was given a nested tensor, which only torch's "
                    f"fused path takes, and that has no values inside. {remedy}"
                )
            return True
        for request, *_ in self._requests.values():
            self.warn_once(
                request,
                "has to leave torch's fused fast path to show what is inside, so its output "
                f"differs by rounding. {remedy}",
            )
        return False

    def _check_at_end(self) -> None:
        for request, was_written in self._edited_views:
            if was_written():
                self.warn_once(
                    request,
                    f"has a view at {request.point!r}, and its patch gave a copy. One of the two "
                    "was then written in place, which the other missed. Patch the write instead.",
                )
        if self.attention is not None:
            self.attention.end()
        for point in self._requests:
            if point not in self._reached:
                raise self.missing(point, "")

    def missing(self, point: str, reason: str) -> PathError:
        ops = [f"ops.{n}.0" + f" to {c - 1}" * (c > 1) for n, c in self._counts.items() if c]
        parts = [] if self.attention is None else self.attention.parts_found()
        return PathError(
            f"This call of {module_label(self._requests[point][0].client.module_name)!r} has "
            f"nothing at {point!r}{reason}. Its paths are "
            f"{', '.join(['input', *ops, *parts, 'output'])}. What its children compute is at "
            "their own paths, and hookkit.list_paths shows them all."
        )

    def subject(self, request: Request) -> str:
        return f"{request.client.tool}: {module_label(request.client.module_name)!r}"

    def warn_once(self, request: Request, problem: str, key: object = None) -> None:
        if request.client.notes.setdefault(key or problem, request) is request:
            request.client.notes[key or problem] = None
            warn(f"{self.subject(request)} {problem}")

    # --- One operation ------------------------------------------------------------------------

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if self.is_finished:
            return func(*args, **(kwargs or {}))
        name, attention, kwargs = name_of(func), self.attention, kwargs or {}
        is_step = attention is not None and name in STEPS
        if (
            is_step
            or name in self._names
            or self._listeners
            or func is multi_head_attention_forward
        ):
            result = self._operation(name, func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
            # Counted only for the message that lists the paths.
            if isinstance(result, Tensor | list) or type(result) is tuple:
                self._counts[name] += origin_of(self.module, self._frame).owner is Owner.FORWARD
        if attention is not None and attention.is_under_way:
            attention.pass_on(name, (*args, *kwargs.values()), result)
        return result

    def _operation(self, name: str, func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        origin = origin_of(self.module, self._frame)
        if origin.owner is Owner.OTHER:
            return func(*args, **kwargs)
        if origin.in_checkpoint and self._frame is not None:
            self._repeat_in_recomputation()
        if func is multi_head_attention_forward:  # written in Python, and so open to us
            if self.attention is not None:
                self.attention.merged_heads = args[4]
            with self:
                return run_body_of(func, types, args, kwargs)
        run = func
        if self.attention is not None and name in STEPS:
            run = partial(self.attention.step, name, func, origin.source)
        if origin.owner is not Owner.FORWARD:
            return run(*args, **kwargs)

        point, first_node = f"ops.{name}.{self._counts[name]}", next_node_number()
        self._counts[name] += 1
        if point not in self._requests:
            result = run(*args, **kwargs)
        else:
            self._warn_if_moved(point, origin.source)
            if self._only_watches and name != "setitem":  # which needs no names for the arguments
                result = self.visit(point, "output", run(*args, **kwargs))
            else:
                result = self._wanted_operation(point, func, run, args, kwargs)
            if len(self._reached) == len(self._requests):
                self.is_finished = not (self.attention or self._listeners)
        for listener in self._listeners:
            assert listener.on_operation is not None
            shown = args[0] if name == "setitem" else result
            listener.on_operation(point, origin.source, (args, kwargs), shown, first_node)
        return result

    def _wanted_operation(self, point: str, func: Any, run: Any, args: Args, kwargs: Kwargs) -> Any:
        parameters = parameters_of(func, len(args))
        given = parameters.by_name(args, kwargs)
        target = written_argument(func, given)
        named = self.visit(point, "input", given, partial(_locate_argument, parameters))
        if target is not None and named[target] is not given[target]:
            # The caller counts on the write reaching its own tensor.
            named = named | {target: _overwrite(given[target], named[target])}
        is_edited = self.has_effect(point, "edit", side="output")

        def call(arguments: Kwargs) -> Any:
            if (
                target is not None and is_edited
            ):  # or copying the edit back would spoil a saved result
                arguments = arguments | {target: arguments[target].clone()}
            rest = dict(arguments)
            result = run(*[rest.pop(name) for name in parameters.positional], **rest)
            return arguments[target] if result is None and target is not None else result

        operation: Callable[[Kwargs], Any] = call
        for request in self._requests[point]:
            if request.on_gradient is not None and request.side == "input":
                hook = partial(_with_side, request)
                operation = partial(watch_arguments, operation, hook=hook, name=self._name(request))
        first_node = next_node_number()
        result = operation(named)
        final = self.visit(point, "output", result, made_since=first_node)
        if target is None:
            if is_edited:
                self._note_edited_views(point, given, result, final)
            return final
        if final is not given[target]:  # the caller may drop what an in-place operation returns
            final = _overwrite(given[target], final)
        return None if name_of(func) == "setitem" else final

    def visit(
        self,
        point: str,
        side: str,
        value: Any,
        locate: Locate = lambda value, path: (value, path),
        made_since: int | None = None,
    ) -> Any:
        """Hand a value to each tool that wants it, and give the one to go on with."""
        self._reached.add(point)
        requests = self._requests.get(point, ())
        for request in requests:
            if request.side == side:
                value = request.visit(value, locate)
        for request in requests:
            if request.on_gradient is not None and request.side == side == "output":
                hook = partial(_with_side, request)
                value = watch_value(value, hook, self._name(request), made_since=made_since)
        return value

    def _name(self, request: Request) -> str:
        return f"{request.point!r} of {module_label(request.client.module_name)!r}"

    def requests_at(self, point: str) -> Sequence[Request]:
        return self._requests.get(point, ())

    def has_effect(self, point: str, *effects: str, side: str = "output") -> bool:
        return any(r.effect in effects and r.side == side for r in self.requests_at(point))

    def report_part(self, point: str, source: Source, shape: Sequence[int]) -> None:
        for listener in self._listeners:
            if listener.on_part is not None:
                listener.on_part(point, source, shape)

    def _warn_if_moved(self, point: str, source: Source) -> None:
        for request in self._requests[point]:
            client = request.client
            first = client.notes.setdefault((client.module_name, point), source)
            if first[:2] != source[:2]:
                self.warn_once(
                    request,
                    f"took another branch, so {point!r} moved from {first} to {source}. It may "
                    "not be the same value: compare the two calls with hookkit.list_paths.",
                    key=("moved", point),
                )

    def _note_edited_views(self, point: str, given: Kwargs, result: Any, final: Any) -> None:
        memory = {_address(tensor) for _, tensor in leaves(given)} - {0}
        request = next(each for each in self._requests[point] if each.effect == "edit")
        for (_, old), (_, new) in zip(leaves(result), leaves(final), strict=False):
            if _address(old) in memory and new is not old:
                self._edited_views.append((request, write_detector([old, new])))

    # --- A checkpoint that the forward itself begins ------------------------------------------

    def _repeat_in_recomputation(self) -> None:
        """Such a region is recomputed with no call of the module, so no hook would put us back."""
        live = [request for request in self._all if request.effect != "watch"]
        for region in enclosing_recomputations(until=self._frame) if live else ():
            if isinstance(region, Recomputation) and id(self._all) not in region.contexts:
                if self.attention is not None and self.attention.is_under_way:
                    raise HookError(
                        f"{self.subject(live[0])} checkpoints only a part of its attention, which "
                        "cannot be recognised when it is recomputed. Use an ops path."
                    )
                again = partial(_following_again, self.module, self._all, live, self._counts.copy())
                region.contexts[id(self._all)] = again


@contextmanager
def _following_again(
    module: nn.Module, _: object, requests: Sequence[Request], counts: dict[str, int]
) -> Iterator[None]:
    call = FollowedCall(module, requests)
    call._counts = counts.copy()
    try:
        insert_mode(call)
        yield
    finally:
        remove_mode(call)


def _with_side(request: Request, path: str, grad: Tensor) -> None:
    """The engine's paths begin with `kwargs` for arguments, and with nothing for a value."""
    assert request.on_gradient is not None
    rest = path.removeprefix("kwargs.") if request.side == "input" else path
    request.on_gradient(join(request.side, rest) if rest else request.side, grad)


def _locate_argument(parameters: ForwardParameters, named: Kwargs, path: str) -> tuple[Kwargs, str]:
    return parameters.locate(dict(named), path)


def _overwrite(target: Tensor, values: Tensor) -> Tensor:
    if _address(values) != _address(target):
        return target.copy_(values)
    if target.is_inference() or isinstance(target, nn.Parameter):
        return values
    with unseen_write(target):  # no edit, but an alias that starts a graph: `target` takes that on
        return target.copy_(values)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    try:
        return tensor.untyped_storage().data_ptr() if is_plain else 0
    except (RuntimeError, NotImplementedError):  # a wrapper of `torch.func` has no storage
        return 0
