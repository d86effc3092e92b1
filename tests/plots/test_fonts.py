import warnings
from io import BytesIO

import numpy as np
import pandas as pd
import pytest

import basinscope
from basinscope.plots import fonts


def plot_groups(directory, names):
    table = pd.DataFrame({"text": "prompt", "group": names * 5})
    basinscope.import_vectors(np.random.default_rng(0).random((len(table), 4)), directory / "s", prompts=table)
    return basinscope.analyze_centroids(directory / "s", by="group").plot()


@pytest.mark.slow
def test_japanese_group_names_have_glyphs(tmp_path):
    if not any("CJK" in path for path in fonts._list_system_fonts()):
        pytest.skip("needs a Noto CJK font; `source .ci/browsers` installs it")
    figure = plot_groups(tmp_path, ["料理", "ほうりつ"])
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it draws as a box
        for file_format in "png", "pdf":
            figure.savefig(BytesIO(), format=file_format)
    assert not figure.get_supxlabel()


def test_figure_says_that_no_font_has_a_character(tmp_path, monkeypatch):
    monkeypatch.setattr(fonts, "_find_family", lambda character: None)
    assert "Install a Noto font" in plot_groups(tmp_path, ["料理", "law"]).get_supxlabel()
