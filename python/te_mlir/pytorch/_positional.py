"""Lets a caller pass options by position, in Transformer Engine's order."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def takes_in_order(names: str) -> Callable[[_Function], _Function]:
    """After the function's own positional arguments come the keywords that `names` lists."""
    order = names.split()

    def decorate(function: _Function) -> _Function:
        own, title = function.__code__.co_argcount, function.__qualname__

        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) <= own:
                return function(*args, **kwargs)
            if (excess := len(args) - own - len(order)) > 0:
                raise TypeError(f"{title}() got {excess} positional arguments too many")
            return function(*args[:own], **dict(zip(order, args[own:], strict=False)), **kwargs)

        # torch.compile limits the graphs of each code object, so the functions must not share one.
        call.__code__ = call.__code__.replace(co_name=function.__name__, co_qualname=title)
        return cast(_Function, functools.wraps(function)(call))

    return decorate
