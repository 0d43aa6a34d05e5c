"""Turns the padding of a call into what a te.ring_attention takes."""

import torch
from torch import Tensor
from torch.nn import functional

from te_mlir.common._attention_spec import Attention
from te_mlir.pytorch._options import refuse
from te_mlir.pytorch.modules._masks import MatrixMask, Padding, Tokens
from te_mlir.pytorch.modules._packing import PackedTokens, Packing

_FEWEST_SEQUENCES = 32


def check_ring(spec: Attention, bias_type: str, padding: object) -> None:
    left, right = spec.window
    has_window = left >= 0 or right > 0
    for name, is_set in (
        ("fp8_dpa", spec.quantized),
        ("softcap", spec.softcap > 0),
        (f"core_attention_bias_type={bias_type!r}", bias_type != "no_bias"),
        ("a mask that is more than padding", isinstance(padding, MatrixMask)),
        ("a window that is not causal", has_window and not spec.hides_later_keys),
    ):
        refuse(**{f"{name} with any cp_comm_type but 'a2a'": is_set})
    if has_window and spec.comm_type == "p2p":
        refuse(**{"a window with any cp_comm_type but 'all_gather' and 'a2a'": True})


def _describe_padded(tokens: Tokens) -> dict[str, Tensor]:
    if tokens.padding is not None:
        torch._assert_async(
            (tokens.padding == tokens._replace(padding=None).mark_padding()).all(),
            "with any cp_comm_type but 'a2a', padding must come at the end of each sequence",
        )
    return {"lengths": tokens.counts}


def _describe_packed(tokens: PackedTokens, ranks: int, has_gaps: bool) -> dict[str, Tensor]:
    torch._assert_async(
        (tokens.offsets % (2 * ranks) == 0).all(),
        f"{ranks} ranks need sequences with room for a multiple of {2 * ranks} tokens; "
        "pad them, and give cu_seqlens_q_padded and cu_seqlens_kv_padded",
    )
    # A plan that communicates has fixed sizes, so empty sequences fill up a round number.
    count = len(tokens.offsets)
    added = max(1 << (count - 1).bit_length(), _FEWEST_SEQUENCES) - count
    described = {"offsets": torch.cat([tokens.offsets, tokens.offsets[-1:].expand(added)])}
    if has_gaps:
        described["lengths"] = functional.pad(tokens.count_tokens(), (0, added))
    return described


def make_ring_operands(spec: Attention, tokens: Padding | Packing, ranks: int) -> dict[str, Tensor]:
    """Under the names that `Attention` gives them. A causal ring has only those of the queries."""
    operands: dict[str, Tensor] = {}
    if isinstance(tokens, Packing):
        has_gaps = any(side.counts is not None for side in tokens)
        queries, keys = (_describe_packed(side, ranks, has_gaps) for side in tokens)
        # Nothing reads them, since the offsets have been checked.
        operands["error_flags"] = tokens.queries.offsets.new_empty(1)
    else:
        queries, keys = map(_describe_padded, tokens)
    for name, own in queries.items():
        operands[f"query_{name}"] = own
        if not spec.hides_later_keys:
            operands[f"key_{name}"] = keys[name]
        elif tokens.keys is not tokens.queries:
            torch._assert_async(
                (own == keys[name]).all(),
                "with any cp_comm_type but 'a2a', a causal mask needs as many keys as queries",
            )
    return operands
