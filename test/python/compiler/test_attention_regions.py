"""Attention's regions outside the kernels: in sharding, and from Python."""

import dataclasses

import numpy as np
import pytest

from attention_cases import CASES
from harness import assert_close
from te_mlir import ir
from te_mlir.dialects import arith, func, te


@pytest.mark.parametrize("flag", ["--tp", "--cp"])
@pytest.mark.parametrize("name", ["alibi", "bias", "boolean mask", "mask for each head"])
def test_captures_follow_the_heads(cpu, rng, name, flag):
    case = dataclasses.replace(CASES[name], heads=4, kv_heads=2, size=8, value_size=8, dtype="f32")
    case = dataclasses.replace(case, queries=152, keys=140, trained=True)
    text, inputs = case.text, case.draw(rng)
    # A sharded program runs at its bounds.
    text = text.replace("batch: 4", f"batch: {case.batch}").replace("sequences: 64", "sequences: 2")
    text = text.replace("queries: 2048", f"queries: {case.queries}")
    text = text.replace("keys: 2048", f"keys: {case.keys}")
    whole, sharded = cpu.run(text, inputs), cpu.run(text, inputs, flag, 2)
    for key in whole:
        assert_close(sharded[key], whole[key], 1e-6, key)


def test_python_builds_the_regions(cpu, rng):
    with ir.Context(), ir.Location.unknown():
        f32, i32 = ir.F32Type.get(), ir.IntegerType.get_signless(32)
        tokens, statistics = te.tensor_type([1, 4, 8], f32), te.tensor_type([1, 1, 4], f32)
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            forward = func.FuncOp("forward", ([tokens], [tokens]))
        with ir.InsertionPoint(forward.add_entry_block()):
            operands = [*forward.arguments] * 3
            config = te.AttentionAttr.get(1, 1)
            op = te.AttentionOp(tokens, statistics, *operands, config, num_bodies=2)
            with ir.InsertionPoint(op.bodies[0].blocks.append(f32, i32, i32)):
                te.yield_([arith.constant(ir.FloatAttr.get(f32, 0.0))])
            with ir.InsertionPoint(mask := op.bodies[1].blocks.append(i32, i32)):
                te.yield_([arith.cmpi(arith.CmpIPredicate.ne, *mask.arguments)])
            func.return_([op.output])
        forward.arg_attrs, forward.result_attrs = [te.port("x")], [te.port("y")]
        text = str(module)
    x = rng.standard_normal((1, 4, 8), np.float32)
    y = cpu.run(text, {"x": x}, "--inference")["y"]
    assert_close(y, (x.sum(1, keepdims=True) - x) / 3, 1e-6)
