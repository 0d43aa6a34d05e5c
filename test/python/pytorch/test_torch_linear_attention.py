"""Gated DeltaNet against its recurrence, one token at a time."""

import pytest
import torch
from torch.nn import functional

import te_mlir.pytorch as te
from torch_support import draw, error

HEADS, KEY, VALUE, LENGTH = 2, 8, 6, 70
KINDS = {1: te.GatedDeltaNetAttention, 2: te.GatedDeltaNet2Attention}


def recur(state, query, key, value, g, beta, w=None):
    """Of one sequence. The state is [heads, value, key]."""
    if w is None:
        g, beta, w = g[..., None], beta[..., None], beta[..., None]
    query, key = (functional.normalize(each, dim=-1) for each in (query, key))
    outputs = []
    for at in range(len(key)):
        state = state * g[at, :, None].exp()
        held = (state * (beta[at] * key[at])[:, None]).sum(-1)
        state = state + (w[at] * value[at] - held)[..., None] * key[at, :, None]
        outputs.append((state * query[at, :, None]).sum(-1).flatten() / KEY**0.5)
    return torch.stack(outputs), state


def draw_inputs(version, device):
    gates = [(), ()] if version == 1 else [(KEY,), (KEY,), (VALUE,)]
    query, key, value, g, *others = (
        draw(2, LENGTH, HEADS, *size, device=device, seed=seed, dtype=torch.float32)
        for seed, size in enumerate([(KEY,), (KEY,), (VALUE,), *gates])
    )
    g = -g.abs() / 8
    g[0, 5] = -torch.inf
    state = draw(2, HEADS, VALUE, KEY, device=device, seed=9, dtype=torch.float32)
    return [x.requires_grad_() for x in (state, query, key, value, g, *map(torch.sigmoid, others))]


@pytest.mark.parametrize("version", KINDS)
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_the_recurrence(device, version, layout):
    state, *tokens = inputs = draw_inputs(version, device)
    lengths = [LENGTH, 3 if layout == "thd" else LENGTH]
    outputs, states = zip(
        *(recur(state[at], *(x[at, :n] for x in tokens)) for at, n in enumerate(lengths)),
        strict=True,
    )
    arrange = {"sbhd": lambda x: x.transpose(0, 1), "thd": lambda x: x.flatten(0, 1)}
    arrange = arrange.get(layout, lambda x: x)
    sums = torch.tensor([0, LENGTH, sum(lengths)], dtype=torch.int32, device=device)
    ours = KINDS[version](HEADS, (KEY, VALUE), layout)(
        *map(arrange, tokens),
        cu_seqlens=sums if layout == "thd" else None,
        checkpoint_core_attention=layout == "sbhd",
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    expected = arrange(torch.nn.utils.rnn.pad_sequence(outputs, True)), torch.stack(states)
    seeds = [draw(*x.shape, device=device, dtype=torch.float32) for x in expected]
    results = ([*each, *torch.autograd.grad(each, inputs, seeds)] for each in (ours, expected))
    for result, wanted in zip(*results, strict=True):
        assert error(result, wanted) < 1e-4


def test_the_erase_gate_as_logits():
    _, *tokens, beta, w = draw_inputs(2, "cpu")
    attention = te.GatedDeltaNet2Attention(HEADS, (KEY, VALUE), "bshd")
    options = {"use_qk_l2norm_in_kernel": True}
    y = attention(
        *tokens, beta, w, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True, **options
    )
    assert error(y, attention(*tokens, 2 * beta.sigmoid(), w, **options)) < 1e-6


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("needs beta", {"beta": None}),
        (r"beta is \[2, 2\]", {"beta": torch.zeros(2, 2)}),
        ("take none", {"cu_seqlens": torch.tensor([0, 2], dtype=torch.int32)}),
        ("initial_state must be", {"initial_state": torch.zeros(2, HEADS, KEY, VALUE)}),
    ],
)
def test_refusals(message, options):
    _, *tokens, beta = draw_inputs(1, "cpu")
    with pytest.raises(ValueError, match=message):
        te.GatedDeltaNetAttention(HEADS, (KEY, VALUE), "bshd")(*tokens, **{"beta": beta} | options)
