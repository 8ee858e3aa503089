"""Running a model without some of its modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from hookkit._errors import UsageError, add_note
from hookkit._text import module_label
from hookkit._torch.dynamo import always_eager
from hookkit._tree.walk import leaves, map_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._patch.edit import run_edit
from hookkit.tools._patch.recorded import Recorded
from hookkit.tools._patch.state import hidden_state
from hookkit.tools._patch.streams import OUTPUTS, Streams
from hookkit.tools._records.captures import Capture
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.indexing import refuse
from hookkit.tools._runtime.selection import WHY_UNSEEN, Choice, Where
from hookkit.tools._runtime.tool import Call, Tap, Tool


@always_eager
def skip(
    model: nn.Module,
    where: Where,
    outputs: Capture[Any] | Callable[..., object] | None = None,
    *,
    shared: bool = False,
) -> AbstractContextManager[None, None]:
    """Within a `with` block, the selected modules hand on what they are given.

    Each module runs, and its streams leave it as they came: a tensor in its result that has the
    shape of a floating-point argument is replaced by that argument.

    Args:
        model: Any module.
        where: The modules, as for [`select`][hookkit.select].
        outputs: A [`Capture`][hookkit.Capture] of their outputs, or a function from a call's
            arguments to its output. The modules then do not run, and return a copy of that. A call
            that is given state to change, such as a key-value cache, is then a `HookError`.
        shared: Serve every caller, and not only the calls made from inside the block.
    """
    if not (outputs is None or isinstance(outputs, Capture) or callable(outputs)):
        raise UsageError(
            "outputs must be a Capture of the skipped modules, or a function of their arguments, "
            f"but got a {type(outputs).__name__}."
        )
    return Block(_Skip(Choice(model, [where]), outputs), shared=shared)


class _Skip(Tool[None]):
    name = "skip"
    edits = True

    def __init__(self, choice: Choice, outputs: Capture | Callable[..., object] | None) -> None:
        self.choice, self.model = choice, choice.model
        self.function = None if isinstance(outputs, Capture) else outputs
        self._recorded = {
            name: Recorded(self.name, outputs, name, module, paths.parse("output"))
            for name, module in choice.modules.items()
            if isinstance(outputs, Capture)
        }
        if any(each.holds_parts for each in self._recorded.values()):
            raise UsageError("skip needs whole outputs, but this capture was made with index=.")
        self.is_traceable = all(each.is_constant for each in self._recorded.values())

    def likeness(self) -> object:
        return super().likeness(), getattr(self.function, "__code__", type(self.function))

    def start(self) -> None:
        self._has_skipped = False

    def taps(self) -> Iterator[Tap]:
        for name, module in self.choice.modules.items():
            yield Tap(name, module, self._recorded.get(name), inputs=True, around="innermost")

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        if ran is not None:
            # A module inside a skipped one does not run, and that is as the user wished.
            inner = {m for name in ran & self.choice.modules.keys() for m in self._inside(name)}
            ran = ran | {name for name, module in self.choice.modules.items() if module in inner}
            self.choice.require_use(self.name, ran, self._has_skipped, WHY_UNSEEN)
        return False

    def _inside(self, name: str) -> Iterator[nn.Module]:
        return self.choice.modules[name].modules()

    def begin(self, call: Call[None]) -> bool:
        self._has_skipped = True
        return True

    def around(
        self, call: Call[None], forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        named = call.parameters.by_name(args, kwargs)
        names = [name for name in call.parameters.in_order if name in named]
        names += [name for name in named if name not in names]
        who = "a module" if is_dynamo_compiling() else repr(module_label(call.name))
        if self.function is None and call.options is None:
            streams = Streams(who, [named[name] for name in names])
            args = tuple([streams.given(each) for each in args])
            kwargs = {name: streams.given(each) for name, each in kwargs.items()}
            try:
                result = forward(*args, **kwargs)
            except Exception as error:
                _note(error, f"skip ran {who} to learn what it returns. To leave it out: {OUTPUTS}")
                raise
            return streams.handed_on(result)
        for path, value in hidden_state(named):
            refuse(
                f"skip: {who} is given a {type(value).__name__} as {path!r}, which it might have "
                "changed, and what comes after would miss that. If it is a key-value cache, call "
                "the model with use_cache=False, or let the module run and replace its output with "
                "patch. If it does not change, use an around hook."
            )
        if self.function is None:
            return run_edit(call, None, _from_capture, named)
        if names and not args:  # so that one function serves whatever `forward` calls it
            kwargs = dict(kwargs)
            args = (kwargs.pop(names[0]),)
        return run_edit(call, None, self._from_function, who, (args, kwargs))

    def _from_function(self, call: Call[None], who: str, given: tuple[Args, Kwargs]) -> Any:
        """The function may write into its arguments, and the model into what it returns."""
        args, kwargs = _copy(given)
        try:
            return _copy(self.function(*args, **kwargs))
        except Exception as error:
            _note(error, f"Raised in skip's outputs=, which gets all arguments of {who}.")
            raise


def _from_capture(call: Call[None], named: Kwargs) -> Any:
    devices = [tensor.device for _, tensor in leaves(named)]
    value = call.options.for_call(call.number)
    return map_leaves(lambda t: t.to(devices[0] if devices else t.device, copy=True), value)


def _note(error: Exception, note: str) -> None:
    if not is_dynamo_compiling():
        add_note(error, note)


def _copy(value: Any) -> Any:
    return map_leaves(lambda tensor: tensor.clone(), value)
