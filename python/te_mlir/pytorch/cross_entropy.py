"""Cross-entropy over logits that ranks share by their columns."""

from typing import Any

import torch
from torch import Tensor

from te_mlir.common._cross_entropy_spec import CrossEntropy
from te_mlir.common._graph import Ranks
from te_mlir.pytorch._stateless import get_runner
from te_mlir.pytorch.execution._parallel import Parallelism

__all__ = ["parallel_cross_entropy"]


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
) -> Tensor:
    """The FP32 loss of each row, or their mean. Each rank has an equal run of the vocabulary.

    It leaves `inp` as it is, even if `overwrite_input` permits a write. A CUDA graph can capture
    it whatever `is_cg_capturable` says.
    """
    if target.shape != inp.shape[:-1] or target.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"target is {list(target.shape)} of {target.dtype}; "
            f"it must be {list(inp.shape[:-1])} of int64 or int32"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must be from 0 to 1")
    parallelism = Parallelism().join("tp", dist_process_group)
    links, columns = parallelism.links, inp.shape[-1]
    rank, ranks = (links[0].rank, len(links[0].members)) if links else (0, 1)
    counted = target != ignore_idx
    is_known = (target >= 0) & (target < ranks * columns)
    torch._assert_async((is_known | ~counted).all(), "a target is not in the vocabulary")
    operands = {
        "x": inp,
        "target": (target - rank * columns).int()[..., None],
        "counted": counted[..., None],
    }
    spec = CrossEntropy(float(label_smoothing), Ranks("tp", ranks) if links else None)
    losses = get_runner(parallelism)(spec, operands)[0].squeeze(-1)
    return losses.sum() / counted.sum().clamp(min=1) if reduce_loss else losses
