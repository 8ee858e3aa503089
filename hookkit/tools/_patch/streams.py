"""What a module that is skipped hands on: its own result, with each stream as it came in.

Only running a module tells what it returns. A tensor in its result that has the shape of an
argument is taken for that argument's stream. All else stays, since the caller may need it:

    hidden, bias = block(hidden, mask)        `hidden` comes back unchanged, `bias` is the block's
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hookkit._torch.dynamo import traced_version_of
from hookkit._torch.tensors import version_of
from hookkit._tree.walk import leaves, map_leaves
from hookkit.tools._runtime.indexing import refuse

OUTPUTS = "outputs=lambda x, *args, **kwargs: (x, None)"
"""The remedy that `skip`'s messages show."""


class _Argument:
    """One tensor among the arguments, and a copy of it from before the call."""

    def __init__(self, tensor: Tensor, *, is_protected: bool) -> None:
        self.tensor, self.copy = tensor, tensor.clone()
        self.given = tensor.clone() if is_protected else tensor
        """What the module gets in its place."""
        self._writes = _writes_to(self.given)

    def was_written(self) -> bool:
        if self._writes is not None:
            return _writes_to(self.given) != self._writes
        if self.given.is_nested or self.given.shape != self.copy.shape:
            return not self.given.is_nested
        return bool(((self.given != self.copy) & ~self.copy.isnan()).any())


def _writes_to(tensor: Tensor) -> int | None:
    """A tensor's version counter, or `None` for a tensor from inference mode, which has none."""
    if is_dynamo_compiling():
        return traced_version_of(tensor)
    return None if tensor.is_inference() else version_of(tensor)


def _shape_of(tensor: Tensor) -> object:
    return "nested" if tensor.is_nested else tensor.shape


class Streams:
    """Copies a skipped call's arguments before it runs, and puts them into its result after.

    `arguments` are in the order of `forward`'s parameters. `who` names the module in messages.
    """

    def __init__(self, who: str, arguments: list[Any]) -> None:
        if not arguments:
            refuse(f"skip: {who} is given no argument to hand on. Say what it gives: {OUTPUTS}.")
        # The module may write into its first argument, which the caller may use again, as in
        # `x + relu_(x)`. So it gets a copy of that. The others may be a cache, which it must fill.
        self._who = who
        self._all = [_Argument(t, is_protected=t is arguments[0]) for _, t in leaves(arguments)]
        copies = iter([each.copy for each in self._all])
        self._first = map_leaves(lambda _: next(copies), arguments[0])

    def given(self, argument: Any) -> Any:
        """What the module gets for one of its arguments."""
        is_first = len(self._all) > 0 and isinstance(argument, Tensor)
        return self._all[0].given if is_first and argument is self._all[0].tensor else argument

    def handed_on(self, result: Any) -> Any:
        """The module's `result`, with each stream as it came in. It raises if that is ambiguous."""
        tensors = [tensor for _, tensor in leaves(result)]
        kept = [self._unwritten_argument(tensor) for tensor in tensors]
        matches = [None if k else self._match_of(t) for t, k in zip(tensors, kept, strict=True)]
        found = [each for each in matches if each is not None]
        if not (kept[0] or found) if isinstance(result, Tensor) else self._is_like_first(result):
            return self._first
        shapes = [_shape_of(each.copy) for each in found]
        if any([shape in shapes[:at] for at, shape in enumerate(shapes)]):  # noqa: C419
            self._refuse(result, "two of its tensors have the shape of one argument")
        # A mask that comes back beside a stream of a new shape must not pass for the stream.
        has_first = any([each is self._all[0] for each in kept if each])  # noqa: C419
        if not (found or has_first or (kept and all(kept))):
            self._refuse(result, "none of its tensors has the shape of a floating-point argument")
        pairs = iter([*zip(kept, matches, strict=True)])

        def hand_on(tensor: Tensor) -> Tensor:
            argument, match = next(pairs)
            return argument.tensor if argument else match.copy if match else tensor

        return map_leaves(hand_on, result)

    def _unwritten_argument(self, tensor: Tensor) -> _Argument | None:
        same = [each for each in self._all if each.given is tensor]
        return same[0] if same and not same[0].was_written() else None

    def _match_of(self, tensor: Tensor) -> _Argument | None:
        """The first floating-point argument that has the shape of `tensor`."""
        for each in self._all:
            is_stream = each.copy.is_floating_point() or each.copy.is_complex()
            if is_stream and _shape_of(each.copy) == _shape_of(tensor):
                return each
        return None

    def _is_like_first(self, result: Any) -> bool:
        paths = [[path for path, _ in leaves(each)] for each in (result, self._first)]
        return type(result) is type(self._first) and paths[0] == paths[1]

    def _refuse(self, result: Any, problem: str) -> None:
        refuse(
            f"skip: {self._who} returned a {type(result).__name__}, and {problem}, so it is not "
            f"clear what to hand on. Say what it gives, as in {OUTPUTS}."
        )
