"""Stands for CUDA graphs on the CPU, on top of cuda_on_cpu.

As on a GPU, a capture changes no tensor, and a replay repeats operators and plans on the same
memory, without the Python that was between them.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from te_mlir.pytorch import _graphed
from te_mlir.pytorch.execution._call import Call


def _alias(values):
    """They keep their memory, whatever becomes of the originals."""
    return pytree.tree_map_only(torch.Tensor, lambda each: each.data, values)


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps, self._originals = [], []

    def register_generator_state(self, generator):
        pass

    def _record(self, function, arguments, written):
        self._originals += [(each.data, each.detach().clone()) for each in written]
        results = function(*arguments)
        self._steps.append((function, _alias(arguments), _alias(results)))
        return results

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        if op.is_view:
            return op(*args, **kwargs or {})
        given = pytree.tree_leaves((args, kwargs)) if op._schema.is_mutable else ()
        written = filter(torch.is_tensor, given)
        return self._record(lambda args, kwargs: op(*args, **kwargs), (args, kwargs or {}), written)

    def _run_plan(self, run, call, entry, tensors, record):
        tensors[:] = [each.contiguous() for each in tensors]
        with _disable_current_modes():
            launch = functools.partial(run, call, entry, record=record)
            return self._record(launch, (tensors,), [x for x in tensors if type(x) is torch.Tensor])

    @contextlib.contextmanager
    def capture(self, pool=None, stream=None, capture_error_mode=None):
        run = functools.partial(self._run_plan, Call.run)
        with mock.patch.object(Call, "run", lambda *arguments: run(*arguments)), self:
            yield
        for tensor, original in reversed(self._originals):
            if tensor.is_contiguous():
                tensor.copy_(original)

    @torch.no_grad()
    def replay(self):
        for function, arguments, results in self._steps:
            pairs = map(pytree.tree_leaves, (results, function(*arguments)))
            for static, new in zip(*pairs, strict=True):
                if torch.is_tensor(static):
                    static.copy_(new)


def install():
    """For the rest of the process."""
    cuda, recorder = torch.cuda, _graphed.CudaRecorder
    cuda.CUDAGraph, cuda.graph = _Graph, _Graph.capture
    cuda.graph_pool_handle = cuda.set_stream = lambda *_: ()
    cuda.memory_stats = lambda: {f"{at}_bytes.all.current": 0 for at in ("allocated", "reserved")}
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool"):
        setattr(torch._C, f"_cuda_{name}", lambda *_: None)
    recorder.__init__ = lambda self, device, pool: vars(self).update(_pool=None, _stream=None)
