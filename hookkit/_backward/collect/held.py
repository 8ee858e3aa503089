"""Keeping an output's gradient from its arrival until the call's backward hooks run.

A copy of each would cost too much, and others hardly ever write into one. But a weight may take
that very memory as its `.grad`, to which a reentrant checkpoint adds, so such a call keeps a copy:

    def forward(x):
        return checkpoint(lambda x: x * w, x, use_reentrant=True) + w.view_as(x)

So does a call that ends in a custom `Function`, since fused kernels often work in place. Any other
write cannot be foreseen. It is refused, and that module's later calls keep copies.
"""

from __future__ import annotations

from torch import Tensor

from hookkit._backward.call import HookedCall
from hookkit._torch.tensors import version_of

Held = tuple[Tensor, int | None]
"""A gradient, and the count of its writes as it arrived."""


def hold(call: HookedCall, grad: Tensor, must_copy: bool = False) -> Held:
    if must_copy or call.may_overwrite_gradients or call.hooked.notes.copies_gradients:
        return grad.clone(), None
    try:
        return grad, version_of(grad)
    except RuntimeError:  # a pass in inference mode counts no writes
        return grad, None


def take(call: HookedCall, held: Held) -> Tensor:
    grad, version = held
    if version is not None and version_of(grad) != version:
        call.hooked.notes.copies_gradients = True
        call.refuse_inputs(
            f"The gradient of {call.label('output')} was written in place while it waited for the "
            "backward hooks, as by a tensor hook or a custom backward. Later passes copy it first, "
            "so run this one again, or use a grad hook."
        )
    return grad
