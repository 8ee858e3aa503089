"""Attaching gradient hooks to one call: aliases before `forward`, and node hooks after it.

An argument's own node gets the gradient of all its uses, in this call and elsewhere. To learn this
call's share, `forward` is given an alias of an alias:

    module(a, b)         a <- outer node <- inner node <- forward's uses of a
                         b <- outer node <- inner node <- forward's uses of b

Both outer nodes are made before either inner node, and the engine runs later nodes first. So both
shares have passed their inner nodes before one reaches an outer node, where a hook can still edit
them all. With one alias each, the share of `b` would be gone before that of `a` was known. One node
for all arguments would draw the graph behind `b` into a pass that only needs `a`.

The engine's order is `CompareNodeTaskTime`, in

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/autograd/engine.h
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from hookkit._backward.attach import outputs, simple
from hookkit._backward.call import HookedCall, ModuleRef
from hookkit._backward.collect.gradients import (
    ArgumentNodes,
    at_only_outer_node,
    before_inner_node,
    before_outer_node,
)
from hookkit._backward.hooks import HookSet
from hookkit._backward.inplace import alias_checks, locators, written_arguments
from hookkit._backward.inplace.state import Argument, ForwardState
from hookkit._backward.leaves import index_arguments, index_if_simple, index_output
from hookkit._backward.nodes import alias, needs_gradient, node_of, nodes_of
from hookkit._torch.checkpoints import count_reentrant
from hookkit._torch.engine import next_node_number
from hookkit._torch.tensors import (
    add_tensor_hooks,
    base_of,
    in_func_transform,
    version_of,
    without_torch_function,
)
from hookkit._tree.mirror import Mirror
from hookkit._tree.state import hidden_tensors
from hookkit._tree.walk import replace_leaves
from hookkit._types import Args, Kwargs


class Attacher(ForwardState):
    """Gives one call of `forward` aliases of its arguments, and hooks the nodes once it returns."""

    is_simple = True
    """Whether the arguments needed no search: one plain tensor and scalars, or no hook on them."""
    checkpoints = 0
    """The count of reentrant checkpoints as the call began, if it has hooks on its inputs."""
    write_back: Callable[[], object] | None = None
    """Repeats in the caller's lists and dicts what `forward` changed in our copies of them."""

    def enter(self, module_ref: ModuleRef, hooks: HookSet, args: Args, kwargs: Kwargs) -> Args:
        """Return the positional arguments for `forward`, and put aliases into `kwargs` in place."""
        self.module_ref, self.hooks = module_ref, hooks
        if not hooks.on_inputs:
            self.older = older = []
            for value in (*args, *kwargs.values()) if kwargs else args:
                if isinstance(value, Tensor):
                    older.append(node_of(value))
        else:
            self.call = call = HookedCall(module_ref, hooks)
            self.checkpoints = count_reentrant()
            if (index := index_if_simple(args, kwargs)) and (only := simple.view_argument(args[0])):
                call.inputs, self.arguments = index, (only,)
                args = only.inner, *args[1:]
            else:
                self.is_simple = False
                with without_torch_function():
                    args = self._with_views(args, kwargs)
        self.start = next_node_number()
        return args

    def _with_views(self, args: Args, kwargs: Kwargs) -> Args:
        """`enter` for any arguments. A container is copied, to hold the aliases."""
        index, tensors = index_arguments(args, kwargs)
        self.call.inputs = index
        self.arguments = opened = _make_views(index.distinct, tensors)
        if not opened:
            if not tensors:
                self.warn_if_hidden("arguments", (args, kwargs))
            return args
        views = {id(argument.original): argument.inner for argument in opened}
        if index.only_tuples:
            if kwargs:
                kwargs.update(zip(kwargs, _replaced([*kwargs.values()], views), strict=True))
            return _replaced(args, views)
        new_args, new_kwargs = replace_leaves((args, dict(kwargs)), views)
        mirror = Mirror((*args, *kwargs.values()), (*new_args, *new_kwargs.values()))
        # A finalizer, since `leave` is never reached if the hooks are removed during the call.
        self.write_back = weakref.finalize(self, mirror.write_back)
        kwargs.update(new_kwargs)
        return new_args

    def leave(self, output: Any, args: Args, kwargs: Kwargs) -> Any:
        """Attach every hook of the call, and give the output for the caller."""
        self.end = next_node_number()
        if self.checkpoints and count_reentrant() > self.checkpoints:
            self.call.may_overwrite_gradients = True
        if not self.is_simple:
            with without_torch_function():
                if self.write_back is not None:
                    self.write_back()
                self.nodes, self.written = _hook_views(self.call, self.arguments)
        elif self.arguments:
            self.nodes, self.written = _hook_views(self.call, self.arguments)
        is_bare = type(output) is Tensor and not self.written
        if is_bare and len(self.nodes) == 1:
            self.call.is_one_to_one = True
        if is_bare and simple.attach(self, output, "output"):
            return output
        if not self.hooks.on_inputs:
            self.call = HookedCall(self.module_ref, self.hooks)
        if is_bare:
            return outputs.attach(self, 0, output)
        self.inputs = args, kwargs
        with without_torch_function():
            return self._attach_to_structure(output)

    def _attach_to_structure(self, output: Any) -> Any:
        hooks = self.call.hooks
        self.call.outputs, tensors = index_output(output, with_outlines=hooks.has_backward)
        if not tensors and (hooks.on_output or hooks.has_backward):
            self.warn_if_hidden("output", output)
        return self.attach_to_leaves(output, tensors)

    def attach_to_leaves(self, output: Any, tensors: list[Tensor]) -> Any:
        """Hook each tensor in `output`, and return the output that the caller is to get.

        `tensors` are the leaves of `output`, as `call.outputs` numbers them.
        """
        is_lone = len(tensors) == 1 and type(tensors[0]) is Tensor and not self.written
        self.call.is_one_to_one = is_lone and len(self.nodes) == 1
        if is_lone and simple.attach(self, tensors[0], self.call.outputs.paths[0]):
            return output
        given = {slot: tensors[slot] for slot in self.call.outputs.distinct}
        returned, renewed = given, set[int]()
        if self.written:
            returned, renewed = written_arguments.follow(
                self.call, self.written, self.nodes, given, self.start
            )
            self.end = next_node_number()  # that may have given outputs later nodes
        slots = [*given]
        if len(slots) > 1:  # views go first: they must find their base's node before it changes
            slots.sort(key=lambda slot: base_of(returned[slot]) is None)
        changed = {}
        for slot in slots:
            tensor = outputs.attach(self, slot, returned[slot], is_new=slot in renewed)
            if tensor is not given[slot]:
                changed[id(given[slot])] = tensor
        for argument in self.written:
            locators.link_to_child(argument)
        return replace_leaves(output, changed) if changed else output

    def warn_if_hidden(self, what: str, value: object) -> None:
        """Warn if `value`, which has no leaves, hides a tensor in an object of unknown class."""
        if not self.call.hooks.only_observe and any(
            tensor.requires_grad for tensor in hidden_tensors(value)
        ):
            self.call.module_ref.warn_once(
                f"find no tensor in its {what}: they are inside an object that hookkit does not "
                "look into. Use a tuple, dict or dataclass, or call hookkit.register_container."
            )


def _replaced(values: Sequence[Any], views: dict[int, Tensor]) -> Args:
    """`replace_leaves`, for values whose only containers are tuples. Most hold no view."""
    new: list[Any] = [*map(views.get, map(id, values), values)]
    for at, value in enumerate(values):
        if type(value) is tuple and (tuple in map(type, value) or views.keys() & map(id, value)):
            new[at] = replace_leaves(value, views)
    return tuple(new)


# --- The two views of each argument -----------------------------------------------------------


def _make_views(slots: Sequence[int], tensors: Sequence[Tensor]) -> list[Argument]:
    """The two aliases of each tensor that needs a gradient. All outer ones are made first."""
    outers = [(slot, alias(tensors[slot])) for slot in slots if needs_gradient(tensors[slot])]
    opened = []
    for slot, outer in outers:
        inner = alias(outer)
        if in_func_transform():
            for (view, _), (below, _) in zip(nodes_of(inner), nodes_of(outer), strict=True):
                opened.append(Argument(slot, tensors[slot], outer, inner, below, view))
        else:
            opened.append(Argument(slot, tensors[slot], outer, inner, outer, inner))
    return opened


def _hook_views(
    call: HookedCall, arguments: Sequence[Argument]
) -> tuple[list[ArgumentNodes], list[Argument]]:
    """Hook the arguments' nodes. Return those nodes, and the arguments that `forward` wrote into.

    This waits until `forward` has returned, since a backward pass that it runs itself must not set
    off the hooks.
    """
    nodes, written = [], []
    is_alone = not arguments or arguments[0].slot == arguments[-1].slot
    for argument in arguments:
        slot = argument.slot
        nodes.append((slot, argument.inner_node, argument.outer_node))
        alias_checks.add_for_argument(argument, call)
        if version_of(argument.view) != argument.version:
            written.append(argument)  # `written_arguments` hooks these
        elif is_alone:
            hooks = {0: partial(at_only_outer_node, call, slot)}
            add_tensor_hooks(argument.outer_view, argument.outer_node, hooks)
        else:
            argument.inner_node.register_prehook(partial(before_inner_node, call, slot))
            argument.outer_node.register_prehook(partial(before_outer_node, call, slot, False))
    return nodes, written
