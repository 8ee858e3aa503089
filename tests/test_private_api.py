"""Each use of torch's private API, pinned so that a change in torch fails here by name."""

import ast
import re
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from hookkit import _torch
from tests.helpers import ROOT, leaf

SOURCES = [path for path in (ROOT / "hookkit").rglob("*.py") if path.name != "_torch.py"]


def test_no_other_file_uses_any():
    objects = torch, torch.Tensor, nn.Module(), nn.modules.module, (leaf() * 2).grad_fn
    private = {name for each in objects for name in dir(each) if re.match("_[a-zA-Z]", name)}
    # The mixin has to override this one under torch's name. A test below covers it.
    private -= {"_replicate_for_data_parallel"}
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                assert node.attr not in private, f"{path.name}:{node.lineno}"
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                assert not any(name.startswith("_") for name in names), path.name


def test_hook_tables():
    state = vars(nn.Module())
    assert {type(state[name]) for name in _torch.ALL_TABLES} == {OrderedDict}
    call_tables = {name for name in state if re.match("_(forward|backward)_", name)}
    assert call_tables == set(_torch.ALL_TABLES)


def test_torch_reads_a_table_through_items_and_passes_the_last_kwargs_on():
    module, kwargs, seen = nn.Identity(), {}, []
    module.register_forward_pre_hook(lambda m, a, k: (a, kwargs), with_kwargs=True)
    module.register_forward_hook(lambda m, a, k, o: seen.append(k is kwargs), with_kwargs=True)
    module._forward_hooks.items = lambda: 2 * [*OrderedDict.items(module._forward_hooks)]
    module(1)
    assert seen == [True, True]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_when_torch_must_dispatch():
    seen = []

    class Probe(nn.Module):
        def forward(self, x):
            seen.append((_torch.needs_torch_dispatch(vars(self)), _torch.is_being_exported()))
            return x + 1

    module, x = Probe(), torch.ones(1)
    module(x)
    with torch.autograd.profiler.profile():
        module(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        module(x)
    torch.fx.symbolic_trace(module)
    torch.jit.trace(module, x, check_trace=False)
    assert seen == [(False, False), (True, False), (True, False), (True, True), (True, True)]
    assert not _torch.is_compiled(module)
    assert _torch.is_compiled(torch.compile(module))
    module.compile()
    assert _torch.is_compiled(module)
    assert _torch.needs_torch_dispatch(vars(module))


def test_module_structure():
    child = nn.ReLU()
    model = nn.Sequential(child, child)
    replica = model._replicate_for_data_parallel()
    assert list(_torch.children_of(model)) == ["0", "1"]
    assert [_torch.IS_REPLICA in vars(each) for each in (replica, model)] == [True, False]
    assert replica._forward_hooks is model._forward_hooks
    assert (_torch.has_forward(model), _torch.has_forward(nn.ModuleList())) == (True, False)
    assert _torch.has_own_dispatch(type("Own", (nn.Module,), {"_call_impl": None}))
    assert not _torch.has_own_dispatch(nn.ReLU)


def test_kwargs_of_current_call():
    module = nn.Identity()
    module.register_forward_hook(lambda m, args, output: _torch.kwargs_of_current_call())
    assert module(input=1) == {"input": 1}


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (_torch.inline_only, [False, True]),
        (_torch.eager_unless_inlined, [False, False]),
        (_torch.always_eager, [False, False]),
    ],
)
def test_frames_that_dynamo_skips(mark, expected):
    scope = {"torch": torch}
    exec("def inner(x): return x + 1, torch.compiler.is_dynamo_compiling()", scope)
    exec("def outer(x): return [torch.compiler.is_dynamo_compiling(), inner(x + 1)[1]]", scope)
    assert torch.compile(mark(scope["outer"]), backend="eager")(torch.ones(1)) == expected


def test_a_function_that_dynamo_never_inlines():
    @_torch.always_eager
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    def caller(x):
        return x + 1, torch.compiler.is_dynamo_compiling(), is_traced()

    assert torch.compile(caller, backend="eager")(torch.ones(1))[1:] == (True, False)
    torch.compiler.reset()
    with pytest.raises(Exception, match="hookkit runs this as plain Python"):
        torch.compile(caller, backend="eager", fullgraph=True)(torch.ones(1))


@pytest.mark.parametrize(
    ("body", "breaks"),
    [
        (lambda x: _torch.break_graph("reason"), True),
        (lambda x: _torch.break_graph_if_written(x.clone(), "reason"), False),
        (lambda x: _torch.break_graph_if_written(x.clone().mul_(2), "reason"), True),
        (lambda x: _torch.break_graph_if_base_is_known((x * 2)[0], "reason"), True),
        (
            lambda x: _torch.break_graph_if_base_is_known(
                nn.functional.linear(x, x[0], x[0, 0]), "reason"
            ),
            False,
        ),
        (lambda x: _frame_name(), False),
    ],
)
def test_graph_breaks(body, breaks):
    torch.compiler.reset()
    function = torch.compile(lambda x: (body(x), x + 1)[1], backend="eager", fullgraph=True)
    if breaks:
        with pytest.raises(Exception, match="reason"):
            function(torch.ones(2, 2, 2))
    else:
        assert function(torch.ones(2, 2, 2)).sum() == 16


@_torch.constant_under_dynamo
def _frame_name():
    return sys._getframe().f_code.co_name


def test_views_and_versions():
    base = leaf() * 2
    assert not _torch.is_held_by_others(base)
    view = base[0]
    assert _torch.is_held_by_others(base)
    assert _torch.base_of(view) is _torch.owner_of(view) is _torch.owner_of(base) is base
    view.mul_(2)
    assert _torch.version_of(base) == 1
    _torch.set_versions((view,), (5,))
    assert _torch.version_of(base) == 5


def test_node_names():
    from hookkit._backward import bypass, marks

    x = leaf()
    base, rebased = x * 2, x * 2
    view = base[:1]
    marks.rebase(rebased)
    assert (marks.alias(x).grad_fn.name(), rebased.grad_fn.name()) == (
        marks.ALIAS_NODE,
        marks.REBASE_NODE,
    )
    view.mul_(2)
    assert (base.grad_fn.name(), view.grad_fn.name()) == (
        bypass._WRITE_THROUGH_VIEW,
        marks.RENEWED_VIEW,
    )
    for name in marks.KEEPS_NO_RESULT:
        assert not [a for a in dir(getattr(torch._C._functions, name)) if "result" in a]


def test_subclasses_and_modes():
    class Tagged(torch.Tensor):
        pass

    tagged = torch.ones(1).as_subclass(Tagged)
    with _torch.without_torch_function():
        assert type(tagged + 1) is torch.Tensor
    assert not _torch.has_own_kernels(tagged)
    assert _torch.has_own_kernels(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged))
    _torch.set_forward_ad_enabled(False)
    enabled = _torch.forward_ad_enabled()
    _torch.set_forward_ad_enabled(True)
    assert not enabled


def test_func_layers():
    x, seen = torch.ones(3), []
    torch.vmap(lambda t: seen.extend([_torch.in_func_transform(), _torch.layers_of(t)[1]]) or t)(x)
    assert seen[0]
    assert seen[1] is x
    assert not _torch.in_func_transform()


def test_a_tensor_hook_that_belongs_to_the_node():
    x = leaf(1.0)
    y = x * 1
    _torch.add_tensor_hook(y, y.grad_fn, lambda grad: grad * 10)
    assert not _torch.tensor_hooks_of(y)
    y.register_hook(lambda grad: grad + 1)
    assert _torch.tensor_hooks_of(y)
    y.backward()
    assert x.grad == 11


def test_the_engine():
    x, events = leaf(1.0), []
    number = _torch.next_node_number()
    early, unused, late = x * 1, x * 2, x * 3
    loss = early + late
    assert (_torch.is_latest(loss.grad_fn), _torch.is_latest(late.grad_fn)) == (True, False)

    def inside(grad):
        events.extend(["late", _torch.backward_pass_id() >= 0, _torch.backward_roots()])
        events.append([_torch.will_run(each.grad_fn) for each in (early, unused)])
        _torch.after_backward_pass(lambda: events.append("end"))

    late.register_hook(inside)
    early.register_hook(lambda grad: events.append("early"))
    loss.backward()
    assert events == ["late", True, [loss.grad_fn], [True, False], "early", "end"]
    assert (_torch.node_number(early.grad_fn), _torch.backward_pass_id()) == (number, -1)


@pytest.mark.parametrize(
    ("reentrant", "attribute"), [(True, "run_function"), (False, "recompute_fn")]
)
def test_checkpoint_regions(reentrant, attribute):
    events = []

    def body(x):
        if _torch.backward_pass_id() == -1:
            [(region, name)] = set(_torch.enclosing_checkpoints(leaf))
            recompute = getattr(region, name)
            setattr(region, name, lambda *args: events.append(name) or recompute(*args))
        else:
            events.append(_torch.in_torch_recomputation())
        return x.sin()

    checkpoint(body, leaf(1.0), use_reentrant=reentrant).backward()
    assert events == [attribute, True]


def test_nested_checkpoint_regions():
    counts = []

    def body(x):
        counts.append(len(set(_torch.enclosing_checkpoints(leaf))))
        return x

    checkpoint(lambda x: checkpoint(body, x, use_reentrant=False), leaf(), use_reentrant=False)
    assert counts == [2]


def test_pytree_registry():
    class Box:
        pass

    _pytree.register_pytree_node(
        Box,
        lambda box: ([1], None),
        lambda children, _: Box(),
        flatten_with_keys_fn=lambda box: ([(_pytree.GetAttrKey("field"), 1)], None),
    )
    assert _torch.PYTREE_CLASSES[Box].flatten_fn(Box()) == ([1], None)
    assert _torch.pytree_keys(Box()) == ["field"]
