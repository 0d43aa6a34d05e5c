"""The `te` dialect: its ops and enumerations, generated from ODS, and its types and attributes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from te_mlir import ir
from te_mlir._native import capi
from te_mlir.dialects import _te_enum_gen, _te_ops_gen
from te_mlir.dialects._ods_common import list_generated_names
from te_mlir.dialects._te_attention import with_optional_regions
from te_mlir.dialects._te_enum_gen import *  # noqa: F403
from te_mlir.dialects._te_ops_gen import *  # noqa: F403
from te_mlir.ir._context import register_traceback_file_exclusion

__all__ = [
    "AttentionAttr",
    "Dim",
    "DimsAttr",
    "QuantizedType",
    "RecipeAttr",
    "get_shape",
    "port",
    "tensor_type",
]
__all__ += list_generated_names(_te_enum_gen, _te_ops_gen)

register_traceback_file_exclusion(__file__)

if TYPE_CHECKING:
    # The generated names.
    def __getattr__(name: str) -> Any: ...


attention = with_optional_regions(_te_ops_gen.attention)
attention_grad = with_optional_regions(_te_ops_gen.attention_grad)
for _view in (_te_ops_gen.AttentionOp, _te_ops_gen.AttentionGradOp):
    _view.__init__ = with_optional_regions(_view.__init__)

# A fixed size, or the name and bound of one that is given at run time.
Dim = int | tuple[str, int]


def _spell(settings: Mapping[str, object]) -> list[str]:
    def spell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.17e}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return [f"{name} = {spell(value)}" for name, value in settings.items() if value is not None]


class DimsAttr(ir.Attribute):
    """The names and bounds of a tensor's run-time sizes."""

    _matches = capi.teAttributeIsADims

    @classmethod
    def get(cls, dims: Sequence[tuple[str, int]], context: ir.Context | None = None) -> Self:
        listed = ", ".join(f"{name}: {bound}" for name, bound in dims)
        return cls.parse(f"#te.dims<{listed}>", context)

    @property
    def dims(self) -> list[tuple[str, int]]:
        own = self._handle
        return [
            (capi.teDimsAttrGetName(own, index), capi.teDimsAttrGetBound(own, index))
            for index in range(capi.teDimsAttrGetNumDims(own))
        ]


class RecipeAttr(ir.Attribute):
    _matches = capi.teAttributeIsARecipe

    @classmethod
    def get(cls, kind: object, context: ir.Context | None = None, **settings: object) -> Self:
        """As in `RecipeAttr.get("delayed", history=16)`."""
        return cls.parse(f"#te.recipe<{', '.join([str(kind), *_spell(settings)])}>", context)

    @property
    def kind(self) -> str:
        return str(capi.teRecipeAttrGetKind(self._handle))


class AttentionAttr(ir.Attribute):
    _matches = capi.teAttributeIsAAttention

    @classmethod
    def get(
        cls, heads: int, kv_heads: int, context: ir.Context | None = None, **settings: object
    ) -> Self:
        """As in `AttentionAttr.get(8, 2, causal=True)`."""
        listed = ", ".join(_spell({"heads": heads, "kv_heads": kv_heads, **settings}))
        return cls.parse(f"#te.attention<{listed}>", context)


class QuantizedType(ir.Type):
    _matches = capi.teTypeIsAQuantized

    @classmethod
    def get(
        cls,
        codes: ir.RankedTensorType,
        direction: object,
        block: tuple[int, int] | None = None,
        scale_type: ir.Type | None = None,
    ) -> Self:
        if scale_type and not block:
            raise ValueError("scale_type needs a block")
        scales = f", {block[0]}x{block[1]}x{scale_type or 'f32'}" if block else ""
        return cls.parse(f"!te.quantized<{codes}, {direction!s}{scales}>", codes.context)

    @property
    def codes(self) -> ir.RankedTensorType:
        return ir.RankedTensorType._wrap(self.context, capi.teQuantizedTypeGetCodes(self._handle))

    @property
    def direction(self) -> str:
        return str(capi.teQuantizedTypeGetDirection(self._handle))

    @property
    def block(self) -> tuple[int, ...]:
        """Empty for a tensor with one scale."""
        axes = range(capi.teQuantizedTypeGetBlockRank(self._handle))
        return tuple(capi.teQuantizedTypeGetBlockSize(self._handle, axis) for axis in axes)

    @property
    def scale_type(self) -> ir.Type:
        return ir.Type._wrap(self.context, capi.teQuantizedTypeGetScaleType(self._handle))


def tensor_type(shape: Sequence[Dim], element_type: ir.Type) -> ir.RankedTensorType:
    """As in `tensor_type([("tokens", 2048), 768], BF16Type.get())`."""
    named = [dim for dim in shape if isinstance(dim, tuple)]
    sizes = [ir.ShapedType.get_dynamic_size() if isinstance(dim, tuple) else dim for dim in shape]
    encoding = DimsAttr.get(named, element_type.context) if named else None
    return ir.RankedTensorType.get(sizes, element_type, encoding)


def get_shape(type: ir.RankedTensorType) -> list[Dim]:
    """The inverse of `tensor_type`."""
    named = iter(type.encoding.dims if isinstance(type.encoding, DimsAttr) else ())
    return [next(named) if type.is_dynamic_dim(axis) else n for axis, n in enumerate(type.shape)]


def port(
    name: str, role: Any = None, *, frozen: bool = False, fp8_result: str | None = None
) -> ir.DictAttr:
    """The attributes of an entry point's argument or result. A frozen one gets no gradient."""
    attributes: dict[str, ir.Attribute] = {"te.name": ir.StringAttr.get(name)}
    if role is not None:
        attributes["te.role"] = ir.Attribute.parse(f"#te.role<{role!s}>")
    if frozen:
        attributes["te.frozen"] = ir.UnitAttr.get()
    if fp8_result is not None:
        attributes["te.fp8_result"] = ir.StringAttr.get(fp8_result)
    return ir.DictAttr.get(attributes)
