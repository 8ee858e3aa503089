"""`tokens`, and each token's position in its own sequence, as read from a call of the model.

    attention_mask     0 0 1 1 1        positions    -1 -1  0  1  2       tokens[1:]   . . . x x
                       1 1 1 1 1                      0  1  2  3  4                    . x x x x

A module deep in a model is not told which of its rows are padding, or how many tokens are already
in the cache. But some module around it is given the tokens with their mask. A tool taps those
modules too, and each of their calls leaves its `Positions` to all the calls inside it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn

from hookkit._errors import UsageError
from hookkit._signature import forward_parameters
from hookkit._torch.operations import outside_modes
from hookkit._torch.tables import has_forward
from hookkit._tree.state import is_numpy
from hookkit._types import Args, Kwargs


class Tokens:
    """An `index=` that picks tokens by position. [`tokens[...]`][hookkit.tokens] gives one."""

    def __init__(self, key: SupportsIndex | Tensor | slice) -> None:
        self._is_slice = isinstance(key, slice)
        start, stop, step = (key.start, key.stop, key.step) if isinstance(key, slice) else [key] * 3
        self._start = None if start is None and self._is_slice else _position(start)
        self._stop = None if stop is None or not self._is_slice else _position(stop)
        self._step = 1 if step is None or not self._is_slice else _position(step)
        if not isinstance(self._step, int) or self._step < 1:
            raise UsageError(f"The step in tokens[...] must be a number from 1 up, not {step!r}.")

    def __repr__(self) -> str:
        ends = [self._start, self._stop][: 1 + self._is_slice] + [self._step] * (self._step != 1)
        shown = [f"tensor({e.tolist()})" if isinstance(e, Tensor) else str(e) for e in ends]
        return f"tokens[{':'.join(shown).replace('None', '')}]"


def _position(given: Any) -> int | Tensor:
    """A number, or a copy of a tensor with one for each prompt."""
    is_array = is_numpy(given) and given.ndim > 0 and given.dtype.kind in "iu"
    value = torch.tensor(given) if is_array else given
    if isinstance(value, Tensor):
        if _is_integer(value) and value.dim() <= 1 and value.numel() > 0:
            return value.to(torch.int64, copy=True).reshape(-1)
    elif isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise UsageError(
        f"tokens[...] takes a position or a slice of them, but got {given!r:.80}. A position is a "
        "whole number, or a 1-D tensor with one for each prompt. It needs no index for the batch, "
        "and further indices go beside it, as in index=(tokens[-1], 9)."
    )


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


class _TokenIndexer:
    def __getitem__(self, key: SupportsIndex | Tensor | slice) -> Tokens:
        return Tokens(key)

    def __repr__(self) -> str:
        return "hookkit.tokens"


tokens: _TokenIndexer = _TokenIndexer()
"""`tokens[key]` is an `index=` that goes by each token's position in its own sequence.

Position 0 is the first real token, under padding on either side, a cache or beams. `key` is a
position or a slice of them. A negative position counts from the end of each call, and a 1-D tensor
has a position for each prompt. The part that it picks has a row for each token.
"""


def givers_of_positions(
    model: nn.Module, selected: Collection[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    """The model, and each module in it that takes tokens and holds one of `selected`."""
    for name, module in model.named_modules():
        is_giver = module is model or (has_forward(module) and _takes_tokens(module))
        if is_giver and any(inner in selected for inner in module.modules()):
            yield name, module


def _takes_tokens(module: nn.Module) -> bool:
    names = forward_parameters(module).in_order
    return "attention_mask" in names and ("input_ids" in names or "inputs_embeds" in names)


class UnknownPositions(Exception):
    """Its message goes on from "cannot go by tokens, since"."""


class Picked(NamedTuple):
    """The tokens of one call that a `Tokens` picks, in the order of the batch."""

    rows: Tensor
    columns: Tensor
    shape: tuple[int, int]
    """The call's batch size and number of tokens."""


class Positions:
    """The positions of one call's tokens. They are worked out when they are first asked for.

    It is made before `forward` runs, since that lengthens the cache. `earlier` is that of the
    module's previous call on this thread.
    """

    def __init__(
        self, module: nn.Module, args: Args, kwargs: Kwargs, earlier: Positions | None
    ) -> None:
        parameters = forward_parameters(module)
        given = parameters.by_name(args, kwargs)
        named = [given.get("input_ids"), given.get("inputs_embeds")]
        first = next(iter(given.values()), None)
        if isinstance(first, Tensor) and first.dim() == 2 and _is_integer(first):
            named += [] if _takes_tokens(module) else [first]
        inputs = next((each for each in named if isinstance(each, Tensor) and each.dim() > 1), None)
        self.has_tokens, self._owner = inputs is not None, type(module).__name__
        self._shape = (0, 0) if inputs is None else (inputs.shape[0], inputs.shape[1])
        self._device = None if inputs is None else inputs.device
        self._has_two_sequences = "decoder_input_ids" in parameters.in_order
        self._mask, self._ids = given.get("attention_mask"), given.get("position_ids")
        if isinstance(self._mask, Mapping):  # one for each kind of layer
            self._mask = next((each for each in self._mask.values() if each is not None), None)
        self._cached = _cached_tokens(given)
        has_cache_alone = self._mask is None and self._ids is None and self._cached != 0
        self._earlier: Positions | None = None
        """If this call has only a cache to go by, the call that began to fill it."""
        if earlier is not None and has_cache_alone:
            self._earlier = earlier._earlier or earlier
        self._picked: dict[Tokens, Picked] = {}

    def _refuse(self, problem: str) -> NoReturn:
        raise UnknownPositions(f"this call of {self._owner} {problem}")

    @cached_property
    def _all(self) -> Tensor:
        """`(batch, tokens)`, negative at the padding."""
        mask, (batch, count) = self._mask, self._shape
        if self._has_two_sequences:
            self._refuse("has an encoder's and a decoder's tokens. Select a module inside one.")
        if not self.has_tokens:
            self._refuse("has no input_ids, inputs_embeds or first argument of 2-D integers.")
        if mask is None:
            found = self._position_ids()
            return (self._after_cache() if found is None else found).expand(batch, count)
        if isinstance(mask, Tensor) and mask.dim() == 4:
            return self._under_square_mask(mask).expand(batch, count)
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] < count:
            kind = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            self._refuse(f"has the attention_mask {kind}. Pass one of shape (batch, position).")
        end = mask.shape[1]
        # Under a static cache, the mask may go on with zeros for the places that are still empty.
        if self._cached is not None and (filled := self._cached + count) < end:
            end = end if mask[:, filled:].any() else filled
        return _counted(mask > 0)[:, end - count : end].expand(batch, count)

    def _position_ids(self) -> Tensor | None:
        ids = self._ids
        if isinstance(ids, Tensor) and ids.dim() == 3:
            # Of a vision-language model's, three are places in an image, and a fourth may lead.
            ids = ids[0] if len(ids) == 4 else None
        return ids.reshape(-1, self._shape[1]) if isinstance(ids, Tensor) else None

    def _after_cache(self) -> Tensor:
        """The positions of a call with no padding, which go on from what the cache holds."""
        if self._cached is None:
            self._refuse("has a cache of unknown length. Pass position_ids, or use no cache.")
        if self._earlier is not None and bool((self._earlier._all < 0).any()):
            self._refuse("has only a cache, which holds padding. Give it prompts of one length.")
        return torch.arange(self._shape[1], device=self._device)[None] + self._cached

    def _under_square_mask(self, mask: Tensor) -> Tensor:
        """The positions under a mask of queries by keys, which a static cache needs."""
        ids, count = self._position_ids(), self._shape[1]
        sees = mask[:, 0] if not mask.is_floating_point() else mask[:, 0] > -1e3
        if sees.shape[-1] == count and self._cached == 0:  # each real token sees itself
            is_real = sees.expand(-1, count, -1).diagonal(dim1=1, dim2=2).bool()
            positions = _counted(is_real) if ids is None else ids.where(is_real, -1)
            before, after = positions[:, :-1], positions[:, 1:]
            # A position is one more than the one before it, or begins a packed sequence.
            is_sound = ((after == before + 1) | ((after == 0) & (before > 0))).where(
                before >= 0, after <= 0
            )
        elif ids is not None:  # padding has the id 0, so only a real last token's can be trusted
            positions = ids[:, -1:] + torch.arange(1 - count, 1, device=ids.device)
            is_sound = ids == positions.where(positions >= 0, ids[:, :1])
            positions = positions.where(sees[:, -1].any(-1, keepdim=True), -1)
        else:
            positions = self._after_cache()
            is_sound = sees[:, -1].sum(-1) == positions[:, -1] + 1
        if not bool(is_sound.all()):
            self._refuse(
                "has a 4-D attention_mask whose padding is not all on the left, or that does not "
                "go with its position_ids. Use a 2-D mask and no static cache, or pad on the left."
            )
        return positions

    def picked_by(self, key: Tokens) -> Picked:
        """Worked out once for each call of the model, however many modules ask."""
        if key not in self._picked:
            with outside_modes(), torch.inference_mode(False):
                rows, columns = self._is_picked(key).nonzero(as_tuple=True)
            self._picked[key] = Picked(rows, columns, self._shape)
        return self._picked[key]

    def _is_picked(self, key: Tokens) -> Tensor:
        at = self._all
        start = 0 if key._start is None else self._for_each_row(key._start)
        if not key._is_slice:
            return (at >= 0) & (at == start)
        picked = (at >= 0) & (at >= start)
        if key._stop is not None:
            picked &= at < self._for_each_row(key._stop)
        if key._step != 1:
            picked &= (at - torch.as_tensor(start).clamp(min=0)) % key._step == 0
        return picked

    def _for_each_row(self, position: int | Tensor) -> int | Tensor:
        """`position`, ready to compare with `_all`, and counted from the front."""
        at = self._all
        if isinstance(position, int) and position >= 0:
            return position
        given = torch.as_tensor(position, device=at.device).reshape(-1, 1)
        if len(at) % len(given):
            self._refuse(
                f"has {len(at)} rows, and tokens[...] has {len(given)} numbers. Give one for each "
                "prompt."
            )
        if len(given) < len(at):  # `generate` repeats each prompt in place, for beams and samples
            given = given.repeat_interleave(len(at) // len(given), 0)
        if bool((position < 0).any()) if isinstance(position, Tensor) else True:
            if bool(((at[:, 1:] >= 0) & (at[:, 1:] <= at[:, :-1])).any()):
                self._refuse(
                    "packs several sequences into a row, which then has no one end to count from. "
                    "Use positions from 0 up."
                )
            return given.where(given >= 0, given + at.amax(1, keepdim=True) + 1)
        return given


def _counted(is_real: Tensor) -> Tensor:
    return is_real.cumsum(1) * is_real - 1


def _cached_tokens(arguments: Kwargs) -> int | None:
    """How many tokens the cache among a call's arguments holds, or `None` if it does not say."""
    for value in arguments.values():
        if hasattr(value, "get_seq_length"):
            return int(value.get_seq_length())
    caches = [value for name, value in arguments.items() if "cache" in name or "past" in name]
    return 0 if all(value is None or isinstance(value, bool) for value in caches) else None
