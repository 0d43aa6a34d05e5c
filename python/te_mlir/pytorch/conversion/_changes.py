"""Tells whether a weight has been written to, so that its quantized copy can be kept.

A tensor's version misses writes through `.data`, as when an adapter is merged, and those of fused
optimizers. But PyTorch ends a storage's copy-on-write state before it gives any writer the address.
So a lazy clone that is dropped at once leaves a mark that costs no copy, and that a write removes.

CUDA's multi-tensor kernels are the exception, since they write through addresses for reading. An
optimizer's step is therefore seen by a hook, and `_foreach` operators on `.data` are not seen.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

_core: Any = torch._C
# An object for each storage, which is replaced when its mark is found gone. Weights can share one.
_epochs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        for parameter in filter(can_mark, group["params"]):
            if parameter.requires_grad or parameter.grad is not None:
                _epochs.pop(parameter.untyped_storage(), None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))  # type: ignore[no-untyped-call]


def read_stamp(tensor: Tensor) -> Hashable:
    """Two stamps are equal only if the tensor had the same values at both times."""
    _watch_optimizers()
    storage = tensor.untyped_storage()
    if not _core._is_cow_tensor(tensor) or storage not in _epochs:
        _epochs[storage] = object()
    return _epochs[storage], tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version


def mark(tensors: Sequence[Tensor]) -> None:
    """Call it after a plan has taken their addresses, and with nothing else since `read_stamp`."""
    for tensor in filter(can_mark, tensors):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            # Mapped or shared memory, to which others can write unseen.
            continue


def can_mark(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and not tensor.is_inference()
