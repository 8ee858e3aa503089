"""`ModuleList`, a list of modules whose class a type checker knows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, overload

from torch import nn
from typing_extensions import Self

from hookkit._types import M


class ModuleList(nn.ModuleList, Generic[M]):
    """An `nn.ModuleList` whose items, slices and iteration keep the type `M`.

    A type checker lets only an `M` be added, and checks the calls and hooks of the items. Nothing
    is checked at run time.

    Examples:
        >>> layers = ModuleList(torch.nn.Linear(3, 3) for _ in range(2))
        >>> layers[0].in_features
        3
    """

    def __add__(self, other: Iterable[M]) -> ModuleList[M]:  # type: ignore[override]
        return ModuleList([*self, *other])  # torch's would give its own class

    # At run time these stay torch's own functions, which Dynamo and TorchScript recognise.
    if TYPE_CHECKING:

        def __init__(self, modules: Iterable[M] | None = None) -> None: ...
        @overload
        def __getitem__(self, idx: slice) -> Self: ...
        @overload
        def __getitem__(self, idx: SupportsIndex) -> M: ...
        def __getitem__(self, idx: Any) -> Any: ...
        def __iter__(self) -> Iterator[M]: ...
        def __setitem__(self, idx: SupportsIndex, module: M) -> None: ...  # type: ignore[override]
        def __iadd__(self, modules: Iterable[M]) -> Self: ...  # type: ignore[override]
        def insert(self, index: int, module: M) -> None: ...  # type: ignore[override]
        def append(self, module: M) -> Self: ...  # type: ignore[override]
        def extend(self, modules: Iterable[M]) -> Self: ...  # type: ignore[override]
        @overload
        def pop(self, key: slice) -> Self: ...
        @overload
        def pop(self, key: SupportsIndex) -> M: ...
        def pop(self, key: Any) -> Any: ...

    else:

        def __class_getitem__(cls, item: object) -> type[Self]:
            # `Generic` would store `Block` on each `ModuleList[Block](...)`, and so in its pickle.
            return cls
