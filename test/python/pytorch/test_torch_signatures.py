"""Options by position, and the options of attention that its other tests do not take."""

import pytest
import torch

import te_mlir.pytorch as te
from te_mlir.pytorch.attention import rope
from torch_support import assert_identical, draw, error


def test_options_go_by_position():
    linear = te.Linear(8, 16, False, False, None, 1, None, None, torch.nn.init.ones_, False)
    assert linear.bias is None
    assert linear.weight.all()
    norm = te.RMSNorm(8, 1e-3, False, torch.float16, True)
    assert (norm.weight.dtype, norm.zero_centered_gamma) == (torch.float16, True)
    layer = te.TransformerLayer(16, 32, 4, 2, 1e-3, 0.0, 0.0)
    assert layer.self_attention.layernorm_qkv.key_weight.shape == (8, 16)
    assert layer.layernorm_mlp.eps == 1e-3
    x = draw(5, 2, 16, device=layer.layernorm_mlp.fc1_weight.device, dtype=torch.float32)
    by_name = layer(x, self_attn_mask_type="no_mask", window_size=(1, 1))
    assert_identical(layer(x, None, "no_mask", (1, 1)), by_name)
    assert not torch.equal(layer(x), by_name)
    with pytest.raises(TypeError, match="multiple values"):
        te.Linear(8, 8, True, sequence_parallel=True)
    with pytest.raises(TypeError, match="1 positional arguments too many"):
        te.LayerNorm(8, 1e-5, False, None, False, None, None)


def draw_heads(device):
    return draw(2, 6, 3, 2, 64, device=device)


def test_soft_caps_come_before_a_bias(device):
    qkv, bias = draw_heads(device).requires_grad_(), draw(1, 2, 6, 6, device=device, seed=2)
    attention = te.DotProductAttention(2, 64, None, 0.0, "bshd", "no_mask", softcap=0.5)
    options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    for cap, given in ((0.5, {}), (2.0, {"softcap": 2.0})):
        y = attention(qkv_layer=qkv, **options, **given)
        query, key, value = qkv.float().transpose(1, 3).unbind(2)
        scores = cap * torch.tanh(query @ key.mT / 8 / cap) + bias
        expected = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
        gradients = (
            torch.autograd.grad(each, qkv, y.detach().to(each))[0] for each in (y, expected)
        )
        assert error(y, expected) < 1e-2
        assert error(*gradients) < 2e-2


def test_stacked_heads_and_a_mask_of_two_dimensions():
    qkv, attention = draw_heads("cpu"), te.DotProductAttention(2, 64, qkv_format="bshd")
    expected = attention(*qkv.unbind(2))
    assert_identical(attention(qkv[:, :, 0], kv_layer=qkv[:, :, 1:]), expected)
    assert_identical(attention(qkv_layer=qkv.transpose(2, 3), qkv_interleave_dim=-2), expected)
    later = torch.ones(6, 6, dtype=torch.bool).triu(1)
    masked = attention(*qkv.unbind(2), later, attn_mask_type="no_mask", score_mod=None)
    assert error(masked, expected) < 1e-3
    with pytest.raises(ValueError, match="or qkv_layer"):
        attention(qkv[:, :, 0], qkv_layer=qkv)
    with pytest.raises(NotImplementedError, match="score_mod"):
        attention(qkv_layer=qkv, score_mod=print)


def build_layer(device, **options):
    torch.manual_seed(0)
    return te.TransformerLayer(32, 32, 2, None, 1e-5, 0.0, 0.0, device=device, **options)


def test_a_layer_has_its_soft_cap_with_or_without_its_parts():
    x, layer = 9 * draw(5, 2, 32, device="cpu").float(), build_layer("cpu", softcap=1e-3)
    whole = layer(x)
    assert not torch.equal(whole, layer(x, softcap=0.0))
    layer.self_attention.register_forward_hook(lambda *_: None)
    assert error(layer(x) - x, whole - x) < 1e-4


def test_every_path_may_be_dropped():
    x = draw(5, 2, 32, device="cpu").float().requires_grad_()
    y = build_layer("cpu", drop_path_rate=1.0)(x)
    y.backward(x.detach())
    assert_identical((y, x.grad), (x, x))


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_a_layer_takes_any_table_of_angles(device, layout):
    layer = build_layer(device, attn_input_format=layout, init_method=torch.nn.init.normal_)
    table = draw(4, 1, 1, 8, device=device, seed=3, dtype=torch.float32).requires_grad_()
    x = draw(*{"sbhd": (4, 2), "thd": (12,)}[layout], 32, device=device, dtype=torch.float32)
    sums = torch.tensor([0, 3, 7], dtype=torch.int32, device=device) if layout == "thd" else None

    def rotate(_, given):
        turned = (rope.apply_rotary_pos_emb(t, table, layout, cu_seqlens=sums) for t in given[:2])
        return *turned, *given[2:]

    frozen, trained = (layer(x, rotary_pos_emb=t, cu_seqlens_q=sums) for t in (table.data, table))
    layer.self_attention.core_attention.register_forward_pre_hook(rotate)
    expected = layer(x, cu_seqlens_q=sums)
    assert_identical((frozen, trained), (expected, expected))
    assert error(*(torch.autograd.grad(y, table, x)[0] for y in (trained, expected))) < 1e-4


def test_joined_heads_are_rotated(device):
    qkv = draw(5, 2, 3, 4 * 16, device=device)
    first, second = draw(2, 5, 1, 1, 16, device=device, seed=2, dtype=torch.float32)
    query, key, value = rope.apply_fused_qkv_rotary_pos_emb(qkv, first, second, [32, 16, 16])
    assert_identical(query, rope.apply_rotary_pos_emb(qkv[..., :32].reshape(5, 2, 6, 16), first))
    assert_identical(key, rope.apply_rotary_pos_emb(qkv[..., 32:48], second))
    assert_identical(value, qkv[..., 48:])


def test_the_gradient_of_a_rotation_is_rounded_once(device):
    t, seed = (draw(5, 2, 3, 16, device=device, seed=at) for at in (1, 2))
    table = draw(5, 1, 1, 16, device=device, seed=3, dtype=torch.float32)
    narrow, wide = (
        torch.autograd.grad(rope.apply_rotary_pos_emb(x, table), x, seed.to(x))[0]
        for x in (t.requires_grad_(), t.float())
    )
    assert_identical(narrow, wide.bfloat16())
