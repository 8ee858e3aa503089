"""One attention of a call: its number, the parts that were found, and why the rest were not."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hookkit._backward import Layout
from hookkit._context.origins import Source
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._torch.tensors import example_strides
from hookkit.tools._inside.attention.forms import Form
from hookkit.tools._inside.delivery import RequestsByPoint, refuse
from hookkit.tools._runtime.requests import Request

_AS_IT_IS = Form()


class Parts:
    """One attention of a call. It offers each part to the requests for `attention.N.part`."""

    def __init__(self, requested: RequestsByPoint, number: int) -> None:
        self._requested, self.number = requested, number
        self.found: dict[str, tuple[Source, Sequence[int]]] = {}
        """Where each part is computed, and its shape."""
        self.dtypes: dict[str, torch.dtype] = {}
        self.doubts: dict[str, str] = {}
        """For a part that was not found, the reason."""

    def _point(self, part: str) -> str:
        return f"attention.{self.number}.{part}"

    def wants(self, part: str) -> bool:
        return self._point(part) in self._requested.by_point

    def requests(self, parts: Sequence[str], *effects: str) -> list[Request]:
        return [each for part in parts for each in self._requested.at(self._point(part), *effects)]

    def is_live(self, *parts: str) -> bool:
        """Whether the model must go on with what the tools give back, for an edit or a gradient."""
        return bool(self.requests(parts, "graph", "edit"))

    def is_edited(self, *parts: str) -> bool:
        return bool(self.requests(parts, "edit"))

    def offer(self, part: str, tensor: Tensor, form: Form = _AS_IT_IS) -> Tensor:
        """Hand a part to the tools, and give the tensor to go on with."""
        self.dtypes[part] = tensor.dtype
        if not self.wants(part):
            return tensor
        is_live = self.is_live(part)
        # What is only watched must save nothing for backward: a recomputation would not repeat it.
        with outside_dispatch_modes(), torch.set_grad_enabled(is_live and torch.is_grad_enabled()):
            shown = form.show(tensor)
            new = self._requested.visit(self._point(part), "output", shown)
            if not is_live or new is shown:
                return tensor
            return new if form == _AS_IT_IS else _with_strides_of(tensor, form.restore(new))

    def doubt(self, parts: Sequence[str], reason: str) -> None:
        """Mark parts as not recognised. A request for one then gets a `PathError` with `reason`."""
        for part in parts:
            self.found.pop(part, None)
            self.doubts[part] = reason

    def withhold(self, parts: Sequence[str], problem: str, *effects: str) -> None:
        """Refuse the requests with one of these effects, for parts that do exist."""
        refuse(self.requests(parts, *effects), problem)


def _with_strides_of(old: Tensor, new: Tensor) -> Tensor:
    """A form may copy. The strides decide how a kernel rounds, and whether a later view works."""
    if old.shape != new.shape or example_strides(old) == example_strides(new):
        return new
    if Layout.of(old).repeats_elements():
        return new
    return new.new_empty_strided(old.shape, old.stride()).copy_(new)


class Attentions(list[Parts]):
    """The attentions that a call has begun, in order."""

    def __init__(self, requested: RequestsByPoint) -> None:
        self.requested = requested

    def begin(self) -> Parts:
        self.append(Parts(self.requested, len(self)))
        return self[-1]
