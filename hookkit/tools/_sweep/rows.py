"""Computing only once the rows of a matrix product that several cells have in common.

An edit leaves most rows as they were: in a causal model, all the positions before the first one
that it changes. One cell of each batch has no edit, so a row of another cell that equals its row
there gets that row's result. This holds for any model, since a product takes each row by itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hookkit.tools._sweep.guards import Mode

_LEAST_WEIGHT = 1 << 15
"""With fewer elements, comparing the rows costs more than it saves."""


class SharedRows(Mode):
    def __init__(self, cells: int, control: int) -> None:
        super().__init__()
        self._cells, self._control = cells, control

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = 0 if func is linear else 1 if func is torch.addmm else None
        if at is None or kwargs or not self._is_worth_it(func, args, at):
            return func(*args, **(kwargs or {}))
        given = args[at]
        rows = given.reshape(self._cells, -1, given.shape[-1])
        is_own = (rows != rows[self._control]).any(-1)
        is_own[self._control] = True
        if is_own.sum() > 0.9 * is_own.numel():
            return func(*args)
        results = func(*args[:at], rows[is_own], *args[at + 1 :])
        # Where each row's result is among those that were computed.
        places = is_own.flatten().cumsum(0).view(is_own.shape) - 1
        places = torch.where(is_own, places, places[self._control])
        return results.index_select(0, places.flatten()).view(*given.shape[:-1], -1)

    def _is_worth_it(self, func: Any, args: Any, at: int) -> bool:
        """Only on the CPU: a device would have to be waited for, to count the rows."""
        if len(args) < at + 2 or any(type(each) not in _PLAIN for each in args):
            return False
        given, weight, bias = args[at], args[at + 1], args[0] if at else (*args, None)[2]
        is_by_row = weight.dim() == 2 and (bias is None or bias.dim() <= 1)
        is_dense = given.is_cpu and given.layout is torch.strided and not given.is_nested
        if not (is_by_row and is_dense and weight.numel() >= _LEAST_WEIGHT and given.dim() > 1):
            return False
        return bool(given.numel() > 0 and len(given) % self._cells == 0)


_PLAIN = Tensor, torch.nn.Parameter, type(None)
