"""Decoder layers and stochastic depth against plain PyTorch."""

import copy

import pytest
import torch
from torch.nn import functional

import te_mlir.pytorch as te
from test_torch_layer_parts import count_plans
from test_torch_multihead import TABLES, draw_inputs
from torch_attention import penalize
from torch_multihead import (
    GROUPS,
    HEADS,
    HIDDEN,
    compare,
    mark_padding,
    multihead,
    normalize,
    see_all,
    spread,
    under,
)
from torch_support import RECIPES, assert_identical, autocast, draw, error, step


def build(device="cpu", **options):
    torch.manual_seed(0)
    usual = {"hidden_dropout": 0, "attention_dropout": 0, "num_gqa_groups": GROUPS}
    usual |= {"layer_type": "decoder", "attn_input_format": "bshd", "activation": "relu"}
    return te.TransformerLayer(HIDDEN, 32, HEADS, device=device, **usual | options)


def feed_forward(weights, x):
    own = under(weights, "layernorm_mlp.")
    normed = normalize(x, own)
    inner = functional.linear(normed, own["fc1_weight"], own["fc1_bias"]).relu()
    return functional.linear(inner, own["fc2_weight"], own["fc2_bias"]), normed


def decode(weights, x, memory, visible=None, tables=None, biases=(0.0, 0.0), structure=""):
    """`visible` is that of cross-attention. `structure` names an option of the layer."""

    def add(x, branch, normed):
        return (normed if "residual" in structure else x) + branch

    causal = see_all(x.shape[1], x.shape[1]).tril()
    visible = see_all(x.shape[1], memory.shape[1]) if visible is None else visible
    attended = multihead(under(weights, "self_attention."), x, None, causal, tables, biases[0])
    x = x if "parallel" in structure else add(x, *attended)
    x = add(
        x, *multihead(under(weights, "inter_attention."), x, memory, visible, tables, biases[1])
    )
    x = add(x, *feed_forward(weights, x))
    if structure == "output_layernorm":
        return functional.layer_norm(x, [HIDDEN], *under(weights, "layernorm.").values())
    return x + attended[0] if "parallel" in structure else x


@pytest.mark.parametrize(
    "structure",
    ["apply_residual_connection_post_layernorm", "output_layernorm", "parallel_attention_mlp"],
)
def test_each_structure(device, structure):
    layer = spread(build(device, **{structure: True}))
    compare(
        layer,
        lambda x, memory: layer(x, encoder_output=memory, rotary_pos_emb=TABLES),
        lambda *given: decode(*given, tables=TABLES, structure=structure),
        draw_inputs(device),
    )


def test_padding_may_hold_nan_on_both_sides(device):
    layer = spread(build(device, fuse_qkv_params=True, qk_norm_type="RMSNorm"))
    own, other = mark_padding([5, 3], 5), mark_padding([4, 7], 7)
    inputs = [
        x.masked_fill(padding[..., None].to(device), torch.nan)
        for x, padding in zip(draw_inputs(device), (own, other), strict=True)
    ]
    mask = other[:, None, None]
    compare(
        layer,
        lambda x, memory: layer(
            x, own[:, None, None], encoder_output=memory, enc_dec_attn_mask=mask
        ),
        lambda *given: decode(*given, ~mask) * ~own[..., None],
        inputs,
    )


@pytest.mark.parametrize("in_call", [False, True])
@pytest.mark.parametrize(
    ("options", "shift", "right"),
    [
        ({"enc_dec_attn_mask_type": "causal_bottom_right"}, 2, 0),
        ({"enc_dec_window_size": (6, 1)}, 2, 1),
        ({"enc_dec_window_size": (6, 1), "enc_dec_bottom_right_diagonal": False}, 0, 1),
    ],
)
def test_the_masks_of_cross_attention_and_alibi(device, options, shift, right, in_call):
    layer, slopes = spread(build(device, **{} if in_call else options)), torch.linspace(0.1, 1, 4)
    call = {"core_attention_bias_type": "alibi", "alibi_slopes": slopes}
    lag = torch.arange(5)[:, None] - torch.arange(7)
    biases = penalize(slopes, lag[:, :5]), penalize(slopes, lag + shift)
    compare(
        layer,
        lambda x, memory: layer(x, encoder_output=memory, **call, **options if in_call else {}),
        lambda *given: decode(*given, see_all(5, 7).tril(shift + right), biases=biases),
        draw_inputs(device),
    )


def test_packed_sequences_with_gaps(device):
    layer = spread(build(device, attn_input_format="thd"))
    own, other = (slice(0, 3), slice(4, 9)), (slice(0, 6), slice(8, 10))
    sums = {"q": [0, 3, 8], "q_padded": [0, 4, 10], "kv": [0, 6, 8], "kv_padded": [0, 8, 14]}
    options = {f"cu_seqlens_{at}": torch.tensor(each, device=device) for at, each in sums.items()}
    inputs = [each.flatten(0, 1) for each in draw_inputs(device)]
    inputs[0][[3, 9]] = inputs[1][[6, 7, 10, 13]] = torch.nan

    def formula(weights, x, memory):
        y = torch.zeros_like(x)
        for rows, keys in zip(own, other, strict=True):
            y[rows] = decode(weights, x[None, rows], memory[None, keys], tables=TABLES)[0]
        return y

    def forward(x, memory):
        return layer(x, encoder_output=memory, rotary_pos_emb=TABLES, **options)

    compare(layer, forward, formula, inputs)


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_a_recipe_stays_near_the_formula(device, name):
    layer, inputs = spread(build(device)), draw_inputs(device)
    # A rounding that switches a ReLU would change the gradients by more than itself.
    layer.layernorm_mlp.fc1_bias.data += 8

    @autocast(name)
    def forward(x, memory):
        return layer(x, encoder_output=memory)

    compare(layer, forward, decode, inputs, quantized=True)
    assert error(forward(*inputs), layer(inputs[0], encoder_output=inputs[1])) > 1e-3


def test_filling_saving_compiling_and_checkpointing_under_a_recipe(device):
    torch.compiler.reset()
    with te.quantized_model_init(recipe=RECIPES["delayed"]):
        layer, loaded = (build(at, drop_path_rate=0.25) for at in (device, "meta"))
    x, memory = draw_inputs(device)
    torch.manual_seed(0)
    loaded.to_empty(device=device).reset_parameters()
    assert_identical(loaded.state_dict(), layer.state_dict())
    assert "quantized_inter_key_value_forward_data" in layer.state_dict()

    def run(model, forward=None):
        torch.manual_seed(1)
        return step(model, x, "delayed", forward, encoder_output=1000 * memory)

    # The inputs of the seven GEMMs, of which the fourth is encoder_output.
    scales = run(layer)["fp8_scale"][::3]
    assert (len(scales), scales.argmin()) == (7, 3)
    assert layer.inter_attention.key_value.fp8_scale[0] == scales[3]
    layer.zero_grad()
    loaded.load_state_dict(layer.state_dict())
    compiled = copy.deepcopy(layer)
    compiled.compile(fullgraph=True, backend="aot_eager")
    expected = run(layer)
    assert_identical(run(loaded, lambda x, **rest: te.checkpoint(loaded, x, **rest)), expected)
    assert_identical(run(compiled), expected)


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_drop_path_drops_each_branch_of_whole_sequences(device, layout):
    """The sequences are all the same, so each must be one of four results."""
    options = {"layer_type": "encoder", "attn_input_format": layout, "drop_path_rate": 0.25}
    layer, x = spread(build(device, **options)), draw(1, 2, HIDDEN, device="cpu").float()
    weights = {key: each.detach().cpu() for key, each in layer.named_parameters()}
    attended = multihead(under(weights, "self_attention."), x, None, see_all(2, 2).tril())[0]
    results = [
        hidden + factor * feed_forward(weights, hidden)[0]
        for hidden in (x, x + attended / 0.75)
        for factor in (0, 1 / 0.75)
    ]
    many = x.to(device).expand(128, -1, -1)
    if layout == "thd":
        y = layer(many.flatten(0, 1), cu_seqlens_q=torch.arange(0, 257, 2)).view(many.shape)
    else:
        y = layer(many) if layout == "bshd" else layer(many.transpose(0, 1)).transpose(0, 1)
    matches = (y.detach().cpu()[:, None] - torch.cat(results)).abs().amax((2, 3)) < 1e-3
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()
    shares = torch.tensor([1, 3, 3, 9]) / 16
    torch.testing.assert_close(matches.float().mean(0), shares, rtol=0, atol=0.15)


def test_drop_path_spares_cross_attention_and_evaluation(device):
    layer, inputs = spread(build(device, drop_path_rate=1 - 1e-6)), draw_inputs(device)
    weights = {key: each.detach().cpu() for key, each in layer.named_parameters()}
    x, memory = (each.cpu() for each in inputs)
    crossed = multihead(under(weights, "inter_attention."), x, memory, see_all(5, 7))[0]
    assert error(layer(inputs[0], encoder_output=inputs[1]), x + crossed) < 1e-5
    y = layer.eval()(inputs[0], encoder_output=inputs[1])
    assert error(y, decode(weights, x, memory)) < 1e-5
    assert count_plans(build(device, layer_type="encoder", drop_path_rate=0.5).eval()(y.data)) == 1


@torch.no_grad()
def test_a_decoder_generates_with_a_cache(device):
    layer, (x, memory) = spread(build(device, layer_number=1)), draw_inputs(device)
    hidden = (torch.arange(7, device=device) >= 4).expand(len(x), 1, 1, 7)
    cross = {"encoder_output": memory, "enc_dec_attn_mask": hidden}
    cache = te.InferenceParams(len(x), 5, GROUPS, HIDDEN // HEADS, x.dtype, device=device)
    pieces = []
    for piece in x.split([3, 1, 1], 1):
        cache.pre_step(dict.fromkeys(range(len(x)), piece.shape[1]))
        pieces.append(layer(piece, inference_params=cache, **cross))
    assert error(torch.cat(pieces, 1), layer(x, **cross)) < 1e-5


X = torch.zeros(2, 5, HIDDEN)
REFUSALS = {
    "needs encoder_output": lambda: build()(X),
    "with inference_params": lambda: build()(
        X, encoder_output=X, inference_params=object(), rotary_pos_emb=TABLES
    ),
    "encoder_output needs layer_type": lambda: build(layer_type="encoder")(X, encoder_output=X),
    "enc_dec_attn_mask needs": lambda: build(layer_type="encoder")(X, enc_dec_attn_mask=X > 0),
    "enc_dec_window_size needs": lambda: build(layer_type="encoder", enc_dec_window_size=(1, 1)),
    "the mask type is one of": lambda: build(enc_dec_attn_mask_type="other"),
    "drop_path_rate is 2": lambda: build(drop_path_rate=2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_their_cause(message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        REFUSALS[message]()
