"""Decides, while tracing, which mesh axes split which dimensions of a layer.

As in an einsum, each dimension of each operand has a label. A layout gives each label its axes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax.linen import get_logical_axis_rules, spmd
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from te_mlir.jax._devices import find_mesh
from te_mlir.jax.sharding import (
    BATCH_AXES,
    HEAD_AXES,
    W_FSDP_AXES,
    W_TP_AXES,
    MeshResource,
    global_mesh_resource,
)

# A name or None for each dimension. An empty one says as little as None.
LogicalAxes = Sequence[str | None] | None
# The mesh axes that split each dimension, outermost first.
Splits = tuple[tuple[str, ...], ...]


class Tensor(NamedTuple):
    array: Array
    labels: tuple[str, ...]
    axes: LogicalAxes = None


@dataclass(frozen=True)
class Dimensions:
    """What the labels of a layer stand for."""

    rows: tuple[str, ...]
    # The result's other dimensions.
    columns: tuple[str, ...]
    # Besides the rows, only these can be split: those that a kernel's first GEMM gives, and those
    # that its last one sums over.
    outer: tuple[str, ...]
    inner: tuple[str, ...]
    sequence_first: bool = False
    # The layer's first GEMM gathers the sequence, and its last one scatters it.
    gathers: bool = False
    scatters: bool = False
    # Those of the rows and the `inner` dimensions, between two GEMMs.
    hidden_axes: LogicalAxes = None

    @property
    def batch(self) -> str:
        return self.rows[min(int(self.sequence_first), len(self.rows) - 1)]

    @property
    def sequence(self) -> str:
        return self.rows[min(int(not self.sequence_first), len(self.rows) - 1)]


def list_free_axes(mesh: Any) -> list[str]:
    """Those that can split something, and that no enclosing shard_map has taken."""
    return [axis for axis, size in mesh.shape.items() if size > 1 and axis not in mesh.manual_axes]


def list_kernels(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith("kernel") and not name.startswith("amax.")]


def make_spec(splits: Splits, among: Sequence[str]) -> PartitionSpec:
    return PartitionSpec(*(tuple(a for a in axes if a in among) or None for axes in splits))


def reshard(array: Array, splits: Splits, mesh: Any) -> Array:
    """Along the mesh's explicit axes. XLA moves data along the others by itself."""
    if not mesh.explicit_axes:
        return array
    moved: Array = jax.reshard(array, NamedSharding(mesh, make_spec(splits, mesh.explicit_axes)))
    return moved


def _resolve_axes(names: Sequence[str | None], mesh_axes: Sequence[str]) -> Splits:
    """A name is one of Flax's present rules, or one of te_mlir.jax.sharding, or a mesh axis."""
    rules = get_logical_axis_rules()
    ruled = {name for name, _ in rules}
    by_flax: Any = spmd.logical_to_mesh_axes(tuple(names)) if rules else names
    known = {axis: (axis,) for axis in mesh_axes} | global_mesh_resource()._rules
    splits = []
    for name, flax_axes in zip(names, by_flax, strict=True):
        if name in ruled:
            splits.append((flax_axes,) if isinstance(flax_axes, str) else tuple(flax_axes or ()))
        elif name in known:
            splits.append(known[name])
        elif name is None or rules:
            splits.append(())
        else:
            raise ValueError(
                f"the logical axis '{name}' means nothing here; use flax.linen.logical_axis_rules, "
                "the names of te_mlir.jax.sharding, or those of the mesh"
            )
    return tuple(splits)


def _resolve(rank: int, axes: Sequence[str | None], mesh: Any) -> Splits:
    if len(axes) != rank:
        raise ValueError(f"the axes {tuple(axes)} do not suit an array of {rank} dimensions")
    splits = _resolve_axes(axes, mesh.axis_names)
    if unknown := {axis for each in splits for axis in each} - set(mesh.axis_names):
        raise ValueError(f"{tuple(axes)} needs the axis '{min(unknown)}', which the mesh lacks")
    return splits


def find_axes(name: str, mesh: Any) -> tuple[str, ...]:
    """The free axes of the mesh that a logical axis stands for."""
    free = list_free_axes(mesh)
    return tuple(axis for axis in _resolve(1, [name], mesh)[0] if axis in free) if free else ()


def require_resource(mesh: Any) -> None:
    """For a layer that is split by the logical axes of te_mlir.jax.sharding."""
    names = BATCH_AXES, HEAD_AXES, W_FSDP_AXES, W_TP_AXES
    if list_free_axes(mesh) and not any(find_axes(name, mesh) for name in names):
        _refuse_without_resource(mesh)


def _refuse_without_resource(mesh: Any) -> None:
    if global_mesh_resource() == MeshResource():
        raise ValueError(
            f"nothing says how to split this layer over the mesh axes {list_free_axes(mesh)}; "
            "give autocast a mesh_resource, or the layer logical axes"
        )


def constrain(array: Array, axes: LogicalAxes) -> Array:
    """Turns logical axes into a sharding constraint, if there is a mesh."""
    mesh = find_mesh([array])
    if not axes or not list_free_axes(mesh):
        return array
    return constrain_to(array, _resolve(array.ndim, axes, mesh), mesh)


def constrain_to(array: Array, splits: Splits, mesh: Any) -> Array:
    array = reshard(array, splits, mesh)
    if mesh.auto_axes:
        sharding = NamedSharding(mesh, make_spec(splits, mesh.auto_axes))
        array = lax.with_sharding_constraint(array, sharding)
    return array


def find_splits(tensor: Tensor, mesh: Any) -> Splits | None:
    """How a tensor arrives, if its logical axes or its type say so."""
    free = list_free_axes(mesh)
    if tensor.axes:
        splits = _resolve(tensor.array.ndim, tensor.axes, mesh)
    else:
        spec = jax.typeof(tensor.array).sharding.spec
        splits = tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec)
        if not any(splits) and set(free) & set(mesh.auto_axes):
            return None
    return tuple(tuple(axis for axis in axes if axis in free) for axes in splits)


class Layout:
    """`ring` is the axis of the layer's collective ops, if they have more than one device."""

    def __init__(self, mesh: Any, tensors: Mapping[str, Tensor], dims: Dimensions) -> None:
        self.mesh, self._tensors, self._dims = mesh, tensors, dims
        self._free, self._resource = list_free_axes(mesh), global_mesh_resource()
        self._sizes = {
            label: size
            for tensor in tensors.values()
            for label, size in zip(tensor.labels, tensor.array.shape, strict=True)
        }
        self._axes: dict[str, tuple[str, ...]] = dict.fromkeys(self._sizes, ())
        # Every axis that splits something.
        self.used: list[str] = []
        self.ring = self._find_ring()
        self._arrivals: dict[str, dict[str, tuple[str, ...]]] = {}
        if self._free:
            self._choose()

    def _find_ring(self) -> str | None:
        if self.mesh.size <= 1 or not (self._dims.gathers or self._dims.scatters):
            return None
        axis = self._resource.tpsp_resource
        if axis not in self.mesh.axis_names:
            raise ValueError(
                f"a collective op needs an axis of the mesh as its tpsp_resource, not {axis!r}"
            )
        return axis if self.mesh.shape[axis] > 1 else None

    def _divides(self, label: str, axes: Iterable[str]) -> bool:
        return not self._sizes[label] % math.prod(self.mesh.shape[axis] for axis in axes)

    def _split(self, axis: str, labels: Iterable[str]) -> None:
        """Gives `axis` to the first label that it divides, unless it is taken."""
        for label in labels:
            axes = (*self._axes[label], axis)
            if axis in self._free and axis not in self.used and self._divides(label, axes):
                self._axes[label] = axes
                self.used.append(axis)

    def _choose(self) -> None:
        dims, resource = self._dims, self._resource
        for name, tensor in self._tensors.items():
            if (splits := find_splits(tensor, self.mesh)) is not None:
                self._arrivals[name] = dict(zip(tensor.labels, splits, strict=True))
        if dims.hidden_axes:
            labels = dims.rows + dims.inner
            splits = _resolve(len(labels), dims.hidden_axes, self.mesh)
            self._arrivals["hidden"] = dict(zip(labels, splits, strict=True))
        if not self._arrivals:
            _refuse_without_resource(self.mesh)
        for axis in *resource._data_axes, *resource._tensor_axes:
            if axis not in self.mesh.axis_names:
                raise ValueError(f"the MeshResource names the axis '{axis}', which the mesh lacks")
        guess = {dims.batch: resource._data_axes}
        if resource.cp_resource:
            guess[dims.sequence] = (*guess.get(dims.sequence, ()), resource.cp_resource)
        rows = {row: self._arrivals.get("x", guess).get(row, ()) for row in dims.rows}
        # A kernel that is split along these is gathered, as FSDP means it to be.
        data_axes = {*resource._data_axes, *rows[dims.batch]} - {*resource._tensor_axes}
        self._split_kernels(data_axes)
        for row, axes in rows.items():
            for axis in axes:
                self._split(axis, [row])
        if self.ring in self._free and not self._divides(dims.sequence, self._get_sequence_axes()):
            raise ValueError(
                f"a sequence of {self._sizes[dims.sequence]} cannot be split over '{self.ring}'"
            )

    def _split_kernels(self, data_axes: set[str]) -> None:
        dims = self._dims
        kernels = list_kernels(self._tensors)
        known = [self._arrivals.get(name, {}) for name in (*kernels, "hidden", "x")]
        pairs = [(axis, label) for each in known for label in each for axis in each[label]]
        if self.ring in self._free:
            labels = dims.inner if dims.scatters else dims.outer[::-1]
            asked = [label for axis, label in pairs if axis == self.ring and label in labels]
            self._split(self.ring, [*asked, *labels])
            if self.ring not in self.used:
                sizes = [self._sizes[label] for label in labels]
                raise ValueError(f"the kernel's {sizes} cannot be split over '{self.ring}'")
        for axis, label in pairs:
            if axis not in data_axes and label in dims.outer + dims.inner:
                self._split(axis, [label])
        # A kernel that may be split in some other way is split anew, and never gathered whole.
        for axis in self._resource._tensor_axes:
            if any(
                name not in self._arrivals or any(axis in a for a in self._arrivals[name].values())
                for name in kernels
            ):
                self._split(axis, dims.outer[::-1])

    def _get_sequence_axes(self) -> tuple[str, ...]:
        """Outside the layer, on a side that has a collective op."""
        return (*self._axes[self._dims.sequence], *filter(None, [self.ring]))

    def get_summed_axes(self) -> tuple[str, ...]:
        """Those along which devices hold terms of the result."""
        axes = [axis for label in self._dims.inner for axis in self._axes[label]]
        # Inside a shard_map, the caller has split the kernels.
        is_summed = self._dims.scatters or self._dims.inner == self._dims.outer
        if self.ring and is_summed and self.ring not in axes:
            axes.append(self.ring)
        return tuple(axes)

    def get_gathers(self, name: str) -> Splits:
        """The axes along which an operand arrives split, though the layer needs it whole."""
        gathers, labels = [], self._tensors[name].labels
        kept = {axis for label in labels for axis in self._axes[label]}
        if name == "x" and self._dims.gathers:
            return ((),) * len(labels)
        for label in labels:
            axes, arrived = self._axes[label], self._arrivals.get(name, {}).get(label, ())
            extra = arrived[len(axes) :]
            is_plain = arrived[: len(axes)] == axes and set(extra) <= set(self.used) - kept
            gathers.append(extra if is_plain and self._divides(label, arrived) else ())
        return tuple(gathers)

    def _get_splits(self, labels: Sequence[str], has_ring: bool) -> Splits:
        sequence = self._dims.sequence if has_ring and self.ring in self._free else None
        return tuple(
            self._get_sequence_axes() if label == sequence else self._axes[label]
            for label in labels
        )

    def get_operand_splits(self, name: str) -> Splits:
        kept = self._get_splits(self._tensors[name].labels, name == "x" and self._dims.gathers)
        return tuple(a + b for a, b in zip(kept, self.get_gathers(name), strict=True))

    def get_result_splits(self) -> Splits:
        return self._get_splits(self._dims.rows + self._dims.columns, self._dims.scatters)
