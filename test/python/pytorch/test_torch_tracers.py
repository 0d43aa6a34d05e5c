"""Tracers, transforms and tensors that wrap others get the right result, or an error by name."""

import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import te_mlir.pytorch as te
from torch_support import RECIPES, assert_identical, autocast, build, draw, few_on_gpu, step


def batch(device="cpu", seed=1, length=16):
    return draw(2, length, 64, device=device, seed=seed) * seed


@pytest.mark.parametrize("name", ["bf16", "delayed"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx(device, name, pre_dispatch):
    model = torch.nn.Sequential(build("LayerNormMLP", device), torch.nn.ReLU())
    with torch.no_grad(), autocast(name):
        traced = make_fx(model, pre_dispatch=pre_dispatch)(batch(device))
        expected = model(batch(device, 2))
    with torch.no_grad():
        assert_identical(traced(batch(device, 2)), expected)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("name", ["current", "delayed"])
def test_make_fx_of_both_passes(mode, name):
    def differentiate(model, parameters, x):
        with autocast(name):
            y = torch.func.functional_call(model, parameters, x)
        return torch.autograd.grad(y.square().sum(), [*parameters.values()])

    model, twin = build("Linear", "cpu"), build("Linear", "cpu")
    parameters = dict(model.named_parameters())
    traced = make_fx(lambda *args: differentiate(model, *args), tracing_mode=mode)(
        parameters, batch()
    )
    if mode == "real":
        differentiate(twin, parameters, batch())
    for seed in (2, 3):
        x = batch(seed=seed, length=300 if mode == "symbolic" else 16)
        assert_identical(traced(parameters, x), differentiate(twin, parameters, x))


def test_make_fx_of_experts_reads_each_weight():
    model, x = te.GroupedLinear(2, 8, 8, bias=False, device="cpu"), torch.randn(4, 8)
    sizes = torch.tensor([1, 3], dtype=torch.int32)
    with torch.no_grad():
        traced = make_fx(lambda x: model(x, sizes.tolist()))(x)
        model.weight1.data = -model.weight1
        assert_identical(traced(x), model(x, sizes))


def test_make_fx_says_what_it_cannot_do():
    model = build("Linear", "cpu")
    y, bias = model(batch()), model.bias
    with pytest.raises(NotImplementedError, match="make_fx"):
        make_fx(lambda gradient: torch.autograd.grad(y, bias, gradient))(batch())
    with torch.no_grad(), autocast("delayed"):
        traced = make_fx(model)(batch())
    with pytest.raises(RuntimeError, match="'x' needed no gradient when make_fx"):
        traced(batch().requires_grad_()).sum().backward()
    y = model = None
    gc.collect()
    with pytest.raises(RuntimeError, match="make_fx"):
        traced(batch())


@few_on_gpu(
    ("kind", "name", "strict"),
    [
        ("TransformerLayer", "current", False),
        ("LayerNormMLP", "block", True),
        ("Linear", "bf16", False),
    ],
    [("TransformerLayer", "current", False)],
)
def test_export(device, kind, name, strict):
    model = build(kind, device).eval()
    lengths = ({1: torch.export.Dim("length", max=4096)},)
    with autocast(name):
        program = torch.export.export(
            model, (batch(device).requires_grad_(),), dynamic_shapes=lengths, strict=strict
        )
    x = batch(device, 2, length=140)
    expected = step(model, x, name)
    ours = step(program.module(), x, "bf16")
    assert_identical(ours["y"], expected["y"])
    torch.testing.assert_close(ours["grad.x"], expected["grad.x"])
    with torch.no_grad():
        assert_identical(program.run_decompositions().module()(x), expected["y"])


LOAD = """
import sys, torch, te_mlir.pytorch as te
te.Linear(64, 64, device="cpu")
x, expected = torch.load(sys.argv[1] + "/example.pt")
assert torch.equal(torch.export.load(sys.argv[1] + "/model.pt2").module()(x), expected)
"""


@pytest.mark.slow
def test_an_exported_program_runs_in_another_process(tmp_path):
    model, x = build("TransformerLayer", "cpu").eval(), batch(seed=2, length=140)
    lengths = ({1: torch.export.Dim("length", max=4096)},)
    with autocast("current"):
        program = torch.export.export(model, (batch(),), dynamic_shapes=lengths)
        torch.save((x, model(x)), tmp_path / "example.pt")
    torch.export.save(program, tmp_path / "model.pt2")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)


def test_export_names_the_state_that_it_cannot_hold():
    with autocast("delayed"), pytest.raises(NotImplementedError, match=r"export.*DelayedScaling"):
        torch.export.export(build("Linear", "cpu"), (batch(),))
    with torch.no_grad(), te.quantized_model_init(recipe=RECIPES["current"]):
        stored = build("Linear", "cpu")
    with pytest.raises(NotImplementedError, match=r"export.*quantized_model_init"):
        torch.export.export(stored, (batch(),))


@pytest.mark.parametrize("key", ['{"class":"os.system","fields":{"command":""}}', "Invocation("])
def test_a_foreign_key_is_refused(key):
    with pytest.raises(ValueError, match="another version"):
        torch.ops.te_mlir.forward(key, "", False, None, [batch()])


def test_fake_tensors():
    with FakeTensorMode():
        model, x = build("LayerNormMLP", "cpu"), torch.empty(3, 64, dtype=torch.bfloat16)
        with autocast("delayed"):
            y = model(x)
        y.sum().backward()
    assert (y.shape, y.dtype, model.fc1_weight.grad.shape) == (x.shape, x.dtype, (128, 64))


def test_a_mode_that_only_looks_on_changes_nothing():
    expected = step(build("Linear", "cpu"), batch(), "delayed")
    model = build("Linear", "cpu")
    with FlopCounterMode(display=False):
        assert_identical(step(model, batch(), "delayed"), expected)


def with_tangent(model, x):
    with forward_ad.dual_level():
        return model(forward_ad.make_dual(x, x))


def with_batched_gradients(model, x):
    y = model(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y, y]), is_grads_batched=True)


TRANSFORMS = {
    "forward-mode": with_tangent,
    "torch.func.jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "torch.func.grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "torch.vmap": lambda model, x: torch.vmap(model)(x),
    "is_grads_batched": with_batched_gradients,
    "torch.jit.trace": lambda model, x: torch.jit.trace(model, x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_transform_is_refused_by_name(name, is_frozen):
    model = build("Linear", "cpu").requires_grad_(not is_frozen)
    expected = model(batch())
    with pytest.raises(NotImplementedError, match=name):
        TRANSFORMS[name](model, batch())
    assert_identical(model(batch()), expected)


def test_a_compiled_forward_derivative_is_refused():
    model = build("Linear", "cpu")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.compile(TRANSFORMS["torch.func.jvp"], backend="aot_eager")(model, batch())


@pytest.mark.parametrize("name", ["forward-mode", "torch.func.jvp"])
def test_a_forward_derivative_of_an_exported_program_is_refused(name):
    program = torch.export.export(build("Linear", "cpu").requires_grad_(False), (batch(),))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        TRANSFORMS[name](program.module(), batch())


def test_a_transform_of_other_tensors_is_allowed():
    model = build("Linear", "cpu").requires_grad_(False)
    x, gains = batch(), torch.tensor([1.0, 2.0], dtype=torch.bfloat16)
    assert_identical(torch.vmap(lambda gain: gain * model(x))(gains)[1], 2 * model(x))


def assert_one_graph_serves(model, compiled, eager, name, device="cpu"):
    torch.compiler.reset()
    counters.clear()
    for length in (20, 130, 260):
        x = batch(device, length=length)
        assert_identical(step(model, x, name, compiled.__call__), step(eager, x, name))
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]


@few_on_gpu(
    ("kind", "name", "backend"),
    [("stack", "delayed", "inductor"), ("TransformerLayer", "current", "aot_eager")],
    [("stack", "delayed", "inductor")],
)
def test_one_graph_serves_all_lengths(device, kind, name, backend):
    def create():
        if kind != "stack":
            return build(kind, device, hidden_dropout=0, attention_dropout=0)
        norm = te.RMSNorm(64, 1e-3, device=device, params_dtype=torch.bfloat16)
        return torch.nn.Sequential(norm, build("Linear", device))

    model = create()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    assert_one_graph_serves(model, compiled, create(), name, device)


@few_on_gpu("backend", ["aot_eager", "inductor"], ["inductor"])
def test_a_checkpoint_of_any_length_without_fullgraph(device, backend):
    model = build("Linear", device)
    compiled = torch.compile(
        lambda x: te.checkpoint(model, x, use_reentrant=False), backend=backend, dynamic=True
    )
    assert_one_graph_serves(model, compiled, build("Linear", device), "delayed", device)


def test_a_float_that_changes_is_obeyed():
    torch.compiler.reset()
    compiled = torch.compile(lambda norm, x: norm(x), backend="aot_eager", fullgraph=True)
    for epsilon in (1e-5, 1.0, 4.0):
        norm = te.RMSNorm(64, epsilon, device="cpu")
        assert_identical(compiled(norm, batch().float()), norm(batch().float()))


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


def run_with(place, wrap, device="cpu"):
    """The results of a step in which one tensor is wrapped."""
    model = build("Linear", device)
    tensors = {"x": batch(device), "weight": model.weight.detach(), "gradient": batch(device, 2)}
    tensors[place] = wrap(tensors[place])
    leaves = x, weight = tensors["x"].requires_grad_(), tensors["weight"].requires_grad_()
    y = torch.func.functional_call(model, {"weight": weight}, x)
    return y, torch.autograd.grad(y, leaves, tensors["gradient"])


every_place = pytest.mark.parametrize("place", ["x", "weight", "gradient"])


@every_place
def test_a_collective_is_waited_for(device, place, monkeypatch):
    arriving = {}

    def wrap(tensor):
        # At an offset, a wrapper seems to have an address.
        late = tensor.new_zeros(2, *tensor.shape)[1]
        arriving[late] = tensor
        return AsyncCollectiveTensor(late)

    def wait(tensor):
        tensor.data.copy_(arriving[tensor])
        return tensor

    monkeypatch.setattr(torch.distributed._functional_collectives, "wait_tensor", wait)
    assert_identical(run_with(place, wrap, device), run_with(place, torch.clone, device))


@every_place
def test_other_wrappers_are_refused_by_name(place, mesh):
    with pytest.raises(TypeError, match=r"DTensor.*to_local"):
        run_with(place, lambda tensor: DTensor.from_local(tensor, mesh, [Replicate()]))
    with pytest.raises(TypeError, match="TwoTensor"):
        run_with(place, lambda tensor: TwoTensor(tensor, tensor.clone()))


class Labelled(torch.Tensor):
    pass


@every_place
def test_a_subclass_with_memory_of_its_own_is_read(place):
    ours = run_with(place, lambda tensor: tensor.as_subclass(Labelled))
    assert_identical(ours, run_with(place, torch.clone))


def test_saved_tensors_may_come_back_wrapped():
    expected = step(build("Linear", "cpu"), batch(), "current")
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, AsyncCollectiveTensor):
        assert_identical(step(build("Linear", "cpu"), batch(), "current"), expected)


def test_a_slice_of_an_fp8_result_is_decoded():
    model = build("Linear", "cpu")
    with autocast("current"):
        y = model(batch(), fp8_output=True)
    assert_identical(model(y[1]), model(y.dequantize()[1]))


def test_tensors_without_memory():
    model, x = build("Linear", "cpu"), batch()
    # Its gradient is a tensor that only says that it is zero.
    model(x).sgn().sum().backward()
    assert not model.weight.grad.any()
    with pytest.raises(TypeError, match="sparse"):
        model(x.to_sparse())
    with pytest.raises(TypeError, match="nested"):
        model(torch.nested.nested_tensor([x[0], x[1, :3]], layout=torch.jagged))
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="memory freed"):
        model(x)
