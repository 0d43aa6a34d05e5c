"""The two operators that stand for a plan in a graph of torch.compile.

They reach scaling state and cached weights through the runner, so the graph sees no mutation, and
they may not be replayed from a CUDA graph of the compiler's own making.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from te_mlir.pytorch._call import Call, Invocation, find_call, get_call
from te_mlir.pytorch._context import ambient
from te_mlir.pytorch._encoded import QuantizedTensor, dequantize
from te_mlir.pytorch._scaling import update_scales
from te_mlir.pytorch._tensors import get_layout

if TYPE_CHECKING:
    from te_mlir.pytorch._runner import Runner

_TAGS = (torch.Tag.cudagraph_unsafe,)
_invocations: dict[str, Invocation] = {}
_runners: weakref.WeakValueDictionary[int, "Runner"] = weakref.WeakValueDictionary()
_handles = itertools.count()


def register(runner: "Runner") -> Tensor:
    """Returns its handle, since a graph can pass a tensor but not an object."""
    number = next(_handles)
    _runners[number] = runner
    return torch.tensor(number, device="cpu")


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


def trace(
    invocation: Invocation,
    calibration: Invocation | None,
    dummies: bool,
    handle: Tensor,
    tensors: Sequence[Tensor],
) -> Sequence[Tensor]:
    stored = [operand.name for operand in invocation.stored]
    results: list[Tensor] = _forward(
        _intern(_unpack(invocation)),
        "" if calibration is None else _intern(_unpack(calibration)),
        dummies,
        handle,
        [
            each.clone() if isinstance(each, QuantizedTensor) and name not in stored else each
            for name, each in zip(invocation.names, tensors, strict=True)
        ],
    )
    return results[:-1]


def _describe(key: str, tensors: Sequence[Tensor]) -> Call:
    return Call(_invocations[key], [tensor.shape for tensor in tensors], tensors[0].device)


def _unflatten(ranks: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    remaining = iter(sizes)
    return tuple(tuple(next(remaining) for _ in range(rank)) for rank in ranks)


@torch.library.custom_op("te_mlir::forward", mutates_args=(), tags=_TAGS)
def _forward(
    key: str, calibration: str, dummies: bool, handle: Tensor, tensors: list[Tensor]
) -> list[Tensor]:
    """The outputs, then the saved arena. With `dummies` fused weights get zero gradients."""
    runner = _runners[int(handle)]
    if calibration:
        runner.forward(find_call(_invocations[calibration], tensors), tensors)
        # Its autocast has been traced away, and no backward pass will update these scales.
        if not ambient.outer:
            update_scales()
    outputs, saved, _ = runner.forward(find_call(_invocations[key], tensors), tensors)
    return [*map(dequantize, outputs), saved]


@_forward.register_fake
def _(
    key: str, calibration: str, dummies: bool, handle: Tensor, tensors: list[Tensor]
) -> list[Tensor]:
    call = _describe(key, tensors)
    layouts = list(call.results)
    if port := call.fp8_output:
        layouts[: len(port.parts)] = [port.layout]
    return call.allocate.dispatch(layouts)


@torch.library.custom_op("te_mlir::backward", mutates_args=(), tags=_TAGS)
def _backward(
    key: str,
    returned: list[int],
    handle: Tensor,
    ranks: list[int],
    sizes: list[int],
    saved: Tensor,
    operands: list[Tensor],
) -> list[Tensor]:
    """The `returned` gradients of forward's tensors, whose shapes are `ranks` and `sizes`."""
    call = get_call(_invocations[key], _unflatten(ranks, sizes), (saved.device,))
    gradients = _runners[int(handle)].differentiate(call, saved, operands)
    return [
        saved.new_zeros(call.shapes[index], dtype=call.invocation.dtypes[index])
        if (gradient := gradients[index]) is None
        else dequantize(gradient)
        for index in returned
    ]


@_backward.register_fake
def _(
    key: str,
    returned: list[int],
    handle: Tensor,
    ranks: list[int],
    sizes: list[int],
    saved: Tensor,
    operands: list[Tensor],
) -> list[Tensor]:
    call = Call(_invocations[key], _unflatten(ranks, sizes), saved.device)
    dtypes = call.invocation.dtypes
    return call.allocate.dispatch(get_layout(call.shapes[i], dtypes[i]) for i in returned)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, _, dummies, handle, tensors = inputs
    ctx.call = _describe(ctx.key, tensors)
    # An operator that returns nothing would be dropped from the graph.
    plain = [index for index in ctx.call.targets if index not in ctx.call.fused]
    ctx.returned = plain if plain and not dummies else ctx.call.targets
    ctx.save_for_backward(handle, output[-1], *(tensors[index] for index in ctx.call.kept))


def _differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    handle, saved, *kept = ctx.saved_tensors
    shapes = ctx.call.shapes
    ranks, sizes = [len(shape) for shape in shapes], [size for shape in shapes for size in shape]
    operands = [*kept, *output_gradients[:-1]]
    gradients = _backward(ctx.key, ctx.returned, handle, ranks, sizes, saved, operands)
    by_index = dict(zip(ctx.returned, gradients, strict=True))
    return None, None, None, None, [by_index.get(index) for index in range(len(shapes))]


_forward.register_autograd(_differentiate, setup_context=_keep)
