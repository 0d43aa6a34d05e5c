"""The three steps of a mixture of experts, as functions that the importer knows.

`experts` is `[tokens, k]`. Between the first step and the last, rows are sorted by their expert.
These definitions give the results' shapes, and run where a plan cannot.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


def _overridable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if has_torch_function(args):
            return handle_torch_function(call, args, *args)
        return function(*args)

    return call


def _sort(experts: Tensor) -> Tensor:
    return experts.flatten().argsort(stable=True)


@_overridable
def dispatch_to_experts(x: Tensor, experts: Tensor, count: int) -> Tensor:
    return x[_sort(experts) // experts.shape[1]]


@_overridable
def multiply_by_experts(
    x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, input_axis: int
) -> Tensor:
    """`input_axis` is 0 for `[experts, in, out]`, and 1 for `[experts, out, in]`."""
    own = experts.flatten().sort().values
    y = (x[:, None] @ (weight.mT if input_axis else weight)[own])[:, 0]
    return y if bias is None else y + bias[own].to(y.dtype)


@_overridable
def combine_from_experts(x: Tensor, experts: Tensor, count: int, weights: Tensor) -> Tensor:
    by_token = x[_sort(experts).argsort()].unflatten(0, experts.shape)  # type: ignore[no-untyped-call]
    return torch.sum(by_token * weights[..., None], 1).to(x.dtype)
