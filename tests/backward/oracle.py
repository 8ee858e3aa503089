"""What hooks should see, by plain autograd on the same program with no writes and no hookkit.

Every variable is a name for some elements of a buffer. A write makes new values for the written
name and for each name that it was derived from, so the gradient of an old value is well defined.
"""

from collections import Counter
from functools import reduce
from itertools import count
from math import inf

import torch

from tests.backward.programs import (
    COMPUTE,
    VIEWS,
    WRITES,
    can_add,
    interpret,
    loss_of,
    starting_tensors,
)

serials = count()


class Name:
    def __init__(self, value, parent=None, view=None, born=0):
        self.value, self.parent, self.view, self.born = value, parent, view, born
        self.root = parent.root if parent else self
        self.serial = next(serials)
        self.argument_until = 0  # up to this count of writes, its uses are its parent's too
        self.writes = 0
        self.version = self.root.writes
        self.watchers = []  # on a root: (name, module, since when) for each hook on its memory
        self.totals = []  # the grad hooks that got it as an output
        self.onlookers = set()  # on a root: modules whose watched name a write has gone around
        self.split_for = set()  # on a root: modules that see only one of two names for a view

    def ancestry(self):
        return [self, *(self.parent.ancestry() if self.parent else ())]


def uses_under(loss):
    uses, stack = Counter(), [loss.grad_fn]
    while stack:
        for node, _ in stack.pop().next_functions:
            uses[node] += 1
            if node is not None and uses[node] == 1:
                stack.append(node)
    return uses


def with_all_uses(value, uses):
    """The latest copy of a returned value that the uses inside every call still pass."""
    found = value
    while hasattr(value, "inside"):
        if uses[value.inside.grad_fn] > bool(uses[value.grad_fn]):
            found = value.inside
        value = value.inside
    return found


def attach(value, hook):
    # An enclosing call watches later, and must see the gradient first.
    if not hasattr(value, "chain"):
        chain = value.chain = []
        value.register_hook(lambda g: None if g is None else reduce(lambda g, f: f(g), chain, g))
    value.chain.insert(0, hook)


class Oracle:
    def __init__(self, program):
        self.program = program.bodies
        self.kept = []
        self.open_arguments = []  # for each call under way with hooks on its arguments, their roots
        self.situations = set()  # those for which the manual gives a refusal
        self.leaves = starting_tensors(program)
        self.weights = [Name(weight) for weight in self.leaves[2:]]
        self.clock = 0
        self.records = []
        self.hooks = []
        self.past_arguments = set()
        self.wrote = False
        self.undefined = set()  # modules with an alias whose gradient has no single meaning

    def run(self):
        top = len(self.program) - 1
        inputs = self.leaves[: 1 if self.program[top].call_style == "one" else 2]
        results = self.call(top, [*map(Name, inputs)], (), "plain")
        loss = loss_of([self.read(name) for name in (*results, *self.kept)])
        uses = uses_under(loss)
        for value, hook, is_total in self.hooks:
            attach(with_all_uses(value, uses) if is_total else value, hook)
        loss.backward()
        seen = {}
        for key, cells in self.records:
            if any(cells):
                seen.setdefault(key, []).append([cell[0] if cell else None for cell in cells])
        return seen

    def read(self, name):
        if name.version != name.root.writes:
            self.undefined |= name.root.onlookers
            is_argument = name.root.writes <= name.argument_until
            value = self.read(name.parent).clone() if is_argument else self._from_root(name)
            name.value, name.version = value, name.root.writes
        return name.value

    def _from_root(self, name):
        return name.view(self._from_root(name.parent)).clone() if name.parent else name.value

    def view(self, operation, a):
        return self._derive(a, VIEWS[operation])

    def _derive(self, a, view=lambda t: t):
        return Name(view(self.read(a)).clone(), a, view, self.clock)

    def compute(self, operation, a, b, weight):
        other = self.read(b) if operation in ("add", "cut") else None
        name = Name(COMPUTE[operation](self.read(a), other, weight.value), born=self.clock)
        return self._derive(name) if operation == "weigh" else name  # which gives a view

    def may_write(self, operation, a, b, weight):
        if a.root.value.is_leaf or any(
            name.view is VIEWS["chunk"] or name.view is VIEWS["unbind"] for name in a.ancestry()
        ):
            return False
        return can_add(operation, a.value, b.value, weight.value) and (
            operation != "add_" or a.root is not b.root
        )

    def keep(self, a):
        self.kept.append(a)

    def tap(self, number, a):
        self.read(a)
        name = self._derive(a)
        self.records.append(((number, "on_grad"), [self._watch(number, name, edits=True)]))
        return name

    def write(self, operation, a, b, weight):
        self.wrote = True
        other = self.read(b) if operation == "add_" else None
        value = WRITES[operation][1](self.read(a), other, weight.value)
        root, ancestry = a.root, a.ancestry()
        self.undefined |= root.split_for
        if root.watchers or root.onlookers:
            self.situations.add("a watched tensor is written")
        for roots in self.open_arguments:
            if root in roots:
                self.situations.add("a hooked call's argument is written")
            if roots.count(root) > 1:
                self.situations.add("two of its arguments are")
        for name in ancestry[:-1]:
            whole = self.read(name.parent)
            places = name.view(torch.arange(whole.numel()).view(whole.shape)).flatten()
            value = whole.flatten().index_copy(0, places, value.flatten()).view(whole.shape)
        for name, module, since in root.watchers:
            below = ancestry[: ancestry.index(name)] if name in ancestry else None
            # What lies outside a returned slice passes the write, but was never the call's.
            is_wider = name in self.past_arguments and name.value.numel() > a.value.numel()
            if below is None or is_wider or any(view.serial < since for view in below):
                root.onlookers.add(module)
        if a is not root:
            self.undefined |= root.onlookers
        root.value, root.watchers = value, []
        root.version = root.writes = root.writes + 1

    def call(self, number, inputs, site, how):
        if how == "plain":
            return self._call(number, inputs, site)
        kept, self.kept = self.kept, []
        results = self._call(number, [self._copy(name) for name in inputs], site)
        self.kept = kept
        return [self._copy(name) for name in results]

    def _copy(self, name):
        return Name(1 * self.read(name), born=self.clock)

    def _call(self, number, inputs, site):
        hooks = self.program[number].hooks
        self.clock = start = self.clock + 1
        versions = {name.root: name.root.writes for name in inputs}
        given = {name: name for name in inputs}
        shares = {}
        if hooks & {"backward", "inputs"}:
            for name in given:
                given[name] = inner = self._derive(name)
                inner.argument_until = inf
                inner.born = start - 0.5  # older than this call, but made by the enclosing one
                if "inputs" in hooks:
                    self.records.append(((number, "inputs"), [self._watch(number, inner, True)]))
                if "backward" in hooks:
                    shares[name] = self._watch(number, inner, edits=True)

        self.open_arguments.append([name.root for name in given if given[name] is not name])
        results = interpret(self, self.program, number, [given[name] for name in inputs], site)
        self.open_arguments.pop()

        for name, inner in given.items():
            if inner is not name:
                self.past_arguments.add(inner)
                inner.argument_until = name.root.writes
        written = {root for root, version in versions.items() if root.writes != version}
        callers = {inner: name for name, inner in given.items() if name.root in written}
        results = [callers.get(name, name) for name in results]
        # Beside other tensors an argument is itself, and whoever watches it sees all of its uses.
        passed = {}
        if "backward" not in hooks and len({*results}) > 1:
            passed = {inner: name for name, inner in given.items() if inner in results}
        for inner, name in passed.items():
            is_fresh = inner is not name and name.root not in written
            self.hooks = [
                (name.value if hook in inner.totals and is_fresh else value, hook, is_total)
                for value, hook, is_total in self.hooks
            ]
            name.totals = [*name.totals, *inner.totals]
        results = [passed.get(name, name) for name in results]
        returned, outside = {}, {}
        if hooks:
            for name in results:
                self.read(name)
        for name in dict.fromkeys(results):
            returned[name] = name
            if not hooks & {"backward", "grad"}:
                continue
            if name.root in written and name is not name.root:
                self.undefined |= set(range(number, len(self.program)))  # its callers too
            if "backward" in hooks and any(name.root is each.root for each in self.kept):
                self.undefined.add(number)  # the kept name's later uses are neither in nor outside
                if name is not name.root:  # after a write, nothing joins it to the caller's
                    name.root.split_for |= set(range(number, len(self.program)))
            if name.born < start and name.root not in written and name not in passed.values():
                returned[name] = self._derive(name)
            if "grad" in hooks:
                cell = self._watch(number, returned[name], edits=True)
                self.records.append(((number, "grad"), [cell]))
                returned[name].totals.append(self.hooks[-1][1])
            if "backward" in hooks:
                inside = returned[name].value
                returned[name].value = inside.clone()
                returned[name].value.inside = inside
                outside[name] = self._watch(number, returned[name], edits=False)
        if "backward" in hooks:
            cells = [shares[name] for name in inputs] + [outside[name] for name in results]
            self.records.append(((number, "backward"), cells))
        return [returned[name] for name in results]

    def _watch(self, number, name, edits):
        """Record the gradient of the value that `name` has now, and scale it if the hooks do."""
        cell, factor = [], self.program[number].factor

        def hook(grad):
            cell.append(grad)
            return grad * factor if edits and factor else grad

        self.hooks.append((name.value, hook, edits))
        name.root.watchers.append((name, number, next(serials)))
        return cell
