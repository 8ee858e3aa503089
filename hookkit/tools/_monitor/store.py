"""Where a monitor's values and gradients go: a store that keeps only their figures."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._errors import UsageError, name_of
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._torch.parallel import output_layout
from hookkit._tree.walk import Outline, fold, leaves_under
from hookkit.tools._monitor.tally import Key, Tally, measure
from hookkit.tools._numbers.plain import as_tensor, is_packed, unseen
from hookkit.tools._records.captures import Record
from hookkit.tools._records.stores import Reduce, detached, reduced


class Statistics:
    def __init__(self, modules: Mapping[str, nn.Module], by: int | None, scaler: Any) -> None:
        self.tally, self._by, self._scaler = Tally(), by, scaler
        self._layouts = {name: output_layout(module) for name, module in modules.items()}

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        for leaf, tensor in leaves_under(path, value):
            self._add(Key(record.module, leaf, "forward"), tensor, reduce, None)

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        key, scale = Key(record.module, leaf, "backward"), None
        if self._scaler is not None:
            with unseen():  # `get_scale` would wait for the device
                scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device=grad.device))
        self._add(key, grad, reduce, scale)

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        pass

    def finish(self, record: Record) -> None:
        pass

    def withhold(self, record: Record, phase: str, path: str, reason: str) -> None:
        self.tally.withhold(Key(record.module, path, phase), reason)

    def _add(self, key: Key, tensor: Tensor, reduce: Reduce, scale: Tensor | None) -> None:
        layout = self._layouts.get(key.module) if key.path == "output" else None
        if is_packed(tensor):
            return
        if reduce is detached:
            if tensor.is_floating_point():
                self.tally.add(measure(key, tensor, self._by, scale, layout))
            return
        with outside_dispatch_modes(), torch.no_grad():
            if scale is not None:  # in half precision, what the scale is there to save would be 0
                tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) / scale
            kept = reduced(reduce, tensor, key.path)
        add = partial(self._add_kept, key, tensor.dim(), layout)
        fold(kept, key.path, add, lambda *_: None)

    def _add_kept(self, key: Key, rank: int, layout: Any, item: Any, path: str) -> None:
        if item is None:
            return
        tensor = item if isinstance(item, Tensor) else as_tensor(item)
        if tensor is None:
            raise UsageError(
                f"monitor: keep returned a {name_of(type(item))} for {key}, which has no "
                "statistics. Return tensors, numbers or None."
            )
        if layout and tensor.dim() != rank and not all(each.is_replicate() for each in layout[1]):
            layout = None  # which of its dimensions is split can no longer be told
        self.tally.add(measure(key._replace(path=path), tensor, self._by, None, layout))
