"""Recognising the attention of one call, and handing its parts to the tools.

An attention that is written out is three operations, with anything elementwise between them:

    product = query @ key.mT                 # or bmm, baddbmm, einsum
    probs = softmax(product * scale + mask)  # over the last dimension, of four
    heads = dropout(probs) @ value

Shapes alone could mislead, so we follow which tensors were computed from the product, and then from
the probabilities. `query` and `key` must be handed over before there is a softmax to confirm them.
So the first product is taken, and the call fails if that turns out to be wrong.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hookkit._inside import fused
from hookkit._inside.fused import AS_IT_IS, Form
from hookkit._inside.names import parameters_of
from hookkit._inside.requests import Source
from hookkit._types import ATTENTION_PARTS

if TYPE_CHECKING:
    from hookkit._inside.operations import FollowedCall

_OPERANDS = {
    "matmul": ["input", "other"],
    "bmm": ["input", "mat2"],
    "baddbmm": ["batch1", "batch2"],
    "einsum": ["1", "2"],
}
_RESHAPES = "reshape", "view"
STEPS = {*_OPERANDS, *_RESHAPES, "softmax", "scaled_dot_product_attention"}
"""The operations that `step` wants to run."""

# After one of these, the dimensions may no longer mean what they did, though their sizes do.
_REORDERINGS = {"transpose", "permute", "mT", "mH", "T", "t", "swapaxes", "swapdims", "movedim"}

_PROBS = -1


class _Product(NamedTuple):
    """A product of two batches of matrices, with a letter for each dimension, as in `einsum`."""

    operands: tuple[str, str]
    result: str


class Attention:
    merged_heads: int | None = None
    """The number of heads, if it is known that they share a dimension with the batch."""

    def __init__(self, call: FollowedCall) -> None:
        self.call = call
        self.is_under_way = False
        self._derived: dict[int, tuple[weakref.ref[Tensor], frozenset[int]]] = {}
        """For tensors by id, the products that each was computed from, or `_PROBS`."""
        self._products: list[torch.Size] = []
        self._size: torch.Size | None = None
        """Of the probabilities, in four dimensions."""
        self._attentions = 0
        self._found: dict[str, tuple[Source, Sequence[int]]] = {}
        self._unconfirmed: dict[str, tuple[Source, Sequence[int]]] = {}
        self._doubt = "no softmax was taken of a product of queries and keys"
        self.folded_queries: list[weakref.ref[Tensor]] = []

    # --- Handing parts over -------------------------------------------------------------------

    def wants(self, part: str) -> bool:
        return bool(self.call.requests_at(f"attention.{part}"))

    def is_live(self, part: str) -> bool:
        """Whether what the tools give back matters."""
        return self.call.has_effect(f"attention.{part}", "graph", "edit")

    def is_edited(self, part: str) -> bool:
        return self.call.has_effect(f"attention.{part}", "edit")

    def offer(self, part: str, tensor: Tensor, form: Form = AS_IT_IS) -> Tensor:
        if not self.wants(part):
            return tensor
        if self.is_live(part):
            return form.restore(self.call.visit(f"attention.{part}", "output", form.show(tensor)))
        with torch.no_grad():  # so that nothing is saved, which a recomputation would not repeat
            self.call.visit(f"attention.{part}", "output", form.show(tensor))
        return tensor

    def found(self, part: str, source: Source, shape: Sequence[int]) -> None:
        self._found[part] = source, shape

    def parts_found(self) -> list[str]:
        return [
            f"attention.{part}"
            for part in ATTENTION_PARTS
            if part in self._found and self._attentions == 1
        ]

    def begin(self) -> bool:
        """An attention has been recognised. False if it is not the only one."""
        self._attentions += 1
        if self._attentions > 1:
            self._doubt = "it attends more than once in a call"
            self._fail_if_wanted()
        return self._attentions == 1

    def refuse(self, reason: str) -> None:
        self._doubt = reason

    def end(self) -> None:
        self._derived.clear()
        self._fail_if_wanted()
        for point in self.parts_found():
            self.call.report_part(point, *self._found[point.partition(".")[2]])

    def _fail_if_wanted(self) -> None:
        for part in ATTENTION_PARTS:
            if self.wants(part) and f"attention.{part}" not in self.parts_found():
                reason = f": hookkit cannot recognise it for certain, since {self._doubt}"
                raise self.call.missing(f"attention.{part}", reason)

    # --- Following the operations -------------------------------------------------------------

    def pass_on(self, name: str, arguments: Sequence[Any], result: Any) -> None:
        """Note that `result` was computed from `arguments`."""
        result = arguments[0] if name == "setitem" else result
        if isinstance(result, Tensor) and name not in _REORDERINGS and name not in _OPERANDS:
            sources = frozenset().union(*map(self._sources_of, arguments))
            if sources and name != "softmax":
                self._mark(result, sources | self._sources_of(result))

    def _sources_of(self, value: object) -> frozenset[int]:
        reference, sources = self._derived.get(id(value), (None, frozenset()))
        return sources if reference is not None and reference() is value else frozenset()

    def _mark(self, tensor: Tensor, sources: frozenset[int]) -> None:
        self._derived[id(tensor)], self.is_under_way = (weakref.ref(tensor), sources), True

    def step(self, name: str, func: Any, source: Source, /, *args: Any, **kwargs: Any) -> Any:
        """Run one of `STEPS`."""
        if name in _RESHAPES:
            result = func(*args, **kwargs)
            if args and fused.folds_heads(args[0], result):
                self.folded_queries.append(weakref.ref(result))
            return result
        if name == "einsum" and len(args) == 2 and isinstance(args[1], list | tuple):
            args = args[0], *args[1]
        names = (
            [*map(str, range(len(args)))]
            if name == "einsum"
            else parameters_of(func, len(args)).positional
        )
        named = dict(zip(names, args, strict=True)) | kwargs

        def run() -> Any:
            rest = dict(named)
            return func(*[rest.pop(each) for each in names], **rest)

        if name == "scaled_dot_product_attention":
            return fused.run(self, source, func, named) if self.begin() else run()
        if name == "softmax":
            return self._softmax(source, named, run)
        keys = _operand_names(name, func, named)
        product = keys and _as_product(name, named, *(named[key] for key in keys))
        if not keys or not product:
            return run()
        if any(_PROBS in self._sources_of(named[key]) for key in keys):
            return self._weigh_values(source, named, keys, product, run)
        return self._score(source, named, keys, product, run)

    def _score(
        self, source: Source, named: dict[str, Any], keys: list[str], product: _Product, run: Any
    ) -> Tensor:
        *batch, query, key = list(product.result)
        [inner] = set(product.operands[0]) - set(product.result)
        sizes = _sizes(product, named, keys)
        lead = self._leading_sizes([sizes[letter] for letter in batch])
        is_plain = all(letter in each for letter in batch for each in product.operands)
        if not self._products and not self._attentions and lead is not None and is_plain:
            for part, position in ("query", query), ("key", key):
                at = int(position in product.operands[1])
                form = _form(product.operands[at], [*batch, position, inner], lead)
                self._unconfirmed[part] = source, (*lead, sizes[position], sizes[inner])
                named[keys[at]] = self.offer(part, named[keys[at]], form)
        result: Tensor = run()
        added = self._sources_of(named.get("input")) if keys[0] == "batch1" else frozenset()
        self._mark(result, added | {len(self._products)})
        self._products.append(result.shape)
        return result

    def _softmax(self, source: Source, named: dict[str, Any], run: Callable[[], Tensor]) -> Tensor:
        key = next(iter(named)) if "input" not in named else "input"
        scores = named[key]
        sources = self._sources_of(scores) - {_PROBS}
        dim = named.get("dim", named.get("1"))
        fits = [
            number
            for number in sources
            if self._products[number][-2:] == scores.shape[-2:]
            and self._products[number].numel() == scores.numel()
        ]
        if not fits or dim not in (-1, scores.dim() - 1):  # such as a router's
            return run()
        lead = self._leading_sizes(scores.shape[:-2])
        if not self.begin() or lead is None:
            if lead is None:
                self.refuse(f"its scores have shape {tuple(scores.shape)}, not (batch, heads, ...)")
            return run()
        if sources == {0}:
            self._found |= self._unconfirmed
        self.refuse("its scores do not come from one product of 4-D queries and keys alone")
        self._size = torch.Size((*lead, *scores.shape[-2:]))
        form = _form("bhqk"[-scores.dim() :], "bhqk"[-scores.dim() :], lead)
        self.found("scores", source, self._size)
        self.found("probs", source, self._size)
        named[key] = self.offer("scores", scores, form)
        probs = self.offer("probs", run(), form)
        self._derived.clear()
        self._mark(probs, frozenset({_PROBS}))
        if "query" in self._found:
            self.refuse("its probabilities are not multiplied with values in one product")
        return probs

    def _weigh_values(
        self, source: Source, named: dict[str, Any], keys: list[str], product: _Product, run: Any
    ) -> Tensor:
        size = self._size
        assert size is not None
        at = int(_PROBS not in self._sources_of(named[keys[0]]))
        probs, values = named[keys[at]], keys[1 - at]
        *batch, query, key = list(product.operands[at])
        inner = [
            letter for letter in product.operands[1 - at] if letter not in product.operands[at]
        ]
        is_whole = probs.shape[-2:] == size[-2:] and probs.numel() == size.numel()
        if "heads" in self._found:  # as with relative positions that are added to the values
            del self._found["heads"], self._found["value"]
            self._derived.clear()
        elif (
            is_whole
            and query in product.result
            and query not in product.operands[1 - at]
            and key not in product.result
            and (len(batch) == 1 or probs.shape == size)
        ):
            depth = _sizes(product, named, keys)[inner[0]]
            self.found("value", source, (*size[:2], size[3], depth))
            self.found("heads", source, (*size[:3], depth))
            form = _form(product.operands[1 - at], [*batch, key, *inner], size[:2])
            named[values] = self.offer("value", named[values], form)
            return self.offer(
                "heads", run(), _form(product.result, [*batch, query, *inner], size[:2])
            )
        result: Tensor = run()
        return result

    def _leading_sizes(self, sizes: Sequence[int]) -> tuple[int, int] | None:
        """The sizes of the batch and of the heads, if they can be told."""
        if len(sizes) == 2:
            return sizes[0], sizes[1]
        if len(sizes) == 1 and self.merged_heads:
            return sizes[0] // self.merged_heads, self.merged_heads
        return None


def _operand_names(name: str, func: Any, named: dict[str, Any]) -> list[str] | None:
    if name == "einsum" and not (len(named) == 3 and isinstance(named["0"], str)):
        return None
    known = _OPERANDS[name][:: -1 if getattr(func, "__name__", "") == "__rmatmul__" else 1]
    return known if all(key in named for key in known) else None


def _as_product(name: str, named: dict[str, Any], left: Any, right: Any) -> _Product | None:
    """`None` unless both operands have the same one or two leading dimensions, and two more."""
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        return None
    if left.dim() != right.dim() or left.dim() not in (3, 4):
        return None
    batch = "AB"[: left.dim() - 2]
    equation = named["0"].replace(" ", "") if name == "einsum" else "...ij,...jk->...ik"
    operands, arrow, result = equation.replace("...", batch).partition("->")
    first, _, second = operands.partition(",")
    lists = first, second, result
    is_regular = arrow and all(len(set(each)) == len(each) == left.dim() for each in lists)
    shared = set(first) & set(second)
    if not is_regular or len(shared) != left.dim() - 1 or len(shared - set(result)) != 1:
        return None
    return _Product((first, second), result)


def _sizes(product: _Product, named: dict[str, Any], keys: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for letters, key in zip(product.operands, keys, strict=True):
        for letter, size in zip(letters, named[key].shape, strict=True):
            sizes[letter] = size if sizes.get(letter, 1) == 1 else sizes[letter]
    return sizes


def _form(letters: str, wanted: Sequence[str], lead: Sequence[int]) -> Form:
    """Orders the dimensions as `wanted`, and splits or broadcasts the leading ones to `lead`."""
    order = [letters.index(letter) for letter in wanted]
    back = [order.index(at) for at in range(len(order))]

    def show(tensor: Tensor) -> Tensor:
        tensor = tensor if order == sorted(order) else tensor.permute(order)
        if len(order) == 3:
            return torch.unflatten(tensor, 0, tuple(lead))
        return tensor if tensor.shape[:2] == tuple(lead) else tensor.expand(*lead, -1, -1)

    def restore(tensor: Tensor) -> Tensor:
        tensor = tensor.flatten(0, 1) if len(order) == 3 else tensor
        return tensor if order == sorted(order) else tensor.permute(back)

    return Form(show, restore)
