"""What the tests of the PyTorch modules share."""

import copy
import math

import pytest
import torch

import te_mlir.pytorch as te
from frontend_recipes import RECIPES, TOLERANCES  # noqa: F401
from harness.comparisons import measure

every_recipe = pytest.mark.parametrize("name", RECIPES)


def few_on_gpu(names, cases, on_gpu, ids=None):
    """Parametrizes `device` too. Each new plan costs a GPU test seconds, so it takes few cases."""
    assert all(case in cases for case in on_gpu)
    names = (names,) if isinstance(names, str) else names

    def place(device, case, marks=()):
        return pytest.param(device, *(case if len(names) > 1 else [case]), marks=marks)

    placed = [place("cpu", case) for case in cases]
    placed += [place("cuda", case, pytest.mark.gpu) for case in on_gpu]
    return pytest.mark.parametrize(("device", *names), placed, ids=ids)


MODULES = {
    "Linear": lambda width=64, **options: te.Linear(width, width, **options),
    "LayerNormLinear": lambda **options: te.LayerNormLinear(64, 64, **options),
    "LayerNormMLP": lambda **options: te.LayerNormMLP(64, 64, activation="swiglu", **options),
    "TransformerLayer": lambda **options: te.TransformerLayer(
        64, 64, 2, fuse_qkv_params=True, attn_input_format="bshd", **options
    ),
}


def autocast(name):
    return te.autocast(enabled=name != "bf16", recipe=RECIPES[name])


def build(kind, device, **options):
    """The same weights every time."""
    torch.manual_seed(0)
    return MODULES[kind](device=device, params_dtype=torch.bfloat16, **options)


def draw(*shape, device, seed=1, dtype=torch.bfloat16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype)


def error(ours, expected):
    """The relative error. It is infinite if the slope or the median shows more than rounding."""
    deviation = measure(ours, expected)
    return math.inf if deviation.find_fault(deviation.error) else deviation.error


def step(model, x, name, forward=None, **options):
    """One forward and backward. Returns the output, the gradients so far, and the state."""
    x = x.detach().requires_grad_()
    with autocast(name):
        y = (forward or model)(x, **options)
    y.backward(draw(*y.shape, device=y.device, seed=2, dtype=y.dtype))
    gradients = {f"grad.{key}": p.grad for key, p in model.named_parameters() if p.grad is not None}
    results = {"y": y, "grad.x": x.grad} | gradients | model.state_dict()
    return {key: tensor.detach().clone() for key, tensor in results.items()}


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 1e-3 * parameter.grad
            parameter.grad = None


def repeat_on_gpu(function, change, captures):
    """What three calls after a first return, each after a `change`. A graph may stand for them."""
    stream, history = torch.cuda.Stream(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
        if captures:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                results = function()
        for _ in range(3):
            change()
            results = (graph.replay() or results) if captures else function()
            history.append(copy.deepcopy(results))
    stream.synchronize()
    return history


def assert_identical(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
