"""Elementwise ops as formulas, and formulas as the bodies of `te.map` and of attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from te_mlir import ir
from te_mlir._importers.fx._nodes import get_argument, get_input, get_name, is_number, is_tensor
from te_mlir.common._graph import Value
from te_mlir.dialects import arith, te
from te_mlir.dialects import math as math_ops

# A number, ("operand", index), or the name of an op below followed by its operands' formulas.
Formula = Any

_OPS: dict[str, Callable[..., Value]] = {
    "add": arith.addf,
    "sub": arith.subf,
    "mul": arith.mulf,
    "div": arith.divf,
    "neg": arith.negf,
    "maximum": arith.maximumf,
    "minimum": arith.minimumf,
    "abs": math_ops.absf,
    "pow": math_ops.powf,
    "select": arith.select,
    "equal": lambda x, y: arith.cmpf(arith.CmpFPredicate.OEQ, x, y),
    "less": lambda x, y: arith.cmpf(arith.CmpFPredicate.OLT, x, y),
    "and": arith.andi,
    "not": lambda x: arith.xori(x, arith.constant(ir.BoolAttr.get(True))),
}
_UNARY = ("sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf", "sin", "cos")
_OPS |= {name: getattr(math_ops, name) for name in _UNARY}
_REQUIRED = object()


def _power(x: Formula, exponent: Formula) -> Formula:
    square = ("mul", x, x)
    special = {1: x, 2: square, 3: ("mul", square, x), 0.5: ("sqrt", x), -0.5: ("rsqrt", x)}
    return special.get(exponent, ("pow", x, exponent))


def _clamp(x: Formula, low: Formula, high: Formula) -> Formula:
    """Unlike a maximum, it passes the whole gradient at its bounds."""
    x = x if low is None else ("select", ("less", x, low), low, x)
    return x if high is None else ("select", ("less", high, x), high, x)


def _sigmoid(x: Formula) -> Formula:
    # An infinite power would make the gradient NaN.
    return "div", 1.0, ("add", 1.0, ("exp", _clamp(("neg", x), None, 87.0)))


def _softplus(x: Formula, beta: Formula, threshold: Formula) -> Formula:
    scaled = ("mul", x, beta)
    smooth = ("div", ("log1p", ("exp", _clamp(scaled, None, threshold))), beta)
    return "select", ("less", threshold, scaled), x, smooth


def _scale(x: Formula, alpha: Formula) -> Formula:
    return x if alpha == 1 else ("mul", x, alpha)


def _where(condition: Formula, chosen: Formula, other: Formula) -> Formula:
    return "select", ("equal", condition, 0.0), other, chosen


_OTHER = {"other": _REQUIRED}
# The formula, and the arguments after the first with their defaults.
_RULES: dict[str, tuple[Callable[..., Formula], dict[str, object]]] = {
    **{name: (lambda x, name=name: (name, x), {}) for name in (*_UNARY, "neg", "abs")},
    **{
        name: (lambda x, y, name=name: (name, x, y), _OTHER)
        for name in ("mul", "div", "maximum", "minimum")
    },
    "add": (lambda x, y, alpha: ("add", x, _scale(y, alpha)), _OTHER | {"alpha": 1}),
    "sub": (lambda x, y, alpha: ("sub", x, _scale(y, alpha)), _OTHER | {"alpha": 1}),
    "rsub": (lambda x, y: ("sub", y, x), _OTHER),
    "rdiv": (lambda x, y: ("div", y, x), _OTHER),
    "reciprocal": (lambda x: ("div", 1.0, x), {}),
    "square": (lambda x: ("mul", x, x), {}),
    "pow": (_power, {"exponent": _REQUIRED}),
    "sigmoid": (_sigmoid, {}),
    "softplus": (_softplus, {"beta": 1.0, "threshold": 20.0}),
    "clamp": (_clamp, {"min": None, "max": None}),
    "clamp_min": (lambda x, low: _clamp(x, low, None), {"min": _REQUIRED}),
    "clamp_max": (lambda x, high: _clamp(x, None, high), {"max": _REQUIRED}),
    "leaky_relu": (
        lambda x, slope, _: ("select", ("less", 0.0, x), x, ("mul", x, slope)),
        {"negative_slope": 0.01, "inplace": False},
    ),
    "masked_fill": (
        lambda x, mask, value: _where(mask, value, x),
        {"mask": _REQUIRED, "value": _REQUIRED},
    ),
    "where": (_where, {"input": _REQUIRED, "other": _REQUIRED}),
}
ELEMENTWISE = frozenset(_RULES)


def read_formula(node: Node) -> tuple[Formula, list[Node]] | None:
    """The formula of an elementwise op, and the tensors that are its operands."""
    name = get_name(node)
    if name not in _RULES or not node.args:
        return None
    rule, defaults = _RULES[name]
    if len(node.args) > 1 + len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return None
    given = [get_input(node)]
    given += (get_argument(node, at + 1, *each) for at, each in enumerate(defaults.items()))
    if name == "where" and (node.op == "call_method" or hasattr(node.target, "__objclass__")):
        # The method has the condition second.
        given[:2] = given[1::-1]
    if not all(each is None or is_number(each) or is_tensor(each) for each in given):
        return None
    operands = list(dict.fromkeys(filter(is_tensor, given)))
    terms = (("operand", operands.index(each)) if is_tensor(each) else each for each in given)
    return rule(*terms), operands


def write_body(region: Any, types: Sequence[ir.Type], formula: Formula) -> None:
    body = region.blocks.append(*types)
    written: dict[Formula, Value] = {("operand", at): x for at, x in enumerate(body.arguments)}

    def write(term: Formula) -> Value:
        if term not in written and is_number(term):
            number = float(term) if abs(term) < 3.4028236e38 else term * math.inf
            written[term] = arith.constant(ir.FloatAttr.get(ir.F32Type.get(), number))
        elif term not in written:
            written[term] = _OPS[term[0]](*map(write, term[1:]))
        return written[term]

    with ir.InsertionPoint(body):
        te.yield_([write(formula)])
