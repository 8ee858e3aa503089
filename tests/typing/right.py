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
from tests.typing.models import (
    Keywords,
    Linear,
    Many,
    Net,
    Optional,
    Out,
    Overloaded,
    Plain,
    Same,
    Table,
)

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


TorchGrads = tuple[Tensor, ...] | Tensor


def pre_any(module: nn.Module, args: Args) -> None: ...
def pre_tensors(module: nn.Module, args: tuple[Tensor, ...]) -> None: ...
def pre_pair(module: nn.Module, args: tuple[Tensor, int], kwargs: Kwargs) -> None: ...
def pre_list(module: nn.Module, args: tuple[list[Tensor], str]) -> None: ...
def pre_optional(module: nn.Module, args: tuple[Tensor | None, ...]) -> None: ...
def pre_empty(module: nn.Module, args: tuple[()]) -> None: ...
def back_lists(module: Many, into: tuple[list[Tensor], None], out: tuple[list[Tensor]]) -> None: ...
def back_first_none(module: nn.Module, into: tuple[None, Tensor], out: tuple[Tensor]) -> None: ...
def back_as_torch(module: nn.Module, into: TorchGrads, out: TorchGrads) -> TorchGrads | None: ...


net.register_forward_pre_hook(pre_tensors)
net.register_forward_pre_hook(pre_optional)
net.register_forward_pre_hook(lambda module, args: args[0].clamp(min=0))
net.register_forward_pre_hook(lambda module, args, kwargs: (args[0] * 2,))
net.register_backward_hook(lambda module, into, out: print(out[0].norm()))
net.register_backward_hook(back_as_torch)
Many().register_forward_pre_hook(pre_list)
Many().register_backward_hook(back_lists)
Many().register_backward_hook(short_backward)
Optional().register_forward_pre_hook(pre_tensors)
Optional().register_forward_pre_hook(pre_optional)
Optional().register_backward_hook(back_first_none)
Keywords().register_forward_pre_hook(pre_any)
Keywords().register_backward_hook(short_backward)
Table().register_forward_pre_hook(pre_empty)
Overloaded().register_forward_pre_hook(pre_tensors)
Same().register_forward_pre_hook(pre_tensors)
hk.register_forward_pre_hook(Plain(), pre_pair)
hk.register_forward_pre_hook(Many(), pre_list)
hk.register_forward_pre_hook(Optional(), short_pre)
hk.register_forward_pre_hook(Keywords(), pre_any)
hk.register_forward_pre_hook(Table(), pre_empty)
hk.register_forward_pre_hook(nn.Module(), pre_list)
hk.register_forward_pre_hook(nn.LSTM(3, 3), pre_tensors)
hk.register_forward_pre_hook(nn.MaxPool2d(2), short_pre)
hk.register_forward_pre_hook(nn.Sequential(), pre_pair)
hk.register_backward_hook(Many(), back_lists)
hk.register_backward_hook(as_module, back_as_torch)
hk.register_backward_hook(nn.Linear(3, 3), back_as_torch)


def attach_pre(module: M, hook: hk.PreHook[M]) -> None:
    hk.register_forward_pre_hook(module, hook)
    hk.register_forward_pre_hook(module, pre_tensors)
    hk.register_backward_hook(module, short_backward)


def attach_any_form(pre: hk.PreHook[Net], backward: hk.BackwardHook[Net, Out]) -> None:
    net.register_forward_pre_hook(pre)
    net.register_backward_hook(backward)


Keywords().register_forward_pre_hook(lambda module, args, kwargs: print(kwargs["x"], len(args)))
Table().register_forward_pre_hook(lambda module, args: None)
hk.register_forward_pre_hook(nn.Linear(3, 3), lambda module, args: args[0] * module.in_features)
hk.register_backward_hook(nn.Linear(3, 3), lambda module, into, out: (into[0] * 2,))
hk.register_backward_hook(net, lambda module, args, kwargs, out: print(out.logits.norm()))


def is_linear(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def halve(tensor: Tensor) -> Tensor:
    return tensor / 2


def edits(where: hk.Where, module: M, unknown: nn.Module, clean: hk.Capture) -> list[object]:
    layer = nn.Linear(3, 3)
    return [
        hk.patch(net, layer, halve),
        hk.patch(net, layer, torch.zeros_like, calls=slice(1, None)),
        hk.patch(net, layer, nn.ReLU(), shared=True),
        hk.patch(net, layer, lambda hidden, at: hidden * at.call),
        hk.patch(net, layer, 0),
        hk.patch(net, layer, clean),
        hk.patch(net, net, Out(x)),
        hk.patch(net, net, lambda out: Out(-out.logits)),
        hk.patch(net, net, halve, at="output.logits"),
        hk.patch(net, net, halve, index=0),
        hk.patch(net, Plain(), (x, 2)),
        hk.patch(net, nn.MaxPool2d(2), halve),
        hk.patch(net, nn.ModuleList()[1:], halve),
        hk.patch(net, is_linear, halve),
        hk.patch(net, partial(is_linear), halve),
        hk.patch(net, lambda name, module: name.endswith("mlp"), halve),
        hk.patch(net, nn.Linear, halve),
        hk.patch(net, [layer, "head"], halve),
        hk.patch(net, where, halve),
        hk.patch(net, module, halve),
        hk.patch(net, unknown, lambda hidden: hidden + 1),
    ]


def results(unknown: nn.Module) -> None:
    with hk.capture(net, grads=True) as outputs:
        assert_type(outputs[net], Out)
        assert_type(outputs.calls(net), list[Out])
        assert_type(outputs.grads[nn.Linear(3, 3)], Tensor)
        assert_type(outputs[""], Any)
        assert_type(outputs[unknown], Any)
        assert_type(outputs[nn.LSTM(3, 3)], Any)
    with hk.capture(net, keep=Tensor.tolist) as kept, hk.capture(net, at="input.x") as inputs:
        assert_type(kept[net], Any)
        assert_type(inputs.grads.calls(net), list[Any])
    both: list[hk.Capture] = [outputs, kept]
    hk.compare(*both)
    with hk.monitor(net, by=-1, scaler=torch.GradScaler()) as monitor:
        round(monitor.read()[0].rms or 0)


def with_bound_names() -> None:
    for name in "ab":
        net.register_forward_hook(lambda m, a, o, name=name: print(name, o))
        net.register_forward_pre_hook(lambda m, a, name=name: print(name, a))
        net.register_backward_hook(lambda m, gi, go, name=name: print(name, go))
        hk.register_forward_hook(nn.Linear(3, 3), lambda m, a, o, name=name: print(name, o))
        hk.register_forward_pre_hook(nn.Linear(3, 3), lambda m, a, name=name: print(name, a))


def with_figures(reading: hk.Reading) -> float:
    return max(row.rms for row in sorted(reading, key=lambda row: row.max))


class Stack(hk.ModuleList[M]):
    def last(self) -> M:
        return self[-1]


class Tower(hk.HookableModule):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = hk.ModuleList(Net() for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for i, block in enumerate(self.blocks):
            x = assert_type(block(x, scale=i), Out).logits
        return x


blocks = Tower().blocks
assert_type(blocks, hk.ModuleList[Net])
assert_type(blocks[0](x), Out)
assert_type(blocks[1:], hk.ModuleList[Net])
assert_type(blocks + hk.ModuleList([Deeper()]), hk.ModuleList[Net])
assert_type(blocks.append(Deeper()).extend(blocks[:2]).pop(0), Net)
assert_type(blocks.pop(slice(1)), hk.ModuleList[Net])
assert_type([*reversed(blocks)], list[Net])
assert_type(blocks.eval().to("cpu")[-1], Net)
assert_type(hk.ModuleList[Net](), hk.ModuleList[Net])
assert_type(hk.ModuleList([blocks])[0][0], Net)
assert_type(Stack([net])[:1].last(), Net)
blocks[0] = Deeper()
blocks += [Net()]
blocks.insert(0, Net())
blocks[0].register_forward_hook(long_forward)
as_torchs: nn.ModuleList = blocks
mixed = hk.ModuleList[nn.Module]([Net(), Plain()]).append(nn.ReLU())
hk.ModuleList().append(Net())


def with_tokens(n: Tensor, words: list[str]) -> None:
    assert_type(hk.tokens[-1], hk.Tokens)
    assert_type(hk.tokens[n - 1 :], hk.Tokens)
    hk.patch(net, blocks[1:], halve, index=hk.tokens[n - 1])
    hk.patch(net, blocks[0], halve, index=(hk.tokens[2:n:2], 9))
    assert_type(hk.monitor(net, index=hk.tokens[:]), hk.Monitor)
    with hk.capture(net, blocks, index=hk.tokens[1:]) as parts:
        assert_type(parts[net], Any)
    for rows in parts.batches("head", 8, shuffle=True, generator=torch.Generator()):
        assert_type(rows, Any)
    for named in parts.batches(["head", "tail"], 8):
        assert_type(named, dict[str, Any])
    parts.batches(blocks[0], 8)
    parts.batches(words, 8)
    grid = hk.sweep(net, blocks, 0, inputs=x, metric=torch.sum, over=1, index=hk.tokens[-1])
    assert_type(hk.Sweep.cat([grid, grid]).top(3), hk.CellList)
    assert_type(grid.top()[0], hk.CellRow)
    assert_type(grid.top()[0].effect, float)
    grid.plot(words)
    grid.plot(labels=range(3))


def with_rows(acts: hk.Capture, reading: hk.Reading) -> None:
    assert_type(acts.summary()[0], hk.SummaryRow)
    assert_type(hk.compare(acts, acts).first, hk.ComparisonRow | None)
    assert_type(reading[0], hk.ReadingRow)
    assert_type(hk.anatomy(net, x)[0], hk.BlockRow)
    assert_type(hk.list_hooks(net), hk.HookList)
    assert_type(next(iter(hk.list_hooks(net))), hk.HookRow)
    with hk.list_paths(net) as paths:
        assert_type(paths, hk.PathList)
    assert_type(next(iter(paths)), hk.PathRow)


class MaxPool(hk.HookMixin, nn.MaxPool2d):
    pass


def around_any_result(module: Net, forward: Callable[..., R], x: Tensor, *, scale: float = 1) -> R:
    return forward(x, scale=scale)


def around_unread(module: Net, forward: object, x: Tensor, *, scale: float = 1) -> Out:
    return Out(x)


def around_tensor(module: nn.Module, forward: Callable[..., Tensor], input: Tensor) -> Tensor:
    return forward(input)


def around_packed(
    module: nn.LSTM, forward: Callable[..., tuple[PackedSequence, Any]], *args: Any, **kwargs: Any
) -> tuple[PackedSequence, Any]:
    return forward(*args, **kwargs)


def around_narrower(module: nn.Module, forward: Callable[..., object], input: Any) -> Tensor:
    return x


def around_x(module: nn.Module, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return forward(x)


def with_typed_forwards(unknown: nn.Module) -> None:
    hk.register_around_hook(Same(), around_x)
    hk.register_around_hook(Overloaded(), around_x)
    Overloaded().register_around_hook(around_x)
    hk.register_around_hook(nn.Sequential(), around_narrower)
    hk.register_around_hook(nn.Linear(3, 3), around_narrower)
    net.register_around_hook(around_any_result)
    net.register_around_hook(around_unread)
    net.register_around_hook(lambda module, forward, *args, **kwargs: forward(*args, **kwargs))
    MaxPool(2).register_around_hook(around_tensor)
    hk.register_around_hook(net, around_any_result)
    hk.register_around_hook(net, around_unread)
    hk.register_around_hook(nn.MaxPool2d(2), around_tensor)
    hk.register_around_hook(nn.LSTM(3, 3), around_packed)
    hk.register_around_hook(nn.Sequential(), around_tensor)
    hk.register_around_hook(unknown, around_tensor)
    Same().register_around_hook(any_parameters)
    Overloaded().register_around_hook(any_parameters)
