"""Trainable quantized weights: under torch.compile, and once they are replaced or shared."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import te_mlir.pytorch as te
from torch_support import RECIPES, assert_identical, autocast, error

BUILDERS = {
    "mlp": (lambda **options: te.LayerNormMLP(32, 48, **options), ()),
    "split": (lambda **options: te.Linear(32, 32, parameters_split="ab", **options), ()),
    "grouped": (lambda **options: te.GroupedLinear(2, 32, 32, **options), ([3, 5],)),
}


def create(kind, device):
    torch.manual_seed(0)
    build, arguments = BUILDERS[kind]
    with te.quantized_model_init(recipe=RECIPES["current"]):
        return build(device=device), torch.randn(8, 32, device=device), arguments


@pytest.mark.parametrize(
    ("kind", "backend"), [("mlp", "inductor"), ("split", "aot_eager"), ("grouped", "aot_eager")]
)
def test_compiled_training_matches_eager(device, kind, backend):
    torch.compiler.reset()
    model, x, arguments = create(kind, device)

    def train(model, forward):
        results, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(2):
            with autocast("current"):
                y = forward(model)
            y.backward(x)
            results += [y.detach(), *(each.grad for each in model.parameters())]
            optimizer.step()
            optimizer.zero_grad()
        return results

    def forward(model):
        return model(x, *arguments)

    eager = train(copy.deepcopy(model), forward)
    compiled = train(model, torch.compile(forward, fullgraph=True, backend=backend))
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


def test_compiled_operators_read_their_own_weight(device):
    torch.compiler.reset()
    model, x, _ = create("split", device)
    project = torch.compile(lambda w: x @ w.T, fullgraph=True, backend="aot_eager")
    assert_identical(project(model.b_weight), x @ model.b_weight.dequantize().T)
    twin = copy.deepcopy(model)
    twin.b_weight.data.zero_()
    assert not project(twin.b_weight).any()
    assert project(model.b_weight).any()


def test_weights_can_be_replaced_and_come_back(device):
    model, x, _ = create("split", device)
    before, keys = model(x), list(model.state_dict())
    negated = {name: -each.detach() for name, each in model.named_parameters()}
    with pytest.warns(UserWarning, match="ordinary weights"):
        assert error(torch.func.functional_call(model, negated, x), -before) < 1e-3
    assert_identical(model(x), before)
    assert list(model.state_dict()) == keys


@pytest.mark.filterwarnings("ignore:.*ordinary weights")
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_tied_to_another_module(is_quantized, compiled):
    torch.compiler.reset()
    with te.quantized_model_init(recipe=RECIPES["current"]):
        owner = te.Linear(32, 32, device="cpu")
    with te.quantized_model_init(is_quantized, RECIPES["current"]):
        tied = te.Linear(32, 32, device="cpu")
    tied.weight, x = owner.weight, torch.randn(8, 32, requires_grad=True)
    y = torch.compile(tied, fullgraph=True, backend="aot_eager", disable=not compiled)(x)
    y.backward(x.detach())
    weight = owner.weight.detach().dequantize()
    for ours, expected in ((y, x @ weight.T), (x.grad, x @ weight), (owner.weight.grad, x.T @ x)):
        assert error(ours, expected) < (0.1 if is_quantized else 1e-5)


def test_weights_on_the_meta_device_are_quantized_when_they_are_reset():
    expected, x, _ = create("mlp", "cpu")
    with te.quantized_model_init(recipe=RECIPES["current"]):
        model = BUILDERS["mlp"][0](device="meta")
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    model.reset_parameters()
    assert isinstance(model.fc1_weight, te.QuantizedTensor)
    assert_identical(model(x), expected(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(tmp_path):
    (model, x, _), (other, _, _) = create("mlp", "cpu"), create("mlp", "cpu")
    other.reset_parameters()
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    own = get_model_state_dict(other)
    dcp.load(own, checkpoint_id=tmp_path)
    set_model_state_dict(other, own)
    assert_identical(other(x), model(x))
