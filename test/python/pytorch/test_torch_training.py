"""The PyTorch modules over several steps: state, microbatches and graphs."""

import copy
import functools
import gc
import io
import itertools
import threading

import pytest
import torch
import torch.utils.checkpoint

import te_mlir.pytorch as te
from te_mlir.common import recipe
from te_mlir.pytorch.execution import _call
from torch_support import (
    MODULES,
    RECIPES,
    TOLERANCES,
    assert_identical,
    autocast,
    build,
    descend,
    draw,
    error,
    every_recipe,
    few_on_gpu,
    repeat_on_gpu,
    step,
)


@pytest.fixture(autouse=True)
def _deterministic():
    """For cuDNN's attention gradient. It also fills new tensors with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


NARROW, WIDE = (2, 16, 64), (2, 16, 256)


def batch(device, index, shape=NARROW):
    """Each has another amax, so that delayed scales keep moving."""
    return draw(*shape, device=device, seed=index) * (index + 1)


def train(model, device, name, steps, forward=None, shape=NARROW, **options):
    history = []
    for index in steps:
        torch.manual_seed(index)
        history.append(step(model, batch(device, index, shape), name, forward, **options))
        descend(model)
    return history


def test_scales_are_updated_after_a_backward_pass_has_failed():
    model, x = build("Linear", "cpu"), batch("cpu", 0).requires_grad_()
    x.register_hook(lambda gradient: 1 / 0)
    with autocast("delayed"):
        y = model(x)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    step(model, x, "delayed")
    assert model.fp8_amax_history[2].count_nonzero() == 2
    assert not model.fp8_amax_history[:, 0].any()


def test_threads_share_an_autocast():
    model, x, shared = build("Linear", "cpu"), batch("cpu", 0), autocast("current")
    exact, has_entered, may_leave = model(x), threading.Event(), threading.Event()

    def wait_inside():
        with autocast("block"), shared:
            has_entered.set()
            may_leave.wait(60)

    other = threading.Thread(target=wait_inside)
    with shared:
        other.start()
        has_entered.wait(60)
    after = model(x)
    may_leave.set()
    other.join()
    assert_identical(after, exact)


@pytest.fixture
def weight_casts(monkeypatch):
    """Grows with each run of quantize_weights."""
    runs, run = [], _call.Call.run

    def count(call, entry, *arguments):
        runs.extend([call] if entry is call.quantize_weights else [])
        return run(call, entry, *arguments)

    monkeypatch.setattr(_call.Call, "run", count)
    return runs


@few_on_gpu(
    ("kind", "name"),
    [*itertools.product(["Linear", "TransformerLayer"], ["current", "block", "mxfp8", "nvfp4"])],
    [("Linear", "block"), ("Linear", "nvfp4"), ("TransformerLayer", "current")],
)
def test_weight_reuse(device, kind, name, weight_casts):
    options, shape = ({"width": 256}, WIDE) if kind == "Linear" else ({}, NARROW)

    def run(reuse):
        model, history = build(kind, device, **options), []
        for index in range(12):
            first = index % 4 == 0 if reuse else None
            history.append(
                step(model, batch(device, index, shape), name, is_first_microbatch=first)
            )
            if index % 4 == 3:
                descend(model)
        return history

    assert_identical(run(reuse=True), run(reuse=False))
    assert len(weight_casts) == 3


@pytest.mark.parametrize("change", ["load", "reset", "unquantized first microbatch"])
def test_reused_weights_expire(change):
    model, x = build("Linear", "cpu"), batch("cpu", 0)
    before = step(model, x, "current", is_first_microbatch=True)["y"]
    if change == "load":
        model.load_state_dict({"weight": -model.weight, "bias": model.bias})
    elif change == "reset":
        model.reset_parameters()
    else:
        descend(model)
        model(x, is_first_microbatch=True)
    reused, fresh = (step(model, x, "current", is_first_microbatch=at)["y"] for at in (False, None))
    assert not torch.equal(fresh, before)
    assert_identical(reused, fresh)


def test_a_reused_weight_records_no_amax(device):
    model = build("Linear", device)
    for index in range(3):
        step(model, batch(device, index), "delayed", is_first_microbatch=index == 0)
    assert model.fp8_amax_history.count_nonzero(1).tolist() == [3, 1, 3, 0, 0]


@pytest.mark.parametrize("name", ["bf16", "delayed", "block"])
def test_main_grad_sums_shared_uses_and_microbatches(device, name):
    fused, plain = (
        build("Linear", device, width=256, fuse_wgrad_accumulation=on) for on in (True, False)
    )
    fused.weight.main_grad = torch.full((256, 256), torch.nan, device=device)
    for index, first in enumerate([True, False, True]):
        if first:
            plain.zero_grad()
        for model in (fused, plain):
            once = functools.partial(model, is_first_microbatch=first)
            step(model, batch(device, index, WIDE), name, lambda x, once=once: once(once(x)))
        assert fused.weight.grad is None
        assert error(fused.weight.main_grad, plain.weight.grad) < 1e-2


def test_main_grad_of_weights_that_are_tied_in_one_module(device):
    plain, fused = (
        te.LayerNormMLP(32, 32, fuse_wgrad_accumulation=fuses, device=device)
        for fuses in (False, True)
    )
    fused.load_state_dict(plain.state_dict())
    for model in (plain, fused):
        model.fc2_weight = model.fc1_weight
    fused.fc1_weight.main_grad = torch.full((32, 32), torch.nan, device=device)
    for index, x in enumerate(torch.randn(2, 8, 32, device=device)):
        plain(x).square().sum().backward()
        fused(x, is_first_microbatch=index == 0).square().sum().backward()
        assert error(fused.fc1_weight.main_grad, plain.fc1_weight.grad) < 1e-5


def test_main_grad_is_not_rounded(device):
    model, x = build("Linear", device, fuse_wgrad_accumulation=True), draw(32, 64, device=device)
    with pytest.raises(RuntimeError, match="main_grad"):
        step(model, x, "bf16")
    model.weight.main_grad = torch.ones(64, 64, device=device)
    model.weight.grad_added_to_main_grad = False
    step(model, x, "bf16")
    expected = 1 + draw(32, 64, device=device, seed=2).double().T @ x.double()
    assert error(model.weight.main_grad, expected) < 1e-6
    assert model.weight.grad_added_to_main_grad


def test_loads_other_checkpoints():
    ordinary, model = torch.nn.Linear(10, 5), te.Linear(10, 5, device="cpu")
    step(model, torch.ones(3, 10), "delayed")
    model.load_state_dict(ordinary.state_dict())
    assert_identical(model.weight, ordinary.weight)
    assert model.fp8_scale.tolist() == [1] * 5
    assert not model.fp8_amax_history.any()

    layer = build("TransformerLayer", "cpu")
    foreign = dict(layer.named_parameters()) | {"layernorm_mlp._extra_state": b"not a pickle"}
    with pytest.warns(UserWarning, match="_extra_state"):
        layer.load_state_dict(foreign)
    with pytest.warns(UserWarning, match="_extra_state"):
        te.DotProductAttention(2, 8).load_state_dict({"_extra_state": torch.empty(0)})
    with pytest.raises(RuntimeError, match="not this module's"):
        layer.load_state_dict(layer.state_dict() | {"fp8_scale": model.fp8_scale})


@few_on_gpu("kind", list(MODULES), ["Linear", "TransformerLayer"])
@pytest.mark.parametrize("in_place", [False, True])
def test_resuming_changes_nothing(device, kind, in_place):
    model, resumed = build(kind, device), build(kind, device)
    train(model, device, "delayed", range(3))
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    own = resumed.state_dict()
    assert {key: each.shape for key, each in own.items()} == {k: v.shape for k, v in saved.items()}
    resumed.load_state_dict({k: own[k].copy_(saved[k]) for k in own} if in_place else saved)
    assert_identical(*(train(each, device, "delayed", range(3, 5)) for each in (resumed, model)))


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_changes_nothing(device, name, mode):
    options = {"shape": WIDE, "is_first_microbatch": True}
    expected = train(build("Linear", device, width=256), device, name, range(2), **options)
    model, history = build("Linear", device, width=256), []
    for index in range(2):
        with mode(), autocast(name):
            outputs = [model(batch(device, index, WIDE), first) for first in (True, False, False)]
            model(batch(device, 9, WIDE), False)
        history += train(model, device, name, [index], **options)
        assert_identical(outputs, [history[-1]["y"]] * 3)
    assert_identical(history, expected)


def test_validation_under_another_history_length():
    model = build("Linear", "cpu")
    before = train(model, "cpu", "delayed", range(2))[-1]["fp8_amax_history"]
    with torch.no_grad(), te.autocast(recipe=recipe.DelayedScaling()):
        model(batch("cpu", 0))
    assert_identical(model.state_dict()["fp8_amax_history"], before)


@pytest.mark.parametrize("compiled", [False, True])
def test_calibration(device, compiled):
    model, x = build("Linear", device), batch(device, 0)

    def calibrate(x):
        with te.autocast(enabled=False, calibrating=True, recipe=RECIPES["delayed"]):
            return model(x)

    with torch.no_grad():
        y = torch.compile(calibrate, fullgraph=True, backend="aot_eager", disable=not compiled)(x)
    assert_identical(y, model(x))
    assert model.fp8_scale[0].item() == pytest.approx(448 / x.abs().max().item())


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "bf16"])
def test_frozen_quantized_weight(device, name):
    options = {"device": device, "params_dtype": torch.bfloat16}
    with torch.no_grad(), te.quantized_model_init(recipe=RECIPES[name]):
        frozen, reloaded = (te.Linear(256, 256, **options) for _ in range(2))
    ordinary, x = torch.nn.Linear(256, 256, device=device).bfloat16(), draw(32, 256, device=device)
    frozen.load_state_dict(ordinary.state_dict())
    reloaded.load_state_dict(frozen.state_dict())
    reloaded.type(torch.bfloat16)
    ours, expected = step(frozen, x, name), step(ordinary, x, "bf16")
    assert error(ours["y"], expected["y"]) < TOLERANCES[name]
    assert error(ours["grad.x"], expected["grad.x"]) < TOLERANCES[name]
    with torch.no_grad():
        assert_identical(reloaded(x), ours["y"])
    assert list(dict(frozen.named_parameters())) == ["bias"]
    # Two orientations of a byte or less for each element, and their scales.
    stored = sum(each.nbytes for key, each in ours.items() if key.startswith("quantized_"))
    assert 256 * 256 <= stored <= 2.1 * 256 * 256


def train_once(model, device, name, index):
    """The output and the gradients."""
    torch.manual_seed(index)
    model.zero_grad()
    results = step(model, batch(device, index), name)
    return {key: each for key, each in results.items() if key == "y" or key.startswith("grad.")}


@pytest.mark.parametrize(
    ("kind", "name"), [("TransformerLayer", "current"), ("Linear", "delayed"), ("Linear", "nvfp4")]
)
def test_quantized_weights_follow_their_master_weights(device, kind, name):
    with te.quantized_model_init(recipe=RECIPES[name], preserve_high_precision_init_val=True):
        model = build(kind, device)
    masters = build(kind, device)
    for parameter, master in zip(model.parameters(), masters.parameters(), strict=True):
        if parameter.dim() == 2:
            assert_identical(parameter.get_high_precision_init_val(), master.detach().cpu())
            assert 0 < error(parameter.dequantize(), master) < TOLERANCES[name]
    for index in range(2):
        ours, expected = (train_once(each, device, name, index) for each in (model, masters))
        assert ours.keys() == expected.keys()
        # A stored weight is scaled by its own amax, so delayed scaling gives other codes.
        for key in expected:
            assert error(ours[key], expected[key]) <= (0.1 if name == "delayed" else 0), key
        with torch.no_grad():
            for parameter, master in zip(model.parameters(), masters.parameters(), strict=True):
                parameter.copy_(master.neg_())


def test_quantized_weights_serve_any_delayed_recipe():
    histories = []
    for stored_for in (recipe.DelayedScaling(1, recipe.Format.E4M3), RECIPES["delayed"]):
        with te.quantized_model_init(recipe=stored_for):
            model = build("Linear", "cpu")
        histories.append(train_once(model, "cpu", "delayed", 0))
    assert error(histories[0]["y"], histories[1]["y"]) < 1e-3
    with pytest.raises(ValueError, match="stored for"):
        train_once(model, "cpu", "block", 0)


def test_quantized_parameters_act_as_tensors(device):
    with te.quantized_model_init(recipe=RECIPES["delayed"]):
        model, other = (te.Linear(32, 32, parameters_split="ab", device="cpu") for _ in range(2))
    model, x = model.to(device), draw(8, 32, device=device, dtype=torch.float32)
    before = model.b_weight.dequantize()
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert error(model.b_weight.dequantize(), before - 0.1 * x.sum(0)) < 0.1
    model.b_weight.data[3].zero_()
    assert_identical(model(x)[:, 19], model.b_bias[3].bfloat16().float().expand(8))
    other.to(device).load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model)):
        assert_identical(twin(x), model(x))
        twin.a_weight.data.zero_()
        assert model.a_weight.any()


@pytest.mark.gpu
def test_frozen_quantized_weight_is_all_that_stays():
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.no_grad(), te.quantized_model_init(recipe=RECIPES["current"]):
        frozen = te.Linear(4096, 4096, bias=False, params_dtype=torch.bfloat16)
    sizes = (4096, 16), (16, 4096)
    adapter = torch.nn.Sequential(*(te.Linear(*n, params_dtype=torch.bfloat16) for n in sizes))
    x = draw(16, 4096, device="cuda").requires_grad_()
    (frozen(x) + adapter(x)).sum().backward()
    assert all(leaf.grad.any() for leaf in (x, *adapter.parameters()))
    assert 32 < (torch.cuda.memory_allocated() - before) / 2**20 < 34


def test_many_lengths_need_few_plans(monkeypatch):
    model, before = te.Linear(8, 3, device="cpu"), _call._plans.get_info().compiled
    for length in range(5, 1005, 5):
        model(torch.ones(2, length, 8))
    assert _call._plans.get_info().compiled - before == 6

    monkeypatch.setattr(_call._plans, "capacity", 2)
    y = model(torch.ones(1, 8))
    for width in range(1, 5):
        te.Linear(7, width, device="cpu")(torch.ones(1, 7))
    assert _call._plans.get_info().size == 2
    y.sum().backward()
    assert model.bias.grad.tolist() == [1, 1, 1]


def test_many_lengths_need_few_plans_of_a_layer():
    model, before = te.TransformerLayer(2, 3, 1, device="cpu"), _call._plans.get_info().compiled
    for length in range(1, 201):
        model(torch.ones(length, 1, 2))
    assert _call._plans.get_info().compiled - before == 2


@every_recipe
def test_a_warm_call_builds_nothing(device, name):
    width = 1024 if name == "delayed" else 64
    model, x = build("Linear", device, width=width), draw(width, width, device=device)
    step(model, x, name)
    before = _call.get_call.cache_info().misses
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with autocast(name):
            y = model(x.requires_grad_())
        y.sum().backward()
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert _call.get_call.cache_info().misses == before


def build_stack(device):
    torch.manual_seed(0)
    options = {"device": device, "params_dtype": torch.bfloat16}
    parts = te.RMSNorm(256, **options), te.Linear(256, 256, **options)
    return torch.nn.Sequential(*parts, te.LayerNormMLP(256, 256, **options))


@few_on_gpu(
    ("name", "backend"),
    [("delayed", "inductor"), ("bf16", "aot_eager"), ("mxfp8", "aot_eager")],
    [("delayed", "inductor")],
)
def test_torch_compile(device, name, backend):
    torch.compiler.reset()
    eager, model = build_stack(device), build_stack(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    # The second size makes the graph dynamic, and the third needs another plan.
    for rows in (8, 24, 300):
        x = draw(rows, 256, device=device, seed=rows)
        assert_identical(step(model, x, name, compiled), step(eager, x, name))


def test_torch_compile_of_a_layer_with_its_autocast():
    device = "cpu"
    torch.compiler.reset()
    eager = build("TransformerLayer", device)
    model, angles = copy.deepcopy(eager), te.RotaryPositionEmbedding(32)(16)

    def run(layer, x, first):
        with autocast("delayed"):
            return layer(x, rotary_pos_emb=angles, is_first_microbatch=first)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for index in range(2):
        results = []
        for layer, function in ((model, compiled), (eager, run)):
            torch.manual_seed(index)
            forward = functools.partial(function, layer, first=index == 0)
            results.append(step(layer, batch(device, index), "bf16", forward))
        assert_identical(*results)


@pytest.mark.parametrize("kind", [recipe.DelayedScaling, recipe.Float8BlockScaling])
def test_torch_compile_of_a_recipe_and_a_checkpoint(kind):
    torch.compiler.reset()

    def run(model, wrap, x):
        with te.autocast(recipe=kind()):
            return wrap(model, x)

    model, eager, x = build("Linear", "cpu"), build("Linear", "cpu"), batch("cpu", 0)
    plain = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        compiled(model, plain, x).sum().backward()
        run(eager, lambda model, x: model(x), x).sum().backward()
        assert_identical(model.weight.grad, eager.weight.grad)


@few_on_gpu("case", ["plain", "megatron", "only weights"], ["plain"])
def test_torch_compile_with_main_grad(device, case):
    def run(compiled):
        torch.compiler.reset()
        model = build("Linear", device, fuse_wgrad_accumulation=True, bias=case != "only weights")
        weight, history = model.weight, []
        weight.main_grad = torch.full(weight.shape, torch.nan, device=device)
        if case == "megatron":
            weight.grad_added_to_main_grad = False
        forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        for index, first in enumerate([True, False, True]):
            with autocast("delayed"):
                forward(batch(device, index), first).sum().backward()
            history.append(weight.main_grad.clone())
        assert weight.grad is None or (case != "plain" and not weight.grad.any())
        assert case != "megatron" or (weight.grad_added_to_main_grad and weight.grad is not None)
        return history

    assert_identical(run(compiled=True), run(compiled=False))


class SelfAttention(torch.nn.Module):
    """Gives attention, which has no parameter, one to learn."""

    def __init__(self):
        super().__init__()
        self.attention = te.DotProductAttention(2, 32, qkv_format="bshd")
        self.gains = torch.nn.Parameter(draw(3, 64, device="cuda"))

    def forward(self, x):
        return self.attention(*((x * gain).unflatten(-1, (2, 32)) for gain in self.gains))


WITHOUT_GEMMS = {
    "LayerNorm": lambda: te.LayerNorm(64, dtype=torch.bfloat16),
    "RMSNorm": lambda: te.RMSNorm(64, dtype=torch.bfloat16),
    "DotProductAttention": SelfAttention,
}


# test_torch_grouped.py has GroupedLinear.
@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*MODULES, *WITHOUT_GEMMS])
def test_cuda_graph(kind):
    def run(captures):
        model = (build(kind, "cuda") if kind in MODULES else WITHOUT_GEMMS[kind]()).eval()
        inputs = [batch("cuda", index) for index in range(2)]

        def two_microbatches():
            outputs = []
            for index, x in enumerate(inputs):
                options = {"is_first_microbatch": index == 0} if kind in MODULES else {}
                with autocast("delayed"):
                    outputs.append(model(x, **options))
                outputs[-1].float().square().sum().backward()
            gradients = [parameter.grad for parameter in model.parameters()]
            descend(model)
            return [y.detach() for y in outputs], gradients, model.state_dict()

        def change():
            for x in inputs:
                x.mul_(1.5)

        return repeat_on_gpu(two_microbatches, change, captures)

    assert_identical(run(captures=True), run(captures=False))


@pytest.mark.gpu
def test_a_plan_that_is_dropped_during_a_capture_stays_loaded(monkeypatch):
    def drop_plans():
        _call.get_call.cache_clear()
        _call._plans._plans.clear()
        gc.collect()

    monkeypatch.setattr(_call, "_plans", _call.PlanCache(_call._Plan, 8, lambda: None))
    monkeypatch.setattr(_call, "_captured", set())
    drop_plans()
    x, graph = batch("cuda", 0), torch.cuda.CUDAGraph()
    build("Linear", "cuda")(x)
    with torch.cuda.graph(graph):
        drop_plans()
        doubled = 2 * x
    graph.replay()
    assert_identical(doubled, 2 * x)
    assert len(_call._captured) == 1
