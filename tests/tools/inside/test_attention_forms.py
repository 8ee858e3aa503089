"""Ways to attend that are in no library, each against the same attention in four dimensions."""

import math
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from hookkit._torch import versions
from tests.helpers import needs_torch_2_13
from tests.tools.inside.reference import (
    BATCH,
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

SINKS = torch.linspace(0, 3, HEADS).view(1, HEADS, 1, 1)


def folded(q, k, v, attend=lambda q, k, v: torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)):
    q, k, v = (by_heads(x).reshape(-1, LENGTH, DEPTH) for x in (q, k, v))
    return attend(q, k, v).view(BATCH, HEADS, LENGTH, DEPTH)


def folded_with_a_bias(q, k, v):
    bias = BIAS.repeat(BATCH, 1, 1, 1).view(-1, 1, LENGTH)
    return folded(q, k, v, lambda q, k, v: bias.baddbmm(q, k.mT).softmax(-1) @ v)


def folded_heads_first(q, k, v):
    split = BATCH, LENGTH, HEADS, DEPTH
    q, k, v = (x.view(split).permute(2, 0, 1, 3).contiguous().flatten(0, 1) for x in (q, k, v))
    return ((q @ k.mT).softmax(-1) @ v).view(HEADS, BATCH, LENGTH, DEPTH).transpose(0, 1)


def folded_positions_first(q, k, v):
    q, k, v = (x.transpose(0, 1).reshape(LENGTH, -1, DEPTH).transpose(0, 1) for x in (q, k, v))
    return ((q @ k.mT).softmax(-1) @ v).view(BATCH, HEADS, LENGTH, DEPTH)


def folded_heads_first_in_two_steps(q, k, v):
    q, k, v = (by_heads(x).transpose(0, 1).flatten(0, 1) for x in (q, k, v))
    return ((q @ k.mT).softmax(-1) @ v).view(HEADS, BATCH, LENGTH, DEPTH).transpose(0, 1)


def folded_channels_first(q, k, v):
    q, k, v = (x.mT.reshape(BATCH * HEADS, DEPTH, LENGTH) for x in (q, k, v))
    probs = torch.einsum("bct,bcs->bts", q, k).softmax(-1)
    return torch.einsum("bts,bcs->bct", probs, v).view(BATCH, HEADS, DEPTH, LENGTH).mT


def with_sinks(q, k, v, shifts=False):
    q, k, v = map(by_heads, (q, k, v))
    scores = torch.cat(dim=-1, tensors=[SINKS.expand(BATCH, -1, LENGTH, -1), q @ k.mT])
    scores = scores - scores.amax(-1, keepdim=True) if shifts else scores
    return scores.softmax(-1)[..., 1:] @ v


def with_a_sink_of_zero(q, k, v):
    q, k, v = map(by_heads, (q, k, v))
    return functional.pad(q @ k.mT, (0, 1)).softmax(-1)[..., :-1] @ v


def one_key_head(q, k, v):
    return (by_heads(q) @ by_heads(k).mT).softmax(-1) @ by_heads(v)


def one_key_head_by_einsum(q, k, v):
    probs = torch.einsum("bhid,bjd->bhij", by_heads(q), k).softmax(-1)
    return torch.einsum("bhij,bjd->bhid", probs, v)


def in_groups(q, k, v):
    q, k, v = by_heads(q).unflatten(1, (2, 2)), by_heads(k), by_heads(v)
    probs = torch.einsum("bgrid,bgjd->bgrij", q, k).softmax(-1)
    return (probs @ v[:, :, None]).flatten(1, 2)


def flexible(q, k, v, kernel=flex_attention):
    if versions.RUNNING < (2, 13):
        pytest.skip("an older flex_attention cannot index a tensor in its score_mod")

    def add_bias(score, sample, head, query, key):
        return score + BIAS[0, head, 0, key]

    return kernel(*map(by_heads, (q, k, v)), score_mod=add_bias, scale=1.0, enable_gqa=True)


# How it is written, its number of key heads, and the reference's options.
FORMS = {
    "folded": (folded, 4, {}),
    "folded, fused": (partial(folded, attend=sdpa), 4, {}),
    "folded, with a bias": (folded_with_a_bias, 4, {"bias": BIAS}),
    "folded, heads first": (folded_heads_first, 4, {}),
    "folded, positions first": (folded_positions_first, 4, {}),
    "folded, heads first in two steps": (folded_heads_first_in_two_steps, 4, {}),
    "folded, channels first": (folded_channels_first, 4, {}),
    "sinks": (with_sinks, 4, {"sinks": SINKS}),
    "sinks, shifted": (partial(with_sinks, shifts=True), 4, {"sinks": SINKS}),
    "a sink of zero": (with_a_sink_of_zero, 4, {"sinks": torch.zeros(())}),
    "one key head": (one_key_head, 1, {}),
    "one key head, by einsum": (one_key_head_by_einsum, 1, {}),
    "groups": (in_groups, 2, {}),
    "flex": (flexible, 2, {"bias": BIAS}),
}
pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:The .grad attribute"),  # Dynamo's own look at a tensor
]


@pytest.fixture(autouse=True)
def _flex_backward_on_the_cpu(monkeypatch):
    """torch forbids it for want of a compiled kernel, but the plain one has a backward pass."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


@pytest.mark.parametrize("form", FORMS)
def test_parts_their_gradients_and_edits(form):
    function, key_heads, options = FORMS[form]
    module, given = Net(function), inputs(key_heads)
    for edited in None, *NAMES:
        check_parts(module, given, edited, **options)


@pytest.mark.parametrize("form", FORMS)
def test_no_bit_changes(form):
    module, given = Net(FORMS[form][0]), inputs(FORMS[form][1])
    plain = module(*given)
    with hk.list_paths(module) as rows, hk.capture(module, "", at=PARTS) as acts:
        assert torch.equal(module(*given), plain)
    shapes = {row.path: row.shape for row in rows if row.path in PARTS}
    assert shapes == {path: part.shape for path, part in acts[""].items()}
    with hk.capture(module, "", at=PARTS, grads=True):
        assert torch.equal(module(*given), plain)
    for path in PARTS:
        with hk.patch(module, "", torch.clone, at=path):
            assert torch.equal(module(*given), plain), path


def test_operations_and_parts_at_once():
    module, given = Net(folded), inputs()
    with hk.list_paths(module) as rows:
        module(*given)
    with ExitStack() as stack:
        for row in rows:
            if row.path.startswith("ops."):
                for path in row.path, f"{row.path}.input.0":
                    stack.enter_context(hk.patch(module, "", torch.clone, at=path))
        check_parts(module, given, "probs")


def test_a_term_of_relative_positions_that_comes_first():
    bias, positions = nn.Parameter(torch.zeros(HEADS, 1, DEPTH)), torch.randn(1, HEADS, DEPTH, 9)

    def conformer(q, k, v):
        q, k, v = map(by_heads, (q, k, v))
        relative = ((q + bias) @ positions)[..., :LENGTH]
        return ((q + bias) @ k.mT + relative).softmax(-1) @ v

    module, given = Net(conformer), inputs()
    with hk.patch(module, "", edit, at="attention.key"):
        output = module(*given)
    relative = (by_heads(given[0]) @ positions)[..., :LENGTH]
    assert_close(output, reference(*given, bias=relative, edited="key")[0])


@pytest.mark.slow
@needs_torch_2_13("its operator has other arguments")
@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_compiled_flex_attention(is_traced, monkeypatch):
    torch.compiler.reset()
    kernel = torch.compile(flex_attention, backend="aot_eager")
    if not is_traced:  # as when Dynamo has given up on its frame
        kernel, flag = flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
        monkeypatch.setattr(torch.nn.attention.flex_attention, flag, True)
    module, given = Net(partial(flexible, kernel=kernel)), inputs(2)
    with hk.capture(module, "", at=PARTS) as acts:
        output = module(*given)
    assert_close((output, acts[""]), reference(*given, bias=BIAS))
    with hk.patch(module, "", edit, at="attention.probs"):
        assert_close(module(*given), reference(*given, bias=BIAS, edited="probs")[0])


@needs_torch_2_13("an older flex_attention has no AuxRequest")
def test_flex_attentions_mask_and_log_sum_exp():
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, "cpu")
    options = {
        "block_mask": mask,
        "scale": 1.0,
        "return_aux": torch.nn.attention.flex_attention.AuxRequest(lse=True),
    }
    module, x = Net(lambda x: flex_attention(x, x, x, **options)), by_heads(inputs()[0])
    scores = (x @ x.mT + torch.full((LENGTH, LENGTH), -math.inf).triu(1)) * 2
    with hk.patch(module, "", lambda scores: 2 * scores, at="attention.scores"):
        output, more = module(x)
    assert_close([output, more.lse], [scores.softmax(-1) @ x, scores.logsumexp(-1)])


def test_a_child_with_no_weights_and_its_parent_both_have_the_parts():
    class Parent(nn.Sequential):
        def forward(self, *given):
            return self[0](*map(by_heads, given))

    for attend in sdpa, lambda q, k, v: (q @ k.mT).softmax(-1) @ v:
        module, given = Parent(Net(attend)), inputs()
        with hk.capture(module, "", "0", at=PARTS) as acts:
            module(*given)
        assert_close([*acts.values()], 2 * [reference(*given)[1]])


# --- Several attentions ---------------------------------------------------------------------------


def one_after_another(x, y):
    return (x @ x.mT).softmax(-1) @ x + sdpa(y, y, y)


def side_by_side(x, y):
    first, second = x @ x.mT, y @ y.mT
    first, second = first.softmax(-1), second.softmax(-1)
    return first @ x + second @ y


def second_in_a_checkpoint(x, y):
    return sdpa(x, x, x) + checkpoint(sdpa, y, y, y, use_reentrant=False)


@pytest.mark.parametrize("function", [one_after_another, side_by_side, second_in_a_checkpoint])
def test_several_attentions_are_numbered(function):
    module, (x, y) = Net(function), torch.randn(2, 1, 2, 3, 4, requires_grad=True)
    paths = [f"attention.{n}.{name}" for n in (0, 1) for name in NAMES]
    with hk.list_paths(module) as rows, hk.capture(module, "", at=paths) as acts:
        module(x, y)
    assert [row.path for row in rows if row.path.startswith("attention")] == paths
    probs = [(t @ t.mT).softmax(-1) for t in (x, y)]
    expected = [[t, t, t, t @ t.mT, p, p @ t] for t, p in zip((x, y), probs, strict=True)]
    assert_close([*acts[""].values()], expected[0] + expected[1])

    with hk.patch(module, "", edit, at="attention.1.probs"):
        output = module(x, y)
    wanted = probs[0] @ x + edit(probs[1]) @ y
    assert_close(*([t, torch.autograd.grad(t.sum(), y)] for t in (output, wanted)))
    for at, message in {
        "attention.probs": r"choose among attention\.0\.probs, attention\.1\.probs",
        "attention.2.probs": "attends only 2 times",
    }.items():
        with pytest.raises(hk.HookError, match=message), hk.capture(module, "", at=at):
            module(x, y)


def test_the_only_attention_is_also_number_0():
    module, given = Net(folded), inputs()
    with hk.capture(module, "", at="attention.0.probs") as acts:
        module(*given)
    assert_close(acts[""], reference(*given)[1]["attention.probs"])


class Closed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: sdpa(x, x, x))


def attend(x):
    return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize(
    ("function", "at", "reason"),
    [
        (lambda x: [(s := x @ x.mT).softmax(-1), (2 * s).softmax(-1)], "probs", "more than once"),
        (lambda x: [(s := x @ x.mT).softmax(-1), s.mT.softmax(-1)], "probs", "more than once"),
        (lambda x: [attend(x), attend(torch.stack([x, x], 2))], "probs", "more than once"),
        (lambda x: [attend(x), attend(torch.stack([x, x], 2))], "1.probs", "a number of heads"),
        (lambda x: ((s := x @ x.mT).softmax(-1) - (2 * s).softmax(-1)) @ x, "0.heads", "mixed"),
        (lambda x: torch.cat([x @ x.mT, x @ x.mT], -1).softmax(-1), "probs", "joined to others"),
        (lambda x: (x @ x.mT).sigmoid() @ x, "probs", "sigmoid attention"),
        (lambda x: attend(x.transpose(0, 1).flatten(0, 1)), "probs", "a number of heads"),
        (lambda x: attend(x.flatten(1, 2).reshape(4, 3, 4)), "probs", "a number of heads"),
        (Closed.apply, "probs", "custom autograd.Function.*sdpa or eager"),
        (
            lambda x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x),
            "probs",
            "the kernel scaled_dot_product_flash_attention_for_cpu.*sdpa or eager",
        ),
    ],
)
def test_a_refusal_gives_its_reason(function, at, reason):
    module = Net(function)
    with pytest.raises(hk.HookError, match=reason), hk.capture(module, "", at=f"attention.{at}"):
        module(torch.randn(2, 2, 3, 4))


# --- Masks and memory -----------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("make_mask", "diagonal"), [(causal_upper_left, 1), (causal_lower_right, 3)]
)
def test_torchs_causal_masks(make_mask, diagonal):
    module = Net(lambda q, k, v: sdpa(*map(by_heads, (q, k, v)), attn_mask=make_mask(3, LENGTH)))
    q, k, v = inputs()
    check_parts(module, [q[:, :3], k, v], bias=torch.full((3, LENGTH), -math.inf).triu(diagonal))


def test_a_mask_of_another_class_is_refused():
    mask = torch.zeros(3, 3).as_subclass(type("Sliding", (torch.Tensor,), {}))
    module, x = Net(lambda x: sdpa(x, x, x, attn_mask=mask)), torch.randn(1, 1, 3, 4)
    with hk.capture(module, "", at="attention.heads") as acts:
        module(x)
    assert_close(acts[""].as_subclass(torch.Tensor), attend(x))
    with pytest.raises(hk.HookError, match="mask of class Sliding"):
        with hk.capture(module, "", at="attention.probs") as acts:
            module(x)
        acts[""]


@pytest.mark.parametrize("options", [{"is_causal": True}, {}])
def test_a_long_attention_under_autocast(options):
    x, slopes = torch.randn(1, 2, 1024, 8), torch.tensor([0.5, 0.25]).view(2, 1, 1)
    options = options or {"attn_mask": (slopes * torch.arange(1024.0)).expand(1, 2, 1024, -1)}
    module = Net(lambda x: sdpa(x, x, x, **options))
    with (
        torch.autocast("cpu", torch.bfloat16),
        hk.capture(module, "", at="attention.probs") as acts,
    ):
        output = module(x)
    assert_close(acts[""] @ x, output.float(), rtol=0, atol=0.05)


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for _, tensor in hk.leaves(result):
            storage = tensor.untyped_storage()
            self.alive[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(n for ref, n in self.alive.items() if not ref.expired()))
        return result


def test_watched_probabilities_take_little_more_than_their_own_memory(monkeypatch):
    monkeypatch.setattr(
        "hookkit._torch.operations._is_torchs_own", lambda mode: True
    )  # so it stays
    module = Net(lambda x: sdpa(x, x, x, is_causal=True))
    x = torch.randn(1, 4, 1024, 8, dtype=torch.bfloat16)
    with hk.capture(module, "", at="attention.probs", keep=lambda p: p[..., -1, :]):
        with PeakMemory() as memory:
            module(x)
    assert 4 <= memory.peak / (4 * 1024**2) <= 6


# --- One head -------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("kernel", [sdpa, lambda q, k, v: (q @ k.mT).softmax(-1) @ v])
def test_one_head_in_three_dimensions(kernel, is_checkpointed, name):
    weight = (torch.randn(3 * DEPTH, 3) / 4).requires_grad_()
    run = partial(checkpoint, kernel, use_reentrant=False) if is_checkpointed else kernel
    module = Net(lambda x: run(*functional.linear(x, weight).chunk(3, -1)))
    x, at = torch.randn(BATCH, LENGTH, 3), f"attention.{name}"
    expected, parts = reference(*functional.linear(x, weight).chunk(3, -1), edited=name)
    with hk.patch(module, "", edit, at=at), hk.capture(module, "", at=at) as acts:
        output = module(x)
        [grad] = torch.autograd.grad(output.square().sum(), weight)
    assert_close(acts[""], parts[at])
    assert_close(output, expected[:, 0])
    assert_close(
        grad, torch.autograd.grad(expected.square().sum(), weight)[0], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("name", NAMES)
def test_one_learned_query_for_the_whole_batch(name):
    query, weight = torch.randn(1, 1, DEPTH, requires_grad=True), torch.randn(2 * DEPTH, 3) / 4

    def pool(x):
        k, v = functional.linear(x, weight).chunk(2, -1)
        return (query * 1 @ k.mT).softmax(-1) @ v

    module, x, at = Net(pool), torch.randn(BATCH, LENGTH, 3), f"attention.{name}"
    given = query.expand(BATCH, -1, -1), *functional.linear(x, weight).chunk(2, -1)
    expected, parts = reference(*given, edited=name)
    with hk.patch(module, "", edit, at=at), hk.capture(module, "", at=at) as acts:
        output = module(x)
    assert_close((acts[""], output), (parts[at], expected[:, 0]))
    assert_close(*(torch.autograd.grad(each.sum(), query) for each in (output, expected)))


def test_a_module_for_each_head():
    head, x = Net(None), torch.randn(BATCH, LENGTH, 3)
    head.layers = nn.ModuleList(nn.Linear(3, DEPTH) for _ in "qkv")
    head.function = lambda x: sdpa(*(layer(x) for layer in head.layers))
    with hk.capture(head, "", at=PARTS) as acts:
        head(x)
    assert_close(acts[""], reference(*(layer(x) for layer in head.layers))[1])


def test_folded_heads_that_are_projected_do_not_pass_for_samples():
    module = Net(lambda x: attend(functional.linear(x.flatten(0, 1), torch.eye(4))))
    with pytest.raises(hk.PathError, match="a number of heads"):
        with hk.capture(module, "", at="attention.probs"):
            module(torch.randn(2, 2, 3, 4))


@pytest.mark.cpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.scaled_dot_product_attention(x, x, x),
        lambda x: (x @ x.mT).softmax(-1, dtype=torch.float32).to(x.dtype) @ x,
    ],
)
def test_the_listed_dtypes_are_those_that_a_capture_gets(function, autocast):
    module, x = Net(function), torch.randn(1, 2, 3, 4)
    with torch.autocast("cpu", enabled=autocast):
        with hk.list_paths(module) as rows:
            module(x if autocast else x.bfloat16())
        with hk.capture(module, "", at=PARTS) as acts:
            module(x if autocast else x.bfloat16())
    dtypes = {row.path: row.dtype for row in rows if row.path in PARTS}
    assert dtypes == {path: part.dtype for path, part in acts[""].items()}
    assert (dtypes["attention.probs"], dtypes["attention.heads"]) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("has_child", [False, True])
def test_a_step_that_a_cache_answers(has_child):
    """diffusers' Pyramid Attention Broadcast replaces `forward` on the module in this way."""
    module = Net(lambda x: attend(module.project(x) if has_child else x))
    module.project = nn.Linear(4, 4) if has_child else None
    x, forward, cache = torch.randn(1, 2, 3, 4), module.forward, []

    def cached(x):
        cache[:] = cache or [forward(x)]
        return cache[0]

    module.forward = cached
    with hk.capture(module, "", at="attention.probs") as acts:
        module(x)
        with pytest.raises(hk.PathError, match=r"ran no attention.*a cache") as caught:
            module(x)
    assert "sdpa" not in str(caught.value)
    assert acts.calls("")[0].shape == (1, 2, 3, 3)
