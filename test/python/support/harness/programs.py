"""Finds and runs the project's programs."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[4]
EXAMPLES = ROOT / "examples"
MODELS = ROOT / "test" / "models"
PROGRAMS = ROOT / "test" / "programs"
SUPPORT = ROOT / "test" / "python" / "support"

# The folder that holds bin/ and lib/: a build tree, or a bundle where there is none.
_BUILT = ROOT / "build" if (ROOT / "build").is_dir() else ROOT / "dist" / "bundle"
PREFIX = Path(os.environ.get("TE_PREFIX", _BUILT)).resolve()

TIMEOUT_SECONDS = 900


def program(name):
    path = PREFIX / "bin" / name
    assert path.is_file(), f"{path} does not exist; run `make build`, or set TE_PREFIX"
    return path


def _describe(result):
    command = shlex.join(result.args)
    return f"{command}\nexit status {result.returncode}\n{result.stdout}{result.stderr}"


def run(name, *args, check=True, env=None, stdin=None, cwd=None):
    """Runs a program, with `env` added to the environment, and returns the finished process."""
    result = subprocess.run(
        [str(program(name)), *map(str, args)],
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {key: str(value) for key, value in (env or {}).items()},
        cwd=cwd,
        timeout=TIMEOUT_SECONDS,
    )
    assert not check or result.returncode == 0, _describe(result)
    return result


def error_of(name, *args, **options):
    """Runs a program that must refuse its input without crashing, and returns its message."""
    result = run(name, *args, check=False, **options)
    assert result.returncode == 1, _describe(result)
    assert result.stderr, _describe(result)
    return result.stderr


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
