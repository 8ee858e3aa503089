"""Calling the user's hooks on the gradients that were gathered, and checking what they return."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hookkit._backward.call import HookedCall, ModuleRef, public_path
from hookkit._backward.collect.passes import is_repeated
from hookkit._backward.hooks import GradientHook
from hookkit._backward.leaves import ONE_TENSOR, LeafIndex
from hookkit._errors import HookError, describe, name_of, note_hook
from hookkit._torch.dynamo import always_eager
from hookkit._torch.tensors import unwrapped
from hookkit._tree.containers import contents_of
from hookkit._tree.walk import Branch, Kept, Outline, join

BySlot = dict[int, Tensor]


@always_eager
def run_grad_hooks(
    module_ref: ModuleRef, hooks: Sequence[GradientHook], path: str, given: Tensor | None
) -> Tensor | None:
    """`apply_grad_hooks` as a listener: it skips `None`, and a gradient that the hooks have had."""
    return (
        None if given is None or is_repeated() else apply_grad_hooks(module_ref, hooks, path, given)
    )


def apply_grad_hooks(
    module_ref: ModuleRef, hooks: Sequence[GradientHook], path: str, given: Tensor
) -> Tensor | None:
    """Pass one gradient through some grad hooks. `None` if they leave it as it is."""
    grad = given
    for hook in hooks:
        if (function := hook.function) is not None:
            try:
                result = function(module_ref(), path, grad)
            except Exception as error:
                note_hook(error, function, module_ref())
                raise
            if result is not None:
                with blamed_on(function, module_ref):
                    grad = checked_gradient(path, grad, result)
    return None if grad is given else grad


def run_on_share(
    call: HookedCall, hooks: Sequence[GradientHook], slot: int, share: Tensor
) -> BySlot:
    """Run grad hooks on one argument's share. Return `{slot: edited}`, or `{}` for no edit."""
    if call.is_withheld:
        return {}
    path = public_path(call.module_ref(), call.inputs.paths[slot])
    edited = run_grad_hooks(call.module_ref, hooks, path, share)
    return {} if edited is None else {slot: edited}


def run_backward_hooks(
    call: HookedCall,
    shares: BySlot,
    outputs: BySlot,
    handed_on: Container[int] = (),
    is_second_order: bool = False,
) -> None:
    """Run the backward hooks, and among them the grad hooks on arguments. They edit `shares`."""
    for hook in call.hooks.on_inputs:
        function, kind = hook.function, hook.kind
        if function is None or call.is_withheld:
            continue
        if kind == "input":
            for slot in sorted(shares):
                changes = run_on_share(call, (hook,), slot, shares[slot])
                apply_changes(call, function, changes, shares, handed_on)
            continue
        if is_second_order and kind == "short" and not outputs:
            continue  # as in torch, whose hooks count on having a `grad_output`
        module, inputs, index = call.module_ref(), call.inputs, call.outputs
        grad_args = inputs.filled(shares)
        grad_output = outputs.get(0) if index is ONE_TENSOR else index.filled(outputs)
        try:
            if kind == "long":
                result = function(module, grad_args, inputs.filled(shares, 1), grad_output)
            else:
                as_tuple = grad_output if isinstance(grad_output, tuple) else (grad_output,)
                result = function(module, grad_args, as_tuple)
        except Exception as error:
            note_hook(error, function, module)
            raise
        if result is not None:
            grads = [*map(shares.get, inputs.slots)]
            with blamed_on(function, call.module_ref):
                changes = changes_by_slot(result, inputs, grads, long=kind == "long")
            apply_changes(call, function, changes, shares, handed_on)


def apply_changes(
    call: HookedCall, hook: object, changes: BySlot, shares: BySlot, handed_on: Container[int]
) -> None:
    """Put a hook's edits into `shares`. Raise for a share that has already left the call."""
    for slot, grad in changes.items():
        if slot in handed_on:
            with blamed_on(hook, call.module_ref):
                raise BadEditError(
                    call.inputs.paths[slot],
                    "a new gradient, but the old one had to move on before the call's other "
                    "gradients were known (after an in-place write, or across devices or threads). "
                    "Edit it with register_grad_hook(inputs=True), on a module with no backward "
                    "hook",
                )
        shares[slot] = grad


# --- Checking what a hook returned ------------------------------------------------------------


class BadEditError(Exception):
    """A hook returned something unusable for `path`. `blamed_on` adds which hook it was."""

    def __init__(self, path: str, problem: str) -> None:
        self.path = path
        self.problem = problem


@contextmanager
def blamed_on(hook: object, module_ref: ModuleRef) -> Iterator[None]:
    """Turn a `BadEditError` into a `HookError` that says whose edit it was."""
    try:
        yield
    except BadEditError as error:
        place = f", for {public_path(module_ref(), error.path)!r}," if error.path else ""
        raise HookError(
            f"The hook {name_of(hook)} on {describe(module_ref())} returned{place} {error.problem}."
        ) from None


def checked_gradient(path: str, old: Tensor | None, new: object) -> Tensor:
    """Return `new`, a hook's result, or raise `BadEditError` if it cannot replace `old`."""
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
    """The new gradients in a backward hook's `result`, by the slot of their argument.

    `grads` are those that the hook was given, one for each leaf of `inputs`.
    """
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
    """The items of a container that a hook returned, in the order of the one that it was given."""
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
