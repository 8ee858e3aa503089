"""What `capture` recorded or `load` found on disk, and `Capture`, which reads it."""

from __future__ import annotations

import reprlib
import weakref
from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from operator import attrgetter
from typing import Any, Generic, NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from typing_extensions import TypeVar

from hookkit._errors import HookError, SelectionError
from hookkit._stored import stored
from hookkit._text import module_label, printable
from hookkit._torch.tables import children_of
from hookkit._tree.walk import leaves
from hookkit._types import Anything, M, R, TypedModule, UntypedModule
from hookkit.tools._numbers.plain import shape_of
from hookkit.tools._records.batches import Batches
from hookkit.tools._records.call_list import CallList
from hookkit.tools._records.summary import Leaf, Summary, leaves_of, summarize
from hookkit.tools._runtime.selection import plain_name

At = str | list[str]
"""A path, which gives the value there, or a list of paths, which gives a dict."""


class Record:
    """One call of one module. Its store decides what `values` holds: copies, or JSON."""

    grad_shapes: Mapping[str, Any] = {}
    """For each path, the structure that its gradients go into."""
    grads: dict[str, Any] = {}  # noqa: RUF012 (`add_grad` makes its own)
    grad_pass: int | None = None
    reduced: Collection[str] = ()
    """The leaves of which `keep` gave something other than a tensor."""
    within: int | None = None
    """The number of the model's pass that the call belongs to."""
    withheld: Mapping[tuple[str, str], str] = {}
    """By phase and path, why a value would have been wrong."""
    as_read: Any = None
    grads_as_read: Any = None
    """What `Capture.calls` has built of it, so that reading at every step stays cheap."""

    def __init__(self, module: str, number: int) -> None:
        self.module = module
        self.number = number
        self.values: dict[str, Any] = {}

    def add_grad(self, path: str, grad: Any, backward_pass: int) -> None:
        """Keep a gradient, and drop those of earlier backward passes so that none are mixed."""
        if backward_pass != self.grad_pass:
            self.grads, self.grad_pass = {}, backward_pass
        self.grads[path], self.grads_as_read = grad, None

    def withhold(self, phase: str, path: str, reason: str) -> None:
        self.withheld = {**self.withheld, (phase, path): reason}
        self.as_read = self.grads_as_read = None

    def has_grads(self) -> bool:
        return bool(self.grads) or any(phase == "backward" for phase, _ in self.withheld)


class Selection(NamedTuple):
    """What a capture was asked for."""

    at: dict[str, At]
    """The path or paths for each module."""
    other_names: dict[str, str]
    """For a module that was selected under several names, the one that it is recorded under."""
    has_grads: bool
    part: str | None = None
    """The `index=` as text, if the capture holds only parts."""


class Records(ABC):
    """The calls of one capture."""

    reads_lazily = False
    is_recording = False
    allows_no_calls = False
    """Whether `calls` of a module that has not run is an empty list, as for `resume=True`."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.in_order: list[Record] = []
        self.by_module: dict[str, list[Record]] = {}
        self.begun: set[str] = set()
        """The modules of which a call began, whether or not it returned."""
        self.passes = 0
        self.unfinished: dict[int, list[Record]] = {}
        """For each pass of the model that is not known to be whole, the calls that it has left."""
        self._names: dict[weakref.ref[nn.Module], str] = {}

    def know_modules(self, modules: Mapping[str, nn.Module]) -> None:
        """Let users look up these modules by the module itself, without keeping them alive."""
        self._names = dict(zip(map(weakref.ref, modules.values()), modules, strict=True))

    def drop(self, passes: Iterable[int]) -> None:
        """Forget the calls that these unfinished passes have left."""
        for record in [each for number in passes for each in self.unfinished.pop(number, ())][::-1]:
            for calls in self.in_order, self.by_module[record.module]:
                del calls[next(at for at in reversed(range(len(calls))) if calls[at] is record)]
            if not self.by_module[record.module]:
                del self.by_module[record.module]

    def add(self, record: Record) -> None:
        self.in_order.append(record)
        if record.within is not None:
            self.unfinished.setdefault(record.within, []).append(record)
        calls = self.by_module.setdefault(record.module, [])
        if calls and calls[-1].number > record.number:  # a recursive call, or another thread's
            insort(calls, record, key=_number)
        else:
            calls.append(record)

    @abstractmethod
    def value(self, record: Record, path: str) -> Any:
        """The value at one of the captured paths."""

    @abstractmethod
    def gradient(self, record: Record, path: str) -> Any:
        """The gradients at one of the captured paths, in the structure of the value."""

    def fewest_calls(self) -> int:
        """The fewest calls of any module, which stands for `passes` in old files that lack it."""
        return min(map(len, self.by_module.values()), default=0)

    def can_reuse_reads(self) -> bool:
        """Whether a value that was read once may be handed out again."""
        return False

    def name_for(self, name: object) -> str | None:
        """The name that a selected module is recorded under."""
        at, others, *_ = self.selection
        if isinstance(name, nn.Module):
            inner = [
                name,
                *(
                    m
                    for key, m in children_of(name).items()
                    if m is not None and not plain_name(key)
                ),
            ]
            return next((self._names[r] for r in map(weakref.ref, inner) if r in self._names), None)
        if not isinstance(name, str) or name in at:
            return name if isinstance(name, str) else None
        known = [*at, *others]
        alike = [each for each in known if each == name] or [
            each for each in known if plain_name(each) == plain_name(name)
        ]
        return others.get(alike[0], alike[0]) if alike else None


_number, _grads, _withheld = map(attrgetter, ["number", "grads", "withheld"])
_MOST_SHOWN = 12


@stored
class _AbsentError(SelectionError, KeyError):
    __str__ = Exception.__str__  # a KeyError would print its message in quotes


class Outputs:
    """Says to a checker that a capture holds whole outputs. Any other is a `Capture[Any]`."""


Held = TypeVar("Held", covariant=True, default=Outputs)


class Capture(Mapping[str, Any], Generic[Held]):
    """Recorded values by module name, in the order in which the modules returned.

    `acts[name]` or `acts[module]` is the value of a module's only call. Use `calls` if it ran
    several times. It can be pickled, and one from disk is pickled as a reference to its folder.
    """

    # Pickles hold the attribute `_records`, so its name must stay.
    def __init__(self, records: Records) -> None:
        self._records = records

    # Only a `Capture[Any]` is a `Capture[Anything]`.
    @overload
    def __getitem__(self, name: str | UntypedModule) -> Any: ...
    @overload
    def __getitem__(self: Capture[Anything], name: str | nn.Module) -> Any: ...
    @overload
    def __getitem__(self, name: TypedModule[M, ..., R]) -> R: ...
    def __getitem__(self, name: Any) -> Any:
        records = self._of(name)
        if len(records) > 1:
            name = records[0].module
            raise HookError(
                f"{module_label(name)!r} ran {len(records)} times. Use .calls({name!r}), which "
                "gives one value for each call."
            )
        return self._read(records[0])

    @overload
    def calls(self, name: str | UntypedModule) -> list[Any]: ...
    @overload
    def calls(self: Capture[Anything], name: str | nn.Module) -> list[Any]: ...
    @overload
    def calls(self, name: TypedModule[M, ..., R]) -> list[R]: ...
    def calls(self, name: Any) -> list[Any]:
        """One value for each call of a module, in call order.

        For a capture on disk, the list reads each value when it is asked for, and keeps none.
        """
        if (
            self._records.allows_no_calls
            and self._records.name_for(name) is not None
            and name not in self
        ):
            return []
        records = self._of(name)
        if self._is_lazy(records):
            known = records[0].module
            return CallList(self, known, len(records), lambda call: self._read(records[call]))
        return self._read_all(records)

    def _read_all(self, records: list[Record]) -> list[Any]:
        if not self._records.can_reuse_reads():
            return [self._read(record) for record in records]
        for record in [record for record in records if record.as_read is None]:
            record.as_read = self._read(record)
        return [record.as_read for record in records]

    @property
    def passes(self) -> int:
        """How many calls of the model have ended, counting those whose error was caught."""
        return self._records.passes

    @property
    def grads(self) -> Capture[Held]:
        """The gradients, with the same interface. They are those of the latest backward pass."""
        if not self._records.selection.has_grads:
            raise HookError("This capture has no gradients. Pass grads=True to capture().")
        return Gradients(self._records)

    @overload
    def batches(
        self,
        names: str | nn.Module,
        size: int,
        *,
        shuffle: bool = False,
        generator: torch.Generator | None = None,
    ) -> IterableDataset[Any]: ...
    @overload
    def batches(
        self,
        names: Sequence[str | nn.Module],
        size: int,
        *,
        shuffle: bool = False,
        generator: torch.Generator | None = None,
    ) -> IterableDataset[dict[str, Any]]: ...
    def batches(
        self,
        names: Any,
        size: int,
        *,
        shuffle: bool = False,
        generator: torch.Generator | None = None,
    ) -> IterableDataset[Any]:
        """The rows of all calls in batches, each row once. The last batch may be smaller.

        Each loop over the result is one epoch. In a `DataLoader` with `batch_size=None`, the
        workers share the calls among them.

        Args:
            names: A module. With a list of them, each batch is a dict whose rows go together.
            size: The number of rows in a batch. A row is an index of a value's first dimension,
                and so a token if the capture was made with [`tokens`][hookkit.tokens].
            shuffle: Give the rows in a random order. From disk, the calls are shuffled, and then
                the rows in a buffer of 64 MiB.
            generator: The source of that order. By default, torch's own.
        """
        is_list = isinstance(names, list | tuple)
        given = names if is_list else [names]
        keys = [name if isinstance(name, str) else self._of(name)[0].module for name in given]
        calls = {key: self.calls(key) for key in keys}
        return Batches(calls, size, shuffle, generator, self._records.reads_lazily, is_list)

    def summary(self) -> Summary:
        """The shape, dtype and statistics of each tensor and gradient, as a table."""
        steps = steps_of(self, with_grads=has_grads(self))
        return summarize(
            Leaf(step.module, step.call, path, step.phase, tensor)
            for step in steps
            for path, tensor in step.read().items()
        )

    def __contains__(self, name: object) -> bool:
        return self._records.name_for(name) in self._records.by_module

    def __iter__(self) -> Iterator[str]:
        return iter([*self._records.by_module])

    def __len__(self) -> int:
        return len(self._records.by_module)

    def __repr__(self) -> str:
        names = [*self]
        lines = [f"Capture of {len(names)} module{'s' * (len(names) != 1)}"]
        for name in names[:_MOST_SHOWN]:
            records = self._of(name)
            times = f" (the last of {len(records)} calls)" * (len(records) > 1)
            lines.append(f"  {printable(module_label(name))}: {self._sketch(records[-1])}{times}")
        more = len(names) - _MOST_SHOWN
        return "\n".join([*lines, *[f"  ... and {more} more"] * (more > 0)])

    def _sketch(self, record: Record) -> str:
        try:
            value = self._read(record)
        except HookError:
            return "not available"
        shapes = [f"{path} {dtype_and_shape(tensor)}".lstrip() for path, tensor in leaves(value)]
        shown = ", ".join([*shapes[:3], *["..."] * (len(shapes) > 3)])
        return printable(shown or reprlib.repr(value))

    def _is_lazy(self, records: Sequence[Record]) -> bool:
        return self._records.reads_lazily

    def _of(self, name: str | nn.Module) -> list[Record]:
        records = self._records
        known = records.name_for(name)
        if known in records.by_module:
            return records.by_module[known]
        if known is None and isinstance(name, nn.Module):
            raise _AbsentError(
                f"This {type(name).__name__} was not captured: it was not selected, or the capture "
                f"was loaded and knows only names, such as {[*records.selection.at][:3]}."
            )
        if known is None:
            near = get_close_matches(str(name), records.selection.at, cutoff=0)
            reason = f"it was not selected. The nearest names are {near}."
        elif known in records.begun:
            reason = "its call began, but is still running or did not return."
        else:
            reason = "it was selected, but no call of it was recorded."
        raise _AbsentError(f"{name if known is None else known!r} was not captured: {reason}")

    def _read(self, record: Record) -> Any:
        at = self._records.selection.at[record.module]
        if isinstance(at, str):
            return self._read_at(record, at)
        return {path: self._read_at(record, path) for path in at}

    def _read_at(self, record: Record, path: str) -> Any:
        if reason := record.withheld.get(("forward", path)):
            raise HookError(reason)
        return self._records.value(record, path)


@stored
class Gradients(Capture[Any]):
    """What `Capture.grads` gives. Its keys are the modules that a gradient has reached."""

    def calls(self, name: Any) -> list[Any]:
        if Capture.__contains__(self, name) and name not in self:
            raise _never_arrived(self._of(name)[0])
        return super().calls(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) and any(map(Record.has_grads, self._of(name)))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _is_lazy(self, records: Sequence[Record]) -> bool:
        # The list stays lined up with the calls, and raises only when a missing one is read.
        return (
            super()._is_lazy(records)
            or not all(map(_grads, records))
            or any(map(_withheld, records))
        )

    def _read_all(self, records: list[Record]) -> list[Any]:
        if not self._records.can_reuse_reads():
            return super()._read_all(records)
        for record in [record for record in records if record.grads_as_read is None]:
            record.grads_as_read = self._read(record)
        return [record.grads_as_read for record in records]

    def _read_at(self, record: Record, path: str) -> Any:
        if reason := record.withheld.get(("backward", path)):
            raise HookError(reason)
        if not record.grads:
            raise _never_arrived(record)
        return self._records.gradient(record, path)


def _never_arrived(record: Record) -> HookError:
    return HookError(
        f"No gradient arrived for call {record.number} of {module_label(record.module)!r}. Run "
        "backward inside the with block, with gradients enabled and a loss that depends on it."
    )


class Step(NamedTuple):
    """The values or the gradients of one call."""

    module: str
    call: int
    phase: str
    read: Callable[[], dict[str, Tensor]]


def records_of(capture: Capture) -> Records:
    return capture._records


def dtype_and_shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(shape_of(tensor))}"


def has_grads(capture: Capture[Any]) -> bool:
    return capture._records.selection.has_grads


def steps_of(capture: Capture[Any], *, with_grads: bool) -> list[Step]:
    """A capture in the order of events: the calls as they returned, then their gradients."""
    records = capture._records
    places = {r: call for calls in records.by_module.values() for call, r in enumerate(calls)}

    def read(source: Callable[[Record, str], Any], phase: str, record: Record) -> dict[str, Tensor]:
        for (when, _), reason in record.withheld.items():
            if when == phase:
                raise HookError(reason)
        return leaves_of({path: source(record, path) for path in record.values}, record.reduced)

    def steps(phase: str, source: Callable[[Record, str], Any], calls: list[Record]) -> list[Step]:
        return [Step(r.module, places[r], phase, partial(read, source, phase, r)) for r in calls]

    backward = steps(
        "backward", records.gradient, [r for r in records.in_order[::-1] if r.has_grads()]
    )
    if isinstance(capture, Gradients):
        return backward
    return steps("forward", records.value, records.in_order) + (backward if with_grads else [])
