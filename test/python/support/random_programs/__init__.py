"""Random valid programs, each decided by one seed, and the comparisons that they go through."""

from random_programs.cases import Case, generate
from random_programs.comparisons import compare_kernels, compare_passes

__all__ = ["Case", "compare_kernels", "compare_passes", "generate"]
