"""linear_cross_entropy against PyTorch's cross_entropy."""

import pytest
import torch
from torch.nn import functional

import te_mlir.pytorch as te
from te_mlir.common._plans import choose_bound
from torch_support import RECIPES, assert_identical, draw, error

CLASSES = 101


def draw_operands(device, dtype=torch.bfloat16, tokens=(3, 200)):
    x = draw(*tokens, 32, device=device, dtype=dtype).requires_grad_()
    weight = (0.3 * draw(CLASSES, 32, device=device, dtype=dtype, seed=2)).requires_grad_()
    target = torch.randint(CLASSES, tokens, generator=torch.Generator().manual_seed(0))
    target.view(-1)[::7] = -100
    return x, weight, target.to(device)


def compute_plainly(x, weight, target, **options):
    logits = x.double() @ weight.double().T
    return functional.cross_entropy(logits.view(-1, CLASSES), target.view(-1), **options)


def differentiate(function, x, weight, target, factor=3.0, **options):
    loss = function(x, weight, target, **options)
    return loss.detach(), *torch.autograd.grad(loss * factor, (x, weight))


def get_error(ours, expected):
    return max(error(*pair) for pair in zip(ours, expected, strict=True))


@pytest.mark.parametrize(
    ("chunk", "options"),
    [(4096, {}), (256, {"reduction": "sum", "label_smoothing": 0.1})],
    ids=["whole", "chunks"],
)
def test_it_follows_pytorch(device, chunk, options):
    operands = draw_operands(device)
    ours = differentiate(te.linear_cross_entropy, *operands, chunk_tokens=chunk, **options)
    assert [each.dtype for each in ours] == [torch.float32, torch.bfloat16, torch.bfloat16]
    assert get_error(ours, differentiate(compute_plainly, *operands, **options)) < 8e-3


def test_capping_z_loss_and_another_ignored_index():
    def compute(x, weight, target):
        logits = 2 * torch.tanh(x[target != 5] @ weight.T / 2)
        z_loss = 0.1 * logits.logsumexp(1).square().mean()
        return functional.cross_entropy(logits, target[target != 5]) + z_loss

    x, weight, target = draw_operands("cpu", torch.float32)
    operands, options = (x, weight, target.clamp(min=0)), {"softcap": 2, "z_loss": 0.1}
    ours = differentiate(te.linear_cross_entropy, *operands, ignore_index=5, **options)
    assert get_error(ours, differentiate(compute, *operands)) < 1e-5


def test_fp16_keeps_small_probabilities_for_a_loss_scale():
    x, weight, target = draw_operands("cpu", torch.float32)
    with torch.no_grad():
        # This class is nobody's target, and has a probability of about 1e-7.
        x[..., 0], weight[:, 0], weight[0], target[target == 0] = 1, 0, 0, 1
        weight[0, 0] = -10
    with torch.autocast("cpu", torch.float16):
        ours = differentiate(te.linear_cross_entropy, x, weight, target, 2.0**14)
    expected = differentiate(compute_plainly, x, weight, target, 2.0**14)
    assert get_error((*ours, ours[2][0]), (*expected, expected[2][0])) < 2e-3


def test_only_its_own_recipe_quantizes_it():
    operands = draw_operands("cpu")
    plain = differentiate(te.linear_cross_entropy, *operands)
    with te.autocast(recipe=RECIPES["current"]):
        assert_identical(differentiate(te.linear_cross_entropy, *operands), plain)
    quantized = differentiate(te.linear_cross_entropy, *operands, recipe=RECIPES["current"])
    assert 0.02 < get_error(quantized, plain) < 0.1


@pytest.mark.parametrize("chunk", [4096, 256])
def test_without_some_gradients(chunk):
    x, weight, target = draw_operands("cpu")
    loss, of_x, _ = differentiate(te.linear_cross_entropy, x, weight, target, chunk_tokens=chunk)
    (3 * te.linear_cross_entropy(x, weight.detach(), target, chunk_tokens=chunk)).backward()
    assert_identical(x.grad, of_x)
    with torch.no_grad():
        assert_identical(te.linear_cross_entropy(x, weight, target, chunk_tokens=chunk), loss)


def test_it_is_traced_whole():
    compiled = torch.compile(te.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    for tokens in ((3, 200), (2, 100)):
        operands = draw_operands("cpu", tokens=tokens)
        options = {"chunk_tokens": 256, "z_loss": 0.01, "recipe": RECIPES["current"]}
        expected = differentiate(te.linear_cross_entropy, *operands, **options)
        assert_identical(differentiate(compiled, *operands, **options), expected)


@pytest.mark.parametrize("bad", [CLASSES, -1, 2**32 + 1, 2**32 - 100])
def test_a_bad_target_gives_nan(bad):
    x, weight, target = draw_operands("cpu")
    target[1, 1] = bad
    assert te.linear_cross_entropy(x, weight, target).isnan()


def test_no_target_counts():
    for tokens in ((3, 200), (0,)):
        x, weight, target = draw_operands("cpu", tokens=tokens)
        results = differentiate(te.linear_cross_entropy, x, weight, torch.full_like(target, -100))
        assert not any(each.any() for each in results)


def test_chunks_are_padded_by_an_eighth_at_most():
    assert all(1 <= choose_bound("labels", n) / n <= 1.125 for n in range(4097, 200000, 97))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reduction": "none"}, "reduction is one of"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"softcap": 0}, "softcap is 0"),
        ({"z_loss": float("nan")}, "z_loss is nan"),
        ({"chunk_tokens": 0}, "chunk_tokens is 0"),
        ({"ignore_index": 2**40}, "ignore_index is"),
        ({"recipe": RECIPES["delayed"]}, "recipe is a DelayedScaling"),
        ({"weight": torch.ones(32, CLASSES)}, r"must be \[classes, features\]"),
        ({"target": torch.ones(200, 3).long()}, r"must be \[3, 200\]"),
        ({"target": torch.ones(3, 200)}, "must hold classes"),
    ],
)
def test_refusals(changes, message):
    operands = dict(zip(("input", "weight", "target"), draw_operands("cpu"), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        te.linear_cross_entropy(**operands | changes)
