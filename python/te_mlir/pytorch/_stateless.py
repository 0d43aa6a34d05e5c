"""The runners of the functions, which keep nothing between calls but their process groups."""

from te_mlir.pytorch.execution._parallel import Parallelism
from te_mlir.pytorch.execution._runner import Runner

_ALONE = Parallelism()
_runners = {_ALONE: Runner(gemms=0)}


def get_runner(parallelism: Parallelism = _ALONE) -> Runner:
    if parallelism not in _runners:
        _runners[parallelism] = Runner(gemms=0)
        _runners[parallelism].parallelism = parallelism
    return _runners[parallelism]
