"""Programs that the libraries cannot take as written still give the interpreter's results."""

import itertools

import pytest

from block_cases import SCHEMES, varied
from harness import PROGRAMS, Backend, assert_close, save
from program_builder import Program, Type

DIRECTIONS = list(itertools.product(["rowwise", "columnwise"], repeat=2))
M, N, K = 7, 21, 50


def entry(arguments, lines, results):
    """@forward, from the types of its arguments and results by their names in `lines`."""
    signature = ", ".join(f"%{name}: {type_}" for name, type_ in arguments.items())
    names = ", ".join(f"%{name}" for name, _ in results)
    types = ", ".join(type_ for _, type_ in results)
    body = "\n".join(lines)
    return f"func.func @forward({signature}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}"


def operand(length, direction, element):
    rows, columns = (length, K) if direction == "rowwise" else (K, length)
    return f"tensor<{rows}x{columns}x{element}>"


def quantize(name, length, direction, element):
    """The type and the ops of %NAME_codes, which is the BF16 argument `name` quantized."""
    source, scalar = operand(length, direction, "bf16"), "tensor<f32>"
    codes = f"!te.quantized<{operand(length, direction, element)}, {direction}>"
    return codes, [
        f"%{name}_amax = te.amax %{name} : ({source}) -> {scalar}",
        f"%{name}_scale = te.compute_scale %{name}_amax for {element} : ({scalar}) -> {scalar}",
        f"%{name}_codes = te.quantize %{name}, %{name}_scale : ({source}, {scalar}) -> {codes}",
    ]


@pytest.mark.parametrize(("left", "right"), DIRECTIONS)
@pytest.mark.parametrize(("element", "result"), [("bf16", "bf16"), ("f16", "f32")])
def test_ragged_gemm(kernel_backend, left, right, element, result):
    a, b, bias = operand(M, left, element), operand(N, right, element), f"tensor<{N}x{element}>"
    y = f"tensor<{M}x{N}x{result}>"
    gemm = f'%y = te.gemm fprop %a {left}, %b {right}, %bias {{layer = "fc"}}'
    source = entry(
        {"a": a, "b": b, "bias": bias}, [f"{gemm} : ({a}, {b}, {bias}) -> {y}"], [("y", y)]
    )
    kernel_backend.check(source, "--as-is")


@pytest.mark.parametrize("cuts", [(0, [(0, 3), (3, 4)]), (1, [(0, 16), (16, 5)]), (1, [(19, 2)])])
def test_parts_of_an_fp8_weight_gradient(kernel_backend, cuts):
    """The last cut is too near the end of its operand to be a GEMM of its own."""
    a, a_lines = quantize("a", M, "columnwise", "f8E5M2")
    b, b_lines = quantize("b", N, "columnwise", "f8E4M3FN")
    whole = f"tensor<{M}x{N}xbf16>"
    gemm = f'%w = te.scaled_gemm wgrad %a_codes, %b_codes {{layer = "fc"}} : ({a}, {b}) -> {whole}'
    lines, results = [*a_lines, *b_lines, gemm], []
    axis, parts = cuts
    for offset, length in parts:
        part = f"tensor<{length}x{N}xbf16>" if axis == 0 else f"tensor<{M}x{length}xbf16>"
        lines.append(f"%p{offset} = te.slice %w axis {axis} from {offset} : ({whole}) -> {part}")
        results.append((f"p{offset}", part))
    arguments = {"a": operand(M, "columnwise", "bf16"), "b": operand(N, "columnwise", "bf16")}
    kernel_backend.check(entry(arguments, lines, results), "--as-is")


@pytest.mark.parametrize("live", [5, 139])
def test_fp32_block_scales(kernel_backend, rng, tmp_path, live):
    """Each pair of block shapes, whole and sliced, with a ragged number of rows."""
    program = Program(rows=139)
    x = program.input("x", ["rows", 200], "bf16", varied)
    w = program.input("w", [170, 200], "bf16", varied)
    for left, right in itertools.product(["lines", "squares"], repeat=2):
        a, b = SCHEMES[left].cast(program, x, "rowwise"), SCHEMES[right].cast(program, w, "rowwise")
        start = 128 if right == "squares" else 37
        part_type = SCHEMES[right].type_of(Type((21, 200), "bf16"), "rowwise")
        part = program.op(f"slice $ axis 0 from {start}", [b], part_type)
        for name, operands, shape in [
            ("whole", [a, b], ("rows", 170)),
            ("part", [a, part], ("rows", 21)),
            ("parts", [part, b], (21, 170)),
        ]:
            gemm = f'scaled_gemm fprop @ {{layer = "{name}"}}'
            program.output(f"{left}.{right}.{name}", program.op(gemm, operands, Type(shape, "f32")))
    inputs = program.draw(rng, {"rows": live}, gradients=False)
    kernel_backend.check(program.text, "--as-is", "--inputs", save(tmp_path / "in", inputs))


def test_results_that_need_copies(kernel_backend):
    matrix, part, flat = "tensor<5x12xbf16>", "tensor<5x3xbf16>", "tensor<15xbf16>"
    lines = [
        f"%sum = te.add %x, %x : ({matrix}, {matrix}) -> {matrix}",
        f"%part = te.slice %sum axis 1 from 5 : ({matrix}) -> {part}",
        f"%flat = te.reshape %part : ({part}) -> {flat}",
    ]
    results = [("x", matrix), *3 * [("sum", matrix)], *2 * [("part", part)], ("flat", flat)]
    kernel_backend.check(entry({"x": matrix}, lines, results), "--as-is", "--tolerance", 0)


@pytest.mark.parametrize("source", ["linear", "ragged_mlp"])
def test_emulated_fp8_gemms(tmp_path, cpu, source):
    """Decoding rounds both operands to BF16. A second layer turns that into whole FP8 steps."""
    path, flags = PROGRAMS / f"{source}.mlir", ("--recipe", "current")
    expected = cpu.run(path, None, *flags)
    actual = Backend("host", tmp_path).run(path, None, *flags, "--target", "sm_80")
    for name, tensor in expected.items():
        assert_close(actual[name], tensor, 0.01 if source == "linear" else 0.05)
