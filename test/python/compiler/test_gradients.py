"""The interpreter and autodiff in FP32, against PyTorch in FP64 and against finite differences."""

import numpy as np
import pytest
import torch

from harness import assert_close, assert_identical
from op_references import CASES

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# Some tens of FP32 roundings, each of 6e-8.
FP32_TOLERANCE = 3e-6


def draw(case, rng, **sizes):
    """The inputs, with a gradient for `y`, and the names of those that have a gradient."""
    inputs = case.program.draw(rng, {"seq": 5} | sizes, gradients=True)
    return inputs, [n for n, a in inputs.items() if a.dtype == np.float32 and n != "grad.y"]


@every_case
def test_agrees_with_pytorch(case, cpu, rng):
    inputs, variables = draw(case, rng)
    ours = cpu.run(case.program.text, inputs)

    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    tensors |= {name: tensors[name].double().requires_grad_() for name in variables}
    grad = tensors.pop("grad.y").double()
    y = case.reference(**tensors)
    y.backward(grad)

    assert set(ours) == {"y", *(f"grad.{name}" for name in variables)}
    assert_close(ours["y"], y.detach().numpy(), FP32_TOLERANCE, "y")
    for name in variables:
        assert_close(ours[f"grad.{name}"], tensors[name].grad.numpy(), FP32_TOLERANCE, name)


@every_case
def test_agrees_with_finite_differences(case, cpu, rng):
    inputs, variables = draw(case, rng)
    gradients = cpu.run(case.program.text, inputs)
    weights = inputs.pop("grad.y").astype(np.float64)

    # Truncation costs about step² = 6e-5 of the slope, and rounding 6e-8 / step = 8e-6.
    step, tolerance = 2.0**-7, 1e-3
    for name in variables:
        gradient = gradients[f"grad.{name}"].astype(np.float64)
        offset = rng.choice(np.float32([-step, step]), gradient.shape)
        above, below = (
            cpu.run(case.program.text, inputs | {name: inputs[name] + change}, "--as-is")["y"]
            for change in (offset, -offset)
        )
        measured = np.sum(weights * (above.astype(np.float64) - below)) / 2
        # The change that a step in a random direction is expected to make.
        typical = step * np.linalg.norm(gradient)
        assert typical > 0, name
        assert abs(measured - np.sum(gradient * offset)) <= tolerance * typical, name


@pytest.mark.parametrize("key", [key for key, case in CASES.items() if "?" in case.program.text])
def test_empty_inputs_give_zero_gradients_of_full_shape(key, cpu, rng):
    case = CASES[key]
    sizes = ",".join(f"{name}=0" for name in ("batch", "seq") if f"{name}:" in case.program.text)
    inputs, variables = draw(case, rng, batch=0, seq=0)
    outputs = cpu.run(case.program.text, None, "--size", sizes)
    assert outputs["y"].size == 0
    for name in variables:
        np.testing.assert_array_equal(
            outputs[f"grad.{name}"], np.zeros_like(inputs[name]), strict=True
        )


def test_attention_never_reads_past_the_lengths(cpu, rng):
    case = CASES["attention-lengths"]
    inputs, _ = draw(case, rng)
    expected = cpu.run(case.program.text, inputs)
    for name, side in {"q": "query", "grad.y": "query", "k": "key", "v": "key"}.items():
        for sequence, length in enumerate(inputs[f"{side}_lengths"]):
            inputs[name][sequence, length:] = np.nan
    for name, actual in cpu.run(case.program.text, inputs).items():
        assert_identical(actual, expected[name], name)
