"""The quantizer classes, against PyTorch's own conversions."""

import pytest
import torch

import te_mlir.pytorch as te
from torch_support import assert_identical, draw, error, few_on_gpu

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2


def round_blocks(x, block, choose_scale, codes=torch.float8_e4m3fn):
    tiles = x.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    amaxes, largest = tiles.abs().amax((1, 3), keepdim=True), torch.finfo(codes).max
    scale = choose_scale(torch.full_like(amaxes, largest) / amaxes)
    rounded = (tiles * scale).clamp(-largest, largest).to(codes).float() * scale.reciprocal()
    return rounded.view(x.shape).to(x.dtype)


def round_down(scale):
    return (scale.view(torch.int32) & 0x7F800000).view(torch.float32)


def blocks(rowwise, dim):
    return te.Float8BlockQuantizer(E4M3, rowwise=rowwise, columnwise=True, block_scaling_dim=dim)


CASES = {
    "current": (te.Float8CurrentScalingQuantizer(E4M3), te.Float8Tensor, (128, 256), lambda x: x),
    "current, powers of two": (
        te.Float8CurrentScalingQuantizer(E5M2, force_pow_2_scales=True),
        *(te.Float8Tensor, (128, 256), round_down, torch.float8_e5m2),
    ),
    "rows": (blocks(True, 1), te.Float8BlockwiseQTensor, (1, 128), round_down),
    "columns": (blocks(False, 1), te.Float8BlockwiseQTensor, (128, 1), round_down),
    "squares": (blocks(True, 2), te.Float8BlockwiseQTensor, (128, 128), round_down),
    "mxfp8": (te.MXFP8Quantizer(E4M3), te.MXFP8Tensor, (1, 32), round_down),
}


@few_on_gpu("name", [*CASES], ["current", "rows"])
def test_a_quantizer_rounds_by_its_blocks(device, name):
    quantizer, kind, *rule = CASES[name]
    # Wide enough that a wrong block would flush elements to zero.
    x = (
        draw(128, 256, device=device) * (5 * draw(128, 256, device=device, seed=2)).exp()
    ).requires_grad_()
    y = quantizer(x)
    assert type(y) is kind
    assert_identical(y.dequantize(), round_blocks(x, *rule))
    y.backward(x.detach())
    assert_identical(x.grad, x)


def test_delayed_scaling_uses_the_callers_scale_and_amax():
    scale, amax, x = torch.tensor([200.0]), torch.tensor([0.5]), draw(2, 3, 40, device="cpu")
    codes, inverse = te.Float8Quantizer(scale, amax, E4M3)(x).get_codes()
    assert_identical(codes.float(), (200 * x.float()).clamp(-448, 448).to(codes.dtype).float())
    assert_identical([inverse, amax[0]], [1 / scale[0], x.abs().max().float()])


@pytest.mark.parametrize(
    "options", [{}, {"with_2d_quantization": True}, {"stochastic_rounding": True}]
)
def test_four_bits(options):
    x, quantizer = draw(64, 64, device="cpu"), te.NVFP4Quantizer(**options)
    first, second = (quantizer(x).dequantize() for _ in range(2))
    assert 0.05 < error(first, x) < 0.2
    assert len(first[0, :16].abs().unique()) <= 8
    assert torch.equal(first, second) != quantizer.stochastic_rounding


def test_a_tensor_is_quantized_again_in_place():
    quantizer, x = te.MXFP8Quantizer(E4M3), draw(8, 64, device="cpu")
    y = quantizer.make_empty((8, 64), dtype=torch.bfloat16, device="cpu")
    row = y[3]
    assert not y.any()
    assert y.quantize_(x) is y
    assert_identical(row.dequantize(), quantizer(x).dequantize()[3])
    kept, rest = te.prepare_for_saving(y, None)
    assert te.restore_from_saved(rest, [*kept, x])[0] is y
    with pytest.raises(ValueError, match="a whole MXFP8Tensor"):
        quantizer.update_quantized(x[3], row)
    with pytest.raises(ValueError, match="dtype is one of"):
        te.MXFP8Quantizer(te.DType.kFloat32)(x)


def test_the_methods_of_a_storage():
    y, other = te.MXFP8Quantizer(E4M3)(draw(8, 64, device="cpu")), torch.ones(1)
    before = y.dequantize()
    saved, kept = y.prepare_for_saving()
    assert kept.restore_from_saved([*saved, other]) == [other]
    y.update_usage(rowwise_usage=False, columnwise_usage=True)
    assert torch.equal(kept.dequantize(), before)
    with pytest.raises(ValueError, match="needs rowwise_usage"):
        y.update_usage(False, False)


def test_a_copy_into_a_result_is_quantized():
    quantizer = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3)
    values = draw(4, 32, device="cpu")
    result = quantizer.make_empty((4, 32), dtype=values.dtype, device="cpu")
    assert result.copy_(values) is result
    assert torch.equal(result.get_codes()[0].float(), quantizer(values).get_codes()[0].float())
    assert not torch.equal(result, values)


def test_a_tensor_without_dimensions():
    result = te.MXFP8Quantizer(te.DType.kFloat8E4M3)(torch.tensor(1.1))
    assert (result.shape, result.dequantize().item()) == ((), 1.125)


def test_square_blocks_of_mxfp8():
    # The small value is flushed only if it shares the scale of the row above it.
    x = torch.tensor([[2.0**20], [1]])
    for is_square, expected in (False, 1), (True, 0):
        quantizer = te.MXFP8Quantizer(te.DType.kFloat8E4M3, with_2d_quantization=is_square)
        assert quantizer(x).dequantize()[1] == expected
