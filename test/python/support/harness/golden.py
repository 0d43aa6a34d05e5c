"""Transformer Engine's recorded outputs as test cases; test/golden/README.md has the files."""

import functools
import re

import pytest

from harness.comparisons import assert_close, relative_error
from harness.tensors import load

FILES = ("current", "delayed", "blockwise", "mxfp8", "nvfp4", "gelu_mlp", "llama_block")


@functools.cache
def _read(path):
    return load(path)


def select(tensors, prefix):
    """The tensors under `prefix`, without it."""
    start = f"{prefix}."
    return {key.removeprefix(start): each for key, each in tensors.items() if key.startswith(start)}


def _list_cases(file, tensors):
    if file == "current":
        return sorted(key.removesuffix(".data") for key in tensors if key.endswith(".data"))
    return sorted({key.partition(".")[0] for key in tensors} - {"inputs"})


def parametrize_with_cases(metafunc):
    """Gives a test a `case` for each one in the files that its `golden` marker names."""
    folder = metafunc.config.getoption("--golden")
    paths = {file: folder / f"{file}.safetensors" for file in FILES}
    if not any(path.is_file() for path in paths.values()):
        pytest.fail(f"{folder} has none of {', '.join(FILES)} (.safetensors)", pytrace=False)

    def skipped(name, reason):
        return pytest.param(None, None, None, id=name, marks=pytest.mark.skip(reason=reason))

    marker = metafunc.definition.get_closest_marker("golden")
    parameters = []
    for file in marker.args:
        if not paths[file].is_file():
            parameters.append(skipped(file, f"there is no {paths[file]}"))
            continue
        tensors = _read(paths[file])
        for case in _list_cases(file, tensors):
            if case not in marker.kwargs.get("without", ()):
                parameters.append(pytest.param(file, tensors, case, id=f"{file}-{case}"))
    metafunc.parametrize(("file", "golden", "case"), parameters)


def delayed_flags(case):
    """A case is named after the options in which it departs from the defaults."""
    flags = []
    for option in re.findall(r"most_recent|[^_]+", case):
        if option in ("max", "most_recent"):
            flags += ["--amax-algorithm", option]
        elif option in ("e4m3", "hybrid"):
            flags += ["--fp8-format", option]
        elif option.startswith("margin"):
            flags += ["--margin", option.removeprefix("margin")]
        else:
            pytest.fail(f"the case '{case}' names no known option of delayed scaling")
    return flags


def assert_layer_as_recorded(file, case, ours, recorded, exact):
    """Casts round differently after a few GEMMs, so each tensor must be as far from BF16's
    result, `exact`, as the recorded one is."""
    for name in recorded:
        if case == "bf16":
            assert_close(ours[name], recorded[name], 2e-2, name)
        else:
            theirs = relative_error(recorded[name], exact[name])
            assert_close(ours[name], exact[name], 1.25 * theirs + 1e-2, name)
            assert relative_error(ours[name], exact[name]) >= 0.5 * theirs - 1e-2, name
    if file == "gelu_mlp" and case != "bf16":
        assert_close(ours["y"], recorded["y"], 1e-2, "y")
