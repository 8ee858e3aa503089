"""One call of a module that has hooks: pre-hooks, `forward`, forward hooks."""

from __future__ import annotations

from typing import Any

from torch import nn

from hookkit._adapters import ForwardAdapter, PreAdapter, checked_pair
from hookkit._errors import name_of, warn
from hookkit._tables import WATCH_ID
from hookkit._torch import (
    FORWARD_ALWAYS,
    FORWARD_HOOKS,
    FORWARD_KWARGS,
    PRE_HOOKS,
    PRE_KWARGS,
    inline_only,
)
from hookkit._types import Args, Kwargs


@inline_only
def run_pipeline(module: nn.Module, state: dict[str, Any], args: Args, kwargs: Kwargs) -> Any:
    """Do what `Module.__call__` does with these tables. `state` is the module's `__dict__`.

    It is one function, and reaches through the adapters, because a Python call costs as much as a
    hook. Each table is copied first, since hooks and other threads may change it.
    """
    __tracebackhide__ = True
    output = remaining = None
    try:
        if state[PRE_HOOKS]:
            for key, hook in [*state[PRE_HOOKS].items()]:
                if type(hook) is PreAdapter:
                    if (result := hook.hook(module, args, kwargs)) is not None:
                        args, kwargs = hook.interpret(module, args, kwargs, result)
                elif key in state[PRE_KWARGS]:
                    if (result := hook(module, args, kwargs)) is not None:
                        args, kwargs = checked_pair(hook, module, result)
                elif (result := hook(module, args)) is not None:
                    args = result if isinstance(result, tuple) else (result,)

        output = module.forward(*args, **kwargs)

        remaining = iter([*state[FORWARD_HOOKS].items()])
        for key, hook in remaining:
            if type(hook) is ForwardAdapter:
                result = hook.hook(module, args, kwargs, output)
            elif key == WATCH_ID or key in state[FORWARD_KWARGS]:
                result = hook(module, args, kwargs, output)
            else:
                result = hook(module, args, output)
            if result is not None:
                output = result
        return output
    except BaseException:
        not_run = [*(remaining or state[FORWARD_HOOKS].items())]
        _run_always_call_hooks(module, not_run, args, kwargs, output)
        raise


def _run_always_call_hooks(
    module: nn.Module, hooks: list[tuple[int, Any]], args: Args, kwargs: Kwargs, output: Any
) -> None:
    state = module.__dict__
    for key, hook in hooks:
        if key not in state[FORWARD_ALWAYS]:
            continue
        rest = (kwargs, output) if key in state[FORWARD_KWARGS] else (output,)
        try:
            result = hook(module, args, *rest)
        except Exception as error:
            warn(
                f"A forward hook on {name_of(module)} with ``always_call=True`` raised an "
                f"exception that was silenced as another error was raised in forward: {error}"
            )
        else:
            output = output if result is None else result
