"""The `nn.Module` classes: their options, their parameters and their saved state.

This package is internal; `te_mlir.pytorch` exports the public names.
"""

__all__: list[str] = []
