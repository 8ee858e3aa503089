"""Tools for the jobs that people write hooks for. `hookkit` exports them all.

There is a file for each tool. They share:

    _block      hooks that last for one block, and follow each call and its recomputation
    _traced     the same from inside a compiled graph
    _paths      reading and replacing the value at a path
    _observer   takes values and gradients, and hands them to a store (`capture`, `monitor`)
    _frozen     starts a graph where a frozen model has none
    _records    what was recorded, and `Capture`, which reads it
    _stores     the store in memory; `_storage/` has the one on disk
    _numbers, _summary, _figures    statistics and plots
"""

from hookkit._calls.paths import Place
from hookkit.tools._capture import capture
from hookkit.tools._compare import Comparison, compare
from hookkit.tools._list_paths import list_paths
from hookkit.tools._monitor import Monitor, Reading, monitor
from hookkit.tools._nans import find_nans
from hookkit.tools._patch import patch
from hookkit.tools._records import Capture
from hookkit.tools._reports.summary import Summary
from hookkit.tools._select import Where, select
from hookkit.tools._storage.reader import load

__all__ = [
    "Capture",
    "Comparison",
    "Monitor",
    "Place",
    "Reading",
    "Summary",
    "Where",
    "capture",
    "compare",
    "find_nans",
    "list_paths",
    "load",
    "monitor",
    "patch",
    "select",
]
