"""What an edit is given, and what may stand for one."""

import collections
import copy
import dataclasses
from functools import partial, wraps
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.ecosystem.test_compiled_tools import Counting
from tests.helpers import Out, leaf, listed, tiny_gpt2, tiny_llama, torchscript

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
ALL = slice(None)


@pytest.fixture(params=["eager", "compiled"])
def runner(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda model: model
    return lambda model: torch.compile(lambda *a: model(*a), backend="aot_eager", fullgraph=True)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(4))

    def forward(self, n):
        return self.table[:n]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def through_data(tensor):
    tensor.data.zero_()
    return tensor


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [torch.Tensor.zero_, through_data])
def test_a_write_touches_only_the_edited_value(mode, edit):
    table, residual, x = Table(), Residual(nn.Dropout()).eval(), torch.ones(2)
    with mode(), hk.patch(table, "", edit), hk.patch(residual, "0", edit):
        assert listed([table(2), residual(x)]) == [[0, 0], [1, 1]]
    assert listed([table.table, x]) == [[1] * 4, [1, 1]]


def test_a_write_into_an_argument_touches_only_that_call(make, runner):
    class Blocks(nn.ModuleList):
        def forward(self, x, mask):
            return [block(x, mask) for block in self]

    model, mask = Blocks(make(lambda x, mask: x * mask) for _ in range(2)), torch.ones(1)
    with hk.patch(model, "0", lambda mask: mask.zero_(), at="input.mask"):
        assert listed([runner(model)(torch.ones(1), mask), mask]) == [[[0], [1]], [1]]


def test_what_comes_back_unchanged_is_the_models_own(make):
    module, x, notes = make(lambda x, notes, y: notes.append(1) or Out(x)), leaf(), []
    with hk.patch(module, "", lambda named: named | {"y": 2}, at="input"):
        with hk.patch(module, "", lambda out: out):
            assert module(x, notes, 1).y is x
    assert notes == [1]


def test_a_copy_that_is_asked_for_its_gradient_goes_on(make):
    module, kept = make(), []

    def retain(y):
        y.retain_grad()
        kept.append(y)
        return y

    with hk.patch(module, "", retain):
        module(leaf(1.0)).square().backward()
    assert kept[0].grad == 6


INDICES = [1, (ALL, -1), (..., slice(1, 3)), [0, 2], torch.tensor([2, 0]), (None, 0), (ALL, [0, 3])]


@pytest.mark.parametrize("kind", ["function", "number", "tensor", "capture"])
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_an_index(index, kind, runner):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    with hk.capture(model, "0") as other:
        model(-x)
    vector = torch.randn(model[0](x)[index].shape[-1], requires_grad=True)
    edit = {"function": torch.sin, "number": 2, "tensor": vector, "capture": other}[kind]
    h = model[0](x).clone()
    h[index] = (
        h[index].clone().sin()
        if kind == "function"
        else other["0"][index]
        if kind == "capture"
        else edit
    )
    with hk.patch(model, "0", edit, index=index):
        y = runner(model)(x)
    sources = model[0].weight, vector
    grads = (torch.autograd.grad(each.sum(), sources, allow_unused=True) for each in (y, h.tanh()))
    assert_close(y, h.tanh())
    assert_close(*grads)


def test_an_index_applies_to_each_tensor_and_takes_masks_and_arrays(make):
    numpy = pytest.importorskip("numpy")
    module, x = make(lambda x: (x, {"twice": 2 * x}, None)), torch.ones(3)
    for index in numpy.s_[1:], numpy.array([1, 2]), torch.tensor([False, True, True]), range(1, 3):
        with hk.patch(module, "", torch.neg, index=index):
            assert listed(module(x)) == ([1, -1, -1], {"twice": [2, -2, -2]}, None)


@pytest.mark.parametrize("constant", [2, 2.0, torch.tensor(2), torch.full((1, 4), 2.0).double()])
@pytest.mark.parametrize("at", ["input.0", "output", "ops.abs.0", "ops.abs.0.input.0"])
def test_a_constant_is_expanded(make, constant, at):
    module = make(lambda x: x.abs())
    with hk.patch(module, "", constant, at=at):
        assert_close(module(torch.ones(3, 4).half()), torch.full((3, 4), 2.0).half())


@pytest.mark.parametrize("way", ["direct", "plain", "reentrant"])
@pytest.mark.parametrize("source", ["memory", "disk", "another model"])
@pytest.mark.parametrize(
    ("at", "held"),
    [
        ("attention.heads", "attention.heads"),
        ("output.0", ["output", "input.0"]),
        ("input.hidden_states", "input.0"),
        ("output", "output"),
    ],
)
def test_a_capture_as_the_edit(at, held, source, way, tmp_path):
    model, where = tiny_gpt2().double(), "transformer.h.*.attn"
    donor, folder = copy.deepcopy(model), tmp_path / "acts" if source == "disk" else None
    donor = donor if source == "another model" else model
    with (
        hk.capture(donor, where, at=held, to=folder) as acts,
        hk.capture(donor, where, at=at) as own,
    ):
        donor(torch.tensor([[4, 5, 6]]))

    def by_hand(old, place):
        new = iter(hk.leaves(own[place.module]))
        return hk.map_leaves(lambda t: torch.cat([t[:, :1], next(new)[1][:, 1:]], 1), old)

    def result(patch, run):
        model.zero_grad()
        with patch:
            x = model.transformer.wte(torch.tensor([[1, 2, 3]]))
            logits = run(lambda x: model(inputs_embeds=x, use_cache=False).logits, x)
        logits.square().sum().backward()
        return logits, [weight.grad for weight in model.parameters()]

    run = partial(checkpoint, use_reentrant=way == "reentrant")
    edit = hk.load(folder) if folder else acts
    found = result(
        hk.patch(model, where, edit, at=at, index=(ALL, slice(1, None))),
        run if way != "direct" else lambda f, x: f(x),
    )
    assert_close(found, result(hk.patch(model, where, by_hand, at=at), lambda f, x: f(x)))


def test_each_call_gets_the_captured_call_of_its_number(make):
    module = make()
    with hk.capture(module) as two, hk.capture(module, keep=lambda t: t) as _:
        module(torch.tensor(1)), module(torch.tensor(2))
    with hk.patch(module, "", two):
        assert [module(torch.tensor(0)) for _ in range(2)] == [3, 6]
        with pytest.raises(hk.HookError, match=r"call 2 .* only 2 calls"):
            module(torch.tensor(0))


def test_another_tensor_compiles_nothing_new():
    torch.compiler.reset()
    model, counter, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), Counting(), torch.ones(3, 2)
    fast = torch.compile(lambda x: model(x), backend=counter, fullgraph=True)
    for _ in range(3):
        with hk.capture(model, "0") as acts:
            model(torch.randn(3, 2))
        with hk.patch(model, "0", acts, index=0), hk.patch(model, "1", torch.randn(2), index=1):
            assert_close(fast(x), model(x))
    assert counter.compiled == 1


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (0, {"index": 2}, r"does not fit the shape \(2, 3\): 2 is out of range for dimension 0"),
        (0, {"index": (..., [0, -4])}, "-4 is out of range for dimension 1"),
        (0, {"index": (0, 0, 0)}, "has 3 dimensions"),
        (0, {"index": torch.tensor([5])}, "index that does not fit"),
        (0, {"index": "head"}, "cannot index a tensor"),
        (torch.ones(2), {"index": 0}, r"shape \(2,\), which does not fit .* \(3,\)"),
        (lambda h: "text", {"index": 0}, "gave a str for a tensor"),
        (lambda h: h + 1, {}, r"takes 'output' of '0' for a tensor.*at='output\.0'"),
        (lambda h: h.sum(), {}, "for a tensor, but it is a tuple"),
        (lambda h: h * 2, {}, "for a tensor, but it is a tuple"),
        (lambda h: h * 0, {}, "for a tensor, but it is a tuple"),
        (0, {}, "gave a number where there was a tuple"),
        (0, {"calls": [True, False]}, "has booleans"),
        (0, {"calls": torch.tensor([True])}, "has booleans"),
        (0, {"calls": slice(-1, None)}, "from 0 up"),
    ],
)
def test_bad_edits(make, edit, options, message):
    model = nn.Sequential(make(lambda x: (x, None)))
    with pytest.raises(hk.HookError, match=message), hk.patch(model, "0", edit, **options):
        model(torch.ones(2, 3))
    assert not hk.list_hooks(model)


def test_a_capture_that_lacks_something(make):
    model = nn.Sequential(make(), make())
    with hk.capture(model, "0") as acts:
        model(torch.ones(2))
    with pytest.raises(hk.SelectionError, match="the capture has no '1'"):
        hk.patch(model, "*", acts)
    with pytest.raises(hk.HookError, match=r"has no 'input\.x' of '0', only \['output'\]"):
        hk.patch(model, "0", acts, at="input.x")
    with (
        pytest.raises(hk.HookError, match=r"\(2,\), which does not fit"),
        hk.patch(model, "0", acts),
    ):
        model(torch.ones(3))


@pytest.mark.parametrize(
    ("calls", "expected"), [(slice(1, None), [3, 0, 0]), (slice(0, 3, 2), [0, 3, 0])]
)
def test_a_slice_of_calls(make, calls, expected):
    module = make()
    with hk.patch(module, "", 0, calls=calls):
        assert [module(1) for _ in range(3)] == expected


@pytest.mark.parametrize("tool", [lambda m: hk.patch(m, "1", 0), lambda m: hk.skip(m, "1")])
def test_an_edit_that_was_never_applied(tool):
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    model.forward = lambda x: model[1].forward(x)
    with (
        pytest.raises(hk.HookError, match="of 1 was never applied, though the model ran"),
        tool(model),
    ):
        model(torch.ones(1))
    with pytest.warns(hk.HookWarning, match="never ran"), tool(model):
        pass


# --- Place.inputs --------------------------------------------------------------------------------


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 2}])
def test_steering_by_position_in_generate(options):
    model, direction = tiny_llama(pad_token_id=0).double(), torch.randn(32).double()
    prompts = [[5, 6, 7, 8, 9], [3, 4, 5]]
    usual = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    usual |= {"output_scores": True, "return_dict_in_generate": True}

    def alone(prompt):
        def hook(module, args, h):
            return h + (torch.arange(h.shape[1]) >= 2)[:, None] * direction

        with model.model.layers[0].register_forward_hook(hook):
            beams = options.get("num_beams", 1)
            return model.generate(torch.tensor([prompt]), use_cache=False, num_beams=beams, **usual)

    def steer(h, at):
        return h + (at.inputs["position_ids"] >= 2)[..., None] * direction

    ids = torch.tensor([prompts[0], [0, 0, *prompts[1]]])
    with hk.patch(model, "model.layers.0", steer):
        together = model.generate(ids, attention_mask=(ids > 0).long(), **usual, **options)
    expected = [*map(alone, prompts)]
    assert listed(together.sequences[:, -4:]) == [
        listed(each.sequences[0, -4:]) for each in expected
    ]
    assert_close(together.scores[-1], torch.cat([each.scores[-1] for each in expected]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_inputs_in_a_recomputation_and_for_gradients(reentrant):
    class Model(nn.Sequential):
        def forward(self, x, mask, scale=2):
            return checkpoint(lambda x: self[0](x).square(), x, use_reentrant=reentrant)

    def edit(h, at):
        return h * at.inputs["mask"] * at.inputs["scale"]

    model, x = Model(nn.Identity()), leaf(1.0, 2.0)
    masks = torch.tensor([[True, False], [False, True]])
    with hk.capture(model, "0", grads=True, keep=lambda t, at: t[at.inputs["mask"]]) as acts:
        with hk.patch(model, "0", edit):
            loss = sum(model(x, mask=mask).sum() for mask in masks)
        loss.backward()
    assert listed([x.grad, acts.calls("0"), acts.grads.calls("0")]) == [
        [8, 16],
        [[2], [4]],
        [[4], [8]],
    ]


def test_inputs_of_a_compiled_model(make):
    torch.compiler.reset()
    model = nn.Sequential(make())
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    with hk.capture(fast, "0", keep=lambda t, at: t + at.inputs["input"]) as acts:
        fast(torch.ones(()))
    assert acts["0"] == 4


def test_inputs_outside_a_call_of_the_model(make):
    model, places = nn.Sequential(make()), []
    with hk.patch(model, "0", lambda y, at: places.append(at) or at.inputs["input"]):
        assert model(1) == 1
        with pytest.raises(hk.HookError, match="none under way"):
            model[0](1)
    with pytest.raises(hk.HookError, match="none under way"):
        places[0].inputs  # noqa: B018


# --- skip ----------------------------------------------------------------------------------------


def test_a_skipped_block_is_as_if_it_were_not_there():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3]])
    shorter = copy.deepcopy(model)
    del shorter.transformer.h[0]
    with hk.skip(model, "transformer.h.0"):
        assert_close(model(ids, use_cache=False).logits, shorter(ids, use_cache=False).logits)
        with pytest.raises(hk.HookError, match=r"DynamicCache as '\w+'.*use_cache=False"):
            model(ids)


def test_only_the_rest_of_a_model_runs(runner):
    model, x = (
        nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2)),
        torch.randn(9, 2),
    )
    with hk.capture(model, "0") as acts:
        expected = model(x)
    model[0].weight = None
    with hk.skip(model, "0", acts):
        assert_close(runner(model)(-x), expected)
    assert acts["0"].min() < 0


def test_a_skip_gives_a_copy_with_a_gradient(make, runner):
    module, x = make(lambda x, scale: 1 / 0), leaf()
    with hk.skip(module, ""):
        runner(module)(x, 2).mul(5).sum().backward()
        assert module(scale=2, x=x).data_ptr() != x.data_ptr()
    assert listed(x.grad) == [5, 5]


def test_what_a_skip_refuses(make):
    module = make(lambda *args: 0)
    with pytest.raises(hk.UsageError, match="must be a Capture"):
        hk.skip(module, "", torch.ones(1))
    with hk.skip(module, ""):
        with pytest.raises(hk.HookError, match="no argument"):
            module()
        with pytest.raises(hk.HookError, match=r"SimpleNamespace as '1\.state'"):
            module(1, {"state": SimpleNamespace()})


@pytest.mark.parametrize("kept", [lambda h: h[:, -1], lambda h: h.mean(0)])
def test_a_capture_that_lost_a_dimension_is_not_indexed_from_the_front(make, kept):
    module, x = make(lambda x: x + 0), torch.arange(8.0).view(2, 2, 2)
    with hk.capture(module, "", keep=kept) as acts:
        module(x)
    with pytest.raises(hk.HookError, match="keepdim"), hk.patch(module, "", acts, index=(0, -1)):
        module(x)


@pytest.mark.parametrize(("keepdim", "index"), [(True, (slice(None), 1)), (False, (..., 1))])
def test_a_captured_mean_is_expanded_before_it_is_indexed(make, keepdim, index):
    module, x = make(lambda x: x + 0), torch.arange(12.0).view(2, 2, 3)
    with hk.capture(module, "", keep=lambda h: h.mean((0, 1), keepdim=keepdim)) as acts:
        module(x)
    expected = x.clone()
    expected[index] = x.mean((0, 1)).expand(x.shape)[index]
    with hk.patch(module, "", acts, index=index):
        assert_close(module(x), expected)


def test_a_tensor_does_not_stand_for_the_tuple_of_a_skipped_module():
    model = tiny_gpt2()
    with pytest.raises(hk.HookError, match="may return a tuple"), hk.skip(model, "**.attn"):
        model(torch.tensor([[1, 2], [3, 4]]), use_cache=False)


class Pair(nn.Module):
    def forward(self, x):
        return 2 * x, None


class ByVariable(nn.Module):
    def forward(self, x, rest=()):
        outputs = (2 * x,) + rest  # noqa: RUF005
        return outputs  # noqa: RET504


class ByFlag(nn.Module):
    def forward(self, x, with_weights=True):
        return (2 * x, None) if with_weights else 2 * x


class AsList(nn.Module):
    def forward(self, x):
        return [2 * x, None]


class ByMethod(nn.Module):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)

    inner = Pair.forward


class ByBase(Pair):
    def forward(self, x):
        return super().forward(x)


class ByChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(Pair())

    def forward(self, x):
        result = self.pair(x)
        return result  # noqa: RET504


class Unpacking(ByChild):
    def forward(self, x):
        def unused():
            return 1, 2

        x = self.pair(x)
        x = x[0]
        return x  # noqa: RET504


Named = collections.namedtuple("Named", "hidden weights")


def pair_of(x):
    return 2 * x, None


class AsNamedTuple(nn.Module):
    def forward(self, x):
        return Named(2 * x, None)


class ByFunction(nn.Module):
    def forward(self, x):
        return pair_of(x)


class ByConversion(nn.Module):
    def forward(self, x):
        return tuple(x * n for n in range(2))


class ByComprehension(nn.Module):
    def forward(self, x):
        return [x * n for n in range(2)]


class ByChunks(nn.Module):
    def forward(self, x):
        return x.repeat(1, 2).chunk(2, -1)


class ByMember(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Tanh(), Pair()])

    def forward(self, x):
        return self.layers[-1](x)


class ByLoop(ByMember):
    def forward(self, x):
        for _, layer in enumerate(self.layers):
            x = layer(x)
        return x


class WithNoSource(nn.Module):
    forward = eval("lambda self, x: (2 * x, None)")


def passing_on(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def adding_a_loss(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs), None

    return wrapper


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x, 3 * x


class WithPair(nn.Module):
    mode = "pair"

    def pair(self, x):
        return 2 * x, None


class ByCheckpointedLambda(WithPair):
    def forward(self, x):
        return checkpoint(lambda y: self.pair(2 * y), x, use_reentrant=False)


class ByCheckpointedPartial(WithPair):
    def forward(self, x):
        return checkpoint(partial(self.pair), x, use_reentrant=False)


class ByStoredPartial(WithPair):
    def __init__(self):
        super().__init__()
        self.run = partial(self.pair)

    def forward(self, x):
        return self.run(x)


class ByInnerFunction(WithPair):
    def forward(self, x):
        def run(y):
            return self.pair(y)

        return checkpoint(run, x, use_reentrant=False)


class UnderDecorator(WithPair):
    @passing_on
    def forward(self, x):
        return self.pair(x)


class ByDecorator(nn.Module):
    @adding_a_loss
    def forward(self, x):
        return 2 * x


class ByChoice(WithPair):
    def forward(self, x):
        run = self.pair if self.training else torch.tanh
        return run(x)


class ByName(WithPair):
    def forward(self, x):
        return getattr(self, self.mode)(x)


class ByAttribute(WithPair):
    def forward(self, x):
        self.last = self.pair(x)[:1]
        return self.last


class ByAutogradFunction(nn.Module):
    def forward(self, x):
        return TwoResults.apply(x)


class ByMaximum(nn.Module):
    def forward(self, x):
        return x.max(dim=0)


class ByPositionalMaximum(nn.Module):
    dim = -1

    def forward(self, x):
        return torch.max(x, self.dim)


class ByDeviation(nn.Module):
    def forward(self, x):
        return torch.std_mean(x, dim=0)


class ByVariance(nn.Module):
    def forward(self, x):
        return torch.var_mean(x, dim=0)


class ByPoolingFunction(nn.Module):
    def forward(self, x):
        return nn.functional.max_pool1d(x, 2, return_indices=True)


class BeforeStacking(nn.Module):
    def forward(self, x, as_list=True):
        features = [x, 2 * x]
        if as_list:
            return features
        features = torch.stack(features)
        return features  # noqa: RET504


class BySlice(nn.Module):
    def forward(self, x):
        features = [x, 2 * x]
        return features[::-1]


class Box:
    def __init__(self, hidden):
        self.hidden = hidden


hk.register_container(Box, lambda box: ([box.hidden], None), lambda children, _: Box(*children))


class AsRegistered(nn.Module):
    def forward(self, x):
        return Box(2 * x)


class Patched(nn.Tanh):
    def __init__(self):
        super().__init__()
        self.forward = MethodType(lambda self, x: (2 * x, None), self)


class TakingFromCheckpoint(WithPair):
    @torch.no_grad()
    def forward(self, x):
        x = checkpoint(self.pair, x, use_reentrant=False)[0]
        return torch.max(x, -x)


class TakingFromChild(nn.Module):
    class Child(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, training=self.training), None

    def __init__(self):
        super().__init__()
        self.child = self.Child()

    def forward(self, x):
        x, _ = self.child(x)
        return x


class ByOtherMember(ByMember):
    def forward(self, x):
        return self.layers[0](x)


class Joining(nn.Module):
    def forward(self, x):
        x = [x * n for n in range(2)]
        x = torch.stack(x).sum(0)
        return x


class WithSplitLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.split = nn.Tanh()

    def forward(self, x):
        return self.split(x)


@pytest.mark.parametrize(
    "kind",
    [
        *(Pair, ByVariable, ByFlag, AsList, ByMethod, ByBase, ByChild, AsNamedTuple, ByFunction),
        *(ByConversion, ByComprehension, ByChunks, ByMember, ByLoop, WithNoSource),
        *(ByCheckpointedLambda, ByCheckpointedPartial, ByInnerFunction, UnderDecorator),
        *(ByDecorator, ByChoice, ByName, ByAttribute, ByAutogradFunction, ByMaximum),
        *(AsRegistered, Patched, ByStoredPartial, ByPositionalMaximum, ByPoolingFunction, BySlice),
        *(ByDeviation, ByVariance, BeforeStacking, partial(nn.MaxPool1d, 2, return_indices=True)),
    ],
)
def test_each_way_to_return_a_tuple_needs_a_function(kind):
    module, x = kind(), torch.randn(3, 2)
    with pytest.raises(hk.HookError, match="outputs=lambda"), hk.skip(module, ""):
        module(x)
    with hk.skip(module, "", lambda x, *args, **kwargs: (x, None)):
        assert torch.equal(module(x)[0], x)


class Recurrent(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn(2, 2)


class LastState(Recurrent):
    def forward(self, x):
        _, state = self.rnn(x)
        return state


class UnpackingTheFirst(Recurrent):
    def forward(self, x):
        x, _ = self.rnn(x)
        return x


class UnpackingTwice(Recurrent):
    def forward(self, x):
        _, (hidden, *_) = self.rnn(x)
        return hidden


class Indexing(Recurrent):
    def forward(self, x):
        result = self.rnn(x)
        return result[-1]


class Swapping(Recurrent):
    def swapped(self, x):
        x, state = self.rnn(x)
        return state, x

    def forward(self, x):
        return self.swapped(x)[0]


class AfterAStar(Recurrent):
    def forward(self, x):
        *_, state = x, x, self.rnn(x)[1]
        return state


class Starred(Recurrent):
    def forward(self, x):
        _, *rest = self.rnn(x)
        return rest


class Appending(Recurrent):
    def forward(self, x):
        states = []
        for _ in range(2):
            x, state = self.rnn(x)
            states.append(state)
        return states[-1]


class Overwriting(Recurrent):
    def forward(self, x):
        states = [None, None]
        for layer in range(2):
            states[layer] = self.rnn(x)[1]
        return states[-1]


class Stacking(Recurrent):
    def forward(self, x):
        steps = []
        for step in x:
            steps.append(self.rnn(step)[0])
        steps = torch.stack(steps)
        return steps  # noqa: RET504


class Packing(Recurrent):
    def forward(self, x):
        x = nn.utils.rnn.pack_padded_sequence(x, [3, 2])
        x, _ = self.rnn(x)
        x, _ = nn.utils.rnn.pad_packed_sequence(x)
        return x


class Gating(Recurrent):
    def forward(self, x):
        gate, x = self.rnn(x)[0].chunk(2, -1)
        x = x[0]
        return x * gate.sigmoid()


@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "kind",
    [
        *(LastState, UnpackingTheFirst, UnpackingTwice, Indexing, Swapping, AfterAStar, Starred),
        *(Appending, Overwriting, Stacking, Packing, Gating),
    ],
)
def test_a_part_of_another_result_is_refused_only_if_it_is_a_tuple(kind, rnn):
    module, x = kind(rnn), torch.randn(3, 2, 2)
    if isinstance(module(x), torch.Tensor):
        with hk.skip(module, ""):
            assert torch.equal(module(x), x)
    else:
        with pytest.raises(hk.HookError, match="outputs=lambda"), hk.skip(module, ""):
            module(x)


@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU])
def test_a_packed_sequence_stands_for_one_value(rnn):
    block = UnpackingTheFirst(rnn)
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 2), [3, 2])
    with pytest.raises(hk.HookError, match="may return a tuple"), hk.skip(block, "rnn"):
        block(packed)
    with hk.skip(block, ""):
        assert_close(block(packed), packed)


def test_a_wrapper_returns_the_tuple_of_what_it_wraps():
    module = torch.compile(Pair(), backend="eager")
    with pytest.raises(hk.HookError, match="may return a tuple"), hk.skip(module, ""):
        module(torch.ones(2))


def test_a_skips_function_gets_the_first_argument_by_position():
    model, ids = tiny_llama(), torch.tensor([[1, 2], [3, 4]])
    without = copy.deepcopy(model)
    nn.init.zeros_(without.model.layers[0].self_attn.o_proj.weight)
    with hk.skip(model, "model.layers.0.self_attn", lambda x, **kwargs: (0 * x, None)):
        assert_close(model(ids, use_cache=False).logits, without(ids).logits)
    with pytest.raises(TypeError) as raised, hk.skip(model, "model.layers.0", lambda x: x):
        model(ids, use_cache=False)
    assert "all arguments of 'model.layers.0'" in raised.value.__notes__[0]


def test_a_skips_function_writes_into_copies(make, runner):
    module, x = make(lambda x: 1 / 0), torch.ones(2)
    with hk.skip(module, "", lambda x: x.mul_(2)):
        assert listed(runner(module)(x)) == [2, 2]
    assert listed(x) == [1, 1]


def test_a_tensor_does_not_stand_for_a_model_output():
    model = tiny_gpt2()
    with pytest.raises(hk.HookError, match="may return a tuple"), hk.skip(model, "transformer"):
        model(torch.tensor([[1, 2], [3, 4]]), use_cache=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("where", ["1", "1.0"])
@pytest.mark.parametrize("tool", [hk.capture, hk.skip, partial(hk.patch, edit=torch.zeros_like)])
def test_a_scripted_module_is_refused(tool, where):
    model = nn.Sequential(nn.Tanh(), torchscript().script(nn.Sequential(nn.Linear(2, 2))))
    with pytest.raises(hk.HookError, match="TorchScript"), tool(model, where):
        model(torch.ones(2))
    assert not hk.list_hooks(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_child_says_what_it_returns():
    x = torch.randn(3, 2)
    plain, chunking = (nn.Sequential(torchscript().script(m)) for m in (nn.Tanh(), ByChunks()))
    with hk.skip(plain, ""):
        assert torch.equal(plain(x), x)
    with pytest.raises(hk.HookError, match="may return a tuple"), hk.skip(chunking, ""):
        chunking(x)


def test_none_does_not_stand_for_a_model_output():
    model = tiny_gpt2()
    embedded = model.transformer.wte(torch.tensor([[1, 2]]))
    with pytest.raises(hk.HookError, match="may return a tuple"), hk.skip(model, "transformer"):
        model(inputs_embeds=embedded, use_cache=False)


def test_an_around_hook_is_no_reason_to_refuse():
    module, x = nn.Tanh(), torch.randn(3, 2)
    hk.register_around_hook(module, lambda module, forward, *args, **rest: forward(*args, **rest))
    with hk.skip(module, ""):
        assert torch.equal(module(x), x)


def test_a_skipped_t5_block_hands_on_the_position_bias():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=3)
    model, ids = transformers.T5EncoderModel(config).eval(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    shorter = copy.deepcopy(model)
    del shorter.encoder.block[1]
    with hk.skip(model, "encoder.block.1", lambda x, mask, bias, *args, **kwargs: (x, bias, None)):
        assert_close(model(ids).last_hidden_state, shorter(ids).last_hidden_state)


def test_a_dataclass_stands_for_the_one_that_a_block_returns():
    @dataclasses.dataclass
    class State:
        hidden: torch.Tensor

    class Block(nn.Module):
        def forward(self, state):
            return State(2 * state.hidden)

    module = Block()
    with hk.skip(module, ""):
        assert listed(module(State(torch.ones(2))).hidden) == [1, 1]


def test_reading_what_a_module_returns_runs_no_parametrization():
    class Projection(nn.Linear):
        def forward(self, x):
            return torch.matmul(self.weight, x)

    module = nn.utils.parametrizations.spectral_norm(Projection(8, 8))
    runs = []
    module.parametrizations.weight.register_forward_hook(lambda *_: runs.append(1))
    with hk.skip(module, ""):
        module(torch.ones(8))
    assert not runs


@pytest.mark.parametrize(
    "kind",
    [Unpacking, ByOtherMember, Joining, WithSplitLayer, TakingFromCheckpoint, TakingFromChild],
)
def test_a_tuple_that_is_not_returned_is_no_reason_to_refuse(kind):
    module, x = kind(), torch.randn(3, 2)
    with hk.skip(module, ""):
        assert torch.equal(module(x), x)


def test_a_function_says_which_argument_a_skip_passes_on(make, runner):
    module, x = make(lambda positions, x: 1 / 0), leaf()
    with hk.skip(module, "", lambda positions, x: x):
        output = runner(module)(torch.zeros(2), x)
    output.mul(5).sum().backward()
    assert output.data_ptr() != x.data_ptr()
    assert listed(x.grad) == [5, 5]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("edit", "index"), [(0, None), (torch.ones(8), None), (torch.neg, 0)])
def test_a_nested_tensor_has_no_shape_to_edit(edit, index):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False], [False, True]])
    inputs = {"src": torch.ones(2, 2, 8), "src_key_padding_mask": padding}
    refused = pytest.raises(hk.HookError, match="set_fastpath_enabled")
    with refused, torch.no_grad(), hk.patch(model, "layers.0", edit, index=index):
        model(**inputs)
    with pytest.raises(hk.HookError, match="set_fastpath_enabled"):
        hk.sweep(model, "layers.0", edit, inputs=inputs, metric=torch.sum, over=1)


def test_a_mapping_as_the_path(make):
    model = nn.Sequential(make(lambda x: (x, x)), make(sum))
    with hk.patch(model, "0", 5, at={"0": "output.1", "1": "output"}):
        assert model(torch.ones(())) == 6
    with pytest.raises(hk.UsageError, match="one and the same path"):
        hk.patch(model, "*", 5, at={"0": "output.1", "1": "output"})


def test_an_error_in_an_edit_names_it():
    model = nn.Sequential(nn.Identity())
    with pytest.raises(RuntimeError) as raised, hk.patch(model, "0", lambda h: h + torch.ones(3)):
        model(torch.ones(2))
    assert "of 'output' of '0'" in raised.value.__notes__[0]
