"""Generated kernels over groups of rows, against the interpreter."""

import numpy as np
import pytest

from grouped_cases import (
    GroupedProgram,
    Layout,
    block_casts,
    fused_casts,
    permuted_casts,
    tensor_casts,
    unaligned_casts,
)
from harness import compile_program
from harness.spills import TARGETS, assert_no_spills
from kernel_cases import EXACT
from test_kernels import assert_agree

ROWS = 540
LAYOUTS = (
    # Gaps before, between and after; an empty group, one row, and ends at and just past a tile's.
    Layout((129, 0, 1, 128, 77), (3, 140, 140, 141, 400), ROWS),
    Layout((0, 0, 270, 30, 0), (0, 0, 0, 270, 300), 300),
    Layout((0,) * 5, (0,) * 5, 0),
)


def ragged(**options):
    return GroupedProgram(5, rows=ROWS, **options)


def stacked(rows):
    return GroupedProgram(3, stacked_rows=rows)


CASES = {
    "tensor": (tensor_casts(ragged(), (136, 5)), LAYOUTS),
    "blocks": (block_casts(ragged(), (160, 37, 64), counts=True), LAYOUTS),
    "fused": (fused_casts(ragged(), 96), LAYOUTS),
    "unaligned": (unaligned_casts(ragged()), LAYOUTS[:1]),
    "permuted": (permuted_casts(ragged(copies=3), (40, 136, 21)), LAYOUTS),
    "stacked": (
        block_casts(tensor_casts(stacked(150), (24, 131)), (136, 48)),
        [Layout.equal(3, 150)],
    ),
}


def run_case(backend, cpu, rng, name, layouts, *flags):
    program = CASES[name][0]
    for layout in layouts:
        inputs = program.draw_for(rng, layout)
        actual = backend.run(program.text, inputs, "--as-is", *flags)
        expected = cpu.run(program.text, inputs, "--as-is")
        assert_agree(program.specified(actual), program.specified(expected), EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_casts(kernel_backend, cpu, rng, name):
    run_case(kernel_backend, cpu, rng, name, CASES[name][1])


def test_bands_shorter_than_a_tile(kernel_backend, cpu, rng):
    schedule = ":threads=64,width=64,tile_rows=32,rows_per_thread=2,prefetch=3,reversed=0"
    run_case(kernel_backend, cpu, rng, "fused", LAYOUTS[:1], "--schedule", schedule)


def test_a_cast_shares_its_launch_with_what_feeds_it(tmp_path):
    def list_fused(name):
        report = compile_program(CASES[name][0].text, tmp_path, "--inference")[1]
        return [
            command["fused_ops"] for command in report["commands"] if command["kind"] == "kernel"
        ]

    casts = ["block_quantize"] * 2
    assert ["permute", *casts] in list_fused("permuted")
    assert ["permute"] not in list_fused("permuted")
    assert ["reglu", *casts] in list_fused("fused")
    assert ["reglu_grad", "grouped_column_sum", *casts] in list_fused("fused")


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_full_size_kernels_do_not_spill(tmp_path, target):
    tokens = GroupedProgram(64, rows=32768, copies=8)
    programs = [permuted_casts(tokens, (2048,) * 3)]
    if target in ("sm_80", "sm_90a"):
        programs += [
            fused_casts(GroupedProgram(64, rows=32768), 768),
            block_casts(
                GroupedProgram(64, stacked_rows=1536), (2048,), ("squares", "nvfp4_gradient")
            ),
        ]
    for program in programs:
        assert_no_spills(
            compile_program(program.text, tmp_path, "--inference", "--target", target)[1]
        )


def test_bad_rows_gather_nothing_from_outside(kernel_backend, rng):
    """Memory around the input holds NaNs, and the simulator checks each access."""
    program = CASES["permuted"][0]
    inputs = program.draw_for(rng, LAYOUTS[0])
    inputs["rows"][::2] = (-1, 2**31 - 1, 7)
    outputs = program.specified(kernel_backend.run(program.text, inputs, "--as-is"))
    for name, array in outputs.items():
        assert np.isfinite(array.astype(np.float32)).all(), name
