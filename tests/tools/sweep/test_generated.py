"""Every cell of generated sweeps, against a loop of torch's own hooks.

HOOKKIT_SWEEPS=2000 runs more of them.
"""

import os
import warnings

import pytest
import torch

import hookkit as hk
from tests.tools.sweep.cases import Case


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("HOOKKIT_SWEEPS", "150"))))
@torch.no_grad()
def test_each_cell_is_as_in_the_loop(seed):
    case = Case(seed)
    edit, new = case.edits()
    options = {"inputs": case.inputs, "metric": case.metric, "over": case.over}
    with case.with_neighbours():
        expected, baseline = case.by_loop(new)
        if case.model.dropout.training:
            with pytest.raises(hk.HookError, match="two results"):
                hk.sweep(case.model, case.where, edit, **options)
            return
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            grid = hk.sweep(case.model, case.where, edit, **options, batch_size=case.batch_size)
    effect = float((expected - baseline).abs().max())
    room = 2e-3 * effect + 2e-6 * abs(baseline)
    assert float((grid.values - expected).abs().max()) <= room, case
    assert float(grid.baseline) == baseline, case
    assert ["no cell moved" in str(each.message) for each in warned] == [True] * (not effect), case
    assert not hk.list_hooks(case.model)
