"""The examples, against figures that plain torch hooks gave."""

import re

import pytest

from tests.helpers import ROOT, require_model, run_python


@pytest.fixture
def run(tmp_path):
    return lambda name: run_python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)


def decimals(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d{2,}", text)]


def test_demo(run):
    printed = run("demo")
    assert "gradient norm of output.features" in printed
    assert "NaN in 'output' of 'body.0'" in printed


def test_numerics(run, tmp_path):
    printed = run("numerics")
    assert re.search(r"step [1-9]\d*: NaN in the gradient of 'input.features' of 'length'", printed)
    assert re.search(r"encoder.0.0 +0 +output +forward +0.00\d+ +0.00\d+ +close", printed)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["errors.png", "scales.png"]


@pytest.mark.hub
def test_gpt2_hooks(run):
    require_model("distilbert/distilgpt2")
    printed = run("gpt2_hooks")
    norms = [40.854, 50.003, 59.823, 76.261, 142.206, 305.324]
    assert decimals(printed) == pytest.approx([*norms, 23.6549, 3.2652], abs=2e-3)
    assert "turned it off: None" in printed


@pytest.mark.hub
def test_activation_patching(run, tmp_path):
    require_model("openai-community/gpt2")
    expected = [2.5274, -2.9816, 1.789, 1.482, 4.616, 3.187, 5.390, 4.701]
    assert decimals(run("activation_patching")) == pytest.approx(expected, abs=2e-3)
    assert (tmp_path / "activation_patching.png").exists()


@pytest.mark.hub
def test_steering(run):
    require_model("distilbert/distilgpt2")
    plain, calls, first, later = run("steering").splitlines()
    assert "[3576, 13, 198, 198, 198]" in plain
    assert calls.endswith(": 5")
    assert "[3576," not in first
    assert "[3576," in later
    assert "[3576, 13," not in later


@pytest.mark.hub
def test_grad_cam(run, tmp_path):
    require_model("microsoft/resnet-50")
    assert decimals(run("grad_cam")) == pytest.approx([5.7367, 2.8668], abs=5e-3)
    assert (tmp_path / "grad_cam.png").exists()


@pytest.mark.hub
def test_probe(run):
    require_model("distilbert/distilgpt2")
    printed = run("probe")
    assert printed.count("100 sentences") == 6
    assert max(decimals(printed)) >= 0.9  # chance is 0.5
