"""The package as a whole: its imports, its public names, and installing it."""

import ast
import doctest
import graphlib
import importlib
import inspect
import re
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
LAYERS = {
    "hookkit": [
        *("__init__", "tools", "_parallel", "_module", "_module_list", "_listing", "_register"),
        *("_pipeline", "_backward", "_entries", "_context", "_signature", "_tree", "_text"),
        *("_torch", "_types", "_errors", "_stored"),
    ],
    "hookkit.tools": [
        *("__init__", "_capture", "_sweep", "_patch", "_monitor", "_nans", "_anatomy", "_storage"),
        *("_records", "_inside", "_runtime", "_numbers"),
    ],
    "hookkit._backward": [
        *("__init__", "values", "watch", "attach", "inplace", "collect", "call", "leaves"),
        *("hooks", "nodes"),
    ],
}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}


def imports_of(path):
    """The package's own files that a file imports, for types and inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hookkit"):
            for name in node.names:
                module = f"{node.module}.{name.name}"
                choices = module, f"{module}.__init__", node.module, f"{node.module}.__init__"
                yield next(choice for choice in choices if choice in MODULES)


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down(package):
    def rank(module):
        return LAYERS[package].index(module.removeprefix(f"{package}.").partition(".")[0])

    inside = {name: path for name, path in MODULES.items() if name.startswith(f"{package}.")}
    assert {*map(rank, inside)} == {*range(len(LAYERS[package]))}
    for name, path in inside.items():
        assert [
            each for each in imports_of(path) if each in inside and rank(each) < rank(name)
        ] == []


def test_no_files_import_each_other():
    graph = {name: {*imports_of(path)} - {name} for name, path in MODULES.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(MODULES)


def test_only_two_parts_and_warnings_look_at_frames():
    looks = re.compile(r"_getframe|_current_frames|currentframe|\bframes\(|\.f_[a-z]+\b")
    found = {name.split(".")[1] for name, path in MODULES.items() if looks.search(path.read_text())}
    assert found == {"_context", "_torch", "_errors"}


@pytest.mark.slow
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
    """A public function says that `hookkit` is its module, so doctest would not look for it."""
    modules = [importlib.import_module(name.removesuffix(".__init__")) for name in MODULES]
    things = [(thing, vars(module)) for module in modules for thing in vars(module).values()]
    examples = {
        thing.__doc__: scope
        for thing, scope in things
        if (inspect.isfunction(thing) or inspect.isclass(thing))
        and thing.__module__.startswith("hookkit")
        and ">>>" in (thing.__doc__ or "")
    }
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for text, scope in examples.items():
        runner.run(parser.get_doctest(text, {**scope, "torch": torch}, "example", None, 0))
    assert len(examples) >= 3
    assert runner.failures == 0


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
