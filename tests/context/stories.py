"""Random stories: hooks and tools come and go while several callers run a checkpointed model.

A story is plain data. `oracle.py` plays it in plain torch, and `players.py` with hookkit.
"""

import random
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.context.checkpoints import WAYS

WIDTH = 4
CALLERS = "main", "first request", "second request"
"""The requests are each inside a `local()`."""
VALUE_HOOKS, GRADIENT_HOOKS = ("pre", "around", "forward"), ("grad", "input grad", "backward")


class Part(nn.Module):
    """It tells `oracle`, if it has one, of its calls and its named values."""

    oracle = None

    def run(self, child, x):
        return child(x) if self.oracle is None else self.oracle.call(child, x)

    def named(self, path, value):
        return value if self.oracle is None else self.oracle.inside(path, value)

    def region(self, way, function, x):
        return function(x) if way is None or self.oracle is not None else WAYS[way](function, x)


class Gated(Part):
    PATHS = "ops.sigmoid.0", "ops.add.0"

    def __init__(self, way):
        super().__init__()
        self.a, self.b, self.way = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), way

    def branch(self, x):
        return self.run(self.b, x * self.named("ops.sigmoid.0", self.run(self.a, x).sigmoid()))

    def forward(self, x):
        return self.named("ops.add.0", x + self.region(self.way, self.branch, x))


class Twice(Part):
    PATHS = ("ops.sub.0",)

    def __init__(self, way):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Tanh()

    def forward(self, x):
        h = self.run(self.a, self.run(self.b, self.run(self.a, x)))
        return self.named("ops.sub.0", h - x)


class Attending(Part):
    PATHS = "attention.value", "attention.probs", "attention.heads"

    def __init__(self, way):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (2, 2)).transpose(1, 2) for t in (self.run(self.a, x), x, x.cos())
        )
        if self.oracle is None:
            heads = F.scaled_dot_product_attention(q, k, v)
        else:
            v = self.named("attention.value", v)
            probs = self.named("attention.probs", (q @ k.mT / 2**0.5).softmax(-1))
            heads = self.named("attention.heads", probs @ v)
        return self.run(self.b, heads.transpose(1, 2).flatten(2))


class ModelError(Exception):
    pass


class Net(Part):
    """It returns a hidden state beside its result, and the user takes the gradient of that too."""

    def __init__(self, story):
        super().__init__()
        self.blocks = nn.ModuleList(kind(way) for kind, way in story.blocks)
        self.ways, self.head = story.ways, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, fails=False):
        for block, way in zip(self.blocks, self.ways, strict=True):
            x = self.region(way, partial(self.run, block), x)
        if fails:
            raise ModelError
        return self.run(self.head, x.sin()), x


@dataclass(frozen=True)
class Feature:
    kind: str
    owner: str
    modules: tuple
    factor: float
    at: str = "output"
    shared: bool = False
    calls: tuple | None = None
    index: tuple | None = None
    by_place: bool = False
    grads: bool = False
    reduces: bool = False

    def serves(self, caller):
        is_for_all = self.shared or self.kind in (*VALUE_HOOKS, *GRADIENT_HOOKS, "monitor")
        return caller == self.owner or (self.owner == "main" and is_for_all)

    def edit(self, value, number=0):
        return (value * self.factor).tanh() + (number + 1) / 8

    def keep(self, value):
        return 2 * value[..., 0] if self.reduces else value


@dataclass
class Story:
    seed: int
    blocks: list
    ways: list
    compiled: str | None
    features: list = field(default_factory=list)
    events: list = field(default_factory=list)

    def can_repeat(self):
        """torch allows one backward pass through a selective checkpoint or a compiled graph."""
        return "saving" not in str([self.ways, self.blocks]) and not self.compiled


def story_for(seed, *, compiled=False):
    r = random.Random(seed)
    ways = [None, *r.sample([*WAYS], r.choice([0, 1, 1, 2]))]
    kinds = r.choices([Gated, Twice, Attending], k=r.randint(1, 2 if compiled else 3))
    outer = [r.choice(ways) for _ in kinds]
    # torch does not nest a selective checkpoint with others.
    inner = [None if "saving" in str(way) else r.choice(ways) for way in outer]
    inner = [
        None if "saving" in str(way) and out else way for way, out in zip(inner, outer, strict=True)
    ]
    how = r.choice(["model", "blocks"]) if compiled else None
    story = Story(seed, [*zip(kinds, inner, strict=True)], outer, how)
    callers = CALLERS[: r.choice([1, 1, 3])]
    for _ in range(r.randint(1, 3 if compiled else 6)):
        story.features.append(_feature(r, story, callers))
    numbers = range(len(story.features))
    story.events = [("enter", n) for n in numbers if r.random() < 0.6]
    for _ in range(r.randint(2, 6 if compiled else 12)):
        story.events.append(_event(r, numbers, callers, compiled))
    story.events += [("forward", r.choice(callers), False, "train")]
    story.events += [("leave", n) for n in numbers if r.random() < 0.4]
    story.events += [("backward", r.choice(callers), False, "all")]
    return story


def _feature(r, story, callers):
    tools = ["patch"] * 3 + ["capture"] * 3 + ["monitor", "monitor", "skip", "find_nans"]
    kind, number = r.choice([*VALUE_HOOKS, *GRADIENT_HOOKS, *tools]), r.randrange(len(story.blocks))
    block, options = f"blocks.{number}", {}
    modules = r.sample(["head", block, f"{block}.a", f"{block}.b"], r.randint(1, 2))
    if kind in ("patch", "capture", "monitor"):
        options["at"] = r.choice(["output", "output", "input.0", *story.blocks[number][0].PATHS])
        modules = modules if options["at"] in ("output", "input.0") else [block]
    if kind == "patch":
        options["calls"] = r.choice([None, None, (0,), (1, 2)])
        options["index"] = r.choice([None, None, (0,), (..., slice(1, 2))])
        options["by_place"] = r.random() < 0.3
    if kind in ("capture", "monitor"):
        options |= {"grads": r.random() < 0.6, "reduces": r.random() < 0.3}
    if kind in ("patch", "capture", "skip", "find_nans"):
        options["shared"] = r.random() < 0.3
    if kind == "skip":  # not a block, which may have a path inside it
        modules = [r.choice(["head", f"{block}.b"])]
    return Feature(kind, r.choice(callers), tuple(modules), r.choice([0.5, -1.0, 1.5]), **options)


def _event(r, numbers, callers, compiled):
    caller, roll = r.choice(callers), r.random()
    on_thread = not compiled and r.random() < 0.2
    if roll < 0.35:
        return "forward", caller, on_thread, r.choice(["train"] * 5 + ["eval", "inference", "fail"])
    if roll < 0.5:
        return "backward", caller, on_thread, r.choice(["oldest", "all", "twice"])
    if roll < 0.55 and caller != "main":
        return "end_request", caller
    return r.choice(["enter", "enter", "leave", "pause"]), r.choice(numbers)


def built(story):
    torch.manual_seed(story.seed)
    return Net(story).double()
