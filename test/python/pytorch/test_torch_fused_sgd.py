"""FusedSGD against PyTorch's SGD."""

import copy

import pytest
import torch

import te_mlir.pytorch as te
from te_mlir.common._sgd import SgdSpec
from te_mlir.pytorch.optimizers import FusedSGD, _update_plan
from test_torch_fused_adam import assert_close, draw_parameters, give_gradients, train
from torch_support import RECIPES, assert_identical, draw, error

DAMPED = {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2}


@pytest.mark.parametrize(
    "options",
    [{"lr": 0.1, "weight_decay": 0.2}, DAMPED, DAMPED | {"dampening": 0, "nesterov": True}],
)
def test_it_follows_pytorch_under_a_schedule(device, options):
    def run(kind):
        optimizer = kind(draw_parameters(device), **options)
        parameters = optimizer.param_groups[0]["params"]
        # This one takes its first step when the others take their second.
        give_gradients(parameters, 7)
        parameters[1].grad = None
        optimizer.step()
        train(optimizer, schedule=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        return parameters, optimizer.state_dict()["state"]

    assert_close(run(FusedSGD), run(torch.optim.SGD))


def test_decay_after_momentum_stays_out_of_the_buffer(device):
    ours = copy.deepcopy(FusedSGD(draw_parameters(device), **DAMPED, wd_after_momentum=True))
    parameters = draw_parameters(device)
    theirs = torch.optim.SGD(parameters, **DAMPED | {"weight_decay": 0})
    for seed in range(1, 5):
        for each in parameters:
            each.data *= 1 - DAMPED["lr"] * DAMPED["weight_decay"]
        train(theirs, [seed])
    assert_close(train(ours), parameters)


def test_a_run_in_bf16_resumes_with_the_same_bits(device):
    first = FusedSGD(draw_parameters(device, torch.bfloat16), **DAMPED)
    second = FusedSGD(copy.deepcopy(train(first, [1, 2])), 1.0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    ours = train(second, [3, 4])
    assert_identical(ours, train(first, [3, 4]))
    assert error(ours[0], train(torch.optim.SGD(draw_parameters(device), **DAMPED))[0]) < 1e-2


def test_a_quantized_weight_keeps_steps_that_its_codes_cannot_show(device):
    with te.quantized_model_init(recipe=RECIPES["current"]):
        model = te.Linear(32, 32, bias=False, device=device)
    before, gradient = model.weight.detach().clone(), draw(32, 32, device=device).float()
    optimizer = FusedSGD(model.parameters(), 1e-4)
    for _ in range(200):
        model.weight.grad = gradient
        optimizer.step()
    with torch.no_grad():
        assert error(model(torch.eye(32, device=device)).T, before - 0.02 * gradient) < 0.05


def test_each_part_of_a_tensor_is_one_kernel_on_a_gpu():
    update = SgdSpec("bf16", "bf16", "bf16", True, False).describe()
    program = _update_plan.compile_update(update, "sm_90a")
    launches = [(each["entry"], each["spill_bytes"]) for each in program.report["commands"]]
    assert (launches, program.workspace_bytes) == ([("rows", 0), ("tail", 0)], 0)


def test_a_sparse_gradient_is_refused_before_anything_changes():
    parameters = draw_parameters("cpu")
    give_gradients(parameters, 1)
    parameters[2].grad = parameters[2].grad.to_sparse()
    optimizer = FusedSGD(parameters, **DAMPED)
    with pytest.raises(ValueError, match="sparse"):
        optimizer.step()
    assert_identical(parameters, draw_parameters("cpu"))
    assert not any(optimizer.state.values())


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("needs an lr", {"lr": None}),
        ("momentum is -1", {"momentum": -1}),
        ("nesterov needs", {"nesterov": True}),
        ("materialize_master_grads", {"materialize_master_grads": False}),
        ("set_grad_none", {"set_grad_none": False}),
    ],
)
def test_refusals_name_their_cause(message, options):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        FusedSGD(draw_parameters("cpu"), **DAMPED | options)
