"""te_mlir.ir, its dialects and passes, te_mlir.compile and te_mlir.runtime."""

import copy
import gc
import inspect
import io
import json
import re
import resource
import subprocess
import sys

import numpy as np
import pytest

import te_mlir
from harness import EXAMPLES
from harness.backends import why_no_gpu
from te_mlir import ir
from te_mlir.dialects import arith, func, math, te
from te_mlir.passmanager import PassManager


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def build_linear(outputs=5):
    """Returns the module, and the line of its dense op."""
    with ir.Context(), ir.Location.unknown():
        f32 = ir.F32Type.get()
        x, y = (te.tensor_type([("tokens", 8), width], f32) for width in (3, outputs))
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            forward = func.FuncOp("forward", ([x, ir.RankedTensorType.get([5, 3], f32)], [y]))
        forward.arg_attrs = [te.port("x"), te.port("w", te.Role.Parameter)]
        forward.result_attrs = [te.port("y")]
        with ir.InsertionPoint(forward.add_entry_block()):
            line = inspect.currentframe().f_lineno + 1
            func.return_([te.dense(y, *forward.arguments, [1], [1], layer="fc")])
    return module, line


def test_import_loads_no_framework_and_no_cuda():
    code = """
import sys, te_mlir, te_mlir.common.recipe, te_mlir.dialects.te, te_mlir.passmanager
print(sorted({"jax", "numpy", "torch"} & set(sys.modules)))
print([line for line in open("/proc/self/maps") if "libcu" in line or "libnv" in line])"""
    assert python(code).communicate()[0] == "[]\n[]\n"


def test_built_ops_read_back_as_their_classes():
    module, _ = build_linear()
    gc.collect()
    (forward,) = module.body.operations
    dense, terminator = forward.entry_block
    assert isinstance(forward, func.FuncOp)
    assert isinstance(dense, te.DenseOp)
    assert (dense.layer.value, list(dense.input_contracting), dense.bias) == ("fc", [1], None)
    assert dense.input == forward.arguments[0]
    assert terminator.operands[0].owner == dense
    assert te.get_shape(dense.result.type) == [("tokens", 8), 5]
    assert str(ir.Module.parse(str(module), ir.Context())) == str(module)


def test_primitives_are_built_with_bodies_and_inferred_types(rng):
    with ir.Context():
        f32 = ir.F32Type.get()
        rows = te.tensor_type([("tokens", 8), 6], f32)
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            forward = func.FuncOp("forward", ([rows], [rows]))
        forward.arg_attrs, forward.result_attrs = [te.port("x")], [te.port("y")]
        with ir.InsertionPoint(forward.add_entry_block()):
            (x,) = forward.arguments
            largest = te.reduce(te.Reduction.Max, x, te.ReductionScope.PerRow, width=3)
            assert te.get_shape(largest.type) == [("tokens", 8), 2]
            op = te.MapOp([rows], [x, largest])
            with ir.InsertionPoint(body := op.region.blocks.append(f32, f32)):
                a, b = body.arguments
                is_below = arith.cmpf(arith.CmpFPredicate.OLT, a, b)
                power = arith.divf(math.exp(a), math.exp(b), fastmath="afn")
                half = arith.constant(ir.FloatAttr.get(f32, 0.5))
                te.yield_([arith.select(is_below, power, half)])
            with pytest.raises(ir.MLIRError, match="width is 0"):
                te.reduce(te.Reduction.Max, x, te.ReductionScope.PerRow, width=0)
            with pytest.raises(ir.MLIRError, match="takes tensors"):
                te.gather_rows(a, a)
            func.return_([op.result])
    assert "fastmath<afn>" in str(module)
    x, y = rng.standard_normal((4, 6), np.float32), np.zeros((4, 6), np.float32)
    te_mlir.compile(module, target="cpu", inference=True).run("forward", {"x": x, "y": y})
    gaps = x - x.reshape(4, 2, 3).max(2).repeat(3, 1)
    np.testing.assert_allclose(y, np.where(gaps < 0, np.exp(gaps), 0.5), rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda x, _: te.reduce(te.Reduction.Sum, x, te.ReductionScope.PerRow),
            "a name and a bound",
        ),
        (lambda x, i: te.gather_rows(x, i), "a name and a bound"),
        (lambda *_: ir.Operation.create("te.reduce", infer_type=True), "1 operands, not 0"),
        (lambda _, i: ir.Operation.create("te.reduce", operands=[i], infer_type=True), "kind"),
        (lambda *_: ir.Operation.create("te.map", regions=1, infer_type=True), "without a body"),
    ],
)
def test_types_that_cannot_be_inferred(build, message):
    with ir.Context():
        types = [ir.Type.parse("tensor<?x64xf32>"), ir.Type.parse("tensor<4xi32>")]
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            forward = func.FuncOp("forward", (types, []))
        with (
            ir.InsertionPoint(forward.add_entry_block()),
            pytest.raises(ir.MLIRError, match=message),
        ):
            build(*forward.arguments)


def test_types_and_attributes():
    with ir.Context():
        codes = ir.RankedTensorType.get([64, 32], ir.Float8E4M3FNType.get())
        made = te.QuantizedType.get(
            codes, te.Direction.Rowwise, (1, 32), ir.Float8E8M0FNUType.get()
        )
        parsed = ir.Type.parse(str(made))
        assert (parsed, parsed.codes, parsed.block) == (made, codes, (1, 32))
        assert isinstance(parsed.scale_type, ir.Float8E8M0FNUType)
        assert te.RecipeAttr.get("current", epsilon=1e-12, power_of_two=True).kind == "current"
        assert ir.IntegerAttr.get(ir.IntegerType.get_signless(64), -3).value == -3
        assert ir.DictAttr.get({"a": ir.BoolAttr.get(True)})["a"].value is True
        with pytest.raises(ValueError, match="cannot cast"):
            te.QuantizedType(codes)
        with pytest.raises(ir.MLIRError, match="margin"):
            te.RecipeAttr.get("current", margin=2)


def test_errors_name_the_python_line():
    module, line = build_linear(outputs=6)
    with pytest.raises(ir.MLIRError, match=f'test_bindings.py":{line}:') as raised:
        module.operation.verify()
    assert "te.dense" in raised.value.error_diagnostics[0].message
    with pytest.raises(te_mlir.CompileError, match=f'test_bindings.py":{line}:'):
        te_mlir.compile(module, target="cpu")


def test_misuse_raises():
    (first, _), (second, _) = build_linear(), build_linear()
    foreign = first.body.operations[0].arguments[0]
    own = second.body.operations[0].arguments[0]
    with second.context, ir.InsertionPoint.at_block_terminator(own.owner):
        with pytest.raises(ValueError, match="another Context"):
            te.copy(foreign.type, own)
        with pytest.raises(ValueError, match="module that defines it"):
            te.copy(own.type, foreign)
        with pytest.raises(TypeError, match="expected a Value"):
            te.copy(own.type, 3)
    with pytest.raises(RuntimeError, match="needs a Context"):
        ir.F32Type.get()


def test_owners_of_native_objects_are_not_copied():
    with ir.Context() as context:
        module, manager, type_ = ir.Module.create(), PassManager(), ir.F32Type.get()
    for duplicate, originals in ((copy.copy, [context, manager]), (copy.deepcopy, [module, type_])):
        for original in originals:
            with pytest.raises(TypeError, match="cannot be copied"):
                duplicate(original)


def test_passes():
    module, _ = build_linear()
    before = module.body.operations[0]
    with module.context:
        with pytest.raises(ValueError, match="no-such-pass"):
            PassManager.parse("builtin.module(no-such-pass)")
        with pytest.raises(ir.MLIRError, match="run te-lower-dense"):
            PassManager.parse("builtin.module(te-autodiff)").run(module.operation)
        manager = PassManager("builtin.module")
        manager.add("te-lower-dense,te-autodiff,te-split-step")
        manager.run(module.operation)
    assert [entry.sym_name.value for entry in module.body] == ["forward", "backward"]
    with pytest.raises(RuntimeError, match="a pass has run"):
        str(before)


def test_compile_takes_every_form_of_source(tmp_path):
    module, _ = build_linear()
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    (tmp_path / "linear.mlirbc").write_bytes(bytecode.getvalue())
    expected = te_mlir.compile(module, target="cpu").ir
    for source in (str(module), bytecode.getvalue(), tmp_path / "linear.mlirbc"):
        assert te_mlir.compile(source, target="cpu").ir == expected
    config = json.loads((EXAMPLES / "small-llama.json").read_text())
    assert te_mlir.compile(config, target="cpu", batch=2, seq=8).bounds == {"batch": 2, "seq": 8}
    with pytest.raises(te_mlir.CompileError, match="--margin needs --recipe delayed"):
        te_mlir.compile(module, target="cpu", margin=1)
    with pytest.raises(te_mlir.CompileError, match="--deterministic has no effect"):
        te_mlir.compile(module, target="cpu", deterministic=True)


def test_compile_takes_a_module_of_another_mlir():
    other = pytest.importorskip("jaxlib.mlir.ir")
    module, _ = build_linear()
    generic = module.operation.get_asm(print_generic_op_form=True)
    expected = te_mlir.compile(module, target="cpu").ir
    with other.Context() as context:
        context.allow_unregistered_dialects = True
        parsed = other.Module.parse(generic)
        # Operation.create gives an op no properties, but attributes, which follow its region.
        moved = re.sub(r"<(\{.*\})> (\(\{(?s:.*?)\}\))", r"\2 \1", generic)
        created = other.Module.parse(re.sub(r"<(\{.*\})>", r"\1", moved))
    bytecode = io.BytesIO()
    created.operation.write_bytecode(bytecode)
    for source in (parsed, str(parsed), created, bytecode.getvalue()):
        assert te_mlir.compile(source, target="cpu").ir == expected


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "delayed", "reuse_weights": True, "stats": True},
        {"recipe": "nvfp4", "inference": True},
    ],
)
def test_artifact_and_interpreter_describe_the_same_tensors(tmp_path, options):
    compiled = te_mlir.compile(build_linear()[0], **options)
    compiled.save(tmp_path / "linear.tem")
    interpreted = te_mlir.runtime.load(tmp_path / "linear.tem", device="cpu")
    assert compiled.report["launches"] > 0
    assert (compiled.tensors, compiled.bounds) == (interpreted.tensors, interpreted.bounds)
    with pytest.raises(ValueError, match="damaged"):
        te_mlir.runtime.load((tmp_path / "linear.tem").read_bytes()[:-8])


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "linear.tem"
    path.write_bytes(b"earlier")
    path.chmod(0o600)
    program = te_mlir.compile(build_linear()[0], inference=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            program.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]
    program.save(path)
    assert (te_mlir.runtime.load(path).ir, path.stat().st_mode & 0o777) == (program.ir, 0o600)


def test_run_on_dlpack_tensors(device, rng):
    torch = pytest.importorskip("torch")

    def place(array):
        return torch.from_numpy(array).to(device)

    target = "cpu" if device == "cpu" else "sm_90a"
    program = te_mlir.compile(build_linear()[0], target=target)
    x, w, dy = (rng.standard_normal(shape, np.float32) for shape in ((7, 3), (5, 3), (7, 5)))
    expected = {"y": x @ w.T, "grad.x": dy @ w, "grad.w": dy.T @ x}
    arrays = {"x": x, "w": w, "grad.y": dy} | {k: np.zeros_like(v) for k, v in expected.items()}
    tensors = {name: place(array) for name, array in arrays.items()}
    sizes = {"saved": program.saved_bytes, "workspace": program.workspace_bytes}
    arenas = {name: place(np.empty(size, np.uint8)) for name, size in sizes.items()}
    for entry in ("forward", "backward"):
        program.run(entry, tensors, **arenas)
    for name, array in expected.items():
        np.testing.assert_allclose(tensors[name].cpu(), array, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((3, 4), np.float32).T}, "pass a dense row-major copy"),
        ({"x": np.ones((4, 3), np.float64)}, r"must be f32 \[4, 3\]"),
        ({"y": np.ones((3, 5), np.float32)}, r"must be f32 \[4, 5\]"),
        ({"y": np.frombuffer(bytes(80), np.float32).reshape(4, 5)}, "read-only"),
        ({"x": np.ones((9, 3), np.float32), "y": np.ones((9, 5), np.float32)}, "for 0 to 8"),
        ({"x": [1.0]}, "DLPack"),
        ({"z": np.ones(1)}, "no tensor 'z'"),
    ],
)
def test_run_refuses(change, message):
    program = te_mlir.compile(build_linear()[0], target="cpu", inference=True)
    shapes = {"x": (4, 3), "w": (5, 3), "y": (4, 5)}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        program.run("forward", tensors | change)
    assert (tensors["y"] == 1).all()


def test_a_missing_driver_is_named():
    if why_no_gpu() != "no CUDA driver on this machine":
        pytest.skip("this machine has a CUDA driver")
    program = te_mlir.compile(build_linear()[0], inference=True)
    with pytest.raises(RuntimeError, match=r"driver for CUDA 13.*libcuda\.so"):
        program.load()


@pytest.mark.slow
def test_processes_share_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    code = """
import pathlib, sys, te_mlir
te_mlir.compile(pathlib.Path(sys.argv[1]), recipe="delayed", inference=True).save(sys.argv[2])"""
    outputs = [tmp_path / f"{index}.tem" for index in range(8)]
    processes = [python(code, EXAMPLES / "linear.mlir", output) for output in outputs]
    assert [process.communicate()[0] or process.returncode for process in processes] == [0] * 8
    assert len({output.read_bytes() for output in outputs}) == 1
    assert any((tmp_path / "cache").iterdir())
