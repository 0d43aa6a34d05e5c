"""A layer spec on one device's arrays, as a jax.custom_vjp around its plan."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from te_mlir.common._graph import Operand
from te_mlir.common._layer_specs import LayerSpec
from te_mlir.common._plans import Request
from te_mlir.common.recipe import DelayedScaling, Recipe
from te_mlir.jax._ffi import AT_AMAXES, AT_COLLECTIVES, Plan, Site, get_type_name, plans

# A seed is four 32-bit words to JAX, which has no 64-bit integers by default.
SEED, ROUNDING_SEED = "seed", "rounding_seed"
# As an operand, it says that the caller has found bad sizes.
ERROR_FLAGS = "error_flags"


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    dtype: Any
    recipe: Recipe | None
    # The names of the GEMMs that the recipe leaves alone.
    unquantized: tuple[str, ...]
    target: str
    site: Site
    # What forward keeps has these names to the policies of jax.checkpoint.
    checkpoint_names: tuple[str, ...] = ()

    def _describe(self, name: str, array: Array, is_wanted: bool) -> Operand:
        if name == SEED:
            return Operand(name, (2,), "i64")
        shape: tuple[Any, ...] = array.shape
        # Collectives need fixed sizes, and nothing else takes a size of zero.
        if name == "x" and array.ndim == 2 and not self.site.groups:
            shape = (("tokens", max(shape[0], 1)), shape[1])
        is_input = array.ndim > 2 and bool(self.spec.get_dims(name))
        return Operand(name, shape, get_type_name(array.dtype), is_wanted, is_input)

    def get_plan(self, operands: Mapping[str, Array], wanted: tuple[str, ...]) -> Plan:
        recipe = self.recipe
        if isinstance(recipe, DelayedScaling):
            # The plan only gathers the amaxes of one use.
            recipe = dataclasses.replace(recipe, amax_history_len=2)
        options = {
            "inference": not wanted or None,
            "keep_bf16": self.unquantized or None,
            "overlap": "always" if self.site.groups else None,
        }
        request = Request(
            type(self.spec),
            self.spec,
            tuple(
                self._describe(name, array, name in wanted)
                for name, array in sorted(operands.items())
                if name not in (ROUNDING_SEED, ERROR_FLAGS) and not name.startswith("amax.")
            ),
            get_type_name(self.dtype),
            recipe._attribute if recipe else None,
            self.target,
            tuple(options.items()),
        )
        if self.site.transfer_axis:
            return plans.get((request, AT_COLLECTIVES))
        waits = recipe is not None and (recipe.float8_current_scaling() or recipe.nvfp4())
        is_given = any(name.startswith("amax.") for name in operands)
        is_cut = waits and (is_given or self.site.amax_axes)
        return plans.get((request, AT_AMAXES if is_cut else None))

    def run_forward(
        self, plan: Plan, operands: Mapping[str, Array], state: Array | None
    ) -> dict[str, Array]:
        values = {ERROR_FLAGS: jnp.zeros(1, jnp.int32), **operands}
        if state is not None and isinstance(self.recipe, DelayedScaling):
            # With an amax in every history, only the scale 0 makes a slot cold.
            history = jnp.tile(jnp.array([0, 1], jnp.float32), (len(state), 1))
            values |= {"scale": state, "amax_history": history}
        for entry in "quantize_weights", "forward":
            values = plan.run(entry, values, self.site)
        if ERROR_FLAGS in (*operands, *plan.list_reads("forward")):
            # The host does not wait for the flag, so the result has to show it.
            y = values["y"]
            marked = jnp.where(values[ERROR_FLAGS] == 0, y[(slice(1),) * (y.ndim - 1)], jnp.nan)
            values["y"] = lax.dynamic_update_slice(y, marked, (0,) * y.ndim)
        return values


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Backward:
    plan: Plan
    operands: tuple[str, ...]
    wanted: tuple[str, ...]
    wants_state: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_layer(layer: Layer, operands: dict[str, Array], state: Array | None) -> Array:
    """The cotangent of `state` is the amaxes of its slots."""
    return layer.run_forward(layer.get_plan(operands, ()), operands, state)["y"]


def _run_forward(layer: Layer, primals: dict[str, Any], state: Any) -> tuple[Array, Any]:
    operands = {name: primal.value for name, primal in primals.items()}
    wanted = tuple(
        name
        for name, primal in primals.items()
        if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
    )
    # The state alone still needs the amaxes of the gradients.
    wanted = wanted or ("x",)
    plan = layer.get_plan(operands, wanted)
    values = layer.run_forward(plan, operands, state and state.value)
    kept = {name: values[name] for name in plan.list_reads("backward") if name in values}
    if "amax_history" in values:
        # Backward casts nothing if only a bias is trained, but must still return these amaxes.
        kept["amax_history"] = values["amax_history"]
    for label in layer.checkpoint_names:
        made = {name: value for name, value in kept.items() if name not in operands}
        kept |= checkpoint_name(made, label)
    backward = _Backward(plan, tuple(operands), wanted, bool(state and state.perturbed))
    return values["y"], (backward, kept, state and state.value)


def _run_backward(
    layer: Layer, residuals: tuple[_Backward, dict[str, Array], Array | None], gradient: Any
) -> tuple[dict[str, Array | None], Array | None]:
    backward, kept, state = residuals
    if isinstance(gradient, SymbolicZero):
        gradient = jax.interpreters.ad.zeros_like_aval(gradient.aval)
    values = backward.plan.run("backward", kept | {"grad.y": gradient}, layer.site)
    gradients = dict.fromkeys(backward.operands) | {
        name: values[f"grad.{name}"] for name in backward.wanted
    }
    if state is None or not backward.wants_state:
        return gradients, None
    is_delayed = isinstance(layer.recipe, DelayedScaling)
    return gradients, values["amax_history"][:, 0] if is_delayed else jnp.zeros_like(state)


run_layer.defvjp(_run_forward, _run_backward, symbolic_zeros=True)
