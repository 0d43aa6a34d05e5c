"""Weights that exist only in quantized form, for quantized_model_init."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_mlir import compile, ir
from te_mlir.common._blocks import Dense, Projection
from te_mlir.common._graph import Operand
from te_mlir.dialects import func, te
from te_mlir.pytorch._call import Call, Invocation, find_call, get_target, get_type_name
from te_mlir.pytorch._context import Setting
from te_mlir.pytorch._scaling import ScalingState
from te_mlir.pytorch._tensors import get_addresses, make_dense
from te_mlir.runtime import Program


@functools.cache
def _compile_decoder(source: str, port: str, dtype: torch.dtype, device: torch.device) -> Program:
    """Decodes that port of the `source` program's forward, and has a port of the same name."""
    with ir.Context(), ir.Location.name(port):
        entries: list[Any] = ir.Module.parse(source).body.operations
        theirs = next(each for each in entries if each.sym_name.value == "forward")
        names = [attributes["te.name"].value for attributes in theirs.arg_attrs]
        encoded = theirs.arguments[names.index(port)].type
        decoded = ir.RankedTensorType.get(encoded.codes.shape, ir.Type.parse(get_type_name(dtype)))
        module = ir.Module.create()
        forward = func.FuncOp("forward", ([encoded], [decoded]), ip=ir.InsertionPoint(module.body))
        forward.arg_attrs, forward.result_attrs = [te.port(port)], [te.port("y")]
        with ir.InsertionPoint(forward.add_entry_block()):
            func.return_([te.dequantize(decoded, forward.arguments[0])])
    program = compile(module, target=get_target(device), inference=True)
    if device.type == "cuda":
        with torch.cuda.device(device):
            program.load()
    return program


class StoredWeights:
    """Those of one module. `tensors` are overwritten, so a CUDA graph may hold their addresses."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.operands: tuple[Operand, ...] = ()
        self.tensors: dict[str, Tensor] = {}
        # For each layer, the IR that shows the type of its codes.
        self._sources: dict[str, str] = {}

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def _find_call(self, projection: Projection, tensors: Sequence[Tensor]) -> Call:
        """Of a layer whose input wants a gradient, and so both copies of the weight."""
        names = ("x", *projection.weights)
        invocation = Invocation(
            Dense,
            Dense(projection._replace(biases=())),
            names,
            tuple(tensor.dtype for tensor in tensors),
            tuple(name == "x" for name in names),
            tensors[0].dtype,
            self.setting,
            training=True,
            first_microbatch=True,
            deterministic=False,
            save_minimal=False,
            fused=(),
            stored=(),
        )
        return find_call(invocation, tensors)

    def encode(self, projection: Projection, weights: Mapping[str, Tensor]) -> None:
        parts = [weights[name] for name in projection.weights]
        tensors = parts[0].new_empty(0, parts[0].shape[projection.input_axis]), *parts
        call = self._find_call(projection, tensors)
        for name, layout in call.prepared.items():
            if name not in self.tensors:
                self.tensors[name] = call.allocate([layout])[0].zero_()
        operands = [*make_dense(tensors)[0], *map(self.tensors.__getitem__, call.prepared)]
        if call.history_length:
            # A first cast finds the amax, and so the scale of the second.
            state = ScalingState(gemms=1)
            state.prepare(call.device, call.history_length)
            operands += state.scale, state.storage
            call.run(call.quantize_weights, get_addresses(operands), 0, True)
            call.update_scales(state)
        call.run(call.quantize_weights, get_addresses(operands), 0, False)
        if projection.layer not in self._sources:
            self._sources[projection.layer] = call.plan.program.ir
            self.operands += tuple(
                Operand(name, tuple(part.shape), get_type_name(part.dtype))
                for name, part in zip(projection.weights, parts, strict=True)
            )

    def decode(self, projection: Projection, dtype: torch.dtype) -> Tensor:
        """The joined weights, as the forward product sees them."""
        layer, device = projection.layer, self.device
        program = _compile_decoder(self._sources[layer], f"{layer}.prepared_weight", dtype, device)
        y = torch.empty([int(n) for n in program.tensors["y"].shape], dtype=dtype, device=device)
        program.run(
            "forward",
            {name: self.tensors[name] for name in program.entries["forward"].reads} | {"y": y},
            workspace=y.new_empty(program.workspace_bytes, dtype=torch.uint8),
            stream=torch.cuda.current_stream(device).cuda_stream if y.is_cuda else 0,
        )
        return y
