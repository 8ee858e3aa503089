"""What must hold on any model. A check raises if hookkit is wrong, and else says what it found."""

import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise

import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

import hookkit as hk
from tests.architectures.tiny import tensors_in

PARTS = "query", "key", "value", "scores", "probs", "heads"


@contextmanager
def entered(managers):
    with ExitStack() as stack:
        yield [stack.enter_context(each) for each in managers]


def step(tiny):
    """The outputs, and the weights' gradients for a loss that depends on all of them."""
    tiny.model.zero_grad()
    outputs, generator = tensors_in(tiny()), torch.Generator().manual_seed(2)
    terms = [
        t.clamp(-1e4, 1e4) * torch.randn(t.shape, generator=generator) for t in outputs.values()
    ]
    sum(term.sum() for term in terms if term.requires_grad).backward()
    return outputs, {n: p.grad for n, p in tiny.model.named_parameters() if p.grad is not None}


def is_close(got, wanted, tolerance=1e-4, floor=1e-6):
    """Relative to the largest value."""
    got, wanted = (t.detach().to_dense().double().nan_to_num(0, 1e9, -1e9) for t in (got, wanted))
    if got.shape != wanted.shape or not got.numel():
        return got.shape == wanted.shape
    return bool((got - wanted).abs().max() <= tolerance * wanted.abs().max().clamp(floor, 1e4))


def assert_unchanged(got, plain, what, rounding=0):
    """Outputs bit for bit. A gradient may be summed in another order."""
    for path, tensor in plain[0].items():
        assert is_close(got[0][path], tensor, rounding), f"{what} changes output{path}"
    assert got[1].keys() == plain[1].keys(), f"{what} changes which weights get a gradient"
    sizes = torch.tensor(
        [g.to_dense().nan_to_num(0, 0, 0).norm(torch.inf) for g in plain[1].values() if g.numel()]
    )
    floor = float(sizes.median()) / 100  # a gradient that should be zero is only noise
    for name, gradient in plain[1].items():
        assert is_close(got[1][name], gradient, 1e-2, floor), (
            f"{what} changes the gradient of {name}"
        )


def is_under(name, parent):
    return not parent or f"{name}.".startswith(f"{parent}.")


class Spy(TorchFunctionMode):
    """One plain call: each module's first arguments and output, and who takes a softmax."""

    def __init__(self, tiny):
        self.modules, self._goes_by_class = dict(tiny.model.named_modules()), tiny.blocks is None
        self.inputs, self.outputs, self._open = {}, {}, []
        self.operations = defaultdict(set)
        hooks = []
        for name, module in self.modules.items():
            before = lambda m, *arguments, name=name: self._before(name, arguments)  # noqa: E731
            after = lambda m, args, output, name=name: self._after(name, output)  # noqa: E731
            hooks.append(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.append(module.register_forward_hook(after))
        with entered(hooks), torch.no_grad(), self:
            tiny()

    def _before(self, name, arguments):
        self.inputs.setdefault(name, [t.clone() for t in tensors_in(arguments).values()])
        self._open.append(name)

    def _after(self, name, output):
        self.outputs.setdefault(
            name, {f"output{p}": t.clone() for p, t in tensors_in(output).items()}
        )
        self._open.pop()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self._open:
            self.operations[self._open[-1]].add(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))

    def classed(self, pattern):
        return [n for n in self.inputs if re.search(pattern, type(self.modules[n]).__name__)]

    def attentions(self):
        """The modules that their authors call attention, and that take a softmax or run the kernel.

        One that has an attention inside is that one's wrapper. One that multiplies no matrices,
        such as a deformable attention, has no queries and keys to find. Outside transformers
        the classes have all sorts of names, so any will do.
        """
        kernels = {"scaled_dot_product_attention", "multi_head_attention_forward"}
        products = kernels | {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
        named = self.classed(
            r"(Attention|Attn|MHA|MLA)(\d[dD]|Module|WithRope|Block|Layer|Residual)?$"
            if self._goes_by_class
            else ""
        )
        found = {}
        for name, operations in self.operations.items():
            if (kernels | {"softmax"}) & operations:
                is_function = re.search("Softmax", type(self.modules[name]).__name__)
                found[name.rpartition(".")[0] if is_function else name] = None
        return [name for name in found if name in named and products & self.operations[name]]


# --- Watching -------------------------------------------------------------------------------------


def watching(tiny):
    """No hook or tool changes an output or a gradient. A capture holds what torch's hooks see."""
    model, modules = tiny.model, [*tiny.model.modules()]
    step(tiny)  # which fills any caches
    plain, spy = step(tiny), Spy(tiny)
    watchers = {
        "a backward hook": lambda: [
            hk.register_backward_hook(m, lambda m, args, kwargs, output: None) for m in modules
        ],
        "a grad hook": lambda: [
            hk.register_grad_hook(m, lambda m, path, grad: None, inputs=True) for m in modules
        ],
        "monitor": lambda: [hk.monitor(model, "**", grads=True)],
        "find_nans": lambda: [hk.find_nans(model)],
        "capture": lambda: [hk.capture(model, "**", grads=True)],
    }
    for name, watch in watchers.items():
        with entered(watch()) as tools:
            assert_unchanged(step(tiny), plain, name)
    for name in tools[0]:
        for path, tensor in tensors_in(tools[0].calls(name)[0], "output").items():
            # Without a graph torch may take another kernel.
            assert is_close(tensor, spy.outputs[name][path], 1e-3), f"{path} of {name} is wrong"
    return {"watching": "right"}


# --- Every path -----------------------------------------------------------------------------------


def every_path(tiny):
    """All that `list_paths` shows in the last block can be captured with gradients, and edited."""
    model, plain, block = tiny.model, step(tiny), ""
    with suppress(hk.SelectionError):
        block = hk.anatomy(model, **tiny.inputs).blocks[-1]
    with hk.list_paths(model, [name for name in Spy(tiny).inputs if is_under(name, block)]) as rows:
        tiny()
    shapes = defaultdict(dict)
    for row in rows:
        is_inside = row.path.startswith(("ops.", "attention."))
        if is_inside and len(shapes[row.module]) < 150 and len(shapes) <= 60:
            shapes[row.module][row.path] = row.shape
    at = {name: [*paths] for name, paths in shapes.items() if paths}
    with hk.capture(model, at=at) as acts:
        assert_unchanged(step(tiny), plain, "capturing every path")
    for name in at:
        found = {path: tuple(t.shape) for path, t in acts.calls(name)[0].items()}
        assert found == shapes[name], f"{name} has other shapes than were listed"
    with entered(hk.patch(model, name, lambda t: t, at=path) for name in at for path in at[name]):
        assert_unchanged(step(tiny), plain, "an identity edit of every path")
    try:  # Once a mask requires a gradient, torch takes another attention kernel.
        with hk.capture(model, at=at, grads=True):
            assert_unchanged(step(tiny), plain, "capturing every gradient", rounding=1e-4)
    except hk.HookError as error:
        if "written in place" not in str(error):
            raise
        return {"every path": "refused: the gradient of a view that is later written"}
    return {"every path": "right"}


# --- Attention ------------------------------------------------------------------------------------


def attention(tiny):
    """Each kind of attention has all six parts, which agree with each other and across kernels."""
    spy, kinds, verdict = Spy(tiny), {}, "all recognised"
    for name in spy.attentions():
        kinds.setdefault((type(spy.modules[name]), re.sub(r"\d+", "", name)), name)
    if not kinds:
        return {"attention": "has none"}
    is_fused = any("scaled_dot_product_attention" in spy.operations[n] for n in kinds.values())
    twin = tiny.written_out() if is_fused else None
    for name in kinds.values():
        found = _checked_parts(tiny, name)
        if not found or any(len(parts) < 6 for parts in found.values()):
            verdict = f"refused: {type(spy.modules[name]).__name__}"
        elif twin is not None:
            eager = _checked_parts(twin, name)
            if not eager or any(len(parts) < 6 for parts in eager.values()):
                verdict = f"refused: {type(spy.modules[name]).__name__}, when eager"
            # Some models compute something else with their other kernel, with no help from us.
            elif all(is_close(eager[p]["heads"], found[p]["heads"]) for p in found.keys() & eager):
                for prefix in found.keys() & eager:
                    rows = found[prefix]["probs"].sum(-1, keepdim=True) > 0
                    ours, theirs = (each[prefix]["probs"] * rows for each in (found, eager))
                    assert is_close(ours, theirs, 1e-3), f"the kernels' probs differ in {name}"
    return {"attention": verdict}


def _checked_parts(tiny, name):
    """For each of a module's attentions, its parts."""
    model, plain, found = tiny.model, step(tiny), defaultdict(dict)
    with hk.list_paths(model, name) as rows:
        tiny()
    paths = [row.path for row in rows if row.path.startswith("attention.")]
    if not paths:
        return found
    with hk.capture(model, name, at=paths, grads=True) as acts:
        assert_unchanged(step(tiny), plain, f"capturing the attention of {name}")
    with entered(hk.patch(model, name, torch.clone, at=path) for path in paths):
        assert_unchanged(step(tiny), plain, f"a copy of each part of {name}")
    for path, tensor in acts.calls(name)[0].items():
        prefix, _, part = path.rpartition(".")
        found[prefix][part] = tensor
    for parts in found.values():
        _check_agreement(parts, model.get_submodule(name), name)
    with torch.no_grad():
        _check_an_edit(tiny, name, *next(iter(found.items())))
    return found


def _check_agreement(parts, module, name):
    scores, probs = parts["scores"], parts["probs"]
    keys = "num_heads", "num_attention_heads", "n_heads", "heads"
    declared = [getattr(module, key, None) for key in keys]
    declared = [count for count in declared if type(count) is int]
    assert not declared or probs.shape[1] in declared, f"{name} has {declared} heads"
    assert len({part.shape[:2] for part in parts.values()}) == 1, f"{name}: shapes disagree"
    # Sinks take a share of each row, and leave the ratios as they are.
    is_open = scores.amax(-1, keepdim=True) > -1e30
    expected = (scores.softmax(-1) * probs.sum(-1, keepdim=True)).where(is_open, probs)
    assert is_close(expected, probs), f"{name}: probs are not the softmax of scores"
    if "heads" in parts:
        assert is_close(probs @ parts["value"], parts["heads"]), (
            f"{name}: heads are not probs @ value"
        )


def _check_an_edit(tiny, name, prefix, parts):
    """Doubling one head's probabilities doubles that head's output and no other's."""
    if "heads" not in parts:
        return

    def double(probs):
        probs[0, -1] *= 2
        return probs

    with hk.patch(tiny.model, name, double, at=f"{prefix}.probs"):
        with hk.capture(tiny.model, name, at=f"{prefix}.heads") as acts:
            tiny()
    expected = double(parts["heads"].clone())
    assert is_close(acts.calls(name)[0], expected, 1e-3), f"{name}: an edit of probs goes astray"


# --- Anatomy --------------------------------------------------------------------------------------


def anatomy(tiny):
    """Against what the authors declare, which `hk.anatomy` does not read."""
    spy = Spy(tiny)
    try:
        found = hk.anatomy(tiny.model, **tiny.inputs)
    except hk.SelectionError:
        found = hk.Anatomy([])
    blocks = _declared_blocks(spy) if tiny.blocks is None else _listed_blocks(tiny, spy, found)
    if not blocks:
        return {"anatomy": "declares no blocks"}
    # Residual stacks that the authors do not declare, such as a neck's, are not judged.
    rows = [r for r in found if any(is_under(r.block, b) or is_under(b, r.block) for b in blocks)]
    inside = [name for name in spy.attentions() if any(is_under(name, b) for b in blocks)]
    named = [name for row in rows for name in row.attention]
    verdicts = {
        "blocks": _verdict([row.block for row in rows], blocks),
        "attentions": _verdict(named, inside),
        "stream": _stream_verdict(tiny, spy, rows, found.stream),
    }
    is_whole = all(each == "right" for each in verdicts.values())
    return verdicts | {
        "anatomy": "all found" if is_whole else "in part",
        "mlps": _mlp_verdict(spy, rows),
    }


def _declared_blocks(spy):
    names = {c for m in spy.modules.values() for c in getattr(m, "_no_split_modules", None) or ()}
    blocks = [
        name
        for name in spy.inputs
        if isinstance(module := spy.modules[name], GradientCheckpointingLayer)
        or (type(module).__name__ in names and re.search("(Layer|Block)$", type(module).__name__))
    ]
    # Stages of blocks and the plain convolutions of a stem are declared too, to be checkpointed.
    blocks = [name for name in blocks if name not in spy.classed("Stage|ConvLayer")]
    blocks = [each for name in blocks for each in _layers_of_stage(spy, name) or [name]]
    return [
        name for name in blocks if not any(is_under(other, name) for other in {*blocks} - {name})
    ]


def _listed_blocks(tiny, spy, found):
    """A UNet's transformer adds to its input, and so do the blocks in it. Either may be named."""
    names = [name for name in spy.inputs if re.search(f"{tiny.blocks}$", name)]
    assert names, f"no module matches {tiny.blocks}"
    blocks = []
    for name in names:
        has_inner = any(other.startswith(f"{name}.") for other in names)
        if (name in found.blocks or not has_inner) and not any(is_under(name, b) for b in blocks):
            blocks.append(name)
    return blocks


def _layers_of_stage(spy, name):
    """Some authors call a stage a layer. It has a list of like layers, each with an attention."""
    attentions = spy.classed("Attention$")
    for inner, module in spy.modules[name].named_modules(prefix=name):
        if isinstance(module, torch.nn.ModuleList) and len({*map(type, module)}) == 1 < len(module):
            layers = [f"{inner}.{number}" for number in range(len(module))]
            if all(any(each.startswith(f"{layer}.") for each in attentions) for layer in layers):
                return layers
    return []


def _verdict(found, truth):
    if extra := [name for name in found if name not in truth]:
        return f"wrong: {extra[0]}"
    missed = [name for name in truth if name not in found]
    return f"left out: {missed[0]}" if missed else "right"


def _listed(names):
    """One name, several or None, as a list."""
    return [names] if isinstance(names, str) else [*(names or ())]


def _stream_verdict(tiny, spy, rows, streams):
    """The stream that leaves a block is what the next is given, or one of `hidden_states`."""
    if tiny.blocks is not None:  # these models' blocks return their streams and nothing else
        named = [f"{path} of {r.block}" for r in rows for path in _listed(streams.get(r.block))]
        truth = [f"{path} of {r.block}" for r in rows for path in spy.outputs[r.block]]
        return _verdict(named, truth) if rows else "left out: there are no blocks"
    reported = []
    with suppress(Exception), torch.no_grad():  # not every model has the option
        reported = [
            t for p, t in tensors_in(tiny(output_hidden_states=True)).items() if "hidden" in p
        ]
    for row, later in pairwise(rows):
        for path in _listed(streams.get(row.block)) if row.stack == later.stack else ():
            stream = spy.outputs[row.block][path].flatten().sort().values
            others = [t for t in (*spy.inputs[later.block], *reported) if t.numel() == len(stream)]
            is_only_output = len(spy.outputs[row.block]) == 1
            if not (
                is_only_output or any(is_close(t.flatten().sort().values, stream) for t in others)
            ):
                return f"wrong: {path} of {row.block}"
    missed = [row.block for row in rows if row.block not in streams]
    return f"left out: {missed[0]}" if missed else "right"


def _mlp_verdict(spy, rows):
    pattern = r"(?i)mlp|ffn|feed_?forward|moe|expert|Dense(Gated)?ActDense|\bff\b|PoolFormerOutput"
    for row in rows:
        for mlp in _listed(row.mlp):
            if not re.search(pattern, f"{mlp[len(row.block) :]} {type(spy.modules[mlp])}"):
                return f"wrong: {mlp}"
    missed = [row.block for row in rows if not row.mlp]
    return f"left out: {missed[0]}" if missed else "right"


CHECKS = watching, every_path, attention, anatomy
