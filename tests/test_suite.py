"""Rules for the tests themselves."""

import ast

import pytest
import torch

from tests.helpers import ROOT, run_python


def imported_names(path):
    """Each part of each dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for dotted in getattr(node, "module", None) or "", *(each.name for each in node.names):
                yield from dotted.split(".")


def test_no_file_imports_a_test_file():
    """What several files need belongs in a helper module or a `conftest.py`."""
    files = sorted((ROOT / "tests").rglob("*.py"))
    test_files = {path.stem for path in files if path.stem.startswith("test_")}
    assert "test_suite" in test_files
    found = [(path, name) for path in files for name in imported_names(path) if name in test_files]
    assert found == []


@pytest.mark.slow
def test_each_process_computes_on_one_thread():
    assert torch.get_num_threads() == 1
    assert run_python("-c", "import torch; print(torch.get_num_threads())") == "1\n"
