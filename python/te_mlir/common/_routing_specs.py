"""The layer specs of a mixture's router, for callers that move the tokens themselves."""

import functools
from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._formulas import compute, keep_if, list_columns, number, sigmoid
from te_mlir.common._graph import Graph, Value
from te_mlir.common._layer_specs import TOKENS
from te_mlir.dialects import arith, math, te

SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")
# Keeps a sum of scores from being zero.
_TINY = 1e-20


def _root_of_softplus(x: Value) -> Value:
    # Outside these bounds the softplus is x, or too small to matter.
    bounded = arith.maximumf(arith.minimumf(x, number(20)), number(-80))
    is_large = arith.cmpf(arith.CmpFPredicate.OGT, x, number(20))
    return math.sqrt(arith.select(is_large, x, math.log1p(math.exp(bounded))))


def _normalize(scores: Value) -> Value:
    total = te.reduce("sum", scores, "per_row")
    return compute([scores, total], lambda x, by: arith.divf(x, arith.addf(by, number(_TINY))))


def _score(logits: Value, function: str) -> Value:
    if function != "softmax":
        return compute([logits], sigmoid if function == "sigmoid" else _root_of_softplus)
    largest = te.stop_gradient(te.reduce("max", logits, "per_row"))
    return _normalize(compute([logits, largest], lambda x, by: math.exp(arith.subf(x, by))))


def _hide(values: Value, is_kept: Value) -> Value:
    return compute([values, is_kept], lambda x, kept: arith.select(kept, x, number(-float("inf"))))


def _mark_largest(values: Value, count: int) -> Value:
    """True at `count` columns of each row. Of equal values the first wins."""
    rows = te.get_shape(values.type)[:-1]
    f32, i32 = ir.F32Type.get(), ir.Type.parse("i32")
    types = [te.tensor_type([*rows, count], element) for element in (f32, i32)]
    values = te.stop_gradient(values)
    # Only floats can be sliced.
    best = compute([te.route(*types, "sigmoid", values)[1]], lambda at: arith.sitofp(f32, at))
    chosen = [te.slice(te.tensor_type([*rows, 1], f32), best, len(rows), at) for at in range(count)]

    def is_chosen(_: Value, column: Value, *choices: Value) -> Value:
        own = arith.sitofp(f32, column)
        matches = [arith.cmpf(arith.CmpFPredicate.OEQ, own, each) for each in choices]
        return functools.reduce(arith.ori, matches)

    return compute([values, list_columns(values), *chosen], is_chosen, "i1")


class TopK(NamedTuple):
    """From logits `x`, and perhaps an `expert_bias`, to probabilities `y` and their `map`."""

    topk: int
    function: str
    # The softmax is of all logits, and not of those that were chosen.
    scores_first: bool
    # The number of groups of experts, and of those that a token may use.
    groups: tuple[int, int] | None
    factor: float

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def _choose(self, merits: Value) -> Value:
        if self.groups:
            (groups, used), (rows, experts) = self.groups, te.get_shape(merits.type)
            assert isinstance(experts, int)
            shape = [rows, groups, experts // groups]
            by_group = te.reshape(te.tensor_type(shape, merits.type.element_type), merits)
            best = _mark_largest(by_group, self.topk // used)
            sums = te.reduce(
                "sum", compute([by_group, best], lambda x, at: keep_if(at, x)), "per_row"
            )
            sums = te.reshape(te.tensor_type([rows, groups], sums.type.element_type), sums)
            merits = _hide(merits, _mark_largest(sums, used))
        return _mark_largest(merits, self.topk)

    def build(self, graph: Graph) -> dict[str, Value]:
        x = graph.get_raw("x")
        if self.function == "softmax" and not self.scores_first:
            chosen = self._choose(x)
            scores = _score(_hide(x, chosen), "softmax")
        else:
            scores = merits = _score(x, self.function)
            if graph.has("expert_bias"):
                merits = compute([scores, graph.get_raw("expert_bias")], arith.addf)
            chosen = self._choose(merits)
            scores = compute([scores, chosen], lambda score, at: keep_if(at, score))
            if self.function != "softmax" and self.topk > 1:
                scores = _normalize(scores)
        y = compute([scores], lambda p: arith.mulf(p, number(self.factor)), x.type.element_type)
        return {"y": y, "map": chosen}


class BalancingScores(NamedTuple):
    """From logits `x` to scores `y` that add up to one, and the `map` of the largest."""

    topk: int
    function: str

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS

    def build(self, graph: Graph) -> dict[str, Value]:
        x = graph.get_raw("x")
        scores = _score(x, self.function)
        # Every function keeps the order of the logits.
        chosen = _mark_largest(x, self.topk)
        return {"y": scores if self.function == "softmax" else _normalize(scores), "map": chosen}


class WeightedTotal(NamedTuple):
    """The sum of all of `x`, with one of `weights` for each column."""

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return TOKENS if operand == "x" else ()

    def build(self, graph: Graph) -> dict[str, Value]:
        weighted = compute([graph.get_raw("x"), graph.get_raw("weights")], arith.mulf)
        return {"y": te.reduce("sum", weighted, "scalar")}


class RowSelection(NamedTuple):
    """Row `i` is row `sources[i]` of `x`, or zero. It has no gradient, so `places` is not read."""

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return ("keys",) if operand == "sources" else ("seq",)

    def build(self, graph: Graph) -> dict[str, Value]:
        x, sources = graph.get_raw("x"), graph.get_raw("sources")
        result = te.tensor_type([*te.get_shape(sources.type), x.type.shape[1]], x.type.element_type)
        return {"y": te.select_rows(result, x, sources, graph.get_raw("places"))}
