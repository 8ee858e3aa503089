"""Running statistics of the values and gradients that pass through modules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from hookkit._entries.handles import GroupHandle
from hookkit._errors import UsageError, name_of, run_checks_after_removal, warn
from hookkit._text import printable
from hookkit._torch.dynamo import always_eager
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._torch.parallel import output_layout
from hookkit._tree.walk import Outline, fold, leaves_under
from hookkit.tools._monitor.reading import Reading, ReadingRow, note_on_missing_gradients
from hookkit.tools._monitor.steps import Steps, own_optimizer
from hookkit.tools._monitor.tally import Key, Tally, figures_of, measure
from hookkit.tools._numbers.plain import as_tensor, is_packed, outside_modes_and_transforms
from hookkit.tools._records.captures import Record
from hookkit.tools._records.observer import Find, Observed, Observer, resolve
from hookkit.tools._records.stores import Reduce, detached, reduced
from hookkit.tools._runtime.attaching import TapHandle
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.indexing import checked_index
from hookkit.tools._runtime.place import Place
from hookkit.tools._runtime.selection import Where

_MOST_SHOWN = 12


@always_eager
def monitor(
    model: nn.Module,
    *where: Where,
    at: str | Sequence[str] | Mapping[Any, str | Sequence[str]] = "output",
    grads: bool = False,
    index: object = None,
    keep: Callable[[Tensor], Any] | Callable[[Tensor, Place], Any] | None = None,
    by: int | None = None,
    optimizer: Optimizer | None = None,
    scaler: torch.GradScaler | None = None,
) -> Monitor:
    """From now on, keep running statistics of what passes through each selected module.

    They stay on each tensor's own device, in constant memory, and nothing waits for a device until
    they are read. Recomputation is not counted, and no graph is ever started.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
        at: One or more paths, as for [`capture`][hookkit.capture].
        grads: Also follow the gradients of those values.
        index: Count only this part of each tensor, as for `capture`. `tokens[:]` drops padding.
        keep: Maps each tensor and gradient first, as for `capture`. A boolean counts as 0 and 1.
        by: A dimension, such as that of the heads, for each index of which the figures stay apart.
        optimizer: Adds rows for the selected modules' own parameters at each of its steps: the
            weight, the gradient and the update. `index`, `keep` and `by` do not apply to those.
        scaler: The `GradScaler` whose scale is to be taken out of every gradient.
    """
    if by is not None and (isinstance(by, bool) or not hasattr(by, "__index__")):
        raise UsageError(f"by must be the number of one dimension, such as -1, but got {by!r}.")
    if scaler is not None and not callable(getattr(scaler, "scale", None)):
        raise UsageError(f"scaler must be a torch.GradScaler, but got {scaler!r}.")
    choice, _, paths_of = resolve(model, where, at, grads=grads)
    tool = _Monitoring(choice, paths_of, grads=grads, keep=keep, index=checked_index(index))
    tool.store = Statistics(choice.modules, None if by is None else operator.index(by), scaler)
    tool.optimizer = None if optimizer is None else own_optimizer(optimizer, model)
    return Monitor(tool)


class Monitor(GroupHandle):
    """What [`monitor`][hookkit.monitor] gives: a [`Handle`][hookkit.Handle] that can be read."""

    def __init__(self, tool: Any = None) -> None:
        super().__init__()
        self._tool: _Monitoring | None = tool
        self._tally = Tally() if tool is None else tool.store.tally
        self._block = block = None if tool is None else Block(tool, shared=True)
        if block is not None:
            block.start(has_block=False)
            self._handles = [TapHandle(block.taps)]
            if (local := tool.callers.local) is not None:
                local.members[self.id] = block.end, partial(tool.callers.report, tool.name)

    def read(self, all_ranks: bool = False) -> Reading:
        """A table of all calls since the last read. The statistics then start afresh.

        Args:
            all_ranks: Join the figures of all processes. Each of them must make this call.
        """
        if all_ranks and not (distributed.is_available() and distributed.is_initialized()):
            raise UsageError(
                "all_ranks=True needs a process group. Call torch.distributed.init_process_group, "
                "or pass all_ranks=torch.distributed.is_initialized()."
            )
        parts = [own := self._tally.take()]
        if all_ranks:
            parts *= distributed.get_world_size()
            distributed.all_gather_object(parts, own)
        figures, withheld = figures_of(parts)
        notes = [f"The monitor has left out {key}. {reason}" for key, reason in withheld.items()]
        if notes:
            more = f" It has left out {len(notes) - 1} more, which the table lists."
            warn(notes[0] + more * (len(notes) > 1))
        if self._tool is not None and self._tool.grads:
            notes += note_on_missing_gradients([*figures, *withheld])
        return Reading([ReadingRow(*key, *each) for key, each in figures.items()], notes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within a `with` block, count no calls and no gradients."""
        with super().paused(), nullcontext() if self._tool is None else self._tool.paused():
            yield

    def remove(self) -> None:
        """Stop for good. What has been gathered can still be read."""
        self._end(None)
        run_checks_after_removal()

    def _end(self, error: BaseException | None) -> None:
        if (block := self._block) is not None:
            block.end(error)
            self._handles = []
            if self._tool is not None and (local := self._tool.callers.local) is not None:
                local.members.pop(self.id, None)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._block is not None and self._block.is_entered:
            self._end(error)
            self._block.after_end(error)

    def __repr__(self) -> str:
        """Show the counts of calls. Showing the figures would mean a wait for the device."""
        tool, calls = self._tool, self._tally.calls()
        count = 0 if tool is None else len(tool.choice.modules)
        state = "removed" if not (tool and tool.is_open) else "paused" if tool.pauses else "running"
        lines = [f"Monitor of {count} module{'s' * (count != 1)}, {state}. Unread calls:"]
        lines += [printable(f"  {key}: {each}") for key, each in [*calls.items()][:_MOST_SHOWN]]
        lines += [f"  ... and {len(calls) - _MOST_SHOWN} more rows"] * (len(calls) > _MOST_SHOWN)
        return "\n".join(lines) + " none" * (not calls)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy as a monitor that has ended, so that a model which holds one can be copied."""
        return Monitor, ()


class _Monitoring(Observer):
    """The tool behind a `Monitor`."""

    name = "monitor"
    store: Statistics
    optimizer: Optimizer | None = None
    pauses = 0
    _steps: Steps | None = None

    def start(self) -> None:
        if self.optimizer is not None:
            self._steps = Steps(self.optimizer, self.choice.modules, self.store.tally, self._is_on)

    def _is_on(self) -> bool:
        return not self.pauses and self.callers.includes_this_one()

    def on_dismissal(self, name: str) -> None:
        if self._steps is not None:
            self._steps.leave_out(name)

    def end(self, error: BaseException | None) -> None:
        if self._steps is not None:
            self._steps.remove()
        self._steps = self.optimizer = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Drop the gradients of earlier calls. Pausing the taps only stops new calls."""
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def finder(self, record: Observed) -> Find:
        return lambda: record if self.is_open and not self.pauses else None


class Statistics:
    """A `Store` that adds each tensor to a `Tally`, and keeps no values."""

    def __init__(self, modules: Mapping[str, nn.Module], by: int | None, scaler: Any) -> None:
        self.tally, self._by, self._scaler = Tally(), by, scaler
        self._layouts = {name: output_layout(module) for name, module in modules.items()}

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        for leaf, tensor in leaves_under(path, value):
            self._add(Key(record.module, leaf, "forward"), tensor, reduce, None)

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        key, scale = Key(record.module, leaf, "backward"), None
        if self._scaler is not None:
            with outside_modes_and_transforms():  # `get_scale` would wait for the device
                scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device=grad.device))
        self._add(key, grad, reduce, scale)

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        pass

    def finish(self, record: Record) -> None:
        pass

    def withhold(self, record: Record, phase: str, path: str, reason: str) -> None:
        self.tally.withhold(Key(record.module, path, phase), reason)

    def _add(self, key: Key, tensor: Tensor, reduce: Reduce, scale: Tensor | None) -> None:
        layout = self._layouts.get(key.module) if key.path == "output" else None
        if is_packed(tensor):
            return
        if reduce is detached:
            if tensor.is_floating_point():
                self.tally.add(measure(key, tensor, self._by, scale, layout))
            return
        with outside_dispatch_modes(), torch.no_grad():
            # Unscaled in half precision, small gradients would round to 0.
            if scale is not None:
                tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) / scale
            kept = reduced(reduce, tensor, key.path)
        add = partial(self._add_kept, key, tensor.dim(), layout)
        fold(kept, key.path, add, lambda *_: None)

    def _add_kept(self, key: Key, rank: int, layout: Any, item: Any, path: str) -> None:
        """Measure one item that `keep` returned for a tensor with `rank` dimensions."""
        if item is None:
            return
        tensor = item if isinstance(item, Tensor) else as_tensor(item)
        if tensor is None:
            raise UsageError(
                f"monitor: keep returned a {name_of(type(item))} for {key}, which has no "
                "statistics. Return tensors, numbers or None."
            )
        if layout and tensor.dim() != rank and not all(each.is_replicate() for each in layout[1]):
            layout = None  # which of its dimensions is split can no longer be told
        self.tally.add(measure(key._replace(path=path), tensor, self._by, None, layout))
