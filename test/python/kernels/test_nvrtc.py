"""Generated kernels compile for every target, and keep their values in registers."""

import pytest

from harness import MODELS, compile_program
from harness.spills import RELATED_TARGETS, SIZES, TARGETS, assert_no_spills
from kernel_cases import CASES

RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")
ON_EVERY_TARGET = [
    (model, f"--recipe {recipe}") for model in ("llama-3-8b", "gpt2") for recipe in RECIPES
]
ON_HOPPER = [
    ("llama-3-8b", "--recipe delayed --save minimal"),
    ("llama-3-8b", "--recipe current --inference"),
    ("llama-3-8b", "--recipe block --stats"),
    ("llama-3.2-1b", "--recipe bf16"),
    ("llama-3.2-1b", "--recipe delayed"),
    ("llama-3.2-1b", "--recipe block"),
]
EXPERTS = [("qwen3-30b-a3b", f"--recipe {recipe}") for recipe in RECIPES]
# A block takes NVRTC some 15 s, so the other pairs of these wait for --every-target.
SAMPLES = [
    ("qwen3-30b-a3b", "--recipe bf16", "sm_80"),
    ("qwen3-30b-a3b", "--recipe mxfp8", "sm_120f"),
]


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_blocks:
        return
    blocks, targets, more = ON_EVERY_TARGET, TARGETS, SAMPLES
    if metafunc.config.getoption("--every-target"):
        blocks, targets, more = blocks + EXPERTS, targets + RELATED_TARGETS, []
    cases = [(*block, target) for block in blocks for target in targets] + more
    cases += [(*block, "sm_90a") for block in ON_HOPPER]
    metafunc.parametrize(("model", "flags", "target"), cases)


@pytest.mark.slow
def test_blocks(tmp_path, model, flags, target):
    flags = (*SIZES[model], *flags.split(), "--target", target)
    _, report = compile_program(MODELS / f"{model}.json", tmp_path, *flags)
    assert report["target"] == target
    assert_no_spills(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.trains])
def test_ops(tmp_path, name):
    case = CASES[name]
    assert_no_spills(compile_program(case.program.text, tmp_path, *case.flags)[1])


def test_norm_gradient_of_a_sum_over_eight_ranks(tmp_path):
    """Its ten inputs only fit in the registers one after another."""
    parts = "".join(f"%part{rank}: !rows, " for rank in range(1, 8))
    sums = "\n".join(
        f"%sum{rank} = te.add %sum{rank - 1}, %part{rank} : (!rows, !rows) -> !rows"
        for rank in range(1, 8)
    )
    program = f"""
    !rows = tensor<1024x8192xbf16>
    !row = tensor<8192xbf16>
    func.func @forward(%sum0: !rows, {parts}%x: !rows, %skip: !rows, %gamma: !row)
        -> (!rows, !row) {{
      {sums}
      %dx, %dgamma = te.norm_grad rms %sum7, %x, %gamma : (!rows, !rows, !row) -> (!rows, !row)
      %total = te.add %skip, %dx : (!rows, !rows) -> !rows
      return %total, %dgamma : !rows, !row
    }}"""
    assert_no_spills(compile_program(program, tmp_path, "--inference")[1])
