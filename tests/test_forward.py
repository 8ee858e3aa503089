"""Pre-hooks and forward hooks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hookkit as hk


def add(x, y, z=None):
    return x + y + (z or 0)


def echo(*args, **kwargs):
    return args, kwargs


def test_no_hooks(make):
    assert make(add)(0, 1, z=2) == 3


def test_short_pre_hook(make):
    module = make(add)
    make.pre(module, lambda module, input: tuple(value + 1 for value in input))
    assert module(0, 1, z=2) == 5


def test_long_pre_hook_with_a_default(make):
    def hook(module, input, kwargs=None):
        return tuple(value + 1 for value in input), {key: kwargs[key] + 1 for key in kwargs}

    module = make(add)
    make.pre(module, hook)
    assert module(0, 1, z=2) == 6


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda m, a, k: None, ((1,), {"k": 2})),
        (lambda m, a, k: ((5,), {"j": 3}), ((5,), {"k": 2, "j": 3})),
        (lambda m, a, k: (5, 6), ((5, 6), {"k": 2})),
        (lambda m, a, k: (), ((), {"k": 2})),
        (lambda m, a, k: ([5], {}), (([5], {}), {"k": 2})),
        (lambda m, a, k: 0, ((0,), {"k": 2})),
        (lambda m, a, k: {}, (({},), {"k": 2})),
        (lambda m, a, k: k.clear(), ((1,), {})),
        (lambda m, a, k: k.clear() or (a, k), ((1,), {})),
        (lambda m, a: ((5,), {"j": 3}), (((5,), {"j": 3}), {"k": 2})),
        (lambda m, a: 0, ((0,), {"k": 2})),
    ],
)
def test_what_a_pre_hook_returns(make, hook, expected):
    module = make(echo)
    make.pre(module, hook)
    assert module(1, k=2) == expected


def test_the_given_args_are_never_a_pair(make):
    module = make(echo)
    make.pre(module, lambda m, args, kwargs: args)
    assert module((1,), {"a": 2}) == (((1,), {"a": 2}), {})


def test_with_kwargs_replaces_the_dict(make):
    module = make(echo)
    with make.pre(module, lambda m, a, k: (a, {"j": 3}), with_kwargs=True):
        assert module(1, k=2) == ((1,), {"j": 3})
    with make.pre(module, lambda m, a, k: 5, with_kwargs=True):
        with pytest.raises(hk.HookError, match=r"on Net returned a int.*new_args, new_kwargs"):
            module(1)
    assert module(1) == ((1,), {})


def test_a_dict_that_only_omits_warns_once(make):
    module = make(echo)
    make.pre(module, lambda m, a, k: (a, {"j": k["j"]}))
    with pytest.warns(hk.HookWarning, match=r"on Net .* del kwargs\['k'\]") as caught:
        assert module(j=1, k=2) == ((), {"j": 1, "k": 2})
    assert caught[0].filename == __file__
    module(j=1, k=2)


@pytest.mark.parametrize("new", [0, {}, False, ()])
def test_falsy_outputs_replace(make, new):
    module, seen = make(add), []
    make.forward(module, lambda m, args, kwargs, output: seen.append((args, kwargs, output)) or new)
    assert module(0, 1, z=2) is new
    assert seen == [((0, 1), {"z": 2}, 3)]


@pytest.mark.parametrize("kind", ["pre", "forward"])
def test_one_order_with_torchs_hooks(make, kind):
    module, order = make(), []
    native = (
        nn.Module.register_forward_pre_hook if kind == "pre" else nn.Module.register_forward_hook
    )
    getattr(make, kind)(module, lambda *_: order.append(1))
    native(module, lambda *_: order.append(2), with_kwargs=True)
    getattr(make, kind)(module, lambda *_: order.append(3), with_kwargs=True)
    getattr(make, kind)(module, lambda *_: order.append(0), prepend=True)
    module(1)
    assert order == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["pre", "forward"])
def test_a_hooks_own_type_error_is_raised_once(make, kind):
    module, error, runs = make(), TypeError("takes 2 positional arguments but 3 were given"), []

    def hook(*args):
        runs.append(args)
        raise error

    getattr(make, kind)(module, hook)
    with pytest.raises(TypeError) as caught:
        module(1)
    assert caught.value is error
    assert caught.traceback[-1].name == "hook"
    assert len(runs) == 1


def test_dropped_handles_keep_their_hooks(make):
    module = make()
    ids = {make.forward(module, lambda m, a, output: output + 1).id for _ in range(500)}
    assert module(0) == len(ids) == 500


@pytest.mark.parametrize("options", [{}, {"with_kwargs": True}])
def test_hooks_remove_themselves_and_later_ones(make, options):
    module, handles = make(echo), []

    def remove_all(*_):
        for handle in handles:
            handle.remove()

    for register in make.pre, make.forward:
        handles[:] = [
            register(module, remove_all),
            register(module, lambda m, a, kwargs, *_, **__: None, **options)
            if register == make.pre
            else register(module, lambda m, a, kwargs, output: None, **options),
            make.backward(module, lambda m, gi, go: None),
        ]
        assert module(1, k=2) == ((1,), {"k": 2})
        assert not hk.list_hooks(module)


def test_always_call(make):
    module, seen = make(lambda x: 1 / x), []
    make.forward(module, lambda m, a, output: seen.append("ordinary"))
    make.forward(module, lambda m, a, k, output: seen.append(("first", output)), always_call=True)
    make.forward(module, lambda m, a, output: {}[output])
    make.forward(module, lambda m, a, output: seen.append(("last", output)), always_call=True)
    with pytest.raises(ZeroDivisionError):
        module(0)
    with pytest.raises(KeyError):
        module(1)
    assert seen == [("first", None), ("last", None), "ordinary", ("first", 1), ("last", 1)]


def test_always_call_hook_removes_itself_while_forward_raises(make):
    module, seen = make(lambda x: 1 / x), []
    handle = make.forward(module, lambda m, a, o: handle.remove(), always_call=True)
    make.forward(module, lambda m, a, o: seen.append(o), always_call=True)
    with pytest.raises(ZeroDivisionError):
        module(0)
    assert seen == [None]


def test_the_mixin_runs_always_call_hooks_on_an_interrupt():
    class Interrupted(hk.HookableModule):
        def forward(self):
            raise KeyboardInterrupt

    module, seen = Interrupted(), []
    module.register_forward_hook(lambda m, args, output: seen.append(output), always_call=True)
    with pytest.raises(KeyboardInterrupt):
        module()
    assert seen == [None]


def test_one_callable_in_both_of_torchs_forms(make):
    module, counts = make(), []

    def hook(*args):
        counts.append(len(args))

    for with_kwargs in False, True, False:
        nn.Module.register_forward_pre_hook(module, hook, with_kwargs=with_kwargs)
        nn.Module.register_forward_hook(module, hook, with_kwargs=not with_kwargs)
    module(1)
    assert counts == [2, 3, 2, 4, 3, 4]


def test_a_failing_always_call_hook_does_not_hide_the_error(make):
    module = make(lambda x: 1 / x)
    make.forward(module, lambda m, a, o: o.missing, always_call=True)
    with pytest.warns(UserWarning, match="silenced"), pytest.raises(ZeroDivisionError):
        module(0)


def test_threads_call_while_others_register(make):
    module, done = make(lambda x, *, k: x + k), threading.Event()

    def check(module, args, kwargs, output):
        assert output == args[0] + kwargs["k"]

    def churn():
        while not done.is_set():
            with (
                make.pre(module, lambda m, args, kwargs: (args, kwargs)),
                make.forward(module, check, always_call=True),
                make.backward(module, lambda m, a, k, o: None),
            ):
                pass

    def call(n):
        x = torch.tensor(float(n), requires_grad=True)
        return torch.autograd.grad(module(x, k=n) ** 2, x)[0].item()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(6) as pool:
        churners = [pool.submit(churn) for _ in range(2)]
        try:
            assert list(pool.map(call, range(600))) == [4 * n for n in range(600)]
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert [churner.result() for churner in churners] == [None, None]


@pytest.mark.parametrize("thing", [None, nn.Linear, torch.ones(1), len])
def test_only_modules_take_hooks(thing):
    with pytest.raises(hk.HookError, match=r"Expected an instance of torch\.nn\.Module"):
        hk.register_forward_hook(thing, lambda m, a, o: None)


def test_registering_before_init(make):
    class Early(make.base):
        def __init__(self):
            make.pre(self, lambda m, a: None)

    with pytest.raises(hk.HookError, match=r"Early .* super\(\).__init__\(\)"):
        Early()


def test_a_cyclic_output(make):
    def forward(x, cyclic):
        output = [3 * x]
        output.extend([output] * cyclic)
        return output

    module, x = make(forward), torch.ones(1, requires_grad=True)
    make.grad(module, lambda m, path, grad: 10 * grad)
    with pytest.raises(hk.HookError, match=r"'output\.1' contains itself"):
        module(x, True)
    module(x, False)[0].backward()
    assert x.grad == 30


def test_a_list_and_the_given_kwargs_are_a_pair(make):
    module = make(echo)
    make.pre(module, lambda m, args, kwargs: ([args[0] * 2], kwargs))
    assert module(1, k=2) == ((2,), {"k": 2})


def test_a_bare_argument_and_the_given_kwargs_are_refused(make):
    module = make(echo)
    make.pre(module, lambda m, args, kwargs: (args[0] * 2, kwargs))
    with pytest.raises(hk.HookError, match=r"return \(\(x \* 2,\), kwargs\)"):
        module(1)


@pytest.mark.parametrize("result", [{"scale": 2}, (None, {"scale": 2}), ([1], {"scale": 2})])
def test_a_dict_that_becomes_a_positional_argument_warns_once(make, result):
    module, args = make(echo), result if isinstance(result, tuple) else (result,)
    make.pre(module, lambda m, a, kwargs: result)
    assert module(*[{} if isinstance(arg, dict) else 0 for arg in args]) == (args, {})
    with pytest.warns(hk.HookWarning, match=r"\['scale'\], which is passed on as a positional"):
        assert module(1) == (args, {})
    module(1)


def test_torchs_way_to_find_a_hook_in_its_table(make):
    class Scaling:
        name = "weight"

        def __call__(self, module, args):
            return 2 * args[0]

    module, function = make(), lambda m, args, y: y + 1
    make.pre(module, Scaling())
    make.forward(module, function)
    assert module(1) == 7
    assert function in module._forward_hooks.values()
    [(key, found)] = [
        (k, v) for k, v in module._forward_pre_hooks.items() if isinstance(v, Scaling)
    ]
    assert found.name == "weight"
    del module._forward_pre_hooks[key]
    assert module(1) == 4
