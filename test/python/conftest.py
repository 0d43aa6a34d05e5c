"""Fixtures and options that all the Python tests share."""

import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("harness")

from harness import PREFIX, ROOT, Backend  # noqa: E402
from harness.backends import why_no_gpu  # noqa: E402
from harness.golden import parametrize_with_cases  # noqa: E402
from harness.programs import SUPPORT  # noqa: E402

# pytest puts this folder on the path, where jax/ would pass for a JAX that is not installed.
sys.path.remove(str(Path(__file__).parent))

# The package that was built with the programs, also for the processes that tests start.
sys.path.insert(0, str(PREFIX / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [sys.path[0], str(SUPPORT), os.getenv("PYTHONPATH")])
)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption(
        "--golden", type=Path, default=ROOT / "test" / "golden", help="folder of recorded outputs"
    )
    parser.addoption("--seeds", metavar="FIRST[:END]", help="of the random programs to test")
    parser.addoption(
        "--every-target", action="store_true", help="look for spills in each block on each target"
    )
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, and do not skip, without a CUDA device"
    )


def pytest_configure(config):
    if config.getoption("--require-gpu") and why_no_gpu():
        raise pytest.UsageError(why_no_gpu())


def pytest_report_header():
    return f"programs: {PREFIX / 'bin'}"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("golden"):
        parametrize_with_cases(metafunc)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(autouse=True)
def _private_kernel_cache(monkeypatch):
    """Keeps compiled kernels out of the user's cache, without moving downloaded models."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(PREFIX / "test" / "cache"))


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(params=["cpu", pytest.param("host", marks=pytest.mark.slow), CUDA])
def backend(request, tmp_path):
    """Simulated kernels take seconds to compile, so `make check` goes by the interpreter."""
    return Backend(request.param, tmp_path)


@pytest.fixture(params=["host", CUDA])
def kernel_backend(request, tmp_path):
    """The back ends that run generated kernels."""
    return Backend(request.param, tmp_path)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """For the Python package."""
    return request.param


@pytest.fixture
def cpu(tmp_path):
    return Backend("cpu", tmp_path)
