"""fuse_wgrad_accumulation: gradients that go to a weight's main_grad, and not to autograd."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch.execution._tensors import is_dense, view_as_stack

# Set on a weight by a first microbatch, and cleared by the first gradient that arrives after it.
_OVERWRITE = "_te_overwrite_main_grad"
# By their shape, type and device.
_dummies: dict[tuple[tuple[int, ...], torch.dtype, torch.device], Tensor] = {}


def start_step(weight: Tensor) -> None:
    setattr(weight, _OVERWRITE, True)


def wants_dummy(weight: Tensor) -> bool:
    """Megatron's hooks wait for a gradient, and do not read it."""
    return hasattr(weight, "grad_added_to_main_grad")


def _get_dummy(shape: Sequence[int], weights: Sequence[Tensor]) -> Tensor:
    """Zeros. Weights share them, since writing them anew takes as long as casting the weight."""
    key = tuple(shape), weights[0].dtype, weights[0].device
    # With that mark, the hook does read it, after other uses of the weight have added to it.
    is_read = any(getattr(weight, "zero_out_wgrad", False) for weight in weights)
    if not is_read and key in _dummies and not _dummies[key]._version:
        return _dummies[key].detach()
    zeros = torch.zeros(key[0], dtype=key[1], device=key[2])
    is_captured = zeros.is_cuda and torch.cuda.is_current_stream_capturing()
    if not (is_read or is_captured or zeros.is_inference()):
        # Unlike `detach`, this starts a new count of writes.
        zeros = _dummies[key] = zeros.data
    return zeros.detach()


def is_dummy(gradient: Tensor) -> bool:
    known = _dummies.get((tuple(gradient.shape), gradient.dtype, gradient.device))
    return known is not None and type(gradient) is Tensor and gradient.is_set_to(known)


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
        return _get_dummy(self._shape, waiting) if waiting else None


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
