"""The kinds of remarks, and what goes by them."""

import pytest

import te_mlir
from harness import EXAMPLES, PROGRAMS, run
from te_mlir import ir
from te_mlir.common._plans import warn_of_fallbacks
from te_mlir.passmanager import PassManager

LINEAR = (PROGRAMS / "linear.mlir").read_text()


def forward(body, result="!x"):
    header = "!x = tensor<2x16x32xf32>\nfunc.func @forward(%0: !x, %seed: tensor<2xi64>)"
    return f"{header} -> {result} {{\n{body}\nreturn %y : {result}\n}}"


ATTENTION = forward(
    """%y, %lse = te.attention %0, %0, %0 <heads = 2, kv_heads = 2>
           : (!x, !x, !x) -> (!x, tensor<2x2x16xf32>)"""
)
CHAIN = forward(
    "\n".join(f"%{n + 1} = te.add %{n}, %0 : (!x, !x) -> !x" for n in range(70)).replace(
        "%70", "%y"
    )
)
DROPOUT = forward("%y = te.dropout %0, %seed {rate = 0.5 : f32} : (!x, tensor<2xi64>) -> !x")

# A program and options that give remarks of one kind, and the flag that refuses those.
CASES = {
    "declined_fusion": (CHAIN, "inference", "require-fusion"),
    "library_gemm": (
        LINEAR,
        "recipe=current target=sm_89 gemms=alone,columns=256",
        "require-fusion",
    ),
    "emulation": (LINEAR, "recipe=current target=sm_80", "require-native"),
    "fallback": (ATTENTION, "inference", "require-native"),
    "widening": (LINEAR, "recipe=current target=sm_100a gemms=alone", None),
    "other": (DROPOUT, "inference", None),
}


def run_pipeline(source, options):
    with ir.Context():
        module = ir.Module.parse(source)
        return PassManager.parse(f"builtin.module(te-pipeline{{{options}}})").run(module.operation)


@pytest.mark.parametrize("kind", CASES)
def test_a_flag_refuses_its_kinds_and_lets_the_others_through(kind):
    source, options, refuser = CASES[kind]
    remarks = run_pipeline(source, options)
    assert {remark.kind for remark in remarks} == {kind}
    for flag in ("require-fusion", "require-native"):
        if flag != refuser:
            assert len(run_pipeline(source, f"{options} {flag}")) == len(remarks)
            continue
        with pytest.raises(ir.MLIRError) as failure:
            run_pipeline(source, f"{options} {flag}")
        (error,) = failure.value.error_diagnostics
        assert (error.kind, error.message) == (None, f"--{flag} is set, but {remarks[0].message}")


def test_sharding_says_what_it_leaves_whole_or_exposed():
    llama = EXAMPLES / "small-llama.json"
    block = run("te-translate", "--import-hf-config", llama, "--batch=1", "--seq=64").stdout
    remarks = run_pipeline(block, "recipe=block tp=2 sequence-parallel")
    assert {"sharding", "declined_overlap"} <= {remark.kind for remark in remarks}


def test_the_frontends_warn_of_what_is_slow(recwarn):
    program = te_mlir.compile(LINEAR, target="sm_80", recipe="current")
    assert [remark["kind"] for remark in program.report["remarks"]] == 3 * ["emulation"]
    kinds = ("declined_fusion", "emulation", "fallback", "tuning", "widening")
    program.report["remarks"] = [{"kind": kind, "message": str(n)} for n, kind in enumerate(kinds)]
    warn_of_fallbacks(program)
    assert [str(warning.message) for warning in recwarn] == [f"te_mlir: {n}" for n in (1, 2, 4)]
