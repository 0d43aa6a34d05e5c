"""Runs the compiled step of an optimizer on one parameter's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_mlir import compile, ir
from te_mlir.common._update import MAX_ROWS, ROW_WIDTH, ROWS, TAIL, Update
from te_mlir.pytorch.execution._tensors import get_addresses, get_target, make_dense
from te_mlir.runtime import Program


def compile_update(update: Update, target: str) -> Program:
    with ir.Context(), ir.Location.name(update.name):
        module = update.build()
    return compile(module, target=target)


class UpdatePlan:
    """Its tensors are those of the update, in that order and of any one shape."""

    def __init__(self, update: Update, device: torch.device) -> None:
        self._device, self._gradient = device, [*update.tensors].index("gradient")
        self._program = program = compile_update(update, get_target(device))
        # A map keeps nothing in memory between its operands and its results.
        assert not program.workspace_bytes
        with torch.cuda.device(device if device.type == "cuda" else -1):
            program.load()
        self._slots = {}
        for entry in (ROWS, TAIL):
            ports = *(f"{entry}_{name}" for name in update.tensors), *update.scalars
            self._slots[entry] = [program.tensors[port]._index for port in ports]

    def run(self, tensors: Sequence[Tensor], coefficients: Sequence[Tensor]) -> None:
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
                if copy is not own and index != self._gradient:
                    own.copy_(copy)
