"""How long a compiled program lives."""

from jax_support import draw, on_device  # isort: skip  # noqa: F401

import gc
import re

import jax
import numpy as np
import pytest

from te_mlir import _native
from te_mlir.jax import _programs
from te_mlir.jax._ffi import plans
from te_mlir.jax.layernorm import layernorm

X, GAMMA = draw("x", 4, 16), np.ones(16, np.float32)


@pytest.mark.usefixtures("on_device")
def test_a_program_lives_as_long_as_anything_can_call_it(monkeypatch):
    def trace(epsilon):
        return jax.jit(lambda x: layernorm(x, GAMMA, None, "rmsnorm", epsilon=epsilon)).trace(X)

    def find_key(lowered):
        return re.search(r'program = "(\w+)"', lowered.as_text())[1]

    monkeypatch.setattr(plans, "capacity", 0)
    monkeypatch.setattr(_programs, "_FEWEST_TO_FREE", 1)
    dropped, traced, lowered, compiled = (trace(0.01 + at / 1000) for at in range(4))
    keys = [find_key(each.lower()) for each in (dropped, traced, lowered, compiled)]
    lowered, executable = lowered.lower(), compiled.lower().compile().runtime_executable()
    del dropped, compiled
    jax.clear_caches()
    gc.collect()
    jax.block_until_ready(jax.numpy.asarray(X))
    trace(0.02)
    assert not _native.xla.remove(keys[0]), "nothing could call it"
    results = [each.compile()(X) for each in (traced.lower(), lowered)]
    results += executable.execute([jax.numpy.asarray(X)])
    expected = X / np.sqrt((np.float32(X) ** 2).mean(1, keepdims=True))
    for result in results:
        np.testing.assert_allclose(np.float32(result), expected, rtol=0.03)
    del executable
    gc.collect()
    _programs.free_unused(fewest=0)
    assert not _native.xla.remove(keys[3])
