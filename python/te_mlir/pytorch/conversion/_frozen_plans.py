"""Stores the frozen weights of a plan as codes, and runs the plan on those.

That happens at the plan's first call, since only a plan tells which weights form one GEMM.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from te_mlir._importers.fx._spec import RegionSpec, list_operands
from te_mlir.common._graph import Operand
from te_mlir.pytorch._context import Setting, is_repeating
from te_mlir.pytorch._options import warn
from te_mlir.pytorch.conversion._frozen_weight import LAYER, FrozenMatrix, FrozenWeight, freeze
from te_mlir.pytorch.conversion._weights import PlanRunner
from te_mlir.pytorch.execution._tensors import get_type_name
from te_mlir.pytorch.quantization._quantized_tensor import get_geometry
from te_mlir.pytorch.quantization._stored_weights import StoredWeights
from te_mlir.pytorch.quantization._weight_tracker import QuantizedWeightTracker


class Kernels(NamedTuple):
    """The weights of a plan's quantized GEMMs."""

    # For each GEMM, the names of its operands.
    names: tuple[tuple[str, ...], ...]
    # Why the plan cannot run on their codes, or "".
    obstacle: str


def find_kernels(spec: RegionSpec) -> Kernels:
    ops = spec.ops
    gemms = [op for op in ops if op.kind.endswith("dense") and op.options[1]]
    leaves = [list_operands(ops, op.inputs[1]) for op in gemms]
    names = tuple(tuple(ops[at].options[0] for at in gemm) for gemm in leaves)
    if any(op.options[0] != 1 for op in gemms):
        return Kernels(names, "they are not laid out as [out, in]")
    made = {at for gemm in leaves for at in gemm}
    for at, op in enumerate(ops):
        if op not in gemms and made.intersection(op.inputs):
            made.add(at)
    read = {at for op in gemms for at in (op.inputs[0], *op.inputs[2:])}
    is_read = made & (read | {at for _, at in spec.results})
    return Kernels(names, "more than their products read them" if is_read else "")


def _find_matrix(weights: Sequence[Tensor], setting: Setting) -> FrozenMatrix | None:
    """The one that holds just those weights, for that recipe."""
    if not isinstance(weights[0], FrozenWeight):
        return None
    matrix = weights[0]._matrix
    own = matrix.storage.setting
    fits = own.attribute == setting.attribute or (own.history_length and setting.history_length)
    if not fits or any(getattr(each, "_matrix", None) is not matrix for each in weights):
        return None
    return matrix if [*map(get_geometry, weights)] == [*matrix.list_places()] else None


def _store(gemms: Sequence[Sequence[Tensor]], obstacle: str, setting: Setting) -> None:
    plain = [gemm for gemm in gemms if all(type(each) is nn.Parameter for each in gemm)]
    weights: list[Any] = [each for gemm in plain for each in gemm]
    if any(each._use_count() > 1 or weakref.getweakrefcount(each) for each in weights):
        obstacle = "a view or another library refers to them"
    if obstacle and plain:
        warn(f"store_frozen leaves the weights of a layer as they are, since {obstacle}")
        return
    for gemm in plain:
        # An earlier GEMM may have had the same weight.
        if not any(isinstance(each, FrozenWeight) for each in gemm):
            freeze(gemm, setting)


def _gather(
    kernels: Kernels, matrices: Sequence[FrozenMatrix], operands: Mapping[str, Tensor]
) -> QuantizedWeightTracker:
    """Their codes, under the names that the plan has for them."""
    storage = StoredWeights(matrices[0].storage.setting)
    for number, matrix in enumerate(matrices, 1):
        for port, codes in matrix.storage.tensors.items():
            storage.tensors[f"dense{number}{port.removeprefix(LAYER)}"] = codes
    storage.operands = tuple(
        Operand(name, tuple(operands[name].shape), get_type_name(operands[name].dtype))
        for name in dict.fromkeys(name for gemm in kernels.names for name in gemm)
    )
    tracker = QuantizedWeightTracker(storage.setting)
    tracker.take(storage, [])
    return tracker


def find_frozen_runner(
    runner: PlanRunner,
    kernels: Kernels,
    operands: dict[str, Tensor],
    setting: Setting,
    may_store: bool,
) -> PlanRunner | None:
    """One that reads the codes, in which case the weights are taken out of `operands`.

    Without one, the plan gets the decoded values of stored weights, and casts them like any others.
    """
    gemms = [[operands[name] for name in names] for names in kernels.names]
    if trained := [each.requires_grad for gemm in gemms for each in gemm if each.requires_grad]:
        if may_store and len(trained) < sum(map(len, gemms)):
            warn(
                "store_frozen leaves a layer as it is if some of its quantized weights are trained"
            )
        return None
    if may_store and not is_repeating():
        _store(gemms, kernels.obstacle, setting)
    matrices = [matrix for gemm in gemms if (matrix := _find_matrix(gemm, setting))]
    if kernels.obstacle or len(matrices) < len(gemms):
        return None
    for matrix in matrices:
        matrix.refresh()
    key, known = (runner, kernels, *matrices[1:]), matrices[0].runners
    if key not in known:
        known[key] = runner.fork(_gather(kernels, matrices, operands))
        # The option is for saving memory, and activations are what is left to save.
        known[key].save_minimal = True
    for names in kernels.names:
        for name in names:
            operands.pop(name, None)
    return known[key]  # type: ignore[no-any-return]
