"""Runs attention on each device's share of the batch and the heads."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from te_mlir.common._attention_spec import Attention
from te_mlir.common._graph import Graph, Value
from te_mlir.common._layer_specs import POSITIONS, LayerSpec, Rope, Rotation, split_qkv
from te_mlir.common._scores import BIAS, MASK, OFFSET, unsharpen
from te_mlir.jax._describe import check_float, check_tensors
from te_mlir.jax._devices import find_target, vary
from te_mlir.jax._ffi import Site
from te_mlir.jax._layer import SEED, Layer, run_layer
from te_mlir.jax._layout import (
    Splits,
    Tensor,
    constrain_to,
    find_axes,
    find_splits,
    list_free_axes,
    require_resource,
)
from te_mlir.jax._partition import (
    find_variation,
    list_groups,
    look_for_mesh,
    make_own_seed,
    map_devices,
)
from te_mlir.jax._ring import Ring, flag_other_keys, map_rows
from te_mlir.jax._sequences import SequenceDescriptor, label_scores, label_sequences, make_operands
from te_mlir.jax.sharding import BATCH_AXES, HEAD_AXES, SEQLEN_CP_AXES

_NAMES = "x", "key", "value"
# By the number of arrays that hold the queries, the keys and the values.
_LABELS: dict[int, list[tuple[str, ...]]] = {
    1: [("batch", "seq", "part", "head", "size")],
    2: [("batch", "seq", "head", "size"), ("batch", "keys", "part", "kv_head", "size")],
    3: [
        ("batch", "seq", "head", "size"),
        ("batch", "keys", "kv_head", "size"),
        ("batch", "keys", "kv_head", "value_size"),
    ],
}


class CoreAttention(NamedTuple):
    """Attention on `x`, `key` and `value` as `split_qkv` takes them, with POSITIONS for `rope`."""

    attention: Attention
    rope: Rope | None

    def get_dims(self, operand: str) -> tuple[str, ...]:
        return self.attention.get_dims(operand)

    def build(self, graph: Graph) -> dict[str, Value]:
        query, key, value = split_qkv(
            graph, [graph.get(name) for name in _NAMES if graph.has(name)]
        )
        if self.rope:
            size = query.type.shape[-1] // self.attention.heads
            query = self.rope.apply(graph, query, POSITIONS[0], size)
            key = self.rope.apply(graph, key, POSITIONS[1], size)
        return {"y": self.attention.apply(graph, query, key, value)}


class AttentionArguments(NamedTuple):
    """What a call of attention has, beside its queries, keys and values."""

    # Without its numbers of heads, which depend on the device.
    spec: Attention
    sequences: SequenceDescriptor | Array | None = None
    # The mask type has padding.
    is_padded: bool = False
    bias: Array | None = None
    softmax_offset: Array | None = None
    key: Array | None = None
    rope: Rope | None = None
    # The most segments in a row, if the spec is packed.
    segments: int | None = None
    # In decoding, the number of tokens in the cache.
    cached: Array | None = None
    # The first query's position for `rope`, if that is not 0.
    query_offset: Array | None = None

    def label(self, sizes: Sequence[int]) -> dict[str, Tensor]:
        """`sizes` are those of the scores."""
        batch, heads, queries, _ = sizes
        tensors = label_sequences(self.sequences, sizes, self.spec.packed)
        if self.cached is not None:
            if set(tensors) - {MASK}:
                raise NotImplementedError("decoding takes a mask, but no SequenceDescriptor")
            lengths = jnp.full(batch, queries), jnp.full(batch, self.cached)
            tensors |= label_sequences(SequenceDescriptor(lengths), sizes, False)
        if self.bias is not None:
            if self.spec.packed:
                raise NotImplementedError("a THD layout takes no bias")
            tensors[BIAS] = label_scores("the bias", self.bias, sizes)
            check_float("the bias", tensors[BIAS].array)
        if (offset := self.softmax_offset) is not None:
            if offset.shape not in ((heads,), (1, heads, 1, 1)):
                raise ValueError(f"softmax_offset is {offset.shape}, not (1, {heads}, 1, 1)")
            tensors[OFFSET] = Tensor(jnp.ravel(offset).astype(jnp.float32), ("head",))
        if self.key is not None:
            tensors[SEED] = Tensor(jax.random.bits(self.key, (4,), jnp.uint32), ("word",))
        if self.rope and self.query_offset is not None:
            tensors["query_offset"] = Tensor(self.query_offset, ())
        return tensors

    def complete(self, operands: Mapping[str, Array], sizes: Sequence[int]) -> dict[str, Array]:
        """A device's operands for the plan. `sizes` are its batch and the two lengths."""
        completed = make_operands(operands, sizes, self.is_padded, self.segments)
        batch, *lengths = sizes
        for name, length in zip(POSITIONS, lengths, strict=True) if self.rope else ():
            completed[name] = jnp.tile(jnp.arange(length, dtype=jnp.int32), (batch, 1))
        if "query_offset" in completed:
            completed[POSITIONS[0]] += completed.pop("query_offset")
        return completed


class _Heads:
    """Splits the batch and the heads. The axes that split the sequence outside split heads here.

    Only the axis of a `ring` goes on splitting the sequence.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], context_axis: str = "", ring: Ring | None = None
    ) -> None:
        self._tensors, self._ring = tensors, ring
        self.sizes = {
            label: size
            for array, labels, _ in tensors.values()
            for label, size in zip(labels, array.shape, strict=True)
        }
        arrays = [each.array for each in tensors.values()]
        self._mesh, self._target = look_for_mesh(arrays), find_target(arrays)
        self._outside = self._find_arrival(context_axis)
        self._axes: dict[str, tuple[str, ...]] = {}
        if ring:
            self._axes = dict.fromkeys(("seq", "keys"), (ring.axis,))
        batch, heads = self._outside["batch"], self._outside["head"] + self._outside["seq"]
        self._split(batch, ["batch"])
        # All heads share a single head of keys, so every device can have that.
        self._split(heads, ["head", "kv_head"] if self.sizes.get("kv_head", 1) > 1 else ["head"])

    def _find_arrival(self, context_axis: str) -> dict[str, tuple[str, ...]]:
        mesh, query = self._mesh, self._tensors["x"]
        if context_axis and context_axis not in mesh.axis_names:
            raise ValueError(f"the mesh lacks the context_parallel_axis '{context_axis}'")
        if context_axis in mesh.manual_axes:
            raise NotImplementedError("context_parallel_axis cannot be an axis of a shard_map")
        if not list_free_axes(mesh):
            return dict.fromkeys(query.labels, ())
        if any(typed := find_splits(query, mesh) or ()):
            return dict(zip(query.labels, typed, strict=True))
        if not context_axis:
            require_resource(mesh)
        names = {"batch": BATCH_AXES, "head": HEAD_AXES, "seq": context_axis or SEQLEN_CP_AXES}
        return {label: find_axes(name, mesh) for label, name in names.items()}

    def _list_used(self) -> list[str]:
        return [axis for label in ("batch", "seq", "head") for axis in self._axes.get(label, ())]

    def _split(self, axes: Sequence[str], labels: Sequence[str]) -> None:
        """Along an axis that does not divide them all, devices repeat each other's work."""
        for axis in axes:
            taken = (*self._axes.get(labels[0], ()), axis)
            count = math.prod(self._mesh.shape[each] for each in taken)
            if axis not in self._list_used() and not any(self.sizes[n] % count for n in labels):
                self._axes |= dict.fromkeys(labels, taken)

    def _get_splits(self, labels: Sequence[str]) -> Splits:
        return tuple(self._axes.get(label, ()) for label in labels)

    def _make_site(self) -> Site:
        if not self._ring:
            return Site()
        if self._target == "cpu":
            return Site(transfer_axis=self._ring.axis)
        return Site(groups=list_groups(self._mesh, self._ring.axis))

    def run_plan(self, spec: LayerSpec, operands: dict[str, Array], name: str | None) -> Array:
        """On one device."""
        varying, differing = find_variation(operands.values(), self._list_used())
        if SEED in operands:
            operands[SEED] = make_own_seed(operands[SEED], differing)
        names = (name,) if name else ()
        layer = Layer(spec, operands["x"].dtype, None, (), self._target, self._make_site(), names)
        y: Array = run_layer(layer, {key: vary(x, varying) for key, x in operands.items()}, None)
        return y

    def map(self, device: Callable[[dict[str, Array]], Array], labels: Sequence[str]) -> Array:
        """The result has `labels`, and is split as the queries arrived."""
        operands = {
            name: (array, self._get_splits(own)) for name, (array, own, _) in self._tensors.items()
        }
        y = map_devices(
            lambda each, _: device(each), self._mesh, operands, self._get_splits(labels)
        )
        if not (self._outside["seq"] or self._ring):
            return y
        return constrain_to(y, tuple(self._outside.get(n, ()) for n in labels), self._mesh)


def _label_qkv(qkv: Sequence[Array]) -> dict[str, Tensor]:
    arrays = [jnp.asarray(each) for each in qkv]
    tensors = dict(zip(_NAMES, map(Tensor, arrays, _LABELS[len(qkv)]), strict=False))
    check_tensors(dict(zip(("query", *_NAMES[1:]), tensors.values(), strict=False)))
    if len({array.dtype for array in arrays}) > 1:
        raise TypeError(f"qkv must have one type, not {[str(array.dtype) for array in arrays]}")
    if len(qkv) < 3 and arrays[-1].shape[2] != 4 - len(qkv):
        raise ValueError(f"this layout packs {4 - len(qkv)} tensors, not {arrays[-1].shape[2]}")
    heads, kv_heads = arrays[0].shape[-2], arrays[-1].shape[-2]
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} heads of queries make no groups for {kv_heads} of keys")
    return tensors


def attend(
    qkv: Sequence[Array],
    arguments: AttentionArguments,
    name: str,
    context_axis: str = "",
    list_places: Callable[[int], np.ndarray[Any, Any]] | None = None,
    ring: Ring | None = None,
) -> Array:
    """From [batch, length, heads, size], in one of the forms of _LABELS, to the same.

    A spec that finds maxima gives [heads]. `name` is for the policies of jax.checkpoint.
    `list_places` gives, for a length, the row of each position.
    """
    tensors = _label_qkv(qkv)
    query, last = tensors["x"].array, [*tensors.values()][-1].array
    (batch, queries), keys, heads = query.shape[:2], last.shape[1], query.shape[-2]
    tensors |= arguments.label((batch, heads, queries, keys))
    finds_maxima = arguments.spec.finds_maxima
    if not batch * queries * keys:
        if finds_maxima:
            return jnp.full(heads, -jnp.inf)
        return jnp.zeros((batch, queries, heads, last.shape[-1]), query.dtype)
    split, names = _Heads(tensors, context_axis, ring), _NAMES[: len(qkv)]
    spec = ring.describe(arguments.spec, tensors, queries, keys) if ring else arguments.spec

    def put_in_order(x: Array) -> Array:
        return x[:, list_places(x.shape[1])] if list_places else x

    def run(operands: dict[str, Array]) -> Array:
        own = [operands[each].shape[-2] for each in names]
        arrange = ring.to_runs if ring else put_in_order
        operands = operands | {each: arrange(lax.collapse(operands[each], 2)) for each in names}
        operands |= {each: put_in_order(x) for each, x in operands.items() if "segment" in each}
        operands = arguments.complete(operands, (len(operands["x"]), queries, keys))
        if ring and spec.hides_later_keys:
            operands = flag_other_keys(operands)
        core = CoreAttention(spec._replace(heads=own[0], kv_heads=own[-1]), arguments.rope)
        y = split.run_plan(core, operands, name)
        if finds_maxima:
            return y.max(axis=-1)
        if ring:
            y = ring.from_runs(y)
        elif list_places:
            y = y[:, list_places(queries).argsort()]
        return y.reshape(*y.shape[:2], own[0], -1)

    def device(operands: dict[str, Array]) -> Array:
        return map_rows(run, operands) if spec.cuts_batch else run(operands)

    if finds_maxima:
        maxima: Array = unsharpen(split.map(device, ("batch", "head")).max(axis=0))
        return maxima
    y: Array = checkpoint_name(split.map(device, _LABELS[3][0]), name)
    return y


def rotate(x: Array, rope: Rope, first: Array) -> Array:
    """RoPE for [batch, length, heads, size], whose positions start at `first`."""
    labels = _LABELS[3][0]
    split = _Heads({"x": Tensor(x, labels), "first": Tensor(first, ())})

    def device(given: dict[str, Array]) -> Array:
        batch, length, _, size = given["x"].shape
        positions = jnp.tile(given["first"] + jnp.arange(length, dtype=jnp.int32), (batch, 1))
        operands = {"x": lax.collapse(given["x"], 2), POSITIONS[0]: positions}
        y = split.run_plan(Rotation(rope, size, batch_first=True), operands, None)
        return y.reshape(given["x"].shape)

    return split.map(device, labels)
