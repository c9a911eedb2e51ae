"""The names of a table's scores, in the order in which a report shows them."""

from collections.abc import Iterable, Sequence

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.columns import FORCED, NOT_SCORES, TASK_CORRECT
from lm_eval_uspace.scores.registry import no_cost_score_names

DISAGREEMENT = "disagreement"
COMBINED = "combined"
PROBE = "probe"
FITTED_SCORES = (COMBINED, PROBE, f"{COMBINED}_transfer", f"{PROBE}_transfer")
"""The scores that a report fits on the verdicts. A `_transfer` score is fitted on other tasks."""


def score_names(cells: Iterable[ScoredCell]) -> list[str]:
    """Return every score that any cell has.

    The single-pass scores come first, in the registry's order. The others follow in the order in
    which the cells list them, and the fitted ones come last.
    """
    present = dict.fromkeys(name for cell in cells for name in cell.info.scores)
    # These are "free" in that they cost no further pass. They include the multiple-choice scores.
    single_pass = no_cost_score_names()
    others = [name for name in present if name not in single_pass and name not in FITTED_SCORES]
    return [name for name in (*single_pass, *others, *FITTED_SCORES) if name in present]


def fitted_names(cells: Sequence[ScoredCell]) -> list[str]:
    """Return the scores that a report has fitted in any of these cells."""
    # The name alone does not tell, since a user's own score can be called `combined` too.
    return [name for name in FITTED_SCORES if any(name in cell.info.fitted for cell in cells)]


def unfitted_names(cells: Sequence[ScoredCell]) -> list[str]:
    """Return all the cells' scores but those that a report has fitted on their verdicts."""
    fitted = fitted_names(cells)
    return [name for name in score_names(cells) if name not in fitted]


def safe_score_name(name: str) -> str:
    """Return a score's name, with `_score` appended if items.csv uses it for another column."""
    is_taken = name.lower() in (*NOT_SCORES, FORCED, TASK_CORRECT, "length")
    return f"{name}_score" if is_taken else name
