"""Generated GEMMs and their epilogues, on the simulator and on the GPU, against the interpreter."""

import numpy as np
import pytest

from exact_layers import RECIPES, dense, integers, linear
from harness import MODELS, PROGRAMS, Backend, assert_identical, compile_program
from harness.programs import error_of
from harness.spills import SIZES, assert_no_spills
from kernel_cases import EXACT, FP32, seed_of
from program_builder import Program
from test_kernels import assert_agree


def generated(report):
    """The ops of each generated GEMM."""
    kernels = [command for command in report["commands"] if command["kind"] == "kernel"]
    return [command["fused_ops"] for command in kernels if command.get("flops")]


def assert_exact(backend, cpu, rng, program, sizes, *flags):
    inputs = program.draw(rng, sizes, gradients=True)
    inputs["grad.y"] = integers(rng, inputs["grad.y"].shape).astype(inputs["grad.y"].dtype)
    expected = cpu.run(program.text, inputs, *flags[0].split())
    actual = backend.run(program.text, inputs, *flags[0].split(), "--gemms", flags[1])
    assert_agree(actual, expected, EXACT)


@pytest.mark.parametrize(
    ("recipe", "rules", "dtype"),
    [
        ("bf16", "alone", "bf16"),
        ("tensor", "alone,columns=256,raster_group=256", "bf16"),
        ("e4m3", "alone,columns=128,cluster=1", "f16"),
        ("block", "alone,columns=256", "bf16"),
        ("lines", "alone,columns=128", "bf16"),
    ],
)
def test_products_are_exact(kernel_backend, cpu, rng, tmp_path, recipe, rules, dtype):
    program = linear(270, 144, 272, dtype)
    _, report = compile_program(program.text, tmp_path, *RECIPES[recipe].split(), "--gemms", rules)
    assert len(generated(report)) == 3
    assert_no_spills(report)
    for sizes in ({}, {"rows": 5}, {"rows": 0}):
        assert_exact(kernel_backend, cpu, rng, program, sizes, RECIPES[recipe], rules)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_random_shapes(cpu, rng, tmp_path, seed):
    rows, depth, columns = (int(size) for size in rng.integers(1, [4000, 700, 3000]))
    recipe = list(RECIPES)[seed % 5]
    if recipe == "bf16":
        depth, columns = -(-depth // 8) * 8, -(-columns // 8) * 8
    tiling = ("columns=256", "columns=128", "threads=64,cluster=1", "threads=256,raster_group=512")
    program = linear(rows, depth, columns, ("bf16", "f16")[seed // 5], bias=seed % 3 == 0)
    rules = f"{('alone', 'fused')[seed // 4 % 2]},{tiling[seed % 4]}"
    for sizes in ({}, {"rows": int(rng.integers(1, rows + 1))}):
        assert_exact(Backend("cuda", tmp_path), cpu, rng, program, sizes, RECIPES[recipe], rules)


def experts(rows, depth, columns, sizes, offsets=None, *, transposed=True, bias=True):
    """Rows of no group hold NaN, and the experts' weights differ in scale."""
    program, count = Program(rows=rows), len(sizes)
    starts = np.cumsum([0, *sizes[:-1]]) if offsets is None else offsets

    def tokens(rng, live):
        values = np.full(live, np.nan)
        for start, size in zip(starts, sizes, strict=True):
            values[start : start + size] = integers(rng, (size, live[1]))
        return values

    def weights(rng, live):
        return integers(rng, live) * 2 ** (np.arange(count) % 2).reshape(-1, 1, 1)

    x = program.input("x", ["rows", depth], "bf16", tokens)
    shape = [count, columns, depth] if transposed else [count, depth, columns]
    operands = [x, program.input("weight", shape, "bf16", weights, role="parameter")]
    if bias:
        operands.append(program.input("bias", [count, columns], "bf16", integers, role="parameter"))
    syntax = f"grouped_dense {', '.join('$' * len(operands))} groups $"
    operands.append(program.constant("sizes", sizes, "i32"))
    if offsets is not None:
        syntax += " at $"
        operands.append(program.constant("offsets", offsets, "i32"))
    syntax += ' {layer = "experts"' + ", transposed" * transposed + "}"
    return program, program.op(syntax, operands, x.type.with_columns(columns))


def ragged_experts(depth, columns, transposed):
    """Groups of a few rows, of none, of several tiles and of exactly one, with gaps among them."""
    sizes, offsets = [3, 0, 259, 128], [2, 5, 5, 270]
    program, y = experts(410, depth, columns, sizes, offsets, transposed=transposed)
    program.output("y", y)
    return program


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "rules", "depth", "columns", "transposed"),
    [
        ("bf16", "alone,columns=256", 72, 136, True),
        ("tensor", "alone,columns=256,raster_group=256", 128, 150, False),
        ("block", "alone,columns=256", 140, 128, True),
        ("lines", "alone,columns=128,cluster=1", 40, 140, False),
    ],
)
def test_grouped_products_are_exact(
    kernel_backend, cpu, rng, tmp_path, recipe, rules, depth, columns, transposed
):
    program = ragged_experts(depth, columns, transposed)
    _, report = compile_program(program.text, tmp_path, *RECIPES[recipe].split(), "--gemms", rules)
    assert len(generated(report)) == 3
    assert_no_spills(report)
    assert_exact(kernel_backend, cpu, rng, program, {}, RECIPES[recipe], rules)


@pytest.mark.parametrize(("recipe", "columns"), [("bf16", 136), ("block", 150)])
def test_fp32_products_are_exact(kernel_backend, cpu, rng, tmp_path, recipe, columns):
    program, y = experts(200, 40, columns, [60, 0, 131], bias=False)
    program.output("y", y)
    flags = f"{RECIPES[recipe]} --fp32-gradients x,weight"
    _, report = compile_program(program.text, tmp_path, *flags.split())
    assert len(generated(report)) == 3
    assert_exact(kernel_backend, cpu, rng, program, {}, flags, "auto")


def grouped(columns):
    program, y = experts(200, 48, columns, [60, 0, 131], bias=False)
    program.output("y", y)
    return program


@pytest.mark.parametrize("microbatch", [0, 1])
@pytest.mark.parametrize(
    ("program", "name", "recipe", "is_fp32"),
    [
        (linear(270, 144, 272), "layer.weight", "tensor", True),
        (linear(270, 144, 272), "layer.weight", "bf16", False),
        (linear(130, 150, 40), "layer.weight", "block", True),
        (grouped(136), "weight", "tensor", True),
    ],
    ids=["fp32", "bf16", "unaligned", "grouped"],
)
def test_a_gemm_adds_to_the_gradient(
    kernel_backend, cpu, rng, tmp_path, program, name, recipe, is_fp32, microbatch
):
    flags = [*RECIPES[recipe].split(), *["--fp32-gradients", name] * is_fp32]
    inputs = program.draw(rng, {}, gradients=True)
    inputs["grad.y"] = integers(rng, inputs["grad.y"].shape).astype(inputs["grad.y"].dtype)
    new = cpu.run(program.text, inputs, *flags)[f"grad.{name}"]
    old = (integers(rng, new.shape) if microbatch else np.full(new.shape, np.nan)).astype(new.dtype)
    inputs |= {f"grad.{name}": old, "microbatch": np.int32(microbatch)}

    flags += ["--accumulated-gradients", name, "--gemms", "fused"]
    _, report = compile_program(program.text, tmp_path, *flags)
    assert any("accumulate" in ops for ops in generated(report))
    assert_no_spills(report)
    total = kernel_backend.run(program.text, inputs, *flags)[f"grad.{name}"]
    assert_identical(total, old + new if microbatch else new)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_random_groups(cpu, rng, tmp_path, seed):
    count, depth, columns = (int(size) for size in rng.integers(1, [24, 80, 120]))
    sizes = rng.integers(0, 600, count) * (rng.random(count) < 0.8)
    rows = int(sizes.sum() + rng.integers(1, 400))
    program, y = experts(
        rows, 8 * depth, 8 * columns, sizes, transposed=seed % 2 == 0, bias=seed % 4 < 2
    )
    program.output("y", y)
    recipe = RECIPES[list(RECIPES)[seed % 5]]
    rules = ("alone,columns=256", "alone,columns=128", "alone,threads=128,cluster=1")[seed % 3]
    for live in (rows, int(sizes.sum())):
        assert_exact(Backend("cuda", tmp_path), cpu, rng, program, {"rows": live}, recipe, rules)


def expert_mlp():
    program = Program(rows=300)
    x = program.input("x", ["rows", 64], "bf16")
    sizes = program.constant("sizes", [130, 0, 20, 140], "i32")

    def layer(name, value, columns):
        weight = program.parameter(name, [4, columns, value.type.shape[-1]], "bf16", scale=0.1)
        syntax = f'grouped_dense $, $ groups $ {{layer = "{name}", transposed}}'
        return program.op(syntax, [value, weight, sizes], value.type.with_columns(columns))

    hidden = program.op("activation swiglu $", [layer("up", x, 2 * 80)], x.type.with_columns(80))
    program.output("y", layer("down", hidden, 64))
    return program


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "ops"), [("bf16", "swiglu swiglu_grad"), ("delayed", "swiglu swiglu_grad quantize")]
)
def test_grouped_epilogues(kernel_backend, rng, tmp_path, recipe, ops):
    program, flags = expert_mlp(), ("--recipe", recipe, "--gemms")
    _, report = compile_program(program.text, tmp_path, *flags, "fused")
    assert {op for each in generated(report) for op in each} >= set(ops.split())
    inputs = program.draw(rng, {}, gradients=True)
    fused, alone = (kernel_backend.run(program.text, inputs, *flags, x) for x in ("fused", "alone"))
    assert_agree(fused, alone, EXACT)


def epilogues():
    """The products are exact, so that only an epilogue can make a result differ."""
    program = Program(rows=135)
    x = program.input("x", ["rows", 48], "bf16", integers)

    def layer(name, columns, **options):
        return dense(program, x, name, columns, unit=1 / 16, **options)

    plain = layer("plain", 75)
    program.output("gelu", program.op("activation gelu $", [plain], plain.type))
    gated = layer("gated", 2 * 136, bias=True)
    program.output("swiglu", program.op("activation swiglu $", [gated], x.type.with_columns(136)))
    program.output("gated", gated)
    kept = layer("kept", 40)
    dropout = "dropout @ {rate = 0.3 : f32}"
    program.output("dropout", program.op(dropout, [kept, seed_of(program)], kept.type))
    residual = program.input("residual", ["rows", 272], "bf16")
    program.output("sum", program.op("add @", [residual, layer("added", 272)], residual.type))
    heads = layer("heads", 208)
    query = program.op("slice $ axis 1 from 16", [heads], x.type.with_columns(128))
    positions = program.input("positions", ["rows"], "i32", lambda rng, n: rng.integers(0, 99, n))
    program.output("rope", program.op("rope @ {head_dim = 64}", [query, positions], query.type))
    program.output("heads", heads)
    return program


@pytest.mark.parametrize(
    ("recipe", "rules"), [("tensor", "fused"), ("bf16", "fused,columns=128,threads=256")]
)
def test_epilogues(kernel_backend, cpu, rng, tmp_path, recipe, rules):
    program, flags = epilogues(), (*RECIPES[recipe].split(), "--inference")
    _, report = compile_program(program.text, tmp_path, *flags, "--gemms", rules)
    fused = {op for ops in generated(report) for op in ops}
    assert fused >= {"bias", "gelu", "swiglu", "dropout", "add", "rope"}
    assert_no_spills(report)
    for sizes in ({}, {"rows": 3}):
        inputs = program.draw(rng, sizes, gradients=False)
        actual = kernel_backend.run(program.text, inputs, *flags, "--gemms", rules)
        assert_agree(actual, cpu.run(program.text, inputs, *flags), FP32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "ops"),
    [
        ("llama_block", "--recipe delayed", "rope swiglu swiglu_grad amax quantize add"),
        ("gpt2_block", "--recipe current", "bias gelu gelu_grad column_sum amax"),
        ("llama_block", "--recipe block --power-of-two-scales=false", "norm block_quantize"),
    ],
)
def test_blocks(kernel_backend, tmp_path, name, flags, ops):
    source, flags = PROGRAMS / f"{name}.mlir", (*flags.split(), "--gemms", "fused")
    _, report = compile_program(source, tmp_path, *flags)
    assert {op for each in generated(report) for op in each} >= set(ops.split())
    table = kernel_backend.check(source, *flags, "--steps", 2)
    assert {line.split()[0] for line in table.splitlines() if line.endswith("ok")} >= {
        "y",
        "grad.x",
    }


# Several tiles for each multiprocessor, and none of its sizes a whole number of them.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 384,
    "intermediate_size": 2400,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
}
LLAMA_SIZES = ("--batch", 3, "--seq", 700)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current", "block"])
def test_many_tiles(tmp_path, recipe):
    flags = (*LLAMA_SIZES, "--recipe", recipe, "--gemms", "fused")
    assert generated(compile_program(LLAMA, tmp_path, *flags)[1])
    assert "grad.x" in Backend("cuda", tmp_path).check(LLAMA, *flags, "--steps", 2)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "delayed", "block"])
def test_repeats_are_identical(tmp_path, recipe):
    torch = pytest.importorskip("torch")
    from bench.runtime import Program
    from bench.step import Step

    flags = (*LLAMA_SIZES, "--recipe", recipe, "--gemms", "fused", "--deterministic")
    artifact, report = compile_program(LLAMA, tmp_path, *flags)
    assert generated(report)
    step = Step(Program(artifact), "cuda")
    step.run()
    repeat = step.bind(["forward", "backward"])
    repeat()
    step.result_norms()
    first = {name: tensor.clone() for name, tensor in step.tensors.items()}
    for _ in range(200):
        repeat()
        assert [name for name in first if not torch.equal(first[name], step.tensors[name])] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "recipe"),
    [("llama-3-8b", "delayed"), ("llama-3.2-1b", "block"), ("gpt2", "current")],
)
def test_no_spills(tmp_path, model, recipe):
    flags = (*SIZES[model], "--recipe", recipe, "--gemms", "fused")
    _, report = compile_program(MODELS / f"{model}.json", tmp_path, *flags)
    assert generated(report)
    assert_no_spills(report)


def test_a_tiling_that_does_not_fit_is_a_remark(tmp_path):
    rules = "fprop:columns=256,stages=6"
    _, report = compile_program(PROGRAMS / "linear.mlir", tmp_path, "--gemms", rules)
    (remark,) = report["remarks"]
    assert remark["message"].startswith("linear.fprop is left to cuBLASLt: no tiling")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gemms", "fast"), "bad setting 'fast'"),
        (("--gemms", "fused,columns=64"), "bad setting 'columns=64'"),
        (("--gemms", "library,columns=128"), "gives cuBLASLt a tiling"),
        (("--gemms", "linear_fprop:fused"), "matches no GEMM; the labels are linear.fprop, "),
    ],
)
def test_bad_rules(tmp_path, flags, message):
    output = tmp_path / "program.tem"
    assert message in error_of("te-compile", PROGRAMS / "linear.mlir", "-o", output, *flags)
    assert not output.exists()


@pytest.mark.parametrize(("rows", "is_generated"), [(2048, True), (256, False)])
def test_eager_generates_short_gemms_that_have_enough_tiles(tmp_path, rows, is_generated):
    program, flags = linear(rows, 768, 3072, bias=False), RECIPES["tensor"].split()
    for rule, expected in (("auto", False), ("eager", is_generated)):
        _, report = compile_program(
            program.text, tmp_path, *flags, "--gemms", f"library/dgrad:auto,{rule}"
        )
        assert bool(generated(report)) == expected
