"""Every `te` op has an example in its description, and each example is valid IR.

They are read from the reference, which test_docs.py holds to the .td files.
"""

import re

import pytest

from harness import ROOT, run

REFERENCE = ROOT / "docs" / "reference" / "te.md"

pytestmark = pytest.mark.skipif(not REFERENCE.exists(), reason="a bundle has no sources")


def examples_by_op():
    sections = re.findall(r"^### `(te\.\w+)`(.*?)(?=^###? )", REFERENCE.read_text(), re.M | re.S)
    return {op: re.findall(r"^```mlir\n(.*?)^```$", text, re.M | re.S) for op, text in sections}


def as_function(op, example):
    """A function around `example`, whose arguments are the values that it does not define."""
    arguments, defined = {}, set()
    for statement in re.split(r"^(?=%)", example, flags=re.M):
        results, _, rest = statement.partition(" = ")
        if typed := re.match(r"(.*?): \((.*?)\)\s+->", rest, re.S):
            # In a te.map's `%a = %x`, only `%x` is an operand.
            operands = re.findall(r"%\w+\b(?! =)", typed[1])
            types = re.split(r",\s+(?=tensor<|!te\.|i1\b)", typed[2])
            pairs = zip(operands, types, strict=True)
            arguments |= {name: type_ for name, type_ in pairs if name not in defined}
        defined.update(re.findall(r"%\w+", results))
    signature = ", ".join(f"{name}: {type_}" for name, type_ in arguments.items())
    return f"func.func @{op}({signature}) {{\n{example}return\n}}\n"


def test_every_op_has_an_example():
    examples = examples_by_op()
    assert "te.map" in examples
    assert not [op for op, texts in examples.items() if f"{op} " not in "".join(texts)]


def test_examples_verify():
    functions = [as_function(op, text) for op, texts in examples_by_op().items() for text in texts]
    verified = run("te-opt", "--split-input-file", stdin="// -----\n".join(functions))
    assert verified.stdout.count("func.func") == len(functions)
