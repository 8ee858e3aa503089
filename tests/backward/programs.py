"""Generated programs, and an interpreter that runs one on real tensors."""

from collections import namedtuple
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import hookkit as hk

Body = namedtuple("Body", "steps results packing call_style hooks factor mixin")
Pair = namedtuple("Pair", "first rest")


@dataclass
class Box:
    items: list
    label: str = "box"


# How to pack a list of tensors, and how to get them (or their gradients) out again.
PACKINGS = {
    "tuple": (tuple, list),
    "dict": (lambda ts: dict(enumerate(ts)), lambda d: list(d.values())),
    "nested": (lambda ts: Pair(ts[0], [4, {"a": ts[1:]}]), lambda p: [p[0], *p[1][1]["a"]]),
    "dataclass": (Box, lambda box: list(box.items)),
}
VIEWS = {
    "alias": lambda t: t.view(t.shape),
    "turn": lambda t: t.transpose(0, -1),
    "row": lambda t: t[0] if t.dim() == 2 else t[:],
}
COMPUTE = {
    "scale": lambda a, b, w: 3 * a,
    "add": lambda a, b, w: a + 2 * b,
    "sin": lambda a, b, w: (a + 0).sin(),
    "weigh": lambda a, b, w: (a + 0) * w,
}
# Each write in place, and the same out of place.
WRITES = {
    "double_": (lambda a, b, w: a.mul_(2), lambda a, b, w: a * 2),
    "clamp_": (lambda a, b, w: a.clamp_(min=0.1), lambda a, b, w: a.clamp(min=0.1)),
    "add_": (lambda a, b, w: a.add_(b), lambda a, b, w: a + b),
    "bias_": (lambda a, b, w: a.add_(w), lambda a, b, w: a + w),
}

# Operands count back from the newest variable, so that chains are common.
operand = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])


@st.composite
def bodies(draw, number, writes, edits):
    operations = [*VIEWS, *COMPUTE, "weight", *(WRITES if writes else ())]
    operations += ["call"] * (8 if number else 0)
    callee = st.integers(0, max(number - 1, 0))
    step = st.tuples(st.sampled_from(operations), operand, operand, callee)
    return Body(
        steps=draw(st.lists(step, max_size=5)),
        results=draw(st.lists(operand, min_size=1, max_size=3)),
        packing=draw(st.sampled_from(list(PACKINGS))),
        call_style=draw(st.sampled_from(["one", "two", "keyword", "packed"])),
        hooks=draw(st.sets(st.sampled_from(["backward", "grad", "inputs"]))),
        factor=draw(st.sampled_from([None, 2.0])) if edits else None,
        mixin=draw(st.booleans()),
    )


@st.composite
def programs(draw):
    """Module bodies. Each may call the earlier ones, and the last is the model."""
    writes, edits = draw(st.booleans()), draw(st.booleans())
    *inner, top = [draw(bodies(n, writes, edits)) for n in range(draw(st.integers(2, 4)))]
    opening = [("scale", 0, 0, 0), ("call", 0, draw(operand), len(inner) - 1)]
    return [*inner, top._replace(steps=opening + top.steps)]


def starting_tensors(program):
    """Two inputs, and a weight for each module."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 2), (2, 2), *[(2,)] * len(program)]
    return [
        torch.randn(s, dtype=torch.float64, generator=generator).requires_grad_() for s in shapes
    ]


def interpret(machine, program, number, inputs):
    variables = list(inputs)
    for operation, i, j, callee in program[number].steps:
        a, b = (variables[-1 - k % len(variables)] for k in (i, j))
        if operation == "call":
            variables += machine.call(
                callee, [a] if program[callee].call_style == "one" else [a, b]
            )
        elif operation == "weight":
            variables.append(machine.weights[number])
        elif operation in VIEWS:
            variables.append(machine.view(operation, a))
        elif operation in COMPUTE:
            variables.append(machine.compute(operation, a, b, machine.weights[number]))
        elif machine.may_write(operation, a, b):
            machine.write(operation, a, b, machine.weights[number])
    return [variables[-1 - k % len(variables)] for k in program[number].results]


def loss_of(values):
    scales = torch.tensor([[1.0, -2.0], [0.5, 3.0]], dtype=torch.float64)
    return sum((n + 1) * (value * scales).sum() for n, value in enumerate(values))


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Machine:
    """Runs a program as real modules on real tensors, with or without its hooks."""

    def __init__(self, program, hooked):
        self.program = program
        self.leaves = starting_tensors(program)
        self.weights = self.leaves[2:]
        self.seen = {}
        self.modules = [self._module(n, body, hooked) for n, body in enumerate(program)]

    def run(self):
        top = len(self.program) - 1
        values = self.call(top, self.leaves[: 1 if self.program[top].call_style == "one" else 2])
        loss_of(values).backward()
        return values

    def _module(self, number, body, hooked):
        unpack = PACKINGS[body.packing][1]

        def inputs_of(args, kwargs):
            return unpack(args[0]) if body.call_style == "packed" else [*args, *kwargs.values()]

        def forward(_, *args, **kwargs):
            results = interpret(self, self.program, number, inputs_of(args, kwargs))
            return PACKINGS[body.packing][0](results)

        def backward_hook(module, grad_args, grad_kwargs, grad_output):
            grads = [*inputs_of(grad_args, grad_kwargs), *unpack(grad_output)]
            self.seen.setdefault((number, "backward"), []).append(grads)
            if body.factor:
                return hk.map_leaves(lambda grad: grad * body.factor, (grad_args, grad_kwargs))
            return None

        def grad_hook(module, path, grad):
            kind = "grad" if path.startswith("output") else "inputs"
            self.seen.setdefault((number, kind), []).append([grad])
            return grad * body.factor if body.factor else None

        base = hk.HookableModule if body.mixin and hooked else torch.nn.Module
        module = type("Generated", (base,), {"forward": forward})()
        if hooked and "grad" in body.hooks:
            hk.register_grad_hook(module, grad_hook)
        if hooked and "backward" in body.hooks:
            hk.register_backward_hook(module, backward_hook)
        if hooked and "inputs" in body.hooks:
            hk.register_grad_hook(module, grad_hook, inputs=True)
        return module

    def call(self, number, inputs):
        body, module = self.program[number], self.modules[number]
        pack, unpack = PACKINGS[body.packing]
        if body.call_style == "keyword":
            return unpack(module(inputs[0], other=inputs[1]))
        return unpack(module(pack(inputs)) if body.call_style == "packed" else module(*inputs))

    def view(self, operation, a):
        return VIEWS[operation](a)

    def compute(self, operation, a, b, weight):
        return COMPUTE[operation](a, b, weight)

    def may_write(self, operation, a, b):
        if address(a) in map(address, self.leaves):
            return False
        return operation != "add_" or (address(a) != address(b) and a.dim() >= b.dim())

    def write(self, operation, a, b, weight):
        WRITES[operation][0](a, b, weight)
