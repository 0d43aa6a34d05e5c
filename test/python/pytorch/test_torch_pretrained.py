"""A whole pretrained model under the default recipe, from its first step on."""

import copy
import inspect
import json.decoder

import pytest
import torch
import transformers

import te_mlir.pytorch as te
from harness import relative_error
from te_mlir.common import recipe

pytestmark = [pytest.mark.download, pytest.mark.slow]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256
# Each batch counts as a part of a mean over so many tokens, which makes its gradients small.
TOKENS_IN_MEAN = 65536


@pytest.fixture(scope="module")
def pretrained():
    """The model, and batches of Python source."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {type(error).__name__}")
    tokens = tokenizer(inspect.getsource(json.decoder), return_tensors="pt").input_ids
    return model, tokens[:, : 4 * LENGTH].split(LENGTH, 1)


def convert(model):
    return te.convert(copy.deepcopy(model), lambda name, _: name != "lm_head")


def differentiate(model, batch, **options):
    """The loss, and the gradients of the layers' matrices."""
    model.zero_grad()
    with te.autocast(**options):
        loss = model(batch, labels=batch).loss
    (loss * LENGTH / TOKENS_IN_MEAN).backward()
    return loss.item(), [each.grad for each in model.model.layers.parameters() if each.dim() == 2]


def median_error(gradients, exact):
    assert all(each.any() for each in gradients)
    errors = torch.tensor([*map(relative_error, gradients, exact)])
    assert errors.max() < 1
    return errors.median().item()


@pytest.mark.long
def test_a_first_step_is_as_good_as_current_scaling(pretrained):
    model, (batch, *_) = pretrained
    loss, exact = differentiate(copy.deepcopy(model), batch)
    with torch.no_grad(), te.autocast():
        evaluated = convert(model)(batch, labels=batch).loss.item()
    current, delayed = (
        median_error(differentiate(convert(model), batch, recipe=each)[1], exact)
        for each in (recipe.Float8CurrentScaling(), None)
    )
    print(f"loss {loss:.4f}, evaluated {evaluated:.4f}; errors {current=:.4f}, {delayed=:.4f}")
    assert evaluated == pytest.approx(loss, rel=0.03)
    assert delayed < 1.15 * current


@pytest.mark.long
def test_a_run_that_resumes_without_scales_follows_the_unbroken_one(pretrained):
    def train(model, batches):
        optimizer, losses = (
            torch.optim.SGD(model.parameters(), lr=1e-3 * TOKENS_IN_MEAN / LENGTH),
            [],
        )
        for batch in batches:
            losses.append(differentiate(model, batch)[0])
            optimizer.step()
        return losses

    def join(model):
        return torch.cat(
            [each.detach().flatten()[::97] for each in model.model.layers.parameters()]
        )

    model, batches = pretrained
    unbroken, resumed = convert(model), convert(model)
    train(unbroken, batches[:2])
    resumed.load_state_dict(unbroken.state_dict())
    start = join(unbroken)
    expected, losses = (train(each, batches[2:]) for each in (unbroken, resumed))
    update, wanted = join(resumed) - start, join(unbroken) - start
    cosine, ratio = torch.cosine_similarity(update, wanted, 0), update.norm() / wanted.norm()
    print(f"losses {losses} against {expected}; updates: cosine {cosine:.3f}, ratio {ratio:.3f}")
    assert losses == pytest.approx(expected, rel=0.02)
    assert cosine > 0.8
    assert 0.8 < ratio < 1.25
