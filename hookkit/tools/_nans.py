"""Finding the module in which a NaN first appears."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from types import TracebackType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from hookkit import _torch
from hookkit._errors import NonFiniteError
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._tree.walk import is_under, leaves_under
from hookkit._types import Args, Kwargs
from hookkit.tools._block import COMPILE_REMEDY, Block, in_backward
from hookkit.tools._numbers import numbers_in
from hookkit.tools._select import select

Found = dict[str, str]
"""For each kind of bad number ("NaN", "inf", "-inf"), the first path that holds one."""


def find_nans(model: nn.Module, *, inf: bool = False) -> AbstractContextManager[None, None]:
    """Within a `with` block, raise `NonFiniteError` where a NaN first appears.

    That is the innermost module that was given no NaN and produced one: in its output, or in the
    gradient of an argument or a weight. If the NaN came from outside the model, it is the first
    module to pass it on, and the message says so. Run backward inside the block.

    Args:
        model: Any module.
        inf: Also raise where an infinity appears. A `-inf` that is only passed on, as in an
            attention mask, raises no alarm.
    """
    modules = select(model)
    hookable = {n: m for n, m in modules.items() if not isinstance(m, torch.jit.ScriptModule)}
    return _NanFinder(model, hookable or modules, inf)


class _Call(NamedTuple):
    module: nn.Module
    in_inputs: Found


class _Trail(threading.local):
    depth = 0
    suspect: NonFiniteError | None = None


class _NanFinder(Block[_Call]):
    """A module that only passed a NaN on is the *suspect*, until one is found that made it."""

    tool = "find_nans"

    def __init__(self, model: nn.Module, modules: dict[str, nn.Module], inf: bool) -> None:
        super().__init__(modules)
        self._model = model
        self._tests: dict[str, Callable[[Tensor], Tensor]] = {"NaN": torch.isnan}
        if inf:
            self._tests |= {"inf": _is_positive_infinity, "-inf": _is_negative_infinity}

    def __enter__(self) -> None:
        self.enter()
        self._trail = _Trail()
        self._outermost: set[str] = set()
        self._backward_suspect: NonFiniteError | None = None
        self._bad_weight_grads: dict[str, Found] = {}
        for name, weight in self._model.named_parameters():
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                hook = torch.utils.hooks.unserializable_hook(partial(self._on_weight_grad, name))  # type: ignore[no-untyped-call]
                self.handles.append(weight.register_hook(hook))  # type: ignore[no-untyped-call]

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None:  # a weight that was used outside every module's call
            self._blame_in_backward("", self._bad_in_weight_grads(""), {})

    def install(self, name: str, module: nn.Module) -> None:
        self.follow_calls(name, module)
        self.add_gradient_hook(name, module, self._on_backward, "long")

    def begin(self, name: str) -> _Call | None:
        if in_backward():
            return None
        self.count(name)
        if self._trail.depth == 0:
            self._outermost.add(name)
            self._trail.suspect = None
        self._trail.depth += 1
        return _Call(self.modules[name], {})

    def on_inputs(
        self, name: str, call: _Call, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> None:
        call.in_inputs.update(self._search(_named_leaves(module, args, kwargs)))

    def on_failure(self, name: str, call: _Call) -> None:
        self._trail.depth -= 1

    def on_output(self, name: str, call: _Call, output: Any) -> None:
        trail = self._trail
        trail.depth -= 1
        for kind, path in self._search(leaves_under("output", output)).items():
            is_new = kind not in call.in_inputs
            if is_new or kind != "-inf":
                error = self._error(name, kind, path, "forward", "inputs", call.in_inputs)
                if is_new:
                    raise error
                trail.suspect = trail.suspect or error
                if trail.depth == 0:
                    raise trail.suspect

    def _on_weight_grad(self, name: str, grad: Tensor | None) -> None:
        if grad is not None and (found := self._search([(name, grad)])):
            self._bad_weight_grads[name] = found

    def _on_backward(
        self, name: str, module: nn.Module, grad_args: Args, grad_kwargs: Kwargs, grad_output: Any
    ) -> None:
        found = self._search(_named_leaves(module, grad_args, grad_kwargs))
        found = self._bad_in_weight_grads(name) | found
        if found:
            self._blame_in_backward(name, found, self._search(leaves_under("output", grad_output)))
        elif name in self._outermost:
            self._backward_suspect = None

    def _bad_in_weight_grads(self, name: str) -> Found:
        return {
            kind: weight.removeprefix(f"{name}.")
            for weight, found in reversed(self._bad_weight_grads.items())
            if not name or is_under(weight, [name])
            for kind in found
        }

    def _blame_in_backward(self, name: str, found: Found, given: Found) -> None:
        for kind, path in found.items():
            error = self._error(name, kind, path, "backward", "output's gradients", given)
            self._backward_suspect = suspect = self._backward_suspect or error
            if kind not in given or name in self._outermost:
                self._backward_suspect, self._bad_weight_grads = None, {}
                raise suspect if kind in given else error

    def _search(self, leaves: Iterable[tuple[str, Tensor]]) -> Found:
        found: Found = {}
        for path, tensor in leaves:
            if tensor.is_floating_point() or tensor.is_complex():
                numbers = numbers_in(tensor, stored_only=True)
                # One cheap pass clears most tensors: any bad number makes the sum bad.
                if not numbers.sum().isfinite():
                    hits = {kind: path for kind, test in self._tests.items() if test(numbers).any()}
                    found = hits | found
        return {kind: found[kind] for kind in self._tests if kind in found}

    def _error(
        self,
        name: str,
        kind: str,
        path: str,
        phase: Literal["forward", "backward"],
        given_as: str,
        given: Found,
    ) -> NonFiniteError:
        module = self.modules.get(name, self._model)
        weights = self._search(chain(module.named_parameters(), module.named_buffers()))
        what = f"the gradient of {path!r}" if phase == "backward" else repr(path)
        facts = [
            f"Its {whose} already held one, at {found[kind]!r}."
            if kind in found
            else f"Its {whose} held none."
            for whose, found in ((given_as, given), ("weights", weights))
        ]
        message = (
            f"{kind} in {what} of {module_label(name)!r} ({type(module).__name__}), during "
            f"{phase}. {' '.join(facts)}"
        )
        return NonFiniteError(message, name, path, phase)

    def complaint(self) -> str | None:
        """Unused modules are normal here, but a model or a compiled part that never ran is not."""
        parts = [n for n, module in self.modules.items() if not n or _torch.is_compiled(module)]
        silent = [module_label(name) for name in parts if self._ran_nothing_under(name)]
        if not silent:
            return None
        return (
            f"find_nans: the modules under {', '.join(silent)} never ran, so nothing was checked "
            f"there. A direct .forward() reaches no hook. {COMPILE_REMEDY}"
        )

    def _ran_nothing_under(self, name: str) -> bool:
        inside = [other for other in self.modules if not name or is_under(other, [name])]
        # A compiled model's root runs hooks as ever, and `out_proj` is never called.
        children = [n for n in inside if n != name and not n.endswith(("_orig_mod", "out_proj"))]
        return not any(other in self.counters for other in children or inside)


def _named_leaves(module: nn.Module, args: Args, kwargs: Kwargs) -> list[tuple[str, Tensor]]:
    return leaves_under("input", forward_parameters(module).by_name(args, kwargs))


def _is_positive_infinity(numbers: Tensor) -> Tensor:
    return numbers.isinf() if numbers.is_complex() else numbers.isposinf()


def _is_negative_infinity(numbers: Tensor) -> Tensor:
    return numbers.real.isneginf()
