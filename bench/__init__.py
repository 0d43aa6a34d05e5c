"""Times compiled training steps on a GPU, beside PyTorch and Transformer Engine."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_BUILT = ROOT / "build" if (ROOT / "build").is_dir() else ROOT / "dist" / "bundle"
PREFIX = Path(os.environ.get("TE_PREFIX", _BUILT)).resolve()
TE_COMPILE = str(PREFIX / "bin" / "te-compile")
if not Path(TE_COMPILE).is_file():
    sys.exit(f"bench: there is no {TE_COMPILE}; run `make build`, or set TE_PREFIX")

# The package that was built with the programs.
sys.path.insert(0, str(PREFIX / "python"))
