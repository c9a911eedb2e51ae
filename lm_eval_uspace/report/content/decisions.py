"""The report's section on what share of the answers each score could keep at a given risk.

`kept_in_hindsight` computes a `HindsightResult` for a scope. `result.kept[score][i]` is the share
of answers that the score keeps at the risk `RISKS[i]`. The risks are 2%, 5%, 10% and 20%.

The fitted score `combined` *states* a probability that an answer is wrong. `result.reliability`
says how well these probabilities match the observed error rates, which is called *calibration*. It
is None if `combined` was not fitted.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from lm_eval_uspace.analysis.numbers.decisions import RISKS, HindsightResult, kept_in_hindsight
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import COMBINED, fitted_names
from lm_eval_uspace.report.content.document import Plot, ReportTable, TableEntry
from lm_eval_uspace.report.content.drawing import BLUE, GREY, small_figure
from lm_eval_uspace.report.content.shown import filter_by_show
from lm_eval_uspace.report.content.tallies import count_out_of, count_with_noun, median_and_range
from lm_eval_uspace.report.content.topic import PerTaskCsv, Rows, per_task_topic
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import percent, percent_with_symbol

_INTRODUCTION = (
    "Keep the answers with the lowest scores, and hand the rest to a person. The risk is the share "
    "of wrong answers among those kept. The thresholds here are chosen in hindsight, on the same "
    "answers, so the results are optimistic and may not hold on new answers. `uspace calibrate "
    "PATH --risk 0.1` finds a threshold whose risk holds on new answers. This analysis is not in "
    "the U-Space paper."
)
# The remark that tables put after the name of a fitted score, which is trained on graded answers.
NEEDS_LABELS = "(needs labels)"
# A kept share below this is reported as "next to none", because even a useless score can keep a few
# right answers by luck.
_NEXT_TO_NONE = 0.02
# The text quotes the result at a risk of 10%, or at 20% if next to none are kept at 10%.
_QUOTED_INDEX = RISKS.index(0.1)
_FALLBACK_INDEX = RISKS.index(0.2)


def _sentences(scope: Scope, result: HindsightResult) -> Iterator[str]:
    """Answer the section's question, "Which answers could be kept?", by naming the best score."""
    if _keeps_next_to_none(result):
        # The share of the scored answers that is wrong. The scope has one cell for each seed.
        error_rate = np.mean([cell.wrong[cell.scored].mean() for cell in scope.cells])
        highest_risk = RISKS[-1]
        yield (
            f"Next to none. {percent(error_rate)}% of the answers are wrong, and no score could "
            f"keep even {percent_with_symbol(_NEXT_TO_NONE)} of all answers with at most "
            f"{percent_with_symbol(highest_risk)} wrong."
        )
        return
    keeps_enough = _most_kept_at_quoted_risk(result) >= _NEXT_TO_NONE
    risk_index = _QUOTED_INDEX if keeps_enough else _FALLBACK_INDEX
    kept = {name: shares[risk_index] for name, shares in result.kept.items()}
    best = max(kept, key=lambda name: kept[name])
    yield (
        f"At a risk of {percent_with_symbol(RISKS[risk_index])}, {score_title(best)} could keep "
        f"the most: {percent(kept[best])}% of the answers, in hindsight."
    )


def _summary(results: Mapping[Scope, HindsightResult]) -> Iterator[str]:
    """Summarise the kept shares of all scopes, using each scope's best score."""
    most_kept = {scope: _most_kept_at_quoted_risk(result) for scope, result in results.items()}
    # `median_and_range` gives percentages, as in "64.0 (range 50.1 to 77.0)".
    yield (
        f"At a risk of {percent_with_symbol(RISKS[_QUOTED_INDEX])}, the score that keeps most "
        f"could keep a median of {median_and_range(most_kept.values())} percent of the answers, "
        f"over {count_with_noun(results)} and in hindsight."
    )
    hopeless = [scope for scope, share in most_kept.items() if share < _NEXT_TO_NONE]
    if hopeless:
        yield f"Next to none could be kept at that risk in {count_out_of(hopeless, results)}."


def _most_kept_at_quoted_risk(result: HindsightResult) -> float:
    """Return the largest share of answers that any score keeps at a risk of 10%."""
    return max(shares[_QUOTED_INDEX] for shares in result.kept.values())


def _keeps_next_to_none(result: HindsightResult) -> bool:
    """Return whether every score keeps next to none of the answers at every risk."""
    return max(max(shares) for shares in result.kept.values()) < _NEXT_TO_NONE


def _tables(scope: Scope, result: HindsightResult) -> Iterator[ReportTable]:
    """Yield the table of kept shares and the table of calibration, each only if it has content."""
    if not _keeps_next_to_none(result):
        header = ["Score"] + [f"Risk {percent_with_symbol(risk)}" for risk in RISKS]
        fitted = fitted_names(scope.cells)
        rows = []
        # `scope.show` lists the scores that the user wants to see. None means all scores.
        for name in filter_by_show(scope.show, result.kept):
            shares = result.kept[name]
            title = TableEntry(score_title(name), NEEDS_LABELS if name in fitted else "")
            rows.append([title] + [TableEntry(percent(share)) for share in shares])
        caption = "In percent of all answers, including failed ones, such as truncated answers."
        yield ReportTable(f"Answers that could be kept: {scope.name}", header, rows, caption)
    reliability = result.reliability
    if reliability:
        # The Brier score is the mean squared difference between a stated probability and the
        # outcome, 0 or 1. The calibration error is the mean gap between stated and observed rates.
        values = {
            "Brier score": reliability.brier,
            "Brier score of always predicting the overall error rate": reliability.constant_brier,
            "Calibration error": reliability.error,
        }
        row = [score_title(COMBINED)] + [f"{value:.3f}" for value in values.values()]
        caption = "From 0 to 1, and lower is better."
        yield ReportTable(f"Calibration: {scope.name}", ["Score", *values], [row], caption)


def _plots(_scope: Scope, result: HindsightResult) -> Iterator[Plot]:
    """Yield the reliability diagram of `combined`, if it was fitted."""
    reliability = result.reliability
    if not reliability:
        return
    figure, axes = small_figure()
    axes.plot([0, 100], [0, 100], ":", color=GREY, label="perfect")
    # The answers are binned by `combined`. For each bin, `stated` is the mean of `combined`,
    # `observed` is the share of wrong answers, and `n` is the number of answers.
    stated = 100 * reliability.stated
    observed = 100 * reliability.observed
    axes.plot(stated, observed, color=BLUE, label="Combined")
    # The areas grow with the bin's size, from 6 to 66 square points.
    dot_areas = 6 + 60 * reliability.n / reliability.n.max()
    axes.scatter(stated, observed, s=dot_areas, c=BLUE)
    axes.set(xlabel="Stated chance of being wrong (%)", ylabel="Wrong (%)")
    figure.legend(loc="upper center", ncols=2)
    caption = (
        "The chance of being wrong that Combined states, against the share that is wrong. A larger "
        "dot stands for more answers."
    )
    yield Plot("reliability", caption, figure)


def _risk_rows(result: HindsightResult) -> Rows:
    for name, shares in result.kept.items():
        for risk, share in zip(RISKS, shares, strict=True):
            yield [name, risk, share]


def _calibration_rows(result: HindsightResult) -> Rows:
    reliability = result.reliability
    if not reliability:
        return
    bins = zip(reliability.n.tolist(), reliability.stated, reliability.observed, strict=True)
    for count, stated, observed in bins:
        yield [count, stated, observed, reliability.brier, reliability.error]


# `measure` runs once for each model and task, and the other functions present its results.
KEPT_ANSWERS = per_task_topic(
    question="Which answers could be kept?",
    text=[_INTRODUCTION],
    measure=kept_in_hindsight,
    sentences=_sentences,
    summary=_summary,
    tables=_tables,
    results={
        "risks": PerTaskCsv("score,risk,kept", _risk_rows),
        "calibration": PerTaskCsv("n,stated,observed,brier,calibration_error", _calibration_rows),
    },
    plots=_plots,
)
