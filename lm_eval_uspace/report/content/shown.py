"""Choose the scores that get a row in the report's tables and plots.

`--show A,B` chooses and orders them. By default every score has a row, except one that merely
equals another. The choice changes no result: the findings, such as which score is best, still
consider every score, and the CSV files keep all of them.
"""

from collections.abc import Iterable, Iterator

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.glossary import list_titles, score_title
from lm_eval_uspace.scores.single_pass import DEEPCONF_WINDOW
from lm_eval_uspace.utils.grouping import group_by


def as_chosen(scope: Scope, names: Iterable[str]) -> list[str]:
    """Return those of some scores that `--show` names, in its order. Without it, return all."""
    available = list(names)
    if scope.show is None:
        return available
    return [name for name in scope.show if name in available]


def shown_scores(scope: Scope, names: Iterable[str] | None = None) -> list[str]:
    """Return the rows of a table or plot of a scope's answers, out of `names` or of all scores."""
    repeats = _repeats(scope)
    chosen = as_chosen(scope, scope.scores if names is None else names)
    return [name for name in chosen if name not in repeats]


def omission_sentences(scope: Scope) -> Iterator[str]:
    """Yield a caption's sentences on the rows that a reader might expect, but that are left out."""
    absent = [name for name in scope.show or () if name not in scope.scores]
    if absent:
        yield f"There is no row for {list_titles(absent)}, for want of values here."
    repeats = _repeats(scope)
    for original, names in group_by(repeats, repeats.__getitem__).items():
        sentence = f"Left out for being equal to {score_title(original)}: {list_titles(names)}"
        if original == "deepconf" and all(name.startswith("deepconf_") for name in names):
            sentence += f" (no answer is longer than their window of {DEEPCONF_WINDOW:,} tokens)"
        yield f"{sentence}."


def _repeats(scope: Scope) -> dict[str, str]:
    """Return the scores that are left out by default, each with the earlier score that it equals.

    U-Lens always keeps its row, since the report's main question is about it.
    """
    if scope.show is not None:
        return {}
    return {name: original for name, original in scope.twins.items() if name != "ulens"}
