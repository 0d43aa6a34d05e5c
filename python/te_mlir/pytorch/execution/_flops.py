"""Counts a plan's FLOPs for `torch.utils.flop_counter`, as it counts those of PyTorch's ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from te_mlir.dialects import te
from te_mlir.pytorch.execution._call import Call
from te_mlir.pytorch.execution._custom_ops import unflatten
from te_mlir.pytorch.execution._keys import read_key


def _count(key: str, shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
    """Those of the forward and of the backward pass. Every device has the same."""
    call = Call(read_key(key), shapes, torch.device("cpu"))
    live = dict(zip(call.plan.program.bounds, call.sizes, strict=True))

    def get_shape(value: Any) -> list[int]:
        return [live[dim[0]] if isinstance(dim, tuple) else dim for dim in te.get_shape(value.type)]

    graph = call.plan.request.build()
    wanted = {each.name for each in call.plan.request.operands if each.wants_gradient}
    trained = {value for name, value in graph.arguments.items() if name in wanted}
    forward = backward = 0
    for op in graph.body.operations:
        operands, name = list(op.operands), op.operation.name
        if not trained.isdisjoint(operands):
            trained.update(op.results)
        if name in ("te.dense", "te.grouped_dense"):
            flops = 2 * math.prod(get_shape(op.results[0])) * get_shape(operands[0])[-1]
            forward += flops
            backward += flops * sum(each in trained for each in operands[:2])
        elif name == "te.attention":
            (batch, queries, width), (_, keys, _) = map(get_shape, operands[:2])
            scores = 2 * batch * queries * keys * width
            mixing = 2 * batch * queries * keys * get_shape(op.results[0])[-1]
            forward += scores + mixing
            backward += 3 * scores + 2 * mixing if op.results[0] in trained else 0
    return forward, backward


@register_flop_formula(torch.ops.te_mlir.forward, get_raw=True)
def _count_forward(key: str, *args: Any, **kwargs: Any) -> int:
    return _count(key, [tensor.shape for tensor in args[3]])[0]


@register_flop_formula(torch.ops.te_mlir.backward, get_raw=True)
def _count_backward(key: str, *args: Any, **kwargs: Any) -> int:
    return _count(key, unflatten(args[3], args[4]))[1]
