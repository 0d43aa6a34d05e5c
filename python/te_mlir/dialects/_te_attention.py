"""Builders of attention for which the region and its captures are optional, as in its text."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from te_mlir.ir._context import register_traceback_file_exclusion

register_traceback_file_exclusion(__file__)

_DEFAULTS = {"captures": (), "num_scores": 0}


def with_optional_scores(builder: Callable[..., Any]) -> Callable[..., Any]:
    """ODS makes a required parameter of each variadic operand and region."""
    signature = inspect.signature(builder)
    parameters = [each for each in signature.parameters.values() if each.name not in _DEFAULTS]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in _DEFAULTS.items()
    ]

    @functools.wraps(builder)
    def build(*args: Any, **kwargs: Any) -> Any:
        return builder(*args, **_DEFAULTS | kwargs)

    build.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return build
