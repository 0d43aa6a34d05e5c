"""What the tests of grouped layers and of routing share."""

import numpy as np
import pytest

from harness import assert_close, assert_identical, error_of, save, source_file

FP32_ERROR = 1e-5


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
