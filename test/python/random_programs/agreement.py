"""Decides whether two ways to run a program agree.

Once two correct runs differ in a last bit, some later rounding falls the other way, and a few
elements move by a whole step of FP8. A tolerance that allows for that finds gross faults only. But
such accidents move with the inputs, and faults do not. So the tolerance is that of the arithmetic
alone, and an element is wrong if it misses that under each of several draws of the inputs.
Some faults move too: in the rows that a router picks, or so small that they only tip roundings. So
where the arithmetic is the same, a tensor is also wrong if a share of it misses under every draw.
"""

from dataclasses import dataclass

import numpy as np

DRAWS = 8
# Accidents that spoil more of a tensor than this are rare, and do not come in every draw.
SHARE = 2**-8
# A gradient that cancels is zero in one order of sums, which leaves its delayed scale alone, and
# tiny in another. Its amax is still compared.
SCALE_OF_NOISE = 2**26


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


def assert_agree(what, run_both, tolerance, exact=()):
    """`run_both(attempt)` gives the actual and the expected tensors of one draw.

    What is `exact`, or everything under EXACT, gets no second draw.
    """
    suspects, widespread = {}, {}
    # Where roundings differ by design, a router's other choices can spoil a third of a gradient.
    draws = DRAWS if tolerance == FP32 else 4 * DRAWS
    for attempt in range(draws):
        actual, expected = run_both(attempt)
        missing = expected.keys() - actual.keys()
        assert not missing, f"{what}: there is no {', '.join(sorted(missing))}"
        faults = []
        for name, wanted in expected.items():
            found = actual[name]
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), f"{what}: {name}"
            own = EXACT if name in exact else tolerance
            # Whether a block's largest element is clipped, or a tiny one flushed, is a last bit.
            if name.endswith(".counts") and own != EXACT:
                continue
            misses = own.find_misses(found, wanted)
            if name == "scale" and own != EXACT:
                misses &= np.maximum(found, wanted) < SCALE_OF_NOISE
            suspects[name] = misses & suspects.get(name, True)
            widespread[name] = (
                widespread.get(name, own == FP32) and misses.sum() > 1 + SHARE * misses.size
            )
            if not widespread[name]:
                misses = suspects[name]
            if misses.any() and (own == EXACT or attempt == draws - 1):
                index = tuple(map(int, np.unravel_index(np.argmax(misses), misses.shape)))
                faults.append(
                    f"{name} has {np.count_nonzero(misses)} of {misses.size} elements wrong;"
                    f" {list(index)} is {found[index]}, not {wanted[index]}"
                )
        assert not faults, "\n  ".join([f"{what}, draw {attempt}:", *faults])
        if not any(widespread.values()) and not any(misses.any() for misses in suspects.values()):
            return
