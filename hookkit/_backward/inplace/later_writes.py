"""Reading from a base's history which writes came after a view of it was returned.

    s = h + 1        Add
    h.add_(1)        Add as well: in the graph, a write looks like any other use of h

Only `h.grad_fn` tells the two apart, and `h` is often gone before backward. So we also look when
the view is freed, which is the last moment at which its base is sure to be there.
"""

from __future__ import annotations

import weakref
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hookkit._backward.collect.totals import LATER
from hookkit._backward.inplace.custom_writes import BEFORE_CUSTOM_WRITE
from hookkit._backward.nodes import first_inputs
from hookkit._torch.engine import metadata_of, node_number
from hookkit._torch.tensors import version_of

CARRIED_BACK = "hookkit.carried_back"
"""In the metadata of a node that we made to repeat a reshape, and that stands for no write."""


class LaterWrites:
    """The writes from now on into a base that is no leaf. It does not keep the base alive."""

    first: int | None = None
    """The number of the base's next node, if it had one by the time that it was last seen."""
    is_first_recorded = False
    """Whether `first` is known to have come before any write that left no node."""

    def __init__(self, base: Any) -> None:
        self.base, self.version = weakref.ref(base), version_of(base)
        self._number = node_number(base.grad_fn)

    def look(self, _: object = None) -> None:
        base = self.base()
        if self.first is None and base is not None and version_of(base) != self.version:
            later = takewhile(lambda n: node_number(n) != self._number, first_inputs(base.grad_fn))
            for node in later:
                if LATER not in metadata_of(node):
                    self.first = node_number(node)
            self.is_first_recorded = self.all_have_nodes(base)

    def all_have_nodes(self, base: Tensor) -> bool:
        """False if one is left over. Reshaping a view counts as a write, but leaves no node."""
        unexplained = version_of(base) - self.version
        for node in first_inputs(base.grad_fn):
            metadata = metadata_of(node)
            unexplained -= BEFORE_CUSTOM_WRITE in metadata  # a custom write counts twice
            if unexplained <= 0 or node_number(node) == self._number:
                return unexplained <= 0
            if metadata.keys().isdisjoint((LATER, CARRIED_BACK)):
                unexplained -= 1 + isinstance(node, BackwardCFunction)
        return True
