"""Runs compiled programs on tensors of any library that speaks DLPack."""

import functools
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from te_mlir import _native, ir
from te_mlir._libraries import open_cuda_libraries
from te_mlir.dialects import te

__all__ = ["Communicator", "EntryInfo", "Program", "TensorInfo", "load"]

# In the order of te_role and te_data_type.
_ROLES = (
    *("input", "parameter", "output", "output_gradient", "gradient"),
    *("state", "prepared_weight", "statistic"),
)
_TYPES = ("f32", "f16", "bf16", "f8E4M3FN", "f8E5M2", "i32", "i64", "f8E8M0FNU", "f4E2M1FN", "i1")

# By DLPack's code and width.
_DLPACK_TYPES = {
    (2, 32): "f32",
    (2, 16): "f16",
    (4, 16): "bf16",
    (0, 32): "i32",
    (0, 64): "i64",
    (6, 8): "i1",
}
_DLPACK_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}
_DLPACK_CUDA = 2


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that the caller owns."""

    _index: int = field(repr=False)
    role: str
    dtype: str
    # A run-time size is given by its name.
    shape: tuple[int | str, ...]
    # At the bounds, with padding.
    nbytes: int
    # What state holds before the first step.
    initial_value: float
    # A part of a quantized value, which is passed as `nbytes` bytes of any type and shape.
    packed: bool


@dataclass(frozen=True)
class EntryInfo:
    _index: int = field(repr=False)
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class _Array:
    """A dense tensor of the caller's."""

    def __init__(self, name: str, tensor: object, device: str, written: bool) -> None:
        try:
            info, self._owner = _native.describe_array(tensor)
        except TypeError as error:
            raise TypeError(f"'{name}', a {type(tensor).__name__}, {error}") from None
        # PyTorch exports such a tensor without its sign.
        if getattr(tensor, "is_neg", bool)():
            raise ValueError(f"'{name}' is negated lazily; pass its resolve_neg()")
        self.address: int = info["address"]
        self.shape: list[int] = info["shape"]
        # None for host and managed memory, which belong to no one GPU.
        self.gpu: int | None = info["device_index"] if info["device"] == _DLPACK_CUDA else None
        self.dtype = _DLPACK_TYPES.get(info["type"], "another type")
        self.nbytes: int = math.prod(self.shape) * info["type"][1] // 8
        if _DLPACK_DEVICES.get(info["device"]) != device:
            raise ValueError(f"'{name}' is not on the program's device, which is {device}")
        if written and not info["writable"]:
            raise ValueError(f"'{name}' is written, but is read-only")
        if self.nbytes and any(
            size > 1 and stride != math.prod(self.shape[axis + 1 :])
            for axis, (size, stride) in enumerate(zip(self.shape, info["strides"], strict=True))
        ):
            raise ValueError(f"'{name}' has strides {info['strides']}; pass a dense row-major copy")

    def require_bytes(self, name: str, needed: int) -> None:
        if self.nbytes < needed:
            raise ValueError(f"'{name}' has {self.nbytes} bytes, but needs {needed}")


def _find_sizes(function: ir.OpView) -> set[str]:
    """The names of the run-time sizes of all values in `function`."""
    types = []
    for block in function.regions[0]:
        types += block.arguments.types + [each.type for op in block for each in op.results]
    tensors = (each.codes if isinstance(each, te.QuantizedType) else each for each in types)
    shapes = (te.get_shape(each) for each in tensors if isinstance(each, ir.RankedTensorType))
    return {dim[0] for shape in shapes for dim in shape if isinstance(dim, tuple)}


class Communicator:
    """This rank's place in a group, over NCCL, in the calling thread's CUDA context.

    If a peer dies, or an entry takes more than `timeout` seconds, the stream is let go with
    undefined results, and `check` and later runs raise RuntimeError. A caller that does not check
    before it uses the results calls `make_loss_fatal` first.
    """

    def __init__(
        self, unique_id: bytes, rank: int, ranks: int, *, max_blocks: int = 0, timeout: float = 600
    ) -> None:
        """Waits for all the ranks. `Program.max_blocks` has the limit that a program expects."""
        open_cuda_libraries("nccl")
        self._native = _native.Communicator(unique_id, rank, ranks, max_blocks, timeout)

    @staticmethod
    def unique_id() -> bytes:
        """One rank makes it, and hands it to the others in any way."""
        open_cuda_libraries("nccl")
        return _native.Communicator.unique_id()

    @classmethod
    def wrap(cls, nccl_comm: int, *, timeout: float = 600) -> "Communicator":
        """Takes the address of an ncclComm_t, which must outlive this and its programs."""
        open_cuda_libraries("nccl")
        wrapped = cls.__new__(cls)
        wrapped._native = _native.Communicator(nccl_comm, timeout)
        return wrapped

    def make_loss_fatal(self) -> None:
        """A lost peer then stops the CUDA context, before any later work can use the results."""
        self._native.make_loss_fatal()

    def check(self) -> None:
        """Raises if a peer has been lost. Call it after waiting for the stream."""
        self._native.check()


class Program:
    """What `te_mlir.compile` and `load` give. It runs on one kind of `device`: cpu or cuda."""

    target: str
    device: str
    ir: str
    # The JSON of te-compile's --report, if this was compiled for a GPU.
    report: dict[str, Any] | None
    tensors: dict[str, TensorInfo]
    entries: dict[str, EntryInfo]
    bounds: dict[str, int]
    # At the bounds.
    saved_bytes: int
    workspace_bytes: int
    # For each group of ranks, its size, and the multiprocessors that GEMMs leave to NCCL.
    groups: dict[str, int]
    max_blocks: dict[str, int]

    def __init__(
        self,
        runnable: _native.Runnable,
        artifact: bytes | None = None,
        report: dict[str, Any] | None = None,
    ) -> None:
        self._runnable = runnable
        self._artifact = artifact
        described = runnable.describe()
        self.report = report
        self.target = described.get("target", "cpu")
        self.device = "cpu" if self.target == "cpu" else "cuda"
        self.ir = described["ir"]
        self.saved_bytes = described["saved_bytes"]
        self.workspace_bytes = described["workspace_bytes"]
        self.bounds = dict(described["dimensions"])
        self.groups = dict(described.get("groups", ()))
        self.max_blocks = dict(described.get("max_blocks", ()))
        names = [tensor["name"] for tensor in described["tensors"]]
        self.tensors = {
            tensor["name"]: self._describe(index, tensor, names)
            for index, tensor in enumerate(described["tensors"])
        }
        self.entries = {
            entry["name"]: EntryInfo(
                index, *(tuple(names[each] for each in entry[key]) for key in ("reads", "writes"))
            )
            for index, entry in enumerate(described["entries"])
        }

    def _describe(self, index: int, tensor: dict[str, Any], names: list[str]) -> TensorInfo:
        role, dtype = tensor["role"], tensor["type"]
        stem, _, part = tensor["name"].rpartition(".")
        dimensions = list(self.bounds)
        return TensorInfo(
            index,
            role if isinstance(role, str) else _ROLES[role],
            dtype if isinstance(dtype, str) else _TYPES[dtype],
            tuple(
                size if dimension < 0 else dimensions[dimension]
                for size, dimension in zip(tensor["shape"], tensor["dimensions"], strict=True)
            ),
            tensor["bytes"],
            float(tensor["initial_value"]),
            packed=part in ("data", "scale_inv", "amax") and f"{stem}.scale_inv" in names,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .tem file. If that fails, an earlier file stays as it was."""
        if self._artifact is None:
            raise ValueError("a program for the CPU has no artifact; compile for a GPU target")
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            target.write_bytes(self._artifact)
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            written = Path(folder, target.name)
            written.write_bytes(self._artifact)
            if target.exists():
                shutil.copymode(target, written)
            written.replace(target)

    def load(self) -> None:
        """Loads into the calling thread's CUDA context. The first run does so otherwise."""
        if isinstance(self._runnable, _native.Artifact):
            open_cuda_libraries("runtime")
            self._runnable.load()

    def connect(self, communicators: Mapping[str, Communicator]) -> None:
        """Gives each of `groups` its communicator. All ranks call it, before the first run."""
        if not isinstance(self._runnable, _native.Artifact):
            raise ValueError("NCCL cannot connect a program for the CPU")
        if communicators.keys() != self.groups.keys():
            raise ValueError(f"the groups are {list(self.groups)}, not {list(communicators)}")
        self.load()
        self._runnable.connect([communicators[name]._native for name in self.groups])

    @property
    def fallbacks(self) -> str:
        """A line for each command that runs in a slower way at the sizes last run."""
        return self._runnable.fallbacks() if isinstance(self._runnable, _native.Artifact) else ""

    def get_saved_bytes(self, sizes: Mapping[str, int]) -> int:
        """What the saved arena needs at those live sizes. One that is left out is at its bound."""
        if unknown := sizes.keys() - self.bounds.keys():
            raise ValueError(f"there is no dimension '{min(unknown)}'; there are {[*self.bounds]}")
        return self._runnable.saved_bytes([*(self.bounds | dict(sizes)).values()])

    def run(
        self,
        entry: str,
        tensors: Mapping[str, object],
        *,
        saved: object = None,
        workspace: object = None,
        sizes: Mapping[str, int] | None = None,
        stream: int = 0,
        record: bool = True,
    ) -> None:
        """Runs an entry point on `tensors`, which has what it reads and what it writes.

        `saved` and `workspace` are tensors of `get_saved_bytes` and `workspace_bytes`, where those
        are not zero. Live sizes are read from the shapes, or else from `sizes`. On a GPU the work
        is only enqueued, on `stream`. `record` lets delayed scaling record amaxes.
        """
        if entry not in self.entries:
            raise ValueError(f"there is no entry '{entry}'; there are {', '.join(self.entries)}")
        for kind, given, known in (
            ("tensor", tensors, self.tensors),
            ("dimension", sizes or {}, self.bounds),
        ):
            if unknown := given.keys() - known.keys():
                raise ValueError(f"there is no {kind} '{min(unknown)}'; there are {list(known)}")
        info, live = self.entries[entry], dict(sizes or {})
        arrays = {}
        for name in (*info.reads, *info.writes):
            if name not in tensors:
                raise ValueError(f"{entry} needs the tensor '{name}'")
            arrays[name] = _Array(name, tensors[name], self.device, name in info.writes)
            self._check(name, arrays[name], live)
        if (unknown := self.bounds.keys() - live.keys()) and (
            missing := unknown & self._sizes_used[entry]
        ):
            raise ValueError(f"no tensor of {entry} shows the size '{min(missing)}'; pass sizes=")
        # The entry reads and writes nothing that has a size which is still unknown.
        needed = self.get_saved_bytes(dict.fromkeys(unknown, 0) | live)
        arenas = {
            "saved": self._get_arena("saved", saved, needed),
            "workspace": self._get_arena("workspace", workspace, self.workspace_bytes),
        }
        saved_at, workspace_at = (arena.address if arena else 0 for arena in arenas.values())
        self._check_gpus([*arrays.items(), *arenas.items()])
        self.load()
        self._runnable.run(
            info._index,
            [self.tensors[name]._index for name in arrays],
            [array.address for array in arrays.values()],
            [live.get(name, bound) for name, bound in self.bounds.items()],
            saved_at,
            workspace_at,
            stream,
            record,
        )

    @functools.cached_property
    def _sizes_used(self) -> dict[str, set[str]]:
        """The run-time sizes that each entry point works with."""
        with ir.Context():
            return {
                ir.StringAttr(op.attributes["sym_name"]).value: _find_sizes(op)
                for op in ir.Module.parse(self.ir).body
                if op.operation.name == "func.func"
            }

    def _check_gpus(self, arrays: list[tuple[str, _Array | None]]) -> None:
        """Comes before loading, so that a refusal does not tie the program to a device."""
        if not isinstance(self._runnable, _native.Artifact):
            return
        own = self._runnable.device_index()
        for name, array in arrays:
            if array and array.nbytes and array.gpu not in (None, own):
                raise ValueError(
                    f"'{name}' is on cuda:{array.gpu}, but the program runs on cuda:{own}, the "
                    "device that is current when it is loaded or first run"
                )

    def _get_arena(self, name: str, tensor: object, needed: int) -> _Array | None:
        if tensor is None:
            return None
        arena = _Array(name, tensor, self.device, written=True)
        arena.require_bytes(name, needed)
        return arena

    def _check(self, name: str, array: _Array, live: dict[str, int]) -> None:
        """Adds the sizes that `array` is the first to show to `live`."""
        info = self.tensors[name]
        if info.packed:
            array.require_bytes(name, info.nbytes)
            return
        if len(array.shape) == len(info.shape):
            for dim, size in zip(info.shape, array.shape, strict=True):
                if isinstance(dim, str):
                    live.setdefault(dim, size)
        shape = [live.get(dim, dim) if isinstance(dim, str) else dim for dim in info.shape]
        if (array.dtype, array.shape) != (info.dtype, shape):
            raise ValueError(
                f"'{name}' is {array.dtype} {array.shape}, but must be {info.dtype} {shape}"
            )


def load(artifact: bytes | str | os.PathLike[str], *, device: str = "cuda") -> Program:
    """Opens a .tem file or its bytes. With `device="cpu"` the interpreter runs its IR."""
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device is 'cpu' or 'cuda', not {device!r}")
    contents = artifact if isinstance(artifact, bytes) else Path(artifact).read_bytes()
    program = Program(_native.Artifact(contents), contents)
    if device == "cuda":
        return program
    return Program(_native.Interpreter(program.ir, "<the artifact's IR>", [], True), contents)
