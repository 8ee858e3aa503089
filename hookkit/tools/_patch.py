"""Replacing a value on its way into or out of a module, or inside its `forward`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit._adapters import users_hook
from hookkit._backward import Layout
from hookkit._calls import paths
from hookkit._calls.block import Block, ToolHook, in_backward, inside
from hookkit._calls.paths import Path, Place
from hookkit._calls.traced import Channel
from hookkit._errors import HookError, UsageError, name_of, warn
from hookkit._signature import forward_parameters, requires_two_arguments
from hookkit._tables import AROUND_ID, tables_of
from hookkit._text import module_label
from hookkit._torch.checkpoints import in_torch_recomputation
from hookkit._torch.dynamo import break_graph
from hookkit._torch.tensors import write_detector
from hookkit._tree.walk import leaves, map_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._select import Where, select

if TYPE_CHECKING:
    from hookkit._inside.requests import Request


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
        edit: A function from the old value to the new one, or a constant. A function that requires
            a second argument is given the value's [`Place`][hookkit.Place]. A constant's tensors
            are cloned for each use, so that the model cannot write into them.
        at: A path, such as `output.0`, `input.attention_mask` or `attention.heads`. Inside a
            forward the edit gets a copy, which it may write into, and it must keep the shape.
        calls: The numbers of the calls to patch, counted per module from 0. By default, all.
    """
    if edit is None and at == "output":
        raise UsageError("patch cannot make the whole output None, which hooks take for unchanged.")
    return _Patch(select(model, where), edit, paths.parse(at), _call_numbers(calls))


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


_ranks = itertools.count()
_SKIPPED = -1


class _Patch(Block[int]):
    """Keeps, for each call that is patched, its number."""

    tool = "patch"

    def __init__(
        self, modules: dict[str, nn.Module], edit: Any, at: Path, calls: Collection[int] | None
    ) -> None:
        super().__init__(modules)
        self._edit, self._at, self._calls = edit, at, calls
        self._takes_place = callable(edit) and requires_two_arguments(edit)
        self._side = "inside" if at.point else at.side
        self.can_be_traced = calls is None and not at.point and not self._takes_place
        self._patched: dict[str, int] = {}
        """For each module, the latest call that was."""
        self._warnings: set[str] = set()

    def set_up(self) -> None:
        self.rank = next(_ranks)
        self._patched.clear()

    def install(self, name: str, module: nn.Module) -> None:
        # First, so that captures and transformers' `hidden_states` see the patched value.
        self.follow_calls(name, module, reads_inputs=self._side == "input", prepend=True)
        _order_patches(module)
        if self._side == "inside":
            self.follow_inside(name, module)

    def begin(self, name: str) -> int | None:
        if in_backward() and self.thread.replay is None:
            number = self._number_of_unmatched_recomputation(name)
        else:
            number = self.repeatable(name, self._number_if_chosen)
        if number is None and self.thread.in_graph:
            raise HookError(
                f"patch: a call of {module_label(name)!r} from outside the block is being run "
                "again by compiled code that has the edit. Run its backward pass outside the block "
                "too."
            )
        return None if number == _SKIPPED else number

    def _number_if_chosen(self, name: str) -> int:
        number = self.count(name)
        if self._calls is not None and number not in self._calls:
            return _SKIPPED
        self._patched[name] = number
        return number

    def _number_of_unmatched_recomputation(self, name: str) -> int | None:
        if name not in self._patched or in_torch_recomputation():
            return None  # it repeats a call from before the block
        if self._calls is not None or (self._takes_place and self._patched[name] > 0):
            raise HookError(
                f"patch: {module_label(name)!r} is run again during backward by code that does not "
                "say which call it repeats. Leave out calls= and the edit's second parameter, or "
                "use torch.utils.checkpoint."
            )
        return self._patched[name]

    def on_unknown_function(self, node: Node) -> None:
        function = name_of(node)

        def check(_: object) -> None:
            if not self.is_entered:
                raise HookError(
                    f"patch: {function} may run {list(self.modules)} again, but the "
                    "patch has ended, so gradients would be wrong. Run backward inside the block."
                )

        node.register_prehook(check)

    # --- At a module's border -----------------------------------------------------------------

    def on_inputs(
        self, name: str, call: int, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        edit = partial(self._new_argument, name, call)
        found = self._edited_arguments(forward_parameters(module), args, kwargs, name, edit)
        if found is None:
            raise HookError(
                f"patch: at='input' stands for a dict of all the arguments of "
                f"{module_label(name)!r}, so the edit must give a dict with "
                f"{[*forward_parameters(module).by_name(args, {})]}. To edit one argument, name "
                "it, as in at='input.x'."
            )
        return found

    def _edited_arguments(
        self, parameters: Any, args: Args, kwargs: Kwargs, name: str, edit: Callable[..., Any]
    ) -> tuple[Args, Kwargs] | None:
        named, within = paths.arguments_at(parameters, args, kwargs, self._at.text)
        positional = [*named][: len(args)]
        edited = paths.replace_at(named, within, name, partial(edit, named))
        if not isinstance(edited, Mapping) or not all([key in edited for key in positional]):  # noqa: C419
            return None
        rest = dict(edited)
        return tuple([rest.pop(key) for key in positional]), rest

    def on_output(self, name: str, call: int, output: Any) -> Any:
        if self._side != "output" or self.thread.in_graph:
            return None
        return paths.replace_at(
            output, self._at.text, name, partial(self._new_value, name, call, output)
        )

    def _new_argument(self, name: str, call: int, root: Any, old: Any) -> Any:
        was_written = write_detector([tensor for _, tensor in leaves(old)], may_compare=call == 0)
        new = self._new_value(name, call, root, old)
        if was_written():
            self._warn_once(
                name,
                "wrote into the caller's own tensor, so whatever else uses it, such as a later "
                "layer with the same mask, gets the edit too. Edit a clone, and return that.",
            )
        return new

    def _new_value(self, name: str, call: int, root: Any, old: Any) -> Any:
        at = self._at
        if not callable(self._edit):
            new = map_leaves(Tensor.clone, self._edit)
        elif (
            new := self._edit(old, *[Place(name, call, at.text, "forward")] * self._takes_place)
        ) is None:
            raise HookError(
                f"patch: the edit {name_of(self._edit)} returned None for {at.text!r} of "
                f"{module_label(name)!r}. Return the new value, also after an in-place change. "
                f"{paths.describe(root, at.within, at.point)}"
            )
        if _drops_structure(old, new):
            self._warn_once(
                name,
                f"gave a tensor where there was a {type(old).__name__}, and the caller may unpack "
                f"it along its first dimension. To edit one item, name it: at='{at.text}.0'.",
            )
        return new

    def _warn_once(self, name: str, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            warn(f"patch: the edit of {self._at.text!r} of {module_label(name)!r} {problem}")

    # --- Inside a forward ---------------------------------------------------------------------

    def requests(self, name: str, call: int) -> Sequence[Request]:
        return [
            inside().Request(
                self._at.point, self._at.side, "edit", partial(self._visit, name, call)
            )
        ]

    def _visit(self, name: str, call: int, root: Any, locate: Any) -> Any:
        root, within = locate(root, self._at.within)

        def edit(old: Any) -> Any:
            copy = map_leaves(lambda t: _laid_out(t, t), old)
            copies = [tensor for _, tensor in leaves(copy)]
            was_written = [write_detector([tensor]) for tensor in copies]
            new = self._new_value(name, call, root, copy)
            before, after = leaves(old), leaves(new)
            shapes = [[t.shape for _, t in each] for each in (before, after)]
            if before and shapes[0] != shapes[1]:
                raise HookError(
                    f"patch: the edit of {self._at.text!r} of {module_label(name)!r} gave "
                    f"{_shapes(new)}, but it must keep the shape, {_shapes(old)}."
                )
            # The model keeps its own container, and its own tensor where the copy is unchanged.
            found = iter(zip(after, copies, was_written, strict=False))

            def final(own: Tensor) -> Tensor:
                (_, given), copied, is_written = next(found)
                return own if given is copied and not is_written() else _laid_out(given, own)

            is_like = type(new) is type(old) or not isinstance(old, tuple)
            if before and is_like:
                olds = iter(before)
                return map_leaves(lambda _: final(next(olds)[1]), new)
            return map_leaves(final, old) if before else new

        return paths.replace_at(root, within, name, edit, self._at.point)

    # --- Under torch.compile ------------------------------------------------------------------

    def likeness(self) -> object:
        return super().likeness(), self._at, getattr(self._edit, "__code__", type(self._edit))

    def traced_options(self, name: str) -> Any:
        return forward_parameters(self.modules[name]) if self._side == "input" else None

    def trace_inputs(self, channel: Channel, args: Args, kwargs: Kwargs | None) -> Any:
        channel.report_inputs(args, None)
        if kwargs is None:
            return None
        edited = self._edited_arguments(channel.options, args, kwargs, "", self._traced_value)
        if edited is None:
            break_graph("hookkit reports a wrong edit as plain Python")
        return edited

    def trace_output(self, channel: Channel, output: Any) -> Any:
        channel.report_output(None)
        if self._side != "output":
            return None
        return paths.replace_at(output, self._at.text, "", partial(self._traced_value, output))

    def _traced_value(self, root: Any, old: Any) -> Any:
        if not callable(self._edit):
            new = map_leaves(lambda tensor: tensor.clone(), self._edit)
        elif (new := self._edit(old)) is None:
            break_graph("hookkit reports a wrong edit as plain Python")
        if _drops_structure(old, new):
            break_graph("hookkit warns of a doubtful edit as plain Python")
        return new

    def complaint(self) -> str | None:
        missed = {name: self.count(name) for name in self.counters if name not in self._patched}
        never_ran = super().complaint()
        if not (missed and self._calls):
            return never_ran
        too_few = f"patch: none of the chosen calls came. Modules ran this many times: {missed}."
        return f"{never_ran} {too_few}" if never_ran else too_few


def _drops_structure(old: Any, new: Any) -> bool:
    return isinstance(new, Tensor) and isinstance(old, (tuple, list, dict))


def _shapes(value: Any) -> object:
    return map_leaves(lambda tensor: tuple(tensor.shape), value)


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    """A copy with the dtype and strides of `like`, on which the kernels that follow depend."""
    if type(like) is not Tensor or like.layout is not torch.strided or like.is_nested:
        return values.clone()
    if Layout.of(like).repeats_elements():
        return values.to(like, copy=True)
    return like.new_empty_strided(like.shape, like.stride()).copy_(values)


def _order_patches(module: nn.Module) -> None:
    """Prepending put the newest patch first, where the oldest belongs."""
    tables = tables_of(module)
    for table in tables.pre, tables.forward:
        hooks: dict[int, object] = {key: users_hook(entry) for key, entry in [*table.items()]}
        ranks = {
            key: hook.block.rank
            for key, hook in hooks.items()
            if isinstance(hook, ToolHook) and isinstance(hook.block, _Patch)
        }
        for key in *sorted(ranks, key=ranks.__getitem__, reverse=True), AROUND_ID:
            if key in table:
                table.move_to_end(key, last=False)
