"""Grouped dense layers."""

import numpy as np
import pytest

from expert_programs import (
    assert_agrees,
    assert_all_identical,
    draw_layer,
    get_rows,
    grouped_layer,
    grouped_mlp,
    refusal,
    rows_of,
    with_spare_rows,
    write_program,
)
from expert_reference import assert_groups_match, compute_layer
from harness import BF16, assert_identical, error_of, load, normal, save, source_file


@pytest.mark.parametrize("offsets", [None, [2, 9, 9, 320]])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_dense(cpu, rng, transposed, offsets):
    sizes = [5, 0, 300, 1]
    inputs = draw_layer(rng, sizes, 330, 24, 7, transposed, np.float32)
    if offsets:
        inputs["offsets"] = np.int32(offsets)

    def layer(x, w, b):
        y = x.new_zeros(330, 7)
        for group, rows in enumerate(get_rows(inputs)):
            y[rows] = x[rows] @ (w[group].T if transposed else w[group]) + b[group]
        return y

    source = grouped_layer(4, 24, 7, transposed, bool(offsets), "f32")
    actual = cpu.run(source, inputs)
    assert_agrees(actual, inputs, ["x", "w", "b"], layer)
    del inputs["grad.y"]
    assert_identical(cpu.run(source, inputs, "--as-is")["y"], actual["y"])


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current", "block", "nvfp4"])
def test_no_rows_give_zero_gradients_of_full_shape(backend, rng, recipe):
    inputs = draw_layer(rng, [0] * 4, 0, 256, 256)
    actual = backend.run(grouped_layer(4, 256, 256), inputs, "--recipe", recipe)
    assert actual["y"].shape == actual["grad.x"].shape == (0, 256)
    assert_identical(actual["grad.w"], np.zeros((4, 256, 256), BF16))
    assert_identical(actual["grad.b"], np.zeros((4, 256), BF16))


@pytest.mark.parametrize("recipe", ["bf16", "current", "block"])
def test_idle_experts_get_zero_gradients(backend, rng, recipe):
    """te-run fills the memory of results with NaN beforehand."""
    sizes = [162, 0, 2577, 446, 0, 83]
    # At full size, kernels take minutes on a CPU.
    is_full = backend.name == "cuda" or (backend.name, recipe) == ("cpu", "bf16")
    depth, width = (2048, 768) if is_full else (32, 16)
    inputs = draw_layer(rng, sizes, sum(sizes), depth, width)
    actual = backend.run(grouped_layer(6, depth, width), inputs, "--recipe", recipe)
    assert_groups_match(actual, compute_layer(recipe, inputs), inputs)


def test_idle_experts_keep_accumulated_gradients(backend, rng):
    sizes, table = [162, 0, 2577, 446, 0, 83], "!te.groups<6 of 3268>"
    depth, width = (128, 64) if backend.name == "host" else (2048, 768)
    sums = f"tensor<6x{depth}x{width}xf32>"
    arguments = {"x": f"tensor<3268x{depth}xbf16>", "dy": f"tensor<3268x{width}xbf16>"}
    arguments["before"] = sums
    wgrad = 'grouped_gemm wgrad {} columnwise, {} columnwise groups {} {{layer = "w"}}'
    body = [
        ({"table": table}, "group_table {}", ["sizes"]),
        ({"gradient": sums}, wgrad, ["x", "dy", "table"]),
        ({"after": sums}, "add {}, {}", ["before", "gradient"]),
    ]
    source = write_program(arguments | {"sizes": "tensor<6xi32>"}, body, ["after"])
    inputs = {
        "x": normal(rng, (3268, depth)),
        "dy": normal(rng, (3268, width)),
        "sizes": np.int32(sizes),
    }
    before = normal(rng, (6, depth, width), np.float32)
    after = backend.run(source, inputs | {"before": before}, "--inference")["after"]
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [
        size == 0 for size in sizes
    ]


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [("mxfp8", [256]), ("mxfp8", [100, 156]), ("bf16", [100, 156]), ("delayed", [100, 156])],
)
def test_spare_rows_reach_no_result(backend, rng, recipe, sizes):
    source, shape = grouped_mlp(len(sizes), 256), (len(sizes), 256, 256)
    inputs = draw_layer(rng, sizes, 256, 256, 256)
    inputs |= {name: normal(rng, shape, scale=1 / 16) for name in "wv"}
    compact = backend.run(source, inputs, "--recipe", recipe)
    assert np.count_nonzero(compact["grad.w"]) > 0.999 * compact["grad.w"].size
    fillers = [np.nan, 0, normal(rng, (256, 256), scale=1e4)]
    # Kernels are slow on a CPU, and NaN shows the most.
    for filler in fillers[: 1 if backend.name == "host" else None]:
        padded = with_spare_rows(inputs, ["x", "grad.y"], 256, filler)
        actual = backend.run(source, padded, "--recipe", recipe)
        assert_all_identical(actual, with_spare_rows(compact, ["y", "grad.x"], 256, 0))


def test_weight_gradients_repeat(cpu, rng):
    """test_expert_graphs.py has the same on a GPU, at full size."""
    inputs = draw_layer(rng, [256, 128, 128, 256], 768, 256, 256)
    inputs["x"][256:384, 3] = 0
    first, second = (cpu.run(grouped_layer(4, 256, 256), inputs, "--recipe", "block") for _ in "12")
    assert not first["grad.w"][1, 3].any()
    assert_groups_match(first, compute_layer("block", inputs), inputs)
    assert_all_identical(second, first)


def test_drawn_groups_fit(cpu):
    actual = cpu.run(grouped_layer(4, 8, 8, offsets=True))
    assert all(part.any() for part in actual["grad.w"])


@pytest.mark.parametrize("recipe", ["bf16", "block"])
def test_drawn_experts_keep_the_size_of_their_input(cpu, recipe):
    """Weights that are too small would hide the experts behind a block's residual."""
    source = grouped_layer(4, 64, 64).replace('"w"', '"w", te.role = #te.role<parameter>')
    zeros = {"b": np.zeros((4, 64), BF16), "sizes": np.int32([16] * 4)}
    y = cpu.run(source, zeros, "--recipe", recipe, "--size", "rows=64", "--fill-missing")["y"]
    assert 0.9 < y.astype(np.float32).std() < 1.1


BAD_GROUPS = {
    "group 1 has -1 rows, but a size cannot be negative": ([3, -1], [0, 3]),
    "group 1 ends at row 9, but there are only 8 rows": ([3, 6], [0, 3]),
    "group 1 ends at row 4294967294": ([1, 2**31 - 1], [0, 2**31 - 1]),
    "group 1 starts at row 2, but cannot start before row 3": ([3, 1], [0, 2]),
    "group 0 starts at row -1, but cannot start before row 0": ([3, 1], [-1, 3]),
}


def draw_bad_layers(rng):
    for message, (sizes, offsets) in BAD_GROUPS.items():
        yield message, draw_layer(rng, sizes, 8, 128, 128) | {"offsets": np.int32(offsets)}


def test_bad_groups_stop_the_interpreter(tmp_path, rng):
    for message, inputs in draw_bad_layers(rng):
        error = refusal(tmp_path, grouped_layer(2, 128, 128, offsets=True), inputs)
        assert f"te.group_table: {message}" in error


def run_flagged(backend, source, inputs, *flags):
    """The error of a run that set a flag, and what it wrote all the same."""
    given, outputs = (
        save(backend.folder / "in.safetensors", inputs),
        backend.folder / "out.safetensors",
    )
    path = source_file(source, backend.folder)
    return error_of(*backend.command, path, "--inputs", given, "--outputs", outputs, *flags), load(
        outputs
    )


def test_bad_groups_set_the_flag(kernel_backend, rng):
    source = grouped_layer(2, 128, 128, offsets=True)
    for _, inputs in draw_bad_layers(rng):
        error, actual = run_flagged(kernel_backend, source, inputs, "--recipe", "block")
        assert "error_flags is 1: a group has a negative size" in error
        assert actual.pop("error_flags") == 1
        assert not any(tensor.any() for tensor in actual.values())


def test_bad_experts_set_the_flag(kernel_backend):
    experts = rows_of(2, "i32")
    body = [({"rows": experts, "sizes": "tensor<3xi32>"}, "sort_by_expert {}", ["experts"])]
    source = write_program({"experts": experts}, body, ["rows", "sizes"])
    good = np.int32([[0, 2], [1, 2]])
    assert kernel_backend.run(source, {"experts": good}, "--inference")["error_flags"] == 0
    for bad in (good - 1, good + 1):
        error, _ = run_flagged(kernel_backend, source, {"experts": bad}, "--inference")
        assert "error_flags is 2: an expert or a row is out of range" in error


def test_a_router_with_too_many_experts_sets_the_flag(kernel_backend):
    experts = rows_of(1, "i32")
    body = [
        ({"weights": rows_of(1), "experts": experts}, "route softmax {}", ["logits"]),
        ({"rows": experts, "sizes": "tensor<2xi32>"}, "sort_by_expert {}", ["experts"]),
    ]
    source = write_program({"logits": rows_of(3)}, body, ["sizes"])
    error, _ = run_flagged(
        kernel_backend, source, {"logits": np.float32([[0, 0, 1]])}, "--inference"
    )
    assert "error_flags is 2" in error


def test_bad_rows_set_the_flag(kernel_backend, rng):
    """There are more rows than one block checks."""
    arguments = {"x": rows_of("3x1"), "rows": rows_of(3, "i32")}
    body = [({"y": rows_of(1)}, "unpermute {}, {}", list(arguments))]
    source = write_program(arguments, body, ["y"])
    good = np.int32(rng.permutation(9000).reshape(-1, 3))
    inputs = {"x": normal(rng, (3000, 3, 1), np.float32), "rows": good}
    assert kernel_backend.run(source, inputs, "--inference")["error_flags"] == 0
    for row, instead in [(8999, 0), (0, 8999), (5, -1), (8192, 9000)]:
        bad = inputs | {"rows": np.where(good == row, np.int32(instead), good)}
        error, _ = run_flagged(kernel_backend, source, bad, "--inference")
        assert "error_flags is 2: an expert or a row is out of range, or a row is named" in error
