"""Copying a container of any class with new children, without running its constructor.

A constructor may take other arguments than the container's children, or have side effects. So the
container's raw state is copied instead. A blueprint is that state with a hole wherever a child is
stored:

    State(parts=[a, b], scale=7)    ->    State with {"parts": [hole 0, hole 1], "scale": 7}
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hookkit._torch.dynamo import always_eager
from hookkit._tree import state
from hookkit._tree.state import ATOMS

Builder = Callable[[Sequence[Any]], Any]
"""Makes a container from its children. It holds neither the old container nor its children."""

_STORES = (list, tuple, deque, Mapping)
_STORE_DEPTH = 3  # a ChainMap keeps its values in dicts, in a list, in an attribute


class _Hole(NamedTuple):
    position: int


class _Blueprint(NamedTuple):
    make: Callable[[state.Pairs, state.Pairs], Any]
    items: state.Pairs
    attributes: state.Pairs

    @always_eager
    def build(self, children: Sequence[Any]) -> Any:
        return self.make(_fill(self.items, children), _fill(self.attributes, children))


def _fill(parts: state.Pairs, children: Sequence[Any]) -> state.Pairs:
    def filled(part: Any) -> Any:
        if type(part) is _Hole:
            return children[part.position]
        return part.build(children) if type(part) is _Blueprint else part

    return [(key, filled(part)) for key, part in parts]


@always_eager
def builder_from_state(
    container: object, keys: Sequence[Any], children: Sequence[Any], *, drop_graphs: bool
) -> Builder | None:
    """A builder for `container`, or `None` if its children are not stored in it.

    With `drop_graphs`, other state that would keep an autograd graph alive becomes `None`.
    """
    survey = _Survey(keys, children, drop_graphs)
    blueprint = survey.draw(container, _STORE_DEPTH)
    return blueprint.build if survey.found_all() else None


class _Survey:
    """Finds where in a container's state each of its children is stored, by identity.

    One object may be several children, as in `(x, x)`. Its places then get those positions in
    order.
    """

    def __init__(self, keys: Sequence[Any], children: Sequence[Any], drop_graphs: bool) -> None:
        self.children = children
        self.drop_graphs = drop_graphs
        self.by_key = {key: position for position, key in enumerate(keys)}
        self.found: set[int] = set()
        self.places: dict[int, deque[int]] = {}
        for position, child in enumerate(children):
            self.places.setdefault(id(child), deque()).append(position)

    def found_all(self) -> bool:
        """Whether each child has a hole. One that is a number or a string may do without."""
        return all(
            position in self.found or isinstance(child, ATOMS)
            for position, child in enumerate(self.children)
        )

    def draw(self, value: object, depth: int) -> _Blueprint:
        """The blueprint of `value`, looking `depth` levels into its lists and dicts."""
        items = [(key, self._part(key, item, depth)) for key, item in state.items_of(value)]
        attributes = state.attributes_of(value)
        # Lists and dicts are searched before plain numbers. With `parts=[7]` and `scale=7`, both
        # are one object, and it is the one in the list that is the child.
        ordered = sorted(attributes, key=lambda pair: isinstance(pair[1], ATOMS))
        parts = {name: self._part(name, attribute, depth) for name, attribute in ordered}
        return _Blueprint(state.factory_for(value), items, [(n, parts[n]) for n, _ in attributes])

    def _part(self, key: Any, value: Any, depth: int) -> Any:
        """What stands in a blueprint for one item or attribute: a hole, a blueprint or itself."""
        if id(value) not in self.places and isinstance(value, ATOMS):
            return value
        position = self._position(key, value)
        if position is not None:
            self.found.add(position)
            return _Hole(position)
        if self._stores_a_child(value, depth):
            return self.draw(value, depth - 1)
        if self.drop_graphs and any(t.grad_fn is not None for t in state.hidden_tensors(value)):
            return None
        return value

    def _position(self, key: Any, value: Any) -> int | None:
        """The position of the child that `value`, stored under `key`, is.

        `None` if it is no child.
        """
        position = self.by_key.get(key)
        if position is not None and self.children[position] is value:
            return position
        places = self.places.get(id(value))
        if places is None:
            return None
        while len(places) > 1 and places[0] in self.found:
            places.popleft()
        if isinstance(value, ATOMS) and (places[0] in self.found or self._is_keyed()):
            return None
        return places[0]

    def _is_keyed(self) -> bool:
        return 0 not in self.by_key

    def _stores_a_child(self, value: Any, depth: int) -> bool:
        if depth == 0 or not isinstance(value, _STORES):
            return False
        return any(
            (id(item) in self.places and not isinstance(item, ATOMS))
            or (not isinstance(item, Tensor) and self._stores_a_child(item, depth - 1))
            for _, item in (*state.items_of(value), *state.attributes_of(value))
        )
