"""What an edit is given, and what may stand for one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.compiling import Counting
from tests.helpers import Out, leaf, listed, tiny_gpt2, tiny_llama, tiny_t5, torchscript

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
ALL = slice(None)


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
    model, places = nn.Sequential(make(), make()), []
    with hk.patch(model, "*", lambda y, at: places.append(at) or at.inputs["input"]):
        assert model(1) == 1
        with pytest.raises(hk.HookError, match="none under way"):
            model[0](1)
    with pytest.raises(hk.HookError, match="none under way"):
        places[0].inputs  # noqa: B018


# --- Edits that could mean two things ------------------------------------------------------------


def test_an_index_at_tensors_of_different_shapes_is_refused():
    model, ids = tiny_t5(), torch.tensor([[1, 2, 3]])
    with pytest.raises(hk.HookError, match=r"different shapes.*at='output\.0'"):
        with hk.patch(model, "encoder.block.0", 0, index=(ALL, -1)):
            model(ids)


def test_a_slice_that_picks_nothing_in_generate_is_refused():
    model, ids = tiny_gpt2(), torch.tensor([[1, 2, 3]])
    with pytest.raises(hk.HookError, match=r"picks nothing from the shape \(1, 1, 16\)"):
        with hk.patch(model, "transformer.h.0", 0, index=(ALL, slice(1, None))):
            model.generate(ids, max_new_tokens=2, min_new_tokens=2, pad_token_id=0)


@pytest.mark.parametrize(
    "index", [slice(0), slice(2, 2), slice(-1, -2), ([], slice(1, None)), "mask", "no rows"]
)
def test_what_may_pick_nothing(make, index):
    module, x = make(lambda x: x + 0), torch.ones(0 if index == "no rows" else 2, 3)
    named = {"mask": (torch.zeros(2, dtype=torch.bool), slice(1, None)), "no rows": slice(1, None)}
    with hk.patch(module, "", 0, index=named[index] if isinstance(index, str) else index):
        assert torch.equal(module(x), x)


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


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("where", ["1", "1.0"])
@pytest.mark.parametrize("tool", [hk.capture, hk.skip, partial(hk.patch, edit=torch.zeros_like)])
def test_a_scripted_module_is_refused(tool, where):
    model = nn.Sequential(nn.Tanh(), torchscript().script(nn.Sequential(nn.Linear(2, 2))))
    with pytest.raises(hk.HookError, match="TorchScript"), tool(model, where):
        model(torch.ones(2))
    assert not hk.list_hooks(model)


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
