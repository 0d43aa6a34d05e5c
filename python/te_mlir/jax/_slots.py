"""The state of delayed scaling as the caller holds it, and as a plan takes it.

The state comes back as a cotangent, so on its way to the next step it may be summed, averaged or
multiplied like any gradient. No scale that suits every use can be had from such a mixture. So a
state leaves with a *marker* in its pending amax, which is otherwise zero between steps: -1 over its
newest amax. The product of the two stays -1 only if the state is unchanged, or is the mean of equal
ones. A slot that comes back with any other product is cold for a step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from te_mlir.common.recipe import DelayedScaling, Format

# Allows for the roundings of a division, and of a mean of equal states.
_SLACK = 2.0**-16
# Markers are normal numbers, and many of them can be summed.
_MARKER_RANGE = 2.0**-100, 2.0**100


class Slots(NamedTuple):
    """Those of one or more quantizers, with any leading axes."""

    scales: Array
    # One more axis: the pending amax, and then the others from the oldest to the newest.
    histories: Array

    def _get_newest(self) -> Array:
        """Zero where there is none."""
        if self.histories.shape[-1] == 1:
            return jnp.zeros_like(self.scales)
        newest = self.histories[..., -1]
        return jnp.where((newest > 0) & jnp.isfinite(newest), newest, 0)

    def _get_marked_value(self) -> Array:
        newest = self._get_newest()
        return jnp.clip(jnp.where(newest > 0, newest, self.scales), *_MARKER_RANGE)

    def mark(self, recipe: DelayedScaling) -> "Slots":
        if recipe.te_exact:
            return self
        return Slots(self.scales, self.histories.at[..., 0].set(-1 / self._get_marked_value()))

    def restore(self, recipe: DelayedScaling) -> "Slots":
        """Takes the markers out. A slot without one, such as a caller makes, is used as it is."""
        pending = self.histories[..., 0]
        product = -pending * self._get_marked_value()
        is_mixed = (pending < 0) & ~(jnp.abs(product - 1) <= _SLACK)
        # Of equal states, this is their number. It keeps the history from growing with each sum.
        weight = jnp.where(is_mixed, jnp.sqrt(product), 1)
        histories = self.histories
        histories = jnp.where(is_mixed[..., None], histories / weight[..., None], histories)
        if not recipe.te_exact:
            histories = jnp.where(jnp.isfinite(histories), histories, 0)
        restored = Slots(self.scales, histories.at[..., 0].max(0))
        # The cotangent of a set that did not reach the loss is zeros.
        return restored.make_cold(is_mixed | (self.scales == 0))

    def make_cold(self, chosen: Array) -> "Slots":
        """A slot that has a history keeps it, with the scale 0. Any other is as a new one."""
        cold = jnp.where(self._get_newest() > 0, 0.0, 1.0).astype(self.scales.dtype)
        return self._replace(scales=jnp.where(chosen, cold, self.scales))

    def fit_gradient_format(self, recipe: DelayedScaling) -> "Slots":
        """A scale that was made for E5M2 would clip in E4M3, so its slot is cold for a step."""
        if recipe.fp8_format != Format.E4M3 or recipe.te_exact:
            return self
        limit = Format.E4M3.value.max_bwd * 2.0 ** max(-recipe.margin, 0)
        return self.make_cold(self.scales * self._get_newest() > limit * (1 + _SLACK))

    def resize(self, length: int) -> "Slots":
        """Keeps the pending amax, and as many of the newest ones as fit."""
        pending, past = self.histories[..., :1], self.histories[..., 1:]
        padded = jnp.concatenate([jnp.zeros((*self.scales.shape, length), past.dtype), past], -1)
        resized = Slots(self.scales, padded[..., -length:].at[..., :1].set(pending))
        return resized.make_cold(self.scales == 0)

    def get_cast_scales(self, recipe: DelayedScaling) -> Array:
        """Zero for a cold slot, so that a layer needs no history to tell."""
        if recipe.te_exact:
            return jnp.where(self.scales == 0, 1, self.scales)
        return jnp.where((self.scales == 1) & (self._get_newest() == 0), 0, self.scales)
