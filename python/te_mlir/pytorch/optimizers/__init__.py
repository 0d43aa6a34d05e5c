"""Optimizers with the interface of `transformer_engine.pytorch.optimizers`."""

from te_mlir.pytorch.optimizers._fused_adam import FusedAdam
from te_mlir.pytorch.optimizers._fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedSGD"]
