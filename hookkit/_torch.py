"""Every use of torch's private API, each with its reason.

`tests/test_private_api.py` pins the behaviour of each, and checks that no other file uses any.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, Final, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.autograd.graph import Node
from torch.nn import Module
from torch.nn.modules import module as module_globals
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

# --- A module's hook tables -------------------------------------------------------------------
# Other libraries read, edit and copy these tables, so hooks kept anywhere else get lost.

PRE_HOOKS: Final = "_forward_pre_hooks"
PRE_KWARGS: Final = "_forward_pre_hooks_with_kwargs"
FORWARD_HOOKS: Final = "_forward_hooks"
FORWARD_KWARGS: Final = "_forward_hooks_with_kwargs"
FORWARD_ALWAYS: Final = "_forward_hooks_always_called"
NATIVE_BACKWARD_HOOKS: Final = "_backward_hooks"
NATIVE_BACKWARD_PRE_HOOKS: Final = "_backward_pre_hooks"
FORWARD_TABLES: Final = (PRE_HOOKS, PRE_KWARGS, FORWARD_HOOKS, FORWARD_KWARGS, FORWARD_ALWAYS)
ALL_TABLES: Final = (*FORWARD_TABLES, NATIVE_BACKWARD_HOOKS, NATIVE_BACKWARD_PRE_HOOKS)

_GLOBAL_PRE = module_globals._global_forward_pre_hooks
_GLOBAL_FORWARD = module_globals._global_forward_hooks
_GLOBAL_BACKWARD = module_globals._global_backward_hooks
_GLOBAL_BACKWARD_PRE = module_globals._global_backward_pre_hooks
_MODULE_CALL = Module._wrapped_call_impl
is_jit_tracing: Callable[[], bool] = _C._is_tracing


def needs_torch_dispatch(state: dict[str, Any]) -> bool:
    """Whether a call must go through `Module.__call__`. `state` is the module's `__dict__`."""
    try:
        return not not (  # noqa: SIM208 (faster than calling bool)
            state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "_compiled_call_impl" in state
            or _GLOBAL_PRE
            or _GLOBAL_FORWARD
            or _GLOBAL_BACKWARD
            or _GLOBAL_BACKWARD_PRE
            or Module.__call__ is not _MODULE_CALL  # fx and export patch it
            or profiler._is_profiler_enabled  # it finds modules by torch's own frame
            or is_jit_tracing()
        )
    except KeyError:  # `__init__` has not run, which torch will report
        return True


def has_own_dispatch(cls: type[nn.Module]) -> bool:
    """Whether a class replaces the inner half of `Module.__call__`."""
    return cls._call_impl is not Module._call_impl


def has_forward(module: nn.Module) -> bool:
    """False for containers such as `ModuleList`, which are never called."""
    forward = getattr(module, "forward", None)
    return forward is not None and getattr(forward, "__func__", None) is not Module.forward


children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
"""A module's children under every name. `named_children` leaves out a child's second name."""


IS_REPLICA: Final = "_is_replica"
"""An attribute of each module that `DataParallel` made, which shares the original's tables."""


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the result of `torch.compile(module)`, or had `.compile()` called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def kwargs_of_current_call() -> dict[str, Any]:
    """The keyword arguments that torch holds for the hook that it is now running.

    torch withholds them once a hook's `with_kwargs` flag is gone: after quantization has copied
    the hook, or when the hook was removed earlier in this call.
    """
    for frame in _frames(sys._getframe(1)):
        if frame.f_globals is vars(module_globals) and "kwargs" in frame.f_locals:
            kwargs: dict[str, Any] = frame.f_locals["kwargs"]
            return kwargs
    return {}


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


# --- Dynamo -----------------------------------------------------------------------------------
# `torch.compiler.disable` would import Dynamo, which takes a second. These do not.


def _skip_frames(function: F, *, callees_too: bool) -> F:
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def inline_only(function: F) -> F:
    """Let Dynamo inline a function, but never compile it alone: its callees are compiled instead.

    One function that serves every hook would soon use up Dynamo's 8 compilations per code object.
    """
    return _skip_frames(function, callees_too=False)


def eager_unless_inlined(function: F) -> F:
    """Run a function and all that it calls as plain Python, except where Dynamo inlines it."""
    return _skip_frames(function, callees_too=True)


def always_eager(function: F) -> F:
    """`torch.compiler.disable`: Dynamo breaks its graph at a call, and leaves all of it alone."""
    vars(function).update(
        _torchdynamo_disable=True, _torchdynamo_disable_msg="hookkit runs this as plain Python"
    )
    return eager_unless_inlined(function)


def break_graph(reason: str) -> None:
    """Make Dynamo, which is tracing the caller, leave the module's call to plain Python."""
    torch._dynamo.graph_break(msg=reason)


def break_graph_if_written(clone: Tensor, reason: str) -> None:
    """Traced code sees only a symbol for a version counter, but the tracer knows the number."""
    from torch._dynamo.comptime import comptime

    comptime(_break_if_written)


def _break_if_written(tracer: Any) -> None:
    if tracer.get_local("clone").as_fake()._version:
        tracer.graph_break(tracer.get_local("reason").as_python_constant())


def break_graph_if_base_is_known(view: Tensor, reason: str) -> None:
    """Lets pass only a view of something that the model never held, as a 3-D `linear` gives."""
    from torch._dynamo.comptime import comptime

    comptime(_break_if_base_is_known)


def _break_if_base_is_known(tracer: Any) -> None:
    view = tracer.get_local("view")
    sources = [node.meta.get("example_value") for node in view.as_proxy().node.all_input_nodes]
    if any(isinstance(s, Tensor) and owner_of(s) is view.as_fake()._base for s in sources):
        tracer.graph_break(tracer.get_local("reason").as_python_constant())


def constant_under_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_being_exported() -> bool:
    """Whether fx, `torch.export` or `jit.trace` is recording a program that outlives its hooks."""
    return Module.__call__ is not _MODULE_CALL or is_jit_tracing() or torch.compiler.is_exporting()


# --- Tensors ----------------------------------------------------------------------------------

base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that a view looks into. An in-place write on the view changes *its* history."""


def owner_of(tensor: Tensor) -> Tensor:
    """A view's base, or else the tensor itself. Dynamo can trace this, unlike `base_of`."""
    return tensor if tensor._base is None else tensor._base


version_of: Callable[[Tensor], int] = attrgetter("_version")
"""The count of in-place writes, shared by all views and detached aliases of one tensor."""


def is_held_by_others(tensor: Tensor) -> bool:
    """Whether a view of this tensor exists, or a node has saved this very object."""
    count: int = tensor._use_count()  # type: ignore[attr-defined]
    return count > 1


set_versions: Callable[[Sequence[Tensor], Sequence[int]], None] = (
    _C._autograd._unsafe_set_version_counter
)
"""Hides an in-place operation that changed no data from the checks on saved tensors."""

without_torch_function: Callable[[], Any] = _C.DisableTorchFunctionSubclass
"""A context in which tensor subclasses do not intercept our bookkeeping."""

forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
set_forward_ad_enabled: Callable[[bool], None] = _C._set_fwd_grad_enabled
"""Keeps our in-place marks away from the tangents of forward-mode AD."""

in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
_is_wrapper: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor


def layers_of(tensor: Tensor) -> list[Tensor]:
    """A tensor, then each that `torch.func` has wrapped inside it. Each has a graph of its own."""
    layers = [tensor]
    while _is_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
        layers.append(tensor)
    return layers


def has_own_kernels(tensor: Tensor) -> bool:
    """Whether this is a subclass, such as `DTensor`, that implements only some operators."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


tensor_hooks_of: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")


def add_tensor_hook(tensor: Tensor, node: Node, hook: Callable[[Tensor], Tensor | None]) -> None:
    """`tensor.register_hook`, leaving the tensor as it was: the hook belongs to `node` alone."""
    users_hooks = tensor._backward_hooks
    tensor._backward_hooks = {0: hook}
    node._register_hook_dict(tensor)
    tensor._backward_hooks = users_hooks


# --- The autograd engine ----------------------------------------------------------------------

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that this thread's next node will get. The engine runs higher numbers first."""


node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


def is_latest(node: Node) -> bool:
    """Whether this thread has made no node since this one."""
    return node_number(node) + 1 == next_node_number()


backward_pass_id: Callable[[], int] = _C._current_graph_task_id
"""A number unique to the running backward pass, or -1 outside one."""

will_run: Callable[[Node], bool] = _C._will_engine_execute_node
"""Whether the running backward pass includes a node."""

after_backward_pass: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
"""Runs a callback when the pass ends. If the pass fails, the callback is dropped."""

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def backward_roots() -> list[Node]:
    """The nodes that the running backward pass started from.

    The engine does not tell, so they are read from the frame that started it. On a GPU that frame
    is in another thread, where it is recognised by the nodes below its roots.
    """
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]  # this very frame, which must not end up in its own locals
    for top in (sys._getframe(1), *stacks.values()):
        for frame in _frames(top):
            if frame.f_code is _RUN_BACKWARD:
                starts = frame.f_locals["t_outputs"]
                nodes = [s.grad_fn if isinstance(s, Tensor) else s.node for s in starts]
                roots = [node for node in nodes if node is not None]
                if any(_is_in_this_pass(root) for root in roots):
                    return roots
    return []


def _is_in_this_pass(root: Node) -> bool:
    # `will_run` knows nothing of a lone root, and refuses to answer for a leaf's node.
    near = [root, *(node for node, _ in root.next_functions if node is not None)]
    inner = [node for node in near if node.next_functions]
    return root is _C._current_autograd_node() or any(will_run(node) for node in inner)


# --- Activation checkpointing -----------------------------------------------------------------


def enclosing_checkpoints(boundary: Callable[..., Any]) -> Iterator[tuple[Any, str | None]]:
    """Each region around the caller that may run again in backward, up to a frame of `boundary`.

    Yields the object that stands for the region, and the name of its attribute that recomputes
    it (`None` for an autograd `Function` of unknown habits). torch offers no way to tell which
    call a recomputation repeats, so the regions are found on the stack.
    """
    in_function = not forward_ad_enabled()  # `Function.apply` turns it off
    if torch.is_inference_mode_enabled() or not (in_function or torch.is_grad_enabled()):
        return
    yield from _checkpoint_that_saves_tensors()
    for frame in _frames(sys._getframe(1)):
        code = frame.f_code
        if code is boundary.__code__:
            return
        if "gen" in code.co_varnames and _is_checkpoint_frame(frame):
            steps = frame.f_locals.get("gen")
            if steps is not None and steps.gi_frame is not None:
                yield steps.gi_frame.f_locals["new_frame"], "recompute_fn"
        elif in_function and code.co_name == "forward" and code.co_varnames:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, torch.autograd.function.BackwardCFunction):
                yield context, "run_function" if hasattr(context, "run_function") else None


def in_torch_recomputation() -> bool:
    """Whether the caller, inside a backward pass, is being run by `torch.utils.checkpoint`."""
    return any(map(_is_checkpoint_frame, _frames(sys._getframe(1))))


def _is_checkpoint_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def _checkpoint_that_saves_tensors() -> Iterator[tuple[Any, str]]:
    # The composable checkpoint works through module hooks, and leaves no frame on the stack.
    pack, _ = _C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    for cell in getattr(pack, "__closure__", None) or ():
        if type(cell.cell_contents).__name__ == "_CheckpointFrame":
            yield cell.cell_contents, "recompute_fn"


# --- Containers -------------------------------------------------------------------------------

PYTREE_CLASSES: Final = _pytree.SUPPORTED_NODES
"""The classes registered with torch's pytree, each with `flatten_fn` and `unflatten_fn`."""


def pytree_keys(value: object) -> list[Any] | None:
    """The names that a pytree class gives its children, if it gives any."""
    flatten: Any = PYTREE_CLASSES[type(value)].flatten_with_keys_fn
    if flatten is None:
        return None
    return [getattr(key, dataclasses.fields(key)[0].name) for key, _ in flatten(value)[0]]
