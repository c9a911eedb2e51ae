"""Decide how each answer enters the results. No other code makes this decision.

Answers rarely go missing at random: long ones end late or hit the budget, and are more often wrong.
So `classify` puts each answer of a cell in exactly one class, when the `AnswerTable` is built.
Every result then treats a class in the same way:

- `SCORED` answers have a verdict, and enter every result.
- `FAILED` answers are the model's own failures. A comparison is computed twice: without them, and
  with them counted as wrong. A gate counts a failed answer as wrong if the gate would keep it.
- `UNDECIDED` answers are those that a string rule could not settle. A comparison is computed with
  all of them right, and again with all of them wrong. A gate counts them as wrong.
- `LACKING` answers are missing, or have no verdict yet. If over 1% of a cell's answers are lacking,
  accuracy is given only as a range, no comparison gets a verdict, and no gate is made.
- `UNSAMPLED` answers occur when only a random sample of a cell was labelled. They lie outside that
  sample, and enter no result.

Labels are *biased* if the labelled answers differ systematically from the unlabelled ones.
An example is a cell in which mostly the short answers were labelled.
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

# The reasons why an answer has the status `ungraded`. `UNDECIDED` is both a class and a reason.
# A report saves these strings in its items.csv, which can be read back, so they must not change.
NO_JUDGE_VERDICT = "no_judge_verdict"
"""A string rule was unsure of the answer, and the judge has not graded it yet."""
NO_TASK_VERDICT = "no_task_verdict"
"""lm-eval grades a built-in task at the end of the run, and has not graded this answer."""
NO_LABEL = "no_label"
"""The reason for an answer that awaits a person's label, as when its item has no gold."""
BIASED_LABELS = "biased_labels"
"""The answer has no label, and the existing labels of its cell are biased."""
UNLABELLED = (NO_LABEL, BIASED_LABELS, NO_TASK_VERDICT)
"""The reasons that make an answer *unlabelled*: neither a person nor a rule has graded it."""
UNGRADED_REASONS = (UNDECIDED, NO_JUDGE_VERDICT, *UNLABELLED)

TO_LABEL_FILE = "to_label.csv"
"""The file in which a report offers a random sample to label."""
OFFERED_LABELS = 500
"""How many answers of a cell go into that file.

With 500 labels, the 95% interval of the accuracy reaches about 4 percentage points to each side.
"""

# If a cell's labels are biased and more than this share of its answers is lacking, no score is
# measured. The limit is generous so that a published table with some blank verdicts stays usable.
_MAX_LACKING_SHARE_IF_BIASED = 0.25
# The limits for accepting a labelled prefix as a random sample. See `_keep_labelled_prefix`.
_MIN_LABELS_IN_PREFIX = 100
_MAX_CHANCE_OF_ACCIDENTAL_PREFIX = 0.001

_LACKING_PHRASES = {
    MISSING: "are missing",
    NO_JUDGE_VERDICT: "lack the judge's verdict",
    NO_TASK_VERDICT: "lack their task's verdict",
    NO_LABEL: "lack a label",
}
_REMEDIES = {
    MISSING: "Run the same command again, or send those requests again and import the answers.",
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
    """Why the cell's labels are biased. Empty if they are unbiased, or a random sample is used."""

    @property
    def size(self) -> int:
        """The number of lacking answers."""
        return self.counts.total()

    @property
    def is_large(self) -> bool:
        """Whether so many answers are lacking that no comparison gets a verdict."""
        return self.size > MAX_MISSING_SHARE * self.total

    @property
    def is_too_biased_to_measure(self) -> bool:
        """Whether the labels are biased, and so sparse that no score is measured on them.

        If fewer labels are lacking, the scores are measured on the labelled answers despite the
        bias. Even then no comparison gets a verdict, as long as the shortfall `is_large`.
        """
        return bool(self.label_bias) and self.size > _MAX_LACKING_SHARE_IF_BIASED * self.total


class Classification(NamedTuple):
    """What `classify` decides for one cell."""

    rows: pd.DataFrame
    """The cell's rows, with each answer's class in the column `COUNTS_AS`."""
    shortfall: Shortfall


def classify(
    rows: pd.DataFrame,
    scores: Iterable[str],
    origins: LabelOrigins | None = None,
    alpha: float = ALPHA,
) -> Classification:
    """Put each answer of one cell in its class.

    Unlabelled answers are `LACKING` at first. If over 1% of the cell (`MAX_MISSING_SHARE`) is
    lacking, we look for a random sample among the labelled answers, and mark the answers outside it
    as `UNSAMPLED`:

    1. If the labels show no bias, the sample is all labelled answers.
    2. Otherwise, the sample is the answers that precede the first unlabelled one in the shuffled
       order, if there are enough. Labelling the answers from `rows_to_label` gives such a prefix.

    Args:
        rows: The cell's rows, the missing answers included.
        scores: The names of the scores for the bias test. The labels are biased if one of these
            scores predicts which answers have a label.
        origins: Where the labels came from, if that is known.
        alpha: The significance level of the bias test. See `alpha_per_cell`.
    """
    status = rows[columns.STATUS].to_numpy()
    reasons = rows[columns.WHY_UNGRADED].to_numpy().copy()
    classes = np.full(len(rows), LACKING, dtype=object)
    classes[status == columns.SCORED] = SCORED
    classes[rows[columns.STATUS].isin(columns.FAILURE_STATUSES).to_numpy()] = FAILED
    classes[reasons == UNDECIDED] = UNDECIDED

    # For sampling, a rule's result counts as a label, even if it is "undecided". An answer that is
    # failed, missing or awaiting the judge is neither labelled nor unlabelled.
    unlabelled = rows[columns.WHY_UNGRADED].isin(UNLABELLED).to_numpy()
    labelled = (classes == SCORED) | (classes == UNDECIDED)
    lacks_many_answers = (classes == LACKING).sum() > MAX_MISSING_SHARE * len(rows)
    unresolved_bias = ""
    if lacks_many_answers and unlabelled.any() and labelled.any():
        order = _shuffled_rows(rows)
        bias = find_label_bias(rows, scores, origins, labelled, unlabelled, alpha)
        # Rows that are read back from a report's items.csv have no `origins`, so the test can miss
        # a bias that the earlier report found.
        earlier_report_found_bias = (rows[columns.WHY_UNGRADED] == BIASED_LABELS).any()
        if not bias and earlier_report_found_bias:
            bias = "an earlier report on these rows found the bias"
        if not bias:
            _keep_labelled_sample(classes, order, labelled, unlabelled)
        else:
            # The labels as a whole are biased, even if a prefix of them is a random sample.
            reasons[reasons == NO_LABEL] = BIASED_LABELS  # This records the bias in items.csv.
            has_random_sample = _keep_labelled_prefix(classes, order, labelled, unlabelled)
            if not has_random_sample:
                unresolved_bias = bias

    # A lacking answer is either ungraded, for the reason that its row gives, or missing.
    lacking_reasons = np.where(status == UNGRADED, reasons, MISSING)[classes == LACKING]
    # `BIASED_LABELS` is counted as `NO_LABEL`, because the remedy for both is to add labels.
    counts = Counter(NO_LABEL if why == BIASED_LABELS else why for why in lacking_reasons)
    new_columns = {
        columns.COUNTS_AS: columns.text_column(classes, rows.index),
        columns.WHY_UNGRADED: columns.text_column(reasons, rows.index),
    }
    shortfall = Shortfall(counts, total=len(rows), label_bias=unresolved_bias)
    return Classification(rows.assign(**new_columns), shortfall)


def alpha_per_cell(cell_rows: Iterable[pd.DataFrame]) -> float:
    """Return the `alpha` for `classify`, given the rows of each cell in a table.

    If the bias test flags one cell, no comparison for that cell's model gets a verdict. A large
    report would nearly always have such a false alarm at the usual level of 5%. So the level is
    divided by the number of cells with unlabelled answers (a Bonferroni correction).
    """
    n_tested = sum(rows[columns.WHY_UNGRADED].isin(UNLABELLED).any() for rows in cell_rows)
    return ALPHA / max(int(n_tested), 1)


def rows_to_label(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the first unlabelled answers in a cell's shuffled order, which are a random sample."""
    # Answers with `NO_TASK_VERDICT` need no person, since running lm-eval again will grade them.
    unlabelled = rows[rows[columns.WHY_UNGRADED].isin((NO_LABEL, BIASED_LABELS))]
    return unlabelled.iloc[_shuffled_rows(unlabelled)[:OFFERED_LABELS]]


def describe_shortfall(shortfalls: Sequence[Shortfall]) -> str:
    """Return a clause that says which answers are lacking, and how that biases the rest."""
    counts = sum((shortfall.counts for shortfall in shortfalls), Counter[str]())
    total = sum(shortfall.total for shortfall in shortfalls)
    phrases = [phrase for reason, phrase in _LACKING_PHRASES.items() if counts[reason]]
    clause = f"{counts.total():,} of {total:,} answers {' or '.join(phrases)}"
    for shortfall in shortfalls:
        if shortfall.label_bias:
            return f"{clause}, and the labelled ones are a biased sample: {shortfall.label_bias}"
    # These two reasons do not affect answers at random. Long answers end last, so they are the
    # first to go missing, and the judge gets only the answers that a string rule is unsure of.
    if counts[MISSING] or counts[NO_JUDGE_VERDICT]:
        return f"{clause}, and those tend to be long and wrong"
    return clause


def describe_remedy(shortfalls: Sequence[Shortfall]) -> str:
    """Return the sentences that tell the user how to supply the lacking answers."""
    # Only a large shortfall withholds verdicts. If there is one, we give no advice on small ones.
    large = [shortfall for shortfall in shortfalls if shortfall.is_large]
    to_remedy = large if large else shortfalls
    reasons = {reason for shortfall in to_remedy for reason in shortfall.counts}
    return " ".join(remedy for reason, remedy in _REMEDIES.items() if reason in reasons)


def _shuffled_rows(rows: pd.DataFrame) -> Ints:
    """Return the rows' positions in the shuffled order of their ids."""
    sort_keys = [shuffle_key(item_id) for item_id in rows[columns.ID]]
    positions = sorted(range(len(rows)), key=lambda position: sort_keys[position])
    return np.array(positions, dtype=np.intp)


def _keep_labelled_sample(
    classes: NDArray, order: Ints, labelled: Bools, unlabelled: Bools
) -> None:
    """Use the labelled answers as the sample, and mark the unlabelled ones as `UNSAMPLED`.

    Failed answers need no label, so they are sampled here at the same rate. If 10% of the other
    answers are labelled, the first 10% of the failed ones are kept and the rest become `UNSAMPLED`.
    Keeping them all would overweight them tenfold.

    `classes` is changed in place. `order` holds the rows' positions in the shuffled order.
    """
    labelled_share = labelled.sum() / (labelled.sum() + unlabelled.sum())
    failures = order[classes[order] == FAILED]
    failures_kept = round(labelled_share * len(failures))
    classes[failures[failures_kept:]] = UNSAMPLED
    classes[unlabelled] = UNSAMPLED


def _keep_labelled_prefix(
    classes: NDArray, order: Ints, labelled: Bools, unlabelled: Bools
) -> bool:
    """Try to use the labelled prefix as the sample, and mark the later answers as `UNSAMPLED`.

    The *prefix* is the answers that precede the first unlabelled one in the shuffled order. It is a
    random sample if the user labelled it on purpose. But it can also arise by accident: if 99% of
    all answers have a label, 100 in a row often do. Such a prefix is as biased as the other labels.

    Returns:
        Whether the prefix is accepted as a sample. Only then is `classes` changed, in place.
    """
    first_unlabelled = int(unlabelled[order].argmax())  # `argmax` finds the first True.
    prefix, rest = order[:first_unlabelled], order[first_unlabelled:]
    sample_size = int(labelled[prefix].sum())
    labelled_share_of_rest = labelled[rest].sum() / (labelled | unlabelled)[rest].sum()
    # The chance of `sample_size` labelled answers in a row, if labels are as common as in `rest`.
    # The share leaves out the prefix, whose labels would raise it if they were added on purpose.
    chance_of_accident = labelled_share_of_rest**sample_size
    if sample_size < _MIN_LABELS_IN_PREFIX or chance_of_accident > _MAX_CHANCE_OF_ACCIDENTAL_PREFIX:
        return False
    # Sampling the labels does not make up for an answer that is missing or awaits the judge. As in
    # `_keep_labelled_sample`, such an answer stays `LACKING` even if it lies outside the sample.
    stays_lacking = (classes[rest] == LACKING) & ~unlabelled[rest]
    classes[rest[~stays_lacking]] = UNSAMPLED
    return True
