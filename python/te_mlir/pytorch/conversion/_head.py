"""The forwards of a language model and of its output layer, by which its loss fuses."""

import contextlib
import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from te_mlir._importers.fx import Note, Use
from te_mlir.pytorch.conversion._ambient import Ambient, read_ambient
from te_mlir.pytorch.conversion._explain import warn_of_unreached_products
from te_mlir.pytorch.conversion._forward import Forward
from te_mlir.pytorch.conversion._logits import defer_logits
from te_mlir.pytorch.conversion._pending import active
from te_mlir.pytorch.conversion._positions import KnownPositions
from te_mlir.pytorch.conversion._program import Report, choose_setting
from te_mlir.pytorch.execution._tracers import is_watched


class _Calls(threading.local):
    has_labels = False


_calls = _Calls()


def takes_labels(module: nn.Module) -> bool:
    return "labels" in inspect.signature(type(module).forward).parameters


class ModelForward(Forward):
    """That of a module around the layers. A hook would not do, since PEFT calls `forward`."""

    # Whether it has the output layer as a child, and whether it has a list of layers.
    notes_labels = has_layers = False
    # Until its first call has shown what the plans take.
    checks_share = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_own(args, kwargs)
        outer = _calls.has_labels
        if self.notes_labels:
            _calls.has_labels = kwargs.get("labels") is not None
        knows_positions = self.has_layers and not (is_watched() or _is_under_dynamo())
        try:
            with KnownPositions() if knows_positions else contextlib.nullcontext():
                result = self._call_own(args, kwargs)
        finally:
            _calls.has_labels = outer
        if self.checks_share:
            self.checks_share = False
            warn_of_unreached_products(self._module)
        return result


def _is_under_dynamo() -> bool:
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


class HeadForward(Forward):
    fuses_loss = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._can_defer():
            return super().__call__(*args, **kwargs)
        self.reports = ()
        with _DeferredProduct(self):
            return self._call_own(args, kwargs)

    def _can_defer(self) -> bool:
        if not (self.fuses_loss and _calls.has_labels) or active.recorder or is_watched():
            return False
        own, weight = self._weights["weight"], self._module.weight
        if own.use in (Use.DEFAULT, Use.QUANTIZED) and choose_setting(own.setting):
            return False
        # FSDP reads every output of a model, to put a hook on it.
        if type(weight) is not nn.Parameter or "_is_fsdp_managed_module" in vars(self._module):
            return False
        # A CUDA graph, a checkpoint or torch.compile would not know of an op that comes later.
        ambient = Ambient(*read_ambient(None))
        return not (
            (weight.is_cuda and torch.cuda.is_current_stream_capturing())
            or ambient.saving_hooks
            or not (ambient.is_outside_function or torch.is_inference_mode_enabled())
            or _is_under_dynamo()
        )

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        own, kind = self._weights["weight"], weight.device.type
        flops, reason = 2 * x.numel() * len(weight), own.reason or "it is the output layer"

        def report(plan: int | None, *others: Note) -> None:
            notes = [Note("dense", plan, flops, 0, False, reason), *others]
            self.reports = [Report(notes, [own], bool(choose_setting(own.setting)))]

        report(None)
        types = {x.dtype, weight.dtype}
        if torch.is_autocast_enabled(kind) and torch.float64 not in types:
            types = {torch.get_autocast_dtype(kind)}
        # In FP16 the gradients would underflow before a loss scale reaches them.
        fits = types in ({torch.bfloat16}, {torch.float32}) and kind in ("cpu", "cuda")
        fits = fits and x.ndim > 1 and x.shape[-1:] == weight.shape[1:] and x.numel() > 0
        if not (fits and bias is None and type(x) is Tensor and x.device == weight.device):
            return nn.functional.linear(x, weight, bias)
        x, weight = (each.to(next(iter(types)), copy=True) for each in (x, weight))
        return defer_logits(x, weight, lambda: report(0, Note("cross_entropy", 0)))


class _DeferredProduct(TorchFunctionMode):
    def __init__(self, head: HeadForward) -> None:
        self._head = head

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_product = func is nn.functional.linear and not kwargs
        return (self._head.multiply if is_product else func)(*args, **(kwargs or {}))
