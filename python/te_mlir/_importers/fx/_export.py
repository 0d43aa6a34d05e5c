"""Imports a program of `torch.export` as a whole, for `te_mlir.compile`."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Interpreter, Node
from torch.fx.node import map_arg

from te_mlir import ir
from te_mlir._importers.fx._attention import find_masks
from te_mlir._importers.fx._masks import read_form
from te_mlir._importers.fx._nodes import get_name, get_shape, get_value, is_tensor
from te_mlir._importers.fx._partition import import_graph, run_plan
from te_mlir._importers.fx._raise import Use
from te_mlir._importers.fx._spec import RegionSpec
from te_mlir._native import CompileError
from te_mlir.common._graph import Graph as ProgramGraph
from te_mlir.common._graph import Operand
from te_mlir.dialects import arith, te

# The program holds what the model computes from its buffers alone, such as RoPE's tables.
_LARGEST_CONSTANT = 1 << 20


def _refuse(reason: str) -> CompileError:
    return CompileError(f"the exported program does not import whole: {reason}")


def _fold_constants(program: ExportedProgram) -> tuple[Graph, dict[Node, str], dict[Node, Tensor]]:
    """A copy of the graph, the names of the caller's inputs, and the values of the others."""
    graph, copies = Graph(), dict[Node, Node]()
    names, values = dict[Node, str](), dict[Node, Any]()
    specs = iter(program.graph_signature.input_specs)
    held, interpreter = (
        {**program.state_dict, **program.constants},
        Interpreter(program.graph_module),
    )
    interpreter.env = values
    constants: dict[Node, Tensor] = {}

    def translate(node: Node) -> Any:
        if node in values and not isinstance(values[node], Tensor):
            return values[node]
        if node not in copies:
            with graph.inserting_before(None):
                copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"], constants[copies[node]] = get_value(node), values[node]
        return copies[node]

    for node in program.graph.nodes:
        spec = next(specs) if node.op == "placeholder" else None
        if spec and spec.kind in (InputKind.PARAMETER, InputKind.USER_INPUT):
            copies[node] = graph.node_copy(node)
            names[copies[node]] = spec.target or node.name
            if spec.kind == InputKind.PARAMETER:
                copies[node].meta["use"] = Use.DEFAULT
        elif spec:
            values[node] = held[spec.target]
        elif get_name(node).startswith("_assert"):
            continue
        elif node.op != "output" and all(each in values for each in node.all_input_nodes):
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise _refuse(f"{node.target} draws random numbers")
            with torch.no_grad():
                values[node] = interpreter.run_node(node)
        else:
            copies[node] = graph.node_copy(node, translate)
    return graph, names, constants


def _spread_lookups(graph: Graph, constants: dict[Node, Tensor]) -> None:
    """Positions are looked up for each sequence, since no op broadcasts along a batch."""
    for node in [each for each in graph.nodes if get_name(each) == "embedding"]:
        indices: Any = node.args[1]
        readers = [user for each in (node, *node.users) for user in each.users if is_tensor(user)]
        shape = max((get_shape(each) for each in (node, *readers)), key=math.prod)
        if indices in constants and shape != get_shape(node) and shape[-1] == get_shape(node)[-1]:
            with graph.inserting_before(None):
                spread = graph.placeholder(f"{indices.name}_spread")
            spread.meta["val"] = constants[spread] = constants[indices].expand(shape[:-1])
            node.replace_input_with(indices, spread)
            for each in (node, *(user for user in node.users if get_name(user) == "to")):
                each.meta["val"] = get_value(each).expand(shape).contiguous()


def _write_constant(tensor: Tensor, dtype: str) -> Any:
    if tensor.numel() > _LARGEST_CONSTANT:
        raise _refuse(f"it computes a constant of {list(tensor.shape)}; make that an input")
    f32, shape = ir.F32Type.get(), list(tensor.shape)
    result = te.tensor_type(shape, ir.Type.parse(dtype))
    if dtype == "i32":
        if (tensor == tensor.max()).all():
            return te.constant(result, ir.IntegerAttr.get(result.element_type, int(tensor.max())))
        for axis, size in enumerate(shape):
            if (tensor.movedim(axis, -1) == torch.arange(size, device=tensor.device)).all():
                return te.iota(result, axis)
        raise _refuse("it has constant indices that do not just count; make them an input")
    element = f32 if dtype == "i1" else result.element_type
    listed = ir.DenseF32ArrayAttr.get(tensor.flatten().float().tolist())
    flat = te.constant(te.tensor_type([tensor.numel()], element), listed)
    numbers = te.reshape(te.tensor_type(shape, element), flat)
    if dtype != "i1":
        return numbers
    op = te.MapOp([result], [numbers])
    body = op.region.blocks.append(f32)
    with ir.InsertionPoint(body):
        zero = arith.constant(ir.FloatAttr.get(f32, 0.0))
        te.yield_([arith.cmpf(arith.CmpFPredicate.ONE, body.arguments[0], zero)])
    return op.result


class _ExportGraph(ProgramGraph):
    """Its operands are the model's inputs and parameters under their own names, or constants."""

    def __init__(self, ports: Mapping[str, Operand], sources: Mapping[str, Any]) -> None:
        super().__init__(list(ports.values()), "f32", None)
        self._sources = sources

    def treat_as_input(self, name: str) -> None:
        """An artifact's caller knows when it has changed a parameter."""

    def get_raw(self, name: str) -> Any:
        if name == "seed":
            return super().get_raw(name)
        source, shape, dtype = self._sources[name]
        if isinstance(source, Tensor):
            return _write_constant(source, dtype)
        value = super().get_raw(source)
        return te.reshape(te.tensor_type(shape, value.type.element_type), value)


def _describe_dim(program: ExportedProgram, size: Any) -> te.Dim:
    if isinstance(size, int):
        return size
    symbol = size.node.expr
    if not symbol.is_Symbol or not program.range_constraints[symbol].upper.is_Integer:
        raise _refuse(
            f"the dynamic size {symbol} needs a `max`, and may not be derived from another"
        )
    return str(symbol), int(program.range_constraints[symbol].upper)


def _trace_back(node: Any, steps: tuple[str, ...]) -> Any:
    """To the tensor that the plan reads or gives, if those steps are all that was done to it."""
    while get_name(node) in steps:
        node = node.args[0]
    return node


def import_program(program: ExportedProgram) -> ir.Module:
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise _refuse("it writes to a buffer or an input")
    graph, names, constants = _fold_constants(program)
    _spread_lookups(graph, constants)
    for mask in constants.keys() & set(find_masks(graph)):
        mask.meta["mask"] = read_form(constants[mask])
    inputs = graph.find_nodes(op="placeholder")
    imported = import_graph(
        graph, is_model=any(get_name(each) == "embedding" for each in graph.nodes), is_whole=True
    )
    if left := {f"{note.op} ({note.reason})": None for note in imported.notes if note.plan is None}:
        raise _refuse(f"PyTorch would have to run {', '.join(left)}")
    calls = imported.graph.find_nodes(op="call_function", target=run_plan)
    if len(calls) != 1:
        raise _refuse(f"its tensors lie in ways that need {len(calls)} plans")

    # The steps on the way in show the operands' shapes, and give the constants' values.
    originals = dict(zip(imported.graph.find_nodes(op="placeholder"), inputs, strict=True))
    spec, ports, sources = imported.plans[0].spec, {"seed": Operand("seed", (2,), "i64")}, {}
    dtypes = {op.options[0]: op.dtype for op in spec.ops if op.kind == "operand"}

    def evaluate(node: Node) -> Any:
        if node in originals:
            return constants.get(originals[node], get_value(originals[node]))
        first, *args = map_arg(node.args, evaluate)
        return (
            getattr(first, node.target)(*args)
            if isinstance(node.target, str)
            else node.target(first, *args)
        )

    for (name, _), operand in zip(spec.operands, calls[0].args[1:], strict=True):
        tensor, root = (
            evaluate(operand),
            originals.get(_trace_back(operand, ("reshape", "view", "to"))),
        )
        shape = [_describe_dim(program, size) for size in get_shape(tensor)]
        if root in names:
            own, is_input = get_value(root), "use" not in root.meta
            dims = tuple(_describe_dim(program, size) for size in get_shape(own))
            wanted = own.is_floating_point() and (
                is_input or program.state_dict[names[root]].requires_grad
            )
            ports[names[root]] = Operand(names[root], dims, dtypes[name], wanted, is_input)
        elif isinstance(tensor, torch._subclasses.FakeTensor):
            raise _refuse("an input would have to be transposed, cut or broadcast first")
        sources[name] = names.get(cast(Node, root), tensor), shape, dtypes[name]
    return _write_program(program, spec, ports, sources, imported.graph, graph)


def _write_program(
    program: ExportedProgram,
    spec: RegionSpec,
    ports: Mapping[str, Operand],
    sources: Mapping[str, Any],
    rest: Graph,
    graph: Graph,
) -> ir.Module:
    with ir.Context(), ir.Location.name("torch.export"):
        writer = _ExportGraph(ports, sources)
        with ir.InsertionPoint(writer.body):
            results, outputs = list(spec.build(writer).values()), dict[str, Any]()
            returned: list[Any] = [each.output_node().args[0] for each in (rest, graph)]
            pairs = zip(*returned, strict=True)
            for own, original in (pair for pair in pairs if pair[0] is not None):
                item = _trace_back(own, ("reshape", "clone"))
                if item.target != "__getitem__":
                    raise _refuse("a result would have to be transposed, cut or broadcast")
                value = results[item.args[1]]
                shape = [_describe_dim(program, size) for size in get_shape(original)]
                reshaped = te.reshape(te.tensor_type(shape, value.type.element_type), value)
                outputs[f"y{len(outputs) or ''}"] = reshaped
            return writer.finish(outputs)
