"""A forked child compiles and interprets as its parent does, whose threads it lacks."""

import multiprocessing

import numpy as np
import pytest

import te_mlir

# Large enough to be shared out among threads.
PRODUCT = """
!x = tensor<256x512xf32>
!y = tensor<256x256xf32>
func.func @forward(%x: !x {te.name = "x"}) -> (!y {te.name = "y"}) {
  %h = te.add %x, %x : (!x, !x) -> !x
  %y = te.dense %h, %x contract [1] x [1] : (!x, !x) -> !y
  return %y : !y
}
"""

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def run_in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hangs" if status is None else "the child fails"


def multiply(program):
    x = np.random.default_rng(0).integers(-2, 3, (256, 512)).astype(np.float32)
    y = np.empty((256, 256), np.float32)
    program.run("forward", {"x": x, "y": y})
    np.testing.assert_array_equal(y, 2 * np.einsum("ik,jk", x, x))


def test_children_and_grandchildren_interpret():
    program = te_mlir.compile(PRODUCT, target="cpu", inference=True)

    def work():
        multiply(program)
        run_in_child(lambda: multiply(te_mlir.compile(PRODUCT, target="cpu", inference=True)))

    multiply(program)
    run_in_child(work)
    multiply(program)


def test_a_child_compiles_kernels(tmp_path, monkeypatch):
    def compile_afresh(name):
        monkeypatch.setenv("TE_MLIR_CACHE_DIR", str(tmp_path / name))
        te_mlir.compile(PRODUCT, inference=True).save(tmp_path / f"{name}.tem")
        assert any((tmp_path / name).iterdir())

    compile_afresh("parent")
    run_in_child(lambda: compile_afresh("child"))
    assert (tmp_path / "child.tem").read_bytes() == (tmp_path / "parent.tem").read_bytes()
