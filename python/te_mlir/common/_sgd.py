"""Writes one step of stochastic gradient descent in primitives."""

from collections.abc import Sequence
from typing import NamedTuple

from te_mlir.common._graph import Value
from te_mlir.common._update import Update
from te_mlir.dialects import arith, math

# `gain` is the gradient's share in the buffer: one less the dampening, but 1 in a first step.
SCALARS = "lr", "weight_decay", "momentum", "gain"


class SgdSpec(NamedTuple):
    """All that the program depends on. The strings are element types."""

    weight: str
    # None without momentum.
    momentum_buffer: str | None
    gradient: str
    nesterov: bool
    decays_after_momentum: bool

    def describe(self) -> Update:
        tensors = {name: each for name, each in self._asdict().items() if isinstance(each, str)}
        return Update("sgd", tensors, SCALARS, self._update)

    def _update(self, elements: Sequence[Value], scalars: Sequence[Value]) -> list[Value]:
        """One element's new weight, and its new buffer if it has one."""
        (weight, *buffers, direction), (rate, decay, momentum, gain) = elements, scalars
        if not self.decays_after_momentum:
            direction = math.fma(weight, decay, direction)
        if buffers:
            buffers = [math.fma(buffers[0], momentum, arith.mulf(direction, gain))]
            direction = math.fma(buffers[0], momentum, direction) if self.nesterov else buffers[0]
        if self.decays_after_momentum:
            direction = math.fma(weight, decay, direction)
        return [math.fma(arith.negf(rate), direction, weight), *buffers]
