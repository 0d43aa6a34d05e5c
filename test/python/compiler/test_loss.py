"""te.linear_cross_entropy, and the flags that give a whole model its settings."""

import re

import numpy as np
import pytest

from harness import BF16, assert_close, assert_identical, normal, run, source_file
from whole_models import IGNORED, TINY, WHOLE, ReferenceModel, assert_agree, draw_batch

torch = pytest.importorskip("torch")

WIDTH = 32
SETTINGS = {"label_smoothing": 0.2, "softcap": 3.0, "z_loss": 0.05}
GRADIENTS = ("grad.x", "grad.weight")


def write_program(classes, chunk, bounds=(3, 10), width=WIDTH, frozen="", **settings):
    dims = "#te.dims<batch: {}, seq: {}>".format(*bounds)
    types = {
        "x": f"tensor<?x?x{width}xbf16, {dims}>",
        "weight": f"tensor<{classes}x{width}xbf16>",
        "labels": f"tensor<?x?xi32, {dims}>",
    }
    arguments = ", ".join(
        f'%{name}: {type_} {{te.name = "{name}"{", te.frozen" * (name == frozen)}}}'
        for name, type_ in types.items()
    )
    attributes = "".join(f", {name} = {value} : f32" for name, value in settings.items())
    return f"""
      func.func @forward({arguments}) -> (tensor<f32> {{te.name = "loss"}}) {{
        %loss = te.linear_cross_entropy %x, %weight, %labels
            {{layer = "head", chunk_rows = {chunk}{attributes}}}
            : ({", ".join(types.values())}) -> tensor<f32>
        return %loss : tensor<f32>
      }}"""


def draw_inputs(rng, classes, live=(2, 9)):
    labels = rng.integers(classes, size=live, dtype=np.int32)
    labels[0, :3] = IGNORED, 0, classes - 1
    weight = normal(rng, (classes, WIDTH), scale=0.4)
    return {"x": normal(rng, (*live, WIDTH)), "weight": weight, "labels": labels}


def compute_loss(logits, labels, label_smoothing=0.0, softcap=None, z_loss=0.0):
    logits, labels = logits.flatten(0, 1), torch.tensor(labels).long().flatten()
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)
    return loss + z_loss * logits[labels != IGNORED].logsumexp(1).square().mean()


def check(actual, inputs, limit=6e-3, **settings):
    x, weight = (torch.tensor(inputs[name].astype(np.float64)) for name in ("x", "weight"))
    logits = x.requires_grad_() @ weight.requires_grad_().T
    # The logits are rounded, and their gradient passes through.
    logits = logits + (logits.bfloat16() - logits).detach()
    (loss := compute_loss(logits, inputs["labels"], **settings)).backward()
    assert_close(actual["loss"], loss.detach(), limit / 20, "loss")
    for name, tensor in zip(GRADIENTS, (x, weight), strict=True):
        if name in actual:
            assert_close(actual[name], tensor.grad * 0.3, limit, name)


def run_step(backend, text, inputs, *flags):
    return backend.run(text, inputs | {"grad.loss": np.float32(0.3)}, *flags)


@pytest.mark.parametrize("chunk", [30, 7])
@pytest.mark.parametrize("setting", [None, *SETTINGS])
def test_each_setting(cpu, rng, setting, chunk):
    settings = {setting: SETTINGS[setting]} if setting else {}
    text, inputs = write_program(50, chunk, **settings), draw_inputs(rng, 50)
    actual = run_step(cpu, text, inputs)
    assert actual.keys() >= {*GRADIENTS}
    check(actual, inputs, **settings)
    if setting:
        with pytest.raises(AssertionError):
            check(actual, inputs)
    # The interpreter has a definition of its own.
    check(cpu.run(text, inputs, "--as-is"), inputs, **settings)
    assert_identical(cpu.run(text, inputs, "--inference")["loss"], actual["loss"])


@pytest.mark.slow
def test_long_rows_in_chunks(backend, rng):
    """Such rows are reduced in segments, and these have padding."""
    text, inputs = write_program(16500, 10, **SETTINGS), draw_inputs(rng, 16500)
    check(run_step(backend, text, inputs), inputs, **SETTINGS)


@pytest.mark.slow
def test_segments_whose_logits_all_overflow(backend, cpu, rng):
    """One is whole, and the last has a single class before its padding."""
    text, inputs = write_program(16513, 30), draw_inputs(rng, 16513)
    inputs["labels"] %= 128
    inputs["x"][..., 0] = 4
    results = []
    # Both leave those classes no probability, but only the second makes their logits -inf.
    for low in (-1e4, -3e38):
        inputs["weight"][[*range(128, 256), -1], 0] = low
        results.append(run_step(backend, text, inputs))
    for name in ("loss", *GRADIENTS):
        assert np.isfinite(results[0][name]).all()
        assert_identical(results[1][name], results[0][name], name)
    assert_close(cpu.run(text, inputs, "--as-is")["loss"], results[0]["loss"], 3e-4)


@pytest.mark.parametrize("frozen", ["x", "weight"])
def test_a_frozen_operand_costs_no_product(cpu, rng, frozen):
    text, inputs = write_program(50, 10, frozen=frozen), draw_inputs(rng, 50)
    actual = run_step(cpu, text, inputs)
    assert {*GRADIENTS} - actual.keys() == {f"grad.{frozen}"}
    check(actual, inputs)
    assert run("te-opt", "--te-autodiff", stdin=text).stdout.count("te.gemm") == 3 * 2


@pytest.mark.parametrize("recipe", ["delayed", "current", "block", "mxfp8", "nvfp4"])
def test_recipes(cpu, rng, recipe):
    inputs = draw_inputs(rng, 200, live=(3, 100))
    text = write_program(200, 128, bounds=(3, 100))
    actual = run_step(cpu, text, inputs, "--recipe", recipe, "--steps=2")
    check(actual, inputs, 0.35 if recipe == "nvfp4" else 0.12)
    with pytest.raises(AssertionError):
        check(actual, inputs)


@pytest.mark.parametrize("chunk", [30, 7])
def test_labels_that_name_no_class(cpu, rng, chunk):
    text, inputs = write_program(50, chunk), draw_inputs(rng, 50)
    # The second is in the padding of the vocabulary.
    for bad in (-1, 50):
        inputs["labels"][1, 4] = bad
        actual = run_step(cpu, text, inputs)
        assert np.isnan(actual["loss"])
        assert np.isnan(actual["grad.weight"]).all()
    for live in (inputs["labels"].shape, (2, 0)):
        ignored = {"x": np.ones((*live, WIDTH), BF16), "labels": np.full(live, IGNORED, np.int32)}
        assert not any(each.any() for each in run_step(cpu, text, inputs | ignored).values())


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current", "block"])
def test_memory_does_not_hold_the_logits(recipe):
    """GPT-2's output layer, on eight chunks. Beside two of them are the sums of a gradient."""
    text = write_program(50257, 4096, bounds=(32, 1024), width=768)
    # The padding of the weight starts inside a block, so it is not fused with that cast.
    strict = " require-fusion" * (recipe != "block")
    plan = run("te-opt", f"--te-pipeline=recipe={recipe}{strict}", stdin=text).stdout
    ends = {"workspace": 0, "saved": 0}
    for arena, size, start in re.findall(r"buffer (workspace|saved) .*?bytes (\d+) at (\d+)", plan):
        ends[arena] = max(ends[arena], (int(start) + int(size)) / (4096 * 50257 * 2))
    assert 0 < ends["saved"] < 0.4
    assert 1 < ends["workspace"] < 3.5


def test_the_flags_of_a_whole_model(cpu, tmp_path, rng):
    reference, batch = ReferenceModel.draw(TINY), draw_batch(rng)
    flags = (
        *WHOLE,
        "--label-smoothing=0.2",
        "--logit-softcap=3",
        "--z-loss=0.05",
        "--loss-chunk=9",
    )
    actual = cpu.run(TINY, batch | reference.get_parameters(), *flags)
    logits = reference.forward(**batch).logits
    (loss := compute_loss(logits, batch["labels"], **SETTINGS)).backward()
    expected = {f"grad.{name}": p.grad for name, p in reference.named_parameters().items()}
    assert_agree(actual, expected | {"loss": loss.detach()})
    text = run("te-translate", "--import-hf-config", source_file(TINY, tmp_path), *flags).stdout
    assert re.search(r"te.linear_cross_entropy .*chunk_rows = 9", text)

    inputs = {"tokens": batch["tokens"]} | reference.get_parameters()
    capped = cpu.run(TINY, inputs, *WHOLE, "--inference", "--logit-softcap=3")["logits"]
    assert_close(capped, 3 * torch.tanh(logits.detach() / 3), 1e-2)
