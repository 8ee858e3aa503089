"""`index=`: the part of a value that a tool reads or replaces. Dynamo traces this for edits."""

from __future__ import annotations

import hashlib
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hookkit._errors import HookError, UsageError
from hookkit._text import module_label
from hookkit._torch.dynamo import break_graph
from hookkit._tree.state import is_numpy
from hookkit._tree.walk import join, leaves, map_leaves
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.tokens import Picked, Positions, Tokens, UnknownPositions

Index = tuple[Any, ...]
"""What goes between a tensor's brackets, except that the first item may be a `Tokens`."""


def refuse(message: str) -> NoReturn:
    """Raise a `HookError`. Traced code cannot, so it first breaks the graph to run as Python."""
    if is_dynamo_compiling():
        break_graph(message)
    raise HookError(message)


def checked_index(index: Any) -> Index | None:
    """`index` as a tuple, with tensors for arrays."""
    if index is None:
        return None
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(as_tensor_or_number(part) for part in parts)
    for part in parts[1:] if parts and isinstance(parts[0], Tokens) else parts:
        if not (part is None or part is ... or isinstance(part, _INDICES)):
            raise UsageError(
                f"index={index!r} cannot index a tensor. Give numbers, slices, lists or tensors, "
                "as in index=numpy.s_[:, -1]. A tokens[...] stands for the batch and the "
                "position, and so comes first, as in index=(hookkit.tokens[-1], 9)."
            )
    return tuple([*part] if isinstance(part, range) else part for part in parts)


_INDICES = int, slice, list, tuple, range, Tensor


def as_tensor_or_number(value: Any) -> Any:
    if is_dynamo_compiling() or not is_numpy(value):
        return value
    return torch.tensor(value, device="cpu") if value.ndim else value.item()


def _index_for(tensor: Tensor, index: Index) -> Index:
    """`index`, with its tensors where torch needs them: on the CPU, or beside `tensor`."""
    return tuple(
        [p.to(tensor.device) if isinstance(p, Tensor) and not p.is_cpu else p for p in index]
    )


def tokens_in(index: Index | None) -> Tokens | None:
    return index[0] if index and isinstance(index[0], Tokens) else None


def as_text(index: Index) -> str:
    """A short text that is the same for equal indices, which a capture keeps of its own."""

    def plain(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(*map(plain, (part.start, part.stop, part.step)))
        return part.tolist() if hasattr(part, "tolist") else part

    text = ", ".join(repr(plain(part)) for part in index)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text if len(text) <= 100 else f"{text[:80]}... {digest}"


class Indexer:
    """Applies a tool's index at one path of one call, and refuses one that does not fit."""

    noun = "value"

    def __init__(
        self,
        tool: str,
        module: str,
        at: Path,
        index: Index | None,
        positions: Positions | None = None,
    ) -> None:
        self.tool, self.module, self.at, self.index = tool, module, at, index
        self.tokens, self._positions = tokens_in(index), positions

    def place(self) -> str:
        if is_dynamo_compiling():  # which does not know the module's name
            return repr(self.at.text)
        return f"{self.at.text!r} of {module_label(self.module)!r}"

    def refuse(self, problem: str) -> NoReturn:
        refuse(self._message(problem))

    def _message(self, problem: str) -> str:
        return f"{self.tool}: the {self.noun} of {self.place()} {problem}"

    def require_shapes(self, old: Any) -> None:
        for _, tensor in leaves(old):
            if tensor.is_nested and tensor.layout is torch.strided:
                self.refuse(
                    "needs a shape, which a nested tensor lacks. If a TransformerEncoder made it "
                    "from a padded batch, call torch.backends.mha.set_fastpath_enabled(False)."
                )

    def require_one_meaning(self, old: Any) -> None:
        """Refuse an index that would pick more, or less, than it seems to."""
        assert self.index is not None
        self.require_shapes(old)
        found = leaves(old)
        if any([tensor.shape != found[0][1].shape for _, tensor in found[1:]]):  # noqa: C419
            self.refuse(
                f"has an index, but the tensors there have different shapes, {shapes_in(old)}, and "
                f"it would pick something else in each. Name one: "
                f"at={join(self.at.text, found[0][0])!r}."
            )
        if found and not self.tokens and self._has_emptying_slice(found[0][1]):
            self.refuse(
                f"has a slice that picks nothing from the shape {tuple(found[0][1].shape)}. With a "
                "cache, each later call of generate holds only its new token. Go by position, "
                "as in index=hookkit.tokens[1:]."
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
        if self.part_of(tensor, "the").numel() > 0:
            return False
        unsliced = tuple([slice(None) if isinstance(part, slice) else part for part in self.index])
        can_pick = [len(range(1)[part]) + len(range(1 << 40)[part]) > 0 for part in slices]
        return all(can_pick) and tensor[_index_for(tensor, unsliced)].numel() > 0

    def part_of(self, tensor: Tensor, whose: str = "the") -> Tensor:
        """The part of `tensor` that the index picks. A message calls it `whose` tensor."""
        assert self.index is not None
        index = self.index
        if self.tokens is not None:
            tensor, index = tensor[self._token_index(tensor)], (slice(None), *index[1:])
            if len(index) == 1:
                return tensor
        problem = _index_problem(index, tensor.shape)
        try:
            part = tensor if problem else tensor[_index_for(tensor, index)]
        except IndexError as error:
            problem = str(error)
        if problem:
            shape = f"{tuple(tensor.shape)}{' of the picked tokens' if self.tokens else ''}"
            self.refuse(f"has an index that does not fit {whose} shape {shape}: {problem}")
        return part

    def put(self, whole: Tensor, part: Any) -> None:
        """Write `part` into `whole`, where `part_of` would read it."""
        assert self.index is not None
        if self.tokens is None:
            whole[_index_for(whole, self.index)] = part
            return
        index = self._token_index(whole)
        if len(self.index) > 1:  # in one step, torch would pair a list of heads with the tokens
            rows = whole[index]
            rows[_index_for(rows, (slice(None), *self.index[1:]))] = part
            part = rows
        whole[index] = part

    def picked(self) -> Picked:
        """The tokens of this call that the index picks."""
        assert self.tokens is not None
        if self._positions is None:
            self.refuse(
                "cannot go by tokens, since no call that was given them is under way. An encoder "
                "of audio or images has none, and needs a plain index. Otherwise give the tool the "
                "whole model, and call that itself, not its .forward or a part of it."
            )
        try:
            return self._positions.picked_by(self.tokens)
        except UnknownPositions as error:
            raise HookError(self._message(f"cannot go by tokens, since {error}")) from None

    def _token_index(self, tensor: Tensor) -> Index:
        """The index that gives a row for each picked token, by where `tensor` has its tokens."""
        picked, shape = self.picked(), tensor.shape
        rows: Any = picked.rows
        columns: Any = picked.columns
        batch, count = picked.shape
        if count == 1 and rows.shape[0] == batch:  # a step of `generate`, where a slice is quicker
            rows, columns = slice(None), 0
        elif not (rows.is_cpu or rows.device == tensor.device):
            rows, columns = rows.to(tensor.device), columns.to(tensor.device)
        if self.at.point.startswith("attention."):
            if (shape[0], shape[2]) == (batch, count):
                return rows, slice(None), columns
        elif len(shape) > 3 and shape[:3] == (batch, count, count) and count > 1:
            self.refuse(
                f"has the shape {tuple(shape)}, in which heads cannot be told from this call's "
                f"{count} tokens. Choose another path, such as attention.query, or a plain index."
            )
        elif shape[:2] == (batch, count):
            return rows, columns
        elif shape[:1] == (batch * count,):  # as a mixture of experts has them
            return (rows if count == 1 else rows * count + columns,)
        problem = (
            f"has the shape {tuple(shape)}, with no place for this call's {batch} by {count} "
            "tokens. It must begin with (batch, position) or with both as one, or be a part of an "
            "attention other than a cached key or value. Choose another path, or a plain index."
        )
        raise HookError(self._message(problem))


def _index_problem(index: Index, shape: torch.Size) -> str | None:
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


def shapes_in(value: Any) -> object:
    return map_leaves(lambda tensor: tuple(tensor.shape), value)
