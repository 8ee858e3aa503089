"""Listing the hooks under a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from hookkit import _torch
from hookkit._adapters import ForwardAdapter, PreAdapter, Spent
from hookkit._errors import name_of
from hookkit._register import check_module
from hookkit._tables import WATCH_ID, tables_of
from hookkit._text import Table

_GRADIENT_KINDS = {"long": "backward", "short": "backward", "output": "grad", "input": "grad"}


class HookInfo(NamedTuple):
    """One registered hook."""

    module: str
    kind: str
    hook: Callable[..., Any]


class HookList(Table[HookInfo]):
    """Rows of `(module, kind, hook)`."""

    _columns = HookInfo._fields

    def _cell(self, column: str, value: Any) -> str:
        if column != "hook":
            return super()._cell(column, value)
        return f"partial({name_of(value.func)})" if isinstance(value, partial) else name_of(value)


def list_hooks(model: nn.Module) -> HookList:
    """The hooks on `model` and every module under it, whoever registered them, in running order.

    Each row has the module's name, the kind of hook and the callable. The kinds are
    `forward_pre`, `forward`, `backward`, `grad`, and torch's `full_backward_pre` and
    `full_backward`. The result prints as a table.
    """
    check_module(model)
    return HookList(
        [
            HookInfo(name, kind, hook)
            for name, module in model.named_modules()
            for kind, hook in hooks_on(module)
            if not isinstance(hook, Spent)
        ]
    )


def hooks_on(module: nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    tables = tables_of(module)
    for kind, table in ("forward_pre", tables.pre), ("forward", tables.forward):
        for key, entry in [*table.items()]:
            if key != WATCH_ID:
                yield kind, entry.hook if isinstance(entry, PreAdapter | ForwardAdapter) else entry
    if (watch := tables.watch()) is not None:
        yield from ((_GRADIENT_KINDS[hook.kind], hook.function) for hook in watch.hooks)
    for kind, name in (
        ("full_backward_pre", _torch.NATIVE_BACKWARD_PRE_HOOKS),
        ("full_backward", _torch.NATIVE_BACKWARD_HOOKS),
    ):
        yield from ((kind, hook) for hook in module.__dict__[name].values())
