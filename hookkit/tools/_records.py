"""`Capture`: the values that `capture` recorded, or that `load` found on disk."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from operator import attrgetter
from typing import Any

from hookkit._errors import HookError, SelectionError
from hookkit._text import module_label
from hookkit.tools._summary import Leaf, Summary, leaves_of, summarize

Stored = Callable[[], Any]
"""Gives a recorded value, from memory or from disk."""

GradShape = Callable[[Mapping[str, Stored]], Any]
"""Puts gradients, given by path, into the structure of the value that they belong to."""


class Record:
    """One call of one module."""

    __slots__ = ("grad_pass", "grad_shapes", "grads", "module", "number", "values")

    def __init__(self, module: str, number: int) -> None:
        self.module: str = module
        self.number: int = number
        self.values: dict[str, Stored] = {}
        self.grad_shapes: dict[str, GradShape] = {}
        self.grads: dict[str, Stored] = {}
        self.grad_pass: int | None = None

    def add_grad(self, path: str, grad: Stored, backward_pass: int) -> None:
        """The latest pass replaces the earlier ones, so that one structure never mixes two."""
        if backward_pass != self.grad_pass:
            self.grads, self.grad_pass = {}, backward_pass
        self.grads[path] = grad


class Records:
    """The calls of one capture. `at` is the path, or the list of paths, that the user gave."""

    def __init__(self, at: str | Sequence[str], *, has_grads: bool) -> None:
        self.at: str | Sequence[str] = at
        self.has_grads: bool = has_grads
        self.in_order: list[Record] = []
        self.by_module: dict[str, list[Record]] = {}

    def add(self, record: Record) -> None:
        self.in_order.append(record)
        if record.module in self.by_module:  # a recursive call returns before the one that made it
            insort(self.by_module[record.module], record, key=_number)
        else:
            self.by_module[record.module] = [record]


_number = attrgetter("number")


class _AbsentError(SelectionError, KeyError):
    __str__ = Exception.__str__  # a KeyError would print its message in quotes


class Capture(Mapping[str, Any]):
    """Recorded values by module name, in the order in which the modules returned.

    `acts[name]` is the value of a module's only call. Use `calls` if it ran several times.
    """

    def __init__(self, records: Records) -> None:
        self._records = records

    def __getitem__(self, name: str) -> Any:
        records = self._of(name)
        if len(records) > 1:
            raise HookError(
                f"{module_label(name)!r} ran {len(records)} times. Use .calls({name!r}), which "
                "gives one value for each call."
            )
        return self._read(records[0])

    def calls(self, name: str) -> list[Any]:
        """One value for each call of a module, in call order."""
        return [self._read(record) for record in self._of(name)]

    @property
    def grads(self) -> Capture:
        """The gradients, with the same interface. They are those of the latest backward pass."""
        if not self._records.has_grads:
            raise HookError("This capture has no gradients. Pass grads=True to capture().")
        return _Gradients(self._records)

    def summary(self) -> Summary:
        """The shape, dtype and statistics of each tensor and gradient, as a table."""
        return summarize(self._leaves(with_grads=self._records.has_grads))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._records.by_module

    def __iter__(self) -> Iterator[str]:
        return iter([*self._records.by_module])

    def __len__(self) -> int:
        return len(self._records.by_module)

    def __repr__(self) -> str:
        names = [*self]
        shown = ", ".join([*map(repr, names[:6]), *["..."] * (len(names) > 6)])
        return f"<Capture of {len(names)} modules: {shown}>"

    def _of(self, name: str) -> list[Record]:
        if not Capture.__contains__(self, name):
            near = get_close_matches(str(name), self._records.by_module, cutoff=0)
            raise _AbsentError(
                f"{name!r} was not captured: it was not selected, or never ran. "
                f"The nearest names are {near}."
            )
        return self._records.by_module[name]

    def _read(self, record: Record) -> Any:
        at, values = self._records.at, self._by_path(record)
        return values[at] if isinstance(at, str) else {path: values[path] for path in at}

    def _by_path(self, record: Record) -> dict[str, Any]:
        return {path: stored() for path, stored in record.values.items()}

    def _calls_in_order(self) -> list[tuple[Record, int]]:
        by_module = self._records.by_module.values()
        places = {record: call for records in by_module for call, record in enumerate(records)}
        return [(record, places[record]) for record in self._records.in_order]

    def _steps(self, *, with_grads: bool) -> dict[tuple[str, int, str], Callable[[], list[Leaf]]]:
        """For each module, call and phase, in the order of events, a reader of its leaves."""
        steps = self._steps_of("forward", self._calls_in_order())
        return steps | self.grads._steps(with_grads=True) if with_grads else steps

    def _steps_of(
        self, phase: str, calls: list[tuple[Record, int]]
    ) -> dict[tuple[str, int, str], Callable[[], list[Leaf]]]:
        def reader(record: Record, call: int) -> Callable[[], list[Leaf]]:
            return lambda: leaves_of(record.module, call, phase, self._by_path(record))

        return {(record.module, call, phase): reader(record, call) for record, call in calls}

    def _leaves(self, *, with_grads: bool) -> Iterator[Leaf]:
        for read in self._steps(with_grads=with_grads).values():
            yield from read()


class _Gradients(Capture):
    """Its keys are the modules that a gradient has reached."""

    def calls(self, name: str) -> list[Any]:
        records = self._of(name)
        if not any(record.grads for record in records):
            raise _never_arrived(records[0])
        values = [self._read(r) if r.grads else _Missing(r) for r in records]
        return _SomeGradients(values) if any(type(v) is _Missing for v in values) else values

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) and any(r.grads for r in self._of(str(name)))

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _by_path(self, record: Record) -> dict[str, Any]:
        if not record.grads:
            raise _never_arrived(record)
        return {path: shape(record.grads) for path, shape in record.grad_shapes.items()}

    def _steps(self, *, with_grads: bool) -> dict[tuple[str, int, str], Callable[[], list[Leaf]]]:
        calls = [(record, call) for record, call in self._calls_in_order() if record.grads]
        return self._steps_of("backward", calls[::-1])


def _never_arrived(record: Record) -> HookError:
    return HookError(
        f"No gradient arrived for call {record.number} of {module_label(record.module)!r}. Run "
        "backward inside the with block, with gradients enabled and a loss that depends on it."
    )


class _Missing:
    def __init__(self, record: Record) -> None:
        self.record = record

    def __repr__(self) -> str:
        return "<no gradient>"


class _SomeGradients(list[Any]):
    """Stays lined up with the calls, and raises only when a missing gradient is read."""

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        if type(value) is _Missing:
            raise _never_arrived(value.record)
        return _SomeGradients(value) if isinstance(index, slice) else value

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))
