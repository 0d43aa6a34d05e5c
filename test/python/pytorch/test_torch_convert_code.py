"""What convert makes of code that is written by hand."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import te_mlir.pytorch as te
from model_families import build_model
from te_mlir.pytorch.execution._call import Call
from torch_support import RECIPES, error


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.linear = code, nn.Linear(16, 16)

    def forward(self, x):
        return self.code(self.linear(x))


class Model(nn.Module):
    def __init__(self, layers, before=lambda: None):
        super().__init__()
        self.layers, self.before = nn.ModuleList(layers), before

    def forward(self, x):
        self.answer = self.before()
        for layer in self.layers:
            x = layer(x)
        return x


def center(x):
    return x - x.mean(-1, keepdim=True)


def turn(x, first, second):
    return torch.stack([-x[..., second::2], x[..., first::2]], -1).flatten(-2)


# The code, and whether it is a norm.
CODE = {
    "variance": (lambda x: center(x) / (x.var(-1, False, True) + 1e-5).sqrt(), True),
    "squares": (lambda x: center(x) * (center(x).square().mean(-1, True) + 1e-5).rsqrt(), True),
    "unbiased": (lambda x: center(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), False),
    "not centered": (lambda x: x / (x.var(-1, False, True) + 1e-5).sqrt(), False),
    "other squares": (lambda x: center(x) * (x.square().mean(-1, True) + 1e-5).rsqrt(), False),
    "rotation": (lambda x: turn(x, 0, 1) * x, False),
    "rotation of a part": (lambda x: turn(x.view(4, 2, 8)[..., :4], 0, 1).exp(), False),
    "no rotation": (lambda x: turn(x, 1, 0) * x, False),
    "gate": (lambda x: functional.silu(x + 1) * (2 * x), False),
}


@pytest.mark.parametrize("name", CODE)
def test_patterns_and_their_near_misses(name):
    original, x, results = Block(CODE[name][0]), torch.randn(4, 16), []
    converted = te.convert(copy.deepcopy(original))
    for model in converted, original:
        y = model(x)
        results.append([y, torch.autograd.grad(y.sin().sum(), model.linear.weight)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    explanation = te.explain(converted)
    assert any(each.op == "norm" for each in explanation.findings) == CODE[name][1]
    assert not (name.startswith("rotation") and explanation.left)


def test_no_layer_meets_the_tensors_of_another():
    seen = weakref.WeakValueDictionary()

    def code(x):
        marked, known = x * 2, x * 3
        assert not hasattr(marked, "mark")
        assert id(known) not in seen
        marked.mark, seen[id(known)] = True, known
        return marked + known

    te.convert(Model([Block(code), Block(code)]))(torch.ones(4, 16))


def ask(question):
    """A tensor on the meta device has no values, so only the host can have an answer."""
    model = te.convert(Model([Block(torch.tanh)], lambda: question(torch.arange(6, device="meta"))))
    model(torch.ones(4, 16))
    return model.answer


def test_the_host_knows_positions_that_were_counted_out():
    model, tokens = build_model("llama", "meta").model, torch.zeros(2, 6, device="meta").long()
    with pytest.raises(RuntimeError, match="meta tensors"):
        model(tokens, use_cache=False)
    with pytest.warns(UserWarning, match="reaches only"):
        te.convert(model)(tokens, use_cache=False)
    assert ask(lambda at: [bool(at.all()), bool((at[1:] != 0).all())]) == [False, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda at: at.add_(1),
        lambda at: (at[:1].data.add_(1), at)[1],
        lambda at: at + torch.ones_like(at),
        lambda at: at[torch.zeros_like(at)],
        lambda at: at + 0.5,
    ],
)
def test_the_host_does_not_guess(change):
    with pytest.raises(RuntimeError, match="meta tensors"):
        ask(lambda at: bool(change(at).all()))


class Mixture(nn.Module):
    def __init__(self, take):
        super().__init__()
        self.router, self.take = nn.Linear(16, 3), take
        if take:
            self.experts = nn.Module()
            self.experts.stack = nn.Parameter(torch.randn(3, 16, 16))
        else:
            self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        y, chosen = torch.zeros_like(x), self.router(x).argmax(-1)
        for at in chosen.unique():
            rows = x[chosen == at]
            if self.take:
                y[chosen == at] = functional.linear(rows, self.take(self.experts.stack, at))
            else:
                y[chosen == at] = self.experts[at](rows)
        return y


@pytest.mark.parametrize("take", [None, lambda stack, at: stack[at]], ids=["list", "stack"])
def test_experts_that_run_one_by_one_have_scales_of_their_rank(device, take, monkeypatch):
    torch.manual_seed(0)
    original, x, groups = Model([Mixture(take)]).to(device), torch.randn(32, 16).to(device), set()
    model, resumed = (te.convert(copy.deepcopy(original), recipe=RECIPES["delayed"]) for _ in "ab")

    def spy(call, *args, run=Call.run):
        groups.update([call.invocation.setting.group] if call.rule else [])
        return run(call, *args)

    monkeypatch.setattr(Call, "run", spy)
    model(x).sum().backward()
    assert groups == {None}
    assert 0.01 < error(model(x), original(x)) < 0.1
    te.set_scaling_state(resumed, te.get_scaling_state(model))
    assert resumed(4 * x).equal(model(4 * x))


def test_the_first_call_warns_of_weights_that_were_out_of_reach():
    model = te.convert(Model([Mixture(lambda stack, at: 2 * stack[at])]), recipe=RECIPES["current"])
    with pytest.warns(UserWarning, match="reaches only 0% .* first call"):
        model(torch.randn(32, 16))
