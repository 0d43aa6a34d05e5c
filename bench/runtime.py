"""Runs artifacts on raw addresses, past the checks that `Program.run` makes at each call."""

from collections.abc import Callable, Sequence
from pathlib import Path

from te_mlir import _native, runtime
from te_mlir._libraries import open_cuda_libraries

# As PyTorch and JAX call them.
DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2",
    "f8E8M0FNU": "float8_e8m0fnu",
    "i1": "bool",
    "i32": "int32",
    "i64": "int64",
}


class Program(runtime.Program):
    """Loaded into the current CUDA context. A sharded one runs as rank 0, alone.

    For the device "cpu", the interpreter runs the artifact's IR.
    """

    def __init__(self, path: Path, device: str = "cuda") -> None:
        if device == "cpu":
            super().__init__(runtime.load(path, device=device)._runnable)
            return
        self._loaded = _native.Artifact(path.read_bytes())
        super().__init__(self._loaded)
        open_cuda_libraries("runtime")
        self._loaded.load_alone()

    def get_shape(self, name: str) -> list[int]:
        """At the bounds."""
        shape = self.tensors[name].shape
        return [self.bounds[size] if isinstance(size, str) else size for size in shape]

    def bind(
        self,
        entries: Sequence[str],
        stream: int,
        tensors: Sequence[int],
        saved: int,
        workspace: int,
        before_command: Callable[[str], None] | None = None,
        skip_transfers: bool = False,
    ) -> Callable[[], None]:
        """A function that enqueues `entries` at the bounds, on memory that the caller keeps."""
        indices = [list(self.entries).index(entry) for entry in entries]
        sizes = list(self.bounds.values())

        def enqueue() -> None:
            for index in indices:
                self._loaded.run_timed(
                    index, tensors, sizes, saved, workspace, stream, skip_transfers, before_command
                )

        def interpret() -> None:
            slots = [*range(len(tensors))]
            for index in indices:
                self._runnable.run(index, slots, tensors, sizes, saved, workspace, 0, True)

        return interpret if self.device == "cpu" else enqueue
