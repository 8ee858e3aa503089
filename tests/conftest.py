import gc
import os

import pytest
import torch
from torch import nn

import hookkit as hk
from hookkit._torch import versions
from tests.devices import backend

# The models are tiny, so more threads would only compete with those of the other workers. The
# variable reaches every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Set by `tests/devices/test_on_workers.py`, for the process that it starts.
DEVICE = os.environ.get("HOOKKIT_DEVICE")
if DEVICE:
    backend.load()
    torch.set_default_device(DEVICE)
else:
    collect_ignore = ["devices/test_threads.py", "devices/test_tools.py"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test of what an older torch cannot do ends at hookkit's refusal."""
    try:
        return (yield)
    except versions.TooOldError as error:
        if versions.RUNNING >= (2, 13):
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Maker:
    """Builds modules, and registers through methods (with the mixin) or functions (without)."""

    def __init__(self, mixin):
        self.mixin = mixin
        self.base = hk.HookableModule if mixin else nn.Module

    def __call__(self, forward=lambda x: 3 * x):
        return type("Net", (self.base,), {"forward": staticmethod(forward)})()

    def like(self, cls, *args, **kwargs):
        """An instance of one of torch's classes."""
        return (type(cls.__name__, (hk.HookMixin, cls), {}) if self.mixin else cls)(*args, **kwargs)

    def _register(self, name, module, hook, options):
        if self.mixin:
            return getattr(module, name)(hook, **options)
        return getattr(hk, name)(module, hook, **options)

    def pre(self, module, hook, **options):
        return self._register("register_forward_pre_hook", module, hook, options)

    def forward(self, module, hook, **options):
        return self._register("register_forward_hook", module, hook, options)

    def around(self, module, hook, **options):
        return self._register("register_around_hook", module, hook, options)

    def backward(self, module, hook, **options):
        return self._register("register_backward_hook", module, hook, options)

    def grad(self, module, hook, **options):
        return self._register("register_grad_hook", module, hook, options)


@pytest.fixture(params=[True, False], ids=["mixin", "plain"])
def make(request):
    return Maker(request.param)


@pytest.fixture
def no_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
