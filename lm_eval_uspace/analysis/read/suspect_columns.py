"""Columns of a score table that would mislead if they were taken at face value."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from lm_eval_uspace.analysis.scored import NOT_SCORES
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats
from lm_eval_uspace.data.tables.table import Table
from lm_eval_uspace.utils.formatting import join_with_and, shortened

# With fewer rows, a true score could look like a label or a row number by chance.
_FEWEST_ROWS = 10
_MOST_GROUPS = 100
_LIKE_AN_ID = re.compile(r"(?:.*[ _.-])?(?:id|idx|row)")


def why_no_score(
    name: str, values: Floats, wrong: Bools, scored: Bools, cells: Iterable[list[int]]
) -> str | None:
    """`cells` list their rows in the file's order."""
    known = scored & ~np.isnan(values)
    if known.sum() < _FEWEST_ROWS or len(set(wrong[known])) < 2:
        return None
    if np.isinf(values).any():
        return None
    if (values == wrong)[known].all() or (values == ~wrong)[known].all():
        return "equals the label"
    counts_up = (np.diff(values) == 1).all() or all(
        (np.diff(values[rows]) == 1).all() for rows in cells
    )
    if (values[known] == values[known].round()).all() and (
        counts_up or _LIKE_AN_ID.fullmatch(name)
    ):
        return "only numbers the rows"
    return None


def pooling_notes(table: Table, unused: Iterable[str]) -> Iterator[str]:
    """A score can rank pooled tasks well just by telling the easy ones from the hard."""
    open_columns = [name for name in ("task", "model") if name not in table.columns]
    for column in unused if open_columns else ():
        sizes = Counter(table.texts(column))
        repeated = 1 < len(sizes) <= _MOST_GROUPS and len(table.rows) >= _FEWEST_ROWS * len(sizes)
        # Letters, digits and truth values are answers or labels, and name no task.
        is_names = any(
            len(text) > 1 and text.lower() not in ("true", "false") and re.search(r"[^\W\d]", text)
            for text in sizes
        )
        if column not in NOT_SCORES and repeated and is_names:
            ours = "model" if "model" in column and "model" in open_columns else open_columns[0]
            yield (
                f"The rows of {table.path.name} are pooled, though its column {column} holds "
                f"{shortened(join_with_and(sorted(sizes)), 80)}. If those are {ours}s, a "
                "score can look "
                f"good just by telling them apart: add --column {ours}={shlex.quote(column)}."
            )
