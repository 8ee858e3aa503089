"""Whether a module may return a tuple, read from its source, since `skip` must not run it."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.autograd import Function
from torch.jit import ScriptModule

from hookkit._torch.tables import WRAPPED_MODULES, children_of, has_forward
from hookkit._tree.containers import is_container_class
from hookkit.tools._editing.source import read_source

_CONTAINERS = ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp
_HOLDERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_SPLITTING = "chunk", "sort", "split", "std_mean", "tensor_split", "topk", "unbind", "var_mean"
"""torch's everyday operations that give a tuple. They have no source to read."""

Part = tuple[int, ...]
"""The indices that lead into a value. In `_, state = lstm(x)`, `state` is part `(1,)`."""
_DEEPEST = 3  # `x = x[0]` would otherwise lead on for ever


def may_return_a_tuple(module: nn.Module) -> bool:
    """Or another container. It follows variables, and a result passed on from what is called."""
    waiting: list[tuple[Any, Part]] = [(module, ())]
    for callee, part in waiting:
        if isinstance(callee, type) and is_container_class(callee) and not part:
            return True
        sources = [(each, part) for each in _stands_for(callee)]
        if isinstance(callee, FunctionType | MethodType) and hasattr(callee, "__code__"):
            sources += _Body(callee).sources(part)
        waiting += [each for each in sources if each not in waiting]
    return False


def _stands_for(callee: Any) -> Iterator[object]:
    """The modules, functions and classes whose whole result `callee` may pass on."""
    if isinstance(callee, ScriptModule):
        schema = getattr(getattr(callee, "forward", None), "schema", None)
        if schema and str(schema.returns[0].type) != "Tensor":
            yield tuple
    elif isinstance(callee, nn.Module):
        children = children_of(callee)
        yield from (children[key] for key in WRAPPED_MODULES if key in children)
        if vars(callee).get("return_indices"):  # torch's pooling layers
            yield tuple
        if inspect.ismethod(patched := vars(callee).get("forward")):
            yield patched  # set on the instance, often around the class's own
        if not has_forward(callee):  # a `ModuleList`, of which any member may be meant
            yield from children.values()
        elif type(callee).forward is nn.Sequential.forward:
            yield from [*children.values()][-1:]
        else:
            yield MethodType(type(callee).forward, callee)
    elif isinstance(callee, FunctionType | MethodType) and hasattr(callee, "__wrapped__"):
        yield _bound(callee.__wrapped__, getattr(callee, "__self__", None))


def _bound(function: Any, owner: object) -> object:
    return function if owner is None or not callable(function) else MethodType(function, owner)


class _Body:
    """A function's source, with what its names stand for."""

    def __init__(self, function: Any) -> None:
        code = function.__code__
        self._owner = owner = getattr(function, "__self__", None)
        self._source = read_source(code)
        self._names = names = ChainMap[str, Any]({}, function.__globals__, vars(builtins))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                held = cell.cell_contents
                # A decorator's wrapper holds the method that it calls.
                names[name] = _bound(held, owner) if isinstance(held, FunctionType) else held
        names.update(dict.fromkeys(code.co_varnames))
        if isinstance(owner, nn.RNNBase):  # which gives one only if it was given one
            names["PackedSequence"] = None
        if owner is not None and code.co_argcount:
            names[code.co_varnames[0]] = owner
            with suppress(KeyError, TypeError):
                names["super()"] = super(names["__class__"], owner)

    def sources(self, of: Part) -> Iterator[tuple[object, Part]]:
        """The callees that this part of the result may come from, each with its own part."""
        values = [(value, of) for value in self._source.returned]
        for value, part in values:
            for each, its_part in self._origins(value, part):
                if not isinstance(each, ast.expr):
                    yield each, its_part
                elif (each, its_part) not in values and len(its_part) <= _DEEPEST:
                    values.append((each, its_part))

    def _origins(self, value: ast.expr, part: Part) -> Iterator[tuple[object, Part]]:
        for member in self._source.members.get(ast.unparse(value), []) if part else ():
            yield member, part[1:]
        match value:
            case ast.Subscript(value=whole, slice=key) if (index := self._integer(key)) is not None:
                yield whole, (index, *part)
            case ast.Tuple(elts=members) | ast.List(elts=members) if part:
                yield from ((each, part[1:]) for each in members[part[0] :][:1])
            case _ if isinstance(value, _CONTAINERS):
                yield tuple, part
            case _:
                yield from ((each, part) for each in self._passed_on(value))

    def _passed_on(self, value: ast.expr) -> Iterator[object]:
        """The expressions and callees that `value` may come from."""
        match value:
            case ast.IfExp(body=body, orelse=otherwise):
                yield from (body, otherwise)
            case ast.BinOp(left=left, right=right):  # `(x,) + rest`
                yield from (each for each in (left, right) if not isinstance(each, ast.Call))
            case ast.Subscript(value=whole, slice=ast.Slice()):
                yield whole
            case ast.Name() | ast.Attribute():
                # Of `x = self.attn(x)` and then `x = x[0]`, the call's result is not returned.
                given = self._source.assigned.get(ast.unparse(value), [])
                yield from (e for e in given[:-1] if not isinstance(e, ast.Call | ast.ListComp))
                yield from given[-1:]
            case ast.Call(func=ast.Attribute(value=whose, attr=name)) if (
                name in _SPLITTING and not isinstance(self._look_up(whose), nn.Module)
            ):
                yield tuple
            case ast.Call(func=ast.Attribute(attr="max" | "min"), args=args, keywords=named) if (
                named or any(self._integer(each) is not None for each in args)
            ):
                yield tuple  # along a dimension
            case ast.Call(keywords=named) if "return_indices=True" in map(ast.unparse, named):
                yield tuple
            case ast.Call():
                yield from self._callees(value)

    def _callees(self, call: ast.Call) -> Iterator[object]:
        """What is called, and what that is given to call, as in `checkpoint(self._forward, x)`."""
        is_layer = isinstance(self._look_up(call.func), nn.Module)
        waiting = [call.func, *([] if is_layer else call.args[:1])]
        for each in waiting:
            more = self._source.assigned.get(ast.unparse(each), [])
            found = self._look_up(each)
            found = found.func if isinstance(found, partial) else found
            if isinstance(found, nn.Module | MethodType | type):
                yield found
            elif isinstance(found, FunctionType):
                given = (a for n in ast.walk(call) if isinstance(n, ast.Call) for a in n.args)
                gets_owner = any(self._look_up(argument) is self._owner for argument in given)
                yield _bound(found, self._owner if gets_owner else None)
            elif isinstance(each, ast.Lambda):
                yield each.body
            elif isinstance(each, ast.IfExp):
                more = [each.body, each.orelse]
            elif isinstance(each, ast.Call):  # `partial(self._forward, mask=mask)`
                more = each.args[:1]
            waiting += [one for one in more if one not in waiting]

    def _integer(self, expression: ast.expr) -> int | None:
        found = self._look_up(expression)
        with suppress(TypeError, ValueError):
            found = ast.literal_eval(expression)
        return found if isinstance(found, int) else None

    def _look_up(self, expression: ast.expr) -> Any:
        """What a name such as `self.layers[0]` stands for, or `None`. It runs no property."""
        match expression:
            case ast.Attribute(value=whose, attr=name):
                return _attribute(self._look_up(whose), name)
            case ast.Subscript(value=whose, slice=key):
                whole: Any = self._look_up(whose)
                with suppress(LookupError, TypeError, ValueError):
                    return whole[ast.literal_eval(key)] if isinstance(whole, _HOLDERS) else None
                return whole
            case ast.Call(func=ast.Name(id="getattr"), args=[whose, key]):
                return _attribute(self._look_up(whose), self._look_up(key))
            case ast.Call(func=ast.Name(id="enumerate"), args=[members, *_]):
                return self._look_up(members)
            case ast.Call(func=ast.Name(id="super")):
                return self._names.get("super()")
        return self._names.get(ast.unparse(expression))


def _attribute(owner: object, name: object) -> object:
    if not isinstance(name, str) or isinstance(getattr(type(owner), name, None), property):
        return None
    if name == "apply" and isinstance(owner, type) and issubclass(owner, Function):
        return owner.forward
    return getattr(owner, name, None)
