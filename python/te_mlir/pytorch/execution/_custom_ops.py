"""The two operators that stand for a plan in a graph of torch.compile, make_fx or torch.export.

They reach scaling state and cached weights through the runner, so the graph sees no mutation, and
they may not be replayed from a CUDA graph of the compiler's own making.
"""

import functools
import secrets
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size, is_concrete_int

from te_mlir.pytorch._context import is_repeating, thread_state
from te_mlir.pytorch.execution._call import Call, Invocation, find_call, get_call
from te_mlir.pytorch.execution._keys import read_key, write_key
from te_mlir.pytorch.execution._tensors import get_byte_layout, get_layout
from te_mlir.pytorch.execution._tracers import refuse_forward_mode
from te_mlir.pytorch.quantization._quantized_tensor import QuantizedTensor, dequantize

if TYPE_CHECKING:
    from te_mlir.pytorch.execution._runner import Runner

_TAGS = (torch.Tag.cudagraph_unsafe,)
_runners: weakref.WeakValueDictionary[int, "Runner"] = weakref.WeakValueDictionary()


def register(runner: "Runner") -> int:
    """Its number is random, so that a graph from another process finds no runner."""
    number = secrets.randbits(63)
    _runners[number] = runner
    return number


@functools.cache
def _get_stateless_runner() -> "Runner":
    from te_mlir.pytorch.execution._runner import Runner  # It imports this module.

    return Runner(gemms=0)


def _find_runner(handle: Tensor | None) -> "Runner":
    if handle is None:
        return _get_stateless_runner()
    if (runner := _runners.get(int(handle))) is None:
        raise RuntimeError(
            "this graph, of make_fx or torch.compile, needs the state of a te_mlir module that "
            "has been freed or is in another process; trace it again"
        )
    return runner.get_replica()


def _name_state(invocation: Invocation) -> str | None:
    """What a call needs of its module, beside the operands."""
    if invocation.stored:
        return "the weights of quantized_model_init"
    if invocation.setting and invocation.setting.history_length:
        return "the state of DelayedScaling; use another recipe, such as Float8CurrentScaling"
    if invocation.fused and invocation.wanted:
        return "the main_grad of fuse_wgrad_accumulation"
    return "a process group" if invocation.parallelism.links else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Traced, PyTorch's function is true under torch.compile too."""
    return torch.compiler.is_exporting()


def trace(
    invocation: Invocation,
    calibration: Invocation | None,
    dummies: bool,
    runner: "Runner",
    tensors: Sequence[Tensor],
) -> Sequence[Tensor]:
    state, handle = _name_state(calibration or invocation), None
    if _is_exporting():
        if state:
            raise NotImplementedError(f"torch.export cannot hold {state}")
        invocation = invocation._replace(first_microbatch=None)
    elif torch.compiler.is_dynamo_compiling():
        # As an input, so that equal modules share a graph.
        handle = runner.handle
    elif state or invocation.first_microbatch is not None:
        handle = torch.tensor(runner.number, device="cpu")
    stored = [operand.name for operand in invocation.stored]
    results: list[Tensor] = _forward(
        write_key(invocation),
        "" if calibration is None else write_key(calibration),
        dummies,
        handle,
        [
            each.clone() if isinstance(each, QuantizedTensor) and name not in stored else each
            for name, each in zip(invocation.names, tensors, strict=True)
        ],
    )
    return results[:-1]


def _describe(key: str, tensors: Sequence[Tensor]) -> Call:
    return Call(read_key(key), [tensor.shape for tensor in tensors], tensors[0].device)


def unflatten(ranks: Sequence[int], sizes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    remaining = iter(sizes)
    return tuple(tuple(next(remaining) for _ in range(rank)) for rank in ranks)


@torch.library.custom_op("te_mlir::forward", mutates_args=(), tags=_TAGS)
def _forward(
    key: str, calibration: str, dummies: bool, handle: Tensor | None, tensors: list[Tensor]
) -> list[Tensor]:
    """The outputs, then the saved arena. With `dummies` fused weights get zero gradients."""
    refuse_forward_mode()
    runner = _find_runner(handle)
    if calibration:
        runner.forward(find_call(read_key(calibration), tensors), [*tensors])
        # Its autocast has been traced away, and no backward pass will update these scales.
        if not (thread_state.outer or is_repeating()):
            thread_state.update_queue.update()
    *outputs, saved = runner.forward(find_call(read_key(key), tensors), [*tensors])
    return [*map(dequantize, outputs), saved]


@_forward.register_fake
def _(
    key: str, calibration: str, dummies: bool, handle: Tensor | None, tensors: list[Tensor]
) -> list[Tensor]:
    call = _describe(key, tensors)
    layouts = [*call.results.values()]
    if port := call.fp8_output:
        layouts[: len(port.parts)] = [port.layout]
    symbols: list[Any] = [each for each in call.sizes if not is_concrete_int(each)]
    if symbols:
        # The arena grows in steps, from plan to plan. One graph serves them all if it cannot tell.
        size = symbols[0].node.shape_env.create_unbacked_symint()
        _constrain_range_for_size(size, min=0)
        layouts[-1] = get_byte_layout(size)
    return call.allocate(layouts)


@torch.library.custom_op("te_mlir::backward", mutates_args=(), tags=_TAGS)
def _backward(
    key: str,
    returned: list[int],
    kept: list[int],
    handle: Tensor | None,
    ranks: list[int],
    sizes: list[int],
    saved: Tensor,
    operands: list[Tensor],
) -> list[Tensor]:
    """The `returned` gradients of forward's tensors, whose shapes are `ranks` and `sizes`."""
    refuse_forward_mode()
    call = get_call(read_key(key), unflatten(ranks, sizes), (saved.device,))
    if call.kept != kept:
        raise RuntimeError("this graph was traced for a plan that saves other operands")
    gradients = _find_runner(handle).differentiate(call, [saved, *operands])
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
    kept: list[int],
    handle: Tensor | None,
    ranks: list[int],
    sizes: list[int],
    saved: Tensor,
    operands: list[Tensor],
) -> list[Tensor]:
    call = Call(read_key(key), unflatten(ranks, sizes), saved.device)
    dtypes = call.invocation.dtypes
    return call.allocate(get_layout(call.shapes[i], dtypes[i]) for i in returned)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, _, dummies, handle, tensors = inputs
    ctx.call = _describe(ctx.key, tensors)
    # An operator that returns nothing would be dropped from the graph.
    plain = ctx.call.returned
    ctx.returned = plain if plain and not dummies else ctx.call.targets
    ctx.save_for_backward(handle, output[-1], *(tensors[index] for index in ctx.call.kept))


def _differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    for index, (name, is_needed) in enumerate(
        zip(ctx.call.invocation.names, ctx.needs_input_grad[-1], strict=True)
    ):
        if is_needed and index not in ctx.call.targets:
            raise RuntimeError(
                f"'{name}' needed no gradient when make_fx or torch.export traced this graph; "
                "trace it again with gradients on, and with tensors that require them"
            )
    handle, saved, *kept = ctx.saved_tensors
    shapes = ctx.call.shapes
    ranks, sizes = [len(shape) for shape in shapes], [size for shape in shapes for size in shape]
    operands = [*kept, *output_gradients[:-1]]
    gradients = _backward(
        ctx.key, ctx.returned, ctx.call.kept, handle, ranks, sizes, saved, operands
    )
    by_index = dict(zip(ctx.returned, gradients, strict=True))
    return None, None, None, None, [by_index.get(index) for index in range(len(shapes))]


_forward.register_autograd(_differentiate, setup_context=_keep)
