"""The GEMMs of the targets without wgmma. On a GPU, their plans run on Hopper under --run-on."""

import pytest

from exact_layers import RECIPES, linear
from expert_programs import QWEN, grouped_layer
from expert_reference import assert_groups_match, compute_layer
from harness import MODELS, PROGRAMS, Backend, compile_program, error_of, run
from harness.spills import RELATED_TARGETS, SIZES, TARGETS
from kernel_cases import EXACT, FP32
from test_expert_recipes import draw_rows_of_mxfp8, draw_uneven_layer
from test_gemms import (
    LLAMA,
    LLAMA_SIZES,
    assert_exact,
    epilogues,
    expert_mlp,
    generated,
    ragged_experts,
)
from test_kernels import assert_agree

LINEAR = PROGRAMS / "linear.mlir"


class Planned:
    """A back end that runs the plans of `target`."""

    def __init__(self, backend, target):
        self.backend = backend
        self.flags = ("--target", target, *("--run-on", "sm_90a") * (backend.name == "cuda"))

    def run(self, source, inputs, *flags):
        return self.backend.run(source, inputs, *flags, *self.flags)

    def check(self, source, *flags):
        return self.backend.check(source, *flags, *self.flags)


def list_mainloops(source, target, *flags):
    """Runs only the passes, since NVRTC would take longer than the rest of a test."""
    options = " ".join(flags).replace("--recipe ", "recipe=").replace("--", "")
    plan = run("te-opt", f"--te-pipeline=target={target} {options}", stdin=source).stdout
    return [line for line in plan.splitlines() if "te_kernel.mainloop" in line]


@pytest.mark.parametrize(
    ("target", "recipe", "rules", "dtype"),
    [
        ("sm_80", "bf16", "alone", "f16"),
        ("sm_89", "tensor", "alone,threads=256,stages=2,raster_group=256", "bf16"),
    ],
)
def test_products_are_exact(kernel_backend, cpu, rng, target, recipe, rules, dtype):
    program = linear(270, 72, 144, dtype)
    assert len(list_mainloops(program.text, target, RECIPES[recipe], f"gemms={rules}")) == 3
    for sizes in ({}, {"rows": 5}, {"rows": 0}):
        backend = Planned(kernel_backend, target)
        assert_exact(backend, cpu, rng, program, sizes, RECIPES[recipe], rules)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "recipe", "depth", "columns", "transposed"),
    [
        ("sm_80", "block", 72, 136, True),
        ("sm_89", "tensor", 128, 150, False),
        ("sm_100a", "tensor", 72, 24, True),
        ("sm_89", "block", 140, 136, True),
    ],
)
def test_grouped_products_are_exact(
    kernel_backend, cpu, rng, target, recipe, depth, columns, transposed
):
    program = ragged_experts(depth, columns, transposed)
    assert len(list_mainloops(program.text, target, RECIPES[recipe])) == 3
    flags = f"{RECIPES[recipe]} --fp32-gradients weight"
    assert_exact(Planned(kernel_backend, target), cpu, rng, program, {}, flags, "auto")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "recipe", "rules"),
    [
        ("sm_100a", "mxfp8", "auto"),
        ("sm_100a", "nvfp4", "auto"),
        ("sm_100a", "nvfp4", "library"),
        ("sm_120a", "nvfp4", "threads=128"),
    ],
)
def test_grouped_codes_under_8_bit_scales(kernel_backend, rng, target, recipe, rules):
    inputs = draw_uneven_layer(rng, 149, 135)
    source = grouped_layer(4, 149, 135, transposed=True, offsets=True)
    actual = Planned(kernel_backend, target).run(
        source, inputs, "--recipe", recipe, "--gemms", rules
    )
    assert_groups_match(actual, compute_layer(recipe, inputs, transposed=True), inputs)


@pytest.mark.slow
def test_tokens_that_arrive_quantized(kernel_backend, rng):
    source, inputs, decoded, flags = draw_rows_of_mxfp8(rng, "hybrid")
    actual = Planned(kernel_backend, "sm_120a").run(source, inputs, *flags, "--require-native")
    assert_groups_match(actual, compute_layer("mxfp8", decoded, transposed=True), decoded)


@pytest.mark.slow
def test_epilogues(kernel_backend, cpu, rng):
    program, flags = epilogues(), (*RECIPES["tensor"].split(), "--inference")
    assert len(list_mainloops(program.text, "sm_89", *flags, "gemms=fused")) == 5
    inputs = program.draw(rng, {}, gradients=False)
    backend = Planned(kernel_backend, "sm_89")
    actual = backend.run(program.text, inputs, *flags, "--gemms", "fused", "--require-fusion")
    assert_agree(actual, cpu.run(program.text, inputs, *flags), FP32)


@pytest.mark.slow
def test_grouped_epilogues(kernel_backend, rng):
    program, flags = expert_mlp(), ("--recipe", "delayed", "--gemms")
    inputs = program.draw(rng, {}, gradients=True)
    backend = Planned(kernel_backend, "sm_89")
    fused = backend.run(program.text, inputs, *flags, "auto")
    assert_agree(fused, backend.run(program.text, inputs, *flags, "library"), EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "recipe"),
    [("sm_80", "bf16"), ("sm_80", "current"), ("sm_89", "delayed"), ("sm_89", "block")],
)
@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (LLAMA, (*LLAMA_SIZES, "--gemms", "fused")),
        (PROGRAMS / "gpt2_block.mlir", ()),
        (QWEN, ("--batch", 2, "--seq", 200)),
    ],
    ids=["llama", "gpt2", "experts"],
)
def test_blocks_agree_with_the_interpreter(tmp_path, source, flags, target, recipe):
    backend = Planned(Backend("cuda", tmp_path), target)
    assert "grad.x" in backend.check(source, *flags, "--recipe", recipe, "--steps", 2)


@pytest.mark.parametrize("target", TARGETS + RELATED_TARGETS)
def test_experts_are_native_wherever_the_formats_are(target):
    model = "qwen3-30b-a3b"
    source = run(
        "te-translate", "--import-hf-config", MODELS / f"{model}.json", *SIZES[model]
    ).stdout
    first = {"bf16": 80, "delayed": 89, "current": 89, "block": 90, "mxfp8": 100, "nvfp4": 100}
    for recipe, capability in first.items():
        pipeline = f"--te-pipeline=recipe={recipe} target={target} require-native"
        if int(target[3:].rstrip("af")) >= capability:
            result = run("te-opt", pipeline, stdin=source)
            assert "grouped_gemm" in result.stdout
            widens = target.startswith("sm_10") and recipe != "bf16"
            assert result.stderr.count("widens its codes to FP16") == 6 * widens
        else:
            assert "is emulated in BF16" in error_of("te-opt", pipeline, stdin=source)


def test_dense_gemms_are_generated_only_on_request(tmp_path):
    flags = ("--inference", "--target", "sm_80", "--gemms")
    assert not generated(compile_program(LINEAR, tmp_path, *flags, "auto")[1])
    assert generated(compile_program(LINEAR, tmp_path, *flags, "alone")[1])
    (remark,) = compile_program(LINEAR, tmp_path, *flags, "alone,columns=256")[1]["remarks"]
    assert remark["message"].startswith("linear.fprop is left to cuBLASLt: no tiling")


def test_run_on_keeps_the_plan_and_changes_the_kernels(tmp_path):
    flags = ("--recipe", "current", "--inference", "--target", "sm_80")
    artifact, own = compile_program(LINEAR, tmp_path, *flags)
    assert b"sm_90a" not in artifact.read_bytes()
    artifact, borrowed = compile_program(LINEAR, tmp_path, *flags, "--run-on", "sm_90a")
    assert b"sm_90a" in artifact.read_bytes()
    assert b"sm_80" not in artifact.read_bytes()
    assert borrowed["remarks"] == own["remarks"] != []
    assert [each["label"] for each in borrowed["commands"]] == [
        each["label"] for each in own["commands"]
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run-on sm_100a", "--run-on sm_100a lacks the wgmma that a plan for sm_90a counts on"),
        ("--target sm_89 --run-on sm_80", "lacks the FP8 instructions"),
        ("--target sm_100a --run-on sm_120a", "lacks the shared memory"),
        ("--target sm_100a --run-on sm_90a --recipe mxfp8 --inference", "sm_90a has no MXFP8 GEMM"),
        ("--run-on hopper", "--run-on names an unknown target 'hopper'"),
    ],
)
def test_run_on_refuses_a_card_that_lacks_something(tmp_path, flags, message):
    assert message in error_of("te-compile", LINEAR, "-o", tmp_path / "a.tem", *flags.split())
