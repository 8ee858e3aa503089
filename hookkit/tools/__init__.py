"""Tools for the jobs that people write hooks for. `hookkit` exports them all."""

from hookkit.tools._capture import capture
from hookkit.tools._compare import compare
from hookkit.tools._nans import find_nans
from hookkit.tools._patch import patch
from hookkit.tools._records import Capture
from hookkit.tools._select import select
from hookkit.tools._storage.reader import load

__all__ = ["Capture", "capture", "compare", "find_nans", "load", "patch", "select"]
