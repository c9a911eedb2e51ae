"""Build the JSON data behind the page's searchable table of all answers.

The data is embedded in report.html, where templates/answers.js reads it. To keep the page small,
long texts are cut, and a very large set of answers is sampled. Values that repeat (cells, questions
and grading reasons) are stored once, and are referred to by their index.
"""

import math
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell, StoredAnswer
from lm_eval_uspace.analysis.numbers.scopes import ScopeLayout
from lm_eval_uspace.analysis.score_names import score_names
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tables.csv_text import fit_spreadsheet_cell
from lm_eval_uspace.report.content.viewer import shown_traces
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import truncate_text

MOST_ANSWERS = 50_000
# The answers on the page may have this many characters in total, and so may the questions. These
# limits keep the page under 40 MB.
MOST_CHARACTERS = 10_000_000
# With more than `MOST_ANSWERS` answers, the page holds only a sample, with these smaller limits.
_SAMPLE_ANSWERS = 20_000
_SAMPLE_SCORE_VALUES = 300_000  # The number of answers times the number of scores.
_SAMPLE_CHARACTERS = 2_000_000
# To stay within the limit on characters, long texts are cut to a length between these two.
LONGEST_LIMIT = 8000
SHORTEST_LIMIT = 100
# A question lists at most this many aliases, besides its main gold.
MOST_ALIASES = 50
# An alias's typical length, used to estimate how many aliases fit within a question's length limit.
_CHARACTERS_PER_ALIAS = 20
# JSON has no infinity, so this number is written instead.
_LARGEST_FLOAT = 1e308
# A prediction that is shown in place of an answer's text is cut to this many characters.
_PREDICTION_LIMIT = 100
_VERDICT_WORDS = {True: "right", False: "wrong", None: "no verdict"}


class _Question(NamedTuple):
    """What the page shows of an item."""

    text: str
    golds: tuple[str, ...]
    """Every answer that counts as right."""
    has_main_gold: bool
    """Whether `golds[0]` is a main gold. Some data sets give only aliases, or no gold at all."""


def answer_table(layout: ScopeLayout) -> Json:
    """Return the data for the page's table of answers (not the analysis's DataFrame).

    Returns:
        A dictionary with these keys:
        cells: [model, task, seed] for each cell.
        scores: [name, title] for each score.
        questions: See `_pack_question`.
        reasons: The distinct explanations of verdicts.
        rows: For each answer, [cell index, item id, status, correct, scores, prediction].
            `correct` is 1 for right, 0 for wrong, and None for no verdict. If the answer's text is
            known, the page shows that text and not the prediction. `prediction` is then "", and
            three more fields follow: question index, text, reason index.
        traces: The tokens of the answers that `shown_traces` chose, by their index in `rows`.
        picks: [heading, indexes in `rows`] for each list of examples that the page suggests.
        limits: Sentences on what was left out, which the page shows above the table.
        is_sample: Whether some answers were left out.
    """
    cells = layout.cells
    # An answer's key is (cell, row index). `picks` maps a heading to the keys of its examples.
    # `traces` maps keys to token data. Every example in `picks` is also in `traces`.
    picks, traces = shown_traces(layout.tasks)
    total = sum(len(cell.ids) for cell in cells)
    names = score_names(cells)
    step = _sampling_step(total, n_scores=len(names))
    most_characters = MOST_CHARACTERS if step == 1 else _SAMPLE_CHARACTERS
    rows_by_cell = {cell: set(range(0, len(cell.ids), step)) for cell in cells}
    for cell, row in traces:  # These answers, and so all the picks, are always in the sample.
        rows_by_cell[cell].add(row)
    shown = []  # The key of each answer on the page, in the page's order.
    for cell, cell_rows in rows_by_cell.items():
        shown += [(cell, row) for row in sorted(cell_rows)]

    # A cell from a score table may have no answer texts.
    answers = [cell.answers[row] for cell, row in shown if cell.answers]
    distinct_items = dict.fromkeys(answer.item for answer in answers)
    question_by_item = {item: _question(item) for item in distinct_items}
    # Different items can show the same question, for example if only their wording differs.
    questions = list(dict.fromkeys(question_by_item.values()))
    question_indexes = {question: index for index, question in enumerate(questions)}
    answer_limit = _length_limit([len(answer.text) for answer in answers], most_characters)
    question_lengths = [len(each.text) + sum(map(len, each.golds)) for each in questions]
    question_limit = _length_limit(question_lengths, most_characters)

    reason_indexes: dict[str, int] = {}
    fields_per_answer = []  # In the same order as `shown`.
    for cell_index, cell in enumerate(cells):
        fields_per_answer += _basic_fields(cell, cell_index, sorted(rows_by_cell[cell]), names)
    for (cell, row), fields in zip(shown, fields_per_answer, strict=True):
        if cell.answers:  # Add the three fields that only an answer with a text has.
            answer = cell.answers[row]
            reason = _explain_verdict(cell, answer)
            if reason not in reason_indexes:
                reason_indexes[reason] = len(reason_indexes)
            fields.append(question_indexes[question_by_item[answer.item]])
            fields.append(_cut_middle(answer.text, answer_limit))
            fields.append(reason_indexes[reason])

    page_index_by_key = {key: index for index, key in enumerate(shown)}
    pick_lists = []
    for heading, keys in picks.items():
        pick_lists.append([heading, [page_index_by_key[key] for key in keys]])

    limits = f"This page holds all {total:,} answers."
    if step > 1:
        limits = (
            f"This page holds {len(shown):,} of {total:,} answers: one in {step:,} of each model, "
            "task and seed, in the order of their ids. The search finds only those. All results "
            "use every answer, and items.csv lists them all."
        )
    if questions:
        limits += f" Answers are cut to {answer_limit:,} characters, "
        limits += f"and questions to {question_limit:,}."
    if traces:
        limits += f" {len(traces):,} have their tokens too."
    return {
        "cells": [[cell.model, cell.task, cell.seed] for cell in cells],
        "scores": [[name, score_title(name)] for name in names],
        "questions": [_pack_question(question, question_limit) for question in questions],
        "reasons": list(reason_indexes),
        "rows": fields_per_answer,
        "traces": {page_index_by_key[key]: trace for key, trace in traces.items()},
        "picks": pick_lists,
        "limits": limits,
        "is_sample": step > 1,
    }


def _sampling_step(total: int, n_scores: int) -> int:
    """Return n such that the page holds every n-th answer."""
    if total <= MOST_ANSWERS:
        return 1
    answers_whose_scores_fit = _SAMPLE_SCORE_VALUES / n_scores
    sample_size = min(_SAMPLE_ANSWERS, answers_whose_scores_fit)
    sample_size = min(sample_size, MOST_ANSWERS)  # This matters only when a test lowers the limit.
    return math.ceil(total / sample_size)


def _basic_fields(
    cell: ScoredCell, cell_index: int, rows: list[int], score_columns: list[str]
) -> list[list[object]]:
    """Return [cell index, item id, status, correct, scores, prediction] for some rows of a cell."""
    statuses = cell.status
    predictions = cell.predictions
    score_values = np.column_stack([cell.column(name)[rows] for name in score_columns]).tolist()
    fields: list[list[object]] = []
    for row, values in zip(rows, score_values, strict=True):
        correct = int(not cell.wrong[row]) if cell.has_verdict[row] else None
        scores = [_json_number(value) for value in values]
        prediction = "" if cell.answers else truncate_text(predictions[row], _PREDICTION_LIMIT)
        fields.append([cell_index, cell.ids[row], str(statuses[row]), correct, scores, prediction])
    return fields


def _length_limit(lengths: list[int], most_characters: int) -> int:
    """Return the length to which texts must be cut so that they total at most `most_characters`.

    The result is a multiple of 100. It is `SHORTEST_LIMIT` if even that length does not fit.
    """
    for limit in range(LONGEST_LIMIT, SHORTEST_LIMIT, -100):
        if np.minimum(lengths, limit).sum() <= most_characters:
            return limit
    return SHORTEST_LIMIT


def _cut_middle(text: str, limit: int) -> str:
    """Remove a long text's middle. The end usually has the result, so more of the end is kept."""
    if len(text) <= limit:
        return text
    n_start = limit // 3
    n_end = limit - n_start
    return f"{text[:n_start]} [...] {text[-n_end:]}"


def _question(item: Item) -> _Question:
    return _Question(
        # Start from the same text as the report's CSV files: the question with any passage and
        # earlier messages, cleaned to fit a spreadsheet.
        text=fit_spreadsheet_cell(item.question_with_background),
        golds=item.readable_golds,
        has_main_gold=bool(item.gold),
    )


def _pack_question(question: _Question, limit: int) -> list[object]:
    """Return [text, the first few golds, the number of golds, has_main_gold], with texts cut."""
    n_aliases = min(MOST_ALIASES, limit // _CHARACTERS_PER_ALIAS)
    golds = [truncate_text(gold, limit) for gold in question.golds[: 1 + n_aliases]]
    return [_cut_middle(question.text, limit), golds, len(question.golds), question.has_main_gold]


def _explain_verdict(cell: ScoredCell, answer: StoredAnswer) -> str:
    """Describe the verdict of the grading rule in use, and of each rule that disagrees with it."""
    used_verdict = answer.verdicts[cell.info.rule_in_use]
    # Move the rule in use to the front of the dict, so that its sentence comes first.
    verdicts = {cell.info.rule_in_use: used_verdict, **answer.verdicts}
    sentences = []
    for rule, verdict in verdicts.items():
        details = []
        # A short answer's prediction is just its text, which the page already shows.
        if verdict.prediction and answer.item.kind != "short":
            details.append(f'read as "{truncate_text(verdict.prediction, 60)}"')
        if verdict.reason not in ("", rule):  # A reason that only names the rule adds nothing.
            details.append(truncate_text(verdict.reason))
        if verdict is used_verdict:
            # The rule in use gets a sentence, unless that would be just "no verdict".
            is_worth_saying = bool(details) or verdict.correct is not None
        else:
            is_worth_saying = verdict.correct != used_verdict.correct
        if is_worth_saying:
            because = f" ({'; '.join(details)})" if details else ""
            sentences.append(f"By {rule}: {_VERDICT_WORDS[verdict.correct]}{because}.")
    return " ".join(sentences)


def _json_number(value: float) -> float | None:
    """Round a score to six significant digits, and replace the values that JSON cannot hold.

    NaN becomes None. An infinity becomes a huge float, which sorts in the same place.
    """
    if math.isnan(value):
        return None
    finite = max(-_LARGEST_FLOAT, min(_LARGEST_FLOAT, value))
    return float(f"{finite:.6g}")
