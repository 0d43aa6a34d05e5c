"""The functions that put fusions of the user's in the place of operations."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from te_mlir.common.recipe import Recipe
from te_mlir.pytorch.ops._by_hand import Schedule, Span

# It takes a list of operations and the keyword `recipe`, and gives the list with its fusions.
Fusion = Callable[..., Sequence[Any]]

_joint: list[Fusion] = []
_forward: list[Fusion] = []
_backward: list[Fusion] = []


def register_forward_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """Its fusions serve both passes. These functions are applied before the others."""
    _joint.insert(0 if prepend else len(_joint), op_fusion_func)


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    _forward.insert(0 if prepend else len(_forward), op_fusion_func)


def register_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    _backward.insert(0 if prepend else len(_backward), op_fusion_func)


def count_fusions() -> int:
    return len(_joint) + len(_forward) + len(_backward)


def _fuse(functions: Sequence[Fusion], ops: Sequence[Any], recipe: Recipe | None) -> Sequence[Any]:
    for function in functions:
        ops = function([*ops], recipe=recipe)
    return ops


def _locate(fused: Sequence[Any], operations: Sequence[Any]) -> dict[int, tuple[Any, int]]:
    """By its first place, each entry and the place after its last."""
    places: dict[int, tuple[Any, int]] = {}
    covered: list[Any] = []
    for op in fused:
        start = len(covered)
        covered += op.basic_ops if op.is_fused_op else [op]
        places[start] = op, len(covered)
    if covered != [*operations]:
        raise ValueError("a fusion function must keep all the operations, in their order")
    return places


def apply_fusions(operations: Sequence[Any], recipe: Recipe | None) -> list[Any]:
    """The operations that no fusion takes, and Schedules for the others."""
    joint = _fuse(_joint, operations, recipe)
    passes = [_locate(_fuse(each, joint, recipe), operations) for each in (_forward, _backward)]
    # A schedule ends only where neither pass is in the middle of a fusion.
    cuts = [*sorted(passes[0].keys() & passes[1].keys()), len(operations)]
    parts = []
    for start, stop in itertools.pairwise(cuts):
        spans: list[list[Span]] = [
            [
                (op, slice(first - start, last - start))
                for first, (op, last) in places.items()
                if start <= first < stop
            ]
            for places in passes
        ]
        is_taken = any(op.is_fused_op for each in spans for op, _ in each)
        parts.append(Schedule(operations[start:stop], *spans) if is_taken else operations[start])
    return parts
