"""From a seed to a program, its options, its live sizes and its inputs."""

import math
import random
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from harness import BF16
from program_builder import Program
from random_programs.casts import CastGraph
from random_programs.layers import LayerGraph
from random_programs.recipes import SHARED, draw_recipe

TARGETS = ("sm_90a",) * 4 + ("sm_80", "sm_89", "sm_100a", "sm_120a")
SCHEDULES = (
    ":tile_rows=16",
    ":threads=64,prefetch=0",
    ":threads=256,reversed=1",
    ":rows_per_thread=1,prefetch=3",
)
GRIDS = (
    {"tp": 2},
    {"tp": 2, "sequence-parallel": "true"},
    {"tp": 3, "sequence-parallel": "true"},
    {"tp": 4, "sequence-parallel": "true"},
    {"cp": 2},
    {"ep": 2},
    {"cp": 2, "tp": 2, "sequence-parallel": "true"},
    {"ep": 2, "tp": 2},
)


@dataclass
class Case:
    seed: int
    program: Program
    # The options of te-apply-recipe, or None for a program that runs as it is.
    recipe: dict | None = None
    # Flags by name: of sharding, of the rest of the `te` passes, and of code generation.
    grid: dict = field(default_factory=dict)
    training: dict = field(default_factory=dict)
    codegen: dict = field(default_factory=dict)
    sizes: dict = field(default_factory=dict)
    steps: int = 1
    # Whether every device must give the same bits.
    is_exact: bool = False
    # Whether finite differences can check the gradients.
    is_smooth: bool = True
    # What the inputs hold besides ordinary numbers.
    specials: tuple = ()

    @property
    def trains(self):
        return self.recipe is not None and "inference" not in self.training

    def use_one_rank(self):
        self.grid = {}
        del self.training["overlap"]

    def draw(self, attempt):
        """The inputs. Attempts differ in their values, but not in where the special ones are."""
        rng, places = np.random.default_rng([self.seed, attempt]), np.random.default_rng(self.seed)
        inputs = self.program.draw(rng, self.sizes, gradients=self.trains)
        for name, tensor in inputs.items():
            if name.startswith(("x", "grad.")) and tensor.size and tensor.ndim:
                for kind in self.specials:
                    _plant(kind, tensor.reshape(-1, tensor.shape[-1]), places)
        return inputs

    def draw_nudged(self, attempt):
        """The same inputs, with those of 16 or 32 bits off by about a rounding to BF16."""
        rng, inputs = np.random.default_rng(attempt), self.draw(attempt)
        for name, tensor in inputs.items():
            if tensor.dtype in (BF16, np.float16, np.float32):
                factors = 1 - rng.random(tensor.shape, np.float32) * 2**-7
                inputs[name] = np.asarray(tensor * factors).astype(tensor.dtype)
        return inputs


def _plant(kind, matrix, rng):
    limits = ml_dtypes.finfo(matrix.dtype)
    row, column = (rng.integers(size) for size in matrix.shape)
    if kind == "zeros":
        matrix[:] = 0
    elif kind == "zero_rows":
        matrix[row : row + 40] = -0.0
    elif kind == "subnormal":
        rows = matrix[row : row + 40]
        rows[:] = rng.integers(-9, 9, rows.shape) * float(limits.smallest_subnormal)
    else:
        value = {"nan": np.nan, "infinity": np.inf, "huge": float(limits.max)}[kind]
        matrix[row, column] = value * rng.choice([-1, 1])


def _draw_casts(seed, rng, is_large):
    graph = CastGraph(rng, is_large, exact=rng.random() < 0.6)
    graph.grow(rng.randint(2, 12))
    graph.finish()
    kinds = ["zero_rows", "subnormal"] + ["nan", "infinity", "huge"] * graph.exact
    return Case(seed, graph.program, is_exact=graph.exact, specials=tuple(graph.some(*kinds)))


def _draw_layers(seed, rng, is_large, grid, for_gpu):
    ranks = math.prod(grid.get(group, 1) for group in ("tp", "cp", "ep"))
    has_experts = "ep" in grid or rng.random() < 0.25
    # cuDNN draws a mask of its own.
    graph = LayerGraph(rng, ranks, is_large, has_experts=has_experts, attention_dropout=not for_gpu)
    graph.grow(rng.randint(1, 5 if grid else rng.choice([6, 8, 14])))
    graph.finish()

    case = Case(seed, graph.program, draw_recipe(rng), dict(grid), is_smooth=graph.is_smooth)
    if graph.has_own_recipes:
        case.recipe = {name: value for name, value in case.recipe.items() if name not in SHARED}
    # Options may name only layers that are not dropped as dead.
    alive = [graph.layer_of[value] for value in graph.returned.values() if value in graph.layer_of]
    recipe = None if graph.has_own_recipes or not alive else case.recipe["recipe"]
    if recipe and graph.chance(0.15):
        case.recipe["keep-bf16"] = alive[0]
    elif recipe not in (None, "bf16") and graph.chance(0.4):
        case.training["stats"] = "true"
    if recipe not in (None, "bf16") and not grid and graph.chance(0.4):
        for port in graph.some(graph.trained[0], *graph.returned, probability=0.5):
            graph.program.mark(port, f'te.fp8_result = "{alive[-1]}"')
    mode = rng.choice(["train"] * 4 + ["inference", "reuse-weights"])
    if mode != "train":
        case.training[mode] = "true"
    elif graph.chance(0.5):
        # Weights that are cast once would not follow the scales of a second step.
        case.steps = 2
    if case.trains and graph.chance(0.4):
        case.training["save"] = "minimal"
    if case.trains and graph.chance(0.15):
        case.training["fp32-gradients"] = ",".join(graph.trained[::2])
    if grid:
        case.training["overlap"] = rng.choice(["always", "always", "auto", "never"])
    # cuDNN lets a NaN through a mask.
    kinds = ["zeros", "zero_rows", "subnormal"]
    kinds += ["nan"] * (not for_gpu or "te.attention" not in graph.program.text)
    case.specials = tuple(graph.some(*kinds, probability=0.06))
    return case


def generate(seed, *, for_gpu=False):
    """Programs `for_gpu` are for one Hopper card, and some are larger."""
    rng = random.Random(seed)
    grid = rng.choice(GRIDS) if seed % 5 == 4 and not for_gpu else {}
    is_large = for_gpu and seed % 4 == 0
    if seed % 5 == 3:
        case = _draw_casts(seed, rng, is_large)
    else:
        case = _draw_layers(seed, rng, is_large, grid, for_gpu)
    if not grid and rng.random() < 0.7:
        for name, bound in case.program.bounds.items():
            if f"{name}: " in case.program.text:
                case.sizes[name] = rng.choice([0, 1, bound, *rng.choices(range(1, bound + 1), k=7)])
    target = rng.choice(TARGETS)
    case.codegen["target"] = "sm_90a" if for_gpu else target
    gemms = rng.choice(["auto", "library", "alone", "fused", "fused"])
    if gemms != "auto":
        case.codegen["gemms"] = gemms
    if rng.random() < 0.2:
        case.codegen["schedule"] = rng.choice(SCHEDULES)
    return case
