"""Logits that are computed only if someone reads them.

The model's own code makes its loss from them. If that is a cross-entropy, after nothing but casts,
views, factors and a soft cap, it becomes `linear_cross_entropy`. Any other op turns them into an
ordinary tensor.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from te_mlir.pytorch._loss import linear_cross_entropy
from te_mlir.pytorch.conversion._recording import is_query

_core: Any = torch._C
_LAYOUTS = {Tensor.float, Tensor.contiguous, Tensor.view, Tensor.reshape, Tensor.flatten}
_PRODUCTS = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_QUOTIENTS = {Tensor.div, Tensor.__truediv__, torch.div}
_TANGENTS = {Tensor.tanh, torch.tanh}


class _Form(NamedTuple):
    """The logits are `factor * product`, or with a cap `cap * tanh(factor * product)`."""

    factor: float = 1.0
    cap: float | None = None

    def follow(self, func: Any, args: Sequence[Any]) -> "_Form | None":
        if func in _LAYOUTS and not any(isinstance(each, Tensor | torch.dtype) for each in args):
            return self
        if func in _TANGENTS and self.cap is None:
            return self._replace(cap=1.0)
        is_scaled = func in _PRODUCTS or func in _QUOTIENTS
        if not (is_scaled and type(args[0]) in (int, float) and 0 < args[0] < math.inf):
            return None
        by = args[0] if func in _PRODUCTS else 1 / args[0]
        return _Form(self.factor * by) if self.cap is None else self._replace(cap=self.cap * by)


class _Source(NamedTuple):
    # Copies, since the logits may be read after the optimizer's step.
    x: Tensor
    weight: Tensor
    has_gradients: bool
    note_fusion: Callable[[], None]
    # The logits and the tensors that were made of them, in that order.
    members: list[weakref.ref["LazyLogits"]]


class _Step(NamedTuple):
    """How a tensor follows from the one before. The first is the product."""

    source: _Source
    form: _Form
    # On the meta device.
    example: Tensor
    parent: "LazyLogits | None" = None
    ops: tuple[Callable[[Tensor], Tensor], ...] = ()

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            result = nn.functional.linear(x, weight)
            for op in self.ops:
                result = op(result)
        return result


class LazyLogits(Tensor):
    step: _Step

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handle(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only calls from C++ get here, and autograd has seen them already."""

        def compute(lazy: LazyLogits) -> Tensor:
            return lazy.step.compute(lazy.step.source.x.detach(), lazy.step.source.weight.detach())

        if func._schema.is_mutable:
            raise RuntimeError(f"{func} cannot write to these logits; convert with fuse_loss=False")
        args, kwargs = tree_map_only(LazyLogits, compute, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    """Gives them a history for those who take it without a call that we see, as a Function does."""

    @staticmethod
    def forward(ctx: Any, step: _Step, x: Tensor, weight: Tensor) -> Tensor:
        ctx.step, like = step, step.example
        lazy: Tensor = Tensor._make_wrapper_subclass(
            LazyLogits, like.shape, like.stride(), dtype=like.dtype, device=x.device
        )
        return lazy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [each.detach().requires_grad_() for each in ctx.step.source[:2]]
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.step.compute(*leaves), leaves, gradient)


def _make(step: _Step) -> LazyLogits:
    lazy: LazyLogits = _Defer.apply(step, *step.source[:2])  # type: ignore[no-untyped-call]
    lazy.step = step
    step.source.members.append(weakref.ref(lazy))
    return lazy


def defer_logits(x: Tensor, weight: Tensor, note_fusion: Callable[[], None]) -> Tensor:
    """Stands for `linear(x, weight)`. It keeps both, so nobody else may write to them."""
    source = _Source(x, weight, torch.is_grad_enabled(), note_fusion, [])
    example = torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta")
    return _make(_Step(source, _Form(), example))


def _materialize(source: _Source) -> None:
    """All at once, so that views stay views, and a write to one reaches no copy."""
    members = [lazy for each in source.members if (lazy := each()) is not None]
    source.members.clear()
    with (
        torch.inference_mode(source.x.is_inference()),
        torch.set_grad_enabled(source.has_gradients),
    ):
        for lazy in members:
            step = vars(lazy).pop("step")
            real = step.compute(*source[:2]) if step.parent is None else step.ops[-1](step.parent)
            lazy.__class__, real.__class__, real.step = Tensor, LazyLogits, step  # type: ignore[assignment]
            _core._swap_tensor_impl(lazy, real)


def _extend(lazy: LazyLogits, func: Any, args: Sequence[Any]) -> Tensor | None:
    step = lazy.step
    if (form := step.form.follow(func, args)) is None:
        return None
    example = func(step.example, *args)
    if example is step.example:
        return lazy
    if example.shape[-1:] != step.example.shape[-1:]:
        return None
    return _make(_Step(step.source, form, example, lazy, (*step.ops, lambda x: func(x, *args))))


def _fuse_loss(step: _Step, target: Tensor, **options: Any) -> Tensor | None:
    """`options` are all those of `cross_entropy`."""
    x, device = step.source.x, step.source.x.device
    is_plain = all(options.pop(name) is None for name in ("weight", "size_average", "reduce"))
    has_classes = target.dtype == torch.int64 and target.shape == step.example.shape[:1]
    if not (is_plain and has_classes and step.example.ndim == 2 and target.device == device):
        return None
    if options["reduction"] not in ("mean", "sum") or abs(options["ignore_index"]) >= 2**30:
        return None
    factor = step.form.factor * (step.form.cap or 1.0)
    rows = (x if math.isclose(factor, 1) else x * factor).flatten(0, -2)
    with torch.autocast(device.type, enabled=False):
        loss = linear_cross_entropy(
            rows, step.source.weight, target, softcap=step.form.cap, **options
        )
    if options["reduction"] == "mean":
        # PyTorch's mean over no tokens.
        loss = torch.where((target != options["ignore_index"]).any(), loss, math.nan)
    step.source.note_fusion()
    return loss if torch.is_autocast_enabled(device.type) else loss.to(step.example.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _handle(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _core.DisableTorchFunctionSubclass():
        if is_query(func):
            return func(*args, **kwargs)
    lazies = [each for each in tree_leaves((args, kwargs)) if isinstance(each, LazyLogits)]
    result, is_first = None, len(lazies) == 1 and bool(args) and args[0] is lazies[0]
    if is_first and torch.is_grad_enabled() == args[0].step.source.has_gradients:
        if func is nn.functional.cross_entropy:
            result = _fuse_loss(args[0].step, args[1], **kwargs)
        elif not kwargs:
            result = _extend(args[0], func, args[1:])
    if result is not None:
        return result
    for source in [lazy.step.source for lazy in lazies]:
        _materialize(source)
    with _core.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)
