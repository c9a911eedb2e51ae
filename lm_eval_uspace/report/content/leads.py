"""Short phrases and small tables for the report's main question: does U-Lens beat length?

They appear on the *first screen*, which is the overview at the top of the report, in several later
sections, and in the summary that `lm_eval` prints at the end.

The question is answered for each *main* scope, in `analysis.layout.main`. These are each model's
mean over tasks, the means across models, and any task that is not averaged with the others, such as
an outdated version of a user's file.

A comparison's verdict, such as "better", is computed on the scored answers. If counting unscored
answers too would change the verdict, `comparison.depends_on` lists their statuses, such as
"truncated". `verdict_text` then returns a phrase that starts with "depends on". With too little
data to compare, the verdict is "undefined".
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.headline import ENOUGH_COVERAGE
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import ALPHA, Interval
from lm_eval_uspace.report.content.document import ReportTable, TableEntry
from lm_eval_uspace.report.content.shown import shown_scores
from lm_eval_uspace.report.content.unscored import named_causes, verdict_text
from lm_eval_uspace.report.glossary import define_statuses, is_shipped_score, score_title
from lm_eval_uspace.utils.formatting import (
    format_interval,
    format_with_interval,
    metric_title,
    percent,
    remove_tag,
)

# Two short phrases that the first screen can show.
CANNOT_BE_SAID = "Cannot be said"  # The data cannot answer the question.
NO_WARNING = "No warning sign"  # Nothing suggests that the results cannot be trusted.
# The clause for each verdict. {} is replaced by the title of the second score.
_OUTCOMES = {
    "better": "beats {}",
    "worse": "is worse than {}",
    "not distinguishable here": "is too close to {} to tell",
}
_CHANCE_AUROC = 0.5
_SHORT_VERDICTS = {
    "better": "Yes",
    "worse": "No, it is worse",
    "not distinguishable here": "Too close to tell",
}
# The most scores (rows) and scopes (columns) in an overview table, which must fit a terminal.
MOST_SCORES = 8
MOST_SIDE_BY_SIDE = 4


def leading_comparison(scope: Scope, analysis: Analysis) -> ScoreComparison | None:
    """Return the comparison that answers the report's main question in a main scope.

    With `--compare`, this is the first pair of scores that the flag names. Otherwise it is U-Lens
    against length. If the scope has no U-Lens, its highest-ranked score is compared with length.
    The result is None if such a scope has no ranked score with a comparison against length.
    """
    if not analysis.options.compare:
        return analysis.lead(scope)
    return next(comparison for comparison in analysis.comparisons if comparison.scope is scope)


def main_question(analysis: Analysis) -> str:
    """Return the question that each scope's `leading_comparison` answers."""
    if analysis.options.compare:
        pair = analysis.comparisons[0].pair
        first = score_title(pair.first)
        return f"Does {first} beat {score_title(pair.second)} in {metric_title(pair.metric)}?"
    if all(_has_ulens(scope, analysis) for scope in analysis.layout.main):
        return "Does U-Lens beat length?"
    return "Does a score beat length?"


def _has_ulens(scope: Scope, analysis: Analysis) -> bool:
    """Return whether a main scope has a comparison of U-Lens with length."""
    return scope in analysis.against_length


def how_to_read(analysis: Analysis) -> str:
    """Explain which score each line of the first screen judges, and what its numbers are.

    "Points" are percentage points: an AUROC of 0.70 is 5 points above one of 0.65.
    """
    if analysis.options.compare:
        pair = analysis.comparisons[0].pair
        gap = f"{score_title(pair.first)} minus {score_title(pair.second)}"
        opening = f"The numbers are {gap} in {metric_title(pair.metric)}, in points"
    else:
        opening = "The numbers are the score's AUROC minus that of Length, in points"
    text = f"{opening}, with a confidence interval. If it includes 0, the gap may be chance."
    # Define each status that a verdict mentions, as in "depends on the truncated answers".
    mentioned_statuses: set[str] = set()
    for scope in analysis.layout.main:
        comparison = leading_comparison(scope, analysis)
        if comparison:
            mentioned_statuses.update(named_causes(comparison))
    text = " ".join([text, *define_statuses(mentioned_statuses)])
    has_ulens = [_has_ulens(scope, analysis) for scope in analysis.layout.main]
    if analysis.options.compare or all(has_ulens):
        return text  # The main question already names the score that is tested.
    if any(has_ulens):
        return f"In a model without U-Lens, its highest-ranked score is tested. {text}"
    return f"In each model, its highest-ranked score is tested. {text}"


def page_anchor(scope: Scope, analysis: Analysis) -> str:
    """Return the HTML id of a main scope's entry in the report, for links to that entry."""
    return f"model-{analysis.layout.main.index(scope) + 1}"


def beats_chance(auroc: Interval, n_tried: int = 1) -> bool:
    """Return whether an AUROC is clearly above chance. The result is False if the AUROC is NaN.

    Two intervals must both lie above 0.5. The first is the bootstrap interval that the report
    shows. The second is a normal interval whose significance level is divided by `n_tried`, the
    number of scores among which this AUROC was the highest. This Bonferroni correction is needed
    because the best of many useless scores often passes the first test by luck. The first test is
    still needed, because a skewed bootstrap interval can reach lower than the normal one.
    """
    critical_z = NormalDist().inv_cdf(1 - ALPHA / (2 * n_tried))
    corrected_low = auroc.value - critical_z * auroc.stderr
    return auroc.low > _CHANCE_AUROC and corrected_low > _CHANCE_AUROC


def named_verdict(comparison: ScoreComparison) -> str:
    """Say whether the first score beats the second, with its name, as in "Yes for U-Lens"."""
    title = score_title(comparison.pair.first)
    if comparison.depends_on:
        return f"For {title} it {verdict_text(comparison)}"
    if comparison.result.verdict == "worse":
        return f"No, {title} is worse"
    verdict = f"{short_verdict(comparison)} for {title}"
    if _wins_without_beating_chance(comparison):
        return f"{verdict}, though it may be no better than chance"
    return verdict


def outcome_clause(comparison: ScoreComparison) -> str:
    """Say how a comparison came out, as in "beats Length". Its verdict must not be "undefined"."""
    second = score_title(comparison.pair.second)
    if comparison.depends_on:
        return f"compares with {second} differently once unscored answers count"
    if _wins_without_beating_chance(comparison):
        return f"beats {second} without clearly beating chance"
    return _OUTCOMES[comparison.result.verdict].format(second)


def _wins_without_beating_chance(comparison: ScoreComparison) -> bool:
    """Return whether the first score beats the second in AUROC, but is not clearly above 0.5."""
    pair = comparison.pair
    if comparison.result.verdict != "better" or not pair.metric.startswith("auroc"):
        return False
    auroc = comparison.scope.estimate(pair.first, pair.metric)
    # If the first score was picked as the best of N scores, `n_corrected_for` is N. Otherwise it
    # is 0, and only one score was tried.
    n_tried = comparison.family.n_corrected_for or 1
    return not beats_chance(auroc, n_tried=n_tried)


def short_verdict(comparison: ScoreComparison) -> str:
    """Answer in a few words whether the comparison's first score beats its second."""
    if comparison.depends_on:
        return f"It {verdict_text(comparison)}"
    return _SHORT_VERDICTS.get(comparison.result.verdict, CANNOT_BE_SAID)


def gap_text(comparison: ScoreComparison) -> str:
    """Return the difference with its interval, or the reason that there is none."""
    if comparison.result.reason:
        return comparison.result.reason
    return format_with_interval(comparison.result, signed=True)


def compared_scores(analysis: Analysis) -> list[str]:
    """Return the scores that `--compare` names, in its order. Without that flag there are none."""
    names: list[str] = []
    if analysis.options.compare:
        for comparison in analysis.comparisons:
            names += comparison.pair.names
    return list(dict.fromkeys(names))


def cut_to_first_screen(names: Sequence[str], compared: Sequence[str]) -> list[str]:
    """Drop scores from the end until `MOST_SCORES` remain, but never drop one in `compared`."""
    always_kept = [name for name in names if name in compared]
    others = [name for name in names if name not in compared]
    kept = always_kept + others[: max(MOST_SCORES - len(always_kept), 0)]
    return [name for name in names if name in kept]


def first_screen_scores(scope: Scope, compared: Sequence[str]) -> list[str]:
    """Choose the scores of the first screen. `compared` are those that `--compare` names."""
    shown = shown_scores(scope)
    if scope.show is not None:  # `--show` has already chosen the scores and their order.
        return cut_to_first_screen(shown, compared)
    # `shown` leaves out a score that duplicates another one. Add it back if it is compared.
    candidates = [name for name in scope.scores if name in shown or name in compared]
    most_important_first = sorted(candidates, key=lambda name: _importance_key(scope, name))
    chosen = cut_to_first_screen(most_important_first, compared)
    return [name for name in scope.scores if name in chosen]  # Restore the scope's own order.


def _importance_key(scope: Scope, name: str) -> tuple[bool, bool, bool, float]:
    """Return a sort key that is lowest for the most important score.

    Length and U-Lens come first, then the user's scores, and then the scores that we ship. Within
    each group, the scores that many answers lack come last. Ties go to the higher AUROC.
    """
    auroc = scope.estimate(name, "auroc_lc").value  # Prefer the AUROC under length control.
    if math.isnan(auroc):
        auroc = scope.estimate(name, "auroc").value
    if math.isnan(auroc):
        auroc = 0
    is_main_score = name in ("length", "ulens")
    # False sorts before True.
    return not is_main_score, is_shipped_score(name), many_answers_lack(scope, name), -auroc


def side_by_side_table(
    scopes: Sequence[Scope], names: Sequence[str], metrics: Sequence[str]
) -> ReportTable:
    """Return a table with a column for each scope: its accuracy, and each named score's metrics."""
    # Accuracy belongs to no score, so it is looked up under the name "answers".
    accuracies = [_entry([scope.estimate("answers", "acc")]) for scope in scopes]
    rows = [[TableEntry("Accuracy"), *accuracies]]
    for name in names:
        entries = [_score_entry(scope, name, metrics) for scope in scopes]
        rows.append([TableEntry(score_title(name)), *entries])
    return ReportTable("", ["Score", *_headings(scopes)], rows)


def _score_entry(scope: Scope, name: str, metrics: Sequence[str]) -> TableEntry:
    """Format a score's metrics. If many answers lack the score, add a count like "(on 120)"."""
    if name not in scope.scores:
        return TableEntry("")
    estimates = [scope.estimate(name, metric) for metric in metrics]
    remark = f" (on {estimates[0].n:,})" if many_answers_lack(scope, name) else ""
    return _entry(estimates, remark)


def _entry(estimates: Sequence[Interval], remark: str = "") -> TableEntry:
    """Format values as in "65.0 / 61.2", with their intervals as the entry's secondary text."""
    values = " / ".join(percent(estimate.value) for estimate in estimates)
    # An interval whose bounds are NaN is formatted as "", and is left out.
    intervals = [format_interval(estimate.low, estimate.high) for estimate in estimates]
    return TableEntry(values + remark, " / ".join(text for text in intervals if text))


def many_answers_lack(scope: Scope, name: str) -> bool:
    """Return whether too few answers have this score to rank it against the others."""
    if scope.has_severe_label_bias:
        # The labelled answers were not chosen at random, so no AUROC was computed. The test below
        # needs that AUROC's number of answers, `n`, and would wrongly report a lack.
        return False
    return scope.estimate(name, "auroc").n < ENOUGH_COVERAGE * scope.n_scored


def _headings(scopes: Sequence[Scope]) -> list[str]:
    """Return the shortest column headings that tell the scopes apart.

    A model's name can end in a tag, as in "Qwen/Qwen3-8B [block=25]". The candidates are the tag
    alone, the name after its last slash, and the whole name. If none of these tells the scopes
    apart, the headings are the names of the scopes.
    """
    models = [scope.model for scope in scopes]
    candidates = []
    differ_only_in_tag = len({remove_tag(model) for model in models}) == 1
    if differ_only_in_tag:
        candidates.append([_tag_of(model) for model in models])
    candidates.append([model.split("/")[-1] for model in models])
    candidates.append(models)
    for headings in candidates:
        # A heading is "" if the candidates are tags, and one of the models has none.
        if "" not in headings and len(set(headings)) == len(scopes):
            return headings
    return [scope.name for scope in scopes]


def _tag_of(model: str) -> str:
    """Return "block=25" for "Qwen3-8B [block=25]", or "" for a name without a tag."""
    return model.removeprefix(remove_tag(model)).strip(" []")
