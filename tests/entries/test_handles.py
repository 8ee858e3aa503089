"""Handles, and the listing."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import hookkit as hk
from tests.helpers import grad_times_ten, leaf, state_of, tiny_gpt2

KINDS = ["pre", "forward", "backward", "grad"]


def quiet(*_):
    pass


@pytest.mark.parametrize("kind", KINDS)
def test_removal_leaves_the_module_as_it_was(make, kind):
    module = make.like(nn.Linear, 2, 2)
    before = state_of(module)
    options = {"with_kwargs": True, "always_call": True} if kind == "forward" else {}
    with getattr(make, kind)(module, quiet, **options) as handle:
        assert isinstance(handle, hk.Handle)
        assert isinstance(handle, RemovableHandle)
        module(torch.ones(2)).sum().backward()
        assert list(module.state_dict()) == ["weight", "bias"]
    handle.remove()
    assert state_of(module) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_handle_does_not_keep_the_module(make, no_gc, kind):
    module = make()
    handle, reference = getattr(make, kind)(module, quiet), weakref.ref(module)
    module(torch.ones(1, requires_grad=True)).backward()
    del module
    assert reference() is None
    handle.remove()


def test_a_stale_handle_removes_nothing_else(make):
    module = make()
    old = make.grad(module, quiet)
    old.remove()
    new = make.grad(module, quiet)
    old.remove()
    assert new.id != old.id
    assert len(hk.list_hooks(module)) == 1


def test_list_hooks():
    def long(module, args, kwargs):
        pass

    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU()))
    hk.register_forward_pre_hook(model, long)
    model[0].register_forward_hook(quiet)
    model[0].register_full_backward_hook(quiet)
    hk.register_grad_hook(model[1][0], quiet)
    hk.register_backward_hook(model[1][0], quiet, prepend=True)
    hooks = hk.list_hooks(model)
    assert hooks[0][:3] == ("", "forward_pre", long)
    assert str(hooks).splitlines() == [
        "module  kind           hook",
        "(root)  forward_pre    long",
        "0       forward        quiet",
        "0       full_backward  quiet",
        "1.0     backward       quiet",
        "1.0     grad           quiet",
    ]


def noting(order, label):
    def hook(*args):
        order.append(label)
        return args[1](args[2]) if callable(args[1]) else None

    return hook


def torchs(method):
    return lambda module, hook, **options: getattr(nn.Module, method)(module, hook, **options)


REGISTERS = {
    "pre": hk.register_forward_pre_hook,
    "around": hk.register_around_hook,
    "forward": hk.register_forward_hook,
    "backward": hk.register_backward_hook,
    "grad": hk.register_grad_hook,
    "torch's pre": torchs("register_forward_pre_hook"),
    "torch's forward": torchs("register_forward_hook"),
    "torch's backward": torchs("register_full_backward_hook"),
}


class Hooked:
    """A module whose hooks note their labels."""

    def __init__(self, make, kind):
        self.module, self.order, self.register = make(), [], REGISTERS[kind]

    def add(self, label, **options):
        return hk.group([self.register(self.module, noting(self.order, label), **options)])

    def run(self):
        self.order.clear()
        self.module(leaf()).sum().backward()
        return "".join(self.order)


@pytest.mark.parametrize("kind", REGISTERS)
def test_a_paused_hook_comes_back_in_its_place(make, kind):
    hooked = Hooked(make, kind)
    a, b, _ = map(hooked.add, "abc")
    with b.paused():
        assert (hooked.run(), len(hk.list_hooks(hooked.module))) == ("ac", 2)
        with a.paused(), b.paused():
            hooked.add("d")
            hooked.add("z", prepend=True)
            assert hooked.run() == "zcd"
        assert hooked.run() == "zacd"
    assert hooked.run() == "zabcd"


@pytest.mark.parametrize("kind", [*REGISTERS][:5])
def test_pausing_the_only_hook(make, kind):
    hooked = Hooked(make, kind)
    before, handle = state_of(hooked.module), hooked.add("a")
    with pytest.raises(ZeroDivisionError), handle.paused():
        assert state_of(hooked.module) == before
        hooked.add("b")
        hooked.add("z", prepend=True)
        1 / 0  # noqa: B018
    assert hooked.run() == "zab"


@pytest.mark.parametrize("kind", REGISTERS)
def test_a_hook_that_is_removed_in_a_pause_stays_removed(make, kind):
    hooked = Hooked(make, kind)
    handle = hooked.add("a")
    [row] = hk.list_hooks(hooked.module)
    with row.handle.paused():
        handle.remove()
    with handle.paused():
        pass
    assert (hooked.run(), hk.list_hooks(hooked.module)) == ("", [])


def test_torchs_own_handle_also_removes_a_paused_hook():
    module = nn.Identity()
    before = state_of(module)
    handle = module.register_forward_hook(lambda m, args, y: -y)
    with hk.group([handle]).paused():
        handle.remove()
    assert state_of(module) == before


def test_a_pause_between_forward_and_backward(make):
    module, x = make(), leaf(1.0)
    handle = make.grad(module, grad_times_ten)
    y = module(x)
    with handle.paused():
        assert torch.autograd.grad(y, x, retain_graph=True) == (3,)
    assert torch.autograd.grad(y, x) == (30,)


def test_a_group_whose_iterable_raises_removes_what_it_had_given():
    model = nn.Sequential(nn.ReLU(), nn.ReLU())
    with pytest.raises(hk.HookError, match="Expected an instance"):
        hk.group(hk.register_forward_hook(module, quiet) for module in [*model, None])
    with pytest.raises(hk.UsageError, match="but got 3"):
        hk.group([model.register_forward_hook(quiet), 3])
    with pytest.raises(hk.UsageError, match="such as a list"):
        hk.group(RemovableHandle(model._forward_hooks))
    assert not hk.list_hooks(model)


def test_a_group_takes_tensor_hooks_and_groups():
    x, module = leaf(1.0), nn.Identity()
    inner = hk.group([hk.register_grad_hook(module, grad_times_ten)])
    with hk.group([x.register_hook(lambda grad: 2 * grad), inner]) as both:
        assert isinstance(both, hk.Handle)
        with both.paused():
            assert torch.autograd.grad(module(x), x) == (1,)
        assert torch.autograd.grad(module(x), x) == (20,)
    assert torch.autograd.grad(module(x), x) == (1,)


def test_rows_remove_hooks_whose_handles_are_lost(make):
    module = make()
    before = state_of(module)[1]
    for register in REGISTERS.values():
        register(module, quiet)
    for row in hk.list_hooks(module):
        assert row.hook is quiet
        row.handle.remove()
    assert state_of(module)[1] == before | {"_is_full_backward_hook": "True"}


def test_remove_hooks_leaves_those_of_other_libraries():
    transformers = pytest.importorskip("transformers")
    model, ids = tiny_gpt2(), torch.tensor([[1, 2]])
    blocks = model.transformer.h
    blocks[0].__class__ = type("Block", (hk.HookMixin, type(blocks[0])), {})
    with hk.local():
        expected = model(ids, output_hidden_states=True).hidden_states
    theirs = [row.hook for row in hk.list_hooks(model)]
    blocks[0].register_forward_hook(lambda m, args, y: -y)
    hk.register_grad_hook(blocks[1], print)
    hk.monitor(model, "**.attn", at="attention.probs", grads=True)
    with hk.register_around_hook(model, lambda *args, **kwargs: None).paused():
        hk.remove_hooks(model)
    assert ([row.hook for row in hk.list_hooks(model)], len(theirs) > 0) == (theirs, True)
    torch.testing.assert_close(model(ids, output_hidden_states=True).hidden_states, expected)
    with hk.capture(model, "**.attn", at="attention.probs") as acts:
        model(ids)
    assert (len(acts), isinstance(model, transformers.GPT2LMHeadModel)) == (2, True)
