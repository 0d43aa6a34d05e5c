"""Declared entry points, updates in place and helper functions, from source to results."""

import re

import numpy as np
import pytest

import te_mlir
from harness import (
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    run,
    save,
    source_file,
)
from te_mlir import ir
from te_mlir.dialects import func, te

TYPES = """
!x = tensor<16x32xf32>
!w = tensor<32x32xf32>
!count = tensor<i32>
#parameter = #te.role<parameter>
#state = #te.role<state>
"""
FORWARD = """
func.func @forward(%x: !x {te.name = "x", te.frozen}, %w: !w {te.name = "w", te.role = #parameter})
    -> (!x {te.name = "y"}) {
  %y = te.dense %x, %w contract [1] x [1] : (!x, !w) -> !x
  return %y : !x
}
"""
# Gradient descent with a momentum of 1/2, and a count of its steps.
OPTIMIZER = """
func.func private @add_scaled(%a: !w, %b: !w, %factor: tensor<f32>) -> !w {
  %sum = te.map (%p = %a, %q = %b, %r = %factor) : (!w, !w, tensor<f32>) -> !w {
    %scaled = arith.mulf %q, %r : f32
    %both = arith.addf %p, %scaled : f32
    te.yield %both : f32
  }
  return %sum : !w
}
func.func @optimizer_step(%w: !w {te.name = "w", te.role = #parameter},
                          %grad: !w {te.name = "grad.w", te.role = #te.role<gradient>},
                          %m: !w {te.name = "m", te.role = #state},
                          %rate: tensor<f32> {te.name = "rate"})
    -> (!w {te.name = "w", te.role = #parameter}, !w {te.name = "m", te.role = #state})
    attributes {te.entry} {
  %half = te.constant 0.5 : f32 -> tensor<f32>
  %new_m = call @add_scaled(%grad, %m, %half) : (!w, !w, tensor<f32>) -> !w
  %new_w = call @add_scaled(%w, %new_m, %rate) : (!w, !w, tensor<f32>) -> !w
  return %new_w, %new_m : !w, !w
}
func.func @count(%n: !count {te.name = "n", te.role = #state, te.initial = 10.0 : f32})
    -> (!count {te.name = "n", te.role = #state}) attributes {te.entry} {
  %next = te.map (%old = %n) : (!count) -> !count {
    %one = arith.constant 1 : i32
    %new = arith.addi %old, %one : i32
    te.yield %new : i32
  }
  return %next : !count
}
"""
# The optimizer comes first in the module, and still runs after the backward pass.
TRAINING = TYPES + OPTIMIZER + FORWARD


def draw(rng):
    """Small integers, so that every product and sum is exact."""
    shapes = {"x": (16, 32), "w": (32, 32), "grad.y": (16, 32)}
    inputs = {name: rng.integers(-2, 3, shape).astype(np.float32) for name, shape in shapes.items()}
    return inputs | {"rate": np.array(-0.25, np.float32)}


def descend(inputs, steps):
    w, m = inputs["w"], np.float32(0)
    for _ in range(steps):
        y = inputs["x"] @ w.T
        m = inputs["grad.y"].T @ inputs["x"] + m / 2
        w = w + inputs["rate"] * m
    return {"y": y, "w": w, "m": m}


def test_a_step_ends_with_the_declared_entry_points(backend, rng):
    inputs = draw(rng)
    outputs = backend.run(TRAINING, inputs, "--steps", 2)
    for name, expected in descend(inputs, 2).items():
        np.testing.assert_array_equal(outputs[name], expected, name)
    assert outputs["n"] == 12


def test_a_program_needs_no_forward(backend, rng):
    inputs = draw(rng)
    given = {"w": inputs["w"], "grad.w": inputs["w"] * 2, "rate": inputs["rate"]}
    outputs = backend.run(TYPES + OPTIMIZER, given)
    assert outputs.keys() == {"w", "m", "n"}
    np.testing.assert_array_equal(outputs["w"], inputs["w"] / 2)
    assert re.search(r"^w .* tolerance 0\.0e\+00  ok", backend.check(TYPES + OPTIMIZER), re.M)


def test_an_artifact_has_them(cpu, rng, tmp_path):
    artifact, report = compile_program(TRAINING, tmp_path, "--dump-dir", tmp_path)
    entries = [command["entry"] for command in report["commands"]]
    assert entries.count("optimizer_step") == entries.count("count") == 1
    inputs = draw(rng)
    np.testing.assert_array_equal(cpu.run(artifact, inputs)["w"], descend(inputs, 1)["w"])
    times = run("te-run", artifact, "--device", "cpu", "--benchmark").stdout
    labels = [line.split()[0] for line in times.splitlines()]
    assert labels == ["forward", "backward", "optimizer_step", "count", "step"]
    # A plan keeps its entry points, which are private declarations there.
    assert compile_program(tmp_path / "4-plan.mlir", tmp_path)[1]["launches"] == report["launches"]


def test_without_output_gradients_nothing_is_updated(cpu, rng):
    inputs = draw(rng)
    assert cpu.run(TRAINING, {"x": inputs["x"], "w": inputs["w"]}).keys() == {"y", "n"}


def test_updated_weights_are_prepared_again(cpu, rng):
    inputs, flags = draw(rng), ("--recipe", "current", "--steps", 3)
    reusing = cpu.run(TRAINING, inputs, *flags, "--reuse-weights")
    assert "w.prepared_weight.data" in reusing
    assert_identical(reusing["y"], cpu.run(TRAINING, inputs, *flags)["y"])


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_recipes_apply_to_them(cpu, recipe):
    declared = FORWARD.replace("@forward", "@project").replace(
        ") {\n", ") attributes {te.entry} {\n"
    )
    flags = ("--recipe", recipe, "--stats")
    ours = cpu.run(TYPES + declared, None, *flags)
    assert_identical(ours["y"], cpu.run(TYPES + FORWARD, None, *flags)["y"])
    plain = cpu.run(TYPES + declared)["y"]
    assert_close(ours["y"], plain, 0.1)
    assert ours["y"].tobytes() != plain.tobytes()
    assert any(name.startswith("stats.w.weight") for name in ours)


def test_python_runs_them_by_name(rng):
    program = te_mlir.compile(TRAINING, target="cpu")
    tensors = draw(rng)
    expected = descend(tensors, 1)["w"]
    tensors |= {name: np.zeros((32, 32), np.float32) for name in ("grad.w", "m")}
    program.run("backward", tensors)
    program.run("optimizer_step", tensors)
    np.testing.assert_array_equal(tensors["w"], expected)


def test_python_builds_them():
    with ir.Context():
        vector = ir.RankedTensorType.get([4], ir.F32Type.get())
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            helper = func.FuncOp("double", ([vector], [vector]), visibility="private")
            entry = func.FuncOp("grow", ([vector], [vector]))
        with ir.InsertionPoint(helper.add_entry_block()):
            func.return_([te.add(vector, *helper.arguments, *helper.arguments)])
        entry.attributes["te.entry"] = ir.UnitAttr.get()
        entry.arg_attrs = entry.result_attrs = [te.port("w", "parameter")]
        with ir.InsertionPoint(entry.add_entry_block()):
            func.return_([func.call([vector], "double", list(entry.arguments))])
    w = np.arange(4, dtype=np.float32)
    te_mlir.compile(module, target="cpu").run("grow", {"w": w})
    assert w.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (TRAINING, "--learning-rate 0.1", "cannot train 'w', which the program updates itself"),
        (TRAINING, "--fp32-gradients z", "no argument of @forward"),
        (TYPES + OPTIMIZER, "--inference", "has no effect on a program without a @forward"),
        (TYPES + OPTIMIZER, "--save minimal", "has no effect on a program without a @forward"),
        (
            TYPES + OPTIMIZER,
            "--fp32-gradients w",
            "has no effect on a program that has no @forward",
        ),
        (TRAINING.replace("attributes {te.entry}", ""), "", "give it the attribute te.entry"),
    ],
    ids=lambda value: "" if "func" in value else None,
)
def test_refusals(source, flags, message, tmp_path):
    path = source_file(source, tmp_path)
    assert message in error_of("te-run", path, "--device", "cpu", *flags.split())


def nest(levels, calls):
    """Each helper calls the one before it `calls` times."""
    text = "func.func private @f0() { return }\n"
    for level in range(1, levels):
        body = f"call @f{level - 1}() : () -> ()\n" * calls
        text += f"func.func private @f{level}() {{\n{body}return\n}}\n"
    return text + f"func.func @forward() {{\ncall @f{levels - 1}() : () -> ()\nreturn\n}}\n"


def test_the_limits_of_calls():
    assert "call" not in run("te-opt", "--te-inline-calls", stdin=nest(200, 1)).stdout
    for source, message in (nest(201, 1), "limit of 200"), (nest(100, 2), "limit of 2097152 ops"):
        assert message in error_of("te-run", "-", "--device", "cpu", stdin=source)


def test_each_call_draws_its_own_bits(backend):
    source = f"""{TYPES}
    !seed = tensor<2xi64>
    func.func private @drop(%x: !x, %seed: !seed) -> !x {{
      %y = te.dropout %x, %seed {{rate = 0.5 : f32}} : (!x, !seed) -> !x
      return %y : !x
    }}
    func.func @forward(%x: !x, %seed: !seed) -> !x {{
      %y = call @drop(%x, %seed) : (!x, !seed) -> !x
      %z = call @drop(%y, %seed) : (!x, !seed) -> !x
      return %z : !x
    }}"""
    ones = np.ones((16, 32), np.float32)
    outputs = backend.run(source, {"arg0": ones, "arg1": np.array([1, 2]), "grad.result0": ones})
    assert 0.18 < (outputs["result0"] != 0).mean() < 0.32
    assert_identical(outputs["grad.arg0"], outputs["result0"])


COUNTING = """
!x = tensor<?x4xf32, #te.dims<tokens: 16>>
!ones = tensor<?x1xf32, #te.dims<tokens: 16>>
!other = tensor<?x4xf32, #te.dims<others: 16>>
!w = tensor<4x4xf32>
func.func private @count_tokens() -> tensor<f32> {
  %ones = te.constant 1.0 : f32 -> !ones
  %count = te.reduce sum %ones scalar : (!ones) -> tensor<f32>
  return %count : tensor<f32>
}
func.func @forward(%x: !x {te.name = "x"}, %w: !w {te.name = "w", te.role = #te.role<parameter>})
    -> (!x {te.name = "y"}) {
  %count = call @count_tokens() : () -> tensor<f32>
  %mean = te.map (%a = %w, %b = %count) : (!w, tensor<f32>) -> !w {
    %quotient = arith.divf %a, %b : f32
    te.yield %quotient : f32
  }
  %y = te.dense %x, %mean contract [1] x [1] : (!x, !w) -> !x
  return %y : !x
}
func.func @count() -> (tensor<f32> {te.name = "n"}) attributes {te.entry} {
  %count = call @count_tokens() : () -> tensor<f32>
  return %count : tensor<f32>
}
func.func @copy(%x: !other {te.name = "a"}) -> (!other {te.name = "b"}) attributes {te.entry} {
  return %x : !other
}
"""


def test_a_weight_that_depends_on_a_live_size_is_not_prepared():
    program = te_mlir.compile(COUNTING, target="cpu", inference=True)
    assert "quantize_weights" not in program.entries
    x, w, y = (np.ones(shape, np.float32) for shape in ((2, 4), (4, 4), (2, 4)))
    program.run("forward", {"x": x, "w": w, "y": y})
    assert (y == 2).all()


def test_an_entry_point_needs_the_sizes_that_it_uses():
    program, tensors = te_mlir.compile(COUNTING, target="cpu"), {"n": np.zeros((), np.float32)}
    with pytest.raises(ValueError, match="no tensor of count shows the size 'tokens'"):
        program.run("count", tensors)
    program.run("count", tensors, sizes={"tokens": 5})
    assert tensors["n"] == 5


LOOKUPS = """
!tokens = tensor<512xi32>
!rows = tensor<512x8xf32>
func.func @look_up(%long: tensor<900x8xf32>, %short: tensor<20x8xf32>,
                   %tokens: tensor<2x256xi32> {te.name = "tokens"}, %labels: !tokens)
    -> (!rows, !rows, !tokens {te.name = "ids"}, !tokens {te.name = "numbers"})
    attributes {te.entry} {
  %flat = te.reshape %tokens : (tensor<2x256xi32>) -> !tokens
  %a = te.gather_rows %short, %flat : (tensor<20x8xf32>, !tokens) -> !rows
  %b = te.gather_rows %long, %flat : (tensor<900x8xf32>, !tokens) -> !rows
  %seen:2 = te.map (%token = %flat, %label = %labels) : (!tokens, !tokens) -> (!tokens, !tokens) {
    te.yield %token, %label : i32, i32
  }
  return %a, %b, %seen#0, %seen#1 : !rows, !rows, !tokens, !tokens
}
"""


def test_random_integers_suit_their_readers(cpu):
    outputs = cpu.run(LOOKUPS)
    assert set(outputs["ids"].tolist()) == set(range(20))
    assert set(outputs["numbers"].tolist()) == set(range(1, 8))


def test_a_bad_index_fails_the_run(backend, tmp_path):
    tokens = np.zeros((2, 256), np.int32)
    tokens[1, 7] = 20
    flags = (
        "--inputs",
        save(tmp_path / "inputs.safetensors", {"tokens": tokens}),
        "--fill-missing",
    )
    message = error_of(*backend.command, source_file(LOOKUPS, tmp_path), *flags)
    assert ("20" if backend.name == "cpu" else "error_flags is 2") in message


@pytest.mark.parametrize(("flags", "tolerance"), [("", "1.0e-04"), ("fastmath<afn>", "5.0e-03")])
def test_a_quick_tanh_has_its_own_tolerance(backend, flags, tolerance):
    source = f"""{TYPES}
    func.func @squash(%x: !x) -> !x attributes {{te.entry}} {{
      %y = te.map (%a = %x) : (!x) -> !x {{
        %b = math.tanh %a {flags} : f32
        te.yield %b : f32
      }}
      return %y : !x
    }}"""
    assert f"tolerance {tolerance}  ok" in backend.check(source)
