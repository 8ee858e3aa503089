"""Copying the usual outputs of modules with new children, in a way that Dynamo can trace.

A blueprint finds children by id, which breaks the graph. A *record* needs no search: it is a named
tuple, dataclass, `OrderedDict` or `ModelOutput` that stores each child under its own key alone.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from hookkit._tree import state


def is_record(value: Any, keys: Sequence[Any]) -> bool:
    """Whether `value` stores each of its children under its key and nowhere else."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields") and not _attributes(value)
    if type(value) is OrderedDict:
        return not _attributes(value)
    if not dataclasses.is_dataclass(value):
        return False
    if isinstance(value, Iterable) and not isinstance(value, OrderedDict):
        return False
    attributes = _attributes(value)
    for name, attribute in attributes.items():
        if name not in keys and not isinstance(attribute, state.ATOMS):
            return False  # it may hold a child a second time
    return set(keys) <= set(attributes)


def copy_with(value: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """A copy of a record with new children, made by steps that Dynamo can trace."""
    cls: Any = type(value)
    if isinstance(value, tuple):
        return cls._make(children)
    given = dict(zip(keys, children, strict=True))
    if cls is OrderedDict:
        return OrderedDict(given)
    if isinstance(value, OrderedDict):
        new = OrderedDict.__new__(cls)
        for key, child in given.items():
            OrderedDict.__setitem__(new, key, child)
    else:
        new = object.__new__(cls)
    for name, attribute in _attributes(value).items():
        object.__setattr__(new, name, given.get(name, attribute))
    return new


def _attributes(value: object) -> dict[str, Any]:
    found = dict(value.__dict__) if hasattr(value, "__dict__") else {}
    slots = [name for name in state.slots_of(type(value)) if hasattr(value, name)]
    return found | {name: getattr(value, name) for name in slots}
