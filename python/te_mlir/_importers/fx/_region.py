"""The ops that will run as one plan, and the way by which tensors enter and leave it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from te_mlir._importers.fx._layouts import Factor, Layout, Mismatch, Rows, merge
from te_mlir._importers.fx._nodes import FLOATS, get_value
from te_mlir._importers.fx._sizes import Sizes, estimate
from te_mlir._importers.fx._spec import Op, RegionSpec, list_operands

# A method or a function that PyTorch applies to a tensor outside the plan, and its argument.
Step = tuple[Any, Any]
_TYPE_NAMES = FLOATS | {torch.bool: "i1", torch.int32: "i32"}


class Placed(NamedTuple):
    """A tensor of the graph, as a layout over the result of an op."""

    op: int
    layout: Layout


class Source(NamedTuple):
    """How an operand is made of a tensor, and its run-time sizes."""

    node: Node
    steps: tuple[Step, ...]
    dims: tuple[str, ...] = ()
    # If the steps change the tensor's.
    dtype: torch.dtype | None = None


def _reshape(before: Sequence[int], after: Sequence[int]) -> tuple[Step, ...]:
    return () if tuple(before) == tuple(after) else (("reshape", tuple(after)),)


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda at: -strides[at])


def _invert(order: Sequence[int]) -> list[int]:
    return [order.index(at) for at in range(len(order))]


class Region:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.ops: list[Op] = []
        self.tensors: dict[Node, Placed] = {}
        # Those of the tensors that PyTorch would make again, if they were needed outside.
        self.views: set[Node] = set()
        # Nodes that PyTorch runs after the plan, and that the plan therefore cannot read.
        self.later: dict[Node, None] = {}
        self.live_sizes: dict[str, int] = {}
        # The number of groups that its quantized GEMMs have. It lays out the scaling state.
        self.groups: int | None = None
        self.drops_probabilities = False
        self._numbers: dict[Op, int] = {}
        self._sources: dict[Source, int] = {}

    def add(self, kind: str, inputs: Sequence[int], dtype: str, columns: int, *options: Any) -> int:
        if not self.sizes.is_fixed(columns):
            raise Mismatch
        op = Op(kind, tuple(inputs), dtype, columns, options)
        if op not in self._numbers:
            self._numbers[op] = len(self.ops)
            self.ops.append(op)
        return self._numbers[op]

    def convert(self, op: int, dtype: str) -> int:
        own = self.ops[op]
        return op if own.dtype == dtype else self.add("convert", [op], dtype, own.columns)

    def name_size(self, size: int, *names: str) -> tuple[str, int]:
        for name in names:
            if self.live_sizes.setdefault(name, size) == size:
                return name, size
        raise Mismatch

    def name_rows(self, shape: Sequence[int]) -> Rows:
        """Attention needs the sequences apart, and all other ops take any rows."""
        count, sizes = math.prod(shape), self.live_sizes
        if len(shape) == 2:
            return self.name_size(shape[0], "batch"), self.name_size(shape[1], "seq", "keys")
        if "seq" in sizes and sizes["batch"] * sizes["seq"] == count:
            return ("batch", sizes["batch"]), ("seq", sizes["seq"])
        return (self.name_size(count, "tokens"),)

    def read(self, source: Source, columns: int) -> int:
        """Adds an operand."""
        dtype = source.dtype or get_value(source.node).dtype
        if source.node in self.tensors or source.node in self.later or dtype not in _TYPE_NAMES:
            raise Mismatch
        number = self._sources.setdefault(source, len(self._sources))
        return self.add("operand", [], _TYPE_NAMES[dtype], columns, number)

    def read_whole(self, node: Node) -> int:
        """A parameter, or another tensor whose sizes are all fixed."""
        shape = self.sizes.get_shape(node)
        if not all(map(self.sizes.is_fixed, shape)):
            raise Mismatch
        return self.read(Source(node, ()), shape[-1])

    def fetch(self, node: Node, layout: Layout, dtype: torch.dtype | None = None) -> int:
        """The op whose result holds that tensor, broadcast, in that layout."""
        if node in self.tensors:
            op, own = self.compact(self.tensors[node])
            if own.expand(layout.shape) != layout:
                raise Mismatch
            return op
        shape = self.sizes.get_shape(node)
        padded = (1,) * (len(layout.axes) - len(shape)) + shape
        factors = [(axis, each) for axis, each in layout.list_factors() if each.stride]
        given = [each.size if padded[axis] > 1 else 1 for axis, each in factors]
        order = _order([each.stride for _, each in factors])
        wanted = [factors[at][1].size for at in order]
        steps: list[Step] = [("to", dtype)] if dtype and dtype != get_value(node).dtype else []
        if order != sorted(order) or given != wanted:
            steps += _reshape(shape, given)
            steps += [("permute", tuple(order))] * (order != sorted(order))
            if math.prod(given) != math.prod(wanted):
                # A runner would copy it too, but only after it had looked at every operand.
                steps += ("expand", tuple(wanted)), ("contiguous", None)
            shape = tuple(wanted)
        named = {name: size for name, size in layout.rows if name}
        inner = math.prod(size for name, size in layout.rows if not name)
        is_scalar = not layout.rows and layout.columns == 1
        steps += _reshape(shape, () if is_scalar else (*named.values(), inner * layout.columns))
        op = self.read(Source(node, tuple(steps), tuple(named), dtype), inner * layout.columns)
        if len(named) == len(layout.rows):
            return op
        return self.add("unfold", [op], self.ops[op].dtype, layout.columns, inner)

    def place(self, node: Node, rows: Rows | None = None) -> Placed:
        """As it lies in the plan, or else with its last axis as the columns."""
        if node in self.tensors:
            return self.compact(self.tensors[node])
        shape = self.sizes.get_shape(node)
        if not shape:
            raise Mismatch
        layout = Layout.in_order(rows or self.name_rows(shape[:-1]), shape[-1], shape)
        return Placed(self.fetch(node, layout), layout)

    def compact(self, tensor: Placed) -> Placed:
        """Cuts out the columns of a slice."""
        op, layout = tensor
        inner = [each for _, each in layout.list_factors() if 0 < each.stride < layout.columns]
        runs = list(merge(sorted(inner, key=lambda each: -each.stride)))
        width = runs.pop().size if runs and runs[-1].stride == 1 else 1
        if width == layout.columns:
            return tensor
        dtype = self.ops[op].dtype
        if not runs:
            op = self.add("slice", [op], dtype, width, layout.offset, 1)
            return Placed(op, layout.rescale(width))
        (heads, pitch), *others = runs
        first, start = divmod(layout.offset, pitch)
        if others or start + width > pitch or (first + heads) * pitch > layout.columns:
            raise Mismatch
        if heads * pitch < layout.columns:
            op = self.add("slice", [op], dtype, heads * pitch, first * pitch, 1)
        if width == 1:
            # As a slice, each element would be a row. A sum with zeros stays in the registers.
            marks = self.add("marks", [], "f32", pitch, start)
            formula = ("select", ("equal", ("operand", 1), 0.0), 0.0, ("operand", 0))
            marked = self.add("map", [op, marks], dtype, heads * pitch, formula, 0)
            op = self.add("reduce", [marked], dtype, heads, "sum")
        else:
            op = self.add("slice", [op], dtype, heads * width, start, heads)
        return Placed(op, layout.rescale(heads * width, (pitch, width)))

    def broadcast(self, node: Node, full: Layout) -> int:
        """An operand for a `te.map` whose result has that layout."""
        shape, value = self.sizes.get_shape(node), get_value(node)
        padded = (1,) * (len(full.axes) - len(shape)) + shape
        if node in self.tensors:
            own = self.compact(self.tensors[node]).layout.expand(full.shape)
            padded = tuple(1 if not any(each.stride for each in axis) else 2 for axis in own.axes)
        varying = [each for axis, each in full.list_factors() if padded[axis] > 1]
        inner = [each for each in varying if each.stride < full.columns]
        low = min((each.stride for each in inner), default=full.columns)
        high = max((each.stride * each.size for each in inner), default=full.columns)
        dtype = None if value.dtype in FLOATS else torch.float32
        is_one_row = all(size == 1 for _, size in full.rows) and len(shape) > 1
        if inner == varying and node not in self.tensors and not is_one_row:
            period = high if inner else 1
            axes = tuple(
                tuple(Factor(size, stride if stride < period else 0) for size, stride in axis)
                for axis in full.keep(1, period).axes
            )
            return self.fetch(node, Layout((), period, axes), dtype)
        if high == full.columns:
            return self.fetch(node, full.keep(low, high), dtype)
        if node in self.tensors:
            raise Mismatch
        # The same for each head, but not for each token, as RoPE's tables are. Copies of an operand
        # side by side are one load in the kernel that reads them.
        head, copies = self.fetch(node, full.keep(1, high), dtype), full.columns // high
        return self.add("concat", [head] * copies, self.ops[head].dtype, full.columns, 1)

    def list_exit_steps(self, node: Node, layout: Layout) -> list[Step]:
        """From a plan's result to the tensor that PyTorch would have made, with its strides."""
        shape, factors = layout.shape, [each for _, each in layout.list_factors()]
        before = (*(size for _, size in layout.rows), layout.columns)
        order = _order([each.stride for each in factors])
        steps: list[Step] = []
        if order != sorted(order):
            steps += _reshape(before, [factors[at].size for at in order])
            steps.append(("permute", tuple(_invert(order))))
            before = tuple(each.size for each in factors)
        steps += _reshape(before, shape)
        wanted = _order([estimate(stride) for stride in get_value(node).stride()])
        strides = [each.stride for axis in wanted for each in layout.axes[axis]]
        if strides != sorted(strides, reverse=True) or any(len(axis) > 1 for axis in layout.axes):
            steps += ("permute", tuple(wanted)), ("contiguous", None)
            steps.append(("permute", tuple(_invert(wanted))))
        return steps

    def finish(self, results: Sequence[int]) -> tuple[RegionSpec, dict[str, Source]]:
        """Drops the ops that no result needs. Equal layers get equal specs."""
        needed = set(results)
        for at in reversed(range(len(self.ops))):
            needed.update(self.ops[at].inputs if at in needed else ())
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        ops = [self.ops[at] for at in numbers]
        ops = [op._replace(inputs=tuple(numbers[at] for at in op.inputs)) for op in ops]

        # The names of quantized weights do not depend on the rest, since their casts are kept.
        quantized = [op.inputs[1] for op in ops if op.kind.endswith("dense") and op.options[1]]
        weights = [at for kernel in quantized for at in list_operands(ops, kernel)]
        listed, operands = list(self._sources), {}
        found = {at: listed[op.options[0]] for at, op in enumerate(ops) if op.kind == "operand"}
        # A runner takes the device and the type from the first operand.
        is_input = {at: bool(found[at].dims) and ops[at].dtype in FLOATS.values() for at in found}
        for count, at in enumerate(sorted(found, key=lambda at: not is_input[at])):
            name = f"weight{weights.index(at)}" if at in weights else f"x{count or ''}"
            operands[name], ops[at] = found[at], ops[at]._replace(options=(name,))
        spec = RegionSpec(
            tuple(ops),
            tuple((name, source.dims) for name, source in operands.items()),
            tuple((f"y{count or ''}", numbers[at]) for count, at in enumerate(results)),
            self.groups or 1,
        )
        return spec, operands
