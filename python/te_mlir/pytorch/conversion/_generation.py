"""The `generate` that `convert` gives a model. Quantized weights are kept until it returns."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from te_mlir.pytorch.conversion._changes import stop_watching, watch_writers
from te_mlir.pytorch.conversion._weights import PlanRunner


class _Generation(threading.local):
    # For the runner of each plan, the one that stands for it during the call.
    runners: dict[PlanRunner, PlanRunner] | None = None


_generation = _Generation()


def find_generating_runner(runner: PlanRunner) -> PlanRunner | None:
    if (runners := _generation.runners) is None:
        return None
    if not runners:
        watch_writers(threading.current_thread())
    return runners.get(runner) or runners.setdefault(runner, runner.fork())


class Generate:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._own = module, vars(module).get("generate")
        vars(module).update(generate=self, _te_mlir_generate=self)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        kind: Any = type(self._module)
        own: Callable[..., Any] = self._own or kind.generate.__get__(self._module)
        return own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _generation.runners is not None:
            return self.__wrapped__(*args, **kwargs)
        _generation.runners = {}
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _generation.runners = None
            stop_watching(threading.current_thread())
