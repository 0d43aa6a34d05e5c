"""Runs a block for a module: one plan forward, and one backward."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_mlir.common._blocks import Block
from te_mlir.pytorch import _compiled
from te_mlir.pytorch._call import Call, Invocation, find_call
from te_mlir.pytorch._context import Setting, ambient, is_in_backward
from te_mlir.pytorch._custody import Custody
from te_mlir.pytorch._main_grad import MainGrad, start_step, wants_dummy
from te_mlir.pytorch._parallel import Parallelism
from te_mlir.pytorch._scaling import (
    ScalingState,
    awaits_update,
    mark_recorded,
    update_after_backward,
)
from te_mlir.pytorch._stored import StoredWeights
from te_mlir.pytorch._tensors import get_addresses, make_dense

# The fields of an Invocation from `dtype` to `deterministic`.
_Conditions = tuple[torch.dtype, Setting | None, bool, bool | None, bool]

_get_traits = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def draw_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, which checkpoints and CUDA graphs know how to replay."""
    return torch.randint(1 << 62, (2,), device=device)


def _no_call() -> None:
    return None


class _WeightCache:
    """Its tensors are overwritten and never replaced, so a CUDA graph may hold their addresses."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.fresh: set[str] = set()


class Runner:
    """What a module keeps between calls."""

    def __init__(
        self, gemms: int, *, save_minimal: bool = False, fp8_results: bool = False
    ) -> None:
        self.state = ScalingState(gemms, fp8_results) if gemms else None
        self.save_minimal = save_minimal
        self.fused: tuple[str, ...] = ()
        self._homes: dict[str, list[tuple[Mapping[str, Any], str]]] = {}
        self.parallelism = Parallelism()
        # Set by quantized_model_init.
        self.custody: Custody | None = None
        self._start()

    def _start(self) -> None:
        self._caches: dict[tuple[object, ...], _WeightCache] = {}
        self._last: tuple[object, Callable[[], Call | None]] = None, _no_call
        self._trained_quantized = False
        self.handle = _compiled.register(self)

    @property
    def storage(self) -> StoredWeights | None:
        return None if self.custody is None else self.custody.storage

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_caches": {}, "_last": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def fuse(self, operand: str, homes: Sequence[tuple[nn.Module, str]]) -> None:
        """Sends its gradient to the main_grad of those parameters, which are it or its stack."""
        self.fused += (operand,)
        self._homes[operand] = [(holder._parameters, name) for holder, name in homes]

    def _get_fused(self, operand: str) -> list[Tensor]:
        """The parameters themselves. A compiled graph passes aliases, without their attributes."""
        return [parameters[name] for parameters, name in self._homes[operand]]

    def __call__(
        self,
        block: Block,
        operands: dict[str, Tensor],
        first_microbatch: bool | None = None,
        drops: bool = False,
    ) -> Sequence[Tensor]:
        """The first operand is the input. A block that `drops` elements gets a seed."""
        x = operands["x"]
        setting = None if self.state is None else ambient.setting
        storage = None
        if self.custody is not None:
            setting = setting or self.custody.setting
            self.custody.check(setting)
            storage = self.custody.storage
        has_gradients = torch.is_grad_enabled()
        if drops:
            operands["seed"] = draw_seed(x.device)
        tensors = tuple(operands.values())
        kind = "cuda" if x.is_cuda else "cpu"
        conditions = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype,
            setting,
            has_gradients or ambient.training,
            first_microbatch,
            torch.are_deterministic_algorithms_enabled(),
        )
        if torch.compiler.is_compiling():
            dummies = any(wants_dummy(each) for at in self.fused for each in self._get_fused(at))
            return _compiled.trace(
                *self._describe(block, operands, conditions), dummies, self.handle, tensors
            )

        # Most calls are like the last one, and comparing is cheaper than looking up.
        traits = [*map(_get_traits, tensors)]
        key = block, conditions, has_gradients, self.parallelism, not storage, [*operands], traits
        last_key, last_call = self._last
        if key != last_key or (call := last_call()) is None:
            invocation, calibration = self._describe(block, operands, conditions)
            call = find_call(invocation, tensors)
            if calibration:
                self.forward(find_call(calibration, tensors), tensors)
            else:
                self._last = key, weakref.ref(call)
        if call.has_backward:
            apply = _Step.apply if torch._C._are_functorch_transforms_active() else _apply_step
            return apply(self, call, *tensors)  # type: ignore[no-any-return, no-untyped-call]
        return self.forward(call, tensors)[0]

    def _describe(
        self, block: Block, operands: Mapping[str, Tensor], conditions: _Conditions
    ) -> tuple[Invocation, Invocation | None]:
        """The call that gives the results, and the one that calibrates before it."""
        storage, tensors = self.storage, operands.values()
        invocation = Invocation(
            type(block),
            block,
            tuple(operands),
            tuple([tensor.dtype for tensor in tensors]),
            tuple([each.requires_grad for each in tensors]) if torch.is_grad_enabled() else None,
            *conditions,
            self.save_minimal,
            self.fused,
            () if storage is None else storage.operands,
            self.parallelism,
        )
        if invocation.setting is None or not invocation.setting.calibrating:
            return invocation, None
        return (
            invocation._replace(setting=None if self.custody is None else self.custody.setting),
            invocation._replace(wanted=None, training=True),
        )

    def _get_scale(self, call: Call, state: ScalingState) -> Tensor:
        prepare = state.prepare if call.invocation.training else state.prepare_to_read
        prepare(call.device, call.history_length)
        scale = state.scale
        for tape in ambient.tapes:
            if tape.replay is None:
                tape.scales.append(scale.clone())
            else:
                scale = next(tape.replay)
        return scale

    def expire_weights(self) -> None:
        """The next call that reuses quantized weights makes them first."""
        for cache in self._caches.values():
            cache.fresh.clear()

    def _get_cache(self, call: Call) -> _WeightCache:
        invocation = call.invocation
        key = invocation.setting and invocation.setting.attribute, invocation.dtype, call.device
        return self._caches.get(key) or self._caches.setdefault(key, _WeightCache())

    def _get_prepared(self, call: Call) -> tuple[list[Tensor], bool]:
        """The call's prepared weights, and whether they have yet to be written."""
        if self.custody and call.invocation.stored:
            stored = self.custody.get_codes().tensors
            for name in call.prepared:
                stored[name] = stored[name].to(call.device)
            return [stored[name] for name in call.prepared], False
        if not call.reuses_weights:
            return call.allocate(call.prepared.values()), True
        cache = self._get_cache(call)
        for name in call.prepared.keys() - cache.tensors.keys():
            (cache.tensors[name],) = call.allocate([call.prepared[name]])
        is_stale = not cache.fresh.issuperset(call.prepared)
        cache.fresh.update(call.prepared)
        return [cache.tensors[name] for name in call.prepared], is_stale

    def _note_forward(self, invocation: Invocation, repeats: bool) -> None:
        if repeats:
            needs_tape = self._trained_quantized
            if setting := invocation.setting:
                needs_tape = bool(setting.history_length) and not awaits_update(self.state)
            if needs_tape and not ambient.tapes:
                raise RuntimeError(
                    "a forward pass is being recomputed without its recipe or its delayed scales; "
                    "use te_mlir.pytorch.checkpoint, or "
                    "context_fn=te_mlir.pytorch.checkpoint_contexts"
                )
            return
        # The first pass of a reentrant checkpoint looks like evaluation.
        self._trained_quantized = invocation.setting is not None
        if invocation.first_microbatch:
            self.expire_weights()
            for name in self.fused if invocation.training else ():
                for weight in self._get_fused(name):
                    start_step(weight)

    def forward(
        self, call: Call, tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor, Sequence[Tensor]]:
        """The outputs, the saved arena, and the operands as they were passed."""
        invocation = call.invocation
        repeats = is_in_backward()
        self._note_forward(invocation, repeats)
        record = invocation.training and not repeats
        dense, addresses = make_dense(tensors, call.stored)
        prepared, is_stale = self._get_prepared(call) if call.prepared else ([], False)
        addresses += get_addresses(prepared)
        if call.history_length and self.state and invocation.setting:
            addresses += self._get_scale(call, self.state).data_ptr(), self.state.storage.data_ptr()
            if record:
                mark_recorded(self.state, invocation.setting.group, call.update_scales, call.slots)
        if is_stale:
            call.run(call.quantize_weights, addresses, 0, record)
        *outputs, saved = call.allocate(call.results)
        call.run(call.forward, addresses + get_addresses(outputs), saved.data_ptr(), record)
        if port := call.fp8_output:
            outputs[: len(port.parts)] = [port.wrap(outputs[: len(port.parts)])]
        return outputs, saved, dense

    def _run_backward(
        self, call: Call, saved: Tensor, operands: Sequence[Tensor], gradients: list[Tensor]
    ) -> None:
        """Writes `gradients`, and wraps the first if it is FP8.

        `operands` are the kept tensors, then the outputs' gradients.
        """
        if call.rounds_at_random:
            operands = [*operands, draw_seed(call.device)]
        operands, addresses = make_dense(operands)
        addresses += get_addresses(gradients)
        if port := call.fp8_grad:
            scales = call.allocate([*port.parts.values()][1:])
            addresses += get_addresses(scales)
            gradients[0] = port.wrap([gradients[0], *scales])
        if call.prepared:
            custody = self.custody if call.invocation.stored else None
            prepared = (custody.get_codes() if custody else self._get_cache(call)).tensors
            addresses += [prepared[name].data_ptr() for name in call.prepared]
        if call.history_length and self.state and call.invocation.setting:
            self.state.prepare(call.device, call.history_length)
            addresses += self.state.scale.data_ptr(), self.state.storage.data_ptr()
            mark_recorded(self.state, call.invocation.setting.group, call.update_scales, call.slots)
            update_after_backward()
        call.run(call.backward, addresses, saved.data_ptr(), True)

    def differentiate(
        self, call: Call, saved: Tensor, operands: Sequence[Tensor]
    ) -> Mapping[int, Tensor | None]:
        """The gradients, by operand. Those of fused weights go to their main_grad."""
        if not call.fused:
            gradients = call.allocate(call.gradients)
            self._run_backward(call, saved, operands, gradients)
            return dict(zip(call.targets, gradients, strict=True))
        names = call.invocation.names
        fused = {
            index: MainGrad(self._get_fused(names[index]), call.shapes[index])
            for index in call.fused
        }
        gradients = [
            fused[index].gradient if index in fused else call.allocate([layout])[0]
            for index, layout in zip(call.targets, call.gradients, strict=True)
        ]
        self._run_backward(call, saved, operands, gradients)
        written = dict(zip(call.targets, gradients, strict=True))
        return written | {index: each.finish() for index, each in fused.items()}


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: Runner, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved, dense = runner.forward(call, tensors)
        ctx.step = runner, call
        ctx.save_for_backward(saved, *[dense[index] for index in call.kept])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("these modules have no second derivative; drop create_graph=True")
        runner, call = ctx.step
        saved, *kept = ctx.saved_tensors
        gradients = runner.differentiate(call, saved, [*kept, *output_gradients])
        return None, None, *map(gradients.get, range(len(call.shapes)))


# Function.apply first searches the arguments for functorch's wrappers, in Python.
_apply_step = super(torch.autograd.Function, _Step).apply
