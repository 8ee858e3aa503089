"""What an older torch cannot do is refused. A newer one is made to pass for it."""

from collections import namedtuple
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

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


@pytest.mark.parametrize("use", ["forward", "around", "patch"])
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("way", ["function", "method"])
def test_a_hook_on_a_compiled_root_runs_or_is_refused(make, use, is_late, way):
    class Net(make.base):
        def forward(self, x):
            return 3 * x

    model = module = Net()
    if way == "method":
        module.compile(backend="eager")
    else:
        model = torch.compile(module, backend="eager")
    if is_late:
        assert model(leaf(1.0)) == 3
    with suppress(versions.TooOldError), USES[use](module):
        assert model(leaf(1.0)) == (0 if use == "patch" else 6)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_not_refused(make):
    module, x = make(lambda x: flex_attention(x, x, x)), torch.randn(1, 2, 3, 16)
    probs = (x @ x.mT / 4).softmax(-1)
    with hk.capture(module, at="attention.probs") as acts:
        assert_close(module(x), probs @ x)
    assert_close(acts[""], probs)
    with hk.patch(module, "", lambda p: p.flip(-1), at="attention.probs"):
        assert_close(module(x), probs.flip(-1) @ x)


class Table(dict):
    pass


@pytest.mark.parametrize("cls", [Table, namedtuple("Named", "a")])
def test_map_leaves_inside_compiled_code_is_no_hook(cls):
    output = torch.compile(lambda v: hk.map_leaves(torch.neg, v), backend="eager")(cls(a=leaf()))
    assert type(output) is cls
    assert_close(hk.leaves(output)[0][1], -leaf())
