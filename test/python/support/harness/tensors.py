"""Safetensors files of NumPy arrays, BF16 and FP8 included."""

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
