"""What tensor and pipeline parallelism put on a module, and around its calls."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import nn

from hookkit._torch import frames


def is_dtensor(value: object) -> bool:
    """Importing the class takes half a second, and no program has one without that import."""
    api = sys.modules.get("torch.distributed.tensor._api")
    return api is not None and isinstance(value, api.DTensor)


def converts_for_parallelism(hook: object) -> bool:
    """Whether `parallelize_module` registered this, to turn plain tensors to `DTensor`s or back."""
    return getattr(hook, "__module__", None) in (
        "torch.distributed.tensor._api",
        "torch.distributed.tensor.parallel.style",
    )


def output_layout(module: nn.Module) -> tuple[Any, Any] | None:
    """The mesh and placements of the `DTensor` of which a parallel layer returns the local part."""
    for hook in filter(converts_for_parallelism, module._forward_hooks.values()):
        scope = inspect.getclosurevars(hook).nonlocals if inspect.isfunction(hook) else {}
        bound: Any = getattr(scope.get("output_fn"), "args", ())  # the layouts, use_local_output
        if len(bound) == 2 and isinstance(bound[0], tuple) and "device_mesh" in scope:
            return scope["device_mesh"], bound[0]
    return None


_INFERRING = "_forward_metadata_inference", "_shape_inference"


def in_shape_inference() -> bool:
    """Whether a pipeline stage is calling its module on uninitialised memory, to learn shapes."""
    stage = sys.modules.get("torch.distributed.pipelining.stage")
    return stage is not None and any(
        frame.f_code.co_name in _INFERRING and frame.f_globals is vars(stage) for frame in frames()
    )
