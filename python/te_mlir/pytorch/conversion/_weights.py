"""What is kept for a model's weights between calls: their recipe and their scaling state."""

import copy
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from te_mlir._importers.fx import Use
from te_mlir.pytorch._context import Setting, is_repeating
from te_mlir.pytorch.conversion._changes import can_mark, read_stamp
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._state_dict import HISTORY, LENGTH, SCALE, ScalingLoader, save_scaling
from te_mlir.pytorch.quantization._scaling import SLOTS_PER_GEMM, ScalingState
from te_mlir.pytorch.quantization._weight_tracker import QuantizedWeightTracker

# The attribute under which a converted module has its own weights, by their names.
WEIGHTS = "_te_mlir_weights"
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_KEEPS = "keeps_weights"
# The weights of each quantized GEMM of a plan.
Gemms = tuple[tuple["Weight", ...], ...]


class PlanRunner(Runner):
    """It keeps the quantized weights from the time that it first sees them unchanged.

    Until then a plan casts them itself, which is faster and holds no memory between the steps.
    """

    state: ScalingState
    _has_seen_capture = False

    def __init__(self, gemms: int, groups: int) -> None:
        super().__init__(gemms * groups)
        self.groups = groups
        # Whether it keeps them in calls that do not train them, and in those that do.
        self.keeps = [False, False]
        self._stamps: list[Hashable] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stamps": []}

    def fork(self, tracker: QuantizedWeightTracker | None = None) -> "PlanRunner":
        """One with the same scaling state, and with quantized weights of its own."""
        fork = copy.copy(self)
        fork.keeps, fork.weight_tracker = [False, False], tracker
        return fork

    def watch(self, weights: Sequence[Tensor], has_backward: bool) -> bool:
        """Whether the coming call is to use kept weights. Those that have changed are dropped."""
        if weights and weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
            # A CUDA graph must hold the casts, and its replays write to the weights unseen.
            PlanRunner._has_seen_capture = True
        if self._has_seen_capture or not (weights and all(map(can_mark, weights))):
            return False
        trains = has_backward and any(weight.requires_grad for weight in weights)
        stamps = [*map(read_stamp, weights)]
        is_unchanged, self._stamps = stamps == self._stamps, stamps
        self.keeps[trains] |= is_unchanged and not is_repeating()
        if not (is_unchanged and self.keeps[trains]):
            self.drop_weights()
        return self.keeps[trains]


class Weight:
    """It stands for a module's parameter, whichever tensor a wrapper such as FSDP puts there."""

    def __init__(self, name: str, use: Use, setting: Setting | None, reason: str = "") -> None:
        self.name, self.use, self.setting = name, use, setting
        # Why `use` is not the default.
        self.reason = reason
        # Of the plans that read it. A layer that is cut differently, as in decoding, has several.
        self.runners: dict[Gemms, PlanRunner] = {}
        # Of a stack of experts, each matrix, for code that multiplies by one at a time.
        self.parts: list[Weight] = []
        # It is an expert's, and the code passes over it if it has no tokens.
        self.is_routed = False
        # The options of `convert`.
        self.reuse: bool | None = False
        self.stores_frozen = False
        # What the last call of its graph made of each op. Only a graph's first weight has it.
        self.report: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"report": None}

    def note_load(self, holder: nn.Module, given: Container[str], prefix: str, *rest: Any) -> None:
        """No checkpoint has the scales, so new weights start as they would in a new process."""
        for weight in (self, *self.parts) if prefix + self.name in given else ():
            for runner in weight.runners.values():
                runner.state.reset()


# Those of the parameters that torch.compile has passed to the backend.
compiled_weights: Any = WeakTensorKeyDictionary()


def get_runner(gemms: Gemms, groups: int) -> PlanRunner:
    if (runner := gemms[0][0].runners.get(gemms)) is None:
        runner = gemms[0][0].runners.setdefault(gemms, PlanRunner(len(gemms), groups))
        for weights in gemms:
            for weight in weights:
                weight.runners[gemms] = runner
    return runner


def list_weights(model: nn.Module) -> Iterator[tuple[str, Weight]]:
    """With their names in the model, less the wrappers that may come and go around it."""
    for path, module in model.named_modules():
        parts = [each for each in path.split(".") if each and each not in _WRAPPERS]
        own = vars(module).get(WEIGHTS, {})
        for name, parameter in module._parameters.items():
            if name not in own and parameter is not None and parameter in compiled_weights:
                own = own | {name: compiled_weights[parameter]}
        for name, weight in own.items():
            yield (whole := ".".join([*parts, name])), weight
            yield from ((f"{whole}[{at}]", part) for at, part in enumerate(weight.parts))


def _name_gemms(gemms: Sequence[Sequence[Weight]], names: Mapping[Weight, str]) -> str:
    return ",".join("+".join(names[weight] for weight in weights) for weights in gemms)


def get_scaling_state(model: nn.Module) -> dict[str, Tensor]:
    """A copy of the delayed scales and amax histories of a converted or compiled model."""
    names = {weight: name for name, weight in reversed([*list_weights(model)])}
    entries = {}
    for gemms, runner in {key: each for at in names for key, each in at.runners.items()}.items():
        is_inside = all(weight in names for weights in gemms for weight in weights)
        if is_inside and runner.state.length:
            saved = save_scaling(runner.state, runner.state.scale.device)
            # Kept weights keep the scale that they were cast with, so it bears on the results.
            for entry, tensor in (saved | {_KEEPS: torch.tensor(runner.keeps)}).items():
                entries[f"{_name_gemms(gemms, names)}:{entry}"] = tensor.to("cpu", copy=True)
    return entries


def set_scaling_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Replaces them all. Call it after `load_state_dict`, which starts the scales afresh."""
    weights = dict(list_weights(model))
    plans: dict[Gemms, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        listed, _, entry = key.rpartition(":")
        names = [gemm.split("+") for gemm in listed.split(",")]
        if any(name not in weights for gemm in names for name in gemm):
            raise ValueError(f"'{key}' is not of the converted weights of this model")
        gemms = tuple(tuple(weights[name] for name in gemm) for gemm in names)
        plans.setdefault(gemms, {})[entry] = tensor
    loaded = {}
    for gemms, entries in plans.items():
        if entries.keys() != {SCALE, HISTORY, LENGTH, _KEEPS} or entries[_KEEPS].shape != (2,):
            raise ValueError(f"each plan needs its {SCALE}, {HISTORY}, {LENGTH} and {_KEEPS}")
        groups = max(entries[SCALE].numel() // (SLOTS_PER_GEMM * len(gemms)), 1)
        known = gemms[0][0].runners.get(gemms)
        loaded[gemms] = known.groups if known else groups, entries.pop(_KEEPS).bool().tolist()
        # Into a state of its own first, so that a bad entry changes nothing.
        ScalingLoader(ScalingState(len(gemms) * loaded[gemms][0])).load(entries)
    for runner in {each for weight in weights.values() for each in weight.runners.values()}:
        runner.state.reset()
        runner.drop_weights()
    for gemms, (groups, keeps) in loaded.items():
        runner = get_runner(gemms, groups)
        runner.keeps = keeps
        ScalingLoader(runner.state).load(plans[gemms])
