"""Linear layers as differentiable functions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from te_mlir.common._layer_specs import GroupedDense
from te_mlir.jax._describe import check_tensors, describe_dense, label_tensors
from te_mlir.jax._devices import find_mesh
from te_mlir.jax._fsdp import gather
from te_mlir.jax._layout import Dimensions, LogicalAxes, Splits, Tensor, constrain
from te_mlir.jax._partition import Description, run_partitioned
from te_mlir.jax.cpp_extensions.gemm import CollectiveOpSet, noop_collective_op_set
from te_mlir.jax.quantize import QuantizerSet, noop_quantizer_set
from te_mlir.jax.sharding import MeshResource, global_mesh_resource, global_shard_guard

__all__ = ["dense", "grouped_dense"]

_ContractingDims = tuple[Sequence[int], Sequence[int]]


def _normalize(dims: _ContractingDims, x: Array, kernel: Array) -> list[list[int]]:
    return [
        [axis + array.ndim if axis < 0 else axis for axis in axes]
        for axes, array in zip(dims, (x, kernel), strict=True)
    ]


def dense(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    contracting_dims: _ContractingDims = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    output_axes: LogicalAxes = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> Array:
    """Contracts the last axes of `x` with the first of `kernel`, in the type of `x`."""
    count = len(contracting_dims[0])
    expected = [list(range(x.ndim - count, x.ndim)), list(range(count))]
    if not count or _normalize(contracting_dims, x, kernel) != expected:
        raise ValueError(
            f"contracting_dims is {contracting_dims}, but must name the last axes of x, which has "
            f"{x.ndim}, and as many first axes of kernel"
        )
    description = describe_dense(
        (x, input_axes),
        (kernel, kernel_axes),
        bias,
        contracted=count,
        norm=None,
        sequence_first=transpose_batch_sequence,
        collective=collective_op_set.forward,
        quantizers=quantizer_set,
    )
    return constrain(run_partitioned(description), output_axes)


def _clip_groups(operands: dict[str, Array], row_axes: tuple[str, ...]) -> dict[str, Array]:
    """Leaves of each group the rows that this device has."""
    if not row_axes:
        return operands
    sizes, rows = operands["group_sizes"], len(operands["x"])
    starts = operands.get("group_offsets", jnp.cumsum(sizes) - sizes)
    ends, total = starts + sizes, rows * lax.axis_size(row_axes)
    # Clipping would hide these from the plan. A sum that overflows is negative.
    is_bad = (sizes < 0) | (starts < 0) | (ends < 0) | (ends > total)
    is_bad = is_bad.any() | (starts[1:] < ends[:-1]).any()
    starts, ends = (
        jnp.clip(at - rows * lax.axis_index(row_axes), 0, rows) for at in (starts, ends)
    )
    return operands | {"group_sizes": jnp.where(is_bad, -1, ends - starts), "group_offsets": starts}


class _Sharded(NamedTuple):
    """A kernel that FSDP splits, and what its layer needs to gather it."""

    kernel: Tensor
    resource: MeshResource
    # If the axis is one of the caller's shard_map.
    shards: dict[str, Splits]

    @classmethod
    def find(cls, kernel: Tensor, axis: str | None, dimension: int, mesh: Any) -> "_Sharded":
        resource = global_mesh_resource()
        if axis is None:
            return cls(kernel, resource, {})
        if axis not in mesh.axis_names or not -3 <= dimension < 3:
            raise ValueError(
                f"kernel_fsdp_info is {(axis, dimension)}, but must be one of the mesh's axes "
                f"{mesh.axis_names} and a dimension of the kernel"
            )
        label = kernel.labels[dimension]
        if axis in mesh.manual_axes:
            splits = tuple((axis,) if each == label else () for each in kernel.labels)
            return cls(kernel, resource, {"kernel": splits})
        # The outputs stay split for tensor parallelism, unless FSDP has them.
        of_outputs = next((each for each in resource._tensor_axes if each != axis), None)
        names = {"out": of_outputs, label: axis}
        if axis not in resource._data_axes:
            resource = dataclasses.replace(resource, fsdp_resource=axis)
        return cls(kernel._replace(axes=[*map(names.get, kernel.labels)]), resource, {})

    def describe_whole(self) -> Tensor:
        """Only its type."""
        if not self.shards:
            return self.kernel
        gather_all = functools.partial(gather, splits=self.shards["kernel"])
        return self.kernel._replace(array=jax.eval_shape(gather_all, self.kernel.array))


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    contracting_dims: _ContractingDims = ((1,), (1,)),
    bias: Array | None = None,
    precision: lax.PrecisionLike = lax.Precision.DEFAULT,
    preferred_element_type: Any = None,
    group_offset: Array | None = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
    *,
    kernel_amax: Array | None = None,
) -> Array:
    """Multiplies each group of the rows of `x` by its own `kernel[g]`. Other rows give zeros.

    The kernel is [G, K, N], or [G, N, K] with `contracting_dims=((1,), (2,))`. Groups follow one
    another, or start at the rows `group_offset`. Impossible groups are an error on the CPU,
    and make the first row NaN on a GPU. Under current scaling,
    `kernel_amax` [G] takes the place of the kernel's own amaxes.
    `kernel_fsdp_info` is a mesh axis and the dimension of the kernel that it splits. Inside a
    shard_map over that axis, `kernel` is the device's shard.
    Every `precision` is met: operands are not narrowed beyond the recipe, and sums are FP32.
    """
    dims = _normalize(contracting_dims, x, kernel)
    if dims not in ([[1], [1]], [[1], [2]]):
        raise ValueError(
            f"contracting_dims is ((1,), (1,)) or ((1,), (2,)), not {contracting_dims}"
        )
    recipe = quantizer_set.recipe
    if kernel_amax is not None and not (recipe and recipe.float8_current_scaling()):
        raise ValueError("kernel_amax needs Float8CurrentScaling")

    def to_indices(name: str, given: Array | None) -> tuple[Array | None, tuple[str, ...]]:
        if given is not None and not jnp.issubdtype(jnp.asarray(given).dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers")
        return None if given is None else jnp.asarray(given, jnp.int32), ("group",)

    transposed = dims[1] == [2]
    amax = None if kernel_amax is None else lax.stop_gradient(jnp.asarray(kernel_amax, jnp.float32))
    tensors = label_tensors(
        x=(x, ("row", "in")),
        kernel=(kernel, ("group", "out", "in") if transposed else ("group", "in", "out")),
        bias=(bias, ("group", "out")),
        group_sizes=to_indices("group_sizes", group_sizes),
        group_offsets=to_indices("group_offset", group_offset),
        **{"amax.of.kernel": (amax, ("group",))},
    )
    mesh = find_mesh([each.array for each in tensors.values()])
    sharded = _Sharded.find(tensors["kernel"], *kernel_fsdp_info, mesh)
    whole = sharded.describe_whole()
    check_tensors(tensors | {"kernel": whole})
    own = tensors["x"].array.dtype
    wanted = own if preferred_element_type is None else preferred_element_type
    if not jnp.issubdtype(wanted, jnp.floating):
        raise TypeError(f"preferred_element_type is {jnp.dtype(wanted)}, but must be a float type")
    description = Description(
        lambda *_: GroupedDense("grouped_dense", transposed),
        tensors | {"kernel": sharded.kernel},
        Dimensions(("row",), ("out",), () if sharded.shards else ("out",), ()),
        {"grouped_dense": quantizer_set},
        _clip_groups,
        jnp.promote_types(own, wanted),
        groups=whole.array.shape[0],
        shards=sharded.shards,
    )
    with global_shard_guard(sharded.resource):
        return run_partitioned(description).astype(wanted)
