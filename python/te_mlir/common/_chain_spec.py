"""The layer spec of a run of operations, each of which takes the result of the one before."""

from typing import NamedTuple, Protocol

from te_mlir.common._formulas import compute, number, widen
from te_mlir.common._graph import Graph, Ranks, Value
from te_mlir.common._layer_specs import TOKENS, is_gated
from te_mlir.dialects import arith, math, te

# How the names of the operands start that have a row for each token, as `x` has.
EXTRA_INPUT = "extra"


class Step(Protocol):
    """A Norm and a Projection are steps too."""

    def __hash__(self) -> int: ...

    def apply(self, graph: Graph, x: Value) -> Value: ...


class Activate(NamedTuple):
    kind: str
    parameters: tuple[float, ...] | None = None
    # The two halves of a gated function alternate in runs of this many columns.
    interleave: int | None = None
    # The operand that has a factor for each row.
    factors: str | None = None

    def apply(self, graph: Graph, x: Value) -> Value:
        *rows, columns = te.get_shape(x.type)
        assert isinstance(columns, int)
        pairs = 2 if is_gated(self.kind) else 1
        if self.interleave:
            x = graph.reshape(x, [*rows, columns // (2 * self.interleave), 2 * self.interleave])
        result = graph.get_type(x, x.type.shape[-1] // pairs)
        y: Value = te.activation(result, self.kind, x, parameters=self.parameters)
        y = graph.reshape(y, [*rows, columns // 2]) if self.interleave else y
        if self.factors is None:
            return y
        return compute([y, graph.get_raw(self.factors)], arith.mulf, graph.element)


class Add(NamedTuple):
    operand: str

    def apply(self, graph: Graph, x: Value) -> Value:
        return graph.add(x, graph.get(self.operand))


class Scale(NamedTuple):
    factor: float

    def apply(self, graph: Graph, x: Value) -> Value:
        return compute([x], lambda value: arith.mulf(value, number(self.factor)), graph.element)


class Drop(NamedTuple):
    rate: float

    def apply(self, graph: Graph, x: Value) -> Value:
        return graph.dropout(x, self.rate)


class UnitLength(NamedTuple):
    epsilon: float

    def apply(self, graph: Graph, x: Value) -> Value:
        def scale(value: Value, total: Value) -> Value:
            return arith.mulf(value, math.rsqrt(arith.addf(total, number(self.epsilon))))

        x = widen(x)
        total = te.reduce("sum", compute([x], lambda value: arith.mulf(value, value)), "per_row")
        return compute([x, total], scale, graph.element)


class Collective(NamedTuple):
    # The method of Graph.
    kind: str
    ranks: Ranks

    def apply(self, graph: Graph, x: Value) -> Value:
        methods = (graph.all_gather, graph.all_reduce, graph.reduce_scatter)
        return next(each for each in methods if each.__name__ == self.kind)(x, self.ranks)


class Output(NamedTuple):
    """Returns its input beside the chain's result."""

    name: str

    def apply(self, graph: Graph, x: Value) -> Value:
        return x


class Chain(NamedTuple):
    steps: tuple[Step, ...]
    # Named tuples of different classes can be equal.
    kinds: tuple[str, ...]

    @staticmethod
    def join(*steps: Step) -> "Chain":
        return Chain(steps, tuple(type(step).__name__ for step in steps))

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" or operand.startswith(EXTRA_INPUT) else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        x, others = graph.get("x"), {}
        for step in self.steps:
            x = step.apply(graph, x)
            if isinstance(step, Output):
                others[step.name] = x
        return {"y": x} | others
