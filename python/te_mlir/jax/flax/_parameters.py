"""Parameters, and the logical axes that they are boxed with."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import linen as nn
from jax import Array

from te_mlir.jax._layout import LogicalAxes
from te_mlir.jax.sharding import global_mesh_resource

Initializer = Callable[..., Array]


def extend_logical_axis_rules(rules: Sequence[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """Adds rules for the names of te_mlir.jax.sharding, from the present MeshResource."""
    taken = {name for name, _ in rules}
    ours = global_mesh_resource()._rules
    return (*rules, *((name, axes or None) for name, axes in ours.items() if name not in taken))


class _Partitioned(nn.LogicallyPartitioned):  # type: ignore[no-untyped-call]
    """NNX shards a variable as it is made, and fails without a mesh or a rule for each name."""

    __eq__ = nn.LogicallyPartitioned.__eq__

    def to_nnx_metadata(self) -> dict[str, Any]:
        mesh = jax.sharding.get_abstract_mesh()
        given = dict(nn.get_logical_axis_rules())
        known = {*given, *mesh.axis_names, None}
        ours: dict[Any, Any] = dict(extend_logical_axis_rules(()))
        rules = tuple(
            (name, ours.get(name)) for name in dict.fromkeys(self.names) if name not in known
        )
        # Flax's own method takes the fields out of its box.
        metadata = nn.LogicallyPartitioned.to_nnx_metadata(copy.copy(self))
        return metadata | {"sharding_rules": rules, "eager_sharding": not mesh.empty}

    @classmethod
    def from_nnx_metadata(cls, metadata: dict[str, Any]) -> "_Partitioned":
        return cls(metadata["value"], metadata["out_sharding"])


def make_parameter(
    module: nn.Module,
    name: str,
    init: Initializer,
    shape: Sequence[int],
    axes: LogicalAxes,
    dtype: Any,
) -> Array:
    def make(*arguments: Any) -> Any:
        return _Partitioned(init(*arguments), tuple(axes)) if axes else init(*arguments)

    parameter: Array = module.param(name, make, tuple(shape), dtype)
    return parameter
