"""The entries that a module adds to its state_dict. Checkpoints depend on their format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch._options import warn
from te_mlir.pytorch.quantization._scaling import ScalingState, detach_snapshots
from te_mlir.pytorch.quantization._stored_weights import StoredWeights
from te_mlir.pytorch.quantization._weight_matrix import WeightMatrix

SCALE, HISTORY, LENGTH = SCALING_KEYS = "fp8_scale", "fp8_amax_history", "fp8_history_length"
# A key names a copy of a weight by the pass that reads it.
_COPIES = {"prepared_weight": "forward", "prepared_weight_1": "backward"}


def drop_extra_state(state_dict: dict[str, Any], prefix: str) -> None:
    foreign = [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]
    for key in foreign:
        del state_dict[key]
    if foreign:
        warn("Transformer Engine's _extra_state is not read; delayed scales start afresh")


def _pad_history(state: ScalingState) -> Tensor:
    """Each row is padded to the capacity, so that the shape is known before a load."""
    padded = torch.zeros_like(state.storage).view(len(state.scale), -1)
    padded[:, : state.length] = state.history
    return padded


def save_scaling(state: ScalingState, device: torch.device) -> dict[str, Tensor]:
    """The state moves only when it is used, but loaders want all tensors on one `device`."""
    state.adopt_written_history()
    length = torch.tensor(state.length, device="cpu")
    return {SCALE: state.scale.to(device), HISTORY: _pad_history(state).to(device), LENGTH: length}


class ScalingLoader:
    """Loads the entries together, or one after the other, as they come from several files."""

    def __init__(self, state: ScalingState) -> None:
        self._state = state
        # A history or a length that waits for the other.
        self._waiting: dict[str, Tensor] = {}

    def load(self, given: Mapping[str, Tensor], prefix: str = "") -> None:
        state, entries = self._state, self._waiting | dict(given)
        state.adopt_written_history()
        scale, padded = entries.pop(SCALE, state.scale), entries.get(HISTORY)
        slots = state.scale.shape
        if scale.shape != slots or (padded is not None and padded.shape[:-1] != slots):
            raise ValueError(f"{prefix}{SCALE} and {HISTORY} are not this module's")
        length, is_whole = state.length, len(entries) == 2
        if is_whole:
            columns = entries[HISTORY].shape[1]
            if entries[LENGTH].numel() != 1 or not 0 <= entries[LENGTH] <= columns:
                raise ValueError(f"{prefix}{LENGTH} must be from 0 to {columns}")
            length = int(entries[LENGTH])
        # A checkpointed call that is yet to be recomputed keeps the scales that it had.
        detach_snapshots([state])
        with torch.no_grad():
            state.scale.copy_(scale)
            state.prepare(state.scale.device, length)
            if padded is not None and (is_whole or HISTORY in given):
                state.history[:, : padded.shape[1]] = padded[:, :length]
        self._waiting = {} if is_whole else entries
        state.has_loaded_length |= is_whole


def name_codes(storage: StoredWeights) -> dict[str, str]:
    """The name of each buffer in a plan, by its key."""
    keys = {}
    for name in storage.tensors:
        layer, copy, part = name.split(".")
        keys[f"quantized_{layer}_{_COPIES[copy]}_{part}"] = name
    return keys


def name_master(layer: str) -> str:
    return f"quantized_{layer}_master"


def save_codes(storage: StoredWeights) -> dict[str, Tensor]:
    return {key: storage.tensors[name] for key, name in name_codes(storage).items()}


def save_masters(storage: StoredWeights) -> dict[str, Tensor]:
    masters = {name_master(layer): storage.get_master(layer) for layer in storage.dtypes}
    return {key: master for key, master in masters.items() if master is not None}


def check_codes(key: str, given: Tensor, own: Tensor) -> None:
    if (given.dtype, given.shape) != (own.dtype, own.shape):
        raise ValueError(f"{key} was stored for another shape or recipe")


def check_shape(key: str, given: Tensor, shape: tuple[int, ...]) -> None:
    if given.shape != shape:
        raise ValueError(f"{key} is {list(given.shape)}, not {list(shape)}")


@torch.no_grad()
def load_matrix(matrix: WeightMatrix, entries: Mapping[str, Tensor], prefix: str) -> list[str]:
    """From ordinary weights if there are any, or else from codes. Returns the missing keys."""
    storage, layer, places = matrix.storage, matrix.gemm.layer, matrix.locate()
    if weights := {path: entries[path] for path in places if path in entries}:
        for path, weight in weights.items():
            check_shape(prefix + path, weight, storage.shapes[path])
        matrix.overwrite([(places[path], each.to(matrix.device)) for path, each in weights.items()])
        return [path for path in places if path not in weights]
    names = {key: at for key, at in name_codes(storage).items() if at.startswith(f"{layer}.")}
    codes = {key: storage.tensors[name] for key, name in names.items() if key in entries}
    for key, own in codes.items():
        check_codes(prefix + key, entries[key], own)
    if (master := entries.get(name_master(layer))) is not None:
        check_shape(prefix + name_master(layer), master, (matrix.size,))
    # The master and the codes of one checkpoint can come from different files, in either order.
    keeps_master = master is not None or (
        layer in storage.loaded
        and all(torch.equal(own, entries[key].to(own.device)) for key, own in codes.items())
    )
    if master is not None:
        matrix.start_update().copy_(master)
        if len(codes) < len(names):
            matrix.finish_update()
        storage.loaded.add(layer)
    for key, own in codes.items():
        own.copy_(entries[key])
        storage.drafts.pop(layer, None)
    if codes and not keeps_master and (outdated := storage.get_master(layer)) is not None:
        # It stays, since a CUDA graph may hold its address.
        outdated.copy_(matrix.decode())
    return [key for key in names if key not in codes]
