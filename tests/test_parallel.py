"""scatter, gather and DataParallel."""

import weakref

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import Out, State, listed, times_ten

CPUS = ["cpu"] * 3
X = torch.arange(5.0)


def from_transformers(name, **fields):
    transformers = pytest.importorskip("transformers")
    if name == "BatchEncoding":
        return transformers.BatchEncoding(fields)
    return transformers.modeling_outputs.CausalLMOutput(**fields)


TREES = {
    "tensor": lambda t: t,
    "nested": lambda t: [None, (t, [t + 1, "text"]), {"n": 3}],
    "dataclass": Out,
    "iterable": lambda t: State([t, -t], scale=7),
    "ModelOutput": lambda t: from_transformers("ModelOutput", logits=t),
    "BatchEncoding": lambda t: from_transformers("BatchEncoding", input_ids=t),
    "TensorDict": lambda t: pytest.importorskip("tensordict").TensorDict({"a": t}, [len(t)]),
}


def same(a, b):
    extras = [(type(x), getattr(x, "scale", 0), getattr(x, "batch_size", 0)) for x in (a, b)]
    return extras[0] == extras[1] and listed(hk.leaves(a)) == listed(hk.leaves(b))


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_uneven_round_trip(tree):
    pieces = hk.scatter(tree(X), CPUS)
    assert len(pieces) == 3
    assert all(map(same, pieces, [tree(X[:2]), tree(X[2:4]), tree(X[4:])]))
    assert same(hk.gather(pieces, "cpu"), tree(X))


def test_other_values_and_small_batches():
    thing, scalar = object(), torch.tensor(2.0)
    pieces = hk.scatter({"thing": thing, "scalar": scalar, "list": [], "x": X[:2]}, CPUS)
    assert listed(pieces) == [{"thing": thing, "scalar": 2, "list": [], "x": [n]} for n in (0, 1)]
    assert listed(hk.gather(pieces, -1)) == {
        "thing": thing,
        "scalar": [2, 2],
        "list": [],
        "x": [0, 1],
    }
    assert hk.scatter("text", CPUS) == ["text"] * 3
    assert listed(hk.scatter(X[:0], CPUS)) == [[]]


def test_another_dimension_and_device():
    pieces = hk.scatter(torch.ones(2, 6), ["cpu", "meta"], dim=-1)
    assert [(piece.device.type, piece.shape) for piece in pieces] == [
        ("cpu", (2, 3)),
        ("meta", (2, 3)),
    ]
    assert hk.gather(pieces, "meta", dim=-1).shape == (2, 6)


def test_mappings_match_by_key():
    assert listed(hk.gather([{"a": X[:1], "b": X[1:2]}, {"b": X[2:3], "a": X[3:4]}], "cpu")) == {
        "a": [0, 3],
        "b": [1, 2],
    }


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"a": X}, {"b": X}, r"Only some have 'top\.a'"),
        ([X], [X, X], r"Only some have 'top\.1'"),
        ([X, "a"], [X, "b"], r"'top\.1': it differs .*'a', 'b'"),
        (X, None, "'top': it differs .*Tensor, NoneType"),
        ([X], (X,), "list, tuple"),
        (X, X[None], r"'top': shapes \[\(5,\), \(1, 5\)\]"),
    ],
)
def test_gather_refuses(a, b, message):
    with pytest.raises(ValueError, match=message):
        hk.gather([{"top": a}, {"top": b}], "cpu")


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": X, "b": X[:4]}, {}, "'b' has size 4, but 'a' has size 5"),
        ({"a": pack_sequence([X])}, {}, "PackedSequence at 'a'"),
        ({"a": X}, {"dim": 1}, "'a' has no dimension 1"),
        (X, {"devices": []}, "at least one device"),
        (X, {"devices": "cpu"}, "list of at least one device"),
    ],
)
def test_scatter_refuses(tree, options, message):
    with pytest.raises(ValueError, match=message):
        hk.scatter(tree, **{"devices": CPUS} | options)


def test_gradients():
    def function(x, scale):
        pieces = hk.scatter({"x": x, "scale": scale}, CPUS)
        return hk.gather([Out(p["x"].mul_(2).sin() * p["scale"]) for p in pieces], "cpu").y

    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((5,), ())]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@pytest.mark.slow
def test_no_reference_cycles(no_gc):
    pieces = hk.scatter({"x": [X.clone()]}, CPUS)
    whole = hk.gather(pieces, "cpu")
    references = [weakref.ref(tree["x"][0]) for tree in (*pieces, whole)]
    del pieces, whole
    assert [reference() for reference in references] == [None] * 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, box, *, note):
        return Out(self.linear(box.y), note)


def test_data_parallel_splits_and_joins_on_the_cpu():
    net, box = Net(), Out(torch.randn(5, 2))
    model = hk.DataParallel(net, device_ids=[0] if torch.cuda.is_available() else None)
    inputs, kwargs = model.scatter((box,), {"note": "a"}, CPUS)
    net.cpu()
    outputs = [net(*args, **named) for args, named in zip(inputs, kwargs, strict=True)]
    joined = model.gather(outputs, "cpu")
    assert joined.note == "a"
    assert_close(joined.y, net.linear(box.y))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_data_parallel_on_gpus():
    devices = [0, 1] if torch.cuda.device_count() > 1 else [0, 0]
    net, x, seen = Net().cuda(), torch.randn(5, 2, requires_grad=True), []
    (expected,) = torch.autograd.grad(net.linear(x.cuda()).sum(), x)
    hk.register_forward_hook(net, lambda m, args, output: seen.append(m))
    hk.register_backward_hook(net, times_ten)
    output = hk.DataParallel(net, devices)(Out(x), note="a")
    output.y.sum().backward()
    assert (output.note, len(set(seen)), net in seen) == ("a", 2, False)
    assert_close(x.grad, 10 * expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_in_place_writes_and_captures_on_a_gpu():
    model = nn.Sequential(nn.Linear(3, 3), nn.Identity(), nn.ReLU(inplace=True))
    x = torch.randn(2, 4, 3)
    with hk.capture(model, "0", "1", grads=True) as expected:
        model(x).square().sum().backward()
    with hk.capture(model.cuda(), "0", "1", grads=True) as acts:
        model(x.cuda()).square().sum().backward()
    assert hk.compare(acts, expected, rtol=1e-2, atol=1e-3).first is None
