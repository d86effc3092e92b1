"""Renders the page's template, with its style and scripts inline."""

import base64
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from basinscope import __version__
from basinscope.report.formatting import format_count


def render_page(**variables: Any) -> str:
    from plotly.offline import get_plotlyjs

    paths = files("basinscope.report").joinpath("assets").iterdir()
    assets = {path.name: path.read_text("utf-8") for path in paths if path.name.endswith((".html", ".css", ".js"))}
    # An import map of data URLs lets the ES modules import each other from within one file.
    imports = {
        f"#{name.removesuffix('.js')}": f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
        for name, source in sorted(assets.items())
        if name.endswith(".js")
    }
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters["format_count"] = format_count
    return environment.from_string(assets["page.html"]).render(
        version=__version__, style=assets["page.css"], plotly=get_plotlyjs(), imports=imports, **variables
    )
