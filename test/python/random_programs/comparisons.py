"""Runs a case in several ways that must agree. Its programs and inputs stay in a folder."""

import functools
import re

import numpy as np

from harness import Backend, load, run, save
from random_programs.agreement import DRAWS, EXACT, FP32, assert_agree, get_rounding_tolerance
from random_programs.recipes import get_flags

SIMPLIFY = ("--canonicalize", "--cse")
# The refusals that docs/parallelism.md describes. Such a program runs on one rank instead.
SHARDING_LIMITS = "error: (cannot spread|cannot split|.p has no effect)"


def _spell(options, prefix=""):
    return [f"{prefix}{name}={value}" for name, value in options.items()]


def _pass(name, options):
    return f"--{name}={' '.join(_spell(options))}"


class _Stage:
    """A file, and a way to run it on the inputs of each attempt."""

    def __init__(self, case, path, *flags, backend="cpu", gradients=True):
        self.case, self.path, self.flags, self.gradients = case, path, flags, gradients
        self.command = Backend(backend, path.parent).command
        self.printed = ""
        self.outputs = functools.cache(lambda attempt: self.run(case.draw(attempt)))

    def run(self, inputs):
        given = {n: t for n, t in inputs.items() if self.gradients or not n.startswith("grad.")}
        files = [self.path.with_name(f"{name}.safetensors") for name in ("inputs", "outputs")]
        flags = ("--inputs", save(files[0], given), "--outputs", files[1], *self.flags)
        self.printed = run(*self.command, self.path, "--steps", self.case.steps, *flags).stdout
        # Those of grouped layers have padding that kernels do not write. The outputs depend on all.
        return {name: t for name, t in load(files[1]).items() if ".prepared_weight" not in name}

    def after(self, name, *passes, gradients=True):
        path = self.path.with_name(f"{name}.mlir")
        run("te-opt", self.path, *passes, "-o", path)
        return _Stage(self.case, path, "--as-is", gradients=gradients)

    def agrees_with(self, expected, tolerance, exact=()):
        what = f"{self.path.name} on {self.command[-1]} against {expected.path.name}"
        assert_agree(what, lambda n: (self.outputs(n), expected.outputs(n)), tolerance, exact)
        return self


def _get_sharding(case):
    return "--te-lower-dense", "--canonicalize", _pass("te-shard", case.grid)


def _write_source(case, folder):
    path = folder / "source.mlir"
    path.write_text(case.program.text)
    if case.grid:
        sharding = run("te-opt", path, *_get_sharding(case), check=False)
        if re.search(SHARDING_LIMITS, sharding.stderr):
            case.use_one_rank()
    return _Stage(case, path, "--as-is", gradients=False)


def _get_training_flags(case):
    return get_flags(case.recipe) | case.grid | case.training


def _train(source):
    """The program as the compiler's own pipeline leaves it for the kernels."""
    case, folder = source.case, source.path.parent
    if case.recipe is None:
        return source
    dumps = folder / "dumps"
    dumping = ("--mlir-print-ir-before=te-legalize", f"--mlir-print-ir-tree-dir={dumps}")
    source.after(
        "planned", _pass("te-pipeline", _get_training_flags(case) | case.codegen), *dumping
    )
    (dump,) = dumps.rglob("*.mlir")
    return _Stage(case, dump.replace(folder / "trained.mlir"), "--as-is")


def _legalize(trained):
    target = {"target": trained.case.codegen["target"]}
    return trained.after("legalized", _pass("te-legalize", target))


def _check_gradients(forward, differentiated):
    """Against a central difference along a random direction. A kink spoils only some draws."""
    errors = []
    for attempt in range(DRAWS):
        inputs, outputs = forward.case.draw(attempt), differentiated.outputs(attempt)
        rng, step = np.random.default_rng(attempt), 2.0**-9
        moves = {
            name: (rng.standard_normal(x.shape) * np.abs(x).mean() * step if x.size else x)
            for name, x in inputs.items()
            if f"grad.{name}" in outputs
        }
        ahead, behind = (
            forward.run(inputs | {n: np.float32(inputs[n] + sign * d) for n, d in moves.items()})
            for sign in (1, -1)
        )
        measured = sum(
            np.vdot(inputs[f"grad.{n}"], np.float64(ahead[n]) - behind[n]) for n in ahead
        )
        terms = np.concatenate([(2 * d * outputs[f"grad.{n}"]).ravel() for n, d in moves.items()])
        errors.append(abs(measured - terms.sum()) / (np.linalg.norm(terms) + step * 2.0**-4))
        if errors[-1] < 2**-7:
            return
    raise AssertionError(f"gradients differ from finite differences by {np.round(errors, 4)}")


def _apply_passes_alone(source):
    """Returns the program with its recipe, before anything is fused, moved or recomputed."""
    case, text = source.case, source.case.program.text
    lowered = source.after("lowered", "--te-lower-dense", *SIMPLIFY, gradients=False)
    lowered.agrees_with(source, FP32)
    fp32 = {name: value for name, value in case.training.items() if name == "fp32-gradients"}
    derive = _pass("te-autodiff", fp32) if case.trains else "--te-prepare-inference"
    derived = lowered.after("derived", derive).agrees_with(lowered, EXACT)
    if case.trains and "f16" not in text and not case.specials:
        _check_gradients(lowered, derived)
    simplified = derived.after("simplified", *SIMPLIFY).agrees_with(derived, EXACT)
    if case.grid:
        whole = simplified
        simplified = source.after("sharded", *_get_sharding(case), *SIMPLIFY, derive, *SIMPLIFY)
        # Each rank draws masks of its own.
        if "dropout" not in text:
            simplified.agrees_with(whole, get_rounding_tolerance(text) if "f16" in text else FP32)
    return simplified.after("quantized", _pass("te-apply-recipe", case.recipe))


def compare_passes(case, folder):
    """The interpreter before and after the passes. The later ones must take the result."""
    source = _write_source(case, folder)
    if case.recipe is None:
        trained = source
        fused = source.after("fused", *SIMPLIFY, "--te-fuse-casts", *SIMPLIFY)
        fused.agrees_with(source, EXACT)
    else:
        quantized = _apply_passes_alone(source)
        trained = _train(source).agrees_with(quantized, FP32 if case.grid else EXACT)

    legalized = _legalize(trained)
    before, after = trained.path.read_text(), legalized.path.read_text()
    decodes = after.count("te.dequantize") > before.count("te.dequantize")
    tolerance = get_rounding_tolerance(after) if decodes else FP32
    legalized.agrees_with(trained, EXACT if case.is_exact else tolerance)
    if case.recipe is None:
        passes = ("te-form-kernels", "te-schedule-kernels")
        legalized.after("kernels", *(f"--{p}=target={case.codegen['target']}" for p in passes))


def compare_kernels(case, folder, backend):
    """The generated kernels and their plan against the interpreter."""
    source = _write_source(case, folder)
    legalized = _legalize(_train(source))
    flags = ["--as-is"] if case.recipe is None else _spell(_get_training_flags(case), "--")
    actual = _Stage(case, source.path, *flags, *_spell(case.codegen, "--"), backend=backend)
    tolerance = FP32 if backend == "host" else get_rounding_tolerance(legalized.path.read_text())
    actual.agrees_with(legalized, EXACT if case.is_exact else tolerance)
