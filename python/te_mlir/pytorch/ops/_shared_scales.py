"""A plan reads one scaling state for all its GEMMs, but each operation saves and loads its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_mlir.pytorch._stateless import get_runner
from te_mlir.pytorch.execution._parallel import Parallelism
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._layers import Linear
from te_mlir.pytorch.modules._state_dict import HISTORY, LENGTH, SCALE, ScalingLoader
from te_mlir.pytorch.quantization._scaling import SLOTS_PER_GEMM, ScalingState


def _copy_slots(target: ScalingState, sources: Sequence[tuple[ScalingState, int]]) -> None:
    """Each source is a state, and the first slot of a GEMM in it. Other slots become cold."""
    for state, _ in sources:
        state.adopt_written_history()
    length = max(state.length for state, _ in sources)
    scale = torch.ones_like(target.scale)
    history = scale.new_zeros(len(scale), length)
    for index, (state, first) in enumerate(sources):
        ours, theirs = (slice(at, at + SLOTS_PER_GEMM) for at in (index * SLOTS_PER_GEMM, first))
        scale[ours] = state.scale[theirs]
        history[ours] = state._resize(length, length).view(len(state.scale), length)[theirs]
    ScalingLoader(target).load({SCALE: scale, HISTORY: history, LENGTH: torch.tensor(length)})


class LendingLinear(Linear):
    """A Linear whose scales may be in the state of a plan that it shares."""

    _lent: tuple[ScalingState, int] | None = None

    def _fetch_scales(self, ends_loan: bool) -> None:
        """Whatever may change them ends the loan, and the plan's next call takes them anew."""
        if self._lent:
            _copy_slots(self._scaling, [self._lent])
            self._lent = None if ends_loan else self._lent

    def _save_entries(self, destination: Any, prefix: str) -> None:
        self._fetch_scales(ends_loan=False)
        super()._save_entries(destination, prefix)

    def _set_entry(self, key: str, value: Tensor) -> None:
        self._fetch_scales(ends_loan=True)
        super()._set_entry(key, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The entries may be the state's own tensors, which must not be overwritten first.
        for key in state_dict.keys() & {prefix + SCALE}:
            state_dict[key] = state_dict[key].clone()
        self._fetch_scales(ends_loan=True)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _reset_scales(self) -> None:
        self._lent = None
        super()._reset_scales()

    def _run(self, spec: Any, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        self._fetch_scales(ends_loan=True)
        return super()._run(spec, inp, is_first_microbatch)

    @property
    def fp8_scale(self) -> Tensor:
        if self._lent:
            return self._lent[0].scale.narrow(0, self._lent[1], SLOTS_PER_GEMM)
        return super().fp8_scale

    @property
    def fp8_amax_history(self) -> Tensor:
        if self._lent:
            return self._lent[0].expose_history().narrow(0, self._lent[1], SLOTS_PER_GEMM)
        return super().fp8_amax_history


class GemmRunners:
    """Those of a Sequential's plans, by their places in it."""

    def __init__(self) -> None:
        self._runners: dict[object, tuple[object, Runner]] = {}

    def get(
        self, place: object, gemms: Mapping[str, LendingLinear], parallelism: Parallelism
    ) -> Runner:
        if not gemms:
            return get_runner(parallelism)
        key = [(operand, op, op.fuse_wgrad_accumulation) for operand, op in gemms.items()]
        known, runner = self._runners.get(place, (None, None))
        if runner is None or known != key:
            runner = Runner(len(gemms))
            for operand, op, accumulates in key:
                if accumulates:
                    runner.fuse(operand, [(op, "weight")])
            self._runners[place] = key, runner
        runner.parallelism, state = parallelism, runner.state
        assert state
        if not all(op._lent and op._lent[0] is state for op in gemms.values()):
            _copy_slots(state, [op._lent or (op._scaling, 0) for op in gemms.values()])
            for index, op in enumerate(gemms.values()):
                op._lent = state, index * SLOTS_PER_GEMM
        return runner
