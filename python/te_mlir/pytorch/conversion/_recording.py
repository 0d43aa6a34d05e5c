"""Records what a module's own Python code does, and runs it as an imported graph.

The code runs at every call, so its hooks, caches and branches are never out of date. Its tensor ops
only return a *pending* tensor, which has a shape but no values. When a value is needed, or the
module returns, the ops so far run together, and each pending tensor that is still held becomes a
real one.
"""

import enum
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import utils as functorch_utils
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from te_mlir._importers.fx import Use, find_form
from te_mlir._importers.fx._nodes import PERMUTES, VIEWS, is_pure, name_function, writes_by_option
from te_mlir._importers.fx._partition import is_importable
from te_mlir.pytorch._context import thread_state
from te_mlir.pytorch.conversion._ambient import Ambient, read_ambient, restore
from te_mlir.pytorch.conversion._frozen_weight import FrozenWeight
from te_mlir.pytorch.conversion._pending import (
    Pending,
    active,
    fill,
    find_held,
    make_pending,
    recycle,
)
from te_mlir.pytorch.conversion._program import Report, repeat_choice
from te_mlir.pytorch.conversion._traces import Trace, get_root, read_traits
from te_mlir.pytorch.conversion._weights import Weight

_core: Any = torch._C
_count_modes = _core._len_torch_function_stack
_QUERIES = frozenset(
    [
        "shape",
        "dtype",
        "device",
        "ndim",
        "requires_grad",
        "layout",
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_nested",
        "is_sparse",
        "is_quantized",
        "size",
        "dim",
        "stride",
        "numel",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "element_size",
        "len",
    ]
)
_ATOMS = frozenset(
    (int, str, types.NoneType, types.EllipsisType, torch.dtype, torch.device, torch.memory_format)
)
_INPUTS = frozenset((Tensor, nn.Parameter, FrozenWeight))
_SEQUENCES = frozenset((tuple, list, torch.Size))
_FUNCTION = types.FunctionType
_CACHE_OPS = "cat", "scaled_dot_product_attention"


class _Kind(enum.Enum):
    # It reads no values.
    QUERY = enum.auto()
    # It is recorded always, or if it reads a pending tensor or a weight, or only a pending one.
    IMPORTABLE = enum.auto()
    VIEW = enum.auto()
    PURE = enum.auto()
    # It may write to a tensor, or let its memory escape.
    OTHER = enum.auto()


@functools.lru_cache(maxsize=4096)
def _classify(function: Any) -> tuple[_Kind, str]:
    is_property = getattr(function, "__name__", None) == "__get__"
    name = getattr(function.__self__, "__name__", "") if is_property else name_function(function)
    if name in _QUERIES:
        return _Kind.QUERY, name
    if not is_pure(name) or (is_property and name not in PERMUTES):
        return _Kind.OTHER, name
    kind = _Kind.IMPORTABLE if is_importable(name) else _Kind.VIEW if name in VIEWS else _Kind.PURE
    return kind, name


def is_query(function: Any) -> bool:
    return _classify(function)[0] is _Kind.QUERY


def may_write(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    return _classify(function)[0] is _Kind.OTHER or writes_by_option(function, args, kwargs)


class _Unrecordable(Exception):
    pass


class Recorder(TorchFunctionMode):
    def __init__(self, scope: int) -> None:
        """`scope` tells the module from the others of its model."""
        self._scope = scope
        self._device = _core._cuda_getDevice() if torch.cuda._initialized else None
        self._start = self._ambient = Ambient(*read_ambient(self._device))
        # By the id of their tensors, which are held so that no other gets that id.
        self.weights: dict[int, tuple[Weight, Tensor]] = {}
        self.reports: list[Report] = []
        # The height of PyTorch's stack of modes while this one is on top.
        self._depth = _count_modes() + 1
        self._clear()

    def _clear(self) -> None:
        self._trace: Trace | None = None
        self._inputs: list[Tensor] = []
        self._references: dict[int, tuple[type, int]] = {}
        # The inputs and the pending tensors, by the numbers of their values.
        self._tensors: dict[int, Tensor] = {}

    def is_interrupted(self) -> bool:
        ambient = read_ambient(self._device)
        return ambient != self._start and Ambient(*ambient).is_nested_in(self._start)

    def take_method(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a pure method of a pending tensor. With None, the call takes its usual way."""
        is_on_top = _count_modes() == self._depth
        if is_on_top and read_ambient(self._device) == self._ambient and "out" not in kwargs:
            trace = self._add(func, args, kwargs)
            return trace and self._get_results(trace)
        return None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        (kind, name), kwargs = _classify(func), kwargs or {}
        if kind is _Kind.QUERY:
            with _core.DisableTorchFunction():
                return func(*args, **kwargs)
        if (ambient := read_ambient(self._device)) != self._ambient:
            self.flush()
            self._ambient = Ambient(*ambient)
        if self._ambient is not self._start and self._ambient.is_nested_in(self._start):
            return func(*args, **kwargs)
        has_options = kwargs or type(func) is _FUNCTION
        if kind is _Kind.OTHER or (has_options and writes_by_option(func, args, kwargs)):
            return self._write(func, name, args, kwargs)
        if name == "getitem" and (matrix := self._take_expert(*args)) is not None:
            return matrix
        if Pending not in types and not self._starts_recording(kind, args):
            return func(*args, **kwargs)
        if name in ("T", "mT"):
            trace = self._add(getattr, (args[0], name), kwargs)
        elif name in _CACHE_OPS and _is_for_cache(name, args, kwargs):
            trace = None
        else:
            trace = self._add(func, args, kwargs)
        if trace:
            return self._get_results(trace)
        self.flush()
        return func(*args, **kwargs)

    def _take_expert(self, stack: Tensor, index: Any) -> Tensor | None:
        """One matrix of a stack is a weight of its own, with its own scales."""
        known = self.weights.get(id(stack))
        if not (known and len(known[0].parts) == len(stack) > 1):
            return None
        if type(index) is Tensor and not index.ndim and index.dtype == torch.int64:
            index = int(index)
        if type(index) is not int:
            return None
        matrix = stack[index]
        self.weights[id(matrix)] = known[0].parts[index], matrix
        return matrix

    def _starts_recording(self, kind: _Kind, args: tuple[Any, ...]) -> bool:
        """Masks and positions are computed at once, since the code may branch on them."""
        if kind is _Kind.IMPORTABLE:
            return any(isinstance(each, Tensor) and each.is_floating_point() for each in args)
        return kind is _Kind.VIEW and bool(args) and id(args[0]) in self.weights

    def _encode_all(self, kind: type, values: Iterable[Any]) -> tuple[Any, ...]:
        """The key of a sequence of that kind."""
        keys: list[Any] = [kind]
        for each in values:
            if (kind := type(each)) is Pending:
                keys.append(each.value.reference)
            elif kind in _ATOMS:
                keys.append(each)
            elif kind is float or kind is bool:
                keys.append((kind, each))
            elif kind in _INPUTS:
                keys.append(self._references.get(id(each)) or self._add_input(each))
            elif kind is slice:
                keys.append(self._encode_all(kind, (each.start, each.stop, each.step)))
            elif kind in _SEQUENCES:
                keys.append(self._encode_all(kind, each))
            else:
                raise _Unrecordable
        return tuple(keys)

    def _step(self, key: Any) -> Trace:
        if (trace := self._trace) is None:
            trace = get_root((self._ambient[:2], torch.get_default_dtype()))
        if (child := trace.children.get(key, trace)) is trace:
            with _core.DisableTorchFunction():
                child = trace.extend(key)
        if child is None:
            raise _Unrecordable
        self._trace = child
        return child

    def _add_input(self, tensor: Tensor) -> tuple[type, int]:
        with _core.DisableTorchFunction():
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise _Unrecordable
            traits = read_traits(tensor)
        use = Use.UNQUANTIZED if type(tensor) is nn.Parameter else None
        if known := self.weights.get(id(tensor)):
            use = known[0].use
        reference = self._step((None, traits, use)).results[0].reference
        self._inputs.append(tensor)
        self._references[id(tensor)], self._tensors[reference[1]] = reference, tensor
        return reference

    def _add(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Trace | None:
        try:
            key: tuple[Any, ...] = func, self._encode_all(tuple, args)
            if kwargs:
                key += (*kwargs,), self._encode_all(tuple, kwargs.values())
            return self._step(key)
        except _Unrecordable:
            return None

    def _get_results(self, trace: Trace) -> Any:
        tensors, results = self._tensors, []
        for value in trace.results:
            # An op such as `contiguous` may return its argument.
            if (tensor := tensors.get(value.reference[1])) is None:
                tensor = tensors[value.reference[1]] = make_pending(value)
            results.append(tensor)
        return trace.pack(results) if trace.pack else results[0]

    def _write(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op in place on a pending tensor that has no views only gives it another value."""
        target = args[0] if args else None
        pure, options = None, kwargs
        if name.endswith("_") and is_importable(name[:-1]):
            pure = getattr(Tensor, name[:-1], None)
        elif kwargs.get("inplace") and is_importable(name):
            pure, options = func, kwargs | {"inplace": False}
        if pure and type(target) is Pending and (owner := target.value.owner) is not None:
            is_alone = all(
                each is target or each.value.owner != owner for each in find_held(self._tensors)
            )
            trace = self._add(pure, args, options) if is_alone else None
            if trace and trace.results[0].traits == target.value.traits:
                del self._tensors[target.value.reference[1]]
                target.value = trace.results[0]
                self._tensors[target.value.reference[1]] = target
                return target
        if pure and id(target) in self._references and self._ambient.has_gradients:
            # A plan may keep for its backward pass an input that PyTorch would not have kept.
            self._inputs = [each.clone() if each is target else each for each in self._inputs]
        self.flush()
        return func(*args, **kwargs)

    def flush(self) -> None:
        """Runs what has been recorded."""
        if (trace := self._trace) is None:
            return None
        inputs, held = self._inputs, recycle(self._tensors)
        self._clear()
        if not (held or thread_state.replay):
            return None
        with _core.DisableTorchFunction():
            if (ambient := read_ambient(self._device)) == self._ambient:
                return self._run(trace, inputs, held)
            stream = None
            if self._ambient.stream is not None and ambient[-1] != self._ambient.stream:
                stream = torch.cuda.get_stream_from_external(self._ambient.stream, self._device)
            with restore(self._ambient, stream):
                return self._run(trace, inputs, held)

    def _choose_results(self, trace: Trace, held: list[Pending]) -> tuple[int, ...]:
        """A checkpoint must repeat its plans, although hooks hold fewer tensors the second time."""
        results = tuple(sorted(each.value.reference[1] for each in held))
        if self._ambient.saving_hooks is None:
            return results
        key = self._scope, len(trace.values), self._ambient.has_gradients
        return tuple(sorted({*results, *repeat_choice(key, results)}))

    def _run(self, trace: Trace, inputs: list[Tensor], held: list[Pending]) -> None:
        if not (results := self._choose_results(trace, held)):
            return
        forms = tuple([find_form(inputs[at]) for at in trace.list_masks()])
        program = trace.get_program(results, forms)
        weights = [known and known[0] for known in map(self.weights.get, map(id, inputs))]
        own = next((weight.setting for weight, _ in self.weights.values()), None)
        tensors = program.run(inputs, weights, own)
        self.reports.append(program.report(weights, own))
        known = [*map(id, inputs), *map(id, tensors)]
        for pending in held:
            real = tensors[results.index(pending.value.reference[1])]
            # Only a tensor that nothing else refers to can give up its insides.
            if known.count(id(real)) > 1 or real._use_count() > 1:
                real = torch.ops.aten.alias.default(real)
            fill(pending, real)


def _is_for_cache(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Decoding has new sizes in each step, but only in these ops, which no plan takes."""
    if name == "scaled_dot_product_attention":
        return bool(args) and args[0].ndim > 1 and args[0].shape[-2] == 1
    if name != "cat" or not args or not args[0]:
        return False
    first, axis = args[0][0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    is_past = type(first) is Tensor and first.ndim > 2 and first.numel() > 0
    return is_past and axis in (-2, first.ndim - 2)


def _flush_before(unwrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(unwrap)
    def flush_and_unwrap(args: Any) -> Any:
        if active.recorder:
            active.recorder.flush()
        return unwrap(args)

    return flush_and_unwrap


@functools.cache
def watch_autograd_functions() -> None:
    """`Function.apply` takes its arguments' history at once, and has no hook but this call."""
    functorch_utils.unwrap_dead_wrappers = _flush_before(functorch_utils.unwrap_dead_wrappers)  # type: ignore[assignment]
