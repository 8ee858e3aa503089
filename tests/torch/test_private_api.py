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

from hookkit._backward import nodes
from hookkit._torch import checkpoints, dynamo, engine, pytree, tables, tensors
from tests.helpers import ROOT, leaf, needs_torch_2_13, run_python

SOURCES = [path for path in (ROOT / "hookkit").rglob("*.py") if path.parent.name != "_torch"]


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
    assert {type(state[name]) for name in tables.ALL_TABLES} == {OrderedDict}
    call_tables = {name for name in state if re.match("_(forward|backward)_", name)}
    assert call_tables == set(tables.ALL_TABLES)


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
            seen.append((bool(tables.needs_torch_dispatch(vars(self))), tables.is_being_exported()))
            return x + 1

    module, x = Probe(), torch.ones(1)
    module(x)
    with torch.autograd.profiler.profile():
        module(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        module(x)
    torch.fx.symbolic_trace(module)
    assert seen == [(False, False), (True, False), (True, False), (True, True)]
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(module, x, check_trace=False)
        assert seen[4:] == [(True, True)]
    assert not tables.is_compiled(module)
    assert tables.is_compiled(torch.compile(module))
    module.compile()
    assert tables.is_compiled(module)
    assert tables.needs_torch_dispatch(vars(module))


def test_module_structure():
    child = nn.ReLU()
    model = nn.Sequential(child, child)
    replica = model._replicate_for_data_parallel()
    assert list(tables.children_of(model)) == ["0", "1"]
    assert [tables.IS_REPLICA in vars(each) for each in (replica, model)] == [True, False]
    assert replica._forward_hooks is model._forward_hooks
    assert (tables.has_forward(model), tables.has_forward(nn.ModuleList())) == (True, False)
    assert tables.has_own_dispatch(type("Own", (nn.Module,), {"_call_impl": None}))
    assert not tables.has_own_dispatch(nn.ReLU)


def test_kwargs_of_current_call():
    module = nn.Identity()
    module.register_forward_hook(lambda m, args, output: tables.kwargs_of_current_call())
    assert module(input=1) == {"input": 1}


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (dynamo.inline_only, [False, True]),
        (dynamo.eager_unless_inlined, [False, False]),
        (dynamo.always_eager, [False, False]),
    ],
)
@needs_torch_2_13("only compiled hooks need it")
def test_frames_that_dynamo_skips(mark, expected):
    scope = {"torch": torch}
    exec("def inner(x): return x + 1, torch.compiler.is_dynamo_compiling()", scope)
    exec("def outer(x): return [torch.compiler.is_dynamo_compiling(), inner(x + 1)[1]]", scope)
    assert torch.compile(mark(scope["outer"]), backend="eager")(torch.ones(1)) == expected


def test_a_function_that_dynamo_never_inlines():
    @dynamo.always_eager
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
        (lambda x: dynamo.break_graph("reason"), True),
        (lambda x: dynamo.break_graph_if_written(x.clone(), "reason"), False),
        (lambda x: dynamo.break_graph_if_written(x.clone().mul_(2), "reason"), True),
        (lambda x: dynamo.break_graph_if_base_is_known((x * 2)[0], "reason"), True),
        (
            lambda x: dynamo.break_graph_if_base_is_known(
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


@dynamo.constant_under_dynamo
def _frame_name():
    return sys._getframe().f_code.co_name


def test_views_and_versions():
    base = leaf() * 2
    assert not tensors.is_held_by_others(base)
    view = base[0]
    assert tensors.is_held_by_others(base)
    assert tensors.base_of(view) is tensors.owner_of(view) is tensors.owner_of(base) is base
    view.mul_(2)
    assert tensors.version_of(base) == 1
    tensors.set_versions((view,), (5,))
    assert tensors.version_of(base) == 5


def test_node_names():
    x = leaf()
    base, rebased = x * 2, x * 2
    view = base[:1]
    nodes.rebase(rebased)
    assert (nodes.alias(x).grad_fn.name(), rebased.grad_fn.name()) == (
        engine.ALIAS,
        "TransposeBackward1",
    )
    view.mul_(2)
    assert (base.grad_fn.name(), view.grad_fn.name()) == (
        engine.WRITE_THROUGH_VIEW,
        engine.RENEWED_VIEW,
    )


def test_the_nodes_of_reshapes_in_place():
    h = 2 * leaf()
    reshapes = [
        lambda: h.unsqueeze_(0),
        lambda: h.t_(),
        lambda: h.transpose_(0, 1),
        lambda: h.squeeze_(0),
        lambda: h.squeeze_((0,)),
        lambda: h.squeeze_(),
        lambda: h.as_strided_((1,), (1,)),
    ]
    assert {reshape().grad_fn.name() for reshape in reshapes} == engine.RESHAPES_IN_PLACE


def test_a_base_is_known_to_have_no_other_name():
    view = (2 * leaf()).view(-1)
    assert (view.grad_fn.name(), tensors.is_only_way_to_base(view)) == (engine.RESHAPE, True)
    base = view._base
    assert not tensors.is_only_way_to_base(view)
    del base
    assert tensors.is_only_way_to_base(view)


def test_which_nodes_save_no_result():
    x = leaf()
    outputs = x * x, x.sum(), x.tanh(), x.softmax(0), checkpoint(torch.neg, x, use_reentrant=True)
    found = [engine.saves_no_result(type(output.grad_fn)) for output in outputs]
    assert found == [True, True, False, False, False]


def test_a_renewed_view_tells_where_it_lies():
    h = 1 * torch.ones(2, 3, requires_grad=True)
    view = h[1:, 1:]
    h.mul_(2)
    assert engine.window_of(view.grad_fn) == ((1, 2), (3, 1), 4)


def test_reentrant_checkpoints_are_counted():
    before = checkpoints.count_reentrant()
    outputs = [checkpoint(torch.neg, leaf(), use_reentrant=kind) for kind in (True, False, True)]
    assert checkpoints.count_reentrant() == before + 2
    outputs.clear()
    assert checkpoints.count_reentrant() == before


def test_subclasses_and_modes():
    class Tagged(torch.Tensor):
        pass

    tagged = torch.ones(1).as_subclass(Tagged)
    with tensors.without_torch_function():
        assert type(tagged + 1) is torch.Tensor
    assert not tensors.has_own_kernels(tagged)
    assert tensors.has_own_kernels(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged))
    tensors.set_forward_ad_enabled(False)
    enabled = tensors.forward_ad_enabled()
    tensors.set_forward_ad_enabled(True)
    assert not enabled


def test_func_layers():
    x, seen = torch.ones(3), []
    torch.vmap(lambda t: seen.extend([tensors.in_func_transform(), tensors.layers_of(t)[1]]) or t)(
        x
    )
    assert seen[0]
    assert seen[1] is x
    assert not tensors.in_func_transform()


def test_a_tensor_hook_that_belongs_to_the_node():
    x = leaf(1.0)
    y = x * 1
    tensors.add_tensor_hooks(y, y.grad_fn, {0: lambda grad: grad * 10})
    assert not tensors.tensor_hooks_of(y)
    y.register_hook(lambda grad: grad + 1)
    assert tensors.tensor_hooks_of(y)
    y.backward()
    assert x.grad == 11


def test_the_engine():
    x, events = leaf(1.0), []
    number = engine.next_node_number()
    early, unused, late = x * 1, x * 2, x * 3
    loss = early + late
    assert (engine.is_latest(loss.grad_fn), engine.is_latest(late.grad_fn)) == (True, False)

    def inside(grad):
        events.extend(["late", engine.backward_pass_id() >= 0, engine.backward_request().roots])
        events.append([engine.will_run(each.grad_fn) for each in (early, unused)])
        engine.after_backward_pass(lambda: events.append("end"))

    late.register_hook(inside)
    early.register_hook(lambda grad: events.append("early"))
    loss.backward()
    assert events == ["late", True, [loss.grad_fn], [True, False], "early", "end"]
    assert (engine.node_number(early.grad_fn), engine.backward_pass_id()) == (number, -1)


@pytest.mark.parametrize(
    ("reentrant", "attribute"), [(True, "run_function"), (False, "recompute_fn")]
)
def test_checkpoint_regions(reentrant, attribute):
    events = []

    def body(x):
        if engine.backward_pass_id() == -1:
            [(region, name)] = set(checkpoints.enclosing_checkpoints(leaf))
            recompute = getattr(region, name)
            setattr(region, name, lambda *args: events.append(name) or recompute(*args))
        else:
            events.append(checkpoints.in_torch_recomputation())
        return x.sin()

    checkpoint(body, leaf(1.0), use_reentrant=reentrant).backward()
    assert events == [attribute, True]


def test_nested_checkpoint_regions():
    counts = []

    def body(x):
        counts.append(len(set(checkpoints.enclosing_checkpoints(leaf))))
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
    assert pytree.PYTREE_CLASSES[Box].flatten_fn(Box()) == ([1], None)
    assert pytree.pytree_keys(Box()) == ["field"]


@pytest.mark.slow
def test_a_missing_private_name_fails_only_the_feature_that_needs_it():
    program = """
import torch
del torch._C._will_engine_execute_node
import hookkit as hk
layer, x = torch.nn.Bilinear(1, 1, 1), torch.ones(1, requires_grad=True)
with hk.capture(layer) as acts:
    layer(x, 2 * x)
hk.register_backward_hook(layer, lambda module, grad_input, grad_output: None)
try:
    layer(x, 2 * x).backward()
except hk.HookError as error:
    print(len(acts), error)
"""
    expected = "1 hookkit needs torch._C._will_engine_execute_node for backward and grad hooks"
    assert run_python("-c", program).startswith(expected)


@pytest.mark.slow
def test_hooks_and_an_eager_capture_need_none_of_dynamos_private_names():
    program = """
import torch, torch._dynamo
from torch._dynamo import convert_frame, eval_frame
del eval_frame.cached_backends, eval_frame._stance, convert_frame.input_codes
del convert_frame.compile_lock, torch._C._dynamo.eval_frame.set_code_exec_strategy
del torch.nn.Module._wrapped_call_impl, torch.nn.Module._apply
del torch.autograd.profiler._is_profiler_enabled, torch.utils._pytree.SUPPORTED_NODES
import hookkit as hk
layer = type("Layer", (hk.HookMixin, torch.nn.Identity), {})()
layer.register_forward_hook(lambda module, args, output: output + 1)
with hk.capture(layer) as acts, hk.patch(layer, "", 5):
    layer(torch.ones(()))
print(acts[""].item())
"""
    assert run_python("-c", program) == "6.0\n"
