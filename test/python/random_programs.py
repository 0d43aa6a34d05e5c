"""Random graphs of ops, to meet the fuser with combinations that nobody thought of."""

import random

from kernel_cases import GATED, PLAIN
from program_builder import Program, Type

WIDTHS = (6, 16, 24, 40, 64, 72, 96, 130, 272)


class _Graph:
    """Each method but `grow` applies one op to `x`, or returns None if it does not fit."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = random.Random(seed), dtype
        self.program = Program(batch=2, seq=self.random.choice([9, 16, 70]))
        self.values = [self._input("x", self.random.choice(WIDTHS))]
        self.positions = self.program.input(
            "positions", ["batch", "seq"], "i32", lambda rng, live: rng.integers(0, 999, live)
        )
        self.seed = self.program.constant("seed", [seed, 3], "i64")

    def grow(self):
        ops = [self.dense] * 3 + [self.add] * 2 + [self.norm, self.activation, self.rope]
        ops += [self.dropout, self.slice, self.concat, self.attention]
        pool = self.values[-1:] if self.random.random() < 0.6 else self.values
        x = self.random.choice(pool)
        if value := self.random.choice(ops)(x, x.type.shape[-1]):
            self.values.append(value)

    def _input(self, name, columns):
        return self.program.input(name, ["batch", "seq", columns], self.dtype)

    def _parameter(self, kind, shape, scale=1.0):
        return self.program.parameter(f"{kind}{len(self.values)}", shape, self.dtype, scale)

    def _divisor(self, columns, least=4):
        return self.random.choice([n for n in range(least, columns + 1) if columns % n == 0])

    def _other(self, x):
        return self.random.choice([value for value in self.values if value.type == x.type])

    def dense(self, x, columns):
        features, axis = self.random.choice(WIDTHS), self.random.randrange(2)
        shape = [features, columns] if axis else [columns, features]
        operands = [x, self._parameter("weight", shape, columns**-0.5)]
        if self.random.random() < 0.5:
            operands.append(self._parameter("bias", [features]))
        syntax = f"dense @ contract [2] x [{axis}]"
        return self.program.op(syntax, operands, x.type.with_columns(features))

    def add(self, x, columns):
        other = (
            self._other(x) if self.random.random() < 0.7 else self._parameter("shift", [columns])
        )
        return self.program.op("add @", [x, other], x.type)

    def norm(self, x, columns):
        kind = self.random.choice(["layer", "rms"])
        width = self.random.choice([columns, self._divisor(columns)])
        operands = [x, self._parameter("gamma", [width])]
        if kind == "layer":
            operands.append(self._parameter("beta", [width]))
        return self.program.op(f"norm {kind} @ {{epsilon = 0.1 : f32}}", operands, x.type)

    def activation(self, x, columns):
        # Functions with a kink are left out: there a last bit decides the gradient.
        kinds = PLAIN + GATED if columns % 2 == 0 and columns >= 8 else PLAIN
        kind = self.random.choice(
            [k for k in kinds if k not in ("relu", "reglu", "clamped_swiglu")]
        )
        result = x.type.with_columns(columns // 2 if kind in GATED else columns)
        return self.program.op(f"activation {kind} $", [x], result)

    def rope(self, x, columns):
        size = self._divisor(columns)
        rotary = self.random.choice([size // 2, size // 4]) * 2
        options = f"head_dim = {size}, rotary_dim = {rotary}"
        options += self.random.choice(["", ", interleaved"])
        return self.program.op(f"rope @ {{{options}}}", [x, self.positions], x.type)

    def dropout(self, x, _):
        syntax = f"dropout @ {{rate = 0.2 : f32, stream = {len(self.values)}}}"
        return self.program.op(syntax, [x, self.seed], x.type)

    def slice(self, x, columns):
        widths = [width for width in WIDTHS if width < columns]
        if not widths:
            return None
        width = self.random.choice(widths)
        offset = self.random.choice([0, columns - width, self.random.randint(0, columns - width)])
        return self.program.op(f"slice $ axis 2 from {offset}", [x], x.type.with_columns(width))

    def concat(self, x, columns):
        other = self.random.choice(self.values)
        result = x.type.with_columns(columns + other.type.shape[-1])
        return self.program.op("concat @ axis 2", self.random.sample([x, other], 2), result)

    def attention(self, x, columns):
        heads = columns // self._divisor(columns, least=max(4, columns // 3))
        config = f"<heads = {heads}, kv_heads = {heads}, window_left = 5, scale = 0.01 : f32>"
        operands = [x, self._other(x), self._other(x)]
        statistics = Type(("batch", heads, "seq"), "f32")
        return self.program.op(f"attention @ {config}", operands, x.type, statistics)[0]


def random_program(seed, dtype, ops=12):
    graph = _Graph(seed, dtype)
    graph.values.append(graph.dense(graph.values[0], graph.values[0].type.shape[-1]))
    while len(graph.values) <= ops:
        graph.grow()
    # The last value, and a third of the others.
    for index, value in enumerate(graph.values[1:], start=1):
        if index == ops or graph.random.random() < 1 / 3:
            graph.program.output(f"y{index}", value)
    return graph.program
