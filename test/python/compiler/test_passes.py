"""The interpreter before and after each pass that stays within the te dialect."""

import pytest

from harness import PROGRAMS, assert_close, assert_identical, run
from harness.comparisons import NVFP4_SLOPES, SLOPES

SOURCES = {
    "linear": "tokens=19",
    "ragged_mlp": "tokens=37",
    "llama_block": "batch=2,seq=13",
    "gpt2_block": "batch=1,seq=24",
}
RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")
SIMPLIFY = ("--canonicalize", "--cse")

# A product whose operands are laid out anew may add in another order. That is 1e-7 in FP32, which
# moves one BF16 rounding in ten thousand; the ones downstream follow.
REORDERED = 2e-3


def split(text):
    """A joined step cannot run."""
    return run("te-opt", "--te-split-step", stdin=text).stdout if "begin_backward" in text else text


class Stage:
    """A program at one point of the pipeline, with the results of two steps on random inputs."""

    def __init__(self, cpu, text, sizes):
        self.cpu, self.text, self.sizes = cpu, text, sizes
        self.outputs = cpu.run(split(text), None, "--as-is", "--size", sizes, "--steps", 2)

    def after(self, *passes):
        return Stage(self.cpu, run("te-opt", *passes, stdin=self.text).stdout, self.sizes)

    def unchanged_by(self, *passes):
        """Applies passes that may add results, but change no bit of those that exist."""
        later = self.after(*passes)
        for name, expected in self.outputs.items():
            assert_identical(later.outputs[name], expected, f"{name} after {passes}")
        return later

    def close_after(self, tolerance, *passes, slopes=SLOPES):
        later = self.after(*passes)
        for name, expected in self.outputs.items():
            assert_close(later.outputs[name], expected, tolerance, f"{name} after {passes}", slopes)
        return later

    def with_recipe(self, recipe):
        apply = f"--te-apply-recipe=recipe={recipe}"
        if recipe == "bf16":
            return self.unchanged_by(apply)
        # A cast to E5M2 is off by 5% on average, and a gradient passes through several.
        # One to E2M1 is off by 10%, and by more when it rounds at random.
        tolerance, slopes = (0.6, NVFP4_SLOPES) if recipe == "nvfp4" else (0.25, SLOPES)
        later = self.close_after(tolerance, apply, slopes=slopes)
        assert later.outputs["y"].tobytes() != self.outputs["y"].tobytes()
        return later


@pytest.fixture(params=SOURCES)
def lowered(request, cpu):
    source = Stage(cpu, (PROGRAMS / f"{request.param}.mlir").read_text(), SOURCES[request.param])
    return source.close_after(REORDERED, "--te-lower-dense").unchanged_by(*SIMPLIFY)


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_passes(lowered, recipe):
    differentiated = lowered.unchanged_by("--te-autodiff").unchanged_by(*SIMPLIFY)
    assert "grad.x" in differentiated.outputs
    quantized = differentiated.with_recipe(recipe).unchanged_by(*SIMPLIFY)
    fused = quantized.unchanged_by("--te-fuse-casts").unchanged_by(*SIMPLIFY)
    recomputing = fused.unchanged_by("--te-split-step=save-minimal").unchanged_by(*SIMPLIFY)
    assert recomputing.outputs.keys() == quantized.outputs.keys()
    if recipe != "bf16":
        recomputing.unchanged_by("--te-add-statistics")
    for stage in (fused.unchanged_by("--te-split-step"), recomputing):
        stage.close_after(REORDERED, "--te-legalize")


@pytest.mark.parametrize("recipe", RECIPES)
def test_inference_passes(lowered, recipe, cpu):
    prepared = lowered.unchanged_by("--te-prepare-inference")
    fused = prepared.with_recipe(recipe).unchanged_by(*SIMPLIFY, "--te-fuse-casts", *SIMPLIFY)
    hoisted = run("te-opt", "--te-hoist-weights", stdin=fused.text).stdout

    # Delayed scales move after a step, which weights that are cast once do not follow.
    flags = ("--as-is", "--size", fused.sizes)
    assert_identical(cpu.run(hoisted, None, *flags)["y"], cpu.run(fused.text, None, *flags)["y"])
    Stage(cpu, hoisted, fused.sizes).close_after(REORDERED, "--te-legalize")


@pytest.mark.parametrize("recipe", RECIPES)
def test_emulating_fp8_changes_only_roundings(recipe, cpu):
    passes = ("--te-lower-dense", "--te-autodiff", f"--te-apply-recipe=recipe={recipe}")
    text = run("te-opt", PROGRAMS / "linear.mlir", *passes, "--te-fuse-casts").stdout
    # The decoded operands are rounded to BF16, and so is the product.
    Stage(cpu, split(text), "tokens=19").close_after(5e-3, "--te-legalize=target=sm_80")
