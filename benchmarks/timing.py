"""Timing rivals side by side."""

import gc
from collections.abc import Callable
from statistics import median
from time import perf_counter, thread_time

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


def added_times(plain: Job, *jobs: Job, rounds: int) -> list[float]:
    """The seconds that `plain` takes, and then those that each job adds to it.

    They are medians over rounds, in which all take turns. The collector stays on, as in a real run.
    """
    times: list[list[float]] = [[] for _ in (plain, *jobs)]
    for job in (plain, *jobs) * 2:
        job()
    gc.collect()
    gc.freeze()  # so that it need not walk all of transformers
    for _ in range(rounds):
        for job, taken in zip((plain, *jobs), times, strict=True):
            start = thread_time()
            job()
            taken.append(thread_time() - start)
    gc.unfreeze()
    added = [median(a - b for a, b in zip(taken, times[0], strict=True)) for taken in times[1:]]
    return [median(times[0]), *added]


def report(label: str, ours: float, theirs: float) -> None:
    print(f"{label:58} {ours / theirs:6.3f}  ({ours * 1e6:,.2f} us / {theirs * 1e6:,.2f} us)")
