"""From scores to a decision: the share of the answers that each could keep."""

from collections.abc import Iterator

import numpy as np

from lm_eval_uspace.analysis.numbers.decisions import RISKS, HindsightResult, hindsight
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import COMBINED, fitted_names
from lm_eval_uspace.report.content.document import Plot, ReportTable, TableEntry
from lm_eval_uspace.report.content.drawing import BLUE, GREY, small_figure
from lm_eval_uspace.report.content.topic import Rows, Topic
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import confidence_level, percent

_INTRODUCTION = (
    "Keep the answers with the lowest scores, and hand the rest to a person. The risk is the share "
    "of wrong answers among those kept. These shares are hindsight on the same labels, so they "
    "flatter every score and promise nothing. `uspace calibrate PATH --risk 0.1` finds a threshold "
    "whose risk holds on new answers. This part is ours, and not the paper's."
)
NEEDS_LABELS = "(needs labels)"
# A smaller share is a handful of answers that happen to come first.
_NEXT_TO_NOTHING = 0.02


def _answer(scope: Scope, found: HindsightResult) -> Iterator[str]:
    if _keeps_nothing(found):
        wrong = np.mean([cell.wrong[cell.scored].mean() for cell in scope.cells])
        yield (
            f"Next to none. {percent(wrong)}% of the answers are wrong, and no score sets "
            f"apart even {confidence_level(_NEXT_TO_NOTHING)} of them with at most "
            f"{confidence_level(RISKS[-1])} wrong."
        )
        return
    best = [max(found.kept, key=lambda name: found.kept[name][n]) for n in range(len(RISKS))]
    place = next(n for n in (2, 3) if n == 3 or found.kept[best[n]][n] >= _NEXT_TO_NOTHING)
    yield (
        f"At a risk of {confidence_level(RISKS[place])}, {title(best[place])} could keep the most: "
        f"{percent(found.kept[best[place]][place])}% of the answers, in hindsight."
    )


def _keeps_nothing(found: HindsightResult) -> bool:
    return max(map(max, found.kept.values())) < _NEXT_TO_NOTHING


def _grids(scope: Scope, found: HindsightResult) -> Iterator[ReportTable]:
    header = ["Score", *(f"Risk {confidence_level(risk)}" for risk in RISKS)]
    remarks = dict.fromkeys(fitted_names(scope.cells), NEEDS_LABELS)
    rows = [
        [TableEntry(title(name), remarks.get(name, "")), *map(TableEntry, map(percent, shares))]
        for name, shares in found.kept.items()
    ]
    caption = "In percent of all answers, the unfinished ones included."
    if not _keeps_nothing(found):
        yield ReportTable(f"Answers that could be kept: {scope.name}", header, rows, caption)
    if chances := found.reliability:
        values = {
            "Brier score": chances.brier,
            "Brier score of always stating the error rate": chances.constant_brier,
            "Calibration error": chances.error,
        }
        row = [title(COMBINED), *(f"{value:.3f}" for value in values.values())]
        caption = "From 0 to 1, and lower is better."
        yield ReportTable(f"Calibration: {scope.name}", ["Score", *values], [row], caption)


def _pictures(_scope: Scope, found: HindsightResult) -> Iterator[Plot]:
    if chances := found.reliability:
        figure, axes = small_figure()
        axes.plot([0, 100], [0, 100], ":", color=GREY, label="perfect")
        stated, observed = 100 * chances.stated, 100 * chances.observed
        axes.plot(stated, observed, color=BLUE, label="Combined")
        axes.scatter(stated, observed, 6 + 60 * chances.n / chances.n.max(), BLUE)
        axes.set(xlabel="Stated chance of being wrong (%)", ylabel="Wrong (%)")
        figure.legend(loc="upper center", ncols=2)
        caption = "How true the chances of Combined are. A larger dot stands for more answers."
        yield Plot("reliability", caption, figure)


def _risk_rows(found: HindsightResult) -> Rows:
    for name, shares in found.kept.items():
        yield from ((name, *pair) for pair in zip(RISKS, shares, strict=True))


def _calibration_rows(found: HindsightResult) -> Rows:
    if chances := found.reliability:
        for point in zip(chances.n.tolist(), chances.stated, chances.observed, strict=True):
            yield [*point, chances.brier, chances.error]


KEEPING = Topic(
    "Which answers could be kept?",
    [_INTRODUCTION],
    hindsight,
    _answer,
    _grids,
    {
        "risks.csv": ("score,risk,kept", _risk_rows),
        "calibration.csv": ("n,stated,observed,brier,calibration_error", _calibration_rows),
    },
    _pictures,
)
