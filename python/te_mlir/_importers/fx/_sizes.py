"""Lets the importer compute with plain numbers, although a graph's sizes may be symbolic."""

import math
from collections.abc import Callable
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from te_mlir._importers.fx._nodes import get_shape, get_value, is_tensor


def estimate(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 1)


class Sizes:
    """A large prime stands for each symbolic factor, so no sizes are equal by chance."""

    def __init__(self, source: Graph, target: Graph, translate: Callable[[Node], Any]) -> None:
        self._tracer, self._translate = GraphAppendingTracer(target), translate
        self._primes: dict[sympy.Expr, int] = {}
        self._shapes: dict[Node, tuple[int, ...]] = {}
        # The input that gives each symbol, and its axis if it is a tensor.
        self._sources: dict[sympy.Expr, tuple[Node, int | None]] = {}
        for node in source.find_nodes(op="placeholder"):
            sizes = enumerate(get_shape(node)) if is_tensor(node) else [(None, get_value(node))]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._sources.setdefault(size.node.expr, (node, axis))

    def is_known(self, value: Any) -> bool:
        """Whether it is a size or a shape that follows from those of the inputs."""
        if isinstance(value, torch.Size):
            return all(isinstance(each, int) or self.is_known(each) for each in value)
        return isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= {*self._sources}

    def _replace(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        number = 1
        for base, power in size.node.expr.as_powers_dict().items():
            if not base.is_Integer and base not in self._primes:
                self._primes[base] = sympy.nextprime(max(self._primes.values(), default=2**31))
            number *= self._primes.get(base, base) ** power
        return int(number)

    def get_shape(self, node: Node) -> tuple[int, ...]:
        if node not in self._shapes:
            self._shapes[node] = tuple(map(self._replace, get_shape(node)))
        return self._shapes[node]

    def is_fixed(self, size: int) -> bool:
        return all(size % prime for prime in self._primes.values())

    def _write_expression(self, expression: sympy.Expr) -> Any:
        symbols = {}
        for symbol in expression.free_symbols:
            node, axis = self._sources[symbol]
            proxy = Proxy(self._translate(node), self._tracer)
            symbols[symbol] = proxy if axis is None else proxy.size(axis)
        written = sympy_interp(PythonReferenceAnalysis, symbols, expression)
        return written.node if isinstance(written, Proxy) else int(written)

    def write_known(self, value: Any) -> Any:
        """From the inputs' sizes, so that no tensor has to leave a plan only to be measured."""
        if isinstance(value, torch.Size):
            return self._tracer.graph.call_function(torch.Size, ([*map(self.write_known, value)],))
        return value if isinstance(value, int) else self._write_expression(value.node.expr)

    def write(self, size: int) -> Any:
        """The number, or a node of the target that computes what it stands for."""
        factors = []
        for base, prime in self._primes.items():
            while size and not size % prime:
                size //= prime
                factors.append(base)
        return self._write_expression(size * math.prod(factors)) if factors else size
