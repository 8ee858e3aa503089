"""Finding the module, or the operation, in which a NaN first appears.

Reading a number from a device waits for all the work before it. So each tensor is only reduced to
its least and greatest element as it goes by, and all of those are read together when the model's
call or the backward pass ends.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.hooks import RemovableHandle

from hookkit._backward import Kind, Pass, current_pass
from hookkit._errors import NonFiniteError, Phase, warn
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._torch.dynamo import always_eager
from hookkit._torch.tables import is_compiled
from hookkit._tree.walk import is_under, leaves_under
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._inside.following import attach_inside
from hookkit.tools._nans.extremes import (
    Extremes,
    Found,
    Operations,
    read_together,
    tensors_in,
)
from hookkit.tools._runtime.block import Block
from hookkit.tools._runtime.requests import Request
from hookkit.tools._runtime.selection import WHY_UNSEEN, select
from hookkit.tools._runtime.tool import Call, Tap, Tool


@always_eager
def find_nans(
    model: nn.Module,
    *,
    inf: bool = False,
    backward: bool = True,
    ops: bool = False,
    shared: bool = False,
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
        shared: Serve every caller, and not only the calls made from inside the block.
    """
    modules = select(model)
    hookable = {n: m for n, m in modules.items() if not isinstance(m, torch.jit.ScriptModule)}
    finder = _NanFinder(model, hookable or modules, inf=inf, backward=backward, ops=ops)
    return Block(finder, shared=shared)


@dataclass
class _Check:
    """What one call was given and what it produced, in one phase."""

    name: str
    operations: Operations | None
    is_outermost: bool = False
    given: Extremes = field(default_factory=Extremes)
    made: Extremes = field(default_factory=Extremes)
    is_weight: bool = False
    """Whether it checks the gradient of one weight, in place of a call."""
    thread: int = field(default_factory=threading.get_ident)


class _Forward(threading.local):
    def __init__(self) -> None:
        self.checks: list[_Check] = []
        """The calls that have returned and are not yet judged."""


class _NanFinder(Tool[_Check]):
    name = "find_nans"

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        *,
        inf: bool,
        backward: bool,
        ops: bool,
    ) -> None:
        self._modules = modules
        self._model, self._has_backward, self._has_ops = model, backward, ops
        self._kinds = ["NaN", "inf", "-inf"] if inf else ["NaN"]

    def start(self) -> None:
        self._forward = _Forward()
        self._backward: list[_Check] = []
        """In the order of the pass."""
        self._pass: weakref.ref[Pass] | None = None
        self._unclaimed: Found = {}
        self._weight_hooks: list[RemovableHandle] = []
        for name, weight in self._model.named_parameters() if self._has_backward else ():
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                hook = torch.utils.hooks.unserializable_hook(partial(self._on_weight_grad, name))  # type: ignore[no-untyped-call]
                self._weight_hooks.append(weight.register_hook(hook))  # type: ignore[no-untyped-call]

    def taps(self) -> Iterator[Tap]:
        gradients: list[Kind] = ["long"] if self._has_backward else []
        for name, module in self._modules.items():
            yield Tap(name, module, None, True, gradients, attach_inside if self._has_ops else None)

    def end(self, error: BaseException | None) -> None:
        for handle in getattr(self, "_weight_hooks", ()):
            handle.remove()

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        if ran is not None:
            self._warn_of_unused(ran)
        if error is None or (
            isinstance(error, Exception) and not isinstance(error, NonFiniteError)
        ):
            # A pass that failed half way may have failed because of a NaN.
            self._judge_forward()
            self._judge_backward()
        for kind, path in self._unclaimed.items() if error is None else ():
            check = _Check("", None)  # a weight that was used outside every module's call
            raise self._error(check, kind, path, "backward")
        return False

    # --- Forward ------------------------------------------------------------------------------

    def begin(self, call: Call[_Check]) -> bool:
        is_outermost = call.outer is None and not call.is_recomputation
        call.state = _Check(call.name, Operations() if self._has_ops else None, is_outermost)
        return True

    def on_inputs(self, call: Call[_Check], args: Args, kwargs: Kwargs) -> None:
        if not call.is_recomputation:
            call.state.given = Extremes(tensors_in(call.parameters.by_name(args, kwargs), "input"))

    def requests(self, call: Call[_Check]) -> Sequence[Request]:
        operations = call.state.operations
        assert operations is not None
        return [Request.for_everything(partial(operations.add, self._has_backward))]

    def on_output(self, call: Call[_Check], output: Any) -> None:
        if not call.is_recomputation:
            check, found = call.state, [*tensors_in(output, "output")]
            check.made = Extremes(found)
            if check.operations is not None:
                check.operations.note_outputs(found)
            self._forward.checks.append(check)
            if check.is_outermost:
                self._judge_forward()

    def _judge_forward(self) -> None:
        """Raise for the first call that made a bad number which it was not given.

        If the model returns one that came from outside, blame the first call that passed it on.
        """
        checks, self._forward.checks = self._forward.checks, []
        read_together(_extremes_of(checks))
        passed_on: tuple[_Check, str, str] | None = None
        for check in checks:
            for kind, path in check.made.found(self._kinds).items():
                if kind not in check.given.found([kind]):
                    raise self._error(check, kind, path, "forward")
                if kind != "-inf":
                    passed_on = passed_on or (check, kind, path)
                    if check.is_outermost:
                        raise self._error(*passed_on, "forward")

    # --- Backward -----------------------------------------------------------------------------

    def gradient_hook(self, call: Call[_Check], kind: Kind) -> AnyHook:
        hook = partial(self._on_backward, call.name, call.state.operations, call.state.is_outermost)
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
        check = _Check(name, operations, is_outermost, Extremes(leaves_under("output", grads[2])))
        check.made = Extremes(leaves_under("input", forward_parameters(module).by_name(*grads[:2])))
        self._add_backward_check(check)

    def _on_weight_grad(self, name: str, grad: Tensor | None) -> None:
        if grad is not None and self.callers.includes_this_one():
            self._add_backward_check(
                _Check(name, None, made=Extremes([(name, grad)]), is_weight=True)
            )

    def _add_backward_check(self, check: _Check) -> None:
        # A reentrant checkpoint runs a pass within the pass. The outer one judges both.
        if self._pass is None or self._pass() is None:
            self._pass = weakref.ref(running := current_pass())
            running.after_all_hooks(self._judge_backward)
        self._backward.append(check)

    def _judge_backward(self) -> None:
        """Raise for the innermost call that made a bad gradient from good ones."""
        checks, self._backward, self._pass = self._backward, [], None
        read_together(_extremes_of(checks))
        if not any(check.made.found(self._kinds) for check in checks):
            return
        bad = [(check, found) for check, found in self._with_weights(checks) if found]
        makers = [
            (check, kind, path)
            for check, found in bad
            for kind, path in found.items()
            if kind not in check.given.found([kind])
        ]
        if makers:
            culprit = makers[0]
            for other in makers:  # across devices, a module's hook may run before its child's
                if other[0].name != culprit[0].name and _is_inside(other[0].name, culprit[0].name):
                    culprit = other
            raise self._error(*culprit, "backward")
        if any(check.is_outermost for check, _ in bad):
            raise self._error(bad[0][0], *next(iter(bad[0][1].items())), "backward")
        weights = [check.made.found(self._kinds) for check in checks if check.is_weight]
        self._unclaimed = next(filter(None, weights), self._unclaimed)

    def _with_weights(self, checks: list[_Check]) -> Iterator[tuple[_Check, Found]]:
        """Each call, with what was bad in the gradients of its arguments and its own weights."""
        under: dict[str, list[tuple[int, _Check]]] = defaultdict(list)
        for at, check in enumerate(checks):
            if check.is_weight and check.made.found(self._kinds):
                parts = check.name.split(".")
                for depth in range(len(parts)):
                    under[".".join(parts[:depth])].append((at, check))
        for now, check in enumerate(checks):
            if not check.is_weight:
                own: Found = {}
                for at, weight in under.get(check.name, ()):
                    # A weight that is shared gets its gradient later, which may be another's doing.
                    if at < now or weight.thread != check.thread:
                        for kind in weight.made.found(self._kinds):
                            own.setdefault(kind, weight.name.removeprefix(f"{check.name}."))
                yield check, own | check.made.found(self._kinds)

    # --- Messages -----------------------------------------------------------------------------

    def _error(self, check: _Check, kind: str, path: str, phase: Phase) -> NonFiniteError:
        module = self._modules.get(check.name, self._model)
        weights = Extremes(chain(module.named_parameters(), module.named_buffers()))
        read_together([weights, check.given])
        what = f"the gradient of {path!r}" if phase == "backward" else repr(path)
        given_as = "output's gradients" if phase == "backward" else "inputs"
        # Weights of one sign can make infinities of the other, and either can make a NaN.
        in_weights = next(iter(weights.found([kind, "NaN", "inf", "-inf"])), kind)
        facts = [_fact(given_as, check.given, kind), _fact("weights", weights, in_weights, kind)]
        infinities = check.given.found(["inf", "-inf"] if phase == "backward" else ["inf"])
        if kind == "NaN" and infinities and not check.given.found([kind]):
            [(sign, place), *_] = infinities.items()
            facts = [
                f"An {sign} came in with its {given_as}, at {place!r}: inf=True finds its source."
            ]
            facts += [_fact("weights", weights, in_weights, kind)] * bool(
                weights.found([in_weights])
            )
        operations = None if check.given.found([kind]) else check.operations
        if operations and (operation := operations.culprit(kind, path, phase)):
            path = operation.path
            facts.insert(0, f"It first appeared in {path!r}, at {operation.source}.")
            wants_cause = kind == "NaN" and "inf" in self._kinds
            if wants_cause and (cause := operations.infinity_before(operation, check.given, phase)):
                path = cause.path
                facts.insert(1, f"That was given an infinity from {path!r}, at {cause.source}.")
        message = (
            f"{kind} in {what} of {module_label(check.name)!r} ({type(module).__name__}), during "
            f"{phase}. {' '.join(filter(None, facts))}"
        )
        return NonFiniteError(message.rstrip(), check.name, path, phase)

    def _warn_of_unused(self, ran: set[str]) -> None:
        """Unused modules are normal here, but a model or a compiled part that never ran is not."""
        parts = [name for name, module in self._modules.items() if not name or is_compiled(module)]
        silent = [n for n in parts if n not in ran and not any(_is_inside(each, n) for each in ran)]
        if silent:
            warn(
                f"find_nans: the modules under {', '.join(map(module_label, silent))} never ran, "
                f"so nothing was checked there. {WHY_UNSEEN}"
            )


def _is_inside(name: str, parent: str) -> bool:
    return not parent or is_under(name, [parent])


def _extremes_of(checks: Iterable[_Check]) -> list[Extremes]:
    return [extremes for check in checks for extremes in (check.given, check.made)]


def _fact(whose: str, extremes: Extremes, kind: str, sought: str | None = None) -> str:
    """A sentence on whether `extremes` held a `kind`. The error itself is about `sought`."""
    found = extremes.found([kind])
    what = "one" if sought in (None, kind) else f"{'a' if kind == 'NaN' else 'an'} {kind}"
    if found:
        return f"Its {whose} already held {what}, at {found[kind]!r}."
    if extremes.unchecked:
        first, *others = extremes.unchecked
        more = f" and {len(others)} more" if others else ""
        why = "offloaded or sharded" if whose == "weights" else "a cache, or empty"
        return (
            f"Its {whose} could not be read at {first!r}{more}, which may be {why}. If they held "
            "one, it was there."
        )
    # Each rank may hold only a shard, and under FSDP1 nothing about a tensor shows that.
    here = " on this rank" if distributed.is_available() and distributed.is_initialized() else ""
    return f"Its {whose} held none{here}." if extremes.has_tensors else ""
