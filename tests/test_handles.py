"""Handles, and the listing."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import hookkit as hk

KINDS = ["pre", "forward", "backward", "grad"]


def quiet(*_):
    pass


def state_of(module):
    tables = {k: (dict(v), dict(vars(v))) for k, v in vars(module).items() if k.endswith("hooks")}
    return type(module), {k: repr(v) for k, v in vars(module).items()}, tables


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
    assert hooks[0] == ("", "forward_pre", long)
    assert str(hooks).splitlines() == [
        "module  kind           hook",
        "(root)  forward_pre    long",
        "0       forward        quiet",
        "0       full_backward  quiet",
        "1.0     backward       quiet",
        "1.0     grad           quiet",
    ]
