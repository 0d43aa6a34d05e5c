"""torch.compile(backend="te_mlir"), and te_mlir.compile of a program of torch.export."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn

import te_mlir
import te_mlir.pytorch as te
from model_families import NanoBlock, build_model, differentiate, make_batch
from te_mlir.pytorch.execution._call import _plans
from torch_support import RECIPES, autocast, error


@pytest.fixture(autouse=True)
def pieces(monkeypatch):
    """The graphs that the backend leaves to Inductor, which here run as they are."""
    torch.compiler.reset()
    graphs = []

    def run_as_it_is(compiler, module, inputs):
        graphs.append(module.graph)
        return module.forward

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", run_as_it_is)
    return graphs


def compile_copy(model, **options):
    return torch.compile(copy.deepcopy(model), backend="te_mlir", **options)


def test_the_entry_point():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    entry = EntryPoint("", project["entry-points"]["torch_dynamo_backends"]["te_mlir"], "")
    assert entry.load() is torch._dynamo.lookup_backend("te_mlir")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "bert", "nanogpt"])
def test_a_whole_model(family, pieces):
    original, batch = build_model(family), make_batch(family)
    compiled, exact = compile_copy(original, fullgraph=True), differentiate(original, batch)
    torch.testing.assert_close(differentiate(compiled, batch), exact, rtol=1e-3, atol=3e-5)
    assert pieces
    with autocast("delayed"):
        assert 0.01 < error(compiled(**batch)["logits"], exact["logits"]) < 0.25
    findings = te.explain(compiled).findings
    heavy = [each for each in findings if each.op in ("dense", "experts", "attention", "norm")]
    assert all(each.plan is not None for each in heavy)
    plain = {each.reason for each in heavy if each.weight and not each.is_quantized}
    assert plain - {"it is a router"} == {"it is the output layer"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "nanogpt"])
def test_dynamic_sizes_and_equal_layers_compile_once(family):
    original = build_model(family, num_hidden_layers=3, intermediate_size=80)
    compiled, before = compile_copy(original, dynamic=True), _plans.get_info().compiled
    for length in (9, 16, 5):
        batch = make_batch(family, length=length)
        with torch.compiler.set_stance("default" if length == 9 else "fail_on_recompile"):
            ours = differentiate(compiled, batch)
        torch.testing.assert_close(ours, differentiate(original, batch), rtol=1e-3, atol=3e-5)
    # The layers, and the last norm with the head.
    assert _plans.get_info().compiled - before <= 2
    assert len({each.plan for each in te.explain(compiled).findings} - {None}) <= 4


@pytest.mark.slow
def test_checkpointed_layers():
    original, batch = build_model("llama").train(), make_batch("llama")
    original.gradient_checkpointing_enable()
    compiled = compile_copy(original, options={"recipe": RECIPES["current"]})
    converted = te.convert(copy.deepcopy(original), recipe=RECIPES["current"])
    ours, expected = (differentiate(model, batch) for model in (compiled, converted))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


def test_layers_that_share_a_graph_keep_their_own_scales(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(NanoBlock(64, 4, 16) for _ in range(2))).to(device, torch.bfloat16)
    converted = te.convert(copy.deepcopy(model), recipe=RECIPES["delayed"])
    for layer in model:
        layer.compile(backend="te_mlir", options={"recipe": RECIPES["delayed"]})
    x = torch.randn(2, 16, 64, device=device, dtype=torch.bfloat16)
    for each in (model, converted):
        each(x).square().mean().backward()
    states = [te.get_scaling_state(each) for each in (model, converted)]
    assert len(states[0]) == 8
    torch.testing.assert_close(*states, rtol=0.05, atol=0)


def test_an_autocast_inside_the_compiled_function():
    model, x = NanoBlock(64, 4, 16), torch.randn(2, 16, 64)

    def run(x):
        with te.autocast(recipe=RECIPES["current"]):
            return model(x)

    with pytest.warns(UserWarning, match="put autocast around"):
        assert 1e-3 < error(torch.compile(run, backend="te_mlir")(x), model(x)) < 0.1


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def run_exported(model, name, x, **options):
    program = te_mlir.compile(torch.export.export(model, (x,), **options), target="cpu")
    given = {
        key: each.detach() for key, each in model.state_dict().items() if key in program.tensors
    }
    return program, given | {name: x}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_language_model(family):
    model, tokens = Logits(build_model(family)), make_batch(family, padding=0)["input_ids"]
    program, given = run_exported(model, "tokens", tokens)
    y = torch.empty(2, 9, 96)
    flags = torch.zeros(1, dtype=torch.int32)
    given |= {"tokens": tokens.int(), "y": y, "error_flags": flags}
    program.run("forward", given, saved=torch.empty(program.saved_bytes, dtype=torch.uint8))
    torch.testing.assert_close(y, model(tokens), rtol=1e-4, atol=1e-4)


def test_an_exported_block_becomes_an_artifact():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()).bfloat16()
    rows = {"input": {0: torch.export.Dim("rows", max=512)}}
    exported = torch.export.export(model, (torch.ones(8, 64).bfloat16(),), dynamic_shapes=rows)
    program = te_mlir.compile(exported, recipe="current", inference=True)
    assert list(program.bounds.values()) == [512]
    assert {"input", "0.weight", "1.bias", "y"} <= program.tensors.keys()
    assert any("f8E4M3FN" in str(launch) for launch in program.report.values())


def test_an_exported_program_that_does_not_import_whole():
    exported = torch.export.export(nn.Sequential(nn.Linear(8, 8), nn.ELU()), (torch.ones(2, 8),))
    with pytest.raises(te_mlir.CompileError, match=r"elu \(the importer has no rule for it\)"):
        te_mlir.compile(exported, target="cpu")
