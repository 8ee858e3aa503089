"""What `torch.compile` traces, skips and guards.

Dynamo traces a function's bytecode into a graph, and keeps guards that say when that graph may be
used again. It compiles one code object at most 8 times (`recompile_limit` in
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_dynamo/config.py), and runs it as plain
Python after that.

Traced code cannot ask Dynamo anything. `comptime(function)` is the way round: it runs `function`
for real while the caller is being traced, and lets it read the caller's variables by name. That is
why the helpers here come in pairs, and why their parameters look unused.

Importing Dynamo takes a second, so nothing here does that for a program that does not compile.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hookkit._errors import AS_PLAIN_PYTHON, IN_GENERATE, HookError
from hookkit._torch import frames, require, versions
from hookkit._torch.tables import ALL_TABLES, FORWARD_HOOKS, PRE_HOOKS
from hookkit._torch.tensors import owner_of

F = TypeVar("F", bound=Callable[..., Any])

_FRAMES = "torch._C._dynamo.eval_frame"
_COMPILE = "hooks under torch.compile"


def is_in_use() -> bool:
    """Whether this process has called `torch.compile`. Many libraries only import Dynamo."""
    evaluator: Any = sys.modules.get("torch._dynamo.eval_frame")
    converter: Any = sys.modules.get("torch._dynamo.convert_frame")
    if evaluator is None or converter is None:
        return False
    try:
        backends = [*evaluator.cached_backends.values()]
        return bool(converter.input_codes.seen) or any(map(callable, backends))
    except AttributeError:  # a later torch has renamed one, and a wrong yes only costs time
        return True


def no_compilation() -> AbstractContextManager[object]:
    """A context that waits for other threads' compilations, which fail if hooks change."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", nullcontext())


def without_compiling() -> AbstractContextManager[object]:
    """A context in which compiled models run as plain Python.

    It is for calls whose hooks and shapes change each time, and would use up the 8 compilations.
    """
    return torch.compiler.set_stance("force_eager") if is_in_use() else nullcontext()


def stance_restorer() -> Callable[[], None]:
    """A function that undoes any later `without_compiling`, also one that Ctrl-C has cut short."""
    if not is_in_use():
        return lambda: None
    evaluator, feature = "torch._dynamo.eval_frame", "a sweep in a program that compiles"
    stance = require(f"{evaluator}._stance", feature)
    return partial(require(f"{evaluator}._set_stance", feature), stance)


# --- Frames that Dynamo leaves alone ----------------------------------------------------------


def _set_strategy(code: CodeType, own: str, callees: str) -> None:
    """Tell Dynamo to compile (`DEFAULT`) or `SKIP` this code, and the code that it calls."""
    actions = [require(f"{_FRAMES}._FrameAction", _COMPILE).__members__[a] for a in (own, callees)]
    strategy = require(f"{_FRAMES}._FrameExecStrategy", _COMPILE)(*actions)
    require(f"{_FRAMES}.set_code_exec_strategy", _COMPILE)(code, strategy)


def inline_only(function: F) -> F:
    """Let Dynamo inline a function, but never compile it alone: its callees are compiled instead.

    One function that serves every hook would soon use up Dynamo's 8 compilations per code object.
    """
    with suppress(HookError):  # this runs at import, and only compiled programs need it
        _set_strategy(function.__code__, "SKIP", "DEFAULT")
    return function


def inline_only_within(function: Callable[..., Any]) -> None:
    """`inline_only` for each function that is defined inside `function`."""
    for constant in function.__code__.co_consts:
        with suppress(HookError):
            if isinstance(constant, CodeType):
                _set_strategy(constant, "SKIP", "DEFAULT")


def eager_unless_inlined(function: F) -> F:
    """Run a function and all that it calls as plain Python, except where Dynamo inlines it."""
    with suppress(HookError):
        _set_strategy(function.__code__, "SKIP", "SKIP")
    return function


def always_eager(function: F) -> F:
    """`torch.compiler.disable`: Dynamo breaks its graph at a call, and leaves all of it alone."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=AS_PLAIN_PYTHON)
    return eager_unless_inlined(function)


def constant_under_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`: it runs once, while Dynamo traces its caller."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# --- Asking the tracer ------------------------------------------------------------------------


def break_graph(reason: str) -> None:
    """Make Dynamo, which is tracing the caller, leave the module's call to plain Python."""
    refuse_if_too_old()
    torch._dynamo.graph_break(msg=f"{reason}. {IN_GENERATE}")


def refuse_if_too_old() -> None:
    """From traced code, raise if this torch cannot compile hooks.

    A plain `raise` there would only break the graph.
    """
    from torch._dynamo.comptime import comptime

    comptime(_demand_support)


def _demand_support(_: object) -> None:
    versions.COMPILE.demand()


def break_graph_if_written(clone: Tensor, reason: str) -> None:
    """From traced code, break the graph if the trace so far has written into `clone`."""
    from torch._dynamo.comptime import comptime

    comptime(_break_if_written)


def _break_if_written(tracer: Any) -> None:
    if tracer.get_local("clone").as_fake()._version:
        tracer.graph_break(tracer.get_local("reason").as_python_constant())


def break_graph_if_base_is_known(view: Tensor, reason: str) -> None:
    """From traced code, break the graph if `view` was made from a tensor that the model has held.

    A 3-D `linear` gives a view of a tensor that nobody else has, and that one is let through.
    """
    from torch._dynamo.comptime import comptime

    comptime(_break_if_base_is_known)


def _break_if_base_is_known(tracer: Any) -> None:
    view = tracer.get_local("view")
    sources = [node.meta.get("example_value") for node in view.as_proxy().node.all_input_nodes]
    if any(isinstance(s, Tensor) and owner_of(s) is view.as_fake()._base for s in sources):
        tracer.graph_break(tracer.get_local("reason").as_python_constant())


def break_graph_if_allowed(reason: str) -> None:
    """Break the graph, unless `fullgraph=True` would make that an error."""
    from torch._dynamo.comptime import comptime

    comptime(_break_if_allowed)


def _break_if_allowed(tracer: Any) -> None:
    root = _output_of(tracer).root_tx
    if not root.one_graph or torch.compiler.is_exporting():
        tracer.graph_break(tracer.get_local("reason").as_python_constant())


def refuse_if_told_apart(tensor: Tensor, clone: Tensor, reason: str) -> None:
    """From traced code, raise at the trace's end if `clone` cannot pass for a view of `tensor`.

    That is so if either is written later, while `tensor` is also used by something else.
    """
    from torch._dynamo.comptime import comptime

    comptime(_refuse_if_told_apart)


def _refuse_if_told_apart(tracer: Any) -> None:
    versions.COMPILE.demand()
    tensor, clone = tracer.get_local("tensor"), tracer.get_local("clone")
    fakes, reason = (tensor.as_fake(), clone.as_fake()), tracer.get_local("reason")
    node, counts = tensor.as_proxy().node, [fake._version for fake in fakes]
    users, is_shared = len(node.users), node.op == "placeholder" or fakes[0]._base is not None

    def check(_: object) -> None:
        is_written = [fake._version for fake in fakes] != counts
        if is_written and (is_shared or len(node.users) > users):
            raise HookError(reason.as_python_constant())

    _output_of(tracer).add_graph_finalizer(check)


def add_traced_tensor_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> None:
    """`tensor.register_hook`, which makes Dynamo swap its record of side effects for a copy.

    Parts of Dynamo go on reading the old record, and so miss attributes that the model sets later.
    The hook has no side effects, so we swap back.
    """
    from torch._dynamo.comptime import comptime

    comptime(_remember_side_effects)
    tensor.register_hook(hook)  # type: ignore[no-untyped-call]
    comptime(_restore_side_effects)


def _remember_side_effects(tracer: Any) -> None:
    _output_of(tracer).hookkit_side_effects = _output_of(tracer).side_effects


def _restore_side_effects(tracer: Any) -> None:
    _output_of(tracer).side_effects = vars(_output_of(tracer)).pop("hookkit_side_effects")


def read_at_each_run(owner: object, name: str) -> Any:
    """From traced code: a property of `owner` that is run as plain Python, and not traced.

    Dynamo takes the result as it takes any attribute. So before each run of the graph it reads the
    property again, on the calling thread, to check its guards and to fetch the graph's inputs.
    """
    from torch._dynamo.comptime import comptime

    value = None
    comptime(_read_at_each_run)
    return value


def _read_at_each_run(tracer: Any) -> None:
    versions.COMPILE.demand()  # each traced hook comes by here, or breaks the graph
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import VariableTracker

    frame = tracer._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    owner, name = frame.symbolic_locals["owner"].realize(), tracer.get_local("name")
    source = owner.source and AttrSource(owner.source, name.as_python_constant())
    value = getattr(owner.value, name.as_python_constant())
    frame.symbolic_locals["value"] = VariableTracker.build(frame, value, source)


def traced_version_of(tensor: Tensor) -> int:
    """From traced code, which itself sees only a symbol: the count of writes in the trace."""
    from torch._dynamo.comptime import comptime

    value = 0
    comptime(_read_version)
    return value


def _read_version(tracer: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    fake = tracer.get_local("tensor").as_fake()
    frame = tracer._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["value"] = ConstantVariable.create(
        0 if fake.is_inference() else fake._version
    )


def call_in_graph(function: Callable[[Tensor], object], tensor: Tensor) -> None:
    """From traced code: leave a call of `function` in the graph, without tracing it."""
    from torch._dynamo.comptime import comptime

    comptime(_call_in_graph)


def _call_in_graph(tracer: Any) -> None:
    function = tracer.get_local("function").as_python_constant()
    _output_of(tracer).create_proxy(
        "call_function", function, (tracer.get_local("tensor").as_proxy(),), {}
    )


def break_graph_unless(test: Callable[[Any, Any], bool], first: object, second: object) -> None:
    """From traced code, break the graph unless `test(first, second)` holds of the real objects."""
    from torch._dynamo.comptime import comptime

    comptime(_break_unless)


def _break_unless(tracer: Any) -> None:
    test = tracer.get_local("test").as_python_constant()
    if not test(_real_value(tracer, "first"), _real_value(tracer, "second")):
        tracer.graph_break("hookkit runs a hook that several modules share as plain Python")


def _real_value(tracer: Any, name: str) -> Any:
    variable = tracer.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return getattr(variable, "value", None)


def _output_of(tracer: Any) -> Any:
    return tracer._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def frame_of_compiled_call() -> FrameType:
    """From code that a graph runs: a frame that outlasts every graph of this compiled call."""
    stack = [*frames()]
    wrappers = [f for f in stack if f.f_globals.get("__name__") == "torch._dynamo.eval_frame"]
    return (wrappers or stack)[-1]


def is_in_compiled_call(since: Callable[..., Any]) -> bool:
    """Whether a compiled function has been entered since the innermost call of `since`."""
    inner = takewhile(lambda frame: frame.f_code is not since.__code__, frames())
    return any(frame.f_code.co_name == "compile_wrapper" for frame in inner)


def in_compiled_autograd() -> bool:
    """Whether the running backward pass is a compiled one, which runs no callback at its end."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


# --- Python that runs from inside a compiled graph --------------------------------------------

_libraries: list[object] = []  # an operator lasts as long as its library object


def define_effect(name: str, parameters: str, body: Callable[..., None]) -> None:
    """Define `torch.ops.hookkit.<name>`, which compilers must call in order and never drop."""
    library = torch.library.Library("hookkit", "FRAGMENT")  # type: ignore[no-untyped-call]
    tags = [torch.Tag.cudagraph_unsafe]
    library.define(f"{name}({parameters}) -> ()", tags=tags)  # type: ignore[no-untyped-call]
    library.impl(name, body, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"hookkit::{name}", lambda *_: None, lib=library)
    ordered = require("torch._library.effects.EffectType", _COMPILE).ORDERED
    require("torch.library._register_effectful_op", _COMPILE)(
        f"hookkit::{name}", ordered, lib=library
    )
    # A graph calls it through this operator, which a selective checkpoint would refuse to pass on.
    in_order = require("torch._higher_order_ops.effects.with_effects", _COMPILE)
    known = in_order.python_key_table
    for cls in "_CachingTorchDispatchMode", "_CachedTorchDispatchMode":
        if (mode := require(f"torch.utils.checkpoint.{cls}", _COMPILE)) not in known:
            in_order.py_impl(mode)(lambda _, *args, **kwargs: in_order(*args, **kwargs))
    _libraries.append(library)


def define_on_gradient(
    name: str, parameters: str, body: Callable[..., Tensor], backward: Callable[..., Any]
) -> None:
    """Define `torch.ops.hookkit.<name>`, which gives a new contiguous tensor like its last one."""
    library = torch.library.Library("hookkit", "FRAGMENT")  # type: ignore[no-untyped-call]
    tags = [torch.Tag.cudagraph_unsafe]
    library.define(f"{name}({parameters}) -> Tensor", tags=tags)  # type: ignore[no-untyped-call]
    library.impl(name, body, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    name = f"hookkit::{name}"
    torch.library.register_fake(name, lambda *args: args[-1].new_empty(args[-1].shape), lib=library)
    torch.library.register_autograd(name, backward, lib=library)
    _libraries.append(library)


# --- Guards -----------------------------------------------------------------------------------


def guard_on_hooks(module: nn.Module) -> int:
    """From traced code, make the graph hold only while the module has the hooks that it has now.

    Dynamo does not guard on an empty hook table, unless it is read through `__dict__`. A table
    with hooks is left alone: read in that way, each new id would compile anew.
    """
    if getattr(module, PRE_HOOKS) or getattr(module, FORWARD_HOOKS):
        note_hooked_trace(module)
    empty = [name for name in ALL_TABLES if not getattr(module, name)]
    return sum([len(module.__dict__[name]) for name in empty])


def _compilations_of(code: CodeType) -> list[Any]:
    entries: list[Any] = require(f"{_FRAMES}._debug_get_cache_entry_list", _COMPILE)(code)
    return entries


class _HookedTrace:
    """Code that Dynamo began to trace while modules in it had hooks.

    If a hook breaks the graph, Dynamo starts again and stops before the module's call, so what it
    compiles has no guard on the hook, and would go on serving after the hook's removal. If the
    call is in a loop or a checkpoint, Dynamo never looks at that code again. `undo` mends both.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.known = {entry.compile_id for entry in _compilations_of(code)}
        self.hooks: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()

    def holds(self, _: object = None) -> bool:
        return all(_hooks_of(module) == hooks for module, hooks in [*self.hooks.items()])

    def undo(self) -> None:
        for entry in _compilations_of(self.code):
            if entry.compile_id not in self.known and hasattr(entry.guard_manager, "root"):
                reason = ["a module has other hooks than when this was compiled"]
                entry.guard_manager.root.add_lambda_guard(self.holds, reason, None)
        _set_strategy(self.code, "DEFAULT", "DEFAULT")


_traces: dict[CodeType, _HookedTrace] = {}


def _hooks_of(module: nn.Module) -> list[object]:
    """A description of a module's hooks that stays equal if the same ones are registered anew."""
    entries = [*module.__dict__[PRE_HOOKS].values(), *module.__dict__[FORWARD_HOOKS].values()]
    return [_likeness(entry) for entry in entries]


def _likeness(hook: Any) -> object:
    hook = getattr(hook, "hook", hook)  # an adapter's
    describe = getattr(getattr(hook, "__self__", hook), "likeness", None)
    return describe() if describe else getattr(hook, "__code__", type(hook))


def note_hooked_trace(module: nn.Module) -> None:
    """From traced code, note `module`'s hooks before one may break the graph.

    See `_HookedTrace`.
    """
    from torch._dynamo.comptime import comptime

    comptime(_note_hooked_trace)


def _note_hooked_trace(tracer: Any) -> None:
    if not versions.COMPILE.is_available:
        return  # the hook is about to be refused, unless it is another library's
    code = _output_of(tracer).root_tx.f_code
    module = _real_value(tracer, "module")
    if isinstance(module, nn.Module):
        if code not in _traces:
            _traces[code] = _HookedTrace(code)
        hooks = _traces[code].hooks
        if module not in hooks:  # a trace that comes to its end has guards of its own on the hooks
            _output_of(tracer).add_graph_finalizer(lambda _: _forget(code, module))
        hooks[module] = _hooks_of(module)


def _forget(code: CodeType, module: nn.Module) -> None:
    if (trace := _traces.get(code)) is not None:
        trace.hooks.pop(module, None)
        if not trace.hooks:
            del _traces[code]


def after_hooks_changed() -> None:
    """Make Dynamo look again at code that it gave up on because of hooks which are now gone."""
    for code, trace in [*_traces.items()] if _traces else ():
        if not trace.holds():
            del _traces[code]
            trace.undo()
