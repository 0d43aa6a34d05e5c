"""Differential tests of random programs. `--seeds FIRST:END`, or one seed, runs others."""

import contextlib

import pytest

from random_programs import compare_kernels, compare_passes, generate

SEEDS = {"test_passes": range(180), "test_host_kernels": range(15), "test_gpu_kernels": range(32)}
QUICK_SEEDS = 50


def pytest_generate_tests(metafunc):
    seeds = SEEDS[metafunc.function.__name__]
    if chosen := metafunc.config.getoption("--seeds"):
        first, _, end = chosen.partition(":")
        seeds = range(int(first), int(end or int(first) + 1))
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in seeds[QUICK_SEEDS:]]
    metafunc.parametrize("seed", [*seeds[:QUICK_SEEDS], *slow])


@pytest.fixture
def reproducible(request, seed, tmp_path):
    @contextlib.contextmanager
    def explain_failure():
        try:
            yield
        except AssertionError as error:
            test = request.node.nodeid.partition("[")[0]
            error.add_note(f"Repeat with: pytest {test} --seeds {seed}")
            error.add_note(
                f"The program is {tmp_path / 'source.mlir'}, beside its stages and inputs."
            )
            raise

    return explain_failure()


def test_passes(seed, tmp_path, reproducible):
    with reproducible:
        compare_passes(generate(seed), tmp_path)


@pytest.mark.slow
def test_host_kernels(seed, tmp_path, reproducible):
    with reproducible:
        compare_kernels(generate(seed), tmp_path, "host")


@pytest.mark.gpu
def test_gpu_kernels(seed, tmp_path, reproducible):
    with reproducible:
        compare_kernels(generate(seed, for_gpu=True), tmp_path, "cuda")
