"""DotProductAttention, and the options that it shares with TransformerLayer."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack, cast

import torch
from torch import Tensor, nn

from te_mlir.common._graph import Ranks
from te_mlir.common._layer_specs import Attention
from te_mlir.pytorch._options import fork_random_state, refuse, require_one_of, warn
from te_mlir.pytorch.execution._parallel import count_ranks, divide
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._masks import Mask, Padding, find_padding
from te_mlir.pytorch.modules._packing import Packing, check_running_sums, find_packing
from te_mlir.pytorch.modules._state_dict import drop_extra_state

_MASK_TYPES = (
    *("no_mask", "padding", "causal", "padding_causal"),
    *("causal_bottom_right", "padding_causal_bottom_right"),
    *("padding,causal", "causal,padding"),
)


class CallOptions(TypedDict, total=False):
    """The keyword arguments that the calls of DotProductAttention and TransformerLayer share."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    cu_seqlens_q_padded: Tensor | None
    cu_seqlens_kv_padded: Tensor | None
    pad_between_seqs: bool | None
    fast_zero_fill: bool
    max_seqlen_q: int | None
    max_seqlen_kv: int | None
    bottom_right_diagonal: bool | None
    core_attention_bias: Tensor | None
    core_attention_bias_type: str
    alibi_slopes: Tensor | None
    checkpoint_core_attention: bool
    inference_params: Any


_CALL_OPTIONS = tuple(CallOptions.__annotations__)


def _reconcile_window(mask_type: str, window: tuple[int, int] | None) -> tuple[int, int]:
    """As in Transformer Engine, the mask type alone says whether attention is causal."""
    left, right = window or (-1, -1)
    if min(left, right) < -1:
        raise ValueError(f"window_size is {window}; a width is at least 0, or -1 for no limit")
    if "causal" in mask_type:
        if right > 0:
            warn(f"under the mask type '{mask_type}', the window {window} ends at its query")
        return left, -1
    if (left, right) == (-1, 0):
        warn(f"the mask type '{mask_type}' is not causal, so the window (-1, 0) is not applied")
        return -1, -1
    return left, right


def describe_visibility(
    heads: int, mask_type: str, window: tuple[int, int] | None, bottom_right: bool | None
) -> Attention:
    """A spec that says which keys a query sees, and little else."""
    refuse(**{"the mask type 'arbitrary'": mask_type == "arbitrary"})
    require_one_of("the mask type", mask_type, _MASK_TYPES)
    causal, window = "causal" in mask_type, _reconcile_window(mask_type, window)
    if causal:
        if bottom_right is not None and bottom_right != ("bottom_right" in mask_type):
            warn(f"the mask type '{mask_type}' overrides bottom_right_diagonal={bottom_right}")
        bottom_right = "bottom_right" in mask_type
    elif bottom_right is None:
        bottom_right = window != (-1, -1)
    return Attention(heads, heads, True, causal, bottom_right, window)


def _get_context(group: Any, comm_type: str, kv_heads: int) -> Ranks | None:
    if (ranks := count_ranks(group[0] if isinstance(group, list) else group)) == 1:
        return None
    refuse(**{f"cp_comm_type={comm_type!r}, or any but 'a2a',": comm_type != "a2a"})
    divide("the number of key and value heads", kv_heads, ranks)
    return Ranks("cp", ranks)


def get_whole_length(length: int, ranks: int) -> int:
    if ranks > 1 and length % 2:
        raise ValueError(f"a rank holds two equal runs of a sequence, and so not {length} tokens")
    return length * ranks


def read_packing(
    options: CallOptions, sizes: tuple[int, int, int], device: torch.device, is_thd: bool
) -> Packing | None:
    """None if each index of the batch is one sequence. `sizes` are those of `get_padding`."""
    sums = options.get("cu_seqlens_q"), options.get("cu_seqlens_kv")
    padded = options.get("cu_seqlens_q_padded"), options.get("cu_seqlens_kv_padded")
    is_packed = is_thd or padded[0] is not None or padded[1] is not None
    for each in sums:
        if each is not None:
            check_running_sums(each)
            is_packed = is_packed or len(each) != sizes[0] + 1
    return find_packing(sums, padded, sizes, device) if is_packed else None


def get_padding(
    spec: Attention,
    mask_type: str,
    mask: Mask,
    options: CallOptions,
    sizes: tuple[int, int, int],
    device: torch.device,
    is_thd: bool,
) -> Padding | Packing | None:
    """Checks a call's options. `sizes` are the batch and the lengths of the queries and keys."""
    for name in options:
        if name not in _CALL_OPTIONS:
            raise TypeError(f"there is no argument '{name}'")
    refuse(
        core_attention_bias=options.get("core_attention_bias"),
        core_attention_bias_type=options.get("core_attention_bias_type", "no_bias") != "no_bias",
        alibi_slopes=options.get("alibi_slopes"),
        inference_params=options.get("inference_params"),
    )
    if (packing := read_packing(options, sizes, device, is_thd)) is not None:
        if mask is not None:
            raise ValueError("packed sequences take no attention_mask; cu_seqlens says it all")
        refuse(**{"context parallelism over packed sequences": spec.context is not None})
        return packing
    offsets = options.get("cu_seqlens_q"), options.get("cu_seqlens_kv")
    if mask is not None or offsets[0] is not None or offsets[1] is not None:
        return find_padding(spec, mask, offsets, sizes, device)
    if "padding" in mask_type:
        raise ValueError("a padding mask type needs attention_mask or cu_seqlens_q")
    return None


class DotProductAttention(nn.Module):
    """Takes [length, batch, heads, size], or the layout "bshd" or "thd". It merges the heads."""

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
        bottom_right_diagonal: bool | None = None,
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
        refuse(softmax_type=softmax_type != "vanilla")
        require_one_of("attention_type", attention_type, ("self", "cross"))
        self.attention_type = attention_type
        self.tp_size = count_ranks(tp_group, tp_size)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        self.head_sizes = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        self.attention_dropout, self.softmax_scale = attention_dropout, softmax_scale
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size, self.layer_number = window_size, layer_number
        self.bottom_right_diagonal = bottom_right_diagonal
        self._tracker: tuple[Any, str | None] = get_rng_state_tracker, None
        self._runner = Runner(gemms=0)
        self._heads = (
            divide("num_attention_heads", num_attention_heads, self.tp_size),
            divide("num_gqa_groups", self.num_gqa_groups, self.tp_size),
        )
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._describe(qkv_format, attn_mask_type, window_size, bottom_right_diagonal)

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

    def _describe(
        self, layout: str, mask_type: str, window: tuple[int, int] | None, bottom_right: bool | None
    ) -> Attention:
        require_one_of("the attention format", layout, ("sbhd", "bshd", "thd"))
        return describe_visibility(self._heads[0], mask_type, window, bottom_right)._replace(
            kv_heads=self._heads[1],
            batch_first=layout != "sbhd",
            scale=None if self.softmax_scale is None else float(self.softmax_scale),
            dropout=float(self.attention_dropout) if self.training else 0.0,
            context=self._context,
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
        bottom_right = options.get("bottom_right_diagonal")
        layout = qkv_format or self.qkv_format
        spec = self._describe(
            layout,
            mask_type,
            window_size or self.window_size,
            self.bottom_right_diagonal if bottom_right is None else bottom_right,
        )
        for name, tensor, ending in (
            ("query_layer", query_layer, (spec.heads, self.head_sizes[0])),
            ("key_layer", key_layer, (spec.kv_heads, self.head_sizes[0])),
            ("value_layer", value_layer, (spec.kv_heads, self.head_sizes[1])),
        ):
            if tensor.shape[len(layout) - 2 :] != ending:
                raise ValueError(
                    f"{name} is {list(tensor.shape)}; it must be '{layout}', and end in {ending}"
                )
        if layout == "thd":
            query_layer, key_layer, value_layer = (
                query_layer[None],
                key_layer[None],
                value_layer[None],
            )
        axis = 1 if spec.batch_first else 0
        operands = {"x": query_layer, "key": key_layer, "value": value_layer}
        ranks = self._context.size if self._context else 1
        queries = get_whole_length(query_layer.shape[axis], ranks)
        keys = get_whole_length(key_layer.shape[axis], ranks)
        sizes = query_layer.shape[1 - axis], queries, keys
        is_one_list = isinstance(attention_mask, Tensor) and attention_mask.shape[1:3] == (1, 1)
        if self.attention_type == "cross" and is_one_list:
            # It is of the keys alone, even if there happen to be as many queries.
            attention_mask = None, cast(Tensor, attention_mask)
        padding = get_padding(
            spec, mask_type, attention_mask, options, sizes, query_layer.device, layout == "thd"
        )
        if padding is not None:
            operands |= padding.make_operands()
        if isinstance(padding, Packing):
            spec = spec._replace(packed=True)
        with fork_random_state(*self._tracker):
            y = self._runner(spec, operands, drops=spec.dropout > 0)[0]
        return y[0] if layout == "thd" else y
