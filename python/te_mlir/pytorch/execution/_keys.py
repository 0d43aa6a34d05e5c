"""An Invocation as text, which a graph can pass to an operator and a saved graph can carry."""

import functools
import json
import sys
from typing import Any, cast

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from te_mlir.pytorch.execution._call import Invocation


def write_key(invocation: Invocation) -> str:
    return cast(str, _write(_unpack(invocation)))


def _unpack(value: Any) -> Any:
    """The tracer takes plain tuples for constants, but not every named one, and no symbol."""
    if isinstance(value, tuple):
        return (type(value), *[_unpack(each) for each in value])
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return guard_scalar(value)
    return value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _write(unpacked: tuple[Any, ...]) -> str:
    return json.dumps(_encode(unpacked), separators=(",", ":"))


def _encode(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, type):
        return {"class": f"{value.__module__}.{value.__name__}"}
    if not isinstance(value, tuple):
        return value
    kind, items = value[0], [*map(_encode, value[1:])]
    if not hasattr(kind, "_fields"):
        return items
    return _encode(kind) | {"fields": dict(zip(kind._fields, items, strict=True))}


def _decode(value: Any) -> Any:
    """A saved graph is not trusted, so only this package's named tuples are built."""
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "dtype" in value:
        if not isinstance(dtype := getattr(torch, value["dtype"]), torch.dtype):
            raise TypeError(value["dtype"])
        return dtype
    module, _, name = value["class"].rpartition(".")
    kind: Any = getattr(sys.modules[module], name)
    if not (issubclass(kind, tuple) and kind.__module__.startswith("te_mlir.")):
        raise TypeError(value["class"])
    if "fields" not in value:
        return kind
    return kind(**{field: _decode(each) for field, each in value["fields"].items()})


@functools.lru_cache(maxsize=4096)
def read_key(key: str) -> Invocation:
    try:
        return cast(Invocation, _decode(json.loads(key)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            "this graph was saved with another version of te_mlir; run torch.export again"
        ) from error
