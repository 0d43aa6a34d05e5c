"""ALiBi, the biases of attention and its largest scores, against their formulas."""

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


def add_bias(module, kind="post_scale_bias", **options):
    """A function whose last argument is the bias."""
    options |= {"core_attention_bias_type": kind}
    return lambda *leaves: module(*leaves[:-1], core_attention_bias=leaves[-1], **options)


BIASES = [
    *[("post_scale_bias", axes) for axes in ("bhqk", "hqk", "bqk", "qk", "k", "bhk")],
    ("pre_scale_bias", "hqk"),
]


@few_on_gpu(("kind", "axes"), BIASES, [BIASES[0], BIASES[4], BIASES[-1]])
def test_biases(device, kind, axes):
    shape = [size if axis in axes else 1 for axis, size in zip("bhqk", (2, 6, 5, 8), strict=True)]
    leaves = [*draw_operands(device, 2, 5, 8), 2 * draw(*shape, device=device, seed=5)]
    attention = build(attn_mask_type="causal_bottom_right", softmax_scale=0.2)
    factor = 0.2 if kind == "pre_scale_bias" else 1

    def formula(q, k, v, bias):
        return attend(q, k, v, LAG >= -3, factor * bias, scale=0.2)

    assert_agree(
        differentiate(add_bias(attention, kind), leaves), differentiate(formula, widen(leaves))
    )


LOW_BIASES = [
    ("post_scale_bias", torch.finfo(torch.bfloat16).min),
    ("post_scale_bias", -torch.inf),
    ("pre_scale_bias", -1e9),
]


@few_on_gpu(("kind", "low"), LOW_BIASES, LOW_BIASES[:1])
def test_a_very_low_bias_hides_its_key(device, kind, low):
    """The second sequence is padded on the left, so that its first two queries see only padding."""
    hidden = torch.arange(8) < torch.tensor([0, 5]).view(2, 1, 1, 1)
    bias = draw(2, 1, 1, 8, device=device, seed=5).masked_fill(hidden.to(device), low)
    leaves, factor = [*draw_operands(device, 2, 5, 8), bias], 1 / 8 if "pre" in kind else 1

    def formula(q, k, v, bias):
        return attend(q, k, v, (LAG >= -3) & ~hidden, factor * bias)

    attention = add_bias(build(attn_mask_type="causal_bottom_right"), kind)
    assert_agree(differentiate(attention, leaves), differentiate(formula, widen(leaves)))


HOLES = torch.tensor([[mark == "." for mark in row] for row in (".x.xxx.", "..xxxx.")])
RIGHT = torch.arange(7) >= torch.tensor([[6], [4]])
PADDINGS = {
    "mask": (HOLES, {"attention_mask": HOLES[:, None, None]}),
    "matrix": (HOLES, {"attention_mask": HOLES[:, None, None] | HOLES[:, None, :, None]}),
    "cu_seqlens": (RIGHT, {"cu_seqlens_q": torch.tensor([0, 6, 10])}),
}


@few_on_gpu("form", list(PADDINGS), ["matrix"])
def test_a_bias_stays_with_its_tokens_among_padding(device, form):
    """With a sink, and with NaN in the bias where all sequences have padding."""
    padding, options = PADDINGS[form]
    visible = CAUSAL & ~padding[:, None, None] & ~padding[:, None, :, None]
    leaves = [*draw_operands(device, 2, 7, 7), draw(1, 6, 7, 7, device=device, seed=5)]
    expected = differentiate(
        lambda q, k, v, bias: attend(q, k, v, visible, bias, torch.zeros(6)), widen(leaves)
    )
    leaves[3][..., 6] = leaves[3][:, :, 6] = torch.nan
    attention = add_bias(build(softmax_type="off-by-one"), **options)
    assert_agree(differentiate(attention, leaves, padding=padding), expected)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_bias_in_a_layer(device, is_hooked):
    """One plan has the factors of these norms in its scale, but not in the bias's."""
    layer = build_layer(device, qk_norm_type="L2Normalization")
    leaves = [
        draw(*shape, device=device, dtype=torch.float32) for shape in ((2, 7, 48), (1, 6, 7, 7))
    ]

    def formula(x, bias):
        return replace_attention(layer, lambda *qkv: attend(*qkv, CAUSAL, bias / 8**0.5))(x)

    expected = differentiate(formula, leaves)
    if is_hooked:
        layer.self_attention.register_forward_hook(lambda *_: None)
    assert_agree(differentiate(add_bias(layer, "pre_scale_bias"), leaves), expected, 1e-4)


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_the_largest_scores(device, layout):
    """The first head's are all negative, and the next's 0 at most. The last head sees nothing."""
    q, k, v = draw_operands(device, 2, 5, 8)
    bias = draw(1, 6, 5, 8, device=device, seed=5)
    hidden = draw(2, 6, 5, 8, device=device, seed=6) > 0
    q[:, :, 1], bias[:, :2], bias[0, 1, 2, 3] = 0, -30, 0
    hidden[:, 1, 2, 3], hidden[:, :, 0], hidden[:, 5] = False, True, True
    wide = widen([q, k.repeat_interleave(3, 2), bias])
    scores = torch.einsum("bqhc,bkhc->bhqk", *wide[:2]) / 8 + wide[2]
    expected = scores.masked_fill(hidden.cpu(), -torch.inf).amax((0, 2, 3))

    leaves = [each.transpose(0, 1) if layout == "sbhd" else each for each in (q, k, v)]
    options = {"qkv_format": layout, "attn_mask_type": "arbitrary", "softmax_type": "off-by-one"}
    usual, (y, maxima) = (
        add_bias(build(return_max_logit=wants, **options), attention_mask=hidden)(
            *leaves, bias.requires_grad_()
        )
        for wants in (False, True)
    )
    assert_identical(y, usual)
    assert (y.requires_grad, maxima.requires_grad) == (True, False)
    torch.testing.assert_close(maxima.cpu(), expected.float())


def test_new_lengths_need_no_new_plan():
    attention, plans = add_bias(build()), set()
    for queries, keys in ((3, 4), (9, 6)):
        bias = draw(1, 6, queries, keys, device="cpu").requires_grad_()
        plans.add(attention(*draw_operands("cpu", 2, queries, keys), bias).grad_fn.step[1].plan)
    assert len(plans) == 1


def test_torch_compile_takes_them():
    torch.compiler.reset()
    layer, x = build_layer("cpu"), draw(2, 7, 48, device="cpu", dtype=torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for options in (ALIBI, ALIBI | {"alibi_slopes": SLOPES.repeat(2, 1)}):
        assert_identical(compiled(x, **options), layer(x, **options))
    leaves, options = [x, draw(1, 6, 7, 7, device="cpu")], PADDINGS["mask"][1]
    assert_identical(
        *(differentiate(add_bias(each, **options), leaves) for each in (compiled, layer))
    )


PACKED = {"cu_seqlens_q": torch.tensor([0, 3, 7, 10])}
POST, BIAS = {"core_attention_bias_type": "post_scale_bias"}, torch.zeros(1, 6, 5, 5)
REFUSED = {
    "core_attention_bias_type is one of": {"core_attention_bias_type": "bias"},
    "needs a core_attention_bias": POST,
    "takes no core_attention_bias": ALIBI | {"core_attention_bias": BIAS},
    "floating-point": POST | {"core_attention_bias": BIAS.bool()},
    r"broadcast to \[2, 6, 5, 5\]": POST | {"core_attention_bias": BIAS[:, :2]},
    "with packed sequences": POST | PACKED | {"core_attention_bias": BIAS},
    "needs core_attention_bias_type='alibi'": {"alibi_slopes": SLOPES},
    r"must be \[6\] or \[2, 6\]": ALIBI | {"alibi_slopes": SLOPES.repeat(3, 1)},
    "of floats": ALIBI | {"alibi_slopes": SLOPES.long()},
    "for each packed sequence": ALIBI | PACKED | {"alibi_slopes": SLOPES.repeat(3, 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        build()(*draw_operands("cpu", 2, 5, 5), **REFUSED[message])


def test_the_idle_options_that_megatron_passes_are_accepted():
    qkv, attention = draw_operands("cpu", 2, 5, 5), build(name="core")
    assert attention.name == "core"
    for splits in (None, 1):
        assert_identical(attention(*qkv, num_splits=splits), build()(*qkv))
    with pytest.warns(UserWarning, match="num_splits"):
        assert_identical(attention(*qkv, num_splits=2), build()(*qkv))


def test_default_slopes_need_the_rank():
    with pytest.raises(RuntimeError, match="needs a tp_group"):
        build(tp_size=2)(*draw_operands("cpu", 2, 5, 5, 3, 1), **ALIBI)
