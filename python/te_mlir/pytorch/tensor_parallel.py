"""PyTorch's column- and row-wise styles, which by themselves take only an `nn.Linear`."""

import functools
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    parallel,
)

from te_mlir.pytorch.modules._layers import LayerNormLinear, Linear

__all__ = ["ColwiseParallel", "RowwiseParallel"]


def _distribute(style: Any, module: Any, mesh: DeviceMesh, axis: int) -> nn.Module:
    if module.tp_size > 1 or module.fuse_wgrad_accumulation or module.delay_wgrad_compute:
        raise ValueError(
            "a parallel style does not go with tp_size, fuse_wgrad_accumulation or "
            "delay_wgrad_compute"
        )
    cuts = {"weight": Shard(axis), "bias": Replicate() if axis else Shard(0)}

    def partition(name: str, own: nn.Module, mesh: DeviceMesh) -> None:
        for path, whole in list(own.named_parameters()):
            cut = [cuts.get(path, Replicate())]
            shard = distribute_tensor(
                whole.detach().clone(), mesh, cut, src_data_rank=style.src_data_rank
            )
            own.register_parameter(path, nn.Parameter(shard, whole.requires_grad))

    layouts = style.input_layouts, (Shard(-1) if axis else Replicate(),)
    return distribute_module(
        module,
        mesh,
        partition,
        functools.partial(style._prepare_input_fn, *layouts),
        functools.partial(style._prepare_output_fn, style.output_layouts, style.use_local_output),
    )


class ColwiseParallel(parallel.ColwiseParallel):
    """It also takes a `Linear` or a `LayerNormLinear`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, Linear | LayerNormLinear):
            return _distribute(self, module, device_mesh, axis=0)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """It also takes a `Linear`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, Linear):
            return _distribute(self, module, device_mesh, axis=1)
        return super()._apply(module, device_mesh)
