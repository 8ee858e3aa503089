"""Mistakes that both checkers reject. Each line that says `wrong` must be flagged, and no other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import hookkit as hk
from tests.typing.models import Linear, Many, Net, Out, Overloaded, Plain

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
x, net = torch.ones(3), Net()


def one_parameter(module: Net) -> None: ...
def five_parameters(module: Net, a: Any, b: Any, c: Any, d: Any) -> None: ...
def pre_for_conv(module: nn.Conv1d, args: Args) -> None: ...
def pre_with_list(module: Net, args: list[Tensor]) -> None: ...
def pre_with_int_keys(module: Net, args: Args, kwargs: dict[int, Any]) -> None: ...
def forward_for_conv(module: nn.Conv1d, args: Args, output: Any) -> None: ...
def takes_tensor(module: nn.Module, args: Args, output: Tensor) -> None: ...
def long_takes_tensor(module: Net, args: Args, kwargs: Kwargs, output: Tensor) -> None: ...
def takes_out(module: nn.Module, args: Args, output: Out) -> None: ...
def kwargs_for_output(module: Net, args: Args, kwargs: Kwargs) -> None: ...
def grad_without_path(module: Net, grad: Tensor) -> None: ...
def grad_swapped(module: Net, grad: Tensor, path: str) -> None: ...
def grad_for_net(module: Net, path: str, grad: Tensor) -> None: ...


def returns_tensor(module: Net, args: Args, output: Out) -> Tensor:
    return x


def bare_gradient(module: Net, grad_input: Args, grad_output: Args) -> Tensor:
    return x


def only_kwargs(module: Net, args: Args, kwargs: Kwargs, grad_output: Out) -> Kwargs:
    return kwargs


def grad_returns_float(module: Net, path: str, grad: Tensor) -> float:
    return 1.0


net()  # wrong: a missing argument
net("text")  # wrong: the argument's type
net(x, 2.0)  # wrong: keyword-only
net(x, scale="big")  # wrong: the keyword's type
net(x, size=2)  # wrong: no such keyword
net(x).hidden  # wrong: no such field
as_tensor: Tensor = net(x)  # wrong: the result's type
Linear(3, 3)(x, x)  # wrong: too many for the base's forward
net.register_forward_pre_hook(one_parameter)  # wrong: too few parameters
net.register_forward_pre_hook(pre_for_conv)  # wrong: another module's hook
net.register_forward_pre_hook(pre_with_list)  # wrong: args is a tuple
net.register_forward_pre_hook(pre_with_int_keys)  # wrong: kwargs has names
net.register_forward_hook(3)  # wrong: not callable
net.register_forward_hook(five_parameters)  # wrong: too many parameters
net.register_forward_hook(forward_for_conv)  # wrong: another module's hook
net.register_forward_hook(takes_tensor)  # wrong: the output's type, expects Out
net.register_forward_hook(long_takes_tensor)  # wrong: long form, expects Out
net.register_forward_hook(returns_tensor)  # wrong: returns another type
net.register_forward_hook(kwargs_for_output)  # wrong: the output is missing
net.register_forward_hook(takes_out, always=True)  # wrong: no such option
net.register_forward_hook(takes_out, True)  # wrong: options are keyword-only
net.register_forward_hook(lambda module, args, output: output.hidden)  # wrong: in a lambda
net.register_backward_hook(bare_gradient)  # wrong: not in a tuple
net.register_backward_hook(only_kwargs)  # wrong: not a pair
net.register_backward_hook(long_takes_tensor)  # wrong: the gradient's structure
net.register_grad_hook(grad_without_path)  # wrong: no path
net.register_grad_hook(grad_swapped)  # wrong: the order
net.register_grad_hook(grad_returns_float)  # wrong: not a tensor
Linear(3, 3).register_forward_hook(takes_out)  # wrong: the base's output
hk.register_forward_hook(nn.Linear(3, 3), takes_out)  # wrong: a plain one's output, expects Tensor
hk.register_forward_hook(nn.Linear(3, 3), forward_for_conv)  # wrong: a plain module's class
hk.register_forward_hook(Plain(), takes_tensor)  # wrong: a tuple output
hk.register_forward_hook(x, takes_tensor)  # wrong: not a module
hk.register_grad_hook(Plain(), grad_for_net)  # wrong: another module's hook
alias: hk.ForwardHook[Net, Out] = takes_tensor  # wrong: against the alias

Forward = Callable[..., Any]


def other_name(module: Net, forward: Forward, y: Tensor, *, scale: float = 1.0) -> Any: ...
def other_keyword(module: Net, forward: Forward, x: Tensor, *, size: float = 1.0) -> Any: ...
def other_type(module: Net, forward: Forward, x: str, *, scale: float = 1.0) -> Any: ...
def missing(module: Net, forward: Forward, x: Tensor) -> Any: ...
def no_default(module: Net, forward: Forward, x: Tensor, *, scale: float) -> Any: ...
def other_module(module: nn.Conv1d, forward: Forward, x: Tensor, *, scale: float = 1.0) -> Any: ...
def other_result(module: Net, forward: Forward, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x


net.register_around_hook(other_name)  # wrong: a parameter's name
net.register_around_hook(other_keyword)  # wrong: a keyword's name
net.register_around_hook(other_type)  # wrong: a parameter's type
net.register_around_hook(missing)  # wrong: a parameter is missing
net.register_around_hook(no_default)  # wrong: a default is lost
net.register_around_hook(other_module)  # wrong: another module's hook
net.register_around_hook(other_result)  # wrong: returns another type
hk.register_around_hook(net, other_module)  # wrong: the same through the function
Overloaded()(3)  # wrong: no overload takes it


def pre_text(module: nn.Module, args: tuple[str, int]) -> None: ...
def pre_texts(module: nn.Module, args: tuple[str, ...], kwargs: Kwargs) -> None: ...
def pre_tensor(module: nn.Module, args: tuple[Tensor]) -> None: ...
def text_into(module: nn.Module, into: tuple[str], out: Args) -> None: ...
def text_out(module: nn.Module, into: Args, out: tuple[str, ...]) -> None: ...
def long_text(module: nn.Module, args: tuple[str], kwargs: Kwargs, out: Any) -> None: ...
def bare_out(module: nn.Module, into: Args, out: Tensor) -> None: ...


net.register_forward_pre_hook(pre_text)  # wrong: the first argument, expects Tensor
net.register_forward_pre_hook(pre_texts)  # wrong: the same in the long form
net.register_forward_pre_hook(lambda module, args: args[0].hidden)  # wrong: in a lambda
hk.register_forward_pre_hook(nn.Linear(3, 3), pre_text)  # wrong: on a plain module
net.register_backward_hook(text_into)  # wrong: a gradient, expects Tensor
net.register_backward_hook(text_out)  # wrong: those of the output too
net.register_backward_hook(long_text)  # wrong: the same in the long form
hk.register_backward_hook(nn.Linear(3, 3), text_into)  # wrong: on a plain module
hk.register_backward_hook(nn.Linear(3, 3), bare_out)  # wrong: it is a tuple
hk.register_forward_hook(net, long_takes_tensor)  # wrong: long form, expects Out
hk.register_forward_pre_hook(Many(), pre_tensor)  # wrong: it takes a list
hk.register_forward_pre_hook(net, pre_for_conv)  # wrong: another module's hook


def on_text(text: str) -> int:
    return len(text)


def on_tensor(tensor: Tensor) -> Tensor:
    return tensor


hk.patch(net, nn.Linear(3, 3), on_text)  # wrong: the edit's parameter, expects Tensor
hk.patch(net, net, on_tensor)  # wrong: the whole output, expects Out
hk.patch(net, net, lambda out: out.logits)  # wrong: returns another type
hk.patch(net, net, lambda out: out.hidden)  # wrong: in a lambda
hk.patch(net, net, "text")  # wrong: no output is that
hk.monitor(net, by="heads")  # wrong: a dimension is a number
with hk.capture(net) as acts:
    acts[net].shape  # wrong: it is an Out
    acts.calls(net)[0].shape  # wrong: and so is each call


def other_forward(module: Net, forward: Callable[..., Tensor], x: Tensor, scale: float = 1) -> Out:
    return Out(forward(x, scale=scale))


net.register_around_hook(other_forward)  # wrong: forward gives another type
hk.register_around_hook(net, other_forward)  # wrong: the same through the function
net.register_forward_hook(lambda module, args, kwargs, output: output.hidden)  # wrong: in a lambda
hk.register_forward_hook(net, lambda m, a, k, out: out.logits)  # wrong: returns another type

blocks = hk.ModuleList([Net(), Net()])
blocks[0]("text")  # wrong: an item's argument
blocks[1:][0](x).hidden  # wrong: through a slice
[block(x, size=2) for block in blocks]  # wrong: through iteration
blocks.pop(0)()  # wrong: through pop
blocks[0].register_forward_hook(takes_tensor)  # wrong: an item's hook, expects Out
hk.ModuleList[Net]([Plain()])  # wrong: another class
hk.ModuleList([x])  # wrong: not a module
blocks.append(Plain())  # wrong: another class
blocks.insert(0, Plain())  # wrong: the same
blocks.extend([Plain()])  # wrong: the same
blocks[0] = Plain()  # wrong: the same
blocks + hk.ModuleList([Plain()])  # wrong: the same
blocks += [Plain()]  # wrong: the same

hk.tokens["last"]  # wrong: a position is a number
hk.tokens[0, -1]  # wrong: it takes no index for the batch
acts.batches("head")  # wrong: no size
acts.batches("head", 8, True)  # wrong: options are keyword-only
[batch.shape for batch in acts.batches(["head"], 8)]  # wrong: a list of names gives dicts
grid = hk.sweep(net, "head", 0, inputs=x, metric=torch.sum, index=hk.tokens[-1])
grid.top(0.1)  # wrong: a count is a whole number
grid.top()[0].score  # wrong: no such field
grid.plot(labels=3)  # wrong: a label for each column
hk.Sweep.cat(grid)  # wrong: it takes several
