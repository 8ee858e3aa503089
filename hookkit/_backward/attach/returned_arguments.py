"""An argument that is returned beside other tensors, as an encoder returns `hidden_states[0]`.

    def forward(h):
        return 3 * h, h

Users ask torch for the gradient of that `h`, by `retain_grad()` or `autograd.grad`. An alias in its
place would miss the part that comes through `3 * h`. So the caller gets `h` itself, and grad hooks
see its total. A user's backward hook does need the alias, and `inside_uses` then guards it.
"""

from __future__ import annotations

from functools import partial

from torch import Tensor

from hookkit._backward.call import PrunedList
from hookkit._backward.collect.chain import Listener, take_listeners
from hookkit._backward.collect.running import run_grad_hooks
from hookkit._backward.collect.totals import listen_to_total
from hookkit._backward.hooks import refuse
from hookkit._backward.inplace.state import ForwardState
from hookkit._backward.inplace.written_arguments import IF_REPLACED
from hookkit._backward.nodes import node_of
from hookkit._entries.pauses import is_any_paused
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import RENEWED_VIEW, keeps_graph, metadata_of
from hookkit._torch.tensors import layers_of, tensor_hooks_of
from hookkit._tree.walk import leaves_under

_WRITTEN_BY_PARENT = (
    "is an argument that an enclosing module with gradient hooks has written into, so its uses in "
    "and after that module cannot be added up. Write out of place."
)


def is_argument(state: ForwardState, tensor: Tensor) -> bool:
    """Whether this tensor of the output is one that `forward` was given."""
    if state.arguments:
        return original_of(state, tensor) is not tensor
    return any(each is tensor for _, each in leaves_under("", state.inputs))


def original_of(state: ForwardState, tensor: Tensor) -> Tensor:
    """The caller's tensor, if this is the view of it that `forward` was given."""
    for argument in state.arguments:
        if argument.inner is tensor:
            return argument.original
    return tensor


def as_itself(state: ForwardState, tensor: Tensor, path: str) -> Tensor:
    """Return the caller's own tensor for an argument that `forward` returned, and not our alias.

    If that tensor is a leaf of the graph, the call's grad hooks are put on it here, since it has no
    `grad_fn` at which `outputs` could listen.
    """
    original = original_of(state, tensor)
    # A child may have returned our alias in the same way, and put its grad hooks on the inner node.
    # The caller's uses will not pass that node, so those hooks move to the original.
    for argument in state.arguments:
        if argument.inner is tensor:
            layer = layers_of(original)[[*map(id, layers_of(tensor))].index(id(argument.view))]
            for listener in take_listeners(argument.inner_node):
                if layer.grad_fn is None:
                    _listen_to_leaf(layer, listener)
                else:
                    listen_to_total(layer, layer.grad_fn, listener)
    if (node := node_of(original)) is not None and node.name() == RENEWED_VIEW:
        reason = f"{state.call.label(path)} {_WRITTEN_BY_PARENT}"
        refusal = partial(refuse, state.hooks.on_output, reason)
        metadata_of(node).setdefault(IF_REPLACED, []).append(refusal)
    for layer in layers_of(original) if state.hooks.on_output else ():
        if layer.requires_grad and layer.is_leaf:
            listener = partial(run_grad_hooks, state.module_ref, state.hooks.on_output, path)
            _listen_to_leaf(layer, listener)
    return original


class _LeafHook:
    """One tensor hook that runs our listeners on a leaf, latest first.

    A leaf outlives the graphs that use it, and its hooks with it. So this one removes itself in the
    pass that frees the graph, and meanwhile drops the listeners whose hooks have been removed.
    """

    __torch_unserializable__ = True  # or `torch.save` of the leaf would warn

    def __init__(self, leaf: Tensor) -> None:
        self.listeners = PrunedList(_may_run)
        self._handle = leaf.register_hook(self)  # type: ignore[no-untyped-call]

    @always_eager
    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if not keeps_graph():
            self._handle.remove()
        if grad is None:
            return None
        for listener in reversed([*self.listeners.items]):
            if (edited := listener(grad)) is not None:
                grad = edited
        return grad


def _may_run(listener: Listener) -> bool:
    """Whether a listener may still have a hook to run.

    A paused hook looks like a removed one but comes back, so none is dropped during a pause.
    """
    if isinstance(listener, partial) and listener.func is run_grad_hooks and not is_any_paused():
        return any(hook.function is not None for hook in listener.args[1])
    return True


def _listen_to_leaf(leaf: Tensor, listener: Listener) -> None:
    known = [hook for hook in (tensor_hooks_of(leaf) or {}).values() if type(hook) is _LeafHook]
    (known[0] if known else _LeafHook(leaf)).listeners.append(listener)
