"""What backward needs to know about one call."""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident

from torch import Tensor, nn

from hookkit._backward import edits
from hookkit._backward.bypass import Bypass
from hookkit._backward.hooks import Bound, Plan
from hookkit._backward.junction import now
from hookkit._backward.side import Side
from hookkit._errors import HookError, name_of
from hookkit._signature import forward_parameters
from hookkit._types import AnyHook


class Call:
    """Held by the hooks on the call's nodes.

    It holds no node and no forward tensor: that would be a cycle through C++, never collected.
    """

    inputs: Side
    outputs: Side

    def __init__(self, module: nn.Module, plan: Plan) -> None:
        self.module = module
        self.plan = plan
        self.moment = now()
        self.thread = get_ident()
        self.passed_through: dict[int, list[Bypass]] = {}
        """For each argument of which the output holds views, the bypasses of those views."""
        self.has_second_order_graph = False

    def public_path(self, path: str) -> str:
        """`args.0.mask` as `input.batch.mask`: reading `forward`'s names can wait until needed."""
        group, _, rest = path.partition(".")
        if group == "args" and rest:
            index, dot, tail = rest.partition(".")
            names = forward_parameters(self.module).positional
            rest = (names[int(index)] if int(index) < len(names) else index) + dot + tail
        if group not in ("args", "kwargs"):
            return path
        return f"input.{rest}" if rest else f"grad_{group}"

    def subject(self, path: str) -> str:
        return f"{self.public_path(path)!r} of {name_of(self.module)}"

    def run_grad_hook(self, bound: Bound, side: Side, slot: int, grad: Tensor) -> Tensor:
        """The gradient after one grad hook."""
        hook, function = bound
        if hook.removed:
            return grad
        if hook.records:
            for path in side.paths_by_slot()[slot]:
                function(self.module, self.public_path(path), grad)
            return grad
        path = side.paths[slot]
        result = function(self.module, self.public_path(path), grad)
        return grad if result is None else self.checked_edit(function, path, grad, result)

    def checked_edit(self, function: AnyHook, path: str, grad: Tensor, result: object) -> Tensor:
        """What a grad hook returned, if it can replace `grad`."""
        try:
            return edits.checked_gradient(path, grad, result)
        except edits.BadEditError as error:
            raise self.blame(function, error) from None

    def checked_changes(
        self, function: AnyHook, result: object, grads: Sequence[Tensor | None], *, long: bool
    ) -> dict[int, Tensor]:
        """What a backward hook's result changes, by slot."""
        try:
            return edits.changes_by_slot(result, self.inputs, grads, long=long)
        except edits.BadEditError as error:
            raise self.blame(function, error) from None

    def blame(self, function: AnyHook, error: edits.BadEditError) -> HookError:
        place = f", for {self.public_path(error.path)!r}," if error.path else ""
        return HookError(
            f"The hook {name_of(function)} on {name_of(self.module)} returned{place} "
            f"{error.problem}."
        )
