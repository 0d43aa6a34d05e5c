"""Builders of attention for which the regions and their captures are optional, as in its text."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from te_mlir.ir._context import register_traceback_file_exclusion

register_traceback_file_exclusion(__file__)

_DEFAULTS = {"captures": (), "capture_grads": (), "num_bodies": 0}


def with_optional_regions(builder: Callable[..., Any]) -> Callable[..., Any]:
    """ODS makes a required parameter of each variadic operand, result and region."""
    generated = inspect.signature(builder)
    defaults = {name: value for name, value in _DEFAULTS.items() if name in generated.parameters}
    parameters = [each for each in generated.parameters.values() if each.name not in defaults]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
    ]
    signature = generated.replace(parameters=parameters)

    @functools.wraps(builder)
    def build(*args: Any, **kwargs: Any) -> Any:
        return builder(**defaults | signature.bind(*args, **kwargs).arguments)

    build.__signature__ = signature  # type: ignore[attr-defined]
    return build
