"""AdamW under --optimizer-state bf16, against the same step in FP32."""

import numpy as np
import pytest

from harness import BF16, assert_identical, normal
from whole_models import ADAMW, TINY

NARROW = "--optimizer-state=bf16"
STEP = (*ADAMW, "--entries=optimizer_step", "--fill-missing")
RATE = {"learning_rate": np.float32(0.01)}
KINDS = ("", "exp_avg.", "exp_avg_sq.")
UP, GATE = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))
SHAPE = (TINY["intermediate_size"], TINY["hidden_size"])


def get_neighbours(exact):
    """The BF16 numbers on either side, the one nearer to zero first."""
    inner = exact.view(np.uint32) & np.uint32(0xFFFF0000)
    return inner.view(np.float32), (inner + np.uint32(0x10000)).view(np.float32)


def test_each_value_goes_to_a_neighbour_as_often_as_it_is_near(backend, rng):
    scales = 2.0 ** rng.integers(-20, 8, SHAPE)
    given = {
        name: (rng.standard_normal(SHAPE) * scales).astype(BF16) for name in (UP, f"grad.{UP}")
    }
    given |= RATE
    flags = (*STEP, "--max-grad-norm=0")
    wide, narrow = backend.run(TINY, given, *flags), backend.run(TINY, given, *flags, NARROW)
    assert not any(name.startswith("master.") for name in narrow)
    for kind in KINDS:
        exact, actual = wide[(kind or "master.") + UP], narrow[kind + UP].astype(np.float32)
        assert narrow[kind + UP].dtype == BF16
        inner, outer = get_neighbours(exact)
        assert ((actual == inner) | (actual == outer)).all()
        chance = (exact - inner) / (outer - inner)
        for low in (0, 0.25, 0.5, 0.75):
            chosen = (low <= chance) & (chance < low + 0.25)
            deviation = np.sqrt((chance * (1 - chance))[chosen].sum())
            assert abs((actual == outer)[chosen].sum() - chance[chosen].sum()) < 4 * deviation


def test_a_weight_that_does_not_move_keeps_its_bits(cpu):
    """Every normal BF16 number is among them, and zero."""
    numbers = np.arange(0x80, 0x7F80, dtype=np.uint16).view(BF16)
    weights = np.resize(np.concatenate([numbers, -numbers, np.zeros(1, BF16)]), (1024, 64))
    given = RATE | {UP: weights, f"grad.{UP}": np.zeros_like(weights)}
    flags = (*STEP, NARROW, "--weight-decay=0", "--steps=3")
    assert_identical(cpu.run(TINY | {"intermediate_size": 1024}, given, *flags)[UP], weights)


@pytest.mark.parametrize("start", [1, -1])
def test_updates_below_the_spacing_add_up(cpu, start):
    """Rounding to the nearest would lose each. One run leaves a power of two on its finer side."""
    given = {name: np.full(SHAPE, start, BF16) for name in (UP, GATE)}
    given |= {f"grad.{name}": np.ones(SHAPE, BF16) for name in (UP, GATE)}
    given["learning_rate"] = np.float32(0.0005)
    flags = (*STEP, NARROW, "--weight-decay=0", "--steps=40")
    actual = cpu.run(TINY, given, *flags)
    moves = start - actual[UP].astype(np.float32)
    assert moves.mean() == pytest.approx(40 * 0.0005, rel=0.04)
    # With the same bits in each step, a few weights would make all the moves.
    assert moves.std() < 0.8 * moves.mean()
    assert (actual[UP] != actual[GATE]).mean() > 0.5


def test_the_seed_decides(cpu, rng):
    given = RATE | {name: normal(rng, SHAPE) for name in (UP, f"grad.{UP}")}
    flags = (*STEP, NARROW, "--max-grad-norm=0")
    first, again, other = (cpu.run(TINY, given, *flags, "--seed", seed)[UP] for seed in (1, 1, 2))
    assert_identical(again, first)
    assert (other != first).mean() > 0.1
