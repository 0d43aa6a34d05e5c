from collections.abc import Callable, Sequence
from typing import Any, overload

# The functions of MLIR's C API and of lib/CAPI/Dialects.h.
capi: Any
# What native/Xla.cpp binds. A build for Python 3.11 lacks it.
xla: Any

class CompileError(ValueError): ...

def compile(source: str, name: str, options: Sequence[str], /) -> tuple[bytes, str]: ...
def describe_array(tensor: object, /) -> tuple[dict[str, Any], object]: ...

class Runnable:
    def describe(self) -> dict[str, Any]: ...
    def prepare(self, sizes: Sequence[int], /) -> str: ...
    def saved_bytes(self, sizes: Sequence[int], /) -> int: ...
    def run(
        self,
        entry: int,
        slots: Sequence[int],
        addresses: Sequence[int],
        sizes: Sequence[int],
        saved: int,
        workspace: int,
        stream: int,
        record: bool,
        /,
    ) -> None: ...

class Launcher:
    UNREAD: int
    SAVED: int
    WORKSPACE: int
    def __init__(
        self,
        runnable: Runnable,
        entry: int,
        sizes: Sequence[int],
        slots: Sequence[int],
        layouts: tuple[tuple[Any, ...], ...],
        plain: tuple[type, ...],
        /,
    ) -> None: ...
    def run(
        self,
        tensors: list[Any],
        allocate: Callable[..., Any],
        stream: int,
        record: bool,
        checks: bool,
        /,
    ) -> Any: ...

class Interpreter(Runnable):
    def __init__(self, source: str, name: str, options: Sequence[str], as_is: bool, /) -> None: ...
    def connect(self, group: str, rank: int, gather: Callable[[bytes], bytes], /) -> None: ...

class Communicator:
    @overload
    def __init__(
        self, unique_id: bytes, rank: int, ranks: int, max_blocks: int, timeout: float, /
    ) -> None: ...
    @overload
    def __init__(self, nccl_comm: int, timeout: float, /) -> None: ...
    @staticmethod
    def unique_id() -> bytes: ...
    def make_loss_fatal(self) -> None: ...
    def check(self) -> None: ...

class Artifact(Runnable):
    def __init__(self, artifact: bytes, /) -> None: ...
    def load(self) -> None: ...
    def device_index(self) -> int: ...
    def load_alone(self) -> None: ...
    def run_timed(
        self,
        entry: int,
        addresses: Sequence[int],
        sizes: Sequence[int],
        saved: int,
        workspace: int,
        stream: int,
        skip_transfers: bool,
        before_command: Callable[[str], None] | None,
        /,
    ) -> None: ...
    def connect(self, communicators: Sequence[Communicator], /) -> None: ...
    def fallbacks(self) -> str: ...
