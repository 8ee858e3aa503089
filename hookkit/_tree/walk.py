"""Walking a structured value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from hookkit._errors import HookError
from hookkit._tree.blueprint import Builder
from hookkit._tree.containers import Contents, builder_for, contents_of

T = TypeVar("T")

MAX_DEPTH = 200

Leaves = list[tuple[str, Tensor]]
Ancestors = tuple[int, ...]


def leaves(tree: object) -> list[tuple[str, Tensor]]:
    """The `(path, tensor)` pairs of a structured value, in order.

    Examples:
        >>> [path for path, _ in leaves({"a": torch.ones(1), "b": [3, torch.ones(1)]})]
        ['a', 'b.1']
    """
    return leaves_under("", tree)


def map_leaves(fn: Callable[[Tensor], Any], tree: T) -> T:
    """`tree` with `fn(tensor)` at each leaf. Only containers with a changed leaf are rebuilt.

    Examples:
        >>> map_leaves(torch.neg, {"a": torch.ones(1), "b": 4})
        {'a': tensor([-1.]), 'b': 4}
    """
    if not callable(fn):
        raise HookError(f"map_leaves takes the function first, but got a {type(fn).__name__}.")
    result = _map(fn, tree, "", (), None)
    return tree if result is None else result[0]


def leaves_under(path: str, tree: object) -> Leaves:
    """The leaves of a value that is itself at `path`."""
    found: Leaves = []
    _collect(tree, path, (), found)
    return found


def replace_leaves(tree: T, replacements: dict[int, Tensor]) -> T:
    """Swap tensors by id. Whatever was one object at several places still is."""
    result = _map(lambda tensor: replacements.get(id(tensor), tensor), tree, "", (), {})
    return tree if result is None else result[0]


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else f"{key}"


def is_under(path: str, roots: Sequence[str]) -> bool:
    """Whether `path` is one of `roots`, or lies inside one."""
    return any(path == root or path.startswith(root + ".") for root in roots)


def descend(container: object, path: str, ancestors: Ancestors) -> Ancestors:
    """Add `container` to the ids of those above it. Raises on a cycle or past `MAX_DEPTH`."""
    # Dynamo would guard on an id. There the limit on depth stops a cycle.
    identity = len(ancestors) if is_dynamo_compiling() else id(container)
    if identity in ancestors:
        raise HookError(f"The value at {path!r} contains itself. Remove the cycle.")
    if len(ancestors) >= MAX_DEPTH:
        raise HookError(f"The value at {path!r} is nested over {MAX_DEPTH} deep. Flatten it.")
    return (*ancestors, identity)


def all_paths(value: Any, path: str, ancestors: Ancestors = ()) -> Iterator[tuple[str, Any]]:
    """`value` and everything inside it, each with its path."""
    yield path, value
    if not isinstance(value, Tensor) and (contents := contents_of(value)) is not None:
        ancestors = descend(value, path, ancestors)
        for key, child in zip(*contents, strict=True):
            yield from all_paths(child, join(path, key), ancestors)


def fold(
    value: Any,
    path: str,
    on_item: Callable[[Any, str], T],
    on_container: Callable[[Any, Contents, list[T]], T],
    ancestors: Ancestors = (),
) -> T:
    """Turn a value into something else, from the inside out.

    `on_item(item, path)` is given each tensor and whatever else is no container.
    `on_container(container, contents, results)` is given what its children were turned into.
    """
    contents = None if isinstance(value, Tensor) else contents_of(value)
    if contents is None:
        return on_item(value, path)
    ancestors = descend(value, path, ancestors)
    results = [
        fold(child, join(path, key), on_item, on_container, ancestors)
        for key, child in zip(*contents, strict=True)
    ]
    return on_container(value, contents, results)


# `_collect` and `_map` run in every call of a hooked module, so they do without `fold`'s callbacks.
def _collect(value: object, path: str, ancestors: Ancestors, found: Leaves) -> None:
    if isinstance(value, Tensor):
        found.append((path, value))
    elif (contents := contents_of(value)) is not None:
        ancestors = descend(value, path, ancestors)
        for key, child in zip(*contents, strict=True):
            _collect(child, join(path, key), ancestors, found)


def _map(
    fn: Callable[[Tensor], Any],
    value: object,
    path: str,
    ancestors: Ancestors,
    rebuilt: dict[int, tuple[object, Any]] | None,
) -> tuple[Any] | None:
    """Map the leaves of `value`, and give `(new,)`, or `None` if no leaf changed.

    It cannot give `value` itself for no change, since Dynamo cannot tell whether one tuple `is`
    another. `rebuilt` remembers containers by id, so that one which occurs twice stays one.
    """
    if isinstance(value, Tensor):
        new = fn(value)
        return None if new is value else (new,)
    if rebuilt is not None and id(value) in rebuilt:
        return (rebuilt[id(value)][1],)
    contents = contents_of(value)
    if contents is None:
        return None
    ancestors = descend(value, path, ancestors)
    children, has_changed = [], False
    for key, child in zip(*contents, strict=True):
        mapped = _map(fn, child, join(path, key), ancestors, rebuilt)
        has_changed = has_changed or mapped is not None
        children.append(child if mapped is None else mapped[0])
    if not has_changed:
        return None
    result = builder_for(value, contents)(children)
    if rebuilt is not None:
        rebuilt[id(value)] = value, result  # keeping `value` keeps its id from being reused
    return (result,)


class Branch(NamedTuple):
    """A container in an `Outline`: how to build one, and the outlines of its children."""

    build: Builder
    keys: Sequence[Any]
    parts: list[Outline]


class Kept(NamedTuple):
    """A child that `fill` puts back as it is, such as the batch sizes of a `PackedSequence`."""

    value: Any


Outline = Branch | Kept | int | None
"""The shape of a value, holding none of its data: a leaf's number, or `None` for a non-tensor."""


def outline_of(value: object, path: str, found: Leaves, ancestors: Ancestors = ()) -> Outline:
    """Outline `value`, appending its leaves to `found` and numbering them by their place there."""
    if isinstance(value, Tensor):
        found.append((path, value))
        return len(found) - 1
    contents = contents_of(value)
    if contents is None:
        return None
    ancestors = descend(value, path, ancestors)
    parts = [
        Kept(child)
        if isinstance(value, PackedSequence) and key != "data"
        else outline_of(child, join(path, key), found, ancestors)
        for key, child in zip(*contents, strict=True)
    ]
    return Branch(builder_for(value, contents, drop_graphs=True), contents[0], parts)


def fill(outline: Outline, values: Sequence[Any]) -> Any:
    """The outlined structure, with `values` at its leaves and `None` for every non-tensor."""
    if type(outline) is int:
        return values[outline]
    if type(outline) is Branch:
        build, _, parts = outline
        return build([values[p] if type(p) is int else p and fill(p, values) for p in parts])
    return outline.value if type(outline) is Kept else None
