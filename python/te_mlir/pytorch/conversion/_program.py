"""Runs an imported graph: its plans through their runners, and the rest through PyTorch."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from te_mlir._importers.fx import Imported, Note, Plan, run_plan
from te_mlir._importers.fx._spec import RegionSpec
from te_mlir.pytorch._context import Setting, Tape, thread_state
from te_mlir.pytorch.conversion._changes import watch_writers, watching
from te_mlir.pytorch.conversion._frozen_plans import Kernels, find_frozen_runner, find_kernels
from te_mlir.pytorch.conversion._generation import find_generating_runner
from te_mlir.pytorch.conversion._quantized_attention import quantize_attention, refuse_attention
from te_mlir.pytorch.conversion._weights import PlanRunner, Weight, get_runner
from te_mlir.pytorch.execution._checkpoint_regions import find_tapes
from te_mlir.pytorch.execution._runner import Runner

_Choice = TypeVar("_Choice")


class Report(NamedTuple):
    """Of one run of a graph."""

    notes: list[Note]
    # For each input of the graph.
    weights: Sequence[Weight | None]
    has_recipe: bool


def choose_setting(own: Setting | None) -> Setting | None:
    """An open `autocast` overrides the model's own recipe, even to turn it off."""
    setting = thread_state.setting
    return own if setting is None and not thread_state.outer else setting


def wants_quantized_attention(own: Setting | None) -> bool:
    setting = choose_setting(own)
    return setting is not None and setting.quantizes_attention and not setting.calibrating


def repeat_choice(key: Hashable, choice: _Choice) -> _Choice:
    """A checkpoint's recomputation gets the choice of its first run, and with it the same plan."""
    if (replay := thread_state.replay) and key in replay.tape.scales:
        choice = cast(_Choice, replay.take(key))
    for tape in find_tapes(Tape):
        tape.add(key, cast(Any, choice))
    return choice


class _BoundPlan:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._names = plan, [name for name, _ in plan.spec.operands]
        self._stateless = None if plan.weights else Runner(gemms=0)
        kinds = {op.kind for op in plan.spec.ops}
        self._has_groups = bool(kinds & {"grouped_dense", "sort_by_expert"})
        self._has_attention = "attention" in kinds

    @functools.cached_property
    def _with_quantized_attention(self) -> RegionSpec:
        return quantize_attention(self._plan.spec)

    @functools.cached_property
    def _kernels(self) -> Kernels:
        return find_kernels(self._plan.spec)

    def __call__(
        self,
        inputs: Sequence[Any],
        weights: Sequence[Any],
        tensors: Sequence[Tensor],
        quantizes_attention: bool,
    ) -> Sequence[Tensor]:
        spec, indices, drops = self._plan
        if quantizes_attention and self._has_attention:
            spec = self._with_quantized_attention
            # A checkpoint must bring back the recipe, even for a plan without weights.
            find_tapes(Tape)
        operands = dict(zip(self._names, tensors, strict=True))
        if self._has_groups:
            # Nothing reads them. The experts are in range, and so are the groups of a valid model.
            operands["error_flags"] = tensors[0].new_empty(1, dtype=torch.int32)
        if self._stateless:
            return self._stateless(spec, operands, drops=drops)
        gemms = tuple([tuple([weights[at] for at in gemm]) for gemm in indices])
        runner, setting = get_runner(gemms, spec.groups), choose_setting(gemms[0][0].setting)
        if runner.groups != spec.groups:
            raise ValueError("the scaling state is that of a model with another number of experts")
        if setting and gemms[0][0].is_routed:
            # Other ranks may not run this plan, and so would not come to reduce its amaxes.
            setting = setting._replace(group=None)
        # A checkpoint's tape starts with the setting that is there when it is first found.
        tapes = find_tapes(Tape)
        outer, thread_state.setting = thread_state.setting, setting
        try:
            own = [weight for gemm in gemms for weight in gemm]
            if setting and not setting.calibrating and all(each.stores_frozen for each in own):
                may_store = setting.attribute == getattr(own[0].setting, "attribute", None)
                if frozen := find_frozen_runner(
                    runner, self._kernels, operands, setting, may_store
                ):
                    return frozen(spec, operands, None, drops)
            has_backward = torch.is_grad_enabled() or any(tape.trains for tape in tapes)
            if not (setting and (keeper := _find_keeper(runner, own, has_backward or bool(tapes)))):
                return runner(spec, operands, None, drops)
            watched = [inputs[at] for gemm in indices for at in gemm]
            with watching(watched):
                keeps = keeper.watch(watched, has_backward)
                if tapes or thread_state.replay:
                    keeps = repeat_choice(keeper.number, keeps)
                return keeper(spec, operands, False if keeps else None, drops)
        finally:
            thread_state.setting = outer


def _find_keeper(runner: PlanRunner, weights: Sequence[Weight], trains: bool) -> PlanRunner | None:
    """The runner that may keep the quantized copies of those weights."""
    choices = {weight.reuse for weight in weights}
    if choices == {True}:
        watch_writers()
        return runner
    return None if False in choices or trains else find_generating_runner(runner)


def _call_method(name: str, owner: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


class Program:
    """Equal layers share one. A GraphModule would be no faster, and takes long to make."""

    def __init__(self, imported: Imported) -> None:
        self._notes, self._plans = imported.notes, [*map(_BoundPlan, imported.plans)]
        self._inputs = imported.graph.find_nodes(op="placeholder")
        last_readers = {
            each: node for node in imported.graph.nodes for each in node.all_input_nodes
        }
        self._steps: list[tuple[Node, Callable[..., Any], list[Node]]] = []
        for node in imported.graph.nodes:
            if node.op == "output":
                self._results = node.args[0]
            elif node.op != "placeholder":
                is_method = isinstance(node.target, str)
                function = (
                    functools.partial(_call_method, node.target) if is_method else node.target
                )
                freed = [each for each in node.all_input_nodes if last_readers[each] is node]
                self._steps.append((node, function, freed))

    def run(
        self, inputs: Sequence[Any], weights: Sequence[Weight | None], own: Setting | None
    ) -> Any:
        """`own` is the setting that the model was converted or compiled with."""
        if quantizes_attention := wants_quantized_attention(own):
            for note in self._notes:
                if note.op == "attention" and note.plan is None:
                    refuse_attention(f"it is left to PyTorch ({note.reason})")
        values = dict(zip(self._inputs, inputs, strict=True))
        find = values.__getitem__
        for node, function, freed in self._steps:
            args: Any = map_arg(node.args, find)
            if function is run_plan:
                values[node] = self._plans[args[0]](inputs, weights, args[1:], quantizes_attention)
            else:
                values[node] = function(
                    *args, **(map_arg(node.kwargs, find) if node.kwargs else {})
                )
            for each in freed:
                del values[each]
        return map_arg(self._results, find)

    def report(self, weights: Sequence[Weight | None], own: Setting | None) -> Report:
        notes = self._notes
        if wants_quantized_attention(own):
            notes = [
                each._replace(is_quantized=True) if each.op == "attention" else each
                for each in notes
            ]
        return Report(notes, weights, bool(choose_setting(own)))
