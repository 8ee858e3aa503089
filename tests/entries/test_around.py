"""Around hooks."""

import copy
import functools
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.ecosystem import picklable
from tests.helpers import ROOT, Log, leaf, listed, state_of, tiny_gpt2, torchscript


def doubled(module, forward, /, *args, **kwargs):
    return 2 * forward(*args, **kwargs)


def passing(module, forward, /, *args, **kwargs):
    return forward(*args, **kwargs)


def test_its_place_among_the_hooks(make):
    order = []

    def noting(label):
        def hook(module, forward, x):
            order.append(f"{label} in")
            y = forward(x)
            order.append(f"{label} out")
            return y

        return hook

    module = make(lambda x: order.append("forward") or x)
    make.around(module, noting("first"))
    make.forward(module, lambda m, args, y: order.append("after"))
    make.around(module, noting("second"))
    make.around(module, noting("prepended"), prepend=True)
    make.pre(module, lambda m, args: order.append("before"))
    module(1)
    entering = ["prepended in", "first in", "second in"]
    assert order == [
        "before",
        *entering,
        "forward",
        "second out",
        "first out",
        "prepended out",
        "after",
    ]
    assert [row.kind for row in hk.list_hooks(module)] == [
        "forward_pre",
        *["around"] * 3,
        "forward",
    ]


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda m, forward, x, *, step=0: x, 1),
        (lambda m, forward, x, *, step=0: forward(x, step=step), 5),
        (lambda m, forward, x, *, step=0: forward(forward(x), step=step), 11),
    ],
    ids=["never", "once", "twice"],
)
def test_how_often_it_calls_forward(make, hook, expected):
    module = make(lambda x, *, step=0: 3 * x + step)
    make.around(module, hook)
    assert module(1, step=2) == expected


def test_a_forgotten_result_warns_once(make):
    module = make()
    make.around(module, lambda m, forward, x: [forward(x), None][1] if x else None)
    assert module(0) is None
    with pytest.warns(hk.HookWarning, match="<lambda> on Net returned None"):
        assert module(1) is None
    module(1)


async def deferred(module, forward, x, *, mask): ...


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda m, forward: None, r"must take those of forward\(x, \*, mask, step=0\)"),
        (lambda m, forward, x: None, "must take those"),
        (lambda m, forward, x, *, mask, other: None, "must take those"),
        (lambda m, forward, args, kwargs: None, r"need their stars.\nWrite .*\*args, \*\*kwargs"),
        (deferred, "async"),
        (3, "not callable"),
    ],
)
def test_unfit_signatures(make, hook, message):
    module = make(lambda x, *, mask, step=0: x)
    before = state_of(module)
    with pytest.raises(hk.HookSignatureError, match=message):
        make.around(module, hook)
    assert state_of(module) == before


def test_args_and_kwargs_are_fine_if_forward_has_those_names(make):
    module = make(lambda args, kwargs: args + kwargs)
    make.around(module, lambda m, forward, args, kwargs: -forward(args, kwargs))
    assert module(1, 2) == -3


def test_the_signature_and_the_paths_stay(make):
    module = make.like(nn.Bilinear, 1, 1, 1)
    signature, before = inspect.signature(module.forward), state_of(module)
    with make.around(module, doubled), make.around(module, passing):
        assert inspect.signature(module.forward) == signature
        with hk.capture(module, at="input.input2") as acts:
            module(torch.ones(1), torch.zeros(1))
    assert (listed(acts[""]), state_of(module)) == ([0], before)


def test_gradient_hooks_see_it_as_part_of_the_call(make):
    module, x, log = make(), leaf(1.0), Log()
    make.backward(module, log.backward)
    make.grad(module, log.grad)
    make.around(module, lambda m, forward, x: 2 * forward(5 * x))
    module(x).backward()
    assert log == [("output", [1]), (([30],), {}, [1])]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("by_the_hook", [False, True])
def test_checkpointing(make, reentrant, by_the_hook):
    module, x = make(torch.sin), leaf()
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    if by_the_hook:
        make.around(module, lambda m, forward, x: run(forward, x))
    make.around(module, lambda m, forward, x: forward(2 * x).square())
    (module(x) if by_the_hook else run(module, x)).sum().backward()
    assert_close(x.grad, 2 * (4 * x).sin())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_inside_forward(make, error):
    def forward(x):
        if x:
            raise error
        return 1

    def tidy(module, forward, x):
        try:
            return forward(x) + 1
        finally:
            ends.append(x)

    module, ends = make(forward), []
    make.around(module, tidy)
    with pytest.raises(error) as caught:
        module(1)
    assert (module(0), ends, hasattr(caught.value, "__notes__")) == (2, [1, 0], False)


@pytest.mark.slow
def test_a_hooked_module_is_freed_without_the_collector(make, no_gc):
    module = make.like(nn.Linear, 1, 1)
    handle, reference = make.around(module, doubled), weakref.ref(module)
    module(torch.ones(1)).backward()
    forward = module.forward
    del module
    assert reference() is None
    with pytest.raises(hk.HookError, match="no longer exists"):
        forward(torch.ones(1))
    handle.remove()


def replica_of(module):
    return module._replicate_for_data_parallel()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replica_of]
)
@pytest.mark.parametrize("cls", [picklable.Scale, picklable.MixedScale])
def test_a_copy_runs_its_own_weights(cls, duplicate):
    module = cls()
    handle = hk.register_around_hook(module, picklable.add_weight)
    twin = duplicate(module)
    twin.weight = 10
    assert (module(1), twin(1)) == (3 + 3, 10 + 10)
    handle.remove()
    del module
    for row in hk.list_hooks(twin):
        row.handle.remove()
    assert (twin(1), "forward" in vars(twin)) == (10, False)


def test_a_shallow_copy_that_is_first_called_after_the_removal():
    module = picklable.Scale()
    with hk.register_around_hook(module, doubled):
        twin = copy.copy(module)
    twin.weight = 10
    assert twin(1) == 10


def test_the_pickled_fixture():
    model = torch.load(ROOT / "tests/fixtures/hooked-v2.pt", weights_only=False)
    assert picklable.value_and_gradient(model) == picklable.EXPECTED_WITH_AROUND
    for part in model:
        part.handle.remove()
    assert picklable.value_and_gradient(model) == (9, 9)
    assert not any("forward" in vars(part) for part in model)


def test_a_forward_that_someone_else_sets(make):
    module, own = make(), lambda x: 5 * x
    module.forward = own
    with make.around(module, doubled):
        assert module(1) == 10
    assert module.forward is own
    with make.around(module, doubled):
        module.forward = lambda x: 7 * x
        assert module(1) == 14
        inner = module.forward
        module.forward = lambda x: inner(x) + 1
        assert module(1) == 16
        del module.forward
        assert module(1) == 6
    assert "forward" not in vars(module)


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("ours_removed_first", [False, True])
@pytest.mark.parametrize("called_between", [False, True])
def test_accelerates_hooks_in_either_order(make, ours_first, ours_removed_first, called_between):
    hooks = pytest.importorskip("accelerate.hooks")

    class Negate(hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    module, x = make.like(nn.Identity), torch.ones(())
    steps = [
        lambda: make.around(module, doubled),
        lambda: hooks.add_hook_to_module(module, Negate()),
    ]
    added = [step() for step in steps[:: 1 if ours_first else -1]]
    assert not called_between or module(x) == -2
    removals = [added[not ours_first].remove, lambda: hooks.remove_hook_from_module(module)]
    removals[not ours_removed_first]()
    assert module(x) == (-1 if ours_removed_first else 2)
    removals[ours_removed_first]()
    assert (module(x), hk.list_hooks(module)) == (1, [])
    assert module.forward.__self__ is module  # accelerate leaves the plain method behind


@pytest.mark.cpu
def test_generate():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3]])
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0, "use_cache": False}
    shorter = copy.deepcopy(model)
    del shorter.transformer.h[1]
    hk.register_around_hook(model, passing)
    hk.register_around_hook(model.transformer.h[1], lambda m, forward, x, *args, **kwargs: x)
    assert torch.equal(model.generate(ids, **options), shorter.generate(ids, **options))
    assert_close(model(ids).logits, shorter(ids).logits)


def test_the_fused_encoder_path_gives_way(make):
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(1, 3, 4)
    layer.linear1, silent = make.like(nn.Linear, 4, 8), copy.deepcopy(layer)
    silent.linear1.weight.data.zero_(), silent.linear1.bias.data.zero_()
    make.around(layer.linear1, lambda m, forward, x: 0 * forward(x))
    with torch.no_grad():
        assert_close(layer(x), silent(x))


def test_autocast(make):
    def in_bf16(module, forward, /, *args, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return forward(*args, **kwargs)

    module = make.like(nn.Linear, 2, 2)
    make.around(module, in_bf16)
    assert module(torch.ones(2)).dtype == torch.bfloat16


TRACERS = {
    "compile": lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True),
    "method": lambda m, x: [m[0].compile(backend="aot_eager", fullgraph=True), m][1],
    "export": lambda m, x: torch.export.export(m, (x,), strict=False).module(),
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).module(),
    "fx": lambda m, x: torch.fx.symbolic_trace(m),
    "jit.trace": lambda m, x: torchscript().trace(m, x),
}


@pytest.mark.cpu
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers(make, tracer):
    torch.compiler.reset()
    model, x = nn.Sequential(make(torch.sin), nn.Tanh()), torch.ones(2)
    make.around(model[0], doubled)
    make.around(model[0], lambda m, forward, x: forward(x + 1))
    assert_close(TRACERS[tracer](model, x)(3 * x), (2 * (3 * x + 1).sin()).tanh())


def test_torchscript_refuses(make):
    model = nn.Sequential(make.like(nn.ReLU))
    make.around(model[0], doubled)
    with pytest.raises(hk.HookError, match="TorchScript cannot compile"):
        torchscript().script(model)


def test_a_lazy_module(make):
    module = make.like(nn.LazyLinear, 1)
    make.around(module, doubled)
    assert_close(module(torch.ones(2)), 2 * (module.weight.sum(1) + module.bias))


def test_under_the_profiler_and_a_global_hook(make):
    module = make()
    make.around(module, doubled)
    with nn.modules.module.register_module_forward_hook(lambda m, args, y: y + 1):
        assert module(1) == 7


@pytest.mark.parametrize("ours_first", [False, True])
def test_accelerate_takes_its_autocast_off_again(make, ours_first):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    module, x = make.like(nn.Linear, 8, 8), torch.randn(8)
    expected = 2 * module(x)
    steps = [lambda: make.around(module, doubled), lambda: accelerator.prepare(module)]
    for step in steps[:: 1 if ours_first else -1]:
        step()
    assert not torch.equal(module(x), expected)
    accelerator.unwrap_model(module, keep_fp32_wrapper=False)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(module(x), expected)


def test_a_forward_that_is_swapped_for_one_step(make):
    def step(x):
        module.forward = original
        return module(x) + 1

    module = make()
    make.around(module, doubled)
    original, module.forward = module.forward, step
    assert (module(1), module(1)) == (7, 6)
