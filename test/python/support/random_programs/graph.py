"""A growing graph of values, and the ops that every family of programs has."""

import math

import numpy as np

from kernel_cases import FLOATS, GATED, PLAIN
from program_builder import Program, Type

# Below, at and beyond a vector, a block of scales and a tile.
WIDTHS = (1, 2, 6, 8, 16, 16, 24, 32, 32, 40, 48, 64, 64, 72, 96, 128, 130, 144, 272)
LENGTHS = (1, 2, 3, 7, 16, 17, 32, 33, 70, 129)
# Several tiles of a GEMM, and rows that one warp cannot hold. Only the GPU is fast enough for them.
LARGE_WIDTHS = (128, 256, 256, 384, 520, 768, 1040, 2304)
LARGE_LENGTHS = (128, 200, 301)


class Graph:
    """A method in `ops` applies one op to `x`, or returns None if it does not fit.

    With several `ranks`, every size is a multiple of their number.
    """

    def __init__(self, random, ranks, is_large):
        self.random, self.ranks, self.is_large = random, ranks, is_large
        # Whether it may use what the rules of sharding seldom allow.
        self.is_free = ranks == 1 or self.chance(0.35)
        self.dtype = random.choice(["bf16", "bf16", "f16", "f32"])
        self.program = Program(batch=random.choice([1, 2, 3]) * ranks, seq=self.length())
        dims = [d if self.chance(0.7) else n for d, n in self.program.bounds.items()]
        self.rows = random.choice([dims, dims, dims[1:]])
        self.values, self.used, self.count = [], set(), 0
        # The names of the float arguments that have a gradient, and the float results by name.
        self.trained, self.returned = [], {}
        self.ops = [self.add] * 2 + [self.slice, self.concat, self.dropout, self.convert]
        if self.is_free:
            self.ops += [self.reshape, self.transpose]
        self._seed = None

    def grow(self, count):
        """Each program favours some ops, so that long chains of those meet the fuser."""
        favour = {op: self.random.choice([0.1, 1, 1, 4]) for op in dict.fromkeys(self.ops)}
        weights = [favour[op] for op in self.ops]
        goal = len(self.values) + count
        while len(self.values) < goal:
            x = self.values[-1] if self.chance(0.6) else self.random.choice(self.values)
            if value := self.random.choices(self.ops, weights)[0](x):
                self.values.append(value)

    def finish(self):
        """Returns the last value, most that nothing reads, and some others, perhaps twice."""
        for index, value in enumerate(self.values):
            if self.chance(0.15 if value in self.used else 0.9) or value is self.values[-1]:
                self.program.output(f"y{index}", value)
                self.returned[f"y{index}"] = value
                if self.chance(0.05):
                    self.program.output(f"y{index}.again", value)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, *choices, probability=0.3):
        return [choice for choice in choices if self.chance(probability)]

    def name(self, kind):
        self.count += 1
        return f"{kind}{self.count}"

    def length(self):
        if self.ranks > 1:
            return self.random.choice([1, 3, 8, 16, 32]) * self.ranks
        return self.random.choice(LARGE_LENGTHS if self.is_large else LENGTHS)

    def width(self):
        if self.ranks > 1:
            return self.random.choice([8, 16, 24, 32]) * self.ranks
        return self.random.choice(LARGE_WIDTHS if self.is_large else WIDTHS)

    def divisor(self, number, least=1):
        divisors = [n for n in range(least, number + 1) if number % n == 0]
        return self.random.choice(divisors or [number])

    def heads(self, columns, least_size):
        """A number of heads, which the ranks can share if the columns let them."""
        if columns % (self.ranks * least_size):
            return 1
        return self.ranks * self.divisor(math.gcd(columns // self.ranks // least_size, 12))

    def count_elements(self, shape):
        return math.prod(self.program.bounds.get(d, d) for d in shape)

    def fits(self, shape):
        return self.count_elements(shape) <= (1_000_000 if self.is_large else 40_000)

    def result_dtype(self, x):
        return self.random.choice(FLOATS) if self.chance(0.1) else x.type.dtype

    def op(self, syntax, operands, *types):
        self.used.update(operands)
        return self.program.op(syntax, operands, *types)

    def argument(self, kind, shape, dtype, draw=None, **options):
        name = self.name(kind)
        if self.trained and self.chance(0.1):
            self.program.mark(name, "te.frozen")
        else:
            self.trained.append(name)
        return self.program.input(name, shape, dtype, draw, **options)

    def parameter(self, kind, shape, dtype, scale=1.0):
        return self.argument(kind, shape, dtype, role="parameter", scale=scale)

    def indices(self, kind, shape, draw):
        return self.program.input(self.name(kind), shape, "i32", draw)

    @property
    def seed(self):
        words = [self.random.getrandbits(64) - 2**63, self.random.getrandbits(40)]
        self._seed = self._seed or self.program.constant("seed", words, "i64")
        return self._seed

    def like(self, x):
        return self.random.choice([value for value in [x, *self.values] if value.type == x.type])

    def pick_axis(self, x):
        is_fixed = not any(isinstance(dim, str) for dim in x.type.shape)
        return 0 if is_fixed and self.is_free and self.chance(0.4) else len(x.type.shape) - 1

    def add(self, x):
        if self.chance(0.3):
            other = self.parameter("shift", x.type.shape[-1:], self.result_dtype(x))
        else:
            other = self.random.choice([v for v in self.values if v.type.shape == x.type.shape])
        return self.op("add @", [x, other], x.type.of(self.result_dtype(x)))

    def convert(self, x):
        if self.chance(0.2):
            return self.op("copy $", [x], x.type)
        if self.is_free and self.chance(0.1):
            return self.program.zeros(x.type)
        return self.op("convert $", [x], x.type.of(self.random.choice(FLOATS)))

    def dropout(self, x):
        rate, stream = self.random.choice([0.0, 0.1, 0.5, 0.9]), self.random.randrange(3)
        syntax = f"dropout @ {{rate = {rate} : f32, stream = {stream}}}"
        return self.op(syntax, [x, self.seed], x.type.of(self.result_dtype(x)))

    def slice(self, x):
        axis = self.pick_axis(x)
        whole = x.type.shape[axis]
        size = self.random.choice([self.width(), self.width(), whole // 2, whole])
        if not 0 < size <= whole:
            return None
        anywhere = self.random.randint(0, whole - size) // self.ranks * self.ranks
        offset = self.random.choice([0, whole - size, anywhere])
        return self.op(f"slice $ axis {axis} from {offset}", [x], resized(x.type, axis, size))

    def concat(self, x):
        axis = self.pick_axis(x)
        ranked = [v for v in self.values if len(v.type.shape) == len(x.type.shape)]
        fixed = [v for v in ranked if not isinstance(v.type.shape[axis], str)]
        fitting = [v for v in fixed if resized(v.type, axis, 0) == resized(x.type, axis, 0)]
        parts = [x, *self.random.choices(fitting, k=self.random.choice([0, 1, 1, 1, 2]))]
        self.random.shuffle(parts)
        result = resized(x.type, axis, sum(part.type.shape[axis] for part in parts))
        return self.fits(result.shape) and self.op(f"concat @ axis {axis}", parts, result)

    def reshape(self, x):
        *rows, columns = x.type.shape
        if rows and not isinstance(rows[-1], str) and self.chance(0.6):
            columns *= rows.pop()
        if len(rows) < 3 and self.chance(0.6):
            rows.append(self.divisor(math.gcd(columns, 12)))
            columns //= rows[-1]
        return columns <= 1024 and self.op("reshape $", [x], Type((*rows, columns), x.type.dtype))

    def transpose(self, x):
        order = self.random.sample(range(len(x.type.shape)), len(x.type.shape))
        shape = tuple(x.type.shape[axis] for axis in order)
        if isinstance(shape[-1], str):
            return None
        return self.op(f"transpose $ {order}", [x], Type(shape, x.type.dtype))

    def norm(self, x):
        columns, kind = x.type.shape[-1], self.random.choice(["layer", "rms"])
        width = columns // self.random.choice([1, self.heads(columns, 2)])
        dtype = self.result_dtype(x)
        operands = [x, self.parameter("gamma", [width], dtype)]
        if kind == "layer" and self.chance(0.8):
            operands.append(self.parameter("beta", [width], dtype))
        # A tiny epsilon would blow up the rounding errors of rows that are nearly constant.
        options = ", ".join(["epsilon = 0.1 : f32", *self.some("zero_centered")])
        return self.op(f"norm {kind} @ {{{options}}}", operands, x.type.of(self.result_dtype(x)))

    def activation(self, x):
        columns = x.type.shape[-1]
        kind = self.random.choice(PLAIN + GATED if columns % (2 * self.ranks) == 0 else PLAIN)
        result = x.type.with_columns(columns // 2 if kind in GATED else columns)
        return self.op(f"activation {kind} $", [x], result.of(self.result_dtype(x)))

    def rope(self, x):
        *rows, columns = x.type.shape
        size = columns // self.heads(columns, 2)
        if size < 2:
            return None
        pairs = self.random.choice([size // 2, self.random.randint(1, size // 2)])
        options = [f"head_dim = {size}", f"rotary_dim = {2 * pairs}"]
        options += self.some("interleaved", "inverse", "base = 500.0")
        positions = self.indices("positions", rows, lambda rng, live: rng.integers(0, 99, live))
        return self.op(f"rope @ {{{', '.join(options)}}}", [x, positions], x.type)

    def draw_groups(self, x, count):
        """The sizes of groups of the rows of `x`, and perhaps their offsets.

        Some are empty, and some rows may lie in none.
        """
        has_offsets = self.chance(0.3)
        cuts = sorted(
            self.random.choice([0, 1, *np.arange(0.05, 1, 0.1)]) for _ in range(2 * count)
        )

        def get_bounds(sizes):
            rows = math.prod(sizes.get(d, d) for d in x.type.shape[:-1])
            ends = (np.array(cuts) * rows).astype(int)
            return (ends[::2] if has_offsets else np.append(0, ends[1:-1:2])), ends[1::2]

        def vector(kind, function):
            return self.program.derived(self.name(kind), [count], "i32", function)

        sizes = vector("sizes", lambda live: np.subtract(*get_bounds(live)[::-1]))
        return (
            [sizes, vector("offsets", lambda live: get_bounds(live)[0])] if has_offsets else [sizes]
        )


def resized(type_, axis, size):
    return Type((*type_.shape[:axis], size, *type_.shape[axis + 1 :]), type_.dtype, type_.direction)
