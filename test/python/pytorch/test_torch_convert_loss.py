"""The fused loss of a converted model, and its logits, which are computed only if they are read."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import te_mlir.pytorch as te
from model_families import build_model, differentiate, make_batch
from torch_support import RECIPES, autocast, few_on_gpu


def build_pair(family="llama", device="cpu", **options):
    original = build_model(family, device)
    return te.convert(copy.deepcopy(original), **options), original


def is_fused(model):
    return any(each.op == "cross_entropy" for each in te.explain(model).findings)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=3e-5)


@few_on_gpu("family", ["llama", "gemma2", "cohere", "gpt2", "t5"], ["llama"])
def test_the_loss_and_its_gradients(device, family):
    models, batch = build_pair(family, device), make_batch(family, device)
    options = {} if family == "t5" else {"num_items_in_batch": torch.tensor(40, device=device)}
    assert_close(*(differentiate(model, batch, **options) for model in models))
    assert_close(*(model(**batch).loss for model in models))
    assert is_fused(models[0])


def test_no_tensor_of_logits_is_made():
    model, batch = te.convert(build_model("gemma2", vocab_size=1000)), make_batch("gemma2")
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        outputs = model(**batch)
        # Accelerate does this to every output.
        assert outputs.logits.float().shape == (2, 9, 1000)
        outputs.loss.backward()
    names = {each.name for each in profile.events() if [1000, 64] in each.input_shapes}
    assert "aten::embedding" in names
    assert "aten::linear" not in names


def test_logits_that_are_read_after_the_step():
    results = []
    for model in build_pair():
        outputs = model(**make_batch("llama"))
        outputs.loss.backward()
        torch.optim.AdamW(model.parameters(), 0.5, fused=True).step()
        results.append(outputs.logits)
    assert_close(*results)
    assert type(results[0]) is torch.Tensor


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def write_through_a_view(logits):
    view, twice = logits.view(-1, 96), 2 * logits
    view[3] = 0
    return logits * twice


def read_without_gradients(logits):
    with torch.inference_mode():
        logits.argmax(-1)
    return logits.square()


def read_under_a_mode(logits):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        return logits.square()


READS = {
    "function": Square.apply,
    "view": write_through_a_view,
    "inference": read_without_gradients,
    "mode": read_under_a_mode,
    "compiled": lambda logits: torch.compile(lambda x: x.square(), backend="eager")(logits),
    "list": lambda logits: torch.cat([logits, logits.tanh()]).square(),
    "pickle": lambda logits: logits * pickle.loads(pickle.dumps(logits)).detach(),
}


@pytest.mark.parametrize("read", READS)
def test_a_second_loss_on_the_logits(read):
    results = []
    for model in build_pair():
        outputs = model(**make_batch("llama"))
        (loss := outputs.loss + READS[read](outputs.logits).mean()).backward()
        results.append([loss, *(each.grad for each in model.parameters())])
    assert_close(*results)


def test_a_batch_without_labels_that_count():
    batch = make_batch("llama")
    batch["labels"].fill_(-100)
    models = build_pair()
    assert all(model(**batch).loss.isnan() for model in models)
    assert_close(*(differentiate(model, batch) for model in models))


def test_what_turns_it_off():
    batch, refusing = make_batch("llama"), {"filter": lambda name, _: name != "lm_head"}
    for options in ({"fuse_loss": False}, refusing, {"quantize": lambda *_: True}):
        model, _ = build_pair(recipe=RECIPES["current"], **options)
        assert type(model(**batch).logits) is torch.Tensor
        assert not is_fused(model)
    model, _ = build_pair()
    assert type(model(batch["input_ids"]).logits) is torch.Tensor
    with autocast("current"):
        model(**batch)
    assert te.explain(model).findings[-1].is_quantized
