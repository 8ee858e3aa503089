"""A tool serves the calls that are made from inside its block."""

import asyncio
import contextvars
import gc
import queue
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import elsewhere, leaf, state_of, tiny_llama

ZERO = torch.zeros(())
TOOLS = {
    "capture": hk.capture,
    "patch": lambda model, **options: hk.patch(model, "", torch.neg, **options),
    "skip": lambda model, **options: hk.skip(model, "", **options),
    "find_nans": hk.find_nans,
    "list_paths": hk.list_paths,
}


def plus(model, shift):
    return hk.patch(model, "", lambda y: y + shift)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_block_that_passed_over_a_caller_with_no_block(make, tool):
    model, x = make(), torch.ones(1)
    expect = pytest.raises if tool in ("patch", "skip") else pytest.warns
    kind = hk.HookError if tool in ("patch", "skip") else hk.HookWarning
    with expect(kind, match=rf"{tool} passed over calls of '\(root\)'.*copy_context.*shared=True"):
        with TOOLS[tool](model):
            results = model(x), elsewhere(lambda: model(x))
    assert results == ({"patch": -3, "skip": 1}.get(tool, 3), 3)
    assert hk.list_hooks(model) == []


@pytest.mark.parametrize("tool", TOOLS)
def test_pool_workers_with_blocks_of_their_own(make, tool):
    model, x = make(), torch.ones(1)

    def work():
        with hk.capture(model) as acts:
            model(x)
        return acts[""]

    with pytest.raises(hk.HookError, match=f"{tool} served no call"), TOOLS[tool](model):
        assert elsewhere(work) == 3
    with TOOLS[tool](model):  # as among requests, each of which has its own block
        model(x)
        assert elsewhere(work) == 3


@pytest.mark.slow
def test_generate_batch_which_warms_up_and_then_runs_on_a_thread():
    transformers = pytest.importorskip("transformers", minversion="5.27")
    model, prompt = tiny_llama(), [1, 2, 3]
    config = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)

    def generate():
        [result] = model.generate_batch([prompt], config, sizes).values()
        return result.generated_tokens

    with model.model.layers[0].register_forward_hook(lambda m, args, y: -y):
        expected = generate()
    with hk.patch(model, "model.layers.0", torch.neg, shared=True):
        assert generate() == expected
    with pytest.raises(hk.HookError, match=r"'model\.layers\.0'.*shared=True"):
        with hk.patch(model, "model.layers.0", torch.neg):
            unsteered = generate()
    assert unsteered != expected


@pytest.mark.parametrize("tool", TOOLS)
def test_a_block_that_served_only_others(make, tool):
    model, x = make(), torch.ones(1)
    with pytest.raises(hk.HookError, match=f"{tool} served no call"), TOOLS[tool](model):
        assert elsewhere(lambda: model(x)) == 3
    with pytest.warns(hk.HookWarning, match="served no call"), hk.local(), TOOLS[tool](model):
        elsewhere(lambda: model(x))
    with hk.local(), TOOLS[tool](model):
        model(x), elsewhere(lambda: model(x))
    with TOOLS[tool](model, shared=True):
        assert elsewhere(lambda: model(x)) == {"patch": -3, "skip": 1}.get(tool, 3)


def test_a_local_hook_that_served_only_others(make):
    model = make()
    with pytest.warns(hk.HookWarning, match=r"<lambda> on Net.*copy_context\(\)\.run"), hk.local():
        make.forward(model, lambda m, args, y: -y)
        assert elsewhere(lambda: model(1)) == 3


def test_a_copied_context_is_served(make):
    model = make()
    with plus(model, 10):
        context = contextvars.copy_context()
        assert elsewhere(lambda: context.run(model, 1)) == 13
        assert asyncio.run(asyncio.to_thread(model, 1)) == 13
    assert context.run(model, 1) == 3


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_requests_on_threads(make, compiled):
    torch.compiler.reset()
    model, together = nn.Sequential(make(), make()), threading.Barrier(4)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model

    def request(number):
        shift = torch.tensor(float(number))
        with hk.patch(model, "0", lambda y: y + shift), hk.capture(model, "1") as acts:
            together.wait(60)
            results = [run(ZERO).item() for _ in range(3)]
        return results, [value.item() for value in acts.calls("1")]

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(request, range(32))] == [([3 * n] * 3,) * 2 for n in range(32)]


def test_a_compiled_model_tells_callers_apart_in_one_graph(make):
    torch.compiler.reset()
    model = nn.Sequential(make(torch.cos))
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    with hk.local(), hk.patch(model, "0", lambda y: y + 10), hk.capture(model, "0") as acts:
        assert [(fast(ZERO), elsewhere(lambda: fast(ZERO))) for _ in range(2)] == [(11, 1)] * 2
    assert acts.calls("0") == [11, 11]


def test_requests_in_tasks(make):
    model = make()

    async def request(shift):
        with plus(model, shift):
            await asyncio.sleep(0)
            return model(0), await asyncio.to_thread(model, 0)

    async def serve():
        return await asyncio.gather(request(1), request(100))

    assert asyncio.run(serve()) == [(1, 1), (100, 100)]


@pytest.mark.slow
def test_threads_that_come_and_go_quickly(make):
    model, interval = make(), sys.getswitchinterval()
    before = state_of(model)

    def request(number):
        with plus(model, number), hk.capture(model, grads=True) as acts, hk.find_nans(model):
            model(leaf(0.0)).backward()
        return acts[""].item()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(32) as pool:
            assert [*pool.map(request, range(600))] == [*range(600)]
    finally:
        sys.setswitchinterval(interval)
    assert state_of(model) == before


# --- Generators ----------------------------------------------------------------------------------


@contextmanager
def steered(model, shift):
    with plus(model, shift):
        yield


@contextmanager
def hooked(model, shift):
    with hk.local():
        hk.register_forward_hook(model, lambda m, args, y: y + shift)
        yield


@contextmanager
def stacked(model, shift):
    with ExitStack() as stack:
        stack.enter_context(hk.local())
        stack.enter_context(plus(model, shift))
        yield


@contextmanager
@torch.no_grad()
@torch.inference_mode()
def wrapped(model, shift):
    with plus(model, shift):
        yield


def through_helpers(model, shift):
    def add_steering(stack):
        stack.enter_context(plus(model, shift))
        return stack

    return next(add_steering(ExitStack()) for _ in range(1))


blocks = pytest.mark.parametrize(
    "block", [plus, steered, hooked, stacked, wrapped, through_helpers]
)


@blocks
def test_a_block_serves_its_user(make, block):
    model = make()
    with block(model, 5):
        assert model(0) == 5


@blocks
def test_a_block_in_an_async_context_manager_serves_its_task(make, block):
    model = make()

    @asynccontextmanager
    async def steering(shift):
        with block(model, shift):
            yield

    async def request(shift):
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(steering(shift))
            await asyncio.sleep(0)
            return model(0), await asyncio.to_thread(model, 0)

    async def serve():
        return await asyncio.gather(request(1), request(100))

    def results():  # the search ends at each coroutine, and so does not reach this generator
        yield asyncio.run(serve())

    assert [*results()] == [[(1, 1), (100, 100)]]


def stream(model, block, shift):
    with block(model, shift):
        for _ in range(3):
            yield model(0)


@blocks
def test_a_generator_in_fresh_contexts(make, block):
    results = stream(make(), block, 5)
    assert [elsewhere(lambda: next(results, None)) for _ in range(4)] == [5, 5, 5, None]


@blocks
@pytest.mark.parametrize("decorate", [lambda function: function, torch.no_grad()])
def test_generators_in_turn(make, block, decorate):
    model, tokens = make(), decorate(stream)
    assert [*zip(tokens(model, block, 1), tokens(model, block, 100), strict=True)] == [(1, 100)] * 3


def test_a_generator_that_passed_over_its_consumer(make):
    model, seen = make(), []
    with pytest.raises(hk.HookError, match="patch passed over calls"):
        seen.extend((result, model(0)) for result in stream(model, plus, 5))
    assert seen == [(5, 0)] * 3


@blocks
def test_generators_in_turn_with_their_consumer(make, block):
    model, seen = make(), []
    with hk.local():
        for pair in zip(stream(model, block, 1), stream(model, block, 100), strict=True):
            context = contextvars.copy_context()
            seen.append((*pair, model(0), elsewhere(lambda c=context: c.run(model, 0))))
    assert (seen, hk.list_hooks(model)) == ([(1, 100, 0, 0)] * 3, [])


@blocks
def test_async_generators_in_turn_with_their_consumer(make, block):
    model = make()

    async def results(shift):
        with block(model, shift):
            for _ in range(2):
                yield model(0), await asyncio.to_thread(model, 0)

    async def consume():
        first, second, seen = results(1), results(100), []
        async for pair in first:
            seen.append((pair, await anext(second), model(0), await asyncio.to_thread(model, 0)))
        await second.aclose()
        return seen

    with hk.local():
        assert asyncio.run(consume()) == [((1, 1), (100, 100), 0, 0)] * 2


def test_a_generator_that_hands_its_work_to_a_thread(make):
    model, results, go = make(), queue.Queue(), threading.Event()

    def generate():
        go.wait(60)
        for _ in range(2):
            results.put(model(0))

    def tokens():
        with plus(model, 5):
            threading.Thread(target=contextvars.copy_context().run, args=[generate]).start()
            yield "a header"
            yield from (results.get(timeout=60) for _ in range(2))

    answer = tokens()
    next(answer), go.set()
    assert [*answer] == [5, 5]


def test_a_generator_that_is_dropped_ends_its_block(make, no_gc):
    model = make()
    results = stream(model, plus, 5)
    assert next(results) == 5
    del results
    assert (hk.list_hooks(model), model(0)) == ([], 0)


@pytest.fixture
@torch.no_grad()
def steered_model(make):
    with plus(model := make(), 5):
        yield model


def test_a_fixture_serves_its_test(steered_model):
    assert steered_model(0) == 5


def test_overlapping_streams_behind_starlette():
    pytest.importorskip("starlette")
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse, StreamingResponse
    from starlette.routing import Route
    from starlette.testclient import TestClient

    model, together = nn.Sequential(nn.Identity()), threading.Barrier(6)

    def step():
        together.wait(60)  # so all six requests are inside their blocks at each step
        return f"{model(ZERO).item():.0f} "

    def tokens(shift):
        with hk.local(), hk.patch(model, "0", lambda y: y + shift):
            yield from (step() for _ in range(3))

    async def async_tokens(shift):
        with hk.local(), hk.patch(model, "0", lambda y: y + shift):
            for _ in range(3):
                yield await asyncio.to_thread(step)

    def streaming(generator):
        return lambda request: StreamingResponse(generator(request.path_params["shift"]))

    routes = [
        Route("/sync/{shift:int}", streaming(tokens)),
        Route("/async/{shift:int}", streaming(async_tokens)),
        Route("/plain/0", lambda request: PlainTextResponse("".join(step() for _ in range(3)))),
    ]
    paths = ["/sync/1", "/sync/20", "/async/300", "/async/4", "/plain/0", "/sync/5"]
    with TestClient(Starlette(routes=routes)) as client, ThreadPoolExecutor(6) as pool:
        answers = [*pool.map(lambda path: client.get(path).text.split(), paths)]
    assert (answers, hk.list_hooks(model)) == ([[path.split("/")[2]] * 3 for path in paths], [])


# --- Beginning and end ---------------------------------------------------------------------------


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="there an interrupted `with lock` can keep the lock"
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:.*never")
@pytest.mark.parametrize("block", [plus, hooked])
def test_ctrl_c_from_a_timer_leaves_nothing(block):
    model, kept = nn.Identity(), []
    before, handler = state_of(model), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for number in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + 1e-6 * number)
                for _ in range(200):  # an interrupt that lands in a finalizer is lost
                    with block(model, 1):
                        model(0)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                kept = [error] if block is plus else []  # as a notebook keeps the last traceback
            assert (model(0), state_of(model)) == (0, before), kept
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_block_that_is_never_entered(tool):
    with pytest.warns(hk.HookWarning, match=rf"{tool}\(\.\.\.\) was never entered"):
        TOOLS[tool](nn.Tanh())


@pytest.mark.parametrize("read", [lambda acts: acts[""], lambda acts: acts.calls("")])
def test_reading_a_block_in_place_of_its_result(read):
    with pytest.raises(hk.UsageError, match=r"with hookkit\.capture\(\.\.\.\) as"):
        read(hk.capture(nn.Tanh()))


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["capture", "patch"])
def test_entering_inside_a_compiled_function(make, tool):
    torch.compiler.reset()
    model = nn.Sequential(make(torch.cos))

    def run(x):
        with (
            hk.capture(model, "0") if tool == "capture" else hk.patch(model, "0", torch.neg) as acts
        ):
            y = model(x + 0)
        return 2 * (y if acts is None else acts["0"])

    fast = torch.compile(run, backend="aot_eager")
    assert [fast(ZERO) for _ in range(3)] == [2 if tool == "capture" else -2] * 3


def test_pausing_a_monitor_touches_nothing_else(make):
    model = make()
    (removed := hk.monitor(model)).remove()
    with plus(model, 1), removed.paused():
        assert model(ZERO) == 1
    with hk.monitor(model) as monitor, monitor.paused():
        model(ZERO)
    assert monitor.read() == []


def test_a_monitor_comes_back_in_its_place(make):
    model = make()
    with hk.monitor(model) as monitor, make.forward(model, lambda m, args, y: y + 1):
        with monitor.paused():
            model(ZERO)
        model(ZERO)
    assert [(row.calls, row.mean) for row in monitor.read()] == [(1, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("block", [nullcontext, hk.local])
def test_what_comes_and_goes_does_not_pile_up(make, block):
    model = make.like(nn.Linear, 1, 1)

    def count(rounds):
        for _ in range(rounds):
            with make.forward(model, lambda m, args, y: y), hk.monitor(model, grads=True):
                model(torch.ones(1)).backward()
                deepcopy(model)
        gc.collect()
        return len(gc.get_objects())

    with block(), hk.monitor(model):
        assert count(10) + 100 > count(200)


def test_a_dropped_model_is_freed_with_its_monitor():
    model = nn.Linear(1, 1)
    hk.monitor(model, at=["output", "ops.linear.0"], grads=True)
    model(torch.ones(1)).backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("stands_by", [False, True])
def test_a_compiled_model_under_mixed_requests(stands_by):
    torch.compiler.reset()
    model, one = nn.Sequential(*(nn.Identity() for _ in range(6))), torch.ones(())
    graphs, before = [], state_of(model[0])
    fast = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)

    def standing_by():
        with hk.local(), hk.patch(model, "0", 0), hk.capture(model, "5"):
            yield

    blocks = standing_by()
    if stands_by:
        next(blocks)
    assert fast(ZERO) == 0
    for _ in range(3):
        with hk.local(), hk.patch(model, "0", lambda y: y + one):
            with hk.capture(model, "5") as acts:
                assert (fast(ZERO), elsewhere(lambda: fast(ZERO))) == (1, 0)
            assert elsewhere(lambda: fast(ZERO)) == 0
        assert (fast(ZERO), acts["5"]) == (0, 1)
    assert len(graphs) == (2 if stands_by else 4)
    blocks.close()
    assert state_of(model[0]) == before
