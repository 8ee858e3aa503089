"""Time per call, as a ratio to torch's own hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import hookkit as hk
from benchmarks.timing import fastest, report


class Ours(hk.HookableModule):
    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return x


class Theirs(nn.Module):
    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return x


class OursScaled(hk.HookableModule):
    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return x * 3


class TheirsScaled(nn.Module):
    def forward(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return x * 3


def as_view(x: Tensor) -> Tensor:
    return (x * 3).view(4)


def two(module: Any, a: Any) -> None: ...
def three(module: Any, a: Any, b: Any) -> None: ...
def four(module: Any, a: Any, b: Any, c: Any) -> None: ...


def forward_row(
    label: str,
    ours: nn.Module,
    pre: int,
    post: int,
    *,
    long: bool = True,
    scale: float | None = None,
) -> None:
    theirs, x = Theirs(), torch.ones(1)
    kwargs = {} if scale is None else {"scale": scale}
    before: Callable[..., None] = three if long else two
    after: Callable[..., None] = four if long else three
    for _ in range(pre):
        hk.register_forward_pre_hook(ours, before)
        theirs.register_forward_pre_hook(before, with_kwargs=long)
    for _ in range(post):
        hk.register_forward_hook(ours, after)
        theirs.register_forward_hook(after, with_kwargs=long)
    report(
        label,
        *fastest(
            partial(ours, x, **kwargs), partial(theirs, x, **kwargs), number=100, repeats=1500
        ),
    )


def around_row() -> None:
    ours, theirs, x = Ours(), Theirs(), torch.ones(1)
    ours.register_around_hook(lambda module, forward, x, scale=1.0: forward(x))
    theirs.register_forward_pre_hook(three, with_kwargs=True)
    theirs.register_forward_hook(four, with_kwargs=True)
    times = fastest(partial(ours, x), partial(theirs, x), number=100, repeats=1500)
    report("an around hook, against a pre-hook and a forward hook", *times)


def backward_row(
    label: str,
    register: Callable[..., object],
    native: str,
    hook: Any,
    forward: Any = None,
    *rest: float,
) -> None:
    """What the hook adds to a forward and backward pass."""
    x, grad = torch.ones(4, requires_grad=True), torch.ones(4)
    modules = OursScaled(), OursScaled(), TheirsScaled(), TheirsScaled()
    for module in modules if forward else ():
        vars(module)["forward"] = forward
    register(modules[0], three)
    getattr(modules[2], native)(hook)

    def step(module: nn.Module) -> None:
        module(x, *rest).backward(grad)

    times = fastest(*[partial(step, module) for module in modules], number=10, repeats=2000)
    report(label, times[0] - times[1], times[2] - times[3])


def main() -> None:
    torch.set_num_threads(1)
    forward_row("HookableModule, no hooks", Ours(), 0, 0)
    forward_row("one forward hook, long form", Ours(), 0, 1)
    forward_row("8 pre-hooks and 8 forward hooks, long form", Ours(), 8, 8)
    forward_row("8 pre-hooks and 8 forward hooks, short form", Ours(), 8, 8, long=False)
    forward_row("with a keyword argument, no hooks", Ours(), 0, 0, scale=2.0)
    forward_row("with a keyword argument, one forward hook", Ours(), 0, 1, scale=2.0)
    forward_row("with a keyword argument, 8 and 8 hooks", Ours(), 8, 8, scale=2.0)
    around_row()
    backward = hk.register_backward_hook, "register_full_backward_hook", three
    grad = hk.register_grad_hook, "register_full_backward_pre_hook", two
    backward_row("added by a backward hook", *backward)
    backward_row("added by a backward hook, called as m(x, 1.0)", *backward, None, 1.0)
    backward_row("added by a backward hook, if the result is saved", *backward, torch.tanh)
    backward_row("added by a backward hook, if the output is a view", *backward, as_view)
    backward_row("added by a grad hook", *grad)
    backward_row("added by a grad hook, if the output is a view", *grad, as_view)
    forward_row("a forward hook without the mixin, long form", Theirs(), 0, 1)
    forward_row("a forward hook without the mixin, short form", Theirs(), 0, 1, long=False)


if __name__ == "__main__":
    main()
