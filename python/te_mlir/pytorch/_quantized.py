"""The parameter that stands for a quantized weight before autograd and optimizers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from te_mlir.pytorch._encoded import Geometry, Matrix, QuantizedTensor, create_view
from te_mlir.pytorch._stored import STORES, Gemm, StoredWeights
from te_mlir.pytorch._tensors import get_layout


class _Matrix(NamedTuple):
    """A GEMM's weights, one after the other."""

    storage: StoredWeights
    gemm: Gemm
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def size(self) -> int:
        return sum(math.prod(self.storage.shapes[name]) for name in self.gemm.weights)

    def locate(self) -> dict[str, Geometry]:
        places: dict[str, Geometry] = {}
        offset = 0
        for name in self.gemm.weights:
            shape, strides, _ = get_layout(self.storage.shapes[name], self.dtype)
            places[name] = shape, strides, offset
            offset += math.prod(shape)
        return places

    def decode(self) -> Tensor:
        return self.storage.decode(self.gemm.layer, self.dtype)

    def encode(self, values: Tensor) -> None:
        parts = {name: values.as_strided(*place) for name, place in self.locate().items()}
        self.storage.encode(self.gemm, parts)


@torch.library.custom_op("te_mlir::decode", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _decode(
    handle: Tensor, layer: str, size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return STORES[int(handle)].decode(layer, dtype).flatten()


@_decode.register_fake
def _(handle: Tensor, layer: str, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


class _TracedMatrix:
    """A _Matrix as torch.compile sees it. `handle` will hold the number of its storage."""

    def __init__(
        self, handle: Tensor, gemm: Gemm, size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.handle, self.gemm, self.size = handle, gemm, size
        self.dtype, self.device = dtype, device

    def decode(self) -> Tensor:
        values: Tensor = _decode(self.handle, self.gemm.layer, self.size, self.dtype, self.device)
        return values

    def encode(self, values: Tensor) -> None:
        raise NotImplementedError("a quantized weight must be updated outside torch.compile")


class QuantizedWeight(QuantizedTensor):
    """What an operator writes to it is quantized again."""

    _matrix: _Matrix | _TracedMatrix
    _initial: Tensor | None = None

    @functools.cached_property
    def _handle(self) -> Tensor:
        if isinstance(self._matrix, _TracedMatrix):
            return self._matrix.handle
        # A tracer may be the first to ask.
        with _disable_current_modes():
            return torch.tensor(self._matrix.storage.number, device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has a storage of its own."""
        super().__setstate__({key: value for key, value in state.items() if key != "_handle"})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        matrix, offset = self._matrix, int(self.storage_offset())
        return ["_handle"], (matrix.gemm, matrix.size, self.dtype, self.device, offset)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], shape: Any, strides: Any
    ) -> "QuantizedWeight":
        handle, (gemm, size, dtype, device, offset) = inner["_handle"], context
        matrix: Matrix = _TracedMatrix(handle, gemm, size, dtype, device)
        if type(handle) is Tensor and not handle.is_meta:
            matrix = _Matrix(STORES[int(handle)], gemm, dtype)
        return create_view(QuantizedWeight, matrix, (shape, strides, offset))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if op is not torch.ops.te_mlir.forward.default:
            return super().__torch_dispatch__(op, types, args, kwargs)
        # Any but the module's own have been decoded. Of those a plan wants only the shape.
        return op(*pytree.tree_map_only(QuantizedWeight, _get_stand_in, args))

    def get_high_precision_init_val(self) -> Tensor | None:
        """On the CPU, if preserve_high_precision_init_val asked for it."""
        return self._initial

    def clear_high_precision_init_val(self) -> None:
        self._initial = None


def _get_stand_in(weight: QuantizedWeight) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)


def create_parameters(
    storage: StoredWeights, gemm: Gemm, dtype: torch.dtype
) -> dict[str, QuantizedWeight]:
    matrix = _Matrix(storage, gemm, dtype)
    return {
        name: cast(QuantizedWeight, nn.Parameter(create_view(QuantizedWeight, matrix, place)))
        for name, place in matrix.locate().items()
    }


def move_parameters(
    storage: StoredWeights,
    gemms: Sequence[Gemm],
    parameters: dict[str, QuantizedWeight],
    move: Callable[[Tensor], Tensor],
) -> dict[str, QuantizedWeight]:
    """What Module._apply does, but to the codes, since `move` would decode a parameter."""
    for name, codes in storage.tensors.items():
        moved = move(codes)
        # Module.type casts bytes too.
        storage.tensors[name] = moved if moved.dtype == codes.dtype else codes.to(moved.device)
    results = dict(parameters)
    for gemm in gemms if parameters else ():
        first = parameters[gemm.weights[0]]
        probe = move(torch.empty(0, dtype=first.dtype, device=first.device))
        if (probe.dtype, probe.device) != (first.dtype, first.device):
            for path, new in create_parameters(storage, gemm, probe.dtype).items():
                vars(new).update(vars(parameters[path]), _matrix=new._matrix)
                new.requires_grad_(parameters[path].requires_grad)
                results[path] = new
    return results


def view_whole(experts: Sequence[Any]) -> QuantizedWeight | None:
    """Their stack, unless one of them has been replaced."""
    first = experts[0]
    if not all(getattr(each, "_matrix", None) == first._matrix for each in experts):
        return None
    shape, strides, _ = get_layout((len(experts), *first.shape), first.dtype)
    return create_view(QuantizedWeight, first._matrix, (shape, strides, 0))
