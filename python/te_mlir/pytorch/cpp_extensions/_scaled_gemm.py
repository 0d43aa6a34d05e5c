"""Multiplies the codes of two quantized tensors, with a plan of its own."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from te_mlir import compile, ir
from te_mlir.common._plans import choose_bound, warn_of_fallbacks
from te_mlir.dialects import func, te
from te_mlir.pytorch.execution._tensors import get_target, get_type_name
from te_mlir.pytorch.quantization._float8_tensor import Codes
from te_mlir.runtime import Program

# The pitch of FP32 scales is a multiple of this.
_SCALE_PADDING = 4
# How the types of two operands end, if one GEMM takes them.
_PAIRS = {
    frozenset(f"rowwise{scales}>" for scales in pair)
    for pair in (
        [""],
        [", 1x128xf32"],
        [", 1x128xf32", ", 128x128xf32"],
        [", 1x32xf8E8M0FNU"],
        [", 1x16xf8E4M3FN"],
        [", 1x16xf8E4M3FN", ", 16x16xf8E4M3FN"],
    )
}


@functools.lru_cache(maxsize=256)
def _compile_product(
    lhs: str, rhs: str, columns: int, dtype: torch.dtype, is_fast: bool, device: torch.device
) -> Program:
    with ir.Context(), ir.Location.name("general_gemm"):
        left, right = map(te.QuantizedType.parse, (lhs, rhs))
        # The result's columns have a fixed number, so `rhs` counts with all that it has room for.
        whole = te.tensor_type([columns, right.codes.shape[1]], right.codes.element_type)
        right = te.QuantizedType.parse(rhs.replace(str(right.codes), str(whole)))
        shape = te.get_shape(left.codes)[0], columns
        result = te.tensor_type(shape, ir.Type.parse(get_type_name(dtype)))
        module = ir.Module.create()
        forward = func.FuncOp(
            "forward", ([left, right], [result]), ip=ir.InsertionPoint(module.body)
        )
        forward.arg_attrs, forward.result_attrs = [te.port("lhs"), te.port("rhs")], [te.port("y")]
        with ir.InsertionPoint(forward.add_entry_block()):
            operands: Any = forward.arguments
            product = te.scaled_gemm(result, "fprop", *operands, "gemm", fast_accumulation=is_fast)
            func.return_([product])
    program = compile(module, target=get_target(device), inference=True)
    warn_of_fallbacks(program)
    if device.type == "cuda":
        with torch.cuda.device(device):
            program.load()
    return program


def can_multiply(lhs: Codes, rhs: Codes) -> bool:
    """Whether tensor cores take both, summed along their rows."""
    left, right = (each.quantized_type.rpartition(">, ")[2] for each in (lhs, rhs))
    are_wide = all("f8E5M2" in each.quantized_type for each in (lhs, rhs))
    return frozenset({left, right}) in _PAIRS and not are_wide


def _extend(codes: Codes, rows: int) -> Codes:
    """To all the rows that it has room for. Only scales of 1x128 move: their pitch is the rows."""
    if not codes.quantized_type.endswith(" 1x128xf32>"):
        return codes
    scales = codes.parts["scale_inv"].view(torch.float32)
    blocks, pitch = len(scales) // rows, -(-codes.rows // _SCALE_PADDING) * _SCALE_PADDING
    moved = functional.pad(scales[: blocks * pitch].view(blocks, pitch), (0, rows - pitch))
    return codes._replace(parts=codes.parts | {"scale_inv": moved.flatten().view(torch.uint8)})


def multiply(lhs: Codes, rhs: Codes, dtype: torch.dtype, is_fast: bool) -> Tensor:
    """`lhs @ rhs.T`. Only a product of tensors with one scale each may accumulate fast."""
    device, columns = lhs.parts["data"].device, choose_bound("tokens", rhs.rows)
    is_fast = is_fast and lhs.quantized_type.endswith("rowwise>")
    types = lhs.quantized_type, rhs.quantized_type
    program = _compile_product(*types, columns, dtype, is_fast, device)
    y = torch.empty(lhs.rows, columns, dtype=dtype, device=device)
    sides = {"lhs": lhs, "rhs": _extend(rhs, columns)}.items()
    program.run(
        "forward",
        {f"{at}.{name}": part for at, codes in sides for name, part in codes.parts.items()}
        | {"y": y},
        workspace=y.new_empty(program.workspace_bytes, dtype=torch.uint8),
        stream=torch.cuda.current_stream(device).cuda_stream if y.is_cuda else 0,
    )
    return y[:, : rhs.rows].contiguous()
