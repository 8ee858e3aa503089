"""Copying a value so that nothing the model does later can change it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hookkit._tree.containers import SCALARS, builder_for, contents_of, is_cache
from hookkit._tree.state import hidden_tensors
from hookkit._tree.walk import Ancestors, descend, join


@dataclass(frozen=True)
class NotCaptured:
    """Stands for an object that could not be copied, such as a key-value cache."""

    type_name: str

    def __repr__(self) -> str:
        return f"<{self.type_name}, not captured>"


def snapshot(
    value: Any, copy_leaf: Callable[[Tensor], Any], path: str, ancestors: Ancestors = ()
) -> Any:
    """`value` in new containers, with `copy_leaf(tensor)` at each leaf."""
    if isinstance(value, Tensor):
        return copy_leaf(value)
    if type(value) in SCALARS:
        return value
    contents = contents_of(value)
    if contents is None:
        return NotCaptured(type(value).__name__) if holds_tensors(value) else value
    ancestors = descend(value, path, ancestors)
    children = [
        snapshot(child, copy_leaf, join(path, key), ancestors)
        for key, child in zip(*contents, strict=True)
    ]
    return builder_for(value, contents)(children)


def holds_tensors(value: object) -> bool:
    return is_cache(value) or any(True for _ in hidden_tensors(value))
