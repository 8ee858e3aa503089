"""The variables that a hook or an edit reads from outside, kept for when it runs again.

    for k in 1, 3:
        with patch(block, "", lambda h: h + k):
            losses.append(checkpoint(block, x).sum())
    sum(losses).backward()

Both functions read the one variable `k`, which is 3 by the time of backward. So a region notes
what such variables hold, and gives them those values again while it is recomputed.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import pairwise
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from hookkit._types import PerCallHook

_VALUES = Number, str, slice, range, tuple, type(None), Tensor, nn.Module
"""What is noted. A list or an object may come to hold the region's own outputs, and so leak it."""


class _Variable:
    def __init__(self, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        self.get, self.put, self.value = get, put, get()


class Bindings:
    def __init__(self) -> None:
        self._variables: dict[tuple[int, str], _Variable] = {}

    def note(self, function: Any, seen: tuple[object, ...] = ()) -> None:
        """Note the variables of `function`, and of the functions of its own file that it names."""
        if isinstance(function, PerCallHook):  # one that was registered inside `local()`
            function = getattr(function, "hook", None)
        while isinstance(function, partial | MethodType):
            function = function.func if isinstance(function, partial) else function.__func__
        if type(function) is not FunctionType or function in seen:
            return
        # A hook that only watches is often switched off for backward, so as not to record twice.
        has_live_flags = not seen and _returns_nothing(function.__code__)
        for key, variable in _variables_of(function):
            if isinstance(value := variable.value, bool) and has_live_flags:
                continue
            if isinstance(value, _VALUES) or type(value).__name__ == "ndarray":
                self._variables.setdefault(key, variable)
            elif getattr(value, "__globals__", None) is function.__globals__:
                self._variables.setdefault(key, variable)
                self.note(value, (*seen, function))

    @contextmanager
    def restored(self) -> Iterator[None]:
        changed = []
        try:
            for variable in self._variables.values():
                with suppress(KeyError, ValueError):  # it has been deleted
                    if (now := variable.get()) is not variable.value:
                        changed.append((variable, now))
                        variable.put(variable.value)
            yield
        finally:
            for variable, now in changed:
                if variable.get() is variable.value:  # or else another thread has set it since
                    variable.put(now)


def _variables_of(function: FunctionType) -> Iterator[tuple[tuple[int, str], _Variable]]:
    code, names = function.__code__, function.__globals__
    read, written = _names_in(code)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            if name not in written:
                access = (partial(how, cell, "cell_contents") for how in (getattr, setattr))
                yield (id(cell), name), _Variable(*access)
    for name in (read - written) & names.keys():
        get, put = partial(names.__getitem__, name), partial(names.__setitem__, name)
        yield (id(names), name), _Variable(get, put)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it reads, and the outer variables that it assigns and so looks after."""
    steps = [*dis.get_instructions(code)]
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            read, written = read | _names_in(inner)[0], written | _names_in(inner)[1]
    return frozenset(read), frozenset(written)


@lru_cache(maxsize=1024)
def _returns_nothing(code: CodeType) -> bool:
    steps = pairwise(dis.get_instructions(code))
    results = [a if b.opname == "RETURN_VALUE" else b for a, b in steps if "RETURN" in b.opname]
    return all("CONST" in step.opname and step.argval is None for step in results)
