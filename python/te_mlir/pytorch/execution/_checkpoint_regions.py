"""Finds the activation checkpoints around a call. PyTorch has no public way to ask.

A checkpoint gets a tape when it is first found, and runs its recomputation inside that tape's
`replay`. Only the checkpoint holds the tape, so both are freed together.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import _CheckpointFrame

_TAPE = "_te_mlir_tape"
# What the engine calls for a node's backward. Later versions of PyTorch have both.
_ENTRIES = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]
_autograd: Any = torch._C._autograd
_get_top_hooks = _autograd._top_saved_tensors_default_hooks
# Unlike no_grad, the forward of an autograd.Function turns this off.
_is_forward_ad_enabled = torch._C._is_fwd_grad_enabled


class Replayable(Protocol):
    def replay(self) -> contextlib.AbstractContextManager[None]: ...


_Tape = TypeVar("_Tape", bound=Replayable)


def find_tapes(create: Callable[[bool], _Tape]) -> list[_Tape]:
    """`create` is told whether the checkpoint runs a training forward with gradients off."""
    tapes = []
    if _get_top_hooks(False):
        tapes += [_tape_frame(frame, create) for frame in _find_frames()]
    if not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled()):
        tapes += [_tape_node(node, create) for node in _find_nodes()]
    return tapes


def _find_frames() -> Iterator[_CheckpointFrame]:
    """Without reentrance, a checkpoint is a pair of hooks on saved tensors."""
    stack = []
    while hooks := _get_top_hooks(False):
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    for pack, _ in stack:
        if getattr(pack, "__module__", None) == _CheckpointFrame.__module__:
            held = (cell.cell_contents for cell in pack.__closure__ or ())
            yield from (each for each in held if isinstance(each, _CheckpointFrame))


def _tape_frame(frame: Any, create: Callable[[bool], _Tape]) -> _Tape:
    tape: _Tape | None = vars(frame).get(_TAPE)
    if tape is None:
        tape = vars(frame)[_TAPE] = create(False)
        recompute, replay = frame.recompute_fn, tape.replay

        def recompute_in_replay(*args: Any, **kwargs: Any) -> None:
            with replay():
                recompute(*args, **kwargs)

        frame.recompute_fn = recompute_in_replay
    return tape


def _find_nodes() -> set[Any]:
    """A reentrant checkpoint of any library is an autograd.Function, and so is a compiled graph."""
    nodes = set()
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        # Reading a frame's variables keeps their values alive, so modules are passed over.
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node: Any = frame.f_locals.get(code.co_varnames[0])
            # A node without edges will have no backward.
            if isinstance(node, BackwardCFunction) and node.next_functions:
                nodes.add(node)
        frame = frame.f_back
    return nodes


def _tape_node(node: Any, create: Callable[[bool], _Tape]) -> _Tape:
    tape: _Tape | None = vars(node).get(_TAPE)
    if tape is None:
        # Each call in a compiled graph has been traced with its own gradient mode.
        tape = vars(node)[_TAPE] = create(not hasattr(node._forward_cls, "_aot_id"))
        for entry in _ENTRIES:
            vars(node)[entry] = functools.partial(_apply_in_replay, weakref.ref(node), entry)
    return tape


def _apply_in_replay(reference: Callable[[], Any], entry: str, *gradients: Any) -> Any:
    node = reference()
    with vars(node)[_TAPE].replay():
        results = getattr(type(node), entry)(node, *gradients)
    # The node lives as long as the loss does.
    if not _autograd._get_current_graph_task_keep_graph():
        for name in (_TAPE, *_ENTRIES):
            del vars(node)[name]
    return results
