"""Running a model without some of its modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from hookkit._calls import paths
from hookkit._calls.block import Block
from hookkit._calls.tool import Call, Target, Tool
from hookkit._errors import UsageError, add_note
from hookkit._text import module_label
from hookkit._torch.dynamo import always_eager
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._tree.containers import contents_of
from hookkit._tree.walk import leaves, map_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._editing.edit import refuse
from hookkit.tools._editing.recorded import Recorded
from hookkit.tools._editing.repeating import check_that_it_repeats
from hookkit.tools._editing.returns import may_return_a_tuple
from hookkit.tools._editing.state import hidden_state
from hookkit.tools._records import Capture
from hookkit.tools._select import WHY_UNSEEN, Choice, Where


@always_eager
def skip(
    model: nn.Module,
    where: Where,
    outputs: Capture[Any] | Callable[..., object] | None = None,
    *,
    shared: bool = False,
) -> AbstractContextManager[None, None]:
    """Within a `with` block, the selected modules do not run. Their hooks still do.

    A call that is given state which it might have changed, such as a key-value cache, is a
    `HookError`.

    Args:
        model: Any module.
        where: The modules, as for [`select`][hookkit.select].
        outputs: A [`Capture`][hookkit.Capture] of their outputs, or a function from a call's
            arguments to its output. Each module returns a copy of that, or by default of its first
            argument.
        shared: Serve every caller, and not only the calls made from inside the block.
    """
    if not (outputs is None or isinstance(outputs, Capture) or callable(outputs)):
        raise UsageError(
            "outputs must be a Capture of the skipped modules, or a function of their arguments, "
            f"but got a {type(outputs).__name__}."
        )
    return Block(_Skip(Choice(model, [where]), outputs), shared=shared)


_A_TUPLE = "may return a tuple"
"""Its caller would take a tensor apart in the tuple's place, and so lose the batch in silence."""


class _Skip(Tool[None]):
    name = "skip"
    edits = True

    def __init__(self, choice: Choice, outputs: Capture | Callable[..., object] | None) -> None:
        self._choice, self.model = choice, choice.model
        self._function = None if isinstance(outputs, Capture) else outputs
        self._recorded = {
            name: Recorded(self.name, outputs, name, module, paths.parse("output"))
            for name, module in choice.modules.items()
            if isinstance(outputs, Capture)
        }
        self.is_traceable = all(each.is_constant for each in self._recorded.values())

    @property
    def users_function(self) -> object:
        return self._function

    def likeness(self) -> object:
        return super().likeness(), getattr(self._function, "__code__", type(self._function))

    def start(self) -> None:
        self._has_skipped = False

    def targets(self) -> Iterator[Target]:
        for name, module in self._choice.modules.items():
            options: object = self._recorded.get(name)
            if options is None and self._function is None and may_return_a_tuple(module):
                options = _A_TUPLE
            yield Target(name, module, options, inputs=True, around="innermost")

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        if ran is not None:
            # A module inside a skipped one does not run, and that is as the user wished.
            inner = {m for name in ran & self._choice.modules.keys() for m in self._inside(name)}
            ran = ran | {name for name, module in self._choice.modules.items() if module in inner}
            self._choice.require_use(self.name, ran, self._has_skipped, WHY_UNSEEN)
        return False

    def _inside(self, name: str) -> Iterator[nn.Module]:
        return self._choice.modules[name].modules()

    def begin(self, call: Call[None]) -> bool:
        self._has_skipped = True
        return True

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        named, recorded = call.parameters.by_name(args, kwargs), call.options
        who = "a module" if is_dynamo_compiling() else repr(module_label(call.name))
        for path, value in hidden_state(named):
            refuse(
                f"skip: {who} is given a {type(value).__name__} as {path!r}, which it might have "
                "changed, and what comes after would miss that. If it is a key-value cache, call "
                "the model with use_cache=False. If it does not change, use an around hook."
            )
        first = [name for name in (*call.parameters.in_order, *named) if name in named]
        if self._function is not None:
            if first and not args:  # so that one function serves whatever `forward` calls it
                kwargs = dict(kwargs)
                args = (kwargs.pop(first[0]),)
            return self._by_function(call, self._function, (args, kwargs))
        if not isinstance(recorded, Recorded):
            if not first:
                refuse(f"skip: {who} is given no argument to return. Pass outputs=.")
            if call.options is _A_TUPLE and _is_single(named[first[0]]):
                refuse(
                    f"skip: {who} may return a tuple or another container, which its first "
                    "argument cannot stand for. Say what it returns, as in outputs=lambda x, "
                    "*args, **kwargs: (x, None), or just x if it is a tensor here, or pass a "
                    "capture as outputs=."
                )
            return _copy(named[first[0]])
        value = recorded.for_call(call.number)
        devices = [tensor.device for _, tensor in leaves(named)]
        return map_leaves(lambda t: t.to(devices[0] if devices else t.device, copy=True), value)

    def _by_function(
        self, call: Call[None], function: Callable[..., object], given: tuple[Args, Kwargs]
    ) -> Any:
        if is_dynamo_compiling():
            return _on_copies(function, given)
        try:
            with outside_dispatch_modes():  # as for `patch`, under selective checkpointing
                output = _on_copies(function, given)
        except Exception as error:
            who = module_label(call.name)
            add_note(error, f"Raised in skip's outputs=, which gets all arguments of {who!r}.")
            raise
        if call.memo is not None:
            check_that_it_repeats(self.name, call, paths.parse("output"), given, output)
        return output


def _is_single(value: object) -> bool:
    return isinstance(value, PackedSequence) or contents_of(value) is None


def _on_copies(function: Callable[..., object], given: tuple[Args, Kwargs]) -> Any:
    """The function may write into its arguments, and the model into what it returns."""
    args, kwargs = _copy(given)
    return _copy(function(*args, **kwargs))


def _copy(value: Any) -> Any:
    return map_leaves(lambda tensor: tensor.clone(), value)
