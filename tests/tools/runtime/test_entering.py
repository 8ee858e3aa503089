"""Entering a tool while Ctrl-C or a fork gets in the way."""

import linecache
import os
import sys
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import hookkit as hk
from tests.helpers import ROOT, python_calls, run_python, state_of

TOOLS = {
    "capture": lambda model: hk.capture(model, at=["input", "output"], grads=True),
    "inside": lambda model: hk.capture(model, "0", at="ops.linear.0", stop="forward"),
    "patch": lambda model: hk.patch(model, "*", torch.neg, at="input.0"),
    "find_nans": hk.find_nans,
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
def test_ctrl_c_at_any_line_of_entering_leaves_nothing(make, tool):
    model, x = make.like(nn.Sequential, make.like(nn.Linear, 1, 1)), torch.ones(1)
    before, plain = [state_of(module) for module in model.modules()], model(x)
    with TOOLS[tool](model):  # so that nothing is imported later
        model(x)

    def interrupt(frame, event, _):
        nonlocal lines
        is_ours = frame.f_code.co_filename.startswith(str(ROOT / "hookkit"))
        # Python itself delivers no signal between the end of a `with` and its `__exit__`.
        if (
            event == "line"
            and is_ours
            and not linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            .strip()
            .startswith(("with ", "try:"))
        ):
            lines -= 1
            if lines < 0:
                raise KeyboardInterrupt
        return interrupt

    for limit in range(10_000):
        block, lines = TOOLS[tool](model), limit
        sys.settrace(interrupt)
        try:
            block.__enter__()
        except KeyboardInterrupt:
            assert [state_of(module) for module in model.modules()] == before, limit
            assert not model[0].weight._backward_hooks
            assert torch.equal(model(x), plain)
        else:
            sys.settrace(None)
            model(x)
            block.__exit__(None, None, None)
            break
    assert limit > 50


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_enters_a_tool():
    program = """
import os, signal, threading, torch, hookkit as hk
inside, go_on = threading.Event(), threading.Event()
class Slow(torch.nn.Identity):
    def named_modules(self, *args, **kwargs):
        inside.set(), go_on.wait()
        return super().named_modules(*args, **kwargs)
thread = threading.Thread(target=hk.capture(Slow(), grads=True).__enter__)
thread.start(), inside.wait()
if os.fork() == 0:
    signal.alarm(20)
    with hk.capture(module := torch.nn.Identity()) as acts:
        module(7)
    os._exit(acts[""])
print(os.waitstatus_to_exitcode(os.wait()[1]))
go_on.set(), thread.join()
"""
    assert run_python("-c", program) == "7\n"


@pytest.mark.parametrize("by_name", [False, True])
def test_the_work_for_a_tool_on_each_module_grows_with_their_number(by_name):
    def work(count):
        model = nn.Sequential(*(nn.Identity() for _ in range(count)))

        def job():
            with ExitStack() as stack:
                for name, module in model.named_children():
                    stack.enter_context(hk.patch(model, name if by_name else module, torch.neg))
                assert model(torch.ones(())) == 1

        return python_calls(job)

    assert work(400) < 11 * work(40)


def test_a_module_that_has_moved_is_found_at_its_new_place():
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    assert [*hk.select(model, model[1])] == ["1"]
    model[0], model[1] = model[1], model[0]
    assert [*hk.select(model, model[0])] == ["0"]


def test_a_block_prints_what_it_is():
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(5)))
    for block, text in [
        (hk.capture(model, "*"), "capture of '0', '1', '2' and 2 more"),
        (hk.patch(model, "", 0), "patch of '(root)'"),
        (hk.skip(model, "1"), "skip of '1'"),
        (hk.local(), "local"),
    ]:
        assert repr(block) == f"<{text}, to be entered by `with`>"
        with block:
            assert repr(block) == f"<{text}, entered>"
            model(torch.ones(1))
