"""Decides whether two ways to run a program agree.

Once two correct runs differ in a last bit, some later rounding falls the other way, and a few
elements move by a whole step of FP8. A tolerance that allows for that finds gross faults only. But
such accidents move with the inputs, and faults do not. So the tolerance is that of the arithmetic
alone, and an element is wrong if it misses that under each of several draws of the inputs.
Some faults move too: in the rows that a router picks, or so small that they only tip roundings. So
where the arithmetic is the same, a tensor is also wrong if a share of it misses under every draw.
Under FP8 and FP4 any element is near zero in some draw, and then passes even if it is halved. So a
tensor is also wrong if its slope or its median error is off in most draws.
"""

from dataclasses import astuple, dataclass

import numpy as np

from harness.comparisons import SLOPES, Deviation, measure

DRAWS = 8
# Accidents that spoil more of a tensor than this are rare, and do not come in every draw.
SHARE = 2**-8
# A gradient that cancels is zero in one order of sums, which leaves its delayed scale alone, and
# tiny in another. Its amax is still compared.
SCALE_OF_NOISE = 2**26
# A tensor that moves by this much of its size when the inputs move by a rounding is only noise.
NOISE = 0.8


@dataclass(frozen=True)
class Tolerance:
    """An element may move by `slack` times the sum of its own size and the tensor's typical one."""

    slack: float

    def find_misses(self, actual, expected):
        with np.errstate(invalid="ignore", over="ignore"):
            found, wanted = (np.asarray(array).astype(np.float64) for array in (actual, expected))
            same = (found == wanted) | np.isnan(found) & np.isnan(wanted)
            if self.slack == 0:
                return ~same | (np.signbit(found) != np.signbit(wanted)) & (found == 0)
            sizes = np.abs(np.where(np.isfinite(wanted), wanted, 0))
            # Inputs are of the order of one, and a whole tensor may cancel to nothing.
            typical = max(np.sqrt(np.square(sizes).sum() / max(np.count_nonzero(sizes), 1)), FLOOR)
            return ~(same | (np.abs(found - wanted) <= self.slack * (sizes + typical)))


FLOOR = 0.25
EXACT = Tolerance(0)
# Reordering a sum of n <= 2^14 FP32 terms moves it by about 2^-24 sqrt(n), and exponentials and
# sines are good to 2^-20. That is far below a step of FP16. A rounding that is lost just before a
# cast moves few codes and may pass; test_rounding.py pins those.
FP32 = Tolerance(2**-15)


def get_rounding_tolerance(text):
    """For runs that differ by design in roundings to 16 bits, or use tensor cores.

    Those make a share of the later roundings fall the other way under every draw. All of them would
    move a product by half a step of the program's coarsest type.
    """
    half_steps = {"f4E2M1FN": 2**-2, "f8E5M2": 2**-3, "f8E4M3FN": 2**-4, "bf16": 2**-6}
    return Tolerance(next((step for name, step in half_steps.items() if name in text), 2**-8))


def _measure(name, found, wanted):
    """What is not finite is left to the comparison of elements."""
    with np.errstate(invalid="ignore"):
        compared = np.isfinite(found) & np.isfinite(wanted)
        if name == "scale":
            compared &= np.maximum(found, wanted) < SCALE_OF_NOISE
    return measure(found[compared], wanted[compared])


def _get_typical(deviations):
    return Deviation(*np.median([astuple(each) for each in deviations], axis=0))


class _Evidence:
    """What the draws so far say against one tensor."""

    def __init__(self, name, tolerance):
        self.name, self.tolerance = name, tolerance
        self.suspects, self.is_widespread, self.deviations = True, tolerance == FP32, []
        self.misses = None

    def add(self, found, wanted):
        misses = self.tolerance.find_misses(found, wanted)
        if self.tolerance != EXACT:
            if self.name == "scale":
                misses &= np.maximum(found, wanted) < SCALE_OF_NOISE
            self.deviations.append(_measure(self.name, found, wanted))
        self.suspects = misses & self.suspects
        self.is_widespread &= misses.sum() > 1 + SHARE * misses.size
        misses = misses if self.is_widespread else self.suspects
        self.misses = None
        if misses.any():
            index = tuple(map(int, np.unravel_index(np.argmax(misses), misses.shape)))
            self.misses = (
                f"{np.count_nonzero(misses)} of {misses.size} elements wrong;"
                f" {list(index)} is {found[index]}, not {wanted[index]}"
            )

    def is_mostly_biased(self):
        biased = sum(bool(each.find_bias(self.tolerance.slack / 2)) for each in self.deviations)
        return 2 * biased >= max(len(self.deviations), 1)

    def find_bias(self, nudged):
        """Allows for twice what the reference moves when its inputs move by a rounding.

        A sum that cancels leaves only rounding errors, and no two runs agree on those.
        """
        own = _get_typical(nudged)
        if own.error > NOISE:
            return None
        spread = 2 * abs(own.slope - 1)
        slopes = min(SLOPES[0], 1 - spread), max(SLOPES[1], 1 + spread)
        tolerance = max(own.median, self.tolerance.slack / 2)
        return _get_typical(self.deviations).find_bias(tolerance, slopes)


def assert_agree(what, run_actual, run_expected, run_nudged, tolerance, exact=()):
    """Each function gives the tensors of a draw, from its number. `run_nudged` gives the expected
    ones for inputs that are off by about a rounding.

    What is `exact`, or everything under EXACT, gets no second draw.
    """
    evidence = {}
    # Where roundings differ by design, a router's other choices can spoil a third of a gradient.
    for attempt in range(DRAWS if tolerance == FP32 else 4 * DRAWS):
        actual, expected = run_actual(attempt), run_expected(attempt)
        missing = expected.keys() - actual.keys()
        assert not missing, f"{what}: there is no {', '.join(sorted(missing))}"
        for name, wanted in expected.items():
            found = actual[name]
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), f"{what}: {name}"
            own = EXACT if name in exact else tolerance
            # Whether a block's largest element is clipped, or a tiny one flushed, is a last bit.
            if not name.endswith(".counts") or own == EXACT:
                evidence.setdefault(name, _Evidence(name, own)).add(found, wanted)
        if any(each.misses and each.tolerance == EXACT for each in evidence.values()):
            evidence = {name: each for name, each in evidence.items() if each.tolerance == EXACT}
            break
        if not any(each.misses or each.is_mostly_biased() for each in evidence.values()):
            return

    faults = []
    for name, each in evidence.items():
        if each.misses:
            faults.append(f"{name} has {each.misses}")
        elif each.is_mostly_biased():
            nudged = [
                _measure(name, run_nudged(n)[name], run_expected(n)[name]) for n in range(DRAWS)
            ]
            if bias := each.find_bias(nudged):
                faults.append(f"{name} has, in a typical draw, {bias}")
    assert not faults, "\n  ".join([f"{what}, draw {attempt}:", *faults])
