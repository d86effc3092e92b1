"""Reads and runs the commands in the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def read_commands(page):
    """The arguments of each `basinscope` command in the page's shell blocks."""
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)).replace("\\\n", "")
    return [shlex.split(line, comments=True)[1:] for line in script.splitlines() if line.startswith("basinscope ")]


def copy_example_files():
    """Run the code in install.md that copies the example files to the working directory."""
    exec(re.search(r'^python -c "(.*)"$', (DOCS / "install.md").read_text("utf-8"), re.MULTILINE)[1])


def read_guide(name):
    """The guide's text on one line, so that a quoted phrase matches across line breaks."""
    return " ".join((DOCS / "guides" / f"{name}.md").read_text("utf-8").split())


def run_guide(cli, name):
    """Run the guide's commands in the working directory, and return the `--json` output of each."""
    outputs = []
    for command in read_commands(DOCS / "guides" / f"{name}.md"):
        command_result = cli(*command, "--json")
        assert command_result.code == 0, (command, command_result.err)
        outputs.append(command_result.json)
    return outputs
