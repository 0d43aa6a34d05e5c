"""Checks against Transformer Engine's recorded outputs; test/golden/README.md has the limits."""

import re

import numpy as np
import pytest

from harness import (
    E4M3,
    E5M2,
    assert_close,
    assert_identical,
    golden_layers,
)
from harness.casts import BLOCK, ELEMENTS, MXFP8, NVFP4, cast_program, largest_value, round_trip
from harness.golden import assert_layer_as_recorded, delayed_flags, select
from harness.golden_layers import tensor_type
from harness.probes import add_probes

LAYERS = {"gelu_mlp": golden_layers.gelu_mlp, "llama_block": golden_layers.llama_block}
BLOCK_CASTS = {
    "blockwise": {
        "1x128": BLOCK,
        "1x128_f32scale": BLOCK.but(power_of_two=False),
        "128x128": BLOCK.but(square=True),
    },
    "mxfp8": {"e4m3": MXFP8, "e5m2": MXFP8.but(codes=E5M2)},
    "nvfp4": {"1x16": NVFP4, "16x16": NVFP4.but(square=True), "1x16_rht": NVFP4.but(hadamard=True)},
}
FORMATS = {"f8E4M3FN": E4M3, "f8E5M2": E5M2}
STATE = ("scale", "amax_history")


@pytest.mark.golden("current")
def test_current_scaling(backend, file, golden, case):
    tensor, _, variant = case.rpartition(".")
    x = golden[f"{tensor}.x"]
    format_ = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2"}[variant.removesuffix("_pow2")]
    attributes = "{power_of_two}" if variant.endswith("_pow2") else ""
    program = f"""
        !input = {tensor_type(x.shape, ELEMENTS[x.dtype])}
        !rows = !te.quantized<{tensor_type(x.shape, format_)}, rowwise>
        !columns = !te.quantized<{tensor_type(x.shape, format_)}, columnwise>
        func.func @forward(%x: !input {{te.name = "x"}})
            -> (!rows {{te.name = "rows"}}, !columns {{te.name = "columns"}}) {{
          %amax = te.amax %x : (!input) -> tensor<f32>
          %scale = te.compute_scale %amax for {format_} {attributes} : (tensor<f32>) -> tensor<f32>
          %rows, %columns = te.quantize %x, %scale : (!input, tensor<f32>) -> (!rows, !columns)
          return %rows, %columns : !rows, !columns
        }}"""
    ours, recorded = backend.run(program, {"x": x}, "--as-is"), select(golden, case)
    codes = {"rows": ours["rows.data"], "columns": np.moveaxis(ours["columns.data"], 0, -1)}
    for copy, data in codes.items():
        assert_identical(data.view(np.uint8), recorded["data"], copy)
        assert_identical(ours[f"{copy}.scale_inv"], recorded["scale_inv"], f"{copy}.scale_inv")


@pytest.mark.golden(*BLOCK_CASTS)
def test_block_scaling(backend, file, golden, case):
    """One program makes all the copies of a tensor."""
    recorded = select(golden, case)
    x = recorded.pop("x")
    casts = {}
    for key in recorded:
        copy = re.match(r"(\w+)\.(row|col)_", key)
        cast, columnwise = BLOCK_CASTS[file][copy[1]], copy[2] == "col"
        casts[f"{copy[1]}.{copy[2]}"] = cast.but(
            columnwise=columnwise, hadamard=cast.hadamard and columnwise
        )
    ours = backend.run(cast_program(x, casts), {"x": x}, "--as-is")
    ours = {"_".join(name.rsplit(".", 1)): tensor for name, tensor in ours.items()}
    assert ours.keys() == recorded.keys()
    for name, expected in recorded.items():
        assert_identical(ours[name].view(expected.dtype), expected, name)


@pytest.mark.golden("delayed")
def test_delayed_scaling(backend, file, golden, case):
    inputs, recorded = select(golden, "inputs"), select(golden, case)
    steps, history, _ = recorded["amax_history"].shape
    flags = ("--recipe", "delayed", "--amax-history", history, *delayed_flags(case), "--te-exact")
    state = {}
    for step in range(steps):
        given = {"x": inputs["x"][step], "grad.y": inputs["dy"][step], "weight": inputs["weight"]}
        ours = backend.run(golden_layers.linear(given), given | state, *flags)
        state = {name: ours[name] for name in STATE}
        for name in STATE:
            assert_identical(ours[name].T, recorded[name][step], f"{name} after step {step}")
        for name, key in (("y", "y"), ("grad.x", "dx"), ("grad.weight", "dweight")):
            assert_close(ours[name], recorded[key][step], 2e-3, f"{name} of step {step}")


def select_ports(golden, prefix):
    renamed = {"dx": "grad.x", "dy": "grad.y"}
    return {renamed.get(key, key): tensor for key, tensor in select(golden, prefix).items()}


@pytest.mark.golden(*LAYERS)
def test_layer(backend, file, golden, case):
    inputs, recorded, exact = (select_ports(golden, key) for key in ("inputs", case, "bf16"))
    steps = 3 if case == "delayed" else 1
    flags = "--recipe", case, "--te-exact", "--steps", steps
    ours = backend.run(LAYERS[file](inputs), inputs, *flags)
    assert ours.keys() - STATE == recorded.keys()
    assert_layer_as_recorded(file, case, ours, recorded, exact)


def check_cast(op, values, state_before):
    x, scale = (values[operand.name].astype(np.float32) for operand in op.operands)
    dtype = E5M2 if op.entry == "backward" else E4M3
    limit, amax = largest_value(dtype), np.abs(x).max()
    if state_before:
        assert scale == limit / state_before["amax_history"][op.slot].max(), op
        assert values["amax_history"][op.slot, -1] == amax, op
    else:
        # An activation's amax is taken before the rounding to BF16 that its cast sees.
        assert scale == pytest.approx(limit / amax, rel=2**-8), op
    codes = np.clip(x * scale, -limit, limit).astype(dtype)
    for copy in op.results:
        assert FORMATS[copy.format] == dtype, op
        assert_identical(values[copy.name], codes.astype(np.float32) * (1 / scale), str(op))


def check_block_cast(op, values):
    (copy,) = op.results
    x = values[op.operands[0].name]
    cast = BLOCK.but(square="128x128" in copy.block, columnwise=copy.columnwise)
    expected = round_trip(x.reshape(-1, x.shape[-1]), cast).reshape(x.shape)
    assert_identical(values[copy.name], expected, str(op))


def check_gemm(op, values):
    def as_matrix(probe):
        tensor = values[probe.name].astype(np.float64)
        matrix = tensor.reshape(-1, tensor.shape[-1])
        return matrix.T if probe.columnwise else matrix

    lhs, rhs, *bias = map(as_matrix, op.operands)
    result = values[op.results[0].name]
    expected = (lhs @ rhs.T + sum(bias)).astype(result.dtype).reshape(result.shape)
    assert_close(result, expected, 2e-3, str(op))


@pytest.mark.slow
@pytest.mark.golden(*LAYERS, without=["bf16"])
def test_each_cast_and_gemm(backend, tmp_path, file, golden, case):
    """NumPy repeats each on the values that it got in the layer, so no error is passed on."""
    inputs = select_ports(golden, "inputs")
    source = LAYERS[file](inputs)
    state, flags = {}, ("--recipe", case, "--te-exact")
    if case == "delayed":
        trained = backend.run(source, inputs, *flags, "--steps", 2)
        state = {name: trained[name] for name in STATE}
    program, ops = add_probes(source, tmp_path, *flags)
    values = backend.run(program, inputs | state, "--as-is")

    casts = [op for op in ops if op.name.endswith("quantize")]
    gemms = [op for op in ops if op.name == "scaled_gemm"]
    assert sum(len(op.results) for op in casts) == 2 * len(gemms) == 6 * source.count("te.dense")
    for op in casts:
        if case == "block":
            check_block_cast(op, values)
        else:
            check_cast(op, values, state)
    for op in gemms:
        check_gemm(op, values)
