"""Setting two captures side by side."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from hookkit._errors import SelectionError, UsageError, name_of
from hookkit._text import Rows, module_label
from hookkit._torch.parallel import is_dtensor
from hookkit.tools._numbers.plain import is_packed, numbers_in, shape_of, widened
from hookkit.tools._records import figures
from hookkit.tools._records.captures import Capture, Step, has_grads, steps_of
from hookkit.tools._runtime.selection import count_wildcards, plain_name, renamed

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

    def assert_close(self) -> None:
        """Raise an `AssertionError` with the first difference, or if nothing was compared."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not len(self):
            raise AssertionError("Nothing was compared: neither capture holds a tensor.")
        if (row := self.first) is not None:
            count = sum(each.status != "close" for each in self)
            raise AssertionError(
                f"{count} of {len(self)} tensors are not close. The first is {row.path!r} of "
                f"{module_label(row.module)!r}:\n{Comparison([row])}"
            )

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "A comparison is a table, so `assert compare(a, b)` would pass whatever it holds. Call "
            ".assert_close(), or test whether .first is None."
        )

    def plot(self) -> Figure:
        """The relative error by layer. Needs the `plot` extra."""
        points = [figures.Point(r.module, r.phase, r.rel_error, r.status != "close") for r in self]
        titles = {"forward": "relative error", "backward": "relative error of gradients"}
        return figures.by_layer(points, titles, flag="outside the tolerance")


def compare(
    a: Capture,
    b: Capture,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    names: Mapping[str, str] | None = None,
) -> Comparison:
    """Compare two captures tensor by tensor, across dtypes and devices.

    Elements are close if `|a - b| <= atol + rtol * |b|`, or if both hold the same NaN or infinity.
    Each tolerance defaults to that of `torch.testing.assert_close` for the coarser dtype.

    `names` pairs modules of `a` with those of `b` that have other names, as in
    `{"h.*.mlp.act": "blocks.*.act"}`. Each wildcard stands for the same text on both sides.
    """
    for capture in a, b:
        if not isinstance(capture, Capture):
            raise UsageError(f"compare takes two Captures, but got a {name_of(type(capture))}.")
    if not all(map(_is_tolerance, (rtol, atol))):
        raise UsageError(
            f"Tolerances must be 0 or more, as numbers, but got rtol={rtol!r} and atol={atol!r}."
        )
    return Comparison(
        list(_rows(a, b, _partners(a, b, {} if names is None else names), rtol, atol))
    )


def _is_tolerance(value: object) -> bool:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return value is None or (isinstance(value, Real) and float(value) >= 0)


def _partners(a: Capture, b: Capture, names: Mapping[str, str]) -> dict[str, str]:
    """For each module of `a` that `names` speaks of, its name in `b`. The first match counts."""
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) for pair in names.items() for name in pair
    ):
        raise UsageError(f"names must map names in a to names in b, but got {names!r}.")
    own = [*map(plain_name, a)]
    partners: dict[str, str] = {}
    for pattern, target in names.items():
        if count_wildcards(pattern) != len(re.findall(r"\*+", target)):
            raise UsageError(
                f"names pairs {pattern!r} with {target!r}. Give both as many wildcards."
            )
        found = {name: renamed(name, plain_name(pattern), plain_name(target)) for name in own}
        matches = {name: other for name, other in found.items() if other is not None}
        if not matches:
            raise SelectionError(
                f"No module in the first capture matches {pattern!r}. The keys of names= are for "
                f"that capture, whose first modules are {own[:6]}."
            )
        if {*matches.values()}.isdisjoint(map(plain_name, b)):
            raise SelectionError(
                f"No module in the second capture matches {target!r}. The values of names= are for "
                f"that capture, whose first modules are {[*b][:6]}."
            )
        partners = matches | partners
    return partners


def _by_plain_name(steps: list[Step]) -> dict[tuple[str, int, str], Step]:
    """The steps by module, call and phase, without the `_orig_mod` that compiling adds to names."""
    return {(plain_name(step.module), step.call, step.phase): step for step in steps}


def _pairs(a: Capture, b: Capture, partners: dict[str, str]) -> Iterator[list[Step | None]]:
    """Each step of `a` with its partner in `b` or `None`, and then the steps that only `b` has."""
    with_grads = has_grads(a) and has_grads(b)
    left, right = (_by_plain_name(steps_of(each, with_grads=with_grads)) for each in (a, b))
    unpaired, spoken_for = dict(right), {*partners.values()}
    for (name, call, phase), step in left.items():
        if name in spoken_for and name not in partners:  # its namesake is another's partner
            yield [step, None]
        else:
            key = partners.get(name, name), call, phase
            unpaired.pop(key, None)
            yield [step, right.get(key)]
    yield from ([None, step] for step in unpaired.values())


def _rows(
    a: Capture, b: Capture, partners: dict[str, str], rtol: float | None, atol: float | None
) -> Iterator[ComparisonRow]:
    for steps in _pairs(a, b, partners):
        module, call, phase, _ = next(filter(None, steps))
        left, right = ({} if step is None else step.read() for step in steps)
        for path in left | right:
            verdict = _verdict(left.get(path), right.get(path), rtol, atol)
            yield ComparisonRow(module, call, path, phase, *verdict)


def _verdict(
    a: Tensor | None, b: Tensor | None, rtol: float | None, atol: float | None
) -> tuple[float | None, float | None, str]:
    """The `max_error`, `rel_error` and `status` of a `ComparisonRow` for two tensors."""
    if a is None or b is None:
        return None, None, "only in b" if a is None else "only in a"
    if is_packed(a) or is_packed(b):  # only their bytes can be compared
        is_same = a.dtype == b.dtype and torch.equal(*(t.view(torch.uint8).cpu() for t in (a, b)))
        return None, None, "close" if is_same else "differs"
    if _layout(a) != _layout(b):  # otherwise each rank compares its shards, and none has to wait
        a, b = (t.full_tensor() if is_dtensor(t) else t for t in (a, b))  # type: ignore[attr-defined]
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


def _layout(tensor: Any) -> object:
    return (tensor.device_mesh, tensor.placements, tensor.shape) if is_dtensor(tensor) else None


def _errors(x: Tensor, y: Tensor) -> tuple[float, float]:
    same = (x == y) | (x.isnan() & y.isnan())
    difference = (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    if not difference.any():
        return 0.0, 0.0
    return difference.max().item(), (difference.norm() / x[x.isfinite()].norm()).item()
