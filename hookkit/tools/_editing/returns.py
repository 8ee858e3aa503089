"""Whether a module may return a tuple, read from its source, since `skip` must not run it."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from torch import nn

from hookkit._torch.tables import WRAPPED_MODULES, children_of


def may_return_a_tuple(module: nn.Module) -> bool:
    """Or a list or dict. It follows variables, and a result passed on from a method or a child."""
    seen = {(id(module), "forward")}
    waiting = [(module, "forward")]
    for owner, name in waiting:
        if isinstance(child := getattr(owner, name, None), nn.Module):
            owner, name = child, "forward"
        waiting += [(owner, key) for key in WRAPPED_MODULES if key in children_of(owner)]
        if isinstance(owner, nn.Sequential) and name == "forward" and len(owner):
            waiting.append((owner[-1], name))
        for cls in type(owner).__mro__:
            if not inspect.isfunction(function := vars(cls).get(name)):
                continue
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            values = _returned(code)
            if any(isinstance(value, ast.Tuple | ast.List | ast.Dict) for value in values):
                return True
            calls = [value for value in values if isinstance(value, ast.Call)]
            # An argument counts too, for `checkpoint(self._forward, x)`.
            named = [ast.unparse(each) for call in calls for each in (call.func, *call.args[:1])]
            for root, _, other in (each.partition(".") for each in named):
                if root in code.co_varnames[:1] and (id(owner), other) not in seen:
                    seen.add((id(owner), other))
                    waiting.append((owner, other))
            if f"super().{name}" not in named:
                break
    return False


@lru_cache(256)
def _returned(code: CodeType) -> list[ast.expr]:
    """The expressions that its result may come from."""
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):  # as for a function that was typed at a prompt
        return []
    definition = next((n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)), tree)
    steps = [*_own_steps(definition)]
    assigned: dict[str, list[ast.expr]] = {}
    for step in steps:
        if isinstance(step, ast.Assign | ast.AugAssign | ast.AnnAssign) and step.value:
            for target in step.targets if isinstance(step, ast.Assign) else [step.target]:
                assigned.setdefault(ast.unparse(target), []).append(step.value)
    values = [step.value for step in steps if isinstance(step, ast.Return) and step.value]
    for value in values:
        if isinstance(value, ast.IfExp):
            values += value.body, value.orelse
        elif isinstance(value, ast.BinOp):  # `(x,) + rest`
            values += [each for each in (value.left, value.right) if not isinstance(each, ast.Call)]
        elif isinstance(value, ast.Name) and (given := assigned.pop(value.id, None)):
            # Of `x = self.attn(x)` and then `x = x[0]`, the call's result is not what is returned.
            values += [
                each for each in given if each is given[-1] or not isinstance(each, ast.Call)
            ]
    return values


def _own_steps(node: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, without those of inner functions."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.expr):
            yield child
            yield from _own_steps(child)
