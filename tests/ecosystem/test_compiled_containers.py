"""Edits of structured values inside a compiled graph."""

import collections
import dataclasses
import enum
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import needs_torch_2_13, tiny_llama

pytestmark = needs_torch_2_13("hooks do not compile")


class Named(NamedTuple):
    a: torch.Tensor
    b: object


@dataclasses.dataclass
class Plain:
    a: torch.Tensor
    b: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: torch.Tensor
    b: object


@dataclasses.dataclass(slots=True)
class Slotted:
    a: torch.Tensor
    b: object


class Labelled(Plain):
    def __init__(self, a, b):
        super().__init__(a + 1, b)  # which a copy must not do again
        self.label = "kept"


class Aliased(Plain):
    def __init__(self, a, b):
        super().__init__(a, b)
        self.both = [a, b]


KINDS = {
    "tuple in a tuple": (lambda a, b: ((a, b), None), lambda out: out[0][0], "0.0"),
    "tuple in a dict": (lambda a, b: {"k": (a, b)}, lambda out: out["k"][0], "k.0"),
    "ordered": (lambda a, b: collections.OrderedDict(a=a, b=b), lambda out: out["a"], "a"),
    "named": (Named, lambda out: out.a, "a"),
    "plain": (lambda a, b: Plain(a, (b, 3)), lambda out: out.a, "a"),
    "frozen": (Frozen, lambda out: out.a, "a"),
    "slotted": (Slotted, lambda out: out.a, "a"),
    "labelled": (lambda a, b: Labelled(a - 1, b), lambda out: out.a * len(out.label) / 4, "a"),
}


class Making(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(2 * x, 3 * x)


def negated(tree):
    return hk.map_leaves(torch.neg, tree)


EDITS = {
    "item": lambda model, at: hk.patch(model, "0", torch.neg, at=f"output.{at}"),
    "whole": lambda model, at: hk.patch(model, "0", negated),
    "input": lambda model, at: hk.patch(model, "1", torch.neg, at=f"input.0.{at}"),
    "skip": lambda model, at: hk.skip(model, "1", negated),
}


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def fits_in_a_graph(kind):
    """Dynamo in torch 2.16 cannot tell whether an OrderedDict has attributes that a copy needs."""
    return kind != "ordered" or torch.__version__ < (2, 14)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, after a graph break
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_adds_no_graph_break(kind, edit):
    make, read, at = KINDS[kind]
    model, x = nn.Sequential(Making(make), nn.Identity()), torch.ones(2, requires_grad=True)
    with EDITS[edit](model, at):
        output, inside = compiled(lambda x: (out := model(x), read(out)), fits_in_a_graph(kind))(x)
    assert type(output) is type(make(x, x))
    assert read(output).tolist() == inside.tolist() == [-2, -2]
    assert hk.leaves(output)[1][1].tolist() == ([-3, -3] if edit in ("whole", "skip") else [3, 3])
    assert torch.autograd.grad(inside.sum(), x)[0].tolist() == [-2, -2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_from_outside_the_graph_is_copied(kind):
    make, read, _ = KINDS[kind]
    given = make(torch.ones(2), torch.ones(2))
    assert read(compiled(negated, fits_in_a_graph(kind))(given)).tolist() == [-1, -1]
    assert read(given).tolist() == [1, 1]


@pytest.mark.slow
def test_a_child_that_is_stored_twice_is_replaced_twice():
    output = compiled(lambda x: negated(Aliased(x + 1, None)), fullgraph=False)(torch.ones(2))
    assert output.a.tolist() == output.both[0].tolist() == [-2, -2]


class Mode(enum.Enum):
    FAST = 1


BESIDE = [Mode.FAST, b"raw", {1, 2}, frozenset({1}), slice(1, 2), np.ones(2)]


@pytest.mark.slow
@pytest.mark.parametrize("other", BESIDE, ids=lambda other: type(other).__name__)
def test_what_stands_beside_the_tensors(other):
    model = nn.Sequential(Making(lambda a, b: (a, other)))
    with hk.patch(model, "0", negated):
        assert compiled(lambda x: model(x)[0])(torch.ones(2)).tolist() == [-2, -2]
    with hk.capture(model, "0") as seen:
        compiled(lambda x: model(x)[0], fullgraph=isinstance(other, Mode | bytes))(torch.ones(2))
    tensor, kept = seen["0"]
    assert tensor.tolist() == [2, 2]
    assert type(kept) is type(other)
    assert np.all(kept == other)


def test_a_container_that_needs_registering():
    class Table(dict):
        pass

    with pytest.raises(Exception, match=r"this Table in a graph.*register_container"):
        compiled(negated)(Table(a=torch.ones(1)))
    hk.register_container(
        Table,
        lambda t: (dict(t), list(t)),
        lambda items, keys: Table(zip(keys, items, strict=True)),
    )
    assert compiled(negated)(Table(a=torch.ones(1))) == Table(a=-1)


def test_a_wrong_path_is_named():
    model = nn.Sequential(Making(Named))
    with pytest.raises(Exception, match=r"nothing at 'output\.c'"):
        with hk.patch(model, "0", torch.neg, at="output.c"):
            compiled(lambda x: model(x))(torch.ones(2))


def test_a_packed_sequence_keeps_its_class():
    packed = PackedSequence(torch.ones(3), torch.tensor([2, 1]))
    output = compiled(lambda p: hk.map_leaves(torch.clone, p), fullgraph=False)(packed)
    assert type(output) is PackedSequence
    assert output.batch_sizes.tolist() == [2, 1]


@pytest.mark.slow
def test_the_outputs_of_a_language_model():
    model, ids = tiny_llama(), torch.tensor([[1, 2], [3, 4]])
    stream = model.model(ids).last_hidden_state
    with (
        hk.patch(model, "model", torch.neg, at="output.last_hidden_state"),
        hk.patch(model, "", 0.0, at="output.logits", index=0),
    ):
        output = compiled(lambda ids: model(ids, use_cache=False))(ids)
    expected = model.lm_head(-stream) * torch.tensor([0, 1]).view(2, 1, 1)
    assert_close([output.logits, output["logits"], output[0]], [expected] * 3)
    assert output.past_key_values is None


@pytest.mark.slow
def test_a_skips_function_in_a_language_model():
    model, ids = tiny_llama(), torch.tensor([[1, 2], [3, 4]])
    with hk.skip(model, "model.layers.0.self_attn", lambda x, **kwargs: (0 * x, None)):
        logits = compiled(lambda ids: model(ids, use_cache=False).logits)(ids)
    nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight)
    assert_close(logits, model(ids).logits)
