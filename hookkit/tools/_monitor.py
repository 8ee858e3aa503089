"""Running statistics of the values and gradients that pass through modules."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, distributed, nn

from hookkit._calls.block import Block
from hookkit._calls.stations import TapHandle
from hookkit._errors import UsageError, run_checks_after_removal, warn
from hookkit._handle import GroupHandle
from hookkit._text import Rows, module_label
from hookkit._torch.dynamo import always_eager
from hookkit._tree.walk import Outline, is_under, leaves_under
from hookkit.tools._recording.observer import Find, Observed, Observer, resolve
from hookkit.tools._records import Record
from hookkit.tools._reports.summary import plot_scales
from hookkit.tools._select import Where
from hookkit.tools._statistics.moments import Moments, Total, read_all
from hookkit.tools._stores import Reduce

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Key = tuple[str, str, str]
"""A module, a path and a phase."""


@always_eager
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
    choice, _, plans = resolve(model, where, at, grads=grads)
    return Monitor(_Monitoring(choice, plans, grads=grads))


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

    def __init__(self, tool: Any = None) -> None:
        super().__init__()
        self._tool: _Monitoring | None = tool
        self._store = _Statistics()
        self._block = block = None if tool is None else Block(tool, shared=True)
        if block is not None:
            tool.store = self._store
            block.start(None)
            self._handles = [TapHandle(block.taps)]
            if block.local is not None:
                block.local.members[self.id] = block.end, partial(tool.callers.report, tool.name)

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
        for reason in self._store.take_reasons():
            warn(f"{reason} The monitor has left that row out.")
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
            if block.local is not None:
                block.local.members.pop(self.id, None)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._block is not None and self._block.is_entered:
            self._end(error)
            self._block.after_end(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its monitor can be copied. The copy's has ended."""
        return Monitor, ()


class _Monitoring(Observer):
    name = "monitor"
    _pauses = 0

    def start(self) -> None:
        self.is_open = True

    def end(self, error: BaseException | None) -> None:
        self.is_open = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A pause of its taps keeps new calls away, and this the gradients of earlier ones."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def finder(self, record: Observed) -> Find:
        return lambda: record if self.is_open and not self._pauses else None


class _Statistics:
    """A `Store` that keeps no value."""

    def __init__(self) -> None:
        self._moments: dict[Key, Moments] = {}
        self._withheld: dict[Key, str] = {}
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

    def withhold(self, record: Record, phase: str, path: str, reason: str) -> None:
        self._withheld[record.module, path, phase] = reason

    def take_reasons(self) -> list[str]:
        withheld, self._withheld = self._withheld, {}
        return [*dict.fromkeys(withheld.values())]

    def _add(self, key: Key, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            with self._lock:
                if key not in self._moments:
                    self._moments[key] = Moments()
                self._moments[key].add(tensor)

    def take(self) -> dict[Key, Total]:
        with self._lock:
            moments, self._moments = self._moments, {}
        for module, path, phase in [*self._withheld]:
            under = [k for k in moments if k[::2] == (module, phase) and is_under(k[1], [path])]
            for key in under:
                del moments[key]
        return dict(zip(moments, read_all([*moments.values()]), strict=True))
