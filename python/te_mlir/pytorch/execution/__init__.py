"""Runs a layer's plan under autograd, tracers and process groups.

This package is internal; `te_mlir.pytorch` exports the public names.
"""

__all__: list[str] = []
