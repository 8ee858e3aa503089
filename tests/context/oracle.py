"""What the manual says that a story gives, in plain torch: no module hooks and no checkpoints."""

from collections import Counter, defaultdict
from functools import partial

import torch

from tests.context.stories import ModelError, built


class Present:
    """A feature, from when it is entered."""

    def __init__(self, feature):
        self.feature, self.is_live = feature, True
        self.counts, self.records, self.seen = Counter(), [], defaultdict(list)
        self.callers = set()
        """Those who have called the model meanwhile."""


class Oracle:
    def __init__(self, story):
        self.model, self.present, self.stack = built(story), {}, []
        self.names = {module: name for name, module in self.model.named_modules()}
        for module in self.names:
            vars(module)["oracle"] = self

    def enter(self, number, feature):
        self.present[number] = Present(feature)

    def pause(self, number, is_paused):
        self.present[number].is_live = not is_paused

    def is_refused(self, number):
        """All requests are inside `local()`, so only a tool that served nobody is refused."""
        one = self.present[number]
        is_unserved = not any(map(one.feature.serves, one.callers))
        return one.feature.owner == "main" and bool(one.callers) and is_unserved

    def leave(self, number):
        return self.is_refused(number), self.results(number)

    def results(self, number):
        one = self.present.pop(number)
        one.is_live = False
        if one.feature.kind == "capture":
            records = [r for r in one.records if "value" in r]
            found = [[r for r in records if r["name"] == name] for name in one.feature.modules]
            return [[(r["value"], r.get("grad")) for r in each] for each in found]
        return {key: figures_of(tensors) for key, tensors in one.seen.items()}

    def end_request(self, caller):
        pass

    def as_caller(self, caller, on_thread, job):
        self.caller = caller
        return job()

    def forward(self, x, fails):
        for one in self.present.values():
            one.callers.add(self.caller)
        self.serving = [
            p for p in self.present.values() if p.is_live and p.feature.serves(self.caller)
        ]
        for one in self.serving:
            one.records = [record for record in one.records if not record["failed"]]
        before = [len(one.records) for one in self.serving]
        try:
            return self.model.forward(x, fails)
        except ModelError:
            for one, count in zip(self.serving, before, strict=True):
                for record in one.records[count:]:
                    record["failed"] = True
            raise

    def call(self, module, x):
        name, records = self.names[module], {}
        for one in self.serving:
            if name in one.feature.modules:
                records[one] = {"name": name, "number": one.counts[name], "failed": False}
                one.counts[name] += 1
                one.records.append(records[one])

        def forward(x):
            if any(one.feature.kind == "skip" for one in records):
                return x.clone()
            self.stack.append(records)
            y = module.forward(x)
            self.stack.pop()
            return y

        for one in reversed(records):
            if one.feature.kind == "around":
                forward = partial(around, one.feature, forward)
        x = self.point(records, "input.0", x, "pre", ["input grad", "backward"])
        return self.point(records, "output", forward(x), "forward", ["grad"])

    def inside(self, path, value):
        return self.point(self.stack[-1], path, value, None, [])

    def point(self, records, path, value, hook_kind, gradient_kinds):
        """Patches come first, then hooks and tools in their order, then tools with gradients."""
        here = {one: r for one, r in records.items() if one.feature.at == path}
        for one, record in here.items():
            if one.feature.kind == "patch":
                value = patched(one.feature, value, record["number"])
        for one in sorted(records, key=lambda one: one.feature.grads):
            if one.feature.kind == hook_kind:
                value = one.feature.edit(value)
            elif one in here and one.feature.kind in ("capture", "monitor"):
                note(one, records[one], "value", value)
        watchers = [
            p
            for p in records
            if p.feature.kind in gradient_kinds or (p in here and p.feature.grads)
        ]
        if watchers and value.requires_grad and torch.is_grad_enabled():
            value = value.clone()
            for one in watchers:
                value.register_hook(partial(on_gradient, one, records[one]))
        return value


def around(feature, forward, x):
    return forward(x * feature.factor).sin()


def patched(feature, value, number):
    if feature.calls is not None and number not in feature.calls:
        return value
    new, index = value.clone(), feature.index or ...
    new[index] = feature.edit(value[index], number * feature.by_place)
    return new


def note(one, record, what, tensor):
    record[what] = kept = one.feature.keep(tensor.detach().clone())
    if one.feature.kind == "monitor":
        one.seen[record["name"], "forward" if what == "value" else "backward"].append(kept)


def on_gradient(one, record, grad):
    if one.is_live and one.feature.grads:
        note(one, record, "grad", grad)
    return grad * one.feature.factor if one.is_live and not one.feature.grads else None


def figures_of(tensors):
    joined = torch.cat([tensor.flatten() for tensor in tensors])
    return [len(tensors), joined.mean().item(), joined.min().item(), joined.max().item()]
