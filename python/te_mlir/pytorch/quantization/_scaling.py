"""The state of delayed scaling, and how it is carried from one recipe to another."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from te_mlir.pytorch.quantization._joint_updates import ScaleUpdate
    from te_mlir.pytorch.quantization._scale_updates import HeldUpdates, ScaleUpdateQueue

SLOTS_PER_GEMM = 3
# Of fp8_output and fp8_grad. They come last, so a plan without them reads the state's start.
_RESULT_SLOTS = 2
_HISTORY_CAPACITY = 1024
_LARGEST = torch.finfo(torch.float32).max
_MANTISSA = (1 << 23) - 1


class ScalingRule(NamedTuple):
    """How a plan makes scales of amaxes: each scale is its slot's limit over an amax."""

    length: int
    # Of the forward tensors, and of the gradients.
    limits: tuple[float, float]
    most_recent: bool
    # A grouped GEMM has the slots of all its inputs, then of its weights, then of its gradients.
    groups: int


class Updater(Protocol):
    """A call whose plan can update the first `slots` of a state."""

    slots: int
    communicates: bool

    @property
    def scale_update(self) -> "ScaleUpdate | None":
        """What `update_scales` computes, unless it communicates."""

    def update_scales(self, state: "ScalingState") -> None: ...


class Snapshot:
    """The state as a call saw it. It shares the state's tensors until those are about to change."""

    def __init__(self, scale: Tensor, storage: Tensor) -> None:
        self.scale, self.storage = scale, storage

    def take_snapshot(self) -> "Snapshot":
        return self


class ScalingState:
    """Plain tensors, not buffers: neither `module.half()` nor DDP's broadcast may touch them."""

    # What the scales were learnt under. A checkpoint does not say.
    _rule: ScalingRule | None = None
    # These belong to this object, and not to its copies.
    _snapshot: "weakref.ref[Snapshot] | None" = None
    updater: Updater | None = None
    update_queue: "ScaleUpdateQueue | None" = None
    # The last capture by a library in which it recorded amaxes.
    capture: "HeldUpdates | None" = None
    # The name of the process group over which amaxes are reduced; "" is the world.
    group: str | None = None
    # Counts the states that have been loaded into it.
    loads = 0
    # A checkpoint has given it a length, which may be 0.
    has_loaded_length = False
    # The caller got the storage as a history while `length` was 0, and may have written to it.
    _is_exposed = False

    def __init__(self, gemms: int, fp8_results: bool = False) -> None:
        slots = SLOTS_PER_GEMM * gemms + (_RESULT_SLOTS if fp8_results else 0)
        with torch.inference_mode(False):
            self.scale = torch.ones(slots, dtype=torch.float32, device="cpu")
            # Its start is [slots, length].
            self.storage = self.scale.new_zeros(slots * _HISTORY_CAPACITY)
        self.length = 0
        self._own_writes = self._count_writes()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_snapshot", "updater", "update_queue", "capture"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own_writes = self._count_writes()

    def create_alike(self) -> "ScalingState":
        gemms, results = divmod(len(self.scale), SLOTS_PER_GEMM)
        return ScalingState(gemms, fp8_results=results > 0)

    @property
    def history(self) -> Tensor:
        slots = len(self.scale)
        return self.storage[: slots * self.length].view(slots, self.length)

    def expose_history(self) -> Tensor:
        """For the caller to read and write. Until it has a length, it fills the storage."""
        if self.length or self.has_loaded_length:
            return self.history
        self._is_exposed = True
        return self.storage.view(len(self.scale), -1)

    def adopt_written_history(self, length: int = 0) -> None:
        """Keeps what the caller wrote before there was a length. `length` is the recipe's."""
        if self.length or not self._is_exposed or not self.storage.any():
            return
        written = self.storage.view(len(self.scale), -1)
        self.length, self._is_exposed = written.shape[1], False
        # A history of the recipe's length, followed by zeros, is how a state_dict has it.
        if 0 < length < self.length and not written[:, length:].any():
            self.storage[: len(written) * length] = written[:, :length].flatten().clone()
            self.length = length
        # The scales were not learnt from it, so a first recipe must not convert them.
        self._own_writes -= 1

    def prepare(self, device: torch.device, length: int) -> None:
        """For scales that were just written from outside, and the history that will follow them."""
        self._place(device, length)
        self._rule, self._own_writes, self.loads = None, self._count_writes(), self.loads + 1

    def reset(self, slots: slice = slice(None)) -> None:
        """Makes them cold. Scales that were learnt for other weights would clip the new ones."""
        self.adopt_written_history()
        detach_snapshots([self])
        by_hand = self._count_writes() - self._own_writes
        self.scale[slots].fill_(1)
        self.history[slots].zero_()
        self._own_writes, self.loads = self._count_writes() - by_hand, self.loads + 1

    def prepare_to_record(self, device: torch.device, rule: ScalingRule) -> None:
        """Keeps what was learnt under another rule. Scales that the caller has set stay."""
        if rule == self._rule and self.scale.device == device:
            return
        self.adopt_written_history(rule.length)
        self._place(device, self.length)
        is_learnt = self.length and self._own_writes == self._count_writes()
        if is_learnt and rule != self._rule:
            detach_snapshots([self])
            with torch.inference_mode(False):
                self.scale.copy_(
                    self._convert(self._rule, rule) if self._rule else self._infer(rule)
                )
            self._own_writes = self._count_writes()
        self._place(device, rule.length)
        self._rule, self.updater = rule, None

    def prepare_to_read(self, device: torch.device, length: int) -> "ScalingState | Snapshot":
        """For a call that records nothing, and so must not shorten the history."""
        self.adopt_written_history(length)
        self._place(device, self.length or length)
        if length == self.length:
            return self
        return Snapshot(self.scale.clone(), self._resize(length, length))

    def take_snapshot(self) -> Snapshot:
        snapshot = self._snapshot() if self._snapshot else None
        if snapshot is None:
            snapshot = Snapshot(self.scale, self.storage)
            self._snapshot = weakref.ref(snapshot)
        return snapshot

    def update(self) -> None:
        if self.updater:
            self.updater.update_scales(self)
            self.note_update()

    def note_update(self) -> None:
        """Its scales are now learnt ones, whatever was written to them before."""
        self._own_writes = self._count_writes()

    def _count_writes(self) -> int:
        """Those of PyTorch's operators. A plan's are not counted."""
        return 0 if self.scale.is_inference() else self.scale._version

    def _place(self, device: torch.device, length: int) -> None:
        if length == self.length and self.scale.device == device:
            return
        detach_snapshots([self])
        by_hand = self._count_writes() - self._own_writes
        with torch.inference_mode(False):
            self.scale, self.storage = self.scale.to(device), self.storage.to(device)
            if length != self.length:
                capacity = max(len(self.storage) // len(self.scale), length)
                self.storage, self.length = self._resize(length, capacity), length
        self._own_writes, self.updater = self._count_writes() - by_hand, None

    def _resize(self, length: int, capacity: int) -> Tensor:
        """A storage with the pending amaxes, and as many of the newest as fit."""
        slots, kept = len(self.scale), min(length, self.length) - 1
        storage = self.storage.new_zeros(slots * capacity)
        if kept >= 0:
            old, new = self.history, storage[: slots * length].view(slots, length)
            new[:, 0], new[:, length - kept :] = old[:, 0], old[:, self.length - kept :]
        return storage

    def _get_limits(self, rule: ScalingRule) -> Tensor:
        """Made on the device, since a copy from the host waits and cannot be captured."""
        forward, backward = rule.limits
        limits, results = torch.full_like(self.scale, forward), len(self.scale) % SLOTS_PER_GEMM
        gemms = limits[: len(limits) - results].view(-1, SLOTS_PER_GEMM, rule.groups)
        gemms[:, -1].fill_(backward)
        if results:
            limits[-1:].fill_(backward)
        return limits

    def _convert(self, old: ScalingRule, new: ScalingRule) -> Tensor:
        """Limits differ by powers of two, so this gives what `new` would have learnt."""
        converted = self.scale * (self._get_limits(new) / self._get_limits(old))
        is_cold = (self.scale == 1) & (self.history[:, -1] == 0 if self.length > 1 else True)
        return torch.where(is_cold, self.scale, converted.clamp(max=_LARGEST))

    def _infer(self, rule: ScalingRule) -> Tensor:
        """The scales under `rule`, of those that the history shows to have been learnt."""
        if self.length < 2:
            return self.scale
        limits, past = self._get_limits(rule), self.history[:, 1:].nan_to_num(0, 0, 0)
        by_largest, by_newest = limits / past.amax(1), limits / past[:, -1]
        wanted = by_newest if rule.most_recent else by_largest
        is_learnt = _share_mantissa(self.scale, by_largest) | _share_mantissa(self.scale, by_newest)
        if not rule.most_recent:
            # The amax of a scale may just have left a full history. It was larger than those that
            # stay, so a smaller scale proves no change, and a larger one does.
            is_learnt = torch.where(past[:, 0] > 0, self.scale > wanted, is_learnt)
        return torch.where(is_learnt & wanted.isfinite(), wanted, self.scale)


def _share_mantissa(scale: Tensor, other: Tensor) -> Tensor:
    return other.isfinite() & ((scale.view(torch.int32) ^ other.view(torch.int32)) & _MANTISSA == 0)


def detach_snapshots(states: Iterable[ScalingState]) -> None:
    """Gives the snapshots of states that are about to change their own tensors, in one launch."""
    snapshots = []
    for state in states:
        if state._snapshot and (snapshot := state._snapshot()):
            snapshots.append(snapshot)
        state._snapshot = None
    if snapshots:
        shared = [tensor for each in snapshots for tensor in (each.scale, each.storage)]
        copies = iter(torch._foreach_mul(shared, 1))
        for snapshot in snapshots:
            snapshot.scale, snapshot.storage = next(copies), next(copies)
