"""Recording the values and gradients that pass through modules."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from hookkit._errors import PathError, UsageError, warn
from hookkit._text import module_label
from hookkit._torch.dynamo import always_eager
from hookkit._torch.tensors import forward_ad_enabled
from hookkit._tree.containers import contents_of
from hookkit._tree.copies import holds_tensors
from hookkit._types import Args, Kwargs
from hookkit.tools._capture.starting import GraphStarter
from hookkit.tools._capture.stopping import Stopper
from hookkit.tools._records.captures import Capture
from hookkit.tools._records.observer import Find, ModulePaths, Observed, Observer, resolve
from hookkit.tools._records.stores import Memory
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.indexing import Index, as_text, checked_index
from hookkit.tools._runtime.passes import ModelPass, Outcome
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.place import Place
from hookkit.tools._runtime.selection import Choice, Where
from hookkit.tools._runtime.tool import Call, Tap
from hookkit.tools._storage.writer import Destination, Writer


@overload  # whole outputs in their own containers, so `acts[module]` has the output's type
def capture(
    model: nn.Module,
    *where: Where,
    at: Literal["output"] = "output",
    grads: bool = False,
    index: None = None,
    keep: None = None,
    device: torch.device | str | int | None = None,
    detach: bool = True,
    stop: bool | Literal["forward"] = False,
    to: None = None,
    resume: bool = False,
    shared: bool = False,
) -> AbstractContextManager[Capture, Any]: ...
@overload
def capture(
    model: nn.Module,
    *where: Where,
    at: str | Sequence[str] | Mapping[Any, str | Sequence[str]] = "output",
    grads: bool = False,
    index: object = None,
    keep: Callable[[Tensor], Any] | Callable[[Tensor, Place], Any] | None = None,
    device: torch.device | str | int | None = None,
    detach: bool = True,
    stop: bool | Literal["forward"] = False,
    to: str | os.PathLike[str] | None = None,
    resume: bool = False,
    shared: bool = False,
) -> AbstractContextManager[Capture[Any], Any]: ...
@always_eager
def capture(
    model: nn.Module,
    *where: Where,
    at: str | Sequence[str] | Mapping[Any, str | Sequence[str]] = "output",
    grads: bool = False,
    index: object = None,
    keep: Callable[[Tensor], Any] | Callable[[Tensor, Place], Any] | None = None,
    device: torch.device | str | int | None = None,
    detach: bool = True,
    stop: bool | Literal["forward"] = False,
    to: str | os.PathLike[str] | None = None,
    resume: bool = False,
    shared: bool = False,
) -> AbstractContextManager[Capture, Any]:
    """Within a `with` block, record a copy of what passes through each selected module.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
        at: A path, such as `output.0`, `input.x`, `ops.add.0` or `attention.probs`. A list of paths
            gives `{path: value}`. In place of `*where`, a mapping from a `where` to its paths.
        grads: Also record what a grad hook sees, even on a frozen model. Run backward inside the
            block.
        index: Record only this part of each tensor and gradient, such as `numpy.s_[:, 0]` or
            [`tokens[1:]`][hookkit.tokens]. It comes before `keep`.
        keep: Reduces each tensor and gradient before it is copied. If it requires a second
            argument, it is given the tensor's [`Place`][hookkit.Place]. `None` keeps nothing.
        device: Where the copies go. By default, each stays on its device.
        detach: With `False`, the copies stay in the graph, for feature losses.
        stop: Once each selected module has run, `True` ends the forward pass and the block.
            `"forward"` ends only that call of `model`, which returns `None`.
        to: A folder to stream to, which [`load`][hookkit.load] opens. Needs the `disk` extra.
        resume: Add to the capture in that folder, or start one. What an unfinished call of `model`
            left there is dropped, and `acts.passes` says where to go on.
        shared: Record every caller, and not only the calls made from inside the block.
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
    if stop and stop != "forward" and to is not None:
        raise UsageError(
            "stop=True ends the whole block at the first batch, so the folder would hold only that "
            'one. Pass stop="forward", which ends each call of the model.'
        )
    choice, selection, paths_of = resolve(model, where, at, grads=grads)
    if (part := checked_index(index)) is not None:
        selection = selection._replace(part=as_text(part))
    new_store: Callable[[], Memory | Writer]
    if to is None:
        new_store = partial(Memory, selection, None if device is None else torch.device(device))
    else:
        new_store = Destination(to, model, selection, resume=resume).open
    tool = _Capturing(
        choice, paths_of, new_store, keep, part, grads=grads, detach=detach, stop=stop
    )
    return Block(tool, shared=shared)


class _Capturing(Observer):
    name = "capture"
    store: Memory | Writer

    def __init__(
        self,
        choice: Choice,
        paths_of: dict[str, ModulePaths],
        new_store: Callable[[], Memory | Writer],
        keep: Callable[..., Any] | None,
        index: Index | None,
        *,
        grads: bool,
        detach: bool,
        stop: bool | str,
    ) -> None:
        super().__init__(choice, paths_of, grads=grads, keep=keep, index=index, detach=detach)
        self.model, self._new_store, self._stop = choice.model, new_store, stop
        self.is_traceable &= not stop
        self._starter = GraphStarter(choice.model) if grads else None
        self._stopper: Stopper | None = None
        self._records: dict[tuple[str, int], Observed] = {}
        """The records that a gradient or a recomputation may still need, by module and call."""
        self._has_hinted = False

    # --- The block ----------------------------------------------------------------------------

    def start(self) -> Capture:
        if self._stop:
            self._stopper = Stopper(self, self._finish, each_call=self._stop == "forward")
        self.store = store = self._new_store()
        store.is_recording, self._resumed = True, set[str]()
        store.know_modules(self.choice.modules)
        return Capture(store)

    def taps(self) -> Iterator[Tap]:
        taps = {tap.module: tap for tap in super().taps()}
        for name, calls in self.store.by_module.items():  # of a harvest that is resumed
            taps[self.choice.modules[name]].numbers = itertools.count(calls[-1].number + 1)
            self._resumed.add(name)
        for helper in self._starter, self._stopper:
            if helper is not None:
                helper.add_taps(taps)
        return iter(taps.values())

    def end(self, error: BaseException | None) -> None:
        # Graphs may hold this tool, and with `detach=False` the records hold graphs.
        store = vars(self).pop("store", None)
        while self._records:
            record = self._records.popitem()[1]
            record.model_pass = record.positions = None
        if self._stopper is not None and self._stopper.catches(error):
            error = None
        try:
            if store is not None:
                store.close(error)
        finally:
            if self._starter is not None:
                self._starter.end(error)

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        stopper, self._stopper = self._stopper, None
        super().conclude(error, None if ran is None else ran | self._resumed)
        return stopper is not None and stopper.catches(error)

    def begin_pass(self) -> int:
        return self.store.begin_pass()

    def end_pass(self, model_pass: ModelPass, outcome: Outcome) -> None:
        has_all = self._stopper is not None and self._stopper.has_ended_block
        self.store.end_pass(model_pass.number, "returned" if has_all else outcome)

    # --- One call -----------------------------------------------------------------------------

    def record_for(self, call: Call[Observed]) -> Observed | None:
        key = call.name, call.number
        if call.is_recomputation:
            return (self._records.get(key) or Observed(*key)) if call.is_matched else None
        record = Observed(*key)
        if self.is_open and call.name in self.paths_of:
            self.store.begun.add(call.name)
            record.within = None if call.model_pass is None else call.model_pass.number
            if self.grads or call.options.inside:
                self._records[key] = record
        return record

    def finder(self, record: Observed) -> Find:
        return partial(self._find, record.module, record.number)

    def _find(self, name: str, number: int) -> Observed | None:
        return self._records.get((name, number))

    def on_inputs(self, call: Call[Observed], args: Args, kwargs: Kwargs) -> Any:
        super().on_inputs(call, args, kwargs)
        return None if self._starter is None else self._starter.on_inputs(call, args, kwargs)

    def around(
        self, call: Call[Observed], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        if self._stopper is None or call.is_recomputation:
            return forward(*args, **kwargs)
        return self._stopper.call_model(call, forward, args, kwargs)

    def on_output(self, call: Call[Observed], output: Any) -> Any:
        if self._starter is not None:
            output = self._starter.end_arguments(call, output)
        for path in call.options.outputs:
            self.take(call.state, path, output, path.text, is_new=not call.is_recomputation)
        if not call.is_recomputation and call.name in self.paths_of:
            self._finish(call)
            if self._stopper is not None:
                self._stopper.after(call)
        return None if self._starter is None else self._starter.on_output(call, output)

    def on_failure(self, call: Call[Observed]) -> None:
        if self._starter is not None:
            self._starter.end_arguments(call, None)

    def _finish(self, call: Call[Observed]) -> None:
        """Hand a call's record to the store, after checking that each inner path gave a value."""
        record = call.state
        if not self.grads and (self._records or not self._keeps_all):
            record.model_pass = record.positions = None
            self._records.pop((call.name, call.number), None)
        if self.is_open:
            for path in call.options.inside:
                if path.text not in record.values and ("forward", path.text) not in record.withheld:
                    raise PathError(
                        f"This call of {module_label(call.name)!r} has nothing at {path.text!r}, "
                        "since it was skipped, or an around hook did not call its forward."
                    )
            self.store.finish(record)

    def with_graph(self, name: str, path: Path, root: Any, value: Any) -> Any:
        assert self._starter is not None
        return self._starter.inside(name, path, root, value)

    def wants_traced(self, call: Call[Observed], side: str, value: Any) -> bool:
        if self._starter is not None:
            self._starter.break_if_frozen(call, side, value)
        return len(call.options.inputs if side == "input" else call.options.outputs) > 0

    # --- Values that are not what the user meant ----------------------------------------------

    def look_at(self, record: Observed, path: Path, value: Any) -> None:
        place = f"capture: {path.text!r} of {module_label(record.module)!r}"
        if not (self.detach or forward_ad_enabled() or torch.is_inference_mode_enabled()):
            reason = (
                f"{place} has no graph for detach=False to keep, because it runs inside an "
                "autograd Function. For checkpointing, pass use_reentrant=False."
            )
            self.store.withhold(record, "forward", path.text, reason)
        elif record.number == 0:
            self._advise(place, record.module, path, value)

    def _advise(self, place: str, name: str, path: Path, value: Any) -> None:
        if value is None and path.text.startswith("output.") and self._needs_hint(name):
            warn(
                f"{place} is None. If you are after the attention pattern, which a fused kernel "
                "does not return, capture at='attention.probs'."
            )
        elif not (isinstance(value, Tensor) or contents_of(value)) and holds_tensors(value):
            warn(
                f"{place} is a {type(value).__name__}, which hookkit does not look into, so it was "
                "not copied. Capture its tensors elsewhere, or call hookkit.register_container."
            )

    def _needs_hint(self, name: str) -> bool:
        """True only once, and only for a module whose class or name says "attention"."""
        called = f"{type(self.choice.modules[name]).__name__} {name.rpartition('.')[2]}".lower()
        is_needed = not self._has_hinted and ("attention" in called or "attn" in called)
        self._has_hinted |= is_needed
        return is_needed
