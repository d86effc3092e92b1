"""Finds installed fonts for the characters that a figure's font lacks, such as those of Japanese."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def apply_fallback_fonts(figure: Figure) -> None:
    """Add fallback families to each text that needs them. If no font has a character, the figure says so."""
    is_complete = True
    for text in figure.findobj(Text):
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        missing = {char for char in text.get_text() if char.isprintable() and not font.get_char_index(ord(char))}
        families = [_find_family(char) for char in sorted(missing)]
        if missing:
            text.set_fontfamily([*text.get_fontfamily(), *dict.fromkeys(filter(None, families))])
        is_complete = is_complete and None not in families
    if not is_complete:
        figure.supxlabel("No installed font has some of these characters. Install a Noto font for them.", fontsize=8)


@cache
def _find_family(character: str) -> str | None:
    for path in _list_system_fonts():
        with suppress(OSError, RuntimeError):  # matplotlib cannot load it, as for a bitmap font
            if font_manager.get_font(path).get_char_index(ord(character)):
                return _register_font(path)
    return None


@cache
def _list_system_fonts() -> list[str]:
    """Regular sans-serif faces come first. A Last Resort font has only placeholders."""
    names = {path: Path(path).name.lower() for path in font_manager.findSystemFonts()}
    paths = (path for path, name in names.items() if "lastresort" not in name)
    return sorted(paths, key=lambda path: ("sans" not in names[path], "regular" not in names[path], path))


@cache
def _register_font(path: str) -> str:
    """Return the family's name. Matplotlib's own list of fonts is cached, so it can predate the font."""
    font_manager.fontManager.addfont(path)
    return font_manager.get_font(path).family_name
