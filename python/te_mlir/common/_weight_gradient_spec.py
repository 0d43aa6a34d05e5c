"""The layer specs of a weight's gradient alone, for a caller that puts it off."""

from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._chain_spec import Chain
from te_mlir.common._graph import Graph, Value
from te_mlir.common._layer_specs import TOKENS, Projection
from te_mlir.dialects import te

_BY_COLUMNS = "columnwise"


class WeightGradient(NamedTuple):
    """The `prologue` makes the GEMM's input from `x`. `gradient` is that of the GEMM's result."""

    prologue: Chain
    projection: Projection
    # Those of the module, whose scaling state it reads.
    layers: tuple[str, ...]
    # The result is FP32.
    is_wide: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand in ("x", "gradient") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        graph.share_slots(self.layers)
        x, gradient = self.prologue.build(graph)["y"], graph.get("gradient")
        gather, scatter = self.projection.gather, self.projection.scatter
        x = graph.all_gather(x, gather) if gather else x
        gradient = graph.all_gather(gradient, scatter) if scatter else gradient
        element = ir.F32Type.get() if self.is_wide else graph.element
        result = te.tensor_type([gradient.type.shape[1], x.type.shape[1]], element)
        sides, layer = (gradient, _BY_COLUMNS, x, _BY_COLUMNS), self.projection.layer
        return {"y": te.gemm(result, "wgrad", *sides, layer, recipe=graph.recipe)}


class GroupedWeightGradient(NamedTuple):
    """The same for a GroupedDense with a transposed kernel."""

    layer: str
    is_wide: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand in ("x", "gradient") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        x, gradient, sizes = graph.get("x"), graph.get("gradient"), graph.get_raw("group_sizes")
        count, columns = sizes.type.shape[0], x.type.shape[1]
        groups = ir.Type.parse(f"!te.groups<{count} of ?, {x.type.encoding}>")
        table = te.group_table(groups, None, sizes)
        element = ir.F32Type.get() if self.is_wide else graph.element
        result = te.tensor_type([count, gradient.type.shape[1], columns], element)
        sides = gradient, _BY_COLUMNS, x, _BY_COLUMNS
        return {
            "y": te.grouped_gemm(result, "wgrad", *sides, table, self.layer, recipe=graph.recipe)
        }
