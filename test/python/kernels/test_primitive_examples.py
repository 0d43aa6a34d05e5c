"""The examples that are written in primitives, against PyTorch."""

import numpy as np
import pytest
import torch

from harness import BF16, E4M3, EXAMPLES, assert_close, compile_program, normal
from harness.spills import assert_no_spills


def leaf(array):
    return torch.tensor(array.astype(np.float64), requires_grad=True)


@pytest.mark.parametrize(("name", "most"), [("softmax", 2), ("cross_entropy", 4), ("adamw", 2)])
def test_launches(tmp_path, name, most):
    _, report = compile_program(EXAMPLES / f"{name}.mlir", tmp_path, "--require-fusion")
    assert report["launches"] <= most
    assert_no_spills(report)
    # A few numbers for each row are saved, and no matrix.
    assert report["saved_bytes"] < 1 << 20


def test_softmax(backend, rng):
    # Without the shift, the powers of the last row would overflow.
    x = (3 * rng.standard_normal((5, 8192)) + [[0], [0], [-200], [0], [200]]).astype(BF16)
    x[1, 100:] = -np.inf
    grad = normal(rng, x.shape)
    outputs = backend.run(EXAMPLES / "softmax.mlir", {"x": x, "grad.y": grad})

    logits = leaf(x)
    expected = torch.softmax(logits, -1)
    expected.backward(torch.tensor(grad.astype(np.float64)))
    assert_close(outputs["y"], expected.detach().numpy(), 4e-3)
    assert_close(outputs["grad.x"], logits.grad.numpy(), 4e-3)


def test_cross_entropy(backend, rng):
    x = (8 * rng.standard_normal((5, 128256))).astype(BF16)
    x[3] *= 50
    labels = np.array([0, 128255, -100, 77, 70001], np.int32)
    inputs = {"logits": x, "labels": labels, "grad.loss": np.array(2, np.float32)}
    outputs = backend.run(EXAMPLES / "cross_entropy.mlir", inputs)

    logits = leaf(x)
    loss = torch.nn.functional.cross_entropy(
        30 * torch.tanh(logits / 30), torch.tensor(labels).long()
    )
    (2 * loss).backward()
    # The quick tanh is good to 2^-11, which is 0.015 in a capped logit and so 1.5% in its power.
    assert outputs["loss"] == pytest.approx(loss.item(), abs=0.015)
    assert_close(outputs["grad.logits"], logits.grad.numpy(), 0.015)
    assert not outputs["grad.logits"][2].any()


def test_adamw(backend, rng):
    shape = (192, 256)
    source = (EXAMPLES / "adamw.mlir").read_text().replace("4096x4096", "192x256")
    weight = leaf(rng.standard_normal(shape).astype(np.float32))
    optimizer = torch.optim.AdamW([weight], lr=0.01, weight_decay=0.1)
    state = {name: np.zeros(shape, np.float32) for name in ("exp_avg", "exp_avg_sq")}
    state["weight"] = weight.detach().numpy().astype(np.float32)
    scale = np.array(75, np.float32)
    for step in (1, 2, 3):
        gradient = normal(rng, shape)
        scalars = {"learning_rate": np.array(0.01, np.float32), "step": np.array(step, np.int32)}
        outputs = backend.run(source, state | scalars | {"gradient": gradient, "scale": scale})
        before, state = state["weight"], {name: outputs[name] for name in state}

        weight.grad = torch.tensor(gradient.astype(np.float64))
        optimizer.step()
        assert_close(state["weight"] - before, weight.detach().numpy() - before, 1e-4)
        for name in ("exp_avg", "exp_avg_sq"):
            assert_close(state[name], optimizer.state[weight][name].numpy(), 1e-6)

    assert outputs["amax"] == np.abs(state["weight"]).max()
    codes = (state["weight"] * scale).astype(E4M3)
    assert np.array_equal(outputs["rowwise.data"], codes)
    assert np.array_equal(outputs["columnwise.data"], codes.T)
    assert outputs["rowwise.scale_inv"] == 1 / scale
