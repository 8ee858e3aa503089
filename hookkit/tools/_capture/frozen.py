"""Starting a graph where a frozen model has none, so that `capture` has gradients to record.

    y = frozen(x)                source <- alias of y <- the caller's uses of y

The model goes on with an alias of `y` that requires a gradient. `y.requires_grad_()` would not do:
it changes a tensor that the user may hold, and torch refuses in-place writes into such a leaf. The
alias changes nothing for the model, with these exceptions:

- Autograd does not link the alias to the original. After `x += self.bias` on an argument's alias,
  the caller's `x` has the new numbers, but no graph that leads to `bias`. So that write is repeated
  on the original. Other such writes, and reshapes in place, are refused.
- torch checks more once there is a graph, and may raise. The error then gets a note.
- A buffer that is written from the graph joins it, and is detached when the block ends.
- A reentrant checkpoint gives its weights gradients only if an input requires one. With an alias as
  its input it would train weights that otherwise stay as they are, so that is refused.
- A non-reentrant checkpoint around the alias recomputes more than it did. If it then overwrites a
  tensor that it saved, that is refused too.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit._backward import (
    Layout,
    current_pass,
    first_inputs,
    is_later_node,
    node_of,
    unlinked_alias,
    unseen_write,
    walk,
    with_class_of,
)
from hookkit._errors import HookError, add_note
from hookkit._text import module_label
from hookkit._torch.checkpoints import (
    Recomputation,
    enclosing_recomputations,
    recomputed_by,
    refusing_overwritten_tensors,
)
from hookkit._torch.engine import RESHAPES_IN_PLACE, leaf_of
from hookkit._torch.tables import weights_under
from hookkit._torch.tensors import owner_of, version_of, without_torch_function
from hookkit._tree.walk import Leaves

_SOURCE = "hookkit_source"
_REMEDY = "Leave out grads=True there, or make the model's input require a gradient."
_MOST_UNCHECKED = 64
"""How many starts may wait for their check. Each holds a tensor, and backward may never run."""


def is_frozen(tensor: Tensor) -> bool:
    return not tensor.requires_grad and (tensor.is_floating_point() or tensor.is_complex())


def has_trainable_weights(module: nn.Module) -> bool:
    # Not `module.weight`, which runs a parametrization. A subclass such as torch's `ExpandedWeight`
    # refuses every function that it does not know, even the reading of this flag.
    with without_torch_function():
        return any(weight.requires_grad for weight in weights_under(module))


def may_start_graph(leaves: Leaves) -> Leaves:
    """Of the tensors at one path, those that get a graph if they are frozen.

    If any has a graph already, only the first may get one. The others are taken for constants, as
    the bias is in T5's `(hidden, bias)`. With a graph, that bias would make the next attention
    choose another kernel.
    """
    return leaves[:1] if any(tensor.requires_grad for _, tensor in leaves) else leaves


class GraphStart:
    """An alias and its original, watched for in-place writes that reach only one of the two."""

    def __init__(self, original: Tensor, alias: Tensor, place: str, is_shared: bool) -> None:
        """`is_shared` says that the model is known to hold another tensor on the same memory."""
        self.place = place
        self._original, self._owner = weakref.ref(original), weakref.ref(owner_of(original))
        self._alias = weakref.ref(alias)
        self._kept = [alias, owner_of(original)] if is_shared else [alias]
        """The tensors that are kept alive until the check, since a freed one shows no writes."""
        self._layout = _layout_of(alias)
        self._note_state()

    @property
    def alias(self) -> Tensor:
        return self._kept[0]

    def _note_state(self) -> None:
        self._node, self._version = node_of(self.alias), version_of(self.alias)

    def carry_back(self, returned: list[Tensor]) -> dict[int, Tensor]:
        """After `forward`, repeat on the caller's tensor a trainable write into this alias.

        `returned` has the tensors of the output. For each that stands for the whole alias, the
        result maps its id to the original, which the caller must get in its place.
        """
        original, alias = self._original(), self.alias
        views = [tensor for tensor in returned if owner_of(tensor) is alias]
        own = {}
        if original is not None and _layout_of(alias) == self._layout:
            # A grad hook's view may have been reshaped, which reaches the alias only after this.
            is_settled = version_of(alias) == self._version
            if self._has_trainable_write(alias):
                is_settled = True
                with unseen_write(original):
                    original.copy_(alias)
                own = {id(view): original for view in views if self._is_our_view(view)}
            self._note_state()
            if is_settled and all(id(view) in own for view in views):
                del self._kept[0]  # it matters from here on only if `forward` has stored it
        return own

    def _is_our_view(self, view: Tensor) -> bool:
        """Whether hookkit made this view of the alias. The model's own may have any `backward`."""
        return vars(view) is vars(self.alias) and _layout_of(view) == self._layout

    def _has_trainable_write(self, alias: Tensor) -> bool:
        """Whether something that depends on a trainable leaf has been written into the alias."""
        node = node_of(alias)
        is_written = version_of(alias) != self._version and node is not self._node
        return is_written and _reaches_trainable(node)

    def has_diverged(self) -> bool:
        """Whether a write gave the alias or the original a shape or graph that the other lacks."""
        alias, original, owner = self._alias(), self._original(), self._owner()
        if alias is None or owner is None or owner.is_inference():
            return False
        if any(t is not None and _layout_of(t) != self._layout for t in (alias, original)):
            return True
        if version_of(alias) == self._version:
            return False
        later = takewhile(lambda node: node is not self._node, first_inputs(node_of(alias)))
        writes = [node for node in later if not is_later_node(node)]
        # A second reshape may have undone the first, after the original was used in between.
        if any(node.name() in RESHAPES_IN_PLACE for node in writes):
            return True
        # A write into the original leaves no node on the alias, and nor does the reshape of a view.
        # Both show as more versions than nodes.
        if len(self._kept) == 2 and version_of(alias) - self._version > len(writes):
            return True
        return self._has_trainable_write(alias) or _reaches_trainable(node_of(owner))


def _layout_of(tensor: Tensor) -> object:
    return Layout.of(tensor) if tensor.layout is torch.strided and not tensor.is_nested else None


class StartedGraphs:
    """The graphs that one capture has started. They are checked in backward, or at its end."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._places: dict[str, None] = {}
        self._unchecked: deque[GraphStart] = deque()

    def start(
        self, tensors: Leaves, module: str, arguments: Iterable[Tensor] = ()
    ) -> dict[int, GraphStart]:
        """Make an alias for each frozen one of `tensors`, and give the starts by the original's id.

        `arguments` are the tensors that the module's call was given, which its caller holds too.
        """
        frozen = {id(t): (path, t) for path, t in reversed(tensors) if is_frozen(t)}
        owners = [id(owner_of(t)) for t in (*arguments, *(t for _, t in frozen.values()))]
        starts = {}
        for key, (path, tensor) in reversed(frozen.items()):
            place = f"{path!r} of {module_label(module)!r}"
            is_shared = owners.count(id(owner_of(tensor))) > 1
            starts[key] = GraphStart(tensor, self._alias(tensor), place, is_shared)
            self._places[place] = None
        for region in enclosing_recomputations() if starts else ():
            if isinstance(region, Recomputation) and not region.is_reentrant:
                region.contexts[StartedGraphs] = partial(
                    refusing_overwritten_tensors,
                    f"{self._where()}. So a checkpoint recomputed more than before, and wrote into "
                    f"a tensor that it had saved. Write out of place there. {_REMEDY}",
                )
        self._check_starts(leave=_MOST_UNCHECKED)
        self._unchecked += starts.values()
        return starts

    def _alias(self, tensor: Tensor) -> Tensor:
        """An alias whose graph ends in a new source, and whose node runs the checks in backward."""
        source = torch.empty(0, device="cpu", requires_grad=True)
        setattr(source, _SOURCE, True)
        usable = tensor.clone() if tensor.is_inference() else tensor
        alias = with_class_of(usable, unlinked_alias(usable, source))
        if (node := node_of(alias)) is not None:
            node.register_prehook(partial(_before_start_node, weakref.ref(self)))
        return alias

    def _check_starts(self, leave: int = 0) -> None:
        """Check the oldest starts, until only `leave` of them are waiting."""
        while len(self._unchecked) > leave:
            if (start := self._unchecked.popleft()).has_diverged():
                self._unchecked.clear()
                raise HookError(
                    f"capture started a graph at {start.place}, which needed no gradient, by going "
                    "on with an alias. One of the two was then written in place, which the other "
                    f"missed, so the model's own results may differ. {_REMEDY}"
                )

    def check_in_backward(self) -> None:
        """Once in each backward pass, check the starts and any reentrant checkpoints they feed."""
        running = current_pass()
        if self in running.notes:
            return
        running.notes[self] = None
        self._check_starts()
        model = self._model()
        is_trained = model is not None and has_trainable_weights(model)
        for node in running.graph.nodes if is_trained else ():
            run = recomputed_by(node)
            inputs = [below for below, _ in node.next_functions] if run is not None else []
            # One such input is enough: it may be the only one of a checkpoint inside this one.
            if any(map(_has_only_our_sources, inputs)) and _may_train(run):
                raise HookError(
                    f"{self._where()}. So a reentrant checkpoint further on was given a tensor "
                    "that requires a gradient, and its weights may have got gradients that they "
                    "would not have had. Pass use_reentrant=False, with which they always get them."
                )

    def _where(self) -> str:
        places = [*self._places]
        more = f" and {len(places) - 3} more places" if len(places) > 3 else ""
        return f"capture started a graph at {', '.join(places[:3])}{more}, where the model had none"

    def end(self, error: BaseException | None) -> None:
        """Make the last checks, and detach the model's buffers. It may raise, so call it last."""
        if not self._places:
            return
        if isinstance(error, RuntimeError) and not isinstance(error, HookError):
            add_note(error, f"{self._where()}, and torch checks more with a graph. {_REMEDY}")
        try:
            if error is None:
                self._check_starts()
        finally:
            self._unchecked.clear()
            if (model := self._model()) is not None:
                _detach_state(model)


def _before_start_node(graphs: weakref.ref[StartedGraphs], _: object) -> None:
    if (alive := graphs()) is not None:
        alive.check_in_backward()


def _detach_state(model: nn.Module) -> None:
    """Detach the weights and buffers that have a graph only from an alias, as by `total += x`."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not _has_only_our_sources(node_of(tensor)):
            continue
        if owner_of(tensor) is tensor:
            tensor.detach_()
        else:  # torch detaches no view in place
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, tensor.detach())


def _reaches_trainable(node: Node | None) -> bool:
    """Whether a gradient at this node can reach a leaf other than one of our sources."""
    return any(not hasattr(leaf, _SOURCE) for leaf in _leaves_below(node))


def _has_only_our_sources(node: Node | None) -> bool:
    return next(_leaves_below(node), None) is not None and not _reaches_trainable(node)


def _leaves_below(node: Node | None) -> Iterator[Tensor]:
    found = map(leaf_of, walk([] if node is None else [node], lambda _: True))
    return (leaf for leaf in found if leaf is not None)


def _may_train(function: Any) -> bool:
    """False only if a checkpointed function is a frozen module, or a method of one."""
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return not isinstance(owner, nn.Module) or has_trainable_weights(owner)
