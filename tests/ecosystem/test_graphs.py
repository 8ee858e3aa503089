"""torch_geometric's containers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hookkit as hk
from tests.helpers import grad_times_ten, leaf, listed, times_ten

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
EDGES = torch.tensor([[0, 1], [1, 0]])


@pytest.fixture
def geometric():
    return pytest.importorskip("torch_geometric")


def hetero(geometric, x):
    graph = geometric.data.HeteroData()
    graph["paper"].x, graph["paper", "cites", "paper"].edge_index, graph.name = x, EDGES, "a"
    return graph


KINDS = {
    "Data": (lambda g, x: g.data.Data(x=x, edge_index=EDGES, name="a"), "x"),
    "Batch": (lambda g, x: g.data.Batch.from_data_list([g.data.Data(x=x, edge_index=EDGES)]), "x"),
    "HeteroData": (hetero, "paper.x"),
    "Batch of HeteroData": (lambda g, x: g.data.Batch.from_data_list([hetero(g, x)]), "paper.x"),
}
kinds = pytest.mark.parametrize(("build", "path"), KINDS.values(), ids=KINDS)


def nodes(graph):
    return graph.node_stores[0]


def changing(function):
    def forward(graph):
        nodes(graph).x = function(nodes(graph).x)
        nodes(graph).added = "by forward"
        return graph

    return forward


@kinds
def test_leaves_go_by_key(geometric, build, path):
    graph = build(geometric, leaf())
    assert listed(dict(hk.leaves(graph))[path]) == [1, 2]
    twice = hk.map_leaves(lambda t: 2 * t if t.is_floating_point() else t, graph)
    assert (type(twice), twice.num_nodes) == (type(graph), 2)
    assert listed([nodes(twice).x, nodes(graph).x]) == [[2, 4], [1, 2]]
    assert not hasattr(graph, "get_example") or listed(nodes(twice[0]).x) == [2, 4]


@kinds
def test_every_kind_of_hook(geometric, make, build, path):
    module, x, seen = make(changing(lambda x: 3 * x)), leaf(), []
    make.pre(module, lambda m, args, kwargs: seen.append(listed(nodes(args[0]).x)))
    make.around(module, lambda m, forward, graph: forward(graph))
    make.grad(module, lambda m, path, grad: seen.append(path))
    make.grad(module, grad_times_ten)
    make.grad(module, lambda m, path, grad: seen.append(path), inputs=True)
    make.backward(module, lambda m, a, k, o: seen.append(listed([nodes(a[0]).x, nodes(o).x])))
    make.backward(module, times_ten)
    graph = build(geometric, 1 * x)
    output = module(graph)
    nodes(output).x.sum().backward()
    assert seen == [[1, 2], f"output.{path}", f"input.graph.{path}", [[30, 30], [10, 10]]]
    assert listed([x.grad, nodes(graph).x, nodes(graph).added]) == [
        [300, 300],
        [3, 6],
        "by forward",
    ]


@kinds
def test_the_tools(geometric, make, build, path, tmp_path):
    model = nn.Sequential(
        make(changing(torch.neg)), make(changing(torch.log)), make(changing(torch.sin))
    )
    with pytest.raises(hk.NonFiniteError) as caught, hk.find_nans(model):
        model(build(geometric, leaf()))
    assert (caught.value.module, caught.value.path) == ("1", f"output.{path}")
    with (
        hk.patch(model, "0", torch.abs, at=f"output.{path}"),
        hk.capture(model, "0", grads=True) as acts,
    ):
        with hk.capture(model, "0", to=tmp_path / "acts"):
            nodes(model(build(geometric, torch.tensor([1.0, 2.0])))).x.sum().backward()
    x = nodes(acts["0"]).x
    assert_close(
        [x, nodes(acts.grads["0"]).x, hk.load(tmp_path / "acts")["0"][path]],
        [leaf(), x.log().cos() / x, x],
    )


def test_a_real_graph_network(geometric):
    conv, x = geometric.nn.GCNConv(1, 2), torch.ones(2, 1, requires_grad=True)
    (expected,) = torch.autograd.grad(conv(x, EDGES).sum(), x)
    with hk.find_nans(conv), hk.register_backward_hook(conv, times_ten):
        assert_close(torch.autograd.grad(conv(x, EDGES).sum(), x)[0], 10 * expected)
