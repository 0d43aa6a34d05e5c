"""Runs the `forward` of a transformers class with other functions in place of its submodules.

That code then passes the arguments on and packs the results, which differ between versions.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Parts = Mapping[str, Callable[..., Any]]


class _StandIn:
    def __init__(self, module: nn.Module, parts: Parts) -> None:
        self._module, self._parts = module, parts

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._module, name)


def run_with(module: nn.Module, parts: Parts, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(_StandIn(module, parts), *args, **kwargs)


class Hidden:
    """The hidden states of a decoder layer whose residuals are added by its plans.

    The layer's own sums only pass on what its branches have noted. The last gives the `output`.
    """

    def __init__(self, x: Tensor, mixed: Any = None, output: Tensor | None = None) -> None:
        self.x, self.mixed, self.output = x, mixed, output

    def __add__(self, other: "Hidden") -> "Hidden | Tensor":
        if other.output is not None:
            return other.output
        return other if self.mixed is None else self


class LayerCode:
    """The `forward` of a class of decoder layers. Recent versions checkpoint inside it."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind
        # It checkpoints only if it is the `forward` that the class of its `self` has.
        self._stand_in = type("StandIn", (_StandIn,), {"forward": kind.forward})

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerCode, (self._kind,)

    def run(self, layer: Any, parts: Parts, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Its `parts` take and give `Hidden`."""

        def checkpoint(function: Callable[..., Any], hidden: Hidden, *rest: Any) -> Any:
            # A checkpoint must be given the tensor itself.
            return layer._gradient_checkpointing_func(
                lambda x, *rest: function(Hidden(x), *rest), hidden.x, *rest
            )

        stand_in = self._stand_in(layer, {**parts, "_gradient_checkpointing_func": checkpoint})
        return self._kind.forward(stand_in, Hidden(x), *args, **kwargs)
