"""An attention that is written out: three operations, with anything elementwise between them.

    product = query @ key.mT                 # or bmm, baddbmm, einsum
    probs = softmax(product * scale + mask)  # over the last dimension
    heads = dropout(probs) @ value

Shapes alone could mislead, so we follow which tensors were computed from a product, and then from
the probabilities. `query` and `key` must be handed over before there is a softmax to confirm them.
So the Nth product is taken for the Nth attention's, and the call fails if that proves wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from string import ascii_letters
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookkit._context.origins import Source
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._torch.tensors import example_shape, example_strides, is_fake, owner_of
from hookkit._types import ATTENTION_PARTS
from hookkit.tools._inside.attention.forms import (
    PROJECTIONS,
    Fold,
    Folds,
    Form,
    Windows,
    with_values,
)
from hookkit.tools._inside.attention.parts import Attentions, Parts
from hookkit.tools._inside.attention.products import OPERANDS, Product, factors_of, form_for
from hookkit.tools._inside.attention.splits import REORDERINGS, RESHAPES, SELECTIONS
from hookkit.tools._inside.notes import TensorNotes

_CASTS = {"to", "float", "double", "type", "type_as", "contiguous", "clone"}
_KEEP_PROBS = {
    *(_CASTS | REORDERINGS | RESHAPES | SELECTIONS),
    *("half", "bfloat16", "detach", "expand", "dropout"),
}


class Operation(NamedTuple):
    """An operation that is about to run. Changing `named` first replaces an argument."""

    name: str
    func: Any
    source: Source
    named: dict[str, Any]
    positional: Sequence[str]

    def run(self) -> Tensor:
        rest = dict(self.named)
        result: Tensor = self.func(*[rest.pop(each) for each in self.positional], **rest)
        return result


@dataclass(eq=False)
class _Scores:
    """A product that a softmax may yet show to be one of queries and keys."""

    shape: Sequence[int] = ()
    is_plain: bool = False
    """Whether its last two dimensions are one factor's positions and the other's."""
    is_grouped: bool = False
    """Whether it is `(batch, groups, heads of a group, queries, keys)`."""
    fold: Fold | Windows | None = None
    is_relative: bool = False
    """Whether it was taken for a term of relative positions, and so passed over."""
    offered: Parts | None = None
    """The attention under whose number its factors were handed over."""


@dataclass(eq=False)
class _Probs:
    """The result of a softmax over a `_Scores`."""

    parts: Parts
    shape: Sequence[int] = ()
    """The shape that the model has, without sinks. It is empty if they were not recognised."""
    shown: Sequence[int] = ()
    """The shape that the tools get: `(batch, heads, queries, keys)`."""
    fold: Fold | Windows | None = None
    products: int = 0
    """How many matrix products have had them as a factor."""


@dataclass(frozen=True)
class _Lineage:
    """The scores and probabilities that one tensor was computed from.

    In `(q @ k.mT) * scale + mask`, all three results have the product in `straight`. After a
    transpose it is in `rearranged`, since the last dimension may then not be the keys.
    """

    straight: frozenset[_Scores | _Probs] = field(default_factory=frozenset)
    rearranged: frozenset[_Scores | _Probs] = field(default_factory=frozenset)
    """Those that have had their dimensions reordered or mixed on the way."""
    transposed: frozenset[_Scores | _Probs] = field(default_factory=frozenset)
    """Those of `rearranged` that have only had their last two dimensions swapped."""
    is_changed: bool = False
    """Whether probabilities have been given other values, by anything but dropout."""
    keys: slice | None = None
    """Where the keys' columns are, once sinks have been put beside them."""
    shift: Tensor | None = None
    """What has since been subtracted from each row, to keep the softmax from overflowing."""


_NO_LINEAGE = _Lineage()


class WrittenOut:
    """Recognises written-out attentions, from each product and softmax of a call as it runs."""

    def __init__(self, attentions: Attentions, folds: Folds) -> None:
        self._attentions, self._folds = attentions, folds
        self.lineages: TensorNotes[_Lineage] = TensorNotes()
        self._next_number = 0
        self._biased: TensorNotes[bool] = TensorNotes()
        """Sums with a parameter, as the queries are in the relative attention of Transformer-XL."""
        self.has_product = False

    def is_under_way(self) -> bool:
        return self.lineages.any_alive()

    def is_scores_or_probs(self, value: Any) -> bool:
        lineage = self._lineage(value)
        sources = lineage.straight | lineage.rearranged
        return any(math.prod(each.shape) == value.numel() for each in sources)

    def copy(self, old: Tensor, new: Tensor) -> None:
        self.lineages.copy(old, new)
        self._biased.copy(old, new)

    def _lineage(self, value: object) -> _Lineage:
        return self.lineages.get(value) or _NO_LINEAGE

    # --- Between the three operations ---------------------------------------------------------

    def notice(self, name: str, arguments: Sequence[Any], result: Tensor) -> None:
        """Give `result` the lineages of the operation's `arguments`, which is a flat list."""
        lineages = [*filter(None, map(self.lineages.get, arguments))] if self.lineages else []
        if not lineages or not result.is_floating_point():
            return
        straight = frozenset().union(*(lineage.straight for lineage in lineages))
        rearranged = frozenset().union(*(lineage.rearranged for lineage in lineages))
        transposed = frozenset().union(*(lineage.transposed for lineage in lineages))
        if name in _KEEP_PROBS:
            is_changed = any(lineage.is_changed for lineage in lineages)
        else:
            owners = [each.parts for each in straight | rearranged if isinstance(each, _Probs)]
            is_changed = bool(owners) and not self._keeps_probs(owners, arguments, result)
        if name in REORDERINGS or name in OPERANDS or name in PROJECTIONS:
            is_swap = name in REORDERINGS and _is_transpose(result, arguments[0])
            transposed = straight if is_swap else frozenset()
            straight, rearranged = frozenset(), straight | rearranged
        keys, shift = lineages[0].keys, lineages[0].shift if name in _CASTS else None
        if name in ("cat", "pad") and len(lineages) == 1:
            keys = self._columns_in(result, name, arguments)
        elif name == "sub" and keys and getattr(arguments[1], "shape", ())[-1:] == (1,):
            shift = arguments[1]
        self.lineages[result] = _Lineage(straight, rearranged, transposed, is_changed, keys, shift)

    def _keeps_probs(self, owners: list[Parts], arguments: Sequence[Any], result: Tensor) -> bool:
        """Whether `result` is known to equal the probabilities among an operation's arguments.

        Many models apply a second mask, or a gate of ones, so only the numbers tell. Reading them
        makes a device wait, and is left out where no tool needs the answer.
        """
        is_needed = any(parts.wants(part) for parts in owners for part in _AFTER_SOFTMAX)
        if not (is_needed or self._attentions.requested.listeners):
            return False
        for old in filter(self.lineages.get, arguments):
            if (
                old is not result
                and old.shape == result.shape
                and not self._lineage(old).is_changed
            ):
                if old.is_meta or is_fake(old):
                    return False
                with outside_dispatch_modes():
                    old, new = (each.detach().to(result).nan_to_num() for each in (old, result))
                    return torch.allclose(old, new, rtol=4 * torch.finfo(result.dtype).eps)
        return False

    def notice_sum(self, arguments: Sequence[Any], result: Any) -> None:
        """Note whether a sum adds a parameter, which marks the queries of relative attention."""
        if isinstance(result, Tensor) and result.dim() == 4:
            tensors = (each for each in arguments if isinstance(each, Tensor))
            self._biased[result] = any(isinstance(owner_of(t), nn.Parameter) for t in tensors)

    def _columns_in(self, result: Tensor, name: str, arguments: Sequence[Any]) -> slice | None:
        """The columns of `result` that hold the scores, after `cat` or `pad` has added sinks."""
        at = next(at for at, each in enumerate(arguments) if self.lineages.get(each))
        shape = arguments[at].shape
        if shape[:-1] != result.shape[:-1] or self._lineage(arguments[at]).keys:
            return None
        if name == "pad":
            start = next(each for each in arguments if isinstance(each, int))
        else:
            start = sum(each.shape[-1] for each in arguments[:at] if isinstance(each, Tensor))
        return slice(start, start + shape[-1]) if start >= 0 else None

    # --- The two products ---------------------------------------------------------------------

    def multiply(self, operation: Operation) -> Tensor:
        """Run a matrix product. It weighs values if a factor comes from a softmax, or may score."""
        named = operation.named
        if (keys := factors_of(operation.name, operation.func, named)) is None:
            self.notice(operation.name, [*named.values()], result := operation.run())
            return result
        left, right = (named[key] for key in keys)
        product = Product.read(named["0"] if operation.name == "einsum" else None, left, right)
        for at, lineage in enumerate(map(self._lineage, (left, right))):
            weights = [s for s in lineage.straight | lineage.rearranged if isinstance(s, _Probs)]
            if weights:
                return self._weigh_values(operation, keys, product, at, weights)
        return self._score(operation, keys, product)

    def _score(self, operation: Operation, keys: list[str], product: Product | None) -> Tensor:
        """Run what may be `query @ key.mT`, and offer its factors if their layout is clear.

        `keys` are the names of the two factors in `operation.named`.
        """
        scores, named = _Scores(), operation.named
        if product is not None and (at := _side_of_queries(product)) is not None:
            *batch, query, key = [*product.result]
            sizes = [product.sizes[letter] for letter in batch]
            scores.is_plain = True
            scores.is_grouped = len(batch) == 3 and product.is_shared_over(1 - at, batch[2])
            scores.fold = fold = self._fold_of(product, at, [named[each] for each in keys])
            lead = _batch_and_heads(sizes, fold, scores.is_grouped)
            # A Conformer first multiplies its queries with all 2n - 1 relative positions.
            is_relative = product.sizes[key] == 2 * product.sizes[query] - 1 > 1
            scores.is_relative = is_relative and bool(self._biased.get(named[keys[at]]))
            if lead is not None and not scores.is_relative:
                number = max(self._next_number, len(self._attentions))
                self._next_number = number + 1
                scores.offered = parts = Parts(self._attentions.requested, number)
                factors = []
                for part, side, letter in ("query", at, query), ("key", 1 - at, key):
                    shape = *lead, product.sizes[letter], product.sizes[product.inner]
                    parts.found[part] = operation.source, shape
                    form = product.form(side, [*batch, letter, product.inner], fold)
                    factors.append(_Factor(part, keys[side], form))
                form = product.form(None, product.result, fold)
                result = _multiply(operation, parts, factors, form, lambda q, k: q @ k.mT)
        if scores.offered is None:
            result = operation.run()
        if isinstance(scores.fold, Fold):
            self._folds.keep(result, scores.fold)
        scores.shape, self.has_product = result.shape, True
        bias = self._lineage(named.get("input")) if operation.name == "baddbmm" else _NO_LINEAGE
        self.lineages[result] = _Lineage(bias.straight | {scores}, bias.rearranged)
        return result

    def _fold_of(self, product: Product, at: int, factors: list[Tensor]) -> Fold | Windows | None:
        """How a product holds its heads, if not plainly. Factor number `at` has the queries."""
        batch, sizes = product.result[:-2], [product.sizes[letter] for letter in product.result]
        if len(batch) == 1:
            return self._folds.of(sizes, *factors)
        described = [
            (factors[side], [*map(letters.index, batch)], letters.index(product.inner))
            for side in (at, 1 - at)
            if {*batch} <= {*(letters := product.factors[side])}
        ]
        return self._folds.windows(sizes, *described)

    def _weigh_values(
        self,
        operation: Operation,
        keys: list[str],
        product: Product | None,
        at: int,
        weights: list[_Probs],
    ) -> Tensor:
        """Run what may be `probs @ value`, and offer `value` and `heads` if it certainly is.

        Factor number `at` was computed from the probabilities in `weights`.
        """
        probs, given = weights[0], operation.named[keys[at]]
        for each in weights:
            each.products += 1
            if len(weights) > 1 and each.shape:
                each.parts.doubt(
                    _AFTER_SOFTMAX, "its probabilities are mixed with another attention's"
                )
            elif each.products > 1 and each.shape:  # as with relative positions among the values
                each.parts.doubt(_AFTER_SOFTMAX, "its probabilities enter more than one product")
        lineage = self._lineage(given)
        if product is None or len(weights) > 1 or probs.products > 1 or not probs.shape:
            return operation.run()
        if lineage.is_changed:
            probs.parts.doubt(_AFTER_SOFTMAX, _CHANGED)
            return operation.run()
        (*batch, query, key), shape = [*product.factors[at]], tuple(given.shape)
        if probs in lineage.transposed:  # as in `value.mT @ probs.mT`
            query, key, shape = key, query, (*shape[:-2], shape[-1], shape[-2])
        depth = [letter for letter in product.result if product.only_in(letter) == 1 - at]
        is_whole = probs in lineage.straight ^ lineage.transposed and _fits(probs.shape, shape)
        is_known = shape == probs.shape or (
            not isinstance(probs.fold, Windows) and (len(batch) == 1 or shape == probs.shown)
        )
        is_over_keys = key == product.inner and product.only_in(query) == at and len(depth) == 1
        if not (is_whole and is_known and is_over_keys):
            return operation.run()
        parts, (samples, heads, queries, positions) = probs.parts, probs.shown
        fold = probs.fold or self._folds.of(shape, given) or Fold(samples, heads)
        size = product.sizes[depth[0]]
        parts.found["value"] = operation.source, (samples, heads, positions, size)
        parts.found["heads"] = operation.source, (samples, heads, queries, size)
        factors = [
            _Factor(None, keys[at], product.form(at, [*batch, query, key], fold)),
            _Factor("value", keys[1 - at], product.form(1 - at, [*batch, key, *depth], fold)),
        ]
        form = product.form(None, [*batch, query, *depth], fold)
        return parts.offer("heads", _multiply(operation, parts, factors, form, torch.matmul), form)

    # --- The softmax --------------------------------------------------------------------------

    def softmax(self, operation: Operation) -> Tensor:
        """Run a softmax. If it is over a product, begin an attention and offer scores and probs."""
        named = operation.named
        key = "input" if "input" in named else next(iter(named))
        given, lineage = named[key], self._lineage(named[key])
        products = [s for s in lineage.straight | lineage.rearranged if isinstance(s, _Scores)]
        if not products:
            return operation.run()
        keys = lineage.keys or slice(0, given.shape[-1] if given.dim() else 0)
        shape = *given.shape[:-1], keys.stop - keys.start
        if given.dim() < 4 and math.prod(shape) not in [math.prod(s.shape) for s in products]:
            return operation.run()  # such as a router's, further on

        # An attention that cannot be taken apart still gets a number. Otherwise `attention.probs`
        # would silently mean another one of the call.
        probs = _Probs(parts := self._attentions.begin())
        fitting = [s for s in products if s in lineage.straight and _fits(s.shape, shape)]
        fitting = [each for each in fitting if each.is_plain]
        is_last = named.get("dim", named.get("1")) in (-1, given.dim() - 1)
        # The product knows best: a bias may have come through reshapes that only look like folds.
        fold = next((each.fold for each in fitting if each.fold and each.shape == shape), None)
        fold = fold or (self._folds.of(shape, given) if len(shape) == 3 else None)
        is_grouped = any(each.is_grouped and each.shape == shape for each in fitting)
        lead = _batch_and_heads(shape[:-2], fold, is_grouped)
        if not (fitting and is_last):
            parts.doubt(ATTENTION_PARTS, _NOT_OVER_KEYS)
            result = operation.run()
        elif lead is None:
            reason = f"its scores have shape {shape}, and no reshape before them shows "
            parts.doubt(ATTENTION_PARTS, reason + "a number of heads")
            result = operation.run()
        else:
            probs.shape, probs.shown, probs.fold = shape, (*lead, *shape[-2:]), fold
            _confirm(parts, fitting)
            parts.doubt(
                _AFTER_SOFTMAX, "its probabilities are not multiplied with values in one product"
            )
            parts.found["scores"] = parts.found["probs"] = operation.source, probs.shown
            letters = ascii_letters[: len(shape)]
            form = form_for(letters, letters, shape, fold, is_shared=False)
            named[key] = parts.offer(
                "scores", given, _without_sinks(form, given, keys, lineage.shift)
            )
            result = operation.run()
            result = parts.offer("probs", result, _without_sinks(form, result, keys, None))
        self.lineages[result] = _Lineage(frozenset({probs}))
        self._folds.copy(given, result)
        return result


_AFTER_SOFTMAX = "value", "heads"
_NOT_OVER_KEYS = (
    "no softmax is taken along the keys of one product of queries and keys: the product is first "
    "rearranged, mixed across heads or joined to others, or the softmax runs along another "
    "dimension"
)
_CHANGED = (
    "its probabilities are changed before they meet the values, as by a gate or a mix with other "
    "weights, so that probs @ value would not be heads"
)


def _is_transpose(result: Tensor, given: Tensor) -> bool:
    """Whether a reordering has swapped the last two dimensions, and no others."""
    old, new = (
        [*zip(example_shape(each), example_strides(each), strict=True)] for each in (given, result)
    )
    return new == old[:-2] + old[:-3:-1]


def _confirm(parts: Parts, products: list[_Scores]) -> None:
    """Accept the query and key that were handed over early, if they were this attention's."""
    offered = products[0].offered
    if len(products) > 1:
        parts.doubt(("query", "key"), "its scores add up more than one product of the same shape")
    elif products[0].is_relative:
        parts.doubt(("query", "key"), "their product has the shape of one with relative positions")
    elif offered is None:
        parts.doubt(("query", "key"), "no reshape before their product shows a number of heads")
    elif offered.number != parts.number:
        reason = "it has more than one product that could be theirs, until the softmax shows which"
        parts.doubt(("query", "key"), reason)
    else:
        parts.found |= offered.found
        parts.dtypes |= offered.dtypes


def _side_of_queries(product: Product) -> int | None:
    """Which factor holds the queries, if the result has the form `(batch..., queries, keys)`."""
    if len(product.result) < 3:
        return None
    *batch, query, key = [*product.result]
    at = product.only_in(query)
    if at is None or product.only_in(key) != 1 - at:
        return None
    # Heads may share their keys. If the samples did too, it would be a projection.
    return (
        at if {*batch} <= {*product.factors[at]} and batch[0] in product.factors[1 - at] else None
    )


def _batch_and_heads(
    sizes: Sequence[int], fold: Fold | Windows | None, is_grouped: bool
) -> tuple[int, int] | None:
    """The numbers of samples and heads, from the `sizes` before queries and keys, if they tell."""
    if fold is not None:
        return fold.batch, fold.heads
    return (sizes[0], math.prod(sizes[1:])) if len(sizes) == 2 or is_grouped else None


def _fits(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes differ at most in how their leading dimensions are split."""
    return tuple(one[-2:]) == tuple(other[-2:]) and math.prod(one) == math.prod(other)


def _without_sinks(form: Form, whole: Tensor, keys: slice, shift: Tensor | None) -> Form:
    """A form that shows only the columns `keys` of `whole`, and puts the sinks back after.

    If the model has subtracted `shift` from each row, the tools get the scores from before that.
    """
    if keys == slice(0, whole.shape[-1]):
        return form

    def columns() -> Tensor:
        return whole[..., keys] if shift is None else whole[..., keys] + shift

    def restore(shown: Tensor) -> Tensor:
        new = form.restore(shown)
        if shift is not None:
            new = with_values(new - shift, whole[..., keys], new != columns())
        return torch.cat([whole[..., : keys.start], new, whole[..., keys.stop :]], -1)

    return Form(lambda _: form.show(columns()), restore)


class _Factor(NamedTuple):
    """One factor of a product, and the part that it is offered as, if any."""

    part: str | None
    key: str
    """Its name in `Operation.named`."""
    form: Form


def _multiply(
    operation: Operation,
    parts: Parts,
    factors: list[_Factor],
    form: Form,
    by_heads: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Offer the factors, and run the product on what the tools give back.

    `by_heads` computes the same product in the tools' layout, and `form` is that of the result.
    """
    named, apart = operation.named, {}
    for part, key, own_form in factors:
        new = named[key] if part is None else parts.offer(part, named[key], own_form)
        if own_form.is_shared and new is not named[key]:
            apart[key] = new
        else:
            named[key] = new
    exact = operation.run()
    if not apart:
        return exact
    # Each head now has its own copy of what they shared, which the model's product cannot take.
    with outside_dispatch_modes():
        old = {key: own_form.show(named[key]) for _, key, own_form in factors}
        is_changed = torch.stack([(new != old[key]).any() for key, new in apart.items()]).any()
        computed = form.restore(by_heads(*(old | apart).values()))
        return with_values(computed, exact, is_changed)
