"""te_mlir.compile."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from te_mlir import _native, ir
from te_mlir._libraries import open_cuda_libraries
from te_mlir._text import BYTECODE_MAGIC, decode_text
from te_mlir.runtime import Program


def _read_module(source: Any) -> str:
    """The text, with its locations, of a module or of bytecode."""
    if not isinstance(source, ir.Module | bytes):
        if not hasattr(source, "operation"):
            raise TypeError(f"cannot compile a {type(source).__name__}")
        # Bytecode cannot bring the properties of ops that the other MLIR does not know.
        return str(source.operation.get_asm(enable_debug_info=True, print_generic_op_form=True))
    try:
        module = ir.Module.parse(source, ir.Context()) if isinstance(source, bytes) else source
        # Text would be verified as it is parsed, and errors placed in that text.
        module.operation.verify()
    except ir.MLIRError as error:
        raise _native.CompileError(str(error)) from error
    return str(module.operation.get_asm(enable_debug_info=True))


def _read_source(source: Any) -> tuple[str, str]:
    name = "<source>"
    if type(source).__module__ == "torch.export.exported_program":
        # Only now, since it imports PyTorch.
        from te_mlir._importers.fx._export import import_program

        source = import_program(source)
    if isinstance(source, os.PathLike):
        name, source = os.fsencode(source).decode(errors="replace"), Path(source).read_bytes()
    if isinstance(source, Mapping):
        return json.dumps(dict(source)), "config.json"
    if isinstance(source, bytes) and not source.startswith(BYTECODE_MAGIC):
        source = decode_text(source)
    return source if isinstance(source, str) else _read_module(source), name


def _spell_option(name: str, value: object) -> str:
    if isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, list | tuple):
        value = ",".join(value)
    return f"--{name.replace('_', '-')}={value}"


def compile(source: Any, *, target: str = "sm_90a", **options: object) -> Program:
    """Compiles for a GPU architecture, or with `target="cpu"` for the interpreter.

    `source` is a module of `te_mlir.ir` or of another MLIR's bindings, MLIR as text or bytecode,
    a Hugging Face config as a mapping, a program of `torch.export`, or the `Path` of a file.
    `options` are te-compile's flags with underscores, as in `recipe="delayed", amax_history=16`;
    None leaves one out.
    """
    text, name = _read_source(source)
    words = [_spell_option(key, value) for key, value in options.items() if value is not None]
    if target == "cpu":
        return Program(_native.Interpreter(text, name, words, False))
    open_cuda_libraries("nvrtc")
    artifact, report = _native.compile(text, name, [*words, f"--target={target}"])
    return Program(_native.Artifact(artifact), artifact, json.loads(report))
