"""Random tiny models, metrics and neighbours for sweeps, and a loop for the right values."""

import itertools
import random
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

import hookkit as hk

WORDS = 7


class Mix(nn.Module):
    """Mixes positions. The stream is `(batch, position, width)`, and `mask` has the real tokens."""

    def __init__(self, kind, width):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(width, width)
        if kind == "time-major":
            self.lstm = nn.LSTM(width, width)
        elif "norm" in kind:
            self.norm = nn.BatchNorm1d(width)
        elif "experts" in kind:
            self.gate = nn.Linear(width, 3)
            self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, h, mask):
        if self.kind == "attention":
            scores = (self.linear(h) @ h.mT).masked_fill(~mask[:, None], -1e4)
            return (scores / h.shape[-1]).softmax(-1) @ h
        if self.kind == "causal":
            return self.linear(h * mask[..., None]).relu().cumsum(1) / 2
        if self.kind == "time-major":
            return self.lstm(self.linear(h.transpose(0, 1)))[0].transpose(0, 1)
        if self.kind == "flat, time-major":
            flat = self.linear(h.transpose(0, 1).flatten(0, 1))
            return flat.view(h.shape[1], len(h), -1).cumsum(0).transpose(0, 1).tanh()
        if "norm" in self.kind:
            return self.norm(self.linear(h).mT).mT
        tokens = self.linear(h).flatten(0, 1)
        result, chosen = torch.zeros_like(tokens), self.gate(tokens).argmax(-1)
        room = {"experts": len(tokens), "experts, shared room": len(tokens) // 2}.get(self.kind, 9)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[:room, 0]
            result[rows] = expert(tokens[rows])
        return result.view_as(h)


MIXES = [
    *["attention", "causal"] * 4,
    *["time-major", "flat, time-major", "norm", "training norm"],
    *["experts", "experts, shared room", "experts, fixed room"],
]


class Block(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.mix, self.out = Mix(kind, width), nn.Linear(width, width)

    def forward(self, h, mask):
        self.latest = self.out(self.mix(h, mask)).tanh()
        return h + self.latest


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.width = width = rng.choice([3, 4, 4, 6])
        self.kinds = rng.choices(MIXES, k=rng.randint(2, 3))
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.blocks = nn.ModuleList(Block(kind, width) for kind in self.kinds)
        self.order = [*range(len(self.kinds)), *[0] * (rng.random() < 0.2)]
        self.masked = rng.choice([None, None, -1e4, -1e8, -torch.inf])
        self.is_time_major = rng.random() < 0.1
        self.dropout = nn.Dropout(0.3)
        self.to(rng.choice([torch.float32] * 4 + [torch.bfloat16])).eval()
        self.dropout.train(rng.random() < 0.04)
        for block in self.blocks:
            block.mix.train(block.mix.kind == "training norm")

    def forward(self, ids, mask):
        if self.is_time_major:
            ids, mask = ids.T, mask.T
        h = self.embed(ids)
        for number in self.order:
            h = self.blocks[number](h, mask)
        logits = self.head(self.dropout(h))
        if self.masked is not None:
            logits = logits.index_fill(-1, torch.tensor([0]), self.masked)
        best = logits[:, -1].argmax(-1).tolist()
        loss = logits[..., 1:].float().square().mean()
        return {"logits": logits, "loss": loss, "best": best, "text": " ".join(map(str, best))}


METRICS = {
    "logit": lambda c, out: out["logits"][0, -1, 1].float() - out["logits"][-1, -1, 2].float(),
    "labels": lambda c, out: nn.functional.cross_entropy(out["logits"].float().mT, c.labels),
    "a Python number": lambda c, out: out["logits"][:, -1, 3].float().sum().item(),
    "accuracy": lambda c, out: (out["logits"].argmax(-1) == c.labels).float().mean(),
    "loss": lambda c, out: out["loss"],
    "ints": lambda c, out: sum(map(int.__eq__, c.labels[:, -1].tolist(), out["best"])),
    "a list": lambda c, out: float(out["best"] == c.first["best"]),
    "text": lambda c, out: float(out["text"] == c.first["text"]),
    "logit and text": lambda c, out: METRICS["logit"](c, out) + METRICS["text"](c, out),
    "kept": lambda c, out: c.kept[-1][0, -1, 1].float(),
    "kept mean": lambda c, out: c.kept[-1].float().mean(),
    "kept number": lambda c, out: c.number,
    "kept choice": lambda c, out: c.choice,
    "logit and kept": lambda c, out: METRICS["logit"](c, out) + (c.kept[-1][0, 0, 0] > 0),
    "logit and kept number": lambda c, out: METRICS["logit"](c, out) + c.number,
    "logit and kept choice": lambda c, out: METRICS["logit"](c, out) + (c.choice == 1),
    "all kept, used up": lambda c, out: sum(c.kept.pop().float().sum() for _ in [*c.kept]),
    "an attribute": lambda c, out: c.model.blocks[-1].latest[0, -1].float().sum(),
}
NEIGHBOURS = ["monitor", "capture", "steer", "patch a row", "freeze a row", "hook a row", "skip"]


class Case:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.model = model = Model(rng)
        shape = rng.randint(1, 3), rng.randint(2, 4)
        self.labels = torch.randint(1, WORDS, shape)
        mask = torch.arange(shape[1]) >= torch.randint(shape[1] - 1, (shape[0], 1))
        ids, clean = torch.randint(WORDS, (2, *shape))
        turn = torch.t if model.is_time_major else torch.clone
        self.inputs, self.clean = (turn(ids), turn(mask)), (turn(clean), turn(mask))
        self.where = rng.choice(["blocks.*", "blocks.*", "blocks.*.out", "blocks.0.mix.linear"])
        self.over = rng.choice([(1,), (1,), (-1,), (0,), (0, 1), ()])
        self.edit = rng.choice(["capture", "capture", "number", "function", "tensor"])
        self.metric_name = rng.choice([*METRICS, *["logit", "labels", "accuracy"] * 5])
        self.neighbours = rng.sample(NEIGHBOURS, rng.choice([0, 0, 0, 1, 1, 2]))
        self.batch_size = rng.choice([1, 3, 4, 16, 16, 16])
        self.kept = []

    def __repr__(self):
        model = self.model
        parts = model.kinds, model.order, model.head.weight.dtype, self.where, self.over, self.edit
        return repr((*parts, self.metric_name, self.neighbours, self.batch_size))

    def metric(self, output):
        return METRICS[self.metric_name](self, output)

    def _keep(self, module, args, h):
        self.kept.append(h)
        if self.metric_name.endswith(("number", "choice")):
            self.number, self.choice = h[0, -1, 1].item(), h[0, -1].argmax().item()

    def with_neighbours(self):
        """Those that edit are on modules that are not swept, so their order does not matter."""
        rng, model, stack = self.rng, self.model, ExitStack()
        mix, index = rng.choice(model.blocks).mix, (rng.choice([0, 0, -1]), rng.choice([0, -1]))
        if "kept" in self.metric_name or rng.random() < 0.3:
            stack.enter_context(rng.choice(model.blocks).register_forward_hook(self._keep))
        with hk.capture(model, mix) as own:
            model(*self.inputs)

        def hold(module, args, h):
            h[index] = own.calls(mix)[0][index]

        blocks = {
            "monitor": partial(hk.monitor, model, "blocks.*"),
            "capture": partial(hk.capture, model, "embed"),
            "steer": partial(hk.patch, model, mix, lambda h: h + 0.5),
            "patch a row": partial(hk.patch, model, mix, 1.0, index=index[0]),
            "freeze a row": partial(hk.patch, model, mix, own.calls(mix)[0][index], index=index),
            "hook a row": partial(mix.register_forward_hook, hold),
            "skip": partial(hk.skip, model, mix, outputs=lambda h, mask: h.sin()),
        }
        for name in self.neighbours:
            if name != "skip" or "linear" not in self.where:
                stack.enter_context(blocks[name]())
        self.first = model(*self.inputs)
        return stack

    def outputs_of(self, inputs):
        """By module, the output of each of its calls."""
        found = {module: [] for module in hk.select(self.model, self.where).values()}
        with ExitStack() as stack:
            for module in found:
                hook = lambda module, args, h: found[module].append(h.clone())  # noqa: E731
                stack.enter_context(module.register_forward_hook(hook))
            self.model(*inputs)
        return found

    def edits(self):
        """The edit for `sweep`, and `new(module, call, value, index)` for the loop."""
        if self.edit == "number":
            return 0.0, lambda module, call, h, index: 0.0
        if self.edit == "function":
            return lambda h: h.mean() - h, lambda _, call, h, index: h[index].mean() - h[index]
        if self.edit == "tensor":
            whole = torch.randn_like(next(iter(self.outputs_of(self.inputs).values()))[0])
            return whole, lambda module, call, h, index: whole[index]
        with hk.capture(self.model, self.where) as capture:
            clean = self.outputs_of(self.clean)
        return capture, lambda module, call, h, index: clean[module][call][index]

    def by_loop(self, new):
        """Each cell's value, from torch's own hooks."""
        rows = []
        for module, outputs in self.outputs_of(self.inputs).items():
            shape, values = outputs[0].shape, []
            sizes = [shape[dim] for dim in self.over]
            for cell in itertools.product(*map(range, sizes)):
                index = [slice(None)] * len(shape)
                for dim, number in zip(self.over, cell, strict=True):
                    index[dim] = number
                hook = partial(_edit, new, tuple(index), itertools.count())
                self.kept.clear()
                with module.register_forward_hook(hook, prepend=True):
                    values.append(float(self.metric(self.model(*self.inputs))))
            rows.append(torch.tensor(values, dtype=torch.float64).view(sizes))
        self.kept.clear()
        return torch.stack(rows), float(self.metric(self.model(*self.inputs)))


def _edit(new, index, calls, module, args, h):
    edited = h.clone()
    edited[index] = new(module, next(calls), h, index)
    return edited
