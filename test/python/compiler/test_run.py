"""The command line of te-run: where tensors come from, what a step is, and what is refused."""

import re

import numpy as np
import pytest

from harness import (
    BF16,
    E4M3,
    EXAMPLES,
    PROGRAMS,
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    load,
    normal,
    run,
    save,
    source_file,
)
from harness.backends import why_no_gpu
from program_builder import Program, Type

LINEAR = PROGRAMS / "linear.mlir"
BLOCK = PROGRAMS / "llama_block.mlir"
DELAYED = ("--recipe", "delayed", "--amax-history", 4)


def linear_inputs(rng, tokens=5):
    shapes = {"x": (tokens, 64), "weight": (96, 64), "bias": (96,), "grad.y": (tokens, 96)}
    return {name: normal(rng, shape) for name, shape in shapes.items()}


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def assert_all_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_identical(actual[name], expected[name], name)


@pytest.fixture
def refusal(tmp_path):
    """Runs te-run on bad input, and returns its one line of error."""

    def refuse(source, inputs=None, *flags):
        outputs = tmp_path / "outputs.safetensors"
        outputs.write_text("earlier results")
        if inputs is not None:
            flags += ("--inputs", save(tmp_path / "inputs.safetensors", inputs))
        source = source_file(source, tmp_path)
        message = error_of("te-run", source, "--device", "cpu", "--outputs", outputs, *flags)
        assert re.fullmatch(r"te-run: error: .+\n", message)
        assert outputs.read_text() == "earlier results"
        return message

    return refuse


@pytest.mark.parametrize("tokens", [0, 1, 48])
def test_inputs_give_the_live_sizes(backend, rng, tokens):
    inputs = linear_inputs(rng, tokens)
    x, weight, bias, grad = (tensor.astype(np.float64) for tensor in inputs.values())
    expected = {
        "y": x @ weight.T + bias,
        "grad.x": grad @ weight,
        "grad.weight": grad.T @ x,
        "grad.bias": grad.sum(0),
    }
    outputs = backend.run(LINEAR, inputs)
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(outputs[name], value, 2**-8, name)


def test_random_inputs_follow_seed_and_size(cpu):
    first = cpu.run(BLOCK, None, "--size", "seq=3")
    assert first["y"].shape[:2] == (2, 3)
    assert 0.5 < first["y"].astype(np.float32).std() < 3
    assert_all_identical(cpu.run(BLOCK, None, "--size", "seq=3"), first)
    assert (cpu.run(BLOCK, None, "--size", "seq=3", "--seed", 1)["y"] != first["y"]).any()


def test_positions_count_from_zero(cpu):
    positions = np.tile(np.arange(7, dtype=np.int32), (2, 1))
    default = cpu.run(BLOCK, None, "--size", "seq=7")
    assert_all_identical(cpu.run(BLOCK, {"positions": positions}, "--fill-missing"), default)
    assert (
        cpu.run(BLOCK, {"positions": positions * 2}, "--fill-missing")["y"] != default["y"]
    ).any()


def test_backward_waits_for_an_output_gradient(rng, tmp_path):
    inputs = save(tmp_path / "inputs.safetensors", without(linear_inputs(rng), "grad.y"))
    outputs = tmp_path / "outputs.safetensors"
    result = run("te-run", LINEAR, "--device", "cpu", "--inputs", inputs, "--outputs", outputs)
    assert "backward was not run" in result.stderr
    assert list(load(outputs)) == ["y"]


def test_a_run_resumes_from_its_outputs(backend, rng, tmp_path):
    inputs = linear_inputs(rng)
    earlier = save(
        tmp_path / "earlier.safetensors", backend.run(LINEAR, inputs, *DELAYED, "--steps", 2)
    )
    resumed = backend.run(LINEAR, inputs, *DELAYED, "--inputs", earlier)
    assert_all_identical(resumed, backend.run(LINEAR, inputs, *DELAYED, "--steps", 3))
    assert np.count_nonzero(resumed["amax_history"]) == 3 * 3


def test_evaluation_leaves_the_state_alone(backend):
    outputs = backend.run(LINEAR, None, *DELAYED, "--no-record", "--steps", 2)
    assert outputs["scale"].tolist() == [1, 1, 1]
    assert not outputs["amax_history"].any()


def test_entries_choose_the_step(cpu):
    outputs = cpu.run(LINEAR, None, *DELAYED, "--entries", "forward")
    assert set(outputs) == {"y", "scale", "amax_history"}
    assert outputs["scale"].tolist() == [1, 1, 1]
    assert np.count_nonzero(outputs["amax_history"][:, 0]) == 2


def test_inference_quantizes_the_weights_first(backend):
    outputs = backend.run(LINEAR, None, "--recipe", "current", "--inference")
    assert_identical(outputs["y"], backend.run(LINEAR, None, "--recipe", "current")["y"])
    assert [tensor.shape for tensor in outputs.values() if tensor.dtype == E4M3] == [(96, 64)]


def test_quantized_tensors_are_unpadded(backend, rng):
    caster = Program(rows=21)
    x, scale = caster.input("x", ["rows", 3, 5], "f32"), caster.constant("scale", 4, "f32")
    copies = [x.type.of("f8E4M3FN", direction) for direction in ("rowwise", "columnwise")]
    for copy in caster.op("quantize @", [x, scale], *copies):
        caster.output(copy.type.direction, copy)
    inputs = caster.draw(rng, {"rows": 7}, gradients=False)
    outputs = backend.run(caster.text, inputs, "--as-is")

    codes = (inputs["x"] * 4).astype(E4M3)
    assert_identical(outputs["rowwise.data"], codes)
    assert_identical(outputs["columnwise.data"], np.ascontiguousarray(codes.transpose(2, 0, 1)))
    assert outputs["columnwise.scale_inv"].tolist() == [0.25]


@pytest.mark.parametrize("prefix", ["model.layers.", "h.", "transformer.h."])
def test_weights_come_from_a_layer_of_a_checkpoint(cpu, rng, tmp_path, prefix):
    inputs = linear_inputs(rng)
    checkpoint = {"mask": np.ones(3, bool)}
    for name in ("weight", "bias"):
        checkpoint[f"{prefix}1.{name}"] = inputs[name].astype(np.float32)
        checkpoint[f"{prefix}11.{name}"] = np.zeros_like(inputs[name])
    path = save(tmp_path / "model.safetensors", checkpoint)
    outputs = cpu.run(LINEAR, without(inputs, "weight", "bias"), "--weights", path, "--layer", 1)
    assert_all_identical(outputs, cpu.run(LINEAR, inputs))


def test_unused_parameters_of_a_layer_are_named(rng, tmp_path):
    layer = without(linear_inputs(rng), "x", "grad.y")
    layer |= dict.fromkeys(("norm.bias", "norm.weight", "mask.bias"), layer["bias"])
    checkpoint = {f"h.1.{name}": tensor for name, tensor in layer.items()}
    path = save(tmp_path / "model.safetensors", checkpoint | {"h.11.other.weight": layer["bias"]})
    result = run("te-run", LINEAR, "--device", "cpu", "--weights", path, "--layer", 1)
    assert result.stderr.endswith("these parameters of layer 1: norm.bias, norm.weight\n")


def test_outputs_replace_neither_the_program_nor_its_weights(rng, tmp_path):
    source = source_file(LINEAR.read_text(), tmp_path)
    weights = save(tmp_path / "model.safetensors", linear_inputs(rng))
    for path in (source, weights):
        contents = path.read_bytes()
        flags = ("--device", "cpu", "--weights", weights, "--outputs", path.name)
        assert "must be different files" in error_of("te-run", source, *flags, cwd=tmp_path)
        assert path.read_bytes() == contents


def test_an_artifact_runs_as_its_source_does(cpu, tmp_path, refusal):
    artifact, _ = compile_program(LINEAR, tmp_path, *DELAYED)
    assert_all_identical(
        cpu.run(artifact, None, "--steps", 2), cpu.run(LINEAR, None, *DELAYED, "--steps", 2)
    )

    assert "--recipe has no effect on an artifact" in refusal(artifact, None, "--recipe", "bf16")
    assert "--as-is has no effect on an artifact" in refusal(artifact, None, "--as-is")
    assert "--size sets live sizes" in refusal(artifact, None, "--seq", 4)
    contents = artifact.read_bytes()
    for damaged in (b"", contents[:100], contents.replace(b"te.quantize", b"te.quantise")):
        artifact.write_bytes(damaged)
        assert artifact.name in refusal(artifact)


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current"])
def test_training_lowers_the_loss(recipe, tmp_path):
    outputs = tmp_path / "trained.safetensors"
    flags = ("--batch", 1, "--seq", 16, "--recipe", recipe, "--steps", 6, "--learning-rate", 1)
    result = run(
        "te-run", EXAMPLES / "small-llama.json", "--device", "cpu", "--outputs", outputs, *flags
    )
    losses = [float(loss) for loss in re.findall(r"^step \d: loss (\S+)$", result.stdout, re.M)]
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
    assert load(outputs)["mlp.down_proj.weight"].dtype == BF16


def test_check_demands_equal_bits_of_exact_ops(kernel_backend):
    table = kernel_backend.check(LINEAR, *DELAYED, "--steps", 2)
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()}
    assert rows["scale"] == ["error", "0.00e+00", "tolerance", "0.0e+00", "ok"]
    assert rows["y"][-2:] == ["2.0e-02", "ok"]


def test_check_fails_beyond_the_tolerance(kernel_backend, tmp_path):
    program = Program(rows=300)
    x = program.input("x", ["rows", 64], "f32")
    program.output("sums", program.op("column_sum @", [x], Type((64,), "f32")))
    source = source_file(program.text, tmp_path)
    assert kernel_backend.check(source, "--as-is").endswith("ok\n")

    # The interpreter sums in double precision, which no kernel does.
    result = run(
        *kernel_backend.command, source, "--as-is", "--check", "--tolerance", 0, check=False
    )
    assert result.returncode == 1
    assert "FAILED, most in row 0" in result.stdout
    assert "1 of 1 tensors differ" in result.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_benchmark_times_each_entry(device):
    table = run("te-run", LINEAR, "--device", device, *DELAYED, "--benchmark").stdout
    times = {line.split()[0]: float(line.split()[1]) for line in table.splitlines()}
    assert list(times) == ["forward", "backward", "update_scales", "step"]
    assert min(times.values()) > 0


def test_cuda_never_falls_back():
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    assert "--device cpu" in error_of("te-run", LINEAR)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("x", (5, 64), np.float32, "'x' is f32[5, 64], but the program takes bf16[tokens, 64]"),
        ("x", (5, 63), BF16, "'x' is bf16[5, 63]"),
        ("x", (64,), BF16, "'x' is bf16[64]"),
        ("x", (49, 64), BF16, "tokens = 49, but the program was compiled for 0 to 48"),
        ("x", (4, 64), BF16, "'grad.y' has tokens = 5, but 'x' has tokens = 4"),
        ("x", (5, 64), np.float64, "has the type F64"),
        ("wieght", (96, 64), BF16, "has a tensor 'wieght', but the program has only x, weight"),
    ],
)
def test_bad_tensors_are_refused(refusal, rng, name, shape, dtype, message):
    assert message in refusal(LINEAR, linear_inputs(rng) | {name: np.zeros(shape, dtype)})


def test_a_missing_tensor_is_refused(refusal, rng):
    assert "lacks 'bias', a bf16[96]" in refusal(LINEAR, without(linear_inputs(rng), "bias"))


def test_lengths_beyond_the_sequence_are_refused(refusal):
    program = Program(seq=8)
    x, lengths = program.input("x", [1, "seq", 4], "f32"), program.input("lengths", [1], "i32")
    syntax = "attention $, $, $ lengths $, $ <heads = 1, kv_heads = 1>"
    y, _ = program.op(syntax, [x, x, x, lengths, lengths], x.type, Type((1, 1, "seq"), "f32"))
    program.output("y", y)
    message = refusal(program.text, {"lengths": np.int32([6])}, "--fill-missing", "--size", "seq=5")
    assert "holds the length 6, but sequences have 0 to 5 tokens" in message


def test_bad_checkpoints_are_refused(refusal, rng, tmp_path):
    inputs = linear_inputs(rng)
    layer = {"h.0.weight": inputs["weight"].T, "h.0.bias": inputs["bias"]}
    weights = ("--weights", save(tmp_path / "model.safetensors", layer))
    assert "with --layer" in refusal(LINEAR, None, *weights)
    assert "no 'weight' for layer 3" in refusal(LINEAR, None, *weights, "--layer", 3)
    assert "'weight' is bf16[64, 96]" in refusal(LINEAR, None, *weights, "--layer", 0)
    assert "both --inputs and --weights" in refusal(LINEAR, inputs, *weights, "--layer", 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps must be at least 1"),
        ("--size tokens", "--size takes NAME=N"),
        ("--size tokens=-1", "compiled for 0 to 48"),
        ("--size seq=1", "run-time sizes are: tokens"),
        ("--entries sideways", "no entry point 'sideways'; it has forward, backward"),
        ("--entries backward --recipe current", "needs the saved value"),
        ("--tolerance 1", "no effect without --check"),
        ("--learning-rate -1", "finite and positive"),
        ("--learning-rate 1 --check", "cannot be combined with --check"),
        ("--learning-rate 1 --inference", "needs a program that computes the gradient"),
        ("--learning-rate 1e30 --steps 4", "is not finite"),
        ("--as-is --recipe delayed", "--recipe has no effect with --as-is"),
        ("--target sm_80", "--target has no effect with --device cpu"),
        ("--layer 0", "--layer"),
        ("--inputs absent.safetensors", "cannot read absent.safetensors"),
    ],
)
def test_bad_flags_are_refused(refusal, flags, message):
    assert message in refusal(LINEAR, None, *flags.split())


def test_bad_files_are_refused(refusal, tmp_path):
    assert "cannot read" in refusal(tmp_path / "absent.mlir")
    assert "not a valid safetensors file" in refusal(LINEAR, None, "--inputs", LINEAR)
    assert "program.mlir:1:" in refusal("func.func @forward(")
    assert "no entry point" in refusal("module {}", None, "--as-is")
    assert "unknown device 'tpu'; use cuda or cpu" in error_of("te-run", LINEAR, "--device", "tpu")
    absent = tmp_path / "absent" / "outputs.safetensors"
    result = run(
        "te-run", LINEAR, "--device", "cpu", "--learning-rate", 1, "--outputs", absent, check=False
    )
    assert f"there is no folder {absent.parent}" in result.stderr
    assert (result.returncode, result.stdout) == (1, ""), "no step may run first"


@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
def test_prepared_weights_serve_without_their_parameters(cpu, rng, recipe):
    inputs, flags = without(linear_inputs(rng), "grad.y"), ("--recipe", recipe, "--inference")
    first = cpu.run(LINEAR, inputs, *flags)
    served = cpu.run(LINEAR, without(inputs, "weight") | first, *flags)
    assert_identical(served["y"], first["y"])


def test_block_scales_must_suit_the_live_sizes(cpu, rng, refusal):
    inputs, flags = without(linear_inputs(rng), "grad.y"), ("--recipe", "mxfp8", "--inference")
    inputs = without(inputs | cpu.run(LINEAR, inputs, *flags), "weight")
    name = "linear.prepared_weight.scale_inv"
    message = refusal(LINEAR, inputs | {name: inputs[name].T}, *flags)
    assert (
        "is f8E8M0FNU[2, 96], but at these live sizes the program takes f8E8M0FNU[96, 2]" in message
    )


def test_stochastic_rounding_differs_by_step_and_repeats(cpu):
    first, again, second = (
        cpu.run(LINEAR, None, "--recipe", "nvfp4", "--steps", steps) for steps in (1, 1, 2)
    )
    assert_all_identical(again, first)
    assert_identical(second["y"], first["y"])
    for name in ("grad.x", "grad.weight"):
        assert second[name].tobytes() != first[name].tobytes()
