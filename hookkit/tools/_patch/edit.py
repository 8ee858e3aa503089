"""From the old value at a path to the new one. Dynamo traces this very code."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from operator import is_
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hookkit._backward import Layout
from hookkit._context.repeat_check import needs_check, repeat_check
from hookkit._errors import HookError, UsageError, add_note, name_of
from hookkit._stored import stored
from hookkit._text import module_label
from hookkit._torch.dynamo import break_graph
from hookkit._torch.operations import outside_dispatch_modes, outside_modes
from hookkit._torch.tables import is_being_exported
from hookkit._torch.tensors import has_tensor_hooks, version_of
from hookkit._torch.transforms import is_wrapper
from hookkit._tree.containers import builder_for, contents_of
from hookkit._tree.state import is_numpy
from hookkit._tree.walk import join, leaves, map_leaves
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.tool import Call

Function = Callable[[Any, str], Any]
"""A user's edit, given a value and its path."""


def refuse(message: str) -> NoReturn:
    """Raise a `HookError`. Traced code cannot, so it first breaks the graph to run as Python."""
    if is_dynamo_compiling():
        break_graph(message)
    raise HookError(message)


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


def checked_index(index: Any) -> tuple[Any, ...] | None:
    """`index` as a tuple, with tensors for arrays."""
    if index is None:
        return None
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(_as_tensor_or_number(part) for part in parts)
    for part in parts:
        if not (part is None or part is ... or isinstance(part, _INDICES)):
            raise UsageError(
                f"index={index!r} cannot index a tensor. Give numbers, slices, lists or tensors, "
                "as in index=numpy.s_[:, -1] or index=(slice(None), -1)."
            )
    return tuple([*part] if isinstance(part, range) else part for part in parts)


_INDICES = int, slice, list, tuple, range, Tensor


def _as_tensor_or_number(value: Any) -> Any:
    if is_dynamo_compiling() or not is_numpy(value):
        return value
    return torch.tensor(value, device="cpu") if value.ndim else value.item()


def _index_for(tensor: Tensor, index: tuple[Any, ...]) -> tuple[Any, ...]:
    """`index`, with its tensors where torch needs them: on the CPU, or beside `tensor`."""
    return tuple(
        [p.to(tensor.device) if isinstance(p, Tensor) and not p.is_cpu else p for p in index]
    )


class Edit:
    """One use of an edit, at one path of one call."""

    def __init__(self, tool: str, module: str, at: Path, index: tuple[Any, ...] | None) -> None:
        self.tool, self.module, self.at, self.index = tool, module, at, index

    def place(self) -> str:
        if is_dynamo_compiling():  # which does not know the module's name
            return repr(self.at.text)
        return f"{self.at.text!r} of {module_label(self.module)!r}"

    def refuse(self, problem: str) -> NoReturn:
        refuse(f"{self.tool}: the edit of {self.place()} {problem}")

    def require_shapes(self, old: Any) -> None:
        for _, tensor in leaves(old):
            if tensor.is_nested and tensor.layout is torch.strided:
                self.refuse(
                    "needs a shape, which a nested tensor lacks. If a TransformerEncoder made it "
                    "from a padded batch, call torch.backends.mha.set_fastpath_enabled(False)."
                )

    def require_one_meaning(self, old: Any) -> None:
        """Refuse an index that would edit more, or less, than it seems to."""
        assert self.index is not None
        self.require_shapes(old)
        found = leaves(old)
        if any([tensor.shape != found[0][1].shape for _, tensor in found]):  # noqa: C419
            self.refuse(
                f"has an index, but the tensors there have different shapes, {_shapes(old)}, and "
                f"it would pick something else in each. Name one: "
                f"at={join(self.at.text, found[0][0])!r}."
            )
        if found and self._has_emptying_slice(found[0][1]):
            self.refuse(
                f"has a slice that picks nothing from the shape {tuple(found[0][1].shape)}. With a "
                "cache, each later call of generate holds only its new token. Choose calls with "
                "calls=, or go by position_ids in an edit that takes a Place."
            )

    def _has_emptying_slice(self, tensor: Tensor) -> bool:
        """Whether a slice in the index picks nothing only because this tensor is too short.

        `5:` on one token is such a slice. `:0` is not, since it is empty for any tensor. Nor does
        an empty mask count.
        """
        assert self.index is not None
        slices = [part for part in self.index if isinstance(part, slice) and part != slice(None)]
        masks = [p for p in self.index if isinstance(p, Tensor) and p.dtype is torch.bool]
        if not slices or (masks and is_dynamo_compiling()):  # which cannot count what a mask picks
            return False
        if self._indexed(tensor, "the").numel() > 0:
            return False
        unsliced = tuple([slice(None) if isinstance(part, slice) else part for part in self.index])
        can_pick = [len(range(1)[part]) + len(range(1 << 40)[part]) > 0 for part in slices]
        return all(can_pick) and tensor[_index_for(tensor, unsliced)].numel() > 0

    # --- The three kinds of edit --------------------------------------------------------------

    def by_function(self, old: Any, function: Function, name: object) -> Any:
        """The value that `function` makes of a copy of `old`. Messages call the function `name`."""
        if self.index is not None:
            self.require_shapes(old)
            return self._each_tensor(old, lambda part, path: self._run(part, function, name, path))
        new = self._run(old, function, name, "")
        if isinstance(old, Tensor) and isinstance(new, int | float):
            return torch.full_like(old, new)
        return self.fitted(old, new)

    def by_constant(self, old: Any, constant: Any) -> Any:
        """`old` with the constant in its place, or at the index, expanded where it broadcasts."""
        self.require_shapes(old)
        if isinstance(old, Tensor) or self.index is not None:
            constant = _as_tensor_or_number(constant)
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

    def by_recorded(self, old: Any, recorded: Any) -> Any:
        """`old` with a capture's tensors in place of its own. All else stays, such as a cache."""
        if self.index is None and not leaves(old):
            return self.fitted(old, map_leaves(lambda tensor: tensor.clone(), recorded))
        self.require_shapes([old, recorded])
        given, own = dict(leaves(recorded)), dict(leaves(old))

        def part_of(part: Tensor, path: str) -> Tensor:
            tensor, like = self._leaf(given, path), own[path]
            if self.index is None:
                return tensor
            # An index that counts from the front would pick another dimension of a reduced value.
            if tensor.dim() != like.dim() and not (self.index and self.index[0] is ...):
                self.refuse(
                    f"has an index for the shape {tuple(like.shape)}, but the capture holds "
                    f"{tuple(tensor.shape)}. Let keep= keep each dimension, as keepdim=True does, "
                    "or pass the tensor itself as the edit."
                )
            whole = tensor.expand(like.shape) if _broadcasts(tensor, like) else tensor
            return self._indexed(whole, "the capture's")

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
        found = iter(leaves(old))
        if not leaves(old):
            self.refuse(f"has an index, but the value is a {type(old).__name__} with no tensor.")

        def one(tensor: Tensor) -> Tensor:
            part = tensor if self.index is None else self._indexed(tensor, "the")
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
            whole[_index_for(whole, self.index)] = (
                new.to(whole.device, whole.dtype) if isinstance(new, Tensor) else new
            )
            return whole

        return map_leaves(one, old)

    def _indexed(self, tensor: Tensor, whose: str) -> Tensor:
        assert self.index is not None
        problem = _index_problem(self.index, tensor.shape)
        try:
            part = tensor if problem else tensor[_index_for(tensor, self.index)]
        except IndexError as error:
            problem = str(error)
        if problem:
            shape = tuple(tensor.shape)
            self.refuse(f"has an index that does not fit {whose} shape {shape}: {problem}")
        return part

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
            self.refuse(f"gave {_shapes(new)}, but it must keep the shape, {_shapes(old)}.")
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


def _index_problem(index: tuple[Any, ...], shape: torch.Size) -> str | None:
    """What is wrong with the plain numbers in an index. On a device, torch would crash."""
    if any([isinstance(part, Tensor | bool) for part in index]):  # noqa: C419
        return None
    used = [part for part in index if part is not None]
    sized = [part for part in used if part is not ...]
    if len(sized) > len(shape):
        return f"it has {len(sized)} dimensions."
    dim = 0
    for part in used:
        for number in part if isinstance(part, list | tuple) else [part]:
            if type(number) is int and not -shape[dim] <= number < shape[dim]:
                return f"{number} is out of range for dimension {dim}."
        dim += len(shape) - len(sized) if part is ... else 1
    return None


def _shapes(value: Any) -> object:
    return map_leaves(lambda tensor: tuple(tensor.shape), value)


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
