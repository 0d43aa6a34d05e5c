"""Hyper-connections against their formulas in FP64."""

import pytest
import torch

from te_mlir.pytorch.triton import mhc
from torch_support import draw, error

CHANNELS = 21
SHAPES = {
    **{"x": (3, 2, CHANNELS, 4), "phi": (24, 4 * CHANNELS), "alpha": (3,), "beta": (1, 24)},
    **{"norm_weight": (4 * CHANNELS,), "bias": (CHANNELS,)},
}


def balance(logits, iterations=20):
    for _ in range(iterations):
        logits = logits.log_softmax(-1).log_softmax(-2)
    return logits.exp()


def by_formulas(x, phi, alpha, beta, norm_weight, bias):
    normed = torch.rms_norm(x.flatten(2), norm_weight.shape, norm_weight, 2.0**-23)
    factors = alpha.repeat_interleave(torch.tensor([4, 4, 16], device=x.device))
    before, after, logits = (normed @ phi.T * factors + beta).split([4, 4, 16], -1)
    branch = (x * before.sigmoid()[..., None, :]).sum(-1).tanh() + bias
    mix = balance(logits.unflatten(-1, (4, 4)))
    return branch[..., None] * 2 * after.sigmoid()[..., None, :] + x @ mix


def by_plans(x, phi, alpha, beta, norm_weight, bias):
    merged, after, mix = mhc.mhc_generate_mix_and_aggregate(x, phi, alpha, beta, norm_weight)
    return mhc.mhc_fused_expand_combine(merged.tanh(), bias, after, x, mix, 4)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_a_whole_connection(device, dtype, limit):
    given = [
        draw(*shape, device=device, seed=seed, dtype=torch.float32 if seed else dtype)
        for seed, shape in enumerate(SHAPES.values())
    ]
    given[1] /= 10
    wide = [each.double().requires_grad_() for each in given]
    y, expected = by_plans(*[each.requires_grad_() for each in given]), by_formulas(*wide)
    assert y.dtype == dtype
    assert error(y, expected) < limit
    seed = draw(*y.shape, device=device, seed=9)
    ours, theirs = (
        torch.autograd.grad(a, b, seed.to(a)) for a, b in ((y, given), (expected, wide))
    )
    for name, gradient, wanted in zip(SHAPES, ours, theirs, strict=True):
        assert error(gradient, wanted) < limit, name


def test_logits_whose_powers_leave_the_range(device):
    logits = 200 * draw(9, 1, 4, 4, device=device, dtype=torch.float32)
    assert error(mhc.mhc_fused_sinkhorn(logits, iters=3), balance(logits.double(), 3)) < 1e-4


def test_refusals():
    x = torch.zeros(3, 2, 8, 4)
    with pytest.raises(ValueError, match="n is one of 4"):
        mhc.mhc_fused_aggregate(x[..., :2], x[:, :, 0, :2], 2)
    with pytest.raises(ValueError, match=r"H_pre is \[2, 3, 4\]"):
        mhc.mhc_fused_aggregate(x, torch.zeros(2, 3, 4), 4)
