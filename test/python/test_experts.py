"""Grouped dense layers."""

import numpy as np
import pytest

from expert_programs import (
    assert_agrees,
    assert_all_identical,
    draw,
    refusal,
    rows_of,
    write_program,
)
from harness import assert_identical, relative_error


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def grouped_layer(groups, depth, width, transposed=False, offsets=False):
    matrix = f"{width}x{depth}" if transposed else f"{depth}x{width}"
    arguments = {
        "x": rows_of(depth),
        "w": f"tensor<{groups}x{matrix}xf32>",
        "b": f"tensor<{groups}x{width}xf32>",
        **dict.fromkeys(["sizes", "offsets"][: 1 + offsets], f"tensor<{groups}xi32>"),
    }
    op = "grouped_dense {}, {}, {} groups {}" + " at {}" * offsets + " {{transposed}}" * transposed
    return write_program(arguments, [({"y": rows_of(width)}, op, list(arguments))], ["y"])


def draw_layer(rng, sizes, rows, depth, width, transposed=False):
    matrix = (width, depth) if transposed else (depth, width)
    inputs = draw(rng, x=(rows, depth), w=(len(sizes), *matrix), b=(len(sizes), width))
    return inputs | draw(rng, **{"grad.y": (rows, width)}) | {"sizes": np.int32(sizes)}


@pytest.mark.parametrize("flags", [(), ("--save", "minimal")])
@pytest.mark.parametrize("offsets", [None, [2, 9, 9, 320]])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_dense(torch, cpu, rng, transposed, offsets, flags):
    sizes = [5, 0, 300, 1]
    inputs = draw_layer(rng, sizes, 330, 24, 7, transposed)
    if offsets:
        inputs["offsets"] = np.int32(offsets)

    def layer(x, w, b):
        y = x.new_zeros(330, 7)
        for group, first in enumerate(offsets or np.cumsum([0, *sizes[:-1]])):
            rows = slice(first, first + sizes[group])
            y[rows] = x[rows] @ (w[group].T if transposed else w[group]) + b[group]
        return y

    source = grouped_layer(4, 24, 7, transposed, bool(offsets))
    actual = cpu.run(source, inputs, *flags)
    assert_agrees(actual, inputs, ["x", "w", "b"], layer)
    del inputs["grad.y"]
    assert_identical(cpu.run(source, inputs, "--as-is")["y"], actual["y"])


def test_no_rows_give_zero_gradients_of_full_shape(cpu, rng):
    actual = cpu.run(grouped_layer(4, 256, 256), draw_layer(rng, [0] * 4, 0, 256, 256))
    assert actual["y"].shape == actual["grad.x"].shape == (0, 256)
    assert_identical(actual["grad.w"], np.zeros((4, 256, 256), np.float32))
    assert_identical(actual["grad.b"], np.zeros((4, 256), np.float32))


def test_idle_experts_get_zero_gradients(cpu, rng):
    sizes = [162, 0, 2577, 446, 0, 83]
    actual = cpu.run(grouped_layer(6, 64, 24), draw_layer(rng, sizes, sum(sizes), 64, 24))
    for name in ("grad.w", "grad.b"):
        assert [bool(part.any()) for part in actual[name]] == [size > 0 for size in sizes]


@pytest.mark.parametrize("filler", [0, 1e30, np.nan])
@pytest.mark.parametrize("sizes", [[256], [100, 156]])
def test_spare_rows_reach_no_result(cpu, rng, sizes, filler):
    weights = f"tensor<{len(sizes)}x256x256xf32>"
    groups = {"sizes": f"tensor<{len(sizes)}xi32>", "b": f"tensor<{len(sizes)}x256xf32>"}
    dense = "grouped_dense {}, {}, {} groups {}"
    mlp = write_program(
        {"x": rows_of(256), "w": weights, "v": weights} | groups,
        [
            ({"h": rows_of(256)}, dense, ["x", "w", "b", "sizes"]),
            ({"a": rows_of(256)}, "activation gelu {}", ["h"]),
            ({"y": rows_of(256)}, dense, ["a", "v", "b", "sizes"]),
        ],
        ["y"],
    )

    def pad(tensors, names, value):
        spare = np.full((256, 256), value, np.float32)
        return tensors | {name: np.concatenate([tensors[name], spare]) for name in names}

    inputs = draw_layer(rng, sizes, 256, 256, 256) | draw(rng, v=(len(sizes), 256, 256))
    padded = cpu.run(mlp, pad(inputs, ["x", "grad.y"], filler))
    assert_all_identical(padded, pad(cpu.run(mlp, inputs), ["y", "grad.x"], 0))


def test_weight_gradients_repeat(cpu, rng):
    inputs = draw_layer(rng, [256, 128, 128, 256], 768, 512, 512)
    inputs["x"][256:384, 3] = 0
    first, *others = (cpu.run(grouped_layer(4, 512, 512), inputs) for _ in range(3))
    assert not first["grad.w"][1, 3].any()
    for other in others:
        assert_all_identical(other, first)


@pytest.mark.parametrize("name", ["w", "b"])
def test_fp32_gradients_are_unrounded(cpu, name):
    source = grouped_layer(4, 8, 8).replace("f32", "bf16")
    narrow = cpu.run(source)[f"grad.{name}"]
    wide = cpu.run(source, None, "--fp32-gradients", name)[f"grad.{name}"]
    assert_identical(wide.astype(narrow.dtype), narrow)
    assert relative_error(narrow, wide) > 0


def test_drawn_groups_fit(cpu):
    actual = cpu.run(grouped_layer(4, 8, 8, offsets=True))
    assert all(part.any() for part in actual["grad.w"])


@pytest.mark.parametrize(
    ("sizes", "offsets", "message"),
    [
        ([3, -1], [0, 3], "group 1 has -1 rows, but a size cannot be negative"),
        ([3, 6], [0, 3], "group 1 ends at row 9, but there are only 8 rows"),
        ([1, 2**31 - 1], [0, 2**31 - 1], "group 1 ends at row 4294967294"),
        ([3, 1], [0, 2], "group 1 starts at row 2, but cannot start before row 3"),
        ([3, 1], [-1, 3], "group 0 starts at row -1, but cannot start before row 0"),
    ],
)
def test_bad_groups(tmp_path, rng, sizes, offsets, message):
    inputs = draw_layer(rng, sizes, 8, 4, 4) | {"offsets": np.int32(offsets)}
    error = refusal(tmp_path, grouped_layer(2, 4, 4, offsets=True), inputs)
    assert f'te.grouped_gemm of layer "w": {message}' in error
