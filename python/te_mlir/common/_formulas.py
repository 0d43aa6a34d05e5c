"""Shorthands for the layer specs that are written in primitives."""

from collections.abc import Callable, Sequence

from te_mlir import ir
from te_mlir.common._graph import Value
from te_mlir.dialects import arith, math, te


def number(value: float) -> Value:
    """Inside the body of a map."""
    constant: Value = arith.constant(ir.FloatAttr.get(ir.F32Type.get(), value))
    return constant


def compute(
    operands: Sequence[Value], formula: Callable[..., Value], element: str | ir.Type = "f32"
) -> Value:
    """A te.map with one result, which has the shape of the first operand."""
    element = ir.Type.parse(element) if isinstance(element, str) else element
    op = te.MapOp([te.tensor_type(te.get_shape(operands[0].type), element)], [*operands])
    types = [each.type.element_type for each in operands]
    f32 = ir.F32Type.get()
    body = op.region.blocks.append(*[each if str(each)[0] == "i" else f32 for each in types])
    with ir.InsertionPoint(body):
        te.yield_([formula(*body.arguments)])
    result: Value = op.result
    return result


def keep_if(condition: Value, value: Value) -> Value:
    """Zero elsewhere, whatever `value` is there."""
    kept: Value = arith.select(condition, value, number(0))
    return kept


def list_columns(x: Value) -> Value:
    columns: Value = te.iota(te.tensor_type(x.type.shape[-1:], ir.Type.parse("i32")), 0)
    return columns


def widen(x: Value) -> Value:
    """In FP32, so that the gradients of its uses are summed before they are rounded."""
    return x if str(x.type.element_type) == "f32" else compute([x], lambda value: value)


def sigmoid(x: Value) -> Value:
    # The exponential cannot overflow, which would make its gradient a NaN.
    is_negative = arith.cmpf(arith.CmpFPredicate.OLT, x, number(0))
    small = math.exp(arith.select(is_negative, x, arith.negf(x)))
    above = arith.select(is_negative, small, number(1))
    result: Value = arith.divf(above, arith.addf(small, number(1)))
    return result
