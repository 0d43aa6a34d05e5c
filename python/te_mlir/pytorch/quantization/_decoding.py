"""Decodes the quantized tensors that plans write, with a plan of its own."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from te_mlir import compile, ir
from te_mlir.dialects import func, te
from te_mlir.pytorch.execution._tensors import get_target, get_type_name
from te_mlir.runtime import Program


def find_port_type(program: Program, port: str) -> str:
    """That of an argument or a result of any entry."""
    with ir.Context():
        entries: list[Any] = ir.Module.parse(program.ir).body.operations
        for entry in entries:
            signature = entry.type
            for attributes, types in (
                (entry.arg_attrs, signature.inputs),
                (entry.result_attrs, signature.results),
            ):
                for own, type_ in zip(attributes or (), types, strict=True):
                    if own["te.name"].value == port:
                        return str(type_)
    raise KeyError(port)


@functools.cache
def _compile_decoder(quantized_type: str, dtype: torch.dtype, device: torch.device) -> Program:
    with ir.Context(), ir.Location.name("dequantize"):
        encoded = te.QuantizedType.parse(quantized_type)
        decoded = te.tensor_type(te.get_shape(encoded.codes), ir.Type.parse(get_type_name(dtype)))
        module = ir.Module.create()
        forward = func.FuncOp("forward", ([encoded], [decoded]), ip=ir.InsertionPoint(module.body))
        forward.arg_attrs, forward.result_attrs = [te.port("x")], [te.port("y")]
        with ir.InsertionPoint(forward.add_entry_block()):
            func.return_([te.dequantize(decoded, forward.arguments[0])])
    program = compile(module, target=get_target(device), inference=True)
    if device.type == "cuda":
        with torch.cuda.device(device):
            program.load()
    return program


def decode(
    quantized_type: str, parts: Mapping[str, Tensor], dtype: torch.dtype, rows: int = 0
) -> Tensor:
    """`parts` are `data`, `scale_inv` and so on. `rows` is the type's run-time size, if any."""
    device = parts["data"].device
    program = _compile_decoder(quantized_type, dtype, device)
    shape = [rows if isinstance(size, str) else size for size in program.tensors["y"].shape]
    y = torch.empty(shape, dtype=dtype, device=device)
    program.run(
        "forward",
        {f"x.{name}": part for name, part in parts.items()} | {"y": y},
        workspace=y.new_empty(program.workspace_bytes, dtype=torch.uint8),
        stream=torch.cuda.current_stream(device).cuda_stream if y.is_cuda else 0,
    )
    return y
