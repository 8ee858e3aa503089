"""Every code block of the README and the manual.

A page's Python blocks run in order, as one program. A `text` block holds what the Python block
before it prints. The `sh` blocks set up whole environments, so their commands are only checked
against the sessions and examples that exist. `.ci/run` runs the README's test command.
"""

import re
import runpy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hookkit as hk
from tests.helpers import ROOT, require_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)
    assert {language for language, _ in found} <= {"python", "text", "sh"}
    return [(language, body) for language, body in found if language in languages]


def case(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] * (page.name == "README.md"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page, "python")])
def test_python_blocks(page, tmp_path, monkeypatch, capsys):
    if page.name == "README.md":
        require_model("openai-community/gpt2")
    if page.name == "monitor.md":
        pytest.importorskip("lightning")
    if page.name == "interventions.md":
        pytest.importorskip("transformers")
    if page.name == "vision.md":
        pytest.importorskip("diffusers")
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    scope, printed = {}, ""
    for number, (language, body) in enumerate(blocks(page, "python", "text")):
        if language == "text":
            assert printed == body
            printed = ""
        else:
            assert printed == "", "the page does not show what the block before this one prints"
            (tmp_path / f"block{number}.py").write_text(body, encoding="utf-8")
            scope = runpy.run_path(f"block{number}.py", scope)
            printed = capsys.readouterr().out
    assert printed == ""


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*LeafSpec")
def test_the_lightning_callback_logs():
    lightning = pytest.importorskip("lightning")
    scope = {"hk": hk, "nn": torch.nn}
    exec(blocks(ROOT / "docs/monitor.md", "python")[-1][1], scope)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return 3 * self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks, model = [scope["LogStatistics"]()], Model()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(10, 1)))
    assert trainer.callback_metrics["layer/output/backward/mean"] == 3
    assert trainer.callback_metrics["layer/params.bias/backward/mean"] == 3
    assert not hk.list_hooks(model)


@pytest.mark.slow
@pytest.mark.parametrize("is_around_the_layer", [False, True])
def test_the_recipe_for_memory_leaves_checkpointing_on(is_around_the_layer):
    scope, recipes = {}, blocks(ROOT / "docs/recipes.md", "python")
    exec(recipes[0][1] + recipes[-1][1], scope)

    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)

    x, tanhs = torch.ones(1000, requires_grad=True), [torch.nn.Tanh() for _ in range(3)]
    plain = torch.nn.Sequential(torch.nn.Sequential(*tanhs))
    model = Checkpointed(*plain) if is_around_the_layer else type(plain)(Checkpointed(*tanhs))
    assert scope["measure"](plain, x)[1] == {"0": 3 * x.nbytes}
    assert scope["measure"](model, x)[1] == {"0": x.nbytes}


def test_shell_commands_name_what_exists():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    sessions = re.findall(r"^def (\w+)\(session", (ROOT / "noxfile.py").read_text(), re.M)
    assert {"demo"} < set(re.findall(r"nox -s (\w+)", text)) <= set(sessions)
    for example in re.findall(r"nox -s example -- ([a-z_0-9]+)", text):
        assert (ROOT / "examples" / f"{example}.py").exists()


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert ("sh", command + "\n") in blocks(ROOT / "README.md", "sh")
