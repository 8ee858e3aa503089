"""A structured value as tensors, integers and constants, which is all that a graph can pass on.

Dynamo traces `take_apart`, and `put_together` runs as plain Python each time the graph does:

    (x, {"n": 3})   <->   ("container", tuple, (0, 1), (("tensor", 0), ...), ()),  [x],  [3]
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from hookkit._torch.dynamo import break_graph
from hookkit._tree.containers import contents_of, is_plain_data
from hookkit._tree.placeholder import NotCaptured

Structure = tuple[Any, ...]
"""A kind, and the constants which that kind needs."""


def take_apart(value: Any, tensors: list[Tensor], numbers: list[int]) -> Structure:
    """Describe `value` by constants alone.

    What is known only when the graph runs is appended to `tensors` and `numbers`.
    """
    if isinstance(value, Tensor):
        for at, other in enumerate(tensors):
            if other is value:
                return "tensor", at
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if value is None or isinstance(value, (bool, str, bytes, Enum, torch.dtype, torch.device)):
        return "constant", value
    if isinstance(value, int):  # with dynamic shapes, it is a symbol
        numbers.append(value)
        return "int", len(numbers) - 1
    if isinstance(value, float):
        tensors.append(torch.full((), value, dtype=torch.float64, device="cpu"))
        return "float", len(tensors) - 1
    contents = (range(len(value)), value) if isinstance(value, torch.Size) else contents_of(value)
    if contents is None:
        if is_plain_data(value):  # which a capture keeps, unlike a cache
            _leave_graph(value)
        return "omitted", type(value).__name__
    if not (isinstance(value, (tuple, list, dict)) or dataclasses.is_dataclass(value)):
        _leave_graph(value)
    keys = tuple(contents[0])
    parts = tuple([take_apart(child, tensors, numbers) for child in contents[1]])
    others = [(name, take_apart(each, tensors, numbers)) for name, each in _others(value, keys)]
    return "container", type(value), keys, parts, tuple(others)


def _leave_graph(value: object) -> None:
    break_graph(f"hookkit reads a value with a {type(value).__name__} in it as plain Python")


def _others(container: Any, keys: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """The attributes of a dataclass that are no children, such as `__post_init__` may set."""
    if not dataclasses.is_dataclass(container) or not hasattr(container, "__dict__"):
        return []
    return [(name, each) for name, each in container.__dict__.items() if name not in keys]


def put_together(structure: Structure, tensors: list[Tensor], numbers: list[int]) -> Any:
    """The value that `take_apart` described, with what the graph has handed over in this run."""
    kind, first = structure[:2]
    if kind == "container":
        keys, parts, others = structure[2:]
        new = _container(first, keys, [put_together(part, tensors, numbers) for part in parts])
        for name, part in others:
            object.__setattr__(new, name, put_together(part, tensors, numbers))
        return new
    if kind in ("tensor", "float"):
        return tensors[first] if kind == "tensor" else tensors[first].item()
    return numbers[first] if kind == "int" else first if kind == "constant" else NotCaptured(first)


def _container(cls: Any, keys: tuple[Any, ...], children: list[Any]) -> Any:
    """An instance with these children, made without running its constructor where that can be."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, children) if hasattr(cls, "_fields") else cls(children)
    new, items = cls.__new__(cls), dict(zip(keys, children, strict=True))
    if issubclass(cls, list):
        list.extend(new, children)
    for key, child in items.items() if issubclass(cls, dict) else ():
        (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(new, key, child)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        object.__setattr__(new, field.name, items.get(field.name))
    return new
