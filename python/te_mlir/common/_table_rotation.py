"""The layer spec of a rotary embedding whose angles are read from a table at run time."""

from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._formulas import widen
from te_mlir.common._graph import Graph, Value
from te_mlir.common._layer_specs import TOKENS
from te_mlir.dialects import arith, math, te


class TableRotation(NamedTuple):
    """Each row of `x` is one head, and `rows` names its row of `angles`, which is as wide."""

    # The columns after these pass through.
    rotary_dim: int
    interleaved: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand in ("x", "rows") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        # Not converted, since the result has the input's type under mixed precision too.
        given, f32 = graph.get_raw("x"), ir.F32Type.get()
        x = widen(given)
        rows, size = te.get_shape(x.type)[0], x.type.shape[1]
        found = te.gather_rows(graph.get_raw("angles"), graph.get_raw("rows"))
        angles = te.reshape(te.tensor_type([rows, size], f32), found)
        turned = te.rotate_half(
            x,
            head_dim=size,
            rotary_dim=self.rotary_dim,
            distance=1 if self.interleaved else self.rotary_dim // 2,
        )
        operands = [x, turned, angles]
        if self.rotary_dim < size:
            marks = ir.DenseF32ArrayAttr.get([float(at < self.rotary_dim) for at in range(size)])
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
        return {"y": op.result}
