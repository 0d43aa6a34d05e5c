"""delay_wgrad_compute: backward leaves out the weights' GEMMs, and a later call runs them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_mlir.common._chain_spec import Activate, Chain
from te_mlir.common._layer_specs import Dense, GroupedDense, LayerSpec, Mlp, Projection, Sublayer
from te_mlir.common._weight_gradient_spec import GroupedWeightGradient, WeightGradient
from te_mlir.pytorch._options import refuse
from te_mlir.pytorch.execution._call import Call, find_call
from te_mlir.pytorch.execution._main_grad import MainGrad, start_step
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.execution._weight_cache import WeightCache
from te_mlir.pytorch.quantization._scaling import SLOTS_PER_GEMM, ScalingState, Snapshot


class _Product(NamedTuple):
    """A weight gradient's GEMM, but for its tensors."""

    spec: LayerSpec
    # The forward call, the scales that it cast with, and the slots of its input among those.
    call: Call
    scales: Snapshot | None
    input_slots: slice
    # The operands that it is the gradient of, by their names.
    weights: dict[str, Tensor]


class _Queued(NamedTuple):
    product: _Product
    operands: dict[str, Tensor]
    # Those of the backward pass.
    scales: Snapshot | None


class _Queue(torch.autograd.Function):
    """Passes on a GEMM's result. In the backward pass it keeps that result's gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, queue: Callable[..., None], *operands: Tensor) -> Tensor:
        ctx.queue = queue
        ctx.save_for_backward(*operands)
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        ctx.queue(*operands, gradient)
        return gradient, None, *[None] * len(operands)


class DelayingRunner(Runner):
    """It runs its plans as if the weights were frozen."""

    def _start(self) -> None:
        super()._start()
        self._queued: collections.deque[_Queued] = collections.deque()
        self._begun: tuple[Call, Snapshot | None] | None = None
        self.hooks: list[Callable[[], object]] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_queued", "_begun", "hooks"))

    def fuse(self, operand: str, parameter_slots: Sequence[tuple[nn.Module, str]]) -> None:
        """No plan of the backward pass writes a main_grad."""
        super().fuse(operand, parameter_slots)
        self.fused = ()

    def _begin(self, call: Call) -> tuple[ScalingState | Snapshot | None, bool]:
        scales, record = super()._begin(call)
        if record and call.invocation.first_microbatch:
            for name in self._parameter_slots.keys() & call.invocation.names:
                for weight in self._get_fused(name):
                    start_step(weight)
        self._begun = call, scales.take_snapshot() if scales and call.has_backward else None
        return scales, record

    def __call__(
        self,
        spec: LayerSpec,
        operands: dict[str, Tensor],
        first_microbatch: bool | None = None,
        drops: bool = False,
    ) -> Sequence[Tensor]:
        if not torch.is_grad_enabled():
            return super().__call__(spec, operands, first_microbatch)
        # A replay would not queue the weights' gradients, and so would lose them.
        refuse(**{"a graph of a module with delay_wgrad_compute": WeightCache.is_bypassed})
        return self._delay_all(spec, operands, first_microbatch)  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _delay_all(self, spec: Any, operands: dict[str, Tensor], first: bool | None) -> Any:
        is_wide = bool(self._parameter_slots)
        if isinstance(spec, GroupedDense):
            gradient = GroupedWeightGradient(spec.layer, is_wide)
            slots = slice(len(operands["group_sizes"]))
            return self._delay(spec, gradient, ("kernel",), slots, operands, first)
        norm = Chain.join(*[spec.norm] if spec.norm else [])
        if isinstance(spec, Dense):
            dense = WeightGradient(norm, spec.projection, (spec.projection.layer,), is_wide)
            return self._delay(spec, dense, spec.projection.weights, slice(1), operands, first)
        # An MLP is cut in two, since each GEMM's gradient needs what lies between them.
        assert isinstance(spec, Mlp)
        layers = spec.up.layer, spec.down.layer
        activate = Activate(spec.activation, spec.activation_parameters)

        def run(part: Any, prologue: Chain, gemm: Projection, own: dict[str, Tensor]) -> Any:
            slot = layers.index(gemm.layer) * SLOTS_PER_GEMM
            gradient, slots = WeightGradient(prologue, gemm, layers, is_wide), slice(slot, slot + 1)
            return self._delay(Sublayer(part, layers), gradient, gemm.weights, slots, own, first)

        late = {
            at: operands.pop(at) for at in spec.down.weights + spec.down.biases if at in operands
        }
        up = Dense(spec.up, spec.norm, spec.return_norm, spec.gather_norm)
        wide, *normed = run(up, norm, spec.up, operands)
        down = Chain.join(activate, spec.down)
        return *run(down, Chain.join(activate), spec.down, {"x": wide} | late), *normed

    def _delay(
        self,
        spec: LayerSpec,
        gradient: LayerSpec,
        names: Sequence[str],
        input_slots: slice,
        operands: dict[str, Tensor],
        first_microbatch: bool | None,
    ) -> Sequence[Tensor]:
        weights = {name: operands[name] for name in names if name in operands}
        if not any(weight.requires_grad for weight in weights.values()):
            return super().__call__(spec, operands, first_microbatch)
        others = {name: each for name, each in operands.items() if name not in weights}
        frozen = operands | {name: weight.detach() for name, weight in weights.items()}
        if not frozen["x"].requires_grad:
            # Otherwise no backward plan would record the amax of the result's gradient.
            frozen["x"] = frozen["x"].detach().requires_grad_()
        y, *rest = super().__call__(spec, frozen, first_microbatch)
        assert self._begun
        product = _Product(gradient, *self._begun, input_slots, weights)

        def queue(*tensors: Tensor) -> None:
            assert self.state
            given = dict(zip([*others, "gradient"], map(Tensor.detach, tensors), strict=True))
            self._queued.append(
                _Queued(product, given, product.scales and self.state.take_snapshot())
            )

        return _Queue.apply(y, queue, *others.values()), *rest  # type: ignore[no-untyped-call]

    def run_queued(self) -> None:
        """Runs the products of the oldest backward pass, which has one for each GEMM at most."""
        if not self._queued:
            return
        done: set[int] = set()
        while self._queued and (slot := self._queued[0].product.input_slots.stop) not in done:
            done.add(slot)
            queued = self._queued.popleft()
            self._deliver(queued.product, self._compute(queued))
        for hook in self.hooks:
            hook()

    def _compute(self, queued: _Queued) -> Tensor:
        product, operands, scales = queued
        if scales and product.scales:
            # The forward scales have been updated since, and by now perhaps the backward ones.
            scales, slots = (
                Snapshot(scales.scale.clone(), scales.storage.clone()),
                product.input_slots,
            )
            length = product.call.history_length
            rows = slice((slots.start or 0) * length, slots.stop * length)
            scales.scale[slots] = product.scales.scale[slots]
            scales.storage[rows] = product.scales.storage[rows]
        # As matrices, or a plan that communicates would give its result their leading axes.
        tensors = [each.flatten(0, -2) if each.dim() > 2 else each for each in operands.values()]
        invocation = product.call.invocation._replace(
            kind=type(product.spec),
            spec=product.spec,
            names=tuple(operands),
            dtypes=tuple(tensor.dtype for tensor in tensors),
            wanted=None,
            first_microbatch=None,
            stored=(),
        )
        return self.forward(find_call(invocation, tensors), tensors, (scales, False))[0]

    def _deliver(self, product: _Product, gradient: Tensor) -> None:
        """Through autograd, so that the weights' hooks run."""
        parts = gradient.split([len(weight) for weight in product.weights.values()])  # type: ignore[no-untyped-call]
        for (name, weight), part in zip(product.weights.items(), parts, strict=True):
            if weight.requires_grad and name in self._parameter_slots:
                part = MainGrad(self._get_fused(name), weight.shape, part.dtype, set()).take(part)
            if weight.requires_grad and part is not None:
                weight.backward(part.to(weight.dtype))  # type: ignore[no-untyped-call]
