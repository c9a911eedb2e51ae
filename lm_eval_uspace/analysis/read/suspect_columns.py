"""Find the columns of a score table that could make the results misleading.

These are numeric columns that are not scores, text columns that show a mix of tasks or models, and
lengths that suggest truncated answers.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from lm_eval_uspace.analysis.columns import NOT_SCORES
from lm_eval_uspace.analysis.read.score_tables import ScoreTable
from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.utils.formatting import join_with_and, truncate_text

# The thresholds below are rules of thumb.

# With fewer rows than this, a real score could look like verdicts or row numbers by chance.
_FEWEST_ROWS = 10
# A text column is taken to name tasks or models only if it has at least this many rows for each
# distinct value, and at most `_MOST_GROUPS` distinct values.
_FEWEST_ROWS_PER_GROUP = 10
_MOST_GROUPS = 100
# A column's name such as `id`, `row` or `question_idx`.
_LIKE_AN_ID = re.compile(r"(?:.*[ _.-])?(?:id|idx|row)", re.IGNORECASE)
# Truncated answers form a *pile*: a spike at the top end of the histogram of lengths. A pile has at
# least this many answers, and at least this share of the cell's answers.
_FEWEST_AT_BUDGET = 5
_LEAST_SHARE_AT_BUDGET = 0.01
# The bin of the longest answers must also hold `_PILE_HEIGHT_RATIO` times the mean count of the
# `_BINS_BELOW` bins below it. If all answers are short, they share a few lengths, so that every bin
# is well filled. Without this test, such a task would seem to have a pile.
_PILE_HEIGHT_RATIO = 4
_BINS_BELOW = 5
# If lengths were counted with a tokenizer other than the model's, truncated answers differ in
# length by about this share of the budget.
_BUDGET_SCATTER = 0.02
# A cell with fewer distinct lengths than this is not tested for a pile, because many of its answers
# would have the maximum length even without truncation.
_FEWEST_LENGTHS = 10
# A word character other than a digit: a letter of any script, or an underscore.
_A_LETTER = re.compile(r"[^\W\d]")


def why_not_a_score(
    name: str, values: Floats, wrong: Bools, scored: Bools, cells: Iterable[Ints]
) -> str | None:
    """Return why a numeric column is not a score, or None if it can be one.

    Two types of column are rejected: a copy of the verdicts, and row numbers or ids.

    Args:
        name: The column's name.
        values: The column's value in each row of the table, or NaN.
        wrong: Whether each row's answer is wrong.
        scored: Whether each row's answer has a verdict.
        cells: The positions of each cell's rows, in the table's order.
    """
    known = scored & ~np.isnan(values)
    has_right_and_wrong = wrong[known].any() and not wrong[known].all()
    if known.sum() < _FEWEST_ROWS or not has_right_and_wrong:  # Too little data to tell.
        return None
    if np.isinf(values).any():  # Verdicts and row numbers are never infinite, but a score can be.
        return None
    # The column repeats the verdicts as 0 and 1, with 1 meaning either wrong or right.
    copies_verdicts = (values == wrong)[known].all() or (values == ~wrong)[known].all()
    if copies_verdicts:
        return "equals the label"
    is_whole = (values[known] == values[known].round()).all()
    # Row numbers rise by 1, either through the whole table or anew in each cell.
    counts_up = _counts_up(values) or all(_counts_up(values[rows]) for rows in cells)
    is_named_like_an_id = _LIKE_AN_ID.fullmatch(name)  # Ids may have gaps, or be in any order.
    if is_whole and (counts_up or is_named_like_an_id):
        return "only numbers the rows"
    return None


def pooling_notes(table: ScoreTable, unused: Iterable[str]) -> Iterator[str]:
    """Yield a note for each column that seems to name tasks or models, but is not used as such.

    Without a column `task` or `model`, all rows are *pooled*, that is, measured as one group. A
    score can then look good just because it separates easy tasks from hard ones.

    `unused` holds the names of the columns that were not read as scores.
    """
    absent = [name for name in ("task", "model") if name not in table.columns]
    if not absent:
        return
    for column in unused:
        if column in NOT_SCORES:  # The column has a known meaning, such as `status` or `gold`.
            continue
        texts = set(table.texts(column))
        has_few_groups = 1 < len(texts) <= _MOST_GROUPS
        has_large_groups = table.size >= _FEWEST_ROWS_PER_GROUP * len(texts)
        if has_few_groups and has_large_groups and any(map(_is_a_name, texts)):
            # If the table lacks both `task` and `model`, this column could stand for either. Its
            # name, such as `model_name`, then decides.
            guess = "model" if "model" in column else "task"
            meaning = absent[0] if len(absent) == 1 else guess
            yield (
                f"The rows of {table.path.name} are pooled, though its column {column} holds "
                f"{truncate_text(join_with_and(sorted(texts)), 80)}. If those are "
                f"{meaning}s, a score can look good just by telling them apart: add "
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
            f"truncated: {truncate_text('; '.join(piles), 300)}. A truncated answer that has a "
            "verdict is counted like a finished one, so length may seem to predict errors better "
            "than it does. To mark such answers, add a column `status` with `truncated` or "
            "`scored`."
        )


def _count_at_budget(lengths: Floats) -> int:
    """Return the number of answers in a pile at or near the maximum length, or 0 without a pile."""
    distinct, counts = np.unique(lengths, return_counts=True)
    if len(distinct) < _FEWEST_LENGTHS:
        return 0
    fewest = max(_FEWEST_AT_BUDGET, _LEAST_SHARE_AT_BUDGET * len(lengths))

    # First test with one bin for each distinct length. `np.unique` sorts, so the maximum is last.
    longest, count_at_longest, lower_counts = distinct[-1], counts[-1], counts[:-1]
    usual_count = lower_counts[-_BINS_BELOW:].mean()
    if count_at_longest >= max(fewest, _PILE_HEIGHT_RATIO * usual_count):
        return int(count_at_longest)

    # There is no pile at exactly the maximum. Test again with wider bins, in case another tokenizer
    # has spread the truncated answers over several lengths.
    bin_width = max(_BUDGET_SCATTER * longest, 1)
    bin_numbers = (longest - lengths) // bin_width  # For each answer. Bin 0 holds the longest.
    top_count = int((bin_numbers == 0).sum())
    is_just_below_top = (bin_numbers > 0) & (bin_numbers <= _BINS_BELOW)
    usual_count = is_just_below_top.sum() / _BINS_BELOW
    return top_count if top_count >= max(fewest, _PILE_HEIGHT_RATIO * usual_count) else 0


def _counts_up(values: Floats) -> bool:
    return bool((np.diff(values) == 1).all())


def _is_a_name(text: str) -> bool:
    """Return whether a text could be the name of a task or a model.

    Single letters, numbers, "true" and "false" are more likely to be answers or verdicts.
    """
    is_truth_value = text.lower() in ("true", "false")
    return len(text) > 1 and not is_truth_value and bool(_A_LETTER.search(text))
