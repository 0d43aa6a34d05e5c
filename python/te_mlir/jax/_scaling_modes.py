"""The recipe that a scaling mode and a type for each quantizer of a set stand for."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from te_mlir.common.recipe import (
    DelayedScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)


class ScalingMode(enum.Enum):
    NO_SCALING = enum.auto()
    DELAYED_TENSOR_SCALING = enum.auto()
    MXFP8_1D_SCALING = enum.auto()
    CURRENT_TENSOR_SCALING = enum.auto()
    NVFP4_1D_SCALING = enum.auto()
    NVFP4_2D_SCALING = enum.auto()


class QuantizeLayout(enum.Enum):
    """Each is met, since the compiler makes whichever copies a layer's GEMMs need."""

    ROWWISE = enum.auto()
    COLWISE = enum.auto()
    ROWWISE_COLWISE = enum.auto()


class Cast(NamedTuple):
    """A type of None is the one that the mode's recipe has by default."""

    mode: ScalingMode
    dtype: Any = None


_FP8_RECIPES: dict[ScalingMode, Any] = {
    ScalingMode.DELAYED_TENSOR_SCALING: DelayedScaling,
    ScalingMode.CURRENT_TENSOR_SCALING: Float8CurrentScaling,
    ScalingMode.MXFP8_1D_SCALING: MXFP8BlockScaling,
}
_GRADIENT_FORMATS = {"float8_e4m3fn": Format.E4M3, "float8_e5m2": Format.HYBRID}


def find_recipe(casts: Sequence[Cast]) -> Recipe:
    """`casts` are those of the input, the kernel and the gradient."""
    modes = [cast.mode for cast in casts]
    types = [cast.dtype and jnp.dtype(cast.dtype).name for cast in casts]
    if len(set(modes)) == 1 and modes[0] in _FP8_RECIPES:
        if {*types[:2]} <= {None, "float8_e4m3fn"} and types[2] in (None, *_GRADIENT_FORMATS):
            options = {"fp8_format": _GRADIENT_FORMATS[types[2]]} if types[2] else {}
            recipe: Recipe = _FP8_RECIPES[modes[0]](**options)
            return recipe
    elif (
        modes[0] == modes[2] == ScalingMode.NVFP4_1D_SCALING
        and modes[1].name.startswith("NVFP4")
        and {*types} <= {None, "float4_e2m1fn"}
    ):
        return NVFP4BlockScaling(
            disable_rht=True,
            disable_stochastic_rounding=True,
            disable_2d_quantization=modes[1] == ScalingMode.NVFP4_1D_SCALING,
        )
    raise NotImplementedError(
        f"no recipe has the modes {[mode.name for mode in modes]} and the types {types} for the "
        "input, the kernel and the gradient; only a gradient can be E5M2, and only a kernel 2D"
    )


def find_own_recipe(cast: Cast) -> Recipe:
    """That of a quantizer before it is in a set: one with the right state, if any can take it."""
    is_fp4 = cast.mode.name.startswith("NVFP4")
    plain = Cast(ScalingMode.NVFP4_1D_SCALING if is_fp4 else cast.mode)
    return find_recipe([plain, cast, plain] if is_fp4 else [plain, plain, cast])
