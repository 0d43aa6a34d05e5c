"""PyTorch's compiled `flex_attention`, as the peer for the attention that cuDNN does not take."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def build_attention(
    length: int, size: int, documents: Sequence[int], window: int, cap: float, device: str
) -> Attend:
    """Causal, on [batch, length, heads * size]. Documents, window and cap may be empty or 0.

    The mask's tiles are sorted here, and so outside of what is timed.
    """
    owners = torch.repeat_interleave(torch.tensor(documents, dtype=torch.int32)).to(device)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query
        if documents:
            seen = seen & (owners[query] == owners[key])
        return seen & (query - key <= window) if window else seen

    def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score * (1 / cap))

    mask = create_block_mask(is_seen, None, None, length, length, device)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (
            each.view(len(each), length, -1, size).transpose(1, 2) for each in (query, key, value)
        )
        y = flex_attention(query, key, value, modify if cap else None, mask, enable_gqa=True)
        return cast(Tensor, y).transpose(1, 2).flatten(2)

    return attend


class Peer:
    """Both passes over `q`, `k`, `v` and `dy`. `tensors` has the results of their first run."""

    def __init__(self, attend: Attend, inputs: Mapping[str, Tensor]) -> None:
        self._attend = torch.compile(attend, fullgraph=True, dynamic=False)
        self._leaves = [inputs[name].detach().requires_grad_() for name in "qkv"]
        self._dy = inputs["dy"]
        # The backward pass is repeated, so it must not write over what the forward pass saved.
        with torch._functorch.config.patch(donated_buffer=False):
            self._y = self._attend(*self._leaves)
            gradients = self._differentiate()
        results = self._y.detach(), *gradients
        self.tensors = dict(zip(("y", "dq", "dk", "dv"), results, strict=True))

    def _differentiate(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self._y, self._leaves, self._dy, retain_graph=True)

    def forward(self) -> None:
        self._attend(*self._leaves)

    def backward(self) -> None:
        self._differentiate()
