"""The layer spec of a cross-entropy whose vocabulary may be split among ranks."""

from typing import NamedTuple

from te_mlir.common._formulas import compute, keep_if, list_columns, number
from te_mlir.common._graph import Graph, Ranks, Value
from te_mlir.common._layer_specs import TOKENS
from te_mlir.dialects import arith, math, te


class CrossEntropy(NamedTuple):
    """The FP32 loss of each row of `x`. A row that is not `counted` may hold anything.

    `target` is a column of this rank's logits, or any other number if another rank has the label.
    """

    smoothing: float
    ranks: Ranks | None

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS

    def _reduce(self, kind: str, values: Value) -> Value:
        own: Value = te.reduce(kind, values, "per_row")
        own = te.stop_gradient(own) if kind == "max" else own
        return te.all_reduce(own.type, kind, own, self.ranks.get_attribute()) if self.ranks else own

    def build(self, graph: Graph) -> dict[str, Value]:
        given, counted = graph.get_raw("x"), graph.get_raw("counted")
        x = compute([given, counted], lambda logit, counts: keep_if(counts, logit))
        vocabulary = x.type.shape[-1] * (self.ranks.size if self.ranks else 1)

        def weigh(logit: Value, column: Value, target: Value) -> Value:
            is_label = arith.cmpi(arith.CmpIPredicate.eq, column, target)
            if not self.smoothing:
                return keep_if(is_label, logit)
            share = self.smoothing / vocabulary
            weight = arith.select(is_label, number(1 - self.smoothing + share), number(share))
            return arith.mulf(logit, weight)

        def finish(total: Value, shift: Value, wanted: Value, counts: Value) -> Value:
            return keep_if(counts, arith.addf(math.log(total), arith.subf(shift, wanted)))

        largest = self._reduce("max", te.stop_gradient(x))
        wanted = self._reduce("sum", compute([x, list_columns(x), graph.get_raw("target")], weigh))
        powers = compute([x, largest], lambda logit, by: math.exp(arith.subf(logit, by)))
        return {"y": compute([self._reduce("sum", powers), largest, wanted, counted], finish)}
