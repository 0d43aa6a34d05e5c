"""The two passes of a linear operation as functions, for the fusions of the user's.

They cast by the quantizers that they are given, and a plan multiplies the decoded values.
"""

from typing import Any

import torch
from torch import Tensor

from te_mlir.common._chain_spec import Chain
from te_mlir.common._layer_specs import Dense, Projection
from te_mlir.common._weight_gradient_spec import WeightGradient
from te_mlir.pytorch._options import require_one_of
from te_mlir.pytorch._stateless import get_runner
from te_mlir.pytorch.ops._operations import AllGather, AllReduce, ReduceScatter
from te_mlir.pytorch.quantization._quantized_tensor import QuantizedTensor, dequantize
from te_mlir.pytorch.tensor import Quantizer

_GEMM = Projection("linear", ("weight",))


def _cast(name: str, tensor: Tensor, quantizer: Quantizer | None, is_wanted: bool) -> Tensor:
    if not is_wanted or isinstance(tensor, QuantizedTensor):
        return tensor
    if quantizer is None:
        raise ValueError(f"with_quantized_compute needs {name}_quantizer")
    return quantizer(tensor)


def _multiply(spec: Any, dtype: torch.dtype, **operands: Tensor) -> Tensor:
    plain = {name: dequantize(each).to(dtype) for name, each in operands.items()}
    with torch.autocast(operands["x"].device.type, enabled=False):
        return get_runner()(spec, plain)[0]


def _sum_over_ranks(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    return (ReduceScatter if sequence_parallel else AllReduce)(group)(x)  # type: ignore[no-any-return]


def _deliver(
    product: Tensor, alpha: float | None, out: Tensor | None, beta: float | None, accumulates: bool
) -> Tensor:
    if (accumulates and out is None) or (beta and not accumulates):
        raise ValueError("accumulating needs a tensor to add to, and a beta needs accumulating")
    product = product if alpha in (None, 1) else product * alpha
    if out is None:
        return product
    if out.shape != product.shape:
        raise ValueError(f"the result is {list(product.shape)}, and its tensor {list(out.shape)}")
    return (
        out.mul_(1 if beta is None else beta).add_(product) if accumulates else out.copy_(product)
    )


@torch.no_grad()
def forward(
    input: Tensor,
    weight: Tensor,
    *,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    beta: float | None = None,
    accumulate_into_out: bool = False,
    tensor_parallel_mode: str | None = None,
    tensor_parallel_group: Any = None,
    sequence_parallel: bool = False,
    with_quantized_compute: bool = False,
    backward_override: str | None = None,
    input_quantizer: Quantizer | None = None,
    weight_quantizer: Quantizer | None = None,
    output_quantizer: Quantizer | None = None,
    input_requires_grad: bool = True,
    weight_requires_grad: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`alpha * input @ weight.T + bias`, and the input and the weight that `backward` needs."""
    require_one_of("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
    require_one_of("backward_override", backward_override, (None, "high_precision", "dequantized"))
    dtype = dtype or (weight if out is None else out).dtype
    x = whole = _cast("input", input, input_quantizer, with_quantized_compute)
    w = _cast("weight", weight, weight_quantizer, with_quantized_compute)
    if tensor_parallel_mode == "column" and sequence_parallel:
        whole = AllGather(tensor_parallel_group)(dequantize(x))
    y = _multiply(Dense(_GEMM), dtype, x=whole, weight=w)
    if tensor_parallel_mode == "row":
        y = _sum_over_ranks(y, tensor_parallel_group, sequence_parallel)
    y = _deliver(y, alpha, out, beta, accumulate_into_out)
    y = y if bias is None else y.add_(bias)
    if with_quantized_compute and output_quantizer and out is None:
        y = output_quantizer(y)
    x, w = (input, weight) if backward_override == "high_precision" else (x, w)
    return y, x if weight_requires_grad else None, w if input_requires_grad else None


@torch.no_grad()
def backward(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    *,
    grad_input_alpha: float | None = None,
    input_requires_grad: bool = True,
    grad_weight_alpha: float | None = None,
    weight_requires_grad: bool = True,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    grad_weight: Tensor | None = None,
    grad_weight_beta: float | None = None,
    accumulate_into_grad_weight: bool = False,
    grad_input: Tensor | None = None,
    grad_input_beta: float | None = None,
    accumulate_into_grad_input: bool = False,
    tensor_parallel_mode: str | None = None,
    tensor_parallel_group: Any = None,
    sequence_parallel: bool = False,
    with_quantized_compute: bool = False,
    input_quantizer: Quantizer | None = None,
    weight_quantizer: Quantizer | None = None,
    grad_output_quantizer: Quantizer | None = None,
    grad_input_quantizer: Quantizer | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the weight."""
    require_one_of("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
    if (input_requires_grad and weight is None) or (weight_requires_grad and input is None):
        raise ValueError("the input's gradient needs the weight, and the weight's the input")
    dtype = dtype or (grad_output if weight is None else weight).dtype
    gradient = _cast("grad_output", grad_output, grad_output_quantizer, with_quantized_compute)
    if tensor_parallel_mode == "row" and sequence_parallel:
        gradient = AllGather(tensor_parallel_group)(dequantize(gradient))
    of_input = of_weight = None
    if input_requires_grad and weight is not None:
        w = _cast("weight", weight, weight_quantizer, with_quantized_compute)
        of_input = _multiply(Dense(_GEMM._replace(input_axis=0)), dtype, x=gradient, weight=w)
        if tensor_parallel_mode == "column":
            of_input = _sum_over_ranks(of_input, tensor_parallel_group, sequence_parallel)
        of_input = _deliver(
            of_input, grad_input_alpha, grad_input, grad_input_beta, accumulate_into_grad_input
        )
        if with_quantized_compute and grad_input_quantizer and grad_input is None:
            of_input = grad_input_quantizer(of_input)
    if weight_requires_grad and input is not None:
        x = _cast("input", input, input_quantizer, with_quantized_compute)
        if tensor_parallel_mode == "column" and sequence_parallel:
            x = AllGather(tensor_parallel_group)(dequantize(x))
        is_wide = grad_weight is not None and grad_weight.dtype == torch.float32
        spec = WeightGradient(Chain.join(), _GEMM, (_GEMM.layer,), is_wide)
        of_weight = _multiply(spec, dtype, x=x, gradient=gradient)
        of_weight = _deliver(
            of_weight, grad_weight_alpha, grad_weight, grad_weight_beta, accumulate_into_grad_weight
        )
    return of_input, of_weight
