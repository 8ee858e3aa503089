"""The package as a whole: its imports, its public names, and installing it."""

import ast
import doctest
import importlib
import inspect
import shutil
import subprocess
import sys
import sysconfig
import venv
from typing import get_origin

import pytest
import torch

import hookkit as hk
from tests.helpers import ROOT, run_python

SOURCES = sorted((ROOT / "hookkit").rglob("*.py"))
LAYERS = [
    *("__init__", "tools", "_calls", "_inside", "_parallel", "_module", "_listing", "_register"),
    "_pipeline",
    *(
        "_backward",
        "_adapters",
        "_handle",
        "_around",
        "_pausing",
        "_repeat_check",
        "_recomputation",
    ),
    *("_callers", "_exiting", "_tables"),
    *("_signature", "_tree", "_text", "_torch", "_types", "_errors"),
]
GRADIENT_LAYERS = [
    *("__init__", "values", "watch", "attach", "inplace", "collect", "call", "leaves", "hooks"),
    "nodes",
]


@pytest.mark.parametrize(
    ("package", "layers"), [("hookkit", LAYERS), ("hookkit._backward", GRADIENT_LAYERS)]
)
def test_imports_point_down(package, layers):
    folder, depth = ROOT / package.replace(".", "/"), package.count(".") + 1
    for path in folder.rglob("*.py"):
        layer = path.relative_to(folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(package):
                targets = node.module.split(".")[depth:][:1] or [name.name for name in node.names]
                for target in targets:
                    assert layers.index(target) >= layers.index(layer), f"{path} imports {target}"


def test_import_patches_nothing_and_loads_nothing_heavy():
    program = """
import sys, torch
torch.ones(1, requires_grad=True).backward()  # which loads more of torch
def state(): return [dict(vars(c)) for c in (torch.nn.Module, torch.Tensor)]
before, modules = state(), set(sys.modules)
import hookkit as hk
assert state() == before
layer = torch.nn.Linear(1, 1)
with hk.capture(layer, grads=True), hk.find_nans(layer):
    layer(torch.ones(1)).backward()
new = {name for name in set(sys.modules) - modules}
print(*{n for n in new if n.partition(".")[0] not in {"hookkit", *sys.stdlib_module_names}})
"""
    assert run_python("-c", program).split() == []


def test_names_that_are_loaded_on_first_use():
    assert set(hk.tools.__all__) < set(dir(hk))
    with pytest.raises(AttributeError, match="no attribute 'captur'"):
        hk.captur  # noqa: B018


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public_api():
    lines = []
    for name in sorted(hk.__all__):
        thing = getattr(hk, name)
        if inspect.isfunction(thing):
            lines.append(name + plain_signature(thing))
        elif inspect.isclass(thing) and get_origin(thing) is None:
            bases = [base.__name__ for base in thing.__bases__]
            lines.append(f"class {name}({', '.join(bases)})")
            for key, member in vars(thing).items():
                if not key.startswith("_") and (callable(member) or isinstance(member, property)):
                    lines.append(f"    {key}{plain_signature(member) if callable(member) else ''}")
        else:
            lines.append(name)
    return lines


def test_public_names_and_signatures():
    """Programs depend on each of these lines. A signature may only gain optional keywords."""
    assert public_api() == (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines()


def test_the_right_typing_sample_also_runs():
    assert importlib.import_module("tests.typing.right").net.width == 3


def test_docstring_examples():
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES]
    modules = [importlib.import_module(name.removesuffix(".__init__")) for name in names]
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) >= 3
    assert sum(result.failed for result in results) == 0


def as_wheel(source, folder):
    run_python("-m", "build", "--wheel", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def as_git_url(source, folder):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]:
        subprocess.run(["git", *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.tooling
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_installing(tmp_path, package):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "hookkit", source / "hookkit", ignore=lambda *_: ["__pycache__"])
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    venv.create(home)
    python = home / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    run_python("-m", "pip", "--python", python, "install", "--no-deps", package(source, tmp_path))
    program = f"""
import sys; sys.path.append({sysconfig.get_path("purelib")!r})  # torch, without a second copy
import importlib.metadata, pathlib, torch, hookkit as hk
layer = torch.nn.ReLU()
hk.register_forward_hook(layer, lambda module, args, kwargs, output: output + 1)
home = pathlib.Path(hk.__file__).parent
print(layer(torch.ones(())).item(), (home / "py.typed").exists(), home.is_relative_to(sys.prefix))
assert importlib.metadata.version("hookkit") == hk.__version__
"""
    assert run_python("-I", "-c", program, cwd=tmp_path, python=python) == "2.0 True True\n"
