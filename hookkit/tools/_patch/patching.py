"""Replacing a value on its way into or out of a module, or inside its `forward`."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, TypeAlias, overload

import torch
from torch import Tensor, nn

from hookkit._errors import HookError, UsageError
from hookkit._signature import requires_two_arguments
from hookkit._text import module_label
from hookkit._torch.dynamo import always_eager
from hookkit._torch.tables import is_exporting_here
from hookkit._types import Args, Dataclass, Kwargs, M, R, TypedModule, UntypedModule
from hookkit.tools._inside.following import attach_inside
from hookkit.tools._patch.edit import Edit, run_edit
from hookkit.tools._patch.recorded import Recorded
from hookkit.tools._records.captures import Capture
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.indexing import checked_index, tokens_in
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.place import Place, call_with_place
from hookkit.tools._runtime.requests import Request
from hookkit.tools._runtime.selection import WHY_UNSEEN, Choice, Several, Where
from hookkit.tools._runtime.tool import Call, Tap, Tool

Calls: TypeAlias = int | Iterable[int] | slice | None
Constant: TypeAlias = Tensor | complex | tuple[Any, ...] | list[Any] | Mapping[Any, Any] | Dataclass
AnyEdit: TypeAlias = Callable[[Any], object] | Callable[[Any, Place], object] | object
"""The functions are named so that a checker can give a lambda's parameters their types."""
At: TypeAlias = str | Mapping[Any, str]
Patching: TypeAlias = AbstractContextManager[None, None]


# Only the edit of one module's whole output can be checked. If no overload fits, mypy explains the
# first and pyright the last, so the usual form stands in both.
@overload
def patch(
    model: nn.Module,
    where: TypedModule[M, ..., R],
    edit: Callable[[R], R],
    *,
    at: Literal["output"] = "output",
    index: None = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@overload
def patch(
    model: nn.Module,
    where: TypedModule[M, ..., R],
    edit: Callable[[R, Place], R],
    *,
    at: Literal["output"] = "output",
    index: None = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@overload
def patch(
    model: nn.Module,
    where: nn.Module,
    edit: Constant,
    *,
    at: Literal["output"] = "output",
    index: None = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@overload
def patch(
    model: nn.Module,
    where: Several | UntypedModule,
    edit: AnyEdit,
    *,
    at: At = "output",
    index: object = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@overload
def patch(
    model: nn.Module,
    where: Where,
    edit: AnyEdit,
    *,
    at: At,
    index: object = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@overload
def patch(
    model: nn.Module,
    where: Where,
    edit: AnyEdit,
    *,
    index: object,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@overload
def patch(
    model: nn.Module,
    where: TypedModule[M, ..., R],
    edit: Callable[[R], R],
    *,
    at: Literal["output"] = "output",
    index: None = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching: ...
@always_eager
def patch(
    model: nn.Module,
    where: Any,
    edit: object,
    *,
    at: At = "output",
    index: object = None,
    calls: Calls = None,
    shared: bool = False,
) -> Patching:
    """Within a `with` block, replace the value at a path of each selected module.

    Patches run before other hooks, in the order in which they were entered. Activation
    checkpointing repeats a call's edit when it recomputes the call, even after the block.

    Args:
        model: Any module.
        where: The modules, as for [`select`][hookkit.select].
        edit: A function from the old value to the new one. It gets a copy, which it may write
            into, and also the value's [`Place`][hookkit.Place] if it requires a second argument.
            Or a constant: a number or tensor is expanded to the tensor that it replaces. Or a
            [`Capture`][hookkit.Capture], from which each module gets its own value.
        at: A path, such as `output.0`, `input.attention_mask` or `attention.heads`. Inside a
            forward the edit must keep the shape. Or a mapping that has one path for all the
            selected modules, such as `Anatomy.stream`.
        index: Replace only this part of each tensor, such as `numpy.s_[:, -1]` or
            [`tokens[-1]`][hookkit.tokens].
        calls: The numbers of the calls to patch, counted per module from 0, or a slice of them.
        shared: Serve every caller, and not only the calls made from inside the block.
    """
    if edit is None and at == "output":
        raise UsageError("patch cannot make the whole output None, which hooks take for unchanged.")
    choice = Choice(model, [where])
    path = path_for(choice, at)
    return Block(Patch(choice, edit, path, checked_index(index), _numbers(calls)), shared=shared)


def path_for(choice: Choice, at: object) -> Path:
    """Parse `at`, which is a path or a mapping that gives all chosen modules the same path."""
    if not isinstance(at, Mapping | list):
        return paths.parse(at)
    wanted: list[Any] = [at]
    if isinstance(at, Mapping):
        wanted = [at.get(name, at.get(module)) for name, module in choice.modules.items()]
    if isinstance(wanted[0], list):
        raise UsageError(f"An edit takes one path, but at= has {wanted[0]}. Name one of them.")
    if wanted[0] is None or wanted.count(wanted[0]) < len(wanted):
        raise UsageError(
            f"A mapping in at= must have one and the same path for all the selected modules, but "
            f"has {dict(zip(choice.modules, wanted[:8], strict=False))}. Take them apart."
        )
    return paths.parse(wanted[0])


def _numbers(calls: Any) -> Collection[int] | None:
    """The call numbers that the user's `calls=` stands for, or `None` for all."""
    if calls is None:
        return None
    numbers: Collection[int]
    try:
        if isinstance(calls, slice):
            stop = sys.maxsize if calls.stop is None else calls.stop
            numbers = range(calls.start or 0, stop, 1 if calls.step is None else calls.step)
            bounds = [numbers.start, numbers.stop, numbers.step]
        elif isinstance(calls, range):
            numbers, bounds = calls, [*calls[:1], *calls[-1:]]
        else:
            given = calls.tolist() if hasattr(calls, "tolist") else calls
            given = [*given] if isinstance(given, Iterable) else [given]
            if any(
                isinstance(each, bool) or "bool" in str(getattr(each, "dtype", ""))
                for each in given
            ):
                raise UsageError(
                    f"calls={calls!r} has booleans, but it takes the numbers of the calls. For a "
                    "mask, pass [n for n, chosen in enumerate(mask) if chosen]."
                )
            numbers = frozenset(map(operator.index, given))
            bounds = [*numbers]
    except (TypeError, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        bounds = [-1]
    if any(number < 0 for number in bounds):
        raise UsageError(
            f"calls={calls!r} must be call numbers from 0 up, such as [0, 2] or slice(1, None). "
            "None counts from the end, which is not known while the calls are made."
        )
    return numbers


class Patch(Tool[None]):
    """The tool behind `patch`. A tap's `options` is the module's `Recorded`, if there is one."""

    name = "patch"
    edits = True

    def __init__(
        self,
        choice: Choice,
        edit: Any,
        at: Path,
        index: tuple[Any, ...] | None,
        calls: Collection[int] | None,
    ) -> None:
        self.choice, self.model = choice, choice.model
        self.at, self._index, self._calls = at, index, calls
        self._recorded: dict[str, Recorded] = {}
        if isinstance(edit, Capture):
            for name, module in choice.modules.items():
                self._recorded[name] = Recorded(self.name, edit, name, module, at)
        self.edit: Any = None if self._recorded else edit
        self.function = edit if callable(edit) else None
        self._takes_place = callable(edit) and requires_two_arguments(edit)
        self.wants_model_inputs = self._takes_place
        # Traced code does not know the number of its call.
        is_numbered = calls is not None or any(not r.is_constant for r in self._recorded.values())
        self.goes_by_tokens = tokens_in(index) is not None
        self._varies = is_numbered or self.goes_by_tokens
        self.is_traceable = not (self._varies or self._takes_place or at.point)

    def likeness(self) -> object:
        return super().likeness(), self.at, getattr(self.edit, "__code__", type(self.edit))

    def start(self) -> None:
        self._applied: set[str] = set()
        self._why_unused = WHY_UNSEEN

    def taps(self) -> Iterator[Tap]:
        inside = attach_inside if self.at.point else None
        is_input = self.at.side == "input" and not inside
        for name, module in self.choice.modules.items():
            yield Tap(name, module, self._recorded.get(name), is_input, inside=inside)

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        if ran is not None and self._calls != frozenset():
            self.choice.require_use(self.name, ran, self._applied, self._why_unused)
        return False

    # --- One call -----------------------------------------------------------------------------

    def begin(self, call: Call[None]) -> bool:
        goes_by_number = self._takes_place or (call.options and not call.options.is_constant)
        if not call.is_matched and (self._calls is not None or (goes_by_number and call.number)):
            raise HookError(
                f"patch: {module_label(call.name)!r} is run again during backward by code that "
                "does not say which call it repeats. Leave out calls= and the edit's second "
                "parameter, or use torch.utils.checkpoint."
            )
        if self._varies and is_exporting_here():
            raise HookError(
                "patch: an exported program cannot count the calls of "
                f"{module_label(call.name)!r}, nor its tokens. Leave out calls= and tokens, and "
                "give no capture of several calls."
            )
        if self._calls is not None and call.number not in self._calls:
            self._why_unused = f"None of the chosen calls came: the last was call {call.number}."
            return False
        if tokens_in(self._index) and not self._edit_for(call).picked().rows.numel():
            self._why_unused = "No call had a token at the positions of its index."
            return False
        self._applied.add(call.name)
        return True

    def on_inputs(self, call: Call[None], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        named, within = paths.arguments_at(call.parameters, args, kwargs, self.at.text)
        positional = [*named][: len(args)]
        is_wrong = within == "input" and isinstance(self.edit, torch.Tensor | int | float)
        edit = partial(self._new_value, call)
        edited = None if is_wrong else paths.replace_at(named, within, call.name, edit)
        if not isinstance(edited, Mapping) or not all([key in edited for key in positional]):  # noqa: C419
            Edit(self.name, call.name, self.at, None).refuse(
                f"stands for a dict of all the arguments, so it must give a dict with "
                f"{positional}. To edit one argument, name it, as in at='input.x'."
            )
        rest = dict(edited)
        return tuple([rest.pop(key) for key in positional]), rest

    def on_output(self, call: Call[None], output: Any) -> Any:
        if self.at.side != "output" or self.at.point:
            return None
        return paths.replace_at(output, self.at.text, call.name, partial(self._new_value, call))

    def requests(self, call: Call[None]) -> Sequence[Request]:
        def visit(root: Any, locate: Any) -> Any:
            root, within = locate(root, self.at.within)
            edit = partial(self._new_value, call)
            return paths.replace_at(root, within, call.name, edit, self.at.point)

        return [Request(self.at.point, self.at.side, "edit", visit)]

    def _edit_for(self, call: Call[None]) -> Edit:
        return Edit(self.name, call.name, self.at, self._index, call.positions)

    def _new_value(self, call: Call[None], old: Any) -> Any:
        edit = self._edit_for(call)
        if self._index is not None:
            edit.require_one_meaning(old)
        return run_edit(call, old, self.edited, old, edit)

    def edited(self, call: Call[None], old: Any, edit: Edit) -> Any:
        """The new value for `old`. `sweep` overrides this to choose the index for each cell."""
        if (recorded := call.options) is not None:
            return edit.by_recorded(
                old, recorded.for_call(call.number), holds_parts=recorded.holds_parts
            )
        if not callable(self.edit):
            return edit.by_constant(old, self.edit)
        return edit.by_function(old, partial(self._run_function, call), self.edit)

    def _run_function(self, call: Call[None], value: Any, path: str) -> Any:
        if not self._takes_place:
            return self.function(value)
        place = Place(call.name, call.number, path, "forward")
        return call_with_place(self.function, value, place, call.model_pass)
