"""Writes an optimizer's step as a program, for tensors of any number of elements."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from te_mlir import ir
from te_mlir.common._graph import Value
from te_mlir.dialects import func, te

# A tensor is taken as whole rows, which are read in vectors, and a tail of single elements. Each
# part has an entry point, whose run-time size has the same name.
ROWS, TAIL = "rows", "tail"
ROW_WIDTH, MAX_ROWS = 256, 1 << 22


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
            self._add_entry(ROWS, [(ROWS, MAX_ROWS), ROW_WIDTH])
            self._add_entry(TAIL, [(TAIL, ROW_WIDTH), 1])
        return module

    def _add_entry(self, entry: str, shape: list[te.Dim]) -> None:
        f32, tensors = ir.F32Type.get(), self.tensors
        types = {name: te.tensor_type(shape, ir.Type.parse(each)) for name, each in tensors.items()}
        roles = {"gradient": "input", "rounded": "output"}
        ports = {name: te.port(f"{entry}_{name}", roles.get(name, "state")) for name in tensors}
        read = [name for name in tensors if name != "rounded"]
        written = [name for name in tensors if name != "gradient"]
        scalars = [te.tensor_type([], f32) for _ in self.scalars]
        results = [types[name] for name in written]

        function = func.FuncOp(entry, ([types[name] for name in read] + scalars, results))
        function.attributes["te.entry"] = ir.UnitAttr.get()
        function.arg_attrs = [*(ports[name] for name in read), *map(te.port, self.scalars)]
        function.result_attrs = [ports[name] for name in written]
        with ir.InsertionPoint(function.add_entry_block()):
            op = te.MapOp(results, [*function.arguments], loc=ir.Location.name(self.name))
            body = op.region.blocks.append(*[f32 for _ in function.arguments])
            with ir.InsertionPoint(body):
                arguments = [*body.arguments]
                new = self.formula(arguments[: len(read)], arguments[len(read) :])
                te.yield_([*new, new[0]] if "rounded" in tensors else new)
            func.return_([*op.results])
