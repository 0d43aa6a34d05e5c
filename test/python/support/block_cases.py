"""Programs for the block-scaled casts, the conversions between them, and their GEMMs."""

from dataclasses import dataclass, replace

import numpy as np

from harness import normal
from kernel_cases import DIRECTIONS, EXACT, FP32, TENSOR_CORES, Case, live_rows, producers, seed_of
from program_builder import DTYPES, SCALAR, Program, Type

COUNTS = Type((3,), "i64")


@dataclass(frozen=True)
class Scheme:
    """One way to cast in blocks. `options` are attributes of te.block_quantize."""

    codes: str
    length: int
    scale: str
    square: bool = False
    swizzled: bool = False
    options: tuple = ()
    # For FP4: the transform of the columnwise copy, and stochastic rounding.
    hadamard: bool = False
    stochastic: bool = False

    def type_of(self, tensor, direction):
        across = self.length if self.square else 1
        rows, columns = (across, self.length) if direction == "rowwise" else (self.length, across)
        layout = f"{direction}, {rows}x{columns}x{self.scale}{', swizzled' * self.swizzled}"
        return tensor.of(self.codes, layout)

    def cast(self, program, x, direction, seed=None, *, counts=False):
        operands, syntax, options = [x], "block_quantize $", list(self.options)
        hadamard = self.hadamard and direction == "columnwise"
        if self.codes == "f4E2M1FN":
            operands.append(program.op("amax $" + " {hadamard}" * hadamard, [x], SCALAR))
            syntax += " amax $"
        if self.stochastic:
            operands.append(seed)
            syntax += " seed $"
            options.append(f"stream = {DIRECTIONS.index(direction) + 3}")
        syntax += " {" + ", ".join(options + ["hadamard"] * hadamard) + "}"
        return program.op(syntax, operands, self.type_of(x.type, direction), *[COUNTS] * counts)

    def output_copies(self, program, name, x, seed, *, counts=False):
        for direction in DIRECTIONS:
            copy = self.cast(program, x, direction, seed, counts=counts)
            if counts:
                copy, numbers = copy
                program.output(f"{name}.{direction}.counts", numbers)
            program.output(f"{name}.{direction}", copy)


BLOCK = Scheme("f8E4M3FN", 128, "f32", options=("power_of_two",))
MXFP8 = Scheme("f8E4M3FN", 32, "f8E8M0FNU")
NVFP4 = Scheme("f4E2M1FN", 16, "f8E4M3FN")
SCHEMES = {
    "lines": BLOCK,
    "exact_lines": Scheme("f8E5M2", 128, "f32", options=("epsilon = 0.5 : f32",)),
    "squares": replace(BLOCK, square=True),
    "mxfp8": MXFP8,
    "swizzled_mxfp8": replace(MXFP8, codes="f8E5M2", swizzled=True),
    "nvfp4": NVFP4,
    "nvfp4_squares": replace(NVFP4, square=True, swizzled=True),
    "nvfp4_gradient": replace(NVFP4, hadamard=True, stochastic=True, swizzled=True),
}


def varied(rng, live):
    """Magnitudes differ from row to row and from column to column, so no two blocks are alike."""
    exponents = rng.integers(-4, 5, (*live[:-1], 1)) + rng.integers(-4, 5, live[-1])
    return np.ldexp(normal(rng, live, np.float32), exponents)


def block_casts(widths, dtypes, *, counts):
    program = Program(batch=3, seq=50)
    seed = seed_of(program)
    for index, (name, scheme) in enumerate(SCHEMES.items()):
        shape = ["batch", "seq", widths[index % len(widths)]]
        x = program.input(f"{name}.x", shape, dtypes[index % len(dtypes)], varied)
        scheme.output_copies(program, name, x, seed, counts=counts)
    return program


def special_values(kind):
    """A 256x256 matrix of BF16."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    ordered = patterns.view(DTYPES["bf16"]).reshape(256, 256)
    if kind == "ordered":
        return ordered
    if kind == "mixed":
        # An odd factor permutes the patterns, and puts huge, tiny and non-finite in one block.
        return (patterns * np.uint16(40503)).view(DTYPES["bf16"]).reshape(256, 256)
    with np.errstate(invalid="ignore"):
        wide = ordered.astype(np.float32)
        if kind == "tiny":
            return np.where(np.abs(wide) < 1e-36, wide, 0).astype(DTYPES["bf16"])
        # Ties of every format in blocks of like magnitude, between blocks of zeros.
        return np.where((np.abs(wide) > 2**-6) & (np.abs(wide) < 2**6), wide, 0)


def special_block_casts(kind):
    program = Program()
    seed = seed_of(program)
    for name in ("lines", "exact_lines", "squares", "mxfp8", "nvfp4", "nvfp4_gradient"):
        # An input of its own keeps each scheme in its own kernel.
        x = program.constant(f"{name}.x", special_values(kind), "bf16")
        SCHEMES[name].output_copies(program, name, x, seed, counts=True)
    return program


def fused_block_casts(rows, columns, head, schemes):
    """Each producer before the cast of a scheme, and the same casts of given values."""
    fused, alone = Program(rows=rows), Program(rows=rows)
    seeds = seed_of(fused), seed_of(alone)
    values = producers(fused, "fused", "bf16", columns, head, seeds[0])
    parts = [fused.input(f"part{width}", ["rows", width], "bf16") for width in (columns, head)]
    values["concat"] = fused.op(
        "concat @ axis 1", parts, parts[0].type.with_columns(columns + head)
    )
    for (name, value), scheme in zip(values.items(), schemes, strict=True):
        fused.output(name, value)
        SCHEMES[scheme].output_copies(fused, name, value, seeds[0])
        given = alone.input(name, value.type.shape, "bf16")
        SCHEMES[scheme].output_copies(alone, name, given, seeds[1])
    return fused, alone


def conversions(columns):
    """The casts that make quantized values, and a program that takes those as its inputs."""
    casts, program = Program(rows=150), Program(rows=150)
    seed = seed_of(casts)
    targets = {"lines": replace(MXFP8, swizzled=True), "squares": MXFP8, "mxfp8": BLOCK}
    for index, (name, scheme) in enumerate(SCHEMES.items()):
        x = casts.input(f"{name}.x", ["rows", columns], "bf16", varied)
        scheme.output_copies(casts, name, x, seed)
        for turn, direction in enumerate(DIRECTIONS):
            port = f"{name}.{direction}"
            copy = program.quantized_input(port, scheme.type_of(x.type, direction))
            wide = x.type.of(("bf16", "f32", "f16")[(index + turn) % 3])
            if name in targets:
                other = targets[name].type_of(x.type, DIRECTIONS[(index + turn) % 2])
                syntax = f"requantize $ via {wide.dtype} {{{', '.join(targets[name].options)}}}"
                recoded, decoded = program.op(syntax, [copy], other, wide)
                program.output(f"{port}.recoded", recoded)
            else:
                blocks_only = " {blocks_only}" * (name == "nvfp4_gradient")
                decoded = program.op(f"dequantize ${blocks_only}", [copy], wide)
            program.output(f"{port}.decoded", decoded)
            if name in ("mxfp8", "nvfp4"):
                tiled = replace(scheme, swizzled=True).type_of(x.type, direction)
                program.output(f"{port}.swizzled", program.op("swizzle $", [copy], tiled))
    return casts, program


def block_layers():
    """A ragged layer, and one that joins three weights, of which the last fills no tile."""
    program = Program(rows=141)
    operands = [
        program.input("ragged.x", ["rows", 150], "bf16", varied),
        program.parameter("ragged.weight", [150, 137], "bf16"),
        program.parameter("ragged.bias", [137], "bf16"),
    ]
    ragged = 'dense @ contract [1] x [0] {layer = "ragged"}'
    program.output("ragged", program.op(ragged, operands, Type(("rows", 137), "bf16")))

    widths = {"q": 128, "k": 128, "v": 48}
    weights = [program.parameter(name, [width, 272], "bf16") for name, width in widths.items()]
    total = sum(widths.values())
    operands = [
        program.input("joint.x", ["rows", 272], "bf16", varied),
        program.op("concat @ axis 0", weights, Type((total, 272), "bf16")),
        program.parameter("joint.bias", [total], "bf16"),
    ]
    joint = 'dense @ contract [1] x [1] {layer = "joint"}'
    program.output("joint", program.op(joint, operands, Type(("rows", total), "bf16")))
    return program


def layers_case(recipe, *flags):
    flags = ("--recipe", recipe, *flags)
    return Case(block_layers(), FP32, live_rows(0, 3, 128, 132), flags, gpu_tolerance=TENSOR_CORES)


_TOKENS = tuple({"batch": b, "seq": s} for b, s in [(0, 5), (1, 1), (1, 17), (3, 43)])

BLOCK_CASES = {
    "block_casts": Case(block_casts([256], ["bf16"], counts=False), EXACT, _TOKENS, trains=False),
    "ragged_block_casts": Case(
        block_casts([137, 50, 1, 264, 33], ["f16", "bf16", "f32"], counts=True),
        EXACT,
        _TOKENS,
        trains=False,
    ),
    **{
        f"{kind}_values_in_blocks": Case(special_block_casts(kind), EXACT, trains=False)
        for kind in ("ordered", "mixed", "tiny", "moderate")
    },
    **{f"dense_{recipe}": layers_case(recipe) for recipe in ("block", "mxfp8", "nvfp4")},
}
