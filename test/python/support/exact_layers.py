"""Dense layers on small integers, whose results are exact in any order of summing."""

import numpy as np

from program_builder import Program

# Under each of these, the small integers below are encoded without error.
RECIPES = {
    "bf16": "--recipe bf16",
    "tensor": "--recipe current --power-of-two-scales",
    "e4m3": "--recipe current --power-of-two-scales --fp8-format e4m3",
    "block": "--recipe block",
    "lines": "--recipe block --square-weights=false",
}


def integers(rng, shape):
    """Their products add up exactly in any order, and neighbouring blocks differ in scale."""
    *_, rows, columns = shape
    row_factors = 2 ** (np.arange(rows) // 128 % 2 * rng.integers(0, 2, rows))
    column_factors = 2 ** (np.arange(columns) // 128 % 2 * rng.integers(0, 2, columns))
    return rng.integers(-2, 3, shape) * np.outer(row_factors, column_factors)


def dense(program, x, name, columns, *, bias=False, unit=1):
    def parameter(suffix, shape, draw):
        return program.input(f"{name}.{suffix}", shape, x.type.dtype, draw, role="parameter")

    shape = [columns, x.type.shape[-1]]
    operands = [x, parameter("weight", shape, lambda rng, live: integers(rng, live) * unit)]
    if bias:
        operands.append(parameter("bias", [columns], lambda rng, live: rng.integers(-3, 4, live)))
    syntax = f'dense @ contract [1] x [1] {{layer = "{name}"}}'
    return program.op(syntax, operands, x.type.with_columns(columns))


def linear(rows, depth, columns, dtype="bf16", *, bias=True):
    program = Program(rows=rows)
    x = program.input("x", ["rows", depth], dtype, integers)
    program.output("y", dense(program, x, "layer", columns, bias=bias))
    return program
