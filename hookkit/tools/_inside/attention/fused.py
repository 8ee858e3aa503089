"""Taking apart a kernel that never holds the scores or the probabilities.

They are computed beside it, by its formula. The model still gets the kernel's own output, bit for
bit, except in rows that an edit has changed. If a tool needs the gradient of either, or edits one,
the gradient goes through the formula.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._context.origins import Source
from hookkit._torch.operations import (
    flex_scores,
    has_dispatch_modes,
    is_known_mask,
    outside_dispatch_modes,
    plain_mask,
    run_flex_kernel,
    softmax_as_fused,
)
from hookkit._types import ATTENTION_PARTS
from hookkit.tools._inside.attention.forms import Folds, Form, with_values
from hookkit.tools._inside.attention.parts import Parts

_BY_FORMULA = "scores", "probs"
_SCORES_AT_ONCE = 1 << 18
_MOST_STEPS_ON_A_DEVICE = 32  # which would otherwise stand idle while Python starts each step
_IN_ORDER = torch.contiguous_format


def _is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


class Kernel(ABC):
    """One call of a fused attention. A subclass knows its mask, scale and other options."""

    def __init__(self, parts: Parts, query: Tensor, key: Tensor, value: Tensor) -> None:
        self.parts, self.query, self.key, self.value = parts, query, key, value
        self.query_form = self.key_form = Form()
        """The first is also that of the output, and the second that of the values."""
        self.dropout = 0.0
        self._heads = 0

    @abstractmethod
    def call(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Run the kernel as the model asked."""

    @abstractmethod
    def call_by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Run the kernel on tensors in the tools' layout, with keys and values for each head."""

    @abstractmethod
    def scores(self, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
        """The scores by the formula, for a kernel whose arguments are rounded to `dtype`."""

    def probs(self, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
        """The probabilities by the formula, for tools that only watch and want no scores."""
        return softmax_as_fused(self.scores(query, key, dtype))

    def dropped(self, probs: Tensor) -> Tensor:
        """`probs` with the dropout mask that the kernel drew."""
        return probs

    def on_new_scores(self, scores: Tensor, is_changed: Tensor | None) -> None:
        """Update the kernel's other results for the scores that the model goes on with."""
        return

    def take_apart(self, source: Source, *, formula: bool = True, live: bool = True) -> Tensor:
        """Run the kernel, offer its parts, and return the heads that the model goes on with.

        `formula` says whether scores and probabilities can be computed at all. `live` says whether
        the model can go on with those, as an edit or a gradient needs.
        """
        parts = self.parts
        # Under `no_grad`, an exported program would keep an empty region, and then not load.
        with outside_dispatch_modes():
            rows = self.query_form.show(self.query.detach()).shape[:3]
        self._heads = rows[1]
        keys, depth, width = *self.key.shape[-2:], self.value.shape[-1]
        shapes = {"query": (*rows, depth), "key": (*rows[:2], keys, depth)}
        shapes |= {"value": (*rows[:2], keys, width), "heads": (*rows, width)}
        parts.found = {part: (source, shapes.get(part, (*rows, keys))) for part in ATTENTION_PARTS}

        query = parts.offer("query", self.query, self.query_form)
        form = Form(self._per_head, self.key_form.restore)
        key, value = parts.offer("key", self.key, form), parts.offer("value", self.value, form)
        heads = self._run(query, key, value)
        parts.dtypes |= dict.fromkeys(_BY_FORMULA, torch.promote_types(heads.dtype, torch.float32))
        if formula and (parts.wants("scores") or parts.wants("probs")):
            is_live = live and parts.is_live(*_BY_FORMULA)
            with outside_dispatch_modes(), nullcontext() if is_live else torch.no_grad():
                shown = self.query_form.show(query), self._per_head(key), self._per_head(value)
                heads = self._by_formula(*shown, heads, is_live=is_live)
        return parts.offer("heads", heads, self.query_form)

    def _per_head(self, tensor: Tensor) -> Tensor:
        """Keys or values in four dimensions, with those of a group repeated for each head."""
        if self.key_form != Form():  # which is only for keys that no heads share
            return self.key_form.show(tensor)
        copies = self._heads // tensor.shape[1]
        tensor = tensor if copies <= 1 else tensor.repeat_interleave(copies, 1)
        is_one_for_all = tensor.shape[0] == 1 < self.query.shape[0]
        return tensor.expand(self.query.shape[0], -1, -1, -1) if is_one_for_all else tensor

    def _run(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Run the kernel on what the tools gave back, in which groups may have become heads."""
        if key.shape == self.key.shape and value.shape == self.value.shape:
            return self.call(query, key, value)
        # Each head now has keys or values of its own, which may round otherwise than in groups.
        # With dropout the kernel must run just once, or it would draw a second mask.
        exact = None if self.dropout else self.call(query, self.key, self.value)
        with outside_dispatch_modes():
            key, value = self._per_head(key), self._per_head(value)
            heads = self.call_by_heads(self.query_form.show(query), key, value)
            if exact is None:
                return self.query_form.restore(heads)
            pairs = (key, self.key), (value, self.value)
            is_changed = torch.stack([(new != self._per_head(old)).any() for new, old in pairs])
            return with_values(self.query_form.restore(heads), exact, is_changed.any())

    def _by_formula(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Tensor, *, is_live: bool
    ) -> Tensor:
        """Compute and offer scores and probabilities. `heads` is the kernel's own result.

        If they are live, the result has the formula's graph, and its numbers in edited rows.
        """
        parts, device, dtype = self.parts, query.device.type, heads.dtype
        wide = torch.promote_types(dtype, torch.float32)  # as the kernels compute
        with torch.autocast(device, enabled=False) if _is_autocast(query) else nullcontext():
            query, key = query.to(dtype).to(wide), key.to(dtype).to(wide)
            if not (is_live or parts.wants("scores")):
                parts.offer("probs", self.probs(query, key, dtype))
                return heads
            scores = self.scores(query, key, dtype)
            new_scores = parts.offer("scores", scores)
            probs = softmax_as_fused(new_scores)
            new_probs = parts.offer("probs", probs)
            if not is_live:
                return heads
            computed = (self.dropped(new_probs) @ value.to(dtype).to(wide)).to(dtype)
        rows = None
        if parts.is_edited(*_BY_FORMULA):
            rows = ((new_scores != scores) | (new_probs != probs)).any(-1, keepdim=True)
        self.on_new_scores(new_scores, rows)
        restore = self.query_form.restore
        return with_values(restore(computed), heads, None if rows is None else restore(rows))


class ScaledDotProduct(Kernel):
    """A call of `scaled_dot_product_attention`, with its arguments by name in `named`."""

    def __init__(self, parts: Parts, func: Any, named: dict[str, Any]) -> None:
        super().__init__(parts, named["query"], named["key"], named["value"])
        self._func, self._named = func, named
        self.dropout = named.get("dropout_p", 0.0)
        self._random_state: Tensor | None = None
        """The CPU generator's, from just before the kernel drew its dropout mask."""
        self._is_autocast = _is_autocast(self.query)

    def run(self, source: Source, folds: Folds) -> Tensor:
        parts, given = self.parts, (self.query, self.key, self.value)
        if not self._find_forms(folds):
            reason = (
                "its queries, keys and values are not plain (batch, heads, ...) tensors, and no "
                "reshape before them shows where the heads are"
            )
            parts.doubt(ATTENTION_PARTS, reason)
            return self.call(*given)
        mask = self._named.get("attn_mask")
        has_formula = mask is None or is_known_mask(mask, self.query)
        if not has_formula:
            problem = (
                f"gives its fused attention a mask of class {type(mask).__name__}, whose meaning "
                "hookkit does not know, so it has no scores or probabilities. Pass a plain tensor."
            )
            parts.withhold(_BY_FORMULA, problem, "watch", "graph", "edit")
        # On the CPU the kernel calls `dropout` as the formula does. Elsewhere it has its own way,
        # and selective checkpointing may hand it a saved mask, with nothing drawn.
        is_repeatable = not self.dropout or (self.query.is_cpu and not has_dispatch_modes())
        if not is_repeatable:
            problem = (
                "has dropout inside its fused attention, whose mask cannot be drawn again here. An "
                "edit or a gradient of this part needs it. Use eval mode, or eager attention."
            )
            parts.withhold(_BY_FORMULA, problem, "graph", "edit")
        return self.take_apart(source, formula=has_formula, live=is_repeatable)

    def _find_forms(self, folds: Folds) -> bool:
        """Set `query_form` and `key_form`. The result is false if the heads cannot be told."""
        given = query, key, value = self.query, self.key, self.value
        if any(tensor.is_nested or tensor.dim() != query.dim() for tensor in given):
            return False
        if (dims := query.dim()) >= 3 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
            scores = *query.shape[:-1], key.shape[-2]
            factors = [(each, range(dims - 2), dims - 1) for each in given]
            if fold := folds.of(scores, *given) if dims == 3 else folds.windows(scores, *factors):
                self.query_form = self.key_form = Form(fold.show, fold.restore)
                return True
        if folds.in_positions.get(query):
            groups = query.shape[1:3]
            self.query_form = Form(
                lambda t: t.reshape(len(t), -1, 1, t.shape[-1]),
                lambda t: t.reshape(len(t), *groups, t.shape[-1]),
            )
        return query.dim() == 4

    def call(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads: Tensor = self._func(**self._arguments(query, key, value))
        return heads

    def call_by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = {} if self.query_form == Form() else {"attn_mask": self._mask()}
        heads: Tensor = self._func(**self._arguments(query, key, value) | mask)
        return heads

    def _arguments(self, query: Tensor, key: Tensor, value: Tensor) -> dict[str, Any]:
        """The kernel's arguments. It also saves the random state, for `dropped` to draw again."""
        if self.dropout and self.parts.is_live(*_BY_FORMULA):
            self._random_state = torch.get_rng_state()
        return self._named | {"query": query, "key": key, "value": value}

    def dropped(self, probs: Tensor) -> Tensor:
        if self._random_state is None:
            return probs
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            ones = torch.ones_like(self.query_form.restore(probs), memory_format=_IN_ORDER)
            kept = self.query_form.show(nn.functional.dropout(ones, self.dropout))
        return probs * kept

    def _mask(self) -> Tensor | None:
        """The mask, as a plain tensor that broadcasts to the scores in the tools' layout."""
        if (given := self._named.get("attn_mask")) is None:
            return None
        mask = plain_mask(given, self.query.device)
        mask = mask[(None,) * (self.query.dim() - mask.dim())]
        if self.query_form == Form():
            return mask
        return self.query_form.show(mask.expand(*self.query.shape[:-1], -1))

    def scores(self, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
        return self._rows_of_scores(query, key, self._mask(), dtype, 0)

    def probs(self, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
        """Compute a few rows at a time, so that the whole scores are never in memory too."""
        mask, shape = self._mask(), (*query.shape[:-1], key.shape[-2])
        step = max(1, _SCORES_AT_ONCE * shape[2] // max(1, math.prod(shape)))
        if not query.is_cpu:
            step = max(step, math.ceil(shape[2] / _MOST_STEPS_ON_A_DEVICE))
        if step >= shape[2] or type(query) is not Tensor:
            return super().probs(query, key, dtype)
        probs, key = query.new_empty(shape), key.contiguous()
        for first in range(0, shape[2], step):
            rows = ..., slice(first, first + step), slice(None)
            part = mask if mask is None or mask.shape[-2] == 1 else mask[rows]
            probs[rows] = softmax_as_fused(
                self._rows_of_scores(query[rows], key, part, dtype, first)
            )
        return probs

    def _rows_of_scores(
        self, query: Tensor, key: Tensor, mask: Tensor | None, dtype: torch.dtype, first: int
    ) -> Tensor:
        """The masked scores for a run of queries that begins at position `first`."""
        scale = self._named.get("scale")
        scores = (query @ key.mT).mul_(query.shape[-1] ** -0.5 if scale is None else scale)
        if self._named.get("is_causal"):
            everywhere = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores = scores.masked_fill_(everywhere.triu(1 + first), -math.inf)
        if mask is None:
            return scores
        if mask.dtype is torch.bool:
            return scores.masked_fill(~mask, -math.inf)
        # Autocast rounds a mask too. Without it, the kernel takes a float32 mask as it is.
        return scores + (mask.to(dtype) if self._is_autocast else mask)


class Flex(Kernel):
    """The operator behind `flex_attention`. It also gives each row's log-sum-exp and maximum."""

    def __init__(self, parts: Parts, func: Any, args: tuple[Any, ...]) -> None:
        super().__init__(parts, *args[:3])
        self._func, self._options = func, args[3:]
        self._statistics: list[Tensor] = []

    def run(self, source: Source) -> tuple[Tensor, ...]:
        return self.take_apart(source), *self._statistics

    def call(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads, *self._statistics = run_flex_kernel(self._func, query, key, value, *self._options)
        return heads

    def call_by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The same as `call`, but apart: only the operation in `call` counts as the model's own."""
        heads, *self._statistics = run_flex_kernel(self._func, query, key, value, *self._options)
        return heads

    def scores(self, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
        return flex_scores(query, key, *self._options)

    def on_new_scores(self, scores: Tensor, is_changed: Tensor | None) -> None:
        rows = None if is_changed is None else is_changed.squeeze(-1)
        # A row that is masked throughout would give `logsumexp` a gradient of NaN.
        is_empty = scores.isneginf().all(-1, keepdim=True)
        total = (
            scores.masked_fill(is_empty, 0).logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
        )
        self._statistics = [
            with_values(new / math.log(2), old, rows) if old.numel() else old  # in base 2
            for new, old in zip((total, scores.amax(-1)), self._statistics, strict=False)
        ]
