"""The entries that a module adds to its state_dict. Checkpoints depend on their format."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch._options import warn
from te_mlir.pytorch._scaling import ScalingState
from te_mlir.pytorch._stored import Gemm, StoredWeights

_SCALING_KEYS = ("fp8_scale", "fp8_amax_history", "fp8_history_length")
# A key names a copy of a weight by the pass that reads it.
_COPIES = {"prepared_weight": "forward", "prepared_weight_1": "backward"}


def drop_extra_state(state_dict: dict[str, Any], prefix: str) -> None:
    foreign = [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]
    for key in foreign:
        del state_dict[key]
    if foreign:
        warn("Transformer Engine's _extra_state is not read; delayed scales start afresh")


def save_scaling(state: ScalingState, device: torch.device) -> dict[str, Tensor]:
    """Each row of the history is padded to the capacity, so that its shape is known beforehand."""
    padded = torch.zeros_like(state.storage).view(len(state.scale), -1)
    padded[:, : state.length] = state.history
    values = state.scale.to(device), padded.to(device), torch.tensor(state.length, device="cpu")
    return dict(zip(_SCALING_KEYS, values, strict=True))


def load_scaling(state: ScalingState, state_dict: dict[str, Any], prefix: str) -> bool:
    """Takes its entries out of `state_dict`. Returns whether they held a state."""
    scale, padded, length = entries = [state_dict.pop(prefix + key, None) for key in _SCALING_KEYS]
    if all(each is None for each in entries):
        return False
    if not all(isinstance(each, Tensor) for each in entries):
        raise ValueError(f"{prefix}{', '.join(_SCALING_KEYS)} are three tensors that go together")
    slots = state.scale.shape
    if (scale.shape, padded.shape[:-1]) != (slots, slots):
        raise ValueError(f"{prefix}fp8_scale and fp8_amax_history are not this module's")
    if length.numel() != 1 or not 0 <= length <= padded.shape[1]:
        raise ValueError(f"{prefix}fp8_history_length must be from 0 to {padded.shape[1]}")
    if scale.is_meta:
        return False
    state.scale.copy_(scale)
    state.prepare(state.scale.device, int(length))
    state.history.copy_(padded[:, : state.length])
    return True


def _name_codes(storage: StoredWeights) -> dict[str, str]:
    """The name of each buffer in a plan, by its key."""
    keys = {}
    for name in storage.tensors:
        layer, copy, part = name.split(".")
        keys[f"quantized_{layer}_{_COPIES[copy]}_{part}"] = name
    return keys


def save_codes(storage: StoredWeights) -> dict[str, Tensor]:
    return {key: storage.tensors[name] for key, name in _name_codes(storage).items()}


def load_codes(
    storage: StoredWeights, gemms: Iterable[Gemm], state_dict: dict[str, Any], prefix: str
) -> list[str]:
    """Takes codes or ordinary weights out of `state_dict`. Returns the keys that are missing."""
    pending, missing = _name_codes(storage), []
    for gemm in gemms:
        if all(prefix + path in state_dict for path in gemm.weights):
            given = {at: state_dict.pop(prefix + at).to(storage.device) for at in gemm.weights}
            for path, weight in given.items():
                if weight.shape != (shape := storage.shapes[path]):
                    raise ValueError(f"{prefix}{path} is {weight.shape}, not {shape}")
            storage.encode(gemm, given)
            layer = f"{gemm.layer}."
            pending = {key: at for key, at in pending.items() if not at.startswith(layer)}
    for key, name in pending.items():
        codes, own = state_dict.pop(prefix + key, None), storage.tensors[name]
        if codes is None:
            missing.append(prefix + key)
        elif (codes.dtype, codes.shape) != (own.dtype, own.shape):
            raise ValueError(f"{prefix}{key} was stored for another shape or recipe")
        else:
            own.copy_(codes)
    return missing
