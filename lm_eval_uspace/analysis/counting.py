"""Decide which answers count, and as what. No other code makes this decision.

Answers rarely go missing at random: long ones end late or hit the budget, and are more often wrong.
So `classify` puts each answer of a cell in exactly one class, when the `AnswerTable` is built.
Every table, vote, comparison and gate then treats a class in the same way:

- `SCORED` answers count.
- `FAILED` answers are the model's own failures. A finding is made without them, and again with them
  as wrong. A gate counts one as wrong if it would keep it in service.
- `UNDECIDED` answers are those that a string rule could not settle. A finding is made with all of
  them right, and again with all wrong. A gate counts them as wrong.
- `LACKING` answers are missing, or have no verdict yet. Beyond 1% of them, accuracy is only a
  range, no comparison gets a verdict, and no gate is made.
- `UNSAMPLED` answers lie outside a fair sample of labelled answers, and enter no result.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.label_bias import LabelOrigins, find_label_bias
from lm_eval_uspace.analysis.stats.arrays import Bools, Ints
from lm_eval_uspace.analysis.stats.intervals import ALPHA
from lm_eval_uspace.data.draw import shuffle_key
from lm_eval_uspace.grading.verdict import UNGRADED
from lm_eval_uspace.store.trace import MAX_MISSING_SHARE, MISSING

SCORED = "scored"
FAILED = "failed"
UNDECIDED = "undecided"
LACKING = "lacking"
UNSAMPLED = "unsampled"

# Why an answer is `ungraded`, beside `UNDECIDED`. items.csv can hold these, so they are a format.
NO_JUDGE_VERDICT = "no_judge_verdict"
NO_TASK_VERDICT = "no_task_verdict"
"""A built-in task gives its verdicts only as lm-eval ends, and has not judged this answer."""
NO_LABEL = "no_label"
BIASED_LABELS = "biased_labels"
"""The answer has no label, and the labels that its cell does have are no fair sample."""
UNLABELLED = (NO_LABEL, BIASED_LABELS, NO_TASK_VERDICT)
UNGRADED_REASONS = (UNDECIDED, NO_JUDGE_VERDICT, *UNLABELLED)

TO_LABEL_FILE = "to_label.csv"
"""The file in which a report offers a random sample to label."""
OFFERED_LABELS = 500
"""How many answers of a cell are offered at a time. That gives accuracy to about 4 points."""

# With biased labels, scores are still measured if at most this share of the answers is lacking.
# Published tables often have a few percent of blank verdicts. The exact share is a choice.
_MOST_UNLABELLED_SHARE = 0.25
# If the labels as a whole are biased, the answers before the first unlabelled one in the shuffled
# order can still be a random sample. They must include at least this many labelled answers.
_FEWEST_IN_SAMPLE = 100
# Those answers must also have been labelled on purpose. If 99% of the other answers have a label,
# 100 in a row can have one by luck. The chance of such luck must be at most this.
_MOST_LUCK = 0.001

_LACKING_PHRASES = {
    MISSING: "are missing",
    NO_JUDGE_VERDICT: "lack the judge's verdict",
    NO_TASK_VERDICT: "lack their task's verdict",
    NO_LABEL: "lack a label",
}
_REMEDIES = {
    MISSING: "Run the same command again, or send those requests again and import the replies.",
    NO_JUDGE_VERDICT: "Run `uspace grade FOLDER --rule judge` again, or label them.",
    NO_TASK_VERDICT: "Run the same lm_eval command again, without --predict_only.",
    NO_LABEL: (
        f"Label the random sample that `uspace report` writes to {TO_LABEL_FILE}. Store it with "
        f"`uspace grade FOLDER --labels {TO_LABEL_FILE}`, or enter the labels in your score table."
    ),
}
UNDECIDED_ADVICE = (
    "To settle the undecided answers, run `uspace grade FOLDER --rule judge` and report with "
    "--grading judge, or label them."
)


@dataclass(frozen=True)
class Shortfall:
    """The answers that one cell lacks."""

    counts: Counter[str] = field(default_factory=Counter)
    """How many are lacking, by reason: `MISSING`, `NO_LABEL` and so on."""
    total: int = 0
    """All of the cell's answers, the lacking ones included."""
    label_bias: str = ""
    """Why the labelled answers are no fair sample. Empty unless that makes the others lacking."""

    @property
    def size(self) -> int:
        """The number of lacking answers."""
        return self.counts.total()

    @property
    def is_large(self) -> bool:
        """Whether so many answers are lacking that the rest allow no verdict."""
        return self.size > MAX_MISSING_SHARE * self.total

    @property
    def is_too_biased_to_measure(self) -> bool:
        """Whether the labels are biased, and so sparse that no score is measured on them.

        A smaller gap in the labels is treated like missing answers: the scores are measured on the
        labelled answers, but no comparison gets a verdict.
        """
        return bool(self.label_bias) and self.size > _MOST_UNLABELLED_SHARE * self.total


class Classification(NamedTuple):
    """What `classify` decides for one cell."""

    rows: pd.DataFrame
    """The cell's rows, with the column `COUNTS_AS`."""
    shortfall: Shortfall


def classify(
    rows: pd.DataFrame,
    scores: Iterable[str],
    origins: LabelOrigins | None = None,
    alpha: float = ALPHA,
) -> Classification:
    """Put each answer of one cell in its class.

    Unlabelled answers are not lacking if the labelled ones are a fair sample, that is, as good as
    a random one. All labelled answers are tried as that sample first. If they are biased, the
    sample is the answers before the first unlabelled one in the shuffled order, if there are
    enough. A user gets such a stretch by labelling the answers that `rows_to_label` offers.

    Args:
        rows: The cell's rows, the missing answers included.
        scores: The scores to test for bias. One that predicts which answers have a label shows it.
        origins: Where the labels came from, if that is known.
        alpha: The allowed chance of calling a random sample unfair. See `alpha_per_cell`.
    """
    status = rows[columns.STATUS].to_numpy()
    reasons = rows[columns.WHY_UNGRADED].to_numpy().copy()
    classes = np.full(len(rows), LACKING, dtype=object)
    classes[status == columns.SCORED] = SCORED
    classes[rows[columns.STATUS].isin(columns.FAILURE_STATUSES).to_numpy()] = FAILED
    classes[reasons == UNDECIDED] = UNDECIDED

    unlabelled = rows[columns.WHY_UNGRADED].isin(UNLABELLED).to_numpy()
    # Here "labelled" covers every answer that was graded, by a person or by a rule, even if the
    # rule could not decide.
    labelled = (classes == SCORED) | (classes == UNDECIDED)
    lacks_many_answers = (classes == LACKING).sum() > MAX_MISSING_SHARE * len(rows)
    label_bias = ""
    if lacks_many_answers and unlabelled.any() and labelled.any():
        order = _shuffled_rows(rows)
        bias = find_label_bias(rows, scores, origins, labelled, unlabelled, alpha)
        # Rows from a report's items.csv have no `origins`, but keep that report's finding.
        if not bias and (rows[columns.WHY_UNGRADED] == BIASED_LABELS).any():
            bias = "the report that these rows come from found so"
        if not bias:
            _keep_labelled_sample(classes, order, labelled, unlabelled)
        else:
            reasons[reasons == NO_LABEL] = BIASED_LABELS
            if not _keep_labelled_beginning(classes, order, labelled, unlabelled):
                label_bias = bias

    # A lacking answer is either ungraded, for the reason that its row gives, or missing.
    lacking_reasons = np.where(status == UNGRADED, reasons, MISSING)[classes == LACKING]
    # Both reasons have the same remedy, more labels, so they are counted as one.
    counts = Counter(NO_LABEL if why == BIASED_LABELS else why for why in lacking_reasons)
    decided = {
        columns.COUNTS_AS: columns.text_column(classes, rows.index),
        columns.WHY_UNGRADED: columns.text_column(reasons, rows.index),
    }
    return Classification(rows.assign(**decided), Shortfall(counts, len(rows), label_bias))


def alpha_per_cell(cell_rows: Iterable[pd.DataFrame]) -> float:
    """Return the `alpha` for `classify`, given the rows of each cell in a table.

    One unfair cell leaves its whole model without a verdict. So the usual 5% are shared among the
    cells with unlabelled answers, or a large report would nearly always have a false alarm.
    """
    n_tested = sum(rows[columns.WHY_UNGRADED].isin(UNLABELLED).any() for rows in cell_rows)
    return ALPHA / max(int(n_tested), 1)


def rows_to_label(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the first unlabelled answers in a cell's shuffled order, which are a random sample."""
    unlabelled = rows[rows[columns.WHY_UNGRADED].isin((NO_LABEL, BIASED_LABELS))]
    return unlabelled.iloc[_shuffled_rows(unlabelled)[:OFFERED_LABELS]]


def describe_shortfall(shortfalls: Sequence[Shortfall]) -> str:
    """Return a clause that says which answers are lacking, and why the rest will not do."""
    counts = sum((shortfall.counts for shortfall in shortfalls), Counter[str]())
    total = sum(shortfall.total for shortfall in shortfalls)
    phrases = [phrase for reason, phrase in _LACKING_PHRASES.items() if counts[reason]]
    clause = f"{counts.total():,} of {total:,} answers {' or '.join(phrases)}"
    for shortfall in shortfalls:
        if shortfall.label_bias:
            return f"{clause}, and the labelled ones are no fair sample: {shortfall.label_bias}"
    if counts[MISSING] or counts[NO_JUDGE_VERDICT]:
        return f"{clause}, and those tend to be long and wrong"
    return clause


def describe_remedy(shortfalls: Sequence[Shortfall]) -> str:
    """Return the sentences that tell the user how to supply the lacking answers."""
    large = [shortfall for shortfall in shortfalls if shortfall.is_large]
    # If some cells lack too many answers, only their remedies are given.
    reasons = {reason for shortfall in large or shortfalls for reason in shortfall.counts}
    return " ".join(remedy for reason, remedy in _REMEDIES.items() if reason in reasons)


def _shuffled_rows(rows: pd.DataFrame) -> Ints:
    """Return the rows' positions in the shuffled order of their ids."""
    places = [shuffle_key(item_id) for item_id in rows[columns.ID]]
    return np.array(sorted(range(len(places)), key=places.__getitem__), dtype=np.intp)


def _keep_labelled_sample(
    classes: NDArray, order: Ints, labelled: Bools, unlabelled: Bools
) -> None:
    """Mark as `UNSAMPLED` the unlabelled answers, and the same share of the model's failures.

    A failure needs no label. If all were kept, they would be too large a part of the sample.
    """
    labelled_share = labelled.sum() / (labelled.sum() + unlabelled.sum())
    failures = order[classes[order] == FAILED]
    failures_kept = round(labelled_share * len(failures))
    classes[failures[failures_kept:]] = UNSAMPLED
    classes[unlabelled] = UNSAMPLED


def _keep_labelled_beginning(
    classes: NDArray, order: Ints, labelled: Bools, unlabelled: Bools
) -> bool:
    """Mark as `UNSAMPLED` all from the first unlabelled answer on, in the shuffled order.

    Returns:
        Whether the beginning is long enough to be a sample. If it is not, nothing is changed.
    """
    first_gap = int(unlabelled[order].argmax())
    beginning, rest = order[:first_gap], order[first_gap:]
    sample_size = int(labelled[beginning].sum())
    labelled_share_of_rest = labelled[rest].sum() / (labelled | unlabelled)[rest].sum()
    chance_of_no_gap_by_luck = labelled_share_of_rest**sample_size
    if sample_size < _FEWEST_IN_SAMPLE or chance_of_no_gap_by_luck > _MOST_LUCK:
        return False
    # Missing answers, and those that await the judge, are lacking wherever they stand.
    stays_lacking = (classes[rest] == LACKING) & ~unlabelled[rest]
    classes[rest[~stays_lacking]] = UNSAMPLED
    return True
