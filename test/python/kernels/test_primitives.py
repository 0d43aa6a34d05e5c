"""The primitives and their gradients against PyTorch in FP64, many to a program."""

import numpy as np
import pytest
import torch

from harness import assert_close, assert_identical
from program_builder import Program, Type

# A GPU's transcendental functions are good to about 2^-20, and a derivative takes a few of them.
TOLERANCE = 2**-18
SHAPE = ("rows", 24)
SIZES = {"rows": 5}


def positive(rng, shape):
    return rng.uniform(0.25, 3, shape)


def few(rng, shape):
    """Many of these tie, or are zero."""
    return rng.integers(-2, 3, shape)


def run_with_references(backend, rng, program, references, *flags):
    """`references` has for each output a function of the inputs by name. Yields the name of each
    output and gradient, with our tensor and PyTorch's."""
    inputs = program.draw(rng, SIZES, gradients=True)
    ours = backend.run(program.text, inputs, *flags)
    tensors = {
        name: torch.tensor(np.float64(array), requires_grad=True)
        if array.dtype.kind in "fV"
        else torch.tensor(array)
        for name, array in inputs.items()
    }
    for name, reference in references.items():
        expected = reference(tensors)
        if expected.requires_grad:
            expected.backward(tensors[f"grad.{name}"].detach())
        yield name, ours[name], expected.detach().numpy()
    for name, tensor in tensors.items():
        if tensor.requires_grad and not name.startswith("grad."):
            expected = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            yield f"grad.{name}", ours[f"grad.{name}"], expected.numpy()


def assert_agrees(backend, rng, program, references, tolerance=TOLERANCE):
    for name, ours, expected in run_with_references(backend, rng, program, references):
        assert_close(ours, expected, tolerance, name)


def add_maps(program, cases):
    """One map holds them all. Each has a name, its lines, which end in `%y`, a reference, and a way
    to draw each of its operands `%x0`, `%x1` and so on."""
    operands, lines, references = [], [], {}
    for name, (body, reference, *draws) in cases.items():
        names = [f"{name}.{index}" for index in range(len(draws))]
        text = "\n    ".join(body).replace("%", f"%{name}_")
        for index, draw in enumerate(draws):
            text = text.replace(f"%{name}_x{index}", f"%a{len(operands)}")
            operands.append(program.input(names[index], SHAPE, "f32", draw))
        lines.append(text)
        references[name] = lambda t, f=reference, names=names: f(*(t[each] for each in names))
    types, yielded = [Type(SHAPE, "f32")] * len(cases), [f"%{name}_y" for name in cases]
    for name, result in zip(cases, program.map(operands, types, lines, yielded), strict=True):
        program.output(name, result)
    return references


def plain(op, reference, *draws):
    operands = ", ".join(f"%x{index}" for index in range(len(draws)))
    return [f"%y = {op} {operands} : f32"], reference, *draws


def with_number(number, syntax, reference, draw):
    return [f"%n = arith.constant {number} : f32", f"%y = {syntax} : f32"], reference, draw


FLOAT_OPS = {
    "add": plain("arith.addf", torch.add, None, None),
    "sub": plain("arith.subf", torch.sub, None, None),
    "mul": plain("arith.mulf", torch.mul, None, None),
    "div": plain("arith.divf", torch.div, None, positive),
    "neg": plain("arith.negf", torch.neg, None),
    "fma": plain("math.fma", lambda a, b, c: a * b + c, None, None, None),
    "maximum": plain("arith.maximumf", torch.maximum, few, few),
    "minimum": plain("arith.minimumf", torch.minimum, few, few),
    "maxnum": plain("arith.maxnumf", torch.fmax, few, few),
    "minnum": plain("arith.minnumf", torch.fmin, few, few),
    "abs": plain("math.absf", torch.abs, few),
    "sqrt": plain("math.sqrt", torch.sqrt, positive),
    "rsqrt": plain("math.rsqrt", torch.rsqrt, positive),
    "exp": plain("math.exp", torch.exp, None),
    "log": plain("math.log", torch.log, positive),
    "log1p": plain("math.log1p", torch.log1p, positive),
    "pow": plain("math.powf", torch.pow, positive, None),
    "tanh": plain("math.tanh", torch.tanh, None),
    "erf": plain("math.erf", torch.erf, None),
    "sin": plain("math.sin", torch.sin, None),
    "cos": plain("math.cos", torch.cos, None),
    "far_sin": plain("math.sin", torch.sin, lambda rng, shape: rng.uniform(-1e9, 1e9, shape)),
    "reciprocal": with_number(1.0, "arith.divf %n, %x0", torch.reciprocal, positive),
    "quick": with_number(3.0, "arith.divf %n, %x0 fastmath<afn>", lambda x: 3 / x, positive),
    "square": with_number(2.0, "math.powf %x0, %n", torch.square, few),
    "cube": with_number(3.0, "math.powf %x0, %n", lambda x: x**3, few),
    # Each way in which two terms of one gradient meet.
    "reused": (
        [
            "%p = arith.mulf %x0, %x1 : f32",
            "%q = arith.subf %p, %x0 : f32",
            "%r = arith.addf %q, %x1 : f32",
            "%s = arith.subf %r, %x1 : f32",
            "%t = arith.addf %s, %s : f32",
            "%y = arith.mulf %t, %x0 : f32",
        ],
        lambda a, b: 2 * (a * b - a) * a,
        None,
        None,
    ),
}


def test_float_ops_and_their_derivatives(backend, rng):
    program = Program(rows=7)
    assert_agrees(backend, rng, program, add_maps(program, FLOAT_OPS))


def test_derivatives_at_zeros_infinities_and_nans(backend, rng):
    def cycle(*values):
        return lambda rng, shape: np.resize(values, shape)

    def guarded(function, op):
        lines = ["%zero = arith.constant 0.0 : f32", "%is = arith.cmpf ogt, %x0, %zero : f32"]
        lines += [f"%f = {op} : f32", "%y = arith.select %is, %f, %x0 : f32"]
        return lines, lambda x, b: torch.where(x > 0, function(x, b), x)

    nan, inf = np.nan, np.inf
    first, second = cycle(nan, 1, 2, -inf), cycle(1, nan, 2, 3)
    cases = {
        "maximum": plain("arith.maximumf", torch.maximum, first, second),
        "minimum": plain("arith.minimumf", torch.minimum, first, second),
        "maxnum": plain("arith.maxnumf", torch.fmax, first, second),
        "minnum": plain("arith.minnumf", torch.fmin, first, second),
        "sqrt": plain("math.sqrt", torch.sqrt, cycle(0, 4, inf)),
        "pow": plain("math.powf", torch.pow, cycle(0, 0, 0, 2), cycle(0, 1, 2, 0)),
        # The branch that is not taken is infinite.
        "sum": (*guarded(torch.add, "arith.addf %x0, %x1"), cycle(-1, 1), cycle(inf, 2)),
        "log": (*guarded(lambda x, b: b.log(), "math.log %x1"), cycle(-1, 1), cycle(inf, 2)),
    }
    program = Program(rows=7)
    for name, ours, expected in run_with_references(
        backend, rng, program, add_maps(program, cases)
    ):
        np.testing.assert_allclose(ours, expected, rtol=TOLERANCE, err_msg=name)


def test_integer_ops_and_comparisons(backend, rng):
    p = Program(rows=7)
    integers = [-(2**31), -7, -1, 0, 1, 3, 2**24 + 1, 2**31 - 1]
    floats = [np.nan, -np.inf, -1, -0.0, 0, 2]
    operands = [
        p.input(n, SHAPE, "i32", lambda rng, live: rng.choice(integers, live)) for n in "ij"
    ]
    operands += [p.input(n, SHAPE, "f32", lambda rng, live: rng.choice(floats, live)) for n in "ab"]
    inputs = p.draw(rng, SIZES, gradients=False)
    i, j, a, b = (torch.tensor(inputs[name]) for name in "ijab")
    u, v, unordered = i.long() % 2**32, j.long() % 2**32, a.isnan() | b.isnan()

    binary = {"addi": i + j, "subi": i - j, "muli": i * j, "andi": i & j, "ori": i | j}
    binary |= {"xori": i ^ j, "maxsi": torch.maximum(i, j), "minsi": torch.minimum(i, j)}
    cases = {name: (f"{name} %a0, %a1 : i32", result) for name, result in binary.items()}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(torch, name)
        signs = {"": holds(i, j)} if name in ("eq", "ne") else {"s": holds(i, j), "u": holds(u, v)}
        for sign, result in signs.items():
            cases[f"i{sign}{name}"] = f"cmpi {sign}{name}, %a0, %a1 : i32", result
        cases[f"o{name}"] = f"cmpf o{name}, %a2, %a3 : f32", holds(a, b) & ~unordered
        cases[f"u{name}"] = f"cmpf u{name}, %a2, %a3 : f32", holds(a, b) | unordered
    cases["uno"] = "cmpf uno, %a2, %a3 : f32", unordered
    cases["ord"] = "cmpf ord, %a2, %a3 : f32", ~unordered
    cases["either"] = "xori %olt, %islt : i1", (a < b) ^ (i < j)
    cases["extui"] = "extui %olt : i1 to i32", (a < b).int()
    cases["select"] = "select %olt, %a0, %a1 : i32", torch.where(a < b, i, j)
    cases["sitofp"] = "sitofp %a0 : i32 to f32", i.float()
    cases["uitofp"] = "uitofp %a0 : i32 to f32", u.float()
    cases["flag"] = "uitofp %olt : i1 to f32", (a < b).float()

    dtypes = {torch.int32: "i32", torch.bool: "i1", torch.float32: "f32"}
    types = [Type(SHAPE, dtypes[result.dtype]) for _, result in cases.values()]
    lines = [f"%{name} = arith.{syntax}" for name, (syntax, _) in cases.items()]
    results = p.map(operands, types, lines, [f"%{name}" for name in cases])
    for name, result in zip(cases, results, strict=True):
        p.output(name, result)
    ours = backend.run(p.text, inputs, "--inference")
    for name, (_, expected) in cases.items():
        assert_identical(ours[name], expected.numpy(), name)


def test_check_allows_for_the_quick_tanh(kernel_backend):
    program = Program(rows=7)
    add_maps(program, {"quick": (["%y = math.tanh %x0 fastmath<afn> : f32"], None, None)})
    assert "tolerance 5.0e-03" in kernel_backend.check(program.text)


def multiply(program, operands, shape, dtype="f32"):
    return program.map(operands, [Type(shape, dtype)], ["%y = arith.mulf %a0, %a1 : f32"], ["%y"])[
        0
    ]


def test_broadcasts_and_reductions(backend, rng):
    p, references = Program(rows=7), {}
    x = p.input("x", SHAPE, "f32")
    spread = {
        "row": (("rows", 1), lambda b: b),
        "segment": (("rows", 4), lambda b: b.repeat_interleave(6, 1)),
        "column": ((24,), lambda b: b),
        "period": ((3,), lambda b: b.repeat(8)),
        "scalar": ((), lambda b: b),
    }
    operands = {name: p.input(f"{name}.b", shape, "f32") for name, (shape, _) in spread.items()}
    for name, (_, broadcast) in spread.items():
        p.output(name, multiply(p, [x, operands[name]], SHAPE))
        references[name] = lambda t, f=broadcast, name=name: t["x"] * f(t[f"{name}.b"])
    p.output("outer", multiply(p, [operands["row"], operands["period"]], SHAPE))
    references["outer"] = lambda t: t["row.b"] * t["period.b"].repeat(8)

    tied = p.input("tied", SHAPE, "f32", few)
    scopes = {
        "per_row": (("rows", 1), (-1, 1, 24), 2),
        "per_row {width = 6}": (("rows", 4), (-1, 4, 6), 2),
        "per_column": ((24,), (-1, 24), 0),
        "per_column {width = 3}": ((3,), (-1, 3), 0),
        "scalar": ((), (-1,), 0),
    }
    for kind, reduce in {"sum": torch.sum, "max": torch.amax}.items():
        for index, (scope, (shape, view, axis)) in enumerate(scopes.items()):
            p.output(f"{kind}{index}", p.op(f"reduce {kind} $ {scope}", [tied], Type(shape, "f32")))
            references[f"{kind}{index}"] = lambda t, f=reduce, view=view, axis=axis: f(
                t["tied"].reshape(view), axis
            )
    assert_agrees(backend, rng, p, references)


def test_a_reduced_row_meets_narrower_and_wider_ones(backend, rng):
    p, references = Program(rows=7), {}
    sums = p.op("reduce sum $ per_row", [p.input("x", SHAPE, "f32")], Type(("rows", 1), "f32"))
    for columns in (8, 48):
        other = p.input(f"x{columns}", ("rows", columns), "f32")
        p.output(f"y{columns}", multiply(p, [other, sums], other.type.shape))
        references[f"y{columns}"] = lambda t, n=columns: t[f"x{n}"] * t["x"].sum(1, keepdim=True)
    assert_agrees(backend, rng, p, references)


def test_a_rounded_maximum_still_finds_its_element(backend, rng):
    p = Program(rows=7)
    x = p.input("x", SHAPE, "f32")
    p.output("y", p.op("reduce max $ per_row", [x], Type(("rows", 1), "bf16")))
    references = {"y": lambda t: t["x"].amax(1, keepdim=True)}
    _, (_, ours, expected) = run_with_references(backend, rng, p, references)
    np.testing.assert_array_equal(ours, expected)


def rotate_half(x, head, rotary, distance):
    heads = x.unflatten(-1, (-1, head))
    u, v = heads[..., :rotary].unflatten(-1, (-1, 2, distance)).unbind(-2)
    return torch.cat([torch.stack([-v, u], -2).flatten(-3), heads[..., rotary:]], -1).flatten(-2)


def test_rotations_gathers_and_stopped_gradients(backend, rng):
    p, references = Program(rows=7), {}
    x, vector = p.input("x", SHAPE, "f32"), p.input("vector", [24], "f32")
    for name, value, form in [
        ("whole", "x", (8, 8, 4)),
        ("partial", "x", (12, 4, 1)),
        ("flat", "vector", (12, 8, 2)),
    ]:
        options = "head_dim = {}, rotary_dim = {}, distance = {}".format(*form)
        operand = x if value == "x" else vector
        p.output(name, p.op(f"rotate_half $ {{{options}}}", [operand], operand.type))
        references[name] = lambda t, value=value, form=form: rotate_half(t[value], *form)

    table = p.parameter("table", [4, 24], "f32")
    indices = p.input("indices", ["rows"], "i32", lambda rng, live: rng.integers(0, 3, live))
    p.output("gathered", p.op("gather_rows @", [table, indices], x.type))
    references["gathered"] = lambda t: t["table"][t["indices"]]
    p.output("scattered", p.op("scatter_add_rows @ {rows = 4}", [x, indices], table.type))
    references["scattered"] = lambda t: (t["table"].detach() * 0).index_add(0, t["indices"], t["x"])
    p.output("stopped", multiply(p, [x, p.op("stop_gradient $", [x], x.type)], SHAPE))
    references["stopped"] = lambda t: t["x"] * t["x"].detach()
    assert_agrees(backend, rng, p, references)


def test_a_vector_of_a_run_time_length_has_a_gradient(backend, rng):
    p = Program(rows=7)
    losses, weight = p.input("losses", ["rows"], "f32"), p.input("weight", [], "f32")
    p.input("unused", ["rows"], "f32")
    weighted = multiply(p, [multiply(p, [losses, weight], ("rows",)), losses], ("rows",))
    p.output("loss", p.op("reduce sum $ scalar", [weighted], Type((), "f32")))
    assert_agrees(backend, rng, p, {"loss": lambda t: (t["losses"] ** 2 * t["weight"]).sum()})


@pytest.mark.parametrize("shape", [SHAPE, (24,), ()], ids=str)
def test_fp32_gradients_are_not_rounded(cpu, rng, shape):
    p = Program(rows=7)
    p.output("y", multiply(p, [p.input("x", SHAPE, "f32"), p.input("w", shape, "bf16")], SHAPE))
    references = {"y": lambda t: t["x"] * t["w"]}
    for name, ours, expected in run_with_references(cpu, rng, p, references, "--fp32-gradients=w"):
        assert_close(ours, expected, TOLERANCE, name)
