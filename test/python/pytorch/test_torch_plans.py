"""The programs that the modules build, as generated kernels on the simulator.

CPU tensors run on the interpreter, so this is what takes those programs through the whole compiler.
"""

import pytest
import torch

import te_mlir.pytorch as te
from te_mlir.pytorch.execution import _call
from test_torch_convert import build_pair
from test_torch_recipes import CASES as RARE_RECIPES
from torch_support import autocast, build, draw


def run_layer():
    """With the sequence first, interleaved heads, padding, dropout and mixed precision."""
    options = {"self_attn_mask_type": "padding_causal", "fuse_qkv_params": True, "device": "cpu"}
    # cuDNN draws a mask of its own for the attention's dropout.
    layer = te.TransformerLayer(32, 32, 4, num_gqa_groups=2, attention_dropout=0, **options)
    mask, angles = torch.zeros(2, 1, 1, 5, dtype=torch.bool), te.RotaryPositionEmbedding(8)(5)
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(5, 2, 32, requires_grad=True), mask, rotary_pos_emb=angles)


def run_attention(**options):
    """With a sink and a mask over pairs."""
    attention = te.DotProductAttention(2, 64, softmax_type="learnable", device="cpu")
    x = draw(5, 2, 2, 64, device="cpu").requires_grad_()
    attention(x, x, x, torch.zeros(1, 1, 5, 5, dtype=torch.bool), **options)


def run_microbatch(name):
    model = build("Linear", "cpu", fuse_wgrad_accumulation=True)
    with autocast(name):
        model(draw(4, 64, device="cpu").requires_grad_(), is_first_microbatch=True)


def run_quantized_results(name):
    with autocast(name):
        x = draw(4, 64, device="cpu").requires_grad_()
        build("Linear", "cpu")(x, fp8_output=True, fp8_grad=True)


def run_converted():
    model, _ = build_pair("qwen3", "cpu")
    with torch.autocast("cpu", torch.bfloat16), autocast("delayed"):
        model.model(torch.ones(1, 4, dtype=torch.int64))


def run_experts():
    model = te.GroupedLinear(3, 64, 48, params_dtype=torch.bfloat16, device="cpu")
    with autocast("delayed"):
        model(draw(4, 64, device="cpu").requires_grad_(), [1, 0, 3], is_first_microbatch=True)


def run_rare_recipe(case):
    with te.autocast(recipe=RARE_RECIPES[case][0]):
        build("LayerNormMLP", "cpu")(draw(4, 64, device="cpu").requires_grad_())


CASES = {
    "layer": run_layer,
    "alibi": lambda: run_attention(core_attention_bias_type="alibi"),
    "bias": lambda: run_attention(
        core_attention_bias_type="pre_scale_bias",
        core_attention_bias=torch.zeros(1, 2, 5, 5, requires_grad=True),
    ),
    "microbatch-delayed": lambda: run_microbatch("delayed"),
    "microbatch-block": lambda: run_microbatch("block"),
    "square-inputs": lambda: run_rare_recipe("square inputs"),
    "mxfp8-squares": lambda: run_rare_recipe("mxfp8 squares"),
    "dequantized": lambda: run_rare_recipe("dequantized"),
    "block-results": lambda: run_quantized_results("block"),
    "experts": run_experts,
    "converted": run_converted,
}


# The other files run the modules on the GPU.
@pytest.mark.slow
@pytest.mark.parametrize("kernel_backend", ["host"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_the_interpreter(case, kernel_backend, monkeypatch):
    programs, create = [], _call._Plan

    def record(key):
        plan = create(key)
        programs.append(plan.program)
        return plan

    _call.get_call.cache_clear()
    monkeypatch.setattr(_call, "_plans", _call.PlanCache(record, 8, lambda: None))
    CASES[case]()
    assert programs
    for program in programs:
        sizes = [f"--size={name}={min(bound, 19)}" for name, bound in program.bounds.items()]
        kernel_backend.check(program.ir, "--as-is", *sizes)
