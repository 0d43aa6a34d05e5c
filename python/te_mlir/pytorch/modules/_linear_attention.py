"""Gated DeltaNet and its second version, which keep a state of a fixed size for each head."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from te_mlir.pytorch._options import refuse, require_one_of
from te_mlir.pytorch.execution._parallel import count_ranks, divide
from te_mlir.pytorch.modules._delta_rule import apply_delta_rule
from te_mlir.pytorch.modules._packing import check_running_sums

_FORMATS = ("sbhd", "bshd", "thd")


def _to_unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _read_lengths(sums: Tensor, tokens: int) -> list[int]:
    check_running_sums(sums)
    listed = sums.tolist()
    lengths = [end - start for start, end in itertools.pairwise(listed)]
    if not lengths or listed[0] or min(lengths) < 0 or listed[-1] > tokens:
        raise ValueError(f"cu_seqlens must rise from 0 to at most {tokens}, and is {listed}")
    return lengths


class _LinearAttention(nn.Module):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        qkv_format: str = "sbhd",
        tp_size: int = 1,
        tp_group: Any = None,
        layer_number: int | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        require_one_of("qkv_format", qkv_format, _FORMATS)
        self.qkv_format, self.layer_number = qkv_format, layer_number
        self.tp_size = count_ranks(tp_group, tp_size)
        self._heads = divide("num_attention_heads", num_attention_heads, self.tp_size)
        sizes = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.qk_head_dim, self.v_head_dim = sizes
        self.scale = self.qk_head_dim**-0.5 if scale is None else scale

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Nothing is sent, since each rank has heads of its own."""
        if (ranks := count_ranks(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {ranks} ranks, but tp_size was {self.tp_size}")

    def _read(self, layout: str, **tensors: tuple[Tensor | None, int | None]) -> list[Tensor]:
        """In FP32. Each comes with the size of its heads, or None if it has a number for each."""
        require_one_of("qkv_format", layout, _FORMATS)
        read: list[Tensor] = []
        for name, (tensor, size) in tensors.items():
            if tensor is None:
                raise ValueError(f"{type(self).__name__} needs {name}")
            rows = (read[0] if read else tensor).shape[: len(layout) - 2]
            shape = [*rows, self._heads, *([size] if size else [])]
            if list(tensor.shape) != shape:
                raise ValueError(
                    f"{name} is {list(tensor.shape)}; as '{layout}' it must be {shape}"
                )
            read.append(tensor.float() if size else tensor.float()[..., None])
        return read

    def _attend(
        self,
        tokens: list[Tensor],
        layout: str,
        sums: Tensor | None,
        state: Tensor | None,
        recomputes: bool,
    ) -> tuple[Tensor, Tensor]:
        """`tokens` are the arguments of `apply_delta_rule`, which leaves a state alone at zeros."""
        if (sums is not None) != (layout == "thd"):
            raise ValueError("qkv_format='thd' needs cu_seqlens, and the other formats take none")
        rows = len(tokens[0])
        lengths = [] if sums is None else _read_lengths(sums, rows)
        if lengths:
            parts = (torch.split(each[: sum(lengths)], lengths) for each in tokens)
            tokens = [pad_sequence([*each], batch_first=True) for each in parts]
        elif layout == "sbhd":
            tokens = [each.transpose(0, 1) for each in tokens]
        shape = len(tokens[0]), self._heads, self.v_head_dim, self.qk_head_dim
        state = tokens[0].new_zeros(shape) if state is None else state
        if state.shape != shape or state.dtype != torch.float32:
            raise ValueError(f"initial_state must be {list(shape)}, in FP32")
        with torch.autocast(state.device.type, enabled=False):
            if recomputes:
                y, state = checkpoint(apply_delta_rule, state.mT, *tokens, use_reentrant=False)
            else:
                y, state = apply_delta_rule(state.mT, *tokens)
        if lengths:
            unused = y.new_zeros(rows - sum(lengths), *y.shape[2:])
            y = torch.cat([*(each[:n] for each, n in zip(y, lengths, strict=True)), unused])
        y = y.transpose(0, 1) if layout == "sbhd" else y
        return y.flatten(-2), state.mT.contiguous()


class GatedDeltaNetAttention(_LinearAttention):
    """`g` is the logarithm of each head's decay, and `beta` how strongly a token is written."""

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        g: Tensor | None = None,
        beta: Tensor | None = None,
        *,
        qkv_format: str | None = None,
        cu_seqlens: Tensor | None = None,
        checkpoint_core_attention: bool = False,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        layout = qkv_format or self.qkv_format
        query, key, value, g, beta = self._read(
            layout,
            query_layer=(query_layer, self.qk_head_dim),
            key_layer=(key_layer, self.qk_head_dim),
            value_layer=(value_layer, self.v_head_dim),
            g=(g, None),
            beta=(beta, None),
        )
        if use_qk_l2norm_in_kernel:
            query, key = _to_unit_length(query), _to_unit_length(key)
        tokens = [query * self.scale, key, beta * key, beta * value, g]
        y, state = self._attend(
            tokens, layout, cu_seqlens, initial_state, checkpoint_core_attention
        )
        y = y.to(query_layer.dtype)
        return (y, state) if output_final_state else y


class GatedDeltaNet2Attention(_LinearAttention):
    """Each channel of a key has its decay `g` and its `beta` to erase, and of a value its `w`."""

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        g: Tensor | None = None,
        beta: Tensor | None = None,
        w: Tensor | None = None,
        *,
        qkv_format: str | None = None,
        cu_seqlens: Tensor | None = None,
        checkpoint_core_attention: bool = False,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        use_beta_sigmoid_in_kernel: bool = False,
        allow_neg_eigval: bool = False,
        beta_guard: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        refuse(beta_guard=beta_guard)
        if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
            raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
        layout = qkv_format or self.qkv_format
        query, key, value, g, beta, w = self._read(
            layout,
            query_layer=(query_layer, self.qk_head_dim),
            key_layer=(key_layer, self.qk_head_dim),
            value_layer=(value_layer, self.v_head_dim),
            g=(g, self.qk_head_dim),
            beta=(beta, self.qk_head_dim),
            w=(w, self.v_head_dim),
        )
        if use_qk_l2norm_in_kernel:
            query, key = _to_unit_length(query), _to_unit_length(key)
        if use_beta_sigmoid_in_kernel:
            beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
        tokens = [query * self.scale, key, beta * key, w * value, g]
        y, state = self._attend(
            tokens, layout, cu_seqlens, initial_state, checkpoint_core_attention
        )
        y = y.to(query_layer.dtype)
        return (y, state) if output_final_state else y
