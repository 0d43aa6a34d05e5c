"""The options that the modules share, and how one is checked, refused or warned of."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

Initializer = Callable[[Tensor], object]


class Options(TypedDict, total=False):
    """The keyword options that the modules with GEMMs share."""

    bias: bool
    params_dtype: torch.dtype | None
    device: torch.device | str | None
    init_method: Initializer | None
    name: str | None
    get_rng_state_tracker: Callable[[], Any] | None
    rng_tracker_name: str | None
    tp_group: Any
    tp_size: int
    sequence_parallel: bool
    fuse_wgrad_accumulation: bool
    delay_wgrad_compute: bool
    symmetric_ar_type: str | None


def check_names(owner: str, options: Iterable[str]) -> None:
    for name in options:
        if name not in Options.__annotations__ and not name.startswith("ub_"):
            raise TypeError(f"{owner} has no option '{name}'")


def refuse(**options: object) -> None:
    """Raises for the first of the options that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is not supported")


def require_one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn(message: str) -> None:
    """Under torch.compile it warns while tracing, and does not break the graph."""
    warnings.warn(message, stacklevel=1)


def fork_random_state(
    get_tracker: Callable[[], Any] | None, name: str | None = None
) -> contextlib.AbstractContextManager[Any]:
    if get_tracker is None:
        return contextlib.nullcontext()
    return get_tracker().fork(*([name] if name else []))  # type: ignore[no-any-return]
