"""The builtin types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from te_mlir._native import capi
from te_mlir.ir._context import (
    Context,
    Location,
    Uniqued,
    register_traceback_file_exclusion,
    resolve_context,
    resolve_location,
)

register_traceback_file_exclusion(__file__)


class Castable(Uniqued):
    """A type or attribute. Each comes as its most specific class, and `Class(value)` checks it."""

    def __init__(self, value: Self | Any) -> None:
        if not self.isinstance(value):
            raise ValueError(f"cannot cast {value} to {type(self).__name__}")
        super().__init__(value.context, value._handle)

    @classmethod
    def isinstance(cls, other: object) -> bool:
        return isinstance(other, cls)

    @classmethod
    def _matches(cls, handle: int) -> bool:
        raise NotImplementedError

    @classmethod
    def _wrap(cls, context: Context, handle: int) -> Self:
        for subclass in cls.__subclasses__():
            if subclass._matches(handle):
                return subclass._wrap(context, handle)
        wrapped = cls.__new__(cls)
        Uniqued.__init__(wrapped, context, handle)
        return wrapped

    def maybe_downcast(self) -> Self:
        return self._wrap(self.context, self._handle)


class Type(Castable):
    @classmethod
    def parse(cls, asm: str, context: Context | None = None) -> Self:
        context = resolve_context(context)
        handle = capi.mlirTypeParseGet(context._handle, asm)
        parsed = Type._wrap(context, context._require(handle, "Unable to parse type"))
        return parsed if isinstance(parsed, cls) else cls(parsed)

    def __str__(self) -> str:
        return str(capi.mlirTypePrint(self._handle))


class FloatType(Type):
    _matches = capi.mlirTypeIsAFloat
    _spelling: ClassVar[str]

    @classmethod
    def get(cls, context: Context | None = None) -> Self:
        return cls.parse(cls._spelling, context)

    @property
    def width(self) -> int:
        return int(capi.mlirFloatTypeGetWidth(self._handle))

    def __init_subclass__(cls, spelling: str) -> None:
        cls._spelling = spelling
        cls._matches = lambda handle: capi.mlirTypePrint(handle) == spelling


class BF16Type(FloatType, spelling="bf16"): ...


class F16Type(FloatType, spelling="f16"): ...


class F32Type(FloatType, spelling="f32"): ...


class F64Type(FloatType, spelling="f64"): ...


class Float8E4M3FNType(FloatType, spelling="f8E4M3FN"): ...


class Float8E5M2Type(FloatType, spelling="f8E5M2"): ...


class Float8E8M0FNUType(FloatType, spelling="f8E8M0FNU"): ...


class Float4E2M1FNType(FloatType, spelling="f4E2M1FN"): ...


class IntegerType(Type):
    _matches = capi.mlirTypeIsAInteger

    @classmethod
    def get_signless(cls, width: int, context: Context | None = None) -> Self:
        return cls.parse(f"i{width}", context)

    @property
    def width(self) -> int:
        return int(capi.mlirIntegerTypeGetWidth(self._handle))


class ShapedType(Type):
    # No other shaped type has a use in these dialects.
    _matches = capi.mlirTypeIsARankedTensor

    @staticmethod
    def get_dynamic_size() -> int:
        return int(capi.mlirShapedTypeGetDynamicSize())

    @property
    def element_type(self) -> Type:
        return Type._wrap(self.context, capi.mlirShapedTypeGetElementType(self._handle))

    @property
    def rank(self) -> int:
        return int(capi.mlirShapedTypeGetRank(self._handle))

    @property
    def shape(self) -> list[int]:
        return [capi.mlirShapedTypeGetDimSize(self._handle, axis) for axis in range(self.rank)]

    @property
    def has_static_shape(self) -> bool:
        return self.get_dynamic_size() not in self.shape

    def get_dim_size(self, dim: int) -> int:
        return self.shape[dim]

    def is_dynamic_dim(self, dim: int) -> bool:
        return self.shape[dim] == self.get_dynamic_size()


class RankedTensorType(ShapedType):
    _matches = capi.mlirTypeIsARankedTensor

    @classmethod
    def get(
        cls,
        shape: Sequence[int],
        element_type: Type,
        encoding: Castable | None = None,
        loc: Location | None = None,
    ) -> Self:
        context = element_type.context
        handle = capi.mlirRankedTensorTypeGetChecked(
            resolve_location(loc, context)._handle_in(context),
            list(shape),
            Type(element_type)._handle,
            [None if encoding is None else _attribute_class()(encoding)._handle_in(context)],
        )
        return cls._wrap(context, context._require(handle, "Invalid type"))

    @property
    def encoding(self) -> Any:
        handle = capi.mlirRankedTensorTypeGetEncoding(self._handle)
        return handle and _attribute_class()._wrap(self.context, handle)


def _attribute_class() -> type[Castable]:
    from te_mlir.ir._attributes import Attribute  # It imports this module.

    return Attribute


def get_type_handles(types: Sequence[Type], context: Context) -> list[int]:
    return [Type(each)._handle_in(context) for each in types]


class FunctionType(Type):
    _matches = capi.mlirTypeIsAFunction

    @classmethod
    def get(
        cls, inputs: Sequence[Type], results: Sequence[Type], context: Context | None = None
    ) -> Self:
        context = resolve_context(context)
        handles = (get_type_handles(types, context) for types in (inputs, results))
        return cls._wrap(context, capi.mlirFunctionTypeGet(context._handle, *handles))

    def _list(self, count: Any, get: Any) -> list[Type]:
        indices = range(count(self._handle))
        return [Type._wrap(self.context, get(self._handle, index)) for index in indices]

    @property
    def inputs(self) -> list[Type]:
        return self._list(capi.mlirFunctionTypeGetNumInputs, capi.mlirFunctionTypeGetInput)

    @property
    def results(self) -> list[Type]:
        return self._list(capi.mlirFunctionTypeGetNumResults, capi.mlirFunctionTypeGetResult)
