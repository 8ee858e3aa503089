"""Where `register_full_backward_hook` works, a short-form hook gets what it gets."""

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import leaf, listed, require_model, times_ten


class Fork(nn.Module):
    def forward(self, a, b, n):
        h = a * b
        return h, n * h.sin(), None


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Identity())
        self.fork, self.norm = Fork(), nn.LayerNorm(4)

    def forward(self, x):
        a, b, _ = self.fork(self.left(x), self.right(x), 3)
        return self.norm(a + self.left(b)) + x


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 2)),
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Flatten()),
    "branches": Branches,
}


def first_order(y, x):
    y.square().sum().backward()


def penalty(y, x):
    torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum().backward()


def penalty_and_loss(y, x):
    torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum().backward()


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("passes", [first_order, penalty, penalty_and_loss])
@pytest.mark.parametrize("edit", [False, True])
def test_same_values_in_the_same_order(build, passes, edit):
    def run(register):
        torch.manual_seed(0)
        model, seen = build().double(), []
        x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
        for name, module in model.named_modules():

            def hook(module, grad_input, grad_output, name=name):
                if any(grad is not None and grad.any() for grad in grad_output):
                    seen.append((name, grad_input, grad_output))  # torch makes zeros of None
                return hk.map_leaves(lambda grad: 2 * grad, grad_input) if edit else None

            register(module, hook)
        passes(model(x), x)
        return [row[0] for row in seen], [row[1:] for row in seen], x.grad

    ours, theirs = run(hk.register_backward_hook), run(nn.Module.register_full_backward_hook)
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1:], theirs[1:])


def test_both_kinds_on_one_module(make):
    module, x, seen = make(), leaf(), []
    module.register_full_backward_pre_hook(lambda m, go: (2 * go[0],))
    module.register_full_backward_hook(lambda m, gi, go: seen.append(listed((gi, go))))
    make.backward(module, times_ten)
    module(x).sum().backward()
    assert seen == [(([6, 6],), ([2, 2],))]
    assert x.grad.tolist() == [60, 60]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "distilbert/distilgpt2"])
def test_a_hook_on_every_module_of_a_real_model(name):
    transformers = pytest.importorskip("transformers")
    if "resnet" in name:
        model = transformers.AutoModelForImageClassification.from_pretrained(require_model(name))
        inputs = {"pixel_values": torch.randn(1, 3, 64, 64)}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(require_model(name))
        inputs = {"input_ids": torch.arange(100, 106)[None]}

    def run():
        logits = model(**inputs).logits
        return logits, torch.autograd.grad(logits.logsumexp(-1).sum(), [*model.parameters()])

    def note_output(module, args, output):
        """Before a later write can change what the tensor's hook would see."""
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output = output.clone()
            output.register_hook(lambda grad: expected.setdefault(module, []).append(grad))
        called.append(module)
        return output

    called, hooked, expected, seen = [], [], {}, {}
    handles = [module.register_forward_hook(note_output) for module in model.modules()]
    logits, grads = run()
    for handle, module in zip(handles, model.modules(), strict=True):
        handle.remove()
        hk.register_backward_hook(
            module, lambda m, a, k, o: hooked.append(m) or seen.setdefault(m, []).append(o)
        )
    hooked_logits, hooked_grads = run()
    assert torch.equal(hooked_logits, logits)
    assert len(expected) > len(called) / 2
    pairs = [pair for m in expected for pair in zip(seen[m], expected[m], strict=True)]
    for ours, theirs in (*zip(hooked_grads, grads, strict=True), *pairs):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert sorted(map(id, hooked)) == sorted(map(id, called))
