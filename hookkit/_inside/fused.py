"""Taking apart `scaled_dot_product_attention`, whose kernel never holds scores or probabilities.

They are computed beside it, by its formula. The model still gets the kernel's own output, bit for
bit, except in rows that an edit has changed. If a tool needs the gradient of either, or edits one,
the gradient goes through the formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from hookkit._inside.requests import Source
from hookkit._torch.operations import softmax_as_fused

if TYPE_CHECKING:
    from hookkit._inside.attention import Attention


class Form(NamedTuple):
    """From a tensor as the model has it to `(batch, heads, position, ...)`, and back."""

    show: Callable[[Tensor], Tensor]
    restore: Callable[[Tensor], Tensor]


AS_IT_IS = Form(lambda tensor: tensor, lambda tensor: tensor)


def folds_heads(before: Any, after: Any) -> bool:
    """Whether a reshape moves heads into a position axis of size 1.

    That is how a query for one token meets grouped keys, where the kernel cannot group them itself.
    """
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)) or before.is_nested:
        return False
    is_4d = before.dim() == after.dim() == 4
    return is_4d and before.shape[2] == 1 < after.shape[2] and before.shape[::3] == after.shape[::3]


def run(attention: Attention, source: Source, kernel: Any, named: dict[str, Any]) -> Any:
    """Do what `kernel(**named)` does, and hand over the parts."""
    operands = [named[name] for name in ("query", "key", "value")]
    if any(tensor.is_nested or tensor.dim() != 4 for tensor in operands):
        attention.refuse("its queries, keys and values are not plain (batch, heads, ...) tensors")
        return kernel(**named)
    return _Call(attention, kernel, named).run(source)


class _Call:
    def __init__(self, attention: Attention, kernel: Any, named: dict[str, Any]) -> None:
        self.attention, self.kernel, self.named = attention, kernel, named
        self.dropout = named.get("dropout_p", 0.0)
        query = named["query"]
        self.form = AS_IT_IS
        """Of the query, the mask and the output."""
        if any(reference() is query for reference in attention.folded_queries):
            groups = query.shape[1:3]
            self.form = Form(
                lambda t: t.reshape(len(t), -1, 1, t.shape[-1]),
                lambda t: t.reshape(len(t), *groups, t.shape[-1]),
            )
        self.heads = query.shape[1] * (1 if self.form is AS_IT_IS else query.shape[2])

    def _per_head(self, tensor: Tensor) -> Tensor:
        """Keys or values, with those of a group repeated for each of its heads."""
        copies = self.heads // tensor.shape[1]
        return tensor if copies <= 1 else tensor.repeat_interleave(copies, 1)

    def _mask(self) -> Tensor | None:
        mask: Tensor | None = self.named.get("attn_mask")
        if mask is None or self.form is AS_IT_IS or all(size == 1 for size in mask.shape[-3:-1]):
            return mask
        mask = mask[(None,) * (4 - mask.dim())]
        return self.form.show(mask.expand(-1, *self.named["query"].shape[1:3], -1))

    def run(self, source: Source) -> Tensor:
        attention, named = self.attention, self.named
        self._report_shapes(source)
        query = attention.offer("query", named["query"], self.form)
        grouped = Form(self._per_head, AS_IT_IS.restore)
        key, value = (attention.offer(part, named[part], grouped) for part in ("key", "value"))
        is_live = attention.is_live("scores") or attention.is_live("probs")
        if is_live and self.dropout:
            self._warn_of_dropout()
            heads = None
        else:
            heads = self._run_kernel(query, key, value)
        if attention.wants("scores") or attention.wants("probs"):
            parts = self.form.show(query), self._per_head(key), self._per_head(value)
            with nullcontext() if is_live else torch.no_grad():
                heads = self._by_formula(*parts, heads, is_live=is_live)
        assert heads is not None
        return attention.offer("heads", heads, self.form)

    def _report_shapes(self, source: Source) -> None:
        query, key, value = (self.named[name].shape for name in ("query", "key", "value"))
        rows = query[0], self.heads, query[2] if self.form is AS_IT_IS else 1
        for part, shape in {
            "query": (*rows, query[3]),
            "key": (*rows[:2], *key[2:]),
            "value": (*rows[:2], *value[2:]),
            "scores": (*rows, key[2]),
            "probs": (*rows, key[2]),
            "heads": (*rows, value[3]),
        }.items():
            self.attention.found(part, source, shape)

    def _run_kernel(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        named = self.named
        if key.shape == named["key"].shape and value.shape == named["value"].shape:
            heads: Tensor = self.kernel(**named | {"query": query, "key": key, "value": value})
            return heads
        # Each head now has keys or values of its own, which may round otherwise than in groups.
        key, value = self._per_head(key), self._per_head(value)
        ungrouped = {"query": self.form.show(query), "key": key, "value": value}
        heads = self.form.restore(self.kernel(**named | ungrouped | {"attn_mask": self._mask()}))
        if self.dropout:
            return heads
        pairs = (key, named["key"]), (value, named["value"])
        is_changed = torch.stack([(new != self._per_head(old)).any() for new, old in pairs]).any()
        return _with_values(heads, self.kernel(**named | {"query": query}), is_changed)

    def _by_formula(
        self, query: Tensor, key: Tensor, value: Tensor, heads: Tensor | None, *, is_live: bool
    ) -> Tensor | None:
        attention, device = self.attention, query.device.type
        is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        lowers = is_autocast and query.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if lowers else query.dtype
        wide = torch.promote_types(dtype, torch.float32)  # as the kernels compute
        with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
            scores = self._scores(query.to(dtype).to(wide), key.to(dtype).to(wide))
            new_scores = attention.offer("scores", scores)
            probs = softmax_as_fused(new_scores)
            new_probs = attention.offer("probs", probs)
            if not is_live:
                return heads
            dropped = nn.functional.dropout(new_probs, self.dropout) if self.dropout else new_probs
            computed = self.form.restore((dropped @ value.to(dtype).to(wide)).to(dtype))
        if heads is None:
            return computed
        is_changed = None
        if attention.is_edited("scores") or attention.is_edited("probs"):
            rows = ((new_scores != scores) | (new_probs != probs)).any(-1, keepdim=True)
            is_changed = self.form.restore(rows)
        return _with_values(computed, heads, is_changed)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scale = self.named.get("scale")
        scores = (query @ key.mT).mul_(query.shape[-1] ** -0.5 if scale is None else scale)
        if self.named.get("is_causal"):
            is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill_(is_later, -math.inf)
        mask = self._mask()
        if mask is None:
            return scores
        return scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask

    def _warn_of_dropout(self) -> None:
        call = self.attention.call
        for request in (
            *call.requests_at("attention.scores"),
            *call.requests_at("attention.probs"),
        ):
            if request.effect != "watch":
                call.warn_once(
                    request,
                    "has dropout inside its fused attention, whose mask cannot be had. To edit its "
                    "scores or probabilities, or take their gradient, another mask is drawn, so "
                    "the output is not what it would have been. Use eval mode, or eager attention.",
                )


def _with_values(computed: Tensor, exact: Tensor, is_changed: Tensor | None) -> Tensor:
    """The gradient of `computed`, with the values and strides of `exact` where nothing changed."""
    values = exact.detach()
    if is_changed is not None:
        values = torch.where(is_changed, computed.detach(), values)
    result = torch.empty_like(exact, requires_grad=False).copy_(computed)
    result.detach().copy_(values)
    return result
