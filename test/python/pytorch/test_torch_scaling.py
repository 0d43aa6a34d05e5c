"""Delayed scales across changes of recipe, threads and ranks."""

import copy
import gc
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import te_mlir.pytorch as te
from harness.ranks import LOCAL_NCCL
from te_mlir.common.recipe import DelayedScaling, Format
from torch_support import assert_identical, draw, error

MODULES = {
    "results": lambda **at: (te.Linear(32, 32, **at), {"fp8_output": True, "fp8_grad": True}),
    "mlp": lambda **at: (te.LayerNormMLP(32, 32, **at), {}),
    "experts": lambda **at: (te.GroupedLinear(3, 32, 32, **at), {"m_splits": [4, 0, 12]}),
}


def build(device="cpu"):
    torch.manual_seed(0)
    return te.Linear(32, 32, device=device)


def batch(device, seed=1):
    return draw(16, 32, device=device, seed=seed, dtype=torch.float32)


def train(model, gains=(1,), options=None, **settings):
    """Returns the last gradient of the first parameter."""
    first = next(model.parameters())
    for gain in gains:
        model.zero_grad()
        with te.autocast(recipe=DelayedScaling(**{"amax_history_len": 4} | settings)):
            y = model((gain * batch(first.device)).requires_grad_(), **options or {})
        y.backward(gain * batch(first.device, seed=2))
    return first.grad


def reload(model):
    loaded = build(model.weight.device)
    loaded.load_state_dict(model.state_dict())
    return loaded


as_it_is_or_reloaded = pytest.mark.parametrize(
    "carry", [lambda model: model, reload], ids=["kept", "reloaded"]
)


@as_it_is_or_reloaded
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"fp8_format": Format.E4M3}),
        ({"fp8_format": Format.E4M3}, {}),
        ({"margin": 3}, {"fp8_format": Format.E4M3}),
        ({"amax_compute_algo": "most_recent"}, {"amax_compute_algo": "most_recent", "margin": 2}),
    ],
    ids=["to E4M3", "to hybrid", "less margin", "more margin"],
)
def test_another_format_or_margin_is_as_if_it_had_been_so(device, carry, before, after):
    changed, unchanged = build(device), build(device)
    train(changed, (8, 3), **before)
    train(unchanged, (8, 3), **after)
    changed = carry(changed)
    assert_identical(train(changed, **after), train(unchanged, **after))
    assert_identical(changed.state_dict(), unchanged.state_dict())


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_loading_under_the_same_recipe_changes_no_scale(algorithm):
    """Amaxes that differ by powers of two look like a change of margin."""
    model = build()
    for gain in (8, 1, 2, 1, 4, 0.5):
        train(model, (gain,), amax_compute_algo=algorithm)
        loaded = reload(model)
        with te.autocast(recipe=DelayedScaling(amax_history_len=4, amax_compute_algo=algorithm)):
            loaded(batch("cpu"))
            assert_identical(loaded.fp8_scale, model.fp8_scale)


@pytest.mark.parametrize("kind", MODULES)
def test_each_slot_follows_its_own_format(kind):
    model, options = MODULES[kind](device="cpu")
    train(model, (1, 1), options)
    before = model.fp8_scale.clone()
    # Zeros have no amax, so this only changes the format.
    with te.autocast(recipe=DelayedScaling(amax_history_len=4, fp8_format=Format.E4M3)):
        model(torch.zeros(16, 32), **options)
    divided = (before / model.fp8_scale == 128).nonzero().flatten().tolist()
    assert divided == {"results": [2, 4], "mlp": [2, 5], "experts": [6, 8]}[kind]
    assert (model.fp8_scale[before == 1] == 1).all()


@pytest.mark.parametrize(
    ("carry", "length"), [(copy.deepcopy, 1), (reload, 2)], ids=["no history", "amax has left"]
)
def test_another_format_when_the_history_lacks_the_amax(carry, length):
    model = build()
    train(model, (1.3, 1), amax_history_len=length)
    gradient = train(carry(model), amax_history_len=length, fp8_format=Format.E4M3)
    assert error(gradient, batch("cpu", seed=2).T @ batch("cpu")) < 0.06


@as_it_is_or_reloaded
@pytest.mark.parametrize(("length", "kept"), [(2000, [1, 8, 2, 4]), (6, [1, 8, 2, 4]), (3, [2, 4])])
def test_another_length_keeps_the_newest_amaxes(device, carry, length, kept):
    model = build(device)
    train(model, (1, 8, 2))
    model = carry(model)
    train(model, (4,), amax_history_len=length)
    amaxes = model.fp8_amax_history[0] / batch(device).abs().max()
    assert amaxes.tolist() == [0] * (length - len(kept)) + kept


@as_it_is_or_reloaded
def test_scales_that_the_caller_sets_are_used_as_they_are(carry):
    model = build()
    train(model)
    model = carry(model)
    chosen = model.fp8_scale.mul_(0.5).clone()
    with te.autocast(recipe=DelayedScaling(fp8_format=Format.E4M3)):
        model(batch("cpu"))
        assert_identical(model.fp8_scale, chosen)


def evaluate(model):
    with torch.no_grad(), te.autocast(recipe=DelayedScaling(amax_history_len=4)):
        return model(batch("cpu"))


def evaluated(model):
    evaluate(model)
    return model


@pytest.mark.parametrize("carry", [lambda model: model, reload, copy.deepcopy, evaluated])
def test_a_history_that_is_written_before_the_first_call_is_kept(carry):
    model = build()
    model.fp8_amax_history[0, -1] = 100
    model.fp8_scale[0] = 2
    train(model := carry(model))
    assert model.fp8_amax_history[0].tolist() == [0, 0, 100, batch("cpu").abs().max()]
    assert model.fp8_scale[0] == pytest.approx(448 / 100)


def test_a_saved_history_can_be_copied_into_a_new_module():
    trained, new = build(), build()
    train(trained, (8, 3))
    for key in ("fp8_scale", "fp8_amax_history"):
        getattr(new, key).copy_(trained.state_dict()[key])
    assert_identical(train(new), train(trained))
    assert_identical(new.state_dict(), trained.state_dict())


def test_a_written_history_is_reset_and_overwritten_like_any_other():
    for clear in te.Linear.reset_parameters, lambda x: x.load_state_dict(build().state_dict()):
        model = build()
        model.fp8_amax_history.fill_(100)
        clear(model)
        assert not model.fp8_amax_history.any()


def test_a_part_writes_to_the_history_of_its_new_layer():
    layer = te.TransformerLayer(16, 16, 2, device="cpu")
    layer.layernorm_mlp.fp8_amax_history[:, -1] = 5
    assert layer.state_dict()["fp8_amax_history"][:, -1].tolist() == [0] * 6 + [5] * 6


def test_zero_scales_keep_overwritten_weights_from_being_clipped():
    train(model := build())
    with torch.no_grad():
        model.weight.copy_(8 * model.weight)
    expected = batch("cpu") @ model.weight.detach().T
    assert error(evaluate(model), expected) > 0.5
    model.fp8_scale.zero_()
    assert error(evaluate(model), expected) < 0.06


def test_a_loaded_scale_that_was_not_learnt_is_used_as_it_is():
    model = build()
    train(model)
    model.load_state_dict(model.state_dict() | {"fp8_scale": torch.full((5,), 4096.0)})
    with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
        model(batch("cpu"))
        assert model.fp8_scale.tolist() == [4096] * 5


def test_evaluation_under_another_recipe_reads_the_same_state(device):
    model, results = build(device), []
    train(model, (1, 8))
    before = copy.deepcopy(model.state_dict())
    for settings in ({"amax_history_len": 4}, {"fp8_format": Format.E4M3}):
        with torch.no_grad(), te.autocast(recipe=DelayedScaling(**settings)):
            results.append(model(batch(device)))
    assert_identical(*results)
    assert_identical(model.state_dict(), before)


@pytest.mark.gpu
@as_it_is_or_reloaded
def test_a_change_does_not_wait_for_the_device(carry):
    model, x = build("cuda"), batch("cuda")
    changed = {"fp8_format": Format.E4M3, "amax_history_len": 8}
    train(build("cuda"), **changed)
    train(model)
    model = carry(model)
    # Loading may leave the state on the host.
    with torch.no_grad(), te.autocast(recipe=DelayedScaling(amax_history_len=4)):
        model(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with te.autocast(recipe=DelayedScaling(**changed)):
            model(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.fp8_amax_history.shape == (5, 8)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_step_in_another_thread_updates_only_its_own_model(device, phase):
    def run(interrupt):
        model, x = build(device), batch(device)
        with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
            first = model(x)
            if phase == "forward":
                interrupt()
            y = model(3 * first)
        if phase == "backward":
            first.register_hook(lambda _: interrupt())
        y.backward(x)
        return model.weight.grad, model.state_dict()

    # On the CPU, since a GPU's one autograd thread is busy with the hook.
    other, twin = build(), build()

    def train_other():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(train, other).result()
        states.append(copy.deepcopy(other.state_dict()))

    states = []
    assert_identical(run(train_other), run(lambda: None))
    train(twin)
    assert_identical(states, [twin.state_dict()])


def test_models_in_threads_train_as_they_do_alone(device):
    def run(start):
        model, gradients = copy.deepcopy(original), []
        start()
        for index in range(20):
            model.zero_grad()
            x = batch(device, index) * (index + 1)
            with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
                y = model(x) + te.checkpoint(model, (3 * x).requires_grad_())
            y.backward(x)
            gradients.append(model.weight.grad)
        return gradients, model.state_dict()

    original = build(device)
    expected = run(lambda: None)
    with ThreadPoolExecutor(3) as pool:
        assert_identical([*pool.map(run, [threading.Barrier(3).wait] * 3)], [expected] * 3)


class Checkpointed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return te.checkpoint(self.inner, x, use_reentrant=False)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda model: model, Checkpointed], ids=["plain", "checkpointed"])
def test_each_replica_of_data_parallel_trains_as_a_model_of_its_own(wrap):
    model, twins = build("cuda"), [build("cuda"), build("cuda")]
    parallel = torch.nn.DataParallel(wrap(model), device_ids=[0, 0])
    for index in range(3):
        halves = [batch("cuda", index), 50 * batch("cuda", index + 9)]
        with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
            y = parallel(torch.cat(halves))
            expected = torch.cat([twin(x) for twin, x in zip(twins, halves, strict=True)])
        for each in (y, expected):
            each.backward(torch.cat(halves))
        assert_identical(y, expected)
        assert_identical(model.state_dict(), twins[0].state_dict())
        assert_identical(model.weight.grad, twins[0].weight.grad + twins[1].weight.grad)
        for each in (model, *twins):
            each.zero_grad()


def run_layers(layers, amax):
    """Each sees that amax in its input, and twice as much in its gradient."""
    x = torch.full((4, layers[0].in_features), amax, device=layers[0].weight.device)
    with te.autocast(recipe=DelayedScaling(amax_history_len=4, amax_compute_algo="most_recent")):
        outputs = [layer(x) for layer in layers]
    torch.autograd.backward(outputs, [2 * x] * len(layers))


def assert_amaxes(layers, amaxes):
    scales = [layer.fp8_scale[[0, 2]].tolist() for layer in layers]
    assert scales == [[448 / amax, 57344 / (2 * amax)] for amax in amaxes]


def skip_layers(rank, device):
    layers = [build(device) for _ in range(4)]
    run_layers(layers, 0.5)
    run_layers([layers[rank], layers[2]], (2.0, 64.0)[rank])
    assert_amaxes(layers, [2, 64, 64, 0.5])

    # One rank frees a layer before the other, and then both make one.
    if rank == 0:
        layers[0] = None
    gc.collect()
    run_layers([layers[1 + rank]], (4.0, 8.0)[rank])
    assert_amaxes(layers[1:], [4, 8, 0.5])
    layers[3] = build(device)
    run_layers(layers[3:], (1.0, 16.0)[rank])
    run_layers([layers[2 - rank]], (32.0, 2.0)[rank])
    assert_amaxes(layers[1:], [2, 32, 16])

    # Evaluation needs no other rank.
    if rank == 1:
        with te.autocast(recipe=DelayedScaling(amax_history_len=4)), torch.no_grad():
            layers[1](batch(device))

    for amax in (math.inf, math.nan):
        for spoilt in range(2):
            with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
                layers[1](batch(device))
                if rank == spoilt:
                    layers[1].fp8_amax_history[0, 0] = amax
            assert layers[1].fp8_scale[0] == 448 / 2

    with pytest.raises(RuntimeError, match=r"ran \[1, 2\] modules for the first time"):
        run_layers([build(device) for _ in range(1 + rank)], 1.0)
    return [(layer.fp8_scale.cpu(), layer.fp8_amax_history.cpu()) for layer in layers[1:]]


@pytest.mark.slow
def test_ranks_may_skip_layers(device, tmp_path, monkeypatch):
    for name, value in (LOCAL_NCCL | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    workers = []
    try:
        for rank in "01":
            # NCCL lets ranks share a card only if it takes them to be on two machines.
            monkeypatch.setenv("NCCL_HOSTID", f"rank-{rank}")
            workers.append(subprocess.Popen([sys.executable, __file__, rank, tmp_path, device]))
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert_identical(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)))


def work(rank, folder, device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(skip_layers(rank, device), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])


@pytest.mark.gpu
def test_one_cuda_graph_serves_cold_and_warm_slots():
    layer = te.LayerNormMLP(64, 256, device="cuda", params_dtype=torch.bfloat16)
    x, dy = (torch.randn(128, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))

    def run():
        with te.autocast():
            y = layer(x)
        return y, *torch.autograd.grad(y, [*layer.parameters()], 1e-9 * dy)

    with torch.cuda.stream(torch.cuda.Stream()):
        cold = [each.detach().clone() for each in run()]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    for _ in range(2):
        layer.fp8_scale.fill_(1)
        layer.fp8_amax_history.zero_()
        for _ in range(2):
            graph.replay()
            assert all(each.any() for each in results)
            torch.testing.assert_close([*results], cold, rtol=0, atol=0)
