"""Which form a hook has."""

import functools
from unittest.mock import Mock

import pytest
from torch import nn

import hookkit as hk
from hookkit._signature import BACKWARD, FORWARD, PRE, is_long_form


def long(module, args, kwargs, output):
    pass


def passes_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@functools.wraps(long)
def supplies_kwargs(module, args, output):
    return long(module, args, {}, output)


class Recorder(nn.Module):
    def forward(self, module, args, kwargs, output):
        pass

    @passes_on
    def method(self, module, args, kwargs, output):
        pass


class Callable:
    def __call__(self, module, args, kwargs, output):
        pass


@pytest.mark.parametrize(
    ("kind", "hook", "expected"),
    [
        (PRE, lambda module, input: 0, False),
        (PRE, lambda module, input, anything: 0, True),
        (PRE, lambda module, input, kwargs=None: 0, True),
        (PRE, lambda module, input, name="a": 0, False),
        (PRE, lambda module, input, *, kwargs=None: 0, False),
        (FORWARD, lambda module, inp, out=None: 0, False),
        (FORWARD, lambda module, args, output, name="a": 0, False),
        (FORWARD, lambda module, *args, **kwargs: 0, False),
        (FORWARD, lambda module, args, kwargs, *rest: 0, True),
        (FORWARD, long, True),
        (FORWARD, passes_on(long), True),
        (FORWARD, functools.cache(long), True),
        (FORWARD, supplies_kwargs, False),
        (FORWARD, functools.partial(long, "first"), False),
        (FORWARD, functools.partial(lambda m, a, k, o, name: 0, name="a"), True),
        (FORWARD, Recorder(), True),
        (FORWARD, Recorder().method, True),
        (FORWARD, Callable(), True),
        (FORWARD, Mock(), False),
        (FORWARD, max, False),
        (BACKWARD, lambda module, grad_input, grad_output: 0, False),
        (BACKWARD, lambda module, grad_args, grad_kwargs, grad_output=None: 0, True),
    ],
)
def test_form(kind, hook, expected):
    assert is_long_form(hook, kind) is expected


async def coroutine(module, args, output):
    pass


@pytest.mark.parametrize(
    ("kind", "hook", "message"),
    [
        ("pre", lambda module: 0, r"\(module\) cannot be a pre-hook.*\n.*\(module, args\)"),
        ("pre", long, "wrong number of arguments"),
        ("forward", lambda m, a, kwargs: 0, "'kwargs' would receive the output"),
        ("forward", lambda m, a, kwargs=None: 0, "'kwargs' would receive the output"),
        ("forward", lambda m, a, o, *, needed: 0, "wrong number"),
        ("forward", coroutine, "async"),
        ("forward", 3, "not callable"),
        ("backward", lambda m, a, grad_kwargs: 0, "would receive the grad_output"),
        ("backward", None, "not callable"),
        ("grad", lambda grad: 0, r"Write \(module, path, grad\)\.$"),
    ],
)
def test_unfit_hooks_are_refused(make, kind, hook, message):
    module = make()
    with pytest.raises(hk.HookSignatureError, match=message) as caught:
        getattr(make, kind)(module, hook)
    assert isinstance(caught.value, TypeError)
    assert not hk.list_hooks(module)
    assert module(1) == 3


@pytest.mark.parametrize(("with_kwargs", "count"), [(True, 4), (False, 3)])
def test_with_kwargs_decides(make, with_kwargs, count):
    module = make()
    make.forward(module, lambda m, a, kwargs, *rest: 3 + len(rest), with_kwargs=with_kwargs)
    assert module(1) == count
