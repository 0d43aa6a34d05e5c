"""Generated kernels and their plan, on the simulator and on the GPU, against the interpreter."""

import ml_dtypes
import numpy as np
import pytest

from block_cases import BLOCK_CASES, SCHEMES, conversions, fused_block_casts, layers_case, varied
from harness import BF16, PROGRAMS, Backend, assert_close, normal
from harness.comparisons import measure
from kernel_cases import CASES, EXACT, FP32, Case, attention
from program_builder import Program, Type


def compare(actual, expected, tolerance):
    """Says what is wrong with `actual`, if anything. One NaN is as good as another."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    with np.errstate(invalid="ignore"):
        found, wanted = (np.ravel(array).astype(np.float64) for array in (actual, expected))
        distance = np.abs(found - wanted)
    if tolerance == EXACT:
        same = (found == wanted) & (np.signbit(found) == np.signbit(wanted))
        wrong = ~(same | np.isnan(found) & np.isnan(wanted))
    else:
        # A whole tensor may cancel to nothing, as the gradient of a norm of one column does.
        slack = tolerance.slack * np.abs(wanted).max(initial=0 if wanted.size == 1 else 1)
        limits = ml_dtypes.finfo(expected.dtype)
        step = np.maximum(np.abs(wanted) * float(limits.eps), float(limits.smallest_subnormal))
        wrong = ~(distance <= slack + step)
        flips = np.count_nonzero(distance > slack)
        if not wrong.any() and flips > 1 + tolerance.flips * wanted.size:
            return f"has {flips} of {wanted.size} elements rounded differently"
        # A step of FP8 is as large as a wrong factor, and so is the slack of a small tensor.
        if not wrong.any() and np.abs(wanted).max(initial=0) > slack:
            return measure(found, wanted).find_bias(tolerance.slack)
    if not wrong.any():
        return None
    first = np.argmax(wrong)
    index = [int(i) for i in np.unravel_index(first, expected.shape)]
    return (
        f"has {np.count_nonzero(wrong)} of {wanted.size} elements wrong;"
        f" {index} is {found[first]}, not {wanted[first]}"
    )


def assert_agree(actual, expected, tolerance):
    assert expected
    assert actual.keys() == expected.keys()
    faults = {name: compare(actual[name], expected[name], tolerance) for name in expected}
    lines = [f"{name} {fault}" for name, fault in faults.items() if fault]
    assert not lines, "\n".join(lines)


def run_case(backend, cpu, rng, case, sizes, *flags):
    inputs = case.program.draw(rng, sizes, gradients=case.trains)
    actual = backend.run(case.program.text, inputs, *case.all_flags, *flags)
    expected = cpu.run(case.program.text, inputs, *case.all_flags)
    assert_agree(
        actual, expected, (backend.name == "cuda" and case.gpu_tolerance) or case.tolerance
    )


def spell(sizes):
    return ",".join(f"{name}={size}" for name, size in sizes.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        pytest.param(case, sizes, id=f"{name}-{spell(sizes) or 'bounds'}")
        for name, case in (CASES | BLOCK_CASES).items()
        for sizes in ({}, *case.sizes)
    ],
)
def test_ops(kernel_backend, cpu, rng, case, sizes):
    run_case(kernel_backend, cpu, rng, case, sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("fused_casts", "threads=64,width=64,tile_rows=48,rows_per_thread=2,prefetch=0,reversed=1"),
        ("ragged_fused_casts", "threads=128,tile_rows=64,rows_per_thread=1,prefetch=3"),
        ("narrow_norms", "threads=96,width=256,tile_rows=5,prefetch=2,reversed=1"),
        # Several vectors for each thread, and for the widest heads more than shared memory holds.
        ("narrow_norms", "threads_per_row=1"),
    ],
)
def test_other_schedules(kernel_backend, cpu, rng, name, schedule):
    run_case(kernel_backend, cpu, rng, CASES[name], {}, "--schedule", f":{schedule}")


def test_casts_without_fp8_instructions(cpu, rng, tmp_path):
    run_case(Backend("host", tmp_path), cpu, rng, CASES["special_casts"], {}, "--target", "sm_80")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
def test_block_casts_with_other_instructions(cpu, rng, tmp_path, target):
    for kind in ("ordered", "mixed", "moderate"):
        case = BLOCK_CASES[f"{kind}_values_in_blocks"]
        run_case(Backend("host", tmp_path), cpu, rng, case, {}, "--target", target)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["block", "mxfp8", "nvfp4"])
def test_blackwell_gemms(cpu, rng, tmp_path, recipe):
    """The simulator's GEMM reads swizzled scales by the library's formulas."""
    case = layers_case(recipe)
    for sizes in ({}, {"rows": 3}):
        run_case(Backend("host", tmp_path), cpu, rng, case, sizes, "--target", "sm_100a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "schemes"),
    [
        ((150, 256, 64), "lines lines lines lines squares lines lines"),
        ((70, 192, 64), "mxfp8 swizzled_mxfp8 mxfp8 swizzled_mxfp8 mxfp8 mxfp8 mxfp8"),
        ((70, 192, 64), "nvfp4_gradient " * 4 + "nvfp4 nvfp4 nvfp4_squares"),
        ((133, 78, 26), "squares lines nvfp4_gradient mxfp8 lines nvfp4_gradient mxfp8"),
    ],
    ids=["block", "mxfp8", "nvfp4", "ragged"],
)
def test_fused_block_casts(kernel_backend, cpu, rng, shape, schemes):
    """A producer may round the other way, but the codes must be those of what it did give."""
    fused, alone = fused_block_casts(*shape, schemes.split())
    for sizes in ({}, {"rows": 17}):
        inputs = fused.draw(rng, sizes, gradients=False)
        actual, expected = (b.run(fused.text, inputs, "--as-is") for b in (kernel_backend, cpu))
        given = {name: (inputs | actual)[name] for name in alone.draw(rng, sizes, gradients=False)}
        casts = cpu.run(alone.text, given, "--as-is")
        assert_agree({name: actual.pop(name) for name in casts}, casts, EXACT)
        assert_agree(actual, {name: expected[name] for name in actual}, FP32)


def test_square_blocks_across_heads(kernel_backend, cpu, rng):
    """One step of the transposed body takes two heads, which fill only 48 of 64 slots each."""
    program = Program(rows=600)
    x = program.input("x", ["rows", 192], "bf16", varied)
    # At position 0 nothing turns, so the codes are exact.
    positions = program.input("positions", ["rows"], "i32", lambda rng, live: np.zeros(live))
    heads = program.op("rope @ {head_dim = 48}", [x, positions], x.type)
    amax = program.constant("amax", np.float32(1000), "f32")
    codes = SCHEMES["nvfp4_squares"].type_of(x.type, "columnwise")
    program.output("q", program.op("block_quantize $ amax $", [heads, amax], codes))
    case = Case(program, EXACT, trains=False)
    run_case(kernel_backend, cpu, rng, case, {}, "--schedule", ":threads=512")


@pytest.mark.parametrize("columns", [256, 137])
def test_block_conversions(kernel_backend, cpu, rng, columns):
    """te.dequantize, te.requantize and te.swizzle, of codes in memory."""
    casts, program = conversions(columns)
    for sizes in ({}, {"rows": 1}, {"rows": 129}):
        codes = cpu.run(casts.text, casts.draw(rng, sizes, gradients=False), "--as-is")
        flags = ("--as-is", "--size", spell(casts.bounds | sizes))
        actual, expected = (b.run(program.text, codes, *flags) for b in (kernel_backend, cpu))
        assert_agree(actual, expected, EXACT)


BLOCKS = [
    ("llama_block", "--recipe bf16"),
    ("llama_block", "--recipe delayed --steps 3"),
    ("llama_block", "--recipe delayed --steps 2 --size batch=1,seq=7"),
    ("llama_block", "--recipe delayed --size batch=2,seq=0"),
    ("llama_block", "--recipe current"),
    ("llama_block", "--recipe current --size batch=1,seq=5"),
    ("llama_block", "--recipe delayed --steps 2 --save minimal"),
    ("llama_block", "--recipe current --inference"),
    ("llama_block", "--recipe block"),
    ("llama_block", "--recipe block --size batch=1,seq=13"),
    ("llama_block", "--recipe block --size batch=2,seq=0"),
    ("llama_block", "--recipe mxfp8"),
    ("llama_block", "--recipe mxfp8 --size batch=1,seq=13"),
    ("llama_block", "--recipe nvfp4"),
    ("llama_block", "--recipe nvfp4 --size batch=1,seq=21"),
    ("gpt2_block", "--recipe block --stats --size batch=2,seq=9"),
    ("gpt2_block", "--recipe mxfp8 --save minimal"),
    ("gpt2_block", "--recipe nvfp4 --size batch=2,seq=9"),
    ("gpt2_block", "--recipe bf16 --save minimal"),
    ("gpt2_block", "--recipe delayed --steps 3"),
    ("gpt2_block", "--recipe delayed --steps 2 --size batch=2,seq=9"),
    ("gpt2_block", "--recipe current --power-of-two-scales --keep-bf16 mlp.c_proj"),
    ("gpt2_block", "--recipe delayed --inference"),
    ("ragged_mlp", "--recipe bf16"),
    ("ragged_mlp", "--recipe bf16 --size tokens=1"),
    ("ragged_mlp", "--recipe delayed --fp8-format e4m3 --margin 1 --steps 3"),
    ("ragged_mlp", "--recipe current --save minimal --size tokens=17"),
    ("ragged_mlp", "--recipe block --square-weights=false --power-of-two-scales=false"),
    ("ragged_mlp", "--recipe nvfp4 --inference"),
    ("ragged_mlp", "--recipe current --stats"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), BLOCKS)
def test_blocks(kernel_backend, name, flags):
    table = kernel_backend.check(PROGRAMS / f"{name}.mlir", *flags.split())
    checked = {line.split()[0] for line in table.splitlines() if line.endswith("ok")}
    assert checked >= ({"y"} if "--inference" in flags else {"y", "grad.x"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [("llama_block", "--recipe nvfp4"), ("ragged_mlp", "--recipe mxfp8 --inference")],
)
def test_blocks_for_blackwell(tmp_path, name, flags):
    flags = (*flags.split(), "--target", "sm_100a")
    assert "ok" in Backend("host", tmp_path).check(PROGRAMS / f"{name}.mlir", *flags)


@pytest.mark.parametrize(("name", "recipe"), [("ragged_mlp", "current"), ("linear", "delayed")])
def test_emulated_fp8(tmp_path, name, recipe):
    flags = ("--recipe", recipe, "--target", "sm_80", "--steps", 2)
    assert "grad.x" in Backend("host", tmp_path).check(PROGRAMS / f"{name}.mlir", *flags)


@pytest.mark.parametrize(
    ("algorithm", "length"), [("max", 1), ("max", 2), ("max", 1024), ("most_recent", 1500)]
)
def test_scale_updates(kernel_backend, cpu, rng, algorithm, length):
    """Slots that are idle, infinite and tiny, and whose largest amax is the oldest, or a NaN."""
    history = np.abs(normal(rng, (6, length), np.float32))
    history[:3, 0] = [0, np.inf, 1e-38]
    history[2, 1:] = 0
    history[3, 1 % length], history[4, -1] = 99, np.nan
    state = {"scale": np.arange(2, 8, dtype=np.float32), "amax_history": history}
    flags = ["--recipe", "delayed", "--amax-history", length, "--amax-algorithm", algorithm]
    flags += ["--margin", 2, "--entries", "update_scales"]
    actual, expected = (
        backend.run(PROGRAMS / "ragged_mlp.mlir", state, *flags)
        for backend in (kernel_backend, cpu)
    )
    assert not np.array_equal(expected["scale"], state["scale"])
    assert_agree(actual, expected, EXACT)


def test_evaluation_records_nothing(kernel_backend):
    flags = ("--recipe", "delayed", "--no-record", "--entries", "forward,backward")
    results = kernel_backend.run(PROGRAMS / "llama_block.mlir", None, *flags)
    assert results["y"].any()
    assert not results["amax_history"].any()


def test_a_clamp_treats_a_nan_as_the_interpreter_does(kernel_backend, cpu):
    program = Program()
    x = program.input("x", [1, 2], "f32")
    program.output("y", program.op("activation clamped_swiglu $", [x], x.type.with_columns(1)))
    inputs = {"x": np.float32([[1, np.nan]])}
    actual, expected = (
        each.run(program.text, inputs, "--inference") for each in (kernel_backend, cpu)
    )
    assert_agree(actual, expected, FP32)


def test_a_gradient_whose_ranges_are_summed_under_two_schedules(kernel_backend, cpu, rng):
    """Of beta's gradient, one CTA finishes the last column, and the other 39 need a fold."""
    program = Program(rows=3)
    x = program.input("x", ["rows", 40], "f32")
    weights = [program.parameter(name, [40], "f32") for name in ("gamma", "beta")]
    normalized = program.op("norm layer @", [x, *weights], x.type)
    program.output("y", program.op("slice $ axis 1 from 39", [normalized], x.type.with_columns(1)))
    inputs = program.draw(rng, {}, gradients=True)
    assert_agree(kernel_backend.run(program.text, inputs), cpu.run(program.text, inputs), FP32)


def test_a_masked_nan_is_not_seen(cpu, rng):
    """Forward it lies in the last key, and backward in the first query's gradient."""
    program = Program(batch=1, queries=9, keys=9)
    attention(program, "y", "f32", (1, 1, 4, 4, ", causal = true"))
    for name, token, result in (("y.v", 8, "y"), ("grad.y", 0, "grad.y.v")):
        inputs = program.draw(rng, {}, gradients=True)
        inputs[name][0, token] = np.nan
        spoiled = np.isnan(cpu.run(program.text, inputs)[result][0]).any(axis=1)
        assert np.flatnonzero(spoiled).tolist() == [token]


def test_attention_dropout_mask(kernel_backend):
    """cuDNN draws its own mask, so this checks its rate, and that backward uses the same one."""
    size, rate = 64, 0.25
    program = Program(batch=2, queries=size, keys=size)
    attention(program, "y", "bf16", (1, 1, size, size, f", dropout = {rate} : f32"))
    # With equal scores, these values and this gradient each bring out the dropped probabilities.
    identity = np.tile(np.eye(size, dtype=BF16), (2, 1, 1))
    inputs = {"y.q": identity * 0, "y.k": identity, "y.v": identity, "grad.y": identity}
    first, second = (
        kernel_backend.run(program.text, inputs | {"seed": np.array([5, offset])})
        for offset in (0, 1 << 20)
    )

    kept = first["y"] != 0
    assert abs(kept.mean() - (1 - rate)) < 5 * np.sqrt(rate * (1 - rate) / kept.size)
    assert_close(first["y"], kept / (size * (1 - rate)), 2**-7)
    np.testing.assert_array_equal(first["grad.y.v"].swapaxes(1, 2) != 0, kept)
    # Independent masks differ at 2 * rate * (1 - rate) of their places.
    assert (kept[0] != kept[1]).mean() > rate
    assert (kept != (second["y"] != 0)).mean() > rate


@pytest.mark.parametrize(
    ("device", "repeats"), [("host", 2), pytest.param("cuda", 30000, marks=pytest.mark.gpu)]
)
def test_repeated_rows(cpu, rng, tmp_path, device, repeats):
    """On the GPU the hidden tensors have more than 2^31 elements.

    The input repeats 37 rows, so the interpreter need run only those, and an offset that wraps at a
    power of two lands on a different one.
    """
    period, hidden = 37, 2048
    program = Program(rows=period * repeats)
    x = program.input("x", ["rows", 16], "bf16")
    up = [x, program.parameter("up", [hidden, 16], "bf16", scale=1 / 4)]
    wide = program.op("dense @ contract [1] x [1]", up, Type(("rows", hidden), "bf16"))
    wide = program.op("add @", [wide, program.parameter("bias", [hidden], "bf16")], wide.type)
    wide = program.op("activation silu $", [wide], wide.type)
    down = [wide, program.parameter("down", [16, hidden], "bf16", scale=1 / 32)]
    program.output("y", program.op("dense @ contract [1] x [1]", down, x.type))

    inputs = program.draw(rng, {"rows": period}, gradients=True)
    repeated = {name: np.tile(inputs[name], (repeats, 1)) for name in ("x", "grad.y")}
    # With such scales, an amax that rounds the other way does not move every code.
    flags = ("--recipe", "current", "--power-of-two-scales")
    expected = cpu.run(program.text, inputs, *flags)
    actual = Backend(device, tmp_path).run(program.text, inputs | repeated, *flags)

    # Flipped roundings cannot add up to more than rounding every element to FP8 once does.
    tolerance = 2**-4
    for name in ("y", "grad.x"):
        periods = actual[name].astype(np.float32).reshape(repeats, period, -1)
        assert_close(periods.min(axis=0), expected[name], tolerance, name)
        assert_close(periods.max(axis=0), expected[name], tolerance, name)
    # Losing the rows beyond 2^31 elements would take 5.5% off these sums.
    for name in ("grad.up", "grad.bias", "grad.down"):
        assert_close(actual[name].astype(np.float32) / repeats, expected[name], 2**-5, name)
