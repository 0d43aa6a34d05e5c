"""A CMake project outside the tree compiles and runs a program through the installed C APIs."""

import os
import re
import shutil
import subprocess

import pytest

from harness import EXAMPLES, PREFIX, ROOT

# A released symbol stays for good.
SYMBOLS = {
    "libte_compiler.so": """
        te_compile te_compilation_artifact te_compilation_artifact_size te_compilation_destroy
        te_compilation_error te_compilation_report""",
    "libte_runtime.so": """
        te_artifact_describe te_artifact_destroy te_artifact_dimension te_artifact_entry
        te_artifact_find_entry te_artifact_find_tensor te_artifact_group te_artifact_open_bytes
        te_artifact_open_file te_artifact_saved_bytes te_artifact_tensor te_artifact_tensor_bytes
        te_communicator_check te_communicator_create te_communicator_destroy
        te_communicator_make_loss_fatal te_communicator_unique_id te_communicator_wrap
        te_program_connect te_program_destroy te_program_fallbacks te_program_load
        te_program_prepare te_program_run
        te_runtime_version te_status_code te_status_destroy te_status_message""",
}


def list_symbols(library):
    return set(execute("nm", "--dynamic", "--defined-only", "--just-symbols", library).split())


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


def test_compiles_a_whole_model(consumer):
    compiled, outcome = execute(consumer.with_name("train"), CUDA_VISIBLE_DEVICES="").splitlines()
    assert set(compiled.split()[3:]) == {
        "forward",
        "backward",
        "update_scales",
        "optimizer_step",
        "quantize_weights",
    }
    assert outcome.startswith("not run: ")


@pytest.mark.gpu
def test_trains_a_whole_model_on_the_gpu(consumer):
    assert "the loss went from 5." in execute(consumer.with_name("train"))


@pytest.mark.parametrize("name", SYMBOLS)
def test_library_exports_its_c_api_alone_and_links_neither_llvm_nor_cuda(package, name):
    library = package / "lib" / name
    assert list_symbols(library) == set(SYMBOLS[name].split())

    needed = [line for line in execute("readelf", "-d", library).splitlines() if "NEEDED" in line]
    assert needed
    assert [
        line for line in needed if any(part in line for part in ("LLVM", "[libcu", "[libnv"))
    ] == []


def test_python_module_exports_its_entry_point_alone():
    (module,) = (PREFIX / "python" / "te_mlir").glob("_native*.so")
    assert list_symbols(module) == {"PyInit__native"}


def test_installed_files_seek_libraries_only_beside_themselves(package):
    files = [*package.glob("bin/te-*"), *package.rglob("*.so")]
    paths = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", execute("readelf", "-d", *files))
    assert paths
    assert [each for path in paths for each in path.split(":") if each[:7] != "$ORIGIN"] == []


@pytest.mark.skipif(not (PREFIX / "CMakeCache.txt").exists(), reason="a bundle cannot be built")
def test_a_wheel_does_not_remember_where_its_build_found_cuda(tmp_path):
    """Builds only the code that opens libraries, configured as scikit-build-core does it."""
    cache = (PREFIX / "CMakeCache.txt").read_text()
    found = re.findall(r"^(?:TE_FOLDER_OF_\w+|CMAKE_C(?:XX)?_COMPILER):.*", cache, re.MULTILINE)
    settings = [*found, "SKBUILD=2", "TE_BUILD_TESTS=OFF", "TE_BUILD_PYTHON=OFF"]
    execute("cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, *(f"-D{each}" for each in settings))
    execute("cmake", "--build", tmp_path, "--target", "TeCudaDriver")
    strings = execute("strings", tmp_path / "runtime" / "libTeCudaDriver.a").splitlines()
    (folders,) = (each for each in strings if "/usr/local/cuda/lib64" in each)
    assert folders == "/usr/local/cuda/lib64:"


def test_installed_program_finds_its_library(package):
    assert "--device" in execute(package / "bin" / "te-run", "--help")
