"""Reading and replacing the value at a path of a call."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hookkit._errors import PathError, UsageError
from hookkit._signature import ForwardParameters
from hookkit._text import module_label
from hookkit._torch.dynamo import break_graph
from hookkit._tree.containers import Contents, builder_for, contents_of
from hookkit._tree.walk import all_paths, is_under, join
from hookkit._types import ATTENTION_PARTS, Args, Kwargs

Turn = tuple[Any, Contents, int]
"""A container, its contents, and the position of the child that leads on."""

_MOST_PATHS_SHOWN = 40


_INSIDE = re.compile(
    rf"(ops\.\w+\.(?:0|[1-9]\d*)|attention\.(?:(?:0|[1-9]\d*)\.)?(?:{'|'.join(ATTENTION_PARTS)}))"
    r"(?:\.((?:input|output)(?:\..+)?))?",
    re.DOTALL,
)


class Path(NamedTuple):
    """`ops.add.0.input.other` is the path `input.other` of the point `ops.add.0`."""

    text: str
    point: str
    """Empty for a path into the module's own arguments or output."""
    side: str
    """`"input"` or `"output"`."""
    within: str


def parse(text: object) -> Path:
    if isinstance(text, str) and is_under(text, ("input", "output")):
        return Path(text, "", text.partition(".")[0], text)
    match = _INSIDE.fullmatch(text) if isinstance(text, str) else None
    if match is None or (match[2] and match[1].startswith("attention")):
        raise UsageError(
            f"at={text!r} is not a path. It must begin with 'input' or 'output', as in "
            "'output.logits' or 'input.attention_mask'; name an operation, as in 'ops.add.0' or "
            f"'ops.add.0.input.other'; or be 'attention.' and one of {', '.join(ATTENTION_PARTS)}."
        )
    within = match[2] or "output"
    return Path(match[0], match[1], within.partition(".")[0], within)


def arguments_at(
    parameters: ForwardParameters, args: Args, kwargs: Kwargs, path: str
) -> tuple[dict[str, Any], str]:
    """The arguments as the dict that `input` stands for, and `path` with names for numbers."""
    return parameters.locate(parameters.by_name(args, kwargs), path)


def value_at(root: Any, path: str, module_name: str, point: str = "") -> Any:
    """The value at `path`. `root` is the whole input or output, and the rest is for messages."""
    if "." not in path:
        return root
    _, contents, position = _turns(root, path, module_name, point)[-1]
    return contents[1][position]


def replace_at(
    root: Any, path: str, module_name: str, edit: Callable[[Any], Any], point: str = ""
) -> Any:
    """`root` with `edit(value)` in place of the value at `path`.

    Containers on the way are rebuilt.
    """
    if "." not in path:
        return edit(root)
    turns = _turns(root, path, module_name, point)
    value = edit(turns[-1][1][1][turns[-1][2]])
    for container, contents, position in reversed(turns):
        children = list(contents[1])
        children[position] = value
        value = builder_for(container, contents)(children)
    return value


def paths_in(value: Any, path: str) -> str:
    """For a message: the paths in a value that is itself at `path`."""
    there = islice(all_paths(value, path), _MOST_PATHS_SHOWN)
    return f"Its paths are {', '.join(path for path, _ in there)}."


def _turns(root: Any, path: str, module_name: str, point: str) -> list[Turn]:
    turns = _search(root, path.partition(".")[2])
    if turns is None:
        if is_dynamo_compiling():
            break_graph(f"hookkit finds nothing at {path!r}. Run the model uncompiled for details.")
        raise PathError(
            f"This call of {module_label(module_name)!r} has nothing at {join(point, path)!r}. "
            f"{paths_in(root, join(point, path.partition('.')[0]))}"
        )
    return turns


def _search(value: Any, rest: str) -> list[Turn] | None:
    """The steps from `value` down to the path `rest`, or `None` if there is nothing at it.

    A key may hold dots itself, so the path cannot be split beforehand.
    """
    contents = None if isinstance(value, Tensor) else contents_of(value)
    if contents is not None:
        for position, key in enumerate([f"{key}" for key in contents[0]]):
            turn = value, contents, position
            if rest == key:
                return [turn]
            if rest.startswith(key + "."):
                below = _search(contents[1][position], rest[len(key) + 1 :])
                if below is not None:
                    return [turn, *below]
    return None
