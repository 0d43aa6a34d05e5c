"""Brings a quantizer set's new state back as its cotangent, however often the set is used.

JAX sums the cotangents of a value's uses, which would spoil the state. So layers do not take a
set, but its *link*: a vector whose cotangent is the amaxes that a use saw, in a type whose
cotangents combine by their maximum. A set has one link, made where the set was made, and its
gradient rule updates the state once.

A set that is an argument of `jit` or the like is a new set inside it, so there can still be sums.
_slots.py notices those in the next step.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.linen.fp8_ops import fp32_max_grad
from jax import Array, lax
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import DynamicJaxprTracer

from te_mlir.common.recipe import DelayedScaling
from te_mlir.jax._devices import vary
from te_mlir.jax._jax_internals import add_extended_arrays_eagerly
from te_mlir.jax._quantizers import QuantizerSet, advance, read_rounding_state, read_scales

add_extended_arrays_eagerly()


def _read(quantizers: QuantizerSet) -> Array:
    """What a layer needs of the state: the scales, or the state of the rounding."""
    if isinstance(quantizers.recipe, DelayedScaling):
        return read_scales(quantizers, quantizers.recipe)
    return read_rounding_state(quantizers)


def _to_link(values: Array) -> Array:
    return lax.convert_element_type(values, fp32_max_grad)


def _from_link(link: Array) -> Array:
    return lax.convert_element_type(link, jnp.float32)


@jax.custom_vjp
def _open(quantizers: QuantizerSet) -> Array:
    return _to_link(_read(quantizers))


_open.defvjp(
    lambda quantizers: (_open(quantizers), quantizers),
    lambda quantizers, amaxes: (advance(quantizers, _from_link(amaxes)),),
)


@jax.custom_vjp
def _follow(link: Array) -> Array:
    return _from_link(link)


_follow.defvjp(lambda link: (_follow(link), None), lambda _, amaxes: (_to_link(amaxes),))


class _Opened(NamedTuple):
    leaves: tuple[int, ...]
    get_link: Callable[[], Array | None]


# By the identity of each traced leaf, for as long as that lives.
_opened: dict[int, _Opened] = {}


def _find_link(quantizers: QuantizerSet, tracers: Sequence[Any]) -> Array:
    leaves = tuple(map(id, tracers))
    known = [_opened[leaf] for leaf in leaves if leaf in _opened]
    if any(each.leaves != leaves for each in known) or len(set(leaves)) < len(leaves):
        raise ValueError("a quantizer with state can be part of only one set, and only once")
    if known and (link := known[0].get_link()) is not None:
        return link
    # A loop or a checkpoint that closes over the set then closes over its link.
    first = tracers[0]
    with set_current_trace(first._trace), jax.sharding.use_abstract_mesh(first.aval.sharding.mesh):
        link = _open(quantizers)
    # A staged link is held by its uses, and would itself keep the leaves alive.
    entry = _Opened(
        leaves, weakref.ref(link) if isinstance(link, DynamicJaxprTracer) else lambda: link
    )
    for tracer in tracers:
        _opened[id(tracer)] = entry
        weakref.finalize(tracer, _opened.pop, id(tracer), None)
    return link


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _repeat(values: Array, count: int) -> Array:
    return jnp.broadcast_to(values, (count, *values.shape))


_repeat.defvjp(
    lambda values, count: (_repeat(values, count), None),
    lambda count, _, amaxes: (amaxes.max(axis=0),),
)


def _batch_tie(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    count = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    values = _repeat(operands[0], count) if axes[0] is None else operands[0]
    return _tie.bind(values, *operands[1:]), axes[0] or 0


# Gives its first operand, which `vmap` repeats if it maps any of the others.
_tie = Primitive("te_tie")
_tie.def_impl(lambda values, *others: values)
_tie.def_abstract_eval(lambda values, *others: values)
mlir.register_lowering(_tie, lambda context, values, *others: [values])
ad.primitive_jvps[_tie] = lambda operands, tangents: (_tie.bind(*operands), tangents[0])
batching.primitive_batchers[_tie] = _batch_tie


def use(quantizers: QuantizerSet, operands: Sequence[Array]) -> Array | None:
    """What a layer with these operands reads of the set's state, if it has any.

    The layer must give it, as its cotangent, the amaxes that it saw.
    """
    leaves = jax.tree.leaves(quantizers)
    if not leaves:
        return None
    tracers = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    if not tracers:
        return _read(quantizers)
    if len({tracer._trace for tracer in tracers}) > 1:
        raise ValueError("the leaves of a quantizer set must all pass through the same transforms")
    tied: Array = _tie.bind(_follow(_find_link(quantizers, tracers)), *operands)
    return tied


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def spread(values: Array, varying: frozenset[str], reduced: tuple[str, ...]) -> Array:
    """Hands a layer's state to the devices of a shard_map, whose amaxes are then `reduced`."""
    return vary(values, varying)


spread.defvjp(
    lambda values, varying, reduced: (spread(values, varying, reduced), None),
    lambda varying, reduced, _, amaxes: (lax.pmax(amaxes, reduced),),
)
