"""Quantized GEMMs for other libraries' modules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from jax import Array, lax

from te_mlir.common.recipe import Recipe
from te_mlir.jax._context import check_recipe, get_recipe
from te_mlir.jax._quantizers import QuantizerSet
from te_mlir.jax.dense import dense
from te_mlir.jax.flax._collections import make_quantizers


def wrap_function_in_te_state_module(
    f: Callable[..., Any], quantization_recipe: Recipe | None, name: str | None = None
) -> type[nn.Module]:
    """A class of modules whose call is `f(generate_quantizer_set, ...)`.

    `generate_quantizer_set(postfix="", n_groups=None)` gives a set whose state is in the collection
    `_overwrite_with_gradient`. Without a recipe, it takes that of `autocast`.
    """
    given = None if quantization_recipe is None else check_recipe(quantization_recipe)

    class Wrapper(nn.Module):
        def _generate(self, postfix: str = "", n_groups: int | None = None) -> QuantizerSet:
            recipe = given or get_recipe()
            return make_quantizers(self, recipe, postfix, n_groups, OVERWRITE_WITH_GRADIENT)

        @nn.compact
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return f(self._generate, *args, **kwargs)

    # Flax names a module's variables after its class.
    Wrapper.__name__ = f"TEWrapper_{name or f.__name__}"
    return Wrapper


def _dot_general(
    generate_quantizer_set: Callable[[], QuantizerSet],
    x: Array,
    kernel: Array,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Every `precision` is met: operands are not narrowed beyond the recipe, and sums are FP32."""
    (of_x, of_kernel), batches = dimension_numbers
    if any(batches):
        raise NotImplementedError("this dot_general takes no batch dimensions")
    wanted = preferred_element_type or jnp.result_type(x, kernel)
    rows, columns = x.ndim - len(of_x), kernel.ndim - len(of_kernel)
    dims = tuple(range(rows, x.ndim)), tuple(range(len(of_kernel)))
    x = jnp.moveaxis(x.astype(jnp.promote_types(x.dtype, wanted)), of_x, dims[0])
    kernel = jnp.moveaxis(kernel, of_kernel, dims[1])
    shape = x.shape[:rows] + kernel.shape[kernel.ndim - columns :]
    if not rows:
        x, dims = x[None], (tuple(axis + 1 for axis in dims[0]), dims[1])
    y = dense(x, kernel, None, dims, quantizer_set=generate_quantizer_set())
    y = y.reshape(shape).astype(wanted)
    placed: Array = y if out_sharding is None else jax.reshard(y, out_sharding)
    return placed


def make_dot_general_cls(quantization_recipe: Recipe | None) -> type[nn.Module]:
    """For the `dot_general_cls` of Flax's own layers, such as `nn.Dense`."""
    return wrap_function_in_te_state_module(_dot_general, quantization_recipe, "dot_general")
