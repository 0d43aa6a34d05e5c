"""What Transformer Engine writes in Triton. Here it is plans, like everything else."""

from te_mlir.pytorch.triton import mhc

__all__ = ["mhc"]
