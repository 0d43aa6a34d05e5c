"""Runs a case in several ways that must agree. Its programs and inputs stay in a folder."""

import re

import numpy as np

from harness import Backend, load, run, save
from random_programs.agreement import DRAWS, EXACT, FP32, assert_agree, get_rounding_tolerance
from random_programs.recipes import get_flags

SOURCE = "source.mlir"
SIMPLIFY = ("--canonicalize", "--cse")
# The refusals that docs/parallelism.md describes. Such a program runs on one rank instead.
SHARDING_LIMITS = "error: (cannot spread|cannot split|.p has no effect)"


def _spell(options, prefix=""):
    return [f"{prefix}{name}={value}" for name, value in options.items()]


def _pass(name, options):
    return f"--{name}={' '.join(_spell(options))}"


def _load_results(file):
    """Prepared weights may have padding that kernels do not write. Other results depend on them."""
    return {name: tensor for name, tensor in load(file).items() if ".prepared_weight" not in name}


class _Stage:
    """A file, and a way to run it on the inputs of each attempt."""

    def __init__(self, case, path, *flags, backend="cpu", gradients=True):
        self.case, self.path, self.flags, self.gradients = case, path, flags, gradients
        self.command = Backend(backend, path.parent).command
        self.runnable = path
        self._outputs, self._nudged = {}, {}

    def _launch(self, inputs, *flags, check=True):
        given = {n: t for n, t in inputs.items() if self.gradients or not n.startswith("grad.")}
        file = save(self.path.with_name("inputs.safetensors"), given)
        flags = ("--inputs", file, "--steps", self.case.steps, *self.flags, *flags)
        return run(*self.command, self.runnable, *flags, check=check)

    def run(self, inputs):
        file = self.path.with_name("outputs.safetensors")
        self._launch(inputs, "--outputs", file)
        return _load_results(file)

    def outputs(self, attempt):
        if attempt not in self._outputs:
            self._outputs[attempt] = self.run(self.case.draw(attempt))
        return self._outputs[attempt]

    def nudged_outputs(self, attempt):
        if attempt not in self._nudged:
            self._nudged[attempt] = self.run(self.case.draw_nudged(attempt))
        return self._nudged[attempt]

    def find_exact(self):
        """Runs the first attempt, and returns the results that `--check` says must be exact."""
        file = self.path.with_name("checked.safetensors")
        result = self._launch(self.case.draw(0), "--check", "--outputs", file, check=False)
        # Its other tolerances are not meant for tensors of a few elements, or ones that cancel.
        differs = "differ from the interpreter's" in result.stderr
        assert result.returncode == 0 or differs, f"{result.args}\n{result.stderr}"
        self._outputs[0] = _load_results(file)
        rows = re.findall(r"^(\S+) .* tolerance (\S+)", result.stdout, re.MULTILINE)
        assert rows, f"--check printed no tolerances:\n{result.stdout}{result.stderr}"
        return [name for name, tolerance in rows if float(tolerance) == 0]

    def after(self, name, *passes, gradients=True):
        path = self.path.with_name(f"{name}.mlir")
        run("te-opt", self.path, *passes, "-o", path)
        stage = _Stage(self.case, path, "--as-is", gradients=gradients)
        # The next pass gets the joined step, which cannot run.
        if "te.begin_backward" in path.read_text():
            stage.runnable = path.with_suffix(".split.mlir")
            run("te-opt", path, "--te-split-step", "-o", stage.runnable)
        return stage

    def agrees_with(self, expected, tolerance, exact=()):
        what = f"{self.path.name} on {self.command[-1]} against {expected.path.name}"
        assert_agree(
            what, self.outputs, expected.outputs, expected.nudged_outputs, tolerance, exact
        )
        return self


def _get_sharding(case):
    return "--te-lower-dense", "--canonicalize", _pass("te-shard", case.grid)


def _write_source(case, folder):
    path = folder / SOURCE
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


def _count_rounding_decodes(stage):
    """Codes with 8-bit scales decode to BF16 exactly."""
    decodes = re.findall(r"te\.dequantize .*", stage.path.read_text())
    return sum(not re.search(r"wise, \d+x\d+xf8", line) for line in decodes)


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
            np.vdot(inputs[f"grad.{n}"], np.float64(ahead[n]) - behind[n])
            for n in ahead
            if f"grad.{n}" in inputs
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
    # The maximum of nothing is infinite.
    is_finite = not case.specials and ("reduce max" not in text or 0 not in case.sizes.values())
    if case.trains and case.is_smooth and is_finite and "f16" not in text:
        _check_gradients(lowered, derived)
    simplified = derived.after("simplified", *SIMPLIFY).agrees_with(derived, EXACT)
    if case.grid:
        whole = simplified
        simplified = source.after("sharded", *_get_sharding(case), *SIMPLIFY, derive, *SIMPLIFY)
        # Each rank draws masks of its own.
        if "dropout" not in text and "random_bits" not in text:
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
        trained = _train(source)
        # Generated attention pads most of these small heads, and then sums in another order.
        reorders = case.grid or "te_kernel.generated" in trained.path.read_text()
        trained.agrees_with(quantized, FP32 if reorders else EXACT)

    legalized = _legalize(trained)
    rounds = _count_rounding_decodes(legalized) > _count_rounding_decodes(trained)
    tolerance = get_rounding_tolerance(legalized.path.read_text()) if rounds else FP32
    legalized.agrees_with(trained, EXACT if case.is_exact else tolerance)
    # The interpreter has its own definition of each composite.
    decomposed = legalized.after("decomposed", "--te-decompose")
    decomposed.agrees_with(legalized, EXACT if case.is_exact else FP32)
    if case.recipe is None:
        source.after("planned", _pass("te-pipeline", case.codegen | {"inference": "true"}))


def prepare_reference(case, folder):
    """The program as the kernels get it, in the interpreter."""
    return _legalize(_train(_write_source(case, folder)))


def choose_tolerance(case, text, backend):
    if case.is_exact:
        return EXACT
    # As NCCL may, the simulator rounds a sum over ranks after each addition.
    rounds_sums = re.search(r"(sum|reduce_scatter) .*, [3-9]> .*f16>", text)
    # Like a GPU, it gives the quick tanh only 11 good bits.
    is_coarse = backend == "cuda" or rounds_sums or re.search(r"tanh \S+ fastmath", text)
    return get_rounding_tolerance(text) if is_coarse else FP32


def compare_kernels(case, folder, backend):
    """The generated kernels and their plan against the interpreter."""
    if "te.attention" in case.program.text:
        # Kernels give a hidden key the weight zero, which does not hide a NaN.
        case.specials = tuple(kind for kind in case.specials if kind != "nan")
    legalized = prepare_reference(case, folder)
    flags = ["--as-is"] if case.recipe is None else _spell(_get_training_flags(case), "--")
    flags += _spell(case.codegen, "--")
    text = legalized.path.read_text()

    def compare(tolerance, *more):
        actual = _Stage(case, folder / SOURCE, *flags, *more, backend=backend)
        actual.agrees_with(legalized, tolerance, actual.find_exact())

    if backend == "host" and "te_kernel.generated" in text:
        # Generated attention rounds for the tensor cores, so all else is also compared without it.
        compare(choose_tolerance(case, text, backend), "--attention=library")
        compare(get_rounding_tolerance(text))
    else:
        compare(choose_tolerance(case, text, backend))
