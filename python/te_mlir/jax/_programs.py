"""Hands programs to the handlers that XLA calls, and frees those that nothing can call any more.

A call names its program by a key. Plans, jaxprs and lowered functions hold a Handle for it. But
JAX's fastest cache keeps only the executable, so before a program goes, those are searched too.
"""

import hashlib
import re
import weakref
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.backend import backends
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from te_mlir import _native
from te_mlir._libraries import open_cuda_libraries
from te_mlir.common._plans import warn_of_fallbacks
from te_mlir.runtime import Program

_KEY_DIGITS = 32
# A search reads every executable, so it waits until it may free this many programs.
_FEWEST_TO_FREE = 16


@dataclass(frozen=True, eq=False)
class Handle:
    # The same in every process.
    key: str
    has_gemms: bool


_handles: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()
_added: set[str] = set()
# Those that only an executable named at the last search.
_found: set[str] = set()


def _list_called_keys() -> set[str]:
    executables = [each for backend in backends().values() for each in backend.live_executables()]
    texts = (module.to_string() for each in executables for module in each.hlo_modules())
    return {key for text in texts for key in re.findall(rf"\b[0-9a-f]{{{_KEY_DIGITS}}}\b", text)}


def _is_running() -> bool:
    """A run may outlive its executable."""
    arrays = (array for platform in backends() for array in jax.live_arrays(platform))
    return not all(array.is_deleted() or array.is_ready() for array in arrays)


def free_unused(fewest: int = 1) -> None:
    unheld = _added - set(_handles)
    if len(unheld) < len(unheld & _found) + fewest:
        return
    called = unheld & _list_called_keys()
    if _is_running():
        return
    _found.clear()
    _found.update(called)
    for key in unheld - called:
        _native.xla.remove(key)
        _added.remove(key)


def hand_over(program: Program) -> Handle:
    """Only one thread at a time may call it."""
    key = hashlib.sha256(f"{program.target}\n{program.ir}".encode()).hexdigest()[:_KEY_DIGITS]
    handle = _handles.setdefault(key, Handle(key, bool(re.search(r"= te\.\w*gemm\b", program.ir))))
    free_unused(_FEWEST_TO_FREE)
    if program.device == "cpu":
        _native.xla.add_interpreted(key, program.ir)
    else:
        warn_of_fallbacks(program)
        open_cuda_libraries("runtime")
        _native.xla.add_compiled(key, program._artifact)
    _added.add(key)
    return handle


def _lower(context: Any, operand: Any, *, handle: Handle) -> list[Any]:
    context.module_context.add_keepalive(handle)
    return [operand]


_hold = Primitive("te_hold")
_hold.def_impl(lambda operand, *, handle: operand)
_hold.def_abstract_eval(lambda operand, *, handle: operand)
mlir.register_lowering(_hold, _lower)
batching.defvectorized(_hold)


def hold(operand: Array, handle: Handle) -> Array:
    """Gives a program's result. Whatever is traced or lowered with that keeps the program."""
    held: Array = _hold.bind(operand, handle=handle)
    return held
