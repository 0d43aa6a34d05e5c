"""Updates the quantized weights of one GEMM, and writes their codes in the same kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir import compile, ir
from te_mlir.common._layer_specs import Projection
from te_mlir.common._update import WHOLE, Update
from te_mlir.pytorch.execution._tensors import get_addresses, get_target, get_type_name, make_dense
from te_mlir.pytorch.quantization._quantized_tensor import get_geometry
from te_mlir.pytorch.quantization._quantized_weight import QuantizedWeight
from te_mlir.pytorch.quantization._weight_matrix import WeightMatrix
from te_mlir.runtime import Program

_LARGEST_E4M3 = 448


class Casts(NamedTuple):
    """All of a matrix that its plan depends on."""

    layer: str
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    dtype: str
    recipe: str


def describe_casts(matrix: WeightMatrix) -> Casts | None:
    """None for experts, which are too many for a kernel, and for delayed scaling with a margin."""
    setting = matrix.storage.setting
    if not isinstance(matrix.gemm, Projection) or setting.limits[0] != _LARGEST_E4M3:
        return None
    shapes = tuple((path, matrix.storage.shapes[path]) for path in matrix.gemm.weights)
    # Stored weights have no history: they are scaled by their own amax.
    recipe = "#te.recipe<current>" if setting.history_length else setting.attribute
    return Casts(matrix.gemm.layer, shapes, get_type_name(matrix.dtype), recipe)


def find_whole_matrices(parameters: Iterable[Tensor]) -> dict[WeightMatrix, list[Tensor]]:
    """Those whose weights are all among `parameters`, with these in their order."""
    found: dict[WeightMatrix, dict[int, Tensor]] = {}
    for parameter in parameters:
        if isinstance(parameter, QuantizedWeight) and isinstance(parameter._matrix, WeightMatrix):
            found.setdefault(parameter._matrix, {})[get_geometry(parameter)[2]] = parameter
    ordered = {matrix: [own[at] for at in sorted(own)] for matrix, own in found.items()}
    return {
        matrix: weights
        for matrix, weights in ordered.items()
        if [each.shape for each in weights] == [shape for shape, _, _ in matrix.locate().values()]
    }


def compile_with_casts(update: Update, casts: Casts, target: str) -> Program:
    with ir.Context(), ir.Location.name(update.name):
        module = update.build_with_casts(casts.layer, dict(casts.shapes), casts.dtype, casts.recipe)
    return compile(module, target=target, reuse_weights=True)


class CastingPlan:
    def __init__(self, update: Update, casts: Casts, device: torch.device) -> None:
        self._device, self._count = device, len(update.tensors)
        self._gradient = [*update.tensors].index("gradient")
        self._program = program = compile_with_casts(update, casts, get_target(device))
        with torch.cuda.device(device if device.type == "cuda" else -1):
            program.load()
        self._codes = [at for at, info in program.tensors.items() if info.role == "prepared_weight"]
        ports = [
            path if name == "weight" else f"{path}.{name}"
            for path, _ in casts.shapes
            for name in update.tensors
        ]
        ports += [*self._codes, *update.scalars]
        self._slots = [program.tensors[port]._index for port in ports]

    def run(
        self, codes: Mapping[str, Tensor], tensors: Sequence[Tensor], scalars: Sequence[Tensor]
    ) -> None:
        """`tensors` are those of the update, for one weight after the other."""
        program, is_on_gpu = self._program, self._device.type == "cuda"
        dense, addresses = make_dense(tensors)
        addresses += get_addresses([*(codes[name] for name in self._codes), *scalars])
        workspace = torch.empty(program.workspace_bytes, dtype=torch.uint8, device=self._device)
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if is_on_gpu else 0
        entry = program.entries[WHOLE]._index
        program._runnable.run(
            entry, self._slots, addresses, [], 0, workspace.data_ptr(), stream, False
        )
        for index, (own, copy) in enumerate(zip(tensors, dense, strict=True)):
            if copy is not own and index % self._count != self._gradient:
                own.copy_(copy)
