"""A training step of a loaded program, on random tensors that PyTorch holds."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch

from bench.cases import STEP_ENTRIES
from bench.runtime import DTYPES, Program
from bench.workloads import uneven_groups

WEIGHT_DEVIATION = 0.023  # as Transformer Engine initializes


def allocate(program: Program, name: str, device: str) -> torch.Tensor:
    """Values depend on the name alone, so every variant of a workload gets the same ones."""
    info, shape = program.tensors[name], program.get_shape(name)
    memory = torch.empty(info.nbytes, dtype=torch.uint8, device=device)
    tensor = memory.view(getattr(torch, DTYPES[info.dtype]))[: math.prod(shape)].view(shape)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    is_sum = info.role == "gradient" and "microbatch" in program.tensors
    if info.role == "state":
        tensor.fill_(info.initial_value)
    elif name == "group_sizes":
        tensor.copy_(torch.tensor(uneven_groups(math.prod(program.bounds.values()), len(tensor))))
    elif name == "positions":
        tensor.copy_(torch.arange(shape[-1]))
    elif name in ("step", "microbatch"):
        tensor.fill_(1)
    elif is_sum or not tensor.is_floating_point():
        tensor.zero_()
    elif info.role in ("input", "output_gradient"):
        tensor.normal_(generator=generator)
    elif info.role == "parameter":
        is_gamma = len(shape) == 1 and name.endswith("weight")
        tensor.normal_(float(is_gamma), WEIGHT_DEVIATION, generator=generator)
    else:
        memory.fill_(0xFF)  # NaN in every format, so that an element left unwritten shows
    return tensor


class Step:
    """Runs on PyTorch's current stream. `run` holds only addresses, so keep the step with it."""

    def __init__(self, program: Program, device: str) -> None:
        self.program = program
        self.tensors = {name: allocate(program, name, device) for name in program.tensors}
        self._saved = torch.empty(program.saved_bytes, dtype=torch.uint8, device=device)
        self._workspace = torch.empty(program.workspace_bytes, dtype=torch.uint8, device=device)
        self.entries = [entry for entry in STEP_ENTRIES if entry in program.entries]
        self.entries += [e for e in program.entries if e not in (*STEP_ENTRIES, "quantize_weights")]
        self.run = self.bind(self.entries)
        if "quantize_weights" in program.entries:
            self.bind(["quantize_weights"])()

    def bind(
        self,
        entries: Sequence[str],
        before_command: Callable[[str], None] | None = None,
        skip_transfers: bool = False,
    ) -> Callable[[], None]:
        return self.program.bind(
            entries,
            torch.cuda.current_stream().cuda_stream if self._saved.is_cuda else 0,
            [tensor.data_ptr() for tensor in self.tensors.values()],
            self._saved.data_ptr(),
            self._workspace.data_ptr(),
            before_command,
            skip_transfers,
        )

    def result_norms(self) -> dict[str, float]:
        """Refuses results that are plainly wrong, because their time would mean nothing."""
        norms = {
            name: float(self.tensors[name].float().square().sum().sqrt())
            for name, info in self.program.tensors.items()
            if info.role in ("output", "gradient")
        }
        wrong = {name: norm for name, norm in norms.items() if not 0 < norm < math.inf}
        if wrong:
            raise RuntimeError(f"results are zero or not finite: {wrong}")
        return norms
