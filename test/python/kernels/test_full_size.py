"""A whole Llama 3 8B block on the GPU, against transformers in FP32."""

import json

import pytest

from harness import MODELS, Backend, normal, save

CONFIG = MODELS / "llama-3-8b.json"
BATCH, SEQ = 2, 4096


@pytest.mark.long
@pytest.mark.gpu
def test_llama8b_block(tmp_path, rng):
    """The recipes share a test because they share its reference, which takes tens of GiB."""
    reference = pytest.importorskip("harness.reference")
    config = json.loads(CONFIG.read_text())
    block = reference.ReferenceBlock(config, device="cuda")
    x, grad_y = normal(rng, (2, BATCH, SEQ, config["hidden_size"]))
    expected = block.step(x, grad_y)
    inputs = save(
        tmp_path / "inputs.safetensors", block.get_parameters() | {"x": x, "grad.y": grad_y}
    )
    del block
    reference.torch.cuda.empty_cache()

    disagreements = {}
    for recipe in reference.TOLERANCES:
        flags = ("--batch", BATCH, "--seq", SEQ, *reference.recipe_flags(recipe))
        actual = Backend("cuda", tmp_path).run(CONFIG, None, "--inputs", inputs, *flags)
        disagreements[recipe] = reference.find_disagreements(actual, expected, recipe)
    assert not any(disagreements.values()), disagreements
