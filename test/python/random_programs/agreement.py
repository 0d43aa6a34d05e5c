"""Decides whether two ways to run a program agree.

Once two correct runs differ in a last bit, some later rounding falls the other way, and a few
elements move by a whole step of FP8. A tolerance that allows for that finds gross faults only. But
such accidents move with the inputs, and faults do not. So the tolerance is that of the arithmetic
alone, and an element is wrong if it misses that under each of several draws of the inputs.
A fault may move too, as with the rows that a router picks. So where the arithmetic is the same, a
tensor is also wrong if under each draw some element is further off than one rounding explains.
"""

from dataclasses import dataclass

import numpy as np

DRAWS = 8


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
# sines are good to 2^-20. That is far below a step of FP16, so a lost or added rounding fails.
FP32 = Tolerance(2**-15)
# More than a step of FP4.
GROSS = Tolerance(2**-1)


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
    suspects, was_gross = {}, {}
    for attempt in range(DRAWS):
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
            misses = own.find_misses(found, wanted) & suspects.get(name, True)
            suspects[name] = misses
            if own == FP32 and was_gross.get(name, True):
                gross = GROSS.find_misses(found, wanted)
                was_gross[name], misses = gross.any(), misses | gross
            if misses.any() and (own == EXACT or attempt == DRAWS - 1):
                index = tuple(map(int, np.unravel_index(np.argmax(misses), misses.shape)))
                faults.append(
                    f"{name} has {np.count_nonzero(misses)} of {misses.size} elements wrong;"
                    f" {list(index)} is {found[index]}, not {wanted[index]}"
                )
        assert not faults, "\n  ".join([f"{what}, draw {attempt}:", *faults])
        if not any(was_gross.values()) and not any(misses.any() for misses in suspects.values()):
            return
