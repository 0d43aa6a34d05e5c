"""Attention with biases and sinks in plain PyTorch, and a layer that is made to use it."""

import copy

import torch

import te_mlir.pytorch as te
from torch_support import draw, error

# Of six heads: those of four, and then every other one of eight.
SLOPES = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])


def attend(q, k, v, visible, bias=0.0, offset=None, scale=None):
    """On [batch, length, heads, size]. An `offset` is the score of one more key, of no value."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhc,bkhc->bhqk", q, k) * (scale or q.shape[3] ** -0.5) + bias
    visible = visible.to(q.device)
    sees = visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(~sees, 0)
    if offset is not None:
        scores = torch.cat([scores, offset[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., : k.shape[1]] * sees
    return torch.einsum("bhqk,bkhc->bqhc", weights, v).flatten(2)


def penalize(slopes, lag):
    """ALiBi's bias, for slopes of [heads] or [batch, heads]."""
    return -slopes[..., None, None].to(lag.device) * lag.abs()


def draw_operands(device, batch, queries, keys, heads=6, kv_heads=2, size=64):
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [draw(batch, *shape, size, device=device, seed=n) for n, shape in enumerate(shapes)]


def differentiate(function, leaves, parameters=(), padding=None):
    """The result and its gradients. The gradient that comes in is NaN at `padding`."""
    leaves = [each.detach().requires_grad_() for each in leaves]
    y = function(*leaves)
    gradient = draw(*y.shape, device=y.device, seed=9).to(y.dtype)
    if padding is not None:
        gradient = gradient.masked_fill(padding.to(y.device)[..., None], torch.nan)
    return [y, *torch.autograd.grad(y, [*leaves, *parameters], gradient)]


def widen(tensors):
    return [each.detach().cpu().double() for each in tensors]


def assert_agree(ours, expected, tolerance=1.5e-2):
    for index, (actual, wanted) in enumerate(zip(ours, expected, strict=True)):
        assert actual.shape == wanted.shape, index
        assert error(actual, wanted) < tolerance, index


def build_layer(device, **options):
    """In FP32, with six heads of 8. It has no biases, since that of the keys has no gradient."""
    options = {"attn_input_format": "bshd", "num_gqa_groups": 2, "bias": False} | options
    layer = te.TransformerLayer(48, 32, 6, device=device, **options).eval()
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters()):
            parameter.add_(0.2 * draw(*parameter.shape, device=device, seed=10 + seed))
    return layer


def replace_attention(layer, formula):
    """A copy, whose attention is `formula(q, k, v)`."""
    layer = copy.deepcopy(layer)
    layer.self_attention.core_attention.forward = lambda q, k, v, *_, **__: formula(q, k, v)
    return layer
