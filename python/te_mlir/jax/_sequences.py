"""Which queries see which keys: from a mask or a SequenceDescriptor to the operands of a plan.

The arrays are first labelled, so that they can be split as the queries are. Each device then turns
its share into operands. Values that are impossible set ERROR_FLAGS, since the host cannot wait.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from te_mlir.common._scores import MASK
from te_mlir.jax._layer import ERROR_FLAGS
from te_mlir.jax._layout import Tensor

# For the queries and for the keys.
_Pair = tuple[Array, Array]
_SIDES = "query", "key"
# The labels of the scores' dimensions, and of one along which an array is broadcast.
SCORES, BROADCAST = ("batch", "head", "seq", "keys"), "broadcast"


def _make_pair(given: Array | _Pair) -> _Pair:
    query, key = given if isinstance(given, tuple | list) else (given, given)
    return query, key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceDescriptor:
    """Where the tokens lie. Its methods take one array, or one each for the queries and keys."""

    seqlens: _Pair | None = None
    seq_offsets: _Pair | None = None
    segment_ids: _Pair | None = None
    segment_pos: _Pair | None = None

    @classmethod
    def from_seqlens(cls, seqlens: Array | _Pair) -> "SequenceDescriptor":
        """[batch]: how many tokens come before the padding."""
        return cls(_make_pair(seqlens))

    @classmethod
    def from_seqlens_and_offsets(
        cls, seqlens: Array | _Pair, seq_offsets: Array | _Pair
    ) -> "SequenceDescriptor":
        """[batch, n] and [batch, n + 1]: the length and start of each segment, or -1."""
        return cls(_make_pair(seqlens), _make_pair(seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(
        cls, segment_ids: Array | _Pair, segment_pos: Array | _Pair | None = None
    ) -> "SequenceDescriptor":
        """[batch, length]: each token's segment, with 0 for padding, and its position in that."""
        positions = None if segment_pos is None else _make_pair(segment_pos)
        return cls(segment_ids=_make_pair(segment_ids), segment_pos=positions)


def label_scores(name: str, array: Array, sizes: Sequence[int]) -> Tensor:
    """`sizes` are those of SCORES, to which the array must broadcast."""
    array = jnp.asarray(array)
    if array.ndim == 5 and array.shape[1:3] == (1, 1):
        # Models with grouped heads have two axes for them.
        array = array[:, 0]
    if array.ndim != 4 or any(n not in (1, m) for n, m in zip(array.shape, sizes, strict=True)):
        raise ValueError(
            f"{name} has the shape {array.shape}, but needs four axes that broadcast to "
            f"{tuple(sizes)}"
        )
    labels = zip(SCORES, array.shape, strict=True)
    return Tensor(array, tuple(BROADCAST if size == 1 else label for label, size in labels))


def label_sequences(
    given: SequenceDescriptor | Array | None, sizes: Sequence[int], is_packed: bool
) -> dict[str, Tensor]:
    batch, _, *lengths = sizes
    is_described = isinstance(given, SequenceDescriptor)
    if is_packed and not is_described:
        raise ValueError("a THD layout needs a SequenceDescriptor")
    if given is None:
        return {}
    if not isinstance(given, SequenceDescriptor):
        return {MASK: label_scores("the mask", given, sizes)}
    if given.segment_ids is None and (given.seq_offsets is not None) != is_packed:
        raise ValueError("seqlens come with seq_offsets in a THD layout, and in no other")
    tensors: dict[str, Tensor] = {}
    for field, pair in vars(given).items():
        for side, length, each in zip(_SIDES, lengths, pair or (), strict=False):
            array = jnp.asarray(each)
            if not jnp.issubdtype(array.dtype, jnp.integer):
                raise TypeError(f"{field} must hold integers, not {array.dtype}")
            if field.startswith("segment"):
                shape = [batch, length]
            elif is_packed:
                shape = [batch, tensors.get("query_seqlens", (array,))[0].shape[-1]]
                shape[1] += field == "seq_offsets"
            else:
                shape = [batch]
            if list(array.shape) != shape:
                raise ValueError(f"{field} has the shape {array.shape}, not {tuple(shape)}")
            labels = ("batch", f"{side}_{field}")[: array.ndim]
            tensors[f"{side}_{field}"] = Tensor(array.astype(jnp.int32), labels)
    return tensors


def _count_to_last(marks: Array) -> Array:
    return (marks * jnp.arange(1, marks.shape[-1] + 1, dtype=jnp.int32)).max(-1)


def _locate_segments(ids: Array, most: int) -> tuple[Array, Array, Array]:
    """Of one row: the lengths and starts of the segments 1 to `most`, and whether they are bad."""
    places = jnp.arange(len(ids), dtype=jnp.int32)
    lengths, starts, lasts = (
        reduce(values, ids - 1, most)
        for reduce, values in (
            (jax.ops.segment_sum, jnp.ones_like(ids)),
            (jax.ops.segment_min, places),
            (jax.ops.segment_max, places),
        )
    )
    is_scattered = (lengths > 0) & (lasts - starts + 1 != lengths)
    return lengths, starts, is_scattered.any() | (lengths.sum() != (ids != 0).sum())


def _pack(lengths: Array, starts: Array, room: int) -> tuple[Array, Array, Array]:
    """From [batch, segments] to the plan's lengths and ends, and whether they are bad.

    Each row gets an empty first sequence, which holds any padding before its segments.
    """
    lengths = lengths.clip(0)
    is_bad = ((lengths > 0) & (starts < 0)).any()
    starts = jnp.where(lengths > 0, starts.clip(0, room), room)
    ends = lax.cummin(jnp.pad(starts, ((0, 0), (0, 1)), constant_values=room), 1, reverse=True)
    is_bad |= ((lengths > 0) & (lengths > ends[:, 1:] - starts)).any()
    lengths = jnp.pad(jnp.minimum(lengths, jnp.diff(ends)), ((0, 0), (1, 0)))
    ends += room * jnp.arange(len(ends), dtype=jnp.int32)[:, None]
    return lengths.ravel(), ends.ravel(), is_bad


def make_operands(
    given: Mapping[str, Array], sizes: Sequence[int], is_padded: bool, segments: int | None = None
) -> dict[str, Array]:
    """Replaces what `label_sequences` gave. `sizes` are the batch and the two lengths.

    `segments` is the most that a row has, if they are packed. A mask that `is_padded` also says
    where each sequence ends.
    """
    operands, faults = dict(given), []
    batch, *rooms = sizes
    if MASK in operands:
        operands[MASK] = operands[MASK].astype(bool)
    elif "query_segment_ids" in given and segments is None:
        query, key = given["query_segment_ids"][:, :, None], given["key_segment_ids"][:, None]
        operands[MASK] = ((query != key) | (query == 0))[:, None]
    for side, room, others in zip(_SIDES, rooms, ((1, 3), (1, 2)), strict=True):
        lengths, starts, ids, positions = (
            operands.pop(f"{side}_{field}", None) for field in vars(SequenceDescriptor())
        )
        if ids is not None and positions is not None:
            goes_on = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0)
            faults.append((goes_on & (jnp.diff(positions) != 1)).any())
        if ids is not None and segments is not None:
            lengths, starts, are_bad = jax.vmap(_locate_segments, (0, None))(ids, segments)
            faults.append(are_bad.any())
        elif ids is not None:
            lengths = _count_to_last(ids != 0)
        elif lengths is None and MASK in operands and is_padded:
            is_used = (~operands[MASK]).any(others)
            lengths = _count_to_last(jnp.broadcast_to(is_used, (batch, room)))
        elif lengths is not None and starts is None:
            faults.append(((lengths < 0) | (lengths > room)).any())
            lengths = lengths.clip(0, room)
        if lengths is not None and starts is not None:
            starts = starts[:, : lengths.shape[1]]
            lengths, operands[f"{side}_offsets"], is_bad = _pack(lengths, starts, room)
            faults.append(is_bad)
        if lengths is not None:
            operands[f"{side}_lengths"] = lengths
    if faults:
        operands[ERROR_FLAGS] = functools.reduce(jnp.logical_or, faults).astype(jnp.int32)[None]
    return operands
