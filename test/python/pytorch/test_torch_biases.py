"""ALiBi and the biases of attention, against their formulas."""

import pytest
import torch

import te_mlir.pytorch as te
from torch_attention import (
    SLOPES,
    assert_agree,
    attend,
    build_layer,
    differentiate,
    draw_operands,
    penalize,
    replace_attention,
    widen,
)
from torch_support import assert_identical, draw, few_on_gpu

ALIBI = {"core_attention_bias_type": "alibi"}
# Of five queries and eight keys.
LAG = torch.arange(5)[:, None] - torch.arange(8)
OPEN = LAG < 8
CAUSAL = torch.ones(7, 7, dtype=torch.bool).tril()


def build(**options):
    return te.DotProductAttention(6, 64, 2, **{"qkv_format": "bshd"} | options)


ALIBIS = {
    "causal": ({"attn_mask_type": "causal"}, SLOPES, LAG, LAG >= 0),
    "bottom right": ({"attn_mask_type": "causal_bottom_right"}, SLOPES, LAG + 3, LAG >= -3),
    "open": ({"attn_mask_type": "no_mask"}, SLOPES.flip(0), LAG + 3, OPEN),
    "open, top left": (
        {"attn_mask_type": "no_mask", "bottom_right_diagonal": False},
        torch.stack([SLOPES, 3 * SLOPES.roll(1)]),
        LAG,
        OPEN,
    ),
}


@few_on_gpu("case", list(ALIBIS), ["bottom right", "open, top left"])
def test_alibi(device, case):
    settings, slopes, lag, visible = ALIBIS[case]
    options = ALIBI if slopes is SLOPES else ALIBI | {"alibi_slopes": slopes.to(device)}
    leaves, attention = draw_operands(device, 2, 5, 8), build(**settings)
    assert_agree(
        differentiate(lambda *qkv: attention(*qkv, **options), leaves),
        differentiate(lambda *qkv: attend(*qkv, visible, penalize(slopes, lag)), widen(leaves)),
    )


def test_alibi_counts_the_tokens_of_each_sequence(device):
    padding = [
        torch.tensor([[mark == "." for mark in row] for row in side])
        for side in (("xxx..", ".x.xx"), ("x.xx.xx.", "....xxxx"))
    ]
    # From the end, since the last ones are aligned.
    queries, keys = ((~each).flip(1).cumsum(1).flip(1) for each in padding)
    bias = penalize(SLOPES, queries[:, None, :, None] - keys[:, None, None])
    masks = tuple(each[:, None, None] for each in padding)
    leaves, attention = draw_operands(device, 2, 5, 8), build(attn_mask_type="padding")
    assert_agree(
        differentiate(lambda *qkv: attention(*qkv, masks, **ALIBI), leaves),
        differentiate(lambda *qkv: attend(*qkv, ~(masks[0].mT | masks[1]), bias), widen(leaves)),
    )


def test_alibi_in_packed_sequences(device):
    sums, documents = torch.tensor([0, 3, 7], device=device), (torch.arange(7) >= 3)
    visible = CAUSAL & (documents[:, None] == documents)
    bias = penalize(SLOPES, torch.arange(7)[:, None] - torch.arange(7))
    leaves, attention = draw_operands(device, 1, 7, 7), build()
    assert_agree(
        differentiate(lambda *qkv: attention(*qkv, cu_seqlens_q=sums, **ALIBI), leaves),
        differentiate(lambda *qkv: attend(*qkv, visible, bias), widen(leaves)),
    )


@pytest.mark.parametrize("is_hooked", [False, True])
def test_alibi_in_a_layer(device, is_hooked):
    layer, x = build_layer(device), draw(2, 7, 48, device=device, dtype=torch.float32)
    places = torch.arange(7, device=device)
    bias = penalize(SLOPES, places[:, None] - places)
    plain = replace_attention(layer, lambda *qkv: attend(*qkv, CAUSAL, bias))
    if is_hooked:
        layer.self_attention.register_forward_hook(lambda *_: None)
    assert_agree(
        differentiate(lambda x: layer(x, **ALIBI), [x], layer.parameters()),
        differentiate(plain, [x], plain.parameters()),
        1e-4,
    )


def test_torch_compile_takes_them():
    torch.compiler.reset()
    layer, x = build_layer("cpu"), draw(2, 7, 48, device="cpu", dtype=torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for options in (ALIBI, ALIBI | {"alibi_slopes": SLOPES.repeat(2, 1)}):
        assert_identical(compiled(x, **options), layer(x, **options))


PACKED = {"cu_seqlens_q": torch.tensor([0, 3, 7, 10])}
REFUSED = {
    "needs core_attention_bias_type='alibi'": {"alibi_slopes": SLOPES},
    r"must be \[6\] or \[2, 6\]": ALIBI | {"alibi_slopes": SLOPES.repeat(3, 1)},
    "of floats": ALIBI | {"alibi_slopes": SLOPES.long()},
    "for each packed sequence": ALIBI | PACKED | {"alibi_slopes": SLOPES.repeat(3, 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        build()(*draw_operands("cpu", 2, 5, 5), **REFUSED[message])


def test_default_slopes_need_the_rank():
    with pytest.raises(RuntimeError, match="needs a tp_group"):
        build(tp_size=2)(*draw_operands("cpu", 2, 5, 5, 3, 1), **ALIBI)
