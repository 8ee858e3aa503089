"""Copying a structured value, so that nothing which the model does later can change the copy."""

from __future__ import annotations

import copy
import dataclasses
from array import array
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hookkit._tree.containers import SCALARS, Contents, builder_for, is_cache
from hookkit._tree.placeholder import NotCaptured
from hookkit._tree.state import attributes_of, hidden_tensors, is_numpy, reachable_from
from hookkit._tree.walk import fold


def placeholder_for(item: object, path: str) -> NotCaptured:
    return NotCaptured(type(item).__name__)


def snapshot(
    value: Any,
    path: str,
    copy_tensor: Callable[[Tensor, str], Any],
    otherwise: Callable[[Any, str], Any] = placeholder_for,
) -> Any:
    """`value` in new containers. `otherwise` is given each item that cannot be copied."""

    def on_item(item: Any, at: str) -> Any:
        if isinstance(item, Tensor):
            return copy_tensor(item, at)
        if type(item) in SCALARS:
            return item
        if holds_tensors(item):
            return otherwise(item, at)
        # An array may be a tensor's own memory, also inside another object such as a data frame.
        if isinstance(item, bytearray | array | set) or any(map(is_numpy, reachable_from(item))):
            try:
                return copy.deepcopy(item)
            except Exception:
                return otherwise(item, at)
        return item

    return fold(value, path, on_item, _rebuilt)


def _rebuilt(container: Any, contents: Contents, children: list[Any]) -> Any:
    new = builder_for(container, contents)(children)
    if dataclasses.is_dataclass(container):
        # What `__post_init__` has set beside the fields is no child, and would stay the model's.
        originals = dict(attributes_of(container))
        for name, attribute in attributes_of(new):
            is_shared = name not in contents[0] and attribute is originals.get(name)
            if is_shared and any(True for _ in hidden_tensors(attribute)):
                object.__setattr__(new, name, _copy_of_attribute(attribute, name, container))
    return new


def _copy_of_attribute(attribute: Any, name: str, owner: object) -> Any:
    if any(item is owner for item in reachable_from(attribute)):  # a copy would never end
        return placeholder_for(attribute, name)
    return snapshot(attribute, name, lambda tensor, _: tensor.detach().clone())


def holds_tensors(value: object) -> bool:
    return is_cache(value) or any(True for _ in hidden_tensors(value))
