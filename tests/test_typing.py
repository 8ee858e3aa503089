"""mypy and pyright accept the right programs, and flag each mistake."""

import asyncio
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT
from tests.typing.package import model, study, transforms

SAMPLES = ROOT / "tests/typing"
WRONG = SAMPLES / "wrong.py"


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout


def mypy(folders):
    found = map(json.loads, run("mypy", "--strict", "--output=json", *folders).splitlines())
    return [(e["file"], e["line"], e["message"]) for e in found if e["severity"] == "error"]


def pyright(folders):
    report = run("pyright", "--outputjson", "--pythonpath", sys.executable, *folders)
    found = json.loads(report[report.index("{\n") :])["generalDiagnostics"]
    errors = [e for e in found if e["severity"] == "error"]
    return [(e["file"], e["range"]["start"]["line"] + 1, e["message"]) for e in errors]


@pytest.mark.tooling
@pytest.mark.parametrize("check", [mypy, pyright])
def test_exactly_the_mistakes_are_flagged(check, tmp_path):
    plain = shutil.copytree(SAMPLES / "package", tmp_path / "plain")
    (plain / "base.py").write_text("from torch.nn import Module as Module\n")
    errors = {}
    for file, number, message in check([SAMPLES, plain]):
        errors[ROOT / file, number] = errors.get((ROOT / file, number), "") + message

    lines = enumerate(WRONG.read_text().splitlines(), 1)
    mistakes = {(WRONG, number): line for number, line in lines if "# wrong" in line}
    assert len(mistakes) >= 55
    false_alarms = [f"{place}: {errors[place]}" for place in errors.keys() - mistakes]
    assert not false_alarms, "\n".join(false_alarms)
    assert [mistakes[place] for place in mistakes.keys() - errors] == []
    for place, line in mistakes.items():
        if expected := re.search(r"expects (\w+)$", line):  # the message is about that type
            assert re.search(rf'expected .*\b{expected[1]}\b|"{expected[1]}" is not', errors[place])
            assert not re.search("Impossible|Anything", errors[place])
            # pyright explains a hook as each form, and the first must be one with its parameters.
            assert "but received" not in errors[place].partition("is incompatible")[0]
        if "long form, expects" in line:
            assert re.search(
                r'LongHookForOutput\[Net, Out\]"$|Parameter 4: type "Out"', errors[place]
            )


def test_the_package_also_runs(tmp_path):
    x, net = torch.ones(2, 4), model.Model()
    assert all(isinstance(each, torch.Tensor) for each in model.in_every_position(x))
    assert len(transforms.as_functions(x)) == 11
    assert len(asyncio.run(transforms.in_a_thread(x))) == 2
    output, scalars = study.tools(net, torch.arange(3), tmp_path / "acts")
    assert scalars["head/output/forward/max"] == output.logits.max().item()
    with study.hooks(net):
        net(torch.arange(3)).logits.sum().backward()
    assert net.last.norm.weight.grad is None
