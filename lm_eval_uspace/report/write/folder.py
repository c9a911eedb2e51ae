"""The report's folder. An earlier report there is replaced whole or not at all."""

import hashlib
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.write.csv_files import ANSWERS_FILE
from lm_eval_uspace.report.write.pictures import Drawn
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import file_digest, write_atomically
from lm_eval_uspace.utils.formatting import printable

CAPTIONS = "figures/captions.txt"
ENDINGS = ("pdf", "png")
_STAMP = ".answers.sha256"
Files = dict[str, bytes]
"""Contents, by their paths within the folder."""


def figure_files(document: Document, drawn: Drawn) -> Files:
    """Each figure of the page as PDF and PNG, and their captions."""
    files: Files = {}
    used, captions = Counter[str](), []
    for about, picture in document.pictures():
        stem = f"{picture.name}-{re.sub('[^a-z0-9]+', '-', about.lower()).strip('-')[-80:]}"
        used[stem] += 1
        stem += f"_{used[stem]}" * (used[stem] > 1)
        files |= {f"figures/{stem}.{ending}": drawn[picture][ending] for ending in ENDINGS}
        captions.append(f"{stem}: {printable(f'{about}. {picture.caption}')}\n")
    return files | {CAPTIONS: "".join(captions).encode()}


def write_folder(out: Path, files: Files) -> None:
    """Write everything aside first, and only then swap it in. The user's own files stay."""
    files = {**files, _STAMP: hashlib.sha256(files[ANSWERS_FILE]).hexdigest().encode()}
    try:
        out.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(".tmp", ".", out))
        try:
            for name, data in files.items():
                write_atomically(aside / "new" / name, data)
            edited = _edited_name(out)
            old = [name for name in {*files, *_old_figures(out)} if (out / name).is_file()]
            # All the old files leave before a new one comes, so that not even a kill mixes them.
            moves = [(out / name, aside / "old" / name) for name in sorted(old)]
            if edited:
                moves = [(a, out / edited if a.name == ANSWERS_FILE else b) for a, b in moves]
            _move_all([*moves, *((aside / "new" / name, out / name) for name in files)])
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    except (OSError, UspaceError) as error:
        raise UspaceError(
            f"Cannot write the report to {out} ({error.__cause__ or error}). What was there is "
            "unchanged. Free some space or mend the folder's permissions, and run this again."
        ) from error
    if edited:
        print(
            f"{out / ANSWERS_FILE} had been edited, and is kept as {out / edited}.", file=sys.stderr
        )


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source.replace(target), source))
    except BaseException:
        for target, source in reversed(done):
            target.replace(source)
        raise


def _old_figures(out: Path) -> list[str]:
    """Those of an earlier report go, since they would pass for this one's."""
    path = out / CAPTIONS
    listed = path.read_text("utf-8", "replace") if path.is_file() else ""
    stems = re.findall(r"^([a-z0-9_-]+): ", listed, re.MULTILINE)
    return [f"figures/{stem}.{ending}" for stem in stems for ending in ENDINGS]


def _edited_name(out: Path) -> str | None:
    """People label answers.csv where it lies, and a new report must not undo an hour's work."""
    path, stamp = out / ANSWERS_FILE, out / _STAMP
    if not path.is_file() or (stamp.is_file() and stamp.read_text() == file_digest(path)):
        return None
    return f"answers-edited-{file_digest(path)[:8]}.csv"
