"""The values that a `Capture` holds for one module, as the source of an edit."""

from __future__ import annotations

from typing import Any

from torch import nn

from hookkit._errors import HookError, SelectionError
from hookkit._signature import forward_parameters
from hookkit._text import module_label
from hookkit._tree.walk import is_under
from hookkit.tools._records.captures import Capture, records_of
from hookkit.tools._runtime import paths
from hookkit.tools._runtime.paths import Path


class Recorded:
    """What a capture holds for one module and path. It raises at once if there is nothing."""

    def __init__(self, tool: str, capture: Capture, name: str, module: nn.Module, at: Path) -> None:
        self._tool, self._capture, self._name = tool, capture, name
        records = records_of(capture)
        if (known := records.name_for(name)) is None:
            raise SelectionError(
                f"{tool}: the capture has no {module_label(name)!r}. It has "
                f"{[*records.selection.at][:8]}. Capture that module too, or select fewer here."
            )
        self.holds_parts = records.selection.part is not None
        """Whether the capture was made with an index, and so is not to be indexed again."""
        held = records.selection.at[known]
        held = [held] if isinstance(held, str) else held
        wanted = _spelled_out(at, module)
        spelled = {text: _spelled_out(paths.parse(text), module) for text in held}
        around = [text for text, each in spelled.items() if is_under(wanted, [each])]
        if not around:
            raise HookError(
                f"{tool}: the capture has no {at.text!r} of {module_label(name)!r}, only {held}. "
                f"Capture it with at={at.text!r}, or choose another path here."
            )
        self._path, self._rest = around[0], wanted.removeprefix(spelled[around[0]])
        self.is_constant = not records.is_recording and len(self._calls()) == 1
        self.constant = self._read(0) if self.is_constant else None
        """The value of a capture that has ended with one call."""

    def for_call(self, number: int) -> Any:
        """The value for the call with this number. A capture of one call serves every call."""
        if self.is_constant:
            return self.constant
        count = len(self._calls())
        if count > 1 and number >= count:
            raise HookError(
                f"{self._tool}: this is call {number} of {module_label(self._name)!r}, and the "
                f"capture holds only {count} calls. Capture as many, or choose some with calls=."
            )
        return self._read(number if count > 1 else 0)

    def _calls(self) -> list[Any]:
        try:
            return self._capture._of(self._name)
        except SelectionError as error:
            raise SelectionError(f"{self._tool}: {error}") from None

    def _read(self, position: int) -> Any:
        value = self._capture._read_at(self._calls()[position], self._path)
        return paths.value_at(value, self._path.partition(".")[0] + self._rest, self._name)


def _spelled_out(path: Path, module: nn.Module) -> str:
    """One spelling for each place: `input.0` by its name, and `ops.add.0` with its `output`."""
    if path.point:
        return f"{path.point}.{path.within}"
    return (
        forward_parameters(module).locate({}, path.text)[1] if path.side == "input" else path.text
    )
