"""Ring attention on each rank of torch_sharding_cases.py, against one process."""

import pytest
import torch
import torch.distributed as dist

import te_mlir.pytorch as te
from torch_parallel_cases import build_pair, compare, two_runs
from torch_support import draw

# One sequence is empty, one ends in its first run, and rows of no sequence follow the last.
ROOMS, LENGTHS, TOKENS = [24, 0, 16, 40], [24, 0, 1, 29], 88


def describe_packing(device):
    sums, padded = (torch.tensor([0, *each], device=device).cumsum(0) for each in (LENGTHS, ROOMS))
    names = ("q", "kv", "q_padded", "kv_padded")
    return {f"cu_seqlens_{name}": padded if "padded" in name else sums.clone() for name in names}


def two_runs_of_each(tensor):
    sequences = tensor.split([*ROOMS, TOKENS - sum(ROOMS)])
    return torch.cat([two_runs(each) for each in sequences if len(each)])


def check_packed_attention(device, group, comm_type, **options):
    """Three heads of queries share one of keys, which no exchange of heads could split."""
    options |= {"num_gqa_groups": 1, "qkv_format": "thd", "attn_mask_type": "padding_causal"}
    parallel = {"cp_group": group, "cp_comm_type": comm_type}
    pair = build_pair(te.DotProductAttention, device, 3, 64, parallel=parallel, **options)
    inputs = [draw(TOKENS, n, 64, device=device, seed=seed) for seed, n in enumerate((3, 1, 1))]
    cut = two_runs_of_each
    compare(*pair, inputs, "bf16", cut, cut, sums=True, **describe_packing(device))
    return pair[1], [cut(each) for each in inputs]


def check_layers(device, group):
    shared = {"hidden_dropout": 0, "attention_dropout": 0, "kv_channels": 16}
    angles = te.RotaryPositionEmbedding(16)(40)
    pair = build_pair(te.TransformerLayer, device, 32, 32, 3, parallel={}, **shared)
    pair[1].set_context_parallel_group(group)
    x = draw(32, 2, 32, device=device)
    compare(*pair, [x], "bf16", two_runs, two_runs, sums=True, rotary_pos_emb=angles)

    shared |= {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal"}
    pair = build_pair(te.TransformerLayer, device, 32, 32, 3, parallel={}, **shared)
    pair[1].set_context_parallel_group(group)
    options = describe_packing(device) | {"rotary_pos_emb": angles, "sums": True}
    x, cut = draw(TOKENS, 32, device=device), two_runs_of_each
    x[25:40] = x[-8:] = torch.nan
    compare(*pair, [x], "bf16", cut, cut, **options)
    for layer in pair:
        layer.zero_grad()
    with pair[1].self_attention.register_forward_hook(lambda *_: None):
        compare(*pair, [x], "bf16", cut, cut, **options)


def check_cross_attention(device, group):
    options = {"attention_type": "cross", "attn_mask_type": "padding"}
    pair = build_pair(te.DotProductAttention, device, 2, 8, parallel={"cp_group": group}, **options)
    inputs = [draw(n, 2, 2, 8, device=device, seed=seed) for seed, n in enumerate((8, 24, 24))]
    masks = [(torch.arange(n) >= torch.tensor([[n], [2]]))[:, None, None] for n in (8, 24)]
    compare(*pair, inputs, "bf16", two_runs, two_runs, attention_mask=masks)
    with pytest.raises(RuntimeError, match="padding must come at the end"):
        pair[1](*map(two_runs, inputs), [each.flip(3) for each in masks])


def check_refusals(attention, inputs):
    packing = describe_packing("cpu")
    for options, kind, message in (
        ({"window_size": (4, 0)}, NotImplementedError, "a window with any cp_comm_type but"),
        ({"core_attention_bias_type": "alibi"}, NotImplementedError, "'alibi' with any"),
        ({"cu_seqlens_kv": packing["cu_seqlens_q"] // 2}, RuntimeError, "as many keys as queries"),
        ({"cu_seqlens_q_padded": torch.tensor([0, 25, 25, 40, 80])}, RuntimeError, "a multiple of"),
    ):
        with pytest.raises(kind, match=message):
            attention(*inputs, **packing | options)


def check_rings(device):
    group = dist.group.WORLD
    attention, inputs = check_packed_attention(device, group, "p2p")
    # A GPU has no way back from a failed assertion, and each plan costs it seconds.
    if device == "cpu":
        check_refusals(attention, inputs)
        check_cross_attention(device, group)
        check_layers(device, group)
    check_packed_attention(
        device, group, "all_gather", window_size=(9, 0), softmax_type="learnable"
    )
