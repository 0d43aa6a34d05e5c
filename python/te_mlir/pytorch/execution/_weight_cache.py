"""The quantized weights that is_first_microbatch keeps from one call to the next."""

from typing import NamedTuple

from torch import Tensor

from te_mlir.pytorch.execution._call import Call
from te_mlir.pytorch.quantization._scaling import Snapshot


class _Cast(NamedTuple):
    # Of the call that made it, without the input. The parts of a layer share a cache.
    operands: frozenset[str]
    # Only if that call was checkpointed.
    scales: Snapshot | None


class WeightCache:
    """Its tensors are overwritten and never replaced, so a CUDA graph may hold their addresses."""

    # Counts the calls of `expire_all`.
    _generation = 0
    # While graphs are captured that will serve every microbatch. It is the same for all threads,
    # since a checkpoint recomputes in another.
    is_bypassed = False

    def __init__(self) -> None:
        self._own_generation = WeightCache._generation
        self.tensors: dict[str, Tensor] = {}
        self._fresh: dict[str, _Cast] = {}

    def expire(self, call: Call | None = None) -> None:
        """The weights of that call, or all."""
        names = call.invocation.names if call else ()
        self._fresh = {
            name: cast
            for name, cast in self._fresh.items()
            if call and cast.operands.isdisjoint(names)
        }

    @staticmethod
    def expire_all() -> None:
        """For an optimizer, which knows its parameters but not the modules that read them."""
        WeightCache._generation += 1

    def is_stale(self, call: Call) -> bool:
        if self._own_generation != WeightCache._generation:
            self._own_generation, self._fresh = WeightCache._generation, {}
        return not self._fresh.keys() >= call.prepared.keys()

    def find_scales(self, call: Call) -> Snapshot | None:
        """Those with which the call's weights were cast, if some of their copies were."""
        return next((self._fresh[at].scales for at in call.prepared if at in self._fresh), None)

    def refresh(self, call: Call, scales: Snapshot | None) -> None:
        """Makes room for the weights that the call is about to cast."""
        for name in call.prepared.keys() - self.tensors.keys():
            (self.tensors[name],) = call.allocate([call.prepared[name]])
        cast = _Cast(frozenset(call.invocation.names[1:]), scales)
        self._fresh |= dict.fromkeys(call.prepared, cast)
