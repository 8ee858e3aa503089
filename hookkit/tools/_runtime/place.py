"""`Place`, which tells a user's function where its value is."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from hookkit._errors import HookError
from hookkit._signature import forward_parameters
from hookkit._stored import stored
from hookkit.tools._runtime.passes import ModelPass


class Place(NamedTuple):
    """Where a value is. An `edit` or `keep` function gets one, if it requires a second argument.

    Attributes:
        module: The module's name.
        call: The number of its call, from 0.
        path: The value's path.
        phase: `"forward"` for a value, `"backward"` for a gradient.
    """

    module: str
    call: int
    path: str
    phase: Literal["forward", "backward"]

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The arguments, by name, of the outermost call that is under way.

        That is a call of `model`, or of a part of it that holds all selected modules. An argument
        that was left out reads as its default.
        """
        model_pass = _thread.model_pass
        if model_pass is None or model_pass.arguments is None:
            raise HookError(
                "Place.inputs has the arguments of a call of the model, or of a part that holds "
                "all selected modules, and there is none under way. Read it inside the edit or "
                "keep function, and call the model itself, not its .forward. For parts that run "
                "by themselves, as an encoder does in generate, use one tool for each."
            )
        model, args, kwargs = model_pass.arguments
        parameters = forward_parameters(model)
        inputs = _Inputs(parameters.by_name(args, kwargs))
        inputs.defaults, inputs.owner = parameters.defaults, type(model).__name__
        return inputs


class _Inputs(dict[str, Any]):
    defaults: Mapping[str, Any]
    owner: str

    def __missing__(self, name: str) -> Any:
        if name not in self.defaults:
            raise NoSuchInputError(f"{self.owner} was given no {name!r}. It got {[*self]}.")
        return self.defaults[name]


@stored
class NoSuchInputError(HookError, KeyError):
    __str__ = Exception.__str__  # a KeyError would print its message in quotes


class _Thread(threading.local):
    model_pass: ModelPass | None = None


_thread = _Thread()


def call_with_place(
    function: Callable[[Any, Place], Any], value: Any, place: Place, model_pass: ModelPass | None
) -> Any:
    """Call a user's `function(value, place)`, during which `place.inputs` reads from `model_pass`.

    The `Place` itself holds no tensors, so that one which the user keeps does not keep a batch
    alive.
    """
    outer, _thread.model_pass = _thread.model_pass, model_pass
    try:
        return function(value, place)
    finally:
        _thread.model_pass = outer
