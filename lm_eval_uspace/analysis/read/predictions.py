"""Find which of an item's answers agree with each other, and compute the score `disagreement`.

When the `AnswerTable` is built, predictions that mean the same get the same spelling. From then on,
they can be compared as plain text, both for `disagreement` and for a *vote*. A vote chooses the
most common prediction among an item's answers.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.read.raw_cell import NORMALISED_PREDICTION
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.grading.rules import cluster_predictions
from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.utils.grouping import group_by

# Give the report a title and a definition for the score that `with_agreement` computes.
register(
    Score(
        name=DISAGREEMENT,
        title="Disagreement",
        meaning="The share of the other answers to the same question that end in another "
        "prediction. It costs further samples.",
        source=OURS,
    )
)

# The largest share of right answers that may lack a prediction. A vote counts such answers as
# wrong, so with more of them its accuracy would be too low.
_MAX_SHARE_WITHOUT_PREDICTION = 0.05
# A number as people write it, such as `1000`, `-0.50` or `$1,000.` at the end of a sentence. The
# three branches of `whole` match `1,000`, `1000`, and the empty text before the point in `.5`.
_WRITTEN_NUMBER = re.compile(
    r"""
    (?P<sign> [+-]? ) \$?
    (?P<whole> [1-9][0-9]{0,2} (?:,[0-9]{3})+ | [0-9]+ | (?=\.[0-9]) )
    (?P<fraction> \.[0-9]+ )?
    \.?
    """,
    re.VERBOSE,
)


def are_independent_samples(cells: Sequence[ScoredCell]) -> bool:
    """Return whether the cells of one model and task hold several independent answers per item.

    It must also be possible to match the cells' answers to each other, by id or by question text.
    """
    # Under greedy decoding, every seed gives the same answers.
    is_greedy = any(cell.info.is_greedy for cell in cells)
    return len(cells) > 1 and all(cell.can_be_matched for cell in cells) and not is_greedy


def can_vote(cells: Sequence[ScoredCell]) -> bool:
    """Return whether the cells of one model and task allow a vote.

    They must hold independent samples and at least one prediction to vote on. In addition, nearly
    all their right answers, if they have any, must have a prediction.
    """
    if not (are_independent_samples(cells) and _has_predictions(cells)):
        return False
    right_predictions = np.concatenate(
        [cell.predictions[cell.scored & ~cell.wrong] for cell in cells]
    )
    n_missing = (right_predictions == "").sum()
    return bool(n_missing <= _MAX_SHARE_WITHOUT_PREDICTION * len(right_predictions))


def with_agreement(table: AnswerTable, notes: list[str]) -> AnswerTable:
    """Return the table with equal predictions spelt alike, and with the score `disagreement`.

    Only the cells of a model and task that pass `can_vote` are changed. A cell that came with its
    own column `disagreement` keeps those values. If a model and task has independent samples and
    some predictions, but too few for a vote, a note for the report is appended to `notes`. Without
    any prediction, as on a free-text task, no vote is expected, and there is no note.
    """
    predictions = table.rows[columns.PREDICTION].copy()
    disagreements: dict[ScoredCell, dict[str, Floats]] = {}
    nonempty_cells = [cell for cell in table.cells if cell.ids]
    for (model, task), cells in group_by(nonempty_cells, lambda c: (c.model, c.task)).items():
        if can_vote(cells):
            rows = pd.concat([cell.rows for cell in cells])
            spelt_alike = columns.text_column(_spell_alike(rows), rows.index)
            predictions[rows.index] = spelt_alike
            values = _disagreement(rows[columns.MATCHED_ID], spelt_alike)
            has_values = values.notna().any()  # False if every item has only one answer.
            for cell in cells:
                if has_values and DISAGREEMENT not in cell.info.scores:
                    disagreements[cell] = {DISAGREEMENT: values[cell.rows.index].to_numpy()}
        elif are_independent_samples(cells) and _has_predictions(cells):
            notes.append(
                f"{model}, {task} has no votes and no disagreement, since many of its right "
                "answers are free text with no prediction."
            )
    table = table.with_scores(disagreements)
    return replace(table, rows=table.rows.assign(**{columns.PREDICTION: predictions}))


def _has_predictions(cells: Sequence[ScoredCell]) -> bool:
    return any((cell.predictions != "").any() for cell in cells)


def _spell_alike(rows: pd.DataFrame) -> list[str]:
    """Return the rows' predictions, with one spelling for an item's equivalent predictions.

    The first spelling is used: "1,000", "1000" and "7" become "1,000", "1,000" and "7".
    """
    predictions = rows[columns.PREDICTION].tolist()
    matched_ids = rows[columns.MATCHED_ID].tolist()
    # Each prediction in the form that a built-in task's metric compares, such as "1000" for
    # "$1,000". Empty for the answers to other tasks.
    metric_keys = rows[NORMALISED_PREDICTION].tolist()
    stored_answers = rows[columns.STORED_ANSWER].tolist()
    is_right = (~rows[columns.WRONG]).tolist()
    is_graded = (rows[columns.STATUS] == columns.SCORED).tolist()
    rows_with_prediction = [row for row, prediction in enumerate(predictions) if prediction]
    for item_rows in group_by(rows_with_prediction, lambda row: matched_ids[row]).values():
        texts = [predictions[row] for row in item_rows]
        # We need the stored answer only for the item's kind, so any of the item's rows will do.
        # Only run folders store answers. For a score table or a log, `answer` is None.
        answer = stored_answers[item_rows[0]]
        # Predictions with equal keys mean the same. Maths is compared as the grader compares it, a
        # built-in task's predictions as its metric does, and anything else as text or number.
        keys: Sequence[object]
        if answer and answer.item.kind == "math":
            keys = cluster_predictions("math", texts)
        elif all(metric_keys[row] for row in item_rows):
            keys = [metric_keys[row] for row in item_rows]
        else:
            verdicts = {predictions[row]: is_right[row] for row in item_rows if is_graded[row]}
            keys = _keys_by_value(texts, verdicts)
        first_spelling: dict[object, str] = {}
        for row, key in zip(item_rows, keys, strict=True):
            predictions[row] = first_spelling.setdefault(key, predictions[row])
    return predictions


def _keys_by_value(texts: Sequence[str], verdicts: dict[str, bool]) -> list[object]:
    """Return a key for each prediction: its value if it is a number, and otherwise its text.

    For example, "7" and "7.0" normally share a key. But if one was graded right and the other
    wrong, the grader does not treat them as equal, so each keeps its text as its key.

    Args:
        texts: The predictions for one item.
        verdicts: For each spelling that was graded, whether it was right.
    """
    values = {text: as_number(text) for text in set(texts)}
    graded_right = {values[text] for text, is_right in verdicts.items() if is_right}
    graded_wrong = {values[text] for text, is_right in verdicts.items() if not is_right}
    disputed = graded_right & graded_wrong
    return [text if values[text] in disputed else values[text] for text in texts]


def as_number(text: str) -> Decimal | str:
    """Return the number that a text spells, or the text itself if it is not a number."""
    number = _WRITTEN_NUMBER.fullmatch(text)
    if not number:
        return text
    return Decimal(number["sign"] + number["whole"].replace(",", "") + (number["fraction"] or ""))


def _disagreement(item_ids: pd.Series, predictions: pd.Series) -> pd.Series:
    """Compute for each answer the share of its item's other answers with another prediction.

    An answer without a prediction agrees with no other. The value is NaN for an item's only answer.
    """
    # `transform("size")` gives each answer the size of its group, and `- 1` excludes the answer.
    # The groups are first the items, and then the pairs of item and prediction.
    n_others = item_ids.groupby(item_ids).transform("size") - 1
    n_agreeing = item_ids.groupby([item_ids, predictions]).transform("size") - 1
    n_agreeing = n_agreeing.where(predictions != "", 0)
    n_others_or_nan = n_others.where(n_others > 0)
    return (1 - n_agreeing / n_others_or_nan).astype(np.float64)
