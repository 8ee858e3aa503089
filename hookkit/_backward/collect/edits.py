"""Checking what a backward or grad hook returned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hookkit._backward.call import Hooked, public_path
from hookkit._backward.leaves import LeafIndex
from hookkit._errors import HookError, describe, name_of
from hookkit._torch.tensors import unwrapped
from hookkit._tree.containers import contents_of
from hookkit._tree.walk import Branch, Kept, Outline, join


class BadEditError(Exception):
    """Says what is wrong with an edit."""

    def __init__(self, path: str, problem: str) -> None:
        self.path = path
        self.problem = problem


@contextmanager
def blamed_on(hook: object, hooked: Hooked) -> Iterator[None]:
    """Turn a `BadEditError` into a `HookError` that says whose edit it was."""
    try:
        yield
    except BadEditError as error:
        place = f", for {public_path(hooked(), error.path)!r}," if error.path else ""
        raise HookError(
            f"The hook {name_of(hook)} on {describe(hooked())} returned{place} {error.problem}."
        ) from None


def checked_gradient(path: str, old: Tensor | None, new: object) -> Tensor:
    """`new`, if it can take the place of `old`."""
    if not isinstance(new, Tensor):
        raise BadEditError(path, f"a {type(new).__name__}. Return a tensor or None")
    if new is old:
        return new
    if old is None:
        raise BadEditError(path, "a tensor, but no gradient flows there. Leave it None")
    if old.is_nested and old.layout is torch.strided:
        raise BadEditError(path, "a tensor, which torch cannot use there. Use layout=torch.jagged")
    if new.shape != old.shape or new.dtype != old.dtype or new.device != old.device:
        raise BadEditError(path, f"{_description(new)}. It must have {_description(old)}")
    return new


def _description(grad: Tensor) -> str:
    return f"shape {tuple(grad.shape)}, dtype {grad.dtype} and device {grad.device}"


def changes_by_slot(
    result: object, inputs: LeafIndex, grads: Sequence[Tensor | None], *, long: bool
) -> dict[int, Tensor]:
    """The gradients that a backward hook's `result` changes."""
    changes: dict[int, Tensor] = {}
    parts = _split_result(result, long=long)
    for outline, returned, root in zip(inputs.outlines, parts, ("args", "kwargs"), strict=True):
        for number, path, grad in _changed_leaves(outline, returned, root, grads):
            if not _same_values(changes.setdefault(inputs.slots[number], grad), grad):
                raise BadEditError(
                    path,
                    "a gradient that conflicts with the one for another place that holds the same "
                    "tensor. Both stand for its total: change one, or both alike",
                )
    return changes


def _split_result(result: object, *, long: bool) -> tuple[Any, Any]:
    """A backward hook's result as `(grad_args, grad_kwargs)`."""
    if long and isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    if not long and isinstance(result, tuple | list):
        return result, None
    wanted = (
        "the pair (grad_args, grad_kwargs)"
        if long
        else "a tuple with one item for each positional argument, such as (grad,)"
    )
    raise BadEditError("", f"a {type(result).__name__}. Return None, or {wanted}")


def _changed_leaves(
    outline: Outline, returned: Any, path: str, grads: Sequence[Tensor | None]
) -> Iterator[tuple[int, str, Tensor]]:
    """The number, path and new gradient of each leaf where `returned` differs from `grads`."""
    if returned is None or isinstance(outline, Kept):
        return
    if outline is None:
        raise BadEditError(path, "a value, but that argument is no tensor. Leave it None")
    if isinstance(outline, int):
        if returned is not grads[outline]:
            yield outline, path, checked_gradient(path, grads[outline], returned)
        return
    children = _lined_up(outline, returned, path)
    for key, part, child in zip(outline.keys, outline.parts, children, strict=True):
        yield from _changed_leaves(part, child, join(path, key), grads)


def _lined_up(branch: Branch, returned: Any, path: str) -> Sequence[Any]:
    contents = None if isinstance(returned, Tensor) else contents_of(returned)
    if contents is None:
        # An iterable that holds only None no longer looks like a container.
        if type(returned) is type(branch.build([None] * len(branch.parts))):
            return [None] * len(branch.parts)
        raise BadEditError(path, f"a {type(returned).__name__}. Keep the structure that was given")
    keys, children = contents
    if set(keys) == set(branch.keys):
        by_key = dict(zip(keys, children, strict=True))
        return [by_key[key] for key in branch.keys]
    if len(keys) == len(branch.keys) and _are_sequences(returned, branch.build([None] * len(keys))):
        return children  # a plain tuple for a named one
    raise BadEditError(path, f"the items {list(keys)}. It must have {list(branch.keys)}")


def _are_sequences(*values: object) -> bool:
    return all(isinstance(value, Sequence) for value in values)


def _same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two edits of one tensor's gradient agree."""
    if a is b:
        return True
    if a.is_nested:
        return all(map(_same_values, a.unbind(), b.unbind()))
    a, b = (grad if grad.layout is torch.strided else grad.to_dense() for grad in (a, b))
    differs = (a != b) & ~(a.isnan() & b.isnan())
    return not unwrapped(differs).any()  # `vmap` would refuse to branch on a batch
