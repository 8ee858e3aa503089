"""Reading and replacing the value at a path of a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor, nn

from hookkit._errors import HookError, UsageError
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._tree.containers import Contents, builder_for, contents_of
from hookkit._tree.walk import Ancestors, descend, is_under, join
from hookkit._types import Args, Kwargs

Step = tuple[Any, Contents, int]
"""A container, its contents, and the position of the child that leads on."""

_MOST_PATHS_SHOWN = 40


def is_input(path: object) -> bool:
    """Whether a path leads into the arguments, and not the output. Raises if it does neither."""
    if not isinstance(path, str) or not is_under(path, ("input", "output")):
        raise UsageError(
            f"at={path!r} is not a path. It must begin with 'input' or 'output', as in "
            "'output.logits' or 'input.attention_mask'."
        )
    return path.startswith("input")


def named_arguments(module: nn.Module, args: Args, kwargs: Kwargs, path: str) -> dict[str, Any]:
    """The value at `input`. It includes a default that the caller left out, if `path` names it."""
    parameters = forward_parameters(module)
    named = parameters.by_name(args, kwargs)
    name = path.partition(".")[2].partition(".")[0]
    if name not in named and name in parameters.defaults:
        named[name] = parameters.defaults[name]
    return named


def value_at(root: Any, path: str, module_name: str) -> Any:
    """`root` is the value at the path's first segment."""
    if "." not in path:
        return root
    _, contents, position = _steps(root, path, module_name)[-1]
    return contents[1][position]


def replace_at(root: Any, path: str, module_name: str, edit: Callable[[Any], Any]) -> Any:
    if "." not in path:
        return edit(root)
    steps = _steps(root, path, module_name)
    value = edit(steps[-1][1][1][steps[-1][2]])
    for container, contents, position in reversed(steps):
        children = list(contents[1])
        children[position] = value
        value = builder_for(container, contents)(children)
    return value


def describe(root: Any, path: str) -> str:
    there = islice(_paths(root, path.partition(".")[0], ()), _MOST_PATHS_SHOWN)
    return f"Its paths are {', '.join(there)}."


def _steps(root: Any, path: str, module_name: str) -> list[Step]:
    steps = _search(root, path.partition(".")[2])
    if steps is None:
        raise HookError(
            f"This call of {module_label(module_name)!r} has nothing at {path!r}. "
            f"{describe(root, path)}"
        )
    return steps


def _search(value: Any, rest: str) -> list[Step] | None:
    """A key may hold dots itself, so the path cannot be split beforehand."""
    contents = None if isinstance(value, Tensor) else contents_of(value)
    if contents is not None:
        for position, key in enumerate(map(str, contents[0])):
            step = value, contents, position
            if rest == key:
                return [step]
            if rest.startswith(key + "."):
                below = _search(contents[1][position], rest[len(key) + 1 :])
                if below is not None:
                    return [step, *below]
    return None


def _paths(value: Any, path: str, ancestors: Ancestors) -> Iterator[str]:
    yield path
    if not isinstance(value, Tensor) and (contents := contents_of(value)) is not None:
        ancestors = descend(value, path, ancestors)
        for key, child in zip(*contents, strict=True):
            yield from _paths(child, join(path, key), ancestors)
