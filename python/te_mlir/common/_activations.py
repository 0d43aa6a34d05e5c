"""The activations of the dialect, for the frontends to offer."""

from te_mlir.dialects import te

ACTIVATIONS = tuple(map(str, te.Activation))
# The functions that go by one name, plain or gated. Others have a spelling in each frontend.
ACTIVATION_PAIRS = {
    name: (name, f"{name}_glu") for name in ACTIVATIONS if f"{name}_glu" in ACTIVATIONS
}
