"""Manifold-constrained hyper-connections, which widen the residual stream to `n` streams.

`use_tf32`, `use_split_k` and `fused_grad_x_acc_buffer` only permit shortcuts, and none is taken.
"""

import torch
from torch import Tensor
from torch.nn import functional

from te_mlir.common import _hyper_connection_specs as specs
from te_mlir.pytorch._options import require_one_of
from te_mlir.pytorch._stateless import get_runner

__all__ = [
    "mhc_fused_aggregate",
    "mhc_fused_expand_combine",
    "mhc_fused_projection",
    "mhc_fused_scale",
    "mhc_fused_sinkhorn",
    "mhc_generate_mix_and_aggregate",
]

# The width of a projection, whose last columns are zero.
_PADDED = 32
# A plan has no loops, and its compile time grows faster than its length.
_ITERATIONS_PER_PLAN = 4


def _check(n: int, **shapes: tuple[Tensor | None, tuple[int, ...]]) -> None:
    require_one_of("n", n, (4,))
    for name, (tensor, shape) in shapes.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} is {list(tensor.shape)}; it must be {list(shape)}")


def mhc_fused_projection(
    x: Tensor,
    phi: Tensor,
    use_tf32: bool = True,
    norm_weight: Tensor | None = None,
    fused_grad_x_acc_buffer: Tensor | None = None,
    use_split_k: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x @ (phi * norm_weight).T` in 32 columns, and the mean of each row's squares, in FP32."""
    width = x.shape[-1]
    _check(4, phi=(phi, (24, width)), norm_weight=(norm_weight, (width,)))
    phi = phi if norm_weight is None else phi.float() * norm_weight
    padded = functional.pad(phi, (0, 0, 0, _PADDED - len(phi)))
    projected, ms = get_runner()(specs.StreamProjection(), {"x": x, "phi": padded})
    return projected, ms.squeeze(-1)


def mhc_fused_scale(
    H: Tensor,
    alpha: Tensor,
    beta: Tensor,
    ms: Tensor,
    n: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of the streams before a layer and after it, and the logits of their mix."""
    rows, widths = H.shape[:-1], [n, n, n * n]
    _check(n, H=(H, (*rows, _PADDED)), alpha=(alpha, (3,)), ms=(ms, rows))
    _check(n, beta=(beta.flatten(), (sum(widths),)))
    factors = torch.cat([each.expand(width) for each, width in zip(alpha, widths, strict=True)])
    operands = {"x": H[..., : sum(widths)], "alpha": factors, "beta": beta.flatten()}
    gates = get_runner()(specs.StreamGates(n), operands | {"ms": ms[..., None]})[0]
    before, after, mix = torch.split(gates, widths, -1)
    return before, after, mix


def mhc_fused_sinkhorn(
    H_res: Tensor,
    n: int = 4,
    recompute_hist: bool = True,
    iters: int = 20,
) -> Tensor:
    """Makes each matrix's exponential nearly doubly stochastic. The plan chooses what it saves."""
    _check(n, H_res=(H_res, (*H_res.shape[:-2], n, n)))
    if iters < 1:
        raise ValueError(f"iters is {iters}, but must be positive")
    x = H_res.flatten(-2)
    for done in range(0, iters, _ITERATIONS_PER_PLAN):
        spec = specs.Sinkhorn(n, min(iters - done, _ITERATIONS_PER_PLAN), from_logits=not done)
        (x,) = get_runner()(spec, {"x": x})
    return x.view(H_res.shape).to(H_res.dtype)


def mhc_fused_aggregate(
    x: Tensor,
    H_pre: Tensor,
    n: int,
    use_tf32: bool = True,
    fused_grad_x_acc_buffer: Tensor | None = None,
) -> Tensor:
    """From [..., channels, n] to [..., channels], by a weighted sum."""
    _check(n, x=(x, (*x.shape[:-1], n)), H_pre=(H_pre, (*x.shape[:-2], n)))
    return get_runner()(specs.MergeStreams(n), {"x": x.flatten(-2), "weights": H_pre})[0]


def mhc_fused_expand_combine(
    f: Tensor,
    bias: Tensor | None,
    H_post: Tensor,
    x: Tensor,
    H_res: Tensor,
    n: int,
    use_tf32: bool = True,
    fused_grad_x_acc_buffer: Tensor | None = None,
) -> Tensor:
    """`(f + bias)[..., None] * H_post[..., None, :] + x @ H_res`."""
    rows = f.shape[:-1]
    _check(n, x=(x, (*f.shape, n)), bias=(bias, f.shape[-1:]))
    _check(n, H_post=(H_post, (*rows, n)), H_res=(H_res, (*rows, n, n)))
    operands = {"x": x.flatten(-2), "f": f, "post": H_post, "mix": H_res.flatten(-2)}
    operands |= {} if bias is None else {"bias": bias}
    return get_runner()(specs.MixStreams(n), operands)[0].view(x.shape)


def mhc_generate_mix_and_aggregate(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    beta: Tensor,
    norm_weight: Tensor | None = None,
    use_tf32: bool = True,
    fused_grad_x_acc_buffer: Tensor | None = None,
    use_split_k: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """All that comes before a layer: its input, and then `H_post` and `H_res`."""
    n = x.shape[-1]
    projected, ms = mhc_fused_projection(x.flatten(-2), phi, norm_weight=norm_weight)
    before, after, logits = mhc_fused_scale(projected, alpha, beta, ms, n)
    mix = mhc_fused_sinkhorn(torch.unflatten(logits, -1, (n, n)), n)
    return mhc_fused_aggregate(x, before, n), after, mix
