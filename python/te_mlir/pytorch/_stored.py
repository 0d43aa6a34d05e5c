"""Weights that exist only in quantized form, for quantized_model_init."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_mlir.common._blocks import Block, Dense, GroupedDense, Projection
from te_mlir.common._graph import Operand
from te_mlir.pytorch._call import Call, Invocation, find_call
from te_mlir.pytorch._context import Setting
from te_mlir.pytorch._decoding import decode, find_port_type
from te_mlir.pytorch._parallel import Parallelism
from te_mlir.pytorch._scaling import ScalingState
from te_mlir.pytorch._tensors import get_addresses, get_type_name, make_dense


class Experts(NamedTuple):
    """A grouped GEMM. Its weights are one stack, or the matrices of one."""

    layer: str
    weights: tuple[str, ...]
    groups: int


Gemm = Projection | Experts

# For compiled graphs, which can pass a number but not an object.
STORES: weakref.WeakValueDictionary[int, "StoredWeights"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class StoredWeights:
    """Those of one module. `tensors` are overwritten, so a CUDA graph may hold their addresses."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.operands: tuple[Operand, ...] = ()
        self.tensors: dict[str, Tensor] = {}
        # Of the weights, by their paths.
        self.shapes: dict[str, tuple[int, ...]] = {}
        # For each layer, that of the copy which its forward product reads.
        self._types: dict[str, str] = {}
        self._register()

    def _register(self) -> None:
        self.number = next(_numbers)
        STORES[self.number] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def _find_call(self, block: Block, operands: Mapping[str, Tensor]) -> Call:
        """Of a layer whose input wants a gradient, and so both copies of the weight."""
        invocation = Invocation(
            type(block),
            block,
            tuple(operands),
            tuple(tensor.dtype for tensor in operands.values()),
            tuple(name == "x" for name in operands),
            operands["x"].dtype,
            self.setting,
            training=True,
            first_microbatch=True,
            deterministic=False,
            save_minimal=False,
            fused=(),
            stored=(),
            parallelism=Parallelism(),
        )
        return find_call(invocation, list(operands.values()))

    def encode(self, gemm: Gemm, weights: Mapping[str, Tensor]) -> None:
        kernels = {name: weights[name] for name in gemm.weights}
        first, groups = kernels[gemm.weights[0]], gemm.groups if isinstance(gemm, Experts) else 1
        self.shapes |= {name: tuple(kernel.shape) for name, kernel in kernels.items()}
        inputs = {"x": first.new_empty(0, first.shape[-1])}
        block: Block = Dense(Projection(gemm.layer, gemm.weights))
        if isinstance(gemm, Experts):
            block = GroupedDense(gemm.layer, transposed=True)
            kernels = {"kernel": torch.stack([*kernels.values()]).view(groups, *first.shape[-2:])}
            inputs["group_sizes"] = first.new_zeros(groups, dtype=torch.int32)
        call = self._find_call(block, inputs | kernels)
        tensors = [*(inputs | kernels).values()]
        for name, layout in call.prepared.items():
            if name not in self.tensors:
                self.tensors[name] = call.allocate([layout])[0].zero_()
        operands = [*make_dense(tensors)[0], *map(self.tensors.__getitem__, call.prepared)]
        if call.history_length:
            # A first cast finds the amax, and so the scale of the second.
            state = ScalingState(gemms=groups)
            state.prepare(call.device, call.history_length)
            operands += state.scale, state.storage
            call.run(call.quantize_weights, get_addresses(operands), 0, True)
            call.update_scales(state)
        call.run(call.quantize_weights, get_addresses(operands), 0, False)
        if gemm.layer not in self._types:
            port = f"{gemm.layer}.prepared_weight"
            self._types[gemm.layer] = find_port_type(call.plan.program, port)
            self.operands += tuple(
                Operand(name, tuple(kernel.shape), get_type_name(kernel.dtype))
                for name, kernel in kernels.items()
            )

    def decode(self, layer: str, dtype: torch.dtype) -> Tensor:
        """The joined weights, as the forward product sees them."""
        port, tensors = f"{layer}.prepared_weight.", self.tensors
        parts = {at.removeprefix(port): tensors[at] for at in tensors if at.startswith(port)}
        return decode(self._types[layer], parts, dtype)
