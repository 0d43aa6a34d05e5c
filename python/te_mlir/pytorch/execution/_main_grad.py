"""fuse_wgrad_accumulation: gradients that go to a weight's main_grad, and not to autograd."""

import functools
from collections.abc import Collection, Sequence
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


def is_narrow(weight: Tensor) -> bool:
    """Whether its main_grad has its own 16-bit type."""
    main_grad = getattr(weight, "main_grad", None)
    return main_grad is not None and main_grad.dtype == weight.dtype != torch.float32


class MainGrad:
    """Where the gradient of an operand goes, which is one weight or a stack of them."""

    def __init__(
        self, weights: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, taken: set[int]
    ) -> None:
        """`taken` collects the addresses that a plan writes, since tied weights share one."""
        self._weights, self._shape = weights, shape
        if any(getattr(getattr(w, "main_grad", None), "shape", None) != w.shape for w in weights):
            raise RuntimeError("fuse_wgrad_accumulation needs a weight.main_grad of the same shape")
        self._overwrites = [
            vars(weight).pop(_OVERWRITE, False) or getattr(weight, "overwrite_main_grad", False)
            for weight in weights
        ]
        device = weights[0].device
        own = view_as_stack([w.main_grad for w in weights])
        self._is_in_place = (
            own is not None and (own.dtype, own.device) == (dtype, device) and is_dense(own)
        )
        if self._is_in_place:
            addresses = [weight.main_grad.data_ptr() for weight in weights]
            self._is_in_place = taken.isdisjoint(addresses)
            taken.update(addresses)
        if own is None or not self._is_in_place:
            own = torch.empty(len(weights), *weights[0].shape, dtype=dtype, device=device)
        self.gradient = own

    @property
    def has_earlier_sums(self) -> bool:
        return self._is_in_place and not all(self._overwrites)

    def clear_stale(self) -> None:
        """Makes adding to all of `gradient` right."""
        if not self._is_in_place:
            self.gradient.zero_()
            return
        for weight, overwrites in zip(self._weights, self._overwrites, strict=True):
            if overwrites:
                weight.main_grad.zero_()

    def take(self, computed: Tensor) -> Tensor | None:
        """As `finish`, for a gradient that no plan has written to `gradient`."""
        self._is_in_place, self.gradient = False, computed.view_as(self.gradient)
        return self.finish()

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


@functools.cache
def _get_flag(adds: bool, device: torch.device) -> Tensor:
    return torch.tensor(adds, dtype=torch.int32, device=device)


def prepare_sums(sums: Collection[MainGrad], device: torch.device) -> Tensor:
    """A plan adds to all its sums or overwrites all. Returns the input that tells it which."""
    if adds := any(each.has_earlier_sums for each in sums):
        for each in sums:
            each.clear_stale()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A capture allows no copy from the host.
        return torch.full((), adds, dtype=torch.int32, device=device)
    return _get_flag(adds, device)
