"""What we need of JAX that has no public name. It is why the package bounds JAX's version."""

from jax._src.ad_util import raw_jaxval_adders
from jax._src.earray import EArray
from jax._src.mesh import thread_resources
from jax.sharding import Mesh


def get_entered_mesh() -> Mesh:
    """That of `with mesh`. It may be empty."""
    mesh: Mesh = thread_resources.env.physical_mesh
    return mesh


def add_extended_arrays_eagerly() -> None:
    """A type such as Flax's fp32_max_grad has its own sum, which JAX finds only under jit."""
    raw_jaxval_adders.setdefault(EArray, lambda a, b: a.dtype._rules.add(a.dtype, a, b))
