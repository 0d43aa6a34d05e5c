"""Turns a device's share of a call into what a te.ring_attention takes.

That op cuts a sequence into 2N runs, and rank r of N holds the runs r and 2N-1-r.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from te_mlir.common._attention_spec import Attention
from te_mlir.common._graph import Ranks
from te_mlir.common._scores import BIAS, MASK, OFFSET
from te_mlir.jax._layer import ERROR_FLAGS, SEED


class Ring(NamedTuple):
    axis: str
    size: int
    # Each pass gathers all keys and values at once.
    gathers: bool
    # The tokens arrive in runs, or in stripes of this many, or else in their order.
    is_in_runs: bool = False
    stripe: int | None = None

    def _refuse(self, spec: Attention, operands: Mapping[str, object], is_square: bool) -> None:
        has_window = spec.window[0] >= 0 or spec.window[1] > 0
        is_masked = MASK in operands or ("query_segment_ids" in operands and not spec.packed)
        is_oblong = spec.hides_later_keys and not is_square
        for what, is_asked, other in (
            ("bias", BIAS in operands, "DEFAULT"),
            ("mask array, and no segment ids outside a THD layout", is_masked, "DEFAULT"),
            ("fp8_dpa", spec.quantized, "DEFAULT"),
            ("return_max_logit", spec.finds_maxima, "DEFAULT"),
            ("window without a causal mask", has_window and not spec.hides_later_keys, "DEFAULT"),
            ("window", has_window and not self.gathers, "ALL_GATHER"),
            ("causal mask, unless there are as many keys as queries", is_oblong, "DEFAULT"),
        ):
            if is_asked:
                raise NotImplementedError(
                    f"the context_parallel_strategy {'ALL_GATHER' if self.gathers else 'RING'} "
                    f"takes no {what}; use {other}"
                )

    def describe(
        self, spec: Attention, operands: Mapping[str, object], queries: int, keys: int
    ) -> Attention:
        """The spec for a call with operands of these names, and these whole lengths."""
        self._refuse(spec, operands, queries == keys)
        for unit in 2 * self.size, self.size**2 * self.stripe if self.stripe else 1:
            if queries % unit or keys % unit:
                raise ValueError(
                    f"{self.size} devices cannot share {queries} queries and {keys} keys "
                    f"under this context_parallel_strategy; pad both to a multiple of {unit}"
                )
        return spec._replace(
            context=Ranks("cp", self.size),
            comm_type="all_gather" if self.gathers else "p2p",
            cuts_batch=spec.packed,
            bottom_right=False,
        )

    def _send_halves(self, halves: list[Array], step: int) -> list[Array]:
        """Device r sends the runs 2r and 2r+1 to their ranks. The `step` -1 undoes that."""
        homes = [*range(self.size), *reversed(range(self.size))]
        return [
            lax.ppermute(half, self.axis, [pair[::step] for pair in enumerate(homes[first::2])])
            for first, half in enumerate(halves)
        ]

    def _order_halves(self, halves: list[Array]) -> list[Array]:
        """An odd rank's first run is its odd one."""
        is_odd = lax.axis_index(self.axis) % 2 == 1
        return [jnp.where(is_odd, other, own) for own, other in (halves, halves[::-1])]

    def to_runs(self, x: Array) -> Array:
        """For [batch, length, width]."""
        if self.stripe:
            arrived = lax.all_to_all(x, self.axis, 1, 1, tiled=True)
            stripes = arrived.reshape(len(x), self.size, -1, self.stripe * x.shape[-1])
            x = stripes.swapaxes(1, 2).reshape(x.shape)
        if self.is_in_runs:
            return x
        return jnp.concatenate(self._order_halves(self._send_halves(jnp.split(x, 2, 1), 1)), 1)

    def from_runs(self, x: Array) -> Array:
        if not self.is_in_runs:
            x = jnp.concatenate(self._send_halves(self._order_halves(jnp.split(x, 2, 1)), -1), 1)
        if self.stripe:
            stripes = x.reshape(len(x), -1, self.size, self.stripe * x.shape[-1])
            x = lax.all_to_all(stripes.swapaxes(1, 2).reshape(x.shape), self.axis, 1, 1, tiled=True)
        return x


def flag_other_keys(operands: dict[str, Array]) -> dict[str, Array]:
    """A causal ring takes the keys to lie as the queries do."""
    flags = operands.get(ERROR_FLAGS, jnp.zeros(1, jnp.int32))
    for kind in "lengths", "offsets":
        if f"query_{kind}" in operands:
            flags |= (operands[f"query_{kind}"] != operands[f"key_{kind}"]).any()
            operands = operands | {ERROR_FLAGS: flags}
    return operands


def map_rows(run: Callable[[dict[str, Array]], Array], operands: dict[str, Array]) -> Array:
    """Calls `run` for each index of the batch, as a ring takes packed sequences."""
    shared = {name: x for name, x in operands.items() if name in (SEED, OFFSET)}

    def run_row(pair: tuple[Array, dict[str, Array]]) -> Array:
        index, row = pair
        given = shared | jax.tree.map(lambda x: x[None], row)
        if SEED in given:
            given[SEED] = given[SEED].at[0].add(index)
        return run(given)[0]

    rows = {name: x for name, x in operands.items() if name not in shared}
    y: Array = lax.map(run_row, (jnp.arange(len(rows["x"]), dtype=jnp.uint32), rows))
    return y
