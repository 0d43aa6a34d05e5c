"""Runs a layer spec on each device's share of its operands, with the collectives around it.

They are JAX's own, which JAX differentiates. But on GPUs, the ones that a collective op asks for
are part of the plan.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from te_mlir.common._graph import Ranks
from te_mlir.common._layer_specs import LayerSpec
from te_mlir.common.recipe import Recipe
from te_mlir.jax._devices import count_devices, find_mesh, find_target, get_varying_axes, vary
from te_mlir.jax._ffi import Site
from te_mlir.jax._fsdp import can_gather_codes, gather, gather_quantized
from te_mlir.jax._layer import ROUNDING_SEED, SEED, Layer, run_layer
from te_mlir.jax._layout import (
    Dimensions,
    Layout,
    Splits,
    Tensor,
    constrain,
    list_free_axes,
    list_kernels,
    make_spec,
    reshard,
)
from te_mlir.jax._quantizers import QuantizerSet, rounds_at_random
from te_mlir.jax._state import spread, use
from te_mlir.jax.sharding import MeshResource, global_mesh_resource

_Variation = tuple[frozenset[str], tuple[str, ...]]


@dataclass(frozen=True)
class Description:
    """A layer, apart from how it is split."""

    # From the names of the operands that a device passes, and the ranks of its gather and scatter.
    make_layer_spec: Callable[[Sequence[str], Ranks | None, Ranks | None], LayerSpec]
    # The input is `x`. Kernels have names that end in `kernel`, and the last bias is `bias`.
    tensors: Mapping[str, Tensor]
    dims: Dimensions
    # By the name of each GEMM, in their order.
    quantizers: Mapping[str, QuantizerSet]
    # From a device's operands to those of its spec. It also gets the axes that split the rows.
    flatten: Callable[[dict[str, Array], tuple[str, ...]], dict[str, Array]]
    dtype: Any
    groups: int = 1
    checkpoint_name: str | None = None
    # Operands that arrive split along axes of the caller's shard_map, and are to be gathered.
    shards: Mapping[str, Splits] = field(default_factory=dict)

    def find_recipe(self) -> Recipe | None:
        for each in self.quantizers.values():
            if not isinstance(each, QuantizerSet):
                raise TypeError(f"a QuantizerSet is needed, not {each!r}")
        recipes = {each.recipe for each in self.quantizers.values()} - {None}
        if len(recipes) > 1:
            raise NotImplementedError("the quantizer sets of one layer must have the same recipe")
        return recipes.pop() if recipes else None

    def list_checkpoint_names(self) -> tuple[str, ...]:
        sets = self.quantizers.values()
        own = [q.checkpoint_name for each in sets for q in (each.x, each.kernel) if q]
        return tuple(dict.fromkeys(filter(None, [self.checkpoint_name, *own])))


def _is_checking_axes(mesh: Any) -> bool:
    """False inside a shard_map with check_vma=False, where no type says what varies."""
    return not mesh.manual_axes or bool(get_varying_axes(lax.axis_index(mesh.manual_axes[0])))


def _list_sharing_axes(mesh: Any) -> tuple[str, ...]:
    """The axes of a shard_map along which devices are taken to run the same layer."""
    resource = global_mesh_resource()
    apart = resource.pp_resource, resource.ep_resource
    return tuple(axis for axis in mesh.manual_axes if axis not in apart)


def list_groups(mesh: Any, axis: str) -> tuple[tuple[int, ...], ...]:
    places = np.arange(mesh.size).reshape(mesh.axis_sizes)
    rows = np.moveaxis(places, mesh.axis_names.index(axis), -1).reshape(-1, mesh.shape[axis])
    return tuple(map(tuple, rows.tolist()))


def find_variation(arrays: Iterable[Array], splitting: Sequence[str]) -> _Variation:
    """The axes along which a layer's values vary by their types, and those along which they differ.

    `splitting` are the axes of our own shard_map that split the layer.
    """
    mesh, varying = jax.sharding.get_abstract_mesh(), get_varying_axes(*arrays)
    if not _is_checking_axes(mesh):
        return varying, _list_sharing_axes(mesh)
    varying = varying.union(splitting)
    return varying, tuple(sorted(varying))


def make_own_seed(words: Array, axes: Sequence[str]) -> Array:
    """Each device draws other bits."""
    if not axes:
        return words
    return words + jnp.array([0, 0, 1, 0], jnp.uint32) * lax.axis_index(axes).astype(jnp.uint32)


def _draw_seed_from_data(operands: Mapping[str, Array]) -> Array:
    """For a layer without a key, which would else round with the same bits at every step."""

    def hash_sample(sample: Array) -> Array:
        bits = lax.bitcast_convert_type(lax.stop_gradient(sample).astype(jnp.float32), jnp.uint32)
        # The low half of a widened BF16 number is zeros.
        return (bits ^ (bits >> 16)).sum(dtype=jnp.uint32)

    key = hash_sample(operands["x"][..., :1]), hash_sample(operands["kernel"][..., :1, :])
    return jnp.pad(jnp.stack(key), (0, 2))


class _Device:
    """The work of one device."""

    def __init__(self, description: Description, layout: Layout, target: str) -> None:
        self._description, self._layout, self._target = description, layout, target
        self._dims, self._recipe = description.dims, description.find_recipe()
        self._sequence = self._dims.rows.index(self._dims.sequence)
        ring = layout.ring
        ranks = Ranks("tp", layout.mesh.shape[ring]) if ring and target != "cpu" else None
        # Those of the plan's own collectives.
        self._gather = ranks if self._dims.gathers else None
        self._scatter = ranks if self._dims.scatters else None
        self._groups = list_groups(layout.mesh, ring) if ring and ranks else ()
        self._axes = tuple(dict.fromkeys([*layout.used, *filter(None, [ring])]))

    def __call__(self, operands: dict[str, Array], state: Array | None) -> Array:
        gathers = {name: self._get_gathers(name) for name in operands}
        gathered = [axis for splits in gathers.values() for axes in splits for axis in axes]
        arrays = [*operands.values(), *([] if state is None else [state])]
        varying, differing = find_variation(arrays, [*self._axes, *gathered])
        if state is not None and differing:
            reduced = tuple(axis for axis in differing if axis not in get_varying_axes(state))
            state = spread(state, varying, reduced)
        quantized, state = self._gather_quantized(operands, gathers, state, varying)
        operands = {
            name: quantized[name] if name in quantized else gather(array, gathers[name])
            for name, array in operands.items()
        }
        summed = self._layout.get_summed_axes()
        late_bias = operands.pop("bias", None) if summed else None
        y = self._multiply(operands, state, (varying, differing))
        if self._dims.scatters and (ring := self._layout.ring):
            summed = tuple(axis for axis in summed if axis != ring)
            if not self._scatter:
                y = lax.psum_scatter(y, ring, scatter_dimension=self._sequence, tiled=True)
        if summed:
            y = lax.psum(y, summed)
        if late_bias is not None:
            # In FP32, so that its gradient is summed in FP32.
            y = (y.astype(jnp.float32) + late_bias.astype(jnp.float32)).astype(y.dtype)
        return y

    def _get_gathers(self, name: str) -> Splits:
        gathers = list(self._layout.get_gathers(name))
        if name == "x" and self._dims.gathers and self._layout.ring and not self._gather:
            gathers[self._sequence] = (self._layout.ring,)
        for dimension, axes in enumerate(self._description.shards.get(name, ())):
            gathers[dimension] = axes + gathers[dimension]
        return tuple(gathers)

    def _gather_quantized(
        self,
        operands: Mapping[str, Array],
        gathers: Mapping[str, Splits],
        state: Array | None,
        varying: frozenset[str],
    ) -> tuple[dict[str, Array], Array | None]:
        """The kernels that can travel as codes, and the state for the plan."""
        description, whole = self._description, {}
        kernels = zip(
            list_kernels(description.tensors), description.quantizers.values(), strict=False
        )
        for index, name in enumerate(name for name, each in kernels if each.recipe):
            if not self._recipe or not can_gather_codes(self._recipe) or not any(gathers[name]):
                continue
            # Of a GEMM's slots, those of its kernel come second.
            first = (3 * index + 1) * description.groups
            whole[name], state = gather_quantized(
                vary(operands[name], varying),
                gathers[name],
                recipe=self._recipe,
                dtype=description.dtype,
                state=state,
                slots=range(first, first + description.groups),
                amax_axes=tuple(dict.fromkeys(sum(gathers[name], self._axes))),
                given_amaxes=operands.get(f"amax.of.{name}"),
            )
        return whole, state

    def _multiply(
        self, operands: dict[str, Array], state: Array | None, variation: _Variation
    ) -> Array:
        """The plan's collectives order rows by rank first, and the caller by batch first."""
        sizes = {
            label: size
            for name, array in operands.items()
            for label, size in zip(self._description.tensors[name].labels, array.shape, strict=True)
        }
        rows = [sizes[label] for label in self._dims.rows]
        columns = [sizes[label] for label in self._dims.columns]
        leading = math.prod(rows[: self._sequence])
        row_axes = self._layout.get_operand_splits("x")[0]
        operands = self._description.flatten(operands, row_axes)
        if self._scatter and not self._gather:
            operands["x"] = _swap_rows(operands["x"], leading, self._scatter.size)
            rows[self._sequence] //= self._scatter.size
        y = self._run(operands, state, variation)
        if self._gather and not self._scatter:
            y = _swap_rows(y, self._gather.size, leading)
            rows[self._sequence] *= self._gather.size
        return y.reshape(*rows, *columns)

    def _run(self, operands: dict[str, Array], state: Array | None, variation: _Variation) -> Array:
        description, (varying, differing) = self._description, variation
        spec = description.make_layer_spec(list(operands), self._gather, self._scatter)
        if SEED in operands:
            operands[SEED] = make_own_seed(operands[SEED], differing)
        if state is not None and rounds_at_random(self._recipe):
            words = lax.stop_gradient(state).astype(jnp.uint32).reshape(-1, 4)
            seed = words.sum(0, jnp.uint32)
            seed = jnp.where(seed.any(), seed, _draw_seed_from_data(operands))
            operands[ROUNDING_SEED] = make_own_seed(seed, differing)
        layer = Layer(
            spec,
            description.dtype,
            self._recipe,
            tuple(
                name
                for name, each in description.quantizers.items()
                if self._recipe and not each.recipe
            ),
            self._target,
            Site(len(operands["x"]), self._axes, self._groups),
            description.list_checkpoint_names(),
        )
        y: Array = run_layer(layer, {name: vary(x, varying) for name, x in operands.items()}, state)
        return y


def _swap_rows(matrix: Array, first: int, second: int) -> Array:
    """From rows in the order [first, second, rest] to [second, first, rest]."""
    return matrix.reshape(first, second, -1).swapaxes(0, 1).reshape(matrix.shape)


def _join_states(description: Description, operands: Sequence[Array]) -> Array | None:
    recipe, states = description.find_recipe(), []
    for quantizers in description.quantizers.values():
        if (state := use(quantizers, operands)) is None:
            if quantizers.recipe and (quantizers.recipe.delayed() or rounds_at_random(recipe)):
                raise ValueError("this recipe has state; make its sets with QuantizerFactory")
            continue
        if recipe and recipe.delayed() and len(state) != 3 * description.groups:
            raise ValueError(
                f"the layer has {description.groups} groups, but its quantizer set was made for "
                f"n_groups={len(state) // 3}"
            )
        states.append(state)
    return jnp.concatenate(states) if states else None


def look_for_mesh(arrays: Sequence[Array]) -> Any:
    """As `find_mesh`, with a warning if one seems to be missing."""
    mesh = find_mesh(arrays)
    if mesh.empty and global_mesh_resource() != MeshResource() and count_devices(arrays) > 1:
        warnings.warn(
            "te_mlir: there is a MeshResource but no mesh, so each device would run the whole "
            "layer; trace it under jax.set_mesh",
            stacklevel=1,
        )
    return mesh


def map_devices(
    device: Callable[[dict[str, Array], Array | None], Array],
    mesh: Any,
    operands: Mapping[str, tuple[Array, Splits]],
    result_splits: Splits,
    state: Array | None = None,
) -> Array:
    """Calls `device` with each device's share of the operands, and with all of `state`."""
    if not list_free_axes(mesh) and not mesh.explicit_axes:
        return device({name: array for name, (array, _) in operands.items()}, state)
    if state is not None and not _is_checking_axes(mesh):
        # The types in our own shard_map will say nothing of the caller's axes.
        state = spread(state, frozenset(), _list_sharing_axes(mesh))
    axes = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    specs = {name: make_spec(splits, axes) for name, (_, splits) in operands.items()}
    mapped = jax.shard_map(
        # Of a nested shard_map, JAX can keep only the operands for backward.
        jax.checkpoint(device) if mesh.manual_axes else device,
        mesh=mesh,
        axis_names=set(axes),
        in_specs=(specs, jax.P()),
        out_specs=make_spec(result_splits, axes),
    )
    shares = {name: reshard(*each, mesh) for name, each in operands.items()}
    # An eager shard_map cannot run a layer's custom_vjp. But a jit under `grad` would compile a
    # plan for inference too.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (*shares.values(), state))
    y: Array = (mapped if is_traced else jax.jit(mapped))(shares, state)
    return y


def run_partitioned(description: Description) -> Array:
    tensors = description.tensors
    operands = {name: constrain(each.array, each.axes) for name, each in tensors.items()}
    arrays = list(operands.values())
    layout = Layout(look_for_mesh(arrays), tensors, description.dims)
    return map_devices(
        _Device(description, layout, find_target(arrays)),
        layout.mesh,
        {name: (x, layout.get_operand_splits(name)) for name, x in operands.items()},
        layout.get_result_splits(),
        _join_states(description, arrays),
    )
