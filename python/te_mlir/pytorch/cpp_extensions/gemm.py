"""Single matrix products, with the operands in cuBLAS's order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from te_mlir.pytorch._options import refuse, require_one_of
from te_mlir.pytorch.constants import TE_DType
from te_mlir.pytorch.cpp_extensions._scaled_gemm import can_multiply, multiply
from te_mlir.pytorch.quantization._float8_tensor import find_codes
from te_mlir.pytorch.quantization._quantized_tensor import dequantize
from te_mlir.pytorch.tensor import DType, Quantizer

__all__ = ["general_gemm", "general_grouped_gemm"]


def _multiply(
    a: Tensor, b: Tensor, layout: str, dtype: torch.dtype, is_wide: bool, is_fast: bool
) -> Tensor:
    """With `is_wide`, the result is the FP32 sum that would be rounded to `dtype`."""
    result = torch.float32 if is_wide else dtype
    is_summed_along_rows = layout == "TN" and a.shape[-1] == b.shape[-1]
    if is_summed_along_rows and (lhs := find_codes(b)) and (rhs := find_codes(a)):  # noqa: SIM102
        if can_multiply(lhs, rhs):
            return multiply(lhs, rhs, result, is_fast)
    a, b = dequantize(a).flatten(0, -2), dequantize(b).flatten(0, -2)
    a, b = a.T if layout[0] == "T" else a, b.T if layout[1] == "T" else b
    if a.shape[0] != b.shape[1]:
        raise ValueError(f"under {layout}, B is {list(b.shape)} and cannot multiply {list(a.shape)}")
    if a.dtype != b.dtype:
        a, b = a.to(dtype), b.to(dtype)
    # A plan would only call cuBLAS too, and would first have to be compiled.
    if a.dtype == result:
        return torch.mm(b, a)
    if a.is_cuda and a.element_size() == 2:
        return torch.mm(b, a, out_dtype=torch.float32).to(result)
    return torch.mm(b.float(), a.float()).to(result)


def general_gemm(
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype | None = None,
    quantization_params: Quantizer | None = None,
    gelu: bool = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: Any = None,
    ub_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
    """`B @ A.T`, `B @ A` or `B.T @ A` for `"TN"`, `"NN"` or `"NT"`.

    Then come the gradient of `bias` under `grad`, and the input of `gelu` without it.
    """
    refuse(ub=ub, ub_type=ub_type, extra_output=extra_output, bulk_overlap=bulk_overlap)
    require_one_of("layout", layout, ("TN", "NN", "NT"))
    if (accumulate and out is None) or (beta and not accumulate):
        raise ValueError("accumulate needs an out to add to, and a beta needs accumulate")
    if gelu and grad and gelu_in is None:
        raise ValueError("the gradient of gelu needs gelu_in")
    dtype = (out_dtype or A.dtype) if out is None else out.dtype
    added, bias_grad, before_gelu = None if grad else bias, None, None
    is_scaled = alpha not in (None, 1)
    is_wide = bool(is_scaled or accumulate or gelu) or added is not None
    with torch.no_grad(), torch.autocast(B.device.type, enabled=False):
        y = _multiply(A, B, layout, dtype, is_wide, not use_split_accumulator)
        y = y if layout == "NT" else y.unflatten(0, B.shape[:-1])
        if out is not None and (out.numel(), out.shape[-1]) != (y.numel(), y.shape[-1]):
            raise ValueError(f"the result is {list(y.shape)}, and out is {list(out.shape)}")
        y = y.mul_(alpha) if is_scaled else y
        if accumulate and out is not None and beta != 0:
            y.add_(out.reshape(y.shape), alpha=1 if beta is None else beta)
        y = y if added is None else y.add_(added)
        if gelu and grad and gelu_in is not None:
            y = torch.ops.aten.gelu_backward(y, gelu_in.reshape(y.shape).float(), approximate="tanh")
        elif gelu:
            before_gelu, y = y.to(dtype), functional.gelu(y, approximate="tanh")
        if grad and bias is not None:
            bias_grad = dequantize(B).flatten(0, -2).sum(0, dtype=torch.float32).to(bias.dtype)
        y = y if out is None else y.view(out.shape)
        if quantization_params is not None:
            y = quantization_params.quantize(y.to(dtype), out=out)  # type: ignore[arg-type]
        else:
            y = y.to(dtype) if out is None else out.copy_(y)
    return y, bias_grad, before_gelu, None


def general_grouped_gemm(
    A: Sequence[Tensor],
    B: Sequence[Tensor],
    out: Sequence[Tensor],
    quantization_params: Sequence[Quantizer | None],
    out_dtype: torch.dtype,
    layout: str = "TN",
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[Tensor] | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: DType | None = None,
    single_output: bool = False,
) -> tuple[Sequence[Tensor], list[Tensor | None], list[Tensor | None]]:
    """One `general_gemm` for each pair. With `single_output`, they fill the rows of `out[0]`.

    Then come the biases or under `grad` their gradients, and the inputs of `gelu`.
    """
    if D_dtype not in (None, TE_DType.get(out[0].dtype)):
        raise ValueError(f"D_dtype is {D_dtype!r}, but out holds {out[0].dtype}")
    if single_output and m_splits is None:
        raise ValueError("single_output needs m_splits")
    if use_bias and not grad and bias is None:
        raise ValueError("use_bias needs bias")
    places = out
    if single_output and m_splits is not None:
        places = out[0].detach().view(-1, out[0].shape[-1])[: sum(m_splits)].split([*m_splits])  # type: ignore[no-untyped-call]
    # Under `grad` a bias only gives its type.
    biases = [None] * len(A) if not use_bias else places if grad or bias is None else bias
    options: dict[str, Any] = {"gelu": gelu, "accumulate": accumulate, "layout": layout}
    options |= {"use_split_accumulator": use_split_accumulator, "grad": grad}
    groups = [*zip(A, B, places, quantization_params, biases, strict=True)]
    results = [
        general_gemm(a, b, quantization_params=quantizer, out=place, bias=own, **options)
        for a, b, place, quantizer, own in groups
    ]
    return out, [each[1] for each in results] if grad else [*biases], [each[2] for each in results]
