"""Whether a module may return a tuple, read from its source, since `skip` must not run it."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import dis
import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from hookkit._torch.tables import WRAPPED_MODULES, children_of, has_forward

_CONTAINERS = ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp
_BUILDING = "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"
_HOLDERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_SPLITTING = "chunk", "sort", "split", "tensor_split", "topk", "unbind"
"""torch's everyday operations that give a tuple. They have no source to read."""


def may_return_a_tuple(module: nn.Module) -> bool:
    """Or another container. It follows variables, and a result passed on from what is called."""
    waiting: list[object] = [module]
    for callee in waiting:
        if isinstance(callee, type) and _is_container(callee):
            return True
        waiting += [each for each in _sources_of_result(callee) if each not in waiting]
    return False


def _is_container(cls: type) -> bool:
    return issubclass(cls, tuple | list | Mapping) or dataclasses.is_dataclass(cls)


def _sources_of_result(callee: object) -> Iterator[object]:
    """The modules, functions and classes whose result `callee` may pass on."""
    if isinstance(callee, nn.Module):
        children = children_of(callee)
        yield from (children[key] for key in WRAPPED_MODULES if key in children)
        if not has_forward(callee):  # a `ModuleList`, of which any member may be meant
            yield from children.values()
        elif type(callee).forward is nn.Sequential.forward:
            yield from [*children.values()][-1:]
        else:
            yield MethodType(type(callee).forward, callee)
    elif isinstance(callee, FunctionType | MethodType):
        function = inspect.unwrap(callee)
        if not hasattr(function, "__code__"):
            return
        values, assigned = _returned(function.__code__)
        names = ChainMap[str, Any]({}, function.__globals__, vars(builtins))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not assigned yet
                names[name] = cell.cell_contents
        names.update(dict.fromkeys(function.__code__.co_varnames))
        if isinstance(callee, MethodType) and function.__code__.co_argcount:
            names[function.__code__.co_varnames[0]] = callee.__self__
            with suppress(KeyError, TypeError):
                names["super()"] = super(names["__class__"], callee.__self__)
        for value in values:
            if isinstance(value, _CONTAINERS):
                yield tuple
            elif isinstance(value, ast.Call):
                yield from _callees(value, names, assigned)


def _callees(
    call: ast.Call, names: Mapping[str, Any], assigned: dict[str, list[ast.expr]]
) -> Iterator[object]:
    if (
        isinstance(call.func, ast.Attribute)
        and call.func.attr in _SPLITTING
        and not isinstance(_look_up(call.func.value, names), nn.Module)
    ):
        yield tuple
    # An argument counts too, for `checkpoint(self._forward, x)`.
    for each in call.func, *call.args[:1]:
        for given in assigned.get(ast.unparse(each), [each]):
            found = _look_up(given, names)
            if isinstance(found, nn.Module | FunctionType | MethodType | type):
                yield found


def _look_up(expression: ast.expr, names: Mapping[str, Any]) -> Any:
    """What a name such as `self.layers[0]` stands for, or `None`. It runs no property."""
    if isinstance(expression, ast.Attribute):
        owner = _look_up(expression.value, names)
        is_computed = isinstance(getattr(type(owner), expression.attr, None), property)
        return None if is_computed else getattr(owner, expression.attr, None)
    if isinstance(expression, ast.Subscript):
        whole: Any = _look_up(expression.value, names)
        with suppress(LookupError, TypeError, ValueError):
            return (
                whole[ast.literal_eval(expression.slice)] if isinstance(whole, _HOLDERS) else None
            )
        return whole
    if isinstance(expression, ast.Call) and ast.unparse(expression.func) == "enumerate":
        return _look_up(expression.args[0], names)
    is_super = isinstance(expression, ast.Call) and ast.unparse(expression.func) == "super"
    return names.get("super()" if is_super else ast.unparse(expression))


@lru_cache(256)
def _returned(code: CodeType) -> tuple[list[ast.expr], dict[str, list[ast.expr]]]:
    """The expressions that its result may come from, and those that each variable may."""
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):  # as for a function that was typed at a prompt
        pairs = pairwise(each.opname for each in dis.get_instructions(code))
        return [ast.Tuple([]) for a, b in pairs if a in _BUILDING and b == "RETURN_VALUE"], {}
    definition = next((n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)), tree)
    steps = [*_own_steps(definition)]
    assigned: dict[str, list[ast.expr]] = {}
    members: dict[str, list[ast.expr]] = {}
    for step in steps:
        if isinstance(step, ast.Assign | ast.AugAssign | ast.AnnAssign) and step.value:
            for target in step.targets if isinstance(step, ast.Assign) else [step.target]:
                assigned.setdefault(ast.unparse(target), []).append(step.value)
        elif isinstance(step, ast.For):
            last = step.target.elts[-1] if isinstance(step.target, ast.Tuple) else step.target
            members[ast.unparse(last)] = [step.iter]
    variables = assigned | members
    values = [step.value for step in steps if isinstance(step, ast.Return) and step.value]
    for value in values:
        if isinstance(value, ast.IfExp):
            values += value.body, value.orelse
        elif isinstance(value, ast.BinOp):  # `(x,) + rest`
            values += [each for each in (value.left, value.right) if not isinstance(each, ast.Call)]
        elif isinstance(value, ast.Name) and (given := assigned.pop(value.id, None)):
            # Of `x = self.attn(x)` and then `x = x[0]`, the call's result is not what is returned.
            is_step = ast.Call, ast.ListComp
            values += [each for each in given if each is given[-1] or not isinstance(each, is_step)]
    return values, variables


def _own_steps(node: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, without those of inner functions."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.expr):
            yield child
            yield from _own_steps(child)
