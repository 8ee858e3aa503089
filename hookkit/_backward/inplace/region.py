"""Cutting a view's part out of the gradient of its base, and putting an edited part back.

For `view = base[1:3]`, `Region.of(view, base).take(grad)` equals `grad[1:3]`. It goes by strides
and offsets, so it works whatever operations made the view.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    size: torch.Size
    stride: tuple[int, ...]
    offset: int
    kind: object
    """How its bytes are read as numbers."""

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        dtype = tensor.dtype
        kind = (dtype, tensor.is_conj(), tensor.is_neg()) if dtype.is_complex else dtype
        return tuple.__new__(Layout, (tensor.shape, tensor.stride(), tensor.storage_offset(), kind))

    def repeats_elements(self) -> bool:
        """Whether two elements may share an address, as after `expand` or `unfold`."""
        reach = 1
        for stride, size in sorted(zip(self.stride, self.size, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    def span(self) -> range:
        """The addresses from its first element to its last."""
        reach = sum(step * (n - 1) for n, step in zip(self.size, self.stride, strict=True))
        return range(self.offset, self.offset + reach + 1)

    def is_contiguous(self) -> bool:
        steps = [prod(self.size[dim + 1 :]) for dim in range(len(self.size))]
        return all(n == 1 or a == b for n, a, b in zip(self.size, self.stride, steps, strict=True))


class Region(NamedTuple):
    """The elements of `base` that `view` covers."""

    view: Layout
    base: Layout

    @staticmethod
    def of(view: Tensor, base: Tensor) -> Region:
        return tuple.__new__(Region, (Layout.of(view), Layout.of(base)))

    def is_separable(self) -> bool:
        """Whether `take` and `put` work: each element of the view is a different one of the base.

        That fails after `expand`, whose gradients the base has summed, and after `view_as_real`.
        """
        return self.view.kind == self.base.kind and not self.view.repeats_elements()

    def take(self, base_grad: Tensor) -> Tensor:
        """The view's part of `base_grad`."""
        if self._is_reshape():
            return base_grad.reshape(self.view.size)
        return self._window(self._laid_out(base_grad))

    def put(self, base_grad: Tensor, part: Tensor) -> Tensor:
        """`base_grad` with `part` as the view's part. Gradients are shared, so it is a new one."""
        if self._is_reshape():
            return part.reshape(self.base.size)
        result = self._laid_out(base_grad)
        self._window(result).copy_(part)
        return result

    def _is_reshape(self) -> bool:
        view, base = self
        same_size = prod(view.size) == prod(base.size)
        return view == base or (same_size and view.is_contiguous() and base.is_contiguous())

    def _laid_out(self, base_grad: Tensor) -> Tensor:
        # A gradient has the base's shape, but any strides.
        return base_grad.new_empty_strided(self.base.size, self.base.stride).copy_(base_grad)

    def _window(self, laid_out: Tensor) -> Tensor:
        view = self.view
        return laid_out.as_strided(view.size, view.stride, view.offset - self.base.offset)
