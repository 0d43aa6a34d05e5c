"""The recipes' rarer options, against a linear layer that is quantized by hand."""

import pytest
import torch

import te_mlir.pytorch as te
from te_mlir.common import recipe
from torch_support import draw, error, few_on_gpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SIZE = 256


def cast(rows=SIZE, columns=SIZE, to=E4M3, power_of_two=False, epsilon=0.0):
    """Encodes and decodes a matrix in blocks, for a product that sums along its rows."""

    def apply(x):
        blocks = x.float().reshape(-1, rows, SIZE // columns, columns)
        scale = torch.finfo(to).max / blocks.abs().amax((1, 3), keepdim=True).clamp(min=epsilon)
        scale = scale.log2().floor().exp2() if power_of_two else scale
        return ((blocks * scale).to(to).double() / scale).reshape(x.shape)

    return apply


LINES, SQUARES = cast(1, 128), cast(128, 128)
MX_LINES, MX_SQUARES = (cast(rows, 32, power_of_two=True) for rows in (1, 32))
# Each recipe with its casts of the input, the weight and the gradient.
CASES = {
    "qparams": (
        recipe.Float8CurrentScaling(
            fp8_quant_fwd_weight=recipe.QParams(power_2_scale=True),
            fp8_quant_bwd_grad=recipe.QParams(amax_epsilon=1000.0),
        ),
        (cast(), cast(power_of_two=True), cast(to=E5M2, epsilon=1000.0)),
    ),
    "square inputs": (
        recipe.Float8BlockScaling(True, x_block_scaling_dim=2, w_block_scaling_dim=1),
        (SQUARES, LINES, LINES),
    ),
    "square gradients": (
        recipe.Float8BlockScaling(True, w_block_scaling_dim=1, grad_block_scaling_dim=2),
        (LINES, LINES, SQUARES),
    ),
    "mxfp8 squares": (
        recipe.MXFP8BlockScaling(margin=3, enable_2d_quantization=True),
        (MX_LINES, MX_SQUARES, MX_LINES),
    ),
    "high precision": (
        recipe.Float8CurrentScaling(backward_override="high_precision"),
        (cast(), cast(), None),
    ),
    "dequantized": (
        recipe.Float8BlockScaling(True, backward_override="dequantized"),
        (LINES, SQUARES, None),
    ),
}


def run_linear(scaling, x, weight, dy, **options):
    model = te.Linear(SIZE, SIZE, bias=False, params_dtype=x.dtype, device=x.device)
    model.load_state_dict({"weight": weight})
    x = x.clone().requires_grad_()
    with te.autocast(recipe=scaling):
        y = model(x, **options)
    y.backward(dy)
    return y, x.grad, model.weight.grad


def draw_operands(device):
    """Rows over a range so wide that even a scale that is a power of two shows in the codes."""
    spread = torch.exp2(-(torch.arange(SIZE, device=device) % 16)[:, None]).bfloat16()
    return [draw(SIZE, SIZE, device=device, seed=seed) * spread for seed in range(3)]


@pytest.mark.parametrize("case", CASES)
@few_on_gpu("first", [None, True], [None])
def test_matches_casts_by_hand(device, case, first):
    scaling, (cast_x, cast_w, cast_dy) = CASES[case]
    x, w, dy = draw_operands("cpu")
    seen_x, seen_w = cast_x(x), cast_w(w)
    if cast_dy:
        backward = cast_dy(dy) @ cast_w(w.T).T, cast_dy(dy.T) @ cast_x(x.T).T
    else:
        kept = (seen_x, seen_w) if scaling.backward_override == "dequantized" else (x, w)
        kept_x, kept_w = (each.bfloat16().double() for each in kept)
        backward = dy.double() @ kept_w, dy.double().T @ kept_x
    ours = run_linear(scaling, *draw_operands(device), is_first_microbatch=first)
    for actual, expected in zip(ours, (seen_x @ seen_w.T, *backward), strict=True):
        # Column by column, so that the weight's small rows count. BF16 alone errs by 2e-3.
        norms = expected.norm(dim=0).clamp(min=1e-30)
        assert error(actual.cpu() / norms, expected / norms) < 4e-3


def test_a_dequantized_backward_stores_one_copy_of_the_codes():
    scaling, (x, weight, dy) = CASES["dequantized"][0], draw_operands("cpu")
    with torch.no_grad(), te.quantized_model_init(recipe=scaling):
        model = te.Linear(SIZE, SIZE, bias=False, params_dtype=x.dtype, device="cpu")
    model.load_state_dict({"weight": weight})
    stored = [each.nbytes for key, each in model.state_dict().items() if "quantized" in key]
    assert SIZE * SIZE <= sum(stored) < 1.01 * SIZE * SIZE
    expected = run_linear(scaling, x, weight, dy)[1]
    model(x.requires_grad_()).backward(dy)
    assert torch.equal(x.grad, expected)


def test_accumulation_follows_mmparams():
    fast, split = recipe.MMParams(use_split_accumulator=False), recipe.MMParams()
    scaling = recipe.Float8CurrentScaling(fp8_gemm_fprop=split, fp8_gemm_wgrad=fast)
    with te.autocast(recipe=scaling):
        y = te.Linear(16, 16, device="cpu")(torch.ones(2, 16, requires_grad=True))
    lines = y.grad_fn.step[1].plan.program.ir.splitlines()
    gemms = [line for line in lines if "te.scaled_gemm" in line]
    assert len(gemms) == 3
    assert ["fast_accumulation" in line for line in gemms] == ["wgrad" in line for line in gemms]


def test_nvfp4_without_a_quantized_backward_needs_no_seed():
    operands = draw_operands("cpu")
    before = torch.get_rng_state()
    scaling = recipe.NVFP4BlockScaling(backward_override="high_precision")
    model = te.Linear(SIZE, SIZE, device="cpu", init_method=torch.nn.init.ones_)
    with te.autocast(recipe=scaling):
        model(operands[0].float()).backward(operands[2].float())
    assert error(model.weight.grad, operands[2].double().T @ operands[0].double()) < 1e-6
    assert torch.equal(torch.get_rng_state(), before)


def test_options_can_be_assigned():
    floor = recipe.QParams(amax_epsilon=0.5)
    ours = recipe.Float8CurrentScaling()
    ours.fp8_quant_fwd_inp = floor
    ours.use_power_2_scales = True
    for name, value in (("backward_override", "other"), ("margin", 1)):
        with pytest.raises((ValueError, TypeError), match=name):
            setattr(ours, name, value)
    expected = recipe.Float8CurrentScaling(True, fp8_quant_fwd_inp=floor)
    assert (ours, ours._attribute) == (expected, expected._attribute)
