"""Finds the CUDA libraries that a framework's wheels brought, which no loader's path has."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path

# Each after those that it needs.
_SONAMES = {
    "nvrtc": ("libnvrtc.so.13",),
    "runtime": ("libcudart.so.13", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9"),
    "nccl": ("libnccl.so.2",),
}


def list_wheel_folders() -> list[Path]:
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


@functools.cache
def open_cuda_libraries(purpose: str) -> None:
    """Native code uses the copy that the process has. It reports any that is still missing."""
    folders = list_wheel_folders()
    for soname in _SONAMES[purpose]:
        copies = [(str(folder / soname), os.RTLD_LOCAL) for folder in folders]
        for path, mode in [(soname, os.RTLD_NOLOAD), *copies]:
            with contextlib.suppress(OSError):
                ctypes.CDLL(path, mode)
                break
