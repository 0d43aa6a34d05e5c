"""The layer spec of one cast, for a caller that quantizes a tensor by itself."""

from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._graph import Graph, Ranks, Value
from te_mlir.common._layer_specs import TOKENS
from te_mlir.dialects import te

FP4 = "f4E2M1FN"


class Cast(NamedTuple):
    """Without a `block` it may take a `multiplier`, and then also returns the `amax`."""

    codes: str
    block: tuple[int, int] | None = None
    scales: str = "f32"
    epsilon: float = 0.0
    power_of_two: bool = False
    # They share the amax of the whole tensor.
    ranks: Ranks | None = None

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def _find_amax(self, x: Value) -> Value:
        amax: Value = te.amax(te.tensor_type([], ir.F32Type.get()), x)
        if self.ranks:
            amax = te.all_reduce(amax.type, "max", amax, self.ranks.get_attribute())
        return amax

    def build(self, graph: Graph) -> dict[str, Value]:
        x, codes = graph.get_raw("x"), ir.Type.parse(self.codes)
        tensor = te.tensor_type(te.get_shape(x.type), codes)
        rule = {"epsilon": self.epsilon or None, "power_of_two": self.power_of_two or None}
        if self.block is None:
            amax, results = self._find_amax(x), [te.QuantizedType.get(tensor, "rowwise")]
            if graph.has("multiplier"):
                return {"y": te.quantize(results, x, graph.get_raw("multiplier")), "amax": amax}
            scale = te.compute_scale(amax.type, amax, ir.TypeAttr.get(codes), **rule)
            return {"y": te.quantize(results, x, scale)}
        direction = "columnwise" if self.block[1] == 1 else "rowwise"
        result = te.QuantizedType.get(tensor, direction, self.block, ir.Type.parse(self.scales))
        whole = self._find_amax(x) if self.codes == FP4 else None
        seed = graph.get_raw("seed") if graph.has("seed") else None
        return {"y": te.block_quantize(result, None, x, amax=whole, seed=seed, **rule)}
