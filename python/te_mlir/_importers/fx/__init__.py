"""Imports the FX graphs of PyTorch: those of `torch.compile`, of `torch.export` and of `convert`.

`_raise` and `_attention` find the composite ops, and `_selection` chooses among them. `_partition`
goes through the graph once, and has `_lowering` add each node that it can to a `_region`. That
becomes a layer spec, which is compiled and run like the spec of any module.
"""

from te_mlir._importers.fx._attention import MaskForm, find_masks
from te_mlir._importers.fx._masks import find_form
from te_mlir._importers.fx._partition import Imported, Note, Plan, import_graph, run_plan
from te_mlir._importers.fx._raise import Use

__all__ = [
    "Imported",
    "MaskForm",
    "Note",
    "Plan",
    "Use",
    "find_form",
    "find_masks",
    "import_graph",
    "run_plan",
]
