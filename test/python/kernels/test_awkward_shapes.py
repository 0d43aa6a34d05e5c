"""Dense layers and casts whose sizes fit no tile, or no 32-bit integer."""

import itertools

import pytest

import te_mlir
from expert_programs import draw_layer, rows_of, write_program
from expert_reference import TOLERANCE, compute_layer
from harness import Backend, assert_close
from harness.casts import BLOCK, MXFP8, NVFP4


@pytest.mark.parametrize(
    ("rows", "depth", "width", "recipe"),
    [
        (4096, 712, 896, "delayed"),
        (4096, 712, 896, "block"),
        (1, 256, 5120, "current"),
        (1, 256, 5120, "mxfp8"),
        (7, 256, 5120, "block"),
        (50, 256, 5120, "mxfp8"),
        (129, 256, 5120, "current"),
        (129, 256, 5120, "block"),
    ],
)
def test_the_caller_pads_nothing(device, tmp_path, rng, rows, depth, width, recipe):
    types = {"x": rows_of(depth, "bf16"), "w": f"tensor<{width}x{depth}xbf16>"}
    types["b"] = f"tensor<{width}xbf16>"
    dense = {"y": rows_of(width, "bf16")}, "dense {}, {}, {} contract [1] x [1]", list(types)
    # NumPy makes the same casts, for a grouped layer with one group.
    grouped = draw_layer(rng, [rows], rows, depth, width, transposed=True)
    inputs = {name: grouped[name] for name in ("x", "grad.y")} | {n: grouped[n][0] for n in "wb"}
    flags = ("--recipe", recipe, "--steps", 2 if recipe == "delayed" else 1)
    actual = Backend(device, tmp_path).run(write_program(types, [dense], ["y"]), inputs, *flags)
    for name, expected in compute_layer(recipe, grouped, transposed=True).items():
        is_stacked = name in ("grad.w", "grad.b")
        assert_close(actual[name], expected[0] if is_stacked else expected, TOLERANCE, name)


def test_no_size_wraps_at_32_bits():
    """The frontends' tests run such a layer on a GPU."""
    rows, elements = 19345706, 19345706 * 128
    types = {"x": f"tensor<{rows}x128xbf16>", "w": "tensor<16x128xbf16>"}
    dense = {"y": f"tensor<{rows}x16xbf16>"}, "dense {}, {} contract [1] x [1]", list(types)
    program = te_mlir.compile(write_program(types, [dense], ["y"]), recipe="delayed")
    assert program.tensors["x"].nbytes == program.tensors["grad.x"].nbytes == 2 * elements
    assert program.saved_bytes >= elements
    assert max(command["bytes"] for command in program.report["commands"]) >= 4 * elements


def write_cast_and_inverse(rows, recipe, direction):
    """Two programs, so that the codes pass through memory."""
    wide, scalar = f"tensor<{rows}x128xbf16>", "tensor<f32>"
    body = [({"amax": scalar}, "amax {}", ["x"])]
    if recipe == "current":
        codes = f"!te.quantized<tensor<{rows}x128xf8E4M3FN>, {direction}>"
        body.append(({"scale": scalar}, "compute_scale {} for f8E4M3FN", ["amax"]))
        body.append(({"q": codes}, "quantize {}, {}", ["x", "scale"]))
    else:
        cast = {"block": BLOCK, "mxfp8": MXFP8, "nvfp4": NVFP4}[recipe]
        codes = cast.but(columnwise=direction == "columnwise").type(f"{rows}x128")
        op, operands = (" amax {}", ["x", "amax"]) if recipe == "nvfp4" else ("", ["x"])
        body.append(({"q": codes}, "block_quantize {}" + op, operands))
    return (
        write_program({"x": wide}, body, ["amax", "q"]),
        write_program({"q": codes}, [({"y": wide}, "dequantize {}", ["q"])], ["y"]),
    )


def test_the_last_element_survives_a_cast(device):
    """On a GPU it lies beyond 2^31. Each cast then takes 15 GB, so they are one test."""
    torch = pytest.importorskip("torch")
    rows, target = (19345706, "sm_90a") if device == "cuda" else (298, "cpu")

    def round_trip(sources):
        x = torch.zeros(rows, 128, dtype=torch.bfloat16, device=device)
        x[-1, -1] = 3
        tensors = {"x": x, "y": torch.full_like(x, torch.nan), "amax": x.new_zeros(()).float()}
        for source in sources:
            program = te_mlir.compile(source, target=target, inference=True)
            for name in program.tensors.keys() - tensors.keys():
                tensors[name] = x.new_empty(program.tensors[name].nbytes, dtype=torch.uint8)
            program.run("forward", {name: tensors[name] for name in program.tensors})
        return tensors["amax"].item(), torch.equal(tensors["y"], x)

    casts = itertools.product(("current", "block", "mxfp8", "nvfp4"), ("rowwise", "columnwise"))
    results = {cast: round_trip(write_cast_and_inverse(rows, *cast)) for cast in casts}
    torch.cuda.empty_cache()
    assert results == dict.fromkeys(results, (3, True))
