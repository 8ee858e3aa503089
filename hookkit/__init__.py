"""Typed hooks for PyTorch modules that see every argument, output and gradient.

To read the source, start with the hook pipeline in this folder:

    _module      `HookMixin`, which gives a module typed calls and the `register_*` methods
    _pipeline    one call of such a module: pre-hooks, `forward`, forward hooks
    _register    the `register_*` functions, which work on any module
    _signature   which form a hook has, read from its parameters

`_entries/` has what those put into torch's hook tables, `_backward/` the backward and grad hooks,
and `tools/` a folder for each tool. Each folder's `__init__.py` says how to read it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from hookkit._context.callers import local
from hookkit._entries.handles import Handle, group
from hookkit._errors import (
    HookError,
    HookSignatureError,
    HookWarning,
    NonFiniteError,
    PathError,
    SelectionError,
    UsageError,
)
from hookkit._listing import HookList, HookRow, list_hooks, remove_hooks
from hookkit._module import HookableModule, HookMixin
from hookkit._module_list import ModuleList
from hookkit._parallel import DataParallel, gather, scatter
from hookkit._register import (
    register_around_hook,
    register_backward_hook,
    register_forward_hook,
    register_forward_pre_hook,
    register_grad_hook,
)
from hookkit._stored import publish
from hookkit._tree.containers import register_container
from hookkit._tree.walk import leaves, map_leaves
from hookkit._types import AroundHook, BackwardHook, ForwardHook, GradHook, PreHook

__version__ = "0.4.0"

if TYPE_CHECKING:
    from hookkit._backward import on_grad
    from hookkit.tools import (
        Anatomy,
        BlockRow,
        Capture,
        CellList,
        CellRow,
        Comparison,
        ComparisonRow,
        Monitor,
        PathList,
        PathRow,
        Place,
        Reading,
        ReadingRow,
        Summary,
        SummaryRow,
        Sweep,
        Tokens,
        Where,
        anatomy,
        capture,
        compare,
        find_nans,
        list_paths,
        load,
        monitor,
        patch,
        select,
        skip,
        sweep,
        tokens,
    )
else:
    # The tools and the gradient engine are most of the package, so they are imported on first use.
    def __getattr__(name: str) -> object:
        if name == "on_grad":
            globals()[name] = import_module("hookkit._backward").on_grad
            publish({name: globals()[name]})
            return globals()[name]
        if name not in __all__ and name != "tools":
            raise AttributeError(f"module 'hookkit' has no attribute {name!r}")
        tools = import_module("hookkit.tools")
        globals().update({each: getattr(tools, each) for each in tools.__all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Anatomy",
    "AroundHook",
    "BackwardHook",
    "BlockRow",
    "Capture",
    "CellList",
    "CellRow",
    "Comparison",
    "ComparisonRow",
    "DataParallel",
    "ForwardHook",
    "GradHook",
    "Handle",
    "HookError",
    "HookList",
    "HookMixin",
    "HookRow",
    "HookSignatureError",
    "HookWarning",
    "HookableModule",
    "ModuleList",
    "Monitor",
    "NonFiniteError",
    "PathError",
    "PathList",
    "PathRow",
    "Place",
    "PreHook",
    "Reading",
    "ReadingRow",
    "SelectionError",
    "Summary",
    "SummaryRow",
    "Sweep",
    "Tokens",
    "UsageError",
    "Where",
    "__version__",
    "anatomy",
    "capture",
    "compare",
    "find_nans",
    "gather",
    "group",
    "leaves",
    "list_hooks",
    "list_paths",
    "load",
    "local",
    "map_leaves",
    "monitor",
    "on_grad",
    "patch",
    "register_around_hook",
    "register_backward_hook",
    "register_container",
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_grad_hook",
    "remove_hooks",
    "scatter",
    "select",
    "skip",
    "sweep",
    "tokens",
]

publish({name: value for name, value in globals().items() if name in __all__})
