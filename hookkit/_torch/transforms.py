"""Taking a tensor out of the `torch.func` transform in which it was made."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from hookkit._torch import function

_FUNC = "the tools under torch.func"

is_wrapper = function("torch._C._functorch.is_functorch_wrapped_tensor", _FUNC)
_unwrap = function("torch._C._functorch.get_unwrapped", _FUNC)
_level_of = function("torch._C._functorch.maybe_get_level", _FUNC)
_batch_dim_of = function("torch._C._functorch.maybe_get_bdim", _FUNC)
_current_level = function("torch._C._functorch.maybe_current_level", _FUNC)

has_hidden_batch: Callable[[Tensor], bool] = function(
    "torch._C._functorch.is_legacy_batchedtensor", _FUNC
)
"""Whether this is a gradient of `is_grads_batched=True`, whose batch nothing can take out."""

outside_transforms: Callable[[], AbstractContextManager[object]] = function(
    "torch._C._DisableFuncTorch", _FUNC
)
"""Under `torch.func.grad` each result is a wrapper, even of plain tensors. In here it is not."""


def taken_out(tensor: Tensor, above: int = 0) -> Tensor:
    """Without the wrappers of the transforms that are nested more than `above` deep.

    Each `vmap` gives a leading dimension, the outermost first, as in what `vmap` itself returns.
    """
    if not is_wrapper(tensor):
        return tensor
    places = [*range(tensor.dim())]  # where each dimension of the result lies in `tensor`
    while is_wrapper(tensor) and not 0 < _level_of(tensor) <= above:
        if (batch := _batch_dim_of(tensor)) >= 0:
            places = [batch, *(place + (place >= batch) for place in places)]
        tensor = _unwrap(tensor)
    if places == sorted(places):
        return tensor
    return taken_out(tensor.permute(places), above)  # which a running transform has wrapped again


def usable_here(tensor: Tensor) -> Tensor:
    """Without the wrappers of transforms that have returned."""
    return taken_out(tensor, _current_level() or 0)
