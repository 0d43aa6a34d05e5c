"""Writes what attention does to its scores beside the softmax."""

from collections.abc import Mapping
from typing import Any

from te_mlir import ir
from te_mlir.common._graph import Value
from te_mlir.dialects import arith, math, te

# The operands that attention captures. Each broadcasts to [batch, heads, queries, keys].
SLOPES = "alibi_slopes"
CAPTURES = (SLOPES,)


def make_slopes(slopes: tuple[float, ...]) -> Value:
    f32 = ir.F32Type.get()
    listed = te.constant(te.tensor_type([len(slopes)], f32), ir.DenseF32ArrayAttr.get(slopes))
    return te.reshape(te.tensor_type([1, len(slopes), 1, 1], f32), listed)


def write_scores(region: Any, captures: Mapping[str, Value]) -> None:
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    body = region.blocks.append(f32, i32, i32, *[f32 for _ in captures])
    score, query, key, *rest = body.arguments
    elements = dict(zip(captures, rest, strict=True))
    with ir.InsertionPoint(body):
        distance = math.absf(arith.sitofp(f32, arith.subi(query, key)))
        te.yield_([math.fma(elements[SLOPES], arith.negf(distance), score)])
