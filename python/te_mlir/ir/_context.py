"""Contexts, locations and diagnostics."""

from __future__ import annotations

import enum
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, Self, TypeVar

from te_mlir._native import capi

_T = TypeVar("_T")

# Frames of these files are passed over in looking for the user's source line.
_EXCLUDED_FILES = {__file__}


def register_traceback_file_exclusion(file: str) -> None:
    _EXCLUDED_FILES.add(file)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Scope] = []


_entered = _Entered()


class _Current(Generic[_T]):
    def __get__(self, instance: object, owner: type[_T]) -> _T | None:
        for scope in reversed(_entered.stack):
            if isinstance(scope, owner):
                return scope
            if isinstance(scope, Context):
                break
        return None


class Scope:
    """The default of its kind inside a `with` block, until another context is entered."""

    def __enter__(self) -> Self:
        _entered.stack.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.stack.pop()


class DiagnosticSeverity(enum.IntEnum):
    ERROR = 0
    WARNING = 1
    NOTE = 2
    REMARK = 3


@dataclass(frozen=True)
class DiagnosticInfo:
    severity: DiagnosticSeverity
    location: Location
    message: str
    notes: tuple[DiagnosticInfo, ...]
    # Of a remark, as in the report.
    kind: str | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        place = str(self.location).removeprefix("loc(").removesuffix(")")
        line = f"{self.severity.name.lower()}: {place}: {self.message}"
        return "\n".join([line, *map(str, self.notes)])


class MLIRError(Exception):
    """A failure, with the diagnostics that explain it."""

    def __init__(self, message: str, error_diagnostics: list[DiagnosticInfo]) -> None:
        super().__init__("\n".join([f"{message}:", *map(str, error_diagnostics)]))
        self.message = message
        self.error_diagnostics = error_diagnostics


class Owner:
    """It frees a native object, which a copy would free again."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("IR objects cannot be copied or pickled; print one and parse the text")


class Context(Scope, Owner):
    """Owns types and attributes. It has TE-MLIR's dialects and `func` loaded."""

    current: _Current[Context] = _Current()

    def __init__(self) -> None:
        self._log: list[Any] = []
        self._handle: int = capi.teContextCreate(self._log)
        self._users = 1

    def __del__(self) -> None:
        self._release()

    # The collector finalizes a cycle in any order, but a context must go after its operations.
    def _retain(self) -> None:
        self._users += 1

    def _release(self, destroy: Any = capi.mlirContextDestroy) -> None:
        self._users -= 1
        if not self._users:
            destroy(self._handle)

    def is_registered_operation(self, name: str) -> bool:
        return bool(capi.mlirContextIsRegisteredOperation(self._handle, name))

    def _describe(
        self, severity: int, location: int, message: str, notes: Any, kind: str
    ) -> DiagnosticInfo:
        described = tuple(self._describe(*note) for note in notes)
        place = Location(self, location)
        return DiagnosticInfo(
            DiagnosticSeverity(severity), place, message, described, kind=kind or None
        )

    def _take_diagnostics(self) -> list[DiagnosticInfo]:
        diagnostics = [self._describe(*each) for each in self._log]
        self._log.clear()
        return diagnostics

    def _require(self, result: _T | None, failure: str) -> _T:
        """Raises unless a call of the C API gave a handle or true."""
        diagnostics = self._take_diagnostics()
        if not result:
            raise MLIRError(failure, diagnostics)
        return result


def resolve_context(context: Context | None) -> Context:
    if context:
        return context
    for scope in reversed(_entered.stack):
        return scope if isinstance(scope, Context) else scope.context  # type: ignore[attr-defined]
    raise RuntimeError("this needs a Context: pass context=, or enter `with Context():`")


class Uniqued:
    """Something immutable that its context owns."""

    def __init__(self, context: Context, handle: int) -> None:
        self.context = context
        self._handle = handle

    def _handle_in(self, context: Context) -> int:
        if self.context is not context:
            raise ValueError(f"{self} belongs to another Context")
        return self._handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Uniqued) and other._handle == self._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"


class Location(Uniqued, Scope):
    current: _Current[Location] = _Current()

    @staticmethod
    def unknown(context: Context | None = None) -> Location:
        context = resolve_context(context)
        return Location(context, capi.mlirLocationUnknownGet(context._handle))

    @staticmethod
    def file(filename: str, line: int, col: int, context: Context | None = None) -> Location:
        context = resolve_context(context)
        handle = capi.mlirLocationFileLineColGet(context._handle, filename, line, col)
        return Location(context, handle)

    @staticmethod
    def name(
        name: str, childLoc: Location | None = None, context: Context | None = None
    ) -> Location:
        context = resolve_context(context)
        child = (childLoc or Location.unknown(context))._handle_in(context)
        return Location(context, capi.mlirLocationNameGet(context._handle, name, child))

    def __str__(self) -> str:
        return str(capi.mlirLocationPrint(self._handle))


def _list_callers() -> Iterator[tuple[str, int]]:
    frame = inspect.currentframe()
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def resolve_location(location: Location | None, context: Context | None = None) -> Location:
    """The given location, else the entered one unless it is unknown, else the caller's line."""
    if location:
        return location
    entered = Location.current
    context = resolve_context(context)
    if entered and entered.context is context and entered != Location.unknown(context):
        return entered
    file, line = next(place for place in _list_callers() if place[0] not in _EXCLUDED_FILES)
    return Location.file(file, line, 1, context)
