"""Configures lit. The programs under test come from TE_PREFIX, or else from build/."""

import os
import shutil
from pathlib import Path

import lit.formats

here = Path(__file__).resolve().parent
root = here.parent.parent
prefix = Path(os.environ.get("TE_PREFIX", root / "build")).resolve()

config.name = "te-mlir"
config.test_format = lit.formats.ShTest(execute_external=False)
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = str(prefix / "test" / "lit")

# FileCheck, not, count and split-file.
llvm_config = shutil.which("llvm-config-22")
llvm_tools = Path(llvm_config).resolve().parent if llvm_config else Path("/usr/lib/llvm-22/bin")
config.environment["PATH"] = os.pathsep.join(
    [str(prefix / "bin"), str(llvm_tools), os.environ["PATH"]]
)
config.environment["XDG_CACHE_HOME"] = str(prefix / "test" / "cache")

config.substitutions += [
    ("%{models}", str(root / "test" / "models")),
    ("%{programs}", str(root / "test" / "programs")),
    ("%{examples}", str(root / "examples")),
]
