"""The sequences of ops that have been recorded, as a tree, with the programs made of them.

A layer whose ops have been seen before only walks down this tree. Tracing with fake tensors and
importing happen once for each sequence, however many layers run it.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from te_mlir._importers.fx import MaskForm, Use, find_masks, import_graph
from te_mlir.pytorch.conversion._program import Program

_core: Any = torch._C
# Each new length of a sequence adds a branch. With more nodes than this the tree starts afresh.
_CAPACITY = 30_000
_fake_mode = FakeTensorMode(allow_fallback_kernels=False)
_lock = threading.RLock()


def prepare_tracing() -> None:
    """Call it in a thread that lasts.

    Without a GPU, the first fake mode installs a stand-in for CUDA that dies with its thread.
    """
    with _lock, _fake_mode:
        pass


class Traits(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def read_traits(tensor: Tensor) -> tuple[Any, ...]:
    """The fields of a Traits. A plain tuple is made faster."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


@dataclass(slots=True, eq=False)
class Value:
    """A tensor of a trace."""

    # It stands for the tensor in the keys of later ops.
    reference: tuple[type, int]
    fake: Tensor
    traits: Traits
    # The number of the value whose memory it shares, or None if that is an input's.
    owner: int | None
    # Pending tensors for it that are not in use.
    spares: list[Any]


def decode(key: Any, find: Callable[[int], Any]) -> Any:
    """An argument is its own key, or a tuple that starts with its type."""
    if not isinstance(key, tuple):
        return key
    kind, *items = key
    if kind is Tensor:
        return find(items[0])
    if kind in (float, bool):
        return items[0]
    items = [decode(each, find) for each in items]
    return slice(*items) if kind is slice else list(items) if kind is list else tuple(items)


class Trace:
    """One op, after those of its parent. The key of an input is None, its traits and its use."""

    def __init__(self, parent: "Trace | None" = None, key: Any = None) -> None:
        self.parent, self.key = parent, key
        self.values: tuple[Value, ...] = parent.values if parent else ()
        # They are None for ops that cannot be recorded.
        self.children: dict[Any, Trace | None] = {}
        # The tensors that the op returns, and how it packs them unless there is just one.
        self.results: Sequence[Value] = ()
        self.pack: Callable[[Any], Any] | None = None
        self._masks: list[int] | None = None
        self._programs: dict[Any, Program] = {}

    def extend(self, key: Any) -> "Trace | None":
        global _count
        # A checkpoint must not count what the fake tensors save, nor a profiler their ops.
        hooks = torch.autograd.graph.saved_tensors_hooks(_drop, _drop)
        with _lock, _disable_current_modes(), hooks, _fake_mode:
            _count += 1
            child = Trace(self, key)
            is_traced = child._add_input() if key[0] is None else child._add_op()
        return self.children.setdefault(key, child if is_traced else None)

    def _add_value(self, fake: Tensor, owner: int | None) -> Value:
        traits = Traits(*read_traits(fake))
        self.values += (Value((Tensor, len(self.values)), fake, traits, owner, []),)
        return self.values[-1]

    def _add_input(self) -> bool:
        shape, strides, dtype, device, requires_grad = self.key[1]
        fake = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        self.results = [self._add_value(fake.requires_grad_(requires_grad), None)]
        return True

    def _decode(self, find: Callable[[int], Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        function, args, *options = self.key
        kwargs = dict(zip(options[0], decode(options[1], find), strict=True)) if options else {}
        return function, decode(args, find), kwargs

    def _add_op(self) -> bool:
        function, args, kwargs = self._decode(lambda at: self.values[at].fake)
        try:
            result = function(*args, **kwargs)
        except Exception:
            # It needs the values, or it is in error. PyTorch will run it, and say which.
            return False
        is_tuple = isinstance(result, tuple | list)
        fakes = result if is_tuple else [result]
        if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in fakes):
            return False
        self.pack, self.results = type(result) if is_tuple else None, []
        for fake in fakes:
            aliases = [each for each in self.values if _core._is_alias_of(each.fake, fake)]
            same = next((each for each in aliases if each.fake is fake), None)
            if same and is_tuple:
                return False
            owner = aliases[0].owner if aliases else len(self.values)
            self.results = [*self.results, same or self._add_value(fake, owner)]
        return True

    def _build_graph(self, results: Sequence[int]) -> Graph:
        path, trace = [], self
        while trace.parent:
            path.append(trace)
            trace = trace.parent
        graph, nodes = Graph(), dict[int, Node]()
        inputs = [each for each in reversed(path) if each.key[0] is None]
        for trace in inputs:
            node = nodes[trace.results[0].reference[1]] = graph.placeholder("input")
            node.meta["val"] = trace.results[0].fake
            if isinstance(trace.key[2], Use):
                node.meta["use"] = trace.key[2]
        for trace in reversed(path):
            if trace.key[0] is None or all(each.reference[1] in nodes for each in trace.results):
                continue
            node = graph.create_node("call_function", *trace._decode(nodes.__getitem__), name="op")
            node.meta["val"] = [each.fake for each in trace.results]
            for index, value in enumerate(trace.results):
                own = graph.call_function(operator.getitem, (node, index)) if trace.pack else node
                nodes[value.reference[1]], own.meta["val"] = own, value.fake
        graph.output([nodes[at] for at in results])
        return graph

    def list_masks(self) -> list[int]:
        """Their indices among the inputs."""
        if self._masks is None:
            graph = self._build_graph(())
            self._masks = [*map(graph.find_nodes(op="placeholder").index, find_masks(graph))]
        return self._masks

    def get_program(self, results: tuple[int, ...], forms: tuple[MaskForm | None, ...]) -> Program:
        if (program := self._programs.get((results, forms))) is None:
            graph = self._build_graph(results)
            inputs = graph.find_nodes(op="placeholder")
            for index, form in zip(self.list_masks(), forms, strict=True):
                inputs[index].meta["mask"] = form
            program = self._programs[results, forms] = Program(import_graph(graph))
        return program


def _drop(_: Any) -> Any:
    return None


_roots: dict[object, Trace] = {}
_count = 0


def get_root(conditions: object) -> Trace:
    """`conditions` is all that the results of an op depend on, beside its arguments."""
    global _count
    if _count > _CAPACITY:
        _roots.clear()
        _count = 0
    return _roots.get(conditions) or _roots.setdefault(conditions, Trace())
