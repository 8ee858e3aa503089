"""Replacing a value on its way into or out of a module."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit import _torch
from hookkit._errors import HookError, UsageError, name_of
from hookkit._tables import tables_of
from hookkit._text import module_label
from hookkit._tree.walk import map_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools import _paths as paths
from hookkit.tools._block import Block, ToolHook, in_backward
from hookkit.tools._replay import Replays
from hookkit.tools._select import Where, select


def patch(
    model: nn.Module,
    where: Where,
    edit: object,
    *,
    at: str = "output",
    calls: int | Iterable[int] | None = None,
) -> AbstractContextManager[None, None]:
    """Within a `with` block, replace the value at a path of each selected module.

    Patches run before other hooks, in the order in which they were entered. Activation
    checkpointing repeats a call's edit when it recomputes the call, even after the block.

    Args:
        model: Any module.
        where: The modules, as for [`select`][hookkit.select].
        edit: A function from the old value to the new one, or a constant. A constant's tensors
            are cloned for each use, so that the model cannot write into them.
        at: A path, such as `output.0` or `input.attention_mask`.
        calls: The numbers of the calls to patch, counted per module from 0. By default, all.
    """
    if edit is None and at == "output":
        raise UsageError("patch cannot make the whole output None, which hooks take for unchanged.")
    return _Patch(select(model, where), edit, at, _call_numbers(calls))


def _call_numbers(calls: Any) -> Collection[int] | None:
    if calls is None or (isinstance(calls, range) and calls.start >= 0 and calls.step > 0):
        return calls
    try:
        numbers = frozenset(map(operator.index, calls if isinstance(calls, Iterable) else [calls]))
    except TypeError:
        numbers = frozenset([-1])
    if any(number < 0 for number in numbers):
        raise UsageError(f"calls={calls!r} must be call numbers from 0 up, such as [0, 2].")
    return numbers


_entries = itertools.count()


class _Patch(Block[bool]):
    """Keeps, for each call, whether it is patched."""

    tool = "patch"

    def __init__(
        self, modules: dict[str, nn.Module], edit: Any, at: str, calls: Collection[int] | None
    ) -> None:
        super().__init__(modules)
        self._edit, self._at, self._calls = edit, at, calls
        self.reads_inputs = paths.is_input(at)
        self._replays: Replays[bool] = Replays()
        self._patched: set[str] = set()
        self.entry = 0

    def __enter__(self) -> None:
        self.entry = next(_entries)
        self.enter()
        self._patched.clear()

    def install(self, name: str, module: nn.Module) -> None:
        # First, so that captures and transformers' `hidden_states` see the patched value.
        self.follow_calls(name, module, prepend=True)
        _order_patches(module)

    def begin(self, name: str) -> bool | None:
        if in_backward() and self._replays.current is None:
            return self._begin_unmatched_recomputation(name)
        return self._replays.call(self, name, self._is_chosen) or None

    def _is_chosen(self, name: str) -> bool:
        number = self.count(name)
        if self._calls is None or number in self._calls:
            self._patched.add(name)
            return True
        return False

    def _begin_unmatched_recomputation(self, name: str) -> bool | None:
        if name not in self._patched or _torch.in_torch_recomputation():
            return None  # it repeats a call from before the block
        if self._calls is not None:
            raise HookError(
                f"patch: {module_label(name)!r} is run again during backward by code that does not "
                "say which call it repeats. Leave out calls=, or use torch.utils.checkpoint."
            )
        return True

    def on_unknown_function(self, node: Node) -> None:
        function = name_of(node)

        def check(_: object) -> None:
            if not self.is_active:
                raise HookError(
                    f"patch: {function} may run {list(self.modules)} again, but the "
                    "patch has ended, so gradients would be wrong. Run backward inside the block."
                )

        node.register_prehook(check)

    def on_inputs(
        self, name: str, call: bool, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        named = paths.named_arguments(module, args, kwargs, self._at)
        positional = [*named][: len(args)]
        edited = self._replace(name, named)
        if not isinstance(edited, Mapping) or not all(key in edited for key in positional):
            raise HookError(
                f"patch: at='input' stands for a dict of all the arguments of "
                f"{module_label(name)!r}, so the edit must give a dict with {positional}. To edit "
                "one argument, name it, as in at='input.x'."
            )
        rest = dict(edited)
        return tuple(rest.pop(key) for key in positional), rest

    def on_output(self, name: str, call: bool, output: Any) -> Any:
        return None if self.reads_inputs else self._replace(name, output)

    def _replace(self, name: str, root: Any) -> Any:
        return paths.replace_at(root, self._at, name, partial(self._new_value, name, root))

    def _new_value(self, name: str, root: Any, old: Any) -> Any:
        if not callable(self._edit):
            return map_leaves(Tensor.clone, self._edit)
        new = self._edit(old)
        if new is None:
            raise HookError(
                f"patch: the edit {name_of(self._edit)} returned None for {self._at!r} of "
                f"{module_label(name)!r}. Return the new value, also after an in-place change. "
                f"{paths.describe(root, self._at)}"
            )
        return new

    def complaint(self) -> str | None:
        missed = {name: self.count(name) for name in self.counters if name not in self._patched}
        never_ran = super().complaint()
        if not (missed and self._calls):
            return never_ran
        too_few = f"patch: none of the chosen calls came. Modules ran this many times: {missed}."
        return f"{never_ran} {too_few}" if never_ran else too_few


def _order_patches(module: nn.Module) -> None:
    """Prepending put the newest patch first, where the oldest belongs."""
    tables = tables_of(module)
    for table in tables.pre, tables.forward:
        hooks = {key: getattr(entry, "hook", entry) for key, entry in table.items()}
        entries = {
            key: hook.block.entry
            for key, hook in hooks.items()
            if isinstance(hook, ToolHook) and isinstance(hook.block, _Patch)
        }
        for key in sorted(entries, key=entries.__getitem__, reverse=True):
            table.move_to_end(key, last=False)
