"""`capture(to=...)`: peak memory at two sizes, and time against bare safetensors."""

import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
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
    """The same tensors, saved 32 MiB at a time with no copy and no index."""
    with TemporaryDirectory() as folder:
        for shard in range(total // 32):
            tensors = {str(n): activation(each) for n in range(int(32 / each))}
            save_file(tensors, f"{folder}/{shard}.safetensors")


def peak_growth(total: int) -> float:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stream(total, each=4)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    torch.set_num_threads(1)
    for total in 512, 5120:
        with ProcessPoolExecutor(1, get_context("spawn")) as new_process:
            growth = new_process.submit(peak_growth, total).result()
        print(f"peak memory added by writing {total} MiB: {growth:.0f} MiB")
    for each in 0.25, 4, 32:
        times = fastest(partial(stream, 512, each), partial(bare, 512, each), number=1, repeats=7)
        report(f"writing 512 MiB in tensors of {each} MiB", *times)


if __name__ == "__main__":
    main()
