"""Lets Megatron-Core run without a GPU. It names CUDA wherever it makes a tensor or waits.

Only PyTorch is patched, so Megatron and te_mlir run as they are.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _redirect(function):
    def on_cpu(*args, pin_memory=False, **kwargs):
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*["cpu" if _is_cuda(each) else each for each in args], **kwargs)

    return on_cpu


def _name_type(tensor, *args, original=torch.Tensor.type, **kwargs):
    result = original(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _gather_at_once(whole, own, group=None, async_op=False):
    """Megatron coalesces the gathers of buffers of different types, which gloo would mix up."""
    parts = whole.view(-1).chunk(dist.get_world_size(group))
    return dist.all_gather(list(parts), own.flatten().clone(), group, async_op)


def _exchange(output, input, *sizes, original=dist.all_to_all_single, **options):
    """Megatron turns its sizes into lists only if they are on a GPU."""
    lists = {name: each.tolist() for name, each in options.items() if torch.is_tensor(each)}
    return original(output, input, *sizes, **options | lists)


def install():
    """For the rest of the process. The CPU's generator also stands for the GPU's."""
    cuda, generator = torch.cuda, torch.default_generator
    cuda.current_device = lambda: "cpu"
    cuda.synchronize = cuda.empty_cache = lambda *_: None
    cuda.is_current_stream_capturing = lambda: False
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Idle
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.nvtx = mock.MagicMock()
    cuda.manual_seed = generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda device=None: generator.get_state()
    cuda._lazy_call = lambda function: function()
    cuda.default_generators = {"cpu": generator}
    dist.all_gather_into_tensor = _gather_at_once
    dist.all_to_all_single = _exchange
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.type = _name_type
    for name in ("empty", "zeros", "ones", "full", "tensor", "arange"):
        setattr(torch, name, _redirect(getattr(torch, name)))
    torch.Tensor.to = _redirect(torch.Tensor.to)


class _Idle:
    """A stream or an event, with nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Idle
