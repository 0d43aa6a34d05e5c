"""The `forward` that `convert` gives a module. It calls the module's own, and records that."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.overrides import TorchFunctionMode

from te_mlir._importers.fx import Use
from te_mlir._importers.fx._experts import (
    combine_from_experts,
    dispatch_to_experts,
    multiply_by_experts,
)
from te_mlir._importers.fx._nodes import FLOATS
from te_mlir.common._layer_specs import Dense, Projection
from te_mlir.pytorch._context import is_repeating, thread_state
from te_mlir.pytorch._options import warn
from te_mlir.pytorch.conversion._pending import active
from te_mlir.pytorch.conversion._program import Report, choose_setting, wants_quantized_attention
from te_mlir.pytorch.conversion._quantized_attention import refuse_attention
from te_mlir.pytorch.conversion._recording import Recorder, watch_autograd_functions
from te_mlir.pytorch.conversion._weights import WEIGHTS, Weight, get_runner
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.execution._tracers import is_traced, is_watched
from te_mlir.pytorch.modules._hooks import get_own_forward


class Forward:
    def __init__(self, module: nn.Module, is_layer: bool) -> None:
        """A layer starts and ends a plan, so that equal layers share their plans."""
        self._module, self._is_layer = module, is_layer
        self._own = get_own_forward(module)
        self._weights: dict[str, Weight] = vars(module).get(WEIGHTS, {})
        # Code may read the weight of a submodule without calling it.
        self._holders = [each for each in module.modules() if WEIGHTS in vars(each)]
        self._lone_runners = {
            name: get_runner(((weight,),), 1)
            for name, weight in self._weights.items()
            if weight.use in (Use.DEFAULT, Use.QUANTIZED) and getattr(module, name).ndim == 2
        }
        # Of its last call, unless that was inside another's.
        self.reports: Sequence[Report] = ()
        self._install()

    def _install(self) -> None:
        vars(self._module).update(
            forward=self, _te_mlir_forward=self, _replicate_for_data_parallel=self._replicate
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reports": ()}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._own or type(self._module).forward.__get__(self._module))

    def _replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and `self` would read the wrong parameters."""
        replica: nn.Module = type(self._module)._replicate_for_data_parallel(self._module)  # type: ignore[no-untyped-call]
        if vars(replica).get("forward") is self:
            own = copy.copy(self)
            own._module, own._holders = replica, [replica] if self._weights else []
            own._install()
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            runs_alone = not torch.compiler.is_dynamo_compiling() or _needs_one_graph()
        elif self._lone_runners and self._has_distributed_weight():
            runs_alone = True
        elif (recorder := active.recorder) and not recorder.is_interrupted():
            return self._join(recorder, args, kwargs)
        else:
            runs_alone = is_watched() and (is_traced() or _is_transformed())
        if runs_alone:
            return self._run_lone_products(args, kwargs)
        return _record_eagerly(self, args, kwargs)

    def _has_distributed_weight(self) -> bool:
        """A parallel style makes it a DTensor, which only a module's runner can read."""
        own = self._module._parameters
        return any(hasattr(own.get(name), "placements") for name in self._lone_runners)

    def _call_own(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._own:
            return self._own(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)

    def _join(self, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.reports:
            self._report(())
        if self._is_layer:
            recorder.flush()
        if self._weights:
            _label_weights(recorder, self._module)
        if len(self._weights) > 1 and not self._own and _has_stacked_experts(self._module):
            result = _run_experts(self._module, *args, **kwargs)
        else:
            result = self._call_own(args, kwargs)
        if self._is_layer:
            recorder.flush()
        return result

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch_autograd_functions()
        if outer := active.recorder:
            outer.flush()
        recorder = active.recorder = Recorder(id(self))
        try:
            for holder in self._holders:
                _label_weights(recorder, holder)
            with recorder:
                return self._join(recorder, args, kwargs)
        finally:
            active.recorder = outer
            recorder.flush()
            self._report(recorder.reports)

    def _report(self, reports: Sequence[Report]) -> None:
        # A checkpoint stops its recomputation early.
        if not is_repeating():
            self.reports = reports

    def _run_lone_products(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tracer that wants one graph gets an operator for each product, and fuses the rest."""
        if any(
            self._weights[name].use is Use.DEFAULT
            for name in self._weights.keys() - self._lone_runners.keys()
        ):
            warn("experts are not quantized in one graph of a converted model; drop fullgraph=True")
        if any(wants_quantized_attention(each.setting) for each in self._weights.values()):
            refuse_attention("a converted model leaves it to PyTorch in a whole graph (fullgraph)")
        if not self._lone_runners:
            return self._call_own(args, kwargs)
        with _LoneProducts(self._module, self._lone_runners):
            return self._call_own(args, kwargs)


_record_eagerly: Callable[..., Any] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    Forward._record, reason="a converted layer makes plans of its own"
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_one_graph() -> bool:
    translator = InstructionTranslator.current_tx()
    return bool(translator.one_graph or translator.output.export)


def _is_transformed() -> bool:
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def _label_weights(recorder: Recorder, holder: nn.Module) -> None:
    own = vars(holder)
    for name, weight in own[WEIGHTS].items():
        # FSDP and DataParallel keep plain tensors in the place of parameters.
        if (tensor := holder._parameters.get(name, own.get(name))) is not None:
            recorder.weights[id(tensor)] = weight, tensor
        if "_is_fsdp_managed_module" in own:
            # A copy of the gathered weight would undo the sharding.
            weight.reuse = False
            if weight.stores_frozen:
                raise NotImplementedError("FSDP cannot shard a model with store_frozen=True")


class _LoneProducts(TorchFunctionMode):
    def __init__(self, module: nn.Module, runners: Mapping[str, Runner]) -> None:
        self._module, self._runners = module, runners

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_linear = func is nn.functional.linear and len(args) > 1
        if not kwargs and (is_linear or (func is torch.addmm and len(args) == 3)):
            given: Any = (*args, None)[:3] if is_linear else (args[1], args[2], args[0])
            x, weight, bias = given
            for name, runner in self._runners.items():
                local = getattr(weight, "_local_tensor", weight)
                is_plain = local.dtype in FLOATS and not hasattr(local, "__tensor_flatten__")
                if weight is getattr(self._module, name) and is_plain:
                    return self._multiply(name, runner, x, weight, bias, int(is_linear))
        return func(*args, **(kwargs or {}))

    def _multiply(
        self, name: str, runner: Runner, x: Tensor, weight: Tensor, bias: Tensor | None, axis: int
    ) -> Tensor:
        operands = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
        spec = Dense(Projection("dense", ("weight",), () if bias is None else ("bias",), axis))
        outer = thread_state.setting
        thread_state.setting = choose_setting(getattr(self._module, WEIGHTS)[name].setting)
        try:
            return runner(spec, operands)[0]
        finally:
            thread_state.setting = outer


@functools.lru_cache(maxsize=256)
def _is_in_registry(forward: Any) -> bool:
    """Whether transformers lets its registry of implementations stand for that `forward`."""
    scope = getattr(forward, "__globals__", {})
    return scope.get("__name__") == "transformers.integrations.moe"


def _has_stacked_experts(module: Any) -> bool:
    if not _is_in_registry(type(module).forward):
        return False
    weights = [getattr(module, name) for name in vars(module)[WEIGHTS]]
    is_used = all(each.use is not Use.LEFT for each in vars(module)[WEIGHTS].values())
    is_plain = all(isinstance(each, Tensor) and each.dtype in FLOATS for each in weights)
    return is_used and is_plain and not any(hasattr(each, "__tensor_flatten__") for each in weights)


def _run_experts(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """What that registry asks of an implementation. Its own ones sort and gather in PyTorch."""
    given = (
        inspect.signature(type(module).forward).bind(module, *args, **kwargs) if kwargs else None
    )
    x, experts, weights = given.args[1:] if given else args
    if not x.numel():
        return type(module).forward(module, x, experts, weights)  # type: ignore[no-any-return]
    count = module.down_proj.shape[0]
    # Under expert parallelism, another rank's expert has this index and the weight 0.
    experts = experts.clamp(0, count - 1)

    def multiply(rows: Tensor, name: str) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        axis = 0 if module.is_transposed else 1
        return multiply_by_experts(rows, getattr(module, name), bias, experts, axis)

    rows = dispatch_to_experts(x, experts, count)
    if getattr(module, "has_gate", True):
        rows = module._apply_gate(multiply(rows, "gate_up_proj"))
    else:
        rows = module.act_fn(multiply(rows, "up_proj"))
    return combine_from_experts(multiply(rows, "down_proj"), experts, count, weights).to(x.dtype)
