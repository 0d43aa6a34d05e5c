"""How writing to a GEMM's quantized weights changes their codes, and their master copy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir.pytorch.execution._tensors import get_layout
from te_mlir.pytorch.quantization._quantized_tensor import Geometry
from te_mlir.pytorch.quantization._stored_weights import Draft, Gemm, StoredWeights


class WeightMatrix(NamedTuple):
    """A GEMM's weights, one after the other."""

    storage: StoredWeights
    gemm: Gemm
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def size(self) -> int:
        return self.storage.count_elements(self.gemm)

    def locate(self) -> dict[str, Geometry]:
        places: dict[str, Geometry] = {}
        offset = 0
        for name in self.gemm.weights:
            shape, strides, _ = get_layout(self.storage.shapes[name], self.dtype)
            places[name] = shape, strides, offset
            offset += math.prod(shape)
        return places

    def decode(self) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(self.size, dtype=self.dtype, device="meta")
        return self.storage.decode(self.gemm.layer, self.dtype).flatten()

    def read(self) -> Tensor:
        master = self.storage.get_master(self.gemm.layer)
        return self.decode() if master is None else master

    def _encode(self, values: Tensor) -> None:
        if not values.is_meta:
            places, values = self.locate().items(), values.to(self.dtype)
            self.storage.encode(self.gemm, {at: values.as_strided(*place) for at, place in places})
            if raw := self.storage.raw_data.get(self.gemm.layer):
                raw.follow(values)

    def overwrite(self, parts: Sequence[tuple[Geometry, Tensor]], is_draft: bool = False) -> None:
        """Makes no master, since the caller may have one of its own."""
        if (master := self.storage.get_master(self.gemm.layer)) is not None:
            for place, values in parts:
                own = master.as_strided(*place)
                # DDP writes back what it has read, which a narrower type has rounded.
                torch.where((own.to(values.dtype) == values).all(), own, values, out=own)
            self._encode(master)
            return
        # Without a draft, the parts that came first would be rounded again with each later one.
        draft = self.storage.drafts.pop(self.gemm.layer, None)
        if len(parts) == 1 and parts[0][1].numel() == self.size:
            draft = Draft(torch.empty(self.size, dtype=self.dtype, device=self.device), self.size)
        with torch.inference_mode(False):
            whole, unwritten = draft or (self.decode(), self.size)
        for place, values in parts:
            whole.as_strided(*place).copy_(values)
            unwritten -= values.numel()
        if unwritten > 0 or is_draft:
            self.storage.drafts[self.gemm.layer] = Draft(whole, unwritten)
        self._encode(whole)

    def start_update(self) -> Tensor:
        """The master, which keeps the updates that are too small to change a code."""
        layer = self.gemm.layer
        if (master := self.storage.get_master(layer)) is not None:
            return master
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the first update of a quantized weight makes its master copy, which each replay "
                "would make anew; run the optimizer once before capturing it"
            )
        with torch.inference_mode(False):
            draft = self.storage.drafts.get(layer)
            master = (draft.values if draft else self.decode()).float()
        self.storage.set_master(layer, master)
        return master

    def finish_update(self) -> None:
        self._encode(self.read())
