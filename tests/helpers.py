import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

import hookkit as hk
from hookkit._torch import versions

ROOT = Path(__file__).parent.parent


def leaf(*values):
    return torch.tensor(values or (1.0, 2.0), requires_grad=True)


def settle():
    """A device's thread lets go of a backward pass a moment after the caller has gone on."""
    (2 * leaf()).sum().backward()


def total(tree):
    return sum(tensor.sum() for _, tensor in hk.leaves(tree) if tensor.is_floating_point())


def listed(tree):
    """`tree` with lists of numbers for tensors, to compare with `==`."""
    return hk.map_leaves(torch.Tensor.tolist, tree)


def times_ten(module, grad_args, grad_kwargs, grad_output):
    return hk.map_leaves(lambda grad: grad * 10, (grad_args, grad_kwargs))


def grad_times_ten(module, path, grad):
    return grad * 10


class Log(list):
    """Hooks that note what they see."""

    def backward(self, module, grad_args, grad_kwargs, grad_output):
        self.append(listed((grad_args, grad_kwargs, grad_output)))

    def grad(self, module, path, grad):
        self.append((path, grad.tolist()))


class State:
    """An iterable whose constructor does not take what it yields."""

    def __init__(self, parts, *, scale):
        self.parts = list(parts)
        self.scale = scale

    def __iter__(self):
        return iter(self.parts)


@dataclass
class Out:
    y: torch.Tensor
    note: str = "note"


def run_python(*arguments, cwd=ROOT, python=sys.executable):
    """Run Python in a new process, and give what it printed."""
    env = os.environ | {"PYTHONPATH": str(ROOT)} if python == sys.executable else None
    command = [str(part) for part in (python, *arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def require_model(name):
    """Skip if the hub is out of reach. Any answer from it, even a refusal, lets the test run."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except hub.errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, hub.errors.HfHubHTTPError):
            pytest.skip(f"the Hugging Face hub cannot be reached, and {name} is not cached")
        raise
    return name


def tiny_gpt2(cls=None, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0, **options
    )
    return (cls or transformers.GPT2LMHeadModel)(config).eval()


def tiny_llama(**options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=50,
        **options,
    )
    return transformers.LlamaForCausalLM(config).eval()


def state_of(module):
    """All that hooks could change about a module, to compare with `==`."""
    tables = {k: (dict(v), dict(vars(v))) for k, v in vars(module).items() if k.endswith("hooks")}
    return type(module), {k: repr(v) for k, v in vars(module).items()}, tables


def torchscript():
    """`torch.jit`, which later versions of torch have emptied."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def needs_torch_2_13(reason):
    return pytest.mark.skipif(versions.RUNNING < (2, 13), reason=reason)


def tiny_t5():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=3)
    return transformers.T5EncoderModel(config).eval()


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def python_calls(job):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    gc.collect()  # or the callbacks of what earlier tests left would count
    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(None)
    return count
