"""An attention in plain torch, and a check of a module's parts against it."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hookkit as hk

NAMES = "query", "key", "value", "scores", "probs", "heads"
PARTS = [f"attention.{name}" for name in NAMES]
BATCH, HEADS, LENGTH, DEPTH = 2, 4, 5, 16
BIAS = torch.linspace(-1, 1, HEADS * LENGTH).view(1, HEADS, 1, LENGTH)
sdpa = partial(functional.scaled_dot_product_attention, scale=1)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def by_heads(x):
    return x.unflatten(-1, (-1, DEPTH)).transpose(1, 2)


def edit(part):
    """Tells samples, heads and positions apart."""
    return part * torch.linspace(0.5, 1.5, part.numel()).view(part.shape)


def reference(q, k, v, bias=0, sinks=None, edited=None):
    found = {}

    def at(name, part):
        found[f"attention.{name}"] = edit(part) if name == edited else 1 * part
        return found[f"attention.{name}"]

    q, k, v = (by_heads(x).repeat_interleave(q.shape[-1] // x.shape[-1], 1) for x in (q, k, v))
    q, k, v = at("query", q), at("key", k), at("value", v)
    weights = at("scores", q @ k.mT + bias).exp()
    probs = weights / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()))
    return at("heads", at("probs", probs) @ v), found


def inputs(key_heads=HEADS):
    return [torch.randn(BATCH, LENGTH, n * DEPTH) / 2 for n in (HEADS, key_heads, key_heads)]


def check_parts(module, given, edited=None, **options):
    with ExitStack() as stack:
        if edited:
            stack.enter_context(hk.patch(module, "", edit, at=f"attention.{edited}"))
        acts = stack.enter_context(hk.capture(module, "", at=PARTS, grads=True))
        (output := module(*given)).sin().sum().backward()
    expected, parts = reference(
        *(x.clone().requires_grad_() for x in given), edited=edited, **options
    )
    grads = torch.autograd.grad(expected.sin().sum(), [*parts.values()])
    assert_close([output, acts[""]], [expected, parts])
    assert_close(acts.grads[""], dict(zip(parts, grads, strict=True)))
