"""Programs that between them reach every op, option and awkward size of the generated kernels.

Each holds many independent ops, because starting a process costs more than running them.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from harness import normal
from program_builder import DTYPES, SCALAR, Program, Type
from te_mlir.dialects.te import Activation

FLOATS = ("bf16", "f16", "f32")
FP8 = ("f8E4M3FN", "f8E5M2")
DIRECTIONS = ("rowwise", "columnwise")

GATED = tuple(kind for kind in map(str, Activation) if kind.endswith("glu"))
PLAIN = tuple(kind for kind in map(str, Activation) if kind not in GATED)


def seed_of(program):
    """Both words have bits set in both halves."""
    return program.constant("seed", [-0x1234_5678_9ABC_DEF0, 0x7_0000_0005], "i64")


def _positions(program, rows, limit, name="positions"):
    return program.input(name, rows, "i32", lambda rng, live: rng.integers(0, limit, live))


def _activation(program, kind, x, attributes="", dtype=None):
    columns = x.type.shape[-1] // (2 if kind in GATED else 1)
    result = x.type.with_columns(columns).of(dtype or x.type.dtype)
    return program.op(f"activation {kind} $ {attributes}", [x], result)


def activations(dtype, columns):
    program = Program(rows=19)
    variants = [(kind, kind, "") for kind in PLAIN + GATED] + [
        ("own_limit", "clamped_swiglu", "{parameters = array<f32: 1.5, 1.25, 0.5>}"),
        ("own_betas", "situ_glu", "{parameters = array<f32: 2.0, 3.0>}"),
    ]
    for name, kind, attributes in variants:
        width = columns * (2 if kind in GATED else 1)
        x = program.input(f"{name}.x", ["rows", width], dtype, scale=3)
        program.output(name, _activation(program, kind, x, attributes))
    return program


def norms(rows, shapes):
    """Each shape is a width and a number of heads. Types and options vary from norm to norm."""
    program = Program(rows=rows)
    for index, (width, heads) in enumerate(shapes):
        for other, kind in enumerate(("layer", "rms")):
            name, dtype = f"{kind}_{heads}x{width}", FLOATS[(index + other) % 3]
            # A mean of its own for each row.
            x = program.input(
                f"{name}.x",
                ["rows", heads * width],
                dtype,
                lambda rng, live: normal(rng, live, np.float32) + normal(rng, (live[0], 1)),
            )
            operands = [x, program.parameter(f"{name}.gamma", [width], dtype)]
            if kind == "layer" and index % 4 != 3:
                operands.append(program.parameter(f"{name}.beta", [width], dtype))
            options = "{zero_centered, epsilon = 1.0e-2 : f32}" if (index + other) % 2 else ""
            program.output(name, program.op(f"norm {kind} @ {options}", operands, x.type))
    return program


def ropes():
    program = Program(batch=2, seq=21)
    positions = _positions(program, ["batch", "seq"], 131072)
    variants = [
        (size, heads, options)
        for size, heads in [(6, 5), (64, 3), (80, 2), (128, 9), (256, 1)]
        for options in ("", ", interleaved")
    ] + [
        (64, 2, ", rotary_dim = 16"),
        (80, 3, ", rotary_dim = 20, base = 5.0e5"),
        (80, 3, ", rotary_dim = 32, inverse"),
        (128, 2, ", rotary_dim = 36, interleaved"),
        (7, 3, ", rotary_dim = 4, frequencies = array<f32: 0.5, 0.001>"),
        (512, 2, ""),
    ]
    for index, (size, heads, options) in enumerate(variants):
        name = f"rope{index}_{heads}x{size}"
        x = program.input(f"{name}.x", ["batch", "seq", heads * size], FLOATS[index % 3])
        turned = program.op(f"rope @ {{head_dim = {size}{options}}}", [x, positions], x.type)
        program.output(name, turned)
    return program


def exact_ops():
    """No value here is a sum of more than two terms, nor is any gradient."""
    program = Program(batch=3, seq=23)
    seed = seed_of(program)
    for stream, (dtype, columns) in enumerate([("bf16", 264), ("f16", 37), ("f32", 1)]):

        def fresh(name, dtype=dtype, columns=columns):
            return program.input(f"{name}_{dtype}", ["batch", "seq", columns], dtype)

        a, b = fresh("lhs"), fresh("rhs")
        program.output(f"add_{dtype}", program.op("add @", [a, b], a.type))
        dropout = f"dropout @ {{rate = 0.3 : f32, stream = {stream}}}"
        dropped = program.op(dropout, [fresh("kept"), seed], a.type)
        program.output(f"dropout_{dtype}", program.op("add @", [dropped, fresh("skip")], a.type))
        other = a.type.of(FLOATS[stream - 1])
        program.output(f"convert_{dtype}", program.op("convert $", [fresh("converted")], other))
        program.output(f"returned_{dtype}", fresh("passed"))
        fresh("unused")

    for name, first, second in [("even", 64, 24), ("odd", 13, 30)]:
        a = program.input(f"{name}.a", ["batch", "seq", first], "bf16")
        b = program.input(f"{name}.b", ["batch", "seq", second], "bf16")
        joined = program.op("concat @ axis 2", [a, b], a.type.with_columns(first + second))
        dropped = program.op("dropout @ {rate = 0.5 : f32}", [joined, seed], joined.type)
        program.output(name, program.op(f"slice $ axis 2 from {second}", [dropped], a.type))

    a, b = (program.input(f"stacked.{rows}", [rows, 12], "f16") for rows in (5, 8))
    stacked = program.op("concat @ axis 0", [a, b], Type((13, 12), "f16"))
    middle = program.op("slice $ axis 0 from 3", [stacked], Type((7, 12), "f16"))
    program.output("stacked", program.op("reshape $", [middle], Type((21, 4), "f16")))
    cube = program.input("cube", [5, 33, 7], "f32")
    program.output("turned", program.op("transpose $ [2, 0, 1]", [cube], Type((7, 5, 33), "f32")))
    swapped = program.input("unswapped", ["batch", "seq", 6], "bf16")
    result = Type(("seq", "batch", 6), "bf16")
    program.output("swapped", program.op("transpose $ [1, 0, 2]", [swapped], result))
    return program


def bias_adds():
    """Enough rows that the gradients' sums span several blocks."""
    program = Program(rows=700)
    for dtype, columns in [("bf16", 520), ("f16", 13), ("f32", 1)]:
        x = program.input(f"{dtype}.x", ["rows", columns], dtype)
        bias = program.parameter(f"{dtype}.bias", [columns], dtype)
        program.output(dtype, program.op("add @", [x, bias], x.type))
    return program


def _cast(program, name, x, fp8, scale=None, directions=DIRECTIONS, options=""):
    """Outputs the codes and the amax of `x`. Without a `scale` this is current scaling."""
    amax = program.op("amax $", [x], SCALAR)
    scale = scale or program.op(f"compute_scale $ for {fp8} {options}", [amax], SCALAR)
    copies = program.op("quantize @", [x, scale], *(x.type.of(fp8, d) for d in directions))
    copies = copies if isinstance(copies, list) else [copies]
    for direction, copy in zip(directions, copies, strict=True):
        program.output(f"{name}.{direction}", copy)
    program.output(f"{name}.amax", amax)
    return copies


def casts():
    program = Program(rows=150)
    given = program.constant("scale", np.float32(117.3), "f32")
    variants = [
        ("bf16", 256, DIRECTIONS, ""),
        ("f16", 50, DIRECTIONS, "{power_of_two}"),
        ("f32", 1, DIRECTIONS, "{epsilon = 8.0 : f32}"),
        ("bf16", 136, ["rowwise"], ""),
        ("f32", 129, ["columnwise"], ""),
    ]
    for index, (dtype, columns, directions, options) in enumerate(variants):
        for other, scale in enumerate([None, given]):
            name = f"{dtype}_{columns}_{'given' if scale else 'current'}"
            x = program.input(f"{name}.x", ["rows", columns], dtype)
            copies = _cast(program, name, x, FP8[(index + other) % 2], scale, directions, options)
            program.output(f"{name}.decoded", program.op("dequantize $", copies[-1:], x.type))
    return program


def special_casts():
    """Every 16-bit pattern, so every tie, subnormal, infinity and NaN, and so every FP8 code."""
    program = Program()
    one = program.constant("one", np.float32(1), "f32")
    patterns = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
    for dtype, fp8 in itertools.product(("bf16", "f16"), FP8):
        name = f"{dtype}_{fp8}"
        x = program.constant(f"{name}.x", patterns.view(DTYPES[dtype]), dtype)
        copies = _cast(program, name, x, fp8, one)
        program.output(f"{name}.decoded", program.op("dequantize $", copies[:1], x.type.of("f32")))
    # The neighbours in FP32 of each tie between two BF16 or FP16 values.
    ties = patterns.astype(np.uint32) << 16 | np.resize([0x7FFF, 0x8000, 0x8001, 0x1000, 1], 256)
    wide = program.constant("wide", ties.astype(np.uint32).view(np.float32), "f32")
    for dtype in ("bf16", "f16"):
        program.output(f"narrowed_{dtype}", program.op("convert $", [wide], wide.type.of(dtype)))
    for name, fill in [("zero", 0), ("tiny", 1e-37), ("infinite", np.inf), ("nan", np.nan)]:
        x = program.constant(f"{name}.x", np.full((3, 20), fill, np.float32), "f32")
        _cast(program, name, x, FP8[0], directions=["rowwise"])
    return program


def producers(program, prefix, dtype, columns, head, seed):
    """A value of each kind that a cast can follow in one kernel, by name."""

    def fresh(name, width=columns):
        return program.input(f"{prefix}.{name}", ["rows", width], "bf16")

    positions = _positions(program, ["rows"], 4096, f"{prefix}.positions")
    gamma = program.input(f"{prefix}.gamma", [columns], "bf16")
    same, double = Type(("rows", columns), dtype), Type(("rows", 2 * columns), dtype)
    norm_inputs = [fresh("norm.grad"), fresh("norm.x"), gamma]
    gate_inputs = [fresh("gate.grad"), fresh("gate.x", 2 * columns)]
    norm_grad, gamma_grad = program.op("norm_grad rms @", norm_inputs, same, gamma.type)
    program.output(f"{prefix}.gamma_grad", gamma_grad)
    values = {
        "norm": program.op("norm layer @", [fresh("x"), gamma, gamma], same),
        "norm_grad": norm_grad,
        "swiglu": _activation(program, "swiglu", fresh("gate", 2 * columns), dtype=dtype),
        "swiglu_grad": program.op("activation_grad swiglu @", gate_inputs, double),
        "rope": program.op(f"rope @ {{head_dim = {head}}}", [fresh("heads"), positions], same),
        "dropout": program.op("dropout @ {rate = 0.1 : f32}", [fresh("kept"), seed], same),
    }
    # One rounded term that falls the other way would move a sum too far, so those terms are exact.
    terms = values["swiglu_grad" if dtype == "f32" else "dropout"]
    sums = program.op("column_sum $", [terms], Type(terms.type.shape[-1:], "f32"))
    program.output(f"{prefix}.bias_grad", sums)
    return values


def fused_casts(rows, columns, head):
    """Each kind of producer before a cast, with and without a rounding between the two."""
    program = Program(rows=rows)
    given, seed = program.constant("scale", np.float32(37.5), "f32"), seed_of(program)
    for recipe, dtype, scale in [("delayed", "f32", given), ("current", "bf16", None)]:
        for name, value in producers(program, recipe, dtype, columns, head, seed).items():
            _cast(program, f"{recipe}.{name}", value, FP8[name.endswith("grad")], scale)
    return program


def dense_layers(dtype):
    program = Program(batch=2, seq=65)
    variants = [
        ("round", ["batch", "seq", 64], [96, 64], [2], [1], True),
        ("ragged", ["batch", "seq", 50], [37, 50], [2], [1], True),
        ("inputs_first", ["seq", 24], [24, 40], [1], [0], False),
        ("single", ["seq", 1], [1, 1], [1], [1], True),
        ("two_contracted", ["batch", "seq", 3, 7], [3, 7, 10], [2, 3], [0, 1], True),
        ("two_free", ["seq", 9], [9, 2, 5], [1], [0], True),
        ("crossed", [6, 11, 5], [5, 13, 6], [0, 2], [2, 0], False),
    ]
    for name, shape, weight_shape, summed, weight_summed, has_bias in variants:
        kept = [size for axis, size in enumerate(shape) if axis not in summed]
        features = [size for axis, size in enumerate(weight_shape) if axis not in weight_summed]
        operands = [
            program.input(f"{name}.x", shape, dtype),
            program.parameter(f"{name}.weight", weight_shape, dtype),
        ]
        if has_bias:
            operands.append(program.parameter(f"{name}.bias", features, dtype))
        syntax = f'dense @ contract {summed} x {weight_summed} {{layer = "{name}"}}'
        program.output(name, program.op(syntax, operands, Type((*kept, *features), dtype)))
    return program


# Heads, key and value heads, the sizes of both kinds of head, and options.
ATTENTION_OPTIONS = {
    "open": (2, 2, 16, 16, ""),
    "causal": (4, 2, 64, 64, ", causal = true"),
    "bottom_right": (2, 1, 32, 32, ", causal = true, bottom_right = true"),
    "sliding": (1, 1, 128, 128, ", causal = true, window_left = 9, scale = 0.05 : f32"),
    "lengths": (2, 1, 32, 32, ", causal = true"),
}
ODD_ATTENTION_OPTIONS = {
    "band": (3, 1, 6, 10, ", window_left = 2, window_right = 35"),
    "lengths_bottom_right": (
        1,
        1,
        1,
        3,
        ", bottom_right = true, window_left = 4, window_right = 1",
    ),
    "dropout": (2, 1, 7, 5, ", dropout = 0.25 : f32"),
    "wide": (1, 1, 259, 300, f", causal = true, window_left = {2**63 - 1}"),
}


def attention(program, name, dtype, variant):
    heads, kv_heads, size, value_size, options = variant
    operands = [
        program.input(f"{name}.q", ["batch", "queries", heads * size], dtype),
        program.input(f"{name}.k", ["batch", "keys", kv_heads * size], dtype),
        program.input(f"{name}.v", ["batch", "keys", kv_heads * value_size], dtype),
    ]
    syntax = "attention $, $, $"
    if name.startswith("lengths"):
        syntax += " lengths $, $"
        operands += [
            program.lengths(f"{name}.query_lengths", [33, 7, 2], "queries"),
            program.lengths(f"{name}.key_lengths", [20, 34, 0], "keys"),
        ]
    if "dropout" in options:
        syntax += " seed $"
        operands.append(seed_of(program))
    syntax += f" <heads = {heads}, kv_heads = {kv_heads}{options}>"
    result = operands[0].type.with_columns(heads * value_size)
    statistics = Type(("batch", heads, "queries"), "f32")
    program.output(name, program.op(syntax, operands, result, statistics)[0])


def attentions(dtype, variants):
    program = Program(batch=3, queries=40, keys=40)
    for name, variant in variants.items():
        attention(program, name, dtype, variant)
    return program


@dataclass(frozen=True)
class Tolerance:
    """How far results may be from the interpreter's, given inputs of the order of one.

    Arithmetic may move each element by `slack` times the tensor's largest. The final rounding may
    then fall the other way, by one step of the result's type, in a share `flips` of the elements.
    """

    slack: float
    flips: float = 1.0


EXACT = Tolerance(0, flips=0)
# Reordering a sum of n <= 2^14 FP32 terms moves it by about 2^-24 sqrt(n), and the GPU's
# exponential and sine are good to 2^-20. A rounding that is added or lost flips a quarter of all.
FP32 = Tolerance(2**-16, flips=0.01)
# Tensor cores keep 10 bits of an FP32 operand, and 13 of a running sum of FP8 products.
TENSOR_CORES = Tolerance(2**-8)
# Attention's gradient reads its rounded output, and cuDNN also rounds the probabilities and their
# gradients: a few roundings of half a step each, allowed two steps in all.
ROUNDED_ATTENTION = {"bf16": Tolerance(2**-6), "f16": Tolerance(2**-9)}


@dataclass(frozen=True)
class Case:
    program: Program
    tolerance: Tolerance
    # Live sizes to run besides the bounds.
    sizes: tuple = ()
    flags: tuple = ()
    # Whether the program is differentiated, or run as it is written.
    trains: bool = True
    gpu_tolerance: Tolerance | None = None

    @property
    def all_flags(self):
        return self.flags if self.trains else ("--as-is", *self.flags)


def live_rows(*counts):
    return tuple({"rows": count} for count in counts)


def _tokens(*pairs):
    return tuple({"batch": batch, "seq": seq} for batch, seq in pairs)


def _dense(dtype, recipe, *flags):
    flags = ("--recipe", recipe, *flags)
    sizes = _tokens((1, 1), (2, 17), (2, 0))
    return Case(dense_layers(dtype), FP32, sizes, flags, gpu_tolerance=TENSOR_CORES)


def _attention(dtype, variants, *lengths):
    sizes = tuple(dict(zip(("batch", "queries", "keys"), live, strict=True)) for live in lengths)
    return Case(attentions(dtype, variants), ROUNDED_ATTENTION.get(dtype, FP32), sizes)


CASES = {
    "activations_bf16": Case(activations("bf16", 64), FP32, live_rows(1)),
    "activations_f16": Case(activations("f16", 25), FP32),
    "activations_f32": Case(activations("f32", 136), FP32),
    "narrow_norms": Case(
        norms(300, [(1, 1), (50, 1), (768, 1), (6, 5), (64, 3), (80, 2), (128, 5)]),
        FP32,
        live_rows(0, 1, 67),
    ),
    "wide_norms": Case(norms(9, [(4096, 1), (5120, 1), (1023, 1), (320, 3)]), FP32, live_rows(2)),
    "widest_norms": Case(norms(3, [(16384, 1)]), FP32),
    "ropes": Case(ropes(), FP32, _tokens((1, 1))),
    "exact_ops": Case(exact_ops(), EXACT, _tokens((0, 5), (1, 1), (2, 9))),
    "bias_adds": Case(bias_adds(), FP32, live_rows(0, 257)),
    "casts": Case(casts(), EXACT, live_rows(0, 1, 129), trains=False),
    "special_casts": Case(special_casts(), EXACT, trains=False),
    "fused_casts": Case(fused_casts(150, 192, 64), FP32, live_rows(16), trains=False),
    "ragged_fused_casts": Case(fused_casts(83, 78, 26), FP32, live_rows(1), trains=False),
    "wide_fused_casts": Case(fused_casts(35, 4096, 128), FP32, trains=False),
    "dense_bf16": _dense("bf16", "bf16"),
    "dense_f32": _dense("f32", "bf16"),
    "dense_delayed": _dense("bf16", "delayed"),
    "dense_current": _dense("f16", "current"),
    "attention_f32": _attention(
        "f32", ATTENTION_OPTIONS | ODD_ATTENTION_OPTIONS, (2, 5, 37), (1, 35, 3), (2, 3, 0)
    ),
    "attention_bf16": _attention("bf16", ATTENTION_OPTIONS, (2, 5, 37), (3, 1, 1), (2, 0, 3)),
    "attention_f16": _attention("f16", {"causal": ATTENTION_OPTIONS["causal"]}, (1, 35, 3)),
}
