"""Programs that cast, decode and sum groups of rows, and which of their results are specified."""

from dataclasses import dataclass, replace

import numpy as np

from block_cases import COUNTS, SCHEMES, varied
from kernel_cases import DIRECTIONS, seed_of
from program_builder import Groups, Program, Type

TILE = 128
GROUPED_SCHEMES = {
    name: replace(scheme, swizzled=False) if scheme.codes == "f4E2M1FN" else scheme
    for name, scheme in SCHEMES.items()
}


@dataclass(frozen=True)
class Layout:
    """Where the groups lie among `rows` live rows."""

    sizes: tuple
    offsets: tuple
    rows: int

    @classmethod
    def equal(cls, count, size):
        return cls((size,) * count, tuple(range(0, count * size, size)), count * size)

    def float_rows(self):
        """Whether each row belongs to a group."""
        mask = np.zeros(self.rows, bool)
        for offset, size in zip(self.offsets, self.sizes, strict=True):
            mask[offset : offset + size] = True
        return mask

    def padded_rows(self, capacity, *, filled):
        """Whether each stored row holds a group's, or if `filled`, lies in one of its tiles."""
        tiles = [np.arange(-(-size // TILE) * TILE) < size for size in self.sizes]
        mask = np.concatenate(tiles) | filled
        return np.pad(mask, (0, capacity - len(mask)))


class GroupedProgram(Program):
    """Its tokens are NaN in the rows of no group.

    It has up to `rows` rows, which with `copies` come that many to a token. With `stacked_rows`
    instead, it takes stacked matrices.
    """

    def __init__(self, count, *, rows=None, copies=1, stacked_rows=None):
        super().__init__(**({"rows": rows // copies} if rows else {}))
        self.count, self.copies, self.layout, self.table = count, copies, None, []
        self.row_shape = ("rows", *[copies] * (copies > 1)) if rows else (count, stacked_rows)
        self.per_group = Type((count,), "f32")
        self.capacity = TILE * (
            -(-rows // TILE) + count if rows else count * -(-stacked_rows // TILE)
        )
        self._choosers = {}
        if rows:
            sizes = self.input("sizes", [count], "i32", lambda *_: self.layout.sizes)
            offsets = self.input("offsets", [count], "i32", lambda *_: self.layout.offsets)
            self.table = [
                self.op("group_table $ at $", [sizes, offsets], Groups(count, self.row_shape))
            ]

    def tokens(self, name, columns, dtype):
        def draw(rng, live):
            values = varied(rng, live)
            values.reshape(-1, columns)[~self.layout.float_rows()] = np.nan
            return values

        return self.input(name, [*self.row_shape, columns], dtype, draw)

    def draw_for(self, rng, layout):
        self.layout = layout
        return self.draw(rng, {"rows": layout.rows // self.copies}, gradients=False)

    def grouped_op(self, syntax, operands, *types, attributes=()):
        syntax += " groups $" * len(self.table) + " {" + ", ".join(attributes) + "}"
        return self.op(syntax, [*operands, *self.table], *types)

    def grouped(self, type_):
        suffix = f"groups {self.count}" if self.table else "stacked"
        return replace(type_, direction=f"{type_.direction}, {suffix}")

    def amax(self, x, *, hadamard=False):
        return self.grouped_op("amax $", [x], self.per_group, attributes=["hadamard"] * hadamard)

    def cast(self, x, scale, dtype):
        types = [self.grouped(x.type.of(dtype, direction)) for direction in DIRECTIONS]
        return self.grouped_op("quantize $, $", [x, scale], *types)

    def block_cast(self, scheme, x, direction, seed, *, counts=False):
        operands, syntax, options = [x], "block_quantize $", list(scheme.options)
        hadamard = scheme.hadamard and direction == "columnwise"
        if scheme.codes == "f4E2M1FN":
            operands, syntax = [x, self.amax(x, hadamard=hadamard)], syntax + " amax $"
        if scheme.stochastic:
            operands, syntax = [*operands, seed], syntax + " seed $"
        types = [self.grouped(scheme.type_of(x.type, direction)), *[COUNTS] * counts]
        return self.grouped_op(
            syntax, operands, *types, attributes=options + ["hadamard"] * hadamard
        )

    def output_codes(self, name, copy):
        self.output(name, copy)
        layout = copy.type.direction
        columnwise = layout.startswith("columnwise")
        axis = int(columnwise and "E8M0" not in layout)

        def choose(array):
            mask = self.layout.padded_rows(self.capacity, filled=columnwise)
            if array.ndim == 1:
                return array.reshape(len(mask) // TILE, -1)[mask[::TILE]]
            return array.compress(mask[:: len(mask) // array.shape[axis]], axis)

        self._choosers[f"{name}.data"] = choose
        if "x" in layout:
            self._choosers[f"{name}.scale_inv"] = choose

    def output_decoded(self, name, copy, dtype):
        self.output(name, self.grouped_op("dequantize $", [copy], copy.type.of(dtype)))
        self._choosers[name] = lambda y: y.reshape(-1, y.shape[-1])[self.layout.float_rows()]

    def specified(self, outputs):
        return {name: self._choosers.get(name, np.asarray)(each) for name, each in outputs.items()}


def tensor_casts(program, widths):
    """Delayed and current scaling, with a scale and a slot for each group."""
    count = program.count
    scales = program.constant("scales", np.geomspace(0.1, 50, count + 2), "f32")
    x = program.tokens("delayed.x", widths[0], "bf16")
    scale = program.op("read_scale $[1]", [scales], program.per_group)
    for direction, copy in zip(DIRECTIONS, program.cast(x, scale, "f8E4M3FN"), strict=True):
        program.output_codes(f"delayed.{direction}", copy)
        program.output_decoded(f"delayed.{direction}.decoded", copy, "f32")

    x = program.tokens("current.x", widths[1], "f32")
    amax = program.amax(x)
    scale = program.op("compute_scale $ for f8E5M2", [amax], program.per_group)
    program.output("current.amax", amax)
    program.output("current.scale", scale)
    for direction, copy in zip(DIRECTIONS, program.cast(x, scale, "f8E5M2"), strict=True):
        program.output_codes(f"current.{direction}", copy)
    return program


def block_casts(program, widths, names=tuple(GROUPED_SCHEMES), *, counts=False):
    seed = seed_of(program)
    for index, name in enumerate(names):
        scheme = GROUPED_SCHEMES[name]
        # Swizzled scales have unspecified padding, unless the columns fill their tiles.
        width = TILE if scheme.swizzled else widths[index % len(widths)]
        x = program.tokens(f"{name}.x", width, ("bf16", "f32", "f16")[index % 3])
        for direction in DIRECTIONS:
            copy = program.block_cast(scheme, x, direction, seed, counts=counts)
            if counts:
                copy, numbers = copy
                program.output(f"{name}.{direction}.counts", numbers)
            program.output_codes(f"{name}.{direction}", copy)
            program.output_decoded(f"{name}.{direction}.decoded", copy, "f32")
    return program


def fused_casts(program, width):
    """Producers whose arithmetic is exact, so that their codes must be the interpreter's."""
    seed, sums = seed_of(program), Type((program.count, 2 * width), "f32")

    # An activation that is also a result, in all its rows.
    x = program.input("stored.x", [*program.row_shape, 2 * width], "bf16", varied)
    y = program.op("activation reglu $", [x], x.type.with_columns(width))
    program.output("stored", y)
    for direction in DIRECTIONS:
        program.output_codes(
            f"stored.{direction}", program.block_cast(SCHEMES["lines"], y, direction, seed)
        )

    def small_integers(rng, live):
        """Their sums have no rounding, whatever the order."""
        values = rng.integers(-8, 9, live).astype(np.float32)
        values[~program.layout.float_rows()] = np.nan
        return values

    for name in ("tensor", "mxfp8"):
        x = program.input(f"{name}.x", ["rows", 2 * width], "bf16", small_integers)
        grad = program.input(f"{name}.grad", ["rows", width], "bf16", small_integers)
        dx = program.op("activation_grad reglu $, $", [grad, x], x.type)
        program.output(f"{name}.sums", program.grouped_op("grouped_column_sum $", [dx], sums))
        output_both_copies(program, name, dx, "f8E5M2", seed)
    return program


def unaligned_casts(program):
    """Sections and heads that start inside a vector."""
    parts = [program.tokens(f"part{width}", width, "bf16") for width in (20, 13)]
    joined = program.op("concat @ axis 1", parts, parts[0].type.with_columns(33))
    x = program.tokens("x", 36, "bf16")
    # At position 0 nothing turns, so the codes are exact.
    positions = program.input("positions", ["rows"], "i32", lambda rng, live: np.zeros(live))
    heads = program.op("rope @ {head_dim = 12}", [x, positions], x.type)
    for name, value in (("joined", joined), ("heads", heads)):
        program.output_codes(name, program.block_cast(SCHEMES["mxfp8"], value, "columnwise", None))
    return program


def output_both_copies(program, name, value, codes, seed):
    """`name` is that of a block scheme, or "tensor" for a scale for each group, in `codes`."""
    if name == "tensor":
        scale = program.op(f"compute_scale $ for {codes}", [program.amax(value)], program.per_group)
        copies = program.cast(value, scale, codes)
    else:
        copies = [program.block_cast(SCHEMES[name], value, each, seed) for each in DIRECTIONS]
    for direction, copy in zip(DIRECTIONS, copies, strict=True):
        program.output_codes(f"{name}.{direction}", copy)


def permuted_casts(program, widths):
    """Gathers, with and without weights, that feed the casts of their groups."""
    shape, seed = program.row_shape, seed_of(program)
    rows = program.input(
        "rows", shape, "i32", lambda rng, live: rng.permutation(np.prod(live)).reshape(live)
    )
    weights = program.input("weights", shape, "f32")
    for name, width in zip(("tensor", "lines", "mxfp8"), widths, strict=True):
        x = program.input(f"{name}.x", ["rows", width], "bf16", varied)
        operands = [x, rows, weights][: 2 if name == "lines" else 3]
        y = program.op("permute @", operands, Type((*shape, width), "bf16"))
        output_both_copies(program, name, y, "f8E4M3FN", seed)
    return program
