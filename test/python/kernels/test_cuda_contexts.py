"""A program keeps to its caller's order in every CUDA context of its device, and to that device."""

import contextlib
import ctypes

import pytest
import torch

import te_mlir
import te_mlir.pytorch as te
from te_mlir import _native

pytestmark = pytest.mark.gpu

# A generated kernel, then one of cuBLASLt.
PRODUCT = """
!x = tensor<256x256xf32>
func.func @forward(%x: !x {te.name = "x"}) -> (!x {te.name = "y"}) {
  %h = te.add %x, %x : (!x, !x) -> !x
  %y = te.dense %h, %x contract [1] x [1] : (!x, !x) -> !x
  return %y : !x
}
"""
# The first product leaves room, and so gets a side stream.
TWO_PRODUCTS = """
!x = tensor<1280x1280xf32>
func.func @forward(%x: !x {te.name = "x"}) -> (!x {te.name = "y"}, !x {te.name = "z"}) {
  %y = te.dense %x, %x contract [1] x [1] : (!x, !x) -> !x
  %z = te.dense %x, %x contract [1] x [0] : (!x, !x) -> !x
  return %y, %z : !x, !x
}
"""
DELAY_CYCLES = 100_000_000


def call(function, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments) == 0, function


@contextlib.contextmanager
def green():
    """It is destroyed afterwards."""
    context = torch.cuda.green_contexts.GreenContext.create(16, 0)
    context.set_context()
    try:
        yield
    finally:
        torch.cuda.current_stream().synchronize()
        context.pop_context()


@pytest.fixture(scope="module")
def contexts():
    torch.zeros(1, device="cuda")
    created = ctypes.c_void_p()
    call("cuCtxCreate_v2", ctypes.byref(created), 0, 0)
    call("cuCtxPopCurrent_v2", None)

    @contextlib.contextmanager
    def second():
        call("cuCtxPushCurrent_v2", created)
        try:
            yield
        finally:
            torch.cuda.synchronize()
            call("cuCtxPopCurrent_v2", None)

    return {"primary": contextlib.nullcontext, "green": green, "second": second}


def compile_product(source=PRODUCT):
    major, minor = torch.cuda.get_device_capability()
    target = f"sm_{major}{minor}{'a' if major >= 9 else ''}"
    program = te_mlir.compile(source, target=target, inference=True)
    tensors = {
        name: torch.zeros(info.shape, device="cuda") for name, info in program.tensors.items()
    }
    workspace = torch.empty(program.workspace_bytes, dtype=torch.uint8, device="cuda")
    return program, tensors, workspace


@pytest.mark.parametrize("then", ["primary", "green", "second"])
@pytest.mark.parametrize("first", ["primary", "green", "second"])
def test_a_run_follows_its_producer_and_precedes_its_consumer(contexts, first, then):
    program, tensors, workspace = compile_product()
    x, result = (
        torch.randint(-2, 3, (256, 256), device="cuda").float(),
        torch.zeros(256, 256).cuda(),
    )
    expected = 2 * x.cpu() @ x.cpu().T
    torch.cuda.synchronize()
    with contexts[first]():
        program.run("forward", tensors, workspace=workspace)
    with contexts[then]():
        # The first launch of a kernel may wait for the device, and so hide a lack of order.
        for factor in (0, 1):
            torch.cuda._sleep(DELAY_CYCLES)
            torch.mul(x, factor, out=tensors["x"])
            program.run("forward", tensors, workspace=workspace)
            result.copy_(tensors["y"])
    assert torch.equal(result.cpu(), expected)


@pytest.mark.parametrize("place", ["primary", "green", "second", "graph"])
def test_side_streams_keep_the_order_too(contexts, place):
    program, tensors, workspace = compile_product(TWO_PRODUCTS)
    result, graph = torch.zeros_like(tensors["y"]), torch.cuda.CUDAGraph()

    def step(value):
        torch.cuda._sleep(DELAY_CYCLES)
        tensors["x"].fill_(value)
        stream = torch.cuda.current_stream().cuda_stream
        program.run("forward", tensors, workspace=workspace, stream=stream)
        torch.add(tensors["y"], tensors["z"], out=result)

    step(0)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph) if place == "graph" else contexts[place]():
        step(1)
        step(2)
    if place == "graph":
        graph.replay()
    assert result.eq(2 * 4 * 1280).all()


@pytest.mark.parametrize("green_first", [True, False])
def test_a_layer_moves_in_and_out_of_a_green_context(green_first):
    # Each order has plans of its own.
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    layer = te.TransformerLayer(128, 272 + 16 * green_first, 2, device="cuda", **options)
    x, results = torch.randn(96, 2, 128, dtype=torch.bfloat16, device="cuda"), []
    places = [green, contextlib.nullcontext] if green_first else [contextlib.nullcontext, green]
    for place in 2 * places:
        late = torch.zeros_like(x)
        with torch.no_grad(), place():
            torch.cuda._sleep(DELAY_CYCLES)
            results.append(layer(late.copy_(x)).clone())
    for result in results[1:]:
        assert torch.equal(result, results[0])


@pytest.mark.parametrize("name", ["x", "y", "workspace"])
def test_a_tensor_on_another_gpu_is_refused(monkeypatch, name):
    """One card is enough: DLPack is made to say that the tensor is on the next."""
    program, tensors, workspace = compile_product()
    describe, stray = _native.describe_array, (tensors | {"workspace": workspace})[name]

    def misplace(tensor):
        info, owner = describe(tensor)
        return info | {"device_index": info["device_index"] + (tensor is stray)}, owner

    tensors["x"].fill_(1)
    for _ in ("before it is loaded", "and afterwards"):
        with monkeypatch.context() as patch:
            patch.setattr(_native, "describe_array", misplace)
            with pytest.raises(ValueError, match=f"'{name}' is on cuda:1, but .* on cuda:0"):
                program.run("forward", tensors, workspace=workspace)
        program.run("forward", tensors, workspace=workspace)
        assert tensors["y"].eq(512).all()
