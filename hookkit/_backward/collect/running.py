"""Running a call's hooks on the gradients that were gathered."""

from __future__ import annotations

from collections.abc import Container, Sequence

from torch import Tensor

from hookkit._backward.call import Hooked, HookedCall, public_path
from hookkit._backward.collect import edits
from hookkit._backward.collect.passes import is_repeated
from hookkit._backward.hooks import GradientHook
from hookkit._backward.leaves import ONE_TENSOR
from hookkit._errors import note_hook
from hookkit._torch.dynamo import always_eager

BySlot = dict[int, Tensor]


@always_eager
def run_grad_hooks(
    hooked: Hooked, hooks: Sequence[GradientHook], path: str, given: Tensor | None
) -> Tensor | None:
    """The listener at an output's node."""
    return None if given is None or is_repeated() else apply_grad_hooks(hooked, hooks, path, given)


def apply_grad_hooks(
    hooked: Hooked, hooks: Sequence[GradientHook], path: str, given: Tensor
) -> Tensor | None:
    """Pass one gradient through some grad hooks. `None` if they leave it as it is."""
    grad = given
    for hook in hooks:
        if (function := hook.function) is not None:
            try:
                result = function(hooked(), path, grad)
            except Exception as error:
                note_hook(error, function, hooked())
                raise
            if result is not None:
                with edits.blamed_on(function, hooked):
                    grad = edits.checked_gradient(path, grad, result)
    return None if grad is given else grad


def run_on_share(
    call: HookedCall, hooks: Sequence[GradientHook], slot: int, share: Tensor
) -> BySlot:
    """Run grad hooks on the call's share of one argument's gradient, and give their change."""
    if call.is_withheld:
        return {}
    path = public_path(call.hooked(), call.inputs.paths[slot])
    edited = run_grad_hooks(call.hooked, hooks, path, share)
    return {} if edited is None else {slot: edited}


def run_backward_hooks(
    call: HookedCall,
    shares: BySlot,
    outputs: BySlot,
    released: Container[int] = (),
    is_second_order: bool = False,
) -> None:
    """Run the backward hooks, and among them the grad hooks on arguments. They edit `shares`."""
    for hook in call.hooks.on_inputs:
        function, kind = hook.function, hook.kind
        if function is None or call.is_withheld:
            continue
        if kind == "input":
            for slot in sorted(shares):
                changes = run_on_share(call, (hook,), slot, shares[slot])
                apply_changes(call, function, changes, shares, released)
            continue
        if is_second_order and kind == "short" and not outputs:
            continue  # as in torch, whose hooks count on having a `grad_output`
        module, inputs, index = call.hooked(), call.inputs, call.outputs
        grad_args = inputs.filled(shares)
        grad_output = outputs.get(0) if index is ONE_TENSOR else index.filled(outputs)
        try:
            if kind == "long":
                result = function(module, grad_args, inputs.filled(shares, 1), grad_output)
            else:
                as_tuple = grad_output if isinstance(grad_output, tuple) else (grad_output,)
                result = function(module, grad_args, as_tuple)
        except Exception as error:
            note_hook(error, function, module)
            raise
        if result is not None:
            grads = [*map(shares.get, inputs.slots)]
            with edits.blamed_on(function, call.hooked):
                changes = edits.changes_by_slot(result, inputs, grads, long=kind == "long")
            apply_changes(call, function, changes, shares, released)


def apply_changes(
    call: HookedCall, hook: object, changes: BySlot, shares: BySlot, released: Container[int]
) -> None:
    for slot, grad in changes.items():
        if slot in released:
            with edits.blamed_on(hook, call.hooked):
                raise edits.BadEditError(
                    call.inputs.paths[slot],
                    "a new gradient, but the old one had to move on before the call's other "
                    "gradients were known (after an in-place write, or across devices or threads). "
                    "Edit it with register_grad_hook(inputs=True), on a module with no backward "
                    "hook",
                )
        shares[slot] = grad
