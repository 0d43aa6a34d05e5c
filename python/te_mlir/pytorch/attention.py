"""Attention, and the table of angles for rotary position embedding."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from te_mlir.common._blocks import Attention, Rope
from te_mlir.common._graph import Ranks
from te_mlir.pytorch._base import drop_extra_state, fork_random_state, refuse, require_one_of
from te_mlir.pytorch._parallel import count_ranks, divide
from te_mlir.pytorch._runner import Runner

__all__ = ["DotProductAttention", "RotaryPositionEmbedding"]

_MASK_TYPES = (
    *("no_mask", "padding", "causal", "padding_causal"),
    *("causal_bottom_right", "padding_causal_bottom_right"),
)

Mask = Tensor | tuple[Tensor, Tensor] | None


class CallOptions(TypedDict, total=False):
    """The keyword arguments that the calls of DotProductAttention and TransformerLayer share."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_kv: int | None
    core_attention_bias: Tensor | None
    core_attention_bias_type: str
    alibi_slopes: Tensor | None
    checkpoint_core_attention: bool
    inference_params: Any


_CALL_OPTIONS = tuple(CallOptions.__annotations__)


def _describe_attention(
    heads: int,
    kv_heads: int,
    layout: str,
    mask_type: str,
    window: tuple[int, int] | None,
    dropout: float,
    scale: float | None,
    context: Ranks | None,
) -> Attention:
    if layout == "thd" or mask_type == "arbitrary":
        raise NotImplementedError(f"'{layout if layout == 'thd' else mask_type}' is not supported")
    require_one_of("the attention format", layout, ("sbhd", "bshd"))
    require_one_of("the mask type", mask_type, _MASK_TYPES)
    causal = "causal" in mask_type
    left, right = window or (-1, -1)
    return Attention(
        heads,
        kv_heads,
        layout == "bshd",
        causal,
        # Without a causal mask, a window is aligned to the last key.
        "bottom_right" in mask_type or (not causal and (left, right) != (-1, -1)),
        (left, -1 if causal and right == 0 else right),
        None if scale is None else float(scale),
        float(dropout),
        context,
    )


def _get_context(group: Any, comm_type: str, kv_heads: int) -> Ranks | None:
    if (ranks := count_ranks(group[0] if isinstance(group, list) else group)) == 1:
        return None
    refuse(**{f"cp_comm_type={comm_type!r}, or any but 'a2a',": comm_type != "a2a"})
    divide("the number of key and value heads", kv_heads, ranks)
    return Ranks("cp", ranks)


def _get_whole_length(length: int, context: Ranks | None) -> int:
    if context and length % 2:
        raise ValueError(f"a rank holds two equal runs of a sequence, and so not {length} tokens")
    return length * context.size if context else length


def _count_tokens(mask: Tensor | None, offsets: Tensor | None, length: int) -> Tensor:
    if offsets is not None:
        lengths = offsets[1:] - offsets[:-1]
        is_valid = (lengths >= 0) & (lengths <= length)
    elif mask is not None:
        if mask.dtype != torch.bool or mask.shape[1:] != (1, 1, length):
            raise ValueError(f"a padding mask is a boolean tensor of [batch, 1, 1, {length}]")
        lengths = length - mask.sum((1, 2, 3))
        is_valid = mask[:, 0, 0] == (torch.arange(length, device=mask.device) >= lengths[:, None])
    else:
        raise ValueError("a padding mask type needs attention_mask or cu_seqlens_q")
    torch._assert_async(is_valid.all(), "padding must come after a sequence's tokens")
    return lengths.to(torch.int32)


def _get_lengths(
    mask_type: str, mask: Mask, queries: int, keys: int, options: CallOptions
) -> dict[str, Tensor]:
    """Checks a call's options, and gives the operands that its padding needs."""
    for name in options:
        if name not in _CALL_OPTIONS:
            raise TypeError(f"there is no argument '{name}'")
    refuse(
        core_attention_bias=options.get("core_attention_bias"),
        core_attention_bias_type=options.get("core_attention_bias_type", "no_bias") != "no_bias",
        alibi_slopes=options.get("alibi_slopes"),
        inference_params=options.get("inference_params"),
    )
    query_offsets, key_offsets = options.get("cu_seqlens_q"), options.get("cu_seqlens_kv")
    if "padding" not in mask_type:
        if mask is not None or query_offsets is not None or key_offsets is not None:
            raise ValueError(
                f"the mask type '{mask_type}' reads no attention_mask and no cu_seqlens; "
                "pass None, or choose a padding mask type"
            )
        return {}
    query_mask, key_mask = mask if isinstance(mask, tuple) else (mask, mask)
    key_offsets = query_offsets if key_offsets is None else key_offsets
    return {
        "query_lengths": _count_tokens(query_mask, query_offsets, queries),
        "key_lengths": _count_tokens(key_mask, key_offsets, keys),
    }


class DotProductAttention(nn.Module):
    """Takes [length, batch, heads, size] or, as "bshd", the batch first. It merges the heads."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        attention_type: str = "self",
        layer_number: int | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        super().__init__()
        refuse(softmax_type=softmax_type != "vanilla", attention_type=attention_type != "self")
        self.tp_size = count_ranks(tp_group, tp_size)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        self.head_sizes = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size, self.layer_number = window_size, layer_number
        self._get_tracker = get_rng_state_tracker
        self._runner = Runner(gemms=0)
        self._heads = (
            divide("num_attention_heads", num_attention_heads, self.tp_size),
            divide("num_gqa_groups", self.num_gqa_groups, self.tp_size),
        )
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._describe(qkv_format, attn_mask_type, window_size)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """The group knows its ranks, and a plan has its own streams."""
        self._context = _get_context(cp_group, cp_comm_type, self._heads[1])
        self._runner.parallelism = self._runner.parallelism.join("cp", cp_group)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        drop_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _describe(self, layout: str, mask_type: str, window: tuple[int, int] | None) -> Attention:
        dropout = self.attention_dropout if self.training else 0.0
        return _describe_attention(
            *self._heads, layout, mask_type, window, dropout, self.softmax_scale, self._context
        )

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        *,
        qkv_format: str | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        **options: Unpack[CallOptions],
    ) -> Tensor:
        mask_type = attn_mask_type or self.attn_mask_type
        block = self._describe(
            qkv_format or self.qkv_format, mask_type, window_size or self.window_size
        )
        for name, tensor, ending in (
            ("query_layer", query_layer, (block.heads, self.head_sizes[0])),
            ("key_layer", key_layer, (block.kv_heads, self.head_sizes[0])),
            ("value_layer", value_layer, (block.kv_heads, self.head_sizes[1])),
        ):
            if tensor.shape[2:] != ending:
                raise ValueError(f"{name} is {list(tensor.shape)}; it must end in {ending}")
        axis = 1 if block.batch_first else 0
        operands = {"x": query_layer, "key": key_layer, "value": value_layer}
        queries = _get_whole_length(query_layer.shape[axis], self._context)
        keys = _get_whole_length(key_layer.shape[axis], self._context)
        operands |= _get_lengths(mask_type, attention_mask, queries, keys, options)
        with fork_random_state(self._get_tracker):
            return self._runner(block, operands, drops=block.dropout > 0)[0]


def _tabulate(frequencies: Tensor, length: int, interleaved: bool) -> Tensor:
    positions = torch.arange(length, dtype=torch.float32, device=frequencies.device)
    angles = torch.outer(positions, frequencies)
    paired = angles.repeat_interleave(2, dim=1) if interleaved else angles.repeat(1, 2)
    return paired[:, None, None, :]


def _get_rope(table: Any, length: int, interleaved: bool) -> Rope:
    """A plan has the frequencies in its code. They are read once from each table."""
    if isinstance(table, tuple):
        queries, keys = (_get_rope(each, length, interleaved) for each in table)
        refuse(**{"a rotary_pos_emb of two different tables": queries != keys})
        return queries
    if table.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("rotary_pos_emb gets no gradient; detach it")
    if table.dim() != 4 or table.shape[1:3] != (1, 1) or len(table) < length or table.shape[3] % 2:
        raise ValueError(f"rotary_pos_emb must be [at least {length}, 1, 1, an even size]")
    if torch.compiler.is_compiling():
        if not hasattr(table, "_te_rope") or table._te_rope.interleaved != interleaved:
            raise ValueError("under torch.compile, pass RotaryPositionEmbedding's table as it is")
        return table._te_rope  # type: ignore[no-any-return]
    known: Rope | None = getattr(table, "_te_rope", None)
    version = 0 if table.is_inference() else table._version
    if known and known.interleaved == interleaved and table._te_version == version:
        return known
    angles = table.detach().float().cpu()
    second = angles[min(1, len(angles) - 1), 0, 0]
    frequencies = second[::2] if interleaved else second[: len(second) // 2]
    if not torch.allclose(angles, _tabulate(frequencies, len(angles), interleaved), 1e-6, 0):
        raise NotImplementedError(
            "rotary_pos_emb must hold, in FP32, each position from 0 on times each frequency, "
            f"in the order of rotary_pos_interleaved={interleaved}"
        )
    known = Rope(tuple(frequencies.tolist()), interleaved)
    table._te_rope, table._te_version = known, version
    return known


class RotaryPositionEmbedding(nn.Module):
    """Makes the `rotary_pos_emb` of a `TransformerLayer`."""

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        *,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        dim = int(dim * rotary_percent)
        exponents = torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim
        self._rope = Rope(tuple((1.0 / rotary_base**exponents).tolist()), interleaved)

    def forward(self, max_seq_len: int) -> Tensor:
        """The table is on the CPU. A plan needs only its frequencies, so it may stay there."""
        frequencies = torch.tensor(self._rope.frequencies, dtype=torch.float32, device="cpu")
        table: Any = _tabulate(frequencies, max_seq_len, self._rope.interleaved)
        table._te_rope, table._te_version = self._rope, 0
        return table  # type: ignore[no-any-return]
