"""The functions of the script that generates the CLI and API references."""

import runpy
from pathlib import Path
from types import SimpleNamespace

reference = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "docs/write_reference.py"))
