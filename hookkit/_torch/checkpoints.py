"""The regions that activation checkpointing runs again in backward.

torch offers no way to tell which call a recomputation repeats. So while a region first runs, we
find it on the stack and wrap the function that will recompute it. A non-reentrant region is a
`_CheckpointFrame`, and a reentrant one is the node of a `CheckpointFunction`. Both are in
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/checkpoint.py
"""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import is_inference_mode_enabled
from torch.autograd import Function
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from hookkit._errors import HookError
from hookkit._torch import frames, function, require
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import COMPILED_GRAPH, after_backward_pass, backward_pass_id
from hookkit._torch.tensors import forward_ad_enabled, version_of

_saved_tensor_hooks = function(
    "torch._C._autograd._top_saved_tensors_default_hooks", "activation checkpointing"
)


def _counter_of(cls: object) -> Callable[[], int]:
    """A cheap function whose result rises with each new instance of `cls`.

    Each instance holds a reference to its class, so the class's reference count will do.
    Free-threaded Python does not count those. There the result rises at each call, so callers
    always search.
    """
    probe = type("Probe", (), {})
    before, _instance = sys.getrefcount(probe), probe()
    is_counted = sys.getrefcount(probe) > before
    return partial(sys.getrefcount, cls) if is_counted else itertools.count(1 << 62).__next__


count_reentrant = _counter_of(vars(CheckpointFunction).get("_backward_cls"))
"""Of the nodes of reentrant checkpoints."""

_WITH_NO_NODE = _counter_of(vars(type("Unused", (Function,), {})).get("_backward_cls"))()


def any_reentrant() -> bool:
    """False only if no reentrant checkpoint has a node."""
    return count_reentrant() > _WITH_NO_NODE


saved_tensor_hooks: Callable[[], object] = partial(_saved_tensor_hooks, False)
"""The innermost pair of hooks for saved tensors, or `None`."""


class Recomputation:
    """Stands in for the function that recomputes one region, and runs it inside some contexts."""

    def __init__(self, recompute: Callable[..., Any], *, is_reentrant: bool) -> None:
        self.recompute, self.is_reentrant = recompute, is_reentrant
        self.contexts: dict[object, Callable[[], AbstractContextManager[object]]] = {}
        """What to enter, by whoever asked for it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in [*self.contexts.values()]:
                stack.enter_context(context())
            return self.recompute(*args, **kwargs)


def enclosing_recomputations(until: FrameType | None = None) -> list[Recomputation | Node]:
    """For each region that has begun since the frame `until`, what will recompute it.

    A node stands for an autograd `Function` of unknown habits, which may or may not do so.
    """
    found: dict[int, Recomputation | Node] = {}
    for region, attribute in enclosing_checkpoints(Recomputation.__call__, until):
        found[id(region)] = region if attribute is None else _wrapped(region, attribute)
    return [*found.values()]


class _Waiting:
    """Finds the non-reentrant regions that may yet be recomputed, of which torch keeps no list.

    It asks the garbage collector, and only when their number has changed.
    """

    def __init__(self) -> None:
        self.wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._count: Callable[[], int] | None = None
        self._other_references = -1

    def __call__(self) -> list[Recomputation]:
        cls = require("torch.utils.checkpoint._CheckpointFrame", "activation checkpointing")
        count = self._count = self._count or _counter_of(cls)
        if count() - len(self.wrapped) != self._other_references:  # the search takes milliseconds
            for region in [each for each in gc.get_referrers(cls) if type(each) is cls]:
                _wrapped(region, "recompute_fn")
            self._other_references = count() - len(self.wrapped)
        return [region.recompute_fn for region in [*self.wrapped]]


waiting_recomputations = _waiting = _Waiting()


def _wrapped(region: Any, attribute: str) -> Recomputation:
    """The `Recomputation` that stands in `region`'s `attribute`, which is put there if need be."""
    if type(found := getattr(region, attribute)) is not Recomputation:
        found = Recomputation(found, is_reentrant=attribute == "run_function")
        setattr(region, attribute, found)
        if not found.is_reentrant:
            _waiting.wrapped.add(region)
    return found


def enclosing_checkpoints(
    boundary: Callable[..., Any], until: FrameType | None = None
) -> Iterator[tuple[Any, str | None]]:
    """Each region around the caller that may run again in backward, up to a frame of `boundary`.

    Yields the object that stands for the region, and the name of its attribute that recomputes it.
    """
    in_function = not (forward_ad_enabled() or is_inference_mode_enabled())
    if not in_function and _saved_tensor_hooks(False) is None:
        return
    # The composable checkpoint works through module hooks, and leaves no frame on the stack.
    if until is None and (region := _region_that_saves_tensors()) is not None:
        yield region, "recompute_fn"
    for frame in frames():
        code = frame.f_code
        if code is boundary.__code__ or frame is until:
            return
        if "gen" in code.co_varnames and is_checkpoint_frame(frame):
            steps = frame.f_locals.get("gen")
            if steps is not None and steps.gi_frame is not None:
                yield steps.gi_frame.f_locals["new_frame"], "recompute_fn"
        elif in_function and is_function_forward(frame) and code.co_varnames:
            context = frame.f_locals.get(code.co_varnames[0])
            is_node = isinstance(context, torch.autograd.function.BackwardCFunction)
            if is_node and type(context).__name__ != COMPILED_GRAPH:
                yield context, "run_function" if hasattr(context, "run_function") else None


def is_function_forward(frame: FrameType) -> bool:
    """Whether this frame runs the `forward` of an autograd `Function`.

    It goes by the code, since reading a frame's locals keeps tensors alive that the user deletes.
    """
    code = frame.f_code
    classes: list[Any] = [torch.autograd.Function]
    key = code.co_filename, code.co_firstlineno, code.co_name  # Dynamo's code has no hash
    if key not in _function_codes:
        for cls in classes:
            classes += cls.__subclasses__()
        _function_codes[key] = any(code in _codes_of(cls.forward) for cls in classes)
    return _function_codes[key]


_function_codes: dict[object, bool] = {}


def _codes_of(forward: Any) -> Iterator[object]:
    while forward is not None:
        yield getattr(forward, "__code__", None)
        forward = getattr(forward, "__wrapped__", None)


def in_torch_recomputation() -> bool:
    """Whether the caller, inside a backward pass, is being run by `torch.utils.checkpoint`."""
    for frame in frames():
        if frame.f_globals is vars(torch.autograd.graph):  # a pass within the checkpoint's own
            return False
        if is_checkpoint_frame(frame):
            return True
    return False


def is_checkpoint_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def recomputed_by(node: Node) -> Callable[..., Any] | None:
    """The function that a node runs again, if it is the node of a reentrant checkpoint."""
    run = getattr(node, "run_function", None)
    return run.recompute if isinstance(run, Recomputation) else run


def _region_that_saves_tensors() -> Any:
    """The innermost non-reentrant region, which its hook for saved tensors refers to."""
    pack, _ = _saved_tensor_hooks(False) or (None, None)
    return None if pack is None else _region_of(pack)


def _region_of(hook: object) -> Any:
    for cell in getattr(hook, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            if type(cell.cell_contents).__name__ == "_CheckpointFrame":
                return cell.cell_contents
    return None


@contextmanager
def refusing_overwritten_tensors(message: str) -> Iterator[None]:
    """Raise a `HookError` if the code in the block writes into a tensor that it has saved.

    Autograd checks that by itself, except in the recomputation of a non-reentrant checkpoint.
    """
    pack_next, unpack = _saved_tensor_hooks(False)
    saved: list[tuple[torch.Tensor, int]] = []

    def pack(tensor: torch.Tensor) -> Any:
        saved.append((tensor, version_of(tensor)))
        return pack_next(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:  # torch ends a recomputation by an exception
        is_overwritten = any(version_of(tensor) != version for tensor, version in saved)
        saved.clear()
        if is_overwritten:
            raise HookError(message)


@contextmanager
def early_stop_deferred() -> Iterator[None]:
    """Let a non-reentrant recomputation finish this block before it stops.

    torch raises out of a recomputation as its last tensor is saved. If that happened inside a hook,
    as in `output * mask`, what the hook gives could not be checked.
    """
    hooks: Any = _saved_tensor_hooks(False) or (None, None)
    pack_next, unpack = hooks
    if not getattr(unpack, "__qualname__", "").startswith("_recomputation_hook"):
        yield
        return
    stop = require("torch.utils.checkpoint._StopRecomputationError", "activation checkpointing")
    has_stopped = False

    @always_eager
    def pack(tensor: torch.Tensor) -> Any:
        nonlocal has_stopped
        if not has_stopped:
            try:
                return pack_next(tensor)
            except stop:
                has_stopped = True
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
    if has_stopped:
        raise stop


def allow_second_unpack() -> None:
    """Let a pass read each tensor twice that the enclosing non-reentrant region saves.

    torch forgets a recomputed tensor at its first use. But a second-order pass runs the node of a
    write through a view twice: once on its own, and once inside the `CopySlices` that wraps it.
    """
    region = _region_that_saves_tensors()
    if region is not None and type(region.weak_holders) is list:
        holders = _Holders()
        for reference in region.weak_holders:
            holders.append(reference)
        region.weak_holders = holders


class _Holders(list[Any]):
    """A region's list of saved tensors, which gives each one a `_Handles` as it is added."""

    def append(self, reference: Any) -> None:
        if (holder := reference()) is not None:
            holder.handles = _Handles(holder.handles)
        super().append(reference)


class _Handles(dict[object, object]):
    """Keeps a recomputed tensor until its backward pass ends, and not only to its first use."""

    def __setitem__(self, key: object, handle: object) -> None:
        if handle is None and backward_pass_id() != -1:
            after_backward_pass(partial(_let_go, weakref.ref(self), key))
        else:
            super().__setitem__(key, handle)


def _let_go(reference: weakref.ref[_Handles], key: object) -> None:
    if (handles := reference()) is not None:
        handles.update({key: None})
