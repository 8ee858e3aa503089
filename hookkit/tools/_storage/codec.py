"""Structured values as JSON, with their tensors set aside.

`None`, booleans, integers, finite floats and strings stand for themselves. Anything else is an
object with one key, which says what it is.
"""

from __future__ import annotations

import keyword
import math
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from hookkit._torch.tensors import is_fake
from hookkit._tree.containers import Contents, field_names
from hookkit._tree.copies import placeholder_for
from hookkit._tree.placeholder import NotCaptured
from hookkit._tree.state import is_numpy
from hookkit._tree.walk import fold, join
from hookkit.tools._numbers.plain import local

Json = Any

_LAYOUTS = {
    str(layout): layout
    for layout in (
        torch.sparse_coo,
        torch.sparse_csr,
        torch.sparse_csc,
        torch.strided,
        torch.jagged,
    )
}


Put = Callable[[Tensor, str], Json]
"""Stores a dense real tensor that is, or is part of, what lies at a path."""


def encode(
    value: Any,
    path: str,
    on_tensor: Callable[[Tensor, str], Json],
    put: Put,
    otherwise: Callable[[Any, str], Any] = placeholder_for,
) -> Json:
    """`value` as JSON. `on_tensor` encodes each tensor, and `put` stores the bytes of arrays.

    `otherwise` is given each item that cannot be stored, and may return one that can.
    """

    def on_item(item: Any, at: str) -> Json:
        if isinstance(item, Tensor):
            return on_tensor(item, at)
        encoded = _encode_numpy(item, put, at) if is_numpy(item) else _encode_plain(item)
        return _encode_plain(otherwise(item, at)) if encoded is _UNSTORABLE else encoded

    return fold(value, path, on_item, _encode_container)


_UNSTORABLE = object()


def _encode_container(container: Any, contents: Contents, children: list[Json]) -> Json:
    keys = contents[0]
    if field_names(container):
        return {"namedtuple": [type(container).__name__, list(keys), children]}
    if isinstance(keys, range):
        return {"tuple" if isinstance(container, tuple) else "list": children}
    return {"dict": [[_encode_key(key), child] for key, child in zip(keys, children, strict=True)]}


def _encode_numpy(value: Any, put: Put, path: str) -> Json:
    import numpy

    dtype = value.dtype
    has_only_bytes = not dtype.hasobject and numpy.dtype(dtype.str) == dtype
    if not has_only_bytes or isinstance(value, numpy.ma.MaskedArray):
        return _UNSTORABLE
    if isinstance(value, numpy.generic):
        return {"numpy_number": [dtype.str, value.tobytes().hex()]}
    # Copied only if torch could not take it as it is.
    data = numpy.require(value, requirements=["C", "W"]).reshape(-1).view(numpy.uint8)
    return {"array": [dtype.str, list(value.shape), put(torch.from_numpy(data), path)]}


def _encode_plain(value: Any) -> Json:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, NotCaptured):
        return {"omitted": value.type_name}
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, complex):
        return {"complex": [_encode_plain(value.real), _encode_plain(value.imag)]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.Size):
        return {"size": list(value)}
    return _UNSTORABLE


def _encode_key(key: Any) -> Json:
    if type(key) is tuple:
        return {"tuple": [_encode_key(part) for part in key]}
    encoded = _encode_plain(key)
    return str(key) if encoded is _UNSTORABLE else encoded


def encode_tensor(tensor: Tensor, put: Callable[[Tensor], Json]) -> Json:
    """Break a tensor into the dense real ones that safetensors can hold."""
    tensor = local(tensor)
    if tensor.is_meta or is_fake(tensor):
        return {"omitted": "meta Tensor"}
    if tensor.is_nested:
        return {"nested": [str(tensor.layout), [encode_tensor(t, put) for t in tensor.unbind()]]}
    if tensor.is_quantized or tensor.is_mkldnn:
        return put(tensor.dequantize() if tensor.is_quantized else tensor.to_dense())
    if tensor.layout is not torch.strided:
        coo = tensor.to_sparse_coo().coalesce()  # type: ignore[no-untyped-call]
        parts = [encode_tensor(part, put) for part in (coo.indices(), coo.values())]
        return {"sparse": [str(tensor.layout), list(tensor.shape), *parts]}
    if tensor.is_complex():
        return {"complex_tensor": put(torch.view_as_real(tensor.resolve_conj()))}
    return put(tensor.resolve_neg() if tensor.is_neg() else tensor)


def decode(data: Json, sources: Mapping[str, Callable[[Any], Any]]) -> Any:
    """The reverse of `encode`. `sources` has the functions that read a "tensor" and a "grad"."""
    if not isinstance(data, dict):
        return data
    [(kind, body)] = data.items()
    if kind in sources:
        return sources[kind](body)
    return _DECODERS[kind](body, lambda part: decode(part, sources))


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    # A new class: the one that the file names is never imported.
    usable = name.isidentifier() and not keyword.iskeyword(name)
    return namedtuple(name if usable else "Record", fields, rename=True)


def _sparse(body: Any, read: Callable[[Json], Any]) -> Tensor:
    layout, shape, indices, values = body
    coo = torch.sparse_coo_tensor(read(indices), read(values), shape, check_invariants=True)
    return coo.coalesce().to_sparse(layout=_LAYOUTS.get(layout, torch.sparse_coo))


def _array(body: Any, read: Callable[[Json], Any]) -> Any:
    dtype, shape, data = body
    return read(data).numpy().view(dtype).reshape(shape)


def _numpy_number(body: Any, read: Callable[[Json], Any]) -> Any:
    import numpy

    dtype = numpy.dtype(body[0])
    return numpy.frombuffer(bytes.fromhex(body[1]), dtype)[0] if dtype.itemsize else dtype.type()


_DECODERS: dict[str, Callable[[Any, Callable[[Json], Any]], Any]] = {
    "tuple": lambda body, read: tuple(map(read, body)),
    "list": lambda body, read: list(map(read, body)),
    "dict": lambda body, read: {read(key): read(value) for key, value in body},
    "namedtuple": lambda body, read: _named_tuple(body[0], tuple(body[1]))(*map(read, body[2])),
    "float": lambda body, read: float(body),
    "complex": lambda body, read: complex(*map(read, body)),
    "bytes": lambda body, read: bytes.fromhex(body),
    "size": lambda body, read: torch.Size(body),
    "omitted": lambda body, read: NotCaptured(body),
    "complex_tensor": lambda body, read: torch.view_as_complex(read(body)),
    "sparse": _sparse,
    "array": _array,
    "numpy_number": _numpy_number,
    "nested": lambda body, read: torch.nested.nested_tensor(
        list(map(read, body[1])), layout=_LAYOUTS[body[0]]
    ),
}


def _kinds_in(data: Json, describe: Callable[[Any], str], path: str) -> dict[str, str]:
    """What sort of thing an encoded value has at each path. `describe` tells of a stored tensor."""
    if not isinstance(data, dict):
        return {} if data is None else {path: "text" if isinstance(data, str) else "a number"}
    [(kind, body)] = data.items()
    if kind in ("tuple", "list", "dict", "namedtuple"):
        pairs = body if kind == "dict" else enumerate(body[2] if kind == "namedtuple" else body)
        kinds = {path: "a container"}
        for key, child in pairs:
            kinds |= _kinds_in(child, describe, join(path, key))
        return kinds
    if kind == "tensor":
        return {path: describe(body)}
    if kind == "complex_tensor":
        return {path: f"complex numbers in {describe(body['tensor'])}"}
    if kind == "array":
        return {path: f"a {body[0]} array of rank {len(body[1])}"}
    return {path: "a number" if kind in ("float", "complex", "numpy_number") else kind}


def other_kind(
    stored: Iterable[Json], value: Json, path: str, describe: Callable[[Any], str]
) -> str | None:
    """How a value differs in dtype or rank from the stored ones, unless it is like one of them."""
    new, difference = _kinds_in(value, describe, path), None
    for each in stored:
        old = _kinds_in(each, describe, path)
        leaf = next((leaf for leaf in new if old.get(leaf, new[leaf]) != new[leaf]), None)
        if leaf is not None:
            difference = difference or f"{old[leaf]} at {leaf!r}, and now gives {new[leaf]}"
        elif old:
            return None
    return difference
