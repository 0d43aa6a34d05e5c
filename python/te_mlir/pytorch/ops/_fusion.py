"""Gathers neighbouring operations into one plan."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from te_mlir.common._chain_spec import EXTRA_INPUT, Add, Chain, Drop, Step
from te_mlir.common._layer_specs import Projection
from te_mlir.pytorch._stateless import get_runner
from te_mlir.pytorch.execution._parallel import Parallelism
from te_mlir.pytorch.execution._runner import Runner
from te_mlir.pytorch.modules._hooks import find_author, get_own_forward, has_global_hooks, has_hooks
from te_mlir.pytorch.ops._shared_scales import GemmRunners


class Run:
    """The steps and the operands of one plan. Parameters are looked up anew for each call."""

    def __init__(self, x: Tensor, extra_inputs: Iterator[Tensor]) -> None:
        self.steps: list[Step] = []
        self.operands = {"x": x}
        # The linear operations, by the operands that are their weights.
        self.gemms: dict[str, Any] = {}
        self._extra_inputs = extra_inputs

    def read(self, operation: nn.Module, name: str) -> str:
        operand = f"{name}{len(self.operands)}"
        self.operands[operand] = getattr(operation, name)
        return operand

    def take_extra_input(self, is_per_row: bool = False) -> str:
        operand, given = f"{EXTRA_INPUT}{len(self.operands)}", next(self._extra_inputs)
        self.operands[operand] = given[..., None] if is_per_row else given
        return operand

    def add_bias(self, operand: str) -> None:
        """A GEMM just before it adds it, before it rounds."""
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Projection) and not last.biases:
            self.steps[-1] = last._replace(biases=(operand,))
        else:
            self.steps.append(Add(operand))

    def finish(self, runner: Runner) -> Sequence[Tensor]:
        if not self.steps:
            return [self.operands["x"]]
        drops = any(isinstance(step, Drop) for step in self.steps)
        return runner(Chain.join(*self.steps), self.operands, drops=drops)


class FusibleOperation(nn.Module):
    """A module that shares a plan with its neighbours in a `Sequential`, and runs alone too."""

    num_extra_inputs: ClassVar[int] = 0
    num_extra_outputs: ClassVar[int] = 0

    def _can_fuse(self) -> bool:
        return True

    def _get_parallelism(self) -> Parallelism:
        return Parallelism()

    def _add_to(self, run: Run) -> None:
        raise NotImplementedError("an operation of your own must derive from BasicOperation")

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        _check_count([self], extra_inputs)
        run = Run(input, iter(extra_inputs))
        self._add_to(run)
        outputs = run.finish(get_runner(self._get_parallelism()))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _check_count(modules: Sequence[nn.Module], extra_inputs: Sequence[Tensor]) -> None:
    wanted = sum(getattr(module, "num_extra_inputs", 0) for module in modules)
    if len(extra_inputs) != wanted:
        raise ValueError(f"the operations take {wanted} extra inputs, and not {len(extra_inputs)}")


def _is_fusible(module: nn.Module) -> bool:
    """One whose call would run code of the user's is called."""
    return (
        isinstance(module, FusibleOperation)
        and module._can_fuse()
        and not (has_global_hooks() or has_hooks(module) or get_own_forward(module))
        and bool(find_author(type(module).forward))
    )


class Sequential(nn.Sequential):
    """Each run of fusible operations is one plan. Any other module is called between those."""

    def __init__(self, *modules: Any) -> None:
        super().__init__(*modules)
        self._runners = GemmRunners()

    @property
    def num_extra_inputs(self) -> int:
        return sum(getattr(module, "num_extra_inputs", 0) for module in self)

    @property
    def num_extra_outputs(self) -> int:
        return sum(getattr(module, "num_extra_outputs", 0) for module in self)

    def _group(self) -> Iterator[tuple[list[Any], Parallelism | None]]:
        """A module that is called has no parallelism. A plan has at most one process group."""
        run: list[Any] = []
        shared = Parallelism()
        for module in self:
            own = module._get_parallelism() if _is_fusible(module) else None  # type: ignore[operator]
            if run and (own is None or (own.links and shared.links and own.links != shared.links)):
                yield run, shared
                run, shared = [], Parallelism()
            if own is None:
                yield [module], None
            else:
                run.append(module)
                shared = Parallelism(
                    own.links or shared.links, False, own.overlaps or shared.overlaps
                )
        if run:
            yield run, shared

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        """The result, or a tuple of it and the extra outputs."""
        _check_count([self], extra_inputs)
        x, extras = input, iter(extra_inputs)
        extra_outputs: list[Tensor] = []
        for index, (modules, parallelism) in enumerate(self._group()):
            if parallelism is None:
                (module,) = modules
                y = module(
                    x, *[next(extras) for _ in range(getattr(module, "num_extra_inputs", 0))]
                )
                x, *others = y if getattr(module, "num_extra_outputs", 0) else [y]
            else:
                run = Run(x, extras)
                for module in modules:
                    module._add_to(run)
                x, *others = run.finish(self._runners.get(index, run.gemms, parallelism))
            extra_outputs += others
        return (x, *extra_outputs) if extra_outputs else x
