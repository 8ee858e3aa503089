"""DDP, FSDP, tensor parallel, captures and monitors, on two gloo processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hookkit as hk
from tests.ecosystem.training import CHECKS
from tests.helpers import needs_torch_2_13, run_python


def on_two_processes(module, folder):
    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(lambda rank: run_python("-m", module, rank, folder), "01")]


@pytest.mark.slow
@needs_torch_2_13("an older FSDP2 sums gradients on the CPU, where it should average")
def test_training_gives_the_figures_of_one_process(tmp_path):
    for printed in on_two_processes("tests.ecosystem.training", tmp_path):
        assert printed.split() == [check.__name__ for check in CHECKS]


@pytest.mark.slow
@needs_torch_2_13("an older FSDP2 sums gradients on the CPU, where it should average")
def test_two_processes(tmp_path):
    on_two_processes("tests.ecosystem.ranks", tmp_path)
    folder = tmp_path / "acts"
    halves = [hk.load(folder, rank=0)["0"], hk.load(folder / "rank-1")["0"]]
    torch.testing.assert_close(torch.cat(halves, dim=1), torch.load(tmp_path / "expected-0.pt"))
    with pytest.raises(hk.HookError, match=r"rank-0, rank-1.*rank=0"):
        hk.load(folder)
    with pytest.raises(hk.HookError, match="already holds a capture"):
        hk.capture(torch.nn.Identity(), to=folder)
