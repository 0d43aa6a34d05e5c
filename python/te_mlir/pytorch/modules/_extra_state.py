"""Transformer Engine's format for one GEMM's scales, which Megatron's checkpoints rely on.

It is a pickle in a tensor of bytes. Megatron cuts that of a GroupedLinear into one for each expert,
and joins those of a rank's experts when it loads.
"""

import collections
import io
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from te_mlir.common.recipe import DelayedScaling
from te_mlir.pytorch.modules._state_dict import HISTORY, LENGTH, SCALE
from te_mlir.pytorch.quantization._scaling import ScalingState

EXTRA_STATE = "_extra_state"
# The row of our slots for its input, weight and output, and then for their two gradients.
_THEIR_ORDER = [0, 1, 3, 2, 4]
_FORWARD_ROWS = 3


def write_extra_state(state: ScalingState, groups: int) -> Tensor:
    """It is empty until there are delayed scales."""
    state.adopt_written_history()
    if not state.length:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    absent = len(_THEIR_ORDER) * groups - len(state.scale)
    scales = functional.pad(state.scale.cpu(), (0, absent), value=1)
    histories = functional.pad(state.history.cpu(), (0, 0, 0, absent))
    contents: dict[str, object] = {
        "recipe": DelayedScaling(amax_history_len=state.length),
        "extra_fp8_variables": {"num_gemms": groups},
    }
    for name, slots in (("scale", scales), ("amax_history", histories)):
        rows = torch.unflatten(slots, 0, (-1, groups))[_THEIR_ORDER]
        for kind, own in (("fwd", rows[:_FORWARD_ROWS]), ("bwd", rows[_FORWARD_ROWS:])):
            contents[f"{name}_{kind}"] = own.flatten(0, 1).movedim(0, -1).contiguous().clone()
    return torch.frombuffer(bytearray(pickle.dumps(contents)), dtype=torch.uint8)


class _Inert:
    """Stands for any class that a pickle names, so that a checkpoint cannot run code."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _load_storage(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch.storage._load_from_bytes": _load_storage,
            # Megatron puts it in the place of the one above.
            "megatron.core.safe_globals.safe_load_from_bytes": _load_storage,
        }.get(f"{module}.{name}", _Inert)


def read_extra_state(saved: object, slots: int, groups: int) -> dict[str, Tensor]:
    """Our own entries for it, which are none unless it has delayed scales."""
    if saved is None or (isinstance(saved, Tensor) and not saved.numel()):
        return {}
    if not isinstance(saved, Tensor) or saved.dtype != torch.uint8:
        raise ValueError(f"{EXTRA_STATE} must be a tensor of bytes")
    entries = {}
    try:
        contents = _TensorUnpickler(io.BytesIO(saved.cpu().numpy().tobytes())).load()
        if contents is None or "scale_fwd" not in contents:
            return {}
        for key, name in ((SCALE, "scale"), (HISTORY, "amax_history")):
            joined = torch.cat([contents[f"{name}_fwd"], contents[f"{name}_bwd"]], -1)
            rows = torch.unflatten(joined.movedim(-1, 0), 0, (len(_THEIR_ORDER), groups))
            # The order is its own inverse.
            entries[key] = rows[_THEIR_ORDER].flatten(0, 1)[:slots]
    # A damaged pickle can raise an exception of any type.
    except Exception as error:
        raise ValueError(f"{EXTRA_STATE} does not hold this module's scales: {error}") from error
    return entries | {LENGTH: torch.tensor(entries[HISTORY].shape[1], device="cpu")}
