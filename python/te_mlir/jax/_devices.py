"""What can be known, while tracing, of the devices that a layer will run on."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax

from te_mlir.common._plans import TARGETS, name_target
from te_mlir.jax._jax_internals import get_entered_mesh


def find_mesh(arrays: Iterable[Array]) -> Any:
    """That of jax.set_mesh, of an array, or of `with mesh`. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), get_entered_mesh())


def _find_platform(arrays: Sequence[Array]) -> str:
    mesh = find_mesh(arrays)
    if not mesh.empty and (device := mesh.abstract_mesh.abstract_device):
        return str(device.platform)
    for array in arrays:
        if not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False):
            return str(next(iter(array.devices())).platform)
    default = jax.config.jax_default_device or jax.default_backend()
    return default if isinstance(default, str) else str(default.platform)


def count_devices(arrays: Sequence[Array]) -> int:
    return int(jax.device_count(_find_platform(arrays)))


def find_target(arrays: Sequence[Array]) -> str:
    """What to compile for. It is settled while tracing, since the saved arena's size follows."""
    platform = _find_platform(arrays)
    if platform == "cpu":
        return "cpu"
    if platform not in ("gpu", "cuda"):
        raise ValueError(f"layers run on a CUDA device or the CPU, not on {platform}")
    capability = jax.local_devices(backend="cuda")[0].compute_capability
    major, minor = map(int, capability.split("."))
    if major < 8:
        raise ValueError(f"layers need a compute capability of at least 8.0, not {capability}")
    return name_target(major, minor)


def find_obstacle() -> str | None:
    """Why layers cannot run on the default device. Each target has or emulates every recipe."""
    try:
        target = find_target([])
    except ValueError as error:
        return str(error)
    if target == "cpu" or target in TARGETS:
        return None
    return f"te_mlir has no target {target}; its targets are {', '.join(TARGETS)}"


def get_varying_axes(*arrays: Array) -> frozenset[str]:
    """The axes of an enclosing shard_map along which any of the arrays may differ."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary(array: Array, axes: frozenset[str]) -> Array:
    varied: Array = lax.pcast(array, tuple(sorted(axes - get_varying_axes(array))), to="varying")
    return varied
