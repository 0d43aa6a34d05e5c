"""Runs the compiled step of Adam on one parameter's tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from te_mlir import compile, ir
from te_mlir.common._adam import MAX_ROWS, ROW_WIDTH, ROWS, TAIL, AdamSpec, Coefficients
from te_mlir.pytorch.execution._tensors import get_addresses, get_target, get_type_name, make_dense
from te_mlir.runtime import Program


def compile_adam(spec: AdamSpec, target: str) -> Program:
    with ir.Context(), ir.Location.name("FusedAdam"):
        module = spec.build()
    return compile(module, target=target)


class AdamPlan:
    """Its tensors are those of `AdamSpec.list_tensors`, in that order and of any one shape."""

    def __init__(self, spec: AdamSpec, device: torch.device) -> None:
        self._device = device
        self._program = program = compile_adam(spec, get_target(device))
        # A map keeps nothing in memory between its operands and its results.
        assert not program.workspace_bytes
        with torch.cuda.device(device if device.type == "cuda" else -1):
            program.load()
        self._slots = {}
        for entry in (ROWS, TAIL):
            ports = *(f"{entry}_{name}" for name in spec.list_tensors()), *Coefficients._fields
            self._slots[entry] = [program.tensors[port]._index for port in ports]

    def run(self, tensors: Sequence[Tensor], coefficients: Coefficients[Tensor]) -> None:
        dense, addresses = make_dense(tensors)
        program, scalars = self._program, get_addresses(coefficients)
        is_on_gpu = self._device.type == "cuda"
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if is_on_gpu else 0

        def run_part(entry: str, size: int, first: int) -> None:
            starts = [at + first * each.itemsize for at, each in zip(addresses, dense, strict=True)]
            index, slots = program.entries[entry]._index, self._slots[entry]
            sizes = [size if name == entry else 1 for name in program.bounds]
            program._runnable.run(index, slots, starts + scalars, sizes, 0, 0, stream, False)

        rows, tail = divmod(tensors[0].numel(), ROW_WIDTH)
        for row in range(0, rows, MAX_ROWS):
            run_part(ROWS, min(rows - row, MAX_ROWS), row * ROW_WIDTH)
        if tail:
            run_part(TAIL, tail, rows * ROW_WIDTH)
        if dense is not tensors:
            for index, (own, copy) in enumerate(zip(tensors, dense, strict=True)):
                if copy is not own and index != AdamSpec._fields.index("gradient"):
                    own.copy_(copy)


@functools.cache
def find_plan(dtypes: tuple[torch.dtype, ...], decoupled: bool, device: torch.device) -> AdamPlan:
    """There are few, and a CUDA graph may hold any of them, so all are kept."""
    weight, mean, square, gradient, *rounded = map(get_type_name, dtypes)
    spec = AdamSpec(weight, mean, square, gradient, rounded[0] if rounded else None, decoupled)
    return AdamPlan(spec, device)
