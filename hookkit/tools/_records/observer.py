"""Taking the values and gradients at some paths, and handing them to a store."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor, nn

from hookkit._backward import Kind, current_pass
from hookkit._errors import HookError, Phase, UsageError, add_note, name_of, shorten_traceback
from hookkit._signature import requires_two_arguments
from hookkit._text import module_label
from hookkit._torch.engine import backward_pass_id
from hookkit._torch.operations import outside_dispatch_modes
from hookkit._torch.transforms import has_hidden_batch
from hookkit._tree.walk import Leaves, leaves_under, outline_of
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._inside.following import attach_inside
from hookkit.tools._records.captures import At, Record, Selection
from hookkit.tools._records.stores import Store, detached
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.indexing import Index, Indexer, tokens_in
from hookkit.tools._runtime.passes import ModelPass
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.place import Place, call_with_place
from hookkit.tools._runtime.requests import Request
from hookkit.tools._runtime.selection import Choice, Modules, Where
from hookkit.tools._runtime.tokens import Positions
from hookkit.tools._runtime.tool import Call, Tap, Tool

Paths = str | Sequence[str]
T = TypeVar("T")


class ModulePaths(NamedTuple):
    """The paths of one module, by where they are found."""

    inputs: tuple[Path, ...]
    outputs: tuple[Path, ...]
    inside: tuple[Path, ...]
    is_frozen_embedding: bool = False
    """Whether a graph may have to start at its output, for the sake of a module around it."""


NO_PATHS = ModulePaths((), (), ())


def _sorted_paths(at: At) -> ModulePaths:
    texts: Any = at if isinstance(at, list) and at else [at]
    parsed = [*dict.fromkeys(map(paths.parse, texts))]
    inputs, outputs = (
        tuple(path for path in parsed if path.side == side and not path.point)
        for side in ("input", "output")
    )
    return ModulePaths(inputs, outputs, tuple(path for path in parsed if path.point))


def resolve(
    model: nn.Module, where: Sequence[Where], at: Paths | Mapping[Any, Paths], *, grads: bool
) -> tuple[Choice, Selection, dict[str, ModulePaths]]:
    """The modules and paths that a user's `where` and `at` stand for."""
    if isinstance(at, Mapping) and (where or not at):
        raise UsageError(
            "A mapping in at= chooses the modules, so it needs at least one item and no other "
            "selection, as in capture(model, at={'h.3': 'output', '': 'input.input_ids'})."
        )
    choices = (
        [((one,), each) for one, each in at.items()] if isinstance(at, Mapping) else [(where, at)]
    )
    choice: Choice | None = None
    wanted: dict[nn.Module, At] = {}
    paths_of: dict[nn.Module, ModulePaths] = {}
    for ones, given in choices:
        each: Any = list(given) if isinstance(given, list | tuple) else given
        chosen, part = _sorted_paths(each), Choice(model, ones)
        found, choice = part.modules, part if choice is None else choice.joined(part)
        again = {module: wanted[module] for module in wanted.keys() & found.values()}
        wanted |= dict.fromkeys(found.values(), each)
        paths_of |= dict.fromkeys(found.values(), chosen)
        for module, earlier in again.items():
            if earlier != each:
                wanted[module] = [*dict.fromkeys(_as_list(earlier) + _as_list(each))]
                paths_of[module] = _sorted_paths(wanted[module])
    assert choice is not None
    modules, names, others = choice.modules, choice.by_every_name, {}
    if len(names) > len(modules):
        first = {module: name for name, module in modules.items()}
        others = {name: first[module] for name, module in names.items() if name not in modules}
    selection = Selection(_by_name(modules, wanted), others, grads)
    return choice, selection, _by_name(modules, paths_of)


def _by_name(modules: Modules, by_module: dict[nn.Module, T]) -> dict[str, T]:
    return dict(zip(modules, map(by_module.__getitem__, modules.values()), strict=True))


def _as_list(at: At) -> list[str]:
    return [at] if isinstance(at, str) else at


class Observed(Record):
    """A record, with what is needed only while its call or its backward pass is under way."""

    grad_paths: Mapping[tuple[str, str], dict[str, list[str]]] = {}
    """By point and side, a map from the path that a grad hook reports to the recorded paths."""
    positions: Positions | None = None
    model_pass: ModelPass | None = None
    """The call's pass, kept only for a `keep` that may read `Place.inputs`."""
    _pass: tuple[Callable[[], object], int] = type(None), -1

    def outer_pass(self) -> int:
        """The number of the user's backward pass. A reentrant checkpoint runs others inside it."""
        if self._pass[0]() is None:
            self._pass = weakref.ref(current_pass()), backward_pass_id()
        return self._pass[1]


Find = Callable[[], Observed | None]
"""Gives a call's record, or `None` once it takes no gradients. A graph may outlive the block."""


class Observer(Tool[Observed]):
    """A tool that gives its `store` the values, and perhaps gradients, at each module's paths."""

    store: Store

    def __init__(
        self,
        choice: Choice,
        paths_of: dict[str, ModulePaths],
        *,
        grads: bool,
        keep: Callable[..., Any] | None = None,
        index: Index | None = None,
        detach: bool = True,
    ) -> None:
        if keep is not None and not callable(keep):
            raise UsageError(f"keep must be a function of a tensor, but got {keep!r}.")
        self.choice, self.paths_of, self.grads = choice, paths_of, grads
        self.keep, self.detach, self._index = keep, detach, index
        self._reduces = keep is not None or index is not None
        self._keeps_all, self.goes_by_tokens = detach and not self._reduces, bool(tokens_in(index))
        self.wants_model_inputs = keep is not None and requires_two_arguments(keep)
        self.model = choice.model if self.wants_model_inputs or self.goes_by_tokens else None
        is_inside = any(chosen.inside for chosen in paths_of.values())
        self.is_traceable = detach and not (is_inside or self.goes_by_tokens)

    def with_graph(self, name: str, path: Path, root: Any, value: Any) -> Any:
        """`root`, in which a subclass may start a graph at `value`, the part at `path`."""
        return root

    def look_at(self, record: Observed, path: Path, value: Any) -> None:
        """Lets a subclass warn of a value that may not be what the user meant, such as `None`."""

    def finder(self, record: Observed) -> Find:
        """The function by which a gradient finds this record later."""
        return lambda: record if self.is_open else None

    def taps(self) -> Iterator[Tap]:
        for name, module in self.choice.modules.items():
            inputs, outputs, inner, _ = chosen = self.paths_of[name]
            sides = _SIDES[bool(inputs), bool(outputs)] if self.grads else ()
            yield Tap(name, module, chosen, bool(inputs), sides, attach_inside if inner else None)

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        if ran is not None:
            self.choice.warn_of_unused(self.name, ran)
        return False

    # --- Values -------------------------------------------------------------------------------

    def begin(self, call: Call[Observed]) -> bool:
        # A recomputation gives no values. But under reentrant checkpointing only it has a graph,
        # and what we add to a graph must be there both times.
        if call.is_recomputation and not (self.grads or call.options.inside or not self.detach):
            return False
        if (record := self.record_for(call)) is None:
            return False
        call.state, record.positions = record, call.positions
        if self.wants_model_inputs:
            record.model_pass = call.model_pass
        return True

    def record_for(self, call: Call[Observed]) -> Observed | None:
        return Observed(call.name, call.number)

    def on_inputs(self, call: Call[Observed], args: Args, kwargs: Kwargs) -> Any:
        for path in call.options.inputs:
            named, within = paths.arguments_at(call.parameters, args, kwargs, path.text)
            self.take(call.state, path, named, within, is_new=not call.is_recomputation)

    def on_output(self, call: Call[Observed], output: Any) -> Any:
        for path in call.options.outputs:
            self.take(call.state, path, output, path.text, is_new=not call.is_recomputation)

    def take(self, record: Observed, path: Path, root: Any, within: str, *, is_new: bool) -> None:
        """Store the value at `within` in `root`, and prepare for its gradients.

        `root` is the whole input or output. `is_new` is false in a recomputation, whose values are
        not stored again.
        """
        is_new = is_new and self.is_open  # another thread's call may outlast the block
        value = (
            root if within == "output" else paths.value_at(root, within, record.module, path.point)
        )
        with outside_dispatch_modes():
            if is_new and self._index is not None and not self.goes_by_tokens:
                Indexer(self.name, record.module, path, self._index).require_one_meaning(value)
            if is_new:
                reduce = detached if self._keeps_all else partial(self._reduce, record, "forward")
                self.store.put(record, path.text, value, reduce)
            elif self._reduces and not self.detach:  # it may save tensors for backward
                for leaf, tensor in leaves_under(path.text, value):
                    self._reduce(record, "forward", tensor, leaf)
        if is_new and not (self.detach and type(value) is Tensor):
            self.look_at(record, path, value)
        if self.grads:
            found: Leaves = []
            outline = outline_of(value, path.text, found)
            if is_new:
                self.store.put_shape(record, path.text, outline, [leaf for leaf, _ in found])
            self._note_grad_paths(record, path, root, found)

    def requests(self, call: Call[Observed]) -> Sequence[Request]:
        found, find, hooked = [], self.finder(call.state), set()
        first_run = None if call.is_recomputation else backward_pass_id()
        effect: Literal["graph", "watch"] = "graph" if self.grads or not self.detach else "watch"
        for path in call.options.inside:
            hook = None
            if self.grads and (path.point, path.side) not in hooked:
                hooked.add((path.point, path.side))
                hook = partial(_GradientTaker(self, find, path.point, path.side), None)
            visit = partial(self._visit, call.name, call.positions, find, path, first_run)
            request = Request(path.point, path.side, effect, visit, hook)
            request.withhold = partial(self._withhold_value, find, path)
            found.append(request)
        return found

    def _visit(
        self,
        name: str,
        positions: Positions | None,
        find: Find,
        path: Path,
        first_run: int | None,
        root: Any,
        locate: Any,
    ) -> Any:
        """Take a value inside a `forward`, and return what the model goes on with.

        A checkpoint inside the `forward` calls this again during backward. `first_run` is the id of
        the backward pass in which the call itself ran, normally -1, and tells the two apart.
        """
        shown, within = locate(root, path.within)
        record = find() or Observed(name, 0)
        record.positions = positions
        if self.grads and backward_pass_id() != -1:
            record.outer_pass()  # noted now, since the recomputation's own pass has yet to begin
        self.take(record, path, shown, within, is_new=backward_pass_id() == first_run)
        if not self.grads:
            return root
        return self.with_graph(name, path, root, paths.value_at(shown, within, name, path.point))

    def _withhold_value(self, find: Find, path: Path, reason: str) -> None:
        for phase in ("forward", "backward") if self.grads else ("forward",):
            if (record := find()) is not None:
                self.store.withhold(record, phase, path.text, reason)

    # --- What is kept of each tensor ----------------------------------------------------------

    def _reduce(self, record: Observed, phase: Phase, tensor: Tensor, path: str) -> Any:
        tensor = tensor.detach() if self.detach else tensor
        if self._index is not None:
            at = paths.parse(path)
            indexer = Indexer(self.name, record.module, at, self._index, record.positions)
            tensor = indexer.part_of(tensor)
        if self.keep is None:
            return tensor
        try:
            if self.wants_model_inputs:
                place = Place(record.module, record.number, path, phase)
                kept = call_with_place(self.keep, tensor, place, record.model_pass)
            else:
                kept = self.keep(tensor)
        except Exception as error:
            failure = (
                f"{self.name}: keep={name_of(self.keep)} failed on {path!r} of "
                f"{module_label(record.module)!r}, a {tensor.dtype} tensor of shape "
                f"{tuple(tensor.shape)}. If it is not meant for that one, choose tensors with at=."
            )
            if type(error) in (RuntimeError, NotImplementedError):
                raise HookError(f"{failure} It raised: {error}") from error
            add_note(error, failure)
            raise
        if not isinstance(kept, Tensor):
            record.reduced = {*record.reduced, path}
        return kept

    # --- Gradients ----------------------------------------------------------------------------

    def _note_grad_paths(self, record: Observed, path: Path, root: Any, found: Leaves) -> None:
        """Note which recorded paths each gradient belongs to.

        A grad hook runs once for each tensor, under its first path. If a module returns `(h, h)`
        and `output.1` is captured, the gradient arrives as `output.0`.
        """
        first: dict[int, str] = {}
        owners: dict[str, set[int]] = {}
        for leaf, tensor in leaves_under(path.side, root):
            first.setdefault(id(tensor), leaf)
            owners.setdefault(leaf, set()).add(id(tensor))
        grad_paths = record.grad_paths.get((path.point, path.side), {})
        record.grad_paths = {**record.grad_paths, (path.point, path.side): grad_paths}
        for leaf, tensor in found:
            source = first.get(id(tensor), "")
            if len(owners.get(source, ())) > 1:
                reason = (
                    f"{self.name}: two tensors of {module_label(record.module)!r} have keys that "
                    f"print alike, as {leaf!r}, so their gradients are left out. Rename one."
                )
                if self.is_open:
                    self.store.withhold(record, "backward", path.text, reason)
            elif leaf not in grad_paths.setdefault(source, []):
                grad_paths[source].append(leaf)

    def gradient_hook(self, call: Call[Observed], kind: Kind) -> AnyHook:
        return _GradientTaker(self, self.finder(call.state), "", kind)

    def take_gradient(
        self, record: Observed, point: str, side: str, path: str, grad: Tensor
    ) -> None:
        for leaf in record.grad_paths.get((point, side), {}).get(path, ()):
            reduce = detached if self._keeps_all else partial(self._reduce, record, "backward")
            self.store.put_grad(record, leaf, grad, reduce, record.outer_pass())


_SIDES: dict[tuple[bool, bool], tuple[Kind, ...]] = {
    (False, False): (),
    (True, False): ("input",),
    (False, True): ("output",),
    (True, True): ("input", "output"),
}


class _GradientTaker:
    """The grad hook for one side of a call, or of a point inside it."""

    def __init__(self, observer: Observer, find: Find, point: str, side: str) -> None:
        self._observer, self._find, self._point, self._side = observer, find, point, side

    def __call__(self, _: object, path: str, grad: Tensor) -> None:
        if has_hidden_batch(grad):
            self.withhold(
                "torch does not hand out the gradients of is_grads_batched=True, which "
                "vectorize=True uses too. Use torch.func.jacrev or vmap."
            )
        elif (record := self._find()) is not None:
            try:
                self._observer.take_gradient(record, self._point, self._side, path, grad)
            except Exception as error:
                shorten_traceback(error)
                raise

    def withhold(self, reason: str) -> None:
        """`_backward` calls this in place of raising, if the gradient would be wrong."""
        if (record := self._find()) is not None:
            chosen = self._observer.paths_of[record.module]
            for path in *chosen.inputs, *chosen.outputs, *chosen.inside:
                if (path.point, path.side) == (self._point, self._side):
                    self._observer.store.withhold(record, "backward", path.text, reason)
