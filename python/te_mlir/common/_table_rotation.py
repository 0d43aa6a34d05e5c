"""The layer specs of rotary embeddings whose angles are read from a table at run time."""

from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._formulas import widen
from te_mlir.common._graph import Graph, Value
from te_mlir.common._layer_specs import TOKENS
from te_mlir.dialects import arith, math, te


def _rotate(given: Value, angles: Value, size: int, rotary_dim: int, interleaved: bool) -> Value:
    """`given` has heads of that size, and `angles` has an angle for each of its elements."""
    x, f32 = widen(given), ir.F32Type.get()
    turned = te.rotate_half(
        x, head_dim=size, rotary_dim=rotary_dim, distance=1 if interleaved else rotary_dim // 2
    )
    operands = [x, turned, angles]
    if rotary_dim < size:
        marks = ir.DenseF32ArrayAttr.get([float(at < rotary_dim) for at in range(size)])
        operands.append(te.constant(te.tensor_type([size], f32), marks))
    op = te.MapOp([given.type], operands, loc=ir.Location.name("apply_rotary_pos_emb"))
    body = op.region.blocks.append(*[f32 for _ in operands])
    # Off by at most 2^-20. The exact functions would take most of the kernel's registers.
    fast = ir.Attribute.parse("#arith.fastmath<afn>")
    with ir.InsertionPoint(body):
        value, partner, angle, *mark = body.arguments
        cos, sin = math.cos(angle, fastmath=fast), math.sin(angle, fastmath=fast)
        y = math.fma(value, cos, arith.mulf(partner, sin))
        if mark:
            # An angle of zero would turn an infinity into NaN.
            zero = arith.constant(ir.FloatAttr.get(f32, 0.0))
            y = arith.select(arith.cmpf(arith.CmpFPredicate.OEQ, mark[0], zero), value, y)
        te.yield_([y])
    result: Value = op.result
    return result


class TableRotation(NamedTuple):
    """Each row of `x` is one head, and `rows` names its row of `angles`, which is as wide."""

    # The columns after these pass through.
    rotary_dim: int
    interleaved: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand in ("x", "rows") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        # Not converted, since the result has the input's type under mixed precision too.
        x = graph.get_raw("x")
        found = te.gather_rows(graph.get_raw("angles"), graph.get_raw("rows"))
        angles = te.reshape(te.tensor_type(te.get_shape(x.type), ir.F32Type.get()), found)
        return {"y": _rotate(x, angles, x.type.shape[1], self.rotary_dim, self.interleaved)}


class SequenceRotation(NamedTuple):
    """For sequences that start at the first row of `angles`, which is as wide as a head.

    With `queries`, `x` has groups of so many query heads, a key and a value. Those are the results.
    """

    rotary_dim: int
    interleaved: bool
    batch_first: bool
    queries: int = 0

    def get_dims(self, operand: str) -> tuple[str, ...]:
        if operand != "x":
            return ()
        return ("batch", "seq") if self.batch_first else ("seq", "batch")

    def build(self, graph: Graph) -> dict[str, Value]:
        x, table = graph.get_raw("x"), graph.get_raw("angles")
        size, element = table.type.shape[1], x.type.element_type
        count = self.queries + 2 if self.queries else 1
        rows = [*te.get_shape(x.type)[:2], x.type.shape[2] // (count * size)]

        def get_type(heads: int) -> ir.RankedTensorType:
            return te.tensor_type([*rows, heads * size], element)

        x = te.reshape(get_type(count), x)
        indices = te.tensor_type(rows, ir.IntegerType.get_signless(32))
        positions = te.iota(indices, int(self.batch_first))

        def cut(first: int, heads: int) -> Value:
            part: Value = te.slice(get_type(heads), x, 3, first * size)
            return part

        def rotate(first: int, heads: int) -> Value:
            wide = te.tensor_type([table.type.shape[0], heads * size], table.type.element_type)
            angles = te.gather_rows(te.concat(wide, [table] * heads, 1), positions)
            return _rotate(cut(first, heads), angles, size, self.rotary_dim, self.interleaved)

        if not (queries := self.queries):
            return {"y": rotate(0, 1)}
        return {"y": rotate(0, queries), "key": rotate(queries, 1), "value": cut(queries + 1, 1)}
