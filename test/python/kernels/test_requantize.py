"""Grouped MXFP8 requantization: one kernel, against the chain of four and against NumPy."""

import itertools

import numpy as np
import pytest

from harness import BF16, E4M3, compile_program
from harness.spills import TARGETS, assert_no_spills
from harness.tensors import E8M0
from program_builder import DTYPES, Groups, Program, Type

# Those of Transformer Engine's test: the columns, the rows of each group, and the capacity.
LAYOUTS = [
    (512, (1024,), 1024),
    (512, (512,) * 4, 2048),
    (256, (256, 1024, 128, 640), 2048),
    (512, (0, 512, 256), 768),
    (384, (256, 0, 0, 512), 768),
    (512, (512, 256, 0), 768),
    (8192, (512, 256, 512), 2048),
    (512, (0, 512, 0, 256), 1024),
    (8192, (2048, 4096, 1024, 1024), 8192),
]
FORMATS, INTERMEDIATES = ("f8E4M3FN", "f8E5M2"), ("f32", "bf16")
VARIANTS = list(itertools.product(FORMATS, INTERMEDIATES, (False, True)))
# What the runners fill results with.
UNTOUCHED = 0xFF


def build(columns, groups, capacity, variants, *, with_chain=True):
    """Each variant is a format, an intermediate type, and whether it gives the BF16 values.

    The chain's cast reads values that come from outside, since it would fuse with their decoding.
    """
    bound = max(capacity, 2048)
    program, tokens = Program(rows=bound), Type(("rows", columns), "f32")
    sizes = program.input("sizes", [groups], "i32")
    table = program.op("group_table $", [sizes], Groups(groups, ("rows",)))
    compact, swizzled = (
        tokens.of("f8E4M3FN", f"columnwise, 32x1xf8E8M0FNU, {order}groups {groups}")
        for order in ("", "swizzled, ")
    )
    scales = Type((bound + 128 * groups, columns // 32), "f8E8M0FNU")
    for index, (codes, via, has_values) in enumerate(variants):
        rowwise = tokens.of(codes, "rowwise, 1x32xf8E8M0FNU")
        q = program.quantized_input(f"fused{index}.q", rowwise)
        types = {"copy": swizzled, "values": tokens.of("bf16"), "scales": scales}
        if not has_values:
            del types["values"]
        results = program.op(f"requantize $ via {via} groups $", [q, table], *types.values())
        for name, result in zip(types, results, strict=True):
            program.output(f"fused{index}.{name}", result)
        if not (with_chain and has_values):
            continue
        q = program.quantized_input(f"chain{index}.q", rowwise)
        program.output(
            f"chain{index}.between", program.op("dequantize $ groups $", [q, table], tokens.of(via))
        )
        program.output(
            f"chain{index}.scales", program.op("swizzled_scales $ groups $", [q, table], scales)
        )
        x = program.input(f"chain{index}.x", tokens.shape, via)
        copy = program.op("block_quantize $ groups $", [x, table], compact)
        program.output(
            f"chain{index}.copy", program.op("swizzle $ groups $", [copy, table], swizzled)
        )
    return program.text


def swizzle(entries):
    """From a row for each line and a column for each block."""
    lines, blocks = entries.shape
    return entries.reshape(lines // 128, 4, 32, blocks // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


def requantize(codes, exponents, via):
    """Of squares of 32 by 32 codes, with an exponent for each row: the values in between, the new
    codes, and an exponent for each column."""
    factors = np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents.astype(int) - 127))
    between = (codes.astype(np.float32) * factors.astype(np.float32)).astype(DTYPES[via])
    values = between.astype(np.float32)
    amaxes = np.fmax.reduce(np.abs(values), 1, keepdims=True, initial=0)
    bits = (amaxes * np.uint32(0x3B124925).view(np.float32)).view(np.uint32)
    field, mantissa = bits >> 23, bits & 0x7FFFFF
    scales = np.minimum(field + (mantissa > np.where(field == 0, 0x400000, 0)), 254)
    scaled = values * np.ldexp(np.float32(1), 127 - scales.astype(np.int32))
    return between, scaled.clip(-448, 448).astype(E4M3), scales.astype(np.uint8)


def draw_squares(rng, count):
    """Every code, under scales that are ordinary in some squares and extreme in others."""
    codes = rng.integers(0, 256, (count, 32, 32), np.uint8)
    # Infinities leave little else of a block.
    codes[count // 4 :] &= 0xBF
    codes[-1, :, :20] = 0
    centres = rng.choice([127, 127, 120, 3, 0, 252], (count, 1, 1))
    return codes, (centres + rng.integers(-5, 6, (count, 32, 1))).clip(0, 255).astype(np.uint8)


def assemble(squares, choices):
    """No square depends on another, so a large matrix needs only a few different ones."""
    return squares[choices].transpose(0, 2, 1, 3).reshape(len(choices) * squares.shape[1], -1)


def head_of(array, size):
    """The bits of its first elements, with one pattern for all NaNs."""
    bits = array.ravel()[:size].view(f"u{array.itemsize}")
    if array.dtype == E8M0:
        return bits
    magnitude = bits.dtype.type(2 ** (8 * array.itemsize - 1) - 1)
    largest = np.array(448 if array.dtype == E4M3 else np.inf, array.dtype).view(bits.dtype)
    return np.where(bits & magnitude > largest, magnitude, bits)


def check_variants(backend, rng, columns, sizes, capacity, variants):
    codes, exponents = draw_squares(rng, 200)
    choices = rng.integers(0, len(codes), (capacity // 32, columns // 32))
    live = choices[: sum(sizes) // 32]
    inputs, expected = {"sizes": np.array(sizes, np.int32)}, []
    for index, (format_, via, has_values) in enumerate(variants):
        with np.errstate(invalid="ignore", over="ignore"):
            between, data, scales = requantize(codes.view(DTYPES[format_]), exponents, via)
            values = between.astype(BF16)
        groups = np.split(assemble(scales, live), np.cumsum(sizes)[:-1] // 32)
        expected.append(
            {
                "between": assemble(between, live),
                "values": assemble(values, live),
                "copy.data": assemble(data, live),
                "copy.scale_inv": np.concatenate([swizzle(each.T) for each in groups]).view(E8M0),
                "scales": swizzle(assemble(exponents, live)).view(E8M0),
            }
        )
        for path in ("fused", "chain")[: 1 + has_values]:
            inputs[f"{path}{index}.q.data"] = assemble(codes, choices).view(DTYPES[format_])
            inputs[f"{path}{index}.q.scale_inv"] = assemble(exponents, choices).view(E8M0)
        if has_values:
            inputs[f"chain{index}.x"] = assemble(between, choices)

    outputs = backend.run(build(columns, len(sizes), capacity, variants), inputs, "--as-is")
    assert len(outputs) == sum(8 if has_values else 3 for *_, has_values in variants)
    for name, actual in outputs.items():
        path, result = name.split(".", 1)
        wanted = expected[int(path[5:])][result]
        size = wanted.size
        assert actual.dtype == wanted.dtype, name
        assert np.array_equal(head_of(actual, size), head_of(wanted, size)), name
        if path.startswith("chain"):
            continue
        if (twin := outputs.get(name.replace("fused", "chain"))) is not None:
            assert actual.ravel()[:size].tobytes() == twin.ravel()[:size].tobytes(), name
        if backend.name != "cpu":
            assert (actual.ravel()[size:].view(np.uint8) == UNTOUCHED).all(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "sizes", "capacity"), [each for each in LAYOUTS if each[0] <= 512], ids=str
)
def test_layouts(backend, rng, columns, sizes, capacity):
    check_variants(backend, rng, columns, sizes, capacity, VARIANTS)


@pytest.mark.slow
@pytest.mark.parametrize(("format_", "via"), list(itertools.product(FORMATS, INTERMEDIATES)))
@pytest.mark.parametrize(
    ("columns", "sizes", "capacity"), [each for each in LAYOUTS if each[0] > 512], ids=str
)
def test_wide_layouts(kernel_backend, rng, columns, sizes, capacity, format_, via):
    """The simulator would take minutes over all the columns, so it gets the first 128."""
    variants = [(format_, via, has_values) for has_values in (False, True)]
    columns = columns if kernel_backend.name == "cuda" else 128
    check_variants(kernel_backend, rng, columns, sizes, capacity, variants)


def test_uneven_groups_pass_the_check(kernel_backend):
    """te-run draws groups that end inside blocks, and must not compare the rows after them."""
    program = build(128, 3, 300, [("f8E5M2", "f32", True)])
    kernel_backend.check(program, "--as-is", "--size", "rows=300")


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_it_is_one_kernel_without_spills(tmp_path, target):
    program = build(8192, 4, 32768, [("f8E4M3FN", "f32", True)], with_chain=False)
    report = compile_program(program, tmp_path, "--inference", "--target", target)[1]
    assert [command["fused_ops"] for command in report["commands"]] == [
        ["group_table"],
        ["dequantize", "block_quantize", "convert", "swizzled_scales"],
    ]
    assert_no_spills(report)
