"""The hooks that put a module's calls under a mode. All tools on one module share them.

An around hook, inside any others, runs `forward` under the mode. Each child gets a pair of hooks
that take the mode away for the child's call, so that it runs as fast as ever and keeps any fused
path. Whether an operation counts does not depend on those: see `ownership`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary, ref

from torch import nn
from torch.jit import ScriptModule

from hookkit._context.origins import is_plain
from hookkit._entries.adapters import Spent, TemporaryHook, remove_from_copies
from hookkit._entries.around import AroundEntry
from hookkit._entries.handles import remove_hook
from hookkit._entries.tables import Tables, lock
from hookkit._register import add_around_hook, free_id, open_tables, temporary_id
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.operations import insert_mode, remove_mode
from hookkit._torch.tables import children_of, has_forward
from hookkit._types import AnyHook, Args
from hookkit.tools._inside.delivery import refuse
from hookkit.tools._inside.operations import FollowedCall
from hookkit.tools._runtime.requests import EVERYTHING, Client, Request


def follow(module: nn.Module, client: Client, at_end: list[Callable[[], object]]) -> None:
    """Serve `client` in each call of `module`, until what this adds to `at_end` is run."""
    with lock:
        follower = _followers.get(id(module)) or _Follower(module)
        at_end.append(partial(follower.drop, client))
        follower.add(client)


_rank = attrgetter("rank")
_followers: WeakValueDictionary[int, _Follower] = WeakValueDictionary()
"""By the id of their module. Its hooks keep one alive, so the two are freed together."""


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[FollowedCall] = []


_calls = _Calls()


class _Hook(TemporaryHook):
    __slots__ = ("follower",)

    def __init__(self, follower: _Follower, tables: Tables, key: int) -> None:
        self.follower, self.tables, self.key = follower, tables, key
        self.copies = follower.copies

    @property
    def __name__(self) -> str:
        return "+".join(dict.fromkeys(client.tool for client in self.follower.clients))


class _Around(_Hook):
    __slots__ = ()

    def __call__(self, *_: object) -> None:
        raise NotImplementedError  # `for_call` gives what runs

    def for_call(self, module: nn.Module) -> AnyHook | None:
        requests: list[Request] = []
        for client in self.follower.clients:
            for request in client.requests():
                request.client = client
                requests.append(request)
        return _Run(requests) if requests else None


class _Run:
    """The around hook for one call."""

    may_return_none = True

    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests
        self._has_run = False

    @always_eager
    def __call__(self, module: nn.Module, forward: AnyHook, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_run and backward_pass_id() == -1:  # and so this is no recomputation
            refuse(
                [r for r in self._requests if r.effect != "edit" and r.point != EVERYTHING],
                "has an around hook that runs its forward more than once in a call, so a path "
                "inside it has several values. Call the module itself each time instead.",
            )
        self._has_run = True
        call = FollowedCall(module, self._requests)
        _calls.open.append(call)
        try:
            for request in self._requests:
                if request.on_inputs is not None:
                    request.on_inputs(args, kwargs)
            output = call.run(forward, args, kwargs)
        finally:
            _calls.open.remove(call)
        for request in self._requests:
            if request.on_output is not None:
                request.on_output(output)
        return output


class _BeforeChild(_Hook):
    __slots__ = ()

    @always_eager
    def __call__(self, child: nn.Module, *_: object) -> None:
        call = _calls.open[-1] if _calls.open else None
        if call is None or call.away is not None or call.module is child:
            return
        if call.is_finished:
            call.away = None, remove_mode(call)  # for the rest of the call
        elif call.attention is None or not is_plain(child):
            call.away = child, remove_mode(call)


class _AfterChild(_Hook):
    __slots__ = ()

    @always_eager
    def __call__(self, child: nn.Module, args: Args, output: object) -> None:
        call = _calls.open[-1] if _calls.open else None
        if call is not None and call.away is not None and call.away[0] is child:
            if call.attention is not None and isinstance(child, nn.Linear):
                call.attention.folds.notice_projection(output)
            below, call.away = call.away[1], None
            if below is not None:
                insert_mode(call, below)


class _Follower:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.clients: list[Client] = []
        self.copies: list[ref[Spent]] = []
        self._places: list[tuple[Tables, int]] = []

    def add(self, client: Client) -> None:
        self.clients = sorted([*self.clients, client], key=_rank)
        if not self._places:
            _followers[id(self.module)] = self
            tables = open_tables(self.module)
            self._places.append((tables, key := free_id(tables)))
            entry = AroundEntry(_Around(self, tables, key))
            entry.is_innermost = True
            add_around_hook(self.module, tables, key, entry)
            for child in _called_children(self.module, {}):
                tables = open_tables(child)
                self._places.append((tables, key := temporary_id(tables)))
                before, after = _BeforeChild(self, tables, key), _AfterChild(self, tables, key)
                tables.add(key, before, after, forward_always=True)

    def drop(self, client: Client) -> None:
        with lock:
            self.clients = [other for other in self.clients if other is not client]
            if not self.clients:
                _followers.pop(id(self.module), None)
                while self._places:
                    remove_hook(*self._places[-1])
                    self._places.pop()
                remove_from_copies(self.copies)


def _called_children(module: nn.Module, found: dict[nn.Module, None]) -> Iterable[nn.Module]:
    for child in children_of(module).values():
        if child is None or isinstance(child, ScriptModule):
            continue
        if has_forward(child):
            found[child] = None
        else:
            _called_children(child, found)
    return found
