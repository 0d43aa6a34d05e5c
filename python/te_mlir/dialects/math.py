"""The ops of the `math` dialect that the body of a `te.map` may hold."""

# It has the builder of `fastmath`.
import te_mlir.dialects._arith_enum_gen  # noqa: F401
from te_mlir.dialects._math_ops_gen import (
    absf,
    cos,
    erf,
    exp,
    fma,
    log,
    log1p,
    powf,
    rsqrt,
    sin,
    sqrt,
    tanh,
)

__all__ = [
    "absf",
    "cos",
    "erf",
    "exp",
    "fma",
    "log",
    "log1p",
    "powf",
    "rsqrt",
    "sin",
    "sqrt",
    "tanh",
]
