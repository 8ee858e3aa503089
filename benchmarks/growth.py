"""Time and memory at one and at ten times the size. Linear growth is a ratio of 10."""

import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

import hookkit as hk
from benchmarks.timing import Job, fastest

X = torch.ones(1, requires_grad=True)


class Spread(hk.HookableModule):
    def forward(self, xs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [x * 3 for x in xs] + xs


def quiet(module: Any, a: Any, b: Any) -> None: ...


def hooks(count: int) -> Job:
    def job() -> None:
        module = Spread()
        registers = module.register_forward_hook, module.register_backward_hook
        handles = [register(quiet) for _ in range(count // 2) for register in registers]
        torch.autograd.backward(module([X]))
        for handle in handles:
            handle.remove()

    return job


def leaves(count: int) -> Job:
    module = Spread()
    module.register_backward_hook(lambda m, a, k, o: hk.map_leaves(torch.neg, (a, k)))
    module.register_grad_hook(quiet)
    return lambda: torch.autograd.backward(module([X * 1 for _ in range(count)]))


def stack(count: int) -> nn.Module:
    return nn.Sequential(*[nn.Identity() for _ in range(count)])


def select(count: int) -> Job:
    model = stack(count)
    return lambda: hk.select(model, "**", nn.Identity, *map(str, range(count)))


def capturing(model: nn.Module, calls: int) -> Job:
    def job() -> None:
        with hk.capture(model, "*"):
            for _ in range(calls):
                model(X)

    return job


def patching(count: int) -> Job:
    model = stack(count)

    def job() -> None:
        with ExitStack() as blocks:
            for number in range(count):
                blocks.enter_context(hk.patch(model, str(number), torch.neg))
            model(X)

    return job


def peak_memory(job: Job) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def row(label: str, make: Callable[[int], Job], size: int) -> None:
    jobs = make(size), make(10 * size)
    small, large = fastest(*jobs, number=1, repeats=10)
    memory = peak_memory(jobs[1]) / peak_memory(jobs[0])
    print(
        f"{f'{size:,} to {10 * size:,} {label}':44} time {large / small:5.1f}  memory {memory:5.1f}"
    )


def main() -> None:
    torch.set_num_threads(1)
    row("hooks", hooks, 100)
    row("leaves", leaves, 100)
    row("modules under select", select, 1000)
    row("modules under capture", lambda count: capturing(stack(count), 1), 1000)
    row("modules, with a patch for each", patching, 40)
    row("captured calls", lambda count: capturing(stack(1), count), 1000)


if __name__ == "__main__":
    main()
