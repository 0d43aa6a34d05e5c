"""Recognizes an optimizer that updates a widened copy of a weight and writes that back.

transformers' Adafactor does so with 16-bit parameters. It ends in `copy_`, as a caller with master
weights does, but it reads the weight anew for each step, and so would keep only what the codes do.
"""

import weakref

from torch import Tensor

from te_mlir.pytorch.quantization._stored_weights import StoredWeights
from te_mlir.pytorch.quantization._weight_matrix import WeightMatrix


class RoundTrips:
    """Those of one weight."""

    def __init__(self) -> None:
        self._read: weakref.ref[Tensor] | None = None
        self._count = 0

    def note_read(self, values: Tensor) -> None:
        self._read = weakref.ref(values)

    def is_update(self, written: Tensor) -> bool:
        """One round trip proves nothing, since masters start as such a copy too."""
        self._count = self._count + 1 if self._read and self._read() is written else 0
        self._read = None
        return self._count > 1


_by_storage: weakref.WeakKeyDictionary[StoredWeights, dict[tuple[str, int], RoundTrips]] = (
    weakref.WeakKeyDictionary()
)


def get_round_trips(matrix: WeightMatrix, offset: int) -> RoundTrips:
    own = _by_storage.setdefault(matrix.storage, {})
    return own.setdefault((matrix.gemm.layer, offset), RoundTrips())
