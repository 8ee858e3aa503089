"""Tools for the jobs that people write hooks for. `hookkit` exports them all.

Each job has a folder that can be read by itself, starting from its `__init__.py`:

    _capture    `capture` records values and gradients
    _patch      `patch` replaces a value, and `skip` leaves a module out
    _sweep      `sweep` runs a patch for each module and index, faster than a loop
    _monitor    `monitor` keeps running statistics
    _nans       `find_nans` says where a NaN first appeared
    _anatomy    `anatomy` and `list_paths` show what a model is made of
    _storage    captures on disk, and `load`

The tools share four folders. Read `_runtime` first, since it defines tap, call, pass and path:

    _runtime    a tool's `with` block, its calls, the choice of modules, and paths
    _records    taking values, keeping them and showing them: `Capture`, tables, `compare`
    _inside     values inside a `forward`: operations, and the parts of an attention
    _numbers    statistics of tensors that do not wait for a device
"""

from hookkit._stored import publish
from hookkit.tools._anatomy.parts import Anatomy, BlockRow, anatomy
from hookkit.tools._anatomy.path_list import PathList, PathRow, list_paths
from hookkit.tools._capture.capturing import capture
from hookkit.tools._monitor.monitoring import Monitor, monitor
from hookkit.tools._monitor.reading import Reading, ReadingRow
from hookkit.tools._nans.finder import find_nans
from hookkit.tools._patch.patching import patch
from hookkit.tools._patch.skipping import skip
from hookkit.tools._records.captures import Capture
from hookkit.tools._records.comparison import Comparison, ComparisonRow, compare
from hookkit.tools._records.summary import Summary, SummaryRow
from hookkit.tools._runtime.place import Place
from hookkit.tools._runtime.selection import Where, select
from hookkit.tools._runtime.tokens import Tokens, tokens
from hookkit.tools._storage.reader import load
from hookkit.tools._sweep.grid import CellList, CellRow, Sweep
from hookkit.tools._sweep.sweeping import sweep

__all__ = [
    "Anatomy",
    "BlockRow",
    "Capture",
    "CellList",
    "CellRow",
    "Comparison",
    "ComparisonRow",
    "Monitor",
    "PathList",
    "PathRow",
    "Place",
    "Reading",
    "ReadingRow",
    "Summary",
    "SummaryRow",
    "Sweep",
    "Tokens",
    "Where",
    "anatomy",
    "capture",
    "compare",
    "find_nans",
    "list_paths",
    "load",
    "monitor",
    "patch",
    "select",
    "skip",
    "sweep",
    "tokens",
]

publish({name: globals()[name] for name in __all__})
