"""figures/: each figure of the page as PDF and PNG."""

import re
from collections import Counter
from pathlib import Path

from lm_eval_uspace.files import write_atomically
from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.words import printable

FOLDER = "figures"
CAPTIONS = "captions.txt"
ENDINGS = ("pdf", "png")


def write_figures(document: Document, out: Path) -> None:
    """The figures of an earlier report go, since they would pass for this one's."""
    folder, used, captions = out / FOLDER, Counter[str](), []
    listed = (
        (folder / CAPTIONS).read_text("utf-8", "replace") if (folder / CAPTIONS).is_file() else ""
    )
    for stem in re.findall(r"^([a-z0-9_-]+): ", listed, re.MULTILINE):
        for ending in ENDINGS:
            (folder / f"{stem}.{ending}").unlink(missing_ok=True)
    for about, picture in document.pictures():
        stem = f"{picture.name}-{re.sub('[^a-z0-9]+', '-', about.lower()).strip('-')[-80:]}"
        used[stem] += 1
        stem += f"_{used[stem]}" * (used[stem] > 1)
        for ending in ENDINGS:
            write_atomically(folder / f"{stem}.{ending}", picture.files[ending])
        captions.append(f"{stem}: {printable(f'{about}. {picture.caption}')}\n")
    write_atomically(folder / CAPTIONS, "".join(captions).encode())
