"""Drives the command-line programs from tests, with NumPy arrays as tensors."""

from harness.backends import Backend, compile_program, source_file
from harness.comparisons import assert_close, assert_identical, relative_error
from harness.programs import EXAMPLES, MODELS, PREFIX, PROGRAMS, ROOT, error_of, program, run
from harness.tensors import BF16, E4M3, E5M2, load, normal, save

__all__ = [
    "BF16",
    "E4M3",
    "E5M2",
    "EXAMPLES",
    "MODELS",
    "PREFIX",
    "PROGRAMS",
    "ROOT",
    "Backend",
    "assert_close",
    "assert_identical",
    "compile_program",
    "error_of",
    "load",
    "normal",
    "program",
    "relative_error",
    "run",
    "save",
    "source_file",
]
