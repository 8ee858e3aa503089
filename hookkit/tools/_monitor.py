"""Running statistics of the values and gradients that pass through modules."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, distributed, nn

from hookkit._calls.block import in_backward
from hookkit._errors import UsageError
from hookkit._handle import GroupHandle, Handle
from hookkit._text import Rows, module_label
from hookkit._tree.walk import Outline, leaves_under
from hookkit.tools._recording.observer import Observed, Observer, Plan, resolve
from hookkit.tools._records import Record
from hookkit.tools._reports.summary import plot_scales
from hookkit.tools._select import Modules, Where
from hookkit.tools._statistics.moments import Moments, Total, read_all
from hookkit.tools._stores import Reduce

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Key = tuple[str, str, str]
"""A module, a path and a phase."""


def monitor(
    model: nn.Module,
    *where: Where,
    at: str | Sequence[str] | Mapping[Any, str | Sequence[str]] = "output",
    grads: bool = False,
) -> Monitor:
    """From now on, keep running statistics of what passes through each selected module.

    They stay on each tensor's own device, in constant memory, and nothing waits for a device until
    they are read. Recomputation is not counted, and no graph is ever started.

    Args:
        model: Any module.
        *where: The modules, as for [`select`][hookkit.select].
        at: One or more paths, as for [`capture`][hookkit.capture].
        grads: Also follow the gradients of those values.
    """
    modules, _, plans = resolve(model, where, at, grads=grads)
    return Monitor(_Monitoring(modules, plans, grads=grads))


class ReadingRow(NamedTuple):
    """One leaf in one phase. The figures are those of all its finite elements, over all calls."""

    module: str
    path: str
    phase: str
    calls: int
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    rms: float | None
    nonfinite: int


class Reading(Rows[ReadingRow]):
    """Values in the order of the forward pass, then gradients in the order of the backward pass."""

    _columns = ReadingRow._fields

    def scalars(self) -> dict[str, float]:
        """The figures for a logger, as in `{"blocks.0/output/forward/rms": 0.31}`."""
        return {
            f"{module_label(row.module)}/{row.path}/{row.phase}/{name}": float(figure)
            for row in self
            for name, figure in zip(row._fields[4:], row[4:], strict=True)
            if isinstance(figure, int | float)
        }

    def plot(self) -> Figure:
        """The root mean square of the activations and gradients, by layer. Needs `plot`."""
        return plot_scales(self)


class Monitor(GroupHandle):
    """What [`monitor`][hookkit.monitor] gives: a [`Handle`][hookkit.Handle] that can be read."""

    def __init__(self, block: Any = None) -> None:
        self._block: _Monitoring | None = block
        self._store = _Statistics()
        super().__init__()
        if block is not None:
            block.store = self._store
            block.__enter__()
            self._handles = [Handle(key, tables, 0, module) for tables, key, module in block.places]
            if block.scope is not None:
                block.scope.at_end.append(self.remove)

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
        parts = [self._store.take()]
        if all_ranks:
            own, parts = parts[0], [{}] * distributed.get_world_size()
            distributed.all_gather_object(parts, own)
        keys = sorted(
            {key: None for part in parts for key in part}, key=lambda k: k[2] != "forward"
        )
        totals = [Total.join([part[key] for part in parts if key in part]) for key in keys]
        return Reading(
            [ReadingRow(*key, *total.figures()) for key, total in zip(keys, totals, strict=True)]
        )

    def paused(self) -> AbstractContextManager[None]:
        """Within a `with` block, count no calls."""
        if self._block is not None:
            self._block.was_paused = True
        return super().paused()

    def remove(self) -> None:
        """Stop for good. What has been gathered can still be read."""
        if self._block is not None:
            self._block.end()

    def __exit__(self, *error: Any) -> None:
        if self._block is not None and self._block.is_entered:
            self._block.__exit__(*error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its monitor can be copied. The copy's has ended."""
        return Monitor, ()


class _Monitoring(Observer):
    tool = "monitor"
    was_paused = False

    def __init__(self, modules: Modules, plans: dict[str, Plan], *, grads: bool) -> None:
        super().__init__(modules, plans, grads=grads)
        self._repeats = grads and any(plan.inside for plan in plans.values())

    def complaint(self) -> str | None:
        return None if self.was_paused else super().complaint()  # they may have run in the pause

    def begin(self, name: str) -> Observed | None:
        if self._repeats:  # a recomputation must save the same tensors, even after a pause begins
            number = self.repeatable(name, self.count)
        elif in_backward():  # under reentrant checkpointing, only the recomputation has a graph
            number = 0 if self.grads else None
        else:
            number = self.count(name)
        return None if number is None else Observed(name, number)

    def gradient_target(self, call: Observed) -> Any:
        return lambda: call if self.is_entered and not self._is_paused() else None

    def _is_paused(self) -> bool:
        """A gradient inside a forward or a compiled graph has no registered hook to say so."""
        return not any(key in tables.forward for tables, key, _ in self.places)


class _Statistics:
    """A `Store` that keeps no value."""

    def __init__(self) -> None:
        self._moments: dict[Key, Moments] = {}
        self._lock = threading.Lock()

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        for leaf, tensor in leaves_under(path, value):
            self._add((record.module, leaf, "forward"), tensor)

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        self._add((record.module, leaf, "backward"), grad)

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        pass

    def finish(self, record: Record) -> None:
        pass

    def _add(self, key: Key, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            with self._lock:
                if key not in self._moments:
                    self._moments[key] = Moments()
                self._moments[key].add(tensor)

    def take(self) -> dict[Key, Total]:
        with self._lock:
            moments, self._moments = self._moments, {}
        return dict(zip(moments, read_all([*moments.values()]), strict=True))
