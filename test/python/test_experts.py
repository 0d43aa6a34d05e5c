"""Grouped layers and routing in the interpreter, against PyTorch."""

import numpy as np
import pytest

from harness import assert_close, assert_identical, error_of, relative_error, save, source_file

# FP32 sums of a few hundred terms, against FP64.
FP32_ERROR = 1e-5


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def rows_of(columns, element="f32"):
    return f"tensor<?x{columns}x{element}, #te.dims<rows: 4096>>"


def write_program(arguments, body, results):
    """`arguments` and `results` map names to types. `body` lists (results, op, operands)."""
    types, lines = dict(arguments), []
    for defined, op, operands in body:
        types |= defined
        signature = (
            f"({', '.join(types[name] for name in operands)}) -> ({', '.join(defined.values())})"
        )
        names = ", ".join(f"%{name}" for name in defined)
        lines.append(f"{names} = te.{op.format(*(f'%{name}' for name in operands))} : {signature}")
    ports = ", ".join(f'%{name}: {type} {{te.name = "{name}"}}' for name, type in arguments.items())
    outputs = ", ".join(f'{types[name]} {{te.name = "{name}"}}' for name in results)
    returned = f"{', '.join(f'%{n}' for n in results)} : {', '.join(types[n] for n in results)}"
    return "\n".join(
        [f"func.func @forward({ports}) -> ({outputs}) {{", *lines, f"return {returned}", "}"]
    )


def grouped_layer(groups, depth, width, transposed=False, offsets=False):
    matrix = f"{width}x{depth}" if transposed else f"{depth}x{width}"
    arguments = {
        "x": rows_of(depth),
        "w": f"tensor<{groups}x{matrix}xf32>",
        "b": f"tensor<{groups}x{width}xf32>",
        **dict.fromkeys(["sizes", "offsets"][: 1 + offsets], f"tensor<{groups}xi32>"),
    }
    op = "grouped_dense {}, {}, {} groups {}" + " at {}" * offsets + " {{transposed}}" * transposed
    return write_program(arguments, [({"y": rows_of(width)}, op, list(arguments))], ["y"])


def draw(rng, **shapes):
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def draw_layer(rng, sizes, rows, depth, width, transposed=False):
    matrix = (width, depth) if transposed else (depth, width)
    inputs = draw(rng, x=(rows, depth), w=(len(sizes), *matrix), b=(len(sizes), width))
    return inputs | draw(rng, **{"grad.y": (rows, width)}) | {"sizes": np.int32(sizes)}


def assert_agrees(torch, actual, inputs, names, function):
    """`function` makes `y` of the inputs `names`, and PyTorch differentiates it."""
    leaves = [torch.tensor(inputs[name], dtype=torch.float64, requires_grad=True) for name in names]
    y = function(*leaves)
    grads = torch.autograd.grad(y, leaves, torch.tensor(inputs["grad.y"], dtype=torch.float64))
    for name, expected in zip(["y", *(f"grad.{n}" for n in names)], [y, *grads], strict=True):
        assert_close(actual[name], expected.detach().numpy(), FP32_ERROR, name)


def assert_all_identical(actual, expected):
    for name in actual | expected:
        assert_identical(actual[name], expected[name], name)


def refusal(tmp_path, source, inputs):
    path = save(tmp_path / "inputs.safetensors", inputs)
    return error_of("te-run", source_file(source, tmp_path), "--device", "cpu", "--inputs", path)


@pytest.mark.parametrize("flags", [(), ("--save", "minimal")])
@pytest.mark.parametrize("offsets", [None, [2, 9, 9, 320]])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_dense(torch, cpu, rng, transposed, offsets, flags):
    sizes = [5, 0, 300, 1]
    inputs = draw_layer(rng, sizes, 330, 24, 7, transposed)
    if offsets:
        inputs["offsets"] = np.int32(offsets)

    def layer(x, w, b):
        y = x.new_zeros(330, 7)
        for group, first in enumerate(offsets or np.cumsum([0, *sizes[:-1]])):
            rows = slice(first, first + sizes[group])
            y[rows] = x[rows] @ (w[group].T if transposed else w[group]) + b[group]
        return y

    source = grouped_layer(4, 24, 7, transposed, bool(offsets))
    actual = cpu.run(source, inputs, *flags)
    assert_agrees(torch, actual, inputs, ["x", "w", "b"], layer)
    del inputs["grad.y"]
    assert_identical(cpu.run(source, inputs, "--as-is")["y"], actual["y"])


def test_no_rows_give_zero_gradients_of_full_shape(cpu, rng):
    actual = cpu.run(grouped_layer(4, 256, 256), draw_layer(rng, [0] * 4, 0, 256, 256))
    assert actual["y"].shape == actual["grad.x"].shape == (0, 256)
    assert_identical(actual["grad.w"], np.zeros((4, 256, 256), np.float32))
    assert_identical(actual["grad.b"], np.zeros((4, 256), np.float32))


def test_idle_experts_get_zero_gradients(cpu, rng):
    sizes = [162, 0, 2577, 446, 0, 83]
    actual = cpu.run(grouped_layer(6, 64, 24), draw_layer(rng, sizes, sum(sizes), 64, 24))
    for name in ("grad.w", "grad.b"):
        assert [bool(part.any()) for part in actual[name]] == [size > 0 for size in sizes]


@pytest.mark.parametrize("filler", [0, 1e30, np.nan])
@pytest.mark.parametrize("sizes", [[256], [100, 156]])
def test_spare_rows_reach_no_result(cpu, rng, sizes, filler):
    weights = f"tensor<{len(sizes)}x256x256xf32>"
    groups = {"sizes": f"tensor<{len(sizes)}xi32>", "b": f"tensor<{len(sizes)}x256xf32>"}
    dense = "grouped_dense {}, {}, {} groups {}"
    mlp = write_program(
        {"x": rows_of(256), "w": weights, "v": weights} | groups,
        [
            ({"h": rows_of(256)}, dense, ["x", "w", "b", "sizes"]),
            ({"a": rows_of(256)}, "activation gelu {}", ["h"]),
            ({"y": rows_of(256)}, dense, ["a", "v", "b", "sizes"]),
        ],
        ["y"],
    )

    def pad(tensors, names, value):
        spare = np.full((256, 256), value, np.float32)
        return tensors | {name: np.concatenate([tensors[name], spare]) for name in names}

    inputs = draw_layer(rng, sizes, 256, 256, 256) | draw(rng, v=(len(sizes), 256, 256))
    padded = cpu.run(mlp, pad(inputs, ["x", "grad.y"], filler))
    assert_all_identical(padded, pad(cpu.run(mlp, inputs), ["y", "grad.x"], 0))


def test_weight_gradients_repeat(cpu, rng):
    inputs = draw_layer(rng, [256, 128, 128, 256], 768, 512, 512)
    inputs["x"][256:384, 3] = 0
    first, *others = (cpu.run(grouped_layer(4, 512, 512), inputs) for _ in range(3))
    assert not first["grad.w"][1, 3].any()
    for other in others:
        assert_all_identical(other, first)


@pytest.mark.parametrize("name", ["w", "b"])
def test_fp32_gradients_are_unrounded(cpu, name):
    source = grouped_layer(4, 8, 8).replace("f32", "bf16")
    narrow = cpu.run(source)[f"grad.{name}"]
    wide = cpu.run(source, None, "--fp32-gradients", name)[f"grad.{name}"]
    assert_identical(wide.astype(narrow.dtype), narrow)
    assert relative_error(narrow, wide) > 0


def test_drawn_groups_fit(cpu):
    actual = cpu.run(grouped_layer(4, 8, 8, offsets=True))
    assert all(part.any() for part in actual["grad.w"])


@pytest.mark.parametrize(
    ("sizes", "offsets", "message"),
    [
        ([3, -1], [0, 3], "group 1 has -1 rows, but a size cannot be negative"),
        ([3, 6], [0, 3], "group 1 ends at row 9, but there are only 8 rows"),
        ([1, 2**31 - 1], [0, 2**31 - 1], "group 1 ends at row 4294967294"),
        ([3, 1], [0, 2], "group 1 starts at row 2, but cannot start before row 3"),
        ([3, 1], [-1, 3], "group 0 starts at row -1, but cannot start before row 0"),
    ],
)
def test_bad_groups(tmp_path, rng, sizes, offsets, message):
    inputs = draw_layer(rng, sizes, 8, 4, 4) | {"offsets": np.int32(offsets)}
    error = refusal(tmp_path, grouped_layer(2, 4, 4, offsets=True), inputs)
    assert f'te.grouped_gemm of layer "w": {message}' in error


def router(score, renormalize, experts, chosen):
    choice = {"y": rows_of(chosen), "experts": rows_of(chosen, "i32")}
    order = {"rows": choice["experts"], "sizes": f"tensor<{experts}xi32>"}
    body = [
        (choice, f"route {score} {{}}" + " {{renormalize}}" * renormalize, ["logits"]),
        (order, "sort_by_expert {}", ["experts"]),
    ]
    return write_program({"logits": rows_of(experts)}, body, [*choice, *order])


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_route(torch, cpu, rng, score, renormalize):
    inputs = draw(rng, logits=(50, 7), **{"grad.y": (50, 3)})

    def route(logits):
        weights = (logits.softmax(-1) if score == "softmax" else logits.sigmoid()).topk(3).values
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights

    actual = cpu.run(router(score, renormalize, 7, 3), inputs)
    assert_agrees(torch, actual, inputs, ["logits"], route)
    experts = np.argsort(-inputs["logits"])[:, :3]
    np.testing.assert_array_equal(actual["experts"], experts)
    np.testing.assert_array_equal(actual["sizes"], np.bincount(experts.flat))
    np.testing.assert_array_equal(
        actual["rows"].flat, np.argsort(experts, axis=None, kind="stable").argsort()
    )


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_ties_and_extreme_logits(cpu, score):
    logits = np.float32([[1, 2, 2, 2], [-1e30] * 4, [-np.inf, 0, -np.inf, 0], [9, 0, np.nan, 1]])
    actual = cpu.run(router(score, True, 4, 2), {"logits": logits}, "--inference")
    assert actual["experts"].tolist() == [[1, 2], [0, 1], [1, 3], [2, 0]]
    np.testing.assert_array_equal(actual["y"], [[0.5, 0.5]] * 3 + [[np.nan, np.nan]])


def mover(op, weighted):
    x, y = (rows_of(5), rows_of("3x5"))[:: 1 if op == "permute" else -1]
    arguments = {"x": x, "rows": rows_of(3, "i32")} | ({"w": rows_of(3)} if weighted else {})
    return write_program(
        arguments, [({"y": y}, op + " {}, {}" + ", {}" * weighted, list(arguments))], ["y"]
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("op", ["permute", "unpermute"])
def test_permutation(torch, cpu, rng, op, weighted):
    rows = rng.permutation(33).reshape(11, 3)
    x, y = ((11, 5), (11, 3, 5))[:: 1 if op == "permute" else -1]
    leaves = draw(rng, x=x, **({"w": (11, 3)} if weighted else {}))
    inputs = leaves | draw(rng, **{"grad.y": y}) | {"rows": np.int32(rows)}

    def move(x, w=None):
        factors = w[..., None] if weighted else torch.ones(11, 3, 1)
        if op == "unpermute":
            return (x.flatten(0, 1)[torch.tensor(rows)] * factors).sum(1)
        return (x[:, None] * factors).flatten(0, 1)[torch.tensor(rows.argsort(None))].reshape(y)

    assert_agrees(torch, cpu.run(mover(op, weighted), inputs), inputs, list(leaves), move)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0, 1, 3], "rows holds 3, but must hold numbers from 0 to 2"), ([1, 0, 1], "holds 1 twice")],
)
def test_bad_rows(tmp_path, rng, rows, message):
    inputs = draw(rng, x=(1, 5), **{"grad.y": (1, 3, 5)}) | {"rows": np.int32([rows])}
    assert message in refusal(tmp_path, mover("permute", weighted=False), inputs)
