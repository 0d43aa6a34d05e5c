"""From a layer spec and the tensors of one call to a compiled plan."""

import math
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from te_mlir import compile, ir
from te_mlir.common._attention_spec import HEADS
from te_mlir.common._graph import Graph, Operand
from te_mlir.common._layer_specs import TOKENS, LayerSpec
from te_mlir.dialects import te
from te_mlir.runtime import Program

_Key = TypeVar("_Key", bound=Hashable)
_Plan = TypeVar("_Plan")

_SMALLEST_BOUNDS = {"batch": 1, "seq": 128, "keys": 128, "tokens": 256, "sequences": 4096}
# The work of a loss is that of its bound, so this size has eight bounds from each power of two on.
_LABELS_PER_STEP = 512
# Those that the compiler has for GPUs.
TARGETS = (
    "sm_80",
    "sm_89",
    "sm_90a",
    "sm_100a",
    "sm_100f",
    "sm_103a",
    "sm_120a",
    "sm_120f",
    "sm_121a",
)
# The kinds of remark on a product or an attention that is slow on its target.
_SLOW_KINDS = ("emulation", "fallback", "widening")


def choose_bound(dim: str, size: int) -> int:
    """The smallest bound times 1, 2, 3, 4, 6, 8, 12 and so on.

    It depends on the size alone, so that a recomputed forward gets the plan of the original.
    """
    unit, bits = (_LABELS_PER_STEP, 4) if dim == "labels" else (_SMALLEST_BOUNDS[dim], 2)
    steps = 1
    while size > unit * steps:
        steps += 1 << max(steps.bit_length() - bits, 0)
    return unit * steps


def name_target(major: int, minor: int) -> str:
    """The target for a GPU's compute capability. A cubin for sm_80 runs on every later Ampere."""
    if major < 9:
        return "sm_89" if (major, minor) == (8, 9) else "sm_80"
    own, family = f"sm_{major}{minor}a", f"sm_{major}0f"
    return family if own not in TARGETS and family in TARGETS else own


def warn_of_fallbacks(program: Program) -> None:
    for remark in program.report["remarks"] if program.report else ():
        if remark["kind"] in _SLOW_KINDS:
            warnings.warn(f"te_mlir: {remark['message']}", stacklevel=1)


class Sizes:
    """The run-time sizes that the tensors of one call show. With `fixed` a program has none.

    `estimate` gives the number for which the bound of a symbolic size is chosen.
    """

    def __init__(
        self, spec: LayerSpec, fixed: bool = False, estimate: Callable[[int], int] = int
    ) -> None:
        self._spec, self._fixed, self._estimate = spec, fixed, estimate
        self._token_axes: tuple[int, ...] = ()
        self.live: dict[str, int] = {}

    def describe(self, name: str, shape: Sequence[int]) -> tuple[te.Dim, ...]:
        """The shape that the program gives an operand."""
        dims = self._spec.get_dims(name)
        if not dims:
            return tuple(int(size) for size in shape)
        if len(shape) < len(dims):
            raise ValueError(f"'{name}' has the shape {list(shape)}, without {', '.join(dims)}")
        if dims == TOKENS:
            self._token_axes = tuple(shape[:-1])
            shape = (math.prod(shape[:-1]), shape[-1])
        described: list[te.Dim] = []
        for dim, size in zip(dims, shape, strict=False):
            if self._fixed or dim == HEADS or (HEADS in dims and size == 1):
                described.append(int(size))
                continue
            if self.live.setdefault(dim, size) != size:
                raise ValueError(f"'{name}' has {size} for {dim}, and another {self.live[dim]}")
            described.append((dim, choose_bound(dim, self._estimate(size))))
        if len(shape) > len(dims):
            described.append(int(math.prod(shape[len(dims) :])))
        return tuple(described)

    def expand(self, shape: Sequence[int | str]) -> tuple[int, ...]:
        """The shape that the caller gives a program's result."""
        if self._fixed and self._token_axes:
            # Rows are gathered and scattered along the first axis.
            (rows, columns), inner = map(int, shape), self._token_axes[1:]
            if rows % math.prod(inner):
                raise ValueError(f"the ranks cannot share the first of {list(self._token_axes)}")
            return rows // math.prod(inner), *inner, columns
        sizes: list[int] = []
        for dim in shape:
            if dim in TOKENS:
                sizes += self._token_axes
            else:
                sizes.append(self.live[dim] if isinstance(dim, str) else dim)
        return tuple(sizes)


class Request(NamedTuple):
    """All that a plan depends on."""

    # Named tuples of different classes can be equal.
    kind: type
    spec: LayerSpec
    operands: tuple[Operand, ...]
    dtype: str
    recipe: str | None
    target: str
    options: tuple[tuple[str, object], ...]

    def build(self) -> Graph:
        with ir.Context(), ir.Location.name(self.kind.__name__):
            graph = Graph(self.operands, self.dtype, self.recipe)
            with ir.InsertionPoint(graph.body):
                graph.finish(self.spec.build(graph))
        return graph

    def compile(self) -> Program:
        return compile(self.build().module, target=self.target, **dict(self.options))


class CacheInfo(NamedTuple):
    compiled: int
    size: int
    capacity: int


class PlanCache(Generic[_Key, _Plan]):
    """Keeps the plans that were asked for last. `on_evict` lets go of other references to them."""

    def __init__(
        self, create: Callable[[_Key], _Plan], capacity: int, on_evict: Callable[[], None]
    ) -> None:
        self.capacity = capacity
        self._create, self._on_evict = create, on_evict
        self._plans: OrderedDict[_Key, _Plan] = OrderedDict()
        self._compiled = 0
        self._lock = threading.Lock()

    def get(self, key: _Key) -> _Plan:
        with self._lock:
            if key not in self._plans:
                self._plans[key] = self._create(key)
                self._compiled += 1
            self._plans.move_to_end(key)
            plan = self._plans[key]
            while len(self._plans) > self.capacity:
                self._plans.popitem(last=False)
                self._on_evict()
            return plan

    def get_info(self) -> CacheInfo:
        return CacheInfo(self._compiled, len(self._plans), self.capacity)
