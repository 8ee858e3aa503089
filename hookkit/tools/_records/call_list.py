"""A list of calls that reads each one when it is asked for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from hookkit._stored import stored
from hookkit._tree.containers import register_container


class CallList(list[Any]):
    """Made in constant time, however many calls there are, and keeps nothing that it has read.

    It is a real `list`, since programs pass it to `torch.cat`, which takes nothing else. torch
    looks straight at a list's storage, so that holds one placeholder which makes torch call us.
    Any method that would change the list first reads all of it, and from then on it is ordinary.
    """

    def __init__(self, capture: Any, name: str, count: int, read: Callable[[int], Any]) -> None:
        super().__init__([_Placeholder()])
        self._source, self._count = (capture, name), count
        self._read: Callable[[int], Any] | None = read

    def __len__(self) -> int:
        return super().__len__() if self._read is None else self._count

    def __getitem__(self, index: Any) -> Any:
        if self._read is None:
            return super().__getitem__(index)
        if isinstance(index, slice):
            return [self._read(call) for call in range(self._count)[index]]
        if not -self._count <= operator.index(index) < self._count:
            raise IndexError(f"There is no call {index}, since {self._count} were recorded.")
        return self._read(operator.index(index) % self._count)

    def __iter__(self) -> Iterator[Any]:
        return (self[call] for call in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self[call] for call in reversed(range(len(self))))

    def __radd__(self, other: list[Any]) -> list[Any]:
        return [*other, *self]

    def __repr__(self) -> str:
        if self._read is None:
            return super().__repr__()
        return f"<{self._count} calls of {self._source[1]!r}, read on demand>"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if self._read is None:
            return list, ([*self],)
        return first_calls, (*self._source, self._count)

    def _fill(self) -> None:
        if self._read is not None:
            list.__setitem__(self, slice(None), [*self])
            self._read = None


@stored
def first_calls(capture: Any, name: str, count: int) -> list[Any]:
    """Unpickle a `CallList` with the `count` calls that it had. Its folder may have grown."""
    calls: list[Any] = capture.calls(name)
    if isinstance(calls, CallList):
        calls._count = min(count, len(calls))
    return calls


def _plain(value: Any) -> Any:
    return [*value] if isinstance(value, CallList) else value


class _Placeholder:
    """The item in a `CallList`'s storage. torch calls it, and it retries with the real items."""

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*map(_plain, args), **{k: _plain(v) for k, v in (kwargs or {}).items()})


def _on_a_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: method(*map(_plain, args))


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: CallList, *args: Any, **kwargs: Any) -> Any:
        self._fill()
        return method(self, *map(_plain, args), **kwargs)

    return change


_READERS = (
    "__add__ __mul__ __rmul__ __contains__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ "
    "copy count index"
)
_WRITERS = (
    "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort"
)
for _names, _wrap in (_READERS, _on_a_copy), (_WRITERS, _after_filling):
    for _name in _names.split():
        setattr(CallList, _name, _wrap(getattr(list, _name)))

register_container(CallList, lambda calls: ([*calls], None), lambda children, _: children)  # type: ignore[arg-type, return-value]
