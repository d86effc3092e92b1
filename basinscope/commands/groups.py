"""The command groups, on which the other modules register their commands."""

from collections import defaultdict
from functools import cache
from typing import Annotated, Any

from typer import Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from basinscope import __version__

# The sections of `inject --help`.
INTERPOLATION = "Interpolate between stored activations"
FEATURES = "Edit SAE features"
STEERING = "Steer along a direction"
INSPECTION = "Read and patch activations"


class _SectionedGroup(TyperGroup):
    """Lists commands under their `rich_help_panel`, as typer does only with rich, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        help_width = formatter.width - 6 - max(map(len, self.commands))
        for name, command in self.commands.items():
            sections[vars(command)["rich_help_panel"]].append((name, command.get_short_help_str(help_width)))
        for title, rows in sections.items():
            with formatter.section(title or "Other commands"):
                formatter.write_dl(rows)


root_group = Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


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


analyze_group = _add_group("analyze", "Analyze a store. Does not require torch.")
direction_group = _add_group("direction", "Export or import a direction as .npy, safetensors or GGUF.")
sae_group = _add_group("sae", "Train a sparse autoencoder, store its codes, and describe its features.")
inject_group = _add_group("inject", "Run the model with interventions derived from a store.", _SectionedGroup)
study_group = _add_group("study", "Replicate a published study on your model, and test each of its claims.")
