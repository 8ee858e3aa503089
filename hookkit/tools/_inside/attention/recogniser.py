"""Following one call's operations, and saying at its end which attentions it had."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hookkit._context.origins import RUN_THE_MODELS_OPERATION, Source
from hookkit._torch.operations import is_flex_kernel
from hookkit._tree.walk import leaves
from hookkit._types import ATTENTION_PARTS, Args, Kwargs
from hookkit.tools._inside.attention.forms import CHANGE_LAYOUT, PROJECTIONS, Folds
from hookkit.tools._inside.attention.fused import Flex, ScaledDotProduct
from hookkit.tools._inside.attention.parts import Attentions
from hookkit.tools._inside.attention.products import OPERANDS
from hookkit.tools._inside.attention.written import Operation, WrittenOut
from hookkit.tools._inside.delivery import RequestsByPoint
from hookkit.tools._inside.names import parameters_of
from hookkit.tools._runtime.requests import Request

STEPS = {*OPERANDS, "softmax", "scaled_dot_product_attention", "flex_attention"}
"""The operations that `Recogniser.step` runs itself, since it may replace their arguments."""

# Whatever else this package computes is hookkit's own arithmetic, and has no path.
RUN_THE_MODELS_OPERATION.update(
    id(function.__code__) for function in (Operation.run, ScaledDotProduct.call, Flex.call)
)

_UNSURE = ": hookkit cannot recognise it for certain, since "
_IDLE = (
    ": it ran no attention and called no child, as when a cache such as diffusers' gives the "
    "result of an earlier step. Turn that cache off, or use this path only on steps that compute"
)


class Recogniser:
    """Finds the attentions of one call. Each operation goes to either `step` or `notice`."""

    def __init__(
        self,
        requested: RequestsByPoint,
        earlier: int = 0,
        unsplit: tuple[int, ...] | None = (),
    ) -> None:
        """For a recomputation, `earlier` and `unsplit` give the state where its region begins."""
        self._requested, self.folds = requested, Folds(unsplit)
        self.attentions = Attentions(requested)
        for _ in range(earlier):
            self.attentions.begin()
        self._written = WrittenOut(self.attentions, self.folds)
        self.closed_kernel: str | None = None
        """What the call ran that hookkit cannot see into."""

    def is_under_way(self, args: Args) -> bool:
        """Whether what has run so far is needed to recognise an operation on `args`, or later."""
        has_windows = any(self.folds.splits.get(t) and t.dim() > 4 for t in _flattened(args))
        return has_windows or self._written.is_under_way() or self.folds.any_alive()

    def is_given_to_child(self, args: Args) -> bool:
        """Whether a child gets scores or probabilities, so that its operations must be followed."""
        return any(map(self._written.is_scores_or_probs, args))

    def from_here(self) -> Callable[[RequestsByPoint], Recogniser]:
        """A function that makes the recogniser for a recomputation that begins at this point."""
        return partial(Recogniser, earlier=len(self.attentions), unsplit=self.folds.unsplit)

    def step(self, name: str, func: Any, source: Source, /, *args: Any, **kwargs: Any) -> Any:
        """Run one of `STEPS`, and offer any parts of an attention that it takes or gives."""
        if is_flex_kernel(func):
            return Flex(self.attentions.begin(), func, args).run(source)
        if name == "einsum" and len(args) == 2 and isinstance(args[1], list | tuple):
            args = args[0], *args[1]
        names: Sequence[str] = [*map(str, range(len(args)))]
        names = names if name == "einsum" else parameters_of(func, len(args)).positional
        named = dict(zip(names, args, strict=True)) | kwargs
        if name == "scaled_dot_product_attention":
            return ScaledDotProduct(self.attentions.begin(), func, named).run(source, self.folds)
        operation = Operation(name, func, source, named, names)
        if name == "softmax":
            return self._written.softmax(operation)
        return self._written.multiply(operation) if name in OPERANDS else operation.run()

    def notice(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Pass folds and lineages on through an operation that has run and is not in `STEPS`."""
        if name == "add":
            self._written.notice_sum(args, result)
        elif name in PROJECTIONS:
            self.folds.notice_projection(result, is_linear=name == "linear")
        if not (name in CHANGE_LAYOUT or self._written.lineages or self.folds):
            return
        results = args[:1] if name == "setitem" else _flattened([result])
        arguments = None
        for tensor in results:
            if isinstance(tensor, Tensor) and not tensor.is_nested:
                arguments = arguments or _flattened((*args, *kwargs.values())) or [None]
                self.folds.notice(name, arguments, tensor)
                self._written.notice(name, arguments, tensor)

    def replace(self, old: Any, new: Any) -> None:
        """A tool has put `new` in the place of an operation's arguments or result."""
        for (_, before), (_, after) in zip(leaves(old), leaves(new), strict=False):
            self.folds.copy(before, after)
            self._written.copy(before, after)

    def found(self) -> Iterator[tuple[str, Source, Sequence[int], torch.dtype]]:
        """The path, source, shape and dtype of each part. Several attentions are numbered."""
        for parts in self.attentions:
            number = f"{parts.number}." * (len(self.attentions) > 1)
            for part in ATTENTION_PARTS:
                if part in parts.found:
                    yield f"attention.{number}{part}", *parts.found[part], parts.dtypes[part]

    def first_failure(self, was_idle: Callable[[], bool]) -> tuple[Request, str] | None:
        """At the end of the call: a request that did not get the right value, and why."""
        count = len(self.attentions)
        for point, requests in self._requested.by_point.items():
            kind, number, part = point.split(".")
            for request in requests if kind == "attention" else ():
                if count > 1 and request.point != point:
                    paths = ", ".join(f"attention.{n}.{part}" for n in range(min(count, 8)))
                    paths += f" and so on to {count - 1}" * (count > 8)
                    return request, f": it attends more than once, so choose among {paths}"
                if count == 0:
                    return request, self._why_none(was_idle())
                if int(number) >= count:
                    return request, f": it attends only {count} time{'s' * (count > 1)}"
                if part not in (parts := self.attentions[int(number)]).found:
                    return request, _UNSURE + parts.doubts[part]
        return None

    def _why_none(self, was_idle: bool) -> str:
        remedy = "switch the model to sdpa or eager attention"
        if self.closed_kernel is not None:
            return _UNSURE + (
                f"it runs {self.closed_kernel}, which hookkit cannot see into, and no attention "
                f"outside that. If the attention is in there, {remedy}"
            )
        if self._written.has_product:
            return _UNSURE + (
                "no softmax of torch's is taken of a product of two computed tensors, as in linear "
                "or sigmoid attention, or if the query is a bare parameter that is not expanded"
            )
        if was_idle:
            return _IDLE
        return _UNSURE + (
            "no softmax is taken of a product of batches of queries and keys, nor is there such a "
            "product. If a child of it attends, select that child: hookkit.anatomy names them. If "
            f"it attends in a kernel that does not go through torch, {remedy}"
        )


def _flattened(values: Sequence[Any]) -> list[Any]:
    """Replace each list or tuple by its items, for what `cat` takes and `chunk` gives."""
    return [
        item
        for value in values
        for item in (value if isinstance(value, list | tuple) else (value,))
    ]
