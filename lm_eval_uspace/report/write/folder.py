"""Write a report's files into its folder. After an error, an earlier report is left as it was.

Files that the user has added to the folder are left alone. The report's *label files*, answers.csv
and to_label.csv, are where people enter labels. An edited label file is kept under a new name.
"""

import hashlib
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.write.csv_files import LABEL_FILES
from lm_eval_uspace.report.write.plot_files import PlotFiles
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import file_digest, write_atomically
from lm_eval_uspace.utils.formatting import printable

CAPTIONS = "figures/captions.txt"
_PLOT_FORMATS = ("pdf", "png")
# Each line of the captions file is "STEM: TITLE. CAPTION", where STEM is a plot's file name without
# its extension. This pattern captures STEM, so that the next report can find the earlier plots.
_CAPTION_STEM = re.compile(r"^([a-z0-9_-]+): ", re.MULTILINE)
_LONGEST_SLUG = 80
Files = dict[str, bytes]
"""File contents, by their paths within the folder."""


def plot_folder_files(document: Document, plot_files: PlotFiles) -> Files:
    """Name the PDF and PNG files of each plot, and add a file that lists their captions.

    `plot_files[plot]["pdf"]` holds the bytes of a rendered plot, and likewise for "png".
    """
    files: Files = {}
    captions = []
    times_used: Counter[str] = Counter()
    for title, plot in document.titled_plots():
        slug = re.sub("[^a-z0-9]+", "-", title.lower()).strip("-")
        # A long slug is cut at the front, because similar titles differ at the end.
        stem = f"{plot.name}-{slug[-_LONGEST_SLUG:]}"
        times_used[stem] += 1
        if times_used[stem] > 1:
            stem += f"_{times_used[stem]}"
        for extension in _PLOT_FORMATS:
            files[f"figures/{stem}.{extension}"] = plot_files[plot][extension]
        caption = printable(f"{title}. {plot.caption}")
        captions.append(f"{stem}: {caption}\n")
    files[CAPTIONS] = "".join(captions).encode()
    return files


def write_folder(out: Path, files: Files) -> None:
    """Write all files into a temporary folder within `out`, and only then move them into place.

    Raises:
        UspaceError: If anything cannot be written. The folder is then as it was.
    """
    files = dict(files)
    for name in LABEL_FILES:
        # The next report compares the file with this hash to detect the user's edits.
        files[_hash_file_name(name)] = hashlib.sha256(files[name]).hexdigest().encode()
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(suffix=".tmp", prefix=".", dir=out))
        try:
            for name, data in files.items():
                write_atomically(staging / "new" / name, data)
            kept_names = _names_for_edited_files(out)
            _move_all(_plan_moves(out, staging, list(files), kept_names))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except (OSError, UspaceError) as error:
        # `write_atomically` wraps an `OSError` in a `UspaceError`. Show the original error.
        reason = error.__cause__ or error
        raise UspaceError(
            f"Cannot write the report to {out} ({reason}). What was there is "
            "unchanged. Free some space or fix the folder's permissions, and run this again."
        ) from error
    for name, kept_name in kept_names.items():
        print(f"{out / name} had been edited, and is kept as {out / kept_name}.", file=sys.stderr)


def _plan_moves(
    out: Path, staging: Path, new_names: list[str], kept_names: dict[str, str]
) -> list[tuple[Path, Path]]:
    """Return the (source, target) of each move that replaces the old report with the new one.

    All old files are moved out before any new file is moved in. If the process is killed, the
    folder may therefore hold part of one report, but never a mix of both.

    Args:
        out: The report's folder.
        staging: The temporary folder. Its subfolder `new` holds the new files. The old files go
            into its subfolder `old`, so that they can be moved back after an error.
        new_names: The paths of the new report's files, relative to `out`.
        kept_names: The new name of each edited label file. Such a file stays in `out`.
    """
    moves = []
    names_to_clear = set(new_names + _old_plot_files(out))
    for name in sorted(names_to_clear):
        if not (out / name).is_file():
            continue
        if name in kept_names:
            moves.append((out / name, out / kept_names[name]))
        else:
            moves.append((out / name, staging / "old" / name))
    for name in new_names:
        moves.append((staging / "new" / name, out / name))
    return moves


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Make every move or, after an error or an interrupt, undo those already made."""
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise


def _old_plot_files(out: Path) -> list[str]:
    """List the earlier report's plot files, as named in its captions file.

    The names of plots vary from one report to the next, so the new files may not replace them all.
    An old plot that stayed in the folder would look like a part of the new report.
    """
    path = out / CAPTIONS
    if not path.is_file():
        return []
    names = []
    for stem in _CAPTION_STEM.findall(path.read_text(encoding="utf-8", errors="replace")):
        names += [f"figures/{stem}.{extension}" for extension in _PLOT_FORMATS]
    return names


def _hash_file_name(name: str) -> str:
    """Return the name of the hidden file that stores a file's hash, to detect later edits."""
    return f".{Path(name).stem}.sha256"


def _names_for_edited_files(out: Path) -> dict[str, str]:
    """Map the name of each edited label file to a new name, such as answers-edited-1a2b3c4d.csv.

    People enter labels directly in these files, and a new report must not overwrite that work.
    """
    kept_names = {}
    for name in LABEL_FILES:
        path = out / name
        if path.is_file():
            current_hash = file_digest(path)
            hash_file = out / _hash_file_name(name)
            # To be safe, a file without a stored hash is treated as edited.
            is_unchanged = hash_file.is_file() and hash_file.read_text() == current_hash
            if not is_unchanged:
                kept_names[name] = f"{path.stem}-edited-{current_hash[:8]}.csv"
    return kept_names
