"""The product's own question, in a line for each model: does U-Lens beat length?"""

import math
from collections.abc import Sequence

from lm_eval_uspace.analysis.numbers.comparisons import DEPENDS, ScoreComparison
from lm_eval_uspace.analysis.numbers.headline import ENOUGH_COVERAGE
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import percent, untagged, with_interval

UNDECIDED, NO_WARNING = "Cannot be said", "No warning sign"
HOW_TO_READ = (
    "A gap is the score's AUROC minus Length's, in points. Its interval allows for chance, and for "
    "the number of comparisons made: quote that one. If it includes 0, the gap may be chance."
)
_SHORT = {
    DEPENDS: "It depends on the truncated answers",
    "better": "Yes",
    "worse": "No, it is worse",
    "not distinguishable here": "Too close to tell",
}
MOST_SCORES, MOST_MODELS = 8, 4


def short_verdict(compared: ScoreComparison) -> str:
    return _SHORT.get(compared.result.verdict, UNDECIDED)


def gap_text(compared: ScoreComparison) -> str:
    return compared.result.reason or with_interval(compared.result, signed=True)


def leading_scores(scope: Scope) -> list[str]:
    """Length, U-Lens and the best others in their usual order, however many scores there are."""

    def rank(name: str) -> tuple[bool, bool, float]:
        values = (scope.estimate(name, metric).value for metric in ("auroc_lc", "auroc"))
        best = next((value for value in values if not math.isnan(value)), 0)
        return name not in ("length", "ulens"), _is_sparse(scope, name), -best

    distinct = [name for name in scope.scores if name not in scope.twins or name == "ulens"]
    shown = sorted(distinct, key=rank)[:MOST_SCORES]
    return [name for name in scope.scores if name in shown]


def side_by_side(scopes: Sequence[Scope], names: Sequence[str]) -> ReportTable:
    """With a column for each model, which holds its AUROC, raw and controlled."""

    def entry(scope: Scope, name: str) -> TableEntry:
        if name not in scope.scores:
            return TableEntry("")
        found = (scope.estimate(name, metric) for metric in ("auroc", "auroc_lc"))
        on = f"(on {scope.estimate(name, 'auroc').n:,})" * _is_sparse(scope, name)
        return TableEntry(" / ".join(percent(one.value) for one in found) + f" {on}".rstrip())

    accuracies = [TableEntry(percent(s.estimate("answers", "acc").value)) for s in scopes]
    rows = [[TableEntry(title(name)), *(entry(scope, name) for scope in scopes)] for name in names]
    return ReportTable(
        "", ["Score", *_headings(scopes)], [[TableEntry("Accuracy"), *accuracies], *rows]
    )


def _is_sparse(scope: Scope, name: str) -> bool:
    return scope.estimate(name, "auroc").n < ENOUGH_COVERAGE * scope.n_scored


def _headings(scopes: Sequence[Scope]) -> list[str]:
    """As short as still tells them apart."""
    is_one_model = len({untagged(scope.model) for scope in scopes}) == 1
    tags = [s.model.removeprefix(untagged(s.model)).strip(" []") * is_one_model for s in scopes]
    ways = (tags, [s.model.rpartition("/")[2] for s in scopes], [s.model for s in scopes])
    clear = (way for way in ways if all(way) and len(set(way)) == len(scopes))
    return next(clear, [scope.name for scope in scopes])
