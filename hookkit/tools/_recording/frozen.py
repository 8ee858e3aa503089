"""Starting a graph where a frozen model has none, so that `capture` has gradients to record.

    y = frozen(x)                source <- start <- the caller's uses of y

The model goes on with an alias of `y` that requires a gradient. That changes nothing, except:

- Autograd does not link the alias to the original. If `forward` writes something trainable into an
  argument's alias, we repeat that on the original. Other such writes can only be reported.
- torch checks more once there is a graph, and may raise. The error then gets a note.
- A reentrant checkpoint gives its weights gradients only if an input requires one, as now one does.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import compress, takewhile
from sys import getrefcount
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hookkit._backward.collect.passes import current_pass
from hookkit._backward.collect.totals import LATER
from hookkit._backward.inplace.region import Layout
from hookkit._backward.nodes import (
    first_inputs,
    node_of,
    unlinked_alias,
    unseen_write,
    walk,
    with_class_of,
)
from hookkit._calls.block import ModelBlock, in_backward
from hookkit._errors import HookError, add_note, warn
from hookkit._text import module_label
from hookkit._torch.checkpoints import (
    Recomputation,
    any_reentrant,
    enclosing_recomputations,
    noticing_overwritten_tensors,
    recomputations_for,
    recomputed_by,
    reentrant_recomputation,
)
from hookkit._torch.dynamo import always_eager
from hookkit._torch.engine import RESHAPES_IN_PLACE, leaf_of, metadata_of
from hookkit._torch.tables import weights_under
from hookkit._torch.tensors import owner_of, version_of
from hookkit._tree.walk import leaves
from hookkit._types import Args

_SOURCE = "hookkit_source"
_REMEDY = "Leave out grads=True there, or make the model's input require a gradient."


def is_frozen(tensor: Tensor) -> bool:
    return not tensor.requires_grad and (tensor.is_floating_point() or tensor.is_complex())


def has_trainable_weights(module: nn.Module) -> bool:
    # Not `module.weight`, which runs a parametrization.
    return any(weight.requires_grad for weight in weights_under(module))


class Start:
    """One alias, for as long as the memory that it stands for has another name."""

    def __init__(self, original: Tensor, alias: Tensor, place: str) -> None:
        self.original, self.alias, self.place = weakref.ref(original), alias, place
        self.owner: Any = None
        self.may_be_trainable = True
        """What is known of the owner of its memory, for when that has been freed."""
        self.is_argument = False
        """Whether the alias was only for one `forward`, which has returned no view of it."""
        self.note_state()

    def note_state(self) -> None:
        self.node, self.version = node_of(self.alias), version_of(self.alias)
        self.layout = _layout_of(self.alias)

    def is_written(self) -> bool:
        return version_of(self.alias) != self.version

    def carry_back(self, returned: list[Tensor]) -> dict[int, Tensor]:
        """After `forward`: repeat a trainable write into this argument on the caller's tensor.

        Gives that tensor, by the id of each `returned` one in whose place the caller must get it.
        """
        original, alias = self.original(), self.alias
        views = [tensor for tensor in returned if owner_of(tensor) is alias]
        own = {}
        if original is not None and self.is_written() and _layout_of(alias) == self.layout:
            if node_of(alias) is not self.node and _reaches_trainable(node_of(alias)):
                with unseen_write(original):
                    original.copy_(alias)
                own = {id(view): original for view in views if self._is_second_name(view)}
            self.note_state()
        self.is_argument = len(own) == len({*map(id, views)})
        return own

    def _is_second_name(self, view: Tensor) -> bool:
        """Whether a view is one of ours. The model's own may have any `backward`."""
        return vars(view) is vars(self.alias) and _layout_of(view) == self.layout

    def has_come_apart(self) -> bool:
        """Whether a write gave one name a shape, or a share in training, that the other lacks."""
        original, owner = self.original(), self.owner()
        nodes = takewhile(lambda n: n is not self.node, first_inputs(node_of(self.alias)))
        writes = [node for node in nodes if LATER not in metadata_of(node)]
        # A second reshape may have undone the first, after the original was used in between.
        was_reshaped = any(node.name() in RESHAPES_IN_PLACE for node in writes)
        layout = self.layout if original is None else _layout_of(original)
        if was_reshaped or _layout_of(self.alias) != layout:
            return original is None or not original.is_inference()
        if not self.is_written():
            return False
        if node_of(self.alias) is not self.node:
            if _reaches_trainable(node_of(self.alias)):
                return True
            if len(writes) >= version_of(self.alias) - self.version:
                return False  # the original had none of its own
        if self.is_argument:
            if getrefcount(self.alias) <= 2:  # `forward` has not stored it, or a view of it
                return False
            if _reaches_trainable(self.node):
                return True
        return self.may_be_trainable if owner is None else _reaches_trainable(node_of(owner))


def _layout_of(tensor: Tensor) -> object:
    return Layout.of(tensor) if tensor.layout is torch.strided and not tensor.is_nested else None


class StartedGraphs:
    """The graphs that one capture has started."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._places: dict[str, None] = {}
        self._starts: dict[int, Start] = {}
        self._problems: dict[str, None] = {}
        self._kept_until_backward: list[tuple[Start, Tensor]] = []
        self._has_new_starts = False

    def start(self, tensors: Iterable[tuple[str, Tensor]], module: str) -> dict[int, Start]:
        """Aliases that require a gradient, by the id of each frozen tensor. None is a leaf."""
        starts: dict[int, Start] = {}
        owners: dict[int, Start] = {}
        for path, tensor in tensors:
            if is_frozen(tensor) and id(tensor) not in starts:
                start = self._start(tensor, f"{path!r} of {module_label(module)!r}")
                starts[id(tensor)] = start
                # Two aliases of one memory can come apart though all originals are gone. And a
                # frozen model is seldom given anything trainable, so there a guess will not do.
                is_second = owners.setdefault(id(owner := owner_of(tensor)), start) is not start
                if is_second or self._is_all_frozen:
                    self._kept_until_backward.append((start, owner))
        return starts

    @cached_property
    def _is_all_frozen(self) -> bool:
        return (model := self._model()) is None or not has_trainable_weights(model)

    def _start(self, tensor: Tensor, place: str) -> Start:
        source = torch.empty(0, device="cpu", requires_grad=True)
        setattr(source, _SOURCE, True)
        usable = tensor.clone() if tensor.is_inference() else tensor
        start = Start(tensor, with_class_of(usable, unlinked_alias(usable, source)), place)
        self._places[place] = None
        self._starts[id(start)] = start
        start.owner = weakref.ref(owner_of(usable), partial(_settle, weakref.ref(self), id(start)))
        if start.node is not None:
            start.node.register_prehook(partial(_check_checkpoints, weakref.ref(self)))
        self._check_in(enclosing_recomputations())
        self._has_new_starts = True
        return start

    def after_model(self, output: object) -> None:
        """Find the checkpoints that came after a start, which also save more than they did."""
        # Inside a reentrant checkpoint, a graph is started only in backward.
        if self._has_new_starts or any_reentrant():
            self._has_new_starts = False
            self._watch_checkpoints(_nodes_behind(output))

    def after_recomputation(self, is_ours: list[bool], args: Args, output: object) -> None:
        """The checkpoints inside a reentrant one get their nodes only now.

        It ran on detached inputs, which are new leaves. Those from a started graph become sources.
        """
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        for tensor in compress(inputs, is_ours):
            setattr(tensor, _SOURCE, True)
        nodes = _nodes_behind(output)
        if self._places and not self._is_all_frozen:
            self._check_reentrant(nodes)
        self._watch_checkpoints(nodes)

    def _watch_checkpoints(self, nodes: list[Node]) -> None:
        if self._places:
            self._check_in(recomputations_for(nodes))
        for node in nodes:
            if (region := reentrant_recomputation(node)) is not None:
                edges = node.next_functions if self._places else ()
                is_ours = [_has_only_our_sources(below) for below, _ in edges]
                region.observers[id(self)] = partial(_recomputed, weakref.ref(self), is_ours)

    def _check_in(self, regions: Iterable[object]) -> None:
        report = partial(_report_overwritten, weakref.ref(self))
        for region in regions:
            if isinstance(region, Recomputation):
                region.contexts[id(self)] = partial(noticing_overwritten_tensors, report)

    def settle(self, key: int) -> None:
        start = self._starts.pop(key, None)
        if start is not None and start.has_come_apart():
            self._problems[
                f"capture started a graph at {start.place}, which needed no gradient, by going on "
                "with an alias. One of the two was then written in place, which autograd did not "
                f"record for the other, so the model's own results may differ. {_REMEDY}"
            ] = None

    def check_checkpoints(self) -> None:
        running = current_pass()
        kept, self._kept_until_backward = self._kept_until_backward, []
        for start, owner in kept if self._is_all_frozen else ():
            start.may_be_trainable = _reaches_trainable(node_of(owner))
        if self not in running.notes:
            running.notes[self] = None
            if (model := self._model()) is not None and has_trainable_weights(model):
                self._check_reentrant(running.graph.nodes)

    def _check_reentrant(self, nodes: list[Node]) -> None:
        for node in nodes:
            run = recomputed_by(node)
            if run is not None and _may_train(run) and not _reaches_trainable(node):
                self._problems[
                    f"{self._where()}. So a reentrant checkpoint further on, none of whose inputs "
                    "required a gradient, gave its weights gradients where they would have had "
                    "none. Pass use_reentrant=False, with which they always get them."
                ] = None

    def report_overwritten(self) -> None:
        self._problems[
            f"{self._where()}. So a checkpoint recomputed more than before, and thereby "
            f"wrote into a tensor that it had saved. The gradients may be wrong. {_REMEDY}"
        ] = None

    def _check_state(self, model: nn.Module) -> None:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if (node := node_of(tensor)) is not None and _has_only_our_sources(node):
                self._problems[
                    f"{self._where()}. The model wrote from that graph into {name!r}, which now "
                    "requires a gradient. Call detach_() on it, and write it under no_grad."
                ] = None

    def _where(self) -> str:
        places = [*self._places]
        more = f" and {len(places) - 3} more places" if len(places) > 3 else ""
        return f"capture started a graph at {', '.join(places[:3])}{more}, where the model had none"

    def end(self, error: BaseException | None) -> None:
        for key in [*self._starts]:
            self.settle(key)
        self._kept_until_backward = []
        if self._places and (model := self._model()) is not None:
            self._check_state(model)
        if self._places and isinstance(error, RuntimeError) and not isinstance(error, HookError):
            add_note(error, f"{self._where()}, and torch checks more with a graph. {_REMEDY}")
        problems, self._problems = self._problems, {}
        if problems and error is None:
            warn(next(iter(problems)))


class ModelCalls(ModelBlock[bool]):
    """Shows each output of the model to the graphs that were started in it."""

    def __init__(self, model: nn.Module, graphs: StartedGraphs) -> None:
        super().__init__(model)
        self._graphs = graphs

    def begin(self, name: str) -> bool | None:
        return None if in_backward() else True

    def on_output(self, name: str, call: bool, output: Any) -> None:
        with suppress(HookError):  # nobody asked for this output, so it may be one we cannot walk
            self._graphs.after_model(output)

    def trace_inputs(self, *_: object) -> None:
        """A compiled graph starts none."""

    def trace_output(self, *_: object) -> None:
        pass


def _settle(graphs: weakref.ref[StartedGraphs], key: int, _: object) -> None:
    if (alive := graphs()) is not None:
        alive.settle(key)


def _check_checkpoints(graphs: weakref.ref[StartedGraphs], _: object) -> None:
    if (alive := graphs()) is not None:
        alive.check_checkpoints()


@always_eager
def _recomputed(
    graphs: weakref.ref[StartedGraphs], is_ours: list[bool], args: Args, output: object
) -> None:
    if (alive := graphs()) is not None:
        with suppress(HookError):  # an output that we cannot walk
            alive.after_recomputation(is_ours, args, output)


def _report_overwritten(graphs: weakref.ref[StartedGraphs]) -> None:
    if (alive := graphs()) is not None:
        alive.report_overwritten()


def _nodes_behind(output: object) -> list[Node]:
    ends = [node for _, tensor in leaves(output) if (node := node_of(tensor)) is not None]
    return [*walk(ends, lambda _: True)]


def _reaches_trainable(node: Node | None) -> bool:
    """Whether a gradient at this node can reach a leaf other than one of our sources."""
    return any(not hasattr(leaf, _SOURCE) for leaf in _leaves_below(node))


def _has_only_our_sources(node: Node | None) -> bool:
    return next(_leaves_below(node), None) is not None and not _reaches_trainable(node)


def _leaves_below(node: Node | None) -> Iterator[Tensor]:
    found = map(leaf_of, walk([] if node is None else [node], lambda _: True))
    return (leaf for leaf in found if leaf is not None)


def _may_train(function: Any) -> bool:
    """False only for a module, or a method of one, whose weights are all frozen."""
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return not isinstance(owner, nn.Module) or has_trainable_weights(owner)
