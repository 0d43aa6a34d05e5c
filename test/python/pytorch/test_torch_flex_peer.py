"""The peer of the attention benchmark computes what the benchmark's own programs do."""

import itertools

import pytest
import torch

import te_mlir
from bench import flex
from bench.attention import Shape
from torch_support import draw, error

SHAPES = {
    "packed": Shape(1, 150, 4, 2, 16, documents=(3, 100, 47)),
    "capped": Shape(2, 150, 4, 2, 16, window=2),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", SHAPES)
def test_flex_attention_has_our_masks_and_scores(name):
    shape = SHAPES[name]
    # So large that the cap bends the scores.
    tensors = {
        name: 8 * draw(shape.batch, 150, width, device="cpu", seed=seed)
        for seed, (name, width) in enumerate({"q": 64, "k": 32, "v": 32}.items())
    }
    expected = shape.build_flex("cpu")(*(each.float() for each in tensors.values()))
    tensors |= {"y": torch.empty_like(tensors["q"]), "lse": torch.empty(shape.batch, 4, 150)}
    if shape.documents:
        tensors["offsets"] = torch.tensor([*itertools.accumulate(shape.documents)]).int()
        tensors["error_flags"] = torch.zeros(1, dtype=torch.int32)
    te_mlir.compile(shape.write(), target="cpu").run("attend", tensors)
    assert error(tensors["y"], expected) < 4e-3


def test_the_peer_repeats_each_pass_alone():
    """With a stand-in, since flex_attention has no backward pass on the CPU."""
    inputs = {
        name: draw(4, 4, device="cpu", seed=seed, dtype=torch.float32)
        for seed, name in enumerate(("q", "k", "v", "dy"))
    }
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        peer = flex.Peer(lambda q, k, v: (q @ k).tanh() @ v, inputs)
        for run in (peer.backward, peer.forward, peer.backward):
            run()
    weights = (inputs["q"] @ inputs["k"]).tanh()
    torch.testing.assert_close(peer.tensors["dv"], weights.T @ inputs["dy"])
