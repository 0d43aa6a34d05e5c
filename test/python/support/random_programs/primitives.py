"""The primitives, which every family of programs may draw."""

import math

from kernel_cases import FLOATS
from program_builder import Type, get_scalar_type
from random_programs.bodies import Body
from random_programs.graph import Graph

# Too long for the registers of a CTA, so that a row is reduced in chunks.
LONG_WIDTHS = (20_480, 24_008, 33_001)


class PrimitiveGraph(Graph):
    """An `exact` one has no op that sums or approximates."""

    def __init__(self, random, ranks, is_large, *, exact=False):
        super().__init__(random, ranks, is_large)
        self.exact, self.has_long_rows = exact, False
        has_primitives = self.chance(0.6)
        # Whether finite differences can check the gradients.
        self.is_smooth = not has_primitives or self.chance(0.6)
        self.is_quick = self.chance(0.15)
        # What only a map can take, and what it multiplies some values by to bring them near one.
        self.others, self.factors = [], {}
        if has_primitives:
            ops = [self.map] * 6 + [self.reduction] * 6 + [self.broadcast, self.rotate_half]
            ops += [self.gather_rows, self.scatter_add_rows, self.stop_gradient]
            ops += [self.long_rows] * 4 * (ranks == 1 and self.chance(0.3))
            # Some programs hold little else.
            self.ops += ops * random.choice([1, 4])

    def _broadcast_shape(self, shape):
        """The shape of an operand, for results of `shape`."""
        if not shape:
            return shape
        *rows, columns = shape
        segments = (*rows, self.divisor(math.gcd(columns, 48)))
        period = (self.divisor(columns),)
        return self.random.choice([shape, shape, (*rows, 1), segments, (columns,), period, ()])

    def _constant(self, shape):
        if len(shape) == 1 and shape[0] <= 300 and self.chance(0.7):
            numbers = ", ".join(f"{self.random.gauss(0, 1):.3f}" for _ in range(shape[0]))
            value, dtype = f"array<f32: {numbers}>", self.random.choice(FLOATS)
        else:
            floats = [("0.7 : f32", dtype) for dtype in FLOATS]
            value, dtype = self.random.choice([*floats, ("-2 : i32", "i32"), ("true", "i1")])
        return self.program.generate(f"constant {value} ->", Type(shape, dtype))

    def _operand(self, shape):
        known = [value for value in self.values + self.others if value.type.shape == shape]
        if known and self.chance(0.6):
            return self.random.choice(known)
        kind = self.random.randrange(10)
        if kind == 0:
            return self._constant(shape)
        if kind in (1, 2) and shape:
            axis = self.random.randrange(len(shape))
            return self.program.generate(f"iota axis {axis} :", Type(shape, "i32"))
        if kind == 3 and shape:
            syntax = f"random_bits $ {{stream = {self.random.randrange(3)}}}"
            bits = self.op(syntax, [self.seed], Type(shape, "f32"))
            self.factors[bits] = 2**-15
            return bits
        if kind == 4:
            return self.indices("numbers", shape, lambda rng, live: rng.integers(-4, 9, live))
        if kind == 5:
            name = self.name("mask")
            return self.program.input(name, shape, "i1", lambda rng, live: rng.random(live) < 0.6)
        if kind == 6:
            return self._map(shape, [], self.random.choice([*FLOATS, "i32", "i1"]))
        dtype = self.random.choice([self.dtype, self.dtype, "f32"])
        return (self.argument if len(shape) > 1 else self.parameter)("operand", shape, dtype)

    def _map(self, shape, operands, dtype):
        """Takes some more operands, and may have some more results."""
        for _ in range(self.random.choice([0, 1, 1, 2, 3]) or not operands):
            operands = [*operands, self._operand(self._broadcast_shape(shape))]
        self.random.shuffle(operands)
        types = [get_scalar_type(operand.type) for operand in operands]
        body = Body(
            self.random, types, exact=self.exact, smooth=self.is_smooth, quick=self.is_quick
        )
        for index, operand in enumerate(operands):
            if operand in self.factors:
                body.scale(index, self.factors[operand])
        results = [Type(shape, each) for each in [dtype, *self.some(dtype, "i32", "i1")]]
        yielded = []
        for result in results:
            body.grow(self.random.randrange(4))
            yielded.append(body.finish(get_scalar_type(result)))
        self.used.update(operands)
        first, *rest = self.program.map(operands, results, body.lines, yielded)
        for value in rest:
            self._set_aside(value)
        return first

    def _set_aside(self, value, probability=0.4):
        self.others.append(value)
        if self.chance(probability):
            self.program.output(self.name("aside"), value)

    def map(self, x):
        return self._map(x.type.shape, [x], self.result_dtype(x))

    def broadcast(self, x):
        """A map whose results may be larger than all its operands."""
        *rows, columns = x.type.shape
        shape = (*(rows or self.rows), columns * self.random.choice([1, 2, 3, 8]))
        return self.fits(shape) and self._map(shape, [x], self.result_dtype(x))

    def _reduce(self, x):
        *rows, columns = x.type.shape
        kind = "max" if self.exact or self.chance(0.35) else "sum"
        scope = self.random.choice(["per_row"] * 4 + ["scalar"] + ["per_column"] * 2 * bool(rows))
        width = self.divisor(columns) if scope != "scalar" and self.chance(0.4) else columns
        shape = {"per_row": (*rows, columns // width), "per_column": (width,), "scalar": ()}[scope]
        syntax = f"reduce {kind} $ {scope}" + f" {{width = {width}}}" * (width != columns)
        # A sum may be too large for FP16.
        dtype = "f32" if x.type.dtype != "bf16" or self.chance(0.7) else "bf16"
        result = self.op(syntax, [x], Type(shape, self.result_dtype(x) if kind == "max" else dtype))
        if kind == "sum":
            self.factors[result] = self.count_elements(shape) / self.count_elements(x.type.shape)
        return result

    def reduction(self, x):
        """Mostly as in a softmax: the reduced values are worked on, and go back to the matrix."""
        reduced = [self._reduce(x) for _ in range(self.random.choice([1, 1, 2]))]
        for value in reduced:
            self._set_aside(value, probability=0.25)
        shape = reduced[0].type.shape
        for _ in range(self.random.choice([0, 0, 1, 2])):
            reduced[0] = self._map(shape, reduced[:1], "f32")
        if shape and self.chance(0.25):
            return self._map(shape, reduced[:1], self.result_dtype(x))
        return self._map(x.type.shape, [x, *reduced], self.result_dtype(x))

    def long_rows(self, _):
        """These stay apart from the other values, since a GEMM of them would take too long."""
        if self.has_long_rows:
            return
        self.has_long_rows = True
        shape = (self.random.choice(["batch", 2]), self.random.choice(LONG_WIDTHS))
        x = self.argument("x", shape, self.dtype)
        for _ in range(self.random.randint(1, 3)):
            steps = [self.reduction] * 3 + [self.map] + [self.norm] * (not self.exact)
            x = self.random.choice(steps)(x)
        self.program.output(self.name("long"), x)

    def rotate_half(self, x):
        head = x.type.shape[-1] // self.heads(x.type.shape[-1], 2)
        if head < 2:
            return None
        pairs = self.random.choice([head // 2, self.random.randint(1, head // 2)])
        options = f"head_dim = {head}, rotary_dim = {2 * pairs}, distance = {self.divisor(pairs)}"
        return self.op(f"rotate_half $ {{{options}}}", [x], x.type.of(self.result_dtype(x)))

    def _rows_of(self, count, shape):
        return self.indices("rows", shape, lambda rng, live: rng.integers(0, count, live))

    def gather_rows(self, x):
        table, columns = x, x.type.shape[-1]
        if len(x.type.shape) != 2 or isinstance(x.type.shape[0], str):
            table = self.parameter("table", [self.random.choice([1, 5, 70]), columns], x.type.dtype)
        result = Type((*self.rows, columns), self.result_dtype(x))
        if not self.fits(result.shape):
            return None
        return self.op(
            "gather_rows @", [table, self._rows_of(table.type.shape[0], self.rows)], result
        )

    def scatter_add_rows(self, x):
        *rows, columns = x.type.shape
        count = self.random.choice([3, 16, 70])
        result = Type((count, columns), self.result_dtype(x))
        syntax = f"scatter_add_rows @ {{rows = {count}}}"
        return self.fits(result.shape) and self.op(syntax, [x, self._rows_of(count, rows)], result)

    def stop_gradient(self, x):
        return not self.is_smooth and self.op("stop_gradient $", [x], x.type)
