"""Short wordings and small tables for the report's main question: does U-Lens beat length?

The first screen, several sections and the summary at the end of `lm_eval` share them.
"""

import math
from collections.abc import Sequence

from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.headline import ENOUGH_COVERAGE
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import percent, remove_tag, with_interval

UNDECIDED = "Cannot be said"
NO_WARNING = "No warning sign"
HOW_TO_READ = (
    "A gap is the score's AUROC minus Length's, in points. Its interval allows for chance, and for "
    "the number of comparisons made: quote that one. If it includes 0, the gap may be chance."
)
_SHORT_VERDICTS = {
    "better": "Yes",
    "worse": "No, it is worse",
    "not distinguishable here": "Too close to tell",
}
# The most rows and columns of an overview table, which must fit a terminal.
MOST_SCORES = 8
MOST_MODELS = 4


def short_verdict(comparison: ScoreComparison) -> str:
    """Answer in a few words whether the comparison's first score beats its second."""
    if comparison.depends_on:
        return f"It {comparison.result.verdict}"
    return _SHORT_VERDICTS.get(comparison.result.verdict, UNDECIDED)


def gap_text(comparison: ScoreComparison) -> str:
    """Return the difference with its interval, or the reason that there is none."""
    if comparison.result.reason:
        return comparison.result.reason
    return with_interval(comparison.result, signed=True)


def leading_scores(scope: Scope) -> list[str]:
    """Return length, U-Lens and the best other scores, up to `MOST_SCORES`, in table order."""

    def sort_key(name: str) -> tuple[bool, bool, float]:
        """Put length and U-Lens first and sparse scores last, and otherwise the highest first."""
        auroc = scope.estimate(name, "auroc_lc").value
        if math.isnan(auroc):
            auroc = scope.estimate(name, "auroc").value
        if math.isnan(auroc):
            auroc = 0
        return name not in ("length", "ulens"), _is_sparse(scope, name), -auroc

    # A twin is a score whose values equal those of an earlier score.
    candidates = [name for name in scope.scores if name not in scope.twins or name == "ulens"]
    chosen = sorted(candidates, key=sort_key)[:MOST_SCORES]
    return [name for name in scope.scores if name in chosen]


def side_by_side(scopes: Sequence[Scope], names: Sequence[str]) -> ReportTable:
    """Return a table with a column for each scope: its accuracy, and each named score's AUROC."""
    accuracies = [TableEntry(percent(scope.estimate("answers", "acc").value)) for scope in scopes]
    rows = [[TableEntry("Accuracy"), *accuracies]]
    for name in names:
        aurocs = [_auroc_entry(scope, name) for scope in scopes]
        rows.append([TableEntry(score_title(name)), *aurocs])
    return ReportTable("", ["Score", *_headings(scopes)], rows)


def _auroc_entry(scope: Scope, name: str) -> TableEntry:
    """Format a score's AUROC as "raw / controlled", with its number of answers if that is low."""
    if name not in scope.scores:
        return TableEntry("")
    raw = scope.estimate(name, "auroc")
    controlled = scope.estimate(name, "auroc_lc")
    text = f"{percent(raw.value)} / {percent(controlled.value)}"
    if _is_sparse(scope, name):
        text += f" (on {raw.n:,})"
    return TableEntry(text)


def _is_sparse(scope: Scope, name: str) -> bool:
    """Return whether too few answers have this score to rank it against the others."""
    if scope.has_biased_labels:  # Then no score is measured at all.
        return False
    return scope.estimate(name, "auroc").n < ENOUGH_COVERAGE * scope.n_scored


def _headings(scopes: Sequence[Scope]) -> list[str]:
    """Return the shortest column headings that tell the scopes apart.

    A model's name can end in a tag, as in "Qwen/Qwen3-8B [block=25]". The candidates are the tag
    alone, the name after its last slash, the whole name, and the scope's name.
    """
    models = [scope.model for scope in scopes]
    candidates = []
    if len({remove_tag(model) for model in models}) == 1:
        candidates.append([model.removeprefix(remove_tag(model)).strip(" []") for model in models])
    candidates.append([model.split("/")[-1] for model in models])
    candidates.append(models)
    for headings in candidates:
        if all(headings) and len(set(headings)) == len(scopes):
            return headings
    return [scope.name for scope in scopes]
