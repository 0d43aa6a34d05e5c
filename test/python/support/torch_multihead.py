"""MultiheadAttention in plain PyTorch, on [batch, length, hidden] and parameters by their names."""

import torch
from torch.nn import functional

from torch_attention import attend, differentiate, widen
from torch_support import draw, error

HIDDEN, HEADS, GROUPS, SIZE = 32, 4, 2, 8


def spread(module):
    """Moves each parameter off its initial value, at which a norm or a bias would not show."""
    with torch.no_grad():
        for seed, parameter in enumerate(module.parameters()):
            parameter.add_(0.2 * draw(*parameter.shape, device=parameter.device, seed=10 + seed))
    return module


def under(weights, prefix):
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def normalize(x, weights):
    return functional.layer_norm(
        x, x.shape[-1:], weights["layer_norm_weight"], weights["layer_norm_bias"]
    )


def rotate(x, table):
    angles, (first, second) = table[: x.shape[1], 0].to(x), x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def project(x, weights, heads):
    """The heads of each part. A fused weight has those of each group together."""
    if "weight" not in weights:
        parts = (x @ weights[f"{at}_weight"].T + weights[f"{at}_bias"] for at in heads)
        return [part.unflatten(2, (-1, SIZE)) for part in parts]
    groups = (x @ weights["weight"].T + weights["bias"]).unflatten(2, (GROUPS, -1, SIZE))
    return [part.flatten(2, 3) for part in groups.split([n // GROUPS for n in heads.values()], 3)]


def multihead(weights, x, memory, visible, tables=None, bias=0.0):
    """The output, and the norm's result. Without `memory` it is self-attention."""
    names = ("layernorm_qkv.", "qkv.") if memory is None else ("layernorm_query.", "query_layer.")
    first = under(weights, names[0]) or under(weights, names[1])
    x = normalize(x, first) if "layer_norm_weight" in first else x
    query, key_value = {"query": HEADS}, {"key": GROUPS, "value": GROUPS}
    if memory is None:
        q, k, v = project(x, first, query | key_value)
    else:
        (q,) = project(x, first, query)
        k, v = project(memory, under(weights, "key_value."), key_value)
    if tables is not None:
        q, k = rotate(q, tables[0]), rotate(k, tables[1])
    if "q_norm.weight" in weights:
        q = functional.rms_norm(q, [SIZE], weights["q_norm.weight"], 1e-6)
        k = functional.rms_norm(k, [SIZE], weights["k_norm.weight"], 1e-6)
    mixed = attend(q, k, v, visible, bias)
    return mixed @ weights["proj.weight"].T + weights["proj.bias"], x


def see_all(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool)


def mark_padding(lengths, room, device="cpu"):
    return torch.arange(room, device=device) >= torch.tensor(lengths, device=device)[:, None]


def compare(module, forward, formula, inputs, quantized=False):
    """Results and all gradients. `formula` takes the weights first, and 0 for a NaN."""
    names, parameters = zip(*module.named_parameters(), strict=True)

    def reference(*leaves):
        weights = dict(zip(names, leaves[len(inputs) :], strict=True))
        return formula(weights, *leaves[: len(inputs)])

    ours = differentiate(forward, inputs, parameters)
    expected = differentiate(reference, [x.nan_to_num() for x in widen([*inputs, *parameters])])
    labels = "y", *map(str, range(len(inputs))), *names
    for label, actual, wanted in zip(labels, ours, expected, strict=True):
        assert actual.shape == wanted.shape, label
        # Softmax ignores a key's bias, whose gradient is then only rounding. In FP8, a vector has
        # too few elements to show a slope.
        is_noise = label.endswith("key_bias") and wanted.norm() < 1e-9
        if not is_noise and not (quantized and wanted.dim() == 1):
            assert error(actual, wanted) < (0.25 if quantized else 1e-4), label
