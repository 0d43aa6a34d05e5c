"""When delayed scales are updated, and how ranks first agree on their amaxes."""

import math
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from te_mlir.pytorch.execution._parallel import find_group
from te_mlir.pytorch.quantization._joint_updates import FEWEST_STATES, update_jointly
from te_mlir.pytorch.quantization._scaling import ScalingState, Updater, detach_snapshots

_IS_DISTRIBUTED_AVAILABLE = dist.is_available()
# A CUDA graph updates the states that other ranks may have run, so it needs them for good.
_captured: set[ScalingState] = set()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _AmaxBucket:
    """The place of each state in a group's all-reduce, whether or not this rank has just run it.

    Each rank frees a module at a time of its own. So a place stays, filled with zeros, until the
    ranks meet to admit new states.
    """

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[ScalingState], int]] = []
        self._members: weakref.WeakSet[ScalingState] = weakref.WeakSet()

    def _admit(self, new: list[ScalingState], group: Any, device: torch.device) -> None:
        sizes = [len(state.scale) for state in new]
        are_alive = [state() is not None for state, _ in self._places]
        own = torch.tensor([len(new), sum(sizes), *are_alive], device=device)
        gathered = own.repeat(dist.get_world_size(group), 1)
        dist.all_gather(list(gathered), own, group)
        modules, slots, *are_alive_by_rank = gathered.T.tolist()
        if len(set(zip(modules, slots, strict=True))) > 1:
            raise RuntimeError(
                f"the ranks of amax_reduction_group ran {modules} modules for the first time, with "
                f"{slots} scales; name a group whose ranks share them, or set reduce_amax=False"
            )
        pairs = zip(self._places, are_alive_by_rank, strict=True)
        self._places = [place for place, flags in pairs if any(flags)]
        self._places += zip(map(weakref.ref, new), sizes, strict=True)
        self._members.update(new)

    def reduce(self, ran: list[ScalingState], group: Any) -> list[ScalingState]:
        """Returns the states that have taken part."""
        first, has_run = ran[0], set(ran)
        device = first.scale.device
        if new := [state for state in ran if state not in self._members]:
            self._admit(new, group, device)
        states = [state() for state, _ in self._places]
        amaxes = {
            state: state.history[:, 0]
            for state in states
            if state and (state in has_run or _can_follow(state, first))
        }
        sizes = [size for _, size in self._places]
        joined = torch.cat(
            [
                amaxes[state].to(device) if state in amaxes else first.scale.new_zeros(size)
                for state, size in zip(states, sizes, strict=True)
            ]
        )
        # Whether a NaN wins a maximum depends on the order, which is not the same on each rank.
        dist.all_reduce(joined.nan_to_num_(math.inf, math.inf), dist.ReduceOp.MAX, group)
        parts = dict(zip(states, joined.split(sizes), strict=True))  # type: ignore[no-untyped-call]
        torch._foreach_copy_([*amaxes.values()], [parts[state] for state in amaxes])
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured.update(amaxes)
        return [*amaxes]


def _can_follow(skipped: ScalingState, ran: ScalingState) -> bool:
    """An update that communicates cannot, since its peers may have freed the module."""
    is_alike = skipped.update_queue is ran.update_queue and skipped.group == ran.group
    return is_alike and skipped.updater is not None and not skipped.updater.communicates


class ScaleUpdateQueue:
    """The states with amaxes from one thread's forward passes, or from their backward passes."""

    def __init__(self) -> None:
        self.pending: dict[ScalingState, None] = {}
        self._buckets: weakref.WeakKeyDictionary[Any, _AmaxBucket] = weakref.WeakKeyDictionary()
        self._queued: weakref.ref[Any] | None = None

    def add(self, state: ScalingState, group: str | None, updater: Updater) -> None:
        if state.updater is None or state.updater.slots <= updater.slots:
            state.updater = updater
        state.update_queue, state.group = self, group
        self.pending[state] = None

    def update(self) -> None:
        """Rolls the slots that have a pending amax, with one all-reduce for each group."""
        if not self.pending:
            return
        states, self.pending = self.pending, {}
        if _IS_DISTRIBUTED_AVAILABLE and dist.is_initialized():
            states |= dict.fromkeys(self._reduce(states))
        detach_snapshots(states)
        if len(states) >= FEWEST_STATES:
            update_jointly(states)
            return
        for state in states:
            state.update()

    def _reduce(self, states: Collection[ScalingState]) -> list[ScalingState]:
        by_group: dict[Any, list[ScalingState]] = {}
        for name in dict.fromkeys(state.group for state in states if state.group is not None):
            group = find_group(name) if name else dist.group.WORLD
            if dist.get_world_size(group) > 1:
                by_group.setdefault(group, []).extend(s for s in states if s.group == name)
                if group not in self._buckets:
                    self._buckets[group] = _AmaxBucket()
        # In the order of the first step, which is the same on all ranks.
        buckets = [(group, each) for group, each in self._buckets.items() if group in by_group]
        return [state for at, bucket in buckets for state in bucket.reduce(by_group[at], at)]

    def update_after_backward(self) -> None:
        """At the end of the running backward pass, unless one around it has been asked already."""
        if self._queued and self._queued():
            return

        def finish() -> None:
            self._queued = None
            self.update()

        # Only its pass holds it, so one that fails does not keep the next from updating.
        self._queued = weakref.ref(finish)
        torch.autograd.Variable._execution_engine.queue_callback(finish)


class HeldUpdates(ScaleUpdateQueue):
    """Stands in for `outer` during a capture. It notes the states that record, and updates none."""

    def __init__(self, outer: ScaleUpdateQueue) -> None:
        super().__init__()
        self.noted: dict[ScalingState, tuple[str | None, Updater]] = {}
        self._outer = outer
        self._amaxes: dict[ScalingState, torch.Tensor | None] = {}

    def add(self, state: ScalingState, group: str | None, updater: Updater) -> None:
        # What is captured does not run: it changes no amax, and could copy none.
        is_captured = state.scale.is_cuda and torch.cuda.is_current_stream_capturing()
        if self._amaxes.get(state) is None:
            self._amaxes[state] = None if is_captured else state.history[:, 0].clone()
        if state not in self.noted or self.noted[state][1].slots <= updater.slots:
            self.noted[state] = group, updater
        state.update_queue = self

    def update(self) -> None:
        """A replay leaves it to the caller's queue."""

    def update_after_backward(self) -> None:
        """As for `update`."""

    def hand_to(self, queue: ScaleUpdateQueue) -> None:
        if not queue.pending.keys() >= self.noted.keys():
            for state, (group, updater) in self.noted.items():
                queue.add(state, group, updater)

    def release(self) -> ScaleUpdateQueue:
        """Gives the states their pending amaxes and their queue back, and returns that."""
        for state, amaxes in self._amaxes.items():
            state.update_queue = self._outer
            if amaxes is not None:
                state.history[:, 0] = amaxes
        return self._outer
