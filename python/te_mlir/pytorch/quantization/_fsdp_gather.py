"""Makes FSDP2 gather the weights of quantized_model_init as codes.

The shards are ordinary tensors, so optimizers and checkpoints need not know. FSDP2 looks for two
functions on a shard, and calls them before and after its all-gather.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_mlir.pytorch.quantization._quantized_weight import QuantizedWeight, create_parameters
from te_mlir.pytorch.quantization._stored_weights import Gemm, StoredWeights
from te_mlir.pytorch.quantization._weight_tracker import QuantizedWeightTracker
from te_mlir.pytorch.quantization._wire_format import WireFormat, agree_on_amaxes


def _has_equal_runs(weight: Any) -> bool:
    """Whether it is a DTensor of which each rank holds equally many whole rows."""
    placements = getattr(weight, "placements", ())
    axes = [at for at, each in enumerate(placements) if not each.is_replicate()]
    if len(axes) != 1 or not placements[axes[0]].is_shard(0):
        return False
    return not len(weight) % weight.device_mesh.size(axes[0])


class FsdpGather:
    """That of one module. `slots` has the holder and the name of each weight, by its path."""

    def __init__(
        self,
        tracker: QuantizedWeightTracker,
        gemms: Sequence[Gemm],
        slots: Mapping[str, tuple[nn.Module, str]],
    ) -> None:
        self._tracker = tracker
        self._gemms = {path: gemm for gemm in gemms for path in gemm.weights}
        self._slots = {path: (holder._parameters, name) for path, (holder, name) in slots.items()}
        self._shapes = {path: own[name].shape for path, (own, name) in self._slots.items()}  # type: ignore[union-attr]
        self._wires = {
            gemm: WireFormat.describe(tracker.setting, gemm, self._shapes) for gemm in gemms
        }
        self._starts: dict[str, int] = {}
        for gemm in gemms:
            sizes = [self._shapes[path].numel() for path in gemm.weights]
            self._starts |= {path: sum(sizes[:at]) for at, path in enumerate(gemm.weights)}
        # Weights that the user has replaced, as by tying them to an embedding.
        self.replaced: set[str] = set()
        self._shards: dict[str, Any] = {}
        # What FSDP2 frees and allocates again, and the parameters that stand for it.
        self._storage: StoredWeights | None = None
        self._whole: dict[str, QuantizedWeight] = {}
        # FSDP2 goes by parameters, but the weights of a GEMM are cast together.
        self._to_send: dict[str, tuple[Tensor, Tensor]] = {}
        self._received: dict[Gemm, dict[str, Tensor]] = {}

    def note(self, path: str, parameter: Tensor) -> None:
        """Of each parameter that the module is given, or that has been moved."""
        if path not in self._gemms or not all(self._wires.values()):
            return
        if _has_equal_runs(parameter) and path not in self.replaced:
            shard: Any = parameter
            self._shards[path] = shard
            vars(shard._local_tensor).update(
                fsdp_pre_all_gather=functools.partial(self._send, path),
                fsdp_post_all_gather=functools.partial(self._receive, path),
            )

    def _send(
        self, path: str, mesh: Any, size: Any, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], Tensor | None]:
        def read(name: str) -> Tensor:
            shard: Tensor = self._shards[name]._local_tensor
            return shard.to(mesh.device_type, policy.param_dtype or shard.dtype)

        # A module runs on codes only if all its weights are codes.
        if len(self._shards) < len(self._gemms):
            return (read(path),), None
        if path not in self._to_send:
            gemm, rank = self._gemms[path], mesh.get_local_rank()
            wire, shards = self._wires[gemm], {name: read(name) for name in gemm.weights}
            assert wire
            parts = [(x.flatten(), self._starts[at] + rank * x.numel()) for at, x in shards.items()]
            amaxes = wire.find_amaxes(parts, shards[path].device)
            scales = wire.find_scales(*agree_on_amaxes([amaxes], mesh.get_group()))
            for (name, shard), part in zip(shards.items(), parts, strict=True):
                self._to_send[name] = wire.encode(*part, scales).view(shard.shape), scales
        codes, scales = self._to_send.pop(path)
        return (codes,), scales

    def _receive(
        self,
        path: str,
        gathered: Sequence[Tensor],
        scales: Tensor | None,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Sequence[Tensor]] | None:
        if scales is None:
            return (gathered[0], ()) if out is None else None
        if scales.is_cuda:
            # They were made on the stream that prepares the gather.
            scales.record_stream(torch.cuda.current_stream())
        gemm, codes = self._gemms[path], gathered[0]
        wire, received = self._wires[gemm], self._received.setdefault(gemm, {})
        assert wire
        values = wire.decode(codes.view(-1), self._starts[path], scales, dtype)
        received[path] = values.view(self._shapes[path])
        storage = self._make_room(gemm, values)
        if len(received) == len(gemm.weights):
            storage.encode(gemm, self._received.pop(gemm))
        return (self._whole[path], storage._get_codes(gemm.layer)) if out is None else None

    def _make_room(self, gemm: Gemm, like: Tensor) -> StoredWeights:
        if (storage := self._storage) is None:
            storage = self._storage = StoredWeights(self._tracker.setting)
        if gemm.layer not in storage.dtypes:
            storage.add(
                gemm, {at: like.new_empty(()).expand(self._shapes[at]) for at in gemm.weights}
            )
            self._whole |= create_parameters(storage, gemm, like.dtype)
            if len(self._whole) == len(self._slots):
                tokens = [self._whole[path]._token for path in self._slots]
                self._tracker.expect(storage, [*self._slots.values()], tokens)
        return storage
