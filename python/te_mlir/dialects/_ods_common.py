"""What the output of `mlir-tblgen -gen-python-op-bindings` imports."""

from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

from te_mlir import ir
from te_mlir.ir._attributes import AttrBuilder
from te_mlir.ir._context import register_traceback_file_exclusion, resolve_context
from te_mlir.ir._operations import OP_VIEWS, ValueList

_View = TypeVar("_View", bound=type[ir.OpView])


def register_operation(dialect: object, replace: bool = False) -> Callable[[_View], _View]:
    def register(view: _View) -> _View:
        if view.OPERATION_NAME in OP_VIEWS and not replace:
            raise RuntimeError(f"{view.OPERATION_NAME} is registered already")
        OP_VIEWS[view.OPERATION_NAME] = view
        return view

    return register


_cext = SimpleNamespace(
    ir=SimpleNamespace(
        **{name: getattr(ir, name) for name in ir.__all__},
        AttrBuilder=AttrBuilder,
        Dialect=object,
        OpOperandList=ValueList,
        OpResultList=ValueList,
        RegionSequence=list,
    ),
    globals=SimpleNamespace(register_traceback_file_exclusion=register_traceback_file_exclusion),
    register_dialect=lambda dialect: dialect,
    register_operation=register_operation,
)


def list_generated_names(*modules: ModuleType) -> list[str]:
    """The public classes and functions that these modules define."""
    return [
        name
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def get_default_loc_context(location: ir.Location | None = None) -> ir.Context:
    return location.context if location else resolve_context(None)


def get_op_results_or_values(source: Any) -> list[Any]:
    return list(source.results if isinstance(source, ir.OpView | ir.Operation) else source)


def segmented_accessor(elements: Sequence[Any], sizes: Sequence[int], index: int) -> Sequence[Any]:
    start = sum(list(sizes)[:index])
    return elements[start : start + sizes[index]]


def equally_sized_accessor(
    elements: Sequence[Any], simple: int, variadic: int, simple_before: int, variadic_before: int
) -> tuple[int, int]:
    """The start and length of one of several variadic groups that are equally long."""
    length = (len(elements) - simple) // variadic
    return simple_before + variadic_before * length, length
