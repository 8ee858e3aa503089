"""Listing and removing the hooks under a model."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from hookkit._entries.handles import Handle, TorchHandle
from hookkit._entries.pauses import paused_ids
from hookkit._entries.tables import (
    AROUND_ID,
    FIRST_ID,
    WATCH_ID,
    HookGroup,
    Table,
    Tables,
    tables_of,
)
from hookkit._entries.temporary import LeftoverHook, TemporaryHook, users_hook
from hookkit._errors import name_of
from hookkit._register import check_module
from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
from hookkit._stored import stored
from hookkit._text import Rows
from hookkit._torch.tables import NATIVE_BACKWARD_HOOKS, NATIVE_BACKWARD_PRE_HOOKS, lock

_GRADIENT_KINDS = {"long": "backward", "short": "backward", "output": "grad", "input": "grad"}


class HookRow(NamedTuple):
    """One registered hook. `handle` removes or pauses it, whoever registered it."""

    module: str
    kind: str
    hook: Callable[..., Any]
    handle: Handle


@stored
class FormerHookRow(namedtuple("FormerHookRow", "module kind hook")):
    """A row from a pickle of 0.2 or earlier, whose handle comes later, as an attribute."""

    handle: Any = None

    def __new__(cls, *fields: Any) -> Any:
        return HookRow(*fields) if len(fields) == 4 else super().__new__(cls, *fields)


class HookList(Rows[HookRow]):
    """Rows of `(module, kind, hook, handle)`."""

    _columns = HookRow._fields[:3]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._rows = [HookRow(row.module, row.kind, row.hook, row.handle) for row in state["_rows"]]

    def _cell(self, column: str, value: Any) -> str:
        return name_of(value) if column == "hook" else super()._cell(column, value)


def list_hooks(model: nn.Module) -> HookList:
    """The hooks on `model` and every module under it, whoever registered them, in running order.

    Each row has the module's name, the kind of hook, the callable and a handle. The kinds are
    `forward_pre`, `around`, `forward`, `backward`, `grad`, and torch's `full_backward_pre` and
    `full_backward`. The result prints as a table. A paused hook is not listed.
    """
    check_module(model)
    rows = []
    for name, module in model.named_modules():
        for kind, hook, handle in hooks_on(module):
            listed = hook.listed() if isinstance(hook, TemporaryHook) else None
            for pair in [(hook, handle)] if listed is None else listed:
                rows.append(HookRow(name, kind, *pair))
    return HookList([row for row in rows if not isinstance(row.hook, LeftoverHook)])


def remove_hooks(model: nn.Module) -> None:
    """Remove all that hookkit put on `model` and every module under it, paused hooks included.

    The hooks of torch and of other libraries stay, and so do those that torch's own methods
    registered on a module without the mixin.
    """
    check_module(model)
    with lock:
        for module in model.modules():
            for _, hook, _ in [*hooks_on(module)]:
                if isinstance(hook, TemporaryHook):
                    hook.dismiss()
        for module in model.modules():
            tables = tables_of(module)
            handles = [handle for _, _, handle in hooks_on(module)]
            for handle in (*handles, *(Handle(key, tables) for key in paused_ids(tables.pre))):
                if handle.id >= FIRST_ID:
                    handle.remove()


def hooks_on(module: nn.Module) -> Iterator[tuple[str, Callable[..., Any], Handle]]:
    """The kind, callable and handle of each hook on this one module, in running order."""
    tables = tables_of(module)

    def entries(kind: str, table: Table, *flags: Table) -> Iterator[Any]:
        for key, entry in [*table.items()]:
            if key < FIRST_ID:
                handle: Handle = TorchHandle(key, table, flags)
            else:
                home = Tables._fields.index("pre" if table is tables.pre else "forward")
                handle = Handle(key, tables, home, module)
            if key != WATCH_ID and not isinstance(entry, HookGroup):
                yield kind, users_hook(entry), handle

    def members(group_id: int, kind_of: Callable[[Any], str]) -> Iterator[Any]:
        group = tables.group(group_id)
        for key, hook in [*group.by_id.items()] if group else ():
            yield kind_of(hook), users_hook(hook.function), Handle(key, tables, 0, module)

    yield from entries("forward_pre", tables.pre, tables.pre_kwargs)
    yield from members(AROUND_ID, lambda hook: "around")
    yield from entries("forward", tables.forward, tables.forward_kwargs, tables.forward_always)
    yield from members(WATCH_ID, lambda hook: _GRADIENT_KINDS[hook.kind])
    yield from entries("full_backward_pre", module.__dict__[NATIVE_BACKWARD_PRE_HOOKS])
    yield from entries("full_backward", module.__dict__[NATIVE_BACKWARD_HOOKS])
