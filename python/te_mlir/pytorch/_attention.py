"""Attention, its masks and its padding."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from te_mlir.common._blocks import Attention
from te_mlir.common._graph import Ranks
from te_mlir.pytorch._options import fork_random_state, refuse, require_one_of, warn
from te_mlir.pytorch._parallel import count_ranks, divide
from te_mlir.pytorch._runner import Runner
from te_mlir.pytorch._state_dict import drop_extra_state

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


def describe_attention(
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


def get_context(group: Any, comm_type: str, kv_heads: int) -> Ranks | None:
    if (ranks := count_ranks(group[0] if isinstance(group, list) else group)) == 1:
        return None
    refuse(**{f"cp_comm_type={comm_type!r}, or any but 'a2a',": comm_type != "a2a"})
    divide("the number of key and value heads", kv_heads, ranks)
    return Ranks("cp", ranks)


def get_whole_length(length: int, context: Ranks | None) -> int:
    if context and length % 2:
        raise ValueError(f"a rank holds two equal runs of a sequence, and so not {length} tokens")
    return length * context.size if context else length


def _locate_tokens(mask: Tensor | None, offsets: Tensor | None, length: int) -> dict[str, Tensor]:
    """The lengths of the sequences and, for a mask, where their tokens are."""
    if offsets is not None:
        lengths = offsets[1:] - offsets[:-1]
        is_valid = (lengths >= 0) & (lengths <= length)
        torch._assert_async(is_valid.all(), "cu_seqlens must give lengths that the input has")
        return {"lengths": lengths.to(torch.int32)}
    if mask is None:
        raise ValueError("a padding mask type needs attention_mask or cu_seqlens_q")
    if mask.dtype != torch.bool or mask.shape[1:] != (1, 1, length):
        raise ValueError(f"a padding mask is a boolean tensor of [batch, 1, 1, {length}]")
    # Telling that all padding is at the end would mean waiting for the device.
    padding = mask.flatten(1)
    starts = torch.arange(len(mask), device=mask.device).unsqueeze(1) * length
    order = padding.to(torch.uint8).argsort(dim=1, stable=True)
    return {
        "lengths": (~padding).sum(1, dtype=torch.int32),
        "order": (order + starts).int(),
        "places": (order.argsort(dim=1) + starts).int(),
    }


def get_padding(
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
            warn(
                f"the mask type '{mask_type}' reads no attention_mask and no cu_seqlens; "
                "for padding, choose a padding mask type"
            )
        return {}
    query_mask, key_mask = mask if isinstance(mask, tuple) else (mask, mask)
    key_offsets = query_offsets if key_offsets is None else key_offsets
    of_queries = of_keys = _locate_tokens(query_mask, query_offsets, queries)
    if key_mask is not query_mask or key_offsets is not query_offsets or keys != queries:
        of_keys = _locate_tokens(key_mask, key_offsets, keys)
    sides = {"query": of_queries, "key": of_keys}
    return {f"{side}_{name}": each for side, own in sides.items() for name, each in own.items()}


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
        self._context = get_context(cp_group, cp_comm_type, self._heads[1])
        self._runner.parallelism = self._runner.parallelism.join("cp", cp_group)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        drop_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _describe(self, layout: str, mask_type: str, window: tuple[int, int] | None) -> Attention:
        dropout = self.attention_dropout if self.training else 0.0
        return describe_attention(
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
        queries = get_whole_length(query_layer.shape[axis], self._context)
        keys = get_whole_length(key_layer.shape[axis], self._context)
        operands |= get_padding(mask_type, attention_mask, queries, keys, options)
        with fork_random_state(self._get_tracker):
            return self._runner(block, operands, drops=block.dropout > 0)[0]
