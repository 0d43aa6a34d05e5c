"""The gated delta rule, a chunk of tokens at a time (arXiv:2412.06464).

A plan is straight-line code and cannot loop over chunks, so these are PyTorch's operators.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _run_chunk(
    state: Tensor, query: Tensor, key: Tensor, erased: Tensor, written: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """All but `state` are [batch, heads, tokens, channels]. `decay` may have a single channel."""
    total, count = decay.cumsum(-2), key.shape[-2]
    is_later = torch.ones(count, count, dtype=torch.bool, device=key.device).triu(1)[..., None]
    # Only differences are exponentiated, and only those that are not positive.
    fading = (total[..., :, None, :] - total[..., None, :, :]).masked_fill(is_later, -torch.inf)
    fading = fading.exp()

    def meet_keys(rows: Tensor) -> Tensor:
        if decay.shape[-1] == 1:
            return rows @ key.mT * fading.squeeze(-1)
        return torch.einsum("...ic,...ijc->...ij", rows, fading * key[..., None, :, :])

    # Each token's update depends on those before it in the chunk, through a triangular system.
    updates = torch.linalg.solve_triangular(
        meet_keys(erased).tril(-1),
        written - erased * total.exp() @ state,
        upper=False,
        unitriangular=True,
    )
    output = query * total.exp() @ state + meet_keys(query) @ updates
    last = total[..., -1:, :]
    return output, last.exp().mT * state + (key * (last - total).exp()).mT @ updates


def apply_delta_rule(
    state: Tensor, query: Tensor, key: Tensor, erased: Tensor, written: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """For each token, `S = exp(decay) S`, `S += key (written - erased S)`, and it gives `query S`.

    The tokens are [batch, length, heads, channels] and `state` is [batch, heads, key, value].
    """
    if not key.shape[1]:
        return written, state
    # A decay for each channel needs a cube of that many tokens.
    size = 64 if decay.shape[-1] == 1 else 16
    # Below this the state is forgotten anyway, and a sum of decays would lose its small terms.
    decay = functional.threshold(decay, -100.0, -100.0)
    tokens = (each.transpose(1, 2) for each in (query, key, erased, written, decay))
    outputs = []
    for chunk in zip(*(torch.split(each, size, 2) for each in tokens), strict=True):
        output, state = _run_chunk(state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 2).transpose(1, 2), state
