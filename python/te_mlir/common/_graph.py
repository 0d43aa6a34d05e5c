"""Writes a program's @forward, one layer at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from te_mlir import ir
from te_mlir.dialects import func, te

Value = ir.Value[Any]


class Operand(NamedTuple):
    """A tensor that a frontend passes to a program."""

    name: str
    shape: tuple[te.Dim, ...]
    dtype: str
    wants_gradient: bool = False
    # Says so of an input whose sizes are all fixed, which would pass for a parameter.
    is_input: bool = False

    @property
    def is_parameter(self) -> bool:
        return (
            not self.is_input
            and self.dtype not in ("i1", "i32", "i64")
            and all(isinstance(n, int) for n in self.shape)
        )


class Ranks(NamedTuple):
    """A group of devices that take part in a collective."""

    name: str
    size: int

    def get_attribute(self) -> ir.Attribute:
        return ir.Attribute.parse(f'#te.ranks<"{self.name}", {self.size}>')


class Graph:
    """Use it inside an entered context. An operand becomes an argument when it is first asked for.

    Results have the element type `dtype`, and every dense layer has the #te.recipe `recipe`.
    """

    def __init__(self, operands: Sequence[Operand], dtype: str, recipe: str | None) -> None:
        self.element = ir.Type.parse(dtype)
        self.module = ir.Module.create()
        self._operands = {operand.name: operand for operand in operands}
        self.recipe = recipe and te.RecipeAttr.parse(recipe)
        self._forward = func.FuncOp("forward", ([], []), ip=ir.InsertionPoint(self.module.body))
        self.arguments: dict[str, Value] = {}
        # The layer of each port that has a te.fp8_result.
        self.fp8_results: dict[str, str] = {}
        # Attention has stream 0 of the seed.
        self._last_stream = 0
        self.body = self._forward.add_entry_block()

    def has(self, name: str) -> bool:
        return name in self._operands

    def get_raw(self, name: str) -> Value:
        if name not in self.arguments:
            operand = self._operands[name]
            type_ = te.tensor_type(operand.shape, ir.Type.parse(operand.dtype))
            self.arguments[name] = self.body.add_argument(type_, ir.Location.name(name))
        return self.arguments[name]

    def treat_as_input(self, name: str) -> None:
        """What is computed from it is then no prepared weight, which a caller might keep."""
        self._operands[name] = self._operands[name]._replace(is_input=True)

    def get(self, name: str) -> Value:
        return self.convert(self.get_raw(name))

    def finish(self, outputs: Mapping[str, Value]) -> ir.Module:
        func.ReturnOp(list(outputs.values()))
        signature = ir.FunctionType.get(
            self.body.arguments.types, [value.type for value in outputs.values()]
        )
        self._forward.function_type = ir.TypeAttr.get(signature)
        self._forward.arg_attrs = [
            te.port(
                operand.name,
                "parameter" if operand.is_parameter else "input",
                frozen=not operand.wants_gradient,
                fp8_result=self.fp8_results.get(operand.name),
            )
            for operand in map(self._operands.__getitem__, self.arguments)
        ]
        self._forward.result_attrs = [
            te.port(name, fp8_result=self.fp8_results.get(name)) for name in outputs
        ]
        return self.module

    def share_slots(self, layers: Sequence[str]) -> None:
        """The scaling state has the slots of all these layers, though the program may lack some."""
        names = ir.ArrayAttr.get([ir.StringAttr.get(name) for name in layers])
        self.module.operation.attributes["te.slot_layers"] = names

    def get_type(self, like: Value, columns: int | None = None) -> ir.RankedTensorType:
        *rows, last = te.get_shape(like.type)
        return te.tensor_type([*rows, last if columns is None else columns], self.element)

    def convert(self, x: Value) -> Value:
        return x if x.type.element_type == self.element else te.convert(self.get_type(x), x)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = te.get_shape(parts[0].type)
        shape[axis] = sum(part.type.shape[axis] for part in parts)
        return te.concat(te.tensor_type(shape, self.element), parts, axis)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """Cuts the last dimension."""
        return [
            te.slice(self.get_type(x, width), x, x.type.rank - 1, sum(widths[:index]))
            for index, width in enumerate(widths)
        ]

    def reshape(self, x: Value, shape: Sequence[te.Dim]) -> Value:
        return te.reshape(te.tensor_type(shape, self.element), x)

    def swap_leading_axes(self, x: Value) -> Value:
        first, second, columns = te.get_shape(x.type)
        return te.transpose(te.tensor_type([second, first, columns], self.element), x, [1, 0, 2])

    def dense(
        self, layer: str, x: Value, kernel: Value, bias: Value | None, input_axis: int
    ) -> Value:
        return te.dense(
            self.get_type(x, kernel.type.shape[1 - input_axis]),
            x,
            kernel,
            [x.type.rank - 1],
            [input_axis],
            bias=bias,
            layer=layer,
            recipe=self.recipe,
            loc=ir.Location.name(layer),
        )

    def all_gather(self, x: Value, ranks: Ranks) -> Value:
        rows, *rest = x.type.shape
        whole = te.tensor_type([rows * ranks.size, *rest], self.element)
        return te.all_gather(whole, x, ranks.get_attribute())

    def reduce_scatter(self, x: Value, ranks: Ranks) -> Value:
        rows, *rest = x.type.shape
        share = te.tensor_type([rows // ranks.size, *rest], self.element)
        return te.reduce_scatter(share, x, ranks.get_attribute())

    def all_reduce(self, x: Value, ranks: Ranks) -> Value:
        return te.all_reduce(x.type, "sum", x, ranks.get_attribute())

    def fan_out(self, x: Value, ranks: Ranks | None) -> Value:
        """`x` itself, with a gradient that is summed over the ranks."""
        return te.fan_out(x.type, x, ranks.get_attribute()) if ranks else x

    def reorder_rows(self, x: Value, order: Sequence[int]) -> Value:
        """Cuts the first dimension into equal runs, and joins them in that order."""
        rows, *rest = x.type.shape
        run = rows // len(order)
        part = te.tensor_type([run, *rest], self.element)
        return self.concat([te.slice(part, x, 0, index * run) for index in order], 0)

    def permute_rows(self, x: Value, sources: str, inverse: str) -> Value:
        """By the operands of those names, if there are any."""
        if not self.has(sources):
            return x
        return te.select_rows(x.type, x, self.get_raw(sources), self.get_raw(inverse))

    def add(self, lhs: Value, rhs: Value) -> Value:
        """The sum has the type of `lhs`."""
        return te.add(lhs.type, lhs, rhs)

    def dropout(self, x: Value, rate: float) -> Value:
        if not rate:
            return x
        self._last_stream += 1
        return te.dropout(x.type, x, self.get_raw("seed"), rate, stream=self._last_stream)
