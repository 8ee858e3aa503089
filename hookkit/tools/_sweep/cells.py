"""The patches that a sweep runs. A cell is one index into the swept dimensions of one module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hookkit._errors import HookError, UsageError
from hookkit._text import module_label
from hookkit._tree.state import is_numpy
from hookkit._tree.walk import leaves, map_leaves
from hookkit.tools._patch.edit import Edit
from hookkit.tools._patch.patching import Patch
from hookkit.tools._runtime.indexing import Index, tokens_in
from hookkit.tools._runtime.passes import ModelPass
from hookkit.tools._runtime.paths import Path
from hookkit.tools._runtime.selection import Choice
from hookkit.tools._runtime.tokens import Positions
from hookkit.tools._runtime.tool import Call, Tap
from hookkit.tools._sweep.batches import copy_of, is_repeated, shapes_of
from hookkit.tools._sweep.checks import SHORTCUT, ShortcutError, distance
from hookkit.tools._sweep.targets import Cell, PartEdit, Target, coordinates


class NotBatchedError(ShortcutError):
    """The target does not have the batch as its first dimension, so cells cannot share a call."""


class SweepPatch(Patch):
    """The user's patch. It is entered again for each call of the model, in one of four roles.

    `surveying`, `estimating`, `editing` and `editing_all` each set a role and return the patch.
    """

    name = "sweep"

    def __init__(
        self, choice: Choice, edit: Any, at: Path, over: Sequence[int], part: Index | None
    ) -> None:
        super().__init__(choice, edit, at, None, None)
        if any(each.holds_parts for each in self._recorded.values()):
            raise UsageError(
                "sweep: this capture was made with index=, and so has no part for each cell. "
                "Capture the whole value, from prompts that are padded as these are."
            )
        self.is_traceable, self._over = False, tuple(over)
        self._part, self.goes_by_tokens = part, tokens_in(part) is not None
        """The user's `index=`. `Patch` does not get it, since it would apply it to a batch."""
        self.targets: dict[str, Target] = {}
        self.own_pass: ModelPass | None = None
        """A pass with the user's own inputs, so that `Place.inputs` never shows repeated ones."""
        self._only: str | None = None
        self._role: Callable[[SweepPatch, Call[None], Any], Any] = SweepPatch._edit_in_turn
        """What `edited` does. A bound method would make a cycle that keeps the targets alive."""
        self._calls_made: Counter[str] = Counter()
        self._calls_held = {name: len(edit._of(name)) for name in self._recorded}

    def surveying(self, clock: Callable[[], int]) -> SweepPatch:
        """Edit nothing, and fill in `targets`. `clock` gives the number of calls that ended."""
        self._only, self._role = None, partial(SweepPatch._survey, clock=clock)
        return self

    def estimating(self, examples: int) -> SweepPatch:
        """Apply every cell's edit with a strength of zero, whose gradient can then be taken."""
        self._only, self._role = None, partial(SweepPatch._edit_at_zero_strength, examples=examples)
        return self

    def editing(self, name: str, cells: Sequence[Cell | None]) -> SweepPatch:
        """Edit one module, with a share of the batch for each cell. `None` gets no edit."""
        self._only, self._role = name, partial(SweepPatch._edit_each, cells=cells)
        return self

    def editing_all(self) -> SweepPatch:
        """Apply the edits of all cells of all modules in one call."""
        self._only, self._role = None, SweepPatch._edit_in_turn
        return self

    def taps(self) -> Iterator[Tap]:
        return (tap for tap in super().taps() if self._only in (None, tap.name))

    def conclude(self, error: BaseException | None, ran: set[str] | None) -> bool:
        silent = [name for name in self.choice.modules if name not in self.targets]
        if error is None and silent:
            raise HookError(
                f"sweep: {', '.join(map(module_label, silent[:8]))} never reached {self.at.text!r} "
                "for these inputs, so there is nothing to patch. Leave them out of the selection."
            )
        made, self._calls_made = self._calls_made, Counter()
        for name, count in made.items():
            if error is None and (held := self._calls_held.get(name, 0)) > count:
                raise HookError(
                    f"sweep: the capture holds {held} calls of {module_label(name)!r}, and the "
                    f"model makes {count} for these inputs. Capture only the matching run."
                )
        return False

    def unreached(self, name: str) -> UsageError:
        return UsageError(
            f"sweep: the metric's gradient does not reach {self._place(name)}, so there is no "
            "estimate. It may be under no_grad or a reentrant checkpoint, be detached, or be "
            "unused. Leave out estimate=True, or leave out that module."
        )

    def _place(self, name: str) -> str:
        return f"{self.at.text!r} of {module_label(name)!r}"

    def edited(self, call: Call[None], old: Any, edit: Edit) -> Any:
        return self._role(self, call, old)

    def _edit_one(
        self, call: Call[None], old: Any, cell: Cell, positions: Positions | None = None
    ) -> Any:
        target = self.targets[call.name]
        edit = Edit(self.name, call.name, self.at, target.index_of(cell))
        if self._part is not None:
            edit = PartEdit(self.name, call.name, self.at, self._part, positions or call.positions)
            if not edit.choose(leaves(old)[0][1], target, cell):
                return old
        if (whole := self._whole_tensors(old)) is not None:
            return edit.by_recorded(old, whole)
        model_pass, call.model_pass = call.model_pass, self.own_pass
        try:
            return super().edited(call, old, edit)
        finally:
            call.model_pass = model_pass

    # --- What an edit means -------------------------------------------------------------------

    def _tensor_pairs(self, old: Any) -> list[tuple[Tensor | None, Tensor]]:
        """Pairs each tensor in `old` with the tensor that a constant edit has for it, if any."""
        if not (self._over or self._part) or callable(self.edit):
            return []
        edit = torch.tensor(self.edit, device="cpu") if is_numpy(self.edit) else self.edit
        given = dict(leaves(edit))
        return [(given.get("", given.get(path)), tensor) for path, tensor in leaves(old)]

    def _whole_tensors(self, old: Any) -> Any:
        """A constant edit in the structure of `old`, if it has all of `old`'s dimensions.

        Each cell then takes its own part of the constant, as from a capture. Otherwise `None`.
        """
        pairs = self._tensor_pairs(old)
        if not pairs or any(new is None or new.dim() != own.dim() for new, own in pairs):
            return None
        news = iter(pairs)
        return map_leaves(lambda _: next(news)[0], old)

    def _require_one_meaning(self, call: Call[None], old: Any) -> None:
        """Refuse an edit whose shape does not fit, or fits a cell and the whole differently."""
        is_capture = call.options is not None
        whole = call.options.for_call(call.number) if is_capture else self._whole_tensors(old)
        shapes, place = shapes_of(whole), self._place(call.name)
        for path, own in shapes_of(old).items():
            shape = shapes.get(path, own)
            if len(shape) != len(own) or not _broadcasts(shape, own):
                raise HookError(
                    f"sweep: the {'capture' if is_capture else 'edit'} has the shape "
                    f"{tuple(shape)}, and {place} has {tuple(own)}. Each size must be the same, or "
                    "1. Use prompts of one length, and take a mean with keepdim=True."
                )
        for new, value in self._tensor_pairs(old) if whole is None else ():
            wholes = [value.shape]
            if self._part and self._over:
                wholes.append(self._edit_of_all(call).part_of(value).shape)
            if new is None or not any(_broadcasts(new.shape, each) for each in wholes):
                continue
            # Shapes are aligned at their ends. A cell lacks the swept dimensions, so whatever lies
            # at or before the last of those would go to another dimension of a cell. An index may
            # drop any that is before the features.
            last = max(dim % value.dim() for dim in self._over) if self._over else -1
            last = max(last, value.dim() - 2) if self._part else last
            if any(size != 1 for size in new.shape[: max(last + 1 + new.dim() - value.dim(), 0)]):
                raise HookError(
                    f"sweep: the edit has the shape {tuple(new.shape)}, which fits all cells of "
                    f"{place} together, but would mean something else for one cell. Give it "
                    f"all {value.dim()} dimensions of {tuple(value.shape)}, with a size of 1 "
                    "where it is the same, as keepdim=True does for a mean of the whole value."
                )

    # --- Without an edit ----------------------------------------------------------------------

    def _target_for(self, call: Call[None], old: Any, calls_before: int) -> Target:
        """The module's `Target`, after checking that `over` and the edit fit the value `old`."""
        place = self._place(call.name)
        self._calls_made[call.name] = call.number + 1
        Edit(self.name, call.name, self.at, None).require_shapes(old)
        shapes = [tensor.shape for _, tensor in leaves(old)]
        if (self._over or self._part is not None) and not shapes:
            raise UsageError(f"sweep: {place} has no tensor for over= or index= to apply to.")
        for shape in shapes:
            if not all(-len(shape) <= dim < len(shape) for dim in self._over):
                raise UsageError(
                    f"sweep: over={self._over} names a dimension that {place} lacks. It has the "
                    f"shape {tuple(shape)}."
                )
            if len({dim % len(shape) for dim in self._over}) < len(self._over):
                raise UsageError(f"sweep: over={self._over} names one dimension of {place} twice.")
        found = [tuple(shape[dim] for dim in self._over) for shape in shapes] or [()]
        known = next(iter(self.targets.values())).sizes if self.targets else found[0]
        if {*found} != {known}:
            raise UsageError(
                f"sweep: over={self._over} has the sizes {next(s for s in found if s != known)} "
                f"for {place}, and {known} for a value before it, which make no grid. Sweep them "
                "apart, or name one tensor with at=."
            )
        self._require_one_meaning(call, old)
        if self._part is not None:
            self._edit_of_all(call).require_one_meaning(old)
        # An index counts from the front or from the back, so mixed dimensions count from the front.
        is_mixed = min(self._over, default=0) < 0 <= max(self._over, default=0)
        dims = tuple(dim % len(shapes[0]) for dim in self._over) if is_mixed else self._over
        changes = torch.zeros(known, dtype=torch.bool, device="cpu")
        return self.targets.setdefault(call.name, Target(calls_before, known, dims, changes))

    def _edit_of_all(self, call: Call[None]) -> Edit:
        return Edit(self.name, call.name, self.at, self._part, call.positions)

    def _survey(self, call: Call[None], old: Any, clock: Callable[[], int]) -> Any:
        """Note the target's shapes, and which cells the edit would leave as they are."""
        target = self._target_for(call, old, clock())
        if not target.shapes:
            target.first_value = copy_of(old)
        target.shapes.append(shapes_of(old))
        target.positions.append(call.positions)
        if (new := self._edit_all_at_once(call, old)) is not None:
            for (_, before), (_, after) in zip(leaves(old), leaves(new), strict=True):
                target.changes |= _by_cell(before != after, target.dims).cpu() > 0
        elif self._part is not None:
            edit = PartEdit(self.name, call.name, self.at, self._part, call.positions)
            target.changes |= edit.cells_with_a_part(leaves(old)[0][1], target)
        else:
            target.changes.fill_(True)
        return old

    def _edit_all_at_once(self, call: Call[None], old: Any) -> Any:
        """`old` with all cells edited in one step, or `None` if they must be edited one by one.

        One step is right for a number, and for a capture of the same shapes.
        """
        if not leaves(old):
            return None
        if isinstance(self.edit, int | float):
            whole = map_leaves(lambda tensor: torch.full_like(tensor, self.edit), old)
        else:
            whole = call.options.for_call(call.number) if call.options else None
        if shapes_of(whole) != shapes_of(old):
            return None
        return self._edit_of_all(call).by_recorded(old, whole)

    def _edit_at_zero_strength(self, call: Call[None], old: Any, examples: int) -> Any:
        """Give `old + strength * (new - old)`, where each cell has a strength of 0.

        The model's results stay the same, and the metric's gradient with respect to a cell's
        strength is the first-order effect of editing that cell. The rows are divided evenly among
        the `examples`, each of which has a strength of its own.
        """
        target = self._target_for(call, old, 0)
        if not torch.is_grad_enabled():
            raise self.unreached(call.name)
        with torch.no_grad():
            new = self._edit_all_at_once(call, old)
            if new is None:
                new = copy_of(old)
                for cell in target.cells():
                    index = target.index_of(cell) or ...
                    one = self._edit_one(call, old, cell)
                    for (_, whole), (_, part) in zip(leaves(new), leaves(one), strict=True):
                        whole[index] = part[index]
        news = iter(leaves(new))

        def blended(tensor: Tensor) -> Tensor:
            after = next(news)[1]
            if not tensor.is_floating_point():
                raise UsageError(
                    f"sweep: {self._place(call.name)} is {tensor.dtype}, "
                    "which has no gradient to estimate with. Leave out estimate=True."
                )
            if target.strength is None:
                wide = torch.promote_types(tensor.dtype, torch.float32)
                # If the rows are cells too, there would be a strength for each pair of rows.
                has_rows = any(dim % tensor.dim() == 0 for dim in target.dims)
                zeros = tensor.new_zeros((*target.sizes, 1 if has_rows else examples), dtype=wide)
                target.strength = zeros.requires_grad_()
            # An infinite value, such as a masked score, has no slope.
            change = torch.where(tensor.isfinite(), after - tensor.detach(), 0)
            if not change.isfinite().all():
                raise UsageError(
                    f"sweep: the edit makes {self._place(call.name)} "
                    "infinite or NaN, and such a step has no estimate. Leave out estimate=True."
                )
            return tensor + (_spread(target.strength, target.dims, tensor) * change).to(
                tensor.dtype
            )

        return Edit(self.name, call.name, self.at, None).fitted(old, map_leaves(blended, old))

    # --- With edits ---------------------------------------------------------------------------

    def _edit_in_turn(self, call: Call[None], old: Any) -> Any:
        if (new := self._edit_all_at_once(call, old)) is not None:
            return Edit(self.name, call.name, self.at, None).fitted(old, new)
        for cell in self.targets[call.name].cells():
            old = self._edit_one(call, old, cell)
        return old

    def _edit_each(self, call: Call[None], old: Any, cells: Sequence[Cell | None]) -> Any:
        """Split `old` into a share for each cell, edit each share, and join them again."""
        if len(cells) == 1:
            return old if cells[0] is None else self._edit_one(call, old, cells[0])
        target, times = self.targets[call.name], len(cells)
        shapes = target.shapes[call.number] if call.number < len(target.shapes) else {}
        tensors = leaves(old)
        if not (tensors and all(is_repeated(t, times, shapes.get(path)) for path, t in tensors)):
            raise NotBatchedError
        shares = [map_leaves(lambda t, at=at: t.chunk(times)[at], old) for at in range(times)]  # type: ignore[misc]
        edited = [
            share
            if cell is None
            else self._edit_one(call, share, cell, target.positions[call.number])
            for share, cell in zip(shares, cells, strict=True)
        ]
        if any(shapes_of(each) != shapes for each in edited):
            raise NotBatchedError
        if call.number == 0:  # Nothing was edited before, so each share must be a plain call's.
            error = max(distance(shares[at], target.first_value) for at in (0, -1))
            if error and error > SHORTCUT * max(map(distance, edited, shares)):
                raise NotBatchedError
        columns = zip(*([tensor for _, tensor in leaves(each)] for each in edited), strict=True)
        joined = map_leaves(lambda _: torch.cat(next(columns)), edited[0])
        return Edit(self.name, call.name, self.at, None).fitted(old, joined)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _by_cell(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Sum `tensor` over all dimensions but `dims`, which leaves one number for each cell."""
    front = tensor.movedim(tuple(dims), tuple(range(len(dims))))
    return front.reshape(*front.shape[: len(dims)], -1).sum(-1)


def _spread(strength: Tensor, dims: Sequence[int], over: Tensor) -> Tensor:
    """From a number for each cell and example, one for each element, which broadcasts."""
    if over.dim() == 0:
        return strength[0]
    rows, *cells = coordinates(over.shape, [0, *dims])
    return strength[(*cells, rows * strength.shape[-1] // max(len(over), 1))]
