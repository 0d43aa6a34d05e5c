"""te.ring_attention and `--cp-comm-type`: ranks that share sequences compute what one rank does."""

import re

import numpy as np
import pytest

from harness import Backend, assert_close, error_of, run, save, source_file
from program_builder import Program, Type
from rank_programs import LLAMA, SP

CAUSAL, WINDOW = "causal = true", "causal = true, window_left = 7"
SEQ = 48
# With one of these for each sequence: the ends of their rooms, and their lengths.
OFFSETS, LENGTHS = np.int32([12, 12, 24, 60]), np.int32([12, 0, 1, 23])


def build(config="", *, batch=2, keys=SEQ, dtype="f32", size=8, ring=None, **lists):
    """Three heads of queries share one of keys. `ring` is a number of ranks and the attributes."""
    ranks = ring[0] if ring else 1
    p = Program()
    operands = [
        p.input(name, [batch, length // ranks, heads * size], dtype)
        for name, length, heads in (
            ("q", lists.pop("queries", SEQ), 3),
            ("k", keys, 1),
            ("v", keys, 1),
        )
    ]
    syntax, query = "$, $, $", operands[0].type
    for name in ("lengths", "seed", "offsets"):
        if name in lists:
            own = p.constant(name, lists[name], "i64" if name == "seed" else "i32")
            syntax += " seed $" if name == "seed" else f" {name} $, $"
            operands += [own] * (1 if name == "seed" else 2)
    syntax += f" <{', '.join(filter(None, ['heads = 3, kv_heads = 1', config]))}>"
    syntax = (
        f'ring_attention {syntax} over <"cp", {ranks}> {ring[1]}' if ring else f"attention {syntax}"
    )
    y, sums = p.op(syntax, operands, query, Type((batch, 3, query.shape[1]), "f32"))
    p.output("y", y)
    p.output("log_sum_exp", sums)
    if ring:
        for name in ("q", "k", "v", "y", "log_sum_exp"):
            axis = 2 if name == "log_sum_exp" else 1
            p.mark(name, f'te.sharding = [#te.split<axis {axis} over <"cp", {ranks}>>]')
    return p


def assert_same(actual, expected, tolerance=1e-5):
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)


CASES = {
    "causal": {"config": CAUSAL},
    "cross": {"keys": 24},
    "padded": {"config": CAUSAL, "batch": 3, "lengths": np.int32([29, 0, 2])},
    "padded-full": {"lengths": np.int32([41, 3])},
    "documents": {"config": CAUSAL, "batch": 1, "offsets": np.int32([5, 5, 30, 45])},
    "documents-full": {"batch": 1, "offsets": np.int32([1, 31]), "lengths": np.int32([1, 20])},
    "window": {"config": WINDOW, "batch": 1, "offsets": np.int32([19, 48])},
}


@pytest.mark.parametrize("case", CASES)
def test_the_flag_changes_no_result(cpu, rng, case):
    p = build(**CASES[case])
    inputs = p.draw(rng, {}, gradients=True)
    expected = cpu.run(p.text, inputs)
    for comm_type in ["all_gather"] if case == "window" else ["p2p", "all_gather"]:
        for ranks in (2, 3):
            flags = ("--cp", ranks, "--cp-comm-type", comm_type)
            assert_same(cpu.run(p.text, inputs, *flags), expected)


def list_rows(ranks, tokens):
    """The rows of packed sequences, in the order in which the ranks hold them."""
    runs = [np.split(rows, 2 * ranks) for rows in np.split(np.arange(tokens), OFFSETS)]
    return np.concatenate([each[run] for k in range(ranks) for each in runs for run in (k, -1 - k)])


def run_packed(backend, rng, config, ring, tolerance, **options):
    """Padding holds NaNs, and twelve rows come after the last sequence."""
    options |= {"batch": 1, "queries": 72, "keys": 72, "offsets": OFFSETS, "lengths": LENGTHS}
    whole, rows = build(config, **options), list_rows(ring[0], 72)
    inputs = whole.draw(rng, {}, gradients=True)
    for name in "qkv":
        inputs[name][:, np.r_[13:24, 47:72]] = np.nan
    expected = Backend("cpu", backend.folder).run(whole.text, inputs)

    def arrange(tensors):
        return {
            name: np.take(each, rows, 2 if "log_sum_exp" in name else 1) if each.ndim == 3 else each
            for name, each in tensors.items()
        }

    actual = backend.run(build(config, ring=ring, **options).text, arrange(inputs))
    assert_same(actual, arrange(expected), tolerance)


@pytest.mark.parametrize(
    ("config", "attributes"), [(CAUSAL, ""), ("", ""), (WINDOW, "{gathers}"), ("", "{gathers}")]
)
def test_each_packed_sequence_is_cut_into_runs(cpu, rng, config, attributes):
    for ranks in (2, 3):
        run_packed(cpu, rng, config, (ranks, attributes), 1e-5)


@pytest.mark.slow
def test_the_generated_kernels_take_the_steps_of_a_ring(tmp_path, rng):
    run_packed(Backend("host", tmp_path), rng, CAUSAL, (3, ""), 1e-2, dtype="bf16", size=64)


def build_plans(offsets):
    """Every kind of step, for three ranks of 24 rows."""
    p = Program()
    rank, ends = p.constant("rank", np.int32(1), "i32"), p.constant("offsets", offsets, "i32")
    lengths = p.constant("lengths", LENGTHS, "i32")
    kinds = ["step = 0", "step = 2", "step = 1, causal", "step = 2, causal", "step = 0, gathers"]
    kinds += [f"step = {step}, causal, gathers" for step in (0, 1)]
    kinds += [f"{kind}, cuts_batch" for kind in kinds[2:]]
    types = [Type((8,), "i32")] * 4 + [Type((1, 24, 1), "f32")]
    for index, kind in enumerate(kinds):
        syntax = f"plan_ring_step $ lengths $, $ offsets $, $ {{size = 3, key_rows = 24, {kind}}}"
        for part, each in enumerate(p.op(syntax, [rank, lengths, lengths, ends, ends], *types)):
            p.output(f"step{index}.{part}", each)
    for name, operands, batch in (("packed", [ends], 1), ("plain", [], 2)):
        types = Type((batch, 72), "i32"), Type((3 * batch, 24), "i32")
        for part, each in enumerate(p.op("order_runs @", operands, *types)):
            p.output(f"{name}.{part}", each)
    return p


def test_kernels_plan_as_the_interpreter_does(backend, rng):
    p = build_plans(OFFSETS)
    inputs, cpu = p.draw(rng, {}, gradients=False), Backend("cpu", backend.folder)
    actual, expected = (each.run(p.text, inputs, "--inference") for each in (backend, cpu))
    np.testing.assert_equal(actual, expected)
    # Under a causal mask, a step takes half of the queries or half of the keys.
    assert [actual[f"step{index}.2"][1] * actual[f"step{index}.3"][1] for index in range(4)] == [
        16,
        16,
        8,
        8,
    ]


def test_a_sequence_that_ranks_cannot_cut_is_an_error(backend):
    if backend.name == "cuda":
        pytest.skip("the ranks of a GPU are processes, which test_nccl.py starts")
    offsets = np.int32([12, 18])
    p = build(CAUSAL, batch=1, ring=(2, ""), offsets=offsets)
    inputs = save(backend.folder / "inputs", {"offsets": offsets})
    flags = ("--inference", "--inputs", inputs, "--fill-missing")
    error = error_of(*backend.command, source_file(p.text, backend.folder), *flags)
    assert ("cannot cut into two runs" if backend.name == "cpu" else "error_flags is 2") in error


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather"])
def test_backward_drops_what_forward_did_and_each_step_draws_anew(cpu, rng, comm_type):
    p = build("dropout = 0.5", batch=1, seed=np.int64([3, 4]), size=SEQ)
    inputs = p.draw(rng, {}, gradients=True)
    # Each row of the output then holds its query's probabilities.
    inputs["v"][0] = np.eye(SEQ)
    inputs["grad.log_sum_exp"][:] = 0
    outputs = cpu.run(p.text, inputs, "--cp", 2, "--cp-comm-type", comm_type)
    probabilities, grad = (each.reshape(-1, SEQ) for each in (outputs["y"], inputs["grad.y"]))
    assert_close(outputs["grad.v"][0], probabilities.T @ grad, 1e-5)
    blocks = (outputs["y"][0, :, :SEQ] == 0).reshape(4, 12, 4, 12).swapaxes(1, 2).reshape(16, -1)
    assert len(np.unique(blocks, axis=0)) == 16
    assert blocks.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("flags", [("--cp", 4), ("--cp", 2, "--tp", 2, SP)])
def test_a_block_in_a_ring(cpu, flags):
    sizes = ("--batch", 2, "--seq", 32)
    expected, flags = cpu.run(LLAMA, None, *sizes), (*sizes, *flags, "--cp-comm-type", "p2p")
    assert_same(cpu.run(LLAMA, None, *flags), expected, 4 * 2**-9)
    assert_close(cpu.run(LLAMA, None, *flags, "--inference")["y"], expected["y"], 4 * 2**-9)


def test_transfers_run_beside_attention_and_nothing_that_arrives_is_saved(tmp_path):
    source = source_file(build(CAUSAL, batch=1, dtype="bf16", size=64, ring=(4, "")).text, tmp_path)
    forward, backward = run(
        "te-opt", source, "--te-autodiff", "--cse", "--te-split-step", "--te-overlap-collectives"
    ).stdout.split("func.func @backward")
    letters = {"ring_exchange start": "S", "wait": "w", "attention": "A", "attention_grad": "A"}

    def spell(entry):
        return "".join(letters[op] for op in re.findall(rf"te\.({'|'.join(letters)}) ", entry))

    # A block is waited for only after an attention has run beside it.
    assert spell(forward) == "SA" + "wwSA" * 2 + "wwA"
    assert spell(backward).startswith("SA" + "wwSA" + "SwwSA" + "SwwA")
    saved = re.findall(r"tensor<1x12x\d+xbf16>(?= {[^}]*<saved>)", backward.partition("\n")[0])
    assert saved == ["tensor<1x12x192xbf16>"]


@pytest.mark.parametrize(
    ("options", "comm_type", "message"),
    [
        ({"config": WINDOW}, "p2p", "it has a window; use the cp-comm-type all_gather or a2a"),
        ({"config": "window_right = 3"}, "all_gather", "a window that is not causal"),
        ({"config": CAUSAL, "keys": 24}, "p2p", "its keys lie otherwise than its queries"),
        ({"offsets": OFFSETS}, "p2p", "its packed sequences run across a batch"),
        ({"queries": 6, "keys": 6}, "p2p", "its dimension 1 has a part of 3 elements"),
        ({}, "ring", "takes a2a, p2p or all_gather"),
    ],
)
def test_what_a_ring_cannot_do_is_refused(tmp_path, options, comm_type, message):
    source = source_file(build(**options).text, tmp_path)
    assert message in error_of(
        "te-run", source, "--device", "cpu", "--cp", 2, "--cp-comm-type", comm_type
    )
