"""One call of a module with the mixin: pre-hooks, around hooks and `forward`, forward hooks.

The hooks live in torch's own tables, and `Module.__call__` would run them rightly. This file only
does the same faster. Whenever torch must see the call itself, as under a tracer or the profiler,
the call is handed to torch. What is mirrored here is `_call_impl` in
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/modules/module.py
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from hookkit._context.recomputation import may_repeat
from hookkit._entries.adapters import ForwardAdapter, PreAdapter, ShortAdapter, checked_pair
from hookkit._entries.around import InstanceForward
from hookkit._entries.tables import AROUND_ID, FIRST_ID, Table, tables_of
from hookkit._entries.temporary import users_hook
from hookkit._errors import describe, note_hook, warn
from hookkit._torch.tables import (
    FORWARD_HOOKS,
    FORWARD_KWARGS,
    PRE_HOOKS,
    PRE_KWARGS,
    needs_torch_dispatch,
)
from hookkit._types import AnyHook, Args, Kwargs

_unordered_values = dict.values
_NONE_LEFT: Iterator[AnyHook] = iter(())


def make_call(owner: type[Any]) -> Callable[..., Any]:
    """Make the `__call__` of the class `owner`, which does what `Module.__call__` does.

    It is one long function that reaches through our adapters to the users' hooks, because each
    further Python call costs as much as a hook, and so does passing an empty `**kwargs`.

    Each table is copied before it is run, since a hook or another thread may change it. A single
    forward hook, which is the commonest case, needs no copy.
    """

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run the pre-hooks, `forward` and the forward hooks."""
        state = self.__dict__
        if is_dynamo_compiling() or type(self) is not owner or needs_torch_dispatch(state):
            return super(owner, self).__call__(*args, **kwargs)
        pre_hooks, forward_hooks = state[PRE_HOOKS], state[FORWARD_HOOKS]
        if not (pre_hooks or forward_hooks):
            return self.forward(*args, **kwargs) if kwargs else self.forward(*args)
        if may_repeat():  # each adapter must then decide whether its hook runs
            return super(owner, self).__call__(*args, **kwargs)  # type: ignore[misc]

        output = remaining = flagged = hook = around = None
        try:
            if pre_hooks and ((around := pre_hooks.get(AROUND_ID)) is None or len(pre_hooks) > 1):
                flags = state[PRE_KWARGS]
                for hook in [*pre_hooks.values()]:
                    if type(hook) is PreAdapter:
                        function = hook.hook
                        if (result := function(self, args, kwargs)) is not None:
                            if not hook.is_ours:
                                result = hook.interpret(self, args, kwargs, result)
                            args, kwargs = result
                    elif type(hook) is ShortAdapter:
                        function = hook.hook
                        if (result := function(self, args)) is not None:
                            args = result if isinstance(result, tuple) else (result,)
                    elif flags and (flagged := flagged or _flagged(pre_hooks, flags))(hook):
                        if (result := hook(self, args, kwargs)) is not None:
                            args, kwargs = checked_pair(hook, self, result)
                    elif (result := hook(self, args)) is not None:
                        args = result if isinstance(result, tuple) else (result,)
                flagged = hook = None

            if around is None:
                output = self.forward(*args, **kwargs) if kwargs else self.forward(*args)
            else:
                own = getattr(state.get("forward"), "__self__", None)
                if type(own) is InstanceForward and own.module() is self:
                    hooks = around.for_every_call or around.for_call(self)
                    output = own.run(self, hooks, args, kwargs)
                else:
                    around(self, args)  # the check, which mends `forward`
                    output = self.forward(*args, **kwargs)
            if not forward_hooks:
                return output
            if len(forward_hooks) < 2:
                for hook in _unordered_values(forward_hooks):
                    if type(hook) is not ForwardAdapter:
                        break
                    remaining, function = _NONE_LEFT, hook.hook
                    result = function(self, args, kwargs, output)
                    return output if result is None else result

            flags = state[FORWARD_KWARGS]
            for hook in (remaining := iter([*forward_hooks.values()])):
                if type(hook) is ForwardAdapter:
                    function = hook.hook
                    result = function(self, args, kwargs, output)
                elif type(hook) is ShortAdapter:
                    function = hook.hook
                    result = function(self, args, output)
                elif flags and (flagged := flagged or _flagged(forward_hooks, flags))(hook):
                    result = hook(self, args, kwargs, output)
                else:
                    result = hook(self, args, output)
                if result is not None:
                    output = result
            return output
        except BaseException as error:
            if hook is not None:
                note_hook(error, users_hook(hook), self)
            not_run = remaining or [*forward_hooks.values()]
            _run_always_call_hooks(self, not_run, args, kwargs, output)
            raise

    # Dynamo allows 8 compilations per code object, so each class needs its own.
    __call__.__code__ = __call__.__code__.replace()
    __call__.is_pipeline = True  # type: ignore[attr-defined]
    return __call__


def _flagged(table: Table, flags: Table) -> Callable[[AnyHook], bool]:
    """Make a function that says whether torch registered a hook with `with_kwargs=True`.

    torch keeps that flag by id, while the loop above has only the hooks. One callable may be
    registered twice with different flags, so the function is to be asked about each hook once, in
    running order.
    """
    if min(flags, default=FIRST_ID) >= FIRST_ID:  # every flag is ours, and so has an adapter
        return _never
    answers: dict[int, deque[bool]] = defaultdict(deque)
    for key, hook in [*table.items()]:
        answers[id(hook)].append(key in flags)
    return lambda hook: bool(answers[id(hook)]) and answers[id(hook)].popleft()


def _never(hook: AnyHook) -> bool:
    return False


def _run_always_call_hooks(
    module: nn.Module, not_run: Iterable[AnyHook], args: Args, kwargs: Kwargs, output: Any
) -> None:
    """After an error, run the hooks among `not_run` that have `always_call=True`, as torch does."""
    tables = tables_of(module)
    entries = [*tables.forward.items()]
    already_run = Counter(id(hook) for _, hook in entries) - Counter(map(id, not_run))
    for key, hook in entries:
        already_run[id(hook)] -= 1  # one callable may be there several times
        if already_run[id(hook)] >= 0 or key not in tables.forward_always:
            continue
        rest = (kwargs, output) if key in tables.forward_kwargs else (output,)
        try:
            result = hook(module, args, *rest)
        except Exception as error:
            warn(
                f"A forward hook on {describe(module)} with ``always_call=True`` raised an "
                f"exception that was silenced as another error was raised in forward: {error}"
            )
        else:
            output = output if result is None else result
