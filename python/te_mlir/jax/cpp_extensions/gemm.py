"""The collectives that a GEMM can overlap."""

import enum
import warnings
from dataclasses import dataclass

import jax

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "noop_collective_op_set"]


class CollectiveOp(enum.Enum):
    """What happens to the sequence, over the mesh axis `tpsp_resource`."""

    NONE = enum.auto()
    # Of the input, before the GEMM.
    ALL_GATHER = enum.auto()
    # Of the product.
    REDUCE_SCATTER = enum.auto()


_GRADIENTS = {
    CollectiveOp.NONE: CollectiveOp.NONE,
    CollectiveOp.ALL_GATHER: CollectiveOp.REDUCE_SCATTER,
    CollectiveOp.REDUCE_SCATTER: CollectiveOp.ALL_GATHER,
}


@dataclass(frozen=True)
class CollectiveOpSet:
    """The collectives of a layer's product and of its input's gradient."""

    forward: CollectiveOp
    backward: CollectiveOp

    def __post_init__(self) -> None:
        if self.backward != _GRADIENTS[self.forward]:
            raise ValueError(
                f"the gradient of {self.forward} is {_GRADIENTS[self.forward]}, not {self.backward}"
            )

    @staticmethod
    def create(forward_collective_op: CollectiveOp) -> "CollectiveOpSet":
        return CollectiveOpSet(forward_collective_op, _GRADIENTS[forward_collective_op])


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)


def collective_gemm_bootstrap(
    num_total_devices: int,
    num_devices_per_process: int,
    process_id: int,
    tensor_parallel_size: int,
    num_max_streams: int | None = None,
    compute_stream_priority: int | None = None,
    communication_stream_priority: int | None = None,
    num_sm_for_communication: int | None = None,
    use_ce: bool | None = None,
    aggregate_all_gather: bool | None = None,
) -> None:
    """Only checks its arguments, and may be left out: the plans take XLA's communicators."""
    tuning = {
        "num_max_streams": num_max_streams,
        "compute_stream_priority": compute_stream_priority,
        "communication_stream_priority": communication_stream_priority,
        "num_sm_for_communication": num_sm_for_communication,
        "use_ce": use_ce,
        "aggregate_all_gather": aggregate_all_gather,
    }
    if unused := [name for name, value in tuning.items() if value is not None]:
        warnings.warn(
            f"te_mlir: the compiler schedules the overlap, without {', '.join(unused)}",
            stacklevel=2,
        )
    given = num_total_devices, num_devices_per_process, process_id
    found = jax.device_count(), jax.local_device_count(), jax.process_index()
    if given != found:
        raise ValueError(f"the devices, local devices and process are {found}, not {given}")
    if tensor_parallel_size < 1 or num_total_devices % tensor_parallel_size:
        raise ValueError(f"{num_total_devices} devices make no groups of {tensor_parallel_size}")
