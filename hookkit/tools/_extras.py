"""Importing the optional packages."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from hookkit._errors import HookError


class MissingExtraError(HookError, ImportError):
    """An optional package is not installed."""


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}, from the extra hookkit[{extra}]. Run pip install {package}, "
            f'or pip install ".[{extra}]" in a clone of hookkit.'
        ) from error
