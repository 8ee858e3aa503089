"""Taking the values and gradients at some paths, and handing them to a store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor, nn

from hookkit._backward import Kind
from hookkit._calls import paths
from hookkit._calls.block import Block, inside
from hookkit._calls.paths import Path
from hookkit._errors import UsageError, warn
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._torch.engine import backward_pass_id
from hookkit._tree.walk import Leaves, leaves_under, outline_of
from hookkit._types import AnyHook, Args, Kwargs
from hookkit.tools._records import At, Record, Selection
from hookkit.tools._select import Modules, Where, one_name_each, select_every_name
from hookkit.tools._stores import Reduce, Store, detached

if TYPE_CHECKING:
    from hookkit._inside.requests import Request

Paths = str | Sequence[str]
T = TypeVar("T")


class Plan(NamedTuple):
    """The paths of one module, by where they are found."""

    inputs: tuple[Path, ...]
    outputs: tuple[Path, ...]
    inside: tuple[Path, ...]


def _plan_for(at: At) -> Plan:
    texts: Any = at if isinstance(at, list) and at else [at]
    parsed = [*dict.fromkeys(map(paths.parse, texts))]
    inputs, outputs = (
        tuple(path for path in parsed if path.side == side and not path.point)
        for side in ("input", "output")
    )
    return Plan(inputs, outputs, tuple(path for path in parsed if path.point))


def resolve(
    model: nn.Module, where: Sequence[Where], at: Paths | Mapping[Any, Paths], *, grads: bool
) -> tuple[Modules, Selection, dict[str, Plan]]:
    """The modules and paths that a user's `where` and `at` stand for."""
    if isinstance(at, Mapping) and (where or not at):
        raise UsageError(
            "A mapping in at= chooses the modules, so it needs at least one item and no other "
            "selection, as in capture(model, at={'h.3': 'output', '': 'input.input_ids'})."
        )
    choices = (
        [((one,), each) for one, each in at.items()] if isinstance(at, Mapping) else [(where, at)]
    )
    names: Modules = {}
    wanted: dict[nn.Module, At] = {}
    plans: dict[nn.Module, Plan] = {}
    for ones, given in choices:
        each: Any = list(given) if isinstance(given, list | tuple) else given
        plan, found = _plan_for(each), select_every_name(model, ones)
        names |= found
        again = {module: wanted[module] for module in wanted.keys() & found.values()}
        wanted |= dict.fromkeys(found.values(), each)
        plans |= dict.fromkeys(found.values(), plan)
        for module, earlier in again.items():
            if earlier != each:
                wanted[module] = [*dict.fromkeys(_as_list(earlier) + _as_list(each))]
                plans[module] = _plan_for(wanted[module])
    modules, others = names, {}
    if len(names) > len(wanted):
        modules = one_name_each(names)
        first = {module: name for name, module in modules.items()}
        others = {name: first[module] for name, module in names.items() if name not in modules}
    selection = Selection(_by_name(modules, wanted), others, grads)
    return modules, selection, _by_name(modules, plans)


def _by_name(modules: Modules, by_module: dict[nn.Module, T]) -> dict[str, T]:
    return dict(zip(modules, map(by_module.__getitem__, modules.values()), strict=True))


def _as_list(at: At) -> list[str]:
    return [at] if isinstance(at, str) else at


class Observed(Record):
    """A record, with what is needed only while its call or its backward pass is under way."""

    routes: Mapping[tuple[str, str], dict[str, list[str]]] = {}
    """By point and side: for each tensor's first path there, its paths in the record."""


class Observer(Block[Observed]):
    """Gives `store` the values at `plans`' paths, and with `grads` their gradients."""

    store: Store
    reads_all_inputs = False
    """Whether `on_inputs` is called also for a module with no path into its arguments."""

    def __init__(self, modules: Modules, plans: dict[str, Plan], *, grads: bool) -> None:
        super().__init__(modules)
        self.plans, self.grads = plans, grads
        self.can_be_traced = not any(plan.inside for plan in plans.values())
        self.needs_graph = grads
        """Whether values inside a forward must be part of the graph."""

    def reducer(self, record: Record, phase: Any) -> Reduce:
        """What to keep of each tensor."""
        return detached

    def with_graph(self, name: str, path: Path, root: Any, value: Any) -> Any:
        """`root`, perhaps with a graph started at the `value` that it has at a path."""
        return root

    def gradient_target(self, call: Observed) -> Callable[[], Observed | None]:
        """How a grad hook finds the call again. The graph holds the result."""
        return lambda: call

    def install(self, name: str, module: nn.Module) -> None:
        inputs, outputs, inner = self.plans[name]
        self.follow_calls(name, module, reads_inputs=bool(inputs) or self.reads_all_inputs)
        if self.grads and inputs:
            self.follow_gradients(name, module, "input")
        if self.grads and outputs:
            self.follow_gradients(name, module, "output")
        if inner:
            self.follow_inside(name, module)

    def is_recomputation(self) -> bool:
        return self.thread.replay is not None or backward_pass_id() != -1

    def on_inputs(
        self, name: str, call: Observed, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        for path in self.plans[name].inputs:
            named, within = paths.arguments_at(forward_parameters(module), args, kwargs, path.text)
            self.take(call, path, named, within)

    def on_output(self, name: str, call: Observed, output: Any) -> Any:
        for path in self.plans[name].outputs:
            self.take(call, path, output, path.text)

    def take(self, call: Observed, path: Path, root: Any, within: str) -> None:
        """`root` is the whole input or output, and the value lies at `within`."""
        value = (
            root if within == "output" else paths.value_at(root, within, call.module, path.point)
        )
        is_new = not self.needs_graph or not self.is_recomputation()
        if is_new:
            self.store.put(call, path.text, value, self.reducer(call, "forward"))
        if self.grads:
            found: Leaves = []
            outline = outline_of(value, path.text, found)
            self._route_gradients(call, path, root, found)
            if is_new:
                self.store.put_shape(call, path.text, outline, [leaf for leaf, _ in found])

    def _route_gradients(self, call: Observed, path: Path, root: Any, found: Leaves) -> None:
        """A grad hook runs once for each tensor, with its first path, which may not be ours."""
        first: dict[int, str] = {}
        owners: dict[str, set[int]] = {}
        for leaf, tensor in leaves_under(path.side, root):
            first.setdefault(id(tensor), leaf)
            owners.setdefault(leaf, set()).add(id(tensor))
        routes = call.routes.get((path.point, path.side), {})
        call.routes = {**call.routes, (path.point, path.side): routes}
        alike = {key for keys in owners.values() if len(keys) > 1 for key in keys}
        for leaf, tensor in found:
            if id(tensor) in alike:
                warn(
                    f"{self.tool}: two tensors of {module_label(call.module)!r} have keys that "
                    f"print alike, as {leaf!r}, so their gradients are left out. Rename one of the "
                    "keys."
                )
                alike.difference_update(owners.get(leaf, ()))
                first.update(dict.fromkeys(owners.get(leaf, ()), ""))
            elif leaf not in routes.setdefault(source := first.get(id(tensor), ""), []):
                routes[source].append(leaf)

    def gradient_hook(self, name: str, call: Observed, kind: Kind) -> AnyHook:
        return partial(self._on_gradient, self.gradient_target(call), "", kind)

    def _on_gradient(
        self,
        target: Callable[[], Observed | None],
        point: str,
        side: str,
        _: object,
        path: str,
        grad: Tensor,
    ) -> None:
        if (call := target()) is not None:
            for leaf in call.routes.get((point, side), {}).get(path, ()):
                reduce = self.reducer(call, "backward")
                self.store.put_grad(call, leaf, grad, reduce, backward_pass_id())

    def requests(self, name: str, call: Observed) -> Sequence[Request]:
        found, target, hooked = [], self.gradient_target(call), set()
        for path in self.plans[name].inside:
            hook = None
            if self.grads and (path.point, path.side) not in hooked:
                hooked.add((path.point, path.side))
                hook = partial(self._on_gradient, target, path.point, path.side, None)
            visit = partial(self._visit, name, target, path)
            found.append(
                inside().Request(
                    path.point, path.side, "graph" if self.needs_graph else "watch", visit, hook
                )
            )
        return found

    def _visit(
        self, name: str, target: Callable[[], Observed | None], path: Path, root: Any, locate: Any
    ) -> Any:
        if not self.needs_graph and self.is_recomputation():
            return root
        shown, within = locate(root, path.within)
        if (call := target()) is not None:
            self.take(call, path, shown, within)
        if not self.grads:
            return root
        return self.with_graph(name, path, root, paths.value_at(shown, within, name, path.point))
