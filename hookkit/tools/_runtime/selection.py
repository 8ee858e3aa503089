"""Choosing modules by name, class, identity or predicate."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, TypeVar, overload
from weakref import WeakKeyDictionary

from torch import nn

from hookkit._errors import HookError, SelectionError, name_of, warn
from hookkit._register import check_module
from hookkit._text import module_label
from hookkit._torch.tables import WRAPPED_MODULES, children_of, has_forward

Modules: TypeAlias = dict[str, nn.Module]
One: TypeAlias = str | type[nn.Module] | nn.Module | Callable[[str, nn.Module], object]
Where: TypeAlias = One | Sequence[One]
"""A choice of modules: a name pattern, a class, a module, a predicate, or a list of those."""


class Predicate(Protocol):
    """A function of `(name, module)` that is no module itself, though those can be called too."""

    def __call__(self, name: str, module: nn.Module, /) -> object: ...

    # Every object has this, but a module's is declared to take only tensors and modules.
    def __setattr__(self, name: str, value: int, /) -> None: ...


Several: TypeAlias = str | type[nn.Module] | Predicate | Sequence[One]
"""Any `Where` but one module, so that a checker cannot know the type of the output."""

M = TypeVar("M", bound=nn.Module)


@overload
def select(model: nn.Module, cls: type[M], /) -> dict[str, M]: ...
@overload
def select(model: nn.Module, *where: Where) -> dict[str, nn.Module]: ...
def select(model: nn.Module, *where: Where) -> dict[str, Any]:
    """The modules of `model` that match any `where`, by name, in the model's order.

    Args:
        model: Any module.
        *where: A name pattern (`*` within one segment, `**` any number of segments, `""` the
            root), a module class, a module, a slice such as `model.h[2:4]`, a predicate of
            `(name, module)`, or a list of those. Wildcards skip containers that have no `forward`.
            With none given, `"**"`.

    A module that has several names appears once, under the first that matched. A name works with
    or without the segment that `torch.compile`, `checkpoint_wrapper` or FSDP1 adds.

    Raises:
        SelectionError: One of `where` matches nothing.

    Examples:
        >>> list(select(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), "*"))
        ['0', '1']
    """
    return Choice(model, where).modules


def one_name_each(modules: Modules) -> Modules:
    first: dict[int, str] = {}
    return {
        name: each for name, each in modules.items() if first.setdefault(id(each), name) == name
    }


def plain_name(name: str) -> str:
    """A module's name as it would be if nothing were compiled or wrapped."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES)


class Choice:
    """The modules that a tool's `where` stands for, and what to say of those that never run."""

    def __init__(self, model: nn.Module, where: Sequence[Where]) -> None:
        self.model = model
        self.by_every_name, self.parts = _select_each(model, where)
        self.modules = one_name_each(self.by_every_name)

    def joined(self, other: Choice) -> Choice:
        """This choice, with the modules of `other` added to it."""
        self.by_every_name |= other.by_every_name
        self.modules, self.parts = one_name_each(self.by_every_name), self.parts + other.parts
        return self

    def warn_of_unused(self, tool: str, ran: Collection[str]) -> None:
        """Warn of selected modules that are not in `ran`.

        One that the user named counts by itself. A pattern or a class counts only if none of its
        modules ran, since most models have branches that a given input does not take.
        """
        unused = {module: name for name, module in self.modules.items() if name not in ran}
        told: dict[str, None] = {}
        for modules, is_by_name in self.parts if unused else ():
            names = [unused[module] for module in modules.values() if module in unused]
            if is_by_name or len(names) == len(modules):
                told |= dict.fromkeys(names)
        if told:
            early = "Was the model called before the block ended? " * (not ran)
            warn(f"{tool}: these modules never ran: {_some(told)}. {early}{WHY_UNSEEN}")

    def require_use(self, tool: str, ran: Collection[str], used: object, why: str) -> None:
        """Raise if the model ran and an edit was never `used`: its results would pass for edited.

        `why` ends the message. Otherwise, warn of the modules that never ran.
        """
        if ran and not used:
            raise HookError(
                f"{tool} of {_some(self.modules)} was never applied, though the model ran. {why}"
            )
        self.warn_of_unused(tool, ran)


WHY_UNSEEN = (
    "Hooks are not reached by a direct .forward(), or on a container or a module whose parent only "
    "uses its weights."
)


def _some(names: Collection[str]) -> str:
    shown = ", ".join(map(module_label, [*names][:12]))
    return shown if len(names) <= 12 else f"{shown} and {len(names) - 12} more"


def _select_each(
    model: nn.Module, where: Sequence[Where]
) -> tuple[Modules, list[tuple[Modules, bool]]]:
    """Match each `where` against the model.

    The first result has all matches by name. The second has, for each `where`, its own matches and
    whether it names them one by one.
    """
    check_module(model)
    choices = [*_flattened(where or ("**",))]
    if len(choices) == 1 and (found := _by_name_alone(model, choices[0])):
        return found, [(found, True)]
    modules = {"": model}
    _add_names(children_of(model), "", (model,), modules)
    names_by_id: dict[int, str] = {}
    if any(isinstance(one, nn.Module) for one in choices):
        names_by_id = _last_names[model] = {id(m): name for name, m in reversed(modules.items())}
    plain_names = _plain_names(modules)
    matched: set[str] = set()
    parts = []
    for one in choices:
        names = _matches(one, modules, names_by_id)
        if isinstance(one, str) and (plain_names or plain_name(one) != one):
            names = _with_plain_matches(one, names, modules, plain_names)
        if not names:
            raise SelectionError(_no_match(one, model, modules))
        matched.update(names)
        is_by_name = isinstance(one, nn.Module) or (isinstance(one, str) and "*" not in one)
        parts.append(({name: modules[name] for name in names}, is_by_name))
    return {name: module for name, module in modules.items() if name in matched}, parts


_last_names: WeakKeyDictionary[nn.Module, dict[int, str]] = WeakKeyDictionary()
"""For each model, where its modules were last found, by id. It is a hint, and is checked."""


def _by_name_alone(model: nn.Module, one: object) -> Modules:
    """The module that `one` is or names, if it can be found without listing the whole model.

    One tool for each of many modules would otherwise take quadratic time.
    """
    name = _last_names.get(model, {}).get(id(one)) if isinstance(one, nn.Module) else one
    if not isinstance(name, str):
        return {}
    module: Any = model
    for key in name.split(".") if name else ():
        if key not in children_of(module) or (module := children_of(module)[key]) is None:
            return {}
    return {name: module} if one is name or one is module else {}


def _add_names(
    children: Mapping[str, Any], prefix: str, above: tuple[Any, ...], found: Modules
) -> None:
    """Add each module under `children` to `found`, under every name that it has.

    `named_modules` gives one name for a shared module, or with all names never ends on a cycle.
    """
    for key, child in children.items():
        if child is not None and child not in above:
            found[name := prefix + key] = child
            if below := children_of(child):
                _add_names(below, name + ".", (*above, child), found)


def _flattened(where: Iterable[Any]) -> Iterator[Any]:
    for one in where:
        yield from one if isinstance(one, list | tuple | set) and one else (one,)


def _matches(one: Any, modules: Modules, names_by_id: dict[int, str]) -> list[str]:
    if isinstance(one, str):
        if one in modules or "*" not in one:
            return [one] if one in modules else []
        fits = _compile(one).fullmatch
        names: Iterable[str] = modules
        if "**" not in one.split("."):  # then the depth must fit, which is quicker to check
            depth = one.count(".")
            names = [name for name in names if name.count(".") == depth]
        if one != "**":
            names = [name for name in names if fits(name and f".{name}")]
        return [name for name in names if has_forward(modules[name])]
    if isinstance(one, nn.Module):
        members = [one] if id(one) in names_by_id or not _is_sliceable(one) else [*one]  # type: ignore[misc]
        found = [names_by_id[id(member)] for member in members if id(member) in names_by_id]
        return found if len(found) == len(members) else []
    if isinstance(one, type):
        return [name for name, module in modules.items() if isinstance(module, one)]
    if callable(one):
        return [name for name, module in modules.items() if one(name, module)]
    if isinstance(one, list | tuple | set) and not one:
        raise SelectionError(
            "Cannot select modules by an empty list. If it is anatomy's, no such part was found."
        )
    raise SelectionError(
        f"Cannot select modules by {one!r:.80}. Give a name pattern, a module class, a module, or "
        "a predicate of (name, module)."
    )


def _is_sliceable(module: nn.Module) -> bool:
    """Whether this could be a slice such as `model.h[2:4]`, which is a new container."""
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _plain_names(modules: Modules) -> dict[str, str]:
    """The full name for each plain one, or nothing if no part of the model is wrapped."""
    names = "".join(modules)
    if not any(segment in names for segment in WRAPPED_MODULES):
        return {}
    return {plain_name(name): name for name in reversed(modules)}


def _with_plain_matches(
    pattern: str, matches: list[str], modules: Modules, full_names: dict[str, str]
) -> list[str]:
    """Add to `matches` what `pattern` names once segments like `_orig_mod` are ignored."""
    full_names = full_names or {name: name for name in modules}
    plain = {name: modules[full] for name, full in full_names.items()}
    found = _matches(plain_name(pattern), plain, {})
    if found and pattern.endswith("*") and not pattern.endswith("**"):
        # `block.*` means the block's children, and not the block inside its wrapper.
        matches = [name for name in matches if not name.endswith(WRAPPED_MODULES)]
    covered = {*map(plain_name, matches)}
    return [*matches, *(full_names[name] for name in found if name not in covered)]


@lru_cache(maxsize=256)
def _compile(pattern: str) -> re.Pattern[str]:
    """The regular expression for a pattern, with a group for each wildcard. It matches `.a.b`."""
    parts: list[str] = []
    for segment in pattern.split("."):
        if segment != "**":
            parts.append(r"\." + "([^.]*)".join(map(re.escape, re.split(r"\*+", segment))))
        elif parts[-1:] != [_ANY_SEGMENTS]:
            parts.append(_ANY_SEGMENTS)
    return re.compile("".join(parts))


_ANY_SEGMENTS = r"((?:\.[^.]+)*)"


def renamed(name: str, pattern: str, target: str) -> str | None:
    """`target`, with what the wildcards of `pattern` stand for in `name`, if that matches.

    Examples:
        >>> renamed("h.3.mlp.act", "h.*.mlp.**", "block_*.**")
        'block_3.act'
    """
    match = _compile(pattern).fullmatch(name and f".{name}")
    if match is None:
        return target if name == pattern else None
    parts = iter(match.groups())
    filled = re.sub(r"\*+", lambda _: next(parts).removeprefix("."), target)
    return ".".join(filter(None, filled.split(".")))  # `**` may stand for no segment


def count_wildcards(pattern: str) -> int:
    return _compile(pattern).groups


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
    if isinstance(one, nn.ModuleList | nn.Sequential) and len(one) == 0:
        return f"{start} this {name_of(one)}, which is empty. Check the bounds of the slice."
    if isinstance(one, nn.Module):
        return f"{start} this {name_of(one)}. Was it taken from another model, or from a copy?"
    return f"{start} the predicate {name_of(one)}. Its first names are {[*modules][:6]}."
