"""Put a scope's numbers into sentences, for the report's "Findings" and its other sections.

A scope is a set of cells. A cell's `scored`, `forced`, `undecided` and `unsampled` are boolean
masks over its answers. A *scored* answer is one that was graded as right or wrong.

A *raw* metric has no length control. In a metric's name, `_lc` stands for length control, and
`_all` means that the failed answers are included.

A *verdict* here is the outcome of comparing two scores, such as "better". A verdict *depends on*
the truncated answers, for example, if it changes when those answers are counted too.
"""

import math
from collections.abc import Iterator

from lm_eval_uspace.analysis.cell import describe_how_to_complete, describe_lacking_answers
from lm_eval_uspace.analysis.columns import TRUNCATED
from lm_eval_uspace.analysis.counting import UNDECIDED, UNDECIDED_ADVICE
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import (
    ANSWERS,
    AUROC_ALL,
    Estimate,
    accuracy_bounds,
)
from lm_eval_uspace.analysis.numbers.random_bases import percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope, why_no_length_control
from lm_eval_uspace.analysis.numbers.verdicts import why_too_few_for_verdict
from lm_eval_uspace.analysis.score_names import fitted_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.report.content.controls import entropy_sentences
from lm_eval_uspace.report.content.truncation import truncation_warning
from lm_eval_uspace.report.content.unscored import describe_gap_change, verdict_text
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.formatting import (
    counted,
    format_interval,
    format_with_interval,
    join_with_and,
    metric_title,
    percent,
    percent_with_symbol,
)

# The phrase that expresses each verdict in a sentence.
_VERBS = {
    "better": "is better than",
    "worse": "is worse than",
    "not distinguishable here": "cannot be told apart from",
}
_MARKER_REMEDY = (
    "A finding depends on answers in which the end-of-thinking marker is missing or repeated. "
    "Check think_end_token and the chat template, or end the thinking with think_budget."
)
# What the user can do about each type of answer that a verdict can depend on. The remedy for
# truncated answers is part of `truncation_warning`.
_REMEDIES = {
    "no_marker": _MARKER_REMEDY,
    "multi_marker": _MARKER_REMEDY,
    "no_answer": (
        "A finding depends on answers in which no prediction was found. Read them in answers.csv. "
        "Then label them, or change the prompt so that the model answers in the expected form."
    ),
    "non_finite": "A finding depends on answers with NaN or infinite logits. Try a wider dtype.",
    UNDECIDED: UNDECIDED_ADVICE,
}
# The findings put at most this many comparisons into words.
_MOST_COMPARISONS = 5
_CHANCE_AUROC = 0.5


def findings(scope: Scope, analysis: Analysis) -> tuple[list[str], list[str]]:
    """Return a scope's findings as sentences, and any commands that continue truncated answers."""
    warnings, commands = _warnings_and_commands(scope, analysis)
    return warnings + _result_sentences(scope, analysis), commands


def _warnings_and_commands(scope: Scope, analysis: Analysis) -> tuple[list[str], list[str]]:
    """Warn if many answers are truncated, or if a verdict depends on unscored answers."""
    depends_on = _what_verdicts_depend_on(scope, analysis)
    # A mean across models gets no remedies, because each model's own findings already give them.
    is_one_model = scope not in analysis.layout.across_models
    warnings, commands = truncation_warning(
        scope, with_remedy=is_one_model, changes_a_verdict=TRUNCATED in depends_on
    )
    if is_one_model:
        warnings += [
            remedy for answer_type, remedy in _REMEDIES.items() if answer_type in depends_on
        ]
    distinct_warnings = list(dict.fromkeys(warnings))  # `_MARKER_REMEDY` can occur twice.
    return distinct_warnings, commands


def _what_verdicts_depend_on(scope: Scope, analysis: Analysis) -> set[str]:
    """Return the types of answer, such as "truncated", on which any verdict of a scope depends."""
    comparisons = _in_scope(analysis.comparisons, scope)  # From `--compare`, or the default ones.
    comparisons += _ulens_against_entropy(scope, analysis)
    ranking = analysis.rankings[scope]  # None if no score can be ranked.
    if ranking:
        best_score_against_length = ranking.against_length
        comparisons.append(best_score_against_length)
    ulens_against_length = analysis.against_length.get(scope)  # None if the scope has no U-Lens.
    if ulens_against_length:
        comparisons.append(ulens_against_length)
    return {answer_type for comparison in comparisons for answer_type in comparison.depends_on}


def _ulens_against_entropy(scope: Scope, analysis: Analysis) -> list[ScoreComparison]:
    """Return the scope's comparisons of U-Lens with the mean entropy, one for each metric."""
    return _in_scope(analysis.lens_comparisons, scope)


def _in_scope(comparisons: list[ScoreComparison], scope: Scope) -> list[ScoreComparison]:
    return [comparison for comparison in comparisons if comparison.scope is scope]


def _result_sentences(scope: Scope, analysis: Analysis) -> list[str]:
    """State the accuracy and how well the scores do, or say why that is not possible."""
    opening = _how_many_scored(scope)
    accuracy = _accuracy(scope).value
    if scope.lacks_many_answers:  # Some cell lacks over 1% of its answers.
        return [f"{opening}. {why_no_finding(scope)}", describe_how_to_complete(scope.cells)]
    if math.isnan(accuracy):  # Some cell has no scored answer.
        return [
            f"{opening}. The status table says why the others were not.",
            *_results_including_failed_answers(scope),
        ]
    accuracy_phrase = "a mean accuracy" if len(scope.cells) > 1 else "an accuracy"
    return [
        f"{opening}, with {accuracy_phrase} of {percent(accuracy)}%.",
        *labelled_sample_sentences(scope),
        *undecided_sentences(scope),
        *_forced_sentences(scope),
        *length_sentences(scope),
        *_fitted_sentences(scope),
        *_results_including_failed_answers(scope),
        *comparison_sentences(_in_scope(analysis.comparisons, scope)),
        *ulens_sentences(scope, analysis),
    ]


def _accuracy(scope: Scope, metric: str = "acc") -> Estimate:
    """Return the accuracy on the scored answers or, with "acc_all", on the failed ones too."""
    # Estimates are looked up by score and metric. An accuracy has no score, so it uses `ANSWERS`.
    return scope.estimate(ANSWERS, metric)


def _how_many_scored(scope: Scope) -> str:
    """Say how many answers were scored. The text has no final full stop, so it can be continued."""
    n_expected = sum(cell.n_asked for cell in scope.cells)  # This includes the pending items.
    n_pending = sum(cell.info.pending for cell in scope.cells)
    clause = f"{scope.n_scored:,} of {n_expected:,} answers were scored"
    if n_pending:
        # The sample is random because the items are read in shuffled order, up to the first one
        # that has no answer yet.
        return (
            "The run is unfinished, so the results are for a random sample of its questions. "
            f"{clause}"
        )
    return clause


def why_no_finding(scope: Scope) -> str:
    """Say why a scope that lacks many answers has no finding, and what its accuracy could be."""
    # For such a scope, `low` and `high` are not a confidence interval. They are the accuracies if
    # the lacking and undecided answers are all wrong, and if they are all right.
    bounds = _accuracy(scope)
    sentence = f"No finding can be stated, since {describe_lacking_answers(scope.cells)}."
    if not scope.n_scored:  # The accuracy could be anything from 0% to 100%.
        return sentence
    return (
        f"{sentence} The accuracy lies between {percent(bounds.low)}% and {percent(bounds.high)}%."
    )


def labelled_sample_sentences(scope: Scope) -> Iterator[str]:
    """Say how many answers the results use, if only a random sample of them was labelled."""
    if any(cell.unsampled.any() for cell in scope.cells):
        # The mask `cell.counted` marks the sample's scored, failed and undecided answers.
        sample_size = sum(int(cell.counted.sum()) for cell in scope.cells)
        yield (
            "Not all answers have a label, so the results are for a random sample of "
            f"{sample_size:,}. The sample includes a proportional share of the answers that "
            "failed, such as truncated ones."
        )


def undecided_sentences(scope: Scope) -> Iterator[str]:
    """Say how many answers the rule could not decide, and give bounds for the accuracy."""
    n_undecided = sum(int(cell.undecided.sum()) for cell in scope.cells)
    if n_undecided:
        low, high = accuracy_bounds(scope.cells)
        yield (
            f"The grading rule could not decide {counted(n_undecided, 'answer')}. The accuracy is "
            f"{percent(low)}% if all of those are wrong, and {percent(high)}% if all are right."
        )


def _forced_sentences(scope: Scope) -> Iterator[str]:
    """Say how many scored answers had their thinking ended by `think_budget`, if any did."""
    n_forced = sum(int(cell.forced[cell.scored].sum()) for cell in scope.cells)
    if n_forced:
        yield (
            f"{n_forced:,} of the scored answers were forced: their thinking was cut off at "
            'think_budget. These results include them. The section "Without forced answers" '
            "leaves them out."
        )


def _results_including_failed_answers(scope: Scope) -> Iterator[str]:
    """Give the accuracy and the best AUROC with the failed answers, if a built-in task graded any.

    For simplicity, the sentence calls all failed answers "truncated".
    """
    task_graded_a_failed_answer = any(cell.task_graded_failures.any() for cell in scope.cells)
    if not task_graded_a_failed_answer:
        return
    # AUROCs are comparable only on the same answers, so a score must cover as many answers as
    # length, which every answer has.
    n_answers = scope.estimate("length", AUROC_ALL).n
    auroc_by_score = {}
    for name in ("length", *scope.rankable_scores):
        auroc = scope.estimate(name, AUROC_ALL)
        if auroc.n == n_answers and not math.isnan(auroc.value):
            auroc_by_score[name] = auroc
    accuracy = _accuracy(scope, "acc_all").value
    sentence = (
        f"Counting truncated answers as the task grades them, the accuracy is {percent(accuracy)}%."
    )
    if auroc_by_score:
        best = _highest(auroc_by_score)
        best_auroc = format_with_interval(auroc_by_score[best])
        sentence += f" In that case {score_title(best)} has the highest AUROC, {best_auroc}."
    yield sentence


def _highest(estimate_by_score: dict[str, Estimate]) -> str:
    """Return the name of the score whose estimate has the highest value."""
    return max(estimate_by_score, key=lambda name: estimate_by_score[name].value)


def length_sentences(scope: Scope) -> list[str]:
    """Answer the report's question "How much of each score is length?"."""
    if scope.lacks_many_answers:
        return [f"That cannot be said, since {describe_lacking_answers(scope.cells)}."]
    if not all(cell.n_scored for cell in scope.cells):  # One empty cell makes the mean undefined.
        return ["That cannot be said, since there is no scored answer."]
    return [
        _describe_length_auroc(scope),
        *_constant_and_reversed_score_sentences(scope),
        *_ranking_sentences(scope),
    ]


def _describe_length_auroc(scope: Scope) -> str:
    """Give length's raw and length-controlled AUROC, or say why they cannot be given."""
    raw = scope.estimate("length", "auroc")
    controlled = scope.estimate("length", "auroc_lc")
    if math.isnan(raw.value):
        # Any cause of this, such as having no wrong answer, also prevents length control.
        return f"AUROC is undefined: {why_no_length_control(scope.cells)}."

    opening = f"Length alone has an AUROC of {format_with_interval(raw)}, where 50 is chance."
    cannot_say = "How much the other scores owe to length cannot be said"
    if scope.has_small_tasks:
        return f"{opening} {cannot_say}: at least one task is too small for length control."
    if math.isnan(controlled.value):
        return f"{opening} {cannot_say}: {why_no_length_control(scope.cells)}."
    if scope.has_constant_length:  # This is a special case of a single bin, so it comes first.
        return "All answers are equally long, so length control has nothing to control here."
    if scope.has_single_length_bin:  # In at least one cell.
        return (
            f"{opening} {cannot_say}: too many answers have the same length to sort them into bins."
        )
    # A useful score must beat both length and chance, so the higher of the two is the bar.
    remark = ", which is the number to beat" if controlled.value > _CHANCE_AUROC else ""
    return f"{opening} Under length control it has {format_with_interval(controlled)}{remark}."


def _constant_and_reversed_score_sentences(scope: Scope) -> Iterator[str]:
    """Name the scores that are constant, and those whose AUROC is significantly below chance."""
    if scope.constant_scores:
        yield f"Constant, and so not ranked: {join_titles(scope.constant_scores)}."
    below_chance = [
        name for name in scope.rankable_scores if scope.estimate(name, "auroc").high < _CHANCE_AUROC
    ]
    if below_chance and _can_trust_intervals(scope):
        yield f"Below chance, with higher values on right answers: {join_titles(below_chance)}."


def _ranking_sentences(scope: Scope) -> Iterator[str]:
    """Say which score has the highest AUROC, and which loses most under length control.

    The candidates are the `rankable_scores`: all but length, fitted scores and constant scores. A
    candidate is ranked only if it is *complete*, which means that every scored answer has it.
    """
    candidates = scope.rankable_scores
    complete = [name for name in candidates if scope.estimate(name, "auroc").n == scope.n_scored]
    if not complete:
        return
    raw_by_score = {name: scope.estimate(name, "auroc") for name in complete}
    if scope.has_single_length_bin or scope.has_small_tasks:  # Some cell cannot be controlled.
        best = _highest(raw_by_score)
        yield (
            f"Without length control {score_title(best)} comes highest, at "
            f"{format_with_interval(raw_by_score[best])}."
        )
        return

    controlled_by_score = {name: scope.estimate(name, "auroc_lc") for name in complete}
    # Complete scores share their answers and bins, so if one AUROC is undefined, all of them are.
    if math.isnan(controlled_by_score[complete[0]].value):
        return
    best = _highest(controlled_by_score)
    qualifier = " of the scores that cover every item" if len(complete) < len(candidates) else ""
    yield (
        f"Under length control {score_title(best)} comes highest{qualifier}, at "
        f"{format_with_interval(controlled_by_score[best])}. Without control it has "
        f"{percent(raw_by_score[best].value)}."
    )
    yield from _largest_drop_sentences(scope, complete)


def _largest_drop_sentences(scope: Scope, scores: list[str]) -> Iterator[str]:
    """Say which of `scores` has the largest drop, if that drop is significant.

    A *drop* is the raw AUROC minus the length-controlled AUROC, both on the answers in usable bins.
    `scores` does not include length.
    """
    drop_by_score = {name: scope.estimate(name, "auroc_drop") for name in scores}
    biggest_loser = _highest(drop_by_score)
    drop = drop_by_score[biggest_loser]
    is_significant = drop.low > 0 and _can_trust_intervals(scope)
    if not is_significant:
        return
    auroc_after = scope.estimate(biggest_loser, "auroc_lc").value
    auroc_before = auroc_after + drop.value  # Unlike the metric "auroc", this omits unusable bins.
    n_in_usable_bins = drop.in_bins
    qualifier = ""
    if n_in_usable_bins != scope.n_scored:
        qualifier = f", on the {n_in_usable_bins:,} items in usable length bins"
    yield (
        f"Other than Length, {score_title(biggest_loser)} loses most under length control: "
        f"from {percent(auroc_before)} to {percent(auroc_after)}, a drop of "
        f"{format_with_interval(drop)}{qualifier}."
    )


def _can_trust_intervals(scope: Scope) -> bool:
    """Return whether enough answers are right, and enough wrong, to rely on an interval."""
    # Every answer has the score "length", so this counts among all scored answers.
    objection = why_too_few_for_verdict(scope.cells, scores=["length"])
    return objection is None


def _fitted_sentences(scope: Scope) -> Iterator[str]:
    """Give the AUROCs of each fitted score that all of the scope's cells have."""
    clauses = []
    for name in fitted_names(scope.cells):
        raw = scope.estimate(name, "auroc")
        controlled = scope.estimate(name, "auroc_lc")
        is_in_every_cell = raw.n_cells == len(scope.cells)
        if is_in_every_cell and not math.isnan(raw.value):
            # For example "71.2 / 65.0", or "71.2 / n/a" if length control is not possible.
            both_aurocs = f"{percent(raw.value)} / {percent(controlled.value)}"
            clauses.append(f"{score_title(name)} has {both_aurocs}")
    if clauses:
        yield (
            f"Among the scores trained on other graded answers, {join_with_and(clauses)} (AUROC, "
            "raw / length-controlled)."
        )


def comparison_sentences(comparisons: list[ScoreComparison]) -> Iterator[str]:
    """Take the first few comparisons, and give each verdict that is defined and not redundant."""
    for comparison in comparisons[:_MOST_COMPARISONS]:
        is_length_controlled = comparison.pair.metric.endswith("_lc")
        # With a single length bin, a length-controlled metric only repeats the raw one.
        is_redundant = comparison.scope.has_single_length_bin and is_length_controlled
        if _has_verdict(comparison) and not is_redundant:
            yield _verdict_sentence(comparison)
    if len(comparisons) > _MOST_COMPARISONS:
        yield f"All {len(comparisons)} comparisons are in the table of comparisons."


def _has_verdict(comparison: ScoreComparison) -> bool:
    why_undefined = comparison.result.reason
    return why_undefined is None


def _verdict_sentence(comparison: ScoreComparison) -> str:
    """State a comparison's verdict, with the difference between the two scores' metrics."""
    metric = metric_title(comparison.pair.metric)
    first = score_title(comparison.pair.first)
    second = score_title(comparison.pair.second)
    if comparison.depends_on:
        verdict = verdict_text(comparison)  # Such as "depends on the truncated answers".
        how_difference_changes = describe_gap_change(comparison)
        return f"On {metric}, whether {first} beats {second} {verdict}. {how_difference_changes}"

    result = comparison.result
    difference = percent(result.difference, signed=True)  # Such as "+3.1".
    confidence = percent_with_symbol(result.level)  # Such as "95%".
    interval = format_interval(result.low, result.high, signed=True)
    n_without_both_scores = result.missing
    qualifier = f", on the {result.n:,} items that have both" if n_without_both_scores else ""
    return (
        f"On {metric}, {first} {_VERBS[result.verdict]} {second}: {difference}, with a "
        f"{confidence} interval of {interval}{qualifier}."
    )


def ulens_sentences(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Say whether U-Lens beats the mean entropy on raw AUROC, and what A-cone contributes."""
    for comparison in _ulens_against_entropy(scope, analysis):
        if comparison.pair.metric == "auroc" and _has_verdict(comparison):
            yield _verdict_sentence(comparison)
    yield from entropy_sentences(scope, analysis)
    yield from _random_basis_sentences(scope, analysis)


def _random_basis_sentences(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Say whether the real basis is special: how often A-cone does worse with a random basis."""
    # Each metric has one value for each random basis. A scope without stored read-outs has none.
    random_values_by_metric = analysis.among_random.get(scope, {})
    clauses = []
    for metric, random_values in random_values_by_metric.items():
        if metric == BALANCED_AUROC:
            continue  # This metric is left to the report's table, to keep the sentence short.
        real_value = scope.estimate("a_cone", metric).value
        share_beaten = percentile(real_value, random_values)  # From 0 to 1.
        clauses.append(
            f"its {metric_title(metric)} of {percent(real_value)} is above "
            f"{100 * share_beaten:.3g}% of {len(random_values)} random bases"
        )
    if clauses:
        yield f"For A-cone, {join_with_and(clauses)}."
