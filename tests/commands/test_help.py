"""The command lists and the option descriptions of `--help`."""

import re
from pathlib import Path

import pytest

from basinscope.commands.groups import get_root_command

ROOT_COMMAND = get_root_command()
GROUPS = {"": ROOT_COMMAND} | {
    name: group for name, group in ROOT_COMMAND.commands.items() if hasattr(group, "commands")
}
GUIDE_DIRECTORY = Path(__file__).parents[2] / "docs" / "guides"


@pytest.fixture
def read_sections(cli, monkeypatch):
    """Return a function from a group's name to the lines under each heading of its command list, at 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def read(group_name):
        sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", cli(*group_name.split(), "--help").out, re.MULTILINE)
        return {heading: lines.splitlines() for heading, lines in sections if heading != "Options"}

    return read


@pytest.mark.parametrize("group_name", GROUPS)
def test_every_command_is_listed_once_with_a_whole_sentence_on_one_line(read_sections, group_name):
    rows = [line.split(maxsplit=1) for lines in read_sections(group_name).values() for line in lines]
    assert sorted(row[0] for row in rows) == sorted(GROUPS[group_name].commands)
    for name, summary in rows:
        assert summary == re.match(r".*?\.(?=\s|$)", GROUPS[group_name].commands[name].help)[0]


@pytest.mark.parametrize("group_name", ["", "analyze", "inject"])
def test_commands_of_the_guides_come_first_and_experiments_last(read_sections, group_name):
    guides = "".join(path.read_text("utf-8") for path in GUIDE_DIRECTORY.glob("*.md"))
    expected = set(re.findall(rf"^{f'basinscope {group_name}'.strip()} (\w+)", guides, re.MULTILINE))
    sections = list(read_sections(group_name).items())
    assert expected and expected <= {line.split()[0] for line in sections[0][1]}
    assert sections[-1][0].startswith("The studies' experiments")


def test_each_draws_option_says_what_is_drawn():
    commands = [command for group in GROUPS.values() for command in group.commands.values()]
    descriptions = [option.help for command in commands for option in command.params if "--draws" in option.opts]
    assert len(descriptions) > 10
    assert [text for text in descriptions if not re.match(r"\w[\w ]* to draw\b", text)] == []
