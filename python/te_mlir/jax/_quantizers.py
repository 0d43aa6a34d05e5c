"""Quantizers, and how the state that they keep is made, advanced and merged."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from te_mlir.common._graph import Operand
from te_mlir.common._layer_specs import Dense, GroupedDense, LayerSpec, Projection
from te_mlir.common._plans import Request
from te_mlir.common.recipe import DelayedScaling, NVFP4BlockScaling, Recipe
from te_mlir.jax._devices import find_target
from te_mlir.jax._ffi import Site, plans
from te_mlir.jax._scaling_modes import Cast, find_recipe
from te_mlir.jax._slots import Slots

# The rounding state is FP32, so that it can come back as a cotangent. It holds integers below this.
_ROUNDING_MODULUS = 1 << 24
# The largest prime below that.
_ROUNDING_PRIME = _ROUNDING_MODULUS - 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizer:
    """Only the state that the recipe keeps is not None."""

    recipe: Recipe = field(metadata={"static": True})
    # Delayed scaling: [1] and [length], or [groups] and [groups, length].
    scale: Array | None = None
    amax_history: Array | None = None
    # NVFP4's gradient: three words of a key, and the number of steps.
    stochastic_rounding_rng_state: Array | None = None
    # What its layer keeps for backward has this name to the policies of jax.checkpoint.
    checkpoint_name: str | None = field(default=None, kw_only=True, metadata={"static": True})
    # Of one that was made alone. The casts of its set then decide the recipe together.
    _cast: Cast | None = field(default=None, kw_only=True, repr=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """The quantizers of one GEMM layer. Its cotangent is its state after the step."""

    x: Quantizer | None
    kernel: Quantizer | None
    dgrad: Quantizer | None

    @property
    def recipe(self) -> Recipe | None:
        quantizers = self.x, self.kernel, self.dgrad
        if len(casts := [each._cast for each in quantizers if each and each._cast]) == 3:
            return find_recipe(casts)
        recipes = {(each.recipe, bool(each._cast)) if each else None for each in quantizers}
        if len(recipes) > 1:
            raise ValueError("the quantizers of a set must have one recipe, or all be None")
        return self.x.recipe if self.x else None


noop_quantizer_set = QuantizerSet(None, None, None)


def rounds_at_random(recipe: Recipe | None) -> bool:
    return isinstance(recipe, NVFP4BlockScaling) and not recipe.disable_stochastic_rounding


def make_set(
    recipe: Recipe | None, groups: int | None, key: Array | None, index: int = 0
) -> QuantizerSet:
    if recipe is None:
        return noop_quantizer_set
    if isinstance(recipe, DelayedScaling):
        rows = () if groups is None else (groups,)
        # Each has arrays of its own, so that the set can be donated.
        return QuantizerSet(
            *(
                Quantizer(
                    recipe,
                    jnp.ones(groups or 1, jnp.float32),
                    jnp.zeros((*rows, recipe.amax_history_len), jnp.float32),
                )
                for _ in range(3)
            )
        )
    plain, state = Quantizer(recipe), None
    if rounds_at_random(recipe):
        key = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
        words = jax.random.bits(key, (4,), jnp.uint32) % _ROUNDING_MODULUS
        state = words.at[-1].set(0).astype(jnp.float32)
    return QuantizerSet(plain, plain, Quantizer(recipe, stochastic_rounding_rng_state=state))


def replace_fields(quantizers: QuantizerSet, **fields: Any) -> QuantizerSet:
    """In each quantizer of the set."""
    members = quantizers.x, quantizers.kernel, quantizers.dgrad
    return QuantizerSet(*(each and dataclasses.replace(each, **fields) for each in members))


def read_rounding_state(quantizers: QuantizerSet) -> Array:
    """A word that a sum or a factor has made something else is drawn anew from its bits.

    Cutting it to size instead would lose a bit at every step, until each step rounded alike.
    """
    words: Array = jax.tree.leaves(quantizers)[0]
    is_word = (words >= 0) & (words < _ROUNDING_MODULUS) & (words == jnp.floor(words))
    drawn = lax.bitcast_convert_type(words, jnp.uint32) % _ROUNDING_PRIME
    return jnp.where(is_word, words, drawn.astype(jnp.float32))


def _update_scales(recipe: DelayedScaling, slots: Slots) -> Slots:
    """Runs the compiler's update on a layer's slots, whose histories start with an amax."""
    scales, histories = slots
    recipe = dataclasses.replace(recipe, amax_history_len=histories.shape[-1])
    groups, size = len(scales) // 3, 16
    # Any layer with as many slots has the same update.
    spec: LayerSpec = Dense(Projection("layer", ("kernel",)))
    operands = [Operand("x", (size, size), "bf16"), Operand("kernel", (size, size), "bf16")]
    if groups > 1:
        spec = GroupedDense("layer", transposed=True)
        operands[1:] = (
            Operand("kernel", (groups, size, size), "bf16"),
            Operand("group_sizes", (groups,), "i32"),
        )
    target, options = find_target([scales, histories]), (("inference", True),)
    request = Request(type(spec), spec, (*operands,), "bf16", recipe._attribute, target, options)
    state = {"scale": scales, "amax_history": histories}
    state = plans.get((request, None)).run("update_scales", state, Site())
    return Slots(state["scale"], state["amax_history"])


def _get_slots(quantizer: Quantizer | None) -> Slots:
    """In the shapes of its scale, and of that with one more axis."""
    leaves = jax.tree.leaves(quantizer)
    if (
        [leaf.dtype for leaf in leaves] != [jnp.float32] * 2
        or not leaves[1].ndim
        or leaves[1].size != leaves[0].size * leaves[1].shape[-1]
    ):
        raise ValueError(
            "each quantizer of this recipe has an FP32 scale and a history for it, "
            f"but one holds {[jax.typeof(leaf) for leaf in leaves]}"
        )
    scale, history = map(jnp.asarray, leaves)
    return Slots(scale, history.reshape(*scale.shape, history.shape[-1]))


def _restore(quantizers: QuantizerSet, recipe: DelayedScaling) -> list[Slots]:
    x, kernel, dgrad = (
        _get_slots(each).restore(recipe)
        for each in (quantizers.x, quantizers.kernel, quantizers.dgrad)
    )
    if len({each.histories.shape for each in (x, kernel, dgrad)}) > 1:
        shapes = [leaf.shape for leaf in jax.tree.leaves(quantizers)]
        raise ValueError(f"the quantizers of a set must have equal shapes, not {shapes}")
    return [x, kernel, dgrad.fit_gradient_format(recipe)]


def _join(parts: Sequence[Slots]) -> Slots:
    """In the order of a program's slots."""
    scales, histories = (jnp.stack(each) for each in zip(*parts, strict=True))
    return Slots(scales.ravel(), histories.reshape(scales.size, -1))


def _split(like: QuantizerSet, recipe: DelayedScaling, slots: Slots) -> QuantizerSet:
    """A set for the caller, which is as `like` but for the length of its histories."""
    (scale, history, *_), structure = jax.tree.flatten(like)
    scales, histories = (jnp.split(each, 3) for each in slots.mark(recipe))
    leaves: list[Array] = []
    for one, other in zip(scales, histories, strict=True):
        leaves += one.reshape(scale.shape), other.reshape(*history.shape[:-1], -1)
    split: QuantizerSet = jax.tree.unflatten(structure, leaves)
    return split


def read_scales(quantizers: QuantizerSet, recipe: DelayedScaling) -> Array:
    return _join(_restore(quantizers, recipe)).get_cast_scales(recipe)


def advance(quantizers: QuantizerSet, amaxes: Array) -> QuantizerSet:
    """The set after a step whose casts saw `amaxes`."""
    recipe = quantizers.recipe
    if not isinstance(recipe, DelayedScaling):
        words = read_rounding_state(quantizers).at[-1].add(1) % _ROUNDING_MODULUS
        stepped: QuantizerSet = jax.tree.map(lambda _: words, quantizers)
        return stepped
    slots = _join(_restore(quantizers, recipe))
    # A cotangent has the shape of its value, whatever length the recipe asks for.
    length = slots.histories.shape[-1]
    if length < recipe.amax_history_len:
        warnings.warn(
            f"te_mlir: the recipe asks for a history of {recipe.amax_history_len} amaxes, but the "
            f"state has room for {length}; convert_quantizer_set or convert_fp8_metas extends it",
            stacklevel=1,
        )
    elif length > recipe.amax_history_len:
        slots = slots.resize(recipe.amax_history_len)
    slots = _update_scales(recipe, slots._replace(histories=slots.histories.at[:, 0].max(amaxes)))
    if length > recipe.amax_history_len:
        slots = slots.resize(length)
    return _split(quantizers, recipe, slots)


def convert(quantizers: QuantizerSet, recipe: DelayedScaling) -> QuantizerSet:
    slots = _join(_restore(quantizers, recipe)).resize(recipe.amax_history_len)
    return _split(replace_fields(quantizers, recipe=recipe, _cast=None), recipe, slots)


def merge_stacked(sets: QuantizerSet) -> QuantizerSet:
    merged: QuantizerSet = jax.tree.map(functools.partial(jnp.max, axis=0), sets)
    recipe = merged.recipe
    if not isinstance(recipe, DelayedScaling):
        return merged

    def merge(slots: Slots, is_used: Array) -> Slots:
        """With the scale of the microbatch with the largest amax, or 0 if any has that."""
        newest = jnp.nan_to_num(slots.histories[..., -1], nan=jnp.inf)
        counts = is_used & (newest == newest.max(axis=0)) | (slots.scales == 0)
        scales = jnp.where(counts, slots.scales, jnp.inf).min(axis=0)
        return Slots(jnp.where(counts.any(axis=0), scales, 1), slots.histories.max(axis=0))

    used = (scale > 0 for scale in jax.tree.leaves(sets)[::2])
    picked, histories = _join(list(map(merge, _restore(sets, recipe), used)))
    # The update is run again, from histories in which the newest amax is still pending. They have
    # lost their oldest amax, which `picked` still allows for.
    derived = _update_scales(recipe, Slots(picked, jnp.roll(histories, 1, axis=1))).scales
    return _split(merged, recipe, Slots(jnp.minimum(picked, derived), histories))
