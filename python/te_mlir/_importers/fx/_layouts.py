"""Where the elements of a PyTorch tensor lie in a matrix of the program.

The program keeps tokens along the rows and heads side by side along the columns. A view only
changes the layout by which the importer reads such a matrix, and so leaves no op between a norm and
its GEMM.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from te_mlir._importers.fx._nodes import Range


class Mismatch(Exception):
    """The tensors do not lie as an op needs them. They can leave the plan, and enter the next."""


class Factor(NamedTuple):
    size: int
    # In elements of the matrix. It is 0 for a broadcast.
    stride: int


# An axis of the tensor runs through its factors, the last one fastest.
Axis = tuple[Factor, ...]
# The leading dimensions of a matrix. A size has the name of a run-time size, or "" if it is fixed.
Rows = tuple[tuple[str, int], ...]


def merge(factors: Iterable[Factor]) -> Axis:
    """The shortest spelling, by which layouts can be compared."""
    merged: list[Factor] = []
    for size, stride in factors:
        if merged and merged[-1].stride == size * stride:
            merged[-1] = Factor(merged[-1].size * size, stride)
        elif size != 1:
            merged.append(Factor(size, stride))
    return tuple(merged)


def _cut(axis: Axis, strides: Iterable[int]) -> Axis:
    """Splits the factors that run across one of those strides."""
    for at in strides:
        parts: list[Factor] = []
        for size, stride in axis:
            if not 0 < stride < at < size * stride:
                parts.append(Factor(size, stride))
            elif at % stride or size * stride % at:
                raise Mismatch
            else:
                parts += Factor(size * stride // at, at), Factor(at // stride, stride)
        axis = tuple(parts)
    return axis


class Layout(NamedTuple):
    rows: Rows
    columns: int
    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def in_order(cls, rows: Rows, columns: int, shape: Sequence[int]) -> "Layout":
        count = math.prod(size for _, size in rows) * columns
        return cls(rows, columns, (merge([Factor(count, 1)]),)).reshape(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(each.size for each in axis) for axis in self.axes)

    @property
    def is_broadcast(self) -> bool:
        return any(not each.stride for axis in self.axes for each in axis)

    def list_factors(self, *cuts: int) -> list[tuple[int, Factor]]:
        """Each with its axis. None runs through both rows and columns, or across one of `cuts`."""
        strides = self.columns, *cuts
        return [(at, each) for at, axis in enumerate(self.axes) for each in _cut(axis, strides)]

    def reshape(self, shape: Sequence[int]) -> "Layout":
        left, axes = list(merge(each for axis in self.axes for each in axis)), []
        for wanted in shape:
            taken = []
            while wanted > 1:
                size, stride = left.pop(0)
                if wanted % size:
                    if size % wanted:
                        raise Mismatch
                    left.insert(0, Factor(size // wanted, stride))
                    size, stride = wanted, stride * (size // wanted)
                taken.append(Factor(size, stride))
                wanted //= size
            axes.append(merge(taken))
        return self._replace(axes=tuple(axes))

    def permute(self, order: Sequence[int]) -> "Layout":
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def expand(self, shape: Sequence[int]) -> "Layout":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        return self._replace(axes=tuple(axis or merge([Factor(size, 0)]) for axis, size in pairs))

    def slice(self, part: Range) -> "Layout":
        """Of columns only."""
        axis = self.axes[part.axis]
        if len(axis) != 1 or axis[0].size * axis[0].stride > self.columns:
            raise Mismatch
        stride, axes = axis[0].stride, list(self.axes)
        axes[part.axis] = merge([Factor(part.length, stride * part.step)])
        return self._replace(axes=tuple(axes), offset=self.offset + part.start * stride)

    def rescale(self, columns: int, *changes: tuple[int, int]) -> "Layout":
        """For a matrix of that many columns. A change (old, new) makes `old` strides `new` ones.

        Each holds for the strides from its `old` up to that of the next.
        """
        changes = (1, 1), *changes, (self.columns, columns)
        axes: list[list[Factor]] = [[] for _ in self.axes]
        for axis, (size, stride) in self.list_factors(*(old for old, _ in changes)):
            old, new = next((each for each in reversed(changes) if each[0] <= stride), (1, 0))
            if stride % old:
                raise Mismatch
            axes[axis].append(Factor(size, stride // old * new))
        return Layout(self.rows, columns, tuple(map(merge, axes)))

    def keep(self, low: int, high: int) -> "Layout":
        """That of an operand that is the same for column strides below `low` and from `high` on."""
        return self.rescale(high // low, (1, 0), (low, 1), (high, 0))

    def count_heads(self) -> int:
        """How many runs of the last axis a row has."""
        width = self.shape[-1]
        if self.axes[-1] != merge([Factor(width, 1)]) or self.columns % width or self.is_broadcast:
            raise Mismatch
        return self.columns // width

    def resize(self, width: int) -> "Layout":
        """With another length of the last axis."""
        scaled = self.rescale(self.count_heads() * width, (self.shape[-1], width))
        return scaled._replace(axes=(*scaled.axes[:-1], merge([Factor(width, 1)])))
