"""Reductions over rows that are too long for the registers of a CTA."""

import numpy as np
import pytest

from harness import BF16, assert_close, compile_program, normal
from harness.spills import assert_no_spills


def norm_and_layer(columns, width, kind="layer"):
    return f"""
    !x = tensor<?x{columns}xbf16, #te.dims<rows: 2048>>
    !y = tensor<?x16xbf16, #te.dims<rows: 2048>>
    !row = tensor<{width}xbf16>
    !w = tensor<16x{columns}xbf16>
    func.func @forward(%x: !x {{te.name = "x"}},
                       %gamma: !row {{te.name = "gamma", te.role = #te.role<parameter>}},
                       %w: !w {{te.name = "w", te.role = #te.role<parameter>}})
        -> (!y {{te.name = "y"}}) {{
      %n = te.norm {kind} %x, %gamma : (!x, !row) -> !x
      %y = te.dense %n, %w contract [1] x [1] : (!x, !w) -> !y
      return %y : !y
    }}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "kind", "recipe"),
    [(12288, "rms", "delayed"), (20480, "layer", "block"), (128256, "layer", "current")],
)
def test_wide_norms_fuse_without_spills(tmp_path, columns, kind, recipe):
    source = norm_and_layer(columns, columns, kind)
    assert_no_spills(compile_program(source, tmp_path, "--recipe", recipe, "--require-fusion")[1])


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "width"), [(40000, 40000), (2 * 30001, 30001)])
def test_wide_norms(kernel_backend, cpu, rng, columns, width):
    inputs = {"x": (3, columns), "gamma": (width,), "w": (16, columns), "grad.y": (3, 16)}
    inputs = {name: normal(rng, shape) for name, shape in inputs.items()}
    source = norm_and_layer(columns, width)
    actual, expected = kernel_backend.run(source, inputs), cpu.run(source, inputs)
    for name in expected:
        assert_close(actual[name], expected[name], 4e-3)


def shares(columns, inputs):
    """Each input over the sum of all in its row, so that all are needed after the reduction."""
    names = [f"%x{index}" for index in range(inputs)]
    lines = [f"%s{i} = te.add %s{i - 1}, %x{i} : (!sum, !x) -> !sum" for i in range(1, inputs)]
    for index, name in enumerate(names):
        lines.append(f"""%y{index} = te.map (%a = {name}, %b = %total) : (!x, !row) -> !x {{
          %c = arith.mulf %a, %b : f32
          te.yield %c : f32
        }}""")
    types, body = ", ".join(["!x"] * inputs), "\n".join(lines[inputs - 1 :])
    sums = "\n".join(lines[: inputs - 1])
    return f"""
    !x = tensor<3x{columns}xbf16>
    !sum = tensor<3x{columns}xf32>
    !row = tensor<3x1xf32>
    func.func @forward({", ".join(f"{name}: !x" for name in names)}) -> ({types}) {{
      %s0 = te.convert %x0 : (!x) -> !sum
      {sums}
      %total = te.reduce max %s{inputs - 1} per_row : (!sum) -> !row
      {body}
      return {", ".join(f"%y{index}" for index in range(inputs))} : {types}
    }}"""


@pytest.mark.slow
def test_many_values_across_a_reduction(kernel_backend, cpu, rng, tmp_path):
    """The schedule that is first chosen spills, and the compiler then loops over the row."""
    source = shares(16384, 8)
    assert_no_spills(compile_program(source, tmp_path, "--inference", "--require-fusion")[1])
    inputs = {f"arg{index}": normal(rng, (3, 16384)) for index in range(8)}
    actual, expected = (each.run(source, inputs, "--inference") for each in (kernel_backend, cpu))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


LOG_SUM_EXP = """
!x = tensor<?x70003xbf16, #te.dims<rows: 8>>
!wide = tensor<?x70003xf32, #te.dims<rows: 8>>
!row = tensor<?x1xf32, #te.dims<rows: 8>>
func.func @forward(%x: !x {te.name = "x"}) -> (!row {te.name = "largest"}, !wide {te.name = "y"}) {
  %largest = te.reduce max %x per_row : (!x) -> !row
  %powers = te.map (%a = %x, %b = %largest) : (!x, !row) -> !wide {
    %shifted = arith.subf %a, %b : f32
    %power = math.exp %shifted : f32
    te.yield %power : f32
  }
  %sums = te.reduce sum %powers per_row : (!wide) -> !row
  %y = te.map (%a = %powers, %b = %sums) : (!wide, !row) -> !wide {
    %share = arith.divf %a, %b : f32
    te.yield %share : f32
  }
  return %largest, %y : !row, !wide
}"""


def test_reductions_that_wait_for_each_other_share_a_kernel(backend, rng, tmp_path):
    report = compile_program(LOG_SUM_EXP, tmp_path, "--inference", "--require-fusion")[1]
    assert len(report["commands"]) == 1
    x = (rng.standard_normal((3, 70003)) - 50).astype(BF16)
    x[1, -1] = -40
    outputs = backend.run(LOG_SUM_EXP, {"x": x}, "--inference")
    wide = x.astype(np.float64)
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    assert np.array_equal(outputs["largest"], wide.max(-1, keepdims=True))
    assert_close(outputs["y"], powers / powers.sum(-1, keepdims=True), 1e-5)


def test_a_flat_buffer_keeps_every_thread_busy(kernel_backend, tmp_path):
    source = """
    !flat = tensor<1000003xf32>
    func.func @forward(%x: !flat) -> (!flat, tensor<f32>) {
      %twice = te.add %x, %x : (!flat, !flat) -> !flat
      %largest = te.reduce max %twice scalar : (!flat) -> tensor<f32>
      return %twice, %largest : !flat, tensor<f32>
    }"""
    compile_program(source, tmp_path, "--inference", "--dump-dir", tmp_path)
    assert "threads_per_row = 256, row_teams = 1," in (tmp_path / "3-kernels.mlir").read_text()
    kernel_backend.check(source, "--inference")
