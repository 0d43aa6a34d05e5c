"""What is timed: a workload under a recipe, compiled and loaded in one way."""

import argparse
import json
import shlex
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import TE_COMPILE
from bench.workloads import WORKLOADS

STEP_ENTRIES = ("forward", "backward", "update_scales")

Json = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    name: str
    compile_flags: tuple[str, ...] = ()
    # Workloads, recipes or WORKLOAD/RECIPE pairs. Empty stands for all.
    only: tuple[str, ...] = ()

    def applies_to(self, workload: str, recipe: str) -> bool:
        return not self.only or not {workload, recipe, f"{workload}/{recipe}"}.isdisjoint(self.only)


def parse_list(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if not set(names) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(choices)}")
        return names

    return parse


def parse_variant(text: str) -> Variant:
    """Reads 'NAME [--only A,B] [flags of te-compile]'."""
    name, *words = shlex.split(text) or [""]
    if not name or name.startswith("-"):
        raise argparse.ArgumentTypeError(f"a variant starts with its name: '{text}'")
    parser = argparse.ArgumentParser(f"variant {name}", add_help=False, allow_abbrev=False)
    parser.add_argument("--only", type=lambda names: tuple(names.split(",")), default=())
    options, compile_flags = parser.parse_known_args(words)
    return Variant(name, tuple(compile_flags), options.only)


@dataclass(frozen=True)
class Case:
    workload: str
    recipe: str
    variant: Variant
    artifact: Path

    def __str__(self) -> str:
        return f"{self.workload} {self.recipe} {self.variant.name}"

    def compile(self) -> Json:
        """Writes the artifact. The result has the compiler's `report`, or its `error`."""
        report = self.artifact.with_suffix(".json")
        command = [
            TE_COMPILE,
            *WORKLOADS[self.workload].compile_arguments(),
            f"--recipe={self.recipe}",
            *self.variant.compile_flags,
            *("-o", str(self.artifact), "--report", str(report)),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            return {"error": f"te-compile: {result.stderr.strip() or result.returncode}"}
        return {"report": json.loads(report.read_text())}
