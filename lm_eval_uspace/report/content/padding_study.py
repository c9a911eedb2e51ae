"""The report's section on `uspace study padding`: how scores react to filler text.

The study's result is a dictionary of the type `PaddingEffects`. Its key is the number of filler
tokens and a score's name. Its value is the AUROC with which that score separates padded answers
from unpadded ones, with a confidence interval. An *amount* is a number of filler tokens.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.studies import (
    LENS_SCORES,
    PaddingEffects,
    padding_study,
)
from lm_eval_uspace.report.content.charts import NO_VALUE, Chart, ChartRow, chart_figure
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.shown import filter_by_show
from lm_eval_uspace.report.content.tallies import outcome_sentences
from lm_eval_uspace.report.content.topic import PerTaskCsv, Rows, per_task_topic, value_and_bounds
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.grouping import group_by

_INTRODUCTION = (
    'Padding is filler text that counts upwards ("1, 2, 3, ..."). It is inserted at the end of '
    "the thinking, or before the answer if the model does not think. The answer is then scored "
    "again. Each number is the AUROC of padded against unpadded answers. An AUROC of 50 means that "
    "padding does not affect the score. Above 50, padding raises the score, and below 50, padding "
    "lowers it. A score that averages over tokens can move either way, since the filler's tokens "
    "may score higher or lower than the answer's. This protocol is not in the U-Space paper."
)
_RISES = "rises"
_FALLS = "falls"
_STAYS = "shows no clear change"
_TOO_FEW = "has too few answers for a verdict"
_CHANCE = 0.5  # The AUROC of a score that padding does not affect.
# The summary covers A-cone, U-Lens and two common scores that come from token probabilities.
_SUMMARY_SCORES = (*LENS_SCORES, "mean_nll", "msp")


def _amounts(effects: PaddingEffects) -> list[int]:
    """Return the distinct amounts in the order of `effects`, which has the least padding first."""
    return list(dict.fromkeys(tokens for tokens, _ in effects))


def _shown_names(scope: Scope, effects: PaddingEffects) -> list[str]:
    """Return the studied scores that the user's `--show` selects.

    Other sections also hide a score that duplicates another. This one does not, because two scores
    that are equal on the original answers can differ on the padded ones.
    """
    distinct_names = dict.fromkeys(name for _, name in effects)
    return filter_by_show(scope.show, distinct_names)


def _tables(scope: Scope, effects: PaddingEffects) -> Iterator[ReportTable]:
    """Yield a table with a row for each score, and a column for each amount of padding."""
    amounts = _amounts(effects)
    names = _shown_names(scope, effects)
    entries = {key: interval_entry(auroc) for key, auroc in effects.items()}
    rows: list[Sequence[TableEntry | str]] = []
    for name in names:
        # The entry stays blank if the score has no result for that amount.
        aurocs = [entries.get((tokens, name), TableEntry("")) for tokens in amounts]
        rows.append([score_title(name), *aurocs])
    # An AUROC's `n` counts the answers that have that score. All answers have the score `length`.
    rows.append(["Answers"] + [f"{effects[tokens, 'length'].n:,}" for tokens in amounts])
    header = ["Score"] + [f"{tokens:,} tokens" for tokens in amounts]
    caption = (
        "In percent, with 95% intervals. An answer that would no longer fit the model's context is "
        "left out."
    )
    yield ReportTable(f"Padded against unpadded: {scope.name}", header, rows, caption)


def _directions(effects: PaddingEffects) -> dict[str, str]:
    """Map each score to `_RISES`, `_FALLS`, `_STAYS` or `_TOO_FEW`, under the most padding."""
    largest = max(_amounts(effects))
    directions = {}
    for (tokens, name), auroc in effects.items():
        if tokens != largest:
            continue
        if math.isnan(auroc.low):  # There are too few answers for a confidence interval.
            directions[name] = _TOO_FEW
        elif auroc.low > _CHANCE:
            directions[name] = _RISES
        elif auroc.high < _CHANCE:
            directions[name] = _FALLS
        else:
            directions[name] = _STAYS
    return directions


def _sentences(scope: Scope, effects: PaddingEffects) -> Iterator[str]:
    """Say which scores the largest amount of padding raises, which it lowers, and which stay."""
    largest = max(_amounts(effects))
    directions = _directions(effects)
    names_by_direction = group_by(directions, lambda name: directions[name])
    titles = {direction: join_titles(names) for direction, names in names_by_direction.items()}
    opening = f"With {largest:,} tokens of padding"
    if set(titles) == {_TOO_FEW}:
        yield f"{opening}, there are too few answers to tell whether any score changes."
    else:
        yield f"{opening}, these scores rise: {titles.get(_RISES, 'none')}."
        yield f"These fall: {titles.get(_FALLS, 'none')}."
        yield f"These stay, with no clear change: {titles.get(_STAYS, 'none')}."
        if _TOO_FEW in titles:
            yield f"There are too few answers to tell for {titles[_TOO_FEW]}."
    studied = {name for _, name in effects}
    user_defined = {name for cell in scope.cells for name in cell.info.formulas}
    # `padding_study` omits a user-defined score that was added or changed after the study ran.
    left_out = [name for name in scope.scores if name in user_defined and name not in studied]
    if left_out:
        yield (
            f"The study lacks the current version of {join_titles(left_out)}. Run `uspace study "
            "padding` again to include it."
        )


def _summary(all_effects: Mapping[Scope, PaddingEffects]) -> Iterator[str]:
    """Yield sentences such as "With padding, U-Lens rises in 2 of 6 models", for a few scores."""
    by_scope = {scope: _directions(effects) for scope, effects in all_effects.items()}
    for name in _SUMMARY_SCORES:
        outcomes = {}
        for scope, directions in by_scope.items():
            if name in directions:
                outcomes[scope] = f"With padding, {score_title(name)} {directions[name]}"
        if outcomes:
            # `outcome_sentences` counts the scopes with each outcome, and adds "in 2 of 6 models".
            yield " ".join(outcome_sentences(outcomes))


def _plots(scope: Scope, effects: PaddingEffects) -> Iterator[Plot]:
    """Yield a plot with a row for each score, and a mark for each amount of padding."""
    amounts = _amounts(effects)
    rows = []
    for name in _shown_names(scope, effects):
        aurocs = [effects.get((tokens, name), NO_VALUE) for tokens in amounts]
        rows.append(ChartRow(score_title(name), aurocs))
    if not rows:
        return
    chart = Chart([f"{tokens:,} tokens" for tokens in amounts], rows)
    caption = (
        "AUROC of padded against unpadded answers, with 95% intervals. A mark to the right of the "
        "dotted line means that padding raises the score. To the left, padding lowers it."
    )
    yield Plot("padding", caption, chart_figure(chart), chart)


def _csv_rows(effects: PaddingEffects) -> Rows:
    for (tokens, score), auroc in effects.items():
        yield [tokens, score, *value_and_bounds(auroc)]


PADDING_STUDY = per_task_topic(
    question="How far does each score move when only the length changes?",
    text=[_INTRODUCTION],
    measure=padding_study,
    sentences=_sentences,
    summary=_summary,
    plots=_plots,
    tables=_tables,
    results={"padding": PerTaskCsv("tokens,score,value,low,high", _csv_rows)},
    most_in_terminal=math.inf,  # The terminal shows this section however many scopes there are.
)
