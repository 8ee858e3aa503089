"""Which values are containers, what their children are, and how each is rebuilt."""

from __future__ import annotations

import dataclasses
from array import array
from collections import OrderedDict, UserString, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, Dataset

from hookkit._errors import HookError
from hookkit._torch import versions
from hookkit._torch.dynamo import break_graph
from hookkit._torch.pytree import PYTREE_CLASSES, pytree_keys
from hookkit._tree import graphs, state, traceable
from hookkit._tree.blueprint import Builder, builder_from_state
from hookkit._tree.state import is_instance_of, is_numpy

T = TypeVar("T")

Contents = tuple[Sequence[Any], Sequence[Any]]
"""A container's keys, and its children in the same order."""

SCALARS = frozenset({bool, *state.ATOMS})
_OPAQUE = (
    *(str, bytes, bytearray, memoryview, range, array, UserString, torch.Size),
    *(Enum, type, nn.Module, DataLoader, Dataset, Iterator),
)

NEVER_CONTAINERS: set[type] = set(SCALARS)
"""The classes met so far whose instances are never containers. Finding that out is slow."""

_registered: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def register_container(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[list[Any], Any], T],
) -> None:
    """Teach hookkit to look inside instances of `cls`, as torch's `register_pytree_node` does.

    Args:
        cls: The class. Subclasses are registered separately.
        flatten: Takes an instance and gives `(children, context)`. Paths go by index, or by key
            if `children` is a dict.
        unflatten: Takes a list of children and that context, and gives an instance. For a
            backward hook the children are gradients or `None`.
    """
    if not isinstance(cls, type) or issubclass(cls, Tensor) or cls in (tuple, list, dict, *SCALARS):
        raise HookError(f"register_container needs a container class of your own, not {cls!r}.")
    if not callable(flatten) or not callable(unflatten):
        raise HookError(
            "register_container needs two functions: flatten(value) -> (children, context), "
            "and unflatten(children, context) -> value."
        )
    _registered[cls] = flatten, unflatten
    NEVER_CONTAINERS.discard(cls)


def contents_of(value: Any) -> Contents | None:
    """The keys and children of a container, or `None` for any other value."""
    cls = type(value)
    if cls is tuple or cls is list:
        return range(len(value)), value
    if cls is dict:
        return list(value), list(value.values())
    if cls in SCALARS:
        return None
    if cls in _registered:
        return _flatten_registered(value)[0]
    if is_plain_data(value):
        return None
    if isinstance(value, _OPAQUE) or is_cache(value):
        if not is_dynamo_compiling() and len(NEVER_CONTAINERS) < 256:
            NEVER_CONTAINERS.add(cls)
        return None
    if graphs.is_graph(value):
        return graphs.contents_of(value)
    if isinstance(value, (dict, Mapping)):  # the class is quicker to check than the ABC
        items = list(value.items())
        return [key for key, _ in items], [child for _, child in items]
    if isinstance(value, Sequence):
        children = list(value)
        return field_names(value) or range(len(children)), children
    if _goes_by_pytree(value):
        children = list(PYTREE_CLASSES[cls].flatten_fn(value)[0])
        return pytree_keys(value) or range(len(children)), children
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return names, [getattr(value, name) for name in names]
    return _stored_items(value) if hasattr(cls, "__iter__") else None


def builder_for(value: Any, contents: Contents, *, drop_graphs: bool = False) -> Builder:
    """A function that makes a container like `value` from new children."""
    cls = type(value)
    keys, children = contents
    if cls is tuple or cls is list:
        return cls
    if cls is dict:
        return partial(_build_dict, keys)
    if cls in _registered:
        return partial(_unflatten, _registered[cls][1], _flatten_registered(value)[1])
    if _is_struct_sequence(value):
        return cls
    if graphs.is_graph(value):
        return graphs.builder_for(value, keys)
    # An older Dynamo, which can get here through a plain `map_leaves`, just breaks its graph.
    is_traced = is_dynamo_compiling() and versions.COMPILE.is_available
    if is_traced and traceable.is_record(value, keys):
        return partial(traceable.copy_with, value, keys)
    if not _goes_by_pytree(value):
        if is_traced:
            break_graph(
                f"hookkit cannot rebuild this {cls.__name__} in a graph. "
                "Describe it with hookkit.register_container."
            )
        builder = builder_from_state(value, keys, children, drop_graphs=drop_graphs)
        if builder is not None:
            return builder
    if cls in PYTREE_CLASSES:
        node = PYTREE_CLASSES[cls]
        return partial(_unflatten, node.unflatten_fn, node.flatten_fn(value)[1])
    return partial(_construct, cls, keys if isinstance(value, Mapping) else None)


def is_plain_dict(value: object) -> bool:
    """Whether this is a dict whose children are its items, and which has no slots."""
    cls: Any = type(value)
    if not isinstance(value, dict) or cls in _registered or isinstance(value, _OPAQUE):
        return False
    return cls.items in (dict.items, OrderedDict.items) and not (
        state.slots_of(cls) or is_cache(value)
    )


def is_plain_data(value: object) -> bool:
    """Whether this is a set, slice or array, which is no container. Dynamo can trace this test."""
    cls = type(value)
    return (cls in (set, frozenset, slice) or is_numpy(value)) and cls not in PYTREE_CLASSES


def is_cache(value: object) -> bool:
    """Whether this is one of transformers' key-value caches, which `forward` updates in place."""
    return is_instance_of(value, "transformers", "Cache")


def field_names(value: object) -> Sequence[str] | None:
    """The fields of a named tuple, or of one of torch's return types."""
    if not isinstance(value, tuple):
        return None
    names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
    return names if len(names) == len(value) > 0 else None


def _is_struct_sequence(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "n_sequence_fields")


def _goes_by_pytree(value: object) -> bool:
    # For these classes torch's rules lose state or rerun `__post_init__`, so ours come first.
    ours = isinstance(value, (dict, Mapping, Sequence)) or dataclasses.is_dataclass(value)
    return not ours and type(value) in PYTREE_CLASSES


def _flatten_registered(value: object) -> tuple[Contents, Any]:
    flat = _registered[type(value)][0](value)
    if not (isinstance(flat, tuple) and len(flat) == 2 and _is_collection(flat[0])):
        raise HookError(
            f"The flatten function of {type(value).__name__} must return (children, context), "
            "with the children in a list, a tuple or a dict."
        )
    if isinstance(flat[0], Mapping):
        return (list(flat[0]), list(flat[0].values())), flat[1]
    children = list(flat[0])
    return (range(len(children)), children), flat[1]


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Tensor | str)


def _stored_items(value: Any) -> Contents | None:
    """The items of an iterable of an unknown class, if it is a container.

    It is one only if iterating hands out just what its attributes already hold. Anything else may
    compute or load its items, as a data set does, and is left alone.
    """
    stored: list[Any] = []
    for _, attribute in state.attributes_of(value):
        if isinstance(attribute, Iterator):
            return None  # iterating might consume it
        stored.append(attribute)
        if isinstance(attribute, list | tuple | deque):
            stored.extend(attribute)
    if not any(True for _ in state.hidden_tensors(stored)):
        return None
    known = {id(item) for item in stored}
    limit = 2 * len(stored)  # an item may come twice, but not for ever
    children = []
    try:
        for item in islice(value, limit + 1):
            if id(item) not in known:
                return None
            children.append(item)
    except (TypeError, NotImplementedError):
        return None  # it has `__iter__` only to refuse
    return (range(len(children)), children) if 0 < len(children) <= limit else None


def _build_dict(keys: Sequence[Any], children: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children, strict=True))


def _unflatten(unflatten: Callable[..., Any], context: Any, children: Sequence[Any]) -> Any:
    return unflatten(list(children), context)


def _construct(cls: type, keys: Sequence[Any] | None, children: Sequence[Any]) -> Any:
    """The last resort, for a container such as `MappingProxyType` whose store is out of reach."""
    try:
        return cls(list(children) if keys is None else _build_dict(keys, children))
    except Exception as error:
        raise HookError(
            f"Cannot rebuild a {cls.__name__}: its items are not stored in its attributes, and its "
            "constructor does not take them. Describe it with hookkit.register_container."
        ) from error
