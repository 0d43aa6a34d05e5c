"""An infinity in an operand shows in the results, as a loss scaler needs, and is then forgotten."""

import numpy as np
import pytest

from expert_programs import grouped_layer
from harness import PROGRAMS, assert_identical, normal

LINEAR = PROGRAMS / "linear.mlir"
RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")
DELAYED = ("--recipe", "delayed", "--amax-history", 4)
STATE = ("scale", "amax_history")
# The results that each operand reaches.
READERS = {"x": ("y", "grad.w"), "w": ("y", "grad.x"), "grad.y": ("grad.x", "grad.w")}


def draw(rng):
    """So small that a saturated code gives finite products."""
    shapes = {"x": (48, 64), "weight": (96, 64), "bias": (96,), "grad.y": (48, 96)}
    return {name: normal(rng, shape, scale=1e-4) for name, shape in shapes.items()}


def with_infinity(inputs, name, sign=1):
    spoilt = inputs[name].copy()
    spoilt.flat[5] = sign * np.inf
    return inputs | {name: spoilt}


def is_finite(tensor):
    return bool(np.isfinite(tensor.astype(np.float32)).all())


def assert_reaches_its_readers(run, inputs, weight):
    for sign, (operand, readers) in zip((1, -1, 1), READERS.items(), strict=True):
        outputs = run(with_infinity(inputs, operand.replace("w", weight), sign))
        for result in ("y", "grad.x", "grad.w"):
            found = is_finite(outputs[result.replace("w", weight)])
            assert found != (result in readers), f"{result}, with an infinity in {operand}"


@pytest.mark.parametrize(
    "recipe",
    [*RECIPES, "block --power-of-two-scales=false", "nvfp4 --hadamard=false"],
)
def test_it_reaches_the_products_that_read_it(backend, rng, recipe):
    flags = "--recipe", *recipe.split()
    assert_reaches_its_readers(lambda each: backend.run(LINEAR, each, *flags), draw(rng), "weight")


@pytest.mark.parametrize("recipe", RECIPES[:-1])
def test_it_leaves_the_other_rows_as_they_were(backend, rng, recipe):
    inputs = draw(rng)
    inputs["x"].flat[5] = 0
    clean, spoilt = (
        backend.run(LINEAR, each, "--recipe", recipe)
        for each in (inputs, with_infinity(inputs, "x"))
    )
    assert_identical(spoilt["y"][1:], clean["y"][1:])


def test_it_reaches_them_under_learnt_scales(backend, rng):
    inputs = draw(rng)
    learnt = backend.run(LINEAR, inputs, *DELAYED)
    inputs |= {name: learnt[name] for name in STATE}
    assert_reaches_its_readers(lambda each: backend.run(LINEAR, each, *DELAYED), inputs, "weight")


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_it_reaches_them_in_a_grouped_layer(backend, rng, recipe):
    program = grouped_layer(2, 32, 48)
    shapes = {"x": (40, 32), "w": (2, 32, 48), "b": (2, 48), "grad.y": (40, 48)}
    inputs = {name: normal(rng, shape, scale=1e-4) for name, shape in shapes.items()}
    inputs["sizes"] = np.int32([23, 17])
    assert_reaches_its_readers(
        lambda each: backend.run(program, each, "--recipe", recipe), inputs, "w"
    )


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
def test_te_exact_saturates_it(backend, rng, recipe):
    outputs = backend.run(LINEAR, with_infinity(draw(rng), "x"), "--recipe", recipe, "--te-exact")
    assert is_finite(outputs["y"])


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_it_does_not_enter_the_history(backend, rng, algorithm):
    inputs, flags = draw(rng), (*DELAYED, "--amax-algorithm", algorithm)
    before = backend.run(LINEAR, inputs, *flags)
    inputs |= {name: before[name] for name in STATE}
    after = backend.run(LINEAR, with_infinity(inputs, "grad.y"), *flags)
    for name in STATE:
        assert_identical(after[name][2], before[name][2], name)
    assert np.count_nonzero(after["amax_history"], axis=1).tolist() == [2, 2, 1]
    exact = backend.run(LINEAR, with_infinity(inputs, "grad.y"), *flags, "--te-exact")
    assert exact["amax_history"][2, -1] == np.inf


def test_one_in_a_stored_history_freezes_no_scale(backend, rng):
    inputs = draw(rng)
    history = np.float32([[0, np.inf, 0, 1e-9]] * 3)
    stored = {"scale": np.float32([8, 8, 8]), "amax_history": history}
    expected = backend.run(LINEAR, inputs, *DELAYED)["scale"]
    assert_identical(backend.run(LINEAR, inputs | stored, *DELAYED)["scale"], expected)
