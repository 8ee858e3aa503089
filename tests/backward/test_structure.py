"""Backward and grad hooks reach every leaf, in the structure that it came in."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import hookkit as hk
from tests.helpers import Log, Out, State, grad_times_ten, leaf, listed, times_ten, total


def tensordict_of(y):
    return pytest.importorskip("tensordict").TensorDict({"a": {"b": y}}, batch_size=[2])


WRAPPERS = {
    "dict": lambda y: {"a": y},
    "list": lambda y: [y],
    "nested tuple": lambda y: ((y,), 1),
    "dataclass": Out,
    "iterable": lambda y: State([y], scale=7),
    "TensorDict": tensordict_of,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("kind", ["backward", "grad"])
def test_structured_output(make, wrap, kind):
    module, x = make(lambda x: wrap(3 * x)), leaf()
    getattr(make, kind)(module, times_ten if kind == "backward" else grad_times_ten)
    output = module(x)
    total(output).backward()
    assert x.grad.tolist() == [30, 30]
    assert type(output) is type(wrap(x))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_gradients_come_in_the_forward_containers(make, wrap):
    module, seen = make(lambda box: wrap(3 * hk.leaves(box)[0][1])), []

    def hook(module, grad_args, grad_kwargs, grad_output):
        seen.extend([grad_kwargs["box"], grad_output])
        return times_ten(module, grad_args, grad_kwargs, grad_output)

    make.backward(module, hook)
    x = leaf()
    total(module(box=wrap(x))).backward()
    assert [type(each) for each in seen] == [type(wrap(x))] * 2
    assert [hk.leaves(each)[0][1].tolist() for each in seen] == [[3, 3], [1, 1]]
    assert x.grad.tolist() == [30, 30]


def test_other_values_pass_through_and_have_no_gradient(make):
    module, log = make(lambda x, n, flag: {"a": n * x, "b": 4}), Log()
    make.backward(module, log.backward)
    output = module(leaf(), 3, flag=torch.ones(1))
    output["a"].sum().backward()
    assert output["b"] == 4
    assert log == [(([3, 3], None), {"flag": None}, {"a": [1, 1], "b": None})]


def test_iterable_keeps_its_other_state(make):
    module, seen = make(lambda x: State([x, 3 * x], scale=7)), []
    make.backward(module, lambda m, a, k, grad_output: seen.append(grad_output))
    output = module(leaf())
    total(output).backward()
    assert output.scale == seen[0].scale == 7
    assert listed(seen[0].parts) == [[1, 1], [1, 1]]


def test_one_tensor_at_several_leaves(make):
    def forward(x):
        return [x, (x.sin(), x.cos(), [x + 1]), x, {"a": x, "b": [x.sin()]}]

    module, x, paths = make(forward), leaf(), []
    make.grad(module, lambda m, path, grad: paths.append(path) or grad * 10)
    output = module(x)
    total(output).backward()
    assert listed(output) == listed(forward(x))
    assert output[0] is output[2] is output[3]["a"]
    assert sorted(paths) == [f"output.{p}" for p in ("0", "1.0", "1.1", "1.2.0", "3.b.0")]
    torch.testing.assert_close(x.grad, 10 * (3 + 10 * (1 + 2 * x.cos() - x.sin())).detach())


@pytest.mark.parametrize(
    ("forward", "cls"),
    [
        (lambda x: pack_sequence([3 * x, 3 * x[:1]]), PackedSequence),
        (lambda x: torch.max(x, 0), torch.return_types.max),
    ],
)
def test_torch_containers(make, forward, cls):
    module, seen, x = make(forward), [], leaf()
    make.backward(module, lambda m, a, k, grad_output: seen.append((a[0], grad_output)))
    output = module(x)
    output[0].sum().backward()
    [(grad_x, grad_output)] = seen
    assert type(output) is type(grad_output) is cls
    assert grad_output[1] is (output.batch_sizes if cls is PackedSequence else None)
    assert torch.equal(grad_x, torch.autograd.grad(forward(x)[0].sum(), x)[0])


@pytest.mark.parametrize("by_keyword", [False, True])
def test_keyword_arguments_are_like_positional_ones(make, by_keyword):
    module, a, b, log = make(lambda a, b: 3 * a + 2 * b), leaf(), leaf(), Log()
    make.backward(module, times_ten)
    make.grad(module, log.grad, inputs=True)
    (module(a, b=b) if by_keyword else module(a, b)).sum().backward()
    assert listed([a.grad, b.grad]) == [[30, 30], [20, 20]]
    assert log == [("input.a", [30, 30]), ("input.b", [20, 20])]


def test_unnamed_arguments_go_by_index(make):
    module, log = make(lambda a, *rest: a + 2 * rest[0]["k"]), Log()
    make.grad(module, log.grad, inputs=True)
    module(leaf(), {"k": leaf()}).sum().backward()
    assert sorted(log) == [("input.1.k", [2, 2]), ("input.a", [1, 1])]


def test_same_argument_twice_stays_one_object(make):
    module, x, log = make(lambda a, b: 3 * a + b if a is b else None), leaf(), Log()
    make.backward(module, log.backward)
    make.backward(module, lambda m, grad_input, grad_output: (None, grad_input[1] * 10))
    module(x, x).sum().backward()
    assert log == [(([4, 4], [4, 4]), {}, [1, 1])]
    assert x.grad.tolist() == [40, 40]


def test_conflicting_edits_of_one_tensor(make):
    module, x = make(lambda a, b: a + b), leaf()
    make.backward(module, lambda m, grads, _: (grads[0] * 2, grads[1] * 3))
    with pytest.raises(hk.HookError, match=r"Net.*'input\.b'.*conflicts"):
        module(x, x).sum().backward()


def test_what_forward_does_to_its_containers_reaches_the_caller(make):
    def forward(items, table, state):
        items.append("new")
        items.append(items[0])
        table["inner"]["y"] = 3 * table["inner"].pop("x")
        state.parts.append(1)
        state.scale = 8
        return items[0] * 2

    module, x = make(forward), leaf()
    make.backward(module, times_ten)
    inner = {"x": x}
    items, table, state = [x], {"inner": inner}, State([x], scale=7)
    parts = state.parts
    module(items, table, state).sum().backward()
    assert items[0] is items[2] is state.parts[0] is x
    assert (items[1], list(inner), table["inner"] is inner) == ("new", ["y"], True)
    assert (state.scale, len(parts), state.parts is parts) == (8, 2, True)
    assert x.grad.tolist() == [20, 20]


@pytest.mark.parametrize("trouble", ["raises", "removes the hook"])
def test_changes_to_a_list_survive_an_interrupted_call(make, trouble):
    def forward(items):
        items.append(1)
        return 1 / 0 if trouble == "raises" else handle.remove()

    module, items = make(forward), [leaf()]
    handle = make.backward(module, times_ten)
    try:
        module(items)
    except ZeroDivisionError:
        assert trouble == "raises"
    assert len(items) == 2


@pytest.mark.parametrize("kind", ["backward", "grad"])
def test_hidden_tensors_warn_once(make, kind):
    module = make(lambda x: SimpleNamespace(y=3 * x))
    getattr(make, kind)(module, lambda a, b, c: None)
    with pytest.warns(hk.HookWarning, match="Net find no tensor in its output.*register_container"):
        module(leaf())
    module(leaf())


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda m, gi, go: gi[0], r"a Tensor\. Return None, or a tuple"),
        (lambda m, a, k, o: a[0], r"the pair \(grad_args, grad_kwargs\)"),
        (lambda m, gi, go: gi[:1], r"'grad_args'.*must have \[0, 1\]"),
        (lambda m, gi, go: (gi[0][:1], None), r"'input\.x'.*shape \(1,\).*must have shape \(2,\)"),
        (lambda m, gi, go: (gi[0].double(), None), r"'input\.x'.*float64"),
        (lambda m, gi, go: (0, None), r"'input\.x'.*a int"),
        (lambda m, gi, go: (None, gi[0]), r"'input\.n'.*no tensor"),
        (lambda m, a, k, o: (a, {}), r"'grad_kwargs'.*must have \['extra'\]"),
        (lambda m, a, k, o: (a, {"extra": a[0]}), r"'input\.extra'.*Keep the structure"),
        (lambda m, a, k, o: (a, {"extra": [a[0]]}), r"'input\.extra\.0'.*no gradient flows"),
    ],
)
def test_bad_results_name_the_leaf(make, hook, message):
    module, x = make(lambda x, n, extra: n * x), leaf()
    with make.backward(module, hook), pytest.raises(hk.HookError, match=f"on Net .*{message}"):
        module(x, 3, extra=[torch.ones(2)]).sum().backward()
    module(x, 3, extra=None).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("result", [0, torch.ones(3), torch.ones(2, dtype=torch.float64)])
def test_bad_result_of_a_grad_hook(make, result):
    module = make(lambda x: {"y": 3 * x})
    make.grad(module, lambda m, path, grad: result)
    with pytest.raises(hk.HookError, match=r"on Net returned, for 'output\.y'"):
        total(module(leaf())).backward()


def test_a_dict_edited_in_place_and_returned(make):
    def hook(module, grad_args, grad_kwargs, grad_output):
        grad_kwargs["x"] = grad_kwargs["x"] * 10
        return grad_args, grad_kwargs

    module, x = make(), leaf()
    make.backward(module, hook)
    module(x=x).sum().backward()
    assert x.grad.tolist() == [30, 30]
