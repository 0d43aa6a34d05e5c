"""Trains a small Flax model to predict the next byte of Python's own sources, under each recipe."""

import argparse
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import linen as nn
from jax import Array

import te_mlir.jax as te
from te_mlir.common import recipe

RECIPES = {
    "bf16": None,
    "delayed": recipe.DelayedScaling(amax_history_len=16),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}
# The bytes that a prediction sees.
CONTEXT = 8


class Model(nn.Module):
    width: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embedded = nn.Embed(256, 16, dtype=jnp.bfloat16)(tokens)
        x = te.flax.DenseGeneral(self.width, axis=(-2, -1))(embedded)
        for _ in range(2):
            x += te.flax.LayerNormMLP(2 * self.width, activations=("silu", "linear"))(x)[0]
        return te.flax.LayerNormDenseGeneral(256)(x)[0].astype(jnp.float32)


def train(model: Model, batches: Array) -> list[float]:
    """Returns each step's loss. Call it under `autocast`."""
    optimizer = optax.adam(3e-3)

    def compute_loss(variables: Any, batch: Array, key: Array) -> Any:
        logits = model.apply(variables, batch[:, :-1], rngs={"sr_rng": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, -1]).mean()

    @jax.jit
    def step(variables: Any, moments: Any, batch: Array, number: int) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(compute_loss)(variables, batch, jax.random.key(number))
        updates, moments = optimizer.update(gradients["params"], moments)
        # The "gradient" of the collection fp8_metas is its new value.
        variables = gradients | {"params": optax.apply_updates(variables["params"], updates)}
        return variables, moments, loss

    variables = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
    moments, losses = optimizer.init(variables["params"]), []
    for number, batch in enumerate(batches):
        variables, moments, loss = step(variables, moments, batch, number)
        losses.append(loss)
    return [float(loss) for loss in losses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["bf16", "delayed"])
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default, JAX's choice")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()

    text = np.frombuffer(inspect.getsource(argparse).encode(), np.uint8)
    starts = np.random.default_rng(0).integers(
        len(text) - CONTEXT, size=(options.steps, options.batch)
    )
    with jax.default_device(jax.devices(options.device)[0]):
        batches = jnp.asarray(text[starts[..., None] + np.arange(CONTEXT + 1)], jnp.int32)
        for name in options.recipes:
            with te.autocast(enabled=name != "bf16", recipe=RECIPES[name]):
                losses = train(Model(options.width), batches)
            print(f"{name}: loss {losses[0]:.4f} to {np.mean(losses[-10:]):.4f}")


if __name__ == "__main__":
    main()
