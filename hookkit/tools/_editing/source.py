"""What a function's source returns, and what it gives to each variable."""

from __future__ import annotations

import ast
import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_BUILDING = "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"
_JOINING = "cat", "concat", "pad_packed_sequence", "stack"
"""After `steps = torch.stack(steps)`, it no longer matters that `steps` was a list."""


@dataclass
class Source:
    returned: list[ast.expr]
    assigned: dict[str, list[ast.expr]] = field(default_factory=dict)
    """By variable, the expressions that it is given."""
    members: dict[str, list[ast.expr]] = field(default_factory=dict)
    """By variable, those put into it, as by `states.append(state)` or `states[i] = state`."""


@lru_cache(256)
def read_source(code: CodeType) -> Source:
    try:
        text = inspect.getsource(code)
        tree = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text)
    except (OSError, TypeError, SyntaxError):  # as for a function that was typed at a prompt
        pairs = pairwise(each.opname for each in dis.get_instructions(code))
        return Source([ast.Tuple([]) for a, b in pairs if a in _BUILDING and b == "RETURN_VALUE"])
    functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.Lambda))
    definition = next(functions, tree)
    source = Source(_returned(definition))
    unconditional = [*ast.iter_child_nodes(definition)]
    for step in _own_steps(definition):
        match step:
            case ast.Return():
                unconditional.clear()
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() if step.value:
                for target in step.targets if isinstance(step, ast.Assign) else [step.target]:
                    _assign(source, target, step.value, is_sure=step in unconditional)
            case ast.Expr(ast.Call(func=ast.Attribute(value=whose, attr="append"), args=[member])):
                source.members.setdefault(ast.unparse(whose), []).append(member)
            case ast.For():
                last = step.target.elts[-1] if isinstance(step.target, ast.Tuple) else step.target
                source.assigned[ast.unparse(last)] = [step.iter]
            case ast.FunctionDef():
                source.assigned[step.name] = [ast.Lambda(step.args, e) for e in _returned(step)]
    return source


def _assign(source: Source, target: ast.expr, value: ast.expr, *, is_sure: bool) -> None:
    """`is_sure` says that the statement stands under no `if` or loop, and after no `return`."""
    assigned, parts = source.assigned, [*_unpacked(target, value)]
    called = ast.unparse(value.func).rpartition(".")[2] if isinstance(value, ast.Call) else ""
    if is_sure and called in _JOINING:
        for name in ast.unparse(target), *dict(parts):
            assigned.pop(name, None)
    assigned.setdefault(ast.unparse(target), []).append(value)
    for name, part in parts:
        assigned.setdefault(name, []).insert(0, part)  # not last, where it would overrule a call
    if isinstance(target, ast.Subscript):
        source.members.setdefault(ast.unparse(target.value), []).append(value)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """`a, b = value` as `a = value[0]` and `b = value[1]`."""
    members = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    for index, member in enumerate(members):
        if any(isinstance(each, ast.Starred) for each in members[:index]):
            index -= len(members)
        taken = ast.Subscript(value, ast.Constant(index))
        if isinstance(member, ast.Starred):
            yield ast.unparse(member.value), ast.List([])
        else:
            yield from [(ast.unparse(member), taken), *_unpacked(member, taken)]


def _returned(function: ast.AST) -> list[ast.expr]:
    if isinstance(function, ast.Lambda):
        return [function.body]
    return [s.value for s in _own_steps(function) if isinstance(s, ast.Return) and s.value]


def _own_steps(node: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, without those of inner functions."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            if not isinstance(child, ast.FunctionDef):
                yield from _own_steps(child)
