"""The rounding points of docs/recipes.md.

`v` is a producer's FP32 result and `r` is `v` rounded to BF16. Each program multiplies one cast
by a multiple of the identity, so that its output shows the codes. A test demands that the output
fits the stated rounding and fits no other, and so cannot pass on data that hides the difference.
"""

import numpy as np
import pytest

from harness import BF16, E4M3, E5M2, assert_identical, normal
from harness.casts import BLOCK, MXFP8, NVFP4, round_trip

N = 64
LARGEST = {E4M3: 448, E5M2: 57344}
# 448 / 128: every recipe casts a tensor with this amax exactly, if E4M3 holds its values.
UNIT = np.float32(3.5)
IDENTITY = (UNIT * np.eye(N)).astype(BF16)
# E2M1 holds these under one scale.
FP4_WEIGHTS = (np.array([-6, -3, -1, 0.5, 2, 4, 6]) / 16).astype(BF16)
# A last-bit difference in v, from another exp or rsqrt, flips about one code in 2^20.
STRAY = 2


@pytest.fixture
def rng():
    """The same data on every back end, so that the CPU vouches for its telling roundings apart."""
    return np.random.default_rng(0)


def tensor(*shape, dtype="bf16"):
    return f"tensor<{'x'.join(map(str, shape))}x{dtype}>"


SQUARE, VECTOR = tensor(N, N), tensor(N)


def forward(inputs, body, outputs=("y",)):
    """The text of a program whose arguments are `inputs`, but for the output gradients."""
    dtypes = {np.dtype(BF16): "bf16", np.dtype(np.float32): "f32"}
    types = {name: tensor(*a.shape, dtype=dtypes[a.dtype]) for name, a in inputs.items()}
    arguments = [f'%{n}: {t} {{te.name = "{n}"}}' for n, t in types.items() if "." not in n]
    results = [f'{types["grad." + n]} {{te.name = "{n}"}}' for n in outputs]
    returned = ", ".join(f"%{n}" for n in outputs)
    return f"""func.func @forward({", ".join(arguments)}) -> ({", ".join(results)}) {{
      {body}
      return {returned} : {", ".join(types["grad." + n] for n in outputs)}
    }}"""


def run_step(backend, recipe, inputs, body, outputs=("y",)):
    """Leaves the amaxes pending, in the first column of the history."""
    source = forward(inputs, body, outputs)
    # A delayed scale of 1 makes the codes easy to predict.
    flags = "--recipe", *recipe.split(), *(["--te-exact"] if recipe == "delayed" else [])
    return backend.run(source, inputs, *flags, "--entries", "forward,backward")


def rounded(values):
    return values.astype(BF16).astype(np.float32)


def pick(point, v):
    return v if point == "v" else rounded(v)


def exact_weight(rng, rows):
    weight = (0.3 * rng.standard_normal((rows, N))).astype(E4M3).astype(BF16)
    weight[0, 0] = UNIT
    return weight


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu_slope(x):
    return x * sigmoid(x) * (1 - sigmoid(x)) + sigmoid(x)


def count_differences(actual, expected):
    return np.count_nonzero(actual.astype(np.float32) != rounded(expected))


def assert_fits_only(actual, predictions, expected):
    misses = {point: count_differences(actual, p) for point, p in predictions.items()}
    assert [point for point, count in misses.items() if count <= STRAY] == [expected], misses


def assert_cast(shown, v, fp8, recipe, expected, recorded_amax):
    """`shown` is UNIT times the decoded cast of `v`; `expected` reads "amax from/codes from"."""

    def predict(amax_point, codes_point):
        largest = np.float32(LARGEST[fp8])
        scale = largest / np.abs(pick(amax_point, v)).max() if recipe == "current" else 1
        codes = np.clip(pick(codes_point, v) * scale, -largest, largest).astype(fp8)
        return codes.astype(np.float32) * UNIT / np.float32(scale)

    amax_point = expected[0]
    amax_points = "vr" if recipe == "current" else amax_point
    predictions = {f"{a}/{c}": predict(a, c) for a in amax_points for c in "vr"}
    assert_fits_only(shown, predictions, expected)
    if recipe == "delayed":
        # The first step's scale is 1, so the amax shows only in the history.
        amaxes = {point: np.abs(pick(point, v)).max() for point in "vr"}
        fits = [p for p, amax in amaxes.items() if abs(recorded_amax() / amax - 1) < 2e-6]
        assert fits == [amax_point], (recorded_amax(), amaxes)


def assert_block_cast(shown, v, cast, expected):
    """Only NVFP4 has an amax that could be taken from other values than those that it encodes."""

    def predict(amax_point, codes_point):
        return UNIT * round_trip(pick(codes_point, v), cast, amax=np.abs(pick(amax_point, v)).max())

    points = ("v/v", "v/r", "r/r") if cast.scales == E4M3 else ("v/v", "r/r")
    assert_fits_only(shown, {point: predict(*point.split("/")) for point in points}, expected)


def norm(rng):
    x, gamma = normal(rng, (N, N)), normal(rng, (N,))
    wide = x.astype(np.float32)
    v = wide / np.sqrt(np.mean(wide**2, axis=1, keepdims=True) + np.float32(1e-5))
    body = f"%p = te.norm rms %x, %gamma : ({SQUARE}, {VECTOR}) -> {SQUARE}"
    return {"x": x, "gamma": gamma}, body, v * gamma.astype(np.float32)


def plain_activation(rng):
    x = normal(rng, (N, N))
    a = x.astype(np.float32)
    return {"x": x}, f"%p = te.activation silu %x : ({SQUARE}) -> {SQUARE}", a * sigmoid(a)


def gated_activation(rng):
    x = normal(rng, (N, 2 * N))
    a, b = np.split(x.astype(np.float32), 2, axis=1)
    body = f"%p = te.activation swiglu %x : ({tensor(N, 2 * N)}) -> {SQUARE}"
    return {"x": x}, body, a * sigmoid(a) * b


def gemm(rng, attributes=""):
    w, bias = exact_weight(rng, N), normal(rng, (N,))
    body = f"""%p = te.dense %x, %w, %bias contract [1] x [1] {attributes}
        : ({SQUARE}, {SQUARE}, {VECTOR}) -> {SQUARE}"""
    v = UNIT * w.astype(np.float32).T + bias.astype(np.float32)
    return {"x": IDENTITY, "w": w, "bias": bias}, body, v


def gemm_with_quantized_output(rng):
    return gemm(rng, "{quantized_output}")


def run_forward_cast(backend, rng, recipe, producer, outputs=("y",)):
    inputs, body, v = producer(rng)
    inputs |= {"identity": IDENTITY} | {f"grad.{name}": IDENTITY for name in outputs}
    body += f"\n%y = te.dense %p, %identity contract [1] x [1] : ({SQUARE}, {SQUARE}) -> {SQUARE}"
    return run_step(backend, recipe, inputs, body, outputs), v


@pytest.mark.parametrize(
    ("recipe", "cast", "producer", "expected"),
    [
        ("block", BLOCK, norm, "r/r"),
        ("block", BLOCK, gated_activation, "r/r"),
        ("mxfp8", MXFP8, norm, "r/r"),
        ("mxfp8", MXFP8, plain_activation, "r/r"),
        ("nvfp4", NVFP4, gated_activation, "r/r"),
        ("nvfp4 --hadamard=false", NVFP4, norm, "r/r"),
        ("nvfp4 --hadamard=false", NVFP4, gated_activation, "v/r"),
    ],
)
def test_forward_block_cast(backend, rng, recipe, cast, producer, expected):
    results, v = run_forward_cast(backend, rng, recipe, producer)
    assert_block_cast(results["y"], v, cast, expected)


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@pytest.mark.parametrize(
    ("producer", "outputs", "delayed", "current"),
    [
        pytest.param(norm, ("y",), "v/v", "r/r", id="norm"),
        pytest.param(norm, ("y", "p"), "r/r", "r/r", id="returned_norm"),
        pytest.param(plain_activation, ("y",), "v/v", "v/r", id="plain_activation"),
        pytest.param(gated_activation, ("y",), "v/v", "v/r", id="gated_activation"),
        pytest.param(gemm_with_quantized_output, ("y",), "v/v", "r/r", id="quantized_output"),
        pytest.param(gemm, ("y",), "r/r", "r/r", id="gemm"),
    ],
)
def test_forward_cast(backend, rng, recipe, producer, outputs, delayed, current):
    results, v = run_forward_cast(backend, rng, recipe, producer, outputs)
    expected = delayed if recipe == "delayed" else current
    # The last layer's slots are its input, weight and output gradient.
    assert_cast(results["y"], v, E4M3, recipe, expected, lambda: results["amax_history"][-3, 0])
    # The weight gradient reads the columnwise copy, which must hold the same codes.
    assert count_differences(results["grad.identity"], results["y"]) == 0


def run_backward_cast(backend, rng, recipe, has_norm, kind, exact_in_fp4=False):
    width = 2 * N if kind == "swiglu" else N
    inputs = {
        "x": IDENTITY,
        # The norm of a row of the identity is the root of N; this gamma gives `x` back.
        "gamma": np.full(N, UNIT / np.sqrt(N), BF16),
        "w": rng.choice(FP4_WEIGHTS, (width, N)) if exact_in_fp4 else exact_weight(rng, width),
        "bias": np.zeros(width, BF16),
        "one": np.eye(N, dtype=BF16),
        "grad.y": normal(rng, (N, N)),
    }
    wide = tensor(N, width)
    body = f"""
      %normed = te.norm rms %x, %gamma {{epsilon = 0.0 : f32}} : ({SQUARE}, {VECTOR}) -> {SQUARE}
      %h = te.dense {"%normed" if has_norm else "%x"}, %w, %bias contract [1] x [1]
          : ({SQUARE}, {tensor(width, N)}, {tensor(width)}) -> {wide}
      %a = te.activation {kind} %h : ({wide}) -> {SQUARE}
      %y = te.dense %a, %one contract [1] x [1] {{recipe = #te.recipe<bf16>}}
          : ({SQUARE}, {SQUARE}) -> {SQUARE}"""
    results = run_step(backend, recipe, inputs, body)

    h, dz = UNIT * inputs["w"].astype(np.float32).T, inputs["grad.y"].astype(np.float32)
    if kind == "swiglu":
        a, b = np.split(h, 2, axis=1)
        v = np.hstack([silu_slope(a) * dz * b, dz * (a * sigmoid(a))])
    else:
        v = silu_slope(h) * dz
    return results, v


PLAIN_NVFP4 = "nvfp4 --hadamard=false --stochastic-rounding=false"


@pytest.mark.parametrize(
    ("recipe", "cast", "has_norm", "kind", "expected", "bias"),
    [
        ("block", BLOCK, True, "silu", "r/r", "r"),
        ("mxfp8", MXFP8, True, "silu", "r/r", "v"),
        ("mxfp8", MXFP8, False, "swiglu", "r/r", "r"),
        (PLAIN_NVFP4, NVFP4, True, "silu", "r/r", "r"),
        (PLAIN_NVFP4, NVFP4, False, "silu", "v/r", "r"),
    ],
)
def test_backward_block_cast(backend, rng, recipe, cast, has_norm, kind, expected, bias):
    results, v = run_backward_cast(backend, rng, recipe, has_norm, kind, exact_in_fp4=True)
    assert_block_cast(results["grad.w"].T, v, cast.but(columnwise=True), expected)
    assert_fits_only(results["grad.bias"], {p: pick(p, v).sum(axis=0) for p in "vr"}, bias)


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@pytest.mark.parametrize(
    ("has_norm", "kind", "delayed", "current", "delayed_bias"),
    [
        pytest.param(True, "silu", "v/v", "r/r", "v", id="mlp_plain"),
        pytest.param(True, "swiglu", "r/r", "r/r", "r", id="mlp_gated"),
        pytest.param(False, "silu", "v/v", "v/r", "v", id="alone_plain"),
        pytest.param(False, "swiglu", "v/v", "v/r", "r", id="alone_gated"),
    ],
)
def test_backward_cast_and_bias_gradient(
    backend, rng, recipe, has_norm, kind, delayed, current, delayed_bias
):
    results, v = run_backward_cast(backend, rng, recipe, has_norm, kind)
    expected = delayed if recipe == "delayed" else current
    shown = results["grad.w"].T
    assert_cast(shown, v, E5M2, recipe, expected, lambda: results["amax_history"][2, 0])

    sums = {point: pick(point, v).sum(axis=0) for point in "vr"}
    assert_fits_only(results["grad.bias"], sums, delayed_bias if recipe == "delayed" else "r")


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current"])
def test_fp32_bias_is_rounded_only_beside_quantized_operands(backend, rng, recipe):
    zeros, bias = np.zeros((N, N), np.float32), rng.standard_normal(N, np.float32)
    dy = np.zeros_like(zeros)
    dy[5] = rng.standard_normal(N, np.float32)
    square = tensor(N, N, dtype="f32")
    body = f"""%y = te.dense %x, %w, %bias contract [1] x [1]
        : ({square}, {square}, {tensor(N, dtype="f32")}) -> {square}"""
    results = run_step(backend, recipe, {"x": zeros, "w": zeros, "bias": bias, "grad.y": dy}, body)

    assert_identical(results["y"][0], bias if recipe == "bf16" else rounded(bias))
    assert_identical(results["grad.bias"], dy[5])
