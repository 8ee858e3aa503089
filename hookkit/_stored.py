"""The names by which pickles find hookkit's classes and functions, wherever those are defined.

A pickle holds a module's path and a name in it, so moving a class would make old files unreadable.
New pickles therefore say `hookkit.Capture` for what is public, and `hookkit._stored.Watch` for all
else. Old ones have the paths of their release, which `FORMER_MODULES` keeps importable.

To move or rename something that is stored, change its row in `HOMES`. Drop a key only when its
name becomes public. The names of attributes and methods are in the files too, and so must stay.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

HOMES = {
    "AroundEntry": "_entries.around",
    "AroundHooks": "_entries.around",
    "Batches": "tools._records.batches",
    "FormerHookRow": "_listing",
    "ForwardAdapter": "_entries.adapters",
    "GradientHook": "_backward.hooks",
    "Gradients": "tools._records.captures",
    "GroupHandle": "_entries.handles",
    "HookInfo": "_listing:FormerHookRow",
    "InstanceForward": "_entries.around",
    "LeftoverHook": "_entries.temporary",
    "MissingExtraError": "_errors",
    "NoSuchInputError": "tools._runtime.place",
    "NotCaptured": "_tree.placeholder",
    "NotScriptableError": "_errors",
    "PreAdapter": "_entries.adapters",
    "Spent": "_entries.temporary:LeftoverHook",
    "TooOldError": "_torch.versions",
    "TorchHandle": "_entries.handles",
    "Watch": "_backward.watch",
    "WriteError": "tools._storage.writer",
    "_AbsentError": "tools._records.captures",
    "_NotATensorError": "tools._patch.edit",
    "_NotScriptableError": "_errors:NotScriptableError",
    "_NotTheResultError": "tools._runtime.block",
    "first_calls": "tools._records.call_list",
    "from_pickle": "tools._records.stores",
    "reopen": "tools._storage.reader",
    "short_adapter": "_entries.adapters",
    "table_with_reader": "_entries.tables",
}
"""For each private name in a pickle: today's module, and today's name if that is another."""

FORMER_MODULES = (
    *("_adapters", "_around", "_callers", "_calls", "_calls.block", "_handle", "_local"),
    *("_tables", "tools._calls", "tools._compare", "tools._editing", "tools._editing.edit"),
    *("tools._extras", "tools._list_paths", "tools._paths", "tools._reports"),
    *("tools._reports.grid", "tools._reports.reading", "tools._reports.summary", "tools._select"),
    *("tools._skip", "tools._stores", "tools._summary"),
)
"""Those that a release had and that are gone. One that still exists imports `__getattr__`."""


def stored(definition: T) -> T:
    """Make pickles name a private class or function through this module. It needs a row above."""
    definition.__module__ = __name__
    return definition


def publish(names: dict[str, Any]) -> None:
    """Make pickles, and tracebacks too, give these classes and functions their public names."""
    for value in names.values():
        if isinstance(value, type | FunctionType) and value.__module__.startswith("hookkit."):
            value.__module__ = "hookkit"


def __getattr__(name: str) -> Any:
    """What a pickle of any release means by `name`."""
    if name in HOMES:
        module, _, renamed = HOMES[name].partition(":")
        return getattr(import_module(f"hookkit.{module}"), renamed or name)
    package = sys.modules["hookkit"]
    if name.startswith("_") or name not in vars(package).get("__all__", ()):
        raise AttributeError(f"hookkit has stored nothing under the name {name!r}")
    return getattr(package, name)


for _path in FORMER_MODULES:  # an import looks here before it looks for a file
    _module = sys.modules[f"hookkit.{_path}"] = ModuleType(f"hookkit.{_path}")
    vars(_module)["__getattr__"] = __getattr__
