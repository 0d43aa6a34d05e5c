"""The parameter that stands for a quantized weight before autograd and optimizers."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from te_mlir.pytorch._stored import Gemm, StoredWeights
from te_mlir.pytorch._tensors import get_layout

# A shape, its strides and its offset.
_Geometry = tuple[Sequence[int], Sequence[int], int]


class _Matrix(NamedTuple):
    """A GEMM's weights, one after the other."""

    storage: StoredWeights
    gemm: Gemm
    dtype: torch.dtype

    def locate(self) -> dict[str, _Geometry]:
        places: dict[str, _Geometry] = {}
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


def _get_geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


class QuantizedWeight(Tensor):
    """A view of a matrix of codes. An operator gets it decoded, and what it writes is encoded."""

    _matrix: _Matrix
    _initial: Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Tensor's would give a decoded copy. Without it, a copy is made as a pickle is.
    __deepcopy__ = None  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _view, (self._matrix, _get_geometry(self), self.requires_grad), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.dequantize().detach()})"

    def dequantize(self) -> Tensor:
        return self.clone()

    def get_high_precision_init_val(self) -> Tensor | None:
        """On the CPU, if preserve_high_precision_init_val asked for it."""
        return self._initial

    def clear_high_precision_init_val(self) -> None:
        self._initial = None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"{op} cannot change the shape of a quantized weight")
        if op.is_view:
            return _take_view(op, *args, **kwargs)
        if op is torch.ops.aten.copy_.default and args[0] is args[1]:
            return args[0]
        return _run_decoded(op, args, kwargs)


def _view(matrix: _Matrix, geometry: _Geometry, requires_grad: bool = False) -> QuantizedWeight:
    view = Tensor._make_wrapper_subclass(
        QuantizedWeight,
        *geometry,
        dtype=matrix.dtype,
        device=matrix.storage.device,
        requires_grad=requires_grad,
    )
    view._matrix = matrix
    return view


def _take_view(op: Any, weight: QuantizedWeight, /, *args: Any, **kwargs: Any) -> Any:
    """So that writing to a slice changes the weight."""
    shape, strides, offset = _get_geometry(weight)
    extent = offset + 1 + sum(map(operator.mul, shape, strides))
    outline = torch.empty(extent, dtype=weight.dtype, device="meta")

    def wrap(view: Tensor) -> QuantizedWeight:
        if view.dtype != weight.dtype:
            raise NotImplementedError("a quantized weight cannot be viewed as another type")
        return _view(weight._matrix, _get_geometry(view))

    views = op(outline.as_strided(shape, strides, offset), *args, **kwargs)
    return pytree.tree_map_only(Tensor, wrap, views)


def _run_decoded(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    decoded: dict[_Matrix, Tensor] = {}

    def decode(weight: QuantizedWeight) -> Tensor:
        if weight._matrix not in decoded:
            decoded[weight._matrix] = weight._matrix.decode()
        return decoded[weight._matrix].as_strided(*_get_geometry(weight))

    plain_args, plain_kwargs = pytree.tree_map_only(QuantizedWeight, decode, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in parameters if each.is_write]
    weights = [each for each in pytree.tree_leaves(written) if isinstance(each, QuantizedWeight)]
    for matrix in dict.fromkeys(weight._matrix for weight in weights):
        matrix.encode(decoded[matrix])
    return written[0] if weights and isinstance(result, Tensor) else result


def create_parameters(
    storage: StoredWeights, gemm: Gemm, dtype: torch.dtype
) -> dict[str, QuantizedWeight]:
    matrix = _Matrix(storage, gemm, dtype)
    return {
        name: cast(QuantizedWeight, nn.Parameter(_view(matrix, place)))
        for name, place in matrix.locate().items()
    }


def view_whole(experts: Sequence[Any]) -> QuantizedWeight | None:
    """Their stack, unless one of them has been replaced."""
    first = experts[0]
    if not all(getattr(each, "_matrix", None) == first._matrix for each in experts):
        return None
    shape, strides, _ = get_layout((len(experts), *first.shape), first.dtype)
    return _view(first._matrix, (shape, strides, 0))
