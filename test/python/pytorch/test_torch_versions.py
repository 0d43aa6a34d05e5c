"""One installation of the package beside each of several versions of PyTorch, with no compiler."""

import os
import subprocess
import sys

import pytest

from harness import PREFIX

OTHERS = "TE_TEST_OTHER_PYTHONS"
PROGRAM = """
import copy, torch, te_mlir, te_mlir.pytorch as te
from torch.utils.checkpoint import checkpoint
from te_mlir.common import recipe

layer, x = te.Linear(32, 16, device="cpu"), torch.randn(8, 32, requires_grad=True)
with te.autocast(recipe=recipe.DelayedScaling()):
    y = layer(x)
y.sum().backward()
for ours, exact in ((y, x @ layer.weight.T), (x.grad, layer.weight.sum(0).expand(8, -1))):
    assert 0 < (ours - exact).norm() < 0.1 * exact.norm()
assert layer.fp8_scale[0] > 1
compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
assert torch.equal(compiled(x), layer(x))

def differentiate(wrap):
    twin = copy.deepcopy(layer)
    with te.autocast(recipe=recipe.DelayedScaling()):
        y = wrap(twin)(2 * x)
    y.square().sum().backward()
    return twin.weight.grad

def recompute(use_reentrant):
    return lambda module: lambda x: checkpoint(module, x, use_reentrant=use_reentrant)

def compile_recomputing(module):
    return torch.compile(recompute(False)(module), fullgraph=True, backend="aot_eager")

for wrap in (recompute(False), recompute(True), compile_recomputing):
    assert torch.equal(differentiate(wrap), differentiate(lambda module: module))
print(torch.__version__.split("+")[0], te_mlir.__file__)
"""


@pytest.mark.skipif(
    not os.environ.get(OTHERS), reason=f"{OTHERS} names no Python with another PyTorch"
)
def test_one_package_serves_several_versions(tmp_path):
    subprocess.run(["cmake", "--install", PREFIX, "--prefix", tmp_path], check=True)
    package = tmp_path / "python" / "te_mlir" / "__init__.py"
    environment = {"PYTHONPATH": str(tmp_path / "python"), "PATH": "", "HOME": str(tmp_path)}
    pythons, versions = [sys.executable, *os.environ[OTHERS].split(os.pathsep)], set()
    for python in map(os.path.abspath, pythons):
        result = subprocess.run(
            [python, "-c", PROGRAM], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        version, path = result.stdout.split()
        assert path == str(package)
        versions.add(version)
    assert len(versions) == len(pythons), f"the versions are not all different: {versions}"
