"""The scaling recipes, with Transformer Engine's names. The compiler holds what they mean."""

import enum
import warnings
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "Recipe",
]


class _Limits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """HYBRID is E4M3 in the forward pass and E5M2 for gradients."""

    E2M1 = _Limits(6, 6)
    E4M3 = _Limits(448, 448)
    E5M2 = _Limits(57344, 57344)
    HYBRID = _Limits(448, 57344)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Without the class of its value, which Megatron would not unpickle."""
        return Format, (tuple(self.value),)


@dataclass(frozen=True)
class MMParams:
    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    power_2_scale: bool = False
    amax_epsilon: float = 0.0


def _accumulate(split: bool) -> Any:
    """A default that is made anew, since torch.compile cannot trace one that is an object."""
    return field(default_factory=lambda: MMParams(split))


def _spell_format(fp8_format: Format) -> str:
    if fp8_format not in (Format.E4M3, Format.HYBRID):
        raise ValueError(f"fp8_format is Format.E4M3 or Format.HYBRID, not {fp8_format}")
    return fp8_format.name.lower()


def _spell_switch(value: bool) -> str:
    return "true" if value else "false"


def _spell_backward(override: str | None) -> str:
    if override not in (None, "high_precision", "dequantized"):
        raise ValueError(
            f"backward_override is None, 'high_precision' or 'dequantized', not {override!r}"
        )
    return override or "quantized"


@dataclass(unsafe_hash=True)
class Recipe:
    # The recipe's name in the compiler.
    _kind: ClassVar[str]
    # Transformer Engine's options of which only the default is supported.
    _fixed: ClassVar[tuple[str, ...]] = ()
    # It as a #te.recipe.
    _attribute: str = field(init=False, repr=False, compare=False)
    # The options that were left to follow from others.
    _implied: tuple[str, ...] = field(default=(), init=False, repr=False, compare=False)
    # Transformer Engine's bytes even where they lose results, for comparing with it.
    te_exact: bool = field(default=False, kw_only=True)
    # Megatron and Accelerate still pass these, which Transformer Engine no longer reads.
    _: KW_ONLY
    interval: InitVar[int] = 1
    override_linear_precision: InitVar[tuple[bool, ...]] = ()
    params_dtype: InitVar[object] = None
    device: InitVar[object] = None

    def __setattr__(self, name: str, value: Any) -> None:
        """An option that is assigned later is checked and obeyed as if it had been passed."""
        if not hasattr(self, "_attribute"):
            object.__setattr__(self, name, value)
            return
        # A subclass may have a constructor of its own, as Megatron's has.
        kind = next(each for each in type(self).__mro__ if "__dataclass_fields__" in vars(each))
        options = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        vars(self).update(vars(kind(**options | dict.fromkeys(self._implied) | {name: value})))

    def __post_init__(
        self,
        interval: int,
        override_linear_precision: tuple[bool, ...],
        params_dtype: object,
        device: object,
    ) -> None:
        if interval != 1 or any(override_linear_precision):
            warnings.warn(
                "as in Transformer Engine, interval and override_linear_precision have no effect; "
                "see backward_override for unquantized gradients",
                stacklevel=1,
            )
        for option in fields(self):
            if option.name in self._fixed and getattr(self, option.name) != option.default:
                raise NotImplementedError(
                    f"{type(self).__name__} does not support {option.name}="
                    f"{getattr(self, option.name)!r}; leave it at {option.default!r}"
                )
        settings = "".join(f", {name} = {value}" for name, value in self._get_settings().items())
        exact = ", te_exact = true" if self.te_exact else ""
        self._attribute = f"#te.recipe<{self._kind}{settings}{exact}>"

    def _get_settings(self) -> dict[str, object]:
        raise NotImplementedError("Recipe is only the base of the recipes")

    def _quantizes_attention(self) -> bool:
        return any(vars(self).get(name) for name in ("fp8_dpa", "fp8_mha"))

    def delayed(self) -> bool:
        return self._kind == "delayed"

    def float8_current_scaling(self) -> bool:
        return self._kind == "current"

    def float8_per_tensor_scaling(self) -> bool:
        return self._kind in ("delayed", "current")

    def float8_block_scaling(self) -> bool:
        return self._kind == "block"

    def mxfp8(self) -> bool:
        return self._kind == "mxfp8"

    def nvfp4(self) -> bool:
        return self._kind == "nvfp4"

    def custom(self) -> bool:
        return False


@dataclass(unsafe_hash=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amaxes of earlier steps."""

    _kind = "delayed"
    _fixed = ("scaling_factor_compute_algo",)
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    scaling_factor_compute_algo: None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _get_settings(self) -> dict[str, object]:
        if self.backward_override is not None:
            raise ValueError("DelayedScaling takes no backward_override")
        if callable(self.amax_compute_algo):
            raise NotImplementedError("a callable amax_compute_algo is not supported")
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo is 'max' or 'most_recent', not {self.amax_compute_algo!r}"
            )
        return {
            "format": _spell_format(self.fp8_format),
            "margin": self.margin,
            "history": self.amax_history_len,
            "algorithm": self.amax_compute_algo,
        }


@dataclass(unsafe_hash=True)
class _ScaledByAmax(Recipe):
    """Each of the three QParams defaults to what the recipe's first argument asks for."""

    _: KW_ONLY
    fp8_quant_fwd_inp: QParams | None = None
    fp8_quant_fwd_weight: QParams | None = None
    fp8_quant_bwd_grad: QParams | None = None

    def _resolve_quantization(self, power_of_two: bool) -> dict[str, object]:
        default, self._implied = QParams(power_of_two), ()
        settings: dict[str, object] = {"power_of_two": _spell_switch(power_of_two)}
        for tensor, name in (
            ("input", "fp8_quant_fwd_inp"),
            ("weight", "fp8_quant_fwd_weight"),
            ("gradient", "fp8_quant_bwd_grad"),
        ):
            if getattr(self, name) is None:
                self._implied += (name,)
                setattr(self, name, default)
            own = getattr(self, name)
            if own != default:
                rounds = _spell_switch(own.power_2_scale)
                settings[tensor] = f"<epsilon = {own.amax_epsilon:.17e}, power_of_two = {rounds}>"
        return settings


@dataclass(unsafe_hash=True)
class Float8CurrentScaling(_ScaledByAmax):
    """One scale for each tensor, from its own amax."""

    _kind = "current"
    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _accumulate(split=False)
    fp8_gemm_dgrad: MMParams = _accumulate(split=True)
    fp8_gemm_wgrad: MMParams = _accumulate(split=True)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _get_settings(self) -> dict[str, object]:
        return {
            "format": _spell_format(self.fp8_format),
            "fast_fprop": _spell_switch(not self.fp8_gemm_fprop.use_split_accumulator),
            "fast_dgrad": _spell_switch(not self.fp8_gemm_dgrad.use_split_accumulator),
            "fast_wgrad": _spell_switch(not self.fp8_gemm_wgrad.use_split_accumulator),
            "backward": _spell_backward(self.backward_override),
            **self._resolve_quantization(self.use_power_2_scales),
        }


@dataclass(unsafe_hash=True)
class Float8BlockScaling(_ScaledByAmax):
    """An FP32 scale for each 128 elements, or for each 128 by 128 of a weight."""

    _kind = "block"
    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _accumulate(split=True)
    fp8_gemm_dgrad: MMParams = _accumulate(split=True)
    fp8_gemm_wgrad: MMParams = _accumulate(split=True)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _get_settings(self) -> dict[str, object]:
        dims = self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim
        if sorted(dims) not in ([1, 1, 1], [1, 1, 2]):
            raise ValueError(f"each *_block_scaling_dim is 1, or one of them 2; they are {dims}")
        gemms = self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad
        if not all(gemm.use_split_accumulator for gemm in gemms):
            raise ValueError("Float8BlockScaling needs use_split_accumulator in every GEMM")
        return {
            "format": _spell_format(self.fp8_format),
            "square_weights": _spell_switch(self.w_block_scaling_dim == 2),
            "square_inputs": _spell_switch(self.x_block_scaling_dim == 2),
            "square_gradients": _spell_switch(self.grad_block_scaling_dim == 2),
            "backward": _spell_backward(self.backward_override),
            **self._resolve_quantization(not self.use_f32_scales),
        }


@dataclass(unsafe_hash=True)
class MXFP8BlockScaling(Recipe):
    """A power of two for each 32 elements. As in Transformer Engine, `margin` plays no part."""

    _kind = "mxfp8"
    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def _get_settings(self) -> dict[str, object]:
        return {
            "format": _spell_format(self.fp8_format),
            "square_weights": _spell_switch(self.enable_2d_quantization),
            "backward": _spell_backward(self.backward_override),
        }


@dataclass(unsafe_hash=True)
class NVFP4BlockScaling(Recipe):
    """Four-bit codes, an E4M3 scale for each 16 elements, and an FP32 one for the tensor."""

    _kind = "nvfp4"
    _fixed = (
        *("row_scaled_activation", "fp4_format", "fp8_format"),
        *("nvfp4_4over6", "nvfp4_4over6_e4m3_use_256", "nvfp4_4over6_err_mode"),
    )
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _get_settings(self) -> dict[str, object]:
        return {
            "square_weights": _spell_switch(not self.disable_2d_quantization),
            "hadamard": _spell_switch(not self.disable_rht),
            "stochastic_rounding": _spell_switch(not self.disable_stochastic_rounding),
            "backward": _spell_backward(self.backward_override),
        }


class CustomRecipe:
    def __init__(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError("CustomRecipe is not supported; recipes are the compiler's")
