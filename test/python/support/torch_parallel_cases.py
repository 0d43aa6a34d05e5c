"""What each rank of test_torch_distributed.py checks: its share against the whole module's."""

import functools

import torch
import torch.distributed as dist

import te_mlir.pytorch as te
from frontend_recipes import RECIPES, exact_recipe
from torch_support import draw, error

# Under te_exact a shard has the scales of the whole from the first step on.
SCALINGS = RECIPES | {"delayed": exact_recipe("delayed"), "cold": RECIPES["delayed"]}
# Sums in another order, in BF16. Under current scaling, and in a cold slot, a shard also has an
# amax of its own.
TOLERANCES = {"bf16": 1.5e-2, "delayed": 3e-2, "mxfp8": 3e-2, "current": 0.12, "cold": 0.12}
# Through a whole layer's casts to E5M2, one BF16 rounding of dy alone moves gradients by 3.6%.
LAYER_TOLERANCES = TOLERANCES | {"delayed": 5e-2}


def share(tensor, axis=0):
    return tensor.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def two_runs(tensor, axis=0):
    runs = tensor.chunk(2 * dist.get_world_size(), axis)
    return torch.cat([runs[dist.get_rank()], runs[-1 - dist.get_rank()]], axis)


def whole(tensor):
    return tensor


def summed(tensor):
    total = tensor.to("cpu", torch.float32, copy=True)
    dist.all_reduce(total)
    return total


def shard_like(parameter, tensor):
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return share(tensor, parameter.partition_dim) if is_split else tensor


def run(forward, inputs, dy, name):
    """Twice, so that delayed scales have been reduced."""
    for _ in range(2):
        leaves = [x.clone().requires_grad_() for x in inputs]
        with te.autocast(enabled=name != "bf16", recipe=SCALINGS[name]):
            y = forward(*leaves)
        y.backward(dy)
    return y, [leaf.grad for leaf in leaves]


def compare(single, parallel, inputs, name, cut_x, cut_y, wrap=whole, sums=False, **options):
    """With `sums` every gradient is partial, and otherwise those marked sequence_parallel."""
    pairs = list(zip(single.named_parameters(), parallel.parameters(), strict=True))
    with torch.no_grad():
        for seed, ((_, theirs), ours) in enumerate(pairs):
            theirs.add_(0.05 * draw(*theirs.shape, device=theirs.device, seed=seed))
            ours.copy_(shard_like(ours, theirs))
        shape = single(*inputs, **options).shape
    dy = draw(*shape, device=inputs[0].device, seed=7)
    y, dxs = run(functools.partial(single, **options), inputs, dy, name)
    forward = wrap(functools.partial(parallel, **options))
    own_y, own_dxs = run(forward, [cut_x(x) for x in inputs], cut_y(dy), name)
    errors = {"y": error(own_y, cut_y(y))}
    errors["dx"] = max(error(own, cut_x(dx)) for own, dx in zip(own_dxs, dxs, strict=True))
    for (key, theirs), ours in pairs:
        is_partial = sums or getattr(ours, "sequence_parallel", False)
        # Softmax ignores a key's bias, whose gradient is only rounding.
        if not key.endswith("key_bias"):
            gradient = summed(ours.grad) if is_partial else ours.grad
            errors[key] = error(gradient, shard_like(ours, theirs.grad))
    tolerances = LAYER_TOLERANCES if isinstance(single, te.TransformerLayer) else TOLERANCES
    assert max(errors.values()) < tolerances[name], (parallel, name, errors)
    return own_y


def build_pair(kind, device, *sizes, parallel, **options):
    torch.manual_seed(0)
    options |= {"device": device, "params_dtype": torch.bfloat16}
    return kind(*sizes, **options), kind(*sizes, **options, **parallel)


def check_linear_layers(device, group):
    x, columns = draw(64, 2, 64, device=device), functools.partial(share, axis=-1)
    for kind, mode, by_rows, name, cut_x, cut_y in (
        (te.Linear, "column", False, "delayed", whole, columns),
        (te.Linear, "row", False, "bf16", columns, whole),
        (te.LayerNormLinear, "column", True, "current", share, columns),
        (te.LayerNormLinear, "column", True, "cold", share, columns),
        (te.Linear, "row", True, "mxfp8", columns, share),
    ):
        options = {"tp_size": dist.get_world_size(), "parallel_mode": mode, "ub_overlap_ag": True}
        options["sequence_parallel"] = by_rows
        single, parallel = build_pair(kind, device, 64, 128, parallel=options)
        parallel.set_tensor_parallel_group(group)
        y = compare(single, parallel, [x], name, cut_x, cut_y)
        assert ("te.ring_exchange" in y.grad_fn.step[1].plan.program.ir) == by_rows
        with torch.no_grad():
            assert error(parallel(cut_x(x)), cut_y(single(x))) < TOLERANCES["bf16"]

    options = {"tp_group": group, "set_parallel_mode": True}
    for use_reentrant in (True, False):
        saving = {"distribute_saved_activations": True, "use_reentrant": use_reentrant}

        def checkpointed(forward, saving=saving):
            return functools.partial(te.checkpoint, forward, tp_group=group, **saving)

        pair = build_pair(te.LayerNormMLP, device, 64, 128, parallel=options)
        compare(*pair, [x], "delayed", whole, whole, checkpointed)

    options |= {"sequence_parallel": True, "return_layernorm_output_gathered": True}
    pair = build_pair(
        te.LayerNormMLP, device, 64, 128, parallel=options, return_layernorm_output=True
    )
    assert error(pair[1](share(x))[1], pair[0](x)[1]) == 0


def compare_both_ways(single, parallel, inputs, *arguments, **options):
    """As one plan, and then part by part with padding."""
    compare(single, parallel, inputs, *arguments, **options)
    for layer in (single, parallel):
        layer.zero_grad()
    (x,) = inputs
    padding = (torch.arange(len(x))[:, None] < torch.tensor([0, 11])).to(x.device)
    spoilt, mask = x.masked_fill(padding[..., None], torch.nan), padding.T[:, None, None]
    with parallel.self_attention.register_forward_hook(lambda *_: None):
        compare(single, parallel, [spoilt], *arguments, attention_mask=mask, **options)


def check_transformer_layers(device, group):
    x, angles = draw(32, 2, 64, device=device), te.RotaryPositionEmbedding(16)(32)
    shared = {"hidden_dropout": 0, "attention_dropout": 0, "kv_channels": 16}
    for by_rows, name, options in (
        (False, "bf16", {"qk_norm_type": "RMSNorm"}),
        (True, "delayed", {"fuse_qkv_params": True, "num_gqa_groups": 4}),
    ):
        parallel = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": by_rows}
        pair = build_pair(
            te.TransformerLayer, device, 64, 128, 8, parallel=parallel, **shared | options
        )
        cut = share if by_rows else whole
        compare_both_ways(*pair, [x], name, cut, cut, rotary_pos_emb=angles)

    dropping = te.TransformerLayer(64, 64, 4, tp_group=group, set_parallel_mode=True, device=device)
    with torch.no_grad():
        y = dropping(x)
    assert error(summed(y), 2 * y) == 0

    single, parallel = build_pair(te.TransformerLayer, device, 64, 128, 8, parallel={}, **shared)
    parallel.set_context_parallel_group(group, cp_comm_type="a2a")
    compare_both_ways(
        single, parallel, [x], "bf16", two_runs, two_runs, sums=True, rotary_pos_emb=angles
    )


def check_attention(device, group):
    options = {"num_gqa_groups": 4, "qkv_format": "bshd", "attn_mask_type": "padding_causal"}
    single = te.DotProductAttention(8, 16, **options)
    parallel = te.DotProductAttention(8, 16, **options, cp_group=group, cp_comm_type="a2a")
    inputs = [draw(2, 32, n, 16, device=device, seed=seed) for seed, n in enumerate((8, 4, 4))]
    cut, offsets = functools.partial(two_runs, axis=1), torch.tensor([0, 32, 53], device=device)
    compare(single, parallel, inputs, "bf16", cut, cut, cu_seqlens_q=offsets)


def check_cross_attention(device, group):
    """The inputs are padded with NaN, and the group comes after the constructor."""
    marks = [torch.arange(n)[:, None] >= torch.tensor([n, 5]) for n in (8, 12)]
    masks = [each.T[:, None, None].to(device) for each in marks]
    inputs = [
        draw(len(each), 2, 32, device=device).masked_fill(each[..., None].to(device), torch.nan)
        for each in marks
    ]

    class Cross(te.MultiheadAttention):
        def forward(self, x, memory):
            return super().forward(x, masks, memory, "padding", rotary_pos_emb=angles)

    angles = te.RotaryPositionEmbedding(8)(12)
    shared = {"attention_type": "cross", "qk_norm_type": "RMSNorm", "attention_dropout": 0}
    parallel = {"tp_size": 2, "set_parallel_mode": True, "sequence_parallel": True}
    pair = build_pair(Cross, device, 32, 4, parallel=parallel, **shared)
    pair[1].set_tensor_parallel_group(group)
    compare(*pair, inputs, "bf16", share, share)
    pair = build_pair(Cross, device, 32, 4, parallel={}, **shared)
    pair[1].set_context_parallel_group(group, cp_comm_type="a2a")
    compare(*pair, inputs, "bf16", two_runs, two_runs, sums=True)


def check_decoder(device, group):
    class Decoder(te.TransformerLayer):
        def forward(self, x, memory):
            # The second rank must follow the first one's draws, whatever its own generator says.
            torch.manual_seed(4 + dist.get_rank() * self.sequence_parallel)
            return super().forward(x, encoder_output=memory)

    inputs = [draw(length, 4, 32, device=device, seed=length) for length in (8, 12)]
    shared = {"hidden_dropout": 0, "attention_dropout": 0, "drop_path_rate": 0.5}
    parallel = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True}
    pair = build_pair(Decoder, device, 32, 32, 4, parallel=parallel, layer_type="decoder", **shared)
    compare(*pair, inputs, "bf16", share, share)


def check_scores(device, group):
    """What belongs to a head goes to the rank that has it."""
    x, alibi = draw(32, 2, 64, device=device), {"core_attention_bias_type": "alibi"}
    shared = {"hidden_dropout": 0, "attention_dropout": 0, "kv_channels": 16}
    shared["softmax_type"] = "learnable"
    calls = [alibi, alibi | {"alibi_slopes": draw(2, 6, device=device, dtype=torch.float32).abs()}]
    for options in calls:
        parallel = {"tp_group": group, "set_parallel_mode": True}
        pair = build_pair(te.TransformerLayer, device, 64, 64, 6, parallel=parallel, **shared)
        compare(*pair, [x], "bf16", whole, whole, **options)
        pair = build_pair(te.TransformerLayer, device, 64, 64, 6, parallel={}, **shared)
        pair[1].set_context_parallel_group(group, cp_comm_type="a2a")
        compare(*pair, [x], "bf16", two_runs, two_runs, sums=True, **options)


def check_biases_and_masks(device, group):
    x, bias = draw(32, 2, 64, device=device), draw(1, 4, 32, 32, device=device, seed=3)
    mask = draw(2, 4, 32, 32, device=device, seed=4) > 0
    # Only the second rank's heads use this token, and none use that one.
    mask[:, :2, 5] = mask[:, :2, :, 5] = mask[:, :, 9] = mask[:, :, :, 9] = True
    shared = {"hidden_dropout": 0, "attention_dropout": 0, "self_attn_mask_type": "arbitrary"}

    def run_layer(layer, cut_x, cut_heads):
        own = cut_heads(bias).clone().requires_grad_()
        options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": own}
        y = layer(cut_x(x), cut_heads(mask), **options)
        return y, torch.autograd.grad(y, own, cut_x(draw(*x.shape, device=device, seed=7)))[0]

    parallel, heads = (
        {"tp_group": group, "set_parallel_mode": True},
        functools.partial(share, axis=1),
    )
    single, split = build_pair(te.TransformerLayer, device, 64, 64, 4, parallel=parallel, **shared)
    for theirs, ours in zip(single.parameters(), split.parameters(), strict=True):
        ours.data.copy_(shard_like(ours, theirs))
    y, gradient = run_layer(single, whole, whole)
    own_y, own_gradient = run_layer(split, whole, heads)
    assert max(error(own_y, y), error(own_gradient, heads(gradient))) < TOLERANCES["bf16"]
    single.set_context_parallel_group(group, cp_comm_type="a2a")
    own_y, own_gradient = run_layer(single, two_runs, whole)
    assert (
        max(error(own_y, two_runs(y)), error(summed(own_gradient), gradient)) < TOLERANCES["bf16"]
    )


def check_all(device):
    for check in (
        check_linear_layers,
        check_transformer_layers,
        check_attention,
        check_cross_attention,
        check_decoder,
        check_scores,
        check_biases_and_masks,
    ):
        check(device, dist.group.WORLD)
