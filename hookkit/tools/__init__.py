"""Tools for the jobs that people write hooks for. `hookkit` exports them all.

There is a file for each tool, which stands on `hookkit._calls`. They share:

    _select       which modules a tool is for
    _paths        `Place`
    _editing/     from an old value to a new one (`patch`, `skip`, `sweep`)
    _finders/     blocks, streams and MLPs, from the flow of data (`anatomy`)
    _sweeping/    the shortcuts of `sweep`, and their checks
    _recording/   takes values and gradients, and hands them to a store (`capture`, `monitor`)
    _records      what was recorded, and `Capture`, which reads it; `_calls` is its lazy list
    _stores       the store in memory; `_storage/` has the one on disk
    _statistics/, _reports/    numbers, and the tables and plots that show them
"""

from hookkit.tools._anatomy import Anatomy, anatomy
from hookkit.tools._capture import capture
from hookkit.tools._compare import Comparison, compare
from hookkit.tools._list_paths import list_paths
from hookkit.tools._monitor import Monitor, monitor
from hookkit.tools._nans import find_nans
from hookkit.tools._patch import patch
from hookkit.tools._paths import Place
from hookkit.tools._records import Capture
from hookkit.tools._reports.grid import Sweep
from hookkit.tools._reports.reading import Reading
from hookkit.tools._reports.summary import Summary
from hookkit.tools._select import Where, select
from hookkit.tools._skip import skip
from hookkit.tools._storage.reader import load
from hookkit.tools._sweep import sweep

__all__ = [
    "Anatomy",
    "Capture",
    "Comparison",
    "Monitor",
    "Place",
    "Reading",
    "Summary",
    "Sweep",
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
]
