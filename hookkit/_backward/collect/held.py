"""Keeping an output's gradient from its arrival until the call's backward hooks run.

A copy of each would cost too much, and others hardly ever write into one. But a weight may take
that very memory as its `.grad`, to which a reentrant checkpoint adds, so such a call keeps a copy:

    def forward(x):
        return checkpoint(lambda x: x * w, x, use_reentrant=True) + w.view_as(x)

Any other write cannot be foreseen. We tell the user, and keep copies for that module from then on.
"""

from __future__ import annotations

from torch import Tensor

from hookkit._backward.call import Call
from hookkit._torch.tensors import version_of

Held = tuple[Tensor, int | None]
"""A gradient, and the count of its writes as it arrived."""

_OVERWRITTEN = (
    "were given a grad_output that had been written in place since it arrived, as by a hook or a "
    "custom backward. Later passes copy it first. To see it as it arrives, use a grad hook."
)


def hold(call: Call, grad: Tensor, must_copy: bool = False) -> Held:
    if must_copy or call.has_reentrant_checkpoint or _OVERWRITTEN in call.owner.complaints:
        return grad.clone(), None
    try:
        return grad, version_of(grad)
    except RuntimeError:  # a pass in inference mode counts no writes
        return grad, None


def take(call: Call, held: Held) -> Tensor:
    grad, version = held
    if version is not None and version_of(grad) != version:
        call.owner.complain(_OVERWRITTEN)
    return grad
