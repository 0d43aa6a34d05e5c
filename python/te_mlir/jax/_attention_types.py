"""The kinds of mask, bias, softmax and layout of attention, and the spec that they ask for."""

import enum
from typing import TypeVar

from jax import Array

from te_mlir.common._attention_spec import Attention
from te_mlir.jax._attend import AttentionArguments
from te_mlir.jax._sequences import SequenceDescriptor

_Enum = TypeVar("_Enum", bound=enum.Enum)


def find_member(kind: type[_Enum], given: _Enum | str, suffix: str = "") -> _Enum:
    """A member, or its name in any case and without `suffix`."""
    members = {name.removesuffix(suffix).lower(): each for name, each in kind.__members__.items()}
    if isinstance(given, kind):
        return given
    if not isinstance(given, str) or (name := given.lower().replace("-", "_")) not in members:
        raise ValueError(f"{given!r} is no {kind.__name__}; those are {', '.join(members)}")
    return members[name]


class AttnBiasType(enum.Enum):
    NO_BIAS = enum.auto()
    PRE_SCALE_BIAS = enum.auto()
    POST_SCALE_BIAS = enum.auto()


class AttnMaskType(enum.Enum):
    """A causal mask aligns the first query and key, or with BOTTOM_RIGHT the last."""

    NO_MASK = enum.auto()
    PADDING_MASK = enum.auto()
    CAUSAL_MASK = enum.auto()
    PADDING_CAUSAL_MASK = enum.auto()
    CAUSAL_BOTTOM_RIGHT_MASK = enum.auto()
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = enum.auto()

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


def canonicalize_attn_mask_type(attn_mask_type: str | AttnMaskType) -> AttnMaskType:
    """From a name such as "padding_causal", whose words may come in any order."""
    if isinstance(attn_mask_type, str):
        words = sorted(attn_mask_type.upper().removesuffix("_MASK").split("_"))
        for name, member in AttnMaskType.__members__.items():
            if words == sorted(name.removesuffix("_MASK").split("_")):
                return member
    return find_member(AttnMaskType, attn_mask_type)


class AttnSoftmaxType(enum.Enum):
    """The denominator has no further term, or 1, or exp(softmax_offset[head])."""

    VANILLA_SOFTMAX = enum.auto()
    OFF_BY_ONE_SOFTMAX = enum.auto()
    LEARNABLE_SOFTMAX = enum.auto()

    @classmethod
    def from_str(cls, softmax_type: "str | AttnSoftmaxType") -> "AttnSoftmaxType":
        return find_member(AttnSoftmaxType, softmax_type, "_SOFTMAX")


class QKVLayout(enum.Enum):
    """[batch, length, 3, heads, size]; the queries and [..., 2, heads, size]; or three arrays.

    The THD layouts have the same shapes, and several segments in each index of the batch.
    """

    BS3HD = enum.auto()
    BSHD_BS2HD = enum.auto()
    BSHD_BSHD_BSHD = enum.auto()
    T3HD = enum.auto()
    THD_T2HD = enum.auto()
    THD_THD_THD = enum.auto()

    def _count_arrays(self) -> int:
        return len(self.name.split("_"))

    def is_qkvpacked(self) -> bool:
        return self._count_arrays() == 1

    def is_kvpacked(self) -> bool:
        return self._count_arrays() == 2

    def is_separate(self) -> bool:
        return self._count_arrays() == 3

    def is_thd(self) -> bool:
        return self.name.startswith("T")


def make_arguments(
    *,
    mask_type: AttnMaskType | str,
    sequences: SequenceDescriptor | Array | None,
    window: tuple[int, int] | None,
    bias_type: AttnBiasType | str | None,
    bias: Array | None,
    softmax_type: AttnSoftmaxType | str,
    softmax_offset: Array | None,
    scale: float,
    dropout: float,
    key: Array | None,
) -> AttentionArguments:
    """Without a `key` there is no dropout. Without a `bias_type`, a bias follows the scale."""
    mask_type, softmax = (
        canonicalize_attn_mask_type(mask_type),
        AttnSoftmaxType.from_str(softmax_type),
    )
    if bias_type is not None:
        bias_type = find_member(AttnBiasType, bias_type)
        if (bias is None) != (bias_type == AttnBiasType.NO_BIAS):
            raise ValueError(f"{bias_type.name} {'needs a' if bias is None else 'takes no'} bias")
    if (softmax_offset is None) == (softmax == AttnSoftmaxType.LEARNABLE_SOFTMAX):
        raise ValueError("softmax_offset goes with LEARNABLE_SOFTMAX, and with no other softmax")
    if not 0 <= dropout < 1:
        raise ValueError(f"the dropout of attention is {dropout}, but must be in [0, 1)")
    left, right = (max(int(width), -1) for width in window or (-1, -1))
    spec = Attention(
        heads=0,
        kv_heads=0,
        batch_first=True,
        causal=mask_type.is_causal(),
        bottom_right=mask_type.is_bottom_right(),
        window=(left, -1 if mask_type.is_causal() else right),
        scale=float(scale),
        dropout=0.0 if key is None else float(dropout),
        has_sink=softmax != AttnSoftmaxType.VANILLA_SOFTMAX,
        bias_factor=float(scale) if bias_type == AttnBiasType.PRE_SCALE_BIAS else 1.0,
    )
    return AttentionArguments(spec, sequences, mask_type.is_padding(), bias, softmax_offset, key)
