"""An object's raw state, read and written without running any code of its class."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from hookkit._torch.dynamo import always_eager

Pairs = list[tuple[Any, Any]]

ATOMS: tuple[type, ...] = (type(None), int, float, complex, str, bytes)

_HEAP_TYPE = 1 << 9
_BUILTINS: tuple[Any, ...] = (OrderedDict, dict, list, deque, tuple)


def is_instance_of(value: object, package: str, name: str) -> bool:
    """`isinstance`, for a class from a package that we do not import."""
    for cls in type(value).__mro__:
        if cls.__name__ == name and cls.__module__.startswith(package):
            return True
    return False


def is_numpy(value: object) -> bool:
    """Whether this is one of NumPy's arrays or numbers. hookkit does not need NumPy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _builtin_base(cls: type) -> Any:
    for base in _BUILTINS:
        if issubclass(cls, base):
            return base
    return None


def items_of(value: object) -> Pairs:
    """What the dict, list, deque or tuple underneath `value` holds, by key or index."""
    base = _builtin_base(type(value))
    if base is None:
        return []
    return list(base.items(value) if issubclass(base, dict) else enumerate(base.__iter__(value)))


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """The slots of a class and its bases, by name."""
    return {
        name: member
        for base in cls.__mro__
        if base is defaultdict or getattr(base, "__slots__", None)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


@always_eager  # Dynamo crashes on some classes, where it should break the graph
def _instance_dict(value: object) -> dict[str, Any]:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def attributes_of(value: object) -> Pairs:
    """The attributes in `value`'s `__dict__` and slots."""
    found = _instance_dict(value)
    pairs = [] if found is value else list(found.items())
    for name, slot in slots_of(type(value)).items():
        with suppress(AttributeError):
            pairs.append((name, slot.__get__(value)))
    return pairs


def overwrite(value: object, items: Pairs, attributes: Pairs) -> None:
    """Give `value` exactly this state. A tuple's items stay as they are."""
    base = _builtin_base(type(value))
    if base is not None and base is not tuple:
        base.clear(value)
        for key, item in items:
            if issubclass(base, dict):
                base.__setitem__(value, key, item)
            else:
                base.append(value, item)
    slots, found = slots_of(type(value)), _instance_dict(value)
    if found is not value:
        found.clear()
    for name, attribute in attributes:
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            found[name] = attribute


def factory_for(value: object) -> Callable[[Pairs, Pairs], Any]:
    """A function that makes an object of `value`'s class from items and attributes.

    It holds no reference to `value`, which may hold tensors with graphs.
    """
    cls: Any = type(value)
    native: Any = _builtin_base(cls) or next(b for b in cls.__mro__ if not b.__flags__ & _HEAP_TYPE)
    maxlen = value.maxlen if isinstance(value, deque) else None
    is_own_dict = _instance_dict(value) is value  # the `self.__dict__ = self` idiom

    def make(items: Pairs, attributes: Pairs) -> Any:
        if native is tuple:
            new = tuple.__new__(cls, [item for _, item in items])
        else:
            new = native.__new__(cls)
        if maxlen is not None:
            deque.__init__(new, (), maxlen)
        if is_own_dict:
            object.__setattr__(new, "__dict__", new)
        overwrite(new, items, attributes)
        return new

    return make


_NOT_DATA = (type, nn.Module, ModuleType, FunctionType, MethodType)
_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 1000


def hidden_tensors(value: object) -> Iterable[Tensor]:
    """The tensors that `value` refers to, even if it is no container that we can look into."""
    return (item for item in reachable_from(value) if isinstance(item, Tensor))


def reachable_from(value: object) -> Iterable[object]:
    """`value` and the data that it refers to, by a short search that runs none of its code."""
    level = [value]
    for _ in range(_SEARCH_DEPTH):
        yield from level
        data = [item for item in level if not isinstance(item, (Tensor, *_NOT_DATA))]
        level = gc.get_referents(*data)[:_SEARCH_WIDTH]
        if not level:
            return
