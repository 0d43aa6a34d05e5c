"""Builds a normalized linear layer as IR, compiles it for FP8, and runs a step on NumPy arrays."""

import numpy as np

import te_mlir
from te_mlir import ir
from te_mlir.dialects import func, te

with ir.Context():
    f32 = ir.F32Type.get()
    x_type, y_type = (te.tensor_type([("tokens", 128), width], f32) for width in (64, 32))
    parameter_types = [ir.RankedTensorType.get(shape, f32) for shape in ([64], [32, 64])]

    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        forward = func.FuncOp("forward", ([x_type, *parameter_types], [y_type]))
    forward.arg_attrs = [te.port("x"), te.port("gamma", "parameter"), te.port("w", "parameter")]
    forward.result_attrs = [te.port("y")]
    with ir.InsertionPoint(forward.add_entry_block()):
        x, gamma, weight = forward.arguments
        normed = te.norm(x_type, te.NormKind.Rms, x, gamma)
        func.return_([te.dense(y_type, normed, weight, [1], [1], layer="fc")])
print(module)

program = te_mlir.compile(module, target="cpu", recipe="current")
random = np.random.default_rng(0)
tensors = {
    name: random.standard_normal([10 if n == "tokens" else int(n) for n in info.shape], np.float32)
    for name, info in program.tensors.items()
}
saved = np.empty(program.saved_bytes, np.uint8)
program.run("forward", tensors, saved=saved)
program.run("backward", tensors, saved=saved)

rows = tensors["x"] / np.sqrt(np.mean(tensors["x"] ** 2, 1, keepdims=True)) * tensors["gamma"]
for name, exact in (("y", rows @ tensors["w"].T), ("grad.w", tensors["grad.y"].T @ rows)):
    print(f"{name}: {np.linalg.norm(tensors[name] - exact) / np.linalg.norm(exact):.1%} from FP32")
