"""Running the CLI in a subprocess."""

import subprocess
import sys


def run_without_modules(modules, *arguments):
    code = f"""
import sys
class ImportBlocker:
    def find_spec(name, *_):
        if name in {modules!r}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker)
import basinscope.__main__
"""
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
