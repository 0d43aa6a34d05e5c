"""What the axes of a mesh are for, and the logical axes that map to them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import jax

__all__ = [
    "BATCH_AXES",
    "HEAD_AXES",
    "HIDDEN_AXES",
    "HIDDEN_TP_AXES",
    "JOINED_AXES",
    "SEQLEN_AXES",
    "SEQLEN_CP_AXES",
    "SEQLEN_TP_AXES",
    "W_FSDP_AXES",
    "W_JOINED_AXES",
    "W_NO_SHARD_AXES",
    "W_TP_AXES",
    "MeshResource",
    "global_mesh_resource",
    "global_shard_guard",
]

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"


def _present(*axes: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(axis for axis in axes if axis is not None))


@dataclass(frozen=True)
class MeshResource:
    """The mesh axis for each kind of parallelism. `tpsp` is tensor with sequence parallelism."""

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None

    @property
    def _data_axes(self) -> tuple[str, ...]:
        return _present(self.dp_resource, self.fsdp_resource)

    @property
    def _tensor_axes(self) -> tuple[str, ...]:
        return _present(self.tpsp_resource, self.tp_resource)

    @property
    def _rules(self) -> dict[str, tuple[str, ...]]:
        whole = SEQLEN_AXES, HIDDEN_AXES, JOINED_AXES, W_NO_SHARD_AXES, W_JOINED_AXES
        return {
            BATCH_AXES: self._data_axes,
            SEQLEN_TP_AXES: _present(self.tpsp_resource),
            SEQLEN_CP_AXES: _present(self.cp_resource),
            W_FSDP_AXES: _present(self.fsdp_resource),
            **dict.fromkeys((HEAD_AXES, HIDDEN_TP_AXES, W_TP_AXES), self._tensor_axes),
            **dict.fromkeys(whole, ()),
        }


# It is part of the key of jax.jit's cache.
_resource = jax.make_user_context(MeshResource())


def global_mesh_resource() -> MeshResource:
    resource: MeshResource = _resource.value
    return resource


@contextlib.contextmanager
def global_shard_guard(resource: MeshResource) -> Iterator[None]:
    if not isinstance(resource, MeshResource):
        raise TypeError(f"a MeshResource is needed, not a {type(resource).__name__}")
    with _resource(resource):
        yield
