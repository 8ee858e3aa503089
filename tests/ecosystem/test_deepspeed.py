"""DeepSpeed's ZeRO 1 to 3 on two gloo processes. `nox -s versions` installs it."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.helpers import run_python


@pytest.mark.slow
@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")
def test_zero_gives_the_figures_of_one_process(tmp_path, monkeypatch):
    def run(rank):
        return run_python("-m", "tests.ecosystem.zero", rank, tmp_path)

    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    with ThreadPoolExecutor(2) as pool:
        for printed in pool.map(run, "01"):
            assert re.findall(r"ZeRO (\d) holds", printed) == ["1", "2", "3"]
