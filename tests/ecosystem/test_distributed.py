"""DDP, FSDP, tensor parallel, captures and monitors, on two gloo processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hookkit as hk
from tests.helpers import run_python


def test_two_processes(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: run_python("-m", "tests.ecosystem.ranks", rank, tmp_path), "01"))
    folder = tmp_path / "acts"
    halves = [hk.load(folder, rank=0)["0"], hk.load(folder / "rank-1")["0"]]
    torch.testing.assert_close(torch.cat(halves, dim=1), torch.load(tmp_path / "expected-0.pt"))
    with pytest.raises(hk.HookError, match=r"rank-0, rank-1.*rank=0"):
        hk.load(folder)
    with pytest.raises(hk.HookError, match="already holds a capture"):
        hk.capture(torch.nn.Identity(), to=folder)
