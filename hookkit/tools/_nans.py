"""Finding the module, or the operation, in which a NaN first appears.

Reading a number from a device waits for all the work before it. So each tensor is only reduced to
its least and greatest element as it goes by, and all of those are read together when the model's
call or the backward pass ends.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hookkit._backward import Pass, current_pass
from hookkit._calls.block import Block, in_backward, inside
from hookkit._errors import NonFiniteError, Phase
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._torch.tables import is_compiled
from hookkit._tree.walk import is_under, leaves_under
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._select import select
from hookkit.tools._statistics.extremes import (
    Extremes,
    Found,
    Operations,
    read_together,
    tensors_in,
)

if TYPE_CHECKING:
    from hookkit._inside.requests import Request


def find_nans(
    model: nn.Module, *, inf: bool = False, backward: bool = True, ops: bool = False
) -> AbstractContextManager[None, None]:
    """Within a `with` block, raise `NonFiniteError` that says where a NaN first appeared.

    That is the innermost module that was given no NaN and produced one: in its output, or in the
    gradient of an argument or a weight. If the NaN came from outside the model, it is the first
    module to pass it on, and the message says so. The error comes as the model's call or the
    backward pass ends. Run backward inside the block.

    Args:
        model: Any module.
        inf: Also raise where an infinity appears. A `-inf` that is only passed on, as in an
            attention mask, raises no alarm.
        backward: With `False`, check values only, as a run with a `GradScaler` needs.
        ops: Also name the operation and its source line. `.path` is then the operation's.
    """
    modules = select(model)
    hookable = {n: m for n, m in modules.items() if not isinstance(m, torch.jit.ScriptModule)}
    return _NanFinder(model, hookable or modules, inf=inf, backward=backward, ops=ops)


@dataclass
class _Step:
    """What one call was given and what it produced, in one phase."""

    name: str
    operations: Operations | None
    is_outermost: bool = False
    given: Extremes = field(default_factory=Extremes)
    made: Extremes = field(default_factory=Extremes)
    thread: int = field(default_factory=threading.get_ident)


class _Forward(threading.local):
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        """The calls that have returned and are not yet judged."""


class _NanFinder(Block[_Step]):
    tool = "find_nans"

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        *,
        inf: bool,
        backward: bool,
        ops: bool,
    ) -> None:
        super().__init__(modules)
        self._model, self._has_backward, self._has_ops = model, backward, ops
        self._kinds = ["NaN", "inf", "-inf"] if inf else ["NaN"]

    def set_up(self) -> None:
        self._forward = _Forward()
        self._backward: list[_Step] = []
        """In the order of the pass. A step with no module's name is the gradient of a weight."""
        self._pass: weakref.ref[Pass] | None = None
        self._unclaimed: Found = {}

    def after_install(self) -> None:
        for name, weight in self._model.named_parameters() if self._has_backward else ():
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                hook = torch.utils.hooks.unserializable_hook(partial(self._on_weight_grad, name))  # type: ignore[no-untyped-call]
                self.at_end.append(weight.register_hook(hook).remove)  # type: ignore[no-untyped-call]

    def install(self, name: str, module: nn.Module) -> None:
        self.follow_calls(name, module, reads_inputs=True)
        if self._has_backward:
            self.follow_gradients(name, module, "long")
        if self._has_ops:
            self.follow_inside(name, module)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None or (isinstance(error, Exception) and not isinstance(error, NonFiniteError)):
            # A pass that failed half way may have failed because of a NaN.
            self._judge_forward()
            self._judge_backward()
        for kind_found, path in self._unclaimed.items() if kind is None else ():
            step = _Step("", None)  # a weight that was used outside every module's call
            raise self._error(step, kind_found, path, "backward")

    # --- Forward ------------------------------------------------------------------------------

    def begin(self, name: str) -> _Step:
        if not in_backward():
            self.count(name)
        is_outermost = not self.thread.open and not in_backward()
        return _Step(name, Operations() if self._has_ops else None, is_outermost)

    def on_inputs(
        self, name: str, call: _Step, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        if not in_backward():
            call.given = Extremes(
                tensors_in(forward_parameters(module).by_name(args, kwargs), "input")
            )

    def requests(self, name: str, call: _Step) -> Sequence[Request]:
        assert call.operations is not None
        return [inside().Request.for_everything(partial(call.operations.add, self._has_backward))]

    def on_output(self, name: str, call: _Step, output: Any) -> None:
        if not in_backward():
            found = [*tensors_in(output, "output")]
            call.made = Extremes(found)
            if call.operations is not None:
                call.operations.note_outputs(found)
            self._forward.steps.append(call)
            if call.is_outermost:
                self._judge_forward()

    def _judge_forward(self) -> None:
        steps, self._forward.steps = self._forward.steps, []
        read_together(_extremes_of(steps))
        passed_on: tuple[_Step, str, str] | None = None
        for step in steps:
            for kind, path in step.made.found(self._kinds).items():
                if kind not in step.given.found([kind]):
                    raise self._error(step, kind, path, "forward")
                if kind != "-inf":
                    passed_on = passed_on or (step, kind, path)
                    if step.is_outermost:
                        raise self._error(*passed_on, "forward")

    # --- Backward -----------------------------------------------------------------------------

    def gradient_hook(self, name: str, call: _Step, kind: Any) -> AnyHook:
        hook = partial(self._on_backward, name, call.operations, call.is_outermost)
        vars(hook)["withhold"] = lambda reason: None  # a NaN there shows at the next module
        return hook

    def _on_backward(
        self,
        name: str,
        operations: Operations | None,
        is_outermost: bool,
        module: nn.Module,
        *grads: Any,
    ) -> None:
        step = _Step(name, operations, is_outermost, Extremes(leaves_under("output", grads[2])))
        step.made = Extremes(leaves_under("input", forward_parameters(module).by_name(*grads[:2])))
        self._add_backward_step(step)

    def _on_weight_grad(self, name: str, grad: Tensor | None) -> None:
        if grad is not None and self._serves_this_call():
            self._add_backward_step(_Step(_WEIGHT, None, made=Extremes([(name, grad)])))

    def _add_backward_step(self, step: _Step) -> None:
        # A reentrant checkpoint runs a pass within the pass. The outer one judges both.
        if self._pass is None or self._pass() is None:
            self._pass = weakref.ref(running := current_pass())
            running.after_all_hooks(self._judge_backward)
        self._backward.append(step)

    def _judge_backward(self) -> None:
        steps, self._backward, self._pass = self._backward, [], None
        read_together(_extremes_of(steps))
        if not any(step.made.found(self._kinds) for step in steps):
            return
        bad = [(step, found) for step, found in self._with_weights(steps) if found]
        makers = [
            (step, kind, path)
            for step, found in bad
            for kind, path in found.items()
            if kind not in step.given.found([kind])
        ]
        if makers:
            culprit = makers[0]
            for other in makers:  # across devices, a module's hook may run before its child's
                if other[0].name != culprit[0].name and _is_inside(other[0].name, culprit[0].name):
                    culprit = other
            raise self._error(*culprit, "backward")
        if any(step.is_outermost for step, _ in bad):
            raise self._error(bad[0][0], *next(iter(bad[0][1].items())), "backward")
        weights = [step.made.found(self._kinds) for step in steps if step.name == _WEIGHT]
        self._unclaimed = next(filter(None, weights), self._unclaimed)

    def _with_weights(self, steps: list[_Step]) -> Iterator[tuple[_Step, Found]]:
        """Each call, with what was bad in the gradients of its arguments and its own weights."""
        weights = [(at, step) for at, step in enumerate(steps) if step.name == _WEIGHT]
        weights = [(at, step) for at, step in weights if step.made.found(self._kinds)]
        for now, step in enumerate(steps):
            # A weight that is shared gets its gradient later, and that may be another's doing.
            ready = [each for at, each in weights if at < now or each.thread != step.thread]
            own = {
                kind: weight.removeprefix(f"{step.name}.")
                for each in reversed(ready)
                for kind, weight in each.made.found(self._kinds).items()
                if _is_inside(weight, step.name)
            }
            if step.name != _WEIGHT:
                yield step, own | step.made.found(self._kinds)

    # --- Messages -----------------------------------------------------------------------------

    def _error(self, step: _Step, kind: str, path: str, phase: Phase) -> NonFiniteError:
        module = self.modules.get(step.name, self._model)
        weights = Extremes(chain(module.named_parameters(), module.named_buffers()))
        read_together([weights, step.given])
        what = f"the gradient of {path!r}" if phase == "backward" else repr(path)
        given_as = "output's gradients" if phase == "backward" else "inputs"
        facts = [_fact(given_as, step.given, kind), _fact("weights", weights, kind)]
        infinities = step.given.found(["inf", "-inf"] if phase == "backward" else ["inf"])
        if kind == "NaN" and infinities and not step.given.found([kind]):
            [(sign, place), *_] = infinities.items()
            facts = [
                f"An {sign} came in with its {given_as}, at {place!r}: inf=True finds its source."
            ]
            facts += [_fact("weights", weights, kind)] * bool(weights.found([kind]))
        operation = step.operations and step.operations.culprit(kind, path, phase)
        if operation and not step.given.found([kind]):
            path = operation.path
            facts.insert(0, f"It first appeared in {path!r}, at {operation.source}.")
        message = (
            f"{kind} in {what} of {module_label(step.name)!r} ({type(module).__name__}), during "
            f"{phase}. {' '.join(facts)}"
        )
        return NonFiniteError(message, step.name, path, phase)

    def complaint(self) -> str | None:
        """Unused modules are normal here, but a model or a compiled part that never ran is not."""
        parts = [n for n, module in self.modules.items() if not n or is_compiled(module)]
        silent = [module_label(name) for name in parts if self._ran_nothing_under(name)]
        if not silent:
            return None
        return (
            f"find_nans: the modules under {', '.join(silent)} never ran, so nothing was checked "
            f"there. {self.why_unseen()}"
        )

    def _ran_nothing_under(self, name: str) -> bool:
        below = [other for other in self.modules if _is_inside(other, name)]
        return not any(other in self.counters for other in below)


_WEIGHT = "a weight"


def _is_inside(name: str, parent: str) -> bool:
    return not parent or is_under(name, [parent])


def _extremes_of(steps: Iterable[_Step]) -> list[Extremes]:
    return [extremes for step in steps for extremes in (step.given, step.made)]


def _fact(whose: str, extremes: Extremes, kind: str) -> str:
    found = extremes.found([kind])
    return (
        f"Its {whose} already held one, at {found[kind]!r}." if found else f"Its {whose} held none."
    )
