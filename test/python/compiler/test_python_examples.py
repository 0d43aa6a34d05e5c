"""The Python examples run, and do what they say."""

import re

import pytest

from harness.programs import run_example


def test_build_ir():
    errors = re.findall(r"([\d.]+)% from FP32", run_example("build_ir.py"))
    assert [1 < float(each) < 8 for each in errors] == [True, True]


@pytest.mark.slow
def test_finetune():
    sizes = "--width=64", "--layers=1", "--batch=4", "--seq=32", "--steps=30", "--rate=5e-3"
    recipes = "--recipes", "bf16", "delayed", "delayed+attention"
    output = run_example("finetune.py", "--device", "cpu", *sizes, *recipes)
    (first, exact), *others = re.findall(r"loss ([\d.]+) to ([\d.]+)", output)
    assert float(exact) < 0.7 * float(first)
    assert len({exact, *(last for _, last in others)}) == 3
    assert all(abs(float(last) / float(exact) - 1) < 0.02 for _, last in others)
