"""Find the columns of a score table that would mislead if they were taken at face value."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from lm_eval_uspace.analysis.columns import NOT_SCORES
from lm_eval_uspace.analysis.read.score_tables import ScoreTable
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.utils.formatting import join_with_and, truncate_text

# The thresholds below are rules of thumb.

# With fewer rows, a true score could look like a label or a row number by chance.
_FEWEST_ROWS = 10
# A column names tasks or models only if each of its texts has this many rows on average.
_FEWEST_ROWS_PER_GROUP = 10
# A column with more different texts than this does not name tasks or models.
_MOST_GROUPS = 100
# A column's name such as `id`, `row` or `question_idx`.
_LIKE_AN_ID = re.compile(r"(?:.*[ _.-])?(?:id|idx|row)", re.IGNORECASE)
# Truncated answers form a pile at the greatest length. A pile has at least this many answers, and
# at least this share of the cell's answers.
_FEWEST_AT_BUDGET = 5
_LEAST_SHARE_AT_BUDGET = 0.01
# A pile is also `_PILE_DENSITY` times as high as the mean of the `_STEPS_BELOW` next lower lengths.
# Without this, a task whose answers are all short would seem to have a pile.
_PILE_DENSITY = 4
_STEPS_BELOW = 5
# Lengths that another tokenizer has counted scatter around the budget by about this share.
_BUDGET_SCATTER = 0.02
# With fewer different lengths, many answers have the longest one in any case.
_FEWEST_LENGTHS = 10
# A word character that is no digit: a letter of any script, or an underscore.
_A_LETTER = re.compile(r"[^\W\d]")


def why_no_score(
    name: str, values: Floats, wrong: Bools, scored: Bools, cells: Iterable[Ints]
) -> str | None:
    """Return why a numeric column is no score, or None if it can be one.

    Args:
        name, values: The column.
        wrong, scored: For each row of the table.
        cells: The positions of each cell's rows, in the table's order.
    """
    known = scored & ~np.isnan(values)
    has_right_and_wrong = wrong[known].any() and not wrong[known].all()
    if known.sum() < _FEWEST_ROWS or not has_right_and_wrong:  # Too little to judge by.
        return None
    if np.isinf(values).any():  # Neither verdicts nor row numbers are infinite.
        return None
    copies_verdicts = (values == wrong)[known].all() or (values == ~wrong)[known].all()
    if copies_verdicts:
        return "equals the label"
    is_whole = (values[known] == values[known].round()).all()
    # Row numbers rise by 1, either through the whole table or anew in each cell.
    counts_up = _counts_up(values) or all(_counts_up(values[rows]) for rows in cells)
    if is_whole and (counts_up or _LIKE_AN_ID.fullmatch(name)):
        return "only numbers the rows"
    return None


def pooling_notes(table: ScoreTable, unused: Iterable[str]) -> Iterator[str]:
    """Yield a note for each unused column that seems to name tasks or models.

    Without a column `task` or `model`, all rows are *pooled*, that is, measured as one group.

    A score can rank pooled tasks well just by telling the easy ones from the hard.
    """
    absent = [name for name in ("task", "model") if name not in table.columns]
    if not absent:
        return
    for column in unused:
        if column in NOT_SCORES:
            continue
        texts = set(table.texts(column))
        has_few_groups = 1 < len(texts) <= _MOST_GROUPS
        has_large_groups = table.size >= _FEWEST_ROWS_PER_GROUP * len(texts)
        if has_few_groups and has_large_groups and any(map(_is_a_name, texts)):
            # A column such as `model_name` is taken to name models. Any other is taken to name
            # tasks, unless the table has a column `task` already.
            meaning = "model" if "model" in column and "model" in absent else absent[0]
            yield (
                f"The rows of {table.path.name} are pooled, though its column {column} holds "
                f"{truncate_text(join_with_and(sorted(texts)), 80)}. If those are "
                f"{meaning}s, a score "
                "can look good just by telling them apart: add "
                f"--column {meaning}={shlex.quote(column)}."
            )


def truncation_notes(file_name: str, lengths_by_cell: Mapping[str, Floats]) -> Iterator[str]:
    """Yield a note if many answers have their cell's maximum length, as truncated answers do."""
    piles = []
    for name, lengths in lengths_by_cell.items():
        count = _count_at_budget(lengths[~np.isnan(lengths)])
        if count:
            piles.append(f"{count:,} of {len(lengths):,} at {np.nanmax(lengths):,.0f} in {name}")
    if piles:
        yield (
            f"Many answers in {file_name} are at or next to the maximum length, and were probably "
            f"truncated: {truncate_text('; '.join(piles), 300)}. Those with a verdict count as "
            "finished, which flatters length. To set them apart, add a column `status` with "
            "`truncated` or `scored`."
        )


def _count_at_budget(lengths: Floats) -> int:
    """Return how many lengths pile up at their maximum or, failing that, next to it. Else 0."""
    distinct, counts = np.unique(lengths, return_counts=True)
    if len(distinct) < _FEWEST_LENGTHS:
        return 0
    fewest = max(_FEWEST_AT_BUDGET, _LEAST_SHARE_AT_BUDGET * len(lengths))
    usual_count = counts[-1 - _STEPS_BELOW : -1].mean()
    if counts[-1] >= max(fewest, _PILE_DENSITY * usual_count):
        return int(counts[-1])

    # No pile at exactly the maximum. Test again with ranges of lengths, each `step` wide.
    step = max(_BUDGET_SCATTER * distinct[-1], 1)
    steps_from_top = (distinct[-1] - lengths) // step
    near_count = int((steps_from_top == 0).sum())
    usual_count = ((steps_from_top > 0) & (steps_from_top <= _STEPS_BELOW)).sum() / _STEPS_BELOW
    return near_count if near_count >= max(fewest, _PILE_DENSITY * usual_count) else 0


def _counts_up(values: Floats) -> bool:
    return bool((np.diff(values) == 1).all())


def _is_a_name(text: str) -> bool:
    """Return False for single letters, numbers and truth values, which are answers or labels."""
    is_truth_value = text.lower() in ("true", "false")
    return len(text) > 1 and not is_truth_value and bool(_A_LETTER.search(text))
