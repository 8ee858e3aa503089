"""Generated programs, and an interpreter that runs one on real tensors."""

import random
from collections import namedtuple
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

import hookkit as hk

Program = namedtuple("Program", "bodies kind frozen shares_modules has_functions")
"""`kind` is "first order", or one of those that the oracle leaves out: see `EXTRAS`.

With `has_functions`, custom `Function`s do one kind of write and, outside the oracle, one of view.
"""

Body = namedtuple("Body", "steps results packing call_style hooks factor mixin")
Step = namedtuple("Step", "operation a b callee how")
Pair = namedtuple("Pair", "first rest")


@dataclass
class Box:
    items: list
    label: str = "box"


class Cut(torch.autograd.Function):
    """Gives no gradient for its second argument."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        return a + b.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Reverse(torch.autograd.Function):
    """Gives a view, whose gradient is not that of a view."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def as_view(tensor):
    """As a 3-D `Linear` gives: a view of a tensor that has no other name."""
    return tensor.view(tensor.shape)


# How to pack a list of tensors, and how to get them (or their gradients) out again.
PACKINGS = {
    "tuple": (tuple, list),
    "bare": (
        lambda ts: ts[0] if len(ts) == 1 else tuple(ts),
        lambda v: [*v] if type(v) is tuple else [v],
    ),
    "dict": (lambda ts: dict(enumerate(ts)), lambda d: list(d.values())),
    "nested": (lambda ts: Pair(ts[0], [4, {"a": ts[1:]}]), lambda p: [p[0], *p[1][1]["a"]]),
    "dataclass": (Box, lambda box: list(box.items)),
}
VIEWS = {
    "alias": lambda t: t.view(t.shape),
    "turn": lambda t: t.transpose(0, -1),
    "row": lambda t: t[0] if t.dim() == 2 else t[:],
    "chunk": lambda t: t.chunk(2)[0],
    "unbind": lambda t: (t if t.dim() == 2 else t[None]).unbind()[-1],
}
COMPUTE = {
    "scale": lambda a, b, w: 3 * a,
    "add": lambda a, b, w: a + 2 * b,
    "sin": lambda a, b, w: (a + 0).sin(),
    "weigh": lambda a, b, w: as_view((a + 0) * w),
    "cut": lambda a, b, w: Cut.apply(a, b),
}
# Each write in place, and the same out of place.
WRITES = {
    "double_": (lambda a, b, w: a.mul_(2), lambda a, b, w: a * 2),
    "clamp_": (lambda a, b, w: a.clamp_(min=0.1), lambda a, b, w: a.clamp(min=0.1)),
    "add_": (lambda a, b, w: a.add_(b), lambda a, b, w: a + b),
    "bias_": (lambda a, b, w: a.add_(w), lambda a, b, w: a + w),
}
# For each kind of program, its further operations and its ways to call a module.
EXTRAS = {
    "first order": ([], ["reentrant", "saved tensors"]),
    "second order": (["tanh_"], ["saved tensors"]),
    "reshapes": (["t_", "unsqueeze_"], ["saved tensors"]),
    "frozen": (["detach", "tanh_"], ["reentrant", "saved tensors", "no_grad", "no_grad"]),
}
UNMODELLED = {
    "tanh_": torch.tanh_,  # it saves its result
    "t_": lambda t: t.transpose_(0, -1),
    "unsqueeze_": lambda t: t.unsqueeze_(0) if t.dim() == 1 else t,
    "detach": torch.detach,
}


def generate(seed):
    """Module bodies. Each may call the earlier ones, and the last is the model."""
    draw = random.Random(seed)
    kind = draw.choices([*EXTRAS], [14, 2, 1, 3])[0]
    extras, ways = EXTRAS[kind]
    writes = draw.choice([0, 3, 4, 4, 5, 5])
    has_edits = kind == "first order" and draw.random() < 0.3

    def operand():  # counted back from the newest variable, so that chains are common
        return draw.choice([0, 0, 0, 1, 1, 2, 3, 5])

    def step(number):
        operations = [*VIEWS, "alias", "row", *COMPUTE, "scale", "weight", "keep", "on_grad"]
        operations += [*WRITES] * writes + extras * 2 + ["call"] * (14 if number else 0)
        how = draw.choice(ways) if draw.random() < 0.15 else "plain"
        return Step(
            draw.choice(operations), operand(), operand(), draw.randrange(max(number, 1)), how
        )

    def body(number):
        return Body(
            steps=[step(number) for _ in range(draw.randint(0, 5))],
            results=[operand() for _ in range(draw.choice([1, 1, 2, 3]))],
            packing=draw.choice([*PACKINGS, "bare"]),
            call_style=draw.choice(["one", "one", "two", "keyword", "packed"]),
            hooks={each for each in ("backward", "grad", "inputs") if draw.random() < 0.45},
            factor=draw.choice([None, 2.0]) if has_edits else None,
            mixin=draw.random() < 0.5,
        )

    *inner, top = [body(number) for number in range(draw.randint(2, 4))]
    opening = [Step("scale", 0, 0, 0, ""), Step("call", 0, operand(), len(inner) - 1, "plain")]
    frozen = {at for at in range(len(inner) + 3) if kind == "frozen" and draw.random() < 0.7}
    bodies = [*inner, top._replace(steps=opening + top.steps)]
    return Program(bodies, kind, frozen, draw.random() < 0.3, draw.random() < 0.3)


def smaller(program):
    """Programs with one step, result or hook less."""
    for at, body in enumerate(program.bodies):
        options = [
            body._replace(steps=body.steps[:n] + body.steps[n + 1 :])
            for n in range(len(body.steps))
        ]
        options += [
            body._replace(results=body.results[:n] + body.results[n + 1 :])
            for n in range(len(body.results))
        ]
        options += [body._replace(hooks=body.hooks - {hook}) for hook in body.hooks]
        for option in options:
            if option.results:
                yield program._replace(
                    bodies=[*program.bodies[:at], option, *program.bodies[at + 1 :]]
                )


def starting_tensors(program):
    """Two inputs, and a weight for each module."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 2), (2, 2), *[(2,)] * len(program.bodies)]
    drawn = [torch.randn(s, dtype=torch.float64, generator=generator, device="cpu") for s in shapes]
    device = torch.get_default_device()
    return [t.to(device).requires_grad_(at not in program.frozen) for at, t in enumerate(drawn)]


def interpret(machine, bodies, number, inputs, site):
    """`site` is the path of steps that leads to this call."""
    variables, weight = list(inputs), machine.weights[number]
    for at, (operation, i, j, callee, how) in enumerate(bodies[number].steps):
        a, b = (variables[-1 - k % len(variables)] for k in (i, j))
        if operation == "call":
            arguments = [a] if bodies[callee].call_style == "one" else [a, b]
            variables += machine.call(callee, arguments, (*site, at), how)
        elif operation == "weight":
            variables.append(weight)
        elif operation == "keep":
            machine.keep(a)
        elif operation == "on_grad":
            variables.append(machine.tap(number, a))
        elif operation in VIEWS:
            variables.append(machine.view(operation, a))
        elif operation in COMPUTE:
            variables.append(machine.compute(operation, a, b, weight))
        elif operation == "detach":
            variables.append(a.detach())
        elif machine.may_write(operation, a, b, weight):
            machine.write(operation, a, b, weight)
    return [variables[-1 - k % len(variables)] for k in bodies[number].results]


def can_add(operation, a, b, weight):
    other = {"add_": b, "bias_": weight}.get(operation, a)
    sizes = zip(other.shape[::-1], a.shape[::-1], strict=False)
    return other.dim() <= a.dim() and all(size in (1, own) for size, own in sizes)


def loss_of(values):
    scales = torch.tensor([[1.0, -2.0], [0.5, 3.0]], dtype=torch.float64)
    return sum((n + 1) * (value * scales).sum() for n, value in enumerate(values))


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Machine:
    """Runs a program as real modules on real tensors, with or without its hooks."""

    def __init__(self, program, hooked):
        self.program, self.bodies, self.is_hooked = program, program.bodies, hooked
        self.leaves = starting_tensors(program)
        self.weights = self.leaves[2:]
        self.seen, self.order, self.kept, self.done = {}, [], [], set()
        self.model, self.modules = torch.nn.ModuleList(), {}
        self.handles = []
        self._build(len(self.bodies) - 1, ())
        for weight in self.weights:
            self.model.register_parameter(
                f"w{id(weight)}", torch.nn.Parameter(weight.detach(), weight.requires_grad)
            )

    def _build(self, number, site):
        key = number if self.program.shares_modules else site
        if key not in self.modules:
            self.modules[key] = self._module(number, site)
            self.model.append(self.modules[key])
        for at, step in enumerate(self.bodies[number].steps):
            if step.operation == "call":
                self._build(step.callee, (*site, at))

    def run(self):
        top = len(self.bodies) - 1
        inputs = self.leaves[: 1 if self.bodies[top].call_style == "one" else 2]
        with ExitStack() as stack:
            for module in self.model if self.is_hooked and self.program.kind == "frozen" else ():
                for kind in sorted(module.body.hooks - {"backward"}):
                    at = "input" if kind == "inputs" else "output"
                    stack.enter_context(hk.capture(self.model, module, at=at, grads=True))
            values = [*self.call(top, inputs, (), "plain"), *self.kept]
            loss = loss_of(values)
            if self.program.kind == "second order":
                slopes = torch.autograd.grad(
                    loss.sin(), self.leaves, create_graph=True, allow_unused=True
                )
                loss = loss + sum(slope.square().sum() for slope in slopes if slope is not None)
            if loss.requires_grad:
                loss.backward()
        return values

    def remove_hooks(self):
        """A view that was reshaped and never freed is reported now at the latest."""
        for handle in self.handles:
            handle.remove()

    def _module(self, number, site):
        body = self.bodies[number]
        unpack = PACKINGS[body.packing][1]

        def inputs_of(args, kwargs):
            return unpack(args[0]) if body.call_style == "packed" else [*args, *kwargs.values()]

        def forward(_, *args, **kwargs):
            results = interpret(self, self.bodies, number, inputs_of(args, kwargs), site)
            return PACKINGS[body.packing][0](results)

        def backward_hook(module, grad_args, grad_kwargs, grad_output):
            self._note(
                number, site, "backward", [*inputs_of(grad_args, grad_kwargs), *unpack(grad_output)]
            )
            if body.factor:
                return hk.map_leaves(lambda grad: grad * body.factor, (grad_args, grad_kwargs))
            return None

        def grad_hook(module, path, grad):
            self._note(number, site, "grad" if path.startswith("output") else "inputs", [grad])
            return grad * body.factor if body.factor else None

        base = hk.HookableModule if body.mixin and self.is_hooked else torch.nn.Module
        module = type("Generated", (base,), {"forward": forward, "body": body})()
        hooks = body.hooks if self.is_hooked else set()
        hooks = hooks & {"backward"} if self.program.kind == "frozen" else hooks
        if "grad" in hooks:
            self.handles.append(hk.register_grad_hook(module, grad_hook))
        if "backward" in hooks:
            self.handles.append(hk.register_backward_hook(module, backward_hook))
        if "inputs" in hooks:
            self.handles.append(hk.register_grad_hook(module, grad_hook, inputs=True))
        return module

    def _note(self, number, site, kind, grads):
        # Copies, since a weight's gradient may come to share this memory, and be added to.
        self.seen.setdefault((number, kind), []).append(hk.map_leaves(torch.clone, grads))
        self.order.append((site, kind))

    def call(self, number, inputs, site, how):
        def on_copies(*tensors):
            """As checkpointing asks: nothing goes in or out but the arguments and the results."""
            kept, self.kept = self.kept, []
            try:
                return tuple(1 * y for y in self._call(number, [1 * x for x in tensors], site))
            finally:
                self.kept = kept

        if how == "plain":
            return self._call(number, inputs, site)
        self.done.add(how)
        if how == "no_grad":
            return [*torch.no_grad()(on_copies)(*inputs)]
        # The copies here keep later writes from reaching what the checkpoint has saved.
        return [
            *checkpoint(
                on_copies,
                *[1 * x for x in inputs],
                use_reentrant=how == "reentrant",
                preserve_rng_state=False,
            )
        ]

    def _call(self, number, inputs, site):
        body = self.bodies[number]
        module = self.modules[number if self.program.shares_modules else site]
        pack, unpack = PACKINGS[body.packing]
        if body.call_style == "keyword":
            return unpack(module(inputs[0], other=inputs[1]))
        return unpack(module(pack(inputs)) if body.call_style == "packed" else module(*inputs))

    def keep(self, a):
        self.kept.append(a)

    def tap(self, number, a):
        def hook(path, grad):
            self.seen.setdefault((number, "on_grad"), []).append([grad.clone()])
            return grad * self.bodies[number].factor if self.bodies[number].factor else None

        return hk.on_grad(a, hook) if self.is_hooked else a

    def view(self, operation, a):
        is_custom = self.program.has_functions and self.program.kind != "first order"
        is_custom = is_custom and operation == "alias"
        result = Reverse.apply(a) if is_custom else VIEWS[operation](a)
        if is_custom or operation in ("chunk", "unbind") or hasattr(a, "is_one_of_several"):
            result.is_one_of_several = True  # torch lets nobody write into those
        return result

    def compute(self, operation, a, b, weight):
        return COMPUTE[operation](a, b, weight)

    def may_write(self, operation, a, b, weight):
        if address(a) in map(address, self.leaves) or hasattr(a, "is_one_of_several"):
            return False
        return can_add(operation, a, b, weight) and (
            operation != "add_" or address(a) != address(b)
        )

    def write(self, operation, a, b, weight):
        self.done.add(operation)
        if operation in UNMODELLED:
            UNMODELLED[operation](a)
        elif operation == "double_" and self.program.has_functions:
            Double.apply(a)
        else:
            WRITES[operation][0](a, b, weight)
