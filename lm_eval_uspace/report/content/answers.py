"""The table of all answers, packed for the page's script."""

import math

import numpy as np

from lm_eval_uspace.analysis.numbers.scopes import ScopeLayout
from lm_eval_uspace.analysis.scored import Answer, ScoredCell, score_names
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tables.csv_text import in_one_cell
from lm_eval_uspace.report.content.viewer import shown_traces
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import shortened

MOST_ANSWERS = 50_000
# Of all answers' texts together, and of all questions'. With both the page stays under 40 MB.
MOST_CHARACTERS = 10_000_000
LONGEST_TEXT = 8000
MOST_ALIASES = 50
_VERDICTS = {True: "right", False: "wrong", None: "no verdict"}


def answer_table(layout: ScopeLayout) -> Json:
    """answers.js names its parts, but for `limits`, which the page shows beneath the table."""
    cells, (picks, packed) = layout.cells, shown_traces(layout.tasks)
    total = sum(len(cell.ids) for cell in cells)
    step = -(-total // MOST_ANSWERS)
    chosen = [
        (number, cell, row)
        for number, cell in enumerate(cells)
        for row in range(len(cell.ids))
        if row % step == 0 or (cell, row) in packed
    ]
    answers = [cell.answers[row] if cell.answers else None for _, cell, row in chosen]
    shown = {item: _asked(item) for item in {one.item: None for one in answers if one}}
    asked = list(dict.fromkeys(shown.values()))
    places = {question: place for place, question in enumerate(asked)}
    longest = _longest([len(one.text) for one in answers if one])
    longest_question = _longest(
        [len(question) + sum(map(len, golds)) for question, golds, _ in asked]
    )
    names, reasons, rows = score_names(cells), dict[str, int](), []
    columns = {cell: np.column_stack([*map(cell.column, names)]) for cell in cells}
    for (number, cell, row), answer in zip(chosen, answers, strict=True):
        verdict = int(not cell.wrong[row]) if cell.scored[row] else None
        scores = [_number(value) for value in columns[cell][row].tolist()]
        rows.append([number, cell.ids[row], str(cell.status[row]), verdict, scores])
        if answer:
            reason = reasons.setdefault(_reason(cell, answer), len(reasons))
            rows[-1] += [places[shown[answer.item]], _ends(answer.text, longest), reason]
    index = {(cell, row): place for place, (_, cell, row) in enumerate(chosen)}
    data = {
        "cells": [[cell.model, cell.task, cell.seed] for cell in cells],
        "scores": [[name, title(name)] for name in names],
        "questions": [_question(*one, longest_question) for one in asked],
        "reasons": list(reasons),
        "rows": rows,
        "traces": {index[key]: trace for key, trace in packed.items()},
        "picks": [[group, [index[key] for key in keys]] for group, keys in picks.items()],
    }
    held = (
        f"all {total:,} answers"
        if step == 1
        else f"{len(rows):,} of {total:,} answers, evenly spread"
    )
    texts = (
        f" Answers are cut to {longest:,} characters, and questions to {longest_question:,}."
        * bool(asked)
    )
    limits = (
        f"This page holds {held}, and never more than about {MOST_ANSWERS:,}.{texts} "
        f"{len(packed):,} have their tokens too. The CSV files have every answer."
    )
    return data | {"limits": limits}


def _longest(sizes: list[int]) -> int:
    """The longest that texts may be, in round numbers, for all to fit in `MOST_CHARACTERS`."""
    limits = range(LONGEST_TEXT, 100, -100)
    return next((n for n in limits if np.minimum(sizes, n).sum() <= MOST_CHARACTERS), 100)


def _ends(text: str, limit: int) -> str:
    """The end is kept too, since that is mostly where the answer stands."""
    return (
        text if len(text) <= limit else f"{text[: limit // 3]} [...] {text[limit // 3 - limit :]}"
    )


def _asked(item: Item) -> tuple[str, tuple[str, ...], bool]:
    """The question, all that counts as right, and whether the first of those is the gold."""
    return in_one_cell(item.with_options), item.shown_golds, bool(item.gold)


def _question(question: str, golds: tuple[str, ...], has_gold: bool, limit: int) -> list[object]:
    shown = [shortened(gold, limit) for gold in golds[: 1 + min(MOST_ALIASES, limit // 20)]]
    return [_ends(question, limit), shown, len(golds), has_gold]


def _reason(cell: ScoredCell, answer: Answer) -> str:
    """Of the rule in use, and of any other that differs from it."""
    assert cell.facts
    used, sentences = answer.verdicts[cell.facts.rule], []
    for rule, one in {cell.facts.rule: used, **answer.verdicts}.items():
        why = [shortened(one.reason)] if one.reason not in ("", rule) else []
        if one.prediction and answer.item.kind != "short":
            why.insert(0, f'read as "{shortened(one.prediction, 60)}"')
        if (one is used and (why or one.correct is not None)) or one.correct != used.correct:
            because = f" ({'; '.join(why)})" if why else ""
            sentences.append(f"By {rule}: {_VERDICTS[one.correct]}{because}.")
    return " ".join(dict.fromkeys(sentences))


def _number(value: float) -> float | None:
    """JSON has no infinity, and the largest float sorts as it would."""
    return None if math.isnan(value) else float(f"{max(-1e308, min(1e308, value)):.6g}")
