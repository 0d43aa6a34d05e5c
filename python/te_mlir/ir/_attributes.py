"""The builtin attributes, and the builders by which generated ops make them of Python values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from te_mlir._native import capi
from te_mlir.ir._context import (
    Context,
    Location,
    register_traceback_file_exclusion,
    resolve_context,
    resolve_location,
)
from te_mlir.ir._types import Castable, F32Type, F64Type, IntegerType, Type

register_traceback_file_exclusion(__file__)

_Builder = TypeVar("_Builder", bound=Callable[..., "Attribute"])


class Attribute(Castable):
    @classmethod
    def parse(cls, asm: str, context: Context | None = None) -> Self:
        context = resolve_context(context)
        handle = capi.mlirAttributeParseGet(context._handle, asm)
        parsed = Attribute._wrap(context, context._require(handle, "Unable to parse attribute"))
        return parsed if isinstance(parsed, cls) else cls(parsed)

    @classmethod
    def _create(cls, function: Any, context: Context | None, argument: object) -> Self:
        context = resolve_context(context)
        return cls._wrap(context, function(context._handle, argument))

    @property
    def type(self) -> Type:
        return Type._wrap(self.context, capi.mlirAttributeGetType(self._handle))

    def __str__(self) -> str:
        return str(capi.mlirAttributePrint(self._handle))


def get_named_handles(named: Mapping[str, Attribute], context: Context) -> list[tuple[str, int]]:
    return [(name, Attribute(each)._handle_in(context)) for name, each in named.items()]


class UnitAttr(Attribute):
    _matches = capi.mlirAttributeIsAUnit

    @classmethod
    def get(cls, context: Context | None = None) -> Self:
        return cls.parse("unit", context)


class BoolAttr(Attribute):
    _matches = capi.mlirAttributeIsABool

    @classmethod
    def get(cls, value: bool, context: Context | None = None) -> Self:
        return cls.parse("true" if value else "false", context)

    @property
    def value(self) -> bool:
        return bool(capi.mlirBoolAttrGetValue(self._handle))


class IntegerAttr(Attribute):
    _matches = capi.mlirAttributeIsAInteger

    @staticmethod
    def get(type: Type, value: int) -> Attribute:
        return Attribute.parse(f"{value:d} : {type}", type.context)

    @property
    def value(self) -> int:
        return int(capi.mlirIntegerAttrGetValueInt(self._handle))


class FloatAttr(Attribute):
    _matches = capi.mlirAttributeIsAFloat

    @classmethod
    def get(cls, type: Type, value: float, loc: Location | None = None) -> Self:
        context = type.context
        location = resolve_location(loc, context)._handle_in(context)
        handle = capi.mlirFloatAttrDoubleGetChecked(location, Type(type)._handle, float(value))
        return cls._wrap(context, context._require(handle, "Invalid attribute"))

    @classmethod
    def get_f32(cls, value: float, context: Context | None = None) -> Self:
        return cls.get(F32Type.get(context), value)

    @classmethod
    def get_f64(cls, value: float, context: Context | None = None) -> Self:
        return cls.get(F64Type.get(context), value)

    @property
    def value(self) -> float:
        return float(capi.mlirFloatAttrGetValueDouble(self._handle))


class StringAttr(Attribute):
    _matches = capi.mlirAttributeIsAString

    @classmethod
    def get(cls, value: str, context: Context | None = None) -> Self:
        return cls._create(capi.mlirStringAttrGet, context, value)

    @property
    def value(self) -> str:
        return str(capi.mlirStringAttrGetValue(self._handle))


class FlatSymbolRefAttr(Attribute):
    _matches = capi.mlirAttributeIsAFlatSymbolRef

    @classmethod
    def get(cls, value: str, context: Context | None = None) -> Self:
        return cls._create(capi.mlirFlatSymbolRefAttrGet, context, value)

    @property
    def value(self) -> str:
        return str(capi.mlirFlatSymbolRefAttrGetValue(self._handle))


class TypeAttr(Attribute):
    _matches = capi.mlirAttributeIsAType

    @classmethod
    def get(cls, value: Type, context: Context | None = None) -> Self:
        handle = Type(value)._handle_in(context or value.context)
        return cls._wrap(value.context, capi.mlirTypeAttrGet(handle))

    @property
    def value(self) -> Type:
        return Type._wrap(self.context, capi.mlirTypeAttrGetValue(self._handle))


class _Elements:
    """A sequence by way of `_list`."""

    def _list(self) -> list[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return iter(self._list())

    def __len__(self) -> int:
        return len(self._list())

    def __getitem__(self, index: int) -> Any:
        return self._list()[index]


class ArrayAttr(Attribute, _Elements):
    _matches = capi.mlirAttributeIsAArray

    @classmethod
    def get(cls, attributes: Sequence[Attribute], context: Context | None = None) -> Self:
        context = resolve_context(context)
        handles = [Attribute(each)._handle_in(context) for each in attributes]
        return cls._create(capi.mlirArrayAttrGet, context, handles)

    def _list(self) -> list[Attribute]:
        return [
            Attribute._wrap(self.context, capi.mlirArrayAttrGetElement(self._handle, index))
            for index in range(capi.mlirArrayAttrGetNumElements(self._handle))
        ]


class _DenseArray(_Elements):
    _get: ClassVar[Any]
    _get_element: ClassVar[Any]

    @classmethod
    def get(cls: Any, values: Sequence[float], context: Context | None = None) -> Any:
        return cls._create(cls._get, context, list(values))

    def _list(self: Any) -> list[Any]:
        count = capi.mlirDenseArrayGetNumElements(self._handle)
        return [self._get_element(self._handle, index) for index in range(count)]


class DenseI32ArrayAttr(Attribute, _DenseArray):
    _matches = capi.mlirAttributeIsADenseI32Array
    _get, _get_element = capi.mlirDenseI32ArrayGet, capi.mlirDenseI32ArrayGetElement


class DenseI64ArrayAttr(Attribute, _DenseArray):
    _matches = capi.mlirAttributeIsADenseI64Array
    _get, _get_element = capi.mlirDenseI64ArrayGet, capi.mlirDenseI64ArrayGetElement


class DenseF32ArrayAttr(Attribute, _DenseArray):
    _matches = capi.mlirAttributeIsADenseF32Array
    _get, _get_element = capi.mlirDenseF32ArrayGet, capi.mlirDenseF32ArrayGetElement


class DictAttr(Attribute):
    _matches = capi.mlirAttributeIsADictionary

    @classmethod
    def get(
        cls, value: Mapping[str, Attribute] | None = None, context: Context | None = None
    ) -> Self:
        context = resolve_context(context)
        named = get_named_handles(value or {}, context)
        return cls._create(capi.mlirDictionaryAttrGet, context, named)

    def _handles(self) -> dict[str, int]:
        indices = range(len(self))
        return dict(capi.mlirDictionaryAttrGetElement(self._handle, index) for index in indices)

    def __len__(self) -> int:
        return int(capi.mlirDictionaryAttrGetNumElements(self._handle))

    def __contains__(self, name: str) -> bool:
        return name in self._handles()

    def __getitem__(self, name: str) -> Attribute:
        return Attribute._wrap(self.context, self._handles()[name])


class AttrBuilder:
    """Builders by the name of an attribute constraint in ODS."""

    _builders: ClassVar[dict[str, Callable[..., Attribute]]] = {
        "DenseF32ArrayAttr": DenseF32ArrayAttr.get,
        "DenseI32ArrayAttr": DenseI32ArrayAttr.get,
        "DenseI64ArrayAttr": DenseI64ArrayAttr.get,
        "F32Attr": FloatAttr.get_f32,
        "F64Attr": FloatAttr.get_f64,
        "FlatSymbolRefAttr": FlatSymbolRefAttr.get,
        "I64Attr": lambda x, context: IntegerAttr.get(IntegerType.get_signless(64, context), x),
        "StrAttr": StringAttr.get,
        "SymbolNameAttr": StringAttr.get,
        "DictArrayAttr": lambda x, context: ArrayAttr.get(
            [each if isinstance(each, Attribute) else DictAttr.get(each, context) for each in x],
            context,
        ),
    }

    @classmethod
    def contains(cls, kind: str) -> bool:
        return kind in cls._builders

    @classmethod
    def get(cls, kind: str) -> Callable[..., Attribute]:
        return cls._builders[kind]


def register_attribute_builder(kind: str, replace: bool = False) -> Callable[[_Builder], _Builder]:
    def register(builder: _Builder) -> _Builder:
        if AttrBuilder.contains(kind) and not replace:
            raise RuntimeError(f"an attribute builder for '{kind}' is registered already")
        AttrBuilder._builders[kind] = builder
        return builder

    return register
