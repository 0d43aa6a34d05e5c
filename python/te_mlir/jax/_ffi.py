"""Compiled plans as calls of XLA's foreign function interface."""

import atexit
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from te_mlir import _native, compile, ir
from te_mlir.common._plans import PlanCache, Request
from te_mlir.jax._devices import get_varying_axes, vary
from te_mlir.jax._programs import Handle, hand_over, hold
from te_mlir.jax._transfers import Transfers
from te_mlir.passmanager import PassManager
from te_mlir.runtime import Program

_TARGET_NAME = "te_mlir_run"
_TYPES = {
    "f32": jnp.float32,
    "f16": jnp.float16,
    "bf16": jnp.bfloat16,
    "i32": jnp.int32,
    "i1": jnp.bool_,
}
# The arenas go by names that no tensor of our programs has.
SAVED, _WORKSPACE = "<saved>", "<workspace>"
# The passes that cut a plan where XLA has work to do.
AT_AMAXES, AT_COLLECTIVES = "te-cut-at-amaxes", "te-cut-at-collectives"

if not hasattr(_native, "xla"):
    raise ImportError("te_mlir was built without its XLA handlers, which need Python 3.12")
jax.ffi.register_ffi_target(_TARGET_NAME, _native.xla.CPU_HANDLER, platform="cpu")
jax.ffi.register_ffi_target(_TARGET_NAME, _native.xla.GPU_HANDLERS, platform="CUDA")
atexit.register(_native.xla.disconnect)


def get_type_name(dtype: Any) -> str:
    for name, known in _TYPES.items():
        if dtype == known:
            return name
    raise TypeError(f"{dtype} is not supported; use bfloat16, float16 or float32")


class Site(NamedTuple):
    """What a call tells its plan, beyond the arrays."""

    tokens: int = 0
    # The mesh axes over which a tensor's amax is reduced.
    amax_axes: tuple[str, ...] = ()
    # The groups of devices that run the plan's collectives, by their places in the mesh.
    groups: tuple[tuple[int, ...], ...] = ()
    # Without groups, XLA runs those collectives along this axis of the mesh.
    transfer_axis: str = ""


class _Entry:
    """One call of the handler."""

    def __init__(self, program: Program, handle: Handle, name: str) -> None:
        self._program, self._handle, self._info = program, handle, program.entries[name]
        self.reads, self.writes = list(self._info.reads), list(self._info.writes)
        if program.saved_bytes and name in ("forward", "backward"):
            (self.writes if name == "forward" else self.reads).append(SAVED)
        self._scratch = [_WORKSPACE] if program.workspace_bytes and name != "update_scales" else []

    def _get_slot(self, name: str) -> int:
        arenas = {SAVED: _native.xla.SAVED_SLOT, _WORKSPACE: _native.xla.WORKSPACE_SLOT}
        return int(arenas[name]) if name in arenas else self._program.tensors[name]._index

    def _describe(self, name: str, tokens: int) -> tuple[tuple[int, ...], Any]:
        program = self._program
        if name in (SAVED, _WORKSPACE):
            return (program.saved_bytes if name == SAVED else program.workspace_bytes,), jnp.uint8
        info = program.tensors[name]
        if info.packed:
            return (info.nbytes,), jnp.uint8
        shape = tuple(tokens if isinstance(size, str) else size for size in info.shape)
        if info.dtype == "i64":
            return (*shape, 2), jnp.uint32
        return shape, _TYPES[info.dtype]

    def run(self, values: Mapping[str, Array], site: Site) -> dict[str, Array]:
        program, results = self._program, self.writes + self._scratch
        axes = get_varying_axes(*values.values())
        operands = [vary(values[name], axes) for name in self.reads]
        like = jax.typeof(vary(jnp.zeros((), jnp.uint8), axes))
        attributes: dict[str, Any] = {
            "program": self._handle.key,
            "entry": np.int64(self._info._index),
            "tensors": np.int64(len(program.tensors)),
            "slots": np.array([*map(self._get_slot, self.reads + results)], np.int64),
            "sizes": np.full(len(program.bounds), site.tokens, np.int64),
        }
        if program.groups:
            attributes["devices"] = np.array(site.groups, np.int64).ravel()
            attributes["ranks"] = np.int64(len(site.groups[0]))
        types = [
            like.update(shape=shape, dtype=np.dtype(dtype))
            for shape, dtype in (self._describe(name, site.tokens) for name in results)
        ]
        state = {at: results.index(name) for at, name in enumerate(self.reads) if name in results}
        call = jax.ffi.ffi_call(
            _TARGET_NAME, types, vmap_method="sequential", input_output_aliases=state
        )
        written = zip(self.writes, call(*operands, **attributes), strict=False)
        return {name: hold(value, self._handle) for name, value in written}


def _run_passes(text: str, passes: str) -> ir.Module:
    module = ir.Module.parse(text)
    PassManager.parse(f"builtin.module({passes})").run(module.operation)
    return module


def _compile_segments(request: Request, cut: str) -> Iterator[tuple[str, Program | Transfers]]:
    """Each with the name of the entry that it is a part of."""
    options = dict(request.options)
    # Only what is in one segment can overlap, so that comes after the cut.
    options["overlap"] = "never" if options.get("overlap") or cut == AT_COLLECTIVES else None
    whole = request._replace(target="cpu", options=tuple(options.items())).compile()
    with ir.Context():
        segments: list[tuple[str, str | Transfers]] = []
        for segment in _run_passes(whole.ir, cut).body:
            entry = ir.StringAttr(segment.attributes["te.segment_of"]).value
            text, forward = str(segment), segment.regions[0].blocks[0].operations[0]
            if "res_attrs" not in forward.attributes:
                continue
            if not any("ranks" in op.attributes for op in forward.regions[0].blocks[0]):
                segments.append((entry, text))
            elif cut == AT_COLLECTIVES:
                segments.append((entry, Transfers(forward)))
            else:
                segments.append((entry, str(_run_passes(text, "te-overlap-collectives{always}"))))
    for entry, part in segments:
        yield entry, compile(part, target=request.target) if isinstance(part, str) else part


class Plan:
    """A program's entries. One that a pass has cut makes several calls for each."""

    def __init__(self, key: tuple[Request, str | None]) -> None:
        request, cut = key
        self._calls: dict[str, list[_Entry | Transfers]] = {}
        if cut:
            for name, part in _compile_segments(request, cut):
                self._calls.setdefault(name, []).append(
                    _Entry(part, hand_over(part), "forward") if isinstance(part, Program) else part
                )
        else:
            program = request.compile()
            handle = hand_over(program)
            self._calls = {name: [_Entry(program, handle, name)] for name in program.entries}

    def list_reads(self, entry: str) -> list[str]:
        return [name for call in self._calls.get(entry, ()) for name in call.reads]

    def run(self, entry: str, given: Mapping[str, Array], site: Site) -> dict[str, Array]:
        """Returns `given` and what the entry wrote. An entry that the plan lacks does nothing.

        A given `amax.of.NAME` takes the place of that operand's amax.
        """
        values = dict(given)
        for call in self._calls.get(entry, ()):
            if isinstance(call, Transfers):
                values |= call.run(values, site.transfer_axis)
                continue
            written = call.run(values, site)
            amaxes = {name: value for name, value in written.items() if name.startswith("amax.")}
            values |= written | (lax.pmax(amaxes, site.amax_axes) if site.amax_axes else {})
            for name in amaxes:
                values[name] = given.get(f"amax.of.{name.partition('.of.')[2]}", values[name])
        return values


plans = PlanCache(Plan, capacity=256, on_evict=lambda: None)
