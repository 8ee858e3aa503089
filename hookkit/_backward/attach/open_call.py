"""One watched call, from its last pre-hook to its last forward hook."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hookkit._backward.attach import arguments, outputs, simple
from hookkit._backward.call import Hooked, HookedCall
from hookkit._backward.hooks import CallHooks
from hookkit._backward.inplace import child_uses, written_arguments
from hookkit._backward.inplace.forward_state import ForwardState
from hookkit._backward.leaves import index_arguments, index_if_simple, index_output
from hookkit._backward.nodes import node_of
from hookkit._torch.checkpoints import count_reentrant
from hookkit._torch.engine import next_node_number
from hookkit._torch.tensors import base_of, without_torch_function
from hookkit._tree.mirror import Mirror
from hookkit._tree.state import hidden_tensors
from hookkit._tree.walk import replace_leaves
from hookkit._types import Args, Kwargs


class OpenCall(ForwardState):
    """Gives `forward` its arguments, and attaches the hooks once it has returned."""

    is_simple = True
    """Whether the argument list is, in the sense of `simple`."""
    checkpoints = 0
    """The count of reentrant checkpoints as the call began, if it has hooks on its inputs."""
    write_back: Callable[[], object] | None = None

    def enter(self, hooked: Hooked, hooks: CallHooks, args: Args, kwargs: Kwargs) -> Args:
        """Give the positional arguments for `forward`, and change `kwargs` to the others."""
        self.hooked, self.hooks = hooked, hooks
        if not hooks.on_inputs:
            self.older = older = []
            for value in (*args, *kwargs.values()) if kwargs else args:
                if isinstance(value, Tensor):
                    older.append(node_of(value))
        else:
            self.call = call = HookedCall(hooked, hooks)
            self.checkpoints = count_reentrant()
            if (index := index_if_simple(args, kwargs)) and (only := simple.open_argument(args[0])):
                call.inputs, self.arguments = index, (only,)
                args = only.inner, *args[1:]
            else:
                self.is_simple = False
                with without_torch_function():
                    args = self._with_views(args, kwargs)
        self.start = next_node_number()
        return args

    def _with_views(self, args: Args, kwargs: Kwargs) -> Args:
        index, tensors = index_arguments(args, kwargs)
        self.call.inputs = index
        self.arguments = opened = arguments.open_all(index.distinct, tensors)
        if not opened:
            if not tensors:
                self.complain_if_hidden("arguments", (args, kwargs))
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
                self.nodes, self.written = arguments.connect(self.call, self.arguments)
        elif self.arguments:
            self.nodes, self.written = arguments.connect(self.call, self.arguments)
        is_bare = type(output) is Tensor and not self.written
        if is_bare and len(self.nodes) == 1:
            self.call.is_one_to_one = True
        if is_bare and simple.attach(self, output, "output"):
            return output
        if not self.hooks.on_inputs:
            self.call = HookedCall(self.hooked, self.hooks)
        if is_bare:
            return outputs.attach(self, 0, output)
        self.inputs = args, kwargs
        with without_torch_function():
            return self._attach_to_structure(output)

    def _attach_to_structure(self, output: Any) -> Any:
        hooks = self.call.hooks
        self.call.outputs, tensors = index_output(output, with_outlines=hooks.has_backward)
        if not tensors and (hooks.on_output or hooks.has_backward):
            self.complain_if_hidden("output", output)
        return self.attach_to_leaves(output, tensors)

    def attach_to_leaves(self, output: Any, tensors: list[Tensor]) -> Any:
        """`tensors` are the leaves of `output`, as `call.outputs` numbers them."""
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
            child_uses.link(argument)
        return replace_leaves(output, changed) if changed else output

    def complain_if_hidden(self, what: str, value: object) -> None:
        if not self.call.hooks.only_watch and any(
            tensor.requires_grad for tensor in hidden_tensors(value)
        ):
            self.call.hooked.complain(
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
