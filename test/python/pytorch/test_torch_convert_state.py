"""What a converted model keeps between calls: its recipe, its scales and its quantized weights."""

import copy
import threading

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import te_mlir.pytorch as te
from model_families import build_model, differentiate, make_batch
from te_mlir.pytorch.conversion._changes import stop_watching, watch_writers
from te_mlir.pytorch.execution._call import Call
from torch_support import RECIPES, assert_identical, autocast, few_on_gpu


def build(family="llama", recipe="delayed", device="cpu", **options):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return te.convert(build_model(family, device, dtype), recipe=RECIPES[recipe], **options)


def test_a_recipe_holds_in_any_thread_and_yields_to_autocast():
    model, plain, batch = (
        build(recipe="current"),
        te.convert(build_model("llama")),
        make_batch("llama"),
    )
    results = []
    thread = threading.Thread(target=lambda: results.append(differentiate(model, batch)))
    thread.start()
    thread.join()
    assert_identical(results[0], differentiate(model, batch))
    assert not results[0]["logits"].equal(plain(**batch).logits)
    model.train().gradient_checkpointing_enable()
    with autocast("bf16"):
        outputs = model(**batch)
    outputs.loss.backward()
    torch.testing.assert_close(outputs.logits, plain(**batch).logits)


def test_quantize_replaces_the_defaults():
    model = build("mixtral", quantize=lambda name, _: "self_attn" not in name)
    findings = te.explain(model).findings
    quantized = {each.weight.split(".")[-2] for each in findings if each.is_quantized}
    assert quantized == {"gate", "experts", "lm_head"}


def train(model, steps, microbatches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps:
        for index in range(microbatches):
            model(**make_batch("llama", length=5 + step + index)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_exact_resume(family, microbatches):
    unbroken, resumed, cold = (build(family, reuse_weights=True) for _ in range(3))
    weights = copy.deepcopy(train(unbroken, range(2), microbatches))
    for model in (resumed, cold):
        model.load_state_dict(weights)
    te.set_scaling_state(resumed, load(save(te.get_scaling_state(unbroken))))
    expected, ours, other = (
        train(each, [2, 3], microbatches) for each in (unbroken, resumed, cold)
    )
    assert_identical(ours, expected)
    assert not all(other[name].equal(expected[name]) for name in expected)


def test_a_bad_scaling_state_changes_nothing():
    model = build()
    train(model, [0], 1)
    state = te.get_scaling_state(model)
    last = max(key for key in state if key.endswith("scale"))
    for bad in (state | {"other:scale": state[last]}, state | {last: state[last][:2]}, {last: 0}):
        with pytest.raises(ValueError, match="scale"):
            te.set_scaling_state(model, bad)
    assert_identical(te.get_scaling_state(model), state)


@pytest.fixture
def casts(monkeypatch):
    """For each forward plan with a recipe, whether weights were cast for it."""
    seen, run = [], Call.run

    def spy(call, entry, *args):
        if entry is call.quantize_weights:
            seen.append(None)
        elif entry is call.forward and call.invocation.setting:
            has_cast = bool(seen) and seen[-1] is None
            seen[len(seen) - has_cast :] = [has_cast or not call.reuses_weights]
        return run(call, entry, *args)

    monkeypatch.setattr(Call, "run", spy)
    return seen


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()


WRITES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through data": lambda weight: weight.data.mul_(2),
    "new data": lambda weight: setattr(weight, "data", weight.data * 2),
    "fused optimizer": fused_step,
    "foreach": lambda weight: torch._foreach_mul_([weight.data], 2),
    "fused operator": lambda weight: torch._fused_sgd_(
        *([weight.data], [torch.ones_like(weight)], []),
        **{"weight_decay": 0.0, "momentum": 0.0, "lr": 0.1, "dampening": 0.0},
        **{"nesterov": False, "maximize": False, "is_first_step": False},
    ),
}


@few_on_gpu("write", list(WRITES), list(WRITES)[1:])
def test_weights_are_cast_again_only_after_a_change(device, write, casts):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(
        device, torch.bfloat16
    )
    models = [copy.deepcopy(model), model]
    for each, reuses in zip(models, (True, False), strict=True):
        te.convert(each, recipe=RECIPES["current"], reuse_weights=reuses)
    x = torch.randn(32, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    results = []
    for each in models:
        for index in range(6):
            WRITES[write](each[2].weight) if index == 4 else None
            y = each(x)
            results.append([y, *torch.autograd.grad(y.sum(), [x, each[0].weight])])
    assert casts == [True, True, False, False, True, False] + [True] * 6
    torch.testing.assert_close(results[:6], results[6:])


def test_by_default_a_write_that_leaves_no_trace_takes_effect(device):
    layer = te.convert(nn.Linear(16, 16, bias=False, device=device), recipe=RECIPES["current"])
    x = torch.randn(4, 16, device=device)
    before = [layer(x) for _ in range(3)][-1]
    torch._foreach_mul_([layer.weight.data], 2)
    torch.testing.assert_close(layer(x), 2 * before)


def test_the_step_of_an_optimizer_needs_no_trace(casts):
    class Unseen(torch.optim.SGD):
        def step(self):
            pass

    layer = te.convert(nn.Linear(16, 16), recipe=RECIPES["current"], reuse_weights=True)
    for index in range(5):
        Unseen(layer.parameters()).step() if index == 3 else None
        layer(torch.ones(4, 16))
    assert casts == [True, True, False, True, False]


@pytest.mark.parametrize("kind", [te.optimizers.FusedAdam, te.optimizers.FusedSGD])
def test_each_step_of_our_optimizers_is_noticed(kind):
    """They write through addresses, in a plan."""
    results, x = [], torch.randn(4, 16)
    for reuses in (True, False):
        torch.manual_seed(0)
        layer = te.convert(nn.Linear(16, 16), recipe=RECIPES["current"], reuse_weights=reuses)
        optimizer = kind(layer.parameters(), lr=0.1)
        for _ in range(4):
            for _ in range(3):
                layer(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(layer(x))
    torch.testing.assert_close(*results)


def test_watched_operators_still_serve_optimizers_and_tracers(request):
    watch_writers(request)
    request.addfinalizer(lambda: stop_watching(request))
    results = []
    for options, wrap in (({"foreach": False}, None), ({"foreach": True}, None), ({}, "aot_eager")):
        weight = nn.Parameter(torch.arange(4.0))
        weight.grad = torch.ones(4)
        step = torch.optim.AdamW([weight], 0.1, **options).step
        (torch.compile(step, backend=wrap) if wrap else step)()
        results.append(weight)
    torch.testing.assert_close(results[1:], results[:1] * 2)
    with FakeTensorMode():
        torch._foreach_mul_([torch.ones(4)], 2)


def test_an_array_that_shares_a_weight_can_write_at_any_time():
    layer = nn.Linear(16, 16, bias=False)
    te.convert(layer, recipe=RECIPES["current"], reuse_weights=True)
    x, array = torch.randn(4, 16), layer.weight.detach().numpy()
    before = [layer(x) for _ in range(3)][-1]
    array *= 2
    assert layer(x).equal(2 * before)


def test_a_kept_weight_that_gets_the_negative_bit():
    layer, x = nn.Linear(16, 16, bias=False), torch.randn(4, 16)
    te.convert(layer, recipe=RECIPES["current"], reuse_weights=True)
    before = [layer(x) for _ in range(3)][-1]
    layer.weight.data = torch._neg_view(layer.weight.data)
    assert layer(x).equal(-before)


@pytest.mark.gpu
def test_a_cuda_graph_that_writes_to_a_weight():
    layer = nn.Linear(16, 16, bias=False, device="cuda")
    te.convert(layer, recipe=RECIPES["current"], reuse_weights=True)
    x, graph = torch.randn(4, 16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.weight.data.mul_(2)
    before = [layer(x) for _ in range(3)][-1]
    graph.replay()
    torch.testing.assert_close(layer(x), 2 * before)


@pytest.fixture
def no_keepers():
    """A model with reuse_weights=True watches for the rest of the process."""
    stop_watching(None)


@pytest.mark.usefixtures("no_keepers")
@pytest.mark.parametrize("write", ["through data", "foreach"])
def test_by_default_weights_are_kept_during_generate_alone(device, casts, write):
    models = build(device=device), build(device=device, reuse_weights=False)
    prompt, results = make_batch("llama", device)["input_ids"][:1], []
    for model in models:
        weight = model.model.layers[1].mlp.down_proj.weight

        def write_once(tokens, scores, weight=weight):
            if tokens.shape[1] == prompt.shape[1] + 4:
                WRITES[write](weight)
            return scores

        options = {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(prompt, max_new_tokens=7, logits_processor=[write_once], **options)
        torch._foreach_mul_([weight.data], 2)
        results.append([*output.logits, model(prompt).logits])
    assert_identical(*results)
    # The prompt has a plan for each of two layers, and each later token has two.
    cold, warm, written = [True] * 4, [False] * 4, [False] * 3 + [True]
    expected = [True] * 2 + cold * 2 + warm * 2 + written + warm
    assert casts == expected + [True] * (len(expected) + 4)


def is_watching():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adamw_", "BackendSelect")


@pytest.mark.usefixtures("no_keepers")
def test_operators_are_watched_until_the_last_generate_ends():
    seen, model, prompt = [], build(), make_batch("llama", "cpu")["input_ids"][:1]

    def generate_in_another_thread(tokens, scores):
        seen.append(is_watching())
        thread = threading.Thread(target=lambda: model.generate(prompt, max_new_tokens=1))
        thread.start()
        thread.join()
        seen.append(is_watching())
        raise InterruptedError

    for _ in range(2):
        model(prompt)
        seen.append(is_watching())
        with pytest.raises(InterruptedError):
            model.generate(prompt, max_new_tokens=1, logits_processor=[generate_in_another_thread])
    assert seen == [False, True, True] * 2
    assert not is_watching()


def test_weights_in_one_storage_all_notice_a_write():
    flat = torch.randn(2, 16, 16)
    layers = [nn.Linear(16, 16, bias=False) for _ in flat]
    for layer, part in zip(layers, flat, strict=True):
        layer.weight.data = part
        te.convert(layer, recipe=RECIPES["current"], reuse_weights=True)
    x = torch.randn(4, 16)
    before = [[layer(x) for layer in layers] for _ in range(3)][-1]
    flat.mul_(2)
    assert_identical([layer(x) for layer in layers], [2 * y for y in before])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_that_straddle_the_start_of_keeping(reentrant):
    gradients = []
    for is_checkpointed in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.GELU())
        te.convert(model, recipe=RECIPES["delayed"], reuse_weights=True)
        xs = torch.randn(3, 4, 16, requires_grad=True)
        ys = [
            checkpoint(model, x, use_reentrant=reentrant) if is_checkpointed else model(x)
            for x in xs
        ]
        sum(ys).sum().backward()
        gradients.append([xs.grad, model[0].weight.grad])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_flop_counter(family):
    counts = []
    # On the CPU, the counter does not know PyTorch's operator for attention.
    for model in (build(family), build_model(family, attn_implementation="eager")):
        model.get_input_embeddings().requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            loss = model(**make_batch(family)).loss
            forward = counter.get_total_flops()
            loss.backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0][0] == counts[1][0]
    # Attention's backward pass computes the scores again.
    assert counts[1][1] < counts[0][1] < 1.02 * counts[1][1]


def test_explain(capsys):
    model = build("mixtral", "current")
    explanation = te.explain(model, **make_batch("mixtral"))
    printed = capsys.readouterr().out
    with FlopCounterMode(display=False) as counter:
        model(**make_batch("mixtral"))
    # The counter also sees the product by which RoPE's angles are made, outside the layers.
    assert sum(each.flops for each in explanation.findings) == pytest.approx(
        counter.get_total_flops(), 1e-3
    )
    assert printed.startswith(
        f"{explanation.quantized_share:.1%} of the forward pass's FLOPs run q"
    )
    assert (
        "model.layers.*.mlp.gate.weight: dense (2 times, 0.5% of the FLOPs): it is a router"
        in printed
    )
    assert "model.layers.*: topk (2 times): the importer has no rule for it" in printed
    with pytest.raises(ValueError, match="pass its inputs"):
        te.explain(build("nanogpt"))
