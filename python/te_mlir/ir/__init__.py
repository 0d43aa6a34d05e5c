"""MLIR's IR, with the names and habits of upstream's `mlir.ir`."""

from te_mlir.ir._attributes import (
    ArrayAttr,
    AttrBuilder,
    Attribute,
    BoolAttr,
    DenseF32ArrayAttr,
    DenseI32ArrayAttr,
    DenseI64ArrayAttr,
    DictAttr,
    FlatSymbolRefAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    TypeAttr,
    UnitAttr,
    register_attribute_builder,
)
from te_mlir.ir._context import (
    Context,
    DiagnosticInfo,
    DiagnosticSeverity,
    Location,
    MLIRError,
)
from te_mlir.ir._operations import (
    Block,
    BlockArgument,
    InsertionPoint,
    Module,
    Operation,
    OpResult,
    OpView,
    Region,
    Value,
    ValueList,
)
from te_mlir.ir._types import (
    BF16Type,
    F16Type,
    F32Type,
    F64Type,
    Float4E2M1FNType,
    Float8E4M3FNType,
    Float8E5M2Type,
    Float8E8M0FNUType,
    FloatType,
    FunctionType,
    IntegerType,
    RankedTensorType,
    ShapedType,
    Type,
)

BlockArgumentList = ValueList
OpOperandList = ValueList
OpResultList = ValueList


class Dialect:
    """The base of the dialect classes that are generated from ODS."""

    DIALECT_NAMESPACE: str


__all__ = [
    "ArrayAttr",
    "AttrBuilder",
    "Attribute",
    "BF16Type",
    "Block",
    "BlockArgument",
    "BlockArgumentList",
    "BoolAttr",
    "Context",
    "DenseF32ArrayAttr",
    "DenseI32ArrayAttr",
    "DenseI64ArrayAttr",
    "DiagnosticInfo",
    "DiagnosticSeverity",
    "Dialect",
    "DictAttr",
    "F16Type",
    "F32Type",
    "F64Type",
    "FlatSymbolRefAttr",
    "Float4E2M1FNType",
    "Float8E4M3FNType",
    "Float8E5M2Type",
    "Float8E8M0FNUType",
    "FloatAttr",
    "FloatType",
    "FunctionType",
    "InsertionPoint",
    "IntegerAttr",
    "IntegerType",
    "Location",
    "MLIRError",
    "Module",
    "OpOperandList",
    "OpResult",
    "OpResultList",
    "OpView",
    "Operation",
    "RankedTensorType",
    "Region",
    "ShapedType",
    "StringAttr",
    "Type",
    "TypeAttr",
    "UnitAttr",
    "Value",
    "register_attribute_builder",
]
