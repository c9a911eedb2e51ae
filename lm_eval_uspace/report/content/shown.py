"""Choose the scores that get a row in the report's tables and plots.

The option `--show A,B` selects the scores and their order. `Scope.show` holds those names, or None
if the option was not given. By default every score has a row, except a *duplicate*: a score whose
values equal those of an earlier score, its *original*. U-Lens has a row even as a duplicate.

The selection changes no result. The findings, such as which score is best, still consider every
score, and the CSV files contain all scores.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import score_names
from lm_eval_uspace.report.content.drawing import LINE_STYLES
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.scores.single_pass import DEEPCONF_WINDOW
from lm_eval_uspace.utils.grouping import group_by


def filter_by_show(show: Sequence[str] | None, names: Iterable[str]) -> list[str]:
    """Return the `names` that are in `show`, ordered as in `show`. None selects all `names`."""
    available = list(names)
    if show is None:
        return available
    return [name for name in show if name in available]


def shown_scores(scope: Scope, names: Iterable[str] | None = None) -> list[str]:
    """Return the scores that get a row in a table or plot of one scope.

    The candidates are `names`, or all of the scope's scores if `names` is None.
    """
    duplicates = _omitted_duplicates(scope)
    chosen = filter_by_show(scope.show, scope.scores if names is None else names)
    return [name for name in chosen if name not in duplicates]


def side_by_side_rows(scopes: Sequence[Scope]) -> tuple[list[str], list[str]]:
    """Choose the scores for a table that shows several scopes side by side.

    With `--show`, these are the listed scores that any scope has. Otherwise a score is left out
    only if it duplicates the same original in every scope that has the score.

    Returns:
        The scores that get a row, and sentences for the caption that name the omitted scores.
    """
    cells = []
    for scope in scopes:
        cells += scope.cells
    show = scopes[0].show  # It is the same in every scope.
    names = filter_by_show(show, score_names(cells))
    duplicates = {}
    for name in names:
        scopes_with_score = [scope for scope in scopes if name in scope.scores]
        # A scope that does not omit the score contributes None to this set.
        originals = {_omitted_duplicates(scope).get(name) for scope in scopes_with_score}
        common_original = originals.pop() if len(originals) == 1 else None
        if common_original:
            duplicates[name] = common_original
    shown = [name for name in names if name not in duplicates]
    return shown, list(_duplicate_sentences(duplicates))


def scores_to_plot(scope: Scope, merits: Mapping[str, float]) -> list[str]:
    """Choose the scores for a line plot, at most as many as there are line styles.

    `merits` maps each candidate score to a number for which higher is better, such as its AUROC.
    With `--show`, the scores are taken in the order of that option. Otherwise length comes first,
    then U-Lens, and then the other scores from best to worst.
    """
    names = shown_scores(scope, merits.keys())
    if scope.show is None:
        # False sorts before True, so `name != "length"` moves length to the front.
        names.sort(key=lambda name: (name != "length", name != "ulens", -merits[name]))
    return names[: len(LINE_STYLES)]


def omitted_row_sentences(scope: Scope) -> Iterator[str]:
    """Yield sentences for a caption that explain why some scores have no row."""
    requested = scope.show or ()
    absent = [name for name in requested if name not in scope.scores]
    if absent:
        yield f"There is no row for {join_titles(absent)}, since these answers have no such values."
    yield from _duplicate_sentences(_omitted_duplicates(scope))


def _duplicate_sentences(original_by_duplicate: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each original score, which lists its omitted duplicates."""
    duplicates_by_original = group_by(
        original_by_duplicate.keys(), key=lambda name: original_by_duplicate[name]
    )
    for original, names in duplicates_by_original.items():
        sentence = f"Left out for being equal to {score_title(original)}: {join_titles(names)}"
        # The score `deepconf` averages over all tokens. Its variants, such as `deepconf_tail`,
        # average over a window of tokens. They equal `deepconf` if an answer fits in one window.
        if original == "deepconf" and all(name.startswith("deepconf_") for name in names):
            sentence += f" (no answer is longer than their window of {DEEPCONF_WINDOW:,} tokens)"
        yield f"{sentence}."


def _omitted_duplicates(scope: Scope) -> dict[str, str]:
    """Map each duplicate that gets no row to its original. With `--show`, none is omitted.

    U-Lens always keeps its row, since the report's main question is about it.
    """
    if scope.show is not None:
        return {}
    # `duplicate_of` maps a score to an earlier one that it equals on every scored answer.
    return {name: original for name, original in scope.duplicate_of.items() if name != "ulens"}
