"""What PyTorch's tracers and transforms get from a call. A plan's run is invisible to them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import _FlopCounterMode

_core: Any = torch._C
_get_keys = _core._dispatch_tls_local_include_set
_WATCHING = functools.reduce(
    operator.or_,
    (
        _core.DispatchKeySet(_core._parse_dispatch_key(name)).raw_repr()
        for name in ("Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode")
    ),
)
_TRANSFORMS = {
    "Vmap": "torch.vmap",
    "Grad": "torch.func.grad, vjp and jacrev",
    "Jvp": "forward-mode derivatives, as of torch.func.jvp and jacfwd",
    "Functionalize": "torch.func.functionalize",
}


def is_watched() -> bool:
    """Cheap, and false in ordinary eager use."""
    return bool(_get_keys().raw_repr() & _WATCHING) or forward_ad._current_level >= 0


def is_traced() -> bool:
    """By make_fx or torch.export, or with fake tensors. Other dispatch modes only look on."""
    has_fake_mode = _core._get_dispatch_mode(_core._TorchDispatchModeKey.FAKE) is not None
    return has_fake_mode or get_proxy_mode() is not None


def is_counted() -> bool:
    """By FlopCounterMode, which sees a plan only as an operator."""
    return any(isinstance(mode, _FlopCounterMode) for mode in _get_current_dispatch_mode_stack())


def refuse_forward_mode() -> None:
    """A graph's operator cannot see whether its operands have tangents."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "te_mlir's modules do not support forward-mode derivatives; use backward"
        )


def refuse_transforms(tensors: Sequence[Tensor]) -> None:
    """Raises for those that would miss what a plan computes."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise NotImplementedError(
            "te_mlir's modules do not support torch.jit.trace; use torch.compile or torch.export"
        )
    if transform := _core._functorch.peek_interpreter_stack():
        is_wrapped = any(map(_core._functorch.is_functorch_wrapped_tensor, tensors))
        if is_wrapped or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
            raise NotImplementedError(
                f"te_mlir's modules do not support {_TRANSFORMS[transform.key().name]}"
            )
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):  # type: ignore[no-untyped-call]
        refuse_forward_mode()
