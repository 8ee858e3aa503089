"""What an older torch cannot do. Nothing here has a second implementation."""

from __future__ import annotations

from typing import NamedTuple

import torch

from hookkit._errors import IN_GENERATE, HookError
from hookkit._stored import stored

RUNNING = tuple(map(int, torch.__version__.split(".")[:2]))


@stored
class TooOldError(HookError, AssertionError):
    """The installed torch lacks a feature.

    As an `AssertionError`, Dynamo lets it through unwrapped.
    """


class Feature(NamedTuple):
    """Something that needs torch `since` or later, with advice for users of an older one."""

    name: str
    since: tuple[int, int]
    remedy: str

    @property
    def is_available(self) -> bool:
        return self.since <= RUNNING

    def demand(self) -> None:
        if not self.is_available:
            raise TooOldError(
                f"{self.name} needs torch {self.since[0]}.{self.since[1]} or later, and this is "
                f"{torch.__version__}. Upgrade torch, or {self.remedy}."
            )


COMPILE = Feature(
    "A hook or tool inside torch.compile",
    (2, 13),
    f"run the model uncompiled while it has hooks. {IN_GENERATE}",
)
"""Before, Dynamo traces no gradient hook, and torch has no operators with ordered effects."""

INSIDE_MULTI_HEAD = Feature(
    "A path inside nn.MultiheadAttention", (2, 13), "use the module's input and output paths"
)
"""Before, a function mode cannot step into a function of torch's that is written in Python."""

CONTEXT_ON_DEVICES = Feature("Context variables in a backward pass on a device", (2, 13), "")
"""Never refused. Without it, a block there serves the passes that its own thread has started."""
