"""What every activation of the dialect gets without a line of its own: fusion, and the importer.

Their values and gradients are in test_gradients.py, and their kernels in test_kernels.py.
"""

import json
import re

import pytest

from harness import MODELS, run, source_file
from kernel_cases import GATED, PLAIN
from program_builder import Program
from te_mlir.common._activations import ACTIVATION_PAIRS


def mlps(kinds):
    program = Program(rows=256)

    def dense(x, name, columns):
        weight = program.parameter(name, [columns, 128], "bf16", scale=0.15)
        return program.op("dense @ contract [1] x [1]", [x, weight], x.type.with_columns(columns))

    for kind in kinds:
        x = program.input(f"{kind}.x", ["rows", 128], "bf16")
        wide = dense(x, f"{kind}.up", 256 if kind in GATED else 128)
        hidden = program.op(f"activation {kind} $", [wide], x.type)
        program.output(kind, dense(hidden, f"{kind}.down", 128))
    return program


def plan_launches(source, options):
    """The ops of each launch."""
    plan = run("te-opt", source, f"--te-pipeline={options}").stdout
    return [set(json.loads(ops)) for ops in re.findall(r"fused = (\[.*?\])", plan)]


@pytest.mark.parametrize(
    ("recipe", "casts"),
    [
        ("bf16", ""),
        ("delayed", "amax quantize"),
        ("current", "amax quantize"),
        ("block", "block_quantize"),
        ("mxfp8", "block_quantize"),
        ("nvfp4", "amax block_quantize"),
    ],
)
def test_fuses_with_casts_and_gemms(tmp_path, recipe, casts):
    source = source_file(mlps(PLAIN + GATED).text, tmp_path)
    apart = plan_launches(source, f"recipe={recipe} gemms=library require-fusion")
    together = plan_launches(source, f"recipe={recipe} gemms=fused")
    for kind in PLAIN + GATED:
        for op in (kind, f"{kind}_grad"):
            beside = set().union(*(ops for ops in apart if op in ops))
            assert beside >= {op, *casts.split()}, op
            # A tile of 128 columns has half a block of each factor.
            if recipe != "block" or kind in PLAIN:
                assert any(op in ops and ops & {"gemm", "scaled_gemm"} for ops in together), op


@pytest.mark.parametrize("name", ACTIVATION_PAIRS)
def test_a_config_can_name_it(tmp_path, name):
    families = ("gpt2", "activation_function"), ("llama-3.2-1b", "hidden_act")
    for (model, key), kind in zip(families, ACTIVATION_PAIRS[name], strict=True):
        config = json.loads((MODELS / f"{model}.json").read_text()) | {key: name}
        ir = run("te-translate", "--import-hf-config", source_file(config, tmp_path)).stdout
        assert re.findall(r"te.activation +(\w+)", ir) == [kind]
