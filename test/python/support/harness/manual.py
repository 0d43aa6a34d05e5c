"""Reads the manual's pages, and runs their examples as docs/development.md describes."""

import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from harness.programs import PREFIX, ROOT, TIMEOUT_SECONDS, run

_BLOCK = re.compile(
    r"(?:^ *<!-- example: (?P<note>[^\n]*) -->\n+)?^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
_ILLUSTRATIONS = ("text", "mermaid", "json")


@dataclass
class Example:
    page: Path
    line: int
    language: str
    note: str
    text: str

    @property
    def needs_gpu(self):
        return self.note == "needs a GPU"


def examples_of(page):
    source = page.read_text()
    return [
        Example(
            page,
            source.count("\n", 0, block.start("text")) + 1,
            block["language"],
            block["note"] or "",
            textwrap.dedent(block["text"]),
        )
        for block in _BLOCK.finditer(source)
    ]


def links_of(page):
    """The file and the anchor of each link into the project."""
    prose = _BLOCK.sub("", page.read_text())
    return re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]*))?\)", prose)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _assert_shows(shown, text, normalize):
    """`text` has the lines of `shown` in a row, where a line of three dots stands for any."""
    lines = [normalize(line) for line in shown.splitlines() if line.strip()]
    pattern = "".join("(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in lines)
    found = "".join(normalize(line) + "\n" for line in text.splitlines() if line.strip())
    if not re.search(f"^{pattern}", found, re.MULTILINE):
        raise AssertionError(f"{shown}\nis not in\n{text[:4000]}")


def _without_figures(line):
    return " ".join(re.sub(r"\b\d[\d.]*(e[-+]\d+)?\b", "N", line).split())


class Reader:
    """Follows one page in the present folder, which it makes look like a built checkout."""

    def __init__(self):
        self.names = {"__name__": "__main__"}
        Path("build").symlink_to(PREFIX)
        for name in ("bench", "docs", "examples", "test"):
            Path(name).symlink_to(ROOT / name)

    def follow(self, example):
        if excerpt := re.fullmatch(r"excerpt of (\S+)", example.note):
            _assert_shows(example.text, (ROOT / excerpt[1]).read_text(), str.strip)
        elif saved := re.fullmatch(r"saved as (\S+)", example.note):
            Path(saved[1]).write_text(example.text)
        elif example.note and not example.needs_gpu:
            assert re.fullmatch(r"not run, since .+", example.note), "the note is of no known form"
        elif example.language not in _ILLUSTRATIONS:
            runner = getattr(self, f"_run_{example.language}", None)
            assert runner, f"a block in '{example.language}' needs a note, or to be marked as text"
            runner(example)

    def _shell(self, commands):
        path = [str(PREFIX / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        result = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", commands],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PATH": os.pathsep.join(path)},
            timeout=TIMEOUT_SECONDS,
        )
        assert result.returncode == 0, commands + result.stdout
        return result.stdout

    def _run_sh(self, example):
        self._shell(example.text)

    def _run_console(self, example):
        command, shown = example.text.split("\n", 1)
        _assert_shows(shown, self._shell(command.removeprefix("$ ")), _without_figures)

    def _run_python(self, example):
        # Tracebacks and remarks then name the page's own lines.
        source = "\n" * (example.line - 1) + example.text
        exec(compile(source, str(example.page), "exec"), self.names)

    def _run_mlir(self, example):
        run("te-opt", stdin=example.text)

    def _run_c(self, example):
        Path("example.c").write_text(example.text)
        cc = f"cc -std=c11 -Wall -Werror -I'{ROOT}/include' -I'{ROOT}/runtime/include' example.c"
        if "int main(" in example.text:
            libraries = "-Lbuild/lib -Wl,-rpath,build/lib -lte_compiler -lte_runtime"
            self._shell(f"{cc} {libraries} -o example && ./example")
        else:
            self._shell(f"{cc} -c")
