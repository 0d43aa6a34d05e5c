"""Runs passes by their names in te-opt, as upstream's `mlir.passmanager` does."""

from __future__ import annotations

from typing import Any

from te_mlir import ir
from te_mlir._native import capi
from te_mlir.ir._context import Owner, resolve_context

__all__ = ["PassManager"]


class PassManager(Owner):
    def __init__(self, anchor_op: str = "any", context: ir.Context | None = None) -> None:
        self._handle = None
        self.context = resolve_context(context)
        self.context._retain()
        self._handle = capi.mlirPassManagerCreateOnOperation(self.context._handle, anchor_op)

    def __del__(self, destroy: Any = capi.mlirPassManagerDestroy) -> None:
        if self._handle:
            destroy(self._handle)
            self.context._release()

    @staticmethod
    def parse(pipeline: str, context: ir.Context | None = None) -> PassManager:
        """From text such as "builtin.module(te-lower-dense,te-autodiff)"."""
        manager = PassManager(context=context)
        capi.mlirParsePassPipeline(manager._handle, pipeline)
        return manager

    def add(self, pipeline: str) -> None:
        capi.mlirOpPassManagerAddPipeline(self._handle, pipeline)

    def enable_verifier(self, enable: bool) -> None:
        capi.mlirPassManagerEnableVerifier(self._handle, enable)

    def run(self, operation: ir.Operation | ir.OpView) -> list[ir.DiagnosticInfo]:
        """Returns the passes' remarks. All that was taken from the module before is outdated."""
        target = operation.operation
        if target.context is not self.context:
            raise ValueError("the operation belongs to another Context")
        # Passes assume valid input.
        target.verify()
        succeeded = capi.mlirPassManagerRunOnOp(self._handle, target._handle)
        target._tree.epoch += 1
        diagnostics = self.context._take_diagnostics()
        if not succeeded:
            raise ir.MLIRError("Failure while executing pass pipeline", diagnostics)
        return diagnostics

    def __str__(self) -> str:
        return str(capi.mlirPrintPassPipeline(self._handle))
