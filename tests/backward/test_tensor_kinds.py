"""torch.func, forward-mode AD, and tensors other than plain dense ones."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vmap

import hookkit as hk
from tests.helpers import Log, grad_times_ten, leaf, times_ten


@pytest.fixture(params=["backward", "grad", "inputs"])
def attach(request, make):
    """Registers a hook of each kind, which multiplies by 10 or only counts its runs."""

    def attach(module, *, edit):
        runs = []

        def backward_hook(module, grad_args, grad_kwargs, grad_output):
            runs.append(1)
            return times_ten(module, grad_args, grad_kwargs, grad_output) if edit else None

        def grad_hook(module, path, grad):
            runs.append(1)
            return grad * 10 if edit else None

        if request.param == "backward":
            make.backward(module, backward_hook)
        else:
            make.grad(module, grad_hook, inputs=request.param == "inputs")
        return runs

    return attach


def vmap_then_backward(f, x):
    x = x.clone().requires_grad_()
    vmap(f)(x).sum().backward()
    return x.grad


TRANSFORMS = {
    "grad": lambda f, x: grad(lambda x: f(x).sum())(x),
    "vmap(grad)": lambda f, x: vmap(grad(lambda x: f(x).sum()))(x),
    "grad(vmap)": lambda f, x: grad(lambda x: vmap(f)(x).sum())(x),
    "jacrev": lambda f, x: jacrev(f)(x[0]).sum(0),
    "vmap then backward": vmap_then_backward,
}
FORWARDS = {
    "new": (lambda x: 3 * x, lambda m, x: m(x)),
    "passed through": (lambda x: x, lambda m, x: m(3 * x)),
    "written inside": (lambda x: x.mul_(3), lambda m, x: m(1 * x)),
    "written after": (lambda x: 1 * x, lambda m, x: m(x).mul_(3)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize(("forward", "use"), FORWARDS.values(), ids=FORWARDS)
def test_func_transforms(make, attach, transform, forward, use):
    module = make(forward)
    runs = attach(module, edit=True)
    assert transform(lambda x: use(module, x), torch.ones(4, 2)).unique().tolist() == [30]
    assert runs == [1]


def test_higher_order_transforms(make, attach):
    module, x = make(lambda x: x.pow(3)), torch.tensor(2.0)
    attach(module, edit=False)
    assert grad(grad(module))(x) == hessian(module)(x) == 12


def test_one_tensor_twice_under_vmap(make):
    module = make(lambda a, b: a + 2 * b)
    make.backward(module, times_ten)
    assert vmap(grad(lambda x: module(x, x)))(torch.ones(2)).tolist() == [30, 30]


def test_forward_mode(make, attach):
    module, x, tangent = make(torch.exp), leaf(), torch.tensor([1.0, 2.0])
    runs = attach(module, edit=False)
    assert torch.equal(jvp(module, (x,), (tangent,))[1], x.exp() * tangent)
    with forward_ad.dual_level():
        y, dy = forward_ad.unpack_dual(module(forward_ad.make_dual(x, tangent)))
        (y + dy.square()).sum().backward()
    torch.testing.assert_close(x.grad, x.exp() + 2 * (x.exp() * tangent).square())
    assert runs == [1]


def nested(layout):
    return lambda x: torch.nested.as_nested_tensor([x, x[:1]], layout=layout)


KINDS = {
    "coo": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "csr": (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
    "jagged": (nested(torch.jagged), lambda y: y.values()),
    "nested": (nested(torch.strided), lambda y: y.to_padded_tensor(0.0)),
    "complex": (lambda x: (x * (1 + 2j)).conj(), torch.abs),
    "channels last": (lambda x: x[None, :, :, None].to(memory_format=torch.channels_last), abs),
}


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
@pytest.mark.parametrize(("convert", "back"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("forward", [lambda x: x * 3, lambda x: x])
@pytest.mark.parametrize("edit", [False, True])
def test_kinds_of_tensor(make, attach, convert, back, forward, edit):
    module, x = make(forward), torch.rand(2, 2, requires_grad=True)
    plain = back(module(convert(x)))
    (expected,) = torch.autograd.grad(plain.sum(), x)
    runs = attach(module, edit=edit)
    y = back(module(convert(x)))
    if edit and convert is KINDS["nested"][0]:
        with pytest.raises(hk.HookError, match=r"torch\.jagged"):
            y.sum().backward()
        return
    y.sum().backward()
    assert torch.equal(y, plain)
    torch.testing.assert_close(x.grad, expected * (10 if edit else 1))
    assert runs == [1]


def test_sparse_gradients(make):
    table, log = make.like(nn.Embedding, 3, 1, sparse=True), Log()
    make.backward(table, log.backward)
    table(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse
    assert log == [((None,), {}, [[1]])]


def test_a_write_into_a_sparse_argument_reaches_the_caller(make):
    module = make(lambda x: x.mul_(2))
    make.backward(module, Log().backward)
    h = leaf().to_sparse()
    module(h)
    assert h.to_dense().tolist() == [2, 4]


def test_a_write_into_a_sparse_pass_through_is_refused(make):
    module = make(lambda x: x)
    make.grad(module, lambda m, path, grad: None)
    y = module(leaf().to_sparse()).mul_(2)
    with pytest.raises(hk.HookError, match="of Net stands for a tensor that has no views"):
        y.to_dense().sum().backward()


class Tagged(torch.Tensor):
    pass


def tagged(tensor):
    result = tensor.as_subclass(Tagged)
    result.tag = "kept"
    return result


@pytest.mark.parametrize("forward", [lambda x: tagged(3 * x), lambda x: x if x.tag else None])
def test_subclasses_keep_their_class_and_attributes(make, attach, forward):
    module, x = make(forward), leaf()
    (expected,) = torch.autograd.grad(module(tagged(x)).sum(), x)
    attach(module, edit=True)
    y = module(tagged(x))
    y.sum().backward()
    assert (type(y), y.tag) == (Tagged, "kept")
    assert x.grad.tolist() == (10 * expected).tolist()


def test_autocast(make, attach):
    module, x = make.like(nn.Linear, 4, 4), torch.randn(2, 3, 4, requires_grad=True)

    def run():
        with torch.autocast("cpu"):
            y = module(x).relu_()
        return y, *torch.autograd.grad(y.sum(), (x, module.weight))

    expected = run()
    runs = attach(module, edit=False)
    assert all(map(torch.equal, run(), expected))
    assert runs == [1]


def test_retained_gradients_and_tensor_hooks_still_work(make):
    module, kept, seen = make(), [], []
    make.forward(module, lambda m, args, y: y.retain_grad() or kept.append(y))
    make.backward(module, times_ten)
    hk.register_grad_hook(module, grad_times_ten)
    y = module(leaf())
    y.register_hook(lambda grad: seen.append(grad.tolist()))
    y.sum().backward()
    assert seen == [kept[0].grad.tolist()] == [[10, 10]]  # both come after the grad hook
