"""Sweeps of a model that barely fits its device, or does not."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk

ERRORS = {
    "cuda": (torch.OutOfMemoryError, "CUDA out of memory."),
    "mps": (RuntimeError, "MPS backend out of memory (MPS allocated: 18 GB)"),
    "cpu": (RuntimeError, "DefaultCPUAllocator: can't allocate memory"),
}


class Tight(nn.Linear):
    """Runs out of memory for more than `most` rows, once it has had `grace` such batches."""

    def __init__(self, most, error, grace):
        super().__init__(60, 1)
        self.most, self.error, self.grace = most, error, grace
        self.batches, self.failed = [], weakref.WeakSet()

    def forward(self, x):
        assert not self.failed, "a failed call still holds its memory"
        if len(x) > self.most and len([n for n in self.batches if n > self.most]) >= self.grace:
            self.failed.add(x)
            raise self.error[0](self.error[1])
        self.batches.append(len(x))
        return super().forward(x)


@pytest.mark.parametrize("error", ERRORS.values(), ids=ERRORS)
@pytest.mark.parametrize(("most", "size"), [(10, 8), (5, 4), (2, 1)])
@pytest.mark.parametrize("grace", [0, 2])
def test_the_batch_is_halved_and_no_cell_is_lost(error, most, size, grace, no_gc):
    model, x = nn.Sequential(nn.Identity(), Tight(most, error, grace)), torch.randn(1, 60)
    grid = hk.sweep(model, "0", 0, inputs=x, metric=torch.sum, over=1)
    last = model[1]
    assert last.batches.count(16) == grace
    assert size - 1 <= max(last.batches[3 + grace :]) <= size  # batches are evened out
    if size > 1:  # each cell ran once, and each batch has one row without an edit
        assert sum(rows - 1 for rows in last.batches) == 60
    assert_close(grid.values, (last(x) - last.weight * x).detach())


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_an_offloaded_model(estimate, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    plain, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval(), torch.randn(2, 3)
    model = accelerate.cpu_offload(copy.deepcopy(plain), torch.device("cpu"), offload_buffers)
    grid = hk.sweep(model, "0", 0, inputs=x, metric=torch.sum, over=1, estimate=estimate)
    # The metric is linear in the edit, so the estimate is exact.
    expected = [plain[1](plain[0](x) * kept).sum() for kept in 1 - torch.eye(4)]
    assert_close(grid.values[0], torch.stack(expected).detach())
    assert model[0].weight.is_meta
    assert_close(model(x), plain(x))
