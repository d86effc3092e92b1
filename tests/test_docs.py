"""The manual's examples run, its generated pages are up to date, and its links resolve."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import basinscope
from basinscope.commands.groups import root_group
from tests.support.guides import ROOT, copy_example_files, read_commands
from tests.support.manual_model import save_manual_model
from tests.support.reference_pages import reference

FIXTURE = ROOT / "tests" / "fixtures" / "format-1.zip"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK_COUNTS = {"openai-community/gpt2": 12, "HuggingFaceTB/SmolLM2-135M-Instruct": 30}


def read_first_code_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)[1]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def manual_models(tmp_path_factory):
    texts = [path.read_text("utf-8") for path in sorted(ROOT.glob("basinscope/studies/data/*.csv"))]
    texts += [argument for page in PAGES for command in read_commands(page) for argument in command]
    return {name: save_manual_model(tmp_path_factory.mktemp("model"), texts, n) for name, n in BLOCK_COUNTS.items()}


@pytest.mark.parametrize(
    "pages",
    [
        ["README.md"],
        ["docs/guides/share.md"],
        ["docs/capture.md", "docs/clusters.md", "docs/report.md"],
        ["docs/saes.md"],
        ["docs/steering.md"],
        ["docs/patching.md"],
        ["docs/boundaries.md"],
    ],
    ids=lambda pages: Path(pages[0]).stem,
)
@pytest.mark.slow
def test_shell_examples_run(cli, manual_models, pages):
    copy_example_files()
    prompts = pd.read_csv("examples/prompts.csv").groupby("group").head(7)
    prompts.to_csv("examples/prompts.csv", index=False)
    np.save("states.npy", np.random.default_rng(0).normal(size=(len(prompts), 8)))
    for page in pages:
        commands = read_commands(ROOT / page)
        assert commands, page
        for command in commands:
            command_result = cli(*(manual_models.get(argument, argument) for argument in command))
            assert command_result.code == 0 and command_result.out, (command, command_result.err)


@pytest.mark.slow
def test_python_example_runs():
    exec(read_first_code_block("python.md", "python"), names := {})
    assert names["basins"].rows["basin"].tolist() == [0] * 8 + [1] * 8
    assert names["flips"].rows["flipped"].any()


@pytest.mark.parametrize(
    ("page", "build_page"), [("cli.md", reference.build_cli_page), ("api.md", reference.build_api_page)]
)
def test_generated_page_is_up_to_date(page, build_page):
    assert build_page() == (ROOT / "docs" / page).read_text("utf-8"), "run python docs/write_reference.py"


def test_format_page_example_reads_a_store_without_basinscope():
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall("run.zarr")
    basinscope.pack("run.zarr", "run.h5")
    exec(read_first_code_block("format.md", "python"), names := {})
    store = basinscope.open("run.zarr")
    for vectors in names["vectors"], names["h5_vectors"], names["layers"]["blocks.1.hook_resid_post"]:
        assert np.array_equal(vectors, store.vectors(1))
    assert names["texts"].tolist() == names["h5_texts"].tolist() == store.prompts["text"].tolist()
    assert any(np.array_equal(names["codes"].toarray(), store.codes(1, tokens).toarray()) for tokens in ("last", "all"))


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()}) |" not in readme] == []


def test_manual_has_at_most_24_000_words():
    pages = [page for page in PAGES if page.name not in {"cli.md", "api.md"}]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 24_000


def test_no_figure_is_marked_as_from_an_older_release():
    pages = [*PAGES, ROOT / "benchmarks" / "README.md"]
    assert [page.name for page in pages if re.search("[†‡]", page.read_text("utf-8"))] == []


def test_links_resolve():
    for page in *PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md":
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8"))
        ):
            target_page = page.parent / (target or page.name)
            assert target_page.is_file(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target_page.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
                assert anchor in anchors, (page, anchor)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_quoted_commands_have_their_options(page):
    """Covers inline code, and the examples that need a GPU or a network."""
    inline_commands = [span.split() for span in re.findall(r"(?<!`)`([a-z][^`]*)`", page.read_text("utf-8"))]
    root_command = get_command(root_group)
    for arguments in read_commands(page) + inline_commands:
        command = root_command
        while arguments and arguments[0] in getattr(command, "commands", ()):
            command, arguments = command.commands[arguments[0]], arguments[1:]
        if not hasattr(command, "commands"):
            options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
            assert {argument for argument in arguments if argument.startswith("--")} <= options, command.name
