"""Activation checkpointing changes no gradient and no scale, however it is asked for."""

import copy
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
import transformers
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import te_mlir.pytorch as te
from te_mlir.pytorch._context import Tape
from te_mlir.pytorch.quantization._scaling import Snapshot
from torch_support import (
    RECIPES,
    assert_identical,
    autocast,
    build,
    descend,
    draw,
    few_on_gpu,
    repeat_on_gpu,
    step,
)


class Recompute(torch.autograd.Function):
    """As Megatron and DeepSpeed do it."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context, function, x):
        context.function = function
        context.save_for_backward(x)
        with torch.no_grad():
            return function(x)

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            context.function(x).backward(gradient)
        return None, x.grad


def directly(function, x):
    return function(x)


def by_torch(**options):
    return functools.partial(torch.utils.checkpoint.checkpoint, **options)


def save_products():
    return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


KINDS = {"hooks": by_torch(use_reentrant=False), "reentrant": by_torch(use_reentrant=True)}
CHECKPOINTS = KINDS | {
    "te": te.checkpoint,
    "te with hooks": functools.partial(te.checkpoint, use_reentrant=False),
    "te's contexts": by_torch(use_reentrant=False, context_fn=te.checkpoint_contexts),
    "selective": by_torch(use_reentrant=False, context_fn=save_products),
}
both_kinds = pytest.mark.parametrize("wrap", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def _deterministic():
    """For cuDNN's attention gradient."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def batch(device, index):
    """Each has another amax, so that delayed scales keep moving."""
    return (draw(2, 16, 64, device=device, seed=index) * (index + 1)).requires_grad_()


def train(model, forward, name="delayed", device="cpu"):
    history = []
    for index in range(3):
        torch.manual_seed(index)
        history.append(step(model, batch(device, index), name, forward))
        descend(model)
    return history


def collect(model):
    return [parameter.grad for parameter in model.parameters()], model.state_dict()


def build_shared(device):
    """Reentrance adds a weight's gradients in another order, which FP64 does not show."""
    model = build("Linear", device, bias=False, fuse_wgrad_accumulation=True)
    model.weight.main_grad = torch.zeros(64, 64, dtype=torch.float64, device=device)
    return model


def assert_changes_nothing(run, *wraps):
    expected = run(directly)
    for wrap in wraps:
        assert_identical(run(wrap), expected)


@few_on_gpu(
    ("kind", "name"),
    [("TransformerLayer", "delayed"), *(("LayerNormMLP", name) for name in RECIPES)],
    [("TransformerLayer", "delayed"), ("LayerNormMLP", "nvfp4")],
)
def test_every_way_to_ask(device, kind, name):
    def run(wrap):
        model = build(kind, device)
        return train(model, functools.partial(wrap, model), name, device)

    assert_changes_nothing(run, *CHECKPOINTS.values())


def test_a_wide_layer(device):
    def run(wrap):
        model = build("Linear", device, width=768)
        inputs = [draw(768, 768, device=device) * gain for gain in (1, 2, 3)]
        return [step(model, x, "delayed", functools.partial(wrap, model)) for x in inputs]

    assert_changes_nothing(run, *KINDS.values())


def test_a_shared_layer_with_forwards_in_flight(device):
    def run(wrap):
        model, outputs = build_shared(device), []
        for index in range(3):
            with autocast("delayed"):
                outputs.append(wrap(model, wrap(model, batch(device, index))))
        for index in (1, 0, 2):
            outputs[index].sum().backward()
        return model.weight.main_grad, model.state_dict()

    assert_changes_nothing(run, *KINDS.values(), Recompute.apply)


@pytest.mark.parametrize("outside", ["bf16", "current", "delayed"])
def test_autocasts_inside(device, outside):
    """Without one outside, each of them updates the scales for the next."""

    def run(wrap):
        model = build_shared(device)

        def function(x):
            for name in ("delayed", "delayed", "bf16"):
                with autocast(name):
                    x = 3 * model(x)
            return model(x)

        forward = functools.partial(wrap, function)
        forward = forward if outside == "bf16" else autocast(outside)(forward)
        for index in range(2):
            forward(batch(device, index)).sum().backward()
        return model.weight.main_grad, model.state_dict()

    assert_changes_nothing(run, *KINDS.values())


@pytest.mark.parametrize("name", ["bf16", "delayed"])
def test_backward_inside_another_autocast(name):
    def run(wrap):
        model = build("Linear", "cpu")
        with autocast("block"):
            return train(model, functools.partial(wrap, model), name)

    assert_changes_nothing(run, *KINDS.values())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@both_kinds
@pytest.mark.parametrize("inner", KINDS.values(), ids=KINDS)
def test_nested_checkpoints(device, wrap, inner):
    def run(outer, inner):
        model = build_shared(device)

        def function(x):
            return inner(model, model(inner(model, x)))

        def forward(x):
            return outer(function, outer(function, x))

        history = [step(model, batch(device, index), "delayed", forward) for index in range(3)]
        return history, model.weight.main_grad

    assert_identical(run(wrap, inner), run(directly, directly))


@both_kinds
def test_backward_in_another_thread_and_twice(wrap):
    def run(wrap):
        model = build("Linear", "cpu")
        with autocast("delayed"):
            loss = wrap(model, batch("cpu", 0)).square().sum()
        with ThreadPoolExecutor(1) as pool:
            for keeps in (True, False):
                pool.submit(loss.backward, retain_graph=keeps).result()
        return collect(model)

    assert_changes_nothing(run, wrap)


def test_other_hooks_inside():
    def run(wrap):
        model = build("Linear", "cpu")

        def function(x):
            with torch.autograd.graph.save_on_cpu():
                x = model(x)
            return x.sin()

        return train(model, functools.partial(wrap, function))

    assert_changes_nothing(run, *KINDS.values())


@pytest.mark.parametrize("apply", [checkpoint_wrapper, checkpoint_by_hooks])
def test_the_wrappers_of_fsdp(apply):
    plain, model = build("LayerNormMLP", "cpu"), build("LayerNormMLP", "cpu")
    assert_identical(train(model, apply(model)), train(plain, plain))


@pytest.mark.parametrize("kind", CheckpointImpl)
def test_inside_fully_shard(kind):
    def run(wrap):
        layers = [build("LayerNormMLP", "cpu") for _ in range(2)]
        model = torch.nn.Sequential(*map(wrap, layers))
        for module in (*model, model):
            fully_shard(module, mesh=DeviceMesh("cpu", [0]))
        for index in range(2):
            with autocast("delayed"):
                y = model(batch("cpu", index))
            y.sum().backward()
        gradients = [parameter.grad.to_local() for parameter in model.parameters()]
        return gradients, [layer.fp8_amax_history for layer in layers]

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        assert_identical(run(lambda layer: checkpoint_wrapper(layer, kind)), run(lambda same: same))
    finally:
        dist.destroy_process_group()


@both_kinds
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_reused_weights_and_main_grad(device, wrap, order):
    def run(wrap):
        model, history = build("LayerNormMLP", device, fuse_wgrad_accumulation=True), []
        weights = model.fc1_weight, model.fc2_weight
        for weight in weights:
            weight.main_grad = torch.full(weight.shape, torch.nan, device=device)
        for index in (0, 2):
            inputs, outputs = [batch(device, index), batch(device, index + 1)], []
            for x, first in zip(inputs, (True, False), strict=True):
                with autocast("delayed"):
                    outputs.append(wrap(functools.partial(model, is_first_microbatch=first), x))
            for at in order:
                outputs[at].sum().backward()
            history += [x.grad for x in inputs] + [each.main_grad.clone() for each in weights]
            with torch.no_grad():
                model.fc1_weight.mul_(1.3)
        return history, model.state_dict()

    assert_changes_nothing(run, wrap)


@both_kinds
def test_reused_weights_in_a_layer_that_runs_its_parts(wrap):
    def run(wrap):
        model, history = build("TransformerLayer", "cpu").eval(), []
        model.layernorm_mlp.register_forward_hook(lambda *_: None)
        for index in range(4):
            forward = functools.partial(model, is_first_microbatch=index % 2 == 0)
            history.append(
                step(model, batch("cpu", index), "delayed", lambda x, f=forward: wrap(f, x))
            )
        # Each weight was cast in the first microbatches alone.
        assert model.fp8_amax_history[1::3].count_nonzero(1).tolist() == [2] * 4
        return history

    assert_changes_nothing(run, wrap)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@both_kinds
def test_evaluation_in_a_checkpoint_records_nothing(wrap):
    model = build("Linear", "cpu")
    with torch.no_grad(), autocast("delayed"):
        wrap(model, batch("cpu", 0))
    assert not model.fp8_amax_history.any()


@pytest.mark.slow
@few_on_gpu("backend", ["eager", "aot_eager", "inductor"], ["inductor"])
def test_inside_torch_compile(device, backend):
    def run(wrap):
        torch.compiler.reset()
        model, outputs = build("Linear", device), []

        def forward(x):
            return wrap(model, wrap(model, x))

        disable = wrap is directly
        forward = torch.compile(forward, fullgraph=True, backend=backend, disable=disable)
        for index in range(2):
            with autocast("delayed"):
                outputs.append(forward(batch(device, index)))
        for y in outputs:
            y.sum().backward()
        return collect(model)

    others = [CHECKPOINTS["te"]] if backend == "aot_eager" else []
    assert_changes_nothing(run, KINDS["hooks"], *others)


@both_kinds
def test_around_torch_compile(device, wrap):
    torch.compiler.reset()
    plain, model = build("Linear", device), build("Linear", device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ours = train(model, functools.partial(wrap, compiled), device=device)
    assert_identical(ours, train(plain, plain, device=device))


def test_a_compiled_graph_records_only_what_it_trains():
    torch.compiler.reset()
    student, teacher = build("Linear", "cpu"), build("Linear", "cpu")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(x):
        with torch.no_grad():
            target = teacher(x)
        return student(x) - target

    step(student, batch("cpu", 0), "delayed", forward)
    assert student.fp8_amax_history.any()
    assert not teacher.fp8_amax_history.any()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_transformers(device, use_reentrant):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=2, use_cache=False, **sizes)
    plain = transformers.LlamaForCausalLM(config).to(device)
    plain.set_attn_implementation("eager")
    models = [te.convert(copy.deepcopy(plain)).train() for _ in range(2)]
    models[1].gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    for _ in range(2):
        tokens = torch.randint(128, (2, 16), device=device)
        for model in models:
            with te.autocast(recipe=RECIPES["delayed"]):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        assert_identical(*map(collect, models))


@pytest.mark.parametrize("name", ["current", "delayed"])
def test_a_recomputation_that_cannot_be_followed_is_an_error(name):
    model, x = build("Linear", "cpu"), batch("cpu", 0)
    with autocast(name):
        y = model(x)
    again = autocast(name)(model.forward) if name == "delayed" else model
    y.register_hook(lambda _: again(x))
    with pytest.raises(RuntimeError, match="recomputed without its recipe"):
        y.sum().backward()


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("has_backward", [False, True])
def test_nothing_outlives_the_checkpoint(wrap, has_backward):
    def count():
        return sum(type(each) in (Tape, Snapshot) for each in gc.get_objects())

    model = build("Linear", "cpu")
    gc.collect()
    gc.disable()
    try:
        before = count()
        with autocast("delayed"):
            loss = wrap(model, batch("cpu", 0)).sum()
        assert count() == before + 2
        if has_backward:
            loss.backward()
        else:
            del loss
        assert count() == before
    finally:
        gc.enable()


@pytest.mark.gpu
@both_kinds
def test_in_a_cuda_graph(wrap):
    def run(wrap, captures):
        model, x = build("Linear", "cuda"), batch("cuda", 0).detach()
        forward = functools.partial(wrap, model)

        def train_once():
            leaf = x.clone().requires_grad_()
            with autocast("delayed"):
                y = forward(leaf)
            y.float().square().sum().backward()
            results = collect(model)
            descend(model)
            return results

        return repeat_on_gpu(train_once, lambda: x.mul_(1.5), captures)

    wrap = functools.partial(wrap, preserve_rng_state=False)
    assert_identical(run(wrap, captures=True), run(directly, captures=False))
