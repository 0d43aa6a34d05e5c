"""A map that the compiler has never seen fuses with every cast, and into a GEMM."""

import numpy as np
import pytest

from harness import assert_close, compile_program, normal

# A gate for each head, a scale for each column, a mask, and functions that no activation has.
MAP = """
  %column = te.iota axis 0 : tensor<256xi32>
  %h = te.map (%a = %x, %gate = %gates, %gain = %gains, %keep = %mask, %c = %column)
      : (!x, tensor<384x4xf32>, tensor<64xbf16>, tensor<384x256xi1>, tensor<256xi32>) -> !x {
    %size = math.absf %a : f32
    %log = math.log1p %size : f32
    %position = arith.sitofp %c : i32 to f32
    %scaled = arith.mulf %log, %gate : f32
    %moved = math.fma %scaled, %gain, %a : f32
    %root = math.sqrt %position : f32
    %chosen = arith.select %keep, %moved, %root : f32
    te.yield %chosen : f32
  }"""

SOURCE = f"""
!x = tensor<384x256xbf16>
!w = tensor<256x256xbf16>
func.func @forward(%input: !x {{te.name = "x"}}, %gates: tensor<384x4xf32> {{te.name = "gates"}},
    %gains: tensor<64xbf16> {{te.name = "gains"}}, %ones: !x {{te.name = "ones"}},
    %up: !w {{te.name = "up", te.role = #te.role<parameter>}},
    %down: !w {{te.name = "down", te.role = #te.role<parameter>}}) -> (!x {{te.name = "y"}}) {{
  %mask = te.map (%a = %ones) : (!x) -> tensor<384x256xi1> {{
    %limit = arith.constant 1.0 : f32
    %is_below = arith.cmpf olt, %a, %limit : f32
    te.yield %is_below : i1
  }}
  %x = te.dense %input, %up contract [1] x [1] {{layer = "up"}} : (!x, !w) -> !x
  {MAP}
  %y = te.dense %h, %down contract [1] x [1] {{layer = "down"}} : (!x, !w) -> !x
  return %y : !x
}}"""


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "current", "block", "mxfp8", "nvfp4"])
def test_every_cast_fuses(tmp_path, recipe):
    flags = ("--inference", "--recipe", recipe, "--require-fusion", "--gemms", "library")
    commands = compile_program(SOURCE, tmp_path, *flags, "--target", "sm_100a")[1]["commands"]
    ops = [
        set(command["fused_ops"]) for command in commands if "map" in command.get("fused_ops", ())
    ]
    assert ops
    assert all(each & {"amax", "quantize", "block_quantize"} for each in ops)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", "delayed"])
def test_it_is_an_epilogue(kernel_backend, cpu, rng, tmp_path, recipe):
    flags = ("--inference", "--recipe", recipe)
    fused = (*flags, "--gemms", "up:fused", "--require-fusion")
    commands = compile_program(SOURCE, tmp_path, *fused)[1]["commands"]
    assert [each for each in commands if "map" in each.get("fused_ops", ()) and each["flops"]]

    shapes = {"x": (384, 256), "ones": (384, 256), "gains": (64,), "up": (256, 256)}
    inputs = {name: normal(rng, shape) for name, shape in shapes.items()}
    inputs |= {"down": normal(rng, (256, 256)), "gates": rng.random((384, 4), np.float32)}
    actual, expected = kernel_backend.run(SOURCE, inputs, *fused), cpu.run(SOURCE, inputs, *flags)
    assert_close(actual["y"], expected["y"], 4e-3 if recipe == "bf16" else 0.02)
