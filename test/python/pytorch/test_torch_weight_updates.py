"""Writing to the weights of quantized_model_init: optimizers, assignments and moves."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from transformers.optimization import Adafactor

import te_mlir.pytorch as te
from torch_support import RECIPES, assert_identical, autocast, draw, error, few_on_gpu

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, weight_decay=0.1),
}
KINDS = {
    "whole": lambda **options: te.Linear(32, 32, **options),
    "split": lambda **options: te.Linear(32, 32, parameters_split="ab", **options),
    "grouped": lambda **options: te.GroupedLinear(2, 32, 32, **options),
}


def build(kind="whole", device="cpu", name="current", **options):
    with te.quantized_model_init(recipe=RECIPES[name]):
        return KINDS[kind](device=device, **options)


def build_ordinary(model, kind="whole"):
    """With the same values, in FP32."""
    ordinary = KINDS[kind](device=next(model.parameters()).device)
    ordinary.load_state_dict({key: each.clone() for key, each in model.named_parameters()})
    return ordinary


def call(model, name="current"):
    first = next(model.parameters())
    x = draw(8, 32, device=first.device, dtype=first.dtype)
    with autocast(name):
        return model(x, [3, 5]) if isinstance(model, te.GroupedLinear) else model(x)


def has_master(model):
    return "quantized_linear_master" in model.state_dict()


def get_values(model):
    return [each.detach().clone() for each in model.parameters()]


@pytest.mark.parametrize("how", ["for-loop", "foreach", "fused"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["split", "grouped"])
def test_an_optimizer_moves_them_as_ordinary_weights(device, kind, optimizer, how):
    model = build(kind, device)
    ordinary, first = build_ordinary(model, kind), get_values(model)
    options = {"foreach": False} if how == "for-loop" else {how: True}
    for each in (model, ordinary):
        stepper = OPTIMIZERS[optimizer](each.parameters(), lr=1e-5, **options)
        for index in range(4):
            for parameter in each.parameters():
                parameter.grad = draw(*parameter.shape, device=device, seed=index).float()
            stepper.step()
    for ours, expected, start in zip(get_values(model), get_values(ordinary), first, strict=True):
        assert error(ours - start, expected - start) < 1e-3
    assert error(call(model), call(ordinary)) < 1e-3


@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_updates_below_the_parameters_own_precision_are_kept(device, how):
    model = build("whole", device, params_dtype=torch.bfloat16)
    first = model.weight.detach().float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, **{how: True})
    for _ in range(10):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    moved = first - model.state_dict()["quantized_linear_master"].view(32, 32)
    assert error(moved, torch.full_like(moved, 1e-4)) < 0.03
    assert error(model.bias, torch.full_like(model.bias, -1e-4)) < 0.03


@few_on_gpu("name", [name for name in RECIPES if name != "bf16"], ["delayed", "block"])
def test_small_updates_reach_the_codes(device, name):
    torch.manual_seed(0)
    model, gradient = build("whole", device, name), draw(32, 32, device=device).float()
    first, optimizer = model.weight.dequantize(), torch.optim.SGD(model.parameters(), lr=2e-4)
    for _ in range(100):
        model.weight.grad = gradient.clone()
        optimizer.step()
    share = ((first - model.weight.dequantize()) * gradient).sum() / gradient.square().sum() / 2e-2
    assert share.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("together", [False, True])
def test_copying_from_masters_keeps_no_other_copy(kind, together):
    model, ordinary = build(kind), KINDS[kind](device="cpu")
    # The last weight's amax grows, which must not round the first one twice.
    for index, parameter in enumerate(ordinary.parameters()):
        parameter.detach().mul_(1.3 + index)
    with torch.no_grad():
        pairs = [*model.parameters()], [*ordinary.parameters()]
        torch._foreach_copy_(*pairs) if together else [*map(torch.Tensor.copy_, *pairs)]
    assert not has_master(model)
    assert not model._runner.storage.drafts
    assert_identical(call(model), call(ordinary))


def assign_rows(weight, new):
    for index, row in enumerate(new):
        weight[index] = row


def assign_by_mask(weight, new):
    weight[new != 0] = new[new != 0]


def subtract_from_data(weight, new):
    weight.data -= weight.data - new


WRITES = {
    "data": lambda weight, new: setattr(weight, "data", new.clone()),
    "data -=": subtract_from_data,
    "data.copy_": lambda weight, new: weight.data.copy_(new),
    "transpose": lambda weight, new: weight.T.copy_(new.T),
    "flat view": lambda weight, new: weight.view(-1).copy_(new.flatten()),
    "chunks": lambda weight, new: [*map(torch.Tensor.copy_, weight.chunk(2, 1), new.chunk(2, 1))],
    "rows": assign_rows,
    "mask": assign_by_mask,
    "out": lambda weight, new: torch.mul(new, 1, out=weight),
    "foreach": lambda weight, new: torch._foreach_lerp_([weight], [new], 1.0),
    "normal_": lambda weight, new: nn.init.normal_(weight),
    "trunc_normal_": lambda weight, new: nn.init.trunc_normal_(weight),
    "orthogonal_": lambda weight, new: nn.init.orthogonal_(weight),
    "eye_": lambda weight, new: nn.init.eye_(weight),
    "constant_": lambda weight, new: nn.init.constant_(weight, 0.5),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_updated", [False, True])
def test_every_write_takes_effect(device, write, is_updated):
    model, new = build("split", device), draw(16, 32, device=device).float()
    if is_updated:
        model.b_weight.detach().mul_(1.01)
    ordinary, weight = build_ordinary(model, "split"), model.b_weight
    for each in (model, ordinary):
        torch.manual_seed(0)
        with torch.no_grad():
            WRITES[write](each.b_weight, new)
    assert model.b_weight is weight
    assert isinstance(weight, te.QuantizedTensor)
    assert error(call(model), call(ordinary)) < 1e-3
    # The next update starts from what was written.
    weight.detach().mul_(2)
    assert error(weight, 2 * ordinary.b_weight) < 0.04


@pytest.mark.parametrize("name", ["current", "mxfp8"])
def test_trunc_normal_draws_what_it_does_for_an_ordinary_weight(name):
    weight, expected = build(name=name).weight, torch.empty(32, 32)
    for each in (weight, expected):
        torch.manual_seed(0)
        nn.init.trunc_normal_(each, std=0.02)
    assert error(weight.dequantize(), expected) < 0.04


def test_an_optimizer_that_writes_back_a_wider_copy_keeps_its_updates():
    weight = build(params_dtype=torch.bfloat16).weight
    first, weight.grad = weight.detach().clone(), torch.ones_like(weight)
    optimizer = Adafactor([weight], lr=2e-4, relative_step=False, scale_parameter=False)
    for _ in range(20):
        optimizer.step()
    assert (first - weight.dequantize()).mean().item() == pytest.approx(4e-3, rel=0.15)


def test_masters_that_start_as_a_wider_copy_cost_nothing():
    model, masters = build("split", params_dtype=torch.bfloat16), {}
    for _ in range(3):
        for name, parameter in model.named_parameters():
            master = masters.setdefault(name, parameter.detach().float())
            parameter.detach().copy_(master.sub_(1e-4))
    assert not has_master(model)


def test_assigning_data_keeps_small_updates():
    weight = build().weight
    first = weight.detach().clone()
    for _ in range(10):
        weight.data = weight.data - 1e-5
    assert error(first - weight, torch.full_like(first, 1e-4)) < 1e-3


def test_operators_that_may_copy_in_inference_mode():
    weight = build().weight
    expected = weight.double(), weight.T.reshape(-1), weight.T.contiguous()
    with torch.inference_mode():
        assert_identical(
            (weight.to(torch.float64), weight.T.reshape(-1), weight.T.contiguous()), expected
        )


def test_a_write_that_fails_changes_nothing():
    model = build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="size"):
        model.weight.detach().copy_(torch.ones(3, 5))
    assert_identical(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*ordinary weights")
def test_a_weight_follows_the_flat_buffer_that_it_is_given():
    model, flat = build(), torch.zeros(2048)
    ordinary, weight = build_ordinary(model), model.weight
    weight.data = flat[1024:].view(32, 32)
    flat.normal_(std=0.02)
    ordinary.weight.data = flat[1024:].view(32, 32).clone()
    assert model.weight is weight
    assert_identical(call(model), call(ordinary))
    assert_identical(dict(model.state_dict()), dict(ordinary.state_dict()))


@pytest.mark.parametrize("kind", ["split", "grouped"])
def test_one_weight_of_several_can_be_replaced(device, kind):
    model = build(kind, device)
    name, weight = next(model.named_parameters())
    setattr(model, name, nn.Parameter(-weight.detach()))
    ordinary = build_ordinary(model, kind)
    with pytest.warns(UserWarning, match="ordinary weights"):
        assert_identical(call(model), call(ordinary))
    assert_identical(dict(model.state_dict()), dict(ordinary.state_dict()))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", ["ordinary", "codes", "master"])
def test_loading_replaces_the_master_too(source, assign):
    model, other = build("split"), build("split")
    weight = model.a_weight
    weight.detach().mul_(1.01)
    if source == "ordinary":
        other = build_ordinary(other, "split")
    elif source == "master":
        other.a_weight.detach().mul_(1.01)
    model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert model.a_weight is weight
    assert_identical(get_values(model), get_values(other))
    assert_identical(call(model), call(other))


@pytest.mark.filterwarnings("ignore:.*ordinary weights")
@pytest.mark.parametrize("is_owner_first", [False, True])
def test_moving_keeps_identity_ties_and_updates(device, is_owner_first):
    owner, tied, table = build(), build(), nn.Embedding(32, 32)
    weight = tied.weight = table.weight = owner.weight
    model = nn.ModuleList([owner, tied, table][:: 1 if is_owner_first else -1])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    weight.grad = torch.ones(32, 32)
    optimizer.step()
    first = owner.state_dict()["quantized_linear_master"].clone()
    model.to(device, torch.bfloat16).to(device)
    assert all(each.weight is weight for each in model)
    assert (weight.device.type, weight.dtype) == (device, torch.bfloat16)
    assert (weight.grad.device.type, weight.grad.dtype) == (device, torch.bfloat16)
    optimizer.step()
    moved = first - owner.state_dict()["quantized_linear_master"].cpu()
    assert error(moved, torch.full_like(moved, 1e-5)) < 1e-3
    optimizer.zero_grad()
    (call(owner) + call(tied)).sum().backward()
    assert weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "bf16"])
def test_codes_of_the_cpu_serve_on_a_gpu(name):
    model = build("grouped", "cpu", name)
    expected = call(model, name)
    assert error(call(model.cuda(), name), expected) < 1e-2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_master_of_its_own(duplicate):
    model = build("split")
    model.a_weight.detach().mul_(1.001)
    twin, before = duplicate(model), get_values(model)
    assert_identical(twin.state_dict(), model.state_dict())
    twin.a_weight.detach().add_(1)
    assert_identical(get_values(model), before)
    assert_identical(twin.a_weight.clone(), before[0] + 1)


def test_dropping_a_module_frees_its_weights_at_once():
    model = build()
    model.weight.detach().mul_(2)
    master = weakref.ref(model.state_dict()["quantized_linear_master"])
    gc.collect()
    gc.disable()
    try:
        del model
        assert master() is None
    finally:
        gc.enable()


def test_compiled_code_reads_the_master_and_the_codes():
    torch.compiler.reset()
    weight = build().weight
    weight.detach().mul_(1.01).add_(1e-3)

    def read(weight):
        return weight * 1, weight.dequantize()

    values, decoded = torch.compile(read, fullgraph=True, backend="aot_eager")(weight)
    assert_identical((values, decoded), read(weight))
    assert 0.01 < error(decoded, values) < 0.05


@pytest.mark.gpu
def test_a_captured_optimizer_keeps_its_updates():
    weight = build("whole", "cuda").weight
    first, optimizer = weight.detach().clone(), torch.optim.SGD([weight], lr=1e-5)
    weight.grad = torch.ones_like(first)
    with (
        pytest.raises(RuntimeError, match="before capturing"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(999):
        graph.replay()
    assert error(first - weight, torch.full_like(first, 1e-2)) < 1e-3
    assert error(weight.dequantize(), weight) < 0.05
