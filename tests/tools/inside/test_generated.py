"""Generated forwards with a patch and a capture inside, against the same steps written out."""

import os
import random
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hookkit as hk

EXAMPLES = int(os.environ.get("HOOKKIT_EXAMPLES", 300))
FIRST_SEED = int(os.environ.get("HOOKKIT_SEED", 0))

# The operation's name, how the model runs it, and the same out of place.
OPERATIONS = [
    ("add", lambda a, b: a + b, None),
    ("add", lambda a, b: torch.add(a, b, alpha=2), None),
    ("mul", lambda a, b: a * b, None),
    ("matmul", lambda a, b: a @ b, None),
    ("tanh", lambda a, b: a.tanh(), None),
    ("softmax", lambda a, b: nn.functional.softmax(a, -1), None),
    ("transpose", lambda a, b: a.transpose(0, 1), None),
    ("add", lambda a, b: a.add_(b), lambda a, b: a + b),
    ("relu", lambda a, b: a.relu_(), lambda a, b: a.relu()),
    (None, None, lambda a, b: a.sin() * 2),  # a child, whose operations do not count
]


class Child(nn.Module):
    def forward(self, x):
        return x.sin() * 2


class Generated(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.child = steps, Child()

    def forward(self, *values):
        values = [*values]
        for (name, run, out_of_place), i, j in self.steps:
            a, b = values[i], values[j]
            if name is None:
                values.append(self.child(a))
            elif out_of_place:
                values.append(a.clone())
                run(values[-1], b)  # the result is dropped
            else:
                values.append(run(a, b))
        return torch.stack(values).sin().sum()


def written_out(steps, inputs, edited):
    """The loss, and the value at each path."""
    values, counts, found = [*inputs], Counter(), {}

    def at(path, value):
        found[path] = 1.5 * value + 1 if path == edited else 1 * value
        return found[path]

    for (name, run, out_of_place), i, j in steps:
        if name is None:
            values.append(out_of_place(values[i], values[j]))
        else:
            path = f"ops.{name}.{counts[name]}"
            counts[name] += 1
            values.append(
                at(path, (out_of_place or run)(at(f"{path}.input.0", values[i]), values[j]))
            )
    return torch.stack(values).sin().sum(), found


def check(seed):
    draw = random.Random(seed)
    steps = [
        (draw.choice(OPERATIONS[: 10 if n else 9]), *draw.sample(range(n + 2), 2))
        for n in range(draw.randint(1, 7))
    ]
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(2, 3, 3, dtype=torch.float64, generator=generator, device="cpu")
    inputs = [each.to(torch.get_default_device()).requires_grad_() for each in inputs]
    paths = [*written_out(steps, inputs, None)[1]]
    edited, wanted = draw.choice([None, *paths]), draw.sample(paths, 2)
    loss, found = written_out(steps, inputs, edited)
    grads = torch.autograd.grad(loss, [*inputs, *map(found.get, wanted)], allow_unused=True)

    model, how = Generated(steps), draw.choice(["plain", "plain", "frozen", True, False])
    run = partial(checkpoint, model, use_reentrant=how) if isinstance(how, bool) else model
    with ExitStack() as stack:
        acts = stack.enter_context(hk.capture(model, "", at=wanted, grads=True))
        if edited:
            stack.enter_context(hk.patch(model, "", lambda v: v.mul_(1.5).add_(1), at=edited))
        if draw.random() < 0.3:
            stack.enter_context(hk.find_nans(model, ops=True))
        ours = run(*[each.detach() if how == "frozen" else each for each in inputs])
        ours.backward()
    assert_close([ours, *acts[""].values()], [loss, *map(found.get, wanted)])
    assert_close([*acts.grads[""].values()], list(grads[2:]))
    if how != "frozen":
        assert_close([each.grad for each in inputs], list(grads[:2]))


@pytest.mark.slow
def test_inner_paths_agree_with_autograd():
    for seed in range(FIRST_SEED, FIRST_SEED + EXAMPLES):
        try:
            check(seed)
        except Exception as error:
            raise AssertionError(f"Seed {seed}") from error
