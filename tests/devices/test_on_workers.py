"""Runs tests again where backward has a thread of its own, as it does on a GPU."""

import os
import re

import pytest

from tests.devices import backend
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(
    backend.COMPILER is None or "HOOKKIT_DEVICE" in os.environ,
    reason="the worker devices need a C++ compiler",
)

# These devices have no sparse, nested or convolution kernels, no autocast, and cannot be pickled.
ON_CPU_ONLY = "sparse or kinds_of_tensor or conv or autocast or Packed or copy or copied or pickle"

RUNS = {
    "gradient hooks": ("worker:0", ["tests/backward", "--ignore=tests/backward/test_generated.py"]),
    "generated programs": ("worker:0", ["tests/backward/test_generated.py"]),
    "tools whose tests need float64": (
        "worker:0",
        [
            "tests/context/test_checkpointing.py",
            *(f"tests/tools/{n}/test_{n}.py" for n in ("nans", "monitor")),
        ],
    ),
    "other tools": (
        "worker:1",
        [
            *(f"tests/tools/{n}/test_{n}.py" for n in ("capture", "patch")),
            "tests/tools/capture/test_frozen.py",
        ],
    ),
    "around hooks and inner paths": (
        "worker:0",
        [
            "tests/entries/test_around.py",
            "tests/context/test_local.py",
            "tests/tools/inside/test_operations.py",
            "tests/tools/inside/test_generated.py",
        ],
    ),
    "two devices and a mix": ("cpu", ["tests/devices/test_threads.py"]),
    "each tool on each device": ("cpu", ["tests/devices/test_tools.py"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_on_worker_devices(run, monkeypatch):
    device, files = RUNS[run]
    backend.build()
    monkeypatch.setenv("HOOKKIT_DEVICE", device)
    options = (
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not hub and not cpu",
        "-k",
        f"not ({ON_CPU_ONLY})",
    )
    assert int(re.search(r"(\d+) passed", run_python("-m", "pytest", *options, *files))[1]) > 0
