"""Booleans, integers and scalars as arguments, results and saved values."""

import numpy as np
import pytest

import te_mlir
from harness import assert_identical, compile_program

MASKED = """
!x = tensor<?x21xf32, #te.dims<rows: 9>>
!mask = tensor<?x21xi1, #te.dims<rows: 9>>
func.func @forward(%x: !x {te.name = "x"}, %mask: !mask {te.name = "mask"},
                   %on: tensor<i1> {te.name = "on"}, %count: tensor<i32> {te.name = "count"},
                   %gain: tensor<f32> {te.name = "gain", te.frozen})
    -> (!x {te.name = "y"}, !mask {te.name = "kept"}, tensor<f32> {te.name = "top"},
        tensor<i1> {te.name = "is_large"}, tensor<i32> {te.name = "next"}) {
  %kept = te.map (%a = %x, %m = %mask, %o = %on) : (!x, !mask, tensor<i1>) -> !mask {
    %least = arith.constant -0.5 : f32
    %above = arith.cmpf ogt, %a, %least : f32
    %both = arith.andi %above, %m : i1
    %all = arith.andi %both, %o : i1
    te.yield %all : i1
  }
  %y = te.map (%a = %x, %k = %kept, %g = %gain) : (!x, !mask, tensor<f32>) -> !x {
    %scaled = arith.mulf %a, %g : f32
    %chosen = arith.select %k, %scaled, %a : f32
    te.yield %chosen : f32
  }
  %frozen = te.stop_gradient %y : (!x) -> !x
  %top = te.reduce max %frozen scalar : (!x) -> tensor<f32>
  %is_large, %next = te.map (%t = %top, %c = %count)
      : (tensor<f32>, tensor<i32>) -> (tensor<i1>, tensor<i32>) {
    %limit = arith.constant 1.0 : f32
    %large = arith.cmpf ogt, %t, %limit : f32
    %step = arith.extui %large : i1 to i32
    %sum = arith.addi %c, %step : i32
    te.yield %large, %sum : i1, i32
  }
  return %y, %kept, %top, %is_large, %next : !x, !mask, tensor<f32>, tensor<i1>, tensor<i32>
}
"""

SAVED = """
!x = tensor<5x21xf32>
!mask = tensor<5x21xi1>
func.func @forward(%x: !x {te.name = "x"})
    -> (!mask {te.name = "positive", te.role = #te.role<saved>}) {
  %positive = te.map (%a = %x) : (!x) -> !mask {
    %zero = arith.constant 0.0 : f32
    %above = arith.cmpf ogt, %a, %zero : f32
    te.yield %above : i1
  }
  return %positive : !mask
}
func.func @backward(%positive: !mask {te.name = "positive", te.role = #te.role<saved>})
    -> (!x {te.name = "grad.x", te.role = #te.role<gradient>}) {
  %grad = te.map (%p = %positive) : (!mask) -> !x {
    %number = arith.uitofp %p : i1 to f32
    te.yield %number : f32
  }
  return %grad : !x
}
"""

SHAPES = {"": (), "13x": (13,), "3x40x": (3, 40), "?x": (6,), "?x5x": (6, 5), "2x?x": (2, 6)}


def draw_masked(rows, on):
    rng = np.random.default_rng(rows)
    inputs = {
        "x": rng.standard_normal((rows, 21), np.float32),
        "mask": rng.random((rows, 21)) < 0.5,
        "on": np.array(on),
        "count": np.array(2**24, np.int32),
        "gain": np.array(3, np.float32),
    }
    kept = (inputs["x"] > -0.5) & inputs["mask"] & on
    y = np.where(kept, 3 * inputs["x"], inputs["x"])
    top = np.array(y.max(initial=-np.inf))
    is_large = np.array(top > 1)
    results = {"y": y, "kept": kept, "top": top, "is_large": is_large}
    return inputs, results | {"next": np.array(inputs["count"] + is_large, np.int32)}


def assert_all_identical(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        assert_identical(outputs[name], value, name)


@pytest.mark.parametrize(("rows", "on"), [(9, True), (4, False), (0, True)])
def test_booleans_and_scalars_go_in_and_out(backend, rows, on):
    inputs, expected = draw_masked(rows, on)
    assert_all_identical(backend.run(MASKED, inputs, "--inference"), expected)


def test_any_byte_but_zero_is_true(backend):
    inputs, expected = draw_masked(9, True)
    inputs["mask"] = (inputs["mask"].view(np.uint8) * 0x82).view(bool)
    assert_all_identical(backend.run(MASKED, inputs, "--inference"), expected)


def test_a_check_holds_exact_booleans_to_every_bit(kernel_backend):
    rows = [line.split() for line in kernel_backend.check(MASKED, "--inference").splitlines()]
    assert {row[0]: float(row[4]) for row in rows} == dict.fromkeys(draw_masked(1, True)[1], 0)


def test_a_boolean_is_saved_for_backward(backend):
    x = np.random.default_rng(0).standard_normal((5, 21), np.float32)
    assert_identical(backend.run(SAVED, {"x": x}, "--as-is")["grad.x"], np.float32(x > 0))


def copies(element):
    """Returns an argument of each shape twice."""
    types = [f"tensor<{shape}{element}{', #te.dims<n: 8>' * ('?' in shape)}>" for shape in SHAPES]
    arguments = ", ".join(f"%arg{index}: {each}" for index, each in enumerate(types))
    values = ", ".join(f"%arg{index % len(types)}" for index in range(2 * len(types)))
    results = ", ".join(2 * types)
    return f"func.func @forward({arguments}) -> ({results}) {{ return {values} : {results} }}"


@pytest.mark.parametrize(("element", "dtype"), [("i1", bool), ("i32", np.int32)])
def test_an_argument_can_be_returned_twice(backend, element, dtype):
    rng = np.random.default_rng(0)
    low, high = (0, 2) if dtype is bool else (-(2**31), 2**31)
    arrays = [np.array(rng.integers(low, high, shape), dtype) for shape in SHAPES.values()]
    inputs = {f"arg{index}": array for index, array in enumerate(arrays)}
    expected = {f"result{index}": array for index, array in enumerate(2 * arrays)}
    assert_all_identical(backend.run(copies(element), inputs, "--inference"), expected)


def test_random_booleans_are_true_half_of_the_time(cpu):
    tensor = "tensor<100x100xi1>"
    text = f"func.func @forward(%0: {tensor}) -> {tensor} {{ return %0 : {tensor} }}"
    drawn = cpu.run(text, None, "--inference")["result0"]
    assert set(drawn.view(np.uint8).flat) == {0, 1}
    # Five standard deviations.
    assert abs(drawn.mean() - 0.5) < 0.025


def test_an_artifact_describes_booleans_and_scalars(tmp_path):
    artifact, _ = compile_program(MASKED, tmp_path, "--inference")
    tensors = te_mlir.runtime.load(artifact).tensors
    described = {name: (each.dtype, each.shape, each.nbytes) for name, each in tensors.items()}
    assert described["kept"] == ("i1", ("rows", 21), 9 * 21)
    assert (described["on"], described["top"]) == (("i1", (), 1), ("f32", (), 4))


def to_array(library, device):
    if library == "torch":
        torch = pytest.importorskip("torch")
        return lambda array: torch.tensor(array, device=device)
    if device != "cpu":
        pytest.skip("PyTorch's tensors stand for those on a GPU")
    return pytest.importorskip("jax.numpy").asarray if library == "jax" else np.array


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_the_python_runtime_takes_booleans_and_scalars(library, device):
    read = to_array(library, device)
    # JAX's arrays cannot be written.
    written = np.array if library == "jax" else read
    program = te_mlir.compile(MASKED, target="cpu" if device == "cpu" else "sm_90a", inference=True)
    inputs, expected = draw_masked(4, True)
    tensors = {name: read(array) for name, array in inputs.items()}
    tensors |= {name: written(np.zeros_like(array)) for name, array in expected.items()}
    workspace = written(np.zeros(program.workspace_bytes, np.uint8))
    program.run("forward", tensors, workspace=workspace)
    for name, array in expected.items():
        assert tensors[name].tolist() == array.tolist(), name

    tensors["mask"] = read(inputs["mask"].astype(np.int32))
    with pytest.raises(ValueError, match=r"'mask' is i32 \[4, 21\], but must be i1 \[4, 21\]"):
        program.run("forward", tensors, workspace=workspace)
