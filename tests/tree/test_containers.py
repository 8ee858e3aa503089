"""The container walker."""

import dataclasses
import itertools
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader

import hookkit as hk
from tests.helpers import State

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    rest: object


@dataclasses.dataclass
class Counted:
    items: object

    def __post_init__(self):
        self.stamp = object()


class Labelled(dict):
    def __init__(self, label, items):
        super().__init__(items)
        self.label = label


class Row(tuple):
    def __new__(cls, label, items):
        row = super().__new__(cls, items)
        row.label = label
        return row


class ReadOnly(Mapping):
    def __init__(self, items):
        self._items, self.label = dict(items), 7

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class AttrDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


def keyed(children):
    return {f"k{9 - n}": child for n, child in enumerate(children)}


PYTREE_MAKERS = [tuple, list, keyed, lambda c: OrderedDict(keyed(c)), lambda c: Point(c, 7)]
MAKERS = [
    *PYTREE_MAKERS,
    lambda c: deque(c, maxlen=9),
    lambda c: defaultdict(list, keyed(c)),
    lambda c: Frozen(c[:1], c[1:]),
    Counted,
    lambda c: Labelled(7, keyed(c)),
    lambda c: Row(7, c),
    lambda c: ReadOnly(keyed(c)),
    lambda c: AttrDict(keyed(c)),
    lambda c: UserDict(keyed(c)),
    UserList,
    lambda c: ChainMap(keyed(c), {"z": 7}),
    lambda c: MappingProxyType(keyed(c)),
    lambda c: State(c, scale=7),
]


def trees(makers):
    atoms = st.sampled_from([None, 7, "text"]) | st.integers(1, 9).map(torch.tensor)
    return st.recursive(
        atoms,
        lambda inner: st.builds(
            lambda f, c: f(c), st.sampled_from(makers), st.lists(inner, max_size=3)
        ),
        max_leaves=8,
    )


def describe(value, sign):
    """Type, order, contents and other state, by each class's own public means."""
    if isinstance(value, torch.Tensor):
        return "tensor", sign * value.item()
    if isinstance(value, Mapping):
        children = [(key, describe(child, sign)) for key, child in value.items()]
    elif isinstance(value, Sequence | State) and not isinstance(value, str):
        children = [describe(child, sign) for child in value]
    elif dataclasses.is_dataclass(value):
        children = [describe(getattr(value, f.name), sign) for f in dataclasses.fields(value)]
    else:
        return value
    names = "label", "scale", "stamp", "maxlen", "default_factory"
    return type(value), children, [getattr(value, name, None) for name in names]


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(trees(MAKERS))
def test_round_trips_keep_type_order_and_state(tree):
    before, expected = describe(tree, 1), describe(tree, -1)
    negated = hk.map_leaves(torch.neg, tree)
    assert describe(negated, 1) == expected
    assert describe(hk.map_leaves(torch.neg, negated), 1) == describe(tree, 1) == before
    assert hk.map_leaves(lambda tensor: tensor, tree) is tree
    assert len(hk.leaves(tree)) == repr(before).count("'tensor'")


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(trees(PYTREE_MAKERS))
def test_leaves_agree_with_pytree(tree):
    expected = [each for each in _pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]
    assert [id(tensor) for _, tensor in hk.leaves(tree)] == list(map(id, expected))


def paths(tree):
    return [path for path, _ in hk.leaves(tree)]


def test_paths():
    t = torch.ones(2)
    tree = {"a": [1, Point(t, Frozen(t, {3: t}))], "max": t.max(0), "state": State([t], scale=7)}
    assert paths(tree) == [
        *("a.1.x", "a.1.y.first", "a.1.y.rest.3", "max.values", "max.indices", "state.0"),
    ]
    assert paths(t) == [""]


def test_unchanged_containers_are_not_rebuilt():
    tree = [[1], [torch.ones(1)]]
    assert hk.map_leaves(torch.neg, tree)[0] is tree[0]


class Pair:
    def __init__(self, h, c):
        self.h, self.c = h, c

    def __iter__(self):
        return iter((self.h, self.c))


def test_one_tensor_stored_twice_can_be_told_apart():
    t, numbers = torch.zeros(()), itertools.count(1)
    new = hk.map_leaves(lambda tensor: tensor + next(numbers), [Pair(t, t), State([t, t], scale=t)])
    assert [tensor.item() for part in new for tensor in part] == [1, 2, 3, 4]


class Computes(Pair):
    def __iter__(self):
        return iter([self.h + 1])


class Endless(Pair):
    def __iter__(self):
        return itertools.repeat(self.h)


class Stream(Pair):
    def __iter__(self):
        return self.c


def test_everything_else_passes_through():
    t = torch.ones(1)
    iterator, random_state = iter([t]), torch.get_rng_state()
    others = [
        *(torch.Size([1]), "text", range(10**12), nn.ParameterList([t]), SimpleNamespace(t=t)),
        *(
            iterator,
            Computes(t, t),
            Endless(t, t),
            Stream(t, iterator),
            DataLoader([t], shuffle=True),
        ),
    ]
    assert hk.map_leaves(torch.neg, others) is others
    assert next(iterator) is t
    assert torch.equal(torch.get_rng_state(), random_state)


def test_transformers_containers():
    transformers = pytest.importorskip("transformers")
    t, cache = torch.ones(1, 1, 1, 1), transformers.DynamicCache()
    cache.update(t, t, 0)
    output = transformers.modeling_outputs.CausalLMOutputWithPast(logits=t, past_key_values=cache)
    output["added"] = t
    new = hk.map_leaves(torch.neg, output)
    assert paths(output) == ["logits", "added"]
    assert new.logits is new["logits"] is new[0]
    assert (new.logits, new.added, new.loss, output.logits) == (-1, -1, None, 1)
    assert new.past_key_values is cache


def test_tensordict():
    tensordict = pytest.importorskip("tensordict")
    tree = tensordict.TensorDict(
        {"a": {"b": torch.ones(2)}, "note": "text"}, batch_size=[2]
    ).lock_()
    new = hk.map_leaves(torch.neg, tree)
    assert paths(tree) == ["a.b"]
    assert (new["a", "b"].tolist(), new["note"], new.batch_size) == ([-1, -1], "text", (2,))
    assert tree["a", "b"].tolist() == [1, 1]
    assert new[0]["a", "b"] == -1


@pytest.mark.parametrize("register", [hk.register_container, _pytree.register_pytree_node])
def test_registered_classes(register):
    class Box(SimpleNamespace):
        pass

    register(Box, lambda box: ([box.t], box.n), lambda children, n: Box(t=children[0], n=n))
    new = hk.map_leaves(torch.neg, Box(t=torch.ones(1), n=3))
    assert (paths(new), new.t, new.n) == (["0"], -1, 3)


def test_bad_registrations():
    class Box:
        pass

    with pytest.raises(hk.HookError, match="container class"):
        hk.register_container(Box(), list, list)
    with pytest.raises(hk.HookError, match="two functions"):
        hk.register_container(Box, list, None)
    hk.register_container(Box, lambda box: [torch.ones(2)], list)
    with pytest.raises(hk.HookError, match=r"of Box must return \(children, context\)"):
        hk.leaves(Box())


@pytest.mark.parametrize("walk", [hk.leaves, lambda tree: hk.map_leaves(torch.neg, tree)])
def test_cycles_and_depth(walk):
    cyclic = {"a": []}
    cyclic["a"] += [cyclic, cyclic]
    with pytest.raises(hk.HookError, match=r"'a\.0' contains itself"):
        walk(cyclic)
    deep = torch.ones(1)
    for _ in range(200):
        deep = Counted(deep)
    walk(deep)
    with pytest.raises(hk.HookError, match="nested over 200 deep"):
        walk([deep])


def test_a_subclass_of_set_may_be_a_container():
    class Registered(set):
        pass

    class Ordered(set):
        def __init__(self, items):
            super().__init__(items)
            self.order = list(items)

        def __iter__(self):
            return iter(self.order)

    _pytree.register_pytree_node(Registered, lambda s: ([*s], None), lambda c, _: Registered(c))
    x = torch.ones(1)
    assert hk.leaves(Registered([x])) == hk.leaves(Ordered([x])) == [("0", x)]
    assert hk.leaves({x}) == []
