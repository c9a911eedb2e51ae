"""From scores to a decision: the share that each could keep, and the fitted scores' caveats."""

from collections.abc import Iterator

import numpy as np

from lm_eval_uspace import words
from lm_eval_uspace.analysis.numbers.decisions import RISKS, Decision
from lm_eval_uspace.analysis.numbers.fitted import feature_names, unused_sentences
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import COMBINED, ScoredCell, fitted_names
from lm_eval_uspace.analysis.stats.logistic import FEWEST_OF_EACH
from lm_eval_uspace.groups import grouped
from lm_eval_uspace.report.content.document import Entry, Grid
from lm_eval_uspace.report.glossary import title

INTRODUCTION = (
    "Keep the answers with the lowest scores, and hand the rest to a person. The risk is the share "
    "of wrong answers among those kept. These shares are hindsight on the same labels, so they "
    "flatter every score and promise nothing. `uspace calibrate PATH --risk 0.1` finds a threshold "
    "whose risk holds on new answers. This part is ours, and not the paper's."
)
NEEDS_LABELS = "(needs labels)"
# A smaller share is a handful of answers that happen to come first.
_NEXT_TO_NOTHING = 0.02


def fitted_caption(names: list[str]) -> str:
    return (
        f"Fitted on labels, and ours: {words.listed(map(title, names))}. Such intervals take the "
        "fit as given, and so leave out how it would vary with other labelled items."
    )


def decision_answer(scope: Scope, decision: Decision) -> str:
    if _keeps_nothing(decision):
        wrong = np.mean([cell.wrong[cell.scored].mean() for cell in scope.cells])
        return (
            f"Next to none. {words.percent(wrong)}% of the answers are wrong, and no score sets "
            f"apart even {words.level(_NEXT_TO_NOTHING)} of them with at most "
            f"{words.level(RISKS[-1])} wrong."
        )
    best = [max(decision.kept, key=lambda name: decision.kept[name][n]) for n in range(len(RISKS))]
    place = next(n for n in (2, 3) if n == 3 or decision.kept[best[n]][n] >= _NEXT_TO_NOTHING)
    return (
        f"At a risk of {words.level(RISKS[place])}, {title(best[place])} could keep the most: "
        f"{words.percent(decision.kept[best[place]][place])}% of the answers, in hindsight."
    )


def _keeps_nothing(decision: Decision) -> bool:
    return max(map(max, decision.kept.values())) < _NEXT_TO_NOTHING


def decision_grids(scope: Scope, decision: Decision) -> list[Grid]:
    header = ["Score", *(f"Risk {words.level(risk)}" for risk in RISKS)]
    remarks = dict.fromkeys(fitted_names(scope.cells), NEEDS_LABELS)
    rows = [
        [Entry(title(name), remarks.get(name, "")), *map(Entry, map(words.percent, shares))]
        for name, shares in decision.kept.items()
    ]
    caption = "In percent of all answers, the unfinished ones included."
    kept = Grid(f"Answers that could be kept: {scope.name}", header, rows, caption)
    grids = [] if _keeps_nothing(decision) else [kept]
    if found := decision.reliability:
        values = {
            "Brier score": found.brier,
            "Brier score of always stating the error rate": found.constant_brier,
            "Calibration error": found.error,
        }
        row = [Entry(title(COMBINED)), *(Entry(f"{value:.3f}") for value in values.values())]
        caption = "From 0 to 1, and lower is better."
        grids.append(Grid(f"Calibration: {scope.name}", ["Score", *values], [row], caption))
    return grids


def fitted_notes(cells: list[ScoredCell], chosen: list[str] | None) -> Iterator[str]:
    by_task = grouped([cell for cell in cells if cell.n_scored], lambda c: f"{c.model}, {c.task}")
    lacking = [
        n
        for n, own in by_task.items()
        if feature_names(own, chosen) and COMBINED not in own[0].scores
    ]
    for name, own in by_task.items():
        if COMBINED in own[0].fitted:
            yield from (
                f"{name}, {title(COMBINED)}: {sentence}"
                for sentence in unused_sentences(own, chosen)
            )
    if lacking:
        yield (
            f"Nothing was fitted for {words.shortened('; '.join(lacking))}. Each of the five fits "
            f"of Combined needs {FEWEST_OF_EACH} right and {FEWEST_OF_EACH} wrong answers that "
            "have every score."
        )
