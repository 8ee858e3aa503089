"""The mode that sees each operation of one call, and hands the requested ones to the tools."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode

from hookkit._backward.nodes import unseen_write
from hookkit._backward.values import hook_arguments
from hookkit._context.frames import Frame, callers_frame, own_frame
from hookkit._context.origins import Origin, Runner, Source, origin_of
from hookkit._errors import HookError, PathError
from hookkit._signature import ForwardParameters
from hookkit._text import module_label
from hookkit._torch.checkpoints import Recomputation, enclosing_recomputations
from hookkit._torch.dynamo import (
    break_graph_if_allowed,
    call_in_graph,
    eager_unless_inlined,
)
from hookkit._torch.engine import backward_pass_id, next_node_number
from hookkit._torch.operations import (
    HAVE_FUSED_PATHS,
    hide_modes,
    insert_mode,
    is_closed_kernel,
    is_flex_kernel,
    outside_dispatch_modes,
    remove_mode,
    run_body_of,
    show_modes,
    would_take_fused_path,
)
from hookkit._torch.tensors import write_detector
from hookkit._tree.walk import leaves, map_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._inside.attention.recogniser import STEPS, Recogniser
from hookkit.tools._inside.delivery import (
    RequestsByPoint,
    advise_once,
    message_for,
    pass_gradient,
    place_of,
    refuse,
)
from hookkit.tools._inside.names import operation_name, parameters_of, written_argument
from hookkit.tools._runtime.requests import Request

_MOST_PARTS_SHOWN = 24
_QUESTIONS = {"shape", "size", "dim", "ndim", "dtype", "device"}
"""Operations that give no tensor. A forward runs many of them, so they are passed over early."""
_REDUCTIONS = "sum", "cumsum", "prod", "cumprod"


class OperationMode(TorchFunctionMode):
    """Sees the operations of one run of one `forward`, and numbers them by name.

    In `x + f(x) + 1`, the first sum is `ops.add.0` and the second `ops.add.1`. What a child or a
    hook computes gets no number.
    """

    suspended: tuple[nn.Module | None, int | None] | None = None
    """While the mode is off the stack: the running child, and where to put the mode back."""
    is_finished = False
    """Whether every requested point has been reached, so that the rest can run with no mode."""
    has_called_child = False
    _frame: Frame | None = None

    def __init__(self, module: nn.Module, requests: Sequence[Request]) -> None:
        self.module = module
        self._requested = requested = RequestsByPoint(requests)
        self._names = {p.split(".")[1] for p in requested.by_point if p.startswith("ops.")}
        self._only_watches, self._has_graph, wants_attention = True, False, False
        for request in requests:
            if request.on_part is not None or request.point.startswith("attention."):
                wants_attention = True
            if request.effect != "watch" or request.side != "output" or request.on_gradient:
                self._only_watches = False
            if request.effect == "graph":
                self._has_graph = True
        self.attention = Recogniser(requested) if wants_attention else None
        self._counts: dict[str, int] = defaultdict(int)
        self._edited_views: list[tuple[Request, Callable[[], bool]]] = []

    # --- One call -----------------------------------------------------------------------------

    def run(self, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if isinstance(self.module, HAVE_FUSED_PATHS) and self._must_stay_fused(args, kwargs):
            return forward(*args, **kwargs)
        self._frame = own_frame()
        try:
            insert_mode(self)
            output = forward(*args, **kwargs)
        finally:
            self._frame = None
            remove_mode(self)
        if backward_pass_id() == -1:
            self._check_at_end()
        return output

    def _must_stay_fused(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether one of torch's own transformer modules has to run without the mode.

        Under a mode these leave their fused path, which changes rounding and so earns a warning. A
        nested tensor works only on that path.
        """
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not would_take_fused_path(self.module, tensors):
            return False
        remedy = "Call torch.backends.mha.set_fastpath_enabled(False) to run it so throughout."
        requests = [each for at_point in self._requested.by_point.values() for each in at_point]
        if tensors[0].is_nested:
            if requests:
                raise HookError(
                    message_for(
                        requests[0],
                        "was given a nested tensor, which only torch's fused path takes, and that "
                        f"has no values inside. {remedy}",
                    )
                )
            return True
        for request in requests:
            advise_once(
                request,
                "has to leave torch's fused fast path to show what is inside, so its output "
                f"differs by rounding. {remedy}",
            )
        return False

    def _check_at_end(self) -> None:
        """Raise for requests that were not served, and tell listeners of the attentions found."""
        requested, attention = self._requested, self.attention
        for request, was_written in self._edited_views:
            if was_written():
                refuse(
                    [request],
                    f"has a view at {request.point!r}, and the edit gave a new tensor. The forward "
                    "then wrote into one of the two, which the other missed. Edit the operation "
                    "that writes, or one after it.",
                )
        if attention is not None and (failure := attention.first_failure(self._was_idle)):
            raise self._missing(*failure)
        for point, requests in requested.by_point.items():
            if point not in requested.reached and point.startswith("ops."):
                raise self._missing(requests[0], "")
        for listener in requested.listeners:
            if listener.on_part is not None and attention is not None:
                for part in attention.found():
                    listener.on_part(*part)

    def _was_idle(self) -> bool:
        """Whether the call ran none of the module's children or, if it has none, no operation."""
        if next(self.module.children(), None) is None:
            return not any(self._counts.values())
        return not self.has_called_child

    def _missing(self, request: Request, reason: str) -> PathError:
        ops = [f"ops.{n}.0" + f" to {c - 1}" * (c > 1) for n, c in self._counts.items() if c]
        parts = [] if self.attention is None else [path for path, *_ in self.attention.found()]
        return PathError(
            f"This call of {module_label(request.module_name)!r} has nothing at "
            f"{request.point!r}{reason}. Its paths are "
            f"{', '.join(['input', *ops, *parts[:_MOST_PARTS_SHOWN], 'output'])}. What its "
            "children compute is at their own paths, and hookkit.list_paths shows them all."
        )

    # --- One operation ------------------------------------------------------------------------

    @eager_unless_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            # The forward calls compiled code. That runs as plain Python, where it can be followed,
            # unless it must be one graph, as in `torch.cond`. Then its operations do not count.
            break_graph_if_allowed("hookkit follows the operations of this forward")
            if not is_flex_kernel(func):
                return func(*args, **kwargs)
            call_in_graph(show_modes, args[0])  # so that we see this operator when the graph runs
            result = func(*args, **kwargs)
            call_in_graph(hide_modes, args[0])
            return result
        if self.is_finished:
            return func(*args, **kwargs)
        name, attention = operation_name(func), self.attention
        if name in _QUESTIONS and name not in self._names:
            return func(*args, **kwargs)
        caller = callers_frame()
        if self._has_graph and _only_counts(name, args, kwargs):
            args, kwargs = map_leaves(Tensor.detach, (args, kwargs))
        if (
            (attention is not None and name in STEPS)
            or name in self._names
            or self._requested.listeners
            or func is multi_head_attention_forward
        ):
            result = self._operation(self._origin(func, caller), func, types, args, kwargs)
        else:
            result = func(*args, **kwargs)
            # Counted only for the message that lists the paths.
            if isinstance(result, Tensor | list) or type(result) is tuple:
                self._counts[name] += self._origin(func, caller).runner is Runner.FORWARD
        if attention is not None and name not in STEPS:
            attention.notice(name, args, kwargs, result)
        return result

    def _origin(self, func: Any, caller: Frame) -> Origin:
        """Who ran an operation. It also notes kernels that may hide an attention, for messages."""
        origin = origin_of(self.module, caller, self._frame, through_graphs=is_flex_kernel(func))
        if self.attention is not None:
            if origin.runner is Runner.KERNEL:
                self.attention.closed_kernel = "compiled code or a custom autograd.Function"
            elif origin.runner is Runner.FORWARD and is_closed_kernel(func):
                self.attention.closed_kernel = f"the kernel {operation_name(func)}"
        return origin

    def _operation(self, origin: Origin, func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run an operation that may matter to a tool. If it is the forward's own, number it."""
        name, requested = operation_name(func), self._requested
        if origin.runner is Runner.OTHER:
            return func(*args, **kwargs)
        if origin.runner is Runner.CHILD and name != "softmax":
            return func(*args, **kwargs)
        if origin.runner is Runner.KERNEL:
            result = func(*args, **kwargs)
            listeners = [each for each in requested.listeners if each.sees_kernels]
            _notify(listeners, f"ops.{name}", origin.source, (args, kwargs), result, 0)
            return result
        if origin.in_checkpoint:  # also in a recomputation, which makes its inner regions anew
            self._repeat_in_recomputation((*args, *kwargs.values()))
        if func is multi_head_attention_forward:  # written in Python, and so open to us
            if self.attention is not None:
                self.attention.folds.known_heads = args[4]
            with self:
                return run_body_of(func, types, args, kwargs)
        run = func
        if self.attention is not None and name in STEPS:
            run = partial(self.attention.step, name, func, origin.source)
        if origin.runner is not Runner.FORWARD:
            return run(*args, **kwargs)

        point, first_node = f"ops.{name}.{self._counts[name]}", next_node_number()
        self._counts[name] += 1
        if point not in requested.by_point:
            result = run(*args, **kwargs)
        else:
            self._advise_if_moved(point, origin.source)
            if self._only_watches and name != "setitem":  # which needs no names for the arguments
                result = requested.visit(point, "output", run(*args, **kwargs))
            else:
                result = self._requested_operation(point, func, run, args, kwargs)
            if len(requested.reached) == len(requested.by_point):
                self.is_finished = not (self.attention or requested.listeners or self._has_graph)
        _notify(requested.listeners, point, origin.source, (args, kwargs), result, first_node)
        return result

    def _requested_operation(
        self, point: str, func: Any, run: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        """Run an operation whose arguments, result or gradients a tool reads or replaces."""
        requested, parameters = self._requested, parameters_of(func, len(args))
        given = parameters.by_name(args, kwargs)
        target = written_argument(func, given)
        named = requested.visit(point, "input", given, partial(_locate_argument, parameters))
        if target is not None and named[target] is not given[target]:
            # The caller counts on the write reaching its own tensor.
            named = named | {target: _overwrite(given[target], named[target])}
        edits = requested.at(point, "edit")

        def call(arguments: Kwargs) -> Any:
            if target is not None and edits:
                # `x.relu_()` saves its result for backward, and writing the edit into `x` would
                # spoil that. So the operation works on a copy.
                with outside_dispatch_modes():
                    arguments = arguments | {target: arguments[target].clone()}
            if self.attention is not None:
                self.attention.replace(given, arguments)
            rest = dict(arguments)
            result = run(*[rest.pop(name) for name in parameters.positional], **rest)
            return arguments[target] if result is None and target is not None else result

        operation: Callable[[Kwargs], Any] = call
        for request in requested.by_point[point]:
            if request.on_gradient is not None and request.side == "input":
                hook = partial(pass_gradient, request)
                operation = partial(hook_arguments, operation, hook=hook, name=place_of(request))
        first_node = next_node_number()
        result = operation(named)
        final = requested.visit(point, "output", result, made_since=first_node)
        if self.attention is not None:
            self.attention.replace(result, final)
        if target is None:
            for request in requested.by_point[point]:
                if request.effect == "edit":
                    self._note_edited_views(request, given, named, result, final)
            return final
        if final is not given[target]:  # the caller may drop what an in-place operation returns
            final = _overwrite(given[target], final)
        return None if operation_name(func) == "setitem" else final

    def _advise_if_moved(self, point: str, source: Source) -> None:
        """Warn if a point is on another source line than it was in the module's first call."""
        for request in self._requested.by_point[point]:
            first = request.notes.setdefault((request.module_name, point), source)
            if (first.code.co_filename, first.line) != (source.code.co_filename, source.line):
                advise_once(
                    request,
                    f"took another branch, so {point!r} moved from {first} to {source}. It may "
                    "not be the same value: compare the two calls with hookkit.list_paths.",
                    key=("moved", point),
                )

    def _note_edited_views(
        self, request: Request, given: Kwargs, named: Kwargs, result: Any, final: Any
    ) -> None:
        """Note where an edit has parted a view from its base, so that a later write is refused.

        In `out[:, :16].copy_(v)`, a new tensor in place of the slice would take the write, and
        `out` would miss it. So would a slice of a new tensor, if the argument `out` was edited.
        """
        pairs = list(zip(leaves(result), leaves(final), strict=False))
        for (_, own), (_, used) in zip(leaves(given), leaves(named), strict=False):
            for (_, made), (_, new) in pairs:
                if _address(made) == _address(used) != 0 and _address(new) != _address(own):
                    with outside_dispatch_modes():
                        self._edited_views.append((request, write_detector([own, new])))

    # --- A checkpoint that the forward itself begins ------------------------------------------

    def _repeat_in_recomputation(self, args: Args) -> None:
        """Have the checkpoints that this `forward` began recompute under a mode too.

        Such a region is recomputed with no call of the module, so no hook would install the mode,
        and backward would use values without the edits.
        """
        attention, requested = self.attention, self._requested
        live = [request for request in requested.requests if request.effect != "watch"]
        for region in enclosing_recomputations(until=self._frame) if live else ():
            if isinstance(region, Recomputation) and requested not in region.contexts:
                at_attention = [each for each in live if each.point.startswith("attention.")]
                if attention is not None and at_attention and attention.is_under_way(args):
                    raise HookError(
                        message_for(
                            at_attention[0],
                            "checkpoints only a part of its attention, which cannot be recognised "
                            "when it is recomputed. Use an ops path.",
                        )
                    )
                resume = Recogniser if attention is None else attention.from_here()
                counts = self._counts.copy()
                region.contexts[requested] = partial(
                    _mode_for_recomputation, self.module, live, counts, resume
                )


@contextmanager
def _mode_for_recomputation(
    module: nn.Module,
    requests: Sequence[Request],
    counts: dict[str, int],
    resume: Callable[[RequestsByPoint], Recogniser],
) -> Iterator[None]:
    """Put a recomputed region under a mode that numbers its operations from `counts` on."""
    call = OperationMode(module, requests)
    call._counts = counts.copy()
    if call.attention is not None:
        call.attention = resume(call._requested)
    try:
        insert_mode(call)
        yield
    finally:
        remove_mode(call)


def _notify(
    listeners: list[Request], point: str, source: Source, arguments: Any, result: Any, node: int
) -> None:
    """Tell listeners of an operation. For `setitem`, the tensor written to counts as the result."""
    result = arguments[0][0] if point.startswith("ops.setitem") else result
    for listener in listeners:
        assert listener.on_operation is not None
        with outside_dispatch_modes():
            listener.on_operation(point, source, arguments, result, node)


def _only_counts(name: str, args: Args, kwargs: Kwargs) -> bool:
    """Whether an operation gives counts or indices, and fails on tensors that are in a graph.

    A router's `histc(experts.float()).cumsum(0, dtype=torch.int32)` never meets one, until a
    capture starts a graph at one of these values.
    """
    dtype = kwargs.get("dtype")
    is_integer = isinstance(dtype, torch.dtype) and not (
        dtype.is_floating_point or dtype.is_complex
    )
    return name in ("histc", "histogram", "bincount") or (is_integer and name in _REDUCTIONS)


def _locate_argument(parameters: ForwardParameters, named: Kwargs, path: str) -> tuple[Kwargs, str]:
    return parameters.locate(dict(named), path)


def _overwrite(target: Tensor, values: Tensor) -> Tensor:
    """Write `values` into `target`, which the caller of an in-place operation still holds."""
    with outside_dispatch_modes():
        if _address(values) != _address(target):
            return target.copy_(values)
        if target.is_inference() or isinstance(target, nn.Parameter):
            return values
        # The same memory, so no edit: a capture has started a graph, which `target` now joins.
        with unseen_write(target):
            return target.copy_(values)


def _address(tensor: Tensor) -> int:
    """Where a tensor's storage begins, or 0 if it has none that can be compared."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    try:
        return tensor.untyped_storage().data_ptr() if is_plain else 0
    except (RuntimeError, NotImplementedError):  # a wrapper of `torch.func` has no storage
        return 0
