"""Render the report's matplotlib plots as PDF, PNG and SVG files, in memory."""

import atexit
import io
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib import font_manager, rc_context

from lm_eval_uspace.report.content.document import Plot
from lm_eval_uspace.report.content.drawing import DARK_MODE_COLOURS, FONTS, MATPLOTLIB_STYLE
from lm_eval_uspace.utils.temporary import writing_temporary_files

PlotFiles = dict[Plot, dict[str, bytes]]
"""Maps each plot to the contents of its files, by extension, as `render_plot` returns them."""

# The characters that `add_small_font` keeps: Latin-1, and the other symbols that our plots use.
_CODE_POINTS = [
    *range(0x20, 0x100),
    ord("\N{MINUS SIGN}"),
    ord("\N{DAGGER}"),
    ord("\N{DOUBLE DAGGER}"),
]
# Font tables for advanced layout, mathematics and timestamps, which the plots do not need.
_UNUSED_FONT_TABLES = ["GSUB", "GPOS", "GDEF", "MATH", "FFTM"]
# The ids of the records in an OpenType font's table of names.
_COPYRIGHT_ID = 0
_FAMILY_ID = 1
_STYLE_ID = 2
_FULL_NAME_ID = 4
_POSTSCRIPT_NAME_ID = 6


@cache  # Only the first call in a process does the work.
def add_small_font() -> None:
    """Make a copy of DejaVu Sans with only `_CODE_POINTS`, and register it with Matplotlib.

    The only purpose is speed. Matplotlib embeds in each PDF just the glyphs that the PDF uses.
    Extracting them from the full font, which has thousands, takes as long as drawing the plot.
    For a character that the copy lacks, Matplotlib falls back to the next font in `FONTS`.
    """
    # `FONTS` lists the plots' fonts in order of preference.
    small_name = FONTS[0]  # "UspaceSans", the copy that is made here.
    original_name = FONTS[1]  # "DejaVu Sans".
    # The copy keeps the original's date, so that it has the same bytes every time.
    font = TTFont(font_manager.findfont(original_name), recalcTimestamp=False)
    # Drop all layout features, such as ligatures, but keep the basic kerning table.
    subsetter = subset.Subsetter(subset.Options(layout_features=[], legacy_kern=True))
    subsetter.options.drop_tables += _UNUSED_FONT_TABLES
    subsetter.populate(unicodes=_CODE_POINTS)
    subsetter.subset(font)

    # Rename the copy, so that Matplotlib can tell it from DejaVu Sans. Keep the copyright notice.
    name_table = font["name"]
    name_table.names = [record for record in name_table.names if record.nameID == _COPYRIGHT_ID]
    new_names = {
        _FAMILY_ID: small_name,
        _STYLE_ID: "Regular",
        _FULL_NAME_ID: small_name,
        _POSTSCRIPT_NAME_ID: small_name,
    }
    for name_id, name in new_names.items():
        # The usual values: platform 3 is Windows, encoding 1 is Unicode, and 0x409 is US English.
        name_table.setName(name, name_id, platformID=3, platEncID=1, langID=0x409)

    with writing_temporary_files():  # This turns an `OSError` into a message for the user.
        folder = tempfile.mkdtemp(prefix="uspace-font-")
        # Matplotlib reads the file whenever it needs the font, so it is only deleted at exit.
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        path = Path(folder, "small.ttf")
        font.save(path)
    font_manager.fontManager.addfont(path)


@rc_context(MATPLOTLIB_STYLE)
def render_plot(plot: Plot) -> dict[str, bytes]:
    """Render a plot in each format. The files hold no date, so equal input gives equal bytes.

    Returns:
        The files' contents by extension: `pdf` and `png` for the report's folder, and `svg` and
        `dark.svg` for its HTML page. There are no SVGs if the plot has a `chart`, which is a
        version that the HTML page shows instead of an image.
    """
    assert plot.figure  # The caller skips plots that have only a `chart`, and no matplotlib figure.
    options_by_format: dict[str, dict[str, Any]] = {
        "pdf": {"metadata": {"CreationDate": None}},
        # Pillow's default compression level is 6. A lower level is faster.
        "png": {"dpi": 300, "pil_kwargs": {"compress_level": 3}},
    }
    if not plot.chart:
        options_by_format["svg"] = {"metadata": {"Date": None}, "transparent": True}
    files = {}
    with warnings.catch_warnings():
        # The fonts lack some writing systems, such as Chinese. Such text shows as boxes in the PDF
        # and PNG, but the HTML page is correct: the browser draws an SVG's text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for extension, options in options_by_format.items():
            buffer = io.BytesIO()
            plot.figure.savefig(buffer, format=extension, **options)
            files[extension] = buffer.getvalue()
    if "svg" in files:
        files["dark.svg"] = _for_dark_mode(files["svg"])
    return files


def _for_dark_mode(svg: bytes) -> bytes:
    """Replace the colours in an SVG's styles, such as "stroke: #0072b2", with dark-mode ones."""
    for colour, dark_mode_colour in DARK_MODE_COLOURS.items():
        # The ": " limits the replacement to style values, so that a label's text is left alone.
        svg = svg.replace(f": {colour}".encode(), f": {dark_mode_colour}".encode())
    return svg
