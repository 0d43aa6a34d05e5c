"""A CMake project outside the tree compiles and runs a program through the installed C APIs."""

import os
import shutil
import subprocess

import pytest

from harness import EXAMPLES, PREFIX


def execute(*command, status=0, **environment):
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """An installation that has been moved since it was made."""
    if (PREFIX / "lib" / "cmake" / "TeMlir").is_dir():
        return PREFIX
    folder = tmp_path_factory.mktemp("package")
    execute("cmake", "--install", PREFIX, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module")
def consumer(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("consumer")
    source = shutil.copytree(EXAMPLES / "cmake-consumer", folder / "source")
    execute("cmake", "-S", source, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={package}")
    execute("cmake", "--build", folder / "build")
    return folder / "build" / "consumer"


def test_compiles_and_stops_without_a_gpu(consumer):
    compiled, outcome = execute(consumer, CUDA_VISIBLE_DEVICES="").splitlines()
    assert compiled == "compiled for sm_90a: forward backward update_scales"
    assert outcome.startswith("not run: ")


def test_gets_the_compiler_s_message(consumer):
    assert "sm_1" in execute(consumer, "--target", "sm_1", status=1)


@pytest.mark.gpu
def test_steps_on_the_gpu(consumer):
    assert execute(consumer).endswith("ran one step on 50 tokens: 0 wrong values\n")


@pytest.mark.parametrize("name", ["libte_compiler.so", "libte_runtime.so"])
def test_library_exports_its_c_api_alone_and_links_neither_llvm_nor_cuda(package, name):
    library = package / "lib" / name
    symbols = execute("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    assert symbols
    assert [symbol for symbol in symbols if not symbol.startswith("te_")] == []

    needed = [line for line in execute("readelf", "-d", library).splitlines() if "NEEDED" in line]
    assert needed
    assert [
        line for line in needed if any(part in line for part in ("LLVM", "[libcu", "[libnv"))
    ] == []


def test_installed_program_finds_its_library(package):
    assert "--device" in execute(package / "bin" / "te-run", "--help")
