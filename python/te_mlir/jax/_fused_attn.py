"""What `fused_attn` and the module DotProductAttention share: layouts and context parallelism."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from te_mlir.jax._attend import AttentionArguments, attend
from te_mlir.jax._attention_types import QKVLayout, find_member
from te_mlir.jax._devices import find_mesh
from te_mlir.jax._layout import find_axes
from te_mlir.jax._ring import Ring
from te_mlir.jax.sharding import SEQLEN_CP_AXES


class CPStrategy(enum.Enum):
    """Devices trade their tokens for heads, gather all keys and values, or pass them round."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(enum.Enum):
    """Of 2P chunks, rank k gets k and 2P-1-k; or the ranks get stripes in turn."""

    DualChunkSwap = 0
    Striped = 1


def list_positions(
    length: int, strategy: ReorderStrategy, ranks: int, stripe_size: int | None
) -> np.ndarray[Any, Any]:
    """The position that each row of a balanced sequence holds."""
    is_striped = ReorderStrategy(strategy) == ReorderStrategy.Striped
    if stripe_size is not None and (not is_striped or stripe_size < 1):
        raise ValueError("stripe_size must be positive, and is only for striped sequences")
    unit = (stripe_size or 1) if is_striped else 2
    if ranks < 1 or length % (ranks * unit):
        raise ValueError(
            f"a length of {length} cannot be balanced: {ranks} * {unit} must divide it"
        )
    if is_striped:
        return np.arange(length).reshape(-1, ranks, unit).swapaxes(0, 1).ravel()
    chunks = np.arange(length).reshape(2 * ranks, -1)
    return np.concatenate([chunks[:ranks], chunks[::-1][:ranks]], axis=1).ravel()


class ContextParallelism(NamedTuple):
    axis: str
    strategy: CPStrategy | str
    is_balanced: bool
    stripe_size: int | None = None

    def count_ranks(self, mesh: Any) -> int:
        is_asked = self.is_balanced or find_member(CPStrategy, self.strategy) != CPStrategy.DEFAULT
        if is_asked and not self.axis and (axes := find_axes(SEQLEN_CP_AXES, mesh)):
            raise ValueError(
                f"the axis '{axes[0]}' splits the sequence, so a context_parallel_strategy or a "
                "balanced order needs it as context_parallel_axis"
            )
        return int(mesh.shape.get(self.axis, 1))

    def make_ring(self, ranks: int, is_packed: bool) -> Ring | None:
        strategy = find_member(CPStrategy, self.strategy)
        if ranks == 1 or strategy == CPStrategy.DEFAULT:
            return None
        ring = Ring(self.axis, ranks, gathers=strategy == CPStrategy.ALL_GATHER)
        if self.is_balanced and is_packed:
            return ring._replace(stripe=self.stripe_size or 1)
        return ring._replace(is_in_runs=self.is_balanced)


def run_attention(
    qkv: Sequence[Array],
    layout: QKVLayout,
    arguments: AttentionArguments,
    segments: int,
    context: ContextParallelism,
    name: str,
    return_max_logit: bool,
) -> Array | tuple[Array, Array]:
    if not isinstance(qkv, tuple | list) or len(qkv) != layout._count_arrays():
        raise ValueError(f"qkv must be a tuple of {layout._count_arrays()} for {layout.name}")
    if segments < 1 or (segments > 1 and not layout.is_thd()):
        raise ValueError("max_segments_per_seq is 1, or for a THD layout any positive number")
    if layout.is_thd():
        spec = arguments.spec._replace(packed=True)
        arguments = arguments._replace(spec=spec, segments=segments)
    ranks, list_places = context.count_ranks(find_mesh([jnp.asarray(qkv[0])])), None
    if context.is_balanced and ranks > 1:
        order = ReorderStrategy.Striped if layout.is_thd() else ReorderStrategy.DualChunkSwap

        def list_places(length: int) -> np.ndarray[Any, Any]:
            return list_positions(length, order, ranks, context.stripe_size).argsort()

    run = functools.partial(
        attend,
        name=name,
        context_axis=context.axis,
        list_places=list_places,
        ring=context.make_ring(ranks, layout.is_thd()),
    )
    y = run(qkv, arguments)
    if not return_max_logit:
        return y
    # By a second forward pass, since attention does not return its maxima.
    spec = arguments.spec._replace(finds_maxima=True, dropout=0.0, has_sink=False)
    qkv, bias = lax.stop_gradient((qkv, arguments.bias))
    return y, run(qkv, arguments._replace(spec=spec, bias=bias, softmax_offset=None, key=None))
