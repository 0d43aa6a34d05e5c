"""Results that take the place of the argument of their name."""

import numpy as np
import pytest

from harness import compile_program

ROWS, COLUMNS = 300, 64
SUM = """%{0} = te.map (%p = %{1}, %q = %{2}) : (!m, {3}) -> !m {{
  %r = arith.addf %p, %q : f32
  te.yield %r : f32
}}
"""

# The body, what a step makes of the two states, and the launches.
CASES = {
    "elementwise": (
        SUM.format("c", "a", "b", "!m") + SUM.format("d", "b", "c", "!m"),
        lambda a, b: (a + b, b + (a + b)),
        1,
    ),
    "swapped": (
        "%c = te.copy %b : (!m) -> !m\n%d = te.copy %a : (!m) -> !m",
        lambda a, b: (b, a),
        3,
    ),
    "read at other columns": (
        """%left = te.slice %a axis 1 from 0 : (!m) -> !half
        %right = te.slice %a axis 1 from 32 : (!m) -> !half
        %c = te.concat %right, %left axis 1 : (!half, !half) -> !m
        %d = te.add %b, %b : (!m, !m) -> !m""",
        lambda a, b: (np.roll(a, 32, 1), b + b),
        2,
    ),
    "flattened": (
        """%flat = te.reshape %a : (!m) -> !flat
        %twice = te.add %flat, %flat : (!flat, !flat) -> !flat
        %c = te.reshape %twice : (!flat) -> !m
        %d = te.add %c, %b : (!m, !m) -> !m""",
        lambda a, b: (a + a, a + a + b),
        2,
    ),
    "read after the update": (
        SUM.format("c", "a", "b", "!m")
        + "%largest = te.reduce max %c scalar : (!m) -> tensor<f32>\n"
        + SUM.format("d", "a", "largest", "tensor<f32>"),
        lambda a, b: (a + b, a + (a + b).max()),
        4,
    ),
    "after a reduction of its row": (
        "%largest = te.reduce max %a per_row : (!m) -> !row\n"
        + SUM.format("c", "a", "largest", "!row")
        + SUM.format("d", "b", "largest", "!row"),
        lambda a, b: (a + a.max(1, keepdims=True), b + a.max(1, keepdims=True)),
        1,
    ),
}


def program(body):
    a, b = (f'!m {{te.name = "{name}", te.role = #te.role<state>}}' for name in "ab")
    return f"""
    !m = tensor<{ROWS}x{COLUMNS}xf32>
    !half = tensor<{ROWS}x{COLUMNS // 2}xf32>
    !row = tensor<{ROWS}x1xf32>
    !flat = tensor<{ROWS * COLUMNS}xf32>
    func.func @forward(%a: {a}, %b: {b}) -> ({a}, {b}) {{
      {body}
      return %c, %d : !m, !m
    }}"""


@pytest.mark.parametrize("name", CASES)
def test_state_is_updated(backend, rng, name):
    body, step, _ = CASES[name]
    a, b = rng.standard_normal((2, ROWS, COLUMNS), np.float32)
    outputs = backend.run(program(body), {"a": a, "b": b}, "--inference", "--steps", 2)
    a, b = step(*step(a, b))
    assert np.array_equal(outputs["a"], a)
    assert np.array_equal(outputs["b"], b)


@pytest.mark.parametrize("name", CASES)
def test_copies_only_where_needed(tmp_path, name):
    body, _, launches = CASES[name]
    assert len(compile_program(program(body), tmp_path, "--inference")[1]["commands"]) == launches


def test_an_epilogue_reads_what_its_product_replaces(kernel_backend):
    previous = '!m {te.name = "previous", te.role = #te.role<parameter>}'
    source = f"""
    !m = tensor<128x128xbf16>
    func.func @step(%old: {previous}, %x: !m, %w: !m) -> ({previous}, !m) attributes {{te.entry}} {{
      %product = te.dense %x, %w contract [1] x [1] : (!m, !m) -> !m
      %new, %change = te.map (%p = %product, %q = %old) : (!m, !m) -> (!m, !m) {{
        %difference = arith.subf %p, %q : f32
        te.yield %p, %difference : f32, f32
      }}
      return %new, %change : !m, !m
    }}"""
    kernel_backend.check(source, "--gemms", "fused")


def test_a_seed_is_updated(backend):
    seed = 'tensor<2xi64> {te.name = "seed", te.role = #te.role<state>}'
    source = f"""
    func.func @step(%seed: {seed}) -> ({seed}) attributes {{te.entry}} {{
      %next = te.split_seed %seed : (tensor<2xi64>) -> tensor<2xi64>
      return %next : tensor<2xi64>
    }}"""
    assert backend.run(source, {"seed": np.int64([0, 1 << 40])})["seed"].tolist() == [1, 1 << 40]
