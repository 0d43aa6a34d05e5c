"""Makes one operand of the experts' parameters, without a copy if they lie side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch.cpu_offload import mark_not_offload
from te_mlir.pytorch.execution._tensors import view_as_stack
from te_mlir.pytorch.execution._tracers import is_watched
from te_mlir.pytorch.quantization._quantized_weight import QuantizedWeight, view_whole


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count = len(parts)
        whole = view_whole(parts) if isinstance(parts[0], QuantizedWeight) else view_as_stack(parts)
        mark_not_offload(whole)
        return torch.stack(parts) if whole is None else whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        count: int = ctx.count
        if gradient is None:
            return (None,) * count
        # It is faster than `unbind`, since it does not track the parts as views.
        return gradient.flatten(0, 1).unsafe_split_with_sizes([gradient.shape[1]] * count)


# Function.apply first searches the arguments for functorch's wrappers, in Python.
_apply_stack = super(torch.autograd.Function, _Stack).apply


def stack(parts: Sequence[Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.stack(list(parts))
    return (_Stack.apply if is_watched() else _apply_stack)(*parts)  # type: ignore[no-any-return, no-untyped-call]


def place_side_by_side(parameters: Sequence[Tensor]) -> None:
    """Parameters of other classes, such as FSDP's shards, stay where they are."""
    is_plain = all(type(each) is torch.nn.Parameter and not each.is_meta for each in parameters)
    if parameters and is_plain and view_as_stack(parameters) is None:
        whole = torch.stack([each.detach() for each in parameters])
        for parameter, part in zip(parameters, whole, strict=True):
            parameter.data = part


def is_whole_storage(tensor: Tensor) -> bool:
    """Tensors of other classes count as such."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return not is_plain or tensor.untyped_storage().nbytes() <= tensor.nbytes


def isolate(part: Tensor) -> Tensor:
    """The same memory as a storage of its own. Savers take one storage's tensors for duplicates."""
    if part.is_meta or is_whole_storage(part) or not part.is_contiguous():
        return part
    start = part.storage_offset() * part.element_size()
    storage = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())
