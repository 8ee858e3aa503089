"""Sweeps by example and with an index, against loops of torch's own hooks."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import tiny_llama
from tests.tools.sweep.models import Stack, after, batch_norm, ids

LENGTHS = torch.tensor([5, 2, 4])


def by_hand(model, modules, cells, masked_edit, run, estimate, register="register_forward_hook"):
    """`masked_edit(module, cell, value)` is the edited value. `run()` gives the metric."""

    def one(module, cell):
        strength = torch.tensor(0.0 if estimate else 1.0, requires_grad=True)

        def hook(_, args, *output):
            old = (output or args)[0]
            return old + strength * (masked_edit(module, cell, old.detach()) - old.detach())

        with getattr(module, register)(hook):
            value = run()
            if not estimate:
                return value.detach()
            slopes = [
                torch.autograd.grad(v, strength, retain_graph=True)[0] for v in value.view(-1)
            ]
            return value.detach() + torch.stack(slopes).view_as(value)

    rows = [[one(m, cell) for cell in itertools.product(*map(range, cells))] for m in modules]
    return torch.stack([torch.stack(row).view((*cells, *row[0].shape)) for row in rows])


def by_example(output):
    return output.flatten(1).square().mean(1)


def last_row_reads_the_first(x):
    return torch.cat([x[:-1], x[-1:] + x[:1]]) if len(x) > 1 else x


MODELS = {
    "independent": Stack,
    "checkpointed": lambda: Stack(lambda _, f, x: checkpoint(f, x, use_reentrant=False).tanh()),
    "batch norm": batch_norm,
    "neighbours": after(lambda x: x + 0.1 * x.roll(1, 0)),
    "one pair": after(last_row_reads_the_first),
    "reordered": lambda: Stack(finish=lambda x: x.flip(0)),
}


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_by_example(name, estimate):
    model, x = MODELS[name](), torch.randn(17 if name == "one pair" else 3, 5, 4)
    options = {"inputs": x, "metric": by_example, "over": 1, "estimate": estimate}
    grid = hk.sweep(model, "layers.*", 0, **options)

    def zeroed(_, cell, value):
        return value.index_fill(1, torch.tensor(cell), 0)

    expected = by_hand(model, model.layers, [5], zeroed, lambda: by_example(model(x)), estimate)
    assert_close(grid.values, expected)
    assert_close(grid.baseline, by_example(model(x)))


@pytest.mark.parametrize("over", [0, (), (0, 2)])
def test_an_estimate_by_example_of_a_value_with_time_first(over):
    model = Stack(lambda _, layer, x: layer(x.transpose(0, 1)).transpose(0, 1).cumsum(1))
    x = torch.randn(4, 4, 4)
    options = {"inputs": x, "metric": lambda out: out.sum((1, 2)), "over": over}
    exact = hk.sweep(model, "layers.*", 0, **options)  # the model and the metric are linear
    estimated = hk.sweep(model, "layers.*", 0, **options, estimate=True)
    assert_close(estimated.values, exact.values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_independent_examples_take_three_backward_passes(dtype):
    model, passes = Stack().to(dtype), []

    def metric(output):
        output.register_hook(passes.append)
        return by_example(output)

    x = torch.randn(64, 5, 4, dtype=dtype)
    grid = hk.sweep(model, "layers.*", 0, inputs=x, metric=metric, over=1, estimate=True)
    assert (len(passes), grid.values.shape) == (3, (3, 5, 64))


def padded(side):
    real = torch.arange(5) < LENGTHS[:, None]
    real = real.flip(1) if side == "left" else real
    return {"input_ids": ids(3, 5) * real, "attention_mask": real.long()}, real.cumsum(1) * real - 1


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("over", [1, 2, (1, 2)])
@pytest.mark.parametrize("key", ["last", "by prompt", "from 1"])
def test_heads_by_tokens(key, over, side, estimate):
    model, (inputs, positions) = tiny_llama(initializer_range=0.3), padded(side)
    is_last = positions == LENGTHS[:, None] - 1
    index, picked = {
        "last": (hk.tokens[-1], is_last),
        "by prompt": (hk.tokens[LENGTHS - 1], is_last),
        "from 1": (hk.tokens[1:], positions >= 1),
    }[key]
    projections, seen = [layer.self_attn.o_proj for layer in model.model.layers], {}
    hooks = [p.register_forward_pre_hook(lambda m, a: seen.update({m: a[0]})) for p in projections]
    with hk.capture(model, "**.self_attn", at="attention.heads") as clean:
        model(**inputs | {"input_ids": ids(3, 5)})
    for hook in hooks:
        hook.remove()

    def metric(output):
        return output.logits[is_last][:, 3]

    def patched(module, cell, value):
        mask = picked[:, None].repeat(1, 4, 1)
        for dim, at in zip(dims, cell, strict=True):
            mask &= (torch.arange(mask.shape[dim]) == at).view(-1, *[1] * (2 - dim))
        return seen[module].where(mask.transpose(1, 2).repeat_interleave(8, 2), value)

    dims = [over] if isinstance(over, int) else over
    sizes, register = [{1: 4, 2: 5}[dim] for dim in dims], "register_forward_pre_hook"
    expected = by_hand(
        model, projections, sizes, patched, lambda: metric(model(**inputs)), estimate, register
    )
    options = {"at": "attention.heads", "over": over, "index": index, "estimate": estimate}
    grid = hk.sweep(model, "**.self_attn", clean, inputs=inputs, metric=metric, **options)
    assert_close(grid.values, expected, atol=1e-4, rtol=1e-4)


INDICES = {
    "one position": np.s_[:, -1],
    "a slice": np.s_[:, 1:4],
    "features": np.s_[..., [0, 3]],
    "a position for each row": (torch.arange(3), LENGTHS - 1),
    "a mask": torch.arange(5) < LENGTHS[:, None],
    "with a new dimension": np.s_[None, 1],
}
WHOLE = torch.linspace(-1, 1, 20).view(1, 5, 4)
EDITS = {"a number": (2, lambda h: torch.full_like(h, 2)), "a function": (torch.neg, torch.neg)}
EDITS["a whole tensor"] = WHOLE, WHOLE.expand_as


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("over", [(), (1,), (-1,), (2, 1)])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("index", INDICES)
def test_any_index(index, edit, over, estimate):
    model, x, (edit, new) = Stack(), torch.randn(3, 5, 4), EDITS[edit]

    def edited(_, cell, value):
        mask = torch.zeros_like(value, dtype=torch.bool)
        mask[INDICES[index]] = True
        for dim, at in zip(over, cell, strict=True):
            mask &= (torch.arange(x.shape[dim]) == at).view(-1, *[1] * (2 - dim % 3))
        return new(value).where(mask, value)

    sizes = [x.shape[dim] for dim in over]
    expected = by_hand(model, model.layers, sizes, edited, lambda: model(x).sum(), estimate)
    options = {"over": over, "index": INDICES[index], "estimate": estimate}
    grid = hk.sweep(model, "layers.*", edit, inputs=x, metric=torch.sum, **options)
    assert_close(grid.values, expected)


def test_a_function_gets_what_it_would_in_a_loop():
    model, (inputs, _), shapes = tiny_llama(), padded("right"), set()

    def shapes_given(over, index):
        shapes.clear()
        options = {"inputs": inputs, "metric": lambda out: out.logits.sum(), "index": index}
        edit, at = lambda h: shapes.add(h.shape) or -h, "attention.heads"
        hk.sweep(model, "**.self_attn", edit, at=at, over=over, **options)
        return shapes

    assert shapes_given(1, hk.tokens[-1]) == shapes_given(1, np.s_[:, :, -1]) == {(3, 8)}
    assert shapes_given(1, np.s_[:, :, 1:]) == {(3, 4, 8)}
    assert shapes_given(2, hk.tokens[-1]) == {(1, 4, 8)}


def test_a_cell_with_no_part_is_not_run():
    model, calls = Stack(), []
    model.finish = lambda x: calls.append(len(x)) or x
    x = torch.randn(2, 50, 4)
    grid = hk.sweep(
        model, "layers.0", torch.neg, inputs=x, metric=torch.sum, over=1, index=np.s_[:, 7]
    )
    assert calls == [2, 2, 2]  # two with no edit, and the one cell
    assert (grid.values[0] != grid.baseline).nonzero().tolist() == [[7]]


def test_a_tensor_that_could_be_for_rows_or_for_positions_is_refused():
    options = {"inputs": torch.randn(3, 3, 4), "metric": torch.sum, "index": np.s_[:, -1]}
    with pytest.raises(hk.HookError, match="Give it all 3 dimensions"):
        hk.sweep(Stack(), "layers.0", torch.ones(3, 4), **options)


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("metric", [lambda y: y[0, :, 0], lambda y: y[:, 0], lambda y: y[:0, 0, 0]])
def test_a_metric_must_give_a_number_for_each_example(metric, estimate):
    with pytest.raises(hk.UsageError, match=r"one for each example, but gave the shape .* of 3\."):
        hk.sweep(
            Stack(), "layers.0", 0, inputs=torch.ones(3, 5, 4), metric=metric, estimate=estimate
        )


def test_a_metric_must_keep_its_shape():
    model, x = nn.Sequential(nn.Identity()), torch.ones(3, 9)
    with pytest.raises(hk.UsageError, match=r"shape \(3,\) with no edit, and \(0,\) with one"):
        hk.sweep(model, "0", 0, inputs=x, metric=lambda y: y[y.all(1), 0], over=1)
    assert not hk.list_hooks(model)


def test_three_cells_a_module_cost_less_than_the_loop():
    model, rows = nn.Sequential(*(nn.Linear(3, 3) for _ in range(12))), []
    for layer in model:
        layer.forward = lambda x, layer=layer: (
            rows.append(len(x)) or x + nn.Linear.forward(layer, x)
        )
    hk.sweep(model, "*", 0, inputs=torch.randn(1, 3), metric=torch.sum, over=1)
    assert sum(rows) < 36 * 12 / 1.4


def test_a_mean_for_each_head_is_not_taken_for_one_for_each_prompt():
    options = {"at": "attention.heads", "over": 1, "index": hk.tokens[-1], "inputs": ids(4, 5)}
    with pytest.raises(hk.HookError, match=r"Give it all 4 dimensions of \(4, 4, 5, 8\)"):
        hk.sweep(tiny_llama(), "**.self_attn", torch.ones(4, 8), metric=lambda out: 0, **options)
