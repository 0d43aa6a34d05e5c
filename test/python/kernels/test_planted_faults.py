"""Every comparison that a GPU's results go through must fail if any one tensor has a wrong factor.

The interpreter's results stand in for the GPU's.
"""

import re

import numpy as np
import pytest

import test_checkpoints
import test_kernels
from block_cases import BLOCK_CASES
from frontend_recipes import TOLERANCES
from harness import PROGRAMS, assert_close, golden_layers, normal, run
from harness.checkpoints import MODEL_NAMES
from harness.golden import assert_layer_as_recorded, select
from kernel_cases import CASES, EXACT
from random_programs import generate
from random_programs.agreement import assert_agree
from random_programs.comparisons import choose_tolerance, prepare_reference

FACTORS = (0, 0.5, 1.25, -1)
every_recipe = pytest.mark.parametrize("recipe", TOLERANCES)


def multiply(tensor, factor):
    with np.errstate(all="ignore"):
        return np.asarray(tensor.astype(np.float64) * factor).astype(tensor.dtype)


def list_unnoticed(results, compare):
    """The faults that `compare(name, factor)` lets through, of those that change a result."""
    unnoticed = []
    for name, tensor in results.items():
        compare(name, 1)
        for factor in FACTORS:
            values = (each.astype(np.float64) for each in (multiply(tensor, factor), tensor))
            if np.array_equal(*values, equal_nan=True):
                continue
            try:
                compare(name, factor)
            except AssertionError:
                continue
            unnoticed.append((name, factor))
    return unnoticed


@pytest.mark.slow
@pytest.mark.parametrize("seed", [seed for seed in range(32) if seed % 4])
def test_random_programs(seed, tmp_path):
    """The seeds of `test_gpu_kernels`, but for its large programs."""
    case = generate(seed, for_gpu=True)
    reference = prepare_reference(case, tmp_path)
    tolerance = choose_tolerance(case, reference.path.read_text(), "cuda")

    def compare(name, factor):
        assert_agree(
            "planted",
            lambda draw: {name: multiply(reference.outputs(draw)[name], factor)},
            lambda draw: {name: reference.outputs(draw)[name]},
            reference.nudged_outputs,
            tolerance,
        )

    results = {
        name: tensor
        for name, tensor in reference.outputs(0).items()
        if not name.endswith(".counts")
    }
    for name, _ in list_unnoticed(results, compare):
        assert np.abs(results[name]).max() < 1e-3, f"{name} is more than a sum that cancels"


@pytest.mark.parametrize(
    "name", [name for name, case in (CASES | BLOCK_CASES).items() if case.tolerance != EXACT]
)
def test_kernel_cases(cpu, rng, name):
    case = (CASES | BLOCK_CASES)[name]
    inputs = case.program.draw(rng, {}, gradients=case.trains)
    results = cpu.run(case.program.text, inputs, *case.all_flags)

    def compare(name, factor):
        test_kernels.assert_agree(
            {name: multiply(results[name], factor)},
            {name: results[name]},
            case.gpu_tolerance or case.tolerance,
        )

    for name, _ in list_unnoticed(results, compare):
        assert np.abs(results[name]).max() < 1e-3, f"{name} is more than a sum that cancels"


def assert_transformers_notices(reference, recipe, actual, expected, slopes=None):
    def compare(name, factor):
        planted = {name: multiply(actual[name], factor)}
        assert not reference.find_disagreements(planted, {name: expected[name]}, recipe, slopes)

    assert not list_unnoticed({name: actual[name] for name in expected}, compare)


@every_recipe
@pytest.mark.parametrize("name", test_checkpoints.CONFIGS)
def test_random_blocks_against_transformers(cpu, name, recipe):
    reference = pytest.importorskip("harness.reference")
    config = test_checkpoints.CONFIGS[name]
    results = test_checkpoints.run_random_block(reference, cpu, config, recipe)
    assert_transformers_notices(reference, recipe, *results)


@pytest.mark.download
@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_real_layers_against_transformers(cpu, name, recipe):
    reference = pytest.importorskip("harness.reference")
    results = test_checkpoints.run_real_layer(reference, cpu, name, recipe)
    slopes = test_checkpoints.get_own_slopes(name, recipe)
    assert_transformers_notices(reference, recipe, *results, slopes)


@every_recipe
def test_check(recipe):
    def check(name, factor):
        flags = ("--check", "--recipe", recipe, "--steps", 2)
        fault = {"TE_FAULT": f"{name}={factor}"}
        result = run("te-faulty-run", PROGRAMS / "ragged_mlp.mlir", *flags, env=fault, check=False)
        return result.returncode, re.findall(r"^(\S+) .*  (ok|FAILED)", result.stdout, re.M)

    status, rows = check("y", 1)
    names = [name for name, _ in rows]
    assert status == 0
    assert {"y", "grad.x"} < set(names)
    for name in names:
        for factor in FACTORS:
            verdicts = [(each, "FAILED" if each == name else "ok") for each in names]
            assert check(name, factor) == (1, verdicts), factor


@pytest.mark.golden("gelu_mlp", "llama_block")
def test_golden_layers(cpu, file, golden, case):
    inputs, recorded, exact = (select(golden, key) for key in ("inputs", case, "bf16"))
    inputs["grad.y"] = inputs.pop("dy")
    flags = "--recipe", case, "--te-exact", "--steps", 3
    ours = cpu.run(getattr(golden_layers, file)(inputs), inputs, *flags)
    ours["dx"] = ours.pop("grad.x")

    def compare(name, factor):
        planted = ours | {name: multiply(ours[name], factor)}
        assert_layer_as_recorded(file, case, planted, recorded, exact)

    assert not list_unnoticed({name: ours[name] for name in recorded}, compare)


def assert_torch_close(actual, expected, tolerance):
    support = pytest.importorskip("torch_support")
    assert support.error(*map(support.torch.tensor, (actual, expected))) < tolerance


def assert_jax_close(actual, expected, tolerance):
    pytest.importorskip("jax_support").assert_trees([actual], [expected], tolerance)


@pytest.mark.parametrize("close", [assert_close, assert_torch_close, assert_jax_close])
@pytest.mark.parametrize("tolerance", [1e-4, 0.1, 0.5, 0.9])
def test_the_helpers_under_any_tolerance(rng, close, tolerance):
    expected, noise = normal(rng, (2, 64, 64), np.float32)
    actual = expected + 0.7 * tolerance * noise
    assert not list_unnoticed(
        {"y": actual}, lambda _, factor: close(multiply(actual, factor), expected, tolerance)
    )


@pytest.mark.parametrize("close", [assert_close, assert_torch_close, assert_jax_close])
def test_an_outlier_does_not_hide_the_rest(rng, close):
    expected = normal(rng, (64, 64), np.float32)
    expected[0, 0] = 1000

    def compare(_, factor):
        actual = multiply(expected, factor)
        actual[0, 0] = expected[0, 0]
        close(actual, expected, 0.1)

    assert not list_unnoticed({"y": expected}, compare)
