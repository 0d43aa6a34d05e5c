"""Tensors that hold codes, and behave as tensors of the type that those stand for."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

# A shape, its strides and its offset.
Geometry = tuple[Sequence[int], Sequence[int], int]


class Matrix(Protocol):
    """What a tensor shares with its views."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def decode(self) -> Tensor: ...

    def encode(self, values: Tensor) -> None: ...


def _get_geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


class QuantizedTensor(Tensor):
    """A view of a matrix. An operator gets it decoded, and what it writes goes to the matrix."""

    _matrix: Matrix

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Tensor's would give a decoded copy. Without it, a copy is made as a pickle is.
    __deepcopy__ = None  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = type(self), self._matrix, _get_geometry(self), self.requires_grad
        return create_view, arguments, vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.dequantize().detach()})"

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """An ordinary tensor, through which gradients flow."""
        return self.clone().to(dtype or self.dtype)

    def tolist(self) -> Any:
        return dequantize(self).tolist()

    def __coerce_same_metadata_as_tangent__(self, metadata: object, kind: type | None) -> Tensor:
        """What a compiled backward pass asks of a gradient that is no ordinary tensor."""
        return dequantize(self)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"{op} cannot change the shape of a quantized tensor")
        if op.is_view:
            return _take_view(op, *args, **kwargs)
        if op is torch.ops.aten.copy_.default and args[0] is args[1]:
            return args[0]
        return _run_decoded(op, args, kwargs)


def dequantize(tensor: Tensor) -> Tensor:
    """Any other tensor is returned as it is."""
    return tensor.detach().dequantize() if isinstance(tensor, QuantizedTensor) else tensor


_Encoded = TypeVar("_Encoded", bound=QuantizedTensor)


def create_view(
    kind: type[_Encoded], matrix: Matrix, geometry: Geometry, requires_grad: bool = False
) -> _Encoded:
    view = Tensor._make_wrapper_subclass(
        kind,
        *geometry,
        dtype=matrix.dtype,
        device=matrix.device,
        requires_grad=requires_grad,
    )
    view._matrix = matrix
    return view


def _take_view(op: Any, tensor: QuantizedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """So that writing to a slice changes the tensor."""
    shape, strides, offset = _get_geometry(tensor)
    extent = offset + 1 + sum(map(operator.mul, shape, strides))
    outline = torch.empty(extent, dtype=tensor.dtype, device="meta")

    def wrap(view: Tensor) -> QuantizedTensor:
        if view.dtype != tensor.dtype:
            raise NotImplementedError("a quantized tensor cannot be viewed as another type")
        return create_view(type(tensor), tensor._matrix, _get_geometry(view))

    views = op(outline.as_strided(shape, strides, offset), *args, **kwargs)
    return pytree.tree_map_only(Tensor, wrap, views)


def _run_decoded(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    decoded: dict[Matrix, Tensor] = {}

    def decode(tensor: QuantizedTensor) -> Tensor:
        if tensor._matrix not in decoded:
            decoded[tensor._matrix] = tensor._matrix.decode()
        return decoded[tensor._matrix].as_strided(*_get_geometry(tensor))

    plain_args, plain_kwargs = pytree.tree_map_only(QuantizedTensor, decode, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in parameters if each.is_write]
    tensors = [each for each in pytree.tree_leaves(written) if isinstance(each, QuantizedTensor)]
    for matrix in dict.fromkeys(tensor._matrix for tensor in tensors):
        matrix.encode(decoded[matrix])
    return written[0] if tensors and isinstance(result, Tensor) else result
