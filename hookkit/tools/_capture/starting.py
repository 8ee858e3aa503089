"""Where in a call `capture` starts a graph on a frozen model. `frozen` says how."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._signature import ForwardParameters
from hookkit._torch.dynamo import break_graph
from hookkit._tree.mirror import Mirror
from hookkit._tree.walk import Leaves, leaves_under, replace_leaves
from hookkit._types import Args, Kwargs
from hookkit.tools._capture.frozen import (
    GraphStart,
    StartedGraphs,
    has_trainable_weights,
    is_frozen,
    may_start_graph,
)
from hookkit.tools._records.observer import NO_PATHS
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.tool import Call, Tap


@dataclass
class _Arguments:
    """What is known of a call's arguments until it ends."""

    given: list[Tensor]
    needs_embeddings: bool
    starts: list[GraphStart] = field(default_factory=list)
    mirror: Mirror | None = None


class GraphStarter:
    """Starts a graph at a selected module's first argument, its embeddings, or else its output."""

    def __init__(self, model: nn.Module) -> None:
        self._graphs = StartedGraphs(model)
        self._arguments: dict[Call[Any], _Arguments] = {}

    def add_taps(self, taps: dict[nn.Module, Tap]) -> None:
        """Also tap frozen embeddings, where the graph starts if all inputs are integers."""
        for tap in [*taps.values()]:
            tap.inputs = True
            if not (tap.options.outputs or tap.options.inside):
                continue
            for name, child in tap.module.named_modules(prefix=tap.name):
                is_inside = isinstance(child, nn.Embedding) and child is not tap.module
                if is_inside and not has_trainable_weights(child):
                    helper = taps.setdefault(child, Tap(name, child, NO_PATHS, is_selected=False))
                    helper.options = helper.options._replace(is_frozen_embedding=True)

    def end(self, error: BaseException | None) -> None:
        self._arguments.clear()
        self._graphs.end(error)

    def on_inputs(self, call: Call[Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if not torch.is_grad_enabled() or call.in_graph:
            return None
        chosen = call.options
        wanted = _input_leaves(chosen.inputs, call.parameters, args, kwargs)
        every = leaves_under("input", call.parameters.by_name(args, kwargs))
        given = [tensor for _, tensor in every]
        has_graph = any(tensor.requires_grad for tensor in given)
        # One output may feed another, and only a graph inside the call shows that.
        if (chosen.outputs or chosen.inside) and not (
            has_graph or has_trainable_weights(call.module)
        ):
            wanted += every[:1]
        starts = self._graphs.start(wanted, call.name, given)
        # A position bias with a graph would make attention choose another kernel, for no gain.
        needs_embeddings = bool(chosen.outputs) or not (starts or has_graph)
        self._arguments[call] = arguments = _Arguments(given, needs_embeddings, [*starts.values()])
        if not starts:
            return None
        new = replace_leaves((args, kwargs), {key: each.alias for key, each in starts.items()})
        arguments.mirror = Mirror((*args, *kwargs.values()), (*new[0], *new[1].values()))
        return new

    def end_arguments(self, call: Call[Any], output: Any) -> Any:
        """Carry what `forward` did to the aliases of its arguments back to the caller."""
        arguments = self._arguments.get(call)
        if output is None:
            self._arguments.pop(call, None)
        if arguments is None or arguments.mirror is None:
            return output
        arguments.mirror.write_back()
        returned = [tensor for _, tensor in leaves_under("", output)]
        own: dict[int, Tensor] = {}
        for start in arguments.starts:
            own |= start.carry_back(returned)
        return replace_leaves(output, own) if own else output

    def on_output(self, call: Call[Any], output: Any) -> Any:
        arguments = self._arguments.pop(call, None)
        if not torch.is_grad_enabled() or call.in_graph:
            return output
        leaves = _output_leaves(call.options.outputs, output)
        if call.options.is_frozen_embedding and self._wants_embeddings(call.outer):
            leaves = leaves_under("output", output)
        return self._with_graph(leaves, output, call.name, arguments.given if arguments else ())

    def _wants_embeddings(self, call: Call[Any] | None) -> bool:
        """Whether `call` or a call around it needs a graph to start at an embedding inside it.

        With no such call the answer is yes, since a checkpoint may be recomputing the embedding
        alone.
        """
        needs = []
        while call is not None:
            if call.is_taken:
                needs.append(call not in self._arguments or self._arguments[call].needs_embeddings)
            call = call.outer
        return not needs or any(needs)

    def inside(self, name: str, path: Path, root: Any, value: Any) -> Any:
        """`root`, with aliases for the frozen tensors in `value`, which is inside a `forward`."""
        if not torch.is_grad_enabled():
            return root
        return self._with_graph(may_start_graph(leaves_under(path.text, value)), root, name, ())

    def _with_graph(self, leaves: Leaves, root: Any, name: str, given: Sequence[Tensor]) -> Any:
        starts = self._graphs.start(leaves, name, given)
        aliases = {key: each.alias for key, each in starts.items()}
        return replace_leaves(root, aliases) if aliases else root

    def break_if_frozen(self, call: Call[Any], side: str, value: Any) -> None:
        """Break Dynamo's graph if a tensor needs an alias, which traced code cannot make."""
        chosen = call.options
        if side == "input":
            leaves = _input_leaves(chosen.inputs, call.parameters, *value)
        elif chosen.is_frozen_embedding:
            leaves = leaves_under("output", value)
        else:
            leaves = _output_leaves(chosen.outputs, value)
        for _, tensor in leaves:
            if torch.is_grad_enabled() and is_frozen(tensor):
                break_graph("hookkit starts a graph on a frozen model as plain Python")


def _input_leaves(
    at: Sequence[Path], parameters: ForwardParameters, args: Args, kwargs: Kwargs
) -> Leaves:
    found = []
    for path in at:
        named, within = paths.arguments_at(parameters, args, kwargs, path.text)
        found += may_start_graph(leaves_under(path.text, paths.value_at(named, within, "")))
    return found


def _output_leaves(at: Sequence[Path], output: Any) -> Leaves:
    found = [leaves_under(path.text, paths.value_at(output, path.text, "")) for path in at]
    return [leaf for leaves in found for leaf in may_start_graph(leaves)]
