"""Recording the values and gradients that pass through modules."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hookkit._calls import paths
from hookkit._calls.paths import Path, Place
from hookkit._calls.traced import Channel
from hookkit._errors import HookError, PathError, UsageError, add_note, name_of, warn
from hookkit._signature import ForwardParameters, forward_parameters, requires_two_arguments
from hookkit._text import module_label
from hookkit._torch.dynamo import break_graph
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.tensors import forward_ad_enabled
from hookkit._tree.containers import contents_of
from hookkit._tree.mirror import Mirror
from hookkit._tree.walk import Leaves, leaves_under, replace_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._recording.frozen import (
    Start,
    StartedGraphs,
    has_trainable_weights,
    is_frozen,
    may_start_graph,
)
from hookkit.tools._recording.observer import Observed, Observer, Plan, resolve
from hookkit.tools._recording.stopping import Stop, Stopper
from hookkit.tools._records import Capture, Record
from hookkit.tools._select import Where
from hookkit.tools._storage.passes import Passes
from hookkit.tools._storage.writer import Destination, Writer
from hookkit.tools._stores import Memory, Reduce, detached, holds_tensors


def capture(
    model: nn.Module,
    *where: Where,
    at: str | Sequence[str] | Mapping[Any, str | Sequence[str]] = "output",
    grads: bool = False,
    keep: Callable[[Tensor], Any] | Callable[[Tensor, Place], Any] | None = None,
    device: torch.device | str | int | None = None,
    detach: bool = True,
    stop: bool | Literal["forward"] = False,
    to: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> AbstractContextManager[Capture, Any]:
    """Within a `with` block, record a copy of what passes through each selected module.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
        at: A path, such as `output.0`, `input.x`, `ops.add.0` or `attention.probs`. A list of paths
            gives `{path: value}`. In place of `*where`, a mapping from a `where` to its paths.
        grads: Also record what a grad hook sees, even on a frozen model. Run backward inside the
            block.
        keep: Reduces each tensor and gradient before it is copied. If it requires a second
            argument, it is given the tensor's [`Place`][hookkit.Place].
        device: Where the copies go. By default, each stays on its device.
        detach: With `False`, the copies stay in the graph, for feature losses.
        stop: Once each selected module has run, `True` ends the forward pass and the block.
            `"forward"` ends only that call of `model`, which returns `None`.
        to: A folder to stream to, which [`load`][hookkit.load] opens. Needs the `disk` extra.
        resume: Add to the capture in that folder, or start one. What an unfinished call of `model`
            left there is dropped, so `len(acts.calls(name))` says where to go on.
    """
    if isinstance(stop, str) and stop != "forward":
        raise UsageError(f"stop must be True, False or 'forward', but got {stop!r}.")
    if stop and grads:
        raise UsageError(
            f"stop={stop!r} ends the pass before there is a loss, so it excludes grads=True."
        )
    if to is not None and not detach:
        raise UsageError("Values on disk cannot stay in the graph, so to= excludes detach=False.")
    if resume and to is None:
        raise UsageError("resume=True adds to a capture on disk, so it needs to=folder.")
    if keep is not None and not callable(keep):
        raise UsageError(f"keep must be a function of a tensor, but got {keep!r}.")
    modules, selection, plans = resolve(model, where, at, grads=grads)
    new_store: Callable[[], Memory | Writer]
    if to is None:
        new_store = partial(Memory, selection, None if device is None else torch.device(device))
    else:
        new_store = Destination(to, model, selection, resume=resume).open
    return _Capturing(model, modules, plans, new_store, keep, grads=grads, detach=detach, stop=stop)


class _Capturing(Observer):
    tool = "capture"
    store: Memory | Writer

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        plans: dict[str, Plan],
        new_store: Callable[[], Memory | Writer],
        keep: Callable[..., Any] | None,
        *,
        grads: bool,
        detach: bool,
        stop: bool | str,
    ) -> None:
        super().__init__(modules, plans, grads=grads)
        self._model, self._new_store, self._detach, self._stop = model, new_store, detach, stop
        self._keep, self._keep_takes_place = keep, keep is not None and requires_two_arguments(keep)
        self.can_be_traced &= detach and not stop
        self.needs_graph, self.reads_all_inputs = grads or not detach, grads
        self._repeats = grads or (not detach and any(plan.inside for plan in plans.values()))
        self._keeps_whole_outputs = detach and not (grads or stop or keep is not None)
        """If so, most calls have no path to follow and nothing to check."""
        self._keeps_whole_outputs &= all(map(_WHOLE_OUTPUT.__eq__, plans.values()))
        self._stopper: Stopper | None = None
        self._calls: dict[tuple[str, int], Observed] = {}
        """The calls that a gradient or a recomputation may still come for."""
        self._graphs = StartedGraphs(model)
        self._embeddings: dict[nn.Module, str] = {}
        self._has_hinted = False

    def set_up(self) -> Capture:
        self._stopper = Stopper(self, self._model, self._stop == "forward") if self._stop else None
        self.store = store = self._new_store()
        store.begun = self.counters
        if isinstance(store, Writer):
            self.counters.update({n: itertools.count(at) for n, at in store.next_numbers().items()})
        return Capture(store)

    def after_install(self) -> None:
        if isinstance(self.store, Writer) and not isinstance(self._model, torch.jit.ScriptModule):
            passes = Passes(self._model, self.store)
            self.at_end.append(passes.end)
            passes.__enter__()
        if self._stopper is not None:
            self._stopper.install()

    def tear_down(self, error: BaseException | None) -> None:
        # Graphs may hold this block, and with `detach=False` the records hold graphs.
        store, self._calls = vars(self).pop("store", None), {}
        self.thread.latest.clear()
        if store is not None:
            store.begun = {*self.counters}
        if isinstance(store, Writer):
            was_stopped = isinstance(error, Stop)
            store.close(None if was_stopped else error, was_stopped=was_stopped)
        self._graphs.end(error)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        stopper, self._stopper = self._stopper, None
        super().__exit__(kind, error, traceback)
        return stopper is not None and stopper.catches(error)

    def install(self, name: str, module: nn.Module) -> None:
        super().install(name, module)
        if self.grads and (self.plans[name].outputs or self.plans[name].inside):
            self._follow_frozen_embeddings(name, module)

    def _follow_frozen_embeddings(self, name: str, module: nn.Module) -> None:
        """With integer inputs and frozen weights, the graph inside a call has to start here."""
        for path, child in module.named_modules(prefix=name):
            is_inside = isinstance(child, nn.Embedding) and child is not module
            if is_inside and child not in self._embeddings and not has_trainable_weights(child):
                self._embeddings[child] = path
                self.at_end.append(partial(self._embeddings.pop, child))
                self.follow_calls(_EMBEDDING + path, child, reads_inputs=False)

    # --- One call -----------------------------------------------------------------------------

    def begin(self, name: str) -> Observed | None:
        if not self._repeats:
            return Observed(name, self.count(name)) if backward_pass_id() == -1 else None
        if name.startswith(_EMBEDDING):
            return None if self.repeatable(name, lambda _: 0) is None else Observed(name, 0)
        # Under reentrant checkpointing, only the recomputation has a graph.
        number = self.repeatable(name, self.count)
        if number is None:
            return None
        call = self._calls.get((name, number)) or Observed(name, number)
        return self._calls.setdefault((name, number), call) if self.is_entered else call

    def gradient_target(self, call: Observed) -> Callable[[], Observed | None]:
        if not self._repeats:
            return super().gradient_target(call)
        return partial(self._find_call, call.module, call.number)

    def _find_call(self, name: str, number: int) -> Observed | None:
        return self._calls.get((name, number))

    def on_inputs(
        self, name: str, call: Observed, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        super().on_inputs(name, call, module, args, kwargs)
        if not self._can_start_graph():
            return None
        parameters, plan = forward_parameters(module), self.plans[name]
        wanted = _leaves_at(plan.inputs, parameters, args, kwargs)
        every = leaves_under("input", parameters.by_name(args, kwargs))
        # One output may feed another, and only a graph inside the call shows that.
        if (plan.outputs or plan.inside) and not any(t.requires_grad for _, t in every):
            wanted += [] if has_trainable_weights(module) else every[:1]
        starts = self._graphs.start(wanted, name, [tensor for _, tensor in every])
        # A position bias with a graph would make attention choose another kernel, for no gain.
        has_graph = bool(starts) or any(tensor.requires_grad for _, tensor in every)
        vars(call)["needs_embeddings"] = bool(plan.outputs) or not has_graph
        vars(call)["given"] = [tensor for _, tensor in every]
        if not starts:
            return None
        new = replace_leaves((args, kwargs), {key: each.alias for key, each in starts.items()})
        mirror = Mirror((*args, *kwargs.values()), (*new[0], *new[1].values()))
        originals = [tensor for _, tensor in wanted]
        vars(call)["arguments"] = [*starts.values()], mirror, originals
        return new

    def on_output(self, name: str, call: Observed, output: Any) -> Any:
        if self._keeps_whole_outputs and isinstance(output, _NO_SURPRISES) and self.is_entered:
            self.store.put(call, "output", output, detached)
            return self.store.finish(call)
        if self.grads:
            return self._on_output_with_graph(name, call, output)
        if not (self._repeats and self.is_recomputation()):
            for path in self.plans[name].outputs:
                self.take(call, path, output, path.text)
            self.finish(call)
            if self._stopper is not None:
                self._stopper.after(name)
        return None

    def _on_output_with_graph(self, name: str, call: Observed, output: Any) -> Any:
        if name.startswith(_EMBEDDING):
            around = [
                getattr(each, "needs_embeddings", True) for each, _, _ in self.thread.open.values()
            ]
            if around and not any(around):
                return None
            return self._with_graph(
                leaves_under("output", output), output, name.removeprefix(_EMBEDDING)
            )
        output = self._end_arguments(call, output)
        super().on_output(name, call, output)
        if not self.is_recomputation():
            self.finish(call)
        leaves = _output_leaves(self.plans[name].outputs, output)
        return self._with_graph(leaves, output, name, vars(call).pop("given", ()))

    def on_failure(self, name: str, call: Observed) -> None:
        self._end_arguments(call, None)

    def finish(self, call: Observed) -> None:
        if self.is_entered:  # another thread's call may outlast the block
            for path in self.plans[call.module].inside:
                if path.text not in call.values:
                    raise PathError(
                        f"This call of {module_label(call.module)!r} has nothing at {path.text!r}, "
                        "since an around hook did not call its forward."
                    )
            self.store.finish(call)

    def take(self, call: Observed, path: Path, root: Any, within: str) -> None:
        if self.is_entered:
            super().take(call, path, root, within)
            if call.number == 0 and not (self._detach and type(root) is Tensor):
                self._warn_of_surprises(call.module, path, paths.value_at(root, within, ""))

    # --- Frozen parts -------------------------------------------------------------------------

    def _can_start_graph(self) -> bool:
        return self.grads and torch.is_grad_enabled() and not self.thread.in_graph

    def _with_graph(
        self, leaves: Leaves, root: Any, name: str, given: Sequence[Tensor] = ()
    ) -> Any:
        starts = self._graphs.start(leaves, name, given) if self._can_start_graph() else {}
        return (
            replace_leaves(root, {key: each.alias for key, each in starts.items()})
            if starts
            else root
        )

    def with_graph(self, name: str, path: Path, root: Any, value: Any) -> Any:
        return self._with_graph(may_start_graph(leaves_under(path.text, value)), root, name)

    def _end_arguments(self, call: Observed, output: Any) -> Any:
        """Carry what `forward` did to the aliases of its arguments back to the caller."""
        starts: list[Start]
        starts, mirror, _ = vars(call).pop("arguments", ([], None, None))
        if mirror is None:
            return output
        mirror.write_back()
        returned = [tensor for _, tensor in leaves_under("", output)]
        own: dict[int, Tensor] = {}
        for start in starts:
            own |= start.carry_back(returned)
        return replace_leaves(output, own) if own else output

    def traced_options(self, name: str) -> Any:
        if not self.grads:
            return None
        if name.startswith(_EMBEDDING):
            return _WHOLE_OUTPUT, None
        return self.plans[name], forward_parameters(self.modules[name])

    def trace_inputs(self, channel: Channel, args: Args, kwargs: Kwargs | None) -> None:
        if channel.options is not None and kwargs is not None:
            plan, parameters = channel.options
            _break_if_frozen(_leaves_at(plan.inputs, parameters, args, kwargs))
            kwargs = kwargs if plan.inputs else None
        channel.report_inputs(args, kwargs)

    def trace_output(self, channel: Channel, output: Any) -> None:
        if channel.options is not None:
            _break_if_frozen(_output_leaves(channel.options[0].outputs, output))
        channel.report_output(output)

    # --- What is kept -------------------------------------------------------------------------

    def reducer(self, record: Record, phase: Any) -> Reduce:
        if self._keep is None and self._detach:
            return super().reducer(record, phase)
        return partial(self._reduce, record, phase)

    def _reduce(self, record: Record, phase: Any, tensor: Tensor, path: str) -> Any:
        tensor = tensor.detach() if self._detach else tensor
        if self._keep is None:
            return tensor
        place = [Place(record.module, record.number, path, phase)] if self._keep_takes_place else []
        try:
            kept = self._keep(tensor, *place)
        except Exception as error:
            failure = (
                f"capture: keep={name_of(self._keep)} failed on {path!r} of "
                f"{module_label(record.module)!r}, a {tensor.dtype} tensor. Choose tensors with "
                "at=, or let keep pass such ones by."
            )
            if type(error) is RuntimeError:
                raise HookError(f"{failure} It raised: {error}") from error
            add_note(error, failure)
            raise
        if not isinstance(kept, Tensor):
            record.reduced = {*record.reduced, path}
        return kept

    def _warn_of_surprises(self, name: str, path: Path, value: Any) -> None:
        if not (self._detach or forward_ad_enabled() or torch.is_inference_mode_enabled()):
            problem = (
                "has no graph for detach=False to keep, because it runs inside an autograd "
                "Function. For checkpointing, pass use_reentrant=False."
            )
        elif value is None and path.text.startswith("output.") and self._needs_hint(name):
            problem = (
                "is None. If you are after the attention pattern, which a fused kernel does not "
                "return, capture at='attention.probs'."
            )
        elif not (isinstance(value, Tensor | tuple | dict | None) or contents_of(value)):
            if not holds_tensors(value):
                return
            problem = (
                f"is a {type(value).__name__}, which hookkit does not look into, so it was not "
                "copied. Capture its tensors elsewhere, or call hookkit.register_container."
            )
        else:
            return
        warn(f"capture: {path.text!r} of {module_label(name)!r} {problem}")

    def _needs_hint(self, name: str) -> bool:
        """Once, for a module that calls itself an attention."""
        called = f"{type(self.modules[name]).__name__} {name.rpartition('.')[2]}".lower()
        is_needed = not self._has_hinted and ("attention" in called or "attn" in called)
        self._has_hinted |= is_needed
        return is_needed


_NO_SURPRISES = Tensor, tuple, dict
_WHOLE_OUTPUT = Plan((), (paths.parse("output"),), ())
_EMBEDDING = "embedding "
"""Before the name of a frozen embedding, which is followed though it is not selected."""


def _leaves_at(
    at: Sequence[Path], parameters: ForwardParameters, args: Args, kwargs: Kwargs
) -> Leaves:
    found = []
    for path in at:
        named, within = paths.arguments_at(parameters, args, kwargs, path.text)
        found += may_start_graph(leaves_under(path.text, paths.value_at(named, within, "")))
    return found


def _output_leaves(at: Sequence[Path], output: Any) -> Leaves:
    found = [leaves_under(path.text, paths.value_at(output, path.text, "")) for path in at]
    return [leaf for leaves in found for leaf in may_start_graph(leaves)]


def _break_if_frozen(leaves: Leaves) -> None:
    for _, tensor in leaves:
        if torch.is_grad_enabled() and is_frozen(tensor):
            break_graph("hookkit starts a graph on a frozen model as plain Python")
