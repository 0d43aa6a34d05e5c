"""Models and optimizers that release 0.2 saved still load whole, and training goes on from them.

The file is never written again. Running this script wrote it.
"""

import copy

import pytest
import torch
from torch import nn

import te_mlir.pytorch as te
from harness import ROOT
from te_mlir.common.recipe import DelayedScaling
from te_mlir.pytorch.modules._extra_state import read_extra_state, write_extra_state
from torch_support import assert_identical

FILE = ROOT / "test" / "compatibility" / "0.2" / "state" / "torch.pt"
RECIPE = DelayedScaling(amax_history_len=4)
ADAMS = {
    "master": {"master_weights": True},
    "remainders": {"master_weights": True, "store_param_remainders": True},
    "narrow": {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16},
}
CASES = [*ADAMS, "sgd", "quantized", "converted"]
GAINS = 1, 8, 2, 4, 0.5


def build(case):
    if case == "converted":
        layer = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        model = te.convert(nn.Sequential(layer).bfloat16(), recipe=RECIPE)
    else:
        with te.quantized_model_init(case == "quantized", recipe=RECIPE):
            model = te.Linear(8, 8, params_dtype=torch.bfloat16, device="cpu")
    if case == "sgd":
        return model, te.optimizers.FusedSGD(model.parameters(), 0.002, momentum=0.9)
    return model, te.optimizers.FusedAdam(model.parameters(), 0.05, **ADAMS.get(case, {}))


def train(model, optimizer, gains):
    """Returns how far each parameter has moved."""
    before = [each.detach().float().clone() for each in model.parameters()]
    for gain in gains:
        x = (torch.arange(64) * 37 % 23 - 11).view(8, 8).mul(gain / 8).bfloat16()
        with te.autocast(recipe=RECIPE):
            y = model(x)
        y.backward(x.flip(0))
        optimizer.step()
        optimizer.zero_grad()
    return [new.detach().float() - old for new, old in zip(model.parameters(), before, strict=True)]


def get_state(case, model, optimizer):
    state = {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()}
    return state | ({"scales": te.get_scaling_state(model)} if case == "converted" else {})


@pytest.mark.parametrize("case", CASES)
def test_training_goes_on(case):
    stored = torch.load(FILE)[case]
    saved = copy.deepcopy(stored["saved"])
    model, optimizer = build(case)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    if case == "converted":
        te.set_scaling_state(model, saved["scales"])

    loaded = get_state(case, model, optimizer)
    for state in (loaded, stored["saved"]):
        state["optimizer"] = state["optimizer"]["state"]
    assert_identical(loaded, stored["saved"])
    for ours, expected in zip(train(model, optimizer, GAINS[3:]), stored["moves"], strict=True):
        assert (ours - expected).norm() < 0.05 * expected.norm()


def test_the_scales_of_a_megatron_checkpoint_load_or_are_refused():
    stored = torch.load(FILE)["megatron"]
    pickled, scales = stored["_extra_state"], stored["fp8_scale"]
    assert_identical(read_extra_state(pickled, len(scales), 1)["fp8_scale"], scales)
    for old, new in (b"scale_bwd", b"scale_bw\xff"), (b"cpu", b"\xffpu"), (b"_bwd", b"_new"):
        damaged = bytearray(pickled.numpy()).replace(old, new)
        with pytest.raises(ValueError, match="_extra_state does not hold this module's scales"):
            read_extra_state(torch.frombuffer(damaged, dtype=torch.uint8), len(scales), 1)


if __name__ == "__main__":
    written = {}
    for case in CASES:
        torch.manual_seed(0)
        run = build(case)
        train(*run, GAINS[:3])
        saved = copy.deepcopy(get_state(case, *run))
        written[case] = {"saved": saved, "moves": train(*run, GAINS[3:])}
    linear, optimizer = build("master")
    train(linear, optimizer, GAINS)
    pickled = write_extra_state(linear._scaling, 1)
    written["megatron"] = {"_extra_state": pickled, "fp8_scale": linear.fp8_scale}
    torch.save(written, FILE)
