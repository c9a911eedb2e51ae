"""Choose the scores that get a row in the report's tables and plots.

`--show A,B` chooses and orders them. By default every score has a row, except one that merely
equals another. The choice changes no result: the findings, such as which score is best, still
consider every score, and the CSV files keep all of them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import score_names
from lm_eval_uspace.report.content.drawing import LINE_STYLES
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.scores.single_pass import DEEPCONF_WINDOW
from lm_eval_uspace.utils.grouping import group_by


def filter_by_show(show: Sequence[str] | None, names: Iterable[str]) -> list[str]:
    """Return the `names` that are in `show`, in the order of `show`. If it is None, return all."""
    available = list(names)
    if show is None:
        return available
    return [name for name in show if name in available]


def shown_scores(scope: Scope, names: Iterable[str] | None = None) -> list[str]:
    """Return the rows of a table or plot of a scope's answers, out of `names` or of all scores."""
    repeats = _repeats(scope)
    chosen = filter_by_show(scope.show, scope.scores if names is None else names)
    return [name for name in chosen if name not in repeats]


def side_by_side_rows(scopes: Sequence[Scope]) -> tuple[list[str], list[str]]:
    """Return the rows of a table of several scopes, and the caption's sentences on those left out.

    A score is left out only if it equals the same other score in every scope that has it.
    """
    cells = []
    for scope in scopes:
        cells += scope.cells
    # `show` holds the scores of `--show`, and is the same in every scope.
    names = filter_by_show(scopes[0].show, score_names(cells))
    repeats = {}
    for name in names:
        # For each scope, the score that this one equals there, or "" if it equals none.
        originals = {_repeats(scope).get(name, "") for scope in scopes if name in scope.scores}
        if len(originals) == 1 and all(originals):
            repeats[name] = originals.pop()
    return [name for name in names if name not in repeats], list(_repeat_sentences(repeats))


def scores_to_plot(scope: Scope, merits: Mapping[str, float]) -> list[str]:
    """Choose the scores of a line plot, which has room for one in each line style.

    The candidates are the keys of `merits`, whose values rate them, such as by AUROC. The first
    that `--show` names are taken. By default length comes first, then U-Lens, and then the best.
    """
    names = shown_scores(scope, merits)
    if scope.show is None:
        # False sorts before True.
        names.sort(key=lambda name: (name != "length", name != "ulens", -merits[name]))
    return names[: len(LINE_STYLES)]


def omitted_row_sentences(scope: Scope) -> Iterator[str]:
    """Yield a caption's sentences on the rows that a reader might expect, but that are left out."""
    absent = [name for name in scope.show or () if name not in scope.scores]
    if absent:
        yield f"There is no row for {join_titles(absent)}, since these answers have no such values."
    yield from _repeat_sentences(_repeats(scope))


def _repeat_sentences(repeats: Mapping[str, str]) -> Iterator[str]:
    """Name the scores that are left out, given for each the score that it equals."""
    for original, names in group_by(repeats, repeats.__getitem__).items():
        sentence = f"Left out for being equal to {score_title(original)}: {join_titles(names)}"
        # DeepConf's variants use a sliding window of tokens, and so equal it on short answers.
        if original == "deepconf" and all(name.startswith("deepconf_") for name in names):
            sentence += f" (no answer is longer than their window of {DEEPCONF_WINDOW:,} tokens)"
        yield f"{sentence}."


def _repeats(scope: Scope) -> dict[str, str]:
    """Return the scores that are left out by default, each with the earlier score that it equals.

    U-Lens always keeps its row, since the report's main question is about it.
    """
    if scope.show is not None:
        return {}
    # `duplicate_of` maps a score to an earlier one that it equals on every scored answer.
    return {name: original for name, original in scope.duplicate_of.items() if name != "ulens"}
