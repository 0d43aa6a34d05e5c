"""The state of a thread under which ops run. A recorded op runs later, but under the same."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from te_mlir.pytorch._context import Setting, thread_state

_core: Any = torch._C
_get_hooks = _core._autograd._top_saved_tensors_default_hooks
_DEVICES = "cpu", "cuda"


class Ambient(NamedTuple):
    # A recording goes on under new values of these.
    has_gradients: bool
    autocast: tuple[torch.dtype | None, ...]
    setting: Setting | None
    outer: tuple[Setting | None, ...]
    # It does not under new values of these: they mean a checkpoint, an autograd.Function, a
    # transform or another stream, at whose end nothing may still be pending.
    saving_hooks: Any
    is_outside_function: bool
    dispatch_keys: int
    stream: int | None

    def is_nested_in(self, start: "Ambient") -> bool:
        return self[4:] != start[4:]


def read_ambient(device: int | None) -> tuple[Any, ...]:
    """The fields of an Ambient. It is read for each op, and a plain tuple is made faster."""
    is_on = _core._is_any_autocast_enabled()
    return (
        torch.is_grad_enabled(),
        tuple(map(_get_autocast_type, _DEVICES)) if is_on else (None, None),
        thread_state.setting,
        thread_state.outer,
        _get_hooks(False),
        _core._is_fwd_grad_enabled(),
        _core._dispatch_tls_local_include_set().raw_repr(),
        None if device is None else _core._cuda_getCurrentRawStream(device),
    )


def _get_autocast_type(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


@contextlib.contextmanager
def restore(ambient: Ambient, stream: Any) -> Iterator[None]:
    """`stream` is the object for its stream."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled() and ambient.is_outside_function:
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(ambient.has_gradients))
        for device, dtype in zip(_DEVICES, ambient.autocast, strict=True):
            if dtype != _get_autocast_type(device):
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        if _get_hooks(False) != ambient.saving_hooks:
            hooks = ambient.saving_hooks or (torch.Tensor.detach, lambda tensor: tensor)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
        if stream is not None:
            stack.callback(torch.cuda.current_stream(stream.device).wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
        before = thread_state.setting, thread_state.outer
        thread_state.setting, thread_state.outer = ambient.setting, ambient.outer
        try:
            yield
        finally:
            thread_state.setting, thread_state.outer = before
