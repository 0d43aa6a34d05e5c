"""Answers on the host what a model asks about positions that it has just counted out.

transformers makes its positions by `arange`, and then asks whether they hold packed documents. To
get that from a GPU, the host would wait for the whole previous step, and the GPU would then wait
for the host to record the layers. So such integers are computed again on the CPU.
"""

import functools
from collections.abc import Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from te_mlir._importers.fx._nodes import name_function
from te_mlir.pytorch.conversion._recording import may_write

# On integers, they give the same on each device.
_EXACT = frozenset(
    ["add", "sub", "eq", "ne", "diff", "cumsum", "all", "any", "getitem", "unsqueeze", "expand"]
)
_MOST_TENSORS, _MOST_ELEMENTS = 64, 1 << 20


class _Known:
    """How a tensor was made. Other known tensors among the arguments are of this class too."""

    def __init__(self, tensor: Tensor, func: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        # It is held so that no other gets its id.
        self.tensor, self.version = tensor, tensor._version
        self._func, self._args, self._kwargs = func, args, kwargs

    @functools.cached_property
    def on_cpu(self) -> Any:
        kwargs = {name: _compute(each) for name, each in self._kwargs.items()}
        return self._func(*map(_compute, self._args), **kwargs)


_PLAIN = int, str, NoneType, EllipsisType, torch.dtype, _Known


def _compute(argument: Any) -> Any:
    return argument.on_cpu if isinstance(argument, _Known) else argument


def _list_leaves(values: Sequence[Any]) -> Iterator[Any]:
    for each in values:
        if isinstance(each, slice):
            yield from (each.start, each.stop, each.step)
        elif isinstance(each, tuple):
            yield from _list_leaves(each)
        else:
            yield each


class KnownPositions(TorchFunctionMode):
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}

    def _find(self, value: Any) -> Any:
        known = self._known.get(id(value))
        return known if known and known.version == value._version else value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not (self._known or func is torch.arange):
            return func(*args, **kwargs)
        if func is Tensor.__bool__ and isinstance(known := self._find(args[0]), _Known):
            return bool(known.on_cpu)
        if may_write(func, args, kwargs):
            # An alias may have a version of its own.
            self._known.clear()
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is torch.arange:
            self._note(result, func, args, kwargs | {"device": "cpu"})
        elif args and id(args[0]) in self._known and name_function(func) in _EXACT:
            self._note(result, func, args, kwargs)
        return result

    def _note(self, result: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if type(result) is not Tensor or result.dtype not in (torch.int64, torch.bool):
            return
        has_room = len(self._known) < _MOST_TENSORS and result.numel() <= _MOST_ELEMENTS
        if result.is_cpu or result.is_inference() or not has_room:
            return
        args, kwargs = [*map(self._find, args)], {at: self._find(kwargs[at]) for at in kwargs}
        if all(isinstance(each, _PLAIN) for each in _list_leaves([*args, *kwargs.values()])):
            self._known[id(result)] = _Known(result, func, args, kwargs)
