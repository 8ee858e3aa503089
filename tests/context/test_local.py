"""Whose calls a hook or a tool serves."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import (
    elsewhere,
    grad_times_ten,
    leaf,
    listed,
    require_model,
    state_of,
    times_ten,
)


def value_and_gradient(module):
    x = leaf(1.0)
    y = module(x)
    return y.item(), torch.autograd.grad(y, x)[0].item()


HOOKS = {
    "pre": (lambda m, args, kwargs: 2 * args[0], (6, 6)),
    "around": (lambda m, forward, x: forward(x) + 1, (4, 3)),
    "forward": (lambda m, args, y: -y, (-3, -3)),
    "backward": (times_ten, (3, 30)),
    "grad": (grad_times_ten, (3, 30)),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_serves_only_calls_from_inside(make, kind):
    module, (hook, expected) = make(), HOOKS[kind]
    before = state_of(module)
    with hk.local():
        getattr(make, kind)(module, hook)
        assert [row.hook for row in hk.list_hooks(module)] == [hook]
        assert value_and_gradient(module) == expected
        assert elsewhere(lambda: value_and_gradient(module)) == (3, 3)
        twin = copy.deepcopy(module)
        assert value_and_gradient(twin) == (3, 3)
    assert (state_of(module), hk.list_hooks(twin)) == (before, [])


def test_another_caller_gets_its_own_tensors(make):
    module, x = make(lambda x: x), leaf()
    with hk.local():
        make.backward(module, times_ten)
        assert elsewhere(lambda: module(x)) is x
        assert module(x) is not x


def test_blocks_nest_and_end_on_an_exception(make):
    module = make()
    with hk.local():
        make.forward(module, lambda m, args, y: y + 1)
        with pytest.raises(ZeroDivisionError), hk.local():
            make.forward(module, lambda m, args, y: 10 * y)
            assert module(1) == 40
            1 / 0  # noqa: B018
        assert module(1) == 4
    assert module(1) == 3


def test_backward_on_another_thread(make):
    module, x = make(), leaf(1.0)
    with hk.local():
        make.backward(module, times_ten)
        elsewhere(module(x).backward)
    assert x.grad == 30


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_goes_by_its_first_run(make, reentrant):
    module, inside, outside = make(torch.sin), leaf(), leaf()

    def loss(x):
        return checkpoint(lambda x: module(x).square(), x, use_reentrant=reentrant).sum()

    with hk.local():
        make.pre(module, lambda m, args: 2 * args[0])
        elsewhere(loss(inside).backward)
        elsewhere(lambda: loss(outside)).backward()
    assert_close([inside.grad, outside.grad], [2 * (4 * inside).sin(), (2 * outside).sin()])


def test_asyncio_tasks(make):
    module = make()

    async def request(shift):
        with hk.local(), hk.capture(module) as acts:
            with hk.patch(module, "", lambda y: y + shift, calls=[1, 2]):
                for _ in range(2):
                    await asyncio.sleep(0)
                    module(1)
                await asyncio.to_thread(module, 1)
        return acts.calls("")

    async def serve():
        return await asyncio.gather(request(10), request(20))

    assert asyncio.run(serve()) == [[3, 13, 13], [3, 23, 23]]


def test_a_monitor_ends_with_the_block(make):
    module = make()
    with hk.local():
        monitor = hk.monitor(module)
        module(torch.ones(1))
        elsewhere(lambda: module(torch.zeros(1)))
    module(torch.zeros(1))
    assert ([(row.calls, row.mean) for row in monitor.read()], hk.list_hooks(module)) == (
        [(1, 3)],
        [],
    )


def test_shared_tools_serve_every_thread(make):
    model = nn.Sequential(make(), make())

    def other(name):
        with hk.patch(model, name, lambda y: y + 1):
            return model(1)

    with hk.capture(model, "0", shared=True) as acts:
        assert [elsewhere(lambda name=name: other(name)) for name in "10"] == [10, 12]
    assert acts.calls("0") == [3, 4]


@pytest.mark.parametrize("stop", [True, "forward"])
def test_stop_never_ends_another_threads_call(make, stop):
    model, results = nn.Sequential(make(), make()), []
    with hk.capture(model, "0", stop=stop, shared=True) as acts:
        results.append(elsewhere(lambda: model(1)))
        results.append(model(2))
    assert (results, acts.calls("0")) == ([9] if stop is True else [9, None], [3, 6])


@pytest.mark.hub
def test_eight_threads_steer_and_capture_one_model():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        require_model("distilbert/distilgpt2")
    )
    directions, ids = 3 * torch.randn(8, 768), torch.tensor([[464, 412, 733]])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 50256}

    def alone(direction):
        seen, blocks = [], model.transformer.h
        with blocks[2].register_forward_hook(lambda m, args, y: y + direction):
            with blocks[4].register_forward_hook(lambda m, args, y: seen.append(y)):
                return listed(model.generate(ids, **options)), seen

    def together(direction):
        at = {"transformer.h.4": "output", "transformer.h.5.attn": "attention.probs"}
        with hk.local(), hk.capture(model, at=at) as acts:
            with hk.patch(model, "transformer.h.2", lambda y: y + direction):
                start.wait()
                tokens = model.generate(ids, **options)
        assert len(acts.calls("transformer.h.5.attn")) == 4
        return listed(tokens), acts.calls("transformer.h.4")

    expected, start = [*map(alone, directions)], threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        results = [*pool.map(together, directions)]
    assert len({str(tokens) for tokens, _ in expected}) > 4
    assert_close(results, expected, rtol=1e-4, atol=1e-4)
