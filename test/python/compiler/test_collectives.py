"""The ops that span ranks, their gradients, and ranks that a caller connects."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import te_mlir
from harness import E4M3, assert_close, assert_identical, error_of, source_file
from program_builder import DTYPES, SCALAR, Program, Type
from rank_programs import RankProgram

RANKS = 4


def test_collectives_and_their_gradients(cpu, rng):
    p = RankProgram(RANKS)
    names = ["gather", "scatter", "reduce", "trade", "ring", "back", "fan", "chunk"]
    x = {name: p.input(name, [RANKS, 3], "f32") for name in names}
    type_, chunk = x["gather"].type, Type((1, 3), "f32")
    exchange = f"ring_exchange @ shifts [1, -6] {p.over}"
    results = [
        p.gather(x["gather"]),
        p.op(f"reduce_scatter $ {p.over}", [x["scatter"]], chunk),
        p.op(f"all_reduce sum $ {p.over}", [x["reduce"]], type_),
        p.op(f"all_to_all $ {p.over}", [x["trade"]], type_),
        *p.op(exchange, [x["ring"], x["back"]], type_, type_),
        p.op(f"fan_out $ {p.over}", [x["fan"]], type_),
        p.op(f"chunk $ {p.over}", [x["chunk"]], chunk),
    ]
    for name, result in zip(names, results, strict=True):
        p.output(f"{name}.y", result)

    # On arrays of [rank, chunk, columns].
    def gather(a):
        return np.tile(a.reshape(1, -1, 3), (RANKS, 1, 1))

    def scatter(a):
        return a.sum(0).reshape(RANKS, -1, 3)

    def reduce(a):
        return np.tile(a.sum(0), (RANKS, 1, 1))

    rules = {
        "gather": (gather, scatter),
        "scatter": (scatter, gather),
        "reduce": (reduce, np.copy),
        "trade": (lambda a: a.swapaxes(0, 1),) * 2,
        "ring": (lambda a: np.roll(a, -1, 0), lambda a: np.roll(a, 1, 0)),
        "back": (lambda a: np.roll(a, 6, 0), lambda a: np.roll(a, -6, 0)),
        "fan": (np.copy, reduce),
        "chunk": (lambda a: a[range(RANKS), range(RANKS)], gather),
    }
    drawn = p.draw(rng, {}, gradients=True)
    inputs = {n: rng.standard_normal((RANKS * len(a), 3), np.float32) for n, a in drawn.items()}
    actual = cpu.run(p.text, inputs)
    for name, (forward, backward) in rules.items():
        for result, rule, operand in [
            (f"{name}.y", forward, name),
            (f"grad.{name}", backward, f"grad.{name}.y"),
        ]:
            expected = rule(inputs[operand].reshape(RANKS, -1, 3)).reshape(-1, 3)
            assert_close(actual[result], expected, 1e-6, result)


def cast_under_group_amax(*, reduces):
    p = Program()
    x = p.input("x", [768, 32], "f32")
    amax = p.op("amax $", [x], SCALAR)
    if reduces:
        amax = p.op('all_reduce max $ over <"stage", 2>', [amax], SCALAR)
    scale = p.op("compute_scale $ for f8E4M3FN", [amax], SCALAR)
    codes = p.op("quantize $, $", [x, scale], x.type.of("f8E4M3FN", "rowwise"))
    whole = Type((1536, 32), "f8E4M3FN", "rowwise")
    gathered = p.op('all_gather $ over <"stage", 2>', [codes], whole)
    p.output("amax", amax)
    p.output("y", p.op("dequantize $", [gathered], whole.of("f32")))
    return p.text


class Stage:
    """Two ranks in threads of their own, which meet at each gather."""

    def __init__(self, source):
        self.posted, self.barrier = [b"", b""], threading.Barrier(2, timeout=60)
        self.programs = [te_mlir.compile(source, target="cpu", inference=True) for _ in range(2)]
        for rank, program in enumerate(self.programs):
            program._runnable.connect("stage", rank, lambda own, rank=rank: self.gather(rank, own))

    def gather(self, rank, own):
        self.posted[rank] = own
        self.barrier.wait()
        joined = b"".join(self.posted)
        self.barrier.wait()
        return joined

    def run(self, inputs):
        def run_rank(program, x):
            tensors = {"x": x, "amax": np.zeros((), np.float32)}
            tensors["y"] = np.zeros((1536, 32), np.float32)
            program.run("forward", tensors)
            return tensors

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run_rank, self.programs, inputs))


def draw_with_amax(rng, amax):
    x = rng.uniform(-amax, amax, (768, 32)).astype(np.float32)
    x[0, 0] = amax
    return x


def test_one_pipeline_stage_reduces_an_amax_alone(rng):
    """Four ranks in two stages hold the program, and only the first two ever run it."""
    first, _idle = (Stage(cast_under_group_amax(reduces=True)) for _ in range(2))
    inputs = [draw_with_amax(rng, 1), draw_with_amax(rng, 4)]
    scale = np.float32(448 / 4)
    expected = (np.concatenate(inputs) * scale).astype(E4M3).astype(np.float32) * (1 / scale)
    for results in first.run(inputs):
        assert results["amax"] == 4
        assert_identical(results["y"], expected)


def test_codes_with_different_scales_are_not_joined(rng):
    with pytest.raises(ValueError, match="reduce the amax over the group before the cast"):
        Stage(cast_under_group_amax(reduces=False)).run([draw_with_amax(rng, a) for a in (1, 4)])


def test_a_bad_connection_is_an_error():
    program = te_mlir.compile(cast_under_group_amax(reduces=True), target="cpu", inference=True)
    shapes = {"x": (768, 32), "amax": (), "y": (1536, 32)}
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match="'stage' is not connected"):
        program.run("forward", tensors)
    for group, rank, message in [("tp", 0, "no group 'tp'"), ("stage", 2, "there is no rank 2")]:
        with pytest.raises(ValueError, match=message):
            program._runnable.connect(group, rank, bytes)

    def lose_peer(own):
        raise TimeoutError("the peer is gone")

    for gather, error, message in [
        (bytes, ValueError, "the bytes of every rank"),
        (lose_peer, TimeoutError, "the peer is gone"),
    ]:
        program._runnable.connect("stage", 0, gather)
        with pytest.raises(error, match=message):
            program.run("forward", tensors)


@pytest.mark.parametrize(
    ("syntax", "rows", "message"),
    [("all_reduce max $", 4, "only as a sum"), ("chunk $ shift 1", 1, "no gradient with a shift")],
)
def test_no_gradient(cpu, tmp_path, syntax, rows, message):
    p = RankProgram(RANKS)
    p.output("y", p.op(f"{syntax} {p.over}", [p.input("x", [4, 3], "f32")], Type((rows, 3), "f32")))
    assert message in error_of(*cpu.command, source_file(p.text, tmp_path))


@pytest.mark.parametrize(("dtype", "columns"), [("bf16", 24), ("f32", 16), ("f16", 5)])
def test_dispatch_plans(backend, rng, dtype, columns):
    """Sizes that overflow the capacity, are negative, and run past the last row."""
    ranks, capacity, rows = 3, 100, 400
    p = Program()
    sizes = p.constant("sizes", [70, 60, -4, 15, 0, 900], "i32")
    x = p.input("x", [rows // 2, 2, columns], dtype)
    buffer, plain = Type((ranks, capacity), "i32"), Type((rows // 2, 2), "i32")
    *out, kept, dropped = p.op(
        "plan_sending $", [sizes], buffer, plain, sizes.type, Type((1,), "i64")
    )
    *in_, received = p.op("plan_receiving $", [sizes], buffer, buffer, Type((2,), "i32"))
    sent = p.op("select_rows @", [x, *out], Type((ranks, capacity, columns), dtype))
    seeds = p.op("split_seed $", [p.constant("seed", [-3, 9], "i64")], Type((4,), "i64"))
    for name, value in {"kept": kept, "dropped": dropped, "received": received}.items():
        p.output(name, value)
    p.output("y", p.op("select_rows @", [sent, *in_], sent.type))
    p.output("seeds", seeds)
    inputs = p.draw(rng, {}, gradients=False) | {"grad.y": np.ones(sent.type.shape, DTYPES[dtype])}
    actual = backend.run(p.text, inputs)

    assert actual["kept"].tolist() == [70, 30, 0, 15, 0, 100]
    assert actual["dropped"].tolist() == [30 + 155]
    assert actual["received"].tolist() == [70, 30 + 15 + 100]
    order = np.r_[0:100, 130:245]
    moved = actual["y"].reshape(-1, columns)
    assert_identical(moved[: len(order)], inputs["x"].reshape(rows, columns)[order])
    assert not moved[len(order) :].any()
    np.testing.assert_array_equal(np.flatnonzero(actual["grad.x"][..., -1]), order)
    first = -3 * 0xD1B54A32D192ED03 % 2**64
    assert actual["seeds"].view(np.uint64).tolist() == [first + 1, 9, first + 2, 9]


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_rows_of_a_slice_are_reordered_whole(kernel_backend, rng, dtype):
    p = Program(batch=5)
    x = p.input("x", ["batch", 4, 7, 40], dtype)
    part = p.op("slice $ axis 3 from 8", [x], x.type.with_columns(24))
    p.output("y", p.op("transpose $ [1, 0, 2, 3]", [part], Type((4, "batch", 7, 24), dtype)))
    inputs = p.draw(rng, {"batch": 3}, gradients=False)
    actual = kernel_backend.run(p.text, inputs, "--inference")
    assert_identical(actual["y"], inputs["x"][..., 8:32].swapaxes(0, 1).copy())
