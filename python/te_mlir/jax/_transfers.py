"""The ops of a plan that span ranks, as collectives of JAX along one axis of a shard_map."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array, lax

from te_mlir import ir

_Transfer = Callable[[Array, str], Array]


def _take_from_ring(x: Array, axis: str, shift: int) -> Array:
    size = lax.axis_size(axis)
    moved: Array = lax.ppermute(x, axis, [((rank + shift) % size, rank) for rank in range(size)])
    return moved


def _take_chunk(x: Array, axis: str, shift: int) -> Array:
    size = lax.axis_size(axis)
    rows = len(x) // size
    return lax.dynamic_slice_in_dim(x, (lax.axis_index(axis) + shift) % size * rows, rows)


def _list_transfers(op: Any) -> list[_Transfer]:
    """One for each operand."""
    match op.operation.name:
        case "te.all_gather":
            return [functools.partial(lax.all_gather, tiled=True)]
        case "te.reduce_scatter":
            return [functools.partial(lax.psum_scatter, tiled=True)]
        case "te.ring_exchange":
            return [functools.partial(_take_from_ring, shift=shift) for shift in op.shifts]
        case "te.chunk":
            return [functools.partial(_take_chunk, shift=op.shift.value)]
    raise NotImplementedError(f"XLA cannot run a {op.operation.name} for a plan")


def _list_names(attributes: Any) -> list[str]:
    return [ir.StringAttr(ir.DictAttr(each)["te.name"]).value for each in attributes]


class Transfers:
    """A segment into which te-cut-at-collectives has put such ops."""

    def __init__(self, forward: Any) -> None:
        body = forward.regions[0].blocks[0]
        *ops, returns = body.operations
        self.reads = _list_names(forward.attributes["arg_attrs"])
        names = dict(zip(body.arguments, self.reads, strict=True))
        names |= zip(returns.operands, _list_names(forward.attributes["res_attrs"]), strict=True)
        self._steps = {
            names[result]: (transfer, names[operand])
            for op in ops
            for result, transfer, operand in zip(
                op.results, _list_transfers(op), op.operands, strict=True
            )
            if result in names
        }

    def run(self, values: Mapping[str, Array], axis: str) -> dict[str, Array]:
        return {name: move(values[read], axis) for name, (move, read) in self._steps.items()}
