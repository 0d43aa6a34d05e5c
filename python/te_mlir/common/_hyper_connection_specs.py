"""The layer specs of manifold-constrained hyper-connections (arXiv:2512.24880).

A row of `x` has the streams of one token, which alternate: column `c * streams + i` is channel `c`
of stream `i`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._formulas import compute, keep_if, list_columns, number, sigmoid, widen
from te_mlir.common._graph import Graph, Value
from te_mlir.common._layer_specs import TOKENS
from te_mlir.dialects import arith, math, te

_EPSILON = 2.0**-23


def _cut(x: Value) -> list[Value]:
    """Into its columns, in FP32."""
    x = widen(x)
    rows, columns = te.get_shape(x.type)[0], x.type.shape[1]
    part = te.tensor_type([rows, 1], x.type.element_type)
    return [te.slice(part, x, 1, start) for start in range(columns)]


def _integer(value: int) -> Value:
    constant: Value = arith.constant(ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value))
    return constant


def _is_stream(column: Value, stream: int, streams: int) -> Value:
    own = arith.andi(column, _integer(streams - 1))
    matches: Value = arith.cmpi(arith.CmpIPredicate.eq, own, _integer(stream))
    return matches


def _choose(column: Value, by_stream: Sequence[Value]) -> Value:
    chosen = by_stream[0]
    for stream, value in enumerate(by_stream[1:], 1):
        chosen = arith.select(_is_stream(column, stream, len(by_stream)), value, chosen)
    return chosen


def _sum_streams(x: Value, streams: int) -> Value:
    total: Value = te.reduce("sum", x, "per_row", width=streams)
    return total


def _meet(
    combine: Callable[[Value, Value], Value], distance: int, x: Value, turned: Value, column: Value
) -> Value:
    """`rotate_half` has negated the partner of the first of each pair."""
    is_first = arith.cmpi(
        arith.CmpIPredicate.eq, arith.andi(column, _integer(distance)), _integer(0)
    )
    return combine(x, arith.select(is_first, arith.negf(turned), turned))


def _add(*terms: Value) -> Value:
    return functools.reduce(arith.addf, terms)


class StreamProjection(NamedTuple):
    """`x` times the transpose of `phi`, and the mean of each row's squares, both in FP32."""

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        x, phi = widen(graph.get_raw("x")), widen(graph.get_raw("phi"))
        rows, columns = te.get_shape(x.type)[0], x.type.shape[1]
        result = te.tensor_type([rows, phi.type.shape[0]], x.type.element_type)
        y = te.dense(result, x, phi, [1], [1], layer="projection")
        squares = te.reduce("sum", compute([x], lambda each: arith.mulf(each, each)), "per_row")
        return {"y": y, "ms": compute([squares], lambda sum: arith.divf(sum, number(columns)))}


class StreamGates(NamedTuple):
    """`x * alpha / sqrt(ms) + beta`. The first two runs of `streams` columns then get a sigmoid."""

    streams: int

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand in ("x", "ms") else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        def gate(value: Value, column: Value, alpha: Value, beta: Value, ms: Value) -> Value:
            factor = arith.mulf(alpha, math.rsqrt(arith.addf(ms, number(_EPSILON))))
            logit = math.fma(value, factor, beta)
            is_pre, is_gate = (
                arith.cmpi(arith.CmpIPredicate.slt, column, _integer(runs * self.streams))
                for runs in (1, 2)
            )
            height = arith.select(is_pre, number(1), number(2))
            gated: Value = arith.select(is_gate, arith.mulf(height, sigmoid(logit)), logit)
            return gated

        x, others = graph.get_raw("x"), map(graph.get_raw, ("alpha", "beta", "ms"))
        return {"y": compute([x, list_columns(x), *others], gate, x.type.element_type)}


class Sinkhorn(NamedTuple):
    """Each row of `x` is a matrix, whose rows and columns are normalized in turn."""

    streams: int
    iterations: int
    # `x` has the logarithms. After one iteration on those, no row or column can sum to zero.
    from_logits: bool

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS

    def _fold_columns(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Gives each element a result for its column."""
        distance, size = self.streams, self.streams**2
        while distance < size:
            other = te.rotate_half(x, head_dim=size, rotary_dim=size, distance=distance)
            x = compute([x, other, list_columns(x)], functools.partial(_meet, combine, distance))
            distance *= 2
        return x

    def _start(self, logits: Value) -> Value:
        largest = te.stop_gradient(te.reduce("max", logits, "per_row", width=self.streams))
        shifted = compute([logits, largest], arith.subf)
        total = _sum_streams(compute([shifted], math.exp), self.streams)
        negated = compute([shifted, total], lambda x, by: arith.subf(math.log(by), x))
        least = te.stop_gradient(self._fold_columns(te.stop_gradient(negated), arith.minimumf))
        return compute([negated, least], lambda x, by: math.exp(arith.subf(by, x)))

    def build(self, graph: Graph) -> dict[str, Value]:
        x = widen(graph.get_raw("x"))
        for iteration in range(self.iterations):
            if self.from_logits and not iteration:
                x = self._start(x)
            else:
                x = compute([x, _sum_streams(x, self.streams)], arith.divf)
            x = compute([x, self._fold_columns(x, arith.addf)], arith.divf)
        return {"y": x}


class MergeStreams(NamedTuple):
    """The sum of the streams, each times its element of `weights`."""

    streams: int

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS

    def build(self, graph: Graph) -> dict[str, Value]:
        x = graph.get_raw("x")
        operands = [x, list_columns(x), *_cut(graph.get_raw("weights"))]
        terms = compute(operands, lambda x, at, *weights: arith.mulf(x, _choose(at, weights)))
        total = _sum_streams(terms, self.streams)
        return {"y": compute([total], lambda each: each, x.type.element_type)}


class MixStreams(NamedTuple):
    """Stream `i` is `(f + bias) * post[i]`, plus each stream `j` of `x` times `mix[j, i]`."""

    streams: int

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return () if operand == "bias" else TOKENS

    def build(self, graph: Graph) -> dict[str, Value]:
        given, branch, count = graph.get_raw("x"), widen(graph.get_raw("f")), self.streams
        x, columns = widen(given), list_columns(given)
        if graph.has("bias"):
            branch = compute([branch, graph.get_raw("bias")], arith.addf)

        def pick(stream: int) -> Value:
            own = compute([x, columns], lambda x, at: keep_if(_is_stream(at, stream, count), x))
            return _sum_streams(own, count)

        def weigh(_: Value, column: Value, source: Value, *weights: Value) -> Value:
            term: Value = arith.mulf(source, _choose(column, weights))
            return term

        weights = _cut(graph.get_raw("post")) + _cut(graph.get_raw("mix"))
        terms = [
            compute([given, columns, source, *weights[at * count : (at + 1) * count]], weigh)
            for at, source in enumerate([branch, *map(pick, range(count))])
        ]
        return {"y": compute(terms, _add, given.type.element_type)}
