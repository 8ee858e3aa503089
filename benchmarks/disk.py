"""`capture(to=...)`: peak memory at two sizes, and time against bare safetensors."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import hookkit as hk
from benchmarks.timing import fastest, report

MIB = 2**20


def activation(mebibytes: float) -> Tensor:
    return torch.ones(int(mebibytes * MIB) // 4)


def stream(total: int, each: float) -> None:
    model = nn.Identity()
    with TemporaryDirectory() as folder, hk.capture(model, to=folder):
        for _ in range(int(total / each)):
            model(activation(each))


def bare(total: int, each: float) -> None:
    """The same tensors, saved and synced 32 MiB at a time, with no copy and no index."""
    with TemporaryDirectory() as folder:
        for shard in range(total // 32):
            tensors = {str(n): activation(each) for n in range(int(32 / each))}
            save_file(tensors, name := f"{folder}/{shard}.safetensors")
            with open(name, "rb+") as file:
                os.fsync(file.fileno())


def peak_growth(total: int) -> float:
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stream(total, each=4)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def reading(calls: int) -> None:
    model = nn.Identity()
    with TemporaryDirectory() as folder:
        with hk.capture(model, to=folder):
            for _ in range(calls):
                model(torch.ones(256))
        [first] = fastest(lambda: hk.load(folder).calls("")[calls // 2], number=1, repeats=3)
        acts, picks = hk.load(folder), torch.randint(calls, (1000,)).tolist()
        [later] = fastest(lambda: [acts.calls("")[at] for at in picks], number=1, repeats=3)
    print(f"{calls:,} calls: {first:.2f} s to open and read one, then {later * 1e3:.0f} us a read")


def main() -> None:
    torch.set_num_threads(1)
    for total in (512, 5120) if find_spec("resource") else ():
        with ProcessPoolExecutor(1, get_context("spawn")) as new_process:
            growth = new_process.submit(peak_growth, total).result()
        print(f"peak memory added by writing {total} MiB: {growth:.0f} MiB")
    for each in 0.25, 4, 32:
        times = fastest(partial(stream, 512, each), partial(bare, 512, each), number=1, repeats=7)
        report(f"writing 512 MiB in tensors of {each} MiB", *times)
    for calls in 1000, 100_000:
        reading(calls)


if __name__ == "__main__":
    main()
