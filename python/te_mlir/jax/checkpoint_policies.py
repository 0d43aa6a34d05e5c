"""Policies for `jax.checkpoint`. JAX's own for dots do not see the GEMMs within a plan."""

from typing import Any

import jax

from te_mlir.jax._programs import Handle

__all__ = [
    "checkpoint_dots_and_te_gemms",
    "dots_and_te_gemms_with_no_batch_dims",
    "te_gemms_saveable",
]


def te_gemms_saveable(prim: Any, *_: Any, **parameters: Any) -> bool:
    """Saves all that a plan with a GEMM gives: its result, and what it keeps for backward."""
    handle = parameters.get("handle")
    return isinstance(handle, Handle) and handle.has_gemms


checkpoint_dots_and_te_gemms = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_saveable, te_gemms_saveable
)
dots_and_te_gemms_with_no_batch_dims = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable, te_gemms_saveable
)
