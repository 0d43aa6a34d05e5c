"""Grouped layers through the Python package on a GPU: CUDA graphs, repeats and the error flags."""

import numpy as np
import pytest

import te_mlir
from expert_programs import QWEN, draw_layer, grouped_layer
from expert_reference import assert_groups_match, compute_layer
from harness import BF16

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "i32": torch.int32}


class Step:
    """A program with all its tensors, at the given sizes or else its bounds."""

    def __init__(self, program, **sizes):
        self.program, live = program, program.bounds | sizes
        self.tensors = {
            name: torch.full(
                [live.get(dim, dim) for dim in info.shape],
                info.initial_value,
                dtype=DTYPES[info.dtype],
                device="cuda",
            )
            for name, info in program.tensors.items()
        }
        self.arenas = {
            name: torch.empty(getattr(program, f"{name}_bytes"), dtype=torch.uint8, device="cuda")
            for name in ("saved", "workspace")
        }
        program.load()

    def get_names(self, *roles):
        return [name for name, info in self.program.tensors.items() if info.role in roles]

    def write(self, arrays):
        for name, array in arrays.items():
            self.tensors[name].copy_(torch.from_numpy(array.astype(np.float64)))

    def run(self):
        stream = torch.cuda.current_stream().cuda_stream
        for entry in ("forward", "backward", "update_scales"):
            if entry in self.program.entries:
                self.program.run(entry, self.tensors, stream=stream, **self.arenas)

    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.run()
        return graph

    def read(self, name):
        return self.tensors[name].float().cpu().numpy()


@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_one_graph_follows_the_routing(recipe):
    config = QWEN | {"hidden_size": 256, "moe_intermediate_size": 128}
    program = te_mlir.compile(config, batch=2, seq=128, recipe=recipe, deterministic=True)
    direct, captured = Step(program), Step(program)
    Step(program).run()
    graph, loads = captured.capture(), set()
    torch.manual_seed(0)
    for _ in range(3):
        for name in direct.get_names("input", "parameter", "output_gradient"):
            if direct.tensors[name].is_floating_point():
                direct.tensors[name].normal_(std=0.1 if direct.tensors[name].ndim > 1 else 1)
            captured.tensors[name].copy_(direct.tensors[name])
        direct.run()
        graph.replay()
        for name in direct.get_names("output", "gradient", "state"):
            assert direct.tensors[name].any(), name
            assert torch.equal(captured.tensors[name], direct.tensors[name]), name
        loads.add(tuple(np.bincount(direct.read("router_logits").argmax(-1).ravel())))
    assert len(loads) == 3


def test_one_graph_follows_the_sizes_and_reports_bad_ones(rng):
    step = Step(te_mlir.compile(grouped_layer(4, 256, 256), recipe="current"), rows=600)
    step.run()
    graph = step.capture()
    for sizes in ([150] * 4, [0, 599, 0, 1], [7, 0, 130, 0]):
        inputs = draw_layer(rng, sizes, 600, 256, 256)
        step.write(inputs)
        graph.replay()
        expected = compute_layer("current", inputs)
        assert_groups_match({name: step.read(name) for name in expected}, expected, inputs)
    assert step.tensors["error_flags"].item() == 0
    # The flag stays until the caller clears it.
    for sizes in ([150, 150, 150, 151], [150] * 4):
        step.write({"sizes": np.int32(sizes)})
        graph.replay()
        assert step.tensors["error_flags"].item() == 1


def test_weight_gradients_repeat(rng):
    inputs = draw_layer(rng, [256, 128, 128, 256], 768, 2048, 2048)
    inputs["x"][256:384, 3] = BF16.type(0)
    step = Step(te_mlir.compile(grouped_layer(4, 2048, 2048), recipe="block"), rows=768)
    step.write(inputs)
    step.run()
    first = step.tensors["grad.w"].clone()
    assert not first[1, 3].any()
    expected = compute_layer("block", inputs)
    assert_groups_match({name: step.read(name) for name in expected}, expected, inputs)
    for _ in range(200):
        step.tensors["grad.w"].fill_(torch.nan)
        step.run()
        assert torch.equal(step.tensors["grad.w"], first)
