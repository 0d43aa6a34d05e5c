"""A whole layer as one plan."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from te_mlir.common._blocks import POSITIONS, Attention, Heads, Layer, Norm, Rope
from te_mlir.common._graph import Ranks
from te_mlir.pytorch._attention import (
    CallOptions,
    Mask,
    describe_attention,
    get_context,
    get_padding,
    get_whole_length,
)
from te_mlir.pytorch._base import NORM_KINDS, GemmModule, draw_weight
from te_mlir.pytorch._options import Initializer, Options, fork_random_state, refuse, require_one_of
from te_mlir.pytorch._parallel import divide
from te_mlir.pytorch._rope import read_tables
from te_mlir.pytorch._runner import draw_seed

# The weight of an L2 norm. A buffer would be left undefined by `to_empty` and loading.
_ONES = "qk_norm_ones"


class TransformerLayer(GemmModule):
    """Self-attention and an MLP. Its submodules only hold parameters, and are never called."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        *,
        num_gqa_groups: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        attn_input_format: str = "sbhd",
        rotary_pos_interleaved: bool = False,
        softmax_type: str = "vanilla",
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        normalization: str = "LayerNorm",
        layernorm_epsilon: float = 1e-5,
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        drop_path_rate: float = 0.0,
        layer_type: str = "encoder",
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_number: int | None = None,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        set_parallel_mode: bool = False,
        output_layer_init_method: Initializer | None = None,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**options)
        require_one_of("layer_type", layer_type, ("encoder", "decoder"))
        require_one_of("qk_norm_type", qk_norm_type, (None, *NORM_KINDS, "L2Normalization"))
        refuse(
            softmax_type=softmax_type != "vanilla",
            drop_path_rate=drop_path_rate != 0,
            **{"layer_type='decoder', which adds cross-attention,": layer_type == "decoder"},
        )
        if self.fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation needs fuse_qkv_params")
        if parallel_attention_mlp and (
            apply_residual_connection_post_layernorm or output_layernorm
        ):
            raise ValueError(
                "parallel_attention_mlp excludes apply_residual_connection_post_layernorm "
                "and output_layernorm"
            )
        heads, groups = num_attention_heads, num_gqa_groups or num_attention_heads
        if heads % groups:
            raise ValueError(f"num_gqa_groups is {groups}, which does not divide {heads} heads")
        size = kv_channels or hidden_size // heads
        if self._ranks and not set_parallel_mode:
            raise ValueError("a TransformerLayer on several ranks needs set_parallel_mode=True")
        first, second = ("column", "row") if set_parallel_mode else (None, None)
        own_groups = divide("num_gqa_groups", groups, self.tp_size)
        self._context: Ranks | None = None
        self.hidden_size, self.layer_number = hidden_size, layer_number
        self.self_attn_mask_type, self.window_size = self_attn_mask_type, window_size
        self.attn_input_format = attn_input_format
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.hidden_dropout, self.attention_dropout = hidden_dropout, attention_dropout
        norm_options = normalization, [hidden_size], layernorm_epsilon, zero_centered_gamma

        at = "self_attention.qkv." if output_layernorm else "self_attention.layernorm_qkv."
        norm = None if output_layernorm else self._add_norm(f"{at}layer_norm_", *norm_options)
        parts = {
            f"{at}query_": heads * size,
            f"{at}key_": groups * size,
            f"{at}value_": groups * size,
        }
        qkv = self._add_projection(
            "qkv", hidden_size, {at: sum(parts.values())} if fuse_qkv_params else parts, mode=first
        )
        self._softmax_scale: float | None = None
        head_norms = self._add_head_norms(qk_norm_type, size, qk_norm_eps) if qk_norm_type else []
        output_init = output_layer_init_method or draw_weight
        projection = self._add_projection(
            "proj", heads * size, {"self_attention.proj.": hidden_size}, output_init, second
        )
        mlp = self._add_mlp(
            "layernorm_mlp.",
            self._add_norm("layernorm_mlp.layer_norm_", *norm_options),
            (hidden_size, ffn_hidden_size),
            activation,
            activation_params,
            output_init,
            set_parallel_mode,
        )
        interleaved = fuse_qkv_params and qkv_weight_interleaved
        self._heads = Heads(
            norm, qkv, heads // self.tp_size, own_groups, size, interleaved, *head_norms
        )
        self._block = Layer(
            self._heads,
            self._describe_attention(self_attn_mask_type, window_size),
            projection._replace(late_bias=not parallel_attention_mlp),
            mlp._replace(down=mlp.down._replace(late_bias=not parallel_attention_mlp)),
            norm_before_rope=qk_norm_before_rope,
            residual_after_norm=apply_residual_connection_post_layernorm,
            parallel_mlp=parallel_attention_mlp,
            output_norm=self._add_norm("layernorm.", *norm_options) if output_layernorm else None,
        )
        self._last_block: tuple[object, Layer] = None, self._block
        self._finish()

    def _add_head_norms(self, kind: str, size: int, eps: float) -> list[Norm]:
        if kind in NORM_KINDS:
            prefixes = "self_attention.q_norm.", "self_attention.k_norm."
            norms = [self._add_norm(prefix, kind, [size], eps, False) for prefix in prefixes]
            # They see all rows, and the plan sums their gradients over the ranks' heads.
            for path in filter(None, (at for norm in norms for at in (norm.weight, norm.bias))):
                self._mark(path, sequence_parallel=False)
            return [norm._replace(shared_by=self._ranks) for norm in norms]
        # An L2 norm is an RMS norm over the root of the size. The softmax takes both those factors.
        self._softmax_scale = size**-1.5
        return [Norm("rms", _ONES, None, eps / size)] * 2

    def _describe_attention(self, mask_type: str, window: tuple[int, int] | None) -> Attention:
        dropout = self.attention_dropout if self.training else 0.0
        heads, groups = self._heads.heads, self._heads.kv_heads
        return describe_attention(
            heads,
            groups,
            self.attn_input_format,
            mask_type,
            window,
            dropout,
            self._softmax_scale,
            self._context,
        )

    def _get_block(
        self, mask_type: str, window: tuple[int, int] | None, ropes: tuple[Rope, ...]
    ) -> Layer:
        rates = (self.hidden_dropout, self.attention_dropout) if self.training else (0.0, 0.0)
        key = mask_type, window, ropes, rates, self.attn_input_format, self._context
        is_eager = not torch.compiler.is_compiling()
        if is_eager and key == self._last_block[0]:
            return self._last_block[1]
        attention = self._describe_attention(mask_type, window)
        block = self._block._replace(attention=attention, ropes=ropes, dropout=float(rates[0]))
        if is_eager:
            self._last_block = key, block
        return block

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """As for DotProductAttention."""
        self._context = get_context(cp_group, cp_comm_type, self._heads.kv_heads)
        self._runner.parallelism = self._runner.parallelism.join("cp", cp_group)

    def _get_positions(self, start: int, length: int, device: torch.device) -> Tensor:
        """Of this rank's tokens, in a sequence of that length."""
        positions = torch.arange(start, start + length, dtype=torch.int32, device=device)
        for link in self._runner.parallelism.links:
            if link.role == "cp":
                runs = positions.chunk(2 * len(link.members))
                return torch.cat([runs[link.rank], runs[-1 - link.rank]])
        return positions

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        *,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        is_first_microbatch: bool | None = None,
        encoder_output: Any = None,
        **options: Unpack[CallOptions],
    ) -> Tensor:
        if encoder_output is not None:
            refuse(encoder_output=encoder_output)
        if hidden_states.shape[2:] != (self.hidden_size,):
            raise ValueError(
                f"hidden_states is {list(hidden_states.shape)}; it must have three dimensions, "
                f"and end in {self.hidden_size}"
            )
        mask_type = self_attn_mask_type or self.self_attn_mask_type
        first, second, _ = hidden_states.shape
        if self.sequence_parallel:
            first *= self.tp_size
        batch, length = (first, second) if self.attn_input_format == "bshd" else (second, first)
        length = get_whole_length(length, self._context)
        operands = self._get_operands(hidden_states)
        if (norm := self._heads.query_norm) and norm.weight == _ONES:
            operands[_ONES] = hidden_states.new_ones(self._heads.head_dim)
        ropes: tuple[Rope, ...] = ()
        if rotary_pos_emb is not None:
            angles = read_tables(rotary_pos_emb, length, self.rotary_pos_interleaved)
            for name, (rope, start) in zip(POSITIONS, angles, strict=False):
                positions = self._get_positions(start, length, hidden_states.device)
                operands[name] = positions.expand(batch, -1).contiguous()
                ropes += (rope,)
        block = self._get_block(mask_type, window_size or self.window_size, ropes)
        if options or attention_mask is not None or "padding" in mask_type:
            operands |= get_padding(mask_type, attention_mask, length, length, options)
        if block.attention.dropout:
            # A tracker gives each rank other masks, which the hidden states must not have.
            with fork_random_state(*self._tracker):
                operands["attention_seed"] = draw_seed(hidden_states.device)
        return self._runner(block, operands, is_first_microbatch, drops=block.dropout > 0)[0]
