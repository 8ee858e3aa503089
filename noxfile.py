"""Every task of the project. `nox` runs the checks, and `nox --list` shows the rest.

Sessions inherit the caller's environment, so the `HF_HUB_*` variables reach the model downloads.
"""

import os
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "docs", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

TORCH = "torch==2.13.0"
TIMM = "1.0.32"


def develop(session: nox.Session) -> None:
    # torch goes first, or a package that asks for any version could fetch a far larger build.
    session.install(TORCH)
    session.install("-r", "requirements-dev.txt", "-e", ".")
    # timm requires torchvision, whose build on PyPI does not load beside torch's CPU build. If
    # either is on the path, transformers imports it and fails. So timm goes alone into a folder
    # that only tests/architectures/vision.py reads.
    folder = Path(session.bin).parent / "timm-alone"
    if not (folder / f"timm-{TIMM}.dist-info").exists():  # with --target, pip does not check
        session.install("--no-deps", "--upgrade", "--target", str(folder), f"timm=={TIMM}")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting."""
    session.install("ruff==0.17.8")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with mypy, and that pyright knows the type of every public name."""
    develop(session)
    session.run("mypy")
    python = str(Path(session.bin, "python"))
    verify = "--verifytypes", "hookkit", "--ignoreexternal"
    session.run("pyright", "--pythonpath", python, *verify, env={"PYTHONPATH": os.getcwd()})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    session.install("mkdocs==1.6.1", "mkdocs-material==9.8.3", "mkdocstrings-python==2.0.11")
    session.run("mkdocs", "build", "--strict")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    develop(session)
    session.run("pytest", *(session.posargs or ["-n", "2"]))


@nox.session
def quick(session: nox.Session) -> None:
    """Run the fast tests of every part, for use between commits. Arguments go to pytest."""
    develop(session)
    session.run("pytest", "-n", "2", "-m", "not (slow or hub or tooling)", *session.posargs)


@nox.session
def architectures(session: nox.Session) -> None:
    """Check tiny models of transformers, timm and diffusers. Name libraries or models after --."""
    develop(session)
    session.run("python", "-m", "tests.architectures", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Run the demo, which downloads no model."""
    session.install(TORCH, "numpy", "-e", ".")
    session.run("python", "examples/demo.py")


@nox.session
def example(session: nox.Session) -> None:
    """Run one of examples/, as in: nox -s example -- grad_cam"""
    names = sorted(file.stem for file in Path("examples").glob("*.py"))
    if len(session.posargs) != 1 or session.posargs[0] not in names:
        session.error(f"Name one example after --. They are: {', '.join(names)}")
    develop(session)
    session.run("python", f"examples/{session.posargs[0]}.py")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Measure hookkit beside torch's own hooks. Name some after -- to run only those."""
    develop(session)
    every = "calls models captures inside monitor growth disk sweep tokens"
    for name in session.posargs or every.split():
        session.run("python", "-m", f"benchmarks.{name}")


@nox.session
@nox.parametrize("peer", ["nnsight", "nnterp", "transformer-lens"])
def peers(session: nox.Session, peer: str) -> None:
    """Measure another library's capture, in an environment of its own."""
    session.install(TORCH)
    pins = ["nnsight<0.8"] if peer == "nnterp" else []  # with 0.8, nnterp 1.3 fails to import
    session.install(TORCH, peer, *pins, "-e", ".")
    session.run("python", "-m", "benchmarks.peers", peer)


WITHOUT_LIBRARIES = ["-n", "2", "-m", "not hub and not tooling"]
ON_TRANSFORMERS_4 = [
    "tests/test_docs.py::test_python_blocks[interventions.md]",
    *(
        f"tests/architectures/test_chosen.py::test_every_check[{kind}]"
        for kind in ("gpt2", "llama", "mixtral", "bert", "t5", "vit")
    ),
]
ON_DEEPSPEED = ["tests/ecosystem/test_deepspeed.py"]


@nox.session(venv_backend="uv|venv")
@nox.parametrize(
    "python,packages,tests",
    [
        ("3.10", ["torch==2.8.0"], WITHOUT_LIBRARIES),
        ("3.14", ["torch==2.16.0"], WITHOUT_LIBRARIES),
        ("3.11", [TORCH, "transformers==4.57.6"], ON_TRANSFORMERS_4),
        ("3.11", [TORCH, "deepspeed==0.20.4"], ON_DEEPSPEED),
    ],
    ids=["oldest", "newest", "transformers-4", "deepspeed"],
)
def versions(session: nox.Session, packages: list[str], tests: list[str]) -> None:
    """Test on the oldest and the newest Python and torch, on transformers 4, and with DeepSpeed."""
    session.install(packages[0])  # torch goes first, as in `develop`
    session.install(*packages, "hypothesis", "pytest", "pytest-xdist", "-e", ".[disk,plot]")
    session.run("pytest", *tests, *session.posargs)
