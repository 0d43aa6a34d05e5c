"""What makes eager calls cheap: the guard of the last call, joint updates, and packed arenas."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import te_mlir.pytorch as te
from te_mlir import ir
from te_mlir.common.recipe import DelayedScaling, Format
from te_mlir.pytorch.execution import _call, _runner
from te_mlir.pytorch.quantization import _joint_updates
from torch_attention import assert_agree, differentiate, draw_operands
from torch_support import assert_identical, autocast, build, draw, error, step


def test_a_repeated_call_is_not_looked_up(device, monkeypatch):
    model, x = build("Linear", device), draw(16, 64, device=device)
    step(model, x, "delayed")
    monkeypatch.setattr(_runner, "find_call", None)
    step(model, x.clone(), "delayed")


def misalign(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


CHANGES = {
    "shape": lambda model, x: x[:8],
    "strides": lambda model, x: x.T.contiguous().T,
    "alignment": lambda model, x: misalign(x),
    "type": lambda model, x: (model.float(), x.float())[1],
    "thawed bias": lambda model, x: (model.bias.requires_grad_(), x)[1],
    "weight's data": lambda model, x: (setattr(model.weight, "data", model.weight.data.T), x)[1],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_call_that_differs_from_the_last(device, change):
    used, new, x = build("Linear", device), build("Linear", device), draw(16, 64, device=device)
    for model in (used, new):
        model.bias.requires_grad_(False)
    step(used, x, "current")
    used.zero_grad()
    assert_identical(*(step(model, change(model, x), "current") for model in (used, new)))


def negate_lazily(tensor):
    """The same values, of which the memory holds the negatives."""
    return torch._neg_view(-tensor.detach())


@pytest.mark.parametrize("operand", ["x", "weight0", "weight1", "gradient", "main_grad"])
def test_a_tensor_with_the_negative_bit(device, operand):
    def run(negated):
        torch.manual_seed(0)
        options = {"bias": False, "fuse_wgrad_accumulation": operand == "main_grad"}
        model = te.GroupedLinear(2, 64, 64, device=device, params_dtype=torch.bfloat16, **options)
        x, gradient = draw(2, 16, 64, device=device)
        sums = draw(2, 64, 64, device=device, dtype=torch.float32)
        model.weight0.main_grad, model.weight1.main_grad = sums[0], sums[1]
        model(x, [5, 11])
        if negated in ("weight0", "weight1"):
            # It stays beside the other.
            weight = model.get_parameter(negated)
            weight.data = torch._neg_view(weight.data.neg_())
        elif negated == "main_grad":
            model.weight1.main_grad = torch._neg_view(sums[1].neg_())
        x = (negate_lazily(x) if negated == "x" else x).requires_grad_()
        y = model(x, [5, 11])
        y.backward(negate_lazily(gradient) if negated == "gradient" else gradient)
        return y, x.grad, [(each.grad, each.main_grad.resolve_neg()) for each in model.parameters()]

    torch.testing.assert_close(run(operand), run(None))


@pytest.mark.parametrize("kind", [te.optimizers.FusedAdam, te.optimizers.FusedSGD])
def test_optimizers_read_and_write_with_the_negative_bit(kind):
    values, gradient = draw(2, 64, device="cpu", dtype=torch.float32)
    weights = [torch.nn.Parameter(each) for each in (values.clone(), values, negate_lazily(values))]
    weights[0].grad, weights[1].grad, weights[2].grad = gradient, negate_lazily(gradient), gradient
    kind(weights, lr=0.1).step()
    assert_identical([each.resolve_neg() for each in weights[1:]], weights[:1] * 2)


def test_offloading_tells_a_tensor_from_its_lazy_negation():
    x, weight = torch.arange(4.0), torch.ones(4, requires_grad=True)
    with te.get_cpu_offload_context(True, num_layers=1, model_layers=2)[0]:
        y = (weight + 0) * x + (weight + 0) * torch._neg_view(x)
    y.sum().backward()
    assert not weight.grad.any()


def test_a_program_refuses_the_negative_bit():
    x = draw(16, 64, device="cpu")
    program = build("Linear", "cpu")(x).grad_fn.step[1].plan.program
    with pytest.raises(ValueError, match="'x' is negated lazily"):
        program.run("forward", {"x": negate_lazily(x)})


def leave_transform(x):
    inside = []
    torch.func.grad(lambda x: inside.append(x) or x.sum())(x)
    return inside[0]


@pytest.mark.parametrize("wrap", [leave_transform, torch._to_functional_tensor])
def test_a_wrapper_without_memory_is_refused(wrap):
    with pytest.raises(TypeError, match="left a transform"):
        build("Linear", "cpu")(wrap(draw(2, 16, 64, device="cpu")[1]))


def test_functions_that_alternate_are_not_looked_up(device, monkeypatch):
    operations, x = [te.ops.SwiGLU(), te.ops.ReLU()], draw(16, 64, device=device)
    # The first round may find one among the calls of earlier tests, and then push it out.
    expected = [each(x) for each in operations * 2][2:]
    monkeypatch.setattr(_runner, "find_call", None)
    assert_identical([each(x) for each in operations], expected)


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda data: data[:8]], ids=["type", "size"])
def test_a_weight_that_is_swapped_before_backward_is_refused(device, change):
    model, x = build("Linear", device), draw(16, 64, device=device).requires_grad_()
    y = model(x)
    y.backward(x, retain_graph=True)
    model.weight.data = change(model.weight.data)
    with pytest.raises(RuntimeError, match=r"'weight' was torch.bfloat16 \[64, 64\]"):
        y.backward(x)


def test_a_view_of_freed_storage_is_refused(device):
    model, flat = build("Linear", device), draw(2, 16, 64, device=device)
    x = flat[1]
    model(x)
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has had its memory freed"):
        model(x)


def test_an_entry_without_sizes_takes_the_arena_of_the_live_size():
    with autocast("delayed"):
        y = build("LayerNormMLP", "cpu")(draw(16, 64, device="cpu"))
    program, saved = y.grad_fn.step[1].plan.program, y.grad_fn.saved_tensors[0]
    assert saved.nbytes < program.saved_bytes
    state = {name: torch.ones(program.tensors[name].shape) for name in ("scale", "amax_history")}
    program.run("update_scales", state, saved=saved)
    assert state["scale"][0] == 448


@pytest.mark.parametrize(
    ("batch", "keys", "options"),
    [
        (2, 40, {}),
        (3, 24, {"attn_mask_type": "no_mask", "attention_type": "cross"}),
        (1, 40, {"window_size": (7, 0), "softcap": 2.0}),
    ],
)
def test_sequences_that_come_first_are_read_as_more_heads(device, batch, keys, options):
    attention = te.DotProductAttention(6, 64, 2, **options)

    def by_length(*qkv):
        y = attention(*(each.transpose(0, 1) for each in qkv))
        assert y.grad_fn.step[1].invocation.spec.folded_batch == batch
        return y.transpose(0, 1)

    qkv = draw_operands(device, batch, 40, keys)
    expected = differentiate(lambda *qkv: attention(*qkv, qkv_format="bshd"), qkv)
    assert_agree(differentiate(by_length, qkv), expected, 2e-3)


def test_tracers_see_a_call_that_is_like_the_last():
    model, x = build("Linear", "cpu"), draw(16, 64, device="cpu")
    expected = model(2 * x)
    assert_identical(make_fx(model)(x)(2 * x), expected)
    model(x)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 2 * 16 * 64 * 64


def test_a_recipe_that_is_changed_in_place_is_obeyed():
    model, x, recipe = build("Linear", "cpu"), draw(16, 64, device="cpu"), DelayedScaling()
    for reduces in (True, False):
        recipe.reduce_amax = reduces
        with te.autocast(recipe=recipe):
            model(x)
        assert model.fp8_meta["recipe"].reduce_amax == reduces


@pytest.mark.parametrize(
    "recipe",
    [
        DelayedScaling(amax_history_len=4),
        DelayedScaling(2, Format.E4M3, 2, "most_recent", te_exact=True),
    ],
    ids=["default", "other"],
)
def test_modules_update_their_scales_in_one_launch(device, recipe, monkeypatch):
    def train(model):
        for index in range(3):
            with te.autocast(recipe=recipe):
                y = model(draw(16, 64, device=device, seed=index) * (3 - index))
            y.backward(y.detach())
        return model.state_dict()

    # Five states are alike, and so leave three places of their plan to the spare one.
    layers = [build("Linear", device) for _ in range(5)]
    model = torch.nn.Sequential(*layers, build("LayerNormMLP", device))
    twin, alone, update = copy.deepcopy(model), [], _call.Call.update_scales

    def note(call, state):
        alone.append(state)
        update(call, state)

    monkeypatch.setattr(_call.Call, "update_scales", note)
    joint = train(model)
    assert set(alone) == {model[-1]._scaling}
    monkeypatch.setattr(_joint_updates, "FEWEST_STATES", 100)
    assert_identical(joint, train(twin))
    assert len(set(alone)) == 7


def test_the_kernel_of_a_joint_update(kernel_backend, cpu, rng):
    limits = ("limits", "array<f32: 448.0, 448.0, 57344.0>")
    attributes = ("algorithm", "#te<amax_algorithm max>"), limits
    with ir.Context(), ir.Location.unknown():
        program = str(_joint_updates.ScaleUpdate(3, 40, attributes, torch.device("cpu")).build(4))
    state = {f"history{index}": rng.random((3, 40), "float32") for index in range(4)}
    state |= {f"scale{index}": rng.random(3, "float32") for index in range(4)}
    ours, expected = (
        backend.run(program, state, "--entries", "update") for backend in (kernel_backend, cpu)
    )
    for name, before in state.items():
        assert ours[name].tolist() == expected[name].tolist() != before.tolist()


def test_the_saved_arena_has_the_live_size(device):
    def count_saved(rows):
        y = model(draw(rows, 64, device=device))
        return y.grad_fn.saved_tensors[0].nbytes

    model = build("LayerNormMLP", device)
    # Both have the bound 512. Each value starts on a multiple of 256 bytes.
    assert count_saved(400) == pytest.approx(count_saved(512) * 400 / 512, abs=1024)


@pytest.mark.parametrize("kind", ["Linear", "experts"])
def test_the_plan_adds_to_a_bf16_main_grad(device, kind):
    def build_model(**options):
        if kind == "Linear":
            return build(kind, device, bias=False, **options)
        torch.manual_seed(0)
        placement = {"device": device, "params_dtype": torch.bfloat16}
        return te.GroupedLinear(2, 64, 64, bias=False, **placement, **options)

    fused, plain = build_model(fuse_wgrad_accumulation=True), build_model()
    weights = [*fused.parameters()]
    sums = torch.full((len(weights), 64, 64), torch.nan, dtype=torch.bfloat16, device=device)
    for weight, main_grad in zip(weights, sums, strict=True):
        weight.main_grad = main_grad
    splits = {} if kind == "Linear" else {"m_splits": [5, 11]}
    for index in range(3):
        x, version = draw(16, 64, device=device, seed=index), sums._version
        for model in (fused, plain):
            step(model, x, "delayed", is_first_microbatch=index == 0, **splits)
        assert sums._version == version, "one of PyTorch's operators has written to it"
        assert error(sums, torch.stack([each.grad for each in plain.parameters()])) < 4e-3


@pytest.mark.parametrize("early", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("late", [torch.float32, torch.bfloat16])
def test_a_main_grad_may_arrive_after_a_checkpointed_forward(early, late):
    fused, plain = (build("LayerNormMLP", "cpu", fuse_wgrad_accumulation=on) for on in (1, 0))
    weights, x = (fused.fc1_weight, fused.fc2_weight), draw(16, 64, device="cpu")
    for weight in weights if early else ():
        weight.main_grad = torch.ones_like(weight, dtype=early)
    with autocast("current"):
        y = checkpoint(fused, x, use_reentrant=False) + plain(x)
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight, dtype=late)
    y.backward(x)
    assert error(fused.fc1_weight.main_grad, plain.fc1_weight.grad) < 4e-3
