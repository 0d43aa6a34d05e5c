"""Graphs of casts and scaled GEMMs, as written by hand. They run as they are."""

from dataclasses import replace

import numpy as np

from block_cases import COUNTS, SCHEMES, varied
from kernel_cases import DIRECTIONS, FLOATS, FP8
from program_builder import SCALAR, Groups, Type
from random_programs.graph import resized
from random_programs.primitives import PrimitiveGraph

SLOTS = 96


class CastGraph(PrimitiveGraph):
    """An `exact` one has no op that sums or approximates, so it can return codes and counts."""

    def __init__(self, random, is_large, *, exact):
        super().__init__(random, 1, is_large, exact=exact)
        self.scales = None
        self.ops += [self.round_trip] * 4 + [self.grouped_round_trip, self.new_input, self.state]
        if not exact:
            self.ops += [self.scaled_gemm] * 4 + [self.gemm, self.norm, self.activation, self.rope]
        self.values.append(self.new_input(None))

    def new_input(self, x):
        shape = x.type.shape if x else (*self.rows, self.width())
        return self.argument("x", shape, self.dtype, varied if self.exact else None)

    def state(self, _):
        """Updates scales in place. The ops that follow still read the old ones."""
        if self.scales:
            return

        def draw(rng, live):
            return rng.uniform(0.5, 2, live)

        self.scales = self.program.input("scale", [SLOTS], "f32", draw)
        history = self.program.input("history", [SLOTS, 3], "f32", draw)
        algorithm, limits = self.random.choice(["max", "most_recent"]), ", ".join(["2.0"] * SLOTS)
        syntax = f"update_scale {algorithm} @ {{limits = array<f32: {limits}>}}"
        results = self.op(syntax, [self.scales, history], self.scales.type, history.type)
        for name, value in zip(("scale", "history"), results, strict=True):
            self.program.output(name, value)
            self.program.mark(name, "te.role = #te.role<state>")

    def _show(self, kind, value):
        if self.exact and self.chance(0.6):
            self.program.output(self.name(kind), value)

    def _scheme(self):
        """None stands for one scale."""
        if self.chance(0.3):
            return None
        scheme = self.random.choice(list(SCHEMES.values()))
        square = scheme.square or (not scheme.hadamard and self.chance(0.2))
        return replace(scheme, square=square, swizzled=scheme.swizzled and self.chance(0.5))

    def _scale(self, x, codes):
        if self.scales and self.chance(0.7):
            return self.op(f"read_scale $[{self.random.randrange(SLOTS)}]", [self.scales], SCALAR)
        if self.chance(0.5):
            value = np.float32(self.random.choice([0.75, 1, 3, 64]))
            return self.program.constant(self.name("scale"), value, "f32")
        amax = self.op("amax $", [x], SCALAR)
        self._show("amax", amax)
        options = ", ".join(self.some("power_of_two", "epsilon = 0.5 : f32"))
        return self.op(f"compute_scale $ for {codes} {{{options}}}", [amax], SCALAR)

    def _cast(self, x, scheme, direction, codes):
        self.used.add(x)
        counts = self.exact and self.chance(0.3)
        if scheme:
            results = scheme.cast(self.program, x, direction, self.seed, counts=counts)
        else:
            others = [d for d in self.some(*DIRECTIONS) if d != direction]
            types = [x.type.of(codes, d) for d in [direction, *others]] + [COUNTS] * counts
            results = self.op("quantize @", [x, self._scale(x, codes)], *types)
        results = results if isinstance(results, list) else [results]
        for result in results:
            self._show("cast", result)
        return results[0]

    def _decode(self, codes):
        return self.op("dequantize $", [codes], codes.type.of(self.random.choice(FLOATS)))

    def round_trip(self, x):
        scheme, direction = self._scheme(), self.random.choice(DIRECTIONS)
        codes = self._cast(x, scheme, direction, self.random.choice(FP8))
        if self.chance(0.25):
            target = SCHEMES[self.random.choice(["lines", "squares", "mxfp8", "swizzled_mxfp8"])]
            type_ = target.type_of(x.type, self.random.choice(DIRECTIONS))
            codes = self.op(f"requantize $ via {self.random.choice(FLOATS)}", [codes], type_)
            self._show("recast", codes)
        return self._decode(codes)

    def grouped_round_trip(self, x):
        """Rows of no group are unspecified once decoded, so only a grouped sum reads them."""
        if len(x.type.shape) < 2:
            return None
        count = self.random.choice([1, 2, 5])
        groups = self.draw_groups(x, count)
        table = Groups(count, x.type.shape[:-1])
        table = self.op("group_table $" + " at $" * (len(groups) - 1), groups, table)
        amax = self.op("amax $ groups $", [x, table], Type((count,), "f32"))
        self._show("amax", amax)
        direction, scheme = self.random.choice(DIRECTIONS), self._scheme()
        if scheme is None:
            scale = self.op("compute_scale $ for f8E4M3FN", [amax], amax.type)
            syntax, operands = "quantize $, $", [x, scale]
            type_ = x.type.of("f8E4M3FN", direction)
        else:
            is_fp4 = scheme.codes == "f4E2M1FN"
            syntax, operands = "block_quantize $" + " amax $" * is_fp4, [x] + [amax] * is_fp4
            type_ = replace(scheme, swizzled=False, square=False).type_of(x.type, direction)
        type_ = type_.of(type_.dtype, f"{type_.direction}, groups {count}")
        codes = self.op(f"{syntax} groups $", [*operands, table], type_)
        decoded = self.op("dequantize $ groups $", [codes, table], x.type.of("f32"))
        if self.exact:
            return self.op("amax $ groups $", [decoded, table], amax.type)
        sums = Type((count, x.type.shape[-1]), "f32")
        return self.op("grouped_column_sum $ groups $", [decoded, table], sums)

    def _factors(self, x):
        """Another operand for `x`, both their directions, and the shape of their product."""
        *rows, columns = x.type.shape
        if rows and self.chance(0.3):
            other = self.random.choice([v for v in self.values if v.type.shape[:-1] == tuple(rows)])
            return other, ["columnwise"] * 2, (columns, other.type.shape[-1])
        features, direction = self.width(), self.random.choice(DIRECTIONS)
        shape = [features, columns] if direction == "rowwise" else [columns, features]
        weight = self.parameter("w", shape, x.type.dtype, columns**-0.5)
        return weight, ["rowwise", direction], (*rows, features)

    def _product(self, syntax, operands, result, bias_dtype, options=()):
        if self.scales and result.shape[-1] < SLOTS - 16:
            syntax += ", $"
            bias = Type(result.shape[-1:], "f32")
            operands.append(self.op("slice $ axis 0 from 16", [self.scales], bias))
        elif self.chance(0.4):
            syntax += ", $"
            operands.append(self.parameter("bias", result.shape[-1:], bias_dtype))
        options = ", ".join([f'layer = "{self.name("layer")}"', *options])
        return self.op(f"{syntax} {{{options}}}", operands, result)

    def gemm(self, x):
        other, (left, right), shape = self._factors(x)
        if other.type.dtype != x.type.dtype or not self.fits(shape):
            return None
        result = Type(shape, self.random.choice([x.type.dtype, "f32"]))
        syntax = f"gemm fprop $ {left}, $ {right}"
        return self._product(syntax, [x, other], result, self.random.choice(FLOATS))

    def scaled_gemm(self, x):
        other, directions, shape = self._factors(x)
        if not self.fits(shape):
            return None
        scheme = self._scheme()
        plain = scheme and replace(scheme, hadamard=False, square=False, swizzled=False)
        if scheme and scheme.codes == "f8E5M2":
            plain = replace(plain, codes="f8E4M3FN")
        scheme = scheme and replace(scheme, hadamard=False)
        kinds = [(scheme, self.random.choice(FP8)), (plain, "f8E4M3FN")]
        self.random.shuffle(kinds)
        operands = [
            self._cast(value, scheme, direction, codes)
            for value, direction, (scheme, codes) in zip([x, other], directions, kinds, strict=True)
        ]
        # A range of the weight's features, from a place where any block may start.
        axis = DIRECTIONS.index(directions[1])
        if directions[0] == "rowwise" and shape[-1] > 128 and self.chance(0.5):
            shape = (*shape[:-1], shape[-1] - 128)
            part = resized(operands[1].type, axis, shape[-1])
            operands[1] = self.op(f"slice $ axis {axis} from 128", operands[1:], part)
        result = Type(shape, self.random.choice(FLOATS))
        options = self.some("fast_accumulation")
        bias_dtype = self.random.choice(FLOATS)
        return self._product("scaled_gemm fprop $, $", operands, result, bias_dtype, options)
