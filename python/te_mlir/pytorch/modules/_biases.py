"""Turns a call's `core_attention_bias_type` and its tensors into what a plan captures."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir.pytorch.execution._parallel import Link
from te_mlir.pytorch.modules._masks import check_broadcast


class HeadShare(NamedTuple):
    """Tensor parallelism cuts a model's heads, and context parallelism cuts a rank's again."""

    # Of the model.
    heads: int
    tp_size: int
    # None until the module is given its group.
    tp_rank: int | None
    context: Link | None

    def find_own(self) -> slice:
        """The heads of this rank's module, among the model's."""
        if self.tp_rank is None:
            raise RuntimeError(
                "ALiBi's slopes depend on the rank, so tp_size needs a tp_group; "
                "pass one, or call set_tensor_parallel_group"
            )
        count = self.heads // self.tp_size
        return slice(self.tp_rank * count, (self.tp_rank + 1) * count)

    def find_attended(self) -> slice:
        """The heads that this rank attends with, among its module's."""
        if self.context is None:
            return slice(None)
        count = self.heads // self.tp_size // len(self.context.members)
        return slice(self.context.rank * count, (self.context.rank + 1) * count)

    def cut(self, capture: Tensor) -> Tensor:
        if self.context is None or capture.shape[1] == 1:
            return capture
        return capture[:, self.find_attended()]


def make_default_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for a power of two of heads. Further heads take slopes between those."""
    power = 1 << (heads.bit_length() - 1)
    # It is made on the device, since a copy from the host cannot be captured.
    both = torch.logspace(-4 / power, -8, 2 * power, base=2, dtype=torch.float32, device=device)
    return torch.cat([both[1::2], both[: 2 * (heads - power) : 2]])


def read_slopes(slopes: Tensor, share: HeadShare, batch: int) -> Tensor:
    """As a capture, for the heads of this rank's module."""
    own = share.heads // share.tp_size
    if (
        not slopes.is_floating_point()
        or slopes.shape[:-1] not in ((), (1,), (batch,))
        or slopes.shape[-1:] not in ((own,), (share.heads,))
    ):
        raise ValueError(
            f"alibi_slopes is {list(slopes.shape)} of {slopes.dtype}; "
            f"it must be [{own}] or [{batch}, {own}] of floats"
        )
    if slopes.shape[-1] != own:
        slopes = slopes[..., share.find_own()]
    return slopes.reshape(-1, own, 1, 1)


def check_bias(bias: Tensor, heads: int, sizes: tuple[int, int, int]) -> None:
    """`sizes` are the batch and the lengths of the queries and keys."""
    if not bias.is_floating_point():
        raise ValueError(f"core_attention_bias is {bias.dtype}; it must have a floating-point type")
    check_broadcast("core_attention_bias", bias, (sizes[0], heads, *sizes[1:]))
