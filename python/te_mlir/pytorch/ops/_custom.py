"""The operations that run outside the plans of their neighbours."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from te_mlir.common.recipe import Format
from te_mlir.pytorch import tensor
from te_mlir.pytorch.fp8 import FP8GlobalStateManager
from te_mlir.pytorch.ops._fusion import FusibleOperation


class _OwnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: "BasicOperation", x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.operation, ctx.needs_backward = operation, any(ctx.needs_input_grad)
        return operation.op_forward(
            _Context(ctx), x, prev_op_grad_output_quantizer=None, next_op_input_quantizer=None
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_input, of_parameters = ctx.operation.op_backward(_Context(ctx), gradient)
        return None, of_input, *of_parameters


class _Context:
    """Autograd's, whose own `requires_grad` is always true."""

    def __init__(self, ctx: Any) -> None:
        vars(self).update(_ctx=ctx, requires_grad=ctx.needs_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)


class BasicOperation(FusibleOperation):
    """The base of an operation that you write in PyTorch, with its own backward pass."""

    def _can_fuse(self) -> bool:
        return False

    def op_forward(self, ctx: Any, input_: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define op_forward")

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, Iterable[Tensor | None]]:
        """The gradients of the input and of each parameter."""
        raise NotImplementedError(f"{type(self).__name__} must define op_backward")

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return _OwnGradient.apply(self, input, *self.parameters())  # type: ignore[no-any-return, no-untyped-call]


def _choose_quantizer(recipe: Any, is_gradient: bool) -> tensor.Quantizer:
    if recipe.nvfp4():
        rounds = is_gradient and not recipe.disable_stochastic_rounding
        return tensor.NVFP4Quantizer(stochastic_rounding=rounds)
    is_wide = is_gradient and recipe.fp8_format == Format.HYBRID
    codes = tensor.DType.kFloat8E5M2 if is_wide else tensor.DType.kFloat8E4M3
    if recipe.mxfp8():
        return tensor.MXFP8Quantizer(codes)
    if recipe.delayed():
        return tensor.Float8CurrentScalingQuantizer(codes)
    rule = recipe.fp8_quant_bwd_grad if is_gradient else recipe.fp8_quant_fwd_inp
    options = {"force_pow_2_scales": rule.power_2_scale, "amax_epsilon": rule.amax_epsilon}
    if recipe.float8_current_scaling():
        return tensor.Float8CurrentScalingQuantizer(codes, **options)
    options["block_scaling_dim"] = (
        recipe.grad_block_scaling_dim if is_gradient else recipe.x_block_scaling_dim
    )
    return tensor.Float8BlockQuantizer(codes, rowwise=True, columnwise=False, **options)


class Quantize(BasicOperation):
    """Under `autocast`, casts its input or that input's gradient. It keeps no delayed scale."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self._casts_input, self._casts_gradient = forward, backward

    def op_forward(self, ctx: Any, input_: Tensor, **options: Any) -> Tensor:
        is_enabled = FP8GlobalStateManager.is_fp8_enabled()
        ctx.recipe = FP8GlobalStateManager.get_fp8_recipe() if is_enabled else None
        if ctx.recipe and self._casts_input:
            return _choose_quantizer(ctx.recipe, is_gradient=False)(input_)
        return input_

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, Iterable[Tensor | None]]:
        if ctx.recipe and self._casts_gradient:
            return _choose_quantizer(ctx.recipe, is_gradient=True)(grad_output), ()
        return grad_output, ()
