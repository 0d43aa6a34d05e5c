"""A product of FP8 codes accumulates as its op asks. Only tensor cores show the difference."""

import numpy as np
import pytest

from harness import Backend, relative_error
from harness.comparisons import measure
from program_builder import Program, Type

ROWS, DEPTH = 256, 8192


@pytest.mark.gpu
@pytest.mark.parametrize("gemms", ["library", "alone"])
def test_only_fast_accumulation_loses_bits(cpu, rng, tmp_path, gemms):
    """Hopper truncates its running sum to about 13 bits, which biases a long sum of positive terms.

    Unless it is to be fast, a product moves that sum to FP32 after every 128 terms.
    """
    program = Program()
    x = program.input("x", [ROWS, DEPTH], "bf16", lambda rng, live: rng.uniform(0, 1, live))
    scale = program.constant("scale", np.float32(448), "f32")
    codes = program.op("quantize @", [x, scale], x.type.of("f8E4M3FN", "rowwise"))
    for name, options in (("split", ""), ("fast", ", fast_accumulation")):
        syntax = f'scaled_gemm fprop @ {{layer = "{name}"{options}}}'
        program.output(name, program.op(syntax, [codes, codes], Type((ROWS, ROWS), "f32")))

    inputs = program.draw(rng, {}, gradients=False)
    expected = cpu.run(program.text, inputs, "--as-is")
    actual = Backend("cuda", tmp_path).run(program.text, inputs, "--as-is", "--gemms", gemms)
    split, fast = (relative_error(actual[name], expected[name]) for name in ("split", "fast"))
    assert split < 2**-10
    assert 8 * split < fast
    # Truncating only ever loses: up to 14% here.
    assert 0.8 < measure(actual["fast"], expected["fast"]).slope < 1
