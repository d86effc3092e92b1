"""Registers a typed function that returns a `Result` as a command."""

from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from typer import Typer

from basinscope.commands.groups import root_group
from basinscope.commands.invocation import Invocation
from basinscope.commands.options import ClusterOptions, Default, FigureOptions, OutputOptions, StoreOptions
from basinscope.commands.terminal import emit_result

if TYPE_CHECKING:
    from basinscope import Result

parse_only: ContextVar[bool] = ContextVar("parse_only", default=False)
"""While it is true, a command returns its `Invocation` without running it."""


def register_command[F: Callable[..., Result]](
    group: Typer,
    *,
    example: str,
    name: str | None = None,
    cluster: bool = False,
    figure: bool = True,
    table: bool = True,
    hidden: Sequence[str] = (),
    print_result: Callable[..., None] | None = None,
    check_result: Callable[[Result], None] | None = None,
) -> Callable[[F], F]:
    """Add the decorated function to `group`, with an option for each parameter and each key of its `**options`.

    Every command also gets `OutputOptions`. A parameter `store: Store` receives the opened store, and adds
    `StoreOptions` and, if `figure`, `FigureOptions`. `cluster` adds `ClusterOptions`. A parameter `progress` is not an
    option: it is true unless the output is suppressed. `table` and `hidden` go to `emit_result`, which `print_result`
    replaces. `check_result` runs after the output is printed, and may raise.
    """

    def register(function: F) -> F:
        command_name = name or function.__name__
        full_name = command_name if group is root_group else f"{group.info.name} {command_name}"
        parameters = {parameter.name: parameter for parameter in _list_parameters(function)}
        parameter_names = list(parameters)
        parameters.pop("progress", None)
        added_options: list[type] = [ClusterOptions] if cluster else []
        if "store" in parameters and get_origin(parameters["store"].annotation) is not Annotated:
            parameters["store"] = _convert_options(StoreOptions)[0]
            added_options += [StoreOptions, FigureOptions] if figure else [StoreOptions]
        for options_type in *added_options, OutputOptions:
            parameters |= {
                added.name: added for added in _convert_options(options_type) if added.name not in parameters
            }
        printer = print_result or partial(emit_result, table=table, hidden=hidden)

        def invoke(**options: Any) -> Invocation:
            invocation = Invocation(full_name, function, parameter_names, options, printer, check_result)
            if not parse_only.get():
                invocation.run()
            return invocation

        vars(invoke)["__signature__"] = Signature(list(parameters.values()))
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters.values()}
        epilog = f"Example: basinscope {example}"
        group.command(command_name, help=function.__doc__, epilog=epilog)(invoke)
        return function

    return register


def _list_parameters(function: Callable[..., object]) -> Iterator[Parameter]:
    """Yield keyword-only parameters, with `**options: Unpack[...]` expanded."""
    for parameter in signature(function, annotation_format=Format.FORWARDREF).parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD:
            yield from _convert_options(*get_args(parameter.annotation))
        else:
            yield parameter.replace(kind=Parameter.KEYWORD_ONLY)


@cache
def _convert_options(options_type: type) -> list[Parameter]:
    """Convert the keys of a `TypedDict` to parameters. The default is the key's `Default`, or else False or None."""
    parameters = []
    for name, annotation in options_type.__annotations__.items():
        value_type, *metadata = get_args(annotation) or [annotation]
        defaults = [item.value for item in metadata if isinstance(item, Default)]
        default = defaults[0] if defaults else False if value_type is bool else None
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    return parameters
