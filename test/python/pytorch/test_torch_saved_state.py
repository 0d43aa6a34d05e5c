"""The state that the first release's modules saved still loads, and training goes on from it.

The file is never written again. Running this script wrote it.
"""

import pytest
import safetensors.torch
import torch

import te_mlir.pytorch as te
from harness import ROOT
from te_mlir.common import recipe
from torch_support import assert_identical

FILE = ROOT / "test" / "compatibility" / "torch-state.safetensors"
DELAYED = recipe.DelayedScaling(amax_history_len=4)
STORED = {
    "delayed": DELAYED,
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
CASES = ["linear", "experts", "layer", *(f"stored-{name}" for name in STORED)]
# The largest comes before the save, so that the history decides the scales after it.
GAINS = 1, 8, 2, 4, 0.5


def build(case):
    """The module, its recipe and the options of its call."""
    if case == "linear":
        return te.Linear(8, 8, device="cpu"), DELAYED, {"fp8_output": True, "fp8_grad": True}
    if case == "experts":
        return te.GroupedLinear(2, 8, 8, device="cpu"), DELAYED, {"m_splits": [3, 5]}
    if case == "layer":
        return te.TransformerLayer(8, 8, 1, activation="relu", device="cpu").eval(), DELAYED, {}
    scaling = STORED[case.removeprefix("stored-")]
    with te.quantized_model_init(recipe=scaling):
        return te.Linear(8, 24, device="cpu"), scaling, {}


def train(model, scaling, options, gains):
    for gain in gains:
        x = (torch.arange(64) * 37 % 23 - 11).view(4, 2, 8).mul(gain / 8).requires_grad_()
        with te.autocast(recipe=scaling):
            y = model(x, **options)
        y.backward(y.detach().clone())
    results = {"y": y, "grad.x": x.grad, "scale": model.fp8_scale}
    results["history"] = model.fp8_amax_history
    return {key: tensor.detach().clone() for key, tensor in results.items()}


@pytest.mark.parametrize("case", CASES)
def test_training_continues_bit_for_bit(case):
    tensors = safetensors.torch.load_file(FILE)
    saved, expected = (
        {key.removeprefix(at): each for key, each in tensors.items() if key.startswith(at)}
        for at in (f"{case}/saved/", f"{case}/later/")
    )
    model, *how = build(case)
    model.load_state_dict(saved)
    assert_identical(train(model, *how, GAINS[3:]), expected)


if __name__ == "__main__":
    written = {}
    for case in CASES:
        torch.manual_seed(0)
        model, *how = build(case)
        train(model, *how, GAINS[:3])
        written |= {f"{case}/saved/{key}": each.clone() for key, each in model.state_dict().items()}
        written |= {f"{case}/later/{k}": each for k, each in train(model, *how, GAINS[3:]).items()}
    safetensors.torch.save_file(written, FILE)
