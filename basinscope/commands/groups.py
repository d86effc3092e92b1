"""The command groups, on which the other modules register their commands."""

import sys
from functools import cache
from typing import Annotated, Any

from typer import Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from basinscope import __version__

# The headings in each group's `--help`, and their commands in order. The guides' commands come first.
_HELP_SECTIONS = {
    "basinscope": {
        "Main commands": "demo capture analyze report inject direction pack verify",
        "Stores": "info results annotate merge import",
        "SAEs and scripts": "sae batch",
        "The studies' experiments": "study",
    },
    "analyze": {
        "Main commands": "clusters nearest probe score direction diff basins",
        "Maps, layers and directions": "project layers centroids compare cosines",
        "The studies' experiments": "detours voids local trajectories",
    },
    "inject": {
        "Main commands": "sweep controls generate patch lens interpolate",
        "The studies' experiments on steering": (
            "threshold distance swap damp heads components cross dominance temperature"
        ),
        "The studies' experiments on basins and SAE features": "boundary plane drift ablate walls alignment",
    },
}


class _SectionedGroup(TyperGroup):
    """Lists each command's whole first sentence under `_HELP_SECTIONS`. typer's headings need rich, a slow import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        summaries = {name: command.get_short_help_str(sys.maxsize) for name, command in self.commands.items()}
        for heading, names in _HELP_SECTIONS[self.name or ""].items():
            with formatter.section(heading):
                formatter.write_dl([(name, summaries[name]) for name in names.split()])


root_group = Typer(
    name="basinscope", cls=_SectionedGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@root_group.callback(invoke_without_command=True)
def _print_version(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Capture a language model's activations once; then cluster, probe, steer and share them.

    Start with demo, or with capture, analyze clusters and report.
    """
    if version:
        print(__version__)


@cache
def get_root_command() -> Any:
    """The parser of all commands. typer would build it again for each call, from every command's signature."""
    return get_command(root_group)


def _add_group(name: str, description: str, group_class: type[TyperGroup] = TyperGroup) -> Typer:
    root_group.add_typer(group := Typer(name=name, help=description, cls=group_class, no_args_is_help=True))
    return group


analyze_group = _add_group(
    "analyze", "Cluster, probe, score or compare stores. Does not require torch.", _SectionedGroup
)
direction_group = _add_group("direction", "Export or import a direction as .npy, safetensors or GGUF.")
sae_group = _add_group("sae", "Train an SAE, store its codes, and describe its features.")
inject_group = _add_group("inject", "Steer or patch the model with a store's vectors.", _SectionedGroup)
study_group = _add_group("study", "Replicate a published study on your model, claim by claim.")
