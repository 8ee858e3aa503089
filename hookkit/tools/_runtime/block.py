"""The `with` block of a tool."""

from __future__ import annotations

import copy
import itertools
from operator import eq
from typing import Any, NoReturn

from torch import nn
from torch.jit import ScriptModule

from hookkit._context.callers import Callers
from hookkit._context.exiting import SureExit
from hookkit._context.recomputation import copy_of, has_changed_a_value, has_notes, note_arrival
from hookkit._errors import UsageError, run_checks_after_removal, warn
from hookkit._stored import stored
from hookkit._text import module_label
from hookkit._torch import dynamo
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.tables import ORIGINAL_MODULE, children_of, has_forward, lock
from hookkit.tools._runtime.attaching import TapHandle, attach, paused_tap, remove
from hookkit.tools._runtime.passes import Passes
from hookkit.tools._runtime.tokens import givers_of_positions
from hookkit.tools._runtime.tool import Tap, Tool, open_tools

_ranks = itertools.count()


class Block(SureExit):
    """Installs all of a tool's hooks or none, and removes them on any exit. It can be reused."""

    _was_entered = True  # for `__del__`, if Ctrl-C strikes before `__init__` is through

    def __init__(self, tool: Tool[Any], *, shared: bool = False, is_quiet: bool = False) -> None:
        """`is_quiet` is for a block around our own call, where other callers are no surprise."""
        self._tool, self._is_shared, self._is_quiet = tool, shared, is_quiet
        self._function: Any = None
        self.taps: list[Tap] = []
        self._callers: Callers | None = None
        """Set from the block's start until it has been reported on."""
        self._selected: list[str] = []
        self._ran: set[str] = set()
        self._has_ended = self._was_entered = False

    @dynamo.always_eager
    def __enter__(self) -> Any:
        try:
            return self.start(has_block=True)
        except BaseException:
            self._was_entered = True  # even if Ctrl-C struck before `start` could say so
            raise

    def start(self, *, has_block: bool) -> Any:
        """Install the tool. Without `has_block` there is no `with`, and it lasts until `end`."""
        name, self._was_entered = self._tool.name, True
        if self.is_entered:
            raise UsageError(f"This {name}() is in use. Call {name}() again to nest it.")
        if self._has_ended:  # a checkpoint may yet need the earlier tool as it ended
            self._tool = copy.copy(self._tool)
            self._tool.function = self._function
        tool, self._function = self._tool, self._tool.function
        tool.rank = next(_ranks) + (not tool.edits) * (1 << 62)
        tool.backward_pass, tool.may_be_compiled = backward_pass_id(), dynamo.is_in_use()
        tool.innermost, tool.notes, tool.passes, tool.may_miss_calls = {}, {}, None, False
        tool.handle_of = TapHandle
        tool.callers = self._callers = Callers.of_tool(has_block=has_block, shared=self._is_shared)
        try:  # all the rest, so that Ctrl-C at any line leaves nothing behind
            self.is_entered = tool.is_open = True
            tool.callers.open()
            open_tools.add(tool)
            result = tool.start()
            self.taps = self._all_taps()
            with dynamo.no_compilation(), lock:
                for tap in self.taps:
                    tap.tool = tool
                    attach(tap)
            note_arrival(self.taps, paused_tap)
            return result
        except BaseException as error:
            self.end(error)
            raise

    def _all_taps(self) -> list[Tap]:
        """The tool's own taps, and those that tell it of the model's passes and tokens."""
        tool = self._tool
        taps = {tap.module: tap for tap in tool.taps()}
        selected = {module: tap.name for module, tap in taps.items() if tap.is_selected}
        self._selected = names = [*selected.values()]

        def tap_on(name: str, module: nn.Module) -> Tap:
            if module not in taps:
                taps[module] = Tap(name, module, is_selected=False)
                taps[module].is_wanted = False
            return taps[module]

        if tool.model is not None:
            tool.passes = Passes(tool.begin_pass, tool.end_pass, len(names))
            for name, module in _modules_that_hold(tool.model, names):
                # Each call of `torch.compile`'s wrapper reaches the module that it wraps.
                is_wrapper = ORIGINAL_MODULE in children_of(module)
                if module in taps or not is_wrapper:
                    tap_on(name, module).spans_pass = True
                    taps[module].gives_inputs = tool.wants_model_inputs and not is_wrapper
        if tool.model is not None and tool.goes_by_tokens:
            for name, module in givers_of_positions(tool.model, selected):
                tap_on(name, module).gives_positions = True
        return [*taps.values()]

    def end(self, error: BaseException | None = None) -> None:
        if not self.is_entered:
            return
        tool = self._tool
        tool.callers.close()
        open_tools.discard(tool)
        self._ran = {tap.name for tap in self.taps if tap.latest is not None}
        with dynamo.no_compilation(), lock:
            for tap in reversed(self.taps):
                remove(tap)
            dynamo.after_hooks_changed()
        try:
            # This thread's calls end here. Another's may outlast the block, and go unheard.
            tool.current_call(None)
            passes, tool.passes = tool.passes, None
            if passes is not None:
                passes.close(error)
            if tool.edits and has_notes() and any(map(has_changed_a_value, self.taps)):
                tool.function = copy_of(tool.function)
        finally:
            self.is_entered = tool.is_open = False
            self.taps, self._has_ended, tool.notes = [], True, {}
            tool.end(error)

    def after_end(self, error: BaseException | None) -> bool:
        tool, callers, self._callers = self._tool, self._callers, None
        if callers is None:
            return False
        run_checks_after_removal(error)
        if error is None and not self._is_quiet:
            names = ", ".join(repr(module_label(name)) for name in self._selected[:3])
            calls = f"calls of {names}{' and others' * (len(self._selected) > 3)}"
            callers.report(tool.name, calls, edits=tool.edits)
        # If all calls were another's, `report` has said why no module ran.
        is_explained = tool.may_miss_calls or (callers.has_passed_over and not callers.has_served)
        return tool.conclude(error, None if error or is_explained else self._ran)

    # --- Using the block as if it were its result ---------------------------------------------

    def __repr__(self) -> str:
        choice = getattr(self._tool, "choice", None)
        names = [
            repr(module_label(name)) for name in (choice.modules if choice else self._selected)
        ]
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        of = f" of {', '.join(names[:3])}{more}" if names else ""
        state = "entered" if self.is_entered else "to be entered by `with`"
        return f"<{self._tool.name}{of}, {state}>"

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


@stored
class _NotTheResultError(UsageError, AttributeError):
    """Also an `AttributeError`, so that code that merely looks for an attribute carries on."""


def _modules_that_hold(model: nn.Module, names: list[str]) -> list[tuple[str, nn.Module]]:
    """The model, and each part of it that can be called and has all of `names` inside it."""
    # All names share the segments that the first and the last in sorted order share.
    ends = [pick(name + "." for name in names).split(".")[:-1] for pick in (min, max)]
    shared = itertools.takewhile(lambda pair: eq(*pair), zip(*ends, strict=False))
    found = [("", model)]
    for key in filter(None, (first for first, _ in shared)):
        name, module = found[-1]
        child: Any = children_of(module)[key]
        found.append((f"{name}.{key}" if name else key, child))
    while ORIGINAL_MODULE in children_of(found[-1][1]):
        child = children_of(found[-1][1])[ORIGINAL_MODULE]
        found.append((f"{found[-1][0]}.{ORIGINAL_MODULE}".lstrip("."), child))
    return [(n, m) for n, m in found if has_forward(m) and not isinstance(m, ScriptModule)]
