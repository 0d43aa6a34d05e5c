"""Comparisons of a tensor with its reference. test_planted_faults.py holds them to their job."""

from dataclasses import dataclass

import numpy as np

# No slope lies within these both as it is and times 1.25.
SLOPES = (0.9, 1.1)
# Results under FP4 are about as large as unquantized ones but point elsewhere, so their slopes
# against those are near 1 - error² / 2.
NVFP4_SLOPES = (0.82, 1.06)
# Elements below this share of the root mean square may be sums that cancel.
NEGLIGIBLE = 1 / 32
# Of a larger tensor, the median is that of a sample.
SAMPLE = 2**20


@dataclass(frozen=True)
class Deviation:
    """How a tensor differs from its reference. `te-run --check` bounds the same three figures."""

    # ‖actual - expected‖ / ‖expected‖.
    error: float
    # The factor on the reference that fits best. Rounding scatters elements to both sides and
    # leaves it near 1, so it shows a lost factor even where the error has to be large.
    slope: float = 1.0
    # Of the elements' relative errors. A few outliers can make up nearly all of the other two.
    median: float = 0.0

    def __str__(self):
        return f"error {self.error:.3g}, slope {self.slope:.3f}, median error {self.median:.3g}"

    def find_fault(self, tolerance, slopes=SLOPES):
        """Says what is wrong, if anything."""
        if self.error > tolerance:
            return f"{self}; the error may be {tolerance:.3g}"
        return self.find_bias(tolerance, slopes)

    def find_bias(self, tolerance, slopes=SLOPES):
        if not slopes[0] <= self.slope <= slopes[1]:
            return f"{self}; the slope may be {slopes[0]} to {slopes[1]}"
        if self.median > (limit := max(2 * tolerance, 1 / 16)):
            return f"{self}; the median error may be {limit:.3g}"
        return None


def _flatten(tensor):
    """Takes PyTorch's tensors too."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().double().cpu().numpy()
    return np.asarray(tensor).astype(np.float64).ravel()


def measure(actual, expected):
    """The error is infinite if either has a value that is not finite."""
    assert np.shape(actual) == np.shape(expected)
    actual, expected = _flatten(actual), _flatten(expected)
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return Deviation(np.inf, np.nan, np.inf)
    difference, size = actual - expected, np.linalg.norm(expected)
    if size == 0:
        return Deviation(np.inf if difference.any() else 0.0)
    # An odd step meets every column of a matrix whose width is a power of two.
    errors, values = (each[:: expected.size // SAMPLE | 1] for each in (difference, expected))
    counted = np.abs(values) > NEGLIGIBLE * size / np.sqrt(expected.size)
    ratios = np.abs(errors[counted] / values[counted])
    return Deviation(
        float(np.linalg.norm(difference) / size),
        float(actual @ expected / size**2),
        float(np.quantile(ratios, 0.5, method="lower")) if ratios.size else 0.0,
    )


def relative_error(actual, expected):
    return measure(actual, expected).error


def assert_close(actual, expected, tolerance, name="tensor", slopes=SLOPES):
    fault = measure(actual, expected).find_fault(tolerance, slopes)
    assert not fault, f"{name}: {fault}"


def assert_identical(actual, expected, name="tensor"):
    """Equal in type, in shape and in every bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = np.dtype(f"u{actual.dtype.itemsize}")
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), err_msg=name)
