"""Choosing modules by name, class, identity or predicate."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias

from torch import nn

from hookkit import _torch
from hookkit._errors import SelectionError, name_of
from hookkit._register import check_module

Modules: TypeAlias = dict[str, nn.Module]
One: TypeAlias = str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], object]
Where: TypeAlias = One | Sequence[One]


def select(model: nn.Module, *where: Where) -> dict[str, nn.Module]:
    """The modules of `model` that match any `where`, by name, in the model's order.

    Args:
        model: Any module.
        *where: A name pattern (`*` within one segment, `**` any number of segments, `""` the
            root), a module class, a module, a predicate of `(name, module)`, or a list of those.
            Wildcards skip containers that have no `forward`. With none given, `"**"`.

    A module that has several names appears once, under the first that matched.

    Raises:
        SelectionError: One of `where` matches nothing.

    Examples:
        >>> list(select(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), "*"))
        ['0', '1']
    """
    check_module(model)
    modules = {"": model}
    _add_names(model, "", (model,), modules)
    choices = [*_flattened(where or ("**",))]
    by_identity = any(isinstance(one, nn.Module) for one in choices)
    names_by_id = {id(m): name for name, m in reversed(modules.items())} if by_identity else {}
    matched: set[str] = set()
    for one in choices:
        names = _matches(one, modules, names_by_id)
        if not names:
            raise SelectionError(_no_match(one, model, modules))
        matched.update(names)
    first: dict[int, str] = {}
    return {
        name: module
        for name, module in modules.items()
        if name in matched and first.setdefault(id(module), name) == name
    }


def _add_names(
    module: nn.Module, prefix: str, above: tuple[nn.Module, ...], found: Modules
) -> None:
    """Every name, where `named_modules` gives one per module or else recurses without end."""
    for key, child in _torch.children_of(module).items():
        if child is not None and child not in above:
            found[prefix + key] = child
            if _torch.children_of(child):
                _add_names(child, f"{prefix}{key}.", (*above, child), found)


def _flattened(where: Iterable[Any]) -> Iterator[Any]:
    for one in where:
        yield from one if isinstance(one, list | tuple | set) and one else (one,)


def _matches(one: Any, modules: Modules, names_by_id: dict[int, str]) -> list[str]:
    if isinstance(one, str):
        if one in modules or "*" not in one:
            return [one] if one in modules else []
        fits = _compile(one).fullmatch
        names = modules if one == "**" else [name for name in modules if fits(name and f".{name}")]
        return [name for name in names if _torch.has_forward(modules[name])]
    if isinstance(one, nn.Module):
        return [names_by_id[id(one)]] if id(one) in names_by_id else []
    if isinstance(one, type):
        return [name for name, module in modules.items() if isinstance(module, one)]
    if callable(one):
        return [name for name, module in modules.items() if one(name, module)]
    raise SelectionError(
        f"Cannot select modules by {one!r}. Give a name pattern, a module class, a module, or a "
        "predicate of (name, module)."
    )


def _compile(pattern: str) -> re.Pattern[str]:
    """A regular expression for names in which every segment begins with a dot."""
    parts: list[str] = []
    for segment in pattern.split("."):
        if segment != "**":
            parts.append(r"\." + "[^.]*".join(map(re.escape, re.split(r"\*+", segment))))
        elif parts[-1:] != [_ANY_SEGMENTS]:
            parts.append(_ANY_SEGMENTS)
    return re.compile("".join(parts))


_ANY_SEGMENTS = r"(?:\.[^.]+)*"


def _no_match(one: Any, model: nn.Module, modules: Modules) -> str:
    start = f"No module of {name_of(model)} matches"
    if isinstance(one, str):
        names = [name for name in modules if name]
        endings = [name for name in names if name.endswith(f".{one}")][:3]
        near = dict.fromkeys(endings + get_close_matches(one, names, n=5, cutoff=0))
        return f"{start} {one!r}. The nearest names are {[*near] or ['']}."
    if isinstance(one, type):
        classes = sorted({type(module).__name__ for module in modules.values()})
        return f"{start} the class {one.__name__}. Its classes are {', '.join(classes)}."
    if isinstance(one, nn.Module):
        return f"{start} this {name_of(one)}. Was it taken from another model, or from a copy?"
    return f"{start} the predicate {name_of(one)}. Its first names are {[*modules][:6]}."
