"""Timing rivals side by side."""

import gc
from collections.abc import Callable
from time import perf_counter

Job = Callable[[], object]


def fastest(*jobs: Job, number: int, repeats: int) -> list[float]:
    """Seconds per run of each job: the minimum over repeats, which take turns."""
    best = [float("inf")] * len(jobs)
    for job in jobs:
        job()
    gc.collect()
    gc.disable()  # as `timeit` does: a full collection costs by the size of the whole process
    for _ in range(repeats):
        for index, job in enumerate(jobs):
            start = perf_counter()
            for _ in range(number):
                job()
            best[index] = min(best[index], (perf_counter() - start) / number)
    gc.enable()
    return best


def report(label: str, ours: float, theirs: float) -> None:
    print(f"{label:58} {ours / theirs:6.2f}  ({ours * 1e6:,.2f} us / {theirs * 1e6:,.2f} us)")
