"""The layers that are timed."""

from dataclasses import dataclass
from typing import Literal

from bench import ROOT


@dataclass(frozen=True)
class Workload:
    """`source` is what we compile; the sizes are those of the same layer for the peer."""

    source: str
    kind: Literal["linear", "mlp", "block", "grouped"]
    batch: int
    seq: int
    width: int
    inner: int
    heads: int = 0
    kv_heads: int = 0
    # RMSNorm, SwiGLU and RoPE without biases; or else LayerNorm and GELU with biases.
    llama: bool = True
    experts: int = 0
    # A block with experts is Qwen3's, which also has a norm for each head.
    experts_per_token: int = 0
    head_dim: int | None = None

    def compile_arguments(self) -> list[str]:
        arguments = [str(ROOT / self.source)]
        if self.kind == "block":
            arguments += [f"--batch={self.batch}", f"--seq={self.seq}", "--dropout=0"]
        return arguments


def uneven_groups(rows: int, groups: int) -> list[int]:
    """From a quarter of an equal share to seven quarters, for a multiple of eight groups."""
    quarter = rows // groups // 4
    return [quarter * share for share in (1, 7, 3, 5, 4, 4, 2, 6)] * (groups // 8)


WORKLOADS = {
    "linear": Workload("examples/linear.mlir", "linear", 1, 2048, 768, 3072, llama=False),
    "gpt2-block": Workload("test/models/gpt2.json", "block", 8, 1024, 768, 3072, 12, 12, False),
    "llama1b-block": Workload("test/models/llama-3.2-1b.json", "block", 2, 2048, 2048, 8192, 32, 8),
    "llama8b-block": Workload("test/models/llama-3-8b.json", "block", 2, 4096, 4096, 14336, 32, 8),
    "llama8b-mlp": Workload("bench/llama8b-mlp.mlir", "mlp", 2, 4096, 4096, 14336),
    "moe-fine": Workload("bench/moe-fine.mlir", "grouped", 1, 32768, 2048, 1536, experts=64),
    "moe-coarse": Workload("bench/moe-coarse.mlir", "grouped", 1, 32768, 7168, 4096, experts=8),
    "qwen3-moe-block": Workload(
        *("test/models/qwen3-30b-a3b.json", "block", 2, 4096, 2048, 768, 32, 4),
        experts=128,
        experts_per_token=8,
        head_dim=128,
    ),
}
