"""A grouped layer under each recipe, in NumPy: every group is a dense layer of its own."""

import numpy as np

from expert_programs import get_rows
from harness import E4M3, E5M2, assert_close
from harness.casts import BLOCK, F32, MXFP8, NVFP4, largest_value, round_trip

# A BF16 result is rounded by 0.2%, and FP8 tensor cores add about as much. A wrong scale or block
# rounds the operands differently, which makes 3% or more.
TOLERANCE = 8e-3
TILE_ROWS = 128
FIRST_STREAM = 1 << 16


def get_scale(x, tensor):
    amax = np.abs(x.astype(F32)).max(initial=0)
    return largest_value(E5M2 if tensor == "grad_output" else E4M3) / amax if amax else F32.type(1)


def _cast(recipe, tensor, x, columnwise, first_padded=0):
    """What `x` decodes to. Delayed scaling has seen it before."""
    if recipe == "bf16":
        return x.astype(F32)
    if recipe in ("delayed", "current"):
        codes, scale = E5M2 if tensor == "grad_output" else E4M3, get_scale(x, tensor)
        limit = largest_value(codes)
        return np.clip(x.astype(F32) * scale, -limit, limit).astype(codes).astype(F32) / scale
    cast = {"block": BLOCK, "mxfp8": MXFP8, "nvfp4": NVFP4}[recipe].but(columnwise=columnwise)
    if tensor == "weight":
        cast = cast.but(square=recipe != "mxfp8")
    elif recipe == "nvfp4":
        stream = FIRST_STREAM + columnwise if tensor == "grad_output" else None
        cast = cast.but(hadamard=columnwise, stream=stream)
    # Random bits follow the padded row.
    return round_trip(np.pad(x, [(first_padded, 0), (0, 0)]), cast)[first_padded:]


def compute_layer(recipe, inputs, transposed=False):
    """`y` and the gradients of grouped_layer."""
    shapes = {"y": "grad.y", "grad.x": "x", "grad.w": "w", "grad.b": "b"}
    results = {name: np.zeros(inputs[like].shape, F32) for name, like in shapes.items()}
    first_padded = 0
    for group, rows in enumerate(get_rows(inputs)):
        x, grad = inputs["x"][rows], inputs["grad.y"][rows]
        if len(x) == 0:
            continue
        weight = inputs["w"][group] if transposed else inputs["w"][group].T
        operands = [
            ("input", x, first_padded),
            ("weight", weight, 0),
            ("grad_output", grad, first_padded),
        ]
        (x_rows, x_columns), (w_rows, w_columns), (grad_rows, grad_columns) = (
            [_cast(recipe, tensor, matrix, columnwise, first) for columnwise in (False, True)]
            for tensor, matrix, first in operands
        )
        results["y"][rows] = x_rows @ w_rows.T + inputs["b"][group].astype(F32)
        results["grad.x"][rows] = grad_rows @ w_columns
        results["grad.w"][group] = (grad_columns.T @ x_columns).transpose(
            (0, 1) if transposed else (1, 0)
        )
        results["grad.b"][group] = grad.astype(F32).sum(0)
        first_padded += -(-len(x) // TILE_ROWS) * TILE_ROWS
    return results


def assert_groups_match(actual, expected, inputs):
    """Group by group, so that a small one counts, and exactly where there is none."""
    spare = np.ones(len(inputs["x"]), bool)
    for group, rows in enumerate(get_rows(inputs)):
        spare[rows] = False
        for name in expected:
            part = group if name in ("grad.w", "grad.b") else rows
            assert_close(actual[name][part], expected[name][part], TOLERANCE, f"{name} of {group}")
    for name in expected.keys() & {"y", "grad.x"}:
        assert not actual[name][spare].any(), name
