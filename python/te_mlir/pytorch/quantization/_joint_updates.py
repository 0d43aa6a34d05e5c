"""Updates the delayed scales of many modules in one launch."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from te_mlir import compile, ir
from te_mlir.dialects import func, te
from te_mlir.pytorch.execution._tensors import get_target
from te_mlir.pytorch.quantization._scaling import ScalingState
from te_mlir.runtime import Program

# Fewer states are not worth compiling a plan for.
FEWEST_STATES = 4
# As many as te-batch-kernels puts in one launch.
_MOST_STATES = 128
_ENTRY = "update"


class ScaleUpdate(NamedTuple):
    """A plan's te.update_scale, and where it runs."""

    slots: int
    length: int
    # As they are printed.
    attributes: tuple[tuple[str, str], ...]
    device: torch.device

    @staticmethod
    def find(program: Program, device: torch.device) -> "ScaleUpdate":
        slots, length = map(int, program.tensors["amax_history"].shape)
        with ir.Context():
            module = ir.Module.parse(program.ir)
            (op,) = (
                op
                for function in module.body
                for op in function.regions[0].blocks[0]
                if op.operation.name == te.UpdateScaleOp.OPERATION_NAME
            )
            names = (
                name for name in ("algorithm", "limits", "finite_only") if name in op.attributes
            )
            attributes = tuple((name, str(op.attributes[name])) for name in names)
        return ScaleUpdate(slots, length, attributes, device)

    def build(self, count: int) -> ir.Module:
        """For so many states. Use it inside an entered context."""
        shapes = {"scale": [self.slots], "history": [self.slots, self.length]}
        types = [te.tensor_type([*shape], ir.F32Type.get()) for shape in shapes.values()]
        attributes = {name: ir.Attribute.parse(text) for name, text in self.attributes}
        ports = [te.port(f"{name}{index}", "state") for index in range(count) for name in shapes]
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            function = func.FuncOp(_ENTRY, (types * count, types * count))
        function.attributes["te.entry"] = ir.UnitAttr.get()
        function.arg_attrs, function.result_attrs = ports, ports
        with ir.InsertionPoint(function.add_entry_block()):
            arguments, results = [*function.arguments], []
            for scales, history in zip(arguments[::2], arguments[1::2], strict=True):
                results += te.update_scale(*types, scales=scales, history=history, **attributes)
            func.return_(results)
        return module


class _JointPlan:
    """For up to `capacity` states. A spare one without amaxes takes the places that are left."""

    def __init__(self, update: ScaleUpdate, capacity: int) -> None:
        self._device = device = update.device
        with ir.Context(), ir.Location.name("scales"):
            module = update.build(capacity)
        self.program = compile(module, target=get_target(device))
        assert not self.program.workspace_bytes
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self.program.load()
        self._slots = [*range(2 * capacity)]
        self._spare = torch.zeros(update.slots * update.length, dtype=torch.float32, device=device)

    def run(self, states: Sequence[ScalingState]) -> None:
        addresses = [each.data_ptr() for state in states for each in (state.scale, state.storage)]
        addresses += [self._spare.data_ptr()] * (len(self._slots) - len(addresses))
        is_on_gpu = self._device.type == "cuda"
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if is_on_gpu else 0
        self.program._runnable.run(0, self._slots, addresses, (), 0, 0, stream, False)
        for state in states:
            state.note_update()


# None is let go, since a CUDA graph may have captured it.
_get_plan = functools.cache(_JointPlan)


def update_jointly(states: Iterable[ScalingState]) -> None:
    """States share a launch if their plans would update them in the same way."""
    alike: dict[ScaleUpdate | None, list[ScalingState]] = {}
    for state in states:
        alike.setdefault(state.updater.scale_update if state.updater else None, []).append(state)
    for update, members in alike.items():
        if update is None or len(members) < FEWEST_STATES:
            for state in members:
                state.update()
            continue
        plan = _get_plan(update, min(1 << (len(members) - 1).bit_length(), _MOST_STATES))
        for start in range(0, len(members), _MOST_STATES):
            plan.run(members[start : start + _MOST_STATES])
