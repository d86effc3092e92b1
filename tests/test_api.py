"""The public API documents itself, every method's declaration is complete, and the package has no import cycle."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from typing import Literal, get_args, get_origin

import grimp
import networkx as nx
import pytest

import basinscope
from basinscope.core.docstrings import parse_entries
from basinscope.core.methods import list_reported_methods
from tests.support.reference_pages import reference

FUNCTION_NAMES = [name for name in basinscope.__all__ if inspect.isfunction(getattr(basinscope, name))]
COMMANDS = reference.list_commands()
IRREGULAR_FUNCTION_NAMES = {
    "batch": "run_batch",
    "capture": "capture_prompts",
    "import": "import_vectors",
    "report": "write_report",
}
CLI_ONLY_OPTIONS = {"as_json", "csv", "plot", "allow_partial", "scheduler", "workers", "seed"}


def get_function_name(command_name):
    return IRREGULAR_FUNCTION_NAMES.get(command_name, command_name.replace(" ", "_"))


def list_literal_values(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for argument in get_args(annotation) for value in list_literal_values(argument)]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_signature_and_docstring_list_every_parameter(name):
    function = getattr(basinscope, name)
    signature, sections = inspect.signature(function), reference.parse_docstring(function)
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    assert list(parse_entries(sections["Parameters"])) == list(signature.parameters)
    assert parse_entries(sections.get("Returns") or sections["Yields"])
    if signature.return_annotation is basinscope.Result:
        assert re.search(r"`\w+`", sections["Returns"]), "Returns must name the result's columns or summary keys"


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_example_matches_signature(name):
    function = getattr(basinscope, name)
    examples = doctest.DocTestParser().get_examples(reference.parse_docstring(function)["Examples"])
    nodes = ast.walk(ast.parse("".join(example.source for example in examples)))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == f"basinscope.{name}"]
    assert calls
    for call in calls:
        inspect.signature(function).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize("command_name", sorted(COMMANDS.keys() - {"batch"}), ids=get_function_name)
def test_command_options_match_function_keywords(command_name):
    command = COMMANDS[command_name]
    assert f"Example: basinscope {command_name}" in command.epilog
    parameters = inspect.signature(getattr(basinscope, get_function_name(command_name))).parameters
    assert {option.name for option in command.params} - CLI_ONLY_OPTIONS <= parameters.keys()
    for option in (option for option in command.params if option.name in parameters):
        if option.default is not None and not option.required:
            assert parameters[option.name].default == option.default, option.name
        if choices := option.type_descriptor.choices:
            assert set(list_literal_values(parameters[option.name].annotation)) == set(choices), option.name


@pytest.mark.slow
def test_public_names_load_without_torch():
    code = "import sys; from basinscope import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert dir(basinscope) == basinscope.__all__ and "inject_sweep" in basinscope.__all__


def test_method_declarations_name_existing_plots_and_commands():
    methods = list_reported_methods()
    assert len(methods) >= 30
    for method in methods:
        assert method.description and method.report_order, method.name
        assert any(method.command.startswith(f"{name} ") for name in COMMANDS), method.name
        assert method.plot is None or callable(method.load_plot())


@pytest.mark.parametrize(("package", "ignores_annotations"), [("basinscope", True), ("basinscope.store", False)])
def test_modules_have_no_import_cycle(package, ignores_annotations):
    graph = grimp.build_graph("basinscope", exclude_type_checking_imports=ignores_annotations, cache_dir=None)
    imports = nx.DiGraph({module: graph.find_modules_directly_imported_by(module) for module in graph.modules})
    imports = imports.subgraph(module for module in graph.modules if module.startswith(package))
    assert [component for component in nx.strongly_connected_components(imports) if len(component) > 1] == []
