"""TE-MLIR: a compiler for transformer blocks in FP8 and FP4.

Importing it loads no framework and no CUDA library. See `te_mlir.pytorch` for the modules.
"""

from te_mlir import runtime
from te_mlir._alias import alias_transformer_engine
from te_mlir._compile import compile
from te_mlir._native import CompileError

__all__ = ["CompileError", "alias_transformer_engine", "compile", "runtime"]
