"""Reads what an attention mask hides, so that causal masks and windows need no tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from te_mlir._importers.fx._attention import MaskForm

# The layers of a model share a mask or its views, so the host waits for the device once in a step.
_forms: Any = WeakTensorKeyDictionary()


def find_form(mask: Tensor) -> MaskForm | None:
    if mask.is_inference() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        # Nothing would tell when its values change.
        return None
    known = _forms.setdefault(mask if mask._base is None else mask._base, {})
    place = mask.shape, mask.stride(), mask.storage_offset(), mask.dtype
    if known.get(place, (None,))[0] != mask._version:
        known[place] = mask._version, read_form(mask)
    form: MaskForm | None = known[place][1]
    return form


def read_form(mask: Tensor) -> MaskForm | None:
    queries, keys = mask.shape[-2:]
    seen = (mask if mask.dtype == torch.bool else mask == 0).reshape(-1, queries, keys)
    only_hides = seen.new_ones(())
    if mask.dtype != torch.bool:
        is_low = (mask <= torch.finfo(mask.dtype).min).reshape(seen.shape)
        only_hides = (seen | is_low).all() & seen.any(-1).all()
    by_any = seen.any(0)
    diagonal = torch.arange(keys - queries, keys, device=mask.device)
    has_keys, as_bytes = by_any.any(-1), by_any.view(torch.uint8)
    left = ((diagonal - as_bytes.argmax(-1)) * has_keys).amax().clamp(min=0)
    right = ((keys - 1 - as_bytes.flip(-1).argmax(-1) - diagonal) * has_keys).amax().clamp(min=0)
    widths = (diagonal + right).clamp(max=keys - 1) - (diagonal - left).clamp(min=0) + 1
    fills_window = seen.all(0).sum() == widths.clamp(min=0).sum()
    facts = torch.stack([only_hides, fills_window, seen.all(), left, right]).tolist()
    is_mask, is_window, hides_nothing, before, after = facts
    if not is_mask:
        return None
    if hides_nothing or 1 in (queries, keys):
        return MaskForm((-1, -1), bool(hides_nothing))
    if not is_window:
        # A window that padding or short documents happen to allow would be a plan of its own.
        return MaskForm((-1, -1 if after else 0), False)
    return MaskForm(
        (-1 if before >= keys - 1 else before, -1 if after >= queries - 1 else after), True
    )
