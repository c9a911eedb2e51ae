"""Several answers to one item: which of them agree, and the score `disagreement`.

When the `AnswerTable` is built, predictions that mean the same get the same spelling. From then on,
votes and `disagreement` can compare them as plain text.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.read.raw_cell import PREDICTION_KEY
from lm_eval_uspace.analysis.score_names import DISAGREEMENT
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.grading.rules import cluster_predictions
from lm_eval_uspace.scores.registry import OURS, Score, register
from lm_eval_uspace.utils.grouping import group_by

register(
    Score(
        DISAGREEMENT,
        "Disagreement",
        "The share of the other answers to the same question that end in another prediction. It "
        "costs further samples.",
        OURS,
    )
)

# The largest share of right answers that may lack a prediction. A vote counts such answers as
# wrong, so with more of them its accuracy would be too low.
_MOST_WITHOUT_PREDICTION = 0.05
# A number as people write it, such as `1000`, `-0.50` or `$1,000.` at the end of a sentence. The
# last branch of `whole` lets that part be empty if a fraction follows, as in `.5`.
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
    """Return whether the cells of one model and task are independent answers to known items."""
    # Under greedy decoding, every seed gives the same answers.
    is_greedy = any(cell.info.is_greedy for cell in cells)
    return len(cells) > 1 and all(cell.can_be_matched for cell in cells) and not is_greedy


def can_vote(cells: Sequence[ScoredCell]) -> bool:
    """Return whether the cells are samples, and nearly all right answers have a prediction."""
    if not (are_independent_samples(cells) and _has_predictions(cells)):
        return False
    of_right = np.concatenate([cell.predictions[cell.scored & ~cell.wrong] for cell in cells])
    return bool((of_right == "").sum() <= _MOST_WITHOUT_PREDICTION * len(of_right))


def with_agreement(table: AnswerTable, notes: list[str]) -> AnswerTable:
    """Return the table with equal predictions spelt alike, and with the score `disagreement`.

    Only the cells of a model and task that pass `can_vote` are changed. A cell that came with its
    own column `disagreement` keeps those values.
    """
    predictions = table.rows[columns.PREDICTION].copy()
    disagreements: dict[ScoredCell, dict[str, Floats]] = {}
    answered = [cell for cell in table.cells if cell.ids]
    for (model, task), cells in group_by(answered, lambda c: (c.model, c.task)).items():
        if can_vote(cells):
            rows = pd.concat([cell.rows for cell in cells])
            spelt_alike = columns.text_column(_spell_alike(rows), rows.index)
            predictions[rows.index] = spelt_alike
            values = _disagreement(rows[columns.MATCHED_ID], spelt_alike)
            for cell in cells:
                if values.notna().any() and DISAGREEMENT not in cell.info.scores:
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
    """Return the rows' predictions, each spelt as the first equal one among its item's answers."""
    predictions = rows[columns.PREDICTION].tolist()
    matched_ids = rows[columns.MATCHED_ID].tolist()
    metric_keys = rows[PREDICTION_KEY].tolist()
    stored = rows[columns.STORED_ANSWER].tolist()
    is_right = (~rows[columns.WRONG]).tolist()
    is_graded = (rows[columns.STATUS] == columns.SCORED).tolist()
    predicting = [row for row, prediction in enumerate(predictions) if prediction]
    for item_rows in group_by(predicting, lambda row: matched_ids[row]).values():
        texts = [predictions[row] for row in item_rows]
        # The record of a generated answer in a run folder, and None for a score table or a log. It
        # is needed only for the item's kind, which all these rows share.
        answer = stored[item_rows[0]]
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
    """Return a key for each prediction that is equal for equal texts and for the same number.

    Two spellings of a number stay apart if one was graded right and the other wrong, since the
    grader evidently does not take them as equal.

    Args:
        texts: The predictions for one item.
        verdicts: Whether each spelling was graded right, where it was graded.
    """
    values = {text: as_number(text) for text in set(texts)}
    graded_right = {values[text] for text, is_right in verdicts.items() if is_right}
    graded_wrong = {values[text] for text, is_right in verdicts.items() if not is_right}
    disputed = graded_right & graded_wrong
    return [text if values[text] in disputed else values[text] for text in texts]


def as_number(text: str) -> Decimal | str:
    """Return the number that a text spells, or the text itself if it is none."""
    number = _WRITTEN_NUMBER.fullmatch(text)
    if not number:
        return text
    return Decimal(number["sign"] + number["whole"].replace(",", "") + (number["fraction"] or ""))


def _disagreement(items: pd.Series, predictions: pd.Series) -> pd.Series:
    """Compute for each answer the share of its item's other answers with another prediction.

    A missing prediction differs from all. The value is NaN for an item's only answer.
    """
    other_answers = items.groupby(items).transform("size") - 1
    agreeing = items.groupby([items, predictions]).transform("size") - 1
    agreeing = agreeing.where(predictions != "", 0)
    return (1 - agreeing / other_answers.where(other_answers > 0)).astype(np.float64)
