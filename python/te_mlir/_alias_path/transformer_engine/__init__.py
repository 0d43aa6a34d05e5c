"""TE-MLIR under Transformer Engine's name. `te_mlir.alias_transformer_engine` makes it found."""

import importlib.metadata
import sys

from te_mlir._alias import AliasFinder, import_on_access

__version__ = importlib.metadata.version("transformer_engine")
__getattr__ = import_on_access("transformer_engine")

sys.meta_path.insert(0, AliasFinder())
