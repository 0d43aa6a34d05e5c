"""The region of scores outside the kernels: in sharding, and from Python."""

import dataclasses

import numpy as np
import pytest

from attention_cases import CASES
from harness import assert_close
from te_mlir import ir
from te_mlir.dialects import arith, func, te


@pytest.mark.parametrize("flag", ["--tp", "--cp"])
@pytest.mark.parametrize("name", ["alibi", "bias", "boolean mask"])
def test_captures_follow_the_heads(cpu, rng, name, flag):
    case = dataclasses.replace(CASES[name], heads=4, kv_heads=2, size=8, value_size=8, dtype="f32")
    case = dataclasses.replace(case, queries=(case.queries + 3) // 4 * 4)
    text, inputs = case.text, case.draw(rng)
    # A sharded program runs at its bounds.
    text = text.replace("batch: 4", f"batch: {case.batch}").replace("sequences: 64", "sequences: 2")
    text = text.replace("queries: 2048", f"queries: {case.queries}")
    text = text.replace("keys: 2048", f"keys: {case.keys}")
    whole, sharded = cpu.run(text, inputs), cpu.run(text, inputs, flag, 2)
    for key in whole:
        assert_close(sharded[key], whole[key], 1e-6, key)


def test_python_builds_a_region(cpu, rng):
    with ir.Context(), ir.Location.unknown():
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        tokens, statistics = te.tensor_type([1, 4, 8], f32), te.tensor_type([1, 1, 4], f32)
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            forward = func.FuncOp("forward", ([tokens], [tokens]))
        with ir.InsertionPoint(forward.add_entry_block()):
            operands = [*forward.arguments] * 3
            config = te.AttentionAttr.get(1, 1)
            op = te.AttentionOp(tokens, statistics, *operands, config, num_scores=1)
            with ir.InsertionPoint(op.scores[0].blocks.append(f32, i32, i32)):
                te.yield_([arith.constant(f32, 0.0)])
            func.return_([op.output])
        forward.arg_attrs, forward.result_attrs = [te.port("x")], [te.port("y")]
        text = str(module)
    x = rng.standard_normal((1, 4, 8), np.float32)
    y = cpu.run(text, {"x": x}, "--inference")["y"]
    assert_close(y, x.mean(1, keepdims=True).repeat(4, 1), 1e-6)
