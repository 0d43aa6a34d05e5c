"""Fusions that a user writes give what the operations that they stand for give."""

import copy

import pytest
import torch
from torch.nn import functional

import te_mlir.pytorch as te
from te_mlir.pytorch import ops
from te_mlir.pytorch.ops import _registry
from torch_support import assert_identical, autocast, draw, error, step


@pytest.fixture(autouse=True)
def no_other_fusions(monkeypatch):
    for name in ("_joint", "_forward", "_backward"):
        monkeypatch.setattr(_registry, name, [])


class LinearSiLU(ops.FusedOperation):
    passes = ()

    def fuser_forward(self, basic_op_ctxs, input_, **_):
        LinearSiLU.passes += ("forward",)
        y, x, weight = ops.BasicLinear._functional_forward(input_, self.basic_ops[0].weight)
        basic_op_ctxs[0].save_for_backward(x, weight)
        basic_op_ctxs[1].save_for_backward(y)
        return functional.silu(y), [(), ()]

    def fuser_backward(self, basic_op_ctxs, grad_output, **_):
        LinearSiLU.passes += ("backward",)
        gradient = torch.ops.aten.silu_backward(grad_output, *basic_op_ctxs[1].saved_tensors)
        saved = basic_op_ctxs[0].saved_tensors
        of_input, of_weight = ops.BasicLinear._functional_backward(gradient, *saved)
        return of_input, [(of_weight,), ()], [(), ()]


class Delegate(ops.FusedOperation):
    """Calls its operations' own passes."""

    def fuser_backward(self, basic_op_ctxs, grad_output, **_):
        gradients = []
        for op, ctx in zip(self.basic_ops[::-1], basic_op_ctxs[::-1], strict=True):
            grad_output, own, _ = op.fuser_backward(
                [ctx], grad_output, basic_op_grad_extra_outputs=[()]
            )
            gradients[:0] = own
        return grad_output, gradients, [(), ()]


def replace_pair(fusion, start):
    return lambda found, recipe: [
        *found[:start],
        fusion(found[start : start + 2]),
        *found[start + 2 :],
    ]


def build(device):
    torch.manual_seed(0)
    linear = ops.BasicLinear(16, 32, device=device)
    linear.weight.register_hook(lambda gradient: 2 * gradient)
    return ops.Sequential(
        ops.RMSNorm(16, device=device), linear, ops.SiLU(), ops.Bias(32, device=device), ops.ReLU()
    )


@pytest.mark.parametrize("passes", [("forward",), ("backward",), ("forward", "backward")])
def test_a_fusion_takes_the_place_of_operations(device, passes, monkeypatch):
    x = draw(3, 4, 16, device=device, dtype=torch.float32)
    expected = step(build(device), x, "bf16")
    monkeypatch.setattr(LinearSiLU, "passes", ())
    getattr(ops, f"register_{'_'.join(passes)}_fusion")(replace_pair(LinearSiLU, 1))
    torch.testing.assert_close(step(build(device), x, "bf16"), expected)
    assert LinearSiLU.passes == passes


def test_the_passes_may_fuse_differently(device):
    x = draw(4, 16, device=device, dtype=torch.float32)
    expected = step(build(device), x, "bf16")
    ops.register_forward_fusion(replace_pair(LinearSiLU, 1))
    ops.register_backward_fusion(replace_pair(Delegate, 2))
    torch.testing.assert_close(step(build(device), x, "bf16"), expected)


def test_an_operation_inside_a_fusion_learns_its_scales(device):
    alone = ops.BasicLinear(16, 16, device=device)
    model = ops.Sequential(copy.deepcopy(alone), ops.Identity())
    ops.register_backward_fusion(replace_pair(Delegate, 0))
    for index in range(3):
        x = draw(4, 16, device=device, seed=index, dtype=torch.float32) * (1 + index)
        ours, expected = (list(step(each, x, "delayed").values()) for each in (model, alone))
        assert_identical(ours, expected)


class MultiplyAndReturn(ops.BasicOperation):
    num_extra_inputs = num_extra_outputs = 1

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, **_):
        basic_op_ctxs[0].save_for_backward(input_, *basic_op_extra_inputs[0])
        return input_ * basic_op_extra_inputs[0][0], [(-input_,)]

    def fuser_backward(self, basic_op_ctxs, grad_output, *, basic_op_grad_extra_outputs):
        x, factor = basic_op_ctxs[0].saved_tensors
        return grad_output * factor - basic_op_grad_extra_outputs[0][0], [()], [(grad_output * x,)]


def test_an_operation_of_your_own_has_extra_tensors():
    x, factor = (draw(4, 8, device="cpu", seed=at).float().requires_grad_() for at in (1, 2))
    ours = ops.Sequential(ops.ConstantScale(2), MultiplyAndReturn())(x, factor)
    results = (
        [*each, *torch.autograd.grad(each, (x, factor), (factor.data, x.data))]
        for each in (ours, (2 * x * factor, -2 * x))
    )
    torch.testing.assert_close(*results)


def test_mistakes_are_errors():
    class Forgetful(LinearSiLU):
        def fuser_backward(self, basic_op_ctxs, grad_output, **_):
            return grad_output, [(), ()], [(), ()]

    x = torch.ones(4, 16)
    ops.register_backward_fusion(replace_pair(Forgetful, 1))
    with pytest.raises(ValueError, match=r"Forgetful must return .* \[1, 0\]"):
        build("cpu")(x).sum().backward()
    ops.register_forward_fusion(lambda found, recipe: found[1:])
    with pytest.raises(ValueError, match="must keep all the operations"):
        build("cpu")(x)


def test_the_functions_of_a_linear_operation_cast_as_it_does(device):
    linear = ops.BasicLinear(16, 32, device=device)
    x, seed = (draw(8, width, device=device, dtype=torch.float32) for width in (16, 32))
    with autocast("current"):
        expected = linear(x.requires_grad_())
    expected.backward(seed)
    narrow, wide = map(
        te.Float8CurrentScalingQuantizer, (te.DType.kFloat8E4M3, te.DType.kFloat8E5M2)
    )
    casts = {"with_quantized_compute": True, "input_quantizer": narrow, "weight_quantizer": narrow}
    y, *saved = linear._functional_forward(x, linear.weight, alpha=2.0, bias=seed[0], **casts)
    assert error(y, 2 * expected + seed[0]) < 1e-3
    total = torch.ones_like(linear.weight)
    sums = {"grad_weight": total, "grad_weight_beta": 3.0, "accumulate_into_grad_weight": True}
    of_input, _ = linear._functional_backward(
        seed, *saved, grad_output_quantizer=wide, **casts, **sums
    )
    assert error(of_input, x.grad) < 1e-3
    assert error(total, linear.weight.grad + 3) < 1e-3
