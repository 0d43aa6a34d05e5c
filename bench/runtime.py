"""libte_runtime through ctypes. The structures mirror te/runtime.h."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

LOAD_ALONE = 1
RUN_RECORD, RUN_SKIP_TRANSFERS = 1, 2

# PyTorch's names for the values of te_data_type.
DTYPES = (
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int32",
    "int64",
    "float8_e8m0fnu",
)


class Role(IntEnum):
    INPUT = 0
    PARAMETER = 1
    OUTPUT = 2
    OUTPUT_GRADIENT = 3
    GRADIENT = 4
    STATE = 5
    PREPARED_WEIGHT = 6


class _ArtifactInfo(ctypes.Structure):
    _fields_ = (
        ("target", c_char_p),
        ("ir", c_char_p),
        ("num_dimensions", c_size_t),
        ("num_tensors", c_size_t),
        ("num_entries", c_size_t),
        ("saved_bytes", c_size_t),
        ("workspace_bytes", c_size_t),
    )


class _DimensionInfo(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("bound", c_int64))


class _TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("role", c_int),
        ("type", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("dimensions", POINTER(c_int64)),
        ("row_pitch", c_int64),
        ("bytes", c_size_t),
        ("initial_value", c_float),
    )


class _EntryInfo(ctypes.Structure):
    _fields_ = (("name", c_char_p),)  # the rest is not needed here


_BeforeCommand = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)


class _RunArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("stream", c_void_p),
        ("tensors", POINTER(c_void_p)),
        ("num_tensors", c_size_t),
        ("sizes", POINTER(c_int64)),
        ("num_sizes", c_size_t),
        ("saved", c_void_p),
        ("saved_bytes", c_size_t),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("flags", c_uint32),
        ("before_command", _BeforeCommand),
        ("user_data", c_void_p),
    )


@functools.cache
def _open_library(prefix: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(prefix / "lib" / "libte_runtime.so"))

    def declare(name: str, result: type | None, *arguments: type) -> None:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments

    declare("te_status_message", c_char_p, c_void_p)
    declare("te_status_destroy", None, c_void_p)
    declare("te_artifact_open_file", c_void_p, c_char_p, POINTER(c_void_p))
    declare("te_artifact_describe", POINTER(_ArtifactInfo), c_void_p)
    declare("te_artifact_dimension", POINTER(_DimensionInfo), c_void_p, c_size_t)
    declare("te_artifact_tensor", POINTER(_TensorInfo), c_void_p, c_size_t)
    declare("te_artifact_entry", POINTER(_EntryInfo), c_void_p, c_size_t)
    declare("te_program_load", c_void_p, c_void_p, c_uint32, POINTER(c_void_p))
    declare("te_program_run", c_void_p, c_void_p, c_size_t, POINTER(_RunArgs))
    declare("te_program_fallbacks", c_char_p, c_void_p)
    return library


@dataclass(frozen=True)
class TensorInfo:
    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    initial_value: float


class Artifact:
    """An opened .tem file. It and its programs live as long as the process."""

    def __init__(self, prefix: Path, path: Path) -> None:
        self.library = library = _open_library(prefix)
        self.handle = handle = c_void_p()
        self.check(library.te_artifact_open_file(bytes(path), byref(handle)))
        info = library.te_artifact_describe(handle).contents
        self.saved_bytes: int = info.saved_bytes
        self.workspace_bytes: int = info.workspace_bytes
        self.bounds: list[int] = [
            library.te_artifact_dimension(handle, index).contents.bound
            for index in range(info.num_dimensions)
        ]
        self.entries: list[str] = [
            library.te_artifact_entry(handle, index).contents.name.decode()
            for index in range(info.num_entries)
        ]
        self.tensors = [self._describe_tensor(index) for index in range(info.num_tensors)]

    def _describe_tensor(self, index: int) -> TensorInfo:
        info = self.library.te_artifact_tensor(self.handle, index).contents
        return TensorInfo(
            info.name.decode(),
            Role(info.role),
            DTYPES[info.type],
            tuple(info.shape[axis] for axis in range(info.rank)),
            info.bytes,
            info.initial_value,
        )

    def check(self, status: int | None) -> None:
        if status:
            message = self.library.te_status_message(status).decode(errors="replace")
            self.library.te_status_destroy(status)
            raise RuntimeError(message)


class Program:
    """An artifact loaded into the current CUDA context. A sharded one runs as rank 0, alone."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact, self._handle = artifact, c_void_p()
        load = artifact.library.te_program_load
        artifact.check(load(artifact.handle, LOAD_ALONE, byref(self._handle)))

    def fallbacks(self) -> str:
        return str(self.artifact.library.te_program_fallbacks(self._handle).decode())

    def bind(
        self,
        entries: Sequence[str],
        stream: int,
        tensors: Sequence[int],
        saved: int,
        workspace: int,
        before_command: Callable[[str], None] | None = None,
        flags: int = RUN_RECORD,
    ) -> Callable[[], None]:
        """A function that enqueues `entries` at the bounds, on memory that the caller keeps."""
        artifact = self.artifact
        arguments = _RunArgs(
            struct_size=ctypes.sizeof(_RunArgs),
            stream=stream,
            tensors=(c_void_p * len(tensors))(*tensors),
            num_tensors=len(tensors),
            sizes=(c_int64 * len(artifact.bounds))(*artifact.bounds),
            num_sizes=len(artifact.bounds),
            saved=saved,
            saved_bytes=artifact.saved_bytes,
            workspace=workspace,
            workspace_bytes=artifact.workspace_bytes,
            flags=flags,
        )
        if before_command:
            arguments.before_command = _BeforeCommand(lambda _, text: before_command(text.decode()))
        indices = [artifact.entries.index(entry) for entry in entries]
        run, handle, pointer = artifact.library.te_program_run, self._handle, byref(arguments)

        def enqueue() -> None:
            for index in indices:
                artifact.check(run(handle, index, pointer))

        return enqueue
