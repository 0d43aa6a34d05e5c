"""Block-scaled casts: their layouts in memory, their random bits, and values at the edges."""

import numpy as np
import pytest

from harness import BF16, E4M3, E5M2, assert_identical, normal, run
from harness.casts import BLOCK, F16, F32, MXFP8, NVFP4, both_ways, cast_program, round_trip

LINES = both_ways(block=BLOCK, mxfp8=MXFP8, nvfp4=NVFP4)
SQUARES = both_ways(block2d=BLOCK.but(square=True), nvfp4_2d=NVFP4.but(square=True))
SWIZZLED = both_ways(mxfp8_z=MXFP8.but(swizzled=True), nvfp4_z=NVFP4.but(swizzled=True))
STOCHASTIC = {"row": NVFP4.but(stream=3), "col": NVFP4.but(columnwise=True, stream=4)}


def ceil(size, block):
    return -(-size // block)


def up(size, multiple):
    return ceil(size, multiple) * multiple


def swizzle(i, j, tiles):
    return 512 * (i // 128 * tiles + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4


def test_the_swizzle_of_these_tests():
    places = [swizzle(i, j, 2) for i, j in ((1, 0), (32, 0), (0, 4), (128, 0))]
    assert places == [16, 4, 512, 1024]


def scale_places(rows, columns):
    """Where the scale of each element lies, in the layouts that cuBLASLt documents."""
    r, c = np.indices((rows, columns))
    fp4 = {
        "row": r * up(ceil(columns, 16), 4) + c // 16,
        "col": c * up(ceil(rows, 16), 4) + r // 16,
    }
    return {
        "block_row": c // 128 * up(rows, 4) + r,
        "block_col": r // 128 * up(columns, 4) + c,
        "block2d_row": r // 128 * up(ceil(columns, 128), 4) + c // 128,
        "block2d_col": c // 128 * up(ceil(rows, 128), 4) + r // 128,
        "mxfp8_row": r * up(ceil(columns, 32), 4) + c // 32,
        "mxfp8_col": r // 32 * up(columns, 128) + c,
        "mxfp8_z_row": swizzle(r, c // 32, ceil(columns, 128)),
        "mxfp8_z_col": swizzle(c, r // 32, ceil(rows, 128)),
        "nvfp4_z_row": swizzle(r, c // 16, ceil(columns, 64)),
        "nvfp4_z_col": swizzle(c, r // 16, ceil(rows, 64)),
    } | {f"{name}_{side}": fp4[side] for name in ("nvfp4", "nvfp4_2d") for side in fp4}


def varied(rng, shape):
    """Neighbouring blocks get different scales."""
    sizes = np.exp2(rng.uniform(-2, 2, (shape[0], 1)) + rng.uniform(-2, 2, shape[1]))
    return (rng.standard_normal(shape) * sizes).astype(BF16)


@pytest.mark.parametrize("casts", [LINES, SQUARES, SWIZZLED], ids=["lines", "squares", "swizzled"])
def test_layouts_in_memory(backend, rng, casts):
    """The raw bytes decode to the reference by index formulas alone, below the compiled bound."""
    rows, columns, bound = 150, 272, 300
    x = varied(rng, (rows, columns))
    raw = backend.run(cast_program(x, casts, bound=bound), {"x": x}, "--as-is", "--raw-outputs")
    for name, cast in casts.items():
        per_byte = 2 if cast.scales == E4M3 else 1
        pitch = up(bound if cast.columnwise else columns, 16 * per_byte) // per_byte
        stored = raw[f"{name}.data"].reshape(-1, pitch)
        if per_byte == 2:
            stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(len(stored), -1)
        lines, length = (columns, rows) if cast.columnwise else (rows, columns)
        assert not stored[:lines, length : up(length, 16 * per_byte)].any(), name
        codes = stored[:lines, :length].view(cast.codes).astype(F32)

        places, scales = scale_places(rows, columns)[name], raw[f"{name}.scale_inv"]
        factors = scales.view(cast.scales)[places].astype(F32)
        if per_byte == 2:
            factors = factors * raw[f"{name}.amax"].view(F32) * np.float32(1 / 2688)
        decoded = (codes.T if cast.columnwise else codes) * factors
        assert_identical(decoded, round_trip(x, cast), name)
        if cast.swizzled:
            tiles = scales[: up(places.max() + 1, 512)]
            assert not np.delete(tiles, places.ravel()).any(), name


def test_quantized_inputs(backend, cpu, rng):
    """What one run wrote, another reads, whatever the layout."""
    casts = LINES | SQUARES | SWIZZLED
    x = varied(rng, (37, 150))
    copies = cpu.run(cast_program(x, casts), {"x": x}, "--as-is")
    wide = "tensor<37x150xf32>"
    types = {name: cast.type("37x150") for name, cast in casts.items()}
    arguments = ", ".join(f'%{name}: {t} {{te.name = "{name}"}}' for name, t in types.items())
    results = ", ".join(f'{wide} {{te.name = "y.{name}"}}' for name in casts)
    body = "\n".join(f"%y.{n} = te.dequantize %{n} : ({t}) -> {wide}" for n, t in types.items())
    program = f"""func.func @forward({arguments}) -> ({results}) {{
        {body}
        return {", ".join(f"%y.{name}" for name in casts)} : {", ".join([wide] * len(casts))}
    }}"""
    decoded = backend.run(program, copies, "--as-is")
    for name, cast in casts.items():
        assert_identical(decoded[f"y.{name}"], round_trip(x, cast), name)


def test_random_bits_and_transform_follow_positions(backend, rng):
    """Rows 32 to 40 are a run too short to transform. Each step takes the next offset."""
    casts = STOCHASTIC | {"mixed": NVFP4.but(columnwise=True, hadamard=True, stream=5)}
    x, seed, offset = normal(rng, (41, 72)), 2**40 + 5, 2**32 - 1
    inputs = {"x": x, "seed": np.array([seed, offset])}
    program = cast_program(x, casts, decode=True, bound=64)
    for steps in (1, 2):
        results = backend.run(program, inputs, "--as-is", "--steps", steps)
        for name, cast in casts.items():
            expected = round_trip(x, cast, seed=(seed, offset + steps - 1))
            assert_identical(results[f"{name}.decoded"], expected, name)


def test_stochastic_rounding_is_unbiased(backend):
    """Along rows and along columns, every block is one 6 and fifteen 0.75s."""
    x = np.tile(np.where(np.eye(16), 6, 0.75), (18, 16)).astype(BF16)
    results = backend.run(cast_program(x, STOCHASTIC, decode=True), {"x": x}, "--as-is")
    for name in STOCHASTIC:
        rounded = results[f"{name}.decoded"][x == 0.75].astype(BF16).astype(F32)
        assert rounded.size >= 65536
        assert set(np.unique(rounded)) == {0.5, 1}
        assert rounded.mean() == pytest.approx(0.75, abs=0.01)


def test_zeros_come_back(backend, rng):
    casts = LINES | SQUARES
    x = normal(rng, (128, 256))
    x[5] = 0
    program = cast_program(x, casts, decode=True)
    results = backend.run(program, {"x": x}, "--as-is")
    empty = backend.run(program, {"x": np.zeros_like(x)}, "--as-is")
    for name, cast in casts.items():
        assert not results[f"{name}.decoded"][5].any(), name
        assert_identical(results[f"{name}.decoded"], round_trip(x, cast), name)
        assert not empty[f"{name}.decoded"].any(), name


@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
def test_a_nan_decodes_as_one(backend, dtype):
    """The diagonal of the middle square puts a NaN at each position of a block, both ways."""
    casts = both_ways(mxfp8=MXFP8, nvfp4=NVFP4)
    x = np.ones((96, 96), dtype)
    x[range(32, 64), range(32, 64)] = np.nan
    results = backend.run(cast_program(x, casts, decode=True), {"x": x}, "--as-is")
    for name, cast in casts.items():
        lost = np.isnan(x.astype(F32))
        if cast.scales == E4M3:
            # Four bits hold no NaN, so the block's scale becomes one.
            lost[32:48, 32:48] = lost[48:64, 48:64] = True
        decoded = results[f"{name}.decoded"]
        np.testing.assert_array_equal(np.isnan(decoded), lost, name)
        np.testing.assert_allclose(decoded[~lost], 1, rtol=1e-6, err_msg=name)


def test_scales_at_the_ends_of_their_range(backend):
    """Each row is one block, whose largest element comes first."""
    above = np.nextafter(np.float32(448), np.float32(np.inf))
    x = np.zeros((7, 32), F32)
    x[:, 0] = [0, 1, 448, above, np.inf, 1e-37, 1e-44]
    x[4, 1] = 1
    casts = {"mx": MXFP8, "f32": BLOCK.but(power_of_two=False)}
    results = backend.run(cast_program(x, casts), {"x": x}, "--as-is")
    assert results["mx.scale_inv"].view(np.uint8).ravel().tolist() == [0, 119, 127, 128, 254, 0, 0]
    assert results["mx.data"][:5, 0].astype(F32).tolist() == [0, 256, 448, 224, 448]
    assert results["mx.data"][4, 1] == 0
    smallest = 1 / np.finfo(F32).max
    assert results["f32.scale_inv"][[0, 2, 4, 5, 6], 0].tolist() == [1, 1, 1, smallest, smallest]


@pytest.mark.parametrize(("source", "via"), [(MXFP8, "f32"), (MXFP8.but(codes=E5M2), "bf16")])
def test_requantize_equals_its_chain(backend, cpu, rng, source, via):
    x, target = varied(rng, (70, 96)), MXFP8.but(columnwise=True)
    types = (source, target, target.but(swizzled=True))
    rows, columns, swizzled = (cast.type("70x96") for cast in types)
    wide = f"tensor<70x96x{via}>"
    chain = f"""func.func @forward(%q: {rows} {{te.name = "q"}})
        -> ({swizzled} {{te.name = "columns"}}, {wide} {{te.name = "decoded"}}) {{
      %v = te.dequantize %q : ({rows}) -> {wide}
      %c = te.block_quantize %v : ({wide}) -> {columns}
      %z = te.swizzle %c : ({columns}) -> {swizzled}
      return %z, %v : {swizzled}, {wide}
    }}"""
    joined = run("te-opt", "--te-fuse-casts", stdin=chain).stdout
    assert "te.requantize" in joined
    inputs = cpu.run(cast_program(x, {"q": source}), {"x": x}, "--as-is")
    expected = cpu.run(chain, inputs, "--as-is")
    assert_identical(expected["decoded"].astype(F32), round_trip(x, source))
    for name, tensor in backend.run(joined, inputs, "--as-is").items():
        assert_identical(tensor, expected[name], name)
