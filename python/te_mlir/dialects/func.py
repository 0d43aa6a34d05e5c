"""The `func` dialect, whose functions are a program's entry points and their helpers."""

from collections.abc import Mapping, Sequence
from typing import Any

from te_mlir import ir
from te_mlir.dialects import _func_ops_gen
from te_mlir.dialects._func_ops_gen import CallOp, ReturnOp, call, return_
from te_mlir.dialects._ods_common import get_default_loc_context, register_operation
from te_mlir.ir._attributes import AttrBuilder
from te_mlir.ir._context import register_traceback_file_exclusion
from te_mlir.ir._operations import ValueList

__all__ = ["CallOp", "FuncOp", "ReturnOp", "call", "return_"]

register_traceback_file_exclusion(__file__)

_Dictionaries = ir.ArrayAttr | Sequence[ir.DictAttr | Mapping[str, ir.Attribute]]


@register_operation(_func_ops_gen._Dialect, replace=True)
class FuncOp(_func_ops_gen.FuncOp):  # type: ignore[misc]
    def __init__(
        self,
        name: str,
        type: ir.FunctionType | tuple[Sequence[ir.Type], Sequence[ir.Type]],
        *,
        visibility: str | None = None,
        loc: ir.Location | None = None,
        ip: ir.InsertionPoint | None = None,
    ) -> None:
        if isinstance(type, tuple):
            type = ir.FunctionType.get(*type, context=get_default_loc_context(loc))
        super().__init__(name, ir.TypeAttr.get(type), sym_visibility=visibility, loc=loc, ip=ip)

    @property
    def type(self) -> ir.FunctionType:
        return ir.FunctionType(self.function_type.value)

    @property
    def entry_block(self) -> ir.Block:
        if not self.body.blocks:
            raise IndexError("the function has no body; call add_entry_block")
        block: ir.Block = self.body.blocks[0]
        return block

    @property
    def arguments(self) -> ValueList:
        return self.entry_block.arguments

    def add_entry_block(self, arg_locs: Sequence[ir.Location] | None = None) -> ir.Block:
        if self.body.blocks:
            raise IndexError("the function has an entry block already")
        self.body.blocks.append(*self.type.inputs, arg_locs=arg_locs)
        return self.entry_block

    def _set_dictionaries(self, name: str, value: _Dictionaries) -> None:
        self.attributes[name] = AttrBuilder.get("DictArrayAttr")(value, context=self.context)

    @property
    def arg_attrs(self) -> Any:
        return self.attributes.get("arg_attrs")

    @arg_attrs.setter
    def arg_attrs(self, value: _Dictionaries) -> None:
        self._set_dictionaries("arg_attrs", value)

    @property
    def result_attrs(self) -> Any:
        return self.attributes.get("res_attrs")

    @result_attrs.setter
    def result_attrs(self, value: _Dictionaries) -> None:
        self._set_dictionaries("res_attrs", value)
