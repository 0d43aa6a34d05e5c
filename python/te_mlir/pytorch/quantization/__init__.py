"""Quantized tensors and weights, and the state of delayed scaling.

This package is internal; `te_mlir.pytorch` exports the public names.
"""

__all__: list[str] = []
