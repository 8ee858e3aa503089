"""Checking that a hook or an edit does in a recomputation what it did the first time.

    y = checkpoint(block, x)          a hook on the block gives `output * scale`
    scale = 0                         hookkit cannot know that, and does not put it back
    y.backward()                      the hook gives something else, which is refused

A `repeat_check` is shown a value before and after the user's function. It finds what has changed
by identity and by version counters, so nothing is computed for a function that only watches.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hookkit._context.recomputation import IN_GRAPHS, RecomputedHook, exchange_changes, is_checked
from hookkit._errors import HookError
from hookkit._torch import dynamo
from hookkit._torch.checkpoints import early_stop_deferred
from hookkit._torch.operations import outside_modes
from hookkit._torch.tensors import inner_tensors, is_fake, version_of
from hookkit._torch.transforms import is_wrapper
from hookkit._tree.containers import SCALARS
from hookkit._tree.walk import all_paths, leaves

_MISSING = object()


@dynamo.eager_unless_inlined
def needs_check(hook: RecomputedHook) -> bool:
    """Whether the call under way is a recomputation, or may get one."""
    if is_dynamo_compiling():  # which guards on the answer, so other graphs get no operator
        return dynamo.read_at_each_run(_graphs, "key") is not None
    return is_checked(hook)


@dynamo.eager_unless_inlined
def repeat_check(hook: RecomputedHook, module: object, given: Any) -> _Check | _TracedCheck:
    """A context around one run of a user's function, which is handed `given`."""
    check = _TracedCheck() if is_dynamo_compiling() else _Check(hook, module)
    check.given(given)
    return check


class _Check:
    """The check of one run of one function, in plain Python. It is a context around that run."""

    def __init__(self, hook: RecomputedHook, module: object) -> None:
        self._hook, self._module, self._is_on = hook, module, True
        self._context = early_stop_deferred()
        self._given: dict[str, tuple[Any, int]] = {}
        """By path, each item with the count of its writes."""

    @dynamo.always_eager
    def __enter__(self) -> _Check:
        self._context.__enter__()
        return self

    @dynamo.always_eager
    def __exit__(self, *error: Any) -> None:
        # An around hook may have given its `forward` to a checkpoint, which calls it again later.
        self._given, self._is_on = {}, False
        self._context.__exit__(*error)

    @dynamo.always_eager
    def given(self, value: Any) -> None:
        """Note `value` as the function gets it, with the count of writes to each tensor."""
        items = _items_of(value) if self._is_on else {}
        self._given = {path: (item, _writes_to(item)) for path, item in items.items()}

    @dynamo.always_eager
    def gave(self, value: Any) -> None:
        """Note how `value`, with which the model goes on, differs from what the function was given.

        In a recomputation, raise a `HookError` unless it differs in the same way as in the first
        run.
        """
        if not self._is_on:
            return
        items = _items_of(value)
        before = {
            p: item for p, (item, writes) in self._given.items() if _writes_to(item) == writes
        }
        changes = {
            path: _fingerprint(item)
            for path in {**self._given, **items}
            if not _is_same(item := items.get(path, _MISSING), before.get(path, self))
        }
        if (first := exchange_changes(self._hook, changes)) is None:
            return
        # What one run left alone may still be equal, as when only the other made a view of it.
        for path in {**first, **changes}:
            then = first[path] if path in first else _fingerprint(before.get(path, self))
            now = changes[path] if path in changes else _fingerprint(items.get(path, _MISSING))
            if not _agree(then, now):
                _refuse(self._hook.describe(self._module))


def _refuse(who: str) -> NoReturn:
    raise HookError(
        f"{who} gave another value when a checkpoint recomputed it, so the gradients would be "
        "wrong. Something that it reads has changed since the forward pass, such as a variable or "
        "a random generator other than torch's default one. Run backward before that changes, or "
        "give each pass its own hook, with the value bound to it: partial(hook, scale=scale)."
    )


def _items_of(value: Any) -> dict[str, Any]:
    """Each tensor and scalar in `value` by its path. Any other object is there as its class."""
    items = {}
    with suppress(HookError):  # a model may pass a container that holds itself
        for path, item in all_paths(value, ""):
            items[path] = item if isinstance(item, Tensor) or type(item) in SCALARS else type(item)
    return items


@dynamo.eager_unless_inlined
def tensors_among(value: Any) -> list[Any]:
    """The tensors in a structured value, also in one that holds itself."""
    items = dict(leaves(value)) if is_dynamo_compiling() else _items_of(value)
    return [item for item in items.values() if isinstance(item, Tensor)]


def _writes_to(item: object) -> int:
    return version_of(item) if isinstance(item, Tensor) and not item.is_inference() else 0


def _is_same(item: object, other: object) -> bool:
    return item is other or (type(item) is type(other) and type(item) in SCALARS and item == other)


# --- Fingerprints -----------------------------------------------------------------------------

_PIECE, _SUMS = 1024, 8


class _Fingerprint(NamedTuple):
    """Stands for a tensor, at a hundredth of its size: a checkpoint is there to save memory.

    Each piece of 1,024 elements becomes eight sums with fixed random weights. The sums of two
    pieces are then about as far apart as the pieces are, also if only their order differs.
    """

    sums: Tensor
    rounding: Tensor
    """For each piece, how far its sums may move."""


def _fingerprint(item: Any) -> Any:
    """A small stand-in for `item`, which `_agree` can compare with that from another run."""
    if not isinstance(item, Tensor):
        return item
    if (inner := inner_tensors(item)) is not None:  # a `DTensor`, for one
        return [_fingerprint(each) for each in inner]
    has_numbers = not (item.is_meta or item.is_quantized or is_fake(item) or is_wrapper(item))
    if not has_numbers or item.is_nested or item.layout is not torch.strided:
        return item.dtype
    with outside_modes(), torch.no_grad():
        values = torch.view_as_real(item.resolve_conj()) if item.is_complex() else item
        return [item.shape, _sums_of(values) if values.is_floating_point() else values.clone()]


def _sums_of(tensor: Tensor) -> _Fingerprint:
    device, count = tensor.device, tensor.numel()
    wide = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    pieces = torch.zeros(math.ceil(count / _PIECE), _PIECE, dtype=wide, device=device)
    pieces.view(-1)[:count].view(tensor.shape).copy_(tensor)
    # One masked score of -1e9 or -inf would hide any change in its neighbours.
    pieces.masked_fill_(~(pieces.abs() < min(1e8, torch.finfo(tensor.dtype).max / 2)), 1)
    step = torch.finfo(tensor.dtype).eps
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        step = max(step, torch.finfo(torch.get_autocast_dtype(device.type)).eps)
    # Half precision is added up in float32 and rounded once. Wider types round at each addition.
    rounding = pieces.norm(dim=1) * step * (4 if step > 1e-5 else 1024)
    sums = pieces.mul_(_weights(device)).view(-1, _PIECE // _SUMS, _SUMS).sum(1)
    return _Fingerprint(sums, rounding)


@cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # torch's own must not move
    noise = torch.rand(_PIECE, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    return (noise * 2 + noise.sign() / 2).to(device)


def _agree(first: Any, second: Any) -> bool:
    """Whether two results of `_fingerprint` stand for equal values, up to rounding."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        with outside_modes():
            return torch.equal(first, second)
    if type(first) is not type(second):
        return False
    if type(first) is list:
        return len(first) == len(second) and all(map(_agree, first, second))
    if type(first) is _Fingerprint:
        with outside_modes():
            return bool(((first.sums - second.sums).norm(dim=1) <= first.rounding).all())
    if type(first) is float:
        return math.isclose(first, second, rel_tol=1e-4) or repr(first) == repr(second)
    return bool(first == second)


# --- In a compiled graph ----------------------------------------------------------------------


class _Graphs:
    @property
    @dynamo.eager_unless_inlined
    def key(self) -> Tensor | None:
        return _define_operator() if is_checked(IN_GRAPHS) else None


_graphs = _Graphs()


class _TracedCheck:
    """`_Check` for code that Dynamo traces. The graph then checks tensors, through an operator."""

    def __enter__(self) -> _TracedCheck:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def given(self, value: Any) -> None:
        self._given = [(each, dynamo.traced_version_of(each)) for each in tensors_among(value)]

    def gave(self, value: Any) -> None:
        changed = tensors_among(value)
        for old, writes in self._given:
            if dynamo.traced_version_of(old) == writes:
                changed = [tensor for tensor in changed if tensor is not old]
        key = dynamo.read_at_each_run(_graphs, "key")
        torch.ops.hookkit.check_repeat(key, [tensor.detach() for tensor in changed])


@cache
def _define_operator() -> Tensor:
    """Define the operator, and give the tensor to pass as its first argument.

    That tensor is on the CPU, which keeps the operator out of CUDA graphs.
    """
    dynamo.define_effect("check_repeat", "Tensor key, Tensor[] changed", _check_in_graph)
    with torch.inference_mode(False), outside_modes():
        return torch.zeros((), device="cpu")


def _check_in_graph(key: Tensor, changed: list[Tensor]) -> None:
    changes = [_fingerprint(tensor) for tensor in changed]
    first = exchange_changes(IN_GRAPHS, changes)
    if first is not None and not _agree(first, changes):
        _refuse("A hook or patch in a compiled block")
