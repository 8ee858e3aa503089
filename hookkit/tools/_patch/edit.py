"""From the old value at a path to the new one. Dynamo traces this very code."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hookkit._backward import Layout
from hookkit._context.repeat_check import needs_check, repeat_check
from hookkit._errors import HookError, add_note, name_of
from hookkit._stored import stored
from hookkit._torch.operations import outside_dispatch_modes, outside_modes
from hookkit._torch.tables import is_being_exported
from hookkit._torch.tensors import has_tensor_hooks, version_of
from hookkit._torch.transforms import is_wrapper
from hookkit._tree.containers import builder_for, contents_of
from hookkit._tree.walk import join, leaves, map_leaves
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.indexing import Indexer, as_tensor_or_number, refuse, shapes_in
from hookkit.tools._runtime.tool import Call

Function = Callable[[Any, str], Any]
"""A user's edit, given a value and its path."""


def run_edit(call: Call[None], old: Any, edit: Callable[..., Any], *arguments: Any) -> Any:
    """Return `edit(call, *arguments)`, which replaces `old`.

    Under a checkpoint, it also checks that the recomputation's edit gives the same result.
    """
    # Selective checkpointing would save our copies, and then find them written into.
    with nullcontext() if is_dynamo_compiling() else outside_dispatch_modes():
        if not needs_check(call.tap):
            return edit(call, *arguments)
        with repeat_check(call.tap, call.module, old) as check:
            check.gave(new := edit(call, *arguments))
        return new


class Edit(Indexer):
    """One use of an edit, at one path of one call."""

    noun = "edit"

    # --- The three kinds of edit --------------------------------------------------------------

    def by_function(self, old: Any, function: Function, name: object) -> Any:
        """The value that `function` makes of a copy of `old`. Messages call the function `name`."""
        if self.index is not None:
            return self._each_tensor(old, lambda part, path: self._run(part, function, name, path))
        new = self._run(old, function, name, "")
        if isinstance(old, Tensor) and isinstance(new, int | float):
            return torch.full_like(old, new)
        return self.fitted(old, new)

    def by_constant(self, old: Any, constant: Any) -> Any:
        """`old` with the constant in its place, or at the index, expanded where it broadcasts."""
        self.require_shapes(old)
        if isinstance(old, Tensor) or self.index is not None:
            constant = as_tensor_or_number(constant)
        if _is_tensor_or_number(constant) and (self.index is not None or isinstance(old, Tensor)):
            if self.index is None and not _broadcasts(constant, old):
                # It has a shape of its own, as for a prompt of another length.
                return self.fitted(old, constant.to(old.device, copy=True))
            return self._each_tensor(old, lambda part, path: constant)
        given = dict(leaves(constant))
        if self.index is not None:
            return self._each_tensor(old, lambda part, path: self._leaf(given, path))
        own = dict(leaves(old))
        found = iter([own.get(path) for path in given])

        def expanded(tensor: Tensor) -> Tensor:
            like = next(found)
            if like is not None and _broadcasts(tensor, like):
                return self._expanded(tensor, like)
            return tensor.clone() if like is None else tensor.to(like.device, copy=True)

        return self.fitted(old, map_leaves(expanded, constant))

    def by_recorded(self, old: Any, recorded: Any, *, holds_parts: bool = False) -> Any:
        """`old` with a capture's tensors in place of its own. All else stays, such as a cache."""
        if self.index is None and not leaves(old):
            return self.fitted(old, map_leaves(lambda tensor: tensor.clone(), recorded))
        self.require_shapes([old, recorded])
        given, own = dict(leaves(recorded)), dict(leaves(old))

        def part_of(part: Tensor, path: str) -> Tensor:
            tensor, like = self._leaf(given, path), own[path]
            if holds_parts and self.index is None and tensor.dim() != like.dim():
                self.refuse("is a capture that was made with index=. Give patch an index too.")
            if self.index is None or holds_parts:
                return tensor
            # An index that counts from the front would pick another dimension of a reduced value.
            if tensor.dim() != like.dim() and not (self.index and self.index[0] is ...):
                self.refuse(
                    f"has an index for the shape {tuple(like.shape)}, but the capture holds "
                    f"{tuple(tensor.shape)}. Let keep= keep each dimension, as keepdim=True does, "
                    "or pass the tensor itself as the edit."
                )
            whole = tensor.expand(like.shape) if _broadcasts(tensor, like) else tensor
            if self.tokens is not None and whole.shape != like.shape:
                self.refuse(
                    f"has the shape {tuple(like.shape)}, and the capture {tuple(tensor.shape)}. To "
                    "carry tokens between other prompts, make the capture with an index= too."
                )
            return self.part_of(whole, "the capture's")

        return self._each_tensor(old, part_of)

    # --- Their parts --------------------------------------------------------------------------

    def _leaf(self, given: dict[str, Tensor], path: str) -> Tensor:
        if path not in given:
            there = [join(self.at.text, each) if each else self.at.text for each in given]
            wanted = join(self.at.text, path) if path else self.at.text
            self.refuse(f"has no tensor for {wanted!r}. It has {there}.")
        return given[path]

    def _each_tensor(self, old: Any, new_part: Callable[[Tensor, str], Any]) -> Any:
        """`old` with `new_part(part, path)` for each tensor, or for its part at the index."""
        found = iter(tensors := leaves(old))
        if not tensors:
            self.refuse(f"has an index, but the value is a {type(old).__name__} with no tensor.")

        def one(tensor: Tensor) -> Tensor:
            part = tensor if self.index is None else self.part_of(tensor, "the")
            new = new_part(part, next(found)[0])
            if new is part:
                return tensor
            if not _is_tensor_or_number(new):
                self.refuse(f"gave a {type(new).__name__} for a tensor.")
            if not _broadcasts(new, part):
                at_index = "" if self.index is None else " at the index"
                self.refuse(
                    f"gave the shape {tuple(new.shape)}, which does not fit the value's"
                    f"{at_index}, {tuple(part.shape)}."
                )
            if self.index is None:
                return self._expanded(new, tensor)
            whole = self._copy(tensor)
            self.put(whole, new.to(whole.device, whole.dtype) if isinstance(new, Tensor) else new)
            return whole

        return map_leaves(one, old)

    def _run(self, old: Any, function: Function, name: object, path: str) -> Any:
        """The function's result for a copy of `old`, with the originals for unchanged copies."""
        copies: list[tuple[Any, Any]] = []
        given = self._copy_of_all(old, copies)
        try:
            new = function(given, join(self.at.text, path) if path else self.at.text)
        except Exception as error:
            is_slip = isinstance(error, TypeError | AttributeError) and not isinstance(old, Tensor)
            if is_slip and leaves(old) and type(old).__name__ in str(error):
                raise _NotATensorError(f"{self._not_a_tensor(old)} It raised: {error}") from error
            if not is_dynamo_compiling():
                add_note(error, f"Raised in {self.tool}'s edit {name_of(name)} of {self.place()}.")
            raise
        if new is None:
            self.refuse(
                f"returned None from {name_of(name)}. Return the new value, also after an "
                f"in-place change. {paths.paths_in(old, self.at.text)}"
            )
        if type(old) is tuple and type(new) is tuple and _is_repeated(given, new):  # `h * 2`
            refuse(self._not_a_tensor(old))
        return new if is_dynamo_compiling() else _own_again(new, {id(c): (c, o) for c, o in copies})

    def _not_a_tensor(self, old: Any) -> str:
        return (
            f"{self.tool}: the edit takes {self.place()} for a tensor, but it is a "
            f"{type(old).__name__}. Name one item: at={join(self.at.text, leaves(old)[0][0])!r}."
        )

    def _copy_of_all(self, value: Any, copies: list[tuple[Any, Any]]) -> Any:
        """New tensors in new containers. Each is noted in `copies` with its original."""
        if isinstance(value, Tensor):
            copy = self._copy(value)
            copies.append((copy, _Original(value, copy)))
        elif (contents := contents_of(value)) is not None:
            leaves(value)  # which refuses a value that contains itself
            children = [self._copy_of_all(child, copies) for child in contents[1]]
            copy = builder_for(value, contents)(children)
            copies.append((copy, value))
        else:
            return value
        return copy

    def _copy(self, tensor: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return tensor.clone()
        if not torch.is_inference_mode_enabled():
            return _laid_out(tensor, tensor) if self.at.point else tensor.clone()
        with torch.inference_mode(False), torch.no_grad():  # or it would not count its writes
            return _laid_out(tensor, tensor) if self.at.point else tensor.clone()

    def _expanded(self, value: Any, like: Any) -> Tensor:
        """A copy of `value`, which may be written into, with the shape and dtype of `like`."""
        if not isinstance(value, Tensor):
            return torch.full_like(like, value)
        value = value.to(like.device, like.dtype).expand(like.shape)
        return _laid_out(value, like) if self.at.point else value.clone()

    def fitted(self, old: Any, new: Any) -> Any:
        """Check that `new` can replace `old`. Inside a forward, match dtype and strides too."""
        before, after = leaves(old), leaves(new)
        if before and not isinstance(old, Tensor) and _is_tensor_or_number(new):
            kind = "tensor" if isinstance(new, Tensor) else "number"
            self.refuse(
                f"gave a {kind} where there was a {type(old).__name__}. To edit one "
                f"item, name it: at={join(self.at.text, before[0][0])!r}."
            )
        if not (self.at.point and before):
            return new
        # Inside a forward, the kernels that follow depend on dtype and strides.
        if [t.shape for _, t in before] != [t.shape for _, t in after]:
            self.refuse(f"gave {shapes_in(new)}, but it must keep the shape, {shapes_in(old)}.")
        pairs = iter([(own, given) for (_, own), (_, given) in zip(before, after, strict=True)])

        def laid_out(_: Tensor) -> Tensor:
            own, given = next(pairs)
            return own if given is own else _laid_out(given, own)

        # A plain tuple may stand for one of torch's named ones, as `topk` gives.
        return map_leaves(laid_out, old if isinstance(old, tuple) and type(new) is tuple else new)


@stored
class _NotATensorError(HookError, TypeError, AttributeError):
    """An edit took a container for a tensor. It is still caught as the error that it replaces."""


def _is_tensor_or_number(value: object) -> bool:
    return isinstance(value, (Tensor, int, float, complex))


def _is_repeated(given: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    """Whether `new` is the tuple `given` several times over, which is what `given * 2` makes."""
    if len(new) == len(given) or not given or len(new) % len(given):
        return False
    return all([item is given[at % len(given)] for at, item in enumerate(new)])  # noqa: C419


def _broadcasts(value: Any, like: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return True
    pairs = zip(reversed(value.shape), reversed(like.shape), strict=False)
    return value.dim() <= like.dim() and all([a == b or a == 1 for a, b in pairs])  # noqa: C419


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    """A copy with the dtype and strides of `like`."""
    if type(like) is not Tensor or like.layout is not torch.strided or like.is_nested:
        return values.clone()
    if Layout.of(like).repeats_elements():
        return values.to(like, copy=True)
    return like.new_empty_strided(like.shape, like.stride()).copy_(values)


class _Original:
    """The model's own tensor, and the state of its copy before the edit."""

    def __init__(self, tensor: Tensor, copy: Tensor) -> None:
        self.tensor = tensor
        if not is_dynamo_compiling():
            self.state = version_of(copy), copy.requires_grad

    def equals(self, copy: Tensor) -> bool:
        """A copy that is hooked, or made to keep its gradient, counts as changed."""
        if (version_of(copy), copy.requires_grad) != self.state or has_tensor_hooks(copy):
            return False
        if type(copy) is not Tensor or copy.layout is not torch.strided or not _has_data(copy):
            return True
        with outside_modes():  # a write through `.data` or NumPy is not counted
            own = self.tensor.detach()
            return own.shape == copy.shape and bool(((own == copy) | own.isnan()).all())


def _has_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_nested or is_wrapper(tensor) or is_being_exported())


def _own_again(value: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    """`value`, with the original in place of each copy that the edit left unchanged.

    A model may rely on identity, as when it returns its argument or later writes into a view.
    `copies` maps the id of each copied tensor or container to that copy and its original.
    """
    original = copies.get(id(value), (None, None))[1]
    if isinstance(value, Tensor):
        return original.tensor if original is not None and original.equals(value) else value
    if (contents := contents_of(value)) is None:
        return value
    children = [_own_again(child, copies) for child in contents[1]]
    before = None if original is None else contents_of(original)
    if before is not None and [*before[0]] == [*contents[0]] and all(map(is_, before[1], children)):
        return original
    return value if all(map(is_, contents[1], children)) else builder_for(value, contents)(children)
