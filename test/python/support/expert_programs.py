"""What the tests of grouped layers and of routing share."""

import numpy as np
import pytest

from harness import BF16, assert_close, assert_identical, error_of, normal, save, source_file

FP32_ERROR = 1e-5
RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")

WIDTH, EXPERTS = 64, 6
_SMALL = {
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN = _SMALL | {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 40,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 3,
}
MIXTRAL = _SMALL | {"model_type": "mixtral", "num_local_experts": EXPERTS}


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


def draw(rng, **shapes):
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def grouped_layer(groups, depth, width, transposed=False, offsets=False, element="bf16"):
    matrix = f"{width}x{depth}" if transposed else f"{depth}x{width}"
    arguments = {
        "x": rows_of(depth, element),
        "w": f"tensor<{groups}x{matrix}x{element}>",
        "b": f"tensor<{groups}x{width}x{element}>",
        **dict.fromkeys(["sizes", "offsets"][: 1 + offsets], f"tensor<{groups}xi32>"),
    }
    op = "grouped_dense {}, {}, {} groups {}" + " at {}" * offsets + " {{transposed}}" * transposed
    return write_program(arguments, [({"y": rows_of(width, element)}, op, list(arguments))], ["y"])


def grouped_mlp(groups, width):
    rows, weights = rows_of(width, "bf16"), f"tensor<{groups}x{width}x{width}xbf16>"
    shared = {"b": f"tensor<{groups}x{width}xbf16>", "sizes": f"tensor<{groups}xi32>"}
    dense = "grouped_dense {}, {}, {} groups {}"
    body = [
        ({"h": rows}, dense, ["x", "w", *shared]),
        ({"a": rows}, "activation gelu {}", ["h"]),
        ({"y": rows}, dense, ["a", "v", *shared]),
    ]
    return write_program({"x": rows, "w": weights, "v": weights} | shared, body, ["y"])


def draw_layer(rng, sizes, rows, depth, width, transposed=False, dtype=BF16):
    shapes = {
        "x": (rows, depth),
        "w": (len(sizes), *((width, depth) if transposed else (depth, width))),
        "b": (len(sizes), width),
        "grad.y": (rows, width),
    }
    inputs = {name: normal(rng, shape, dtype) for name, shape in shapes.items()}
    return inputs | {"sizes": np.int32(sizes)}


def get_rows(inputs):
    """A slice of the rows for each group."""
    sizes = inputs["sizes"].tolist()
    firsts = inputs.get("offsets", np.cumsum([0, *sizes[:-1]])).tolist()
    return [slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)]


def with_spare_rows(tensors, names, count, value):
    def extend(tensor):
        return np.concatenate([tensor, np.full((count, tensor.shape[1]), value, tensor.dtype)])

    return tensors | {name: extend(tensors[name]) for name in names}


def assert_agrees(actual, inputs, names, function):
    """`function` makes `y` of the inputs `names`, and PyTorch differentiates it."""
    torch = pytest.importorskip("torch")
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
