"""Programs of primitives give on several ranks what they give on one."""

import numpy as np
import pytest

from harness import Backend, assert_close, assert_identical, error_of, run, source_file
from program_builder import Program, Type
from rank_programs import SP

TOKENS = ("batch", "seq")
GRIDS = [("--tp", 2), ("--tp", 4, SP), ("--cp", 2), ("--tp", 2, SP, "--cp", 2)]
every_grid = pytest.mark.parametrize("flags", GRIDS, ids=lambda flags: "".join(map(str, flags)))
# Sums of a few hundred FP32 terms, in another order.
TOLERANCE = 1e-5


class Model(Program):
    def __init__(self):
        super().__init__(batch=2, seq=8)
        self.count = 0

    def weight(self, *shape):
        self.count += 1
        return self.parameter(f"w{self.count}", shape, "f32", 0.4)

    def dense(self, x, features):
        operands = [x, self.weight(features, x.type.shape[-1])]
        return self.op("dense @ contract [2] x [1]", operands, x.type.with_columns(features))

    def compute(self, shape, operands, *lines, dtype="f32"):
        return self.map(operands, [Type(shape, dtype)], lines, ["%y"])[0]

    def scale(self, x, factor):
        """`x` times a function of `factor`."""
        lines = ["%f = math.sin %a1 : f32"]
        if factor.type.dtype == "i32":
            lines = ["%n = arith.sitofp %a1 : i32 to f32", "%f = math.cos %n : f32"]
        return self.compute(x.type.shape, [x, factor], *lines, "%y = arith.mulf %a0, %f : f32")

    def reduce(self, kind, x, scope, *shape):
        return self.op(f"reduce {kind} $ {scope}", [x], Type(shape, "f32"))

    def iota(self, axis, *shape):
        return self.generate(f"iota axis {axis} :", Type(shape, "i32"))

    def tokens(self, name, limit):
        return self.input(name, TOKENS, "i32", lambda rng, live: rng.integers(0, limit, live))


def assert_agrees(backend, cpu, rng, model, *flags):
    inputs = model.draw(rng, {}, gradients=True)
    whole, sharded = cpu.run(model.text, inputs), backend.run(model.text, inputs, *flags)
    for name in whole:
        assert_close(sharded[name], whole[name], TOLERANCE, name)


def shard(model, folder, options):
    return run(
        "te-opt", source_file(model.text, folder), "--te-lower-dense", f"--te-shard={options}"
    )


def build_broadcasts():
    """Every kind of operand meets columns that are split in two unequal parts."""
    m = Model()
    x = m.input("x", [*TOKENS, 6], "f32")
    parts = [m.weight(16, 6), m.weight(32, 6)]
    weight = m.op("concat @ axis 0", parts, Type((48, 6), "f32"))
    h = m.op("dense @ contract [2] x [1]", [x, weight], x.type.with_columns(48))
    slopes = ", ".join(f"{0.1 * column:.1f}" for column in range(48))
    for factor in [
        m.input("row", [*TOKENS, 1], "f32"),
        m.input("segment", [*TOKENS, 12], "f32"),
        m.input("full", [*TOKENS, 48], "f32"),
        *(m.weight(48), m.weight(4), m.weight()),
        m.generate(f"constant array<f32: {slopes}> ->", Type((48,), "f32")),
        m.generate("constant 0.7 : f32 ->", h.type),
        *(m.iota(0, 48), m.iota(1, *TOKENS, 1), m.iota(2, *TOKENS, 12)),
    ]:
        h = m.scale(h, factor)
    h = m.op("rotate_half $ {head_dim = 4, rotary_dim = 2, distance = 1}", [h], h.type)
    y = m.dense(h, 6)
    # It is wanted both in parts and whole.
    position = m.compute(
        (*TOKENS, 6),
        [m.iota(1, *TOKENS, 1), m.iota(0, 6)],
        "%y = arith.subi %a0, %a1 : i32",
        dtype="i32",
    )
    m.output("y", m.scale(m.scale(y, position), m.weight(6)))
    m.output("position", position)
    return m


@every_grid
def test_broadcasts_and_positions(cpu, rng, flags):
    assert_agrees(cpu, cpu, rng, build_broadcasts(), *flags)


def build_reductions():
    """Small integers make maxima tie, also between ranks."""
    m = Model()
    x = m.input("x", [*TOKENS, 3], "f32", lambda rng, live: rng.integers(-1, 2, live))
    w = m.input("w", [16, 3], "f32", lambda rng, live: rng.integers(-1, 2, live), role="parameter")
    h = m.op("dense @ contract [2] x [1]", [x, w], x.type.with_columns(16))
    scopes = {"per_row": (*TOKENS, 1), "per_row {width = 2}": (*TOKENS, 8), "scalar": ()}
    scopes |= {"per_column {width = 16}": (16,), "per_column {width = 2}": (2,)}
    for kind in ("sum", "max"):
        for index, (scope, shape) in enumerate(scopes.items()):
            m.output(f"{kind}{index}", m.scale(h, m.reduce(kind, h, scope, *shape)))
        m.output(kind, m.reduce(kind, x, "scalar"))
    return m


@every_grid
def test_reductions(cpu, rng, flags):
    assert_agrees(cpu, cpu, rng, build_reductions(), *flags)


def test_a_maximum_keeps_the_nan_of_one_rank(cpu, rng):
    m = Model()
    m.output("y", m.reduce("max", m.input("x", [*TOKENS, 3], "f32"), "per_column", 3))
    inputs = m.draw(rng, {}, gradients=True)
    inputs["x"][1, 5, 1] = np.nan
    whole, sharded = cpu.run(m.text, inputs), cpu.run(m.text, inputs, *GRIDS[-1])
    assert np.isnan(whole["y"]).tolist() == [False, True, False]
    for name in whole:
        np.testing.assert_array_equal(sharded[name], whole[name])


def build_language_model():
    """An embedding, a gated MLP of two layers, and a cross-entropy over a split vocabulary."""
    m = Model()
    tokens, labels = m.tokens("tokens", 32), m.tokens("labels", 32)
    x = m.op("gather_rows @", [m.weight(32, 6), tokens], Type((*TOKENS, 6), "f32"))
    gate, up = m.dense(x, 16), m.dense(x, 16)
    x = m.dense(m.scale(m.op("activation silu $", [gate], gate.type), up), 6)
    m.output("counts", m.op("scatter_add_rows @ {rows = 32}", [x, labels], Type((32, 6), "f32")))
    logits, row = m.dense(x, 32), (*TOKENS, 1)
    largest = m.reduce("max", logits, "per_row", *row)
    shift = m.op("stop_gradient $", [largest], largest.type)
    targets = m.op("reshape $", [m.tokens("targets", 32)], Type(row, "i32"))
    lines = ["%s = arith.subf %a0, %a1 : f32", "%e = math.exp %s : f32"]
    lines += ["%is = arith.cmpi eq, %a2, %a3 : i32", "%zero = arith.constant 0.0 : f32"]
    lines += ["%p = arith.select %is, %s, %zero : f32"]
    operands = [logits, shift, m.iota(0, 32), targets]
    terms = m.map(operands, [logits.type] * 2, lines, ["%e", "%p"])
    sums = [m.reduce("sum", each, "per_row", *row) for each in terms]
    losses = m.compute(row, sums, "%l = math.log %a0 : f32", "%y = arith.subf %l, %a1 : f32")
    m.output("loss", m.reduce("sum", losses, "scalar"))
    return m


@every_grid
def test_a_language_model(cpu, rng, flags):
    assert_agrees(cpu, cpu, rng, build_language_model(), *flags)


@pytest.mark.parametrize("build", [build_broadcasts, build_reductions, build_language_model])
def test_no_layer_stays_whole(tmp_path, build):
    sharded = shard(build(), tmp_path, "tp=2 sequence-parallel")
    assert "all_gather" in sharded.stdout
    assert "holds all of the layer" not in sharded.stderr


@pytest.mark.slow
@pytest.mark.parametrize("build", [build_broadcasts, build_language_model])
def test_kernels_of_several_ranks(cpu, tmp_path, rng, build):
    host = Backend("host", tmp_path)
    assert_agrees(host, cpu, rng, build(), *GRIDS[-1])


@every_grid
def test_learnt_positions_and_a_tied_embedding(cpu, rng, flags):
    m, rows = Model(), Type((*TOKENS, 8), "f32")
    table = m.weight(32, 8)
    words = m.op("gather_rows @", [table, m.tokens("tokens", 32)], rows)
    places = m.op("gather_rows @", [m.weight(8, 8), m.iota(1, *TOKENS)], rows)
    x = m.dense(m.dense(m.scale(words, places), 16), 8)
    m.output("y", m.op("dense @ contract [2] x [1]", [x, table], rows.with_columns(32)))
    assert_agrees(cpu, cpu, rng, m, *flags)


def test_state_lies_as_its_new_value_does(cpu):
    source = """
    !x = tensor<8x16xf32>
    !w = tensor<16x16xf32>
    !sums = tensor<16xf32>
    func.func @forward(%x: !x, %w: !w {te.role = #te.role<parameter>},
                       %old: !sums {te.name = "sums", te.role = #te.role<state>})
        -> (!x, !sums {te.name = "sums", te.role = #te.role<state>}) {
      %y = te.dense %x, %w contract [1] x [1] : (!x, !w) -> !x
      %new = te.reduce sum %y per_column : (!x) -> !sums
      return %y, %new : !x, !sums
    }"""
    assert_close(cpu.run(source, None, "--tp", 2)["sums"], cpu.run(source)["sums"], TOLERANCE)


def test_gathers_and_scatters_of_split_columns(cpu, rng):
    m = Model()
    h = m.dense(m.input("x", [*TOKENS, 6], "f32"), 8)
    table = m.op("scatter_add_rows @ {rows = 5}", [h, m.tokens("to", 5)], Type((5, 8), "f32"))
    m.output("y", m.dense(m.op("gather_rows @", [table, m.tokens("from", 5)], h.type), 6))
    for flags in GRIDS[:-1]:
        assert_agrees(cpu, cpu, rng, m, *flags)


def build_experts(inside):
    m = Model()
    x = m.input("x", [*TOKENS, 6], "f32")
    chosen = Type((*TOKENS, 1), "i32")
    experts = m.input("experts", chosen.shape, "i32", lambda rng, live: rng.integers(0, 4, live))
    rows, sizes = m.op("sort_by_expert $", [experts], chosen, Type((4,), "i32"))
    h = m.op("permute @", [m.scale(x, m.iota(0, *TOKENS, 1)), rows], Type((*TOKENS, 1, 6), "f32"))
    h = inside(m, m.op("grouped_dense $, $ groups $", [h, m.weight(4, 6, 6), sizes], h.type))
    m.output("y", m.reduce("max", m.op("unpermute @", [h, rows], x.type), "per_column", 6))
    return m


def test_rows_that_are_with_their_experts(cpu, rng):
    def inside(m, h):
        h = m.scale(h, m.reduce("max", h, "per_row", *TOKENS, 1, 1))
        return m.scale(h, m.iota(0, 6))

    assert_agrees(cpu, cpu, rng, build_experts(inside), "--ep", 2)


def test_each_rank_draws_other_bits_and_backward_the_same(cpu):
    m = Model()
    x = m.input("x", [*TOKENS, 64], "f32")
    bits = m.op("random_bits $", [m.input("seed", [2], "i64")], x.type)
    m.output("y", m.compute(x.type.shape, [x, bits], "%y = arith.mulf %a0, %a1 : f32"))
    ones = np.ones((2, 8, 64), np.float32)
    actual = cpu.run(m.text, {"x": ones, "grad.y": ones, "seed": np.int64([5, 0])}, *GRIDS[-1])
    assert_identical(actual["grad.x"], actual["y"])
    # Of 1024 draws from 65536, about 8 repeat an earlier one.
    assert len(np.unique(actual["y"])) > 990


def build_shared_bits():
    m = Model()
    x = m.input("x", [*TOKENS, 4], "f32")
    bits = m.op("random_bits $", [m.input("seed", [2], "i64")], x.type)
    m.output("y", m.scale(x, bits))
    m.output("bits", bits)
    return m


def build_cut_segments():
    m = Model()
    m.output("y", m.scale(m.dense(m.input("x", [*TOKENS, 4], "f32"), 12), m.weight(4)))
    return m


@pytest.mark.parametrize(
    ("model", "flag", "message"),
    [
        (build_shared_bits(), "--cp", "its users need it split in different ways"),
        (build_cut_segments(), "--tp", "its dimension 2 has 3 heads of 4"),
        (
            build_experts(lambda m, h: m.scale(h, m.weight(6))),
            "--ep",
            "apply that outside the experts",
        ),
        (
            build_experts(lambda m, h: m.scale(h, m.reduce("sum", h, "scalar"))),
            "--ep",
            "is with the ranks of its experts, which its result cannot follow",
        ),
    ],
    ids=["bits", "segments", "broadcast", "reduction"],
)
def test_refusals(tmp_path, model, flag, message):
    assert message in error_of("te-run", source_file(model.text, tmp_path), "--device=cpu", flag, 2)
