"""Listing the hooks under a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from typing_extensions import Self

from hookkit._adapters import Spent, users_hook
from hookkit._errors import name_of
from hookkit._handle import Handle, TorchHandle
from hookkit._register import check_module
from hookkit._tables import AROUND_ID, FIRST_ID, WATCH_ID, HookGroup, Table, Tables, tables_of
from hookkit._text import Rows
from hookkit._torch.tables import NATIVE_BACKWARD_HOOKS, NATIVE_BACKWARD_PRE_HOOKS

_GRADIENT_KINDS = {"long": "backward", "short": "backward", "output": "grad", "input": "grad"}

Listed = tuple[str, Callable[..., Any], Handle]


class _Fields(NamedTuple):
    module: str
    kind: str
    hook: Callable[..., Any]


class HookInfo(_Fields):
    """One registered hook. It unpacks into `(module, kind, hook)`.

    Attributes:
        handle: Removes or pauses the hook, whoever registered it.
    """

    handle: Handle

    def with_handle(self, handle: Handle) -> Self:
        self.handle = handle
        return self


class HookList(Rows[HookInfo]):
    """Rows of `(module, kind, hook)`."""

    _columns = HookInfo._fields

    def _cell(self, column: str, value: Any) -> str:
        return name_of(value) if column == "hook" else super()._cell(column, value)


def list_hooks(model: nn.Module) -> HookList:
    """The hooks on `model` and every module under it, whoever registered them, in running order.

    Each row has the module's name, the kind of hook and the callable, and a `.handle`. The kinds
    are `forward_pre`, `around`, `forward`, `backward`, `grad`, and torch's `full_backward_pre` and
    `full_backward`. The result prints as a table. A paused hook is not listed.
    """
    check_module(model)
    return HookList(
        [
            HookInfo(name, kind, hook).with_handle(handle)
            for name, module in model.named_modules()
            for kind, hook, handle in hooks_on(module)
            if not isinstance(hook, Spent)
        ]
    )


def hooks_on(module: nn.Module) -> Iterator[Listed]:
    tables = tables_of(module)

    def entries(kind: str, table: Table, *flags: Table) -> Iterator[Listed]:
        for key, entry in [*table.items()]:
            if key < FIRST_ID:
                handle: Handle = TorchHandle(key, table, flags)
            else:
                home = Tables._fields.index("pre" if table is tables.pre else "forward")
                handle = Handle(key, tables, home, module)
            if key != WATCH_ID and not isinstance(entry, HookGroup):
                yield kind, users_hook(entry), handle

    def members(group_id: int, kind_of: Callable[[Any], str]) -> Iterator[Listed]:
        group = tables.group(group_id)
        for key, hook in [*group.by_id.items()] if group else ():
            yield kind_of(hook), users_hook(hook.function), Handle(key, tables, 0, module)

    yield from entries("forward_pre", tables.pre, tables.pre_kwargs)
    yield from members(AROUND_ID, lambda hook: "around")
    yield from entries("forward", tables.forward, tables.forward_kwargs, tables.forward_always)
    yield from members(WATCH_ID, lambda hook: _GRADIENT_KINDS[hook.kind])
    yield from entries("full_backward_pre", module.__dict__[NATIVE_BACKWARD_PRE_HOOKS])
    yield from entries("full_backward", module.__dict__[NATIVE_BACKWARD_HOOKS])
