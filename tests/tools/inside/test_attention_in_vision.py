"""Attention as vision models write it: in windows, on a convolution's map, or with a child."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.tools.inside.reference import (
    BIAS,
    DEPTH,
    HEADS,
    LENGTH,
    NAMES,
    PARTS,
    Net,
    by_heads,
    check_parts,
    edit,
    inputs,
    reference,
    sdpa,
)

pytestmark = pytest.mark.cpu


def written(q, k, v):
    return ((1 * q) @ k.mT).softmax(-1) @ v


def by_einsum(q, k, v):
    probs = torch.einsum("...id,...jd->...ij", q, k).softmax(-1)
    return torch.einsum("...ij,...jd->...id", probs, v)


def check_everything(module, given, **options):
    for edited in None, *NAMES:
        check_parts(module, given, edited, **options)
    plain = module(*given)
    with hk.list_paths(module, "") as rows, hk.capture(module, "", at=PARTS) as acts:
        assert torch.equal(module(*given), plain)
    shapes = {row.path: row.shape for row in rows if row.path in PARTS}
    assert shapes == {path: part.shape for path, part in acts[""].items()}
    with ExitStack() as stack:
        for path in PARTS:
            stack.enter_context(hk.patch(module, "", torch.clone, at=path))
        assert torch.equal(module(*given), plain)


def random(batch, heads, length=LENGTH):
    return [torch.randn(batch, length, heads * DEPTH) / 2 for _ in "qkv"]


# --- Windows --------------------------------------------------------------------------------------
# The inputs have a window to a row, as the reference and the tools have them.


def windows_first(attend, windows, *given):
    split = (x.view(2, *windows, LENGTH, -1).unflatten(-1, (-1, DEPTH)) for x in given)
    return attend(*(x.transpose(-2, -3) for x in split)).flatten(0, -4)


def heads_first(attend, windows, *given):
    """The heads are split off before the windows are."""
    split = (by_heads(x.view(2, -1, x.shape[-1])).unflatten(2, (-1, LENGTH)) for x in given)
    return attend(*(x.contiguous() for x in split)).transpose(1, 2).flatten(0, 1)


def interleaved(attend, windows, *given):
    """Neighbours belong to different windows, and one tensor holds queries, keys and values."""
    joined = torch.cat(given, -1).view(2, -1, LENGTH, 3 * given[0].shape[-1]).transpose(1, 2)
    split = joined.reshape(*joined.shape[:3], 3, -1, DEPTH).permute(3, 0, 4, 2, 1, 5)
    return attend(*split.unbind()).transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("attend", [sdpa, written, by_einsum])
@pytest.mark.parametrize(
    ("layout", "windows", "heads"),
    [
        (windows_first, [2], 2),
        (windows_first, [3], 1),
        (windows_first, [1], 3),
        (windows_first, [2, 2], 2),
        (heads_first, [2], 2),
        (interleaved, [2], 2),
        (interleaved, [3], 1),
    ],
)
def test_windows_are_folded_into_the_batch(layout, windows, heads, attend):
    given = random(2 * torch.Size(windows).numel(), heads)
    check_everything(Net(partial(layout, attend, windows)), given)


def test_a_mask_for_each_window():
    mask = torch.randn(3, 1, LENGTH, LENGTH)
    module = Net(partial(windows_first, partial(sdpa, attn_mask=mask), [3]))
    check_everything(module, random(6, 2), bias=mask.repeat(2, 1, 1, 1))


@pytest.mark.parametrize("attend", [sdpa, written])
def test_windows_that_cannot_be_told_from_heads_are_refused(attend):
    module = Net(lambda x: attend(x, x, x))
    with pytest.raises(hk.PathError, match="no reshape before them"):
        with hk.capture(module, "", at="attention.probs"):
            module(torch.randn(2, 2, 2, 3, 4))


def test_windows_that_are_cut_outside_a_checkpoint_cannot_be_edited_in_it():
    module = Net(partial(windows_first, partial(checkpoint, sdpa, use_reentrant=False), [2]))
    with pytest.raises(hk.HookError, match="checkpoints only a part"):
        with hk.patch(module, "", edit, at="attention.probs"):
            module(*(x.requires_grad_() for x in random(4, 2)))


# --- Maps -----------------------------------------------------------------------------------------


def on_maps(function):
    """A module that calls `function` on maps of 2 by 3, which come from a child."""
    module = Net(lambda *given: function(*map(module.to_map, given)))
    module.to_map = nn.Sequential(Net(lambda x: x.mT.unflatten(2, (2, 3)).contiguous()))
    return module


def heads_in_one_reshape(attend, heads, *given):
    q, k, v = (x.reshape(2 * heads, DEPTH, 6).mT for x in given)
    return attend(q, k, v).view(2, heads, 6, DEPTH)


def heads_in_three_steps(attend, heads, *given):
    split = (x.reshape(2, heads, DEPTH, 2, 3).permute(0, 1, 3, 4, 2) for x in given)
    return attend(*(x.reshape(2 * heads, 6, DEPTH) for x in split)).view(2, heads, 6, DEPTH)


@pytest.mark.parametrize("attend", [sdpa, written])
@pytest.mark.parametrize(
    ("layout", "heads"),
    [(heads_in_one_reshape, 3), (heads_in_three_steps, 3), (heads_in_three_steps, 1)],
)
def test_heads_from_the_channels_of_a_map(layout, heads, attend):
    check_everything(on_maps(partial(layout, attend, heads)), random(2, heads, 6))


@pytest.mark.parametrize("attend", [sdpa, written])
def test_windows_of_a_map_whose_heads_are_in_the_batch(attend):
    def in_windows(*given):
        maps = (x.view(2, 4, LENGTH, -1).permute(0, 3, 1, 2) for x in given)
        heads = attend(*(x.reshape(6, DEPTH, 4, LENGTH).permute(0, 2, 3, 1) for x in maps))
        return heads.unflatten(0, (2, 3)).transpose(1, 2).flatten(0, 1)

    check_everything(Net(in_windows), random(8, 3))


@pytest.mark.parametrize("is_child", [False, True])
def test_one_head_from_convolutions_with_transposed_probabilities(is_child):
    layer = nn.Conv2d(DEPTH, DEPTH, 1, bias=False)
    nn.init.dirac_(layer.weight)
    convolve = layer if is_child else partial(functional.conv2d, weight=layer.weight)

    def attend(*maps):
        q, k, v = (x.reshape(2, DEPTH, 6) for x in [*map(convolve, maps)])
        probs = torch.bmm(q.permute(0, 2, 1), k).softmax(2)
        return torch.bmm(v, probs.permute(0, 2, 1)).mT[:, None]

    module = on_maps(attend)
    module.layer = layer
    check_everything(module, random(2, 1, 6))


def test_a_bias_whose_reshape_looks_like_a_fold():
    """Batch times heads is 16, and so is the number of positions."""
    bias = torch.randn(16, 4, 4, 16)

    def attend(*given):
        q, k, v = (by_heads(x).flatten(0, 1) for x in given)
        return ((q @ k.mT + bias.reshape(16, 16, 16)).softmax(-1) @ v).view(8, 2, 16, DEPTH)

    check_everything(Net(attend), random(8, 2, 16), bias=bias.view(8, 2, 16, 16))


# --- Children -------------------------------------------------------------------------------------


class Biased(nn.Module):
    def __init__(self, then=lambda scores: scores):
        super().__init__()
        self.bias, self.then = nn.Parameter(BIAS.clone()), then

    def forward(self, scores):
        return self.then(scores + self.bias)


def with_child(child, finish=lambda x: x):
    module = Net(
        lambda q, k, v: finish(module.child(by_heads(q) @ by_heads(k).mT)) @ by_heads(v),
    )
    module.child = child
    return module


@pytest.mark.parametrize(
    ("child", "finish"),
    [
        (Biased(), partial(torch.softmax, dim=-1)),
        (Biased(partial(torch.softmax, dim=-1)), torch.clone),
        (nn.Sequential(Biased(), nn.Softmax(-1), nn.Dropout(0.0)), torch.clone),
    ],
)
def test_a_child_adds_the_bias_or_takes_the_softmax(child, finish):
    check_everything(with_child(child, finish), inputs(), bias=BIAS)


def test_that_child_in_a_checkpoint():
    module = with_child(Biased(nn.Softmax(-1)))
    module.function = partial(checkpoint, module.function, use_reentrant=False)
    given = [x.requires_grad_() for x in inputs()]
    with hk.patch(module, "", edit, at="attention.probs"):
        grads = torch.autograd.grad(module(*given).sin().sum(), given)
    expected = reference(*given, bias=BIAS, edited="probs")[0]
    assert_close(grads, torch.autograd.grad(expected.sin().sum(), given))


def test_a_softmax_in_a_hook_on_that_child_is_not_the_attentions():
    module, seen = with_child(Biased(nn.Softmax(-1))), []
    module.child.register_forward_pre_hook(lambda _, args: seen.append(args[0].softmax(-1)))
    check_parts(module, inputs(), "probs", bias=BIAS)


def test_a_child_that_mixes_the_heads_scores_is_refused():
    module = with_child(nn.Conv2d(HEADS, HEADS, 1), partial(torch.softmax, dim=-1))
    with pytest.raises(hk.PathError, match="mixed across heads"):
        with hk.capture(module, "", at="attention.query"):
            module(*inputs())


# --- Between the softmax and the values -----------------------------------------------------------


@pytest.mark.parametrize("part", ["value", "heads"])
@pytest.mark.parametrize(
    "change",
    [
        lambda probs: 0.5 * probs + 0.5 * BIAS.softmax(-1),
        lambda probs: probs.masked_fill(BIAS > 0, 0),
        lambda probs: probs.mul_(2),
        lambda probs: probs.flip(1),
    ],
)
def test_changed_probabilities_are_refused(change, part):
    module = with_child(nn.Softmax(-1), change)
    with pytest.raises(hk.PathError, match="changed before they meet the values"):
        with hk.capture(module, "", at=f"attention.{part}"):
            module(*inputs())


@pytest.mark.parametrize(
    "step",
    [
        lambda probs: functional.dropout(probs * 1.0),
        lambda probs: probs / probs.sum(-1, keepdim=True),
        lambda probs: torch.where(probs.isnan(), torch.zeros_like(probs), probs),
    ],
)
def test_dropout_and_steps_that_keep_the_numbers_are_no_change(step):
    module, given = with_child(nn.Softmax(-1), step), inputs()
    with hk.capture(module, "", at=PARTS) as acts:
        output = module(*given)
    assert_close(acts[""], reference(*given)[1] | {"attention.heads": output})
