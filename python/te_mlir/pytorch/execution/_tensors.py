"""Finds, checks and allocates the tensors of a call. A small layer's time goes mostly to this."""

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor, is_functorch_wrapped_tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from te_mlir.common._plans import name_target
from te_mlir.pytorch.execution._tracers import is_watched
from te_mlir.pytorch.quantization._quantized_tensor import dequantize

_ALIGNMENT = 16
# A view of freed storage has its offset for an address. No storage is as long as this.
_LONGEST_OFFSET = 1 << 40
# The classes that hold their own data.
PLAIN_CLASSES = Tensor, nn.Parameter
_PLAIN = frozenset(PLAIN_CLASSES)
_TYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.bool: "i1",
    torch.int32: "i32",
    torch.int64: "i64",
}
TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}

# A shape, its strides and a type, in the plain tuples that the allocators below insist on.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

# What the code that Inductor generates allocates with. They skip the dispatcher.
_guards: Any = torch._C._dynamo.guards
_ALLOCATORS = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}


def get_type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPE_NAMES:
        raise TypeError(f"{dtype} is not supported; use bfloat16, float16 or float32")
    return _TYPE_NAMES[dtype]


def get_target(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise ValueError(f"tensors must be on a CUDA device or the CPU, not on {device}")
    return name_target(*torch.cuda.get_device_capability(device))


def get_layout(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(shape), tuple(strides), dtype


def get_byte_layout(size: int) -> Layout:
    return (size,), (1,), torch.uint8


class Allocator:
    """With `fills`, new tensors are PyTorch's own, which it fills in deterministic mode."""

    def __init__(self, device: torch.device, fills: bool) -> None:
        self._device = device
        # It serves only while the device is the current one.
        self.direct: Callable[..., Tensor] = self.dispatch if fills else _ALLOCATORS[device.type]

    def __call__(self, layouts: Iterable[Layout]) -> list[Tensor]:
        return [self.dispatch(*layout) for layout in layouts]

    def dispatch(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Through the dispatcher, which a tracer needs."""
        return torch.empty(shape, dtype=dtype, device=self._device)


def _refuse(*tensors: Tensor) -> bool:
    return False


def make_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells quickly whether as many other tensors are like these, in all but their memory.

    It is a guard of torch.compile, and compares classes, shapes, strides, types and devices, and
    whether they require gradients.
    """
    if any(each.layout != torch.strided or each.is_nested for each in tensors):
        return _refuse
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory has its values in order. A lazy negation has the opposite ones there."""
    return tensor.is_contiguous() and not (tensor.data_ptr() % _ALIGNMENT or tensor.is_neg())


def _lie_in_order(tensors: Sequence[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))


def get_addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _unwrap(tensor: Tensor) -> Tensor:
    """A tensor that holds the values in memory of its own."""
    if isinstance(tensor, AsyncCollectiveTensor):
        return _unwrap(tensor.trigger_wait())  # type: ignore[no-untyped-call]
    tensor = dequantize(tensor)
    keys = torch._C._dispatch_keys(tensor)
    if keys.has(torch.DispatchKey.Python):
        remedy = "its to_local() or full_tensor()" if hasattr(tensor, "to_local") else "a plain one"
        raise TypeError(
            f"te_mlir's modules cannot read a {type(tensor).__name__} as an input, a parameter "
            f"or a gradient; give them {remedy}"
        )
    if torch._C._functorch.is_legacy_batchedtensor(tensor) or is_batchedtensor(tensor):
        raise NotImplementedError("te_mlir's modules do not support vmap, or is_grads_batched")
    if is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise TypeError("te_mlir's modules cannot read a tensor that has left a transform")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("te_mlir's modules cannot read a sparse or a nested tensor")
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of the shape {list(tensor.shape)} has had its memory freed")
    return tensor


def _is_readable(tensor: Tensor) -> bool:
    try:
        is_plain = type(tensor) in _PLAIN and tensor.data_ptr() and is_dense(tensor)
        return bool(is_plain and tensor.untyped_storage().data_ptr())
    except RuntimeError:
        # It has no storage, and `_unwrap` says why.
        return False


def _copy_if_needed(tensor: Tensor, is_read: bool) -> Tensor:
    if _is_readable(tensor):
        return tensor
    plain = _unwrap(tensor) if is_read else tensor
    return plain if is_dense(plain) else plain.detach().clone(memory_format=torch.contiguous_format)


def make_dense(
    tensors: Sequence[Tensor], unread: Container[int] = ()
) -> tuple[Sequence[Tensor], list[int]]:
    """The tensors, or copies of those that a plan cannot read, and their addresses."""
    if _PLAIN.issuperset(map(type, tensors)):
        with contextlib.suppress(RuntimeError):
            addresses = get_addresses(tensors)
            is_allocated = min(addresses, default=0) >= _LONGEST_OFFSET
            is_aligned = math.gcd(_ALIGNMENT, *addresses) == _ALIGNMENT
            if is_allocated and is_aligned and _lie_in_order(tensors):
                return tensors, addresses
    dense = [_copy_if_needed(each, index not in unread) for index, each in enumerate(tensors)]
    return dense, get_addresses(dense)


# For each number and shape of parts: a guard for dense and equal ones, and their stack's layout.
_stacks: dict[tuple[object, ...], tuple[Callable[..., bool], Layout]] = {}


def _find_stack_layout(parts: Sequence[Tensor]) -> Layout | None:
    first = parts[0]
    if type(first) not in _PLAIN or is_watched():
        return None
    key = len(parts), first.shape, first.dtype, first.requires_grad
    guard, layout = _stacks.get(key, (_refuse, None))
    if guard(*parts):
        return layout
    if (
        not _PLAIN.issuperset(map(type, parts))
        or not _lie_in_order(parts)
        or any(each.shape != first.shape or each.dtype != first.dtype for each in parts)
    ):
        return None
    layout = get_layout((len(parts), *first.shape), first.dtype)
    _stacks[key] = make_guard(parts), layout
    return layout


def view_as_stack(parts: Sequence[Tensor]) -> Tensor | None:
    """Their stack, if they follow one another in one storage."""
    if (layout := _find_stack_layout(parts)) is None:
        return None
    first = parts[0]
    start, size = first.data_ptr(), first.nbytes
    end = first.storage_offset() * first.element_size() + len(parts) * size
    if (
        get_addresses(parts) != list(range(start, start + len(parts) * size, size))
        or end > first.untyped_storage().nbytes()
    ):
        return None
    return first.detach().as_strided(*layout[:2])


class Paths:
    """Parameters by their path in a module. Each call looks them up, since wrappers swap them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._holders: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        for path in paths:
            *parents, name = path.split(".")
            self._holders.setdefault(tuple(parents), []).append((path, name))

    def collect(self, module: nn.Module, operands: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adds them to `operands`. Module.__getattr__ is slow, so it is the last resort."""
        for parents, members in self._holders.items():
            holder: Any = module
            for parent in parents:
                holder = holder._modules[parent]
            own = holder._parameters
            for path, name in members:
                operands[path] = own[name] if name in own else getattr(holder, name)
        return operands
