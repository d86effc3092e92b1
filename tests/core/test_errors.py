"""An error names the keyword to a Python caller, and the flag to a CLI user."""

import pickle

import pytest

import basinscope
from basinscope import InputError


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--max-points must be at least 100, not -5.", "`max_points` must be at least 100, not -5."),
        ("Give --prompt TEXT or --prompts FILE.", "Give `prompts` or `prompt_file`."),
        ("Import again with --prompts.", "Import again with `prompts`."),
        ("The store's --layer is not the model's (--pair).", "The store's `layer` is not the model's (`pairs`)."),
        (
            "No prompt has the text 'ls --all', so change --where.",
            "No prompt has the text 'ls --all', so change `where`.",
        ),
        (f"Prompt {"it's --all"!r} is too long.", None),
        (f"Prompt {'''a' "b" --all'''!r} is too long.", None),
        ("Run `dask worker --memory-limit 4GB`.", None),
        ("Cannot read hub/models--gpt2, --old/a or --old.csv.", None),
    ],
)
def test_flags_become_keywords_except_in_quotes_and_paths(message, expected):
    error = pickle.loads(pickle.dumps(InputError(message)))
    assert str(error) == (expected or message) and error.args == (message,)


def test_each_interface_shows_its_own_spelling(cli, clusters):
    arguments = ["analyze", "basins", clusters.as_posix(), "--max-points", "5"]
    assert "--max-points must be at least 100" in cli(*arguments).get_error_line()
    with pytest.raises(InputError, match=r"^`max_points` must be at least 100"):
        basinscope.analyze_basins(clusters, max_points=5)
    with pytest.raises(InputError, match=r"^--max-points must be at least 100"):
        basinscope.run_batch([" ".join(arguments)])
