"""scripts/setup.sh on systems that lack something, with stand-ins for apt that install nothing."""

import shutil
import subprocess

import pytest

from harness import ROOT

SCRIPT = ROOT / "scripts" / "setup.sh"
pytestmark = pytest.mark.skipif(
    not (SCRIPT.exists() and shutil.which("dpkg")), reason="needs a checkout, and dpkg"
)

# The candidates of apt that matter.
JAMMY = {"cmake": "3.22.1-1ubuntu1", "flatbuffers-compiler": "1.12.1~git1", "python3": "3.10.6-1"}
NOBLE = {"cmake": "3.28.3-1build7", "flatbuffers-compiler": "2.0.8+dfsg1-6", "python3": "3.12.3-0"}
NO_LLVM = {"*-22*": "(none)"}
INSTALLING = 42


def set_up(folder, candidates, **programs):
    """Runs until the first installation, which ends it with the status INSTALLING."""
    cases = "".join(f"{name}) echo '  Candidate: {each}';; " for name, each in candidates.items())
    stand_ins = programs | {
        "apt-cache": f"case $2 in {cases} *) echo '  Candidate: 1:22.1-1';; esac",
        "apt-get": f'[ "$1" = update ] || exit {INSTALLING}',
        "dpkg-query": "exit 1",
        "sudo": '"$@"',
    }
    tools, scripts = folder / "bin", folder / "scripts"
    tools.mkdir()
    scripts.mkdir()
    for name in ("bash", "dirname", "dpkg", "env", "grep", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    for name, body in stand_ins.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    environment = {"PATH": str(tools), "HOME": str(folder)}
    command = [shutil.copy(SCRIPT, scripts), "build"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_ubuntu_22_04_is_told_all_that_it_lacks_at_once(tmp_path):
    result = set_up(tmp_path, JAMMY | NO_LLVM)
    assert result.returncode == 1, result.stderr
    assert "LLVM project's own apt repository: clang-22 " in result.stderr
    assert "conda-forge 'cmake>=3.25' 'flatbuffers>=2.0.8' python=3.12 " in result.stderr


def test_ubuntu_24_04_lacks_only_llvm(tmp_path):
    result = set_up(tmp_path, NOBLE | NO_LLVM)
    assert result.returncode == 1, result.stderr
    assert "llvm.sh 22" in result.stderr
    assert "conda" not in result.stderr


def test_another_missing_package_is_named(tmp_path):
    result = set_up(tmp_path, NOBLE | {"ccache": "(none)"})
    assert result.returncode == 1, result.stderr
    assert "universe): ccache\n" in result.stderr


def test_ubuntu_24_04_goes_on_once_it_has_llvm(tmp_path):
    assert set_up(tmp_path, NOBLE).returncode == INSTALLING


def test_ubuntu_22_04_goes_on_with_newer_tools_on_the_path(tmp_path):
    tools = {"cmake": "echo cmake version 4.1.0", "flatc": "echo flatc version 25.9.23"}
    assert set_up(tmp_path, JAMMY, **tools, conda="exit 1").returncode == INSTALLING
