"""Tells whether a weight has been written to, so that its quantized copy can be kept.

A tensor's version misses writes through `.data`, as when an adapter is merged, and those of fused
optimizers. But PyTorch ends a storage's copy-on-write state before it gives any writer the address.
So a lazy clone that is dropped at once leaves a mark that costs no copy, and that a write removes.

Other signs stand in where a writer asks for no address: another tensor on the same storage, the
step of an optimizer, the replay of a CUDA graph, and a call of a multi-tensor operator, whose CUDA
kernels write through addresses for reading. Only a write to a bare address can go unseen.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

_core: Any = torch._C
# An object for each storage, which is replaced when its mark is found gone. Weights can share one.
_epochs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
# If one thread took an address while another had a lazy clone, PyTorch would move the weight.
_lock = threading.RLock()
_MULTI_TENSOR = "aten::_foreach_", "aten::_fused_"
# Those who keep quantized copies now.
_keepers: set[Hashable] = set()
_KEY = _core.DispatchKey.BackendSelect
_BACKENDS = _core._dispatch_keyset_full_after(_KEY)


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for group in optimizer.param_groups if _keepers else ():
        for parameter in filter(can_mark, group["params"]):
            if parameter.requires_grad or parameter.grad is not None:
                _epochs.pop(parameter.untyped_storage(), None)


@functools.cache
def _watch_steps_and_replays() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))  # type: ignore[no-untyped-call]
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def note_replay(graph: torch.cuda.CUDAGraph) -> None:
        _epochs.clear()
        replay(graph)

    torch.cuda.CUDAGraph.replay = note_replay  # type: ignore[method-assign, assignment]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_writes(op: Any, written: Sequence[int], keys: Any, *args: Any, **kwargs: Any) -> Any:
    for tensor in (each for at in written for each in args[at]):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            # It removes the mark.
            tensor.data_ptr()
    return op.redispatch(keys & _BACKENDS, *args, **kwargs)


@functools.cache
def _list_multi_tensor_writers() -> list[tuple[Any, list[int]]]:
    """Each operator, with the places of the lists that it writes to."""
    writers = []
    for name in _core._dispatch_get_all_op_names():
        if name.startswith(_MULTI_TENSOR):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            lists = (each for each in enumerate(op._schema.arguments) if not each[1].kwarg_only)
            if written := [at for at, each in lists if each.is_write and "List" in str(each.type)]:
                writers.append((op, written))
    return writers


class _OperatorHooks:
    """Each call that they watch passes through Python, so they stay only while they are needed."""

    def install(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for op, written in _list_multi_tensor_writers():
            note = functools.partial(_note_writes, op, written)
            self._library.impl(op, note, _KEY.name, with_keyset=True)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        # Another thread may be in one of them, where it waits for the interpreter's lock.
        self._held = [torch.library.get_kernel(op, _KEY) for op, _ in _list_multi_tensor_writers()]
        self._library._destroy()  # type: ignore[no-untyped-call]


_hooks = _OperatorHooks()


def watch_writers(keeper: Hashable = None) -> None:
    """Those that leave the mark, in all threads, until that keeper calls `stop_watching`."""
    with _lock:
        if not _keepers:
            _watch_steps_and_replays()
            _hooks.install()
        _keepers.add(keeper)


def stop_watching(keeper: Hashable) -> None:
    with _lock:
        if _keepers == {keeper}:
            _hooks.remove()
        _keepers.discard(keeper)


def read_stamp(tensor: Tensor) -> Hashable:
    """Under `watch_writers`, two stamps are equal only if the tensor had the same values."""
    storage = tensor.untyped_storage()
    # The tensor is one user, and `storage` is the other. An array of NumPy would be a third.
    is_shared = _core._storage_Use_Count(storage._cdata) > 2
    if is_shared or not _core._is_cow_tensor(tensor) or storage not in _epochs:
        _epochs[storage] = object()
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_neg()
    return _epochs[storage], view, tensor._version


@contextlib.contextmanager
def watching(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Inside it, read their stamps and then run the plan that takes their addresses."""
    with _lock:
        try:
            yield
        finally:
            for tensor in filter(can_mark, tensors):
                # It fails for mapped or shared memory, to which others can write unseen.
                with contextlib.suppress(RuntimeError):
                    torch._lazy_clone(tensor.detach())


def can_mark(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and not tensor.is_inference()
