"""Milliseconds per step of Transformer Engine, recorded earlier.

They were taken with torch 2.11, CUDA 13.0, cuBLASLt 13.1 and cuDNN 9.19, one run for each card. The
steps on the H200 are those of release 2.20.2, and the other times of 2.20.0.dev0 (commit d0067d0).
Repeats differed by up to 4% where the GPU is the limit, and by 25% or more where the host is.
"""

from dataclasses import dataclass

# Cards of one kind differ. Compiled PyTorch on this workload, then and now, says by how much.
CONTROL_WORKLOAD = "llama8b-block"


@dataclass(frozen=True)
class Recorded:
    control_ms: float
    # By recipe and workload, the faster of eager mode and CUDA graphs.
    best_ms: dict[str, dict[str, float]]
    # The sum of its kernels' times under delayed scaling, which leaves out the host. Those of
    # the grouped workloads overlap on four streams, so the sum overstates them.
    delayed_kernels_ms: dict[str, float]


def _by_workload(*times: float) -> dict[str, float]:
    names = ("linear", "gpt2-block", "llama1b-block", "llama8b-block", "llama8b-mlp")
    return dict(zip((*names, "moe-fine", "moe-coarse"), times, strict=True))


# By the name that the driver gives a card. Its PCIe and NVL relatives are other cards.
RECORDED = {
    "NVIDIA H100 80GB HBM3": Recorded(
        control_ms=19.12,
        best_ms={
            "delayed": _by_workload(1.03, 1.28, 2.41, 13.21, 8.32, 14.67, 5.77),
            "current": _by_workload(0.63, 1.28, 2.59, 14.13, 8.88, 18.52, 6.03),
            "block": _by_workload(0.59, 1.34, 2.71, 15.60, 10.07, 15.41, 6.74),
        },
        delayed_kernels_ms=_by_workload(0.07, 1.06, 2.26, 12.90, 7.90, 2.79, 6.38),
    ),
    "NVIDIA H200": Recorded(
        control_ms=19.17,
        best_ms={
            "delayed": _by_workload(1.01, 1.37, 2.31, 12.79, 8.13, 16.5, 5.87),
            "current": _by_workload(0.69, 1.17, 2.46, 13.26, 8.41, 25.3, 5.97),
            "block": _by_workload(0.66, 1.31, 2.64, 14.72, 9.74, 15.8, 6.51),
        },
        delayed_kernels_ms=_by_workload(0.06, 0.98, 2.13, 12.17, 7.92, 2.69, 5.87),
    ),
}
