"""The names of a table's scores, in the order in which a report shows them."""

from collections.abc import Iterable, Sequence

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.columns import FORCED, NOT_SCORES, TASK_CORRECT
from lm_eval_uspace.scores.registry import automatic_score_names

DISAGREEMENT = "disagreement"
"""A score: the share of the other answers to the same question that have a different prediction."""
COMBINED = "combined"
PROBE = "probe"
FITTED_SCORES = (COMBINED, PROBE, f"{COMBINED}_transfer", f"{PROBE}_transfer")
"""The scores that a report trains on the verdicts.

`combined` is trained on the other scores, and `probe` on the hidden state. A `_transfer` score is
trained on other tasks than the one on which it is evaluated.
"""


def score_names(cells: Iterable[ScoredCell]) -> list[str]:
    """Return every score that any cell has.

    The scores that need no extra model pass come first, in the order in which they are registered.
    The others follow in the order in which the cells list them, and the fitted ones come last.
    """
    present = dict.fromkeys(name for cell in cells for name in cell.info.scores)  # An ordered set.
    no_cost = automatic_score_names()
    others = [name for name in present if name not in no_cost and name not in FITTED_SCORES]
    return [name for name in (*no_cost, *others, *FITTED_SCORES) if name in present]


def fitted_names(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the scores that a report has fitted in any of these cells."""
    # A user's table can have its own score called `combined`. `cell.info.fitted` omits that one.
    return [name for name in FITTED_SCORES if any(name in cell.info.fitted for cell in cells)]


def unfitted_names(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the cells' scores, except for the scores that a report has fitted."""
    fitted = fitted_names(cells)
    return [name for name in score_names(cells) if name not in fitted]


def safe_score_name(name: str) -> str:
    """Return a name for a score that does not clash with a column of the report's items.csv.

    For example, a score called "length" becomes "length_score". Most names are returned unchanged.
    """
    reserved_columns = (*NOT_SCORES, FORCED, TASK_CORRECT, "length")
    is_taken = name.lower() in reserved_columns
    return f"{name}_score" if is_taken else name
