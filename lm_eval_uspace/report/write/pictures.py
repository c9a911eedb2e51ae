"""Figures as files."""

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
from lm_eval_uspace.report.content.drawing import FONTS, ON_DARK, STYLE

Drawn = dict[Plot, dict[str, bytes]]
"""By their endings: `pdf` and `png`, and `svg` and `dark.svg` unless the page has a chart."""
_LATIN = [*range(0x20, 0x100), *map(ord, "\u2212\u2020\u2021")]


@cache
def add_small_font() -> None:
    """Our figures' first font: the Latin letters of their second, which has thousands more.

    Each PDF gets just the letters that it uses, and to cut those out of the whole font takes as
    long as all the drawing.
    """
    font = TTFont(font_manager.findfont(FONTS[1]), recalcTimestamp=False)
    cutter = subset.Subsetter(subset.Options(layout_features=[], legacy_kern=True))
    cutter.options.drop_tables += ["GSUB", "GPOS", "GDEF", "MATH", "FFTM"]
    cutter.populate(unicodes=_LATIN)
    cutter.subset(font)
    font["name"].names = [record for record in font["name"].names if record.nameID == 0]
    for number, name in {1: FONTS[0], 2: "Regular", 4: FONTS[0], 6: FONTS[0]}.items():
        font["name"].setName(name, number, 3, 1, 0x409)
    folder = tempfile.mkdtemp(prefix="uspace-font-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    font.save(path := Path(folder, "small.ttf"))
    font_manager.fontManager.addfont(path)


@rc_context(STYLE)
def picture_files(picture: Plot) -> dict[str, bytes]:
    """They hold no date, so the same input gives the same bytes."""
    assert picture.figure
    options: dict[str, dict[str, Any]] = {
        "pdf": {"metadata": {"CreationDate": None}},
        "png": {"dpi": 300, "pil_kwargs": {"compress_level": 3}},
    }
    if not picture.chart:
        options["svg"] = {"metadata": {"Date": None}, "transparent": True}
    files = {}
    with warnings.catch_warnings():
        # matplotlib's font lacks some scripts. A browser draws the page's text with its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for ending, own in options.items():
            picture.figure.savefig(buffer := io.BytesIO(), format=ending, **own)
            files[ending] = buffer.getvalue()
    if dark := files.get("svg"):
        for on_light, on_dark in ON_DARK.items():
            dark = dark.replace(f": {on_light}".encode(), f": {on_dark}".encode())
        files["dark.svg"] = dark
    return files
