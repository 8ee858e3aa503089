"""Programs that both checkers accept, with no generics, casts or ignores."""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle
from typing_extensions import assert_type

import hookkit as hk
from tests.typing.models import Linear, Net, Out, Overloaded, Plain, Same

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=nn.Module)
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
x, net = torch.ones(3), Net()


class Deeper(Net):
    def __init__(self) -> None:
        super().__init__()
        self.inner = Linear(3, 3)
        self.register_forward_hook(self.note)

    def note(self, module: Net, args: Args, output: Out) -> None:
        assert_type(self.inner(output.logits), Tensor)


assert_type(net(x, scale=2.0), Out)
assert_type(Deeper()(x=x), Out)
assert_type(Linear(3, 3)(x), Tensor)
as_module: nn.Module = net


def long_pre(module: Net, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return args, kwargs


def short_pre(module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0]


def long_forward(module: Net, args: Args, kwargs: Kwargs, output: Out) -> Out | None:
    return output


def any_forward(module: nn.Module, args: Args, output: object) -> None:
    pass


def named_forward(name: str, module: nn.Linear, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output


def long_backward(module: Net, args: Args, kwargs: Kwargs, grad: Out) -> tuple[Args, Kwargs]:
    return args, kwargs


def short_backward(
    module: nn.Module, grad_input: tuple[Tensor | None, ...], grad_output: tuple[Tensor, ...]
) -> tuple[Tensor | None, ...]:
    return grad_input


def clip(module: nn.Module, path: str, grad: Tensor) -> Tensor:
    return grad.clamp(-1, 1)


assert_type(net.register_forward_pre_hook(long_pre, with_kwargs=True), hk.Handle)
net.register_forward_pre_hook(short_pre, prepend=True)
net.register_forward_hook(long_forward, always_call=True)
net.register_forward_hook(any_forward)
net.register_forward_hook(lambda module, args, output: Out(output.logits * module.width))
net.register_forward_hook(lambda module, args, kwargs, output: Out(output.logits))
net.register_forward_pre_hook(lambda module, args: None)
net.register_forward_pre_hook(lambda module, args, kwargs: (args, kwargs))
net.register_backward_hook(long_backward)
net.register_backward_hook(short_backward)
net.register_backward_hook(lambda module, grad_input, grad_output: None)
net.register_grad_hook(clip, inputs=True)
Deeper().register_forward_hook(long_forward)
Linear(3, 3).register_forward_hook(partial(named_forward, "name"))

handle: RemovableHandle = hk.register_forward_hook(nn.Linear(3, 3), partial(named_forward, "name"))
hk.register_forward_hook(Plain(), lambda module, args, output: (output[0], output[1] + 1))
hk.register_forward_hook(as_module, any_forward)
hk.register_forward_hook(nn.Sequential(), any_forward)
hk.register_forward_hook(nn.LSTM(3, 3), any_forward)
hk.register_forward_pre_hook(net, long_pre)
hk.register_backward_hook(Plain(), short_backward)
with hk.register_grad_hook(Plain(), lambda module, path, grad: grad * len(path)) as entered:
    assert_type(entered, hk.Handle)

pre: hk.PreHook[Net] = long_pre
forward: hk.ForwardHook[Net, Out] = long_forward
backward: hk.BackwardHook[Net, Out] = long_backward
grad: hk.GradHook = clip
net.register_forward_pre_hook(pre)
net.register_forward_hook(forward)
net.register_backward_hook(backward)
net.register_grad_hook(grad)

assert_type(hk.map_leaves(torch.neg, net(x)), Out)
assert_type(hk.scatter(net(x), ["cpu"]), list[Out])
assert_type(hk.select(as_module, "**", Net, net, lambda name, module: True), dict[str, nn.Module])
with hk.capture(net, "") as acts, hk.patch(net, "", lambda out: out), hk.find_nans(net):
    net(x)
assert_type(acts, hk.Capture)


def register_any_form(hook: hk.ForwardHook[Net, Out]) -> None:
    net.register_forward_hook(hook)
    hk.register_forward_hook(net, hook)


def own_parameters(
    module: Net, forward: Callable[..., Out], x: Tensor, *, scale: float = 1.0
) -> Out:
    return forward(x, scale=scale)


def any_parameters(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return forward(*args, **kwargs)


def generic(module: nn.Module, forward: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    return forward(*args, **kwargs)


def for_linear(module: nn.Linear, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return forward(input)


net.register_around_hook(own_parameters)
net.register_around_hook(any_parameters, prepend=True)
net.register_around_hook(generic)
Linear(3, 3).register_around_hook(for_linear)
hk.register_around_hook(net, own_parameters)
hk.register_around_hook(Plain(), generic)
hk.register_around_hook(as_module, any_parameters)
hk.register_around_hook(nn.Linear(3, 3), for_linear)
around: hk.AroundHook[Net, ..., Out] = own_parameters


def attach(module: M, hook: hk.GradHook[M]) -> hk.Handle:
    return hk.register_grad_hook(module, hook)


def attach_forward(
    module: M, hook: hk.ForwardHook[M, Any], backward: hk.BackwardHook[M, Any]
) -> None:
    hk.register_forward_hook(module, hook)
    hk.register_backward_hook(module, backward)


def packed(
    module: nn.LSTM, args: Args, output: tuple[PackedSequence, tuple[Tensor, Tensor]]
) -> None:
    pass


def pooled(module: nn.MaxPool2d, args: Args, output: Tensor) -> None:
    pass


for layer in hk.select(nn.Sequential(nn.Linear(3, 3)), nn.Linear).values():
    hk.register_forward_hook(layer, partial(named_forward, "name"))
hk.register_forward_hook(nn.LSTM(3, 3), packed)
hk.register_forward_hook(nn.MaxPool2d(2), pooled)
assert_type(Overloaded()(x), Tensor)
assert_type(Overloaded()("text"), str)
assert_type(Same()(Out(x)), Out)
assert_type(hk.on_grad(Out(x), lambda path, grad: grad * len(path)), Out)
with hk.local(), hk.group([hk.register_grad_hook(net, clip)]).paused():
    assert_type(hk.monitor(net), hk.Monitor)
