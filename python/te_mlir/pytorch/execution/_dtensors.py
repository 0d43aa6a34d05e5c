"""Runs a linear layer or a norm whose parameters a parallel style has made DTensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from te_mlir.common._layer_specs import Dense, LayerSpec, Norm


def is_distributed(operands: dict[str, Tensor]) -> bool:
    """Whether they are all DTensors. Their module is slow to import, and may not have been."""
    return len(operands) > 1 and all(hasattr(each, "placements") for each in operands.values())


def run_distributed(
    run: Callable[..., Sequence[Tensor]],
    spec: LayerSpec,
    operands: dict[str, Any],
    first_microbatch: bool | None,
) -> Sequence[Tensor]:
    """The plan multiplies this rank's shards, and DTensor does all that communicates."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x, mesh = operands["x"], operands["x"].device_mesh
    if not isinstance(spec, Dense | Norm) or mesh.ndim != 1 or getattr(spec, "return_norm", False):
        raise NotImplementedError(
            "only a linear layer or a norm with one result takes DTensors, on a mesh of one "
            "dimension; use tp_group for the others"
        )
    names = spec.projection.weights + spec.projection.biases if isinstance(spec, Dense) else ()
    (cut,) = operands[names[0]].placements if names else (Replicate(),)
    last, late = Shard(x.ndim - 1), []
    wanted: dict[str, Any] = dict.fromkeys(operands, Replicate())
    if cut.is_replicate():
        # Each rank may have rows of its own.
        (rows,) = x.placements
        source = result = rows if rows.is_shard() and not rows.is_shard(last.dim) else Replicate()
    else:
        assert isinstance(spec, Dense)
        projection = spec.projection
        is_rowwise = cut.is_shard(projection.input_axis)
        if len(projection.weights) > 1 or (is_rowwise and spec.norm):
            raise NotImplementedError(
                "parameters_split cannot be sharded, nor the inputs of a norm"
            )
        source, result = (last, Partial()) if is_rowwise else (Replicate(), last)
        wanted |= dict.fromkeys(projection.biases, Shard(0)) | {names[0]: cut}
        if is_rowwise:
            late = [operands.pop(name) for name in projection.biases]
            spec = spec._replace(projection=projection._replace(biases=()))
    wanted["x"] = source

    def take(name: str) -> Tensor:
        # What all ranks hold gets from each the gradient of that rank's share of the result.
        is_shared = wanted[name].is_replicate() and not result.is_replicate()
        placed = operands[name].redistribute(mesh, [wanted[name]])
        local: Tensor = placed.to_local(grad_placements=[Partial()] if is_shared else None)
        return local

    (y,) = run(spec, {name: take(name) for name in operands}, first_microbatch)
    shape = x.shape
    if isinstance(spec, Dense):
        shape = (*shape[:-1], operands[names[0]].shape[1 - spec.projection.input_axis])
        shape = shape if len(spec.projection.weights) == 1 else (*shape[:-1], y.shape[-1])
    outline = y.new_empty(shape, device="meta")
    whole = DTensor.from_local(y, mesh, [result], shape=outline.shape, stride=outline.stride())
    return [whole + late[0].to(y.dtype) if late else whole]
