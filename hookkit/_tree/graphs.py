"""torch_geometric's `Data`, `HeteroData` and `Batch` as containers, without importing it.

Each keeps its items in stores that point back at it, so a copy of its raw state would not do.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from hookkit._tree.blueprint import Builder
from hookkit._tree.state import is_instance_of


def is_graph(value: object) -> bool:
    return is_instance_of(value, "torch_geometric", "BaseData")


class _Key(str):
    """An item's key as a path has it, such as `x`, `paper.x` or `author__writes__paper.weight`."""

    __slots__ = ("name", "store")
    name: str
    store: int


def contents_of(graph: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    keys, children = [], []
    for number, store in enumerate(graph.stores):
        kind = vars(store).get("_key")  # a node type, or the three names of an edge type
        prefix = "" if kind is None else f"{kind if isinstance(kind, str) else '__'.join(kind)}."
        for name, child in store.items():
            key = _Key(prefix + name)
            key.store, key.name = number, name
            keys.append(key)
            children.append(child)
    return keys, children


def builder_for(graph: Any, keys: Sequence[_Key]) -> Builder:
    empty = _with_children(graph, keys, [None] * len(keys))
    return lambda children: _with_children(empty, keys, children)


def _with_children(graph: Any, keys: Sequence[_Key], children: Sequence[Any]) -> Any:
    new = copy.copy(graph)
    stores = new.stores
    for key, child in zip(keys, children, strict=True):
        stores[key.store][key.name] = child
        if child is None:  # which the store takes for a request to delete the key
            vars(stores[key.store])["_mapping"][key.name] = None
    return new
