"""What a sweep must notice: metrics, models and neighbours that a shortcut would get wrong."""

import copy
import gc
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from hookkit.tools._sweep.calls import Mode
from tests.helpers import tiny_gpt2, tiny_llama
from tests.tools.sweep.models import Stack, after, batch_norm, ids


@pytest.fixture(autouse=True)
def shortcuts_for_few_cells(monkeypatch):
    """Or the smallest of these sweeps would be plain loops, with nothing to check."""
    monkeypatch.setattr("hookkit.tools._sweep.sweeping._LEAST_CELLS", 0)


@torch.no_grad()
def by_torch(model, where, x, metric, over, new=lambda h: torch.zeros_like(h)):
    """Each cell gets its own part of `new(value)`."""
    rows = []
    for module in hk.select(model, where).values():
        rows.append([])
        for number in range(x.shape[over]):

            def edit(module, args, h, number=number):
                return h.select_scatter(new(h).select(over, number), over % h.dim(), number)

            with module.register_forward_hook(edit, prepend=True):
                rows[-1].append(float(metric(model(x))))
    return torch.tensor(rows)


def check(model, x, metric, over=1, where="layers.*"):
    expected = by_torch(model, where, x, metric, over)
    grid = hk.sweep(model, where, 0, inputs=x, metric=metric, over=over)
    assert expected.unique().numel() > 1
    assert_close(grid.values.float(), expected, rtol=1e-4, atol=1e-5)


def causal(**options):
    return Stack(lambda self, layer, x: layer(x).tanh().cumsum(1), **options)


def rows_in_each_call(model):
    rows = []
    model.register_forward_pre_hook(lambda module, args: rows.append(len(args[0])))
    return rows


# --- Metrics ----------------------------------------------------------------------------------

KEEPING = {
    "a tensor": (lambda h: h, lambda kept, y: kept[0, -1, 3]),
    "a number": (lambda h: h[0, -1, 3].item(), lambda kept, y: kept),
    "an array": (lambda h: h.numpy(), lambda kept, y: y.sum() + kept[0, -1, 3]),
    "a truth": (lambda h: bool(h[0, -1, 3] == 0), lambda kept, y: float(kept)),
    "a rare truth": (lambda h: bool((h[0] == 0).sum() == 5), lambda kept, y: y.sum() + kept),
    "a rare event": (lambda h: h, lambda kept, y: y.sum() + ((kept[0] == 0).sum() == 5)),
}


@pytest.mark.parametrize("name", KEEPING)
def test_a_metric_that_reads_what_a_hook_kept(name):
    (keep, read), model, kept = KEEPING[name], causal(), []
    model.layers[1].register_forward_hook(lambda module, args, h: kept.append(keep(h)))
    check(model, torch.randn(2, 5, 4), lambda y: read(kept[-1], y), over=-1)


def test_a_metric_that_reads_what_a_hook_wrote_into_a_tensor():
    model, kept = causal(), torch.zeros(5, 4)
    model.layers[1].register_forward_hook(lambda module, args, h: [kept.copy_(h[0]), None][1])
    check(model, torch.randn(2, 5, 4), lambda y: y.sum() + ((kept == 0).sum() == 5), over=-1)


def test_labels_and_hooks_that_watch_leave_the_batches():
    model, labels = causal(), torch.randn(2, 5, 4)
    rows = rows_in_each_call(model)
    with hk.monitor(model, "layers.*"):
        check(model, torch.randn(2, 5, 4), lambda y: (y - labels).square().mean())
    assert max(rows) == 12


def forgiving(y):
    try:
        return len(y["text"].strip("0"))
    except Exception:
        return 0


@pytest.mark.parametrize(
    "metric",
    [
        lambda y: float(y["signs"] == [0, 0]),
        lambda y: sum(sign == 0 for sign in y["signs"]),
        lambda y: float(y["first"] == 0),
        lambda y: float(y["text"] == "00"),
        lambda y: float(y["text"] in {"00"}),
        forgiving,
    ],
)
@pytest.mark.parametrize("with_floats", [0, 1])
def test_a_metric_that_compares_decoded_outputs(metric, with_floats):
    def decode(x):
        signs = x[:, 3, 0].sign().int().tolist()
        return {"y": x, "signs": signs, "first": signs[0], "text": "".join(map(str, signs))}

    model = Stack(lambda self, layer, x: layer(x), decode)
    check(model, torch.randn(2, 5, 4), lambda y: metric(y) + with_floats * y["y"].sum())


def test_a_metric_that_writes_into_the_output():
    model = causal()
    rows = rows_in_each_call(model)
    check(model, torch.randn(2, 5, 4), lambda y: y.add_(1).square().mean())
    assert max(rows) == 12


def test_a_sweep_that_moves_nothing_warns():
    model = Stack(lambda self, layer, x: (layer(x), x.sin())[1])
    with pytest.warns(hk.HookWarning, match="nothing reads"):
        grid = hk.sweep(model, "layers.*", 0, inputs=torch.ones(2, 5, 4), metric=torch.sum, over=1)
    assert_close(grid.values, torch.ones(40).sin().sin().sin().sum().expand(3, 5))


# --- Tolerances -------------------------------------------------------------------------------


class Masked(nn.Module):
    def __init__(self, fill, dropout=0.0):
        super().__init__()
        self.layers, self.lstm = nn.ModuleList([nn.Linear(4, 4)]), nn.LSTM(4, 4)
        self.fill, self.dropout = fill, nn.Dropout(dropout)

    def forward(self, x):
        logits = self.dropout(self.lstm(self.layers[0](x))[0])
        return logits.index_fill(-1, torch.tensor([0]), self.fill)


@pytest.mark.parametrize("fill", [-1e4, -1e8, -torch.inf])
def test_masked_logits_hide_nothing(fill):
    x, metric = torch.randn(5, 2, 4), lambda y: y[..., 1:].sum()
    check(Masked(fill), x, metric, over=0)
    with pytest.raises(hk.HookError, match="two results"):
        hk.sweep(Masked(fill, 0.1), "layers.*", 0, inputs=x, metric=metric, over=0)


@pytest.mark.parametrize("estimate", [False, True])
def test_an_adapters_dropout_in_bfloat16_is_refused(estimate):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.05, init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(), config).bfloat16().train()
    options = {"inputs": {"input_ids": ids(2, 4)}, "metric": lambda out: out.logits[0, -1, 5]}
    with pytest.raises(hk.HookError, match="two results"):
        hk.sweep(model, "**.layers.*", 0, **options, estimate=estimate)


@pytest.mark.parametrize("estimate", [False, True])
def test_the_slightest_random_draw_is_refused(estimate):
    model = after(lambda y: y + 1e-5 * torch.randn_like(y))()
    with pytest.raises(hk.HookError, match="two results"):
        hk.sweep(model, "layers.*", 0, inputs=torch.ones(2, 4), metric=torch.sum, estimate=estimate)


def test_a_draw_that_changes_nothing_is_allowed():
    check(after(lambda y: y + 0 * torch.rand(()))(), torch.randn(2, 5, 4), torch.sum)


def test_randomness_from_outside_torch_is_refused():
    rng = random.Random(0)
    model = after(lambda y: y + rng.random())()
    with pytest.raises(hk.HookError, match=r"two results.*greatest effect"):
        hk.sweep(model, "layers.*", 0, inputs=torch.randn(2, 5, 4), metric=torch.sum, over=1)


def test_a_sum_whose_order_varies_under_autocast():
    rng = random.Random(0)

    def step(self, layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            return sum(rng.sample([layer(x * scale) for scale in (0.2, 0.3, 0.5, 0.7)], 4)).float()

    model, x, metric = Stack(step), torch.randn(2, 5, 4), lambda y: y.square().mean()
    assert not torch.equal(model(x), model(x))
    grid = hk.sweep(model, "layers.*", 0, inputs=x, metric=metric, over=1)
    assert_close(grid.values, by_torch(model, "layers.*", x, metric, 1), rtol=0.02, atol=0)


# --- Neighbours -------------------------------------------------------------------------------


@pytest.mark.parametrize("how", ["patch", "result", "write", "pre-hook", "global"])
@pytest.mark.parametrize("index", [(0,), (-1,), (0, 1)])
def test_a_neighbour_that_holds_one_row_still(how, index):
    """It changes nothing in the cell with no edit, and with `(0, 1)` nothing in most others."""
    model, x = causal(), torch.randn(2, 5, 4)
    last, at = model.layers[2], "input.0" if how == "pre-hook" else "output"
    with hk.capture(model, last, at=at) as acts:
        model(x)
    still = acts[last][index]

    def write(module, args, h):
        if module is last:
            h[index] = still

    def held(h):
        write(last, (), h := h.clone())
        return h

    neighbour = {
        "patch": lambda: hk.patch(model, last, still, index=index),
        "result": lambda: last.register_forward_hook(lambda module, args, h: held(h)),
        "write": lambda: last.register_forward_hook(write),
        "pre-hook": lambda: last.register_forward_pre_hook(lambda module, args: held(args[0])),
        "global": lambda: nn.modules.module.register_module_forward_hook(write),
    }
    with neighbour[how]():
        check(model, x, torch.sum, where="layers.0")


def test_a_sweep_inside_a_patch_of_row_0():
    model = causal()
    with hk.patch(model, "layers.2", 3.0, index=0):
        check(model, torch.randn(2, 5, 4), torch.sum, where=["layers.0", "layers.1"])


# --- Estimates --------------------------------------------------------------------------------


@pytest.mark.parametrize("where", ["layers.*", "layers.0"])
@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: torch.no_grad()(layer)(x),
        lambda layer, x: layer(x).detach(),
        lambda layer, x: checkpoint(layer, x.detach().requires_grad_(), use_reentrant=True),
    ],
)
def test_an_estimate_that_autograd_does_not_reach(run, where):
    model = Stack(lambda self, layer, x: run(layer, x) if layer is self.layers[0] else layer(x))
    with pytest.raises(hk.HookError, match=r"does not reach 'output' of 'layers\.0'"):
        hk.sweep(model, where, 0, inputs=torch.randn(2, 5, 4), metric=torch.sum, estimate=True)


def test_an_estimate_through_a_checkpoint():
    model = Stack(lambda self, layer, x: checkpoint(lambda h: layer(h) * 2, x, use_reentrant=False))
    x = torch.randn(2, 5, 4)
    grid = hk.sweep(model, "layers.*", 0, inputs=x, metric=torch.sum, over=1, estimate=True)
    assert_close(grid.values, by_torch(model, "layers.*", x, torch.sum, 1), rtol=1e-4, atol=1e-4)


# --- Edits that could mean two things ---------------------------------------------------------


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize(
    ("shapes", "keep", "message"),
    [
        ([(2, 6, 4)], None, r"capture has the shape \(2, 6, 4\).*one length"),
        ([(2, 4, 4)], None, r"capture has the shape \(2, 4, 4\)"),
        ([(2, 5, 4)], lambda h: h.mean(0), "keepdim=True"),
        ([(2, 5, 4)] * 2, None, "holds 2 calls of 'layers.0', and the model makes 1"),
    ],
)
def test_a_capture_that_does_not_pair_with_the_run(shapes, keep, message, estimate):
    model, options = Stack(), {"inputs": torch.randn(2, 5, 4), "metric": torch.sum, "over": 1}
    with hk.capture(model, "layers.*", keep=keep) as clean:
        for shape in shapes:
            model(torch.randn(shape))
    with pytest.raises(hk.HookError, match=message):
        hk.sweep(model, "layers.*", clean, **options, estimate=estimate)


def test_a_mean_of_heads_with_as_many_prompts_as_heads():
    model, tokens, name, at = tiny_gpt2(), ids(2, 4), "transformer.h.0.attn", "attention.heads"
    with hk.capture(model, name, at=at) as acts:
        model(tokens)
    options = {"inputs": tokens, "metric": lambda out: out.logits[0, -1, 5], "at": at, "over": 1}
    with pytest.raises(hk.HookError, match="keepdim=True"):
        hk.sweep(model, name, acts[name].mean(0), **options)
    grid = hk.sweep(model, name, acts[name].mean(0, keepdim=True), **options)
    for head in range(2):
        with hk.patch(model, name, acts[name][:, head].mean(0), at=at, index=np.s_[:, head]):
            assert_close(grid.values[0, head], options["metric"](model(tokens)))


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize(
    ("shape", "over", "is_clear"),
    [
        *[((4,), 1, True), ((1, 4), 1, True), ((4, 4), 0, True), ((), -1, True)],
        *[((4, 4, 4), -1, True), ((1, 4, 1), 1, True)],
        *[((4, 4), 1, False), ((4,), -1, False), ((4, 1), 2, False)],
    ],
)
def test_a_tensor_as_the_edit(shape, over, is_clear, kind, estimate):
    model, x = Stack(lambda self, layer, x: layer(x)), torch.randn(4, 4, 4)
    edit, options = torch.randn(shape), {"inputs": x, "metric": torch.sum, "over": over}
    if not is_clear:
        with pytest.raises(hk.HookError, match="something else for one cell"):
            hk.sweep(model, "layers.*", kind(edit), **options, estimate=estimate)
        return
    grid = hk.sweep(model, "layers.*", kind(edit), **options, estimate=estimate)
    expected = by_torch(model, "layers.*", x, torch.sum, over, edit.expand_as)
    assert_close(grid.values, expected, rtol=1e-4, atol=1e-4)


# --- What is left behind ----------------------------------------------------------------------


def test_ctrl_c_as_any_block_ends():
    """A signal can arrive as `__exit__` begins, before any `try` in it."""
    compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling())[1], backend="eager")
    assert compiled(torch.ones(2))
    model, x = batch_norm(), torch.randn(2, 5, 4)
    before = copy.deepcopy(model.state_dict())
    for moment in itertools.count():
        ends = itertools.count()

        def interrupt(frame, event, arg, ends=ends, moment=moment):
            is_end = frame.f_code.co_name in ("_exit", "__exit__") and is_the_sweeps(frame.f_back)
            if is_end and next(ends) == moment:
                raise KeyboardInterrupt

        earlier = sys.gettrace()
        sys.settrace(interrupt)
        try:
            hk.sweep(model, "layers.1", 0, inputs=x, metric=torch.sum, over=0)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        assert not hk.list_hooks(model)
        assert torch.is_grad_enabled()
        assert not isinstance(torch.overrides._get_current_function_mode(), Mode)
        assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert moment > 20
    assert compiled(x)


def is_the_sweeps(frame):
    while frame.f_globals["__name__"] in ("contextlib", "hookkit._torch.dynamo"):
        frame = frame.f_back
    return "._sweep" in frame.f_globals["__name__"]


@pytest.mark.slow
@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("build", [causal, after(lambda y: y - y.mean(0))])
def test_activations_are_freed_without_the_collector(build, estimate, no_gc):
    model, x = build(), torch.randn(2, 13, 4)
    rows_in_each_call(model)
    hk.sweep(model, "layers.*", 0, inputs=x, metric=torch.norm, over=1, estimate=estimate)
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each is not x]
    assert [tensor.shape for tensor in tensors if tensor.shape[1:] == (13, 4)] == []
