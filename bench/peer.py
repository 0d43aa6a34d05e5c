"""The workloads in plain PyTorch, in BF16."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.workloads import Workload, uneven_groups


def _norm(workload: Workload) -> nn.Module:
    return (nn.RMSNorm if workload.llama else nn.LayerNorm)(workload.width, eps=1e-5)


class Mlp(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.gated = gated = workload.llama
        self.norm = _norm(workload)
        self.fc1 = nn.Linear(workload.width, workload.inner * (2 if gated else 1), bias=not gated)
        self.fc2 = nn.Linear(workload.inner, workload.width, bias=not gated)

    def forward(self, x: Tensor) -> Tensor:
        wide = self.fc1(self.norm(x))
        if self.gated:
            gate, up = wide.chunk(2, -1)
            active = functional.silu(gate) * up
        else:
            active = functional.gelu(wide, approximate="tanh")
        return cast(Tensor, self.fc2(active))


class GroupedLinear(nn.Module):
    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(groups, outputs, inputs))

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(rows, self.weight.transpose(1, 2), offs=ends)


class Grouped(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.linear = GroupedLinear(workload.experts, workload.width, workload.inner)
        self.ends = torch.tensor(uneven_groups(workload.seq, workload.experts)).cumsum(0).int()

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.linear(x[0], self.ends))


class Experts(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.count, self.chosen = workload.experts, workload.experts_per_token
        self.norm = _norm(workload)
        self.router = nn.Linear(workload.width, self.count, bias=False)
        self.fc1 = GroupedLinear(self.count, workload.width, 2 * workload.inner)
        self.fc2 = GroupedLinear(self.count, workload.inner, workload.width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(0, 1)
        logits, experts = self.router(tokens).topk(self.chosen)
        experts, order = experts.flatten().sort(stable=True)
        each = torch.arange(self.count, device=x.device)
        ends = torch.searchsorted(experts, each, right=True, out_int32=True)
        gate, up = self.fc1(tokens[order // self.chosen], ends).chunk(2, -1)
        rows = self.fc2(functional.silu(gate) * up, ends)[order.argsort()]
        weighted = rows.unflatten(0, (-1, self.chosen)) * logits.softmax(-1)[..., None]
        return cast(Tensor, weighted.sum(1).view_as(x))


class Block(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.llama = workload.llama
        self.head_dim = workload.head_dim or workload.width // workload.heads
        self.heads = [workload.heads, workload.kv_heads, workload.kv_heads]
        self.norm, self.mlp = _norm(workload), (Experts if workload.experts else Mlp)(workload)
        head_norm = nn.RMSNorm if workload.experts else nn.Identity
        self.q_norm, self.k_norm = head_norm(self.head_dim), head_norm(self.head_dim)
        self.qkv = nn.Linear(workload.width, sum(self.heads) * self.head_dim, bias=not self.llama)
        self.proj = nn.Linear(workload.heads * self.head_dim, workload.width, bias=not self.llama)
        # Not buffers, so that they stay in FP32 when the module is converted.
        frequencies = 10000.0 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(workload.seq).float(), frequencies).repeat(1, 2)
        self.cos, self.sin = angles[:, None].cos(), angles[:, None].sin()

    def rope(self, heads: Tensor) -> Tensor:
        first, second = heads.float().chunk(2, -1)
        return (heads * self.cos + torch.cat([-second, first], -1) * self.sin).to(heads.dtype)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, self.head_dim)).split(self.heads, 2)
        if self.llama:
            q, k = self.rope(self.q_norm(q)), self.rope(self.k_norm(k))
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if x.is_cuda else SDPBackend.MATH):
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=self.llama
            )
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return cast(Tensor, x + self.mlp(x))


def build_layer(workload: Workload, device: str) -> nn.Module:
    with torch.device(device):
        layer: nn.Module
        if workload.kind == "linear":
            layer = nn.Linear(workload.width, workload.inner)
        else:
            layer = {"mlp": Mlp, "block": Block, "grouped": Grouped}[workload.kind](workload)
    return nn.Sequential(layer).to(torch.bfloat16)


def build_step(workload: Workload, device: str, compiled: bool) -> Callable[[], None]:
    """Forward and backward, with gradients for the input and the parameters."""
    torch.manual_seed(0)
    torch.compiler.reset()
    layer = build_layer(workload, device)
    forward = torch.compile(layer, dynamic=False) if compiled else layer
    shape = (workload.batch, workload.seq, workload.width)
    x = torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad_y = torch.randn_like(forward(x))
    leaves = [x, *layer.parameters()]

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        forward(x).backward(grad_y)

    return step
