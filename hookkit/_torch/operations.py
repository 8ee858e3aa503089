"""Function modes, which see each operation of a `forward`, and what torch says of an operation."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookkit._torch import function, require, versions
from hookkit._torch.tables import weights_under

_INSIDE = "paths inside a forward"
_TOOLS = "gradient hooks and the tools"

_without_torch_function = function("torch._C.DisableTorchFunction", _TOOLS)
_push_dispatch_mode = function("torch._C._push_on_torch_dispatch_stack", _TOOLS)
_pop_dispatch_mode = function("torch._C._pop_torch_dispatch_stack", _TOOLS)
_dispatch_mode_at = function("torch._C._get_dispatch_stack_at", _TOOLS)
_dispatch_depth = function("torch._C._len_torch_dispatch_stack", _TOOLS)
_NOTHING = nullcontext()


def outside_modes() -> AbstractContextManager[object]:
    """A context in which no mode, and no `__torch_function__` of a subclass, sees what we do."""
    return _without_both() if _dispatch_depth() else _without_torch_function()


def outside_dispatch_modes() -> AbstractContextManager[object]:
    """A context in which no dispatch mode sees what we do, while tensor subclasses work as ever.

    Selective checkpointing is such a mode. It hands back saved results by operation and count, so
    an operation of ours that ran in forward and not in the recomputation would shift them all.
    """
    return _without_dispatch_modes() if _dispatch_depth() else _NOTHING


def has_dispatch_modes() -> bool:
    return bool(_dispatch_depth())


@contextmanager
def _without_both() -> Iterator[None]:
    with _without_torch_function(), _without_dispatch_modes():
        yield


@contextmanager
def _without_dispatch_modes() -> Iterator[None]:
    """Take the dispatch modes off the stack for a while, except those for tracing and fakes."""
    removed = []
    try:
        while (depth := _dispatch_depth()) and not _is_torchs_own(_dispatch_mode_at(depth - 1)):
            removed.append(_pop_dispatch_mode(None))
        yield
    finally:
        while removed:
            _push_dispatch_mode(removed.pop())


def _is_torchs_own(mode: object) -> bool:
    return hasattr(mode, "_mode_key")


_push = function("torch._C._push_on_torch_function_stack", _INSIDE)
_pop = function("torch._C._pop_torch_function_stack", _INSIDE)
_depth = function("torch._C._len_torch_function_stack", _INSIDE)


class _Inserted(threading.local):
    def __init__(self) -> None:
        self.modes: list[TorchFunctionMode] = []
        self.shown = 0


_inserted = _Inserted()


def insert_mode(mode: TorchFunctionMode, below: int = 0) -> None:
    """Put a mode on this thread's stack, under the `below` topmost ones."""
    above = [_pop() for _ in range(min(below, _depth()))] if below else []
    _push(mode)
    _inserted.modes.append(mode)
    while above:
        _push(above.pop())


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Take a mode off the stack wherever it is, and say how many lay above it.

    `with` would pop the topmost, which may be that of a `with torch.device(...)` in the forward.
    """
    above, is_found = [], False
    while _depth() and not (is_found := (top := _pop()) is mode):
        above.append(top)
    count = len(above)
    _inserted.modes = [each for each in _inserted.modes if each is not mode]
    while above:
        _push(above.pop())
    return count if is_found else None


def show_modes(tensor: Tensor) -> None:
    """Put our modes back on the stack inside a compiled graph, where torch 2.16 takes them off."""
    if not _depth() and not hasattr(tensor, "fake_mode") and not torch.compiler.is_compiling():
        _inserted.shown = len(_inserted.modes)
        for mode in _inserted.modes:
            _push(mode)


def hide_modes(_: Tensor) -> None:
    """Undo `show_modes`. After an exception, torch puts the whole stack back by itself."""
    count, _inserted.shown = _inserted.shown, 0
    while count and _depth():
        count -= 1
        _pop()


def run_body_of(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a function of torch's that is written in Python, without handing it to a mode again."""
    versions.INSIDE_MULTI_HEAD.demand()
    return require("torch.overrides.redispatch_function", _INSIDE)(func, types, args, kwargs)


def schemas_of(func: Any) -> list[tuple[list[str], list[str], dict[str, Any]]]:
    """For each overload of a built-in: its positional names, all its names, and its defaults."""
    if hasattr(func, "_schema"):
        overloads = [func]
    else:
        name = getattr(func, "__name__", "")
        packet: Any = func if hasattr(func, "overloads") else getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return [
        (
            [each.name for each in arguments if not each.kwarg_only],
            [each.name for each in arguments],
            {each.name: each.default_value for each in arguments if each.has_default_value()},
        )
        for arguments in (overload._schema.arguments for overload in overloads)
        if arguments and ("Tensor" in str(arguments[0].type) or len(overloads) == 1)
    ]


def softmax_as_fused(scores: Tensor) -> Tensor:
    """Over the last dimension. As in the fused kernels, a row of only `-inf` gives zeros."""
    probs: Tensor = require("torch._safe_softmax", "attention.probs")(scores, -1)
    return probs


def _is_causal_bias(mask: Tensor) -> bool:
    biases: Any = sys.modules.get("torch.nn.attention.bias")  # importing it would load Dynamo
    return biases is not None and type(mask) is biases.CausalBias


def is_known_mask(mask: Tensor, query: Tensor) -> bool:
    """Whether we know what `scaled_dot_product_attention` does with a mask of this class."""
    return type(mask) in (Tensor, nn.Parameter, type(query)) or _is_causal_bias(mask)


def plain_mask(mask: Any, device: torch.device) -> Tensor:
    """The mask as an ordinary tensor. That of `causal_lower_right` holds no numbers until asked."""
    plain: Tensor = mask._materialize(device) if _is_causal_bias(mask) else mask
    return plain


def is_flex_kernel(func: object) -> bool:
    """Whether this is the operator that `flex_attention` ends in."""
    return type(func).__name__ == "FlexAttentionHOP"


def run_flex_kernel(kernel: Any, *args: Any) -> Sequence[Tensor]:
    """Call the operator that `flex_attention` ends in.

    Its `score_mod` has mostly been traced to a graph already. If our hooks broke a compiled graph
    before that, it is traced here as `flex_attention` would, or the tensors that it closes over
    would get no gradient.
    """
    if isinstance(args[3], nn.Module) or not torch.is_grad_enabled():
        return [*kernel(*args)]
    with require("torch._higher_order_ops.utils.setup_compilation_env", _INSIDE)() as backend:
        traced = torch.compile(lambda *args: kernel(*args), backend=backend, fullgraph=True)
        # If Dynamo gave up on `flex_attention`'s frame, two empty defaults follow,
        # and it does not take those.
        return [*traced(*args[:7])]


def flex_scores(query: Tensor, key: Tensor, *options: Any) -> Tensor:
    """The scores of `flex_attention`, after `score_mod` and the mask.

    `options` follow the values.
    """
    module = import_module("torch._higher_order_ops.flex_attention")
    scores: Tensor = module._math_attention_inner(query, key, None, *options)[1]
    return scores


def is_closed_kernel(func: Any) -> bool:
    """Whether this is another library's operator, or one of torch's own attention kernels."""
    name = getattr(func, "__name__", "")
    namespace = getattr(func, "_qualified_op_name", None) or getattr(func, "namespace", "aten")
    return not str(namespace).startswith(("aten", "prim", "profiler")) or (
        "attention" in name and name != "multi_head_attention_forward"
    )


CONVERTS_WEIGHTS = getattr(getattr(nn.Module, "_apply", None), "__code__", None)
"""What `module.to(...)` and its like run."""

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_COMPILER = "_dynamo/convert_frame.py", "_functorch/_aot_autograd", "_inductor"
_GRAPHS = "<eval_with_key>", *(os.path.join(TORCH_FOLDER, *name.split("/")) for name in _COMPILER)
_COMPILE_WRAPPERS = os.path.join(TORCH_FOLDER, "_dynamo", "eval_frame.py")


def is_graph_code(code: CodeType) -> bool:
    """Whether this is an fx graph's code, or what makes or runs one for `torch.compile`."""
    return code.co_filename.startswith(_GRAPHS)


def is_compile_code(code: CodeType) -> bool:
    """Whether this is what `torch.compile(function)` gave."""
    return code.co_name == "compile_wrapper" and code.co_filename == _COMPILE_WRAPPERS


HAVE_FUSED_PATHS = nn.MultiheadAttention, nn.TransformerEncoderLayer


def would_take_fused_path(module: nn.Module, tensors: list[Tensor]) -> bool:
    """Whether one of torch's modules would run as one kernel, if no mode were watching it."""
    attention = module.self_attn if isinstance(module, nn.TransformerEncoderLayer) else module
    if not isinstance(attention, nn.MultiheadAttention) or module.training or not tensors:
        return False
    is_self_attention = attention is not module or all(t is tensors[0] for t in tensors[:3])
    has_graph = torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (*tensors, *weights_under(module))
    )
    return (
        torch.backends.mha.get_fastpath_enabled()
        and is_self_attention
        and attention.batch_first
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and tensors[0].dim() == 3
        and not (has_graph or torch.is_autocast_enabled())
    )
