"""deepcopy, pickle, torch.save and replicas."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.ecosystem.picklable import (
    EXPECTED,
    EXPECTED_WITH_SHORT_HOOKS,
    build,
    double,
    value_and_gradient,
)
from tests.helpers import ROOT, leaf, run_python, times_ten


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def version_1(_):
    return torch.load(ROOT / "tests/fixtures/hooked-v1.pt", weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded, version_1],
)
def test_copies_are_whole_and_independent(duplicate):
    model = build()
    twin = duplicate(model)
    assert value_and_gradient(twin) == EXPECTED
    twin[0].handle.remove()
    twin[1].handle.remove()
    twin[0].register_forward_hook(double)
    assert value_and_gradient(twin) == ((3 + 1) * 2 * 2, 3 * 5 * 2 * 2)
    assert value_and_gradient(model) == EXPECTED

    twin = duplicate(model)
    model[1].handle.remove()
    twin[1].register_forward_hook(lambda m, args, output: 1 * output)
    assert value_and_gradient(twin) == EXPECTED


def test_short_hooks_of_version_3():
    model = torch.load(ROOT / "tests/fixtures/hooked-v3.pt", weights_only=False)
    assert value_and_gradient(model) == EXPECTED_WITH_SHORT_HOOKS
    model[0].handle.remove()
    assert value_and_gradient(model) == (15**2, 3 * 2 * 15 * 3)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["hk", "torch.nn.Module"])
def test_a_new_hook_in_a_new_process_overwrites_nothing(tmp_path, library):
    imports = "import sys, torch, hookkit as hk; from tests.ecosystem.picklable import *\n"
    save = "m = build(); del m[0].handle, m[1].handle; torch.save(m, sys.argv[1])"
    load = f"""
m = torch.load(sys.argv[1], weights_only=False)
for part in m:
    for _ in range(6):
        {library}.register_forward_pre_hook(part, lambda m, args: None)
        {library}.register_forward_hook(part, lambda m, args, y: y + 1)
print(*value_and_gradient(m))
"""
    run_python("-c", imports + save, tmp_path / "model.pt")
    printed = run_python("-c", imports + load, tmp_path / "model.pt")
    assert tuple(map(float, printed.split())) == ((5 + 6) * 2 + 6, EXPECTED[1])


def test_replicas(make):
    module, seen = make(), []
    make.forward(module, lambda m, args, output: seen.append(m))
    make.backward(module, lambda m, gi, go: seen.append(m))
    first, second = (module._replicate_for_data_parallel() for _ in range(2))
    make.forward(first, double)
    make.backward(first, times_ten)
    results = [value_and_gradient(each) for each in (first, second, module)]
    assert results == [(6, 60), (3, 3), (3, 3)]
    assert seen == [first, first, second, second, module, module]


def test_a_hook_on_the_original_leaves_the_mixins_replicas_alone():
    module = type("Linear", (hk.HookMixin, nn.Identity), {})()
    replica = module._replicate_for_data_parallel()
    module.register_forward_hook(double)
    assert replica(leaf(1.0)) == 1
