"""Writes what attention does to its scores beside the softmax."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from te_mlir import ir
from te_mlir.common._graph import Value
from te_mlir.dialects import arith, math, te

# The operands that attention captures. Each broadcasts to [batch, heads, queries, keys].
SLOPES, BIAS, MASK = CAPTURES = "alibi_slopes", "core_attention_bias", "attention_mask"
# [heads]: the score of a sink.
OFFSET = "softmax_offset"
_SHARPNESS = 2.0**60
# A lower score hides its key.
_LOWEST_SCORE = -(2.0**19)


def _make_float(number: float) -> Value:
    return arith.constant(ir.FloatAttr.get(ir.F32Type.get(), number))


def _map(result: ir.Type, operands: Sequence[Value], formula: Callable[..., Value]) -> Value:
    """Of floats."""
    op = te.MapOp([result], operands, loc=ir.Location.name("softmax_type"))
    body = op.region.blocks.append(*[ir.F32Type.get() for _ in operands])
    with ir.InsertionPoint(body):
        te.yield_([formula(*body.arguments)])
    return op.result


def _add_body(
    region: Any, leading: Sequence[ir.Type], captures: Mapping[str, Value]
) -> tuple[ir.Block, dict[str, Value]]:
    """The block, and the element that it gets of each capture."""
    types = [
        capture.type.element_type if name == MASK else ir.F32Type.get()
        for name, capture in captures.items()
    ]
    body = region.blocks.append(*leading, *types)
    return body, dict(zip(captures, [*body.arguments][len(leading) :], strict=True))


def write_scores(
    region: Any, captures: Mapping[str, Value], bias_factor: float, sharpens: bool, cap: float
) -> None:
    f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    body, elements = _add_body(region, [f32, i32, i32], captures)
    score, query, key, *_ = body.arguments
    with ir.InsertionPoint(body):
        if cap:
            score = arith.mulf(math.tanh(arith.mulf(score, _make_float(1 / cap))), _make_float(cap))
        if SLOPES in elements:
            distance = math.absf(arith.sitofp(f32, arith.subi(query, key)))
            score = math.fma(elements[SLOPES], arith.negf(distance), score)
        if BIAS in elements and bias_factor == 1:
            score = arith.addf(score, elements[BIAS])
        elif BIAS in elements:
            score = math.fma(elements[BIAS], _make_float(bias_factor), score)
        te.yield_([_sharpen(score) if sharpens else score])


def _sharpen(score: Value) -> Value:
    """Rises with the score, and is so large that the log-sum-exp of such numbers is their maximum.

    It is positive, since a very low number would hide its key and 0 means that none is seen.
    """
    size, sharpness = arith.addf(math.absf(score), _make_float(1.0)), _make_float(_SHARPNESS)
    is_negative = arith.cmpf(arith.CmpFPredicate.OLT, score, _make_float(0.0))
    sharp = arith.select(is_negative, arith.divf(sharpness, size), arith.mulf(sharpness, size))
    hides = arith.cmpf(arith.CmpFPredicate.OLT, score, _make_float(_LOWEST_SCORE))
    return arith.select(hides, score, sharp)


def unsharpen(sharp: Any) -> Any:
    """The scores of a tensor of sharpened ones, with minus infinity for 0."""
    size = sharp / _SHARPNESS
    return size.clip(min=1) - 1 / size.clip(max=1)


def write_mask(region: Any, captures: Mapping[str, Value]) -> None:
    """The operand is true where a key is hidden, and the region where it is seen."""
    body, elements = _add_body(region, [ir.IntegerType.get_signless(32)] * 2, captures)
    with ir.InsertionPoint(body):
        te.yield_([arith.xori(elements[MASK], arith.constant(ir.BoolAttr.get(True)))])


def _compute_share(log_sum_exp: Value, offset: Value | None = None) -> Value:
    """sigmoid(log_sum_exp - offset): the weight that a sink leaves to the keys."""
    # cuDNN need not give a number for padding.
    log_sum_exp = arith.maxnumf(log_sum_exp, _make_float(-1e38))
    lead = arith.negf(log_sum_exp) if offset is None else arith.subf(offset, log_sum_exp)
    # An infinite power would make the gradient NaN.
    power = math.exp(arith.minimumf(lead, _make_float(80.0)))
    one = _make_float(1.0)
    return arith.divf(one, arith.addf(one, power))


def _weigh(element: Value, share: Value, frozen_share: Value) -> Value:
    # A zero adds nothing to the share's gradient, even where padding has a gradient of NaN.
    is_zero = arith.cmpf(arith.CmpFPredicate.OEQ, element, _make_float(0.0))
    return arith.mulf(element, arith.select(is_zero, frozen_share, share))


def add_sink(output: Value, log_sum_exp: Value, offset: Value | None) -> Value:
    """The output as if there were one more key, whose value is zero and whose score is `offset`."""
    f32 = ir.F32Type.get()
    batch, heads, length = te.get_shape(log_sum_exp.type)
    # A transpose needs a last dimension of a fixed size.
    by_head = te.reshape(te.tensor_type([batch, heads, length, 1], f32), log_sum_exp)
    by_token = te.transpose(te.tensor_type([batch, length, heads, 1], f32), by_head, [0, 2, 1, 3])
    by_token = te.reshape(te.tensor_type([batch, length, heads], f32), by_token)
    share = _map(
        by_token.type, [by_token] if offset is None else [by_token, offset], _compute_share
    )
    return _map(output.type, [output, share, te.stop_gradient(share)], _weigh)
