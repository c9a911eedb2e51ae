"""Figures as files. Matplotlib draws on one core, so many figures are shared among processes."""

import io
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from matplotlib import rc_context

from lm_eval_uspace.child import child_command, child_environment
from lm_eval_uspace.report.content.document import Picture
from lm_eval_uspace.report.content.drawing import ON_DARK, STYLE

# A process takes as long to start as several figures take to draw.
FIGURES_A_PROCESS, MOST_PROCESSES = 12, 4
# Start-up hooks of the user's environment may print before a child does.
_START = b"\0figures\0"
Drawn = dict[Picture, dict[str, bytes]]
"""By their endings: `pdf` and `png`, and `svg` and `dark.svg` unless the page has a chart."""


def draw(pictures: Sequence[Picture]) -> Drawn:
    count = max(1, min(os.cpu_count() or 1, MOST_PROCESSES, len(pictures) // FIGURES_A_PROCESS))
    own, *others = shares = [pictures[first::count] for first in range(count)]
    with ThreadPoolExecutor() as pool:
        elsewhere = pool.map(_in_a_child, [pickle.dumps(share) for share in others])
        files = [[*map(_files, own)], *elsewhere]
    # Where a child has failed, drawing here either works or shows why not.
    return {
        picture: drawn[place] if drawn else _files(picture)
        for share, drawn in zip(shares, files, strict=True)
        for place, picture in enumerate(share)
    }


def _in_a_child(pictures: bytes) -> list[dict[str, bytes]]:
    command, env = child_command("lm_eval_uspace.report.write.pictures"), child_environment()
    done = subprocess.run(command, input=pictures, capture_output=True, env=env, check=False)
    return [] if done.returncode else list(pickle.loads(done.stdout.partition(_START)[2]))


@rc_context(STYLE)
def _files(picture: Picture) -> dict[str, bytes]:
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


if __name__ == "__main__":
    sys.stdout.buffer.write(_START + pickle.dumps([*map(_files, pickle.load(sys.stdin.buffer))]))
