"""Writes one step of Adam in primitives."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from te_mlir import ir
from te_mlir.common._graph import Value
from te_mlir.common._update import Update
from te_mlir.dialects import arith, math

_Scalar = TypeVar("_Scalar")


class Coefficients(NamedTuple, Generic[_Scalar]):
    """FP32 scalars that are given at run time, so that a schedule compiles nothing."""

    # Unless it is zero, the step changes nothing.
    skip: _Scalar
    gradient_factor: _Scalar
    # If the decay is decoupled, this is the factor on the weight. Otherwise it is the share of the
    # weight that is added to the gradient.
    decay: _Scalar
    one_minus_beta1: _Scalar
    beta2: _Scalar
    one_minus_beta2: _Scalar
    eps: _Scalar
    # The learning rate over the first moment's bias correction.
    step_size: _Scalar
    # One over the root of the second moment's bias correction.
    root_correction: _Scalar


class AdamSpec(NamedTuple):
    """All that the program depends on. The strings are element types."""

    weight: str
    exp_avg: str
    exp_avg_sq: str
    gradient: str
    # If `weight` is a master, this is the type of the copy that the model reads.
    rounded: str | None
    decoupled_decay: bool

    def describe(self) -> Update:
        tensors = {name: each for name, each in self._asdict().items() if isinstance(each, str)}
        return Update("adam", tensors, Coefficients._fields, self._update)

    def _update(self, elements: Sequence[Value], scalars: Sequence[Value]) -> list[Value]:
        """One element's new weight and moments."""
        (weight, mean, square, gradient), given = elements, Coefficients(*scalars)
        gradient, decayed = arith.mulf(gradient, given.gradient_factor), weight
        if self.decoupled_decay:
            decayed = arith.mulf(weight, given.decay)
        else:
            gradient = math.fma(weight, given.decay, gradient)
        new_mean = math.fma(arith.subf(gradient, mean), given.one_minus_beta1, mean)
        new_square = math.fma(
            arith.mulf(gradient, given.one_minus_beta2), gradient, arith.mulf(square, given.beta2)
        )
        denominator = math.fma(math.sqrt(new_square), given.root_correction, given.eps)
        move = arith.mulf(given.step_size, arith.divf(new_mean, denominator))
        zero = arith.constant(ir.FloatAttr.get(ir.F32Type.get(), 0.0))
        proceeds = arith.cmpf(arith.CmpFPredicate.OEQ, given.skip, zero)
        changes = (arith.subf(decayed, move), weight), (new_mean, mean), (new_square, square)
        return [arith.select(proceeds, new, old) for new, old in changes]
