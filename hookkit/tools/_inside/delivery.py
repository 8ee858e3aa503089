"""The tools' requests for one call: handing each its value, or the reason why there is none."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from hookkit._backward.values import hook_value
from hookkit._errors import HookError, warn
from hookkit._text import module_label
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._tree.walk import join
from hookkit.tools._runtime.requests import EVERYTHING, Locate, Request

_UNNUMBERED = re.compile(r"^attention\.(?=\D)")


class RequestsByPoint:
    """All tools' requests for one call of a module, and the points that the call has reached."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.listeners = [request for request in requests if request.point == EVERYTHING]
        self.by_point: dict[str, list[Request]] = {}
        """`attention.probs` is filed under `attention.0.probs`."""
        self.reached: set[str] = set()
        for request in requests:
            if request.point != EVERYTHING:
                point = _UNNUMBERED.sub("attention.0.", request.point)
                self.by_point.setdefault(point, []).append(request)

    def at(self, point: str, *effects: str) -> list[Request]:
        """The requests for a point's result that have one of these effects."""
        requests = self.by_point.get(point, ())
        return [each for each in requests if each.effect in effects and each.side == "output"]

    def visit(
        self,
        point: str,
        side: str,
        value: Any,
        locate: Locate = lambda value, path: (value, path),
        made_since: int | None = None,
    ) -> Any:
        """Hand a value to each tool that asked for it, and return what the model goes on with.

        `locate` resolves a user's path within the value, such as an argument's position to its
        name. `made_since` is the number of the first autograd node that the operation made.
        """
        self.reached.add(point)
        requests = [each for each in self.by_point.get(point, ()) if each.side == side]
        with outside_dispatch_modes():
            for request in requests:
                value = request.visit(value, locate)
            for request in requests:
                if request.on_gradient is not None and side == "output":
                    hook = partial(pass_gradient, request)
                    value = hook_value(value, hook, place_of(request), made_since=made_since)
        return value


def pass_gradient(request: Request, path: str, grad: Tensor) -> None:
    """Give a gradient to a request, under the path that the tool knows it by.

    `_backward` reports `kwargs.x` for an argument and `0` for an item of a result. The tool gets
    `input.x` and `output.0`.
    """
    assert request.on_gradient is not None
    rest = path.removeprefix("kwargs.") if request.side == "input" else path
    request.on_gradient(join(request.side, rest) if rest else request.side, grad)


def place_of(request: Request) -> str:
    return f"{request.point!r} of {module_label(request.module_name)!r}"


def message_for(request: Request, problem: str) -> str:
    """A message that names the tool and the module. `problem` goes on, as in "has dropout ..."."""
    return f"{request.tool}: {module_label(request.module_name)!r} {problem}"


def refuse(requests: Iterable[Request], problem: str) -> None:
    """Raise for requests whose values would be wrong, unless their tool can withhold a value.

    `capture` can: it lets the model run, and raises when that value is read.
    """
    for request in requests:
        if request.withhold is None:
            raise HookError(message_for(request, problem))
        request.withhold(message_for(request, problem))


def advise_once(request: Request, advice: str, key: object = None) -> None:
    """Warn, unless this tool already has."""
    if request.notes.setdefault(key or advice, request) is request:
        request.notes[key or advice] = None
        warn(message_for(request, advice))
