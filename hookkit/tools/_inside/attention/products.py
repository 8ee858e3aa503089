"""A product of two batches of matrices, with a letter for each dimension, as in `einsum`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookkit.tools._inside.attention.forms import Fold, Form, Windows, is_dense

OPERANDS = {
    "matmul": ["input", "other"],
    "bmm": ["input", "mat2"],
    "baddbmm": ["batch1", "batch2"],
    "einsum": ["1", "2"],
}
"""For each way to multiply, the parameters that take the two factors."""


def factors_of(name: str, func: Any, named: dict[str, Any]) -> list[str] | None:
    """The keys of the two factors in `named`, unless one is a weight or a single matrix."""
    if name == "einsum" and not (len(named) == 3 and isinstance(named["0"], str)):
        return None
    keys = OPERANDS[name][:: -1 if getattr(func, "__name__", "") == "__rmatmul__" else 1]
    for factor in map(named.get, keys):
        if not isinstance(factor, Tensor) or not is_dense(factor) or factor.dim() < 3:
            return None
        if isinstance(factor, nn.Parameter) and factor.dim() == 3:
            return None
    return keys


class Product(NamedTuple):
    """A product as `einsum` would write it: `bhqd,bhkd->bhqk` has the inner letter `d`."""

    factors: tuple[str, str]
    result: str
    inner: str
    """The letter that is summed over."""
    varying: tuple[set[str], set[str]]
    """For each factor, its letters less those along which it only repeats itself."""
    sizes: dict[str, int]
    """For each letter, after broadcasting."""

    @staticmethod
    def read(equation: str | None, left: Tensor, right: Tensor) -> Product | None:
        """Describe `einsum(equation, left, right)`, or `left @ right` if there is no equation.

        The result is `None` unless exactly one dimension is summed over.
        """
        given, arrow, result = (equation or "...ij,...jk->...ik").replace(" ", "").partition("->")
        first, _, second = given.partition(",")
        batch = "012345"[: max(left.dim() - len(first) + 3, 0)]
        first, second, result = (each.replace("...", batch) for each in (first, second, result))
        summed = {*first, *second} - {*result}
        is_regular = (
            (len({*first}), len({*second}))
            == (left.dim(), right.dim())
            == (len(first), len(second))
            and len(summed) == 1
            and summed <= {*first} & {*second}
            and {*result} <= {*first, *second}
        )
        if not (arrow and is_regular):
            return None
        sizes: dict[str, int] = {}
        for letter, size in zip(first + second, (*left.shape, *right.shape), strict=True):
            sizes[letter] = size if sizes.get(letter, 1) == 1 else sizes[letter]
        varying = _varying(first, left), _varying(second, right)
        return Product((first, second), result, summed.pop(), varying, sizes)

    def only_in(self, letter: str) -> int | None:
        """Which factor has this letter, if just one does."""
        has = [letter in each for each in self.factors]
        return has.index(True) if sum(has) == 1 else None

    def is_shared_over(self, at: int, letter: str) -> bool:
        """Whether a factor is the same for every index of a dimension."""
        return letter not in self.varying[at]

    def form(self, at: int | None, target: Sequence[str], fold: Fold | Windows | None) -> Form:
        """The form of factor number `at`, or of the result for `None`.

        `target` has the tensor's letters in the order in which the tools get them.
        """
        letters = self.result if at is None else self.factors[at]
        is_shared = at is not None and any(
            letter not in letters or (self.is_shared_over(at, letter) and self.sizes[letter] > 1)
            for letter in (target[:-2] if len(target) > 3 or fold else ())
        )
        return form_for(letters, target, [self.sizes[each] for each in target], fold, is_shared)


def _varying(letters: str, tensor: Tensor) -> set[str]:
    dimensions = zip(letters, tensor.shape, tensor.stride(), strict=True)
    return {letter for letter, size, stride in dimensions if size > 1 and stride}


def form_for(
    letters: str,
    target: Sequence[str],
    sizes: Sequence[int],
    fold: Fold | Windows | None,
    is_shared: bool,
) -> Form:
    """The form that reorders `letters` as `target`, and makes the leading ones `(batch, heads)`.

    Before its last two letters, `target` has one of:

        one letter      batch and heads in one, which `fold` splits
        two letters     batch and heads
        three letters   batch, groups and the heads of a group, of which the last two are merged

    If `fold` is `Windows`, it says itself what the leading letters are.
    """
    order = [letters.index(letter) for letter in target if letter in letters]
    is_ordered = order == sorted(order)
    fold = fold if len(target) == 3 or isinstance(fold, Windows) else None

    def show(tensor: Tensor) -> Tensor:
        tensor = tensor if is_ordered else tensor.permute(order)
        if is_shared:
            tensor = tensor[tuple(slice(None) if each in letters else None for each in target)]
            tensor = tensor.expand(*sizes)
        if fold is not None:
            return fold.show(tensor)
        return tensor.flatten(1, 2) if len(target) == 5 else tensor

    def restore(tensor: Tensor) -> Tensor:
        if fold is not None:
            tensor = fold.restore(tensor)
        elif len(target) == 5:
            tensor = torch.unflatten(tensor, 1, tuple(sizes[1:3]))
        return tensor if is_ordered else tensor.permute([*map(order.index, range(len(order)))])

    return Form(show, is_shared=True) if is_shared else Form(show, restore)
