"""The attention half of a TransformerLayer, for when the layer has to call its parts."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from te_mlir.common._layer_specs import POSITIONS, Rope, Rotation
from te_mlir.pytorch.execution._parallel import Link, Parallelism, find_link, is_true_on_all_ranks
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._attention_options import CallOptions, read_cache_step, read_packing
from te_mlir.pytorch.modules._inference import CacheStep
from te_mlir.pytorch.modules._masks import Mask, MatrixMask, Padding
from te_mlir.pytorch.modules._packing import PackedTokens, Packing
from te_mlir.pytorch.modules._rope import read_tables

Tables = Tensor | tuple[Tensor, Tensor]


def list_positions(start: int, length: int, context: Link | None, device: torch.device) -> Tensor:
    """Of this rank's tokens, in a sequence of that length."""
    positions = torch.arange(start, start + length, dtype=torch.int32, device=device)
    if context is None:
        return positions
    runs = positions.chunk(2 * len(context.members))
    return torch.cat([runs[context.rank], runs[-1 - context.rank]])


def mark_unused_rows(
    tokens: Padding | MatrixMask | Packing | CacheStep,
    parallelism: Parallelism,
    heads: int,
    layout: str,
    sequence_parallel: bool,
) -> Tensor:
    """Those of this rank's hidden states that are padding. The `heads` are the rank's."""
    unused, link = tokens.mark_unused(), find_link(parallelism, "tp")
    if link and isinstance(tokens, MatrixMask) and tokens.hidden.shape[1] == heads:
        # Another rank's heads may use a token that this one's do not.
        unused = is_true_on_all_ranks(unused, link)
    if context := find_link(parallelism, "cp"):
        unused = unused[:, list_positions(0, unused.shape[1], context, unused.device)]
    unused = unused if layout == "bshd" else unused.T
    if sequence_parallel and link:
        unused = unused.chunk(len(link.members))[link.rank]
    return unused.unsqueeze(2).contiguous()


def pass_microbatch(is_first_microbatch: bool | None) -> dict[str, bool]:
    """A module that has taken a part's place need not know the argument, unless it is in use."""
    return {} if is_first_microbatch is None else {"is_first_microbatch": is_first_microbatch}


class SelfAttention(nn.Module):
    """Transformer Engine's MultiheadAttention, but that `proj` adds its own bias.

    Its submodules are `layernorm_qkv` or `qkv`, `core_attention`, `proj`, and maybe `q_norm` and
    `k_norm`. It returns the output, and the norm's result too if `layernorm_qkv` does.
    """

    q_norm: Any
    k_norm: Any
    core_attention: Any
    proj: Any

    def __init__(
        self, heads: int, kv_heads: int, head_dim: int, interleaved: bool, norm_before_rope: bool
    ) -> None:
        """The heads are those of this rank."""
        super().__init__()
        self._heads, self._kv_heads, self._head_dim = heads, kv_heads, head_dim
        self._interleaved, self._norm_before_rope = interleaved, norm_before_rope
        self._runner = Runner(gemms=0)
        self._context: Link | None = None
        self.qkv_format, self.rotary_pos_interleaved = "sbhd", False

    def _split(self, qkv: Tensor) -> list[Tensor]:
        groups = self._kv_heads if self._interleaved else 1
        counts = [count // groups for count in (self._heads, self._kv_heads, self._kv_heads)]
        parts = qkv.unflatten(-1, (groups, sum(counts), self._head_dim)).split(counts, -2)  # type: ignore[no-untyped-call]
        return [part.flatten(-3, -2) for part in parts]

    def _normalize(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is not None:
            query = self.q_norm(query)
        return query, key if self.k_norm is None else self.k_norm(key)

    def _read_ropes(
        self,
        tables: Tables,
        batch: int,
        length: int,
        device: torch.device,
        tokens: PackedTokens | CacheStep | None,
    ) -> list[tuple[Rope, Tensor]]:
        """That of the queries and keys, or one for each, with the positions of `length` tokens."""
        if tokens is not None:
            # A table need only be as long as the longest sequence, which the host does not know.
            positions = tokens.list_positions()
            angles = read_tables(tables, 1, self.rotary_pos_interleaved)
            return [(rope, positions + start) for rope, start in angles]
        return [
            (rope, list_positions(start, length, self._context, device).expand(batch, -1))
            for rope, start in read_tables(tables, length, self.rotary_pos_interleaved)
        ]

    def _rotate(self, x: Tensor, rope: Rope, positions: Tensor) -> Tensor:
        batch_first = self.qkv_format != "sbhd"
        operands = {
            "x": x[None] if self.qkv_format == "thd" else x,
            POSITIONS[0]: positions if batch_first else positions.T,
        }
        return self._runner(Rotation(rope, self._head_dim, batch_first), operands)[0].view(x.shape)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        *,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        rotary_pos_emb: Tables | None = None,
        is_first_microbatch: bool | None = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        microbatch = pass_microbatch(is_first_microbatch)
        first: Any = self.layernorm_qkv if "layernorm_qkv" in self._modules else self.qkv
        results = first(hidden_states, **microbatch)
        qkv, *normed = results if isinstance(results, tuple) else (results,)
        query, key, value = self._split(qkv)
        if self._norm_before_rope:
            query, key = self._normalize(query, key)
        if rotary_pos_emb is not None:
            sizes = dict(zip(self.qkv_format, qkv.shape, strict=False))
            batch, length = sizes.get("b", 1), sizes["t" if "t" in sizes else "s"]
            length *= len(self._context.members) if self._context else 1
            tokens: PackedTokens | CacheStep | None = read_cache_step(
                options, attention_mask, self.qkv_format, (batch, length), qkv.device
            )
            if tokens is None:
                packing = read_packing(options, (batch, length, length), qkv.device, "t" in sizes)
                tokens = None if packing is None else packing.queries
            ropes = self._read_ropes(rotary_pos_emb, batch, length, qkv.device, tokens)
            query, key = self._rotate(query, *ropes[0]), self._rotate(key, *ropes[-1])
        if not self._norm_before_rope:
            query, key = self._normalize(query, key)
        mixed = self.core_attention(
            query,
            key,
            value,
            attention_mask,
            qkv_format=self.qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            **options,
        )
        y = self.proj(mixed, **microbatch)
        return (y, *normed) if normed else y
