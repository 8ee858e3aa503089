"""What a patch may write into, and what may take the place of a container."""

import dataclasses

import pytest
import torch
from torch import nn

import hookkit as hk


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_that_writes_into_a_shared_argument(make, mode):
    model = nn.ModuleList(make(lambda x, mask: x * mask) for _ in range(2))
    with mode(), hk.patch(model, "0", torch.Tensor.zero_, at="input.mask"):
        mask = torch.ones(1)
        assert [block(torch.ones(1), mask).item() for block in model] == [0, 1]


@pytest.mark.parametrize("edit", [0, torch.zeros(2), lambda out: out.hidden])
def test_a_tensor_in_place_of_a_dataclass(make, edit):
    Result = dataclasses.make_dataclass("Result", ["hidden"])
    module = make(lambda x: Result(x))
    with pytest.raises(hk.HookError, match=r"where there was a Result.*at='output\.hidden'"):
        with hk.patch(module, "", edit):
            module(torch.ones(2))


def test_a_tensor_in_place_of_a_tuple(make):
    module = make(lambda x: (x, None))
    with pytest.raises(hk.HookError, match=r"where there was a tuple.*at='output\.0'"):
        with hk.patch(module, "", torch.zeros(2, 3)):
            module(torch.ones(2, 3))
