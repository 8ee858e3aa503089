"""The `with` block of a tool."""

from __future__ import annotations

from itertools import takewhile
from operator import eq
from typing import Any, NoReturn

from torch import nn
from torch.jit import ScriptModule

from hookkit._context.callers import Callers, Local, Scope, current_local
from hookkit._context.exiting import SureExit
from hookkit._context.recomputation import has_changed_a_value, has_notes, note_arrival
from hookkit._entries.tables import lock
from hookkit._errors import UsageError, run_checks_after_removal, warn
from hookkit._text import module_label
from hookkit._torch import dynamo
from hookkit._torch.tables import ORIGINAL_MODULE, children_of, has_forward
from hookkit.tools._runtime.account import Account, Tap
from hookkit.tools._runtime.attaching import attach, paused_tap, remove
from hookkit.tools._runtime.tool import Target, Tool


class Block(SureExit):
    """Installs all of a tool's hooks or none, and removes them on any exit. It can be reused."""

    _was_entered = True  # for `__del__`, if Ctrl-C strikes before `__init__` is through

    def __init__(self, tool: Tool[Any], *, shared: bool = False, is_quiet: bool = False) -> None:
        """`is_quiet` is for a block around our own call: other callers are no surprise there."""
        self._is_quiet = is_quiet
        self._tool, self._is_shared, self._was_entered = tool, shared, False
        self.taps: list[Tap] = []
        self.local: Local | None = None
        self._account: Account | None = None
        self._ran: set[str] = set()

    @dynamo.always_eager
    def __enter__(self) -> Any:
        try:
            return self.start(Scope())
        except BaseException:
            self._was_entered = True
            raise

    def start(self, scope: Scope | None) -> Any:
        """With no `scope`, the tool lasts until `end` and belongs to no block of code."""
        tool, self._was_entered = self._tool, True
        if self.is_entered:
            raise UsageError(f"This {tool.name}() is in use. Call {tool.name}() again to nest it.")
        try:  # all of it, so that Ctrl-C at any line leaves nothing behind
            self.local, self._scope, self._account = current_local(), scope, None
            self.is_entered = True
            served = self.local if self._is_shared else scope
            tool.callers = Callers(served, was_chosen=self.local is not None)
            self._account = account = Account(tool, tool.callers)
            if scope is not None:
                tool.scope = scope
                scope.open()
            result = tool.start()
            self.taps = _taps_for(account)
            with dynamo.no_compilation(), lock:
                for tap in self.taps:
                    attach(tap)
            note_arrival(self.taps, paused_tap)
            return result
        except BaseException as error:
            self.end(error)
            raise

    def end(self, error: BaseException | None = None) -> None:
        if not self.is_entered:
            return
        if self._scope is not None:
            self._scope.close()
        self._ran = {
            tap.target.name
            for tap in self.taps
            if tap.latest is not None or tap.target.first_number
        }
        with dynamo.no_compilation(), lock:
            for tap in reversed(self.taps):
                remove(tap)
            dynamo.after_hooks_changed()
        try:
            if self._account is not None:
                self._account.close(error)
                if self._tool.edits and has_notes() and any(map(has_changed_a_value, self.taps)):
                    self._account.tool = self._tool.for_recomputations()
        finally:
            self.is_entered, self.taps = False, []
            self._tool.end(error)

    def after_end(self, error: BaseException | None) -> bool:
        account, self._account = self._account, None
        if account is None:
            return False
        run_checks_after_removal(error)
        callers = account.callers
        if error is None and not self._is_quiet:
            names = ", ".join(repr(module_label(name)) for name in account.selected[:3])
            calls = f"calls of {names}{' and others' * (len(account.selected) > 3)}"
            callers.report(self._tool.name, calls, edits=self._tool.edits)
        is_explained = account.was_paused or (callers.has_passed_over and not callers.has_served)
        return self._tool.conclude(error, None if error or is_explained else self._ran)

    # --- Slips --------------------------------------------------------------------------------

    def __getitem__(self, key: object) -> NoReturn:
        raise self._not_the_result()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._not_the_result()

    def _not_the_result(self) -> _NotTheResultError:
        self._was_entered, name = True, self._tool.name
        return _NotTheResultError(
            f"{name}(...) gives a block, which does nothing until it is entered and holds no "
            f"results. Write `with hookkit.{name}(...) as result:`, and call the model inside."
        )

    def __del__(self) -> None:
        if not self._was_entered:
            name = self._tool.name
            warn(f"{name}(...) was never entered, so it did nothing. Write `with {name}(...):`.")


class _NotTheResultError(UsageError, AttributeError):
    """Also an `AttributeError`, so that code that merely looks for an attribute carries on."""


def _taps_for(account: Account) -> list[Tap]:
    taps = {target.module: Tap(account, target) for target in account.tool.targets()}
    account.selected = names = [tap.target.name for tap in taps.values() if tap.target.is_selected]
    if (model := account.tool.model) is not None:
        for name, module in _modules_that_hold(model, names):
            is_wrapper = ORIGINAL_MODULE in children_of(module)  # all its calls reach the next one
            if module not in taps and not (is_wrapper and name not in names):
                taps[module] = Tap(
                    account, Target(name, module, is_selected=False), is_target=False
                )
            if module in taps:
                taps[module].is_anchor = True
                taps[module].gives_inputs = account.tool.wants_model_inputs and not is_wrapper
    return [*taps.values()]


def _modules_that_hold(model: nn.Module, names: list[str]) -> list[tuple[str, nn.Module]]:
    """The model, and each part of it that can be called and has all of `names` inside it."""
    # All names share what the first and the last in sorted order do.
    ends = [pick(name + "." for name in names).split(".")[:-1] for pick in (min, max)]
    shared = [first for first, _ in takewhile(lambda pair: eq(*pair), zip(*ends, strict=False))]
    found = [("", model)]
    for key in filter(None, shared):
        name, module = found[-1]
        child: Any = children_of(module)[key]
        found.append((f"{name}.{key}" if name else key, child))
    while ORIGINAL_MODULE in children_of(found[-1][1]):
        child = children_of(found[-1][1])[ORIGINAL_MODULE]
        found.append((f"{found[-1][0]}.{ORIGINAL_MODULE}".lstrip("."), child))
    return [(n, m) for n, m in found if has_forward(m) and not isinstance(m, ScriptModule)]
