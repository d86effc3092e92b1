"""The public attributes of `Store`."""

import re
from pathlib import Path

import basinscope

DOCS = Path(__file__).parents[2] / "docs"


def test_store_exposes_exactly_its_documented_attributes(clusters):
    store = basinscope.open(clusters)
    table_rows = re.findall(
        r"^\| (`\..*?) \|", (DOCS / "python.md").read_text("utf-8").partition("## A result")[0], re.M
    )
    documented = set(re.findall(r"`\.(\w+)", " ".join(table_rows)))
    assert type(store) is basinscope.Store and len(store) == 90
    assert {name for name in dir(store) if not name.startswith("_")} == documented
    assert all(getattr(basinscope.Store, name).__doc__ for name in documented)
    assert not hasattr(store, "manifest")
