"""Calling the user's metric, and seeing what it reads beside the output that it is given."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from hookkit._errors import UsageError, name_of
from hookkit._torch.tensors import write_detector
from hookkit._tree.walk import leaves
from hookkit.tools._sweep.guards import Mode


def measure(metric: Callable[[Any], Any], output: Any) -> Tensor:
    value = metric(output)
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor) or value.numel() != 1:
        what = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:80]
        raise UsageError(
            f"sweep: the metric {name_of(metric)} must give one number for a call of the "
            f"model, but gave {what}. For a batch, take the mean."
        )
    # A copy, since a view would keep the whole output alive.
    return value.reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)


class Reads(Mode):
    """Notes the tensors that a metric uses which do not come from `output`.

    Labels are the same tensors after each call of the model. What a hook or a module kept is not.
    """

    def __init__(self, output: Any) -> None:
        super().__init__()
        # Each tensor is held, so that no other can get its id.
        self._known = {id(tensor): tensor for _, tensor in leaves(output)}
        self._others: dict[int, tuple[Tensor, Callable[[], bool]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in leaves((args, kwargs)):
            if id(tensor) not in self._known:
                self._known[id(tensor)] = tensor
                self._others[id(tensor)] = tensor, write_detector([tensor])
        result = func(*args, **(kwargs or {}))
        self._known.update((id(tensor), tensor) for _, tensor in leaves(result))
        return result

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        self._known.clear()

    def are_as_in(self, earlier: Reads) -> bool:
        was_written = any(detect() for _, detect in earlier._others.values())
        return self._others.keys() == earlier._others.keys() and not was_written
