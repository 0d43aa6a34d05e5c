"""A mask or cu_seqlens that attention is given is honoured, or else refused."""

import copy

import pytest
import torch

import te_mlir.pytorch as te
from test_torch_modules import attend, randomize
from torch_attention import assert_agree, build_layer, differentiate, replace_attention
from torch_attention import attend as attend_plainly
from torch_support import assert_identical, autocast, draw, error, few_on_gpu

LAG = torch.arange(8)[:, None] - torch.arange(8)
LEFT = torch.arange(8) < torch.tensor([0, 5, 8])[:, None]
RIGHT = LEFT.flip(1)
OFFSETS = torch.tensor([0, 8, 11, 11], dtype=torch.int32)
OPEN, CAUSAL = LAG < 8, LAG >= 0


def as_mask(padding):
    return padding[:, None, None]


def among(queries, keys=None):
    """The pairs of tokens, given what is padding."""
    return ~as_mask(queries).mT & ~as_mask(queries if keys is None else keys)


def move(value, device):
    if isinstance(value, tuple):
        return tuple(move(each, device) for each in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def call(device, shape=(3, 8, 8), spoilt=None, **options):
    """The results and gradients, and the operands. Where `spoilt`, all that it reads is NaN."""
    batch, queries, keys = shape
    lengths = queries, keys, keys, queries
    drawn = [draw(batch, n, 2, 64, device=device, seed=seed) for seed, n in enumerate(lengths)]
    given = drawn
    if spoilt is not None:
        given = [each.masked_fill(spoilt.to(device)[..., None, None], torch.nan) for each in drawn]
    *leaves, gradient = (each.clone().requires_grad_() for each in given)
    options = {name: move(value, device) for name, value in options.items()}
    y = te.DotProductAttention(2, 64, qkv_format="bshd")(*leaves, **options)
    return [y, *torch.autograd.grad(y, leaves, gradient.flatten(2))], drawn


def assert_sees(device, visible, *arguments, **options):
    results, drawn = call(device, *arguments, **options)
    *leaves, gradient = (each.cpu().double().requires_grad_() for each in drawn)
    y = attend(*leaves, visible)
    expected = [y, *torch.autograd.grad(y, leaves, gradient.flatten(2))]
    for index, pair in enumerate(zip(results, expected, strict=True)):
        assert error(*pair) < 1e-2, index


MASK_TYPES = ["causal", "no_mask", "causal_bottom_right", "padding", "padding,causal"]


@few_on_gpu("mask_type", MASK_TYPES, MASK_TYPES[:2])
@pytest.mark.parametrize("given", ["mask", "cu_seqlens", "both"])
def test_padding_full_of_nan_is_hidden_under_every_mask_type(device, mask_type, given):
    padding = RIGHT if given == "cu_seqlens" else LEFT
    assert_sees(
        device,
        among(padding) & (CAUSAL if "causal" in mask_type else OPEN),
        spoilt=padding,
        attn_mask_type=mask_type,
        attention_mask=None if given == "cu_seqlens" else as_mask(padding),
        cu_seqlens_q=None if given == "mask" else OFFSETS,
    )


NONE = torch.zeros_like(LEFT)
UNMASKED = {"attn_mask_type": "no_mask"}
FORMS = {
    "keys' cu_seqlens": (among(NONE, RIGHT), UNMASKED | {"cu_seqlens_kv": OFFSETS}),
    "keys' mask": (among(NONE, LEFT), UNMASKED | {"attention_mask": (None, as_mask(LEFT))}),
    "queries' cu_seqlens and keys' mask": (
        among(RIGHT, LEFT.roll(1, 0)),
        UNMASKED | {"cu_seqlens_q": OFFSETS, "attention_mask": (None, as_mask(LEFT.roll(1, 0)))},
    ),
    "one mask for the batch": (among(LEFT[1:2]) & CAUSAL, {"attention_mask": as_mask(LEFT[1:2])}),
    "triangle": (CAUSAL, {"attention_mask": ~CAUSAL[None, None]}),
    "triangle and cu_seqlens": (
        among(RIGHT) & CAUSAL,
        {"attention_mask": ~CAUSAL[None, None], "cu_seqlens_q": OFFSETS},
    ),
    "triangle and padding": (among(LEFT) & CAUSAL, {"attention_mask": ~CAUSAL | as_mask(LEFT)}),
    "pairs under a window": (
        among(LEFT) & CAUSAL & (LAG <= 1),
        {"attention_mask": ~among(LEFT), "window_size": (1, 0)},
    ),
}


@few_on_gpu("form", list(FORMS), ["keys' mask", "triangle and padding"])
def test_other_forms_of_padding(device, form):
    visible, options = FORMS[form]
    assert_sees(device, visible, **options)


TOGETHER = torch.arange(8)[:, None] // 3 == torch.arange(8) // 3
SCATTERED = draw(3, 2, 8, 8, device="cpu") > 0.3
ARBITRARY = {"attn_mask_type": "arbitrary"}
MATRICES = {
    "documents": (TOGETHER & CAUSAL, {"attention_mask": ~TOGETHER[None, None]}),
    "triangle": (CAUSAL, UNMASKED | {"attention_mask": ~CAUSAL[None, None]}),
    "each head": (~SCATTERED, ARBITRARY | {"attention_mask": SCATTERED}),
    "two dimensions": (TOGETHER, ARBITRARY | {"attention_mask": ~TOGETHER}),
    "keys alone": (among(NONE, LEFT), ARBITRARY | {"attention_mask": as_mask(LEFT)}),
    "queries alone": (among(LEFT, NONE) & CAUSAL, {"attention_mask": as_mask(LEFT).mT}),
    "window": (
        ~SCATTERED[:1] & (LAG <= 2) & (LAG >= -1),
        ARBITRARY | {"attention_mask": SCATTERED[:1], "window_size": (2, 1)},
    ),
    "cu_seqlens": (
        ~SCATTERED & among(RIGHT) & CAUSAL,
        {"attention_mask": SCATTERED, "cu_seqlens_q": OFFSETS, "spoilt": RIGHT},
    ),
    "padding full of NaN": (
        ~SCATTERED & among(LEFT),
        ARBITRARY | {"attention_mask": SCATTERED | ~among(LEFT), "spoilt": LEFT},
    ),
}


@few_on_gpu("form", list(MATRICES), ["window", "cu_seqlens", "padding full of NaN"])
def test_a_matrix_may_hide_any_pair(device, form):
    visible, options = MATRICES[form]
    assert_sees(device, visible, **options)


def test_a_layer_takes_a_matrix(device):
    layer, x = build_layer(device), draw(3, 8, 48, device=device, dtype=torch.float32)
    visible, padding = TOGETHER & among(LEFT), LEFT.to(device)
    plain = replace_attention(layer, lambda *qkv: attend_plainly(*qkv, visible))

    def masked(x):
        spoilt = x.masked_fill(padding[..., None], torch.nan)
        return layer(spoilt, ~visible, self_attn_mask_type="arbitrary")

    assert_agree(
        differentiate(masked, [x], layer.parameters(), padding),
        differentiate(lambda x: plain(x) * ~padding[..., None], [x], plain.parameters()),
        1e-4,
    )


@pytest.mark.parametrize(
    ("mask_type", "queries", "is_padding"),
    [("padding", 2, True), ("causal_bottom_right", 1, True), ("causal_bottom_right", 2, False)],
)
def test_a_list_of_keys_stays_padding_if_it_can(mask_type, queries, is_padding):
    """cuDNN takes padding, and no matrix."""
    options = {"attn_mask_type": mask_type, "attention_mask": as_mask(RIGHT)}
    (y, *_), _ = call("cpu", (3, queries, 8), **options)
    assert ("captures" not in y.grad_fn.step[1].plan.program.ir) == is_padding
    visible = OPEN if mask_type == "padding" else CAUSAL
    assert_sees("cpu", visible[-queries:] & ~as_mask(RIGHT), (3, queries, 8), **options)


def test_a_mask_of_cached_keys():
    mask = as_mask(LEFT[:2])
    options = {"attn_mask_type": "causal_bottom_right", "attention_mask": mask}
    assert_sees("cpu", CAUSAL[6:] & ~mask, (2, 2, 8), **options)


WINDOWS = [
    ("no_mask", (-1, 0), None, OPEN[:5]),
    ("no_mask", (2, 0), None, (CAUSAL & (LAG <= 2))[3:]),
    ("no_mask", (2, 1), False, ((LAG >= -1) & (LAG <= 2))[:5]),
    ("causal", (2, 3), True, (CAUSAL & (LAG <= 2))[:5]),
    ("causal_bottom_right", (2, -1), False, (CAUSAL & (LAG <= 2))[3:]),
]


@pytest.mark.filterwarnings("ignore:.*the mask type")
@pytest.mark.parametrize(("mask_type", "window", "bottom_right", "visible"), WINDOWS)
def test_windows_follow_the_mask_type(mask_type, window, bottom_right, visible):
    options = {"window_size": window, "bottom_right_diagonal": bottom_right}
    assert_sees("cpu", visible, (3, 5, 8), attn_mask_type=mask_type, **options)


def test_a_module_keeps_its_diagonal():
    query, key = (draw(length, 1, 2, 8, device="cpu", seed=length) for length in (5, 8))
    options = {"attn_mask_type": "no_mask", "window_size": (2, 1)}
    usual = te.DotProductAttention(2, 8, **options)
    chosen = te.DotProductAttention(2, 8, bottom_right_diagonal=False, **options)
    assert_identical(chosen(query, key, key), usual(query, key, key, bottom_right_diagonal=False))
    assert_identical(chosen(query, key, key, bottom_right_diagonal=True), usual(query, key, key))


@pytest.mark.filterwarnings("ignore:.*the mask type")
def test_a_call_without_a_mask_drops_the_causal_window_of_the_module():
    x = draw(8, 2, 16, device="cpu")
    layer = te.TransformerLayer(16, 16, 2, window_size=(-1, 0), device="cpu").eval()
    results = layer(x, self_attn_mask_type="no_mask"), layer(x)
    layer.window_size = None
    assert_identical(results, (layer(x, self_attn_mask_type="no_mask"), layer(x)))
    assert not torch.equal(*results)


REFUSED = {
    "lengths that the input has": {"cu_seqlens_q": torch.tensor([0, 3, 12, 20])},
    "vector of int32": {"cu_seqlens_kv": OFFSETS.float()},
    "same number of tokens": {"cu_seqlens_q": OFFSETS, "attention_mask": as_mask(NONE)},
    "must be boolean": {"attention_mask": as_mask(LEFT).long()},
    "four dimensions": {"attention_mask": LEFT},
    "broadcast to": {"attention_mask": as_mask(LEFT[:2])},
    "needs attention_mask": {"attn_mask_type": "padding"},
    "-1 for no limit": {"window_size": (-2, 0)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call("cpu", **REFUSED[message])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["triangle and cu_seqlens", "triangle and padding", "keys' mask"])
def test_the_host_does_not_wait_for_a_mask(form):
    options = {name: move(value, "cuda") for name, value in FORMS[form][1].items()}
    attention, x = (
        te.DotProductAttention(2, 64, qkv_format="bshd"),
        draw(3, 8, 2, 64, device="cuda"),
    )
    expected, packed = attention(x, x, x, **options), torch.arange(0, 25, 4, device="cuda")
    attention(x, x, x, cu_seqlens_q=packed)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = attention(x, x, x, **options)
        attention(x, x, x, cu_seqlens_q=packed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(y, expected)


LAYER_CASES = [("delayed", "mask"), ("current", "cu_seqlens"), ("bf16", "mask")]


@few_on_gpu(("name", "given"), LAYER_CASES, LAYER_CASES[:2])
def test_what_padding_holds_changes_nothing_in_a_layer(device, name, given):
    padding = (LEFT if given == "mask" else RIGHT).to(device)
    options = {"attention_mask": as_mask(padding)}
    if given == "cu_seqlens":
        options = {"cu_seqlens_q": OFFSETS.to(device)}
    first = te.TransformerLayer(64, 64, 1, device=device, params_dtype=torch.bfloat16)
    results = []
    for layer, filling in ((copy.deepcopy(randomize(first).eval()), 1.0), (first, torch.nan)):
        x, gradient = (
            draw(8, 3, 64, device=device, seed=seed).masked_fill(padding.T[..., None], filling)
            for seed in (1, 2)
        )
        with autocast(name):
            y = layer(x.requires_grad_(), **options)
        y.backward(gradient)
        results.append([y, x.grad, *(p.grad for p in layer.parameters()), layer.fp8_amax_history])
    assert_identical(*results)
    assert (y.abs().sum(2) == 0).equal(padding.T)


def test_torch_compile_takes_masks():
    torch.compiler.reset()
    layer, x = te.TransformerLayer(16, 16, 2, device="cpu").eval(), draw(8, 3, 16, device="cpu")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for form in ("triangle and cu_seqlens", "triangle and padding", "one mask for the batch"):
        assert_identical(compiled(x, **FORMS[form][1]), layer(x, **FORMS[form][1]))
