"""For a library that captures modules in CUDA graphs by itself, and replays those.

A replay runs no Python. So a capture leaves out the updates of the scales, and the library says
when they are due.
"""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from te_mlir.common.recipe import Recipe
from te_mlir.pytorch._context import thread_state
from te_mlir.pytorch.execution._weight_cache import WeightCache
from te_mlir.pytorch.modules._base import GemmModule
from te_mlir.pytorch.quantization._scale_updates import (
    HeldUpdates,
    ScaleUpdateQueue,
    is_in_backward,
)
from te_mlir.pytorch.quantization._scaling import ScalingState, detach_snapshots

# The captures that have been replayed, each with the queue of the thread that did it.
_replayed: weakref.WeakKeyDictionary[HeldUpdates, ScaleUpdateQueue] = weakref.WeakKeyDictionary()


def set_capture_start() -> None:
    """Until `set_capture_end`, no scale is updated, and `is_first_microbatch` counts as None."""
    if isinstance(thread_state.update_queue, HeldUpdates):
        raise RuntimeError("a capture has started already")
    thread_state.update_queue = HeldUpdates(thread_state.update_queue)
    WeightCache.is_bypassed = True


def set_capture_end() -> None:
    """Forgets the amaxes that have been recorded since `set_capture_start`."""
    if not isinstance(held := thread_state.update_queue, HeldUpdates):
        raise RuntimeError("no capture has started")
    thread_state.update_queue, WeightCache.is_bypassed = held.release(), False
    _replayed.clear()
    for state in held.noted:
        state.capture = held


def note_replay(state: ScalingState) -> None:
    """Queues it with all that were captured with it, since `ops` have states that no module shows.

    Only the slots that a graph has written get an update.
    """
    queue = thread_state.update_queue
    if (held := state.capture) is not None:
        _replayed[held] = queue
        held.hand_to(queue)


def update_replayed() -> None:
    """After a backward graph. Inside a backward pass, it waits for the end of that."""
    for held, queue in _replayed.items():
        held.hand_to(queue)
        if is_in_backward():
            queue.update_after_backward()
        else:
            queue.update()


class SavedScales(NamedTuple):
    scale: Tensor
    history: Tensor


def _list_states(modules: Iterable[nn.Module]) -> list[ScalingState]:
    parts = (part for module in modules for part in module.modules())
    return [*dict.fromkeys(part._scaling for part in parts if isinstance(part, GemmModule))]


def save_fp8_tensors(
    modules: Iterable[nn.Module], recipe: Recipe | None = None
) -> list[SavedScales]:
    """Copies of the delayed scales in those modules. They are the same whatever the recipe."""
    return [SavedScales(each.scale.clone(), each.history.clone()) for each in _list_states(modules)]


def restore_fp8_tensors(modules: Iterable[nn.Module], fp8_tensors: list[SavedScales]) -> None:
    """In place, since a graph may hold their addresses."""
    states = _list_states(modules)
    if [each.scale.shape for each in states] != [each.scale.shape for each in fp8_tensors]:
        raise ValueError("fp8_tensors were saved from other modules")
    pairs = [*zip(states, fp8_tensors, strict=True)]
    if any(saved.history.shape[1] not in (0, state.length) for state, saved in pairs):
        raise ValueError("the length of an amax history has changed since fp8_tensors were saved")
    detach_snapshots(states)
    with torch.no_grad():
        for state, saved in pairs:
            state.scale.copy_(saved.scale)
            state.history[:] = saved.history.to(state.scale.device) if saved.history.numel() else 0
            state.note_update()
