"""The three ways to run a program, behind one call."""

import ctypes
import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.programs import run
from harness.tensors import load, save


@functools.cache
def why_no_gpu():
    """None if a CUDA device can be used."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no CUDA driver on this machine"
    status = driver.cuInit(0)
    return f"no usable CUDA device (cuInit returned {status})" if status else None


def source_file(source, folder):
    """A file for `source`, which is a path, MLIR text, or a model's configuration as a dict."""
    if isinstance(source, Path):
        return source
    is_config = isinstance(source, dict)
    path = folder / ("config.json" if is_config else "program.mlir")
    path.write_text(json.dumps(source) if is_config else source)
    return path


def compile_program(source, folder, *flags):
    """Runs te-compile, and returns the artifact's path and the report."""
    artifact, report = folder / "program.tem", folder / "report.json"
    run("te-compile", source_file(source, folder), "-o", artifact, "--report", report, *flags)
    return artifact, json.loads(report.read_text())


@dataclass(frozen=True)
class Backend:
    """`cpu` is the interpreter, `host` the generated kernels on the CPU, `cuda` the GPU."""

    name: str
    folder: Path

    @property
    def command(self):
        return ("te-host-run" if self.name == "host" else "te-run", "--device", self.name)

    def run(self, source, inputs=None, *flags):
        """Returns what the program wrote, by name. Without `inputs` they are drawn at random."""
        folder = Path(tempfile.mkdtemp(prefix=f"{self.name}-", dir=self.folder))
        outputs = folder / "outputs.safetensors"
        if inputs is not None:
            flags += ("--inputs", save(folder / "inputs.safetensors", inputs))
        run(*self.command, source_file(source, folder), "--outputs", outputs, *flags)
        return load(outputs)

    def check(self, source, *flags):
        """Compares with the interpreter, and returns the table of errors."""
        return run(*self.command, source_file(source, self.folder), "--check", *flags).stdout
