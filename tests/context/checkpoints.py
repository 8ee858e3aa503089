"""The ways to checkpoint a function."""

from functools import partial

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default


def selective(saves):
    def policy(context, operation, *args, **kwargs):
        is_saved = saves(operation) and not operation._schema.is_mutable
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


plain, reentrant = (partial(checkpoint, use_reentrant=each) for each in (False, True))


WAYS = {
    "plain": plain,
    "reentrant": reentrant,
    "plain in reentrant": lambda f, x: reentrant(partial(plain, f), x),
    "reentrant in reentrant": lambda f, x: reentrant(partial(reentrant, f), x),
    "saving products": selective(PRODUCTS.__contains__),
    "saving the rest": selective(lambda operation: operation not in PRODUCTS),
}


class HomeMade(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, torch.autograd.grad(ctx.layer(ctx.x), ctx.x, grad)[0]
