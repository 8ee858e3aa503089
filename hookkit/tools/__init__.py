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

from hookkit._stored import publish
from hookkit.tools._anatomy.parts import Anatomy, anatomy
from hookkit.tools._anatomy.path_list import list_paths
from hookkit.tools._capture.capturing import capture
from hookkit.tools._monitor.monitoring import Monitor, monitor
from hookkit.tools._monitor.reading import Reading
from hookkit.tools._nans.finder import find_nans
from hookkit.tools._patch.patching import patch
from hookkit.tools._patch.skipping import skip
from hookkit.tools._records.captures import Capture
from hookkit.tools._records.comparison import Comparison, compare
from hookkit.tools._records.summary import Summary
from hookkit.tools._runtime.place import Place
from hookkit.tools._runtime.selection import Where, select
from hookkit.tools._storage.reader import load
from hookkit.tools._sweep.grid import Sweep
from hookkit.tools._sweep.sweeping import sweep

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

publish({name: globals()[name] for name in __all__})
