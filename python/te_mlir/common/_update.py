"""Writes an optimizer's step as a program, for tensors of any number of elements."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._graph import Graph, Operand, Value
from te_mlir.common._layer_specs import Dense, Projection
from te_mlir.dialects import func, te

# A tensor is taken as whole rows, which are read in vectors, and a tail of single elements. Each
# part has an entry point, whose run-time size has the same name.
ROWS, TAIL = "rows", "tail"
ROW_WIDTH, MAX_ROWS = 256, 1 << 22
_SHAPES: dict[str, list[te.Dim]] = {
    ROWS: [(ROWS, MAX_ROWS), ROW_WIDTH],
    TAIL: [(TAIL, ROW_WIDTH), 1],
}
# The entry point of a program for fixed shapes.
WHOLE = "whole"

# The shape of some tensors that are updated together, and the port of each.
_Part = tuple[Sequence[te.Dim], Mapping[str, str]]


class Update(NamedTuple):
    """A formula of each element. It writes all the tensors but `gradient`.

    `rounded` is not read, and gets a copy of the first tensor. A port is named `ENTRY_NAME`.
    """

    name: str
    # Their element types.
    tensors: Mapping[str, str]
    # They are FP32, and are given at run time.
    scalars: Sequence[str]
    # From the elements that are read and the scalars, to the elements that are updated in place.
    formula: Callable[[Sequence[Value], Sequence[Value]], list[Value]]

    def build(self) -> ir.Module:
        """Use it inside an entered context."""
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            for entry, shape in _SHAPES.items():
                ports = {name: f"{entry}_{name}" for name in self.tensors}
                self._add_entry(entry, [(shape, ports)], {})
        return module

    def build_with_casts(
        self, layer: str, shapes: Mapping[str, Sequence[int]], dtype: str, recipe: str
    ) -> ir.Module:
        """For the FP32 masters of one GEMM's weights, whose prepared weights it writes too.

        The entry point is WHOLE. A weight's ports are `WEIGHT` for the master, and `WEIGHT.NAME`.
        """
        width = next(iter(shapes.values()))[-1]
        x = Operand("x", (1, width), dtype, wants_gradient=True, is_input=True)
        masters = [Operand(name, tuple(shape), "f32") for name, shape in shapes.items()]
        # The compiler has an update renew whatever a step reads, so the program has that step.
        graph = Graph([x, *masters], dtype, recipe)
        with ir.InsertionPoint(graph.body):
            module = graph.finish(Dense(Projection(layer, tuple(shapes))).build(graph))
        parts = [
            (shape, {name: f"{weight}.{name}" for name in self.tensors} | {"weight": weight})
            for weight, shape in shapes.items()
        ]
        with ir.InsertionPoint(module.body):
            self._add_entry(WHOLE, parts, {"weight": "parameter"})
        return module

    def _add_entry(self, entry: str, parts: Sequence[_Part], roles: Mapping[str, str]) -> None:
        roles = {"gradient": "input", "rounded": "output", **roles}
        read = [name for name in self.tensors if name != "rounded"]
        written = [name for name in self.tensors if name != "gradient"]

        def get_type(shape: Sequence[te.Dim], name: str) -> ir.RankedTensorType:
            return te.tensor_type(shape, ir.Type.parse(self.tensors[name]))

        def list_ports(names: list[str]) -> list[ir.DictAttr]:
            return [
                te.port(ports[at], roles.get(at, "state")) for _, ports in parts for at in names
            ]

        taken, given = (
            [get_type(shape, name) for shape, _ in parts for name in names]
            for names in (read, written)
        )
        scalar = te.tensor_type([], ir.F32Type.get())
        function = func.FuncOp(entry, (taken + [scalar] * len(self.scalars), given))
        function.attributes["te.entry"] = ir.UnitAttr.get()
        function.arg_attrs = [*list_ports(read), *map(te.port, self.scalars)]
        function.result_attrs = list_ports(written)
        with ir.InsertionPoint(function.add_entry_block()):
            arguments, results = [*function.arguments], []
            for index, (shape, _) in enumerate(parts):
                own = arguments[index * len(read) :][: len(read)]
                types = [get_type(shape, name) for name in written]
                results += self._apply(types, own, arguments[len(taken) :])
            func.return_(results)

    def _apply(
        self, results: Sequence[ir.Type], tensors: Sequence[Value], scalars: Sequence[Value]
    ) -> list[Value]:
        op = te.MapOp(results, [*tensors, *scalars], loc=ir.Location.name(self.name))
        body = op.region.blocks.append(*[ir.F32Type.get() for _ in op.operands])
        with ir.InsertionPoint(body):
            arguments = [*body.arguments]
            new = self.formula(arguments[: len(tensors)], arguments[len(tensors) :])
            te.yield_([*new, new[0]] if "rounded" in self.tensors else new)
        return [*op.results]
