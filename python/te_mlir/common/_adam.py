"""Writes one step of Adam in primitives, for tensors of any number of elements."""

from typing import Generic, NamedTuple, TypeVar

from te_mlir import ir
from te_mlir.common._graph import Value
from te_mlir.dialects import arith, func, math, te

_Scalar = TypeVar("_Scalar")

# A tensor is taken as whole rows, which are read in vectors, and a tail of single elements. Each
# part has an entry point, whose run-time size has the same name.
ROWS, TAIL = "rows", "tail"
ROW_WIDTH, MAX_ROWS = 256, 1 << 22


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

    def list_tensors(self) -> dict[str, str]:
        """Their types. The first three are updated in place. A port is named `ENTRY_NAME`."""
        return {name: each for name, each in self._asdict().items() if isinstance(each, str)}

    def build(self) -> ir.Module:
        """Use it inside an entered context."""
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            self._add_entry(ROWS, [(ROWS, MAX_ROWS), ROW_WIDTH])
            self._add_entry(TAIL, [(TAIL, ROW_WIDTH), 1])
        return module

    def _add_entry(self, entry: str, shape: list[te.Dim]) -> None:
        f32, tensors = ir.F32Type.get(), self.list_tensors()
        types = {name: te.tensor_type(shape, ir.Type.parse(each)) for name, each in tensors.items()}
        roles = {"gradient": "input", "rounded": "output"}
        ports = {name: te.port(f"{entry}_{name}", roles.get(name, "state")) for name in tensors}
        read = [name for name in tensors if name != "rounded"]
        written = [name for name in tensors if name != "gradient"]
        scalars = [te.tensor_type([], f32) for _ in Coefficients._fields]
        results = [types[name] for name in written]

        function = func.FuncOp(entry, ([types[name] for name in read] + scalars, results))
        function.attributes["te.entry"] = ir.UnitAttr.get()
        function.arg_attrs = [*(ports[name] for name in read), *map(te.port, Coefficients._fields)]
        function.result_attrs = [ports[name] for name in written]
        with ir.InsertionPoint(function.add_entry_block()):
            op = te.MapOp(results, [*function.arguments], loc=ir.Location.name("adam"))
            body = op.region.blocks.append(*[f32 for _ in function.arguments])
            with ir.InsertionPoint(body):
                weight, mean, square, gradient, *given = body.arguments
                new = self._update(weight, mean, square, gradient, Coefficients(*given))
                te.yield_([*new, new[0]] if self.rounded else new)
            func.return_([*op.results])

    def _update(
        self, weight: Value, mean: Value, square: Value, gradient: Value, given: Coefficients[Value]
    ) -> list[Value]:
        """One element's new weight and moments."""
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
