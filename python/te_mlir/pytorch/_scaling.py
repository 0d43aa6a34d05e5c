"""The state of delayed scaling, and the moments at which the plans update it."""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from te_mlir.pytorch._parallel import find_group

SLOTS_PER_GEMM = 3
# Of fp8_output and fp8_grad. They come last, so a plan without them reads the state's start.
_RESULT_SLOTS = 2
_HISTORY_CAPACITY = 1024
_IS_DISTRIBUTED_AVAILABLE = dist.is_available()


class ScalingState:
    """Plain tensors, not buffers: neither `module.half()` nor DDP's broadcast may touch them."""

    def __init__(self, gemms: int, fp8_results: bool = False) -> None:
        slots = SLOTS_PER_GEMM * gemms + (_RESULT_SLOTS if fp8_results else 0)
        self.scale = torch.ones(slots, dtype=torch.float32, device="cpu")
        # Its start is [slots, length].
        self.storage = torch.zeros(slots * _HISTORY_CAPACITY, dtype=torch.float32, device="cpu")
        self.length = 0

    @property
    def history(self) -> torch.Tensor:
        slots = len(self.scale)
        return self.storage[: slots * self.length].view(slots, self.length)

    def prepare(self, device: torch.device, length: int) -> None:
        if length == self.length and self.scale.device == device:
            return
        with torch.inference_mode(False):
            self.scale, self.storage = self.scale.to(device), self.storage.to(device)
            if length != self.length:
                size = max(len(self.storage), len(self.scale) * length)
                self.storage, self.length = self.storage.new_zeros(size), length

    def prepare_to_read(self, device: torch.device, length: int) -> None:
        """For a call that records nothing. It needs room for its history, but can have any."""
        has_room = self.length and len(self.scale) * length <= len(self.storage)
        self.prepare(device, self.length if has_room else length)


# The states that have recorded amaxes, each with its group, update_scales and that one's slots.
_pending: dict[ScalingState, tuple[str | None, Callable[[ScalingState], None], int]] = {}


def mark_recorded(
    state: ScalingState, group: str | None, update: Callable[[ScalingState], None], slots: int
) -> None:
    if state not in _pending or _pending[state][2] <= slots:
        _pending[state] = group, update, slots


def awaits_update(state: ScalingState | None) -> bool:
    return state in _pending


def _reduce_amaxes(states: list[ScalingState], name: str) -> None:
    group = find_group(name) if name else None
    if dist.get_world_size(group) == 1:
        return
    amaxes = [state.history[:, 0] for state in states]
    joined = torch.cat(amaxes)
    dist.all_reduce(joined, dist.ReduceOp.MAX, group)
    torch._foreach_copy_(amaxes, torch.split(joined, [len(each) for each in amaxes]))


def update_scales() -> None:
    """Rolls the slots that have a pending amax, with one all-reduce for each group."""
    if not _pending:
        return
    pending = _pending.copy()
    _pending.clear()
    if _IS_DISTRIBUTED_AVAILABLE and dist.is_initialized():
        groups: dict[str, list[ScalingState]] = {}
        for state, (group, _, _) in pending.items():
            if group is not None:
                groups.setdefault(group, []).append(state)
        for name, states in groups.items():
            _reduce_amaxes(states, name)
    for state, (_, update, _) in pending.items():
        update(state)


class _FinalUpdate:
    """Only its backward pass holds it, so one that fails does not keep the next from updating."""

    queued: "weakref.ref[_FinalUpdate] | None" = None

    def __call__(self) -> None:
        _FinalUpdate.queued = None
        update_scales()


def update_after_backward() -> None:
    """At the end of the running backward pass, unless one around it has been asked already."""
    queued = _FinalUpdate.queued
    if queued is None or queued() is None:
        update = _FinalUpdate()
        _FinalUpdate.queued = weakref.ref(update)
        torch.autograd.Variable._execution_engine.queue_callback(update)
