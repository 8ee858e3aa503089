"""Two pretend accelerators, `worker:0` and `worker:1`, each with a real autograd worker thread.

`worker:1` lacks what Apple's GPUs lack: float64, and a way to synchronize one stream.

torch starts its threads at a process's first backward pass, and takes one such back end per
process. So the tests that use it run in a process of their own: see `test_on_workers.py`.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import torch
from torch.nn.parallel import comm

SOURCE = Path(__file__).with_name("backend.cpp")
COMPILER = shutil.which("c++") if sys.platform != "win32" else None
DEVICES = "worker:0", "worker:1"


def build():
    """The library, which is compiled once for each version of torch and of its source."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(f"{torch.__version__}{home}".encode() + SOURCE.read_bytes()).hexdigest()
    library = SOURCE.parents[2] / "build" / f"worker-devices-{key[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        options = "-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"
        command = [COMPILER, SOURCE, *options, "-lc10", "-ltorch_cpu", "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.replace(library)
    return library


def load():
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("worker")
    module = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: len(DEVICES),
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        get_device_properties=lambda device: types.SimpleNamespace(
            total_memory=1, multi_processor_count=1
        ),
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module("worker", module)
    # `replicate` copies weights with two routines that only CUDA builds have.
    comm.broadcast_coalesced = lambda tensors, devices, *_: [
        [tensor.to(f"worker:{device}", copy=True) for tensor in tensors] for device in devices
    ]
    comm.reduce_add_coalesced = lambda rows, device, *_: tuple(
        sum(tensor.to(f"worker:{device}") for tensor in column)
        for column in zip(*rows, strict=True)
    )


def is_loaded():
    return hasattr(torch, "worker")


def reads():
    """How often this process has waited for a number from either device."""
    return torch.ops.worker_devices.reads()
