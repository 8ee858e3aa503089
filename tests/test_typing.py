"""mypy and pyright accept the right programs, and flag each mistake."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.tooling

SAMPLES = ROOT / "tests/typing"
FILES = ["models.py", "right.py", "wrong.py"]


def run(*arguments):
    command = [sys.executable, "-m", *arguments, *(f"tests/typing/{name}" for name in FILES)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout


def mypy_errors():
    found = [json.loads(line) for line in run("mypy", "--strict", "--output=json").splitlines()]
    return [(e["file"], e["line"], e["message"]) for e in found if e["severity"] == "error"]


def pyright_errors():
    report = run("pyright", "--outputjson", "--pythonpath", sys.executable)
    found = json.loads(report[report.index("{\n") :])["generalDiagnostics"]
    errors = [e for e in found if e["severity"] == "error"]
    return [(e["file"], e["range"]["start"]["line"] + 1, e["message"]) for e in errors]


@pytest.mark.parametrize("check", [mypy_errors, pyright_errors])
def test_exactly_the_mistakes_are_flagged(check):
    lines = (SAMPLES / "wrong.py").read_text().splitlines()
    mistakes = {(SAMPLES / "wrong.py", n) for n, line in enumerate(lines, 1) if "# wrong" in line}
    errors = {(ROOT / file, line): message for file, line, message in check()}
    assert len(mistakes) >= 25
    assert {place: errors[place] for place in errors.keys() - mistakes} == {}
    assert mistakes - errors.keys() == set()
