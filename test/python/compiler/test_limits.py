"""What docs/limits.md promises: the limits, and the memory that large programs take."""

import subprocess

import numpy as np
import pytest

from bench.compile_time import LLAMA, RECIPES, stack_blocks, stack_layers
from harness import BF16, PROGRAMS, assert_identical, compile_program, error_of, program, run
from harness.programs import TIMEOUT_SECONDS


def forward(ports, body, result="tensor<8x8xf32>"):
    return f"func.func @forward({ports}) -> {result} {{\n{body}\nreturn %y : {result}\n}}"


def copy(shape):
    tensor = f"tensor<{shape}xf32>"
    return forward(
        f"%x: {tensor}", f"%y = te.add %x, %x : ({tensor}, {tensor}) -> {tensor}", tensor
    )


def grouped(count):
    types = f"tensor<8x8xf32>, tensor<{count}x8x8xf32>, tensor<{count}xi32>"
    ports = ", ".join(
        f"%{name}: {each}" for name, each in zip("xws", types.split(", "), strict=True)
    )
    return forward(ports, f"%y = te.grouped_dense %x, %w groups %s : ({types}) -> tensor<8x8xf32>")


def chain(count):
    lines = (f"%{index + 1} = te.add %{index}, %0 : (!x, !x) -> !x" for index in range(count - 1))
    body = "\n".join([*lines, f"%y = te.add %{count - 1}, %0 : (!x, !x) -> !x"])
    return "!x = tensor<8x8xf32>\n" + forward("%0: !x", body)


def with_ports(types):
    ports = "".join(f", %{index}: {each}" for index, each in enumerate(types))
    return copy("8x8").replace(") ->", f"{ports}) ->", 1)


def with_sizes(count):
    return with_ports(f"tensor<?xi32, #te.dims<size{index}: 2>>" for index in range(count))


def concatenation(count):
    names, result = [f"%{index}" for index in range(count)], f"tensor<{count}x8xf32>"
    types = ", ".join(["tensor<1x8xf32>"] * count)
    body = f"%y = te.concat {', '.join(names)} axis 0 : ({types}) -> {result}"
    return forward(", ".join(f"{name}: tensor<1x8xf32>" for name in names), body, result)


def with_groups(first, second):
    body = f"""%sum = te.all_reduce sum %x over <"a", {first}> : (!x) -> !x
               %y = te.all_reduce sum %sum over <"b", {second}> : (!x) -> !x"""
    return "!x = tensor<8x8xf32>\n" + forward("%x: !x", body)


def with_attribute(value, aliases=""):
    return f"{aliases}\nmodule attributes {{user.note = {value}}} {{\n{copy('8x8')}\n}}"


def with_aliases(count, uses):
    lines = (f"#a{index + 1} = [{', '.join([f'#a{index}'] * uses)}]" for index in range(count))
    return with_attribute(f"#a{count}", "\n".join(["#a0 = 0", *lines]))


# What is accepted, what is not, and the message. Programs are made when a test needs them.
LIMITS = {
    "elements": (lambda n: copy(f"{2**20}x{n}"), 2**20, 2**20 + 1, "limit is 1099511627776"),
    "wrapping": (lambda n: copy("x".join([str(n)] * 4)), 2**10, 2**16, "limit is 1099511627776"),
    "extent": (lambda n: copy(f"{n}x8"), 2**31 - 1, 2**31, "2147483648, but the limit is"),
    "rank": (lambda n: copy("x".join("1" * n)), 64, 65, "65 dimensions, but the limit is 64"),
    "sizes": (with_sizes, 64, 65, "number 65, but the limit is 64"),
    "groups": (grouped, 4096, 3_000_000, "3000000 groups, but the limit is 4096"),
    "ranks": (lambda n: with_groups(4096, n), 256, 257, "1052672 ranks or more, but the limit"),
    "ops": (chain, 3000, 65536, "65537 ops, but the limit is 65536"),
    "ports": (lambda n: with_ports(["tensor<8xi32>"] * n), 2000, 16383, "16385 arguments and"),
    "brackets": (lambda n: with_attribute("[" * n + "]" * n), 190, 10**6, "limit of 200 levels"),
    "signs": (
        lambda n: with_attribute(f"affine_map<(i) -> ({'-' * n}i)>"),
        190,
        10**6,
        "line 2 passes the limit of 200",
    ),
    "aliases": (lambda n: with_aliases(n, 1), 190, 10**5, "limit of 200 levels"),
    "doubling": (lambda n: with_aliases(n, 2), 8, 64, "an alias that stands for"),
}


def run_within(mebibytes, name, *arguments):
    """Runs a program under a limit on its heap."""
    limited = f'ulimit -d {mebibytes * 1024}; exec "$@"'
    command = ["sh", "-c", limited, "sh", program(name), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def lower(text, folder, options, mebibytes=128):
    (folder / "in.mlir").write_text(text)
    flags = f"--te-pipeline={options}", "--mlir-disable-threading"
    result = run_within(mebibytes, "te-opt", folder / "in.mlir", *flags)
    assert result.returncode == 0, result.stderr[-1000:]
    return result.stdout


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_takes_much_and_refuses_more(tmp_path, limit):
    make, accepted, refused, message = LIMITS[limit]
    assert "te_plan.entry @forward" in lower(make(accepted), tmp_path, "inference")
    source, artifact = tmp_path / "beyond.mlir", tmp_path / "out.tem"
    source.write_text(make(refused))
    result = run_within(256, "te-compile", source, "-o", artifact)
    assert (result.returncode, artifact.exists()) == (1, False)
    assert message in result.stderr


def test_limits_on_flags_files_and_kernels(tmp_path):
    def refuse(*arguments, **options):
        return error_of("te-compile", *arguments, "-o", tmp_path / "out.tem", **options)

    linear = PROGRAMS / "linear.mlir"
    assert "from 1 to 1048576" in refuse(linear, "--recipe=delayed", "--amax-history=1048577")
    assert "from 1 to 4096" in refuse(linear, "--tp=4097")
    assert "from 1 to 2147483647" in refuse(LLAMA, f"--seq={2**32 + 8}")
    with (tmp_path / "long.mlir").open("wb") as file:
        file.truncate(2**33)
    assert "longer than the limit of 104857600 bytes" in refuse(file.name)
    assert "2049 buffers, but" in refuse("-", "--inference", stdin=concatenation(2048))
    assert "nested too deeply" in error_of("te-opt", stdin="module {" * 10**5)
    wide = f'{{"model_type": "gpt2", "n_head": 1, "n_embd": {2**24 + 1}}}'
    assert "from 1 to 16777216" in refuse("-", stdin=wide)
    assert "nested too deeply" in refuse("-", stdin='{"key": ' * 10**5)


@pytest.mark.parametrize(("count", "kernels"), [(64, 1), (100, 2)])
def test_a_long_chain_is_cut_with_a_remark(count, kernels):
    result = run("te-opt", "--te-pipeline=inference", stdin=chain(count))
    assert result.stdout.count("te_plan.launch") == kernels
    assert ("a chain of at most 64 ops" in result.stderr) == (kernels > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "recipe=delayed stats",
        "recipe=block",
        "recipe=current tp=8 sequence-parallel overlap=always",
    ],
)
def test_many_blocks_take_little_memory_and_share_their_kernels(tmp_path, options):
    block = run("te-translate", "--import-hf-config", LLAMA, "--batch=2", "--seq=4096").stdout
    few = lower(stack_blocks(block, 10), tmp_path, options)
    many = lower(stack_blocks(block, 80), tmp_path, options)
    assert many.count("te_plan.launch") > 7 * few.count("te_plan.launch")
    assert many.count("te_kernel.kernel") <= few.count("te_kernel.kernel") + 4


def test_equal_kernels_are_stored_once(tmp_path):
    artifact, report = compile_program(stack_layers(4, 32, 32), tmp_path, "--recipe=delayed")
    symbols = [command["symbol"] for command in report["commands"] if "symbol" in command]
    assert artifact.read_bytes().count(b"\x7fELF") == len(set(symbols)) <= len(symbols) - 4


def test_layers_that_share_a_kernel_keep_their_own_scales(kernel_backend):
    kernel_backend.check(
        stack_layers(4, 32, 32), "--recipe=delayed", "--amax-history=2", "--steps=3"
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_weight_of_four_hundred_layers_takes_few_kernels(tmp_path, recipe):
    plan = lower(stack_layers(400, 32, 32, tied=True), tmp_path, f"recipe={recipe} gemms=library")
    assert plan.count("te_plan.gemm") == 3 * 400
    assert plan.count("te_kernel.kernel") <= 12


@pytest.mark.parametrize("recipe", RECIPES)
def test_many_layers_can_share_a_weight(backend, recipe):
    # More layers than one kernel casts for. Every format holds these numbers, so that no error can
    # hide among the roundings.
    layers, eye = 30, np.eye(32, dtype=BF16)
    weight, output = np.roll(eye, 1, axis=1), np.roll(eye, -layers, axis=1)
    inputs = {"arg0": eye, "arg1": weight, "grad.result0": output}
    source = stack_layers(layers, 32, 32, tied=True)
    outputs = backend.run(source, inputs, f"--recipe={recipe}", "--steps=2")
    assert_identical(outputs["result0"], output)
    assert_identical(outputs["grad.arg0"], eye)
    assert_identical(outputs["grad.arg1"], (layers * weight).astype(BF16))


def test_the_gradient_of_a_shared_weight_keeps_every_term(cpu):
    eye = np.eye(8, dtype=BF16)
    source, inputs = stack_layers(301, 8, 8, tied=True), {"arg0": eye, "arg1": eye}
    # BF16 holds 300 and 302, but a sum of ones in it stops at 256.
    for flags, total in ((), 300), (("--fp32-gradients", "arg1"), 301):
        outputs = cpu.run(source, inputs | {"grad.result0": eye}, *flags)
        np.testing.assert_array_equal(outputs["grad.arg1"], total * np.eye(8))
