"""What an older torch cannot do is refused. A newer one is made to pass for it."""

import pytest
import torch
from torch import nn

import hookkit as hk
from hookkit._torch import versions
from tests.helpers import grad_times_ten, leaf

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


@pytest.fixture(autouse=True)
def _old_torch(monkeypatch):
    monkeypatch.setattr(versions, "RUNNING", min(versions.RUNNING, (2, 12)))
    yield
    torch.compiler.reset()


USES = {
    "forward": lambda m: hk.register_forward_hook(m, lambda m, args, output: 2 * output),
    "around": lambda m: hk.register_around_hook(m, lambda m, forward, x: 2 * forward(x)),
    "grad": lambda m: hk.register_grad_hook(m, grad_times_ten),
    "capture": hk.capture,
    "patch": lambda m: hk.patch(m, "", torch.zeros_like),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_hook_inside_compiled_code(make, use, is_late):
    class Net(make.base):
        def forward(self, x):
            return 3 * x

    module, x = Net(), leaf(1.0)
    model = torch.compile(lambda x: module(x) + 1, backend="eager", fullgraph=is_late)
    if is_late:
        assert model(x) == 4
    with pytest.raises(hk.HookError, match="inside torch.compile needs torch 2.13"), use(module):
        model(x)
    with use(module):  # uncompiled it works, though this process has compiled
        assert module(x).shape == (1,)
    assert model(x) == 4


def test_a_path_inside_multi_head_attention():
    attention, x = nn.MultiheadAttention(2, 1), torch.ones(1, 2)
    with pytest.raises(hk.HookError, match="MultiheadAttention needs torch 2.13"):
        with hk.capture(attention, at="attention.probs"):
            attention(x, x, x)
