"""Modules, operations, regions, blocks and values."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import IO, Any, ClassVar, Generic, TypeVar

from te_mlir._native import capi
from te_mlir._text import BYTECODE_MAGIC, decode_text
from te_mlir.ir._attributes import Attribute, DenseI32ArrayAttr, TypeAttr, get_named_handles
from te_mlir.ir._context import (
    Context,
    Location,
    Owner,
    Scope,
    _Current,
    register_traceback_file_exclusion,
    resolve_context,
    resolve_location,
)
from te_mlir.ir._types import Type, get_type_handles

register_traceback_file_exclusion(__file__)

_T = TypeVar("_T")

# The subclass of OpView for each operation's name.
OP_VIEWS: dict[str, type[OpView]] = {}


class _Tree(Owner):
    """Owns a top-level operation and all that is nested in it."""

    def __init__(self, context: Context, root: int) -> None:
        context._retain()
        self.context, self.root = context, root
        # Passes erase operations, so each run outdates the handles that were taken before it.
        self.epoch = 0

    def __del__(self, destroy: Any = capi.mlirOperationDestroy) -> None:
        destroy(self.root)
        self.context._release()


class _Part:
    def __init__(self, tree: _Tree, handle: int) -> None:
        self._tree, self._address, self._epoch = tree, handle, tree.epoch

    @property
    def _handle(self) -> int:
        if self._epoch != self._tree.epoch and self._address != self._tree.root:
            raise RuntimeError("a pass has run since this was taken; get it from its module again")
        return self._address

    def _handle_in(self, tree: _Tree) -> int:
        if tree is not self._tree:
            raise ValueError("a value can be used only in the module that defines it")
        return self._handle

    def _list(self, count: Any, get: Any) -> list[Any]:
        return [get(self._handle, index) for index in range(count(self._handle))]

    def _chain(self, first: Any, following: Any) -> Iterator[int]:
        handle = first(self._handle)
        while handle:
            yield handle
            handle = following(handle)

    @property
    def context(self) -> Context:
        return self._tree.context

    def __eq__(self, other: object) -> bool:
        other = other.operation if isinstance(other, OpView) else other
        return type(other) is type(self) and other._address == self._address

    def __hash__(self) -> int:
        return hash(self._address)


class Value(_Part, Generic[_T]):
    @staticmethod
    def _wrap(tree: _Tree, handle: int) -> Value[Any]:
        return (OpResult if capi.mlirValueIsAOpResult(handle) else BlockArgument)(tree, handle)

    @property
    def type(self) -> Any:
        return Type._wrap(self.context, capi.mlirValueGetType(self._handle))

    def replace_all_uses_with(self, other: Value[Any]) -> None:
        capi.mlirValueReplaceAllUsesOfWith(self._handle, get_value(other)._handle_in(self._tree))

    def __str__(self) -> str:
        return f"Value({capi.mlirValuePrint(self._handle)})"


class OpResult(Value[_T]):
    @property
    def owner(self) -> OpView:
        return Operation(self._tree, capi.mlirOpResultGetOwner(self._handle)).opview

    @property
    def result_number(self) -> int:
        return int(capi.mlirOpResultGetResultNumber(self._handle))


class BlockArgument(Value[_T]):
    @property
    def owner(self) -> Block:
        return Block(self._tree, capi.mlirBlockArgumentGetOwner(self._handle))

    @property
    def arg_number(self) -> int:
        return int(capi.mlirBlockArgumentGetArgNumber(self._handle))


class ValueList(list[Value[Any]]):
    @property
    def types(self) -> list[Any]:
        return [value.type for value in self]


def get_value(source: object) -> Value[Any]:
    """A value, or the only result of an operation."""
    if isinstance(source, _OperationBase):
        return source.result
    if not isinstance(source, Value):
        raise TypeError(f"expected a Value or an operation, not {type(source).__name__}")
    return source


class OpAttributeMap(MutableMapping[str, Attribute]):
    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def _handles(self) -> dict[str, int]:
        count, get = capi.mlirOperationGetNumAttributes, capi.mlirOperationGetAttribute
        return dict(self._operation._list(count, get))

    def __getitem__(self, name: str) -> Attribute:
        return Attribute._wrap(self._operation.context, self._handles()[name])

    def __setitem__(self, name: str, value: Attribute) -> None:
        handle = Attribute(value)._handle_in(self._operation.context)
        capi.mlirOperationSetAttributeByName(self._operation._handle, name, handle)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        capi.mlirOperationRemoveAttributeByName(self._operation._handle, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._handles())

    def __len__(self) -> int:
        return len(self._handles())


class _OperationBase:
    @property
    def operation(self) -> Operation:
        raise NotImplementedError

    def _values(self, count: Any, get: Any) -> ValueList:
        own = self.operation
        return ValueList(Value._wrap(own._tree, handle) for handle in own._list(count, get))

    @property
    def name(self) -> Any:
        return capi.mlirIdentifierStr(capi.mlirOperationGetName(self.operation._handle))

    @property
    def location(self) -> Location:
        own = self.operation
        return Location(own.context, capi.mlirOperationGetLocation(own._handle))

    @property
    def operands(self) -> ValueList:
        return self._values(capi.mlirOperationGetNumOperands, capi.mlirOperationGetOperand)

    @property
    def results(self) -> ValueList:
        return self._values(capi.mlirOperationGetNumResults, capi.mlirOperationGetResult)

    @property
    def result(self) -> Value[Any]:
        results = self.results
        if len(results) != 1:
            raise ValueError(f"{self.name} has {len(results)} results, not one")
        return results[0]

    @property
    def attributes(self) -> OpAttributeMap:
        return OpAttributeMap(self.operation)

    @property
    def regions(self) -> list[Region]:
        own = self.operation
        handles = own._list(capi.mlirOperationGetNumRegions, capi.mlirOperationGetRegion)
        return [Region(own._tree, handle) for handle in handles]

    def verify(self) -> bool:
        """Raises MLIRError if the operation is not valid."""
        own = self.operation
        return bool(own.context._require(capi.mlirOperationVerify(own._handle), "Invalid IR"))

    def get_asm(
        self, *, enable_debug_info: bool = False, print_generic_op_form: bool = False
    ) -> str:
        handle = self.operation._handle
        return str(capi.mlirOperationPrint(handle, enable_debug_info, print_generic_op_form))

    def print(self, *, file: IO[str] | None = None, **flags: bool) -> None:
        (file or sys.stdout).write(self.get_asm(**flags))

    def write_bytecode(self, file: IO[bytes]) -> None:
        file.write(capi.mlirOperationWriteBytecode(self.operation._handle))

    def __str__(self) -> str:
        return self.get_asm()


class Operation(_Part, _OperationBase):
    @staticmethod
    def create(
        name: str,
        results: Sequence[Type] | None = None,
        operands: Sequence[object] | None = None,
        attributes: Mapping[str, Attribute | Type] | None = None,
        regions: int = 0,
        loc: Location | None = None,
        ip: InsertionPoint | None = None,
        *,
        infer_type: bool = False,
    ) -> OpView:
        """Inserts a new operation at `ip`, or at the entered insertion point."""
        ip = ip or InsertionPoint.current
        if not ip:
            raise RuntimeError(f"{name} needs a place: pass ip=, or enter an InsertionPoint")
        tree, context = ip.block._tree, ip.context
        if not context.is_registered_operation(name):
            raise ValueError(f"there is no operation '{name}'")
        named = {
            key: TypeAttr.get(value) if isinstance(value, Type) else value
            for key, value in (attributes or {}).items()
        }
        block, before = ip.block._handle, ip.ref_operation and ip.ref_operation._handle
        handle = capi.mlirOperationCreate(
            name,
            resolve_location(loc, context)._handle_in(context),
            get_type_handles(results or (), context),
            [get_value(operand)._handle_in(tree) for operand in operands or ()],
            get_named_handles(named, context),
            regions,
            infer_type,
        )
        context._require(handle, f"Unable to create {name}")
        if before:
            capi.mlirBlockInsertOwnedOperationBefore(block, before, handle)
        else:
            capi.mlirBlockAppendOwnedOperation(block, handle)
        return Operation(tree, handle).opview

    @property
    def operation(self) -> Operation:
        return self

    @property
    def opview(self) -> OpView:
        view = object.__new__(OP_VIEWS.get(self.name, OpView))
        view._operation = self
        return view


class OpView(_OperationBase):
    """The base of the op classes that are generated from ODS."""

    OPERATION_NAME: ClassVar[str]
    _ODS_OPERAND_SEGMENTS: ClassVar[list[int] | None] = None
    _ODS_RESULT_SEGMENTS: ClassVar[list[int] | None] = None
    _operation: Operation

    def __init__(
        self,
        name: str,
        region_spec: tuple[int, bool],
        operand_segments: list[int] | None,
        result_segments: list[int] | None,
        *,
        attributes: dict[str, Attribute | Type],
        results: Sequence[Type] | None,
        operands: Sequence[Any],
        successors: None,
        regions: int | None,
        loc: Location | None,
        ip: InsertionPoint | None,
    ) -> None:
        for key, segments, given in (
            ("operandSegmentSizes", operand_segments, operands),
            ("resultSegmentSizes", result_segments, results or ()),
        ):
            if segments:
                sizes = [len(_as_group(each)) for each in given]
                attributes[key] = DenseI32ArrayAttr.get(sizes, loc.context if loc else None)
        self._operation = Operation.create(
            name,
            [each for group in results or () for each in _as_group(group)],
            [each for group in operands for each in _as_group(group)],
            attributes,
            regions or region_spec[0],
            loc,
            ip,
            infer_type=results is None,
        ).operation

    @property
    def operation(self) -> Operation:
        return self._operation

    @property
    def context(self) -> Context:
        return self._operation.context

    def __eq__(self, other: object) -> bool:
        return self._operation == other

    def __hash__(self) -> int:
        return hash(self._operation)


def _as_group(segment: Any) -> Sequence[Any]:
    return () if segment is None else segment if isinstance(segment, list | tuple) else (segment,)


class BlockList(list["Block"]):
    def __init__(self, region: Region) -> None:
        handles = region._chain(capi.mlirRegionGetFirstBlock, capi.mlirBlockGetNextInRegion)
        super().__init__(Block(region._tree, handle) for handle in handles)
        self._region = region

    def append(self, *types: Type, arg_locs: Sequence[Location] | None = None) -> Block:  # type: ignore[override]
        """Adds a block with arguments of these types."""
        block = Block(self._region._tree, capi.appendBlock(self._region._handle))
        for index, type_ in enumerate(types):
            block.add_argument(type_, arg_locs[index] if arg_locs else None)
        super().append(block)
        return block


class Region(_Part):
    @property
    def blocks(self) -> BlockList:
        return BlockList(self)

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)


class Block(_Part):
    @property
    def owner(self) -> OpView:
        return Operation(self._tree, capi.mlirBlockGetParentOperation(self._handle)).opview

    @property
    def arguments(self) -> ValueList:
        handles = self._list(capi.mlirBlockGetNumArguments, capi.mlirBlockGetArgument)
        return ValueList(BlockArgument(self._tree, handle) for handle in handles)

    @property
    def operations(self) -> list[OpView]:
        handles = self._chain(capi.mlirBlockGetFirstOperation, capi.mlirOperationGetNextInBlock)
        return [Operation(self._tree, handle).opview for handle in handles]

    def add_argument(self, type: Type, loc: Location | None = None) -> BlockArgument[Any]:
        location = resolve_location(loc, self.context)._handle_in(self.context)
        handle = Type(type)._handle_in(self.context)
        return BlockArgument(self._tree, capi.mlirBlockAddArgument(self._handle, handle, location))

    def __iter__(self) -> Iterator[OpView]:
        return iter(self.operations)


class InsertionPoint(Scope):
    """The end of a block, or the place before an operation."""

    current: _Current[InsertionPoint] = _Current()

    def __init__(self, place: Block | Operation | OpView) -> None:
        self.ref_operation = None if isinstance(place, Block) else place.operation
        if isinstance(place, Block):
            self.block = place
        elif handle := capi.mlirOperationGetBlock(place.operation._handle):
            self.block = Block(place.operation._tree, handle)
        else:
            raise ValueError("a top-level operation is in no block")

    @staticmethod
    def at_block_begin(block: Block) -> InsertionPoint:
        return InsertionPoint(next(iter(block), block))

    @staticmethod
    def at_block_terminator(block: Block) -> InsertionPoint:
        if not (handle := capi.mlirBlockGetTerminator(block._handle)):
            raise ValueError("the block has no terminator")
        return InsertionPoint(Operation(block._tree, handle))

    @property
    def context(self) -> Context:
        return self.block.context


class Module:
    context: Context
    operation: Operation

    def __init__(self, context: Context, handle: int) -> None:
        root = capi.mlirModuleGetOperation(handle)
        self.context = context
        self.operation = Operation(_Tree(context, root), root)

    @staticmethod
    def create(loc: Location | None = None) -> Module:
        loc = resolve_location(loc)
        return Module(loc.context, capi.mlirModuleCreateEmpty(loc._handle))

    @staticmethod
    def parse(asm: str | bytes, context: Context | None = None) -> Module:
        """From text or bytecode."""
        context = resolve_context(context)
        if isinstance(asm, str):
            asm = asm.removeprefix("\N{BYTE ORDER MARK}")
        elif not asm.startswith(BYTECODE_MAGIC):
            asm = decode_text(asm)
        handle = capi.mlirModuleCreateParse(context._handle, asm)
        return Module(context, context._require(handle, "Unable to parse module"))

    @property
    def body(self) -> Block:
        return self.operation.regions[0].blocks[0]

    def __str__(self) -> str:
        return str(self.operation)
