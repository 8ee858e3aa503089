"""Playing a story, with hookkit or with the oracle."""

import contextvars
from contextlib import nullcontext, suppress
from functools import partial

import torch

import hookkit as hk
from tests.context.oracle import around
from tests.context.stories import CALLERS, GRADIENT_HOOKS, VALUE_HOOKS, WIDTH, ModelError, built
from tests.helpers import elsewhere


class WithHookkit:
    def __init__(self, story):
        self.model = self.run = built(story)
        if story.compiled:
            torch.compiler.reset()
        if story.compiled == "model":
            self.run = torch.compile(self.model, backend="aot_eager")
        for block in self.model.blocks if story.compiled == "blocks" else ():
            block.compile(backend="aot_eager")
        self.contexts = {caller: contextvars.Context() for caller in CALLERS}
        self.blocks, self.pauses, self.requests = {}, {}, {}
        for caller in CALLERS[1:]:
            self.end_request(caller)

    def end_request(self, caller):
        """And begin the next."""
        if caller in self.requests:
            self.contexts[caller].run(self.requests[caller].__exit__, None, None, None)
        self.requests[caller] = hk.local()
        self.contexts[caller].run(self.requests[caller].__enter__)

    def close(self):
        for block in self.requests.values():
            block.__exit__(None, None, None)

    def as_caller(self, caller, on_thread, job):
        job = partial(self.contexts[caller].copy().run, job)
        return elsewhere(job) if on_thread else job()

    def forward(self, x, fails):
        return self.run(x, fails)

    def enter(self, number, feature):
        context = self.contexts[feature.owner]
        block = context.run(self.block_for, feature)
        self.blocks[number] = feature, block, context.run(block.__enter__)

    def block_for(self, f):
        model, where = self.model, [*f.modules]
        if f.kind in (*VALUE_HOOKS, *GRADIENT_HOOKS):
            return hk.group(register(f, model.get_submodule(name)) for name in where)
        if f.kind == "patch":
            # It writes into what it is given, which must touch nothing else.
            edits = (lambda h: h.copy_(f.edit(h * 1))), lambda h, at: f.edit(h, at.call)
            options = {"at": f.at, "index": f.index, "calls": f.calls, "shared": f.shared}
            return hk.patch(model, where, edits[f.by_place], **options)
        if f.kind == "skip":
            return hk.skip(model, where, shared=f.shared)
        if f.kind == "find_nans":
            return hk.find_nans(model, shared=f.shared)
        options = {"at": f.at, "grads": f.grads, "keep": f.keep if f.reduces else None}
        if f.kind == "monitor":
            return hk.monitor(model, where, **options)
        return hk.capture(model, where, shared=f.shared, **options)

    def pause(self, number, is_paused):
        if is_paused:
            self.pauses[number] = self.blocks[number][1].paused()
            self.pauses[number].__enter__()
        else:
            self.pauses.pop(number).__exit__(None, None, None)

    def leave(self, number):
        feature, block, result = self.blocks.pop(number)
        is_refused = False
        try:
            block.__exit__(None, None, None)
        except hk.HookError as error:
            is_refused = "served no call" in str(error)
            if not is_refused and "never applied" not in str(error):
                raise
        if number in self.pauses:
            self.pause(number, False)
        return is_refused, self.results(feature, result)

    def results(self, feature, result):
        if feature.kind == "capture":
            return [calls_of(result, name, feature.grads) for name in feature.modules]
        rows = result.read() if feature.kind == "monitor" else ()
        return {(r.module, r.phase): [r.calls, r.mean, r.min, r.max] for r in rows}


def calls_of(acts, name, has_grads):
    found = []
    for number, value in enumerate(acts.calls(name) if name in acts else ()):
        found.append((value, None))
        try:
            found[-1] = value, acts.grads.calls(name)[number] if has_grads else None
        except hk.HookError as error:
            if "No gradient arrived" not in str(error):
                raise
    return found


def register(f, module):
    if f.kind == "pre":
        return hk.register_forward_pre_hook(module, lambda m, args: f.edit(args[0]))
    if f.kind == "around":
        return hk.register_around_hook(module, lambda m, forward, x: around(f, forward, x))
    if f.kind == "forward":
        return hk.register_forward_hook(module, lambda m, args, kwargs, y: f.edit(y))
    if f.kind == "backward":
        return hk.register_backward_hook(module, lambda m, grads, _: (grads[0] * f.factor,))
    inputs = f.kind == "input grad"
    return hk.register_grad_hook(module, lambda m, path, grad: grad * f.factor, inputs=inputs)


class Play:
    """`seen` is all that a user could observe, under labels that say what it is."""

    def __init__(self, story, side):
        self.story, self.side, self.seen = story, side, {}
        self.random = torch.Generator().manual_seed(story.seed)
        self.is_paused, self.waiting = {}, []
        for kind, *details in story.events:
            getattr(self, kind)(*details)
        for number in [*self.is_paused]:
            self.leave(number)

    def see(self, label, value):
        self.seen[f"{len(self.seen)}: {label}"] = value

    def enter(self, number):
        if number not in self.is_paused:
            self.is_paused[number] = False
            self.side.enter(number, self.story.features[number])

    def leave(self, number):
        if self.is_paused.pop(number, None) is not None:
            self.see(f"feature {number}", self.side.leave(number))

    def pause(self, number):
        can_pause = self.story.features[number].kind in (*VALUE_HOOKS, *GRADIENT_HOOKS, "monitor")
        if can_pause and number in self.is_paused:
            self.is_paused[number] ^= True
            self.side.pause(number, self.is_paused[number])

    def end_request(self, caller):
        own = [n for n in self.is_paused if self.story.features[n].owner == caller]
        hooks = [n for n in own if self.story.features[n].kind in (*VALUE_HOOKS, *GRADIENT_HOOKS)]
        for number in own:
            if number not in hooks:
                self.leave(number)
        self.side.end_request(caller)  # which removes the hooks
        for number in hooks:
            self.leave(number)

    def forward(self, caller, on_thread, mode):
        x = torch.randn(2, 3, WIDTH, generator=self.random, dtype=torch.float64).requires_grad_()
        context = {"eval": torch.no_grad, "inference": torch.inference_mode}.get(mode, nullcontext)

        def job():
            with context(), suppress(ModelError):
                return self.side.forward(x, mode == "fail")

        output = self.side.as_caller(caller, on_thread, job)
        self.see("output", output)
        if mode == "train":
            output[1].retain_grad()
            self.waiting.append((x, *output))

    def backward(self, caller, on_thread, which):
        count = 1 if which == "oldest" else len(self.waiting)
        passes, self.waiting = self.waiting[:count], self.waiting[count:]
        loss = sum(y.square().sum() + hidden.cos().sum() for _, y, hidden in passes)
        for retains in (
            [True] * (which == "twice" and self.story.can_repeat()) + [False] if passes else ()
        ):
            self.side.as_caller(caller, on_thread, partial(loss.backward, retain_graph=retains))
        self.see("gradients of inputs", [x.grad for x, _, _ in passes])
        if not self.edits_gradients():  # a hook and `retain_grad` on one tensor have no set order
            self.see("gradients of outputs", [hidden.grad for _, _, hidden in passes])
        self.see(
            "gradients of weights",
            hk.map_leaves(torch.clone, [w.grad for w in self.side.model.parameters()]),
        )

    def edits_gradients(self):
        """Of the hidden state. And a compiled graph gives an output only its caller's share."""
        last = f"blocks.{len(self.story.blocks) - 1}"
        hooks = [f for f in self.story.features if f.kind == "grad" and last in str(f.modules)]
        return bool(hooks) or self.story.compiled == "model"
