"""Setting two captures side by side."""

from __future__ import annotations

import math
from collections.abc import Iterator
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hookkit._errors import UsageError, name_of
from hookkit._text import Rows
from hookkit.tools._records import Capture, Step, has_grads, steps_of
from hookkit.tools._reports import figures
from hookkit.tools._select import plain_name
from hookkit.tools._statistics.numbers import numbers_in, shape_of, widened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# (rtol, atol), as in torch.testing.assert_close.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex128: (1e-7, 1e-7),
}


class ComparisonRow(NamedTuple):
    """One tensor in both captures.

    `max_error` is the largest difference, and `rel_error` the norm of the difference over the norm
    of `a`. `status` is `close`, `differs`, `shapes differ`, `only in a` or `only in b`.
    """

    module: str
    call: int
    path: str
    phase: str
    max_error: float | None
    rel_error: float | None
    status: str


class Comparison(Rows[ComparisonRow]):
    """Rows in the order in which `a` ran: values, then gradients if both captures have them."""

    _columns = ComparisonRow._fields

    @property
    def first(self) -> ComparisonRow | None:
        """The first row that is not close, or `None`."""
        return next((row for row in self if row.status != "close"), None)

    def plot(self) -> Figure:
        """The relative error by layer. Needs the `plot` extra."""
        points = [figures.Point(r.module, r.phase, r.rel_error, r.status != "close") for r in self]
        titles = {"forward": "relative error", "backward": "relative error of gradients"}
        return figures.by_layer(points, titles, flag="outside the tolerance")


def compare(
    a: Capture, b: Capture, *, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Compare two captures tensor by tensor, across dtypes and devices.

    Elements are close if `|a - b| <= atol + rtol * |b|`, or if both hold the same NaN or infinity.
    Each tolerance defaults to that of `torch.testing.assert_close` for the coarser dtype.
    """
    for capture in a, b:
        if not isinstance(capture, Capture):
            raise UsageError(f"compare takes two Captures, but got a {name_of(type(capture))}.")
    if not all(map(_is_tolerance, (rtol, atol))):
        raise UsageError(
            f"Tolerances must be 0 or more, as numbers, but got rtol={rtol!r} and atol={atol!r}."
        )
    return Comparison(list(_rows(a, b, rtol, atol)))


def _is_tolerance(value: object) -> bool:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return value is None or (isinstance(value, Real) and float(value) >= 0)


def _by_plain_name(steps: list[Step]) -> dict[tuple[str, int, str], Step]:
    """A part that was compiled between two captures has another name, and two if both are taken."""
    return {(plain_name(step.module), step.call, step.phase): step for step in steps}


def _rows(
    a: Capture, b: Capture, rtol: float | None, atol: float | None
) -> Iterator[ComparisonRow]:
    with_grads = has_grads(a) and has_grads(b)
    sides = [_by_plain_name(steps_of(capture, with_grads=with_grads)) for capture in (a, b)]
    for key in sides[0] | sides[1]:
        steps = [side.get(key) for side in sides]
        module, call, phase, _ = next(filter(None, steps))
        left, right = ({} if step is None else step.read() for step in steps)
        for path in left | right:
            verdict = _verdict(left.get(path), right.get(path), rtol, atol)
            yield ComparisonRow(module, call, path, phase, *verdict)


def _verdict(
    a: Tensor | None, b: Tensor | None, rtol: float | None, atol: float | None
) -> tuple[float | None, float | None, str]:
    if a is None or b is None:
        return None, None, "only in b" if a is None else "only in a"
    x, y = numbers_in(a).cpu(), numbers_in(b).cpu()
    if x.shape != y.shape or (a.is_nested and shape_of(a) != shape_of(b)):
        return None, None, "shapes differ"
    if x.dtype == y.dtype and torch.equal(x, y):
        return 0.0, 0.0, "close"

    defaults = [_TOLERANCES.get(tensor.dtype, (0.0, 0.0)) for tensor in (x, y)]
    rtol = max(d[0] for d in defaults) if rtol is None else rtol
    atol = max(d[1] for d in defaults) if atol is None else atol
    must_be_equal = x.dtype == y.dtype and not x.is_floating_point() and rtol == atol == 0
    x, y = widened(x), widened(y)
    x, y = (tensor.to(torch.promote_types(x.dtype, y.dtype)) for tensor in (x, y))
    close = not must_be_equal and torch.allclose(x, y, rtol, atol, equal_nan=True)
    return *_errors(x, y), "close" if close else "differs"


def _errors(x: Tensor, y: Tensor) -> tuple[float, float]:
    same = (x == y) | (x.isnan() & y.isnan())
    difference = (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    if not difference.any():
        return 0.0, 0.0
    return difference.max().item(), (difference.norm() / x[x.isfinite()].norm()).item()
