"""The two operators that stand for a plan in a graph of torch.compile.

They reach scaling state and cached weights through the runner, so the graph sees no mutation, and
they may not be replayed from a CUDA graph of the compiler's own making.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch._call import Call, Invocation, get_call
from te_mlir.pytorch._runner import RUNNERS, find_call

_TAGS = (torch.Tag.cudagraph_unsafe,)
_invocations: dict[str, Invocation] = {}


def _unpack(value: Any) -> Any:
    """The tracer takes plain tuples for constants, but not every named one."""
    if isinstance(value, tuple):
        return (type(value), *[_unpack(each) for each in value])
    return value


def _pack(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return tuple.__new__(value[0], map(_pack, value[1:]))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _intern(unpacked: tuple[Any, ...]) -> str:
    invocation = _pack(unpacked)
    key = repr(invocation)
    _invocations[key] = invocation
    return key


def trace(invocation: Invocation, handle: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if invocation.fused or (invocation.setting is not None and invocation.setting.calibrating):
        raise NotImplementedError(
            "fuse_wgrad_accumulation and calibrating are not supported under torch.compile"
        )
    results: list[Tensor] = _forward(_intern(_unpack(invocation)), handle, list(tensors))
    return results[:-1]


def _allocate(call: Call, tensors: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device=call.device) for shape, dtype in tensors]


def _describe(key: str, tensors: Sequence[Tensor]) -> Call:
    return Call(_invocations[key], [tensor.shape for tensor in tensors], tensors[0].device)


def _unflatten(ranks: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    remaining = iter(sizes)
    return tuple(tuple(next(remaining) for _ in range(rank)) for rank in ranks)


@torch.library.custom_op("te_mlir::forward", mutates_args=(), tags=_TAGS)
def _forward(key: str, handle: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """The outputs, then the saved arena."""
    call = find_call(_invocations[key], tensors)
    outputs, saved, _ = RUNNERS[int(handle)].forward(call, tensors)
    return [*outputs, call.allocate(0) if saved is None else saved]


@_forward.register_fake
def _(key: str, handle: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    call = _describe(key, tensors)
    return [*_allocate(call, call.outputs), call.allocate(call.saved_bytes)]


@torch.library.custom_op("te_mlir::backward", mutates_args=(), tags=_TAGS)
def _backward(
    key: str,
    handle: Tensor,
    ranks: list[int],
    sizes: list[int],
    saved: Tensor,
    operands: list[Tensor],
) -> list[Tensor]:
    """`ranks` and `sizes` are the shapes of forward's tensors."""
    call = get_call(_invocations[key], _unflatten(ranks, sizes), (saved.device,))
    gradients = _allocate(call, call.gradients)
    RUNNERS[int(handle)].backward(call, saved, operands, gradients)
    return gradients


@_backward.register_fake
def _(
    key: str,
    handle: Tensor,
    ranks: list[int],
    sizes: list[int],
    saved: Tensor,
    operands: list[Tensor],
) -> list[Tensor]:
    call = Call(_invocations[key], _unflatten(ranks, sizes), saved.device)
    return _allocate(call, call.gradients)


def _keep(ctx: Any, inputs: tuple[str, Tensor, list[Tensor]], output: list[Tensor]) -> None:
    ctx.key, handle, tensors = inputs
    ctx.call = _describe(ctx.key, tensors)
    ctx.save_for_backward(handle, output[-1], *(tensors[index] for index in ctx.call.kept))


def _differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    handle, saved, *kept = ctx.saved_tensors
    shapes = ctx.call.shapes
    ranks, sizes = [len(shape) for shape in shapes], [size for shape in shapes for size in shape]
    gradients = _backward(ctx.key, handle, ranks, sizes, saved, [*kept, *output_gradients[:-1]])
    by_index = dict(zip(ctx.call.targets, gradients, strict=True))
    return None, None, [by_index.get(index) for index in range(len(shapes))]


_forward.register_autograd(_differentiate, setup_context=_keep)
