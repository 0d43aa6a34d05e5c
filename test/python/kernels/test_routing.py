"""The choice of experts, and the moves between tokens and their rows."""

import numpy as np
import pytest

from expert_programs import assert_agrees, draw, refusal, rows_of, write_program


def router(score, renormalize, experts, chosen):
    choice = {"y": rows_of(chosen), "experts": rows_of(chosen, "i32")}
    order = {"rows": choice["experts"], "sizes": f"tensor<{experts}xi32>"}
    body = [
        (choice, f"route {score} {{}}" + " {{renormalize}}" * renormalize, ["logits"]),
        (order, "sort_by_expert {}", ["experts"]),
    ]
    return write_program({"logits": rows_of(experts)}, body, [*choice, *order])


@pytest.mark.parametrize(
    ("score", "renormalize", "tokens", "offered", "chosen"),
    [
        ("softmax", False, 50, 7, 3),
        ("softmax", True, 1100, 12, 8),
        ("sigmoid", False, 9, 33, 33),
        ("sigmoid", True, 21, 70, 2),
    ],
)
def test_route(backend, rng, score, renormalize, tokens, offered, chosen):
    inputs = draw(rng, logits=(tokens, offered), **{"grad.y": (tokens, chosen)})

    def route(logits):
        scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
        weights = scores.topk(chosen).values
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights

    actual = backend.run(router(score, renormalize, offered, chosen), inputs)
    assert_agrees(actual, inputs, ["logits"], route)
    experts = np.argsort(-inputs["logits"])[:, :chosen]
    np.testing.assert_array_equal(actual["experts"], experts)
    np.testing.assert_array_equal(actual["sizes"], np.bincount(experts.flat, minlength=offered))
    np.testing.assert_array_equal(
        actual["rows"].flat, np.argsort(experts, axis=None, kind="stable").argsort()
    )


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_ties_and_extreme_logits(backend, score):
    logits = np.float32([[1, 2, 2, 2], [-1e30] * 4, [-np.inf, 0, -np.inf, 0], [9, 0, np.nan, 1]])
    actual = backend.run(router(score, True, 4, 2), {"logits": logits}, "--inference")
    assert actual["experts"].tolist() == [[1, 2], [0, 1], [1, 3], [2, 0]]
    np.testing.assert_array_equal(actual["y"], [[0.5, 0.5]] * 3 + [[np.nan, np.nan]])


def mover(op, weighted, width=5):
    x, y = (rows_of(width), rows_of(f"3x{width}"))[:: 1 if op == "permute" else -1]
    arguments = {"x": x, "rows": rows_of(3, "i32")} | ({"w": rows_of(3)} if weighted else {})
    return write_program(
        arguments, [({"y": y}, op + " {}, {}" + ", {}" * weighted, list(arguments))], ["y"]
    )


@pytest.mark.parametrize(("weighted", "width"), [(False, 5), (True, 5), (True, 264)])
@pytest.mark.parametrize("op", ["permute", "unpermute"])
def test_permutation(backend, rng, op, weighted, width):
    torch = pytest.importorskip("torch")
    rows = rng.permutation(33).reshape(11, 3)
    x, y = ((11, width), (11, 3, width))[:: 1 if op == "permute" else -1]
    leaves = draw(rng, x=x, **({"w": (11, 3)} if weighted else {}))
    inputs = leaves | draw(rng, **{"grad.y": y}) | {"rows": np.int32(rows)}

    def move(x, w=None):
        factors = w[..., None] if weighted else torch.ones(11, 3, 1)
        if op == "unpermute":
            return (x.flatten(0, 1)[torch.tensor(rows)] * factors).sum(1)
        return (x[:, None] * factors).flatten(0, 1)[torch.tensor(rows.argsort(None))].reshape(y)

    assert_agrees(backend.run(mover(op, weighted, width), inputs), inputs, list(leaves), move)


def test_a_gather_is_no_epilogue(kernel_backend):
    """With one expert for each token, it has the shape of the product, but needs other rows."""
    tokens = rows_of(64, "bf16")
    arguments = {"x": tokens, "w": "tensor<64x64xbf16>", "rows": rows_of(1, "i32")}
    body = [
        ({"h": tokens}, "dense {}, {} contract [1] x [0]", ["x", "w"]),
        ({"y": rows_of("1x64", "bf16")}, "permute {}, {}", ["h", "rows"]),
    ]
    source = write_program(arguments, body, ["y"])
    kernel_backend.check(source, "--size", "rows=140", "--inference", "--gemms", "fused")


def test_drawn_indices_are_sound(cpu):
    assert cpu.run(mover("permute", weighted=False), None, "--size", "rows=9")["y"].all()
    experts = rows_of(2, "i32")
    body = [({"rows": experts, "sizes": "tensor<3xi32>"}, "sort_by_expert {}", ["experts"])]
    source = write_program({"experts": experts}, body, ["sizes"])
    assert cpu.run(source, None, "--inference")["sizes"].all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0, 1, 3], "rows holds 3, but must hold numbers from 0 to 2"), ([1, 0, 1], "holds 1 twice")],
)
def test_bad_rows(tmp_path, rng, rows, message):
    inputs = draw(rng, x=(1, 5), **{"grad.y": (1, 3, 5)}) | {"rows": np.int32([rows])}
    assert message in refusal(tmp_path, mover("permute", weighted=False), inputs)
