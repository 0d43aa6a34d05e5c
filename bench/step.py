"""A training step of a loaded program, on random tensors that PyTorch holds."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch

from bench.cases import STEP_ENTRIES
from bench.runtime import RUN_RECORD, Program, Role, TensorInfo
from bench.workloads import uneven_groups

WEIGHT_DEVIATION = 0.023  # as Transformer Engine initializes


def allocate(info: TensorInfo, rows: int, device: str) -> torch.Tensor:
    """Values depend on the name alone, so every variant of a workload gets the same ones."""
    memory = torch.empty(info.bytes, dtype=torch.uint8, device=device)
    tensor = memory.view(getattr(torch, info.dtype))[: math.prod(info.shape)].view(info.shape)
    generator = torch.Generator(device).manual_seed(zlib.crc32(info.name.encode()))
    if info.role == Role.STATE:
        tensor.fill_(info.initial_value)
    elif info.name == "group_sizes":
        tensor.copy_(torch.tensor(uneven_groups(rows, len(tensor))))
    elif info.name == "positions":
        tensor.copy_(torch.arange(info.shape[-1]))
    elif not tensor.is_floating_point():
        tensor.zero_()
    elif info.role in (Role.INPUT, Role.OUTPUT_GRADIENT):
        tensor.normal_(generator=generator)
    elif info.role == Role.PARAMETER:
        is_gamma = len(info.shape) == 1 and info.name.endswith("weight")
        tensor.normal_(float(is_gamma), WEIGHT_DEVIATION, generator=generator)
    else:
        memory.fill_(0xFF)  # NaN in every format, so that an element left unwritten shows
    return tensor


class Step:
    """Runs on PyTorch's current stream."""

    def __init__(self, program: Program, device: str) -> None:
        artifact = program.artifact
        self.program = program
        rows = math.prod(artifact.bounds)
        self.tensors = {info.name: allocate(info, rows, device) for info in artifact.tensors}
        self._saved = torch.empty(artifact.saved_bytes, dtype=torch.uint8, device=device)
        self._workspace = torch.empty(artifact.workspace_bytes, dtype=torch.uint8, device=device)
        self.entries = [entry for entry in STEP_ENTRIES if entry in artifact.entries]
        self.run = self.bind(self.entries)
        if "quantize_weights" in artifact.entries:
            self.bind(["quantize_weights"])()

    def bind(
        self,
        entries: Sequence[str],
        before_command: Callable[[str], None] | None = None,
        flags: int = RUN_RECORD,
    ) -> Callable[[], None]:
        return self.program.bind(
            entries,
            torch.cuda.current_stream().cuda_stream,
            [tensor.data_ptr() for tensor in self.tensors.values()],
            self._saved.data_ptr(),
            self._workspace.data_ptr(),
            before_command,
            flags,
        )

    def result_norms(self) -> dict[str, float]:
        """Refuses results that are plainly wrong, because their time would mean nothing."""
        norms = {
            info.name: float(self.tensors[info.name].float().square().sum().sqrt())
            for info in self.program.artifact.tensors
            if info.role in (Role.OUTPUT, Role.GRADIENT)
        }
        wrong = {name: norm for name, norm in norms.items() if not 0 < norm < math.inf}
        if wrong:
            raise RuntimeError(f"results are zero or not finite: {wrong}")
        return norms
