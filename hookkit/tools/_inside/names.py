"""What an operation and its arguments are called: whatever a user would guess."""

from __future__ import annotations

import inspect
import re
from functools import lru_cache
from typing import Any

from torch import Tensor

from hookkit._signature import ForwardParameters
from hookkit._torch.operations import schemas_of

_SPELLINGS = {
    "add": "radd iadd",
    "sub": "rsub isub subtract",
    "mul": "rmul imul multiply",
    "div": "rdiv idiv truediv rtruediv itruediv true_divide divide",
    "floordiv": "rfloordiv ifloordiv floor_divide",
    "remainder": "mod rmod imod",
    "pow": "rpow ipow",
    "matmul": "rmatmul",
    "neg": "negative",
    "abs": "absolute",
    "and": "rand iand bitwise_and",
    "or": "ror ior bitwise_or",
    "xor": "rxor ixor bitwise_xor",
    "invert": "bitwise_not",
    "clamp": "clip",
    "cat": "concat concatenate",
    "sigmoid": "expit",
    "logsigmoid": "log_sigmoid",
}
_NAMES = {other: name for name, others in _SPELLINGS.items() for other in others.split()}


def _raw_name(func: Any) -> str:
    name: str = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):  # an attribute, such as `x.T`
        name = "set_" * (name == "__set__") + getattr(func.__self__, "__name__", "attribute")
    return name.partition(".")[0]  # `aten.add.Tensor` calls itself `add.Tensor`


@lru_cache(maxsize=4096)
def operation_name(func: Any) -> str:
    """One name for all spellings: `add` for `+`, `+=`, `torch.add` and `x.add_`."""
    raw = _raw_name(func)
    name = re.sub(r"^(special|linalg|fft)_", "", raw).strip("_")
    return name if raw == "rand" else re.sub(r"\W", "_", _NAMES.get(name, name))


@lru_cache(maxsize=4096)
def parameters_of(func: Any, count: int) -> ForwardParameters:
    """The parameters of an operation that is called with `count` positional arguments.

    A position gets a name if all overloads agree on it, and otherwise its number.
    """
    overloads = _overloads(func)
    # `x.view(2, 3)` spreads one parameter over several positions.
    fitting = [each for each in overloads if len(each[0]) >= count]
    lists = [names for names, _, _ in fitting] or [names[:1] for names, _, _ in overloads]
    options = [{names[at] for names in lists if at < len(names)} for at in range(count)]
    positional = tuple(each.pop() if len(each) == 1 else str(at) for at, each in enumerate(options))
    defaults = {name: value for _, _, given in fitting for name, value in given.items()}
    return ForwardParameters(
        positional, defaults, (*positional, *(fitting[0][1][count:] if fitting else ()))
    )


def _overloads(func: Any) -> list[tuple[list[str], list[str], dict[str, Any]]]:
    """For each signature of `func`: its positional names, all its names, and its defaults."""
    name, raw = operation_name(func), _raw_name(func)
    if name in ("getitem", "setitem"):
        return [_positional("input", "index", "value")]
    if raw.startswith("__") or name == "pow":
        found = [_positional("input", "exponent" if name == "pow" else "other")]
    elif inspect.isfunction(func):
        given = inspect.signature(func).parameters.values()
        positional = [
            p.name for p in given if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        defaults = {p.name: p.default for p in given if p.default is not p.empty}
        found = [(positional, positional, defaults)]
    else:
        found = schemas_of(func) or [_positional("input")]
    return [(_self_as_input(first), _self_as_input(all_), given) for first, all_, given in found]


def _positional(*names: str) -> tuple[list[str], list[str], dict[str, Any]]:
    return [*names], [*names], {}


def _self_as_input(names: list[str]) -> list[str]:
    return ["input" if each == "self" else each for each in names]


def written_argument(func: Any, named: dict[str, Any]) -> str | None:
    """The name of the tensor that an operation writes into, if it is one that works in place."""
    if isinstance(named.get("out"), Tensor):
        return "out"
    raw, first = _raw_name(func), next(iter(named), None)
    is_operator = raw == "__setitem__" or (raw.startswith("__i") and raw.strip("_") in _NAMES)
    in_place = is_operator or named.get("inplace") or (raw.endswith("_") and not raw.endswith("__"))
    return first if in_place and first is not None and isinstance(named[first], Tensor) else None
