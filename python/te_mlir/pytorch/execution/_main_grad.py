"""fuse_wgrad_accumulation: gradients that go to a weight's main_grad, and not to autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch.execution._tensors import is_dense, view_as_stack

# Set on a weight by a first microbatch, and cleared by the first gradient that arrives after it.
_OVERWRITE = "_te_overwrite_main_grad"


def start_step(weight: Tensor) -> None:
    setattr(weight, _OVERWRITE, True)


def wants_dummy(weight: Tensor) -> bool:
    """Megatron's hooks wait for a gradient, and do not read it."""
    return hasattr(weight, "grad_added_to_main_grad")


class MainGrad:
    """Where the FP32 gradient of an operand goes, which is one weight or a stack of them."""

    def __init__(self, weights: Sequence[Any], shape: Sequence[int]) -> None:
        self._weights, self._shape = weights, shape
        if any(getattr(getattr(w, "main_grad", None), "shape", None) != w.shape for w in weights):
            raise RuntimeError("fuse_wgrad_accumulation needs a weight.main_grad of the same shape")
        self._overwrites = [
            vars(weight).pop(_OVERWRITE, False) or getattr(weight, "overwrite_main_grad", False)
            for weight in weights
        ]
        device = weights[0].device
        own = view_as_stack([w.main_grad for w in weights]) if all(self._overwrites) else None
        self._is_in_place = (
            own is not None and (own.dtype, own.device) == (torch.float32, device) and is_dense(own)
        )
        if own is None or not self._is_in_place:
            own = torch.empty(len(weights), *weights[0].shape, dtype=torch.float32, device=device)
        self.gradient = own

    def finish(self) -> Tensor | None:
        """Returns what autograd gets in place of the gradient."""
        if not self._is_in_place:
            for weight, overwrites, gradient in zip(
                self._weights, self._overwrites, self.gradient, strict=True
            ):
                (weight.main_grad.copy_ if overwrites else weight.main_grad.add_)(gradient)
        waiting = [weight for weight in self._weights if wants_dummy(weight)]
        for weight in waiting:
            weight.grad_added_to_main_grad = True
        return self.gradient.new_zeros(self._shape, dtype=waiting[0].dtype) if waiting else None
