"""`Place.inputs` has the arguments of the outermost call that is under way."""

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import listed, needs_torch_2_13, tiny_llama


def test_the_model_or_the_part_that_is_called(make):
    model = nn.Sequential(make(), nn.Sequential(make(), make(lambda x: x)))
    with hk.patch(model, "1.1", lambda y, at: [*at.inputs.items()]):
        assert model(1) == [("input", 1)]
        assert (model.forward(1), model[1](5)) == ([("input", 3)], [("input", 5)])
        assert model[1][1](7) == [("x", 7)]


def test_generate_that_peft_hands_on():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(pad_token_id=0), peft.LoraConfig(task_type="CAUSAL_LM"))
    ids, where = torch.tensor([[5, 6, 7]]), "**.layers.*"
    with hk.capture(model, where, keep=lambda h, at: at.inputs["input_ids"]) as acts:
        with hk.patch(model, where, lambda h, at: h + at.inputs["input_ids"][..., None]):
            tokens = model.generate(ids, attention_mask=ids > 0, min_length=6, max_length=6)
    expected = listed([ids, tokens[:, 3:4], tokens[:, 4:5]])
    assert [listed(acts.calls(name)) for name in acts] == [expected] * 2


@pytest.mark.slow
@needs_torch_2_13("hooks do not compile")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_the_parts_of_a_compiled_model_break_no_graph():
    torch.compiler.reset()
    model, ids = tiny_llama(), torch.tensor([[5, 6, 7]])
    fast = torch.compile(model, backend="eager", fullgraph=True)
    with hk.capture(fast, "**.layers.0", keep=lambda h, at: at.inputs["input_ids"]) as acts:
        fast(ids)
    assert [listed(acts[name]) for name in acts] == [listed(ids)]
