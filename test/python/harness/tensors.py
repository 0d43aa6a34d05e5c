"""Safetensors files of NumPy arrays, BF16 and FP8 included, and comparisons of arrays."""

from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)

_DTYPES = {
    "BF16": BF16,
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": E8M0,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


def load(path):
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(Path(path).read_bytes())
    }


def save(path, tensors):
    dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(dense, path)
    return path


def normal(rng, shape, dtype=BF16, scale=1.0):
    return np.asarray(rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def relative_error(actual, expected):
    """‖actual - expected‖ / ‖expected‖. It is infinite if either has a value that is not finite."""
    assert np.shape(actual) == np.shape(expected)
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    distance, size = np.linalg.norm((actual - expected).ravel()), np.linalg.norm(expected.ravel())
    if size == 0:
        return 0.0 if distance == 0 else np.inf
    return float(distance / size)


def assert_close(actual, expected, tolerance, name="tensor"):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}"


def assert_identical(actual, expected, name="tensor"):
    """Equal in type, in shape and in every bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = np.dtype(f"u{actual.dtype.itemsize}")
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), err_msg=name)
