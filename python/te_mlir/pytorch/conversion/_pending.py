"""Tensors that have been recorded but not computed.

The host must record a layer faster than the GPU runs it, and making a tensor costs as much as the
rest of recording an op. So those that nobody holds at the end serve the next layer.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any
from weakref import getweakrefcount

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from te_mlir.pytorch.conversion._traces import Value

_core: Any = torch._C


class _Active(threading.local):
    # A Recorder.
    recorder: Any = None


active = _Active()


def _record_directly(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that spares PyTorch the parsing of its arguments on the way to the recorder."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (recorder := active.recorder):
            result = recorder.take_method(function, args, kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)

    return method


class Pending(Tensor):
    value: Value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _core.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} reads a tensor inside a converted layer by means that te_mlir cannot follow, "
            "such as another thread; leave that layer out with the filter of convert"
        )

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.value.traits.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.traits.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.value.traits.device


for _name in (
    *("__add__", "__mul__", "__neg__", "__getitem__", "to", "pow", "mean"),
    *("view", "reshape", "transpose", "contiguous", "float", "__sub__", "__truediv__"),
):
    setattr(Pending, _name, _record_directly(getattr(Tensor, _name)))


def make_pending(value: Value) -> Pending:
    try:
        return value.spares.pop()  # type: ignore[no-any-return]
    except IndexError:
        shape, strides, dtype, device, requires_grad = value.traits
    tensor: Pending = Tensor._make_wrapper_subclass(
        Pending, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
    )
    tensor.value = value
    return tensor


def _count_references(tensors: Mapping[int, object]) -> list[int]:
    return [*map(sys.getrefcount, tensors.values())]


(_UNHELD,) = _count_references({0: object()})


def find_held(tensors: Mapping[int, Any]) -> list[Pending]:
    """The pending ones to which more than that mapping refers."""
    pairs = zip(_count_references(tensors), tensors.values(), strict=True)
    return [each for count, each in pairs if count > _UNHELD and type(each) is Pending]


def recycle(tensors: Mapping[int, Any]) -> list[Pending]:
    """Those that nobody holds, and that nobody could recognize. Returns the held ones."""
    held = []
    for count, each in zip(_count_references(tensors), tensors.values(), strict=True):
        if type(each) is not Pending:
            continue
        if count > _UNHELD:
            held.append(each)
        elif len(each.__dict__) == 1 and not getweakrefcount(each):
            each.value.spares.append(each)
    return held


def fill(pending: Pending, real: Tensor) -> None:
    """Turns it into that tensor, to which nothing else may refer."""
    real.value = vars(pending).pop("value")  # type: ignore[attr-defined]
    pending.__class__, real.__class__ = Tensor, Pending  # type: ignore[assignment]
    _core._swap_tensor_impl(pending, real)
