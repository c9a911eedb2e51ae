"""Put a scope's numbers into sentences, for the report's "Findings" and its other sections.

`scope.estimate(score, metric)` returns a `value`, its interval from `low` to `high`, and the number
`n` of answers that were measured. Accuracy belongs to no score, so it is requested with the
constant `ANSWERS` as the score's name. A metric that ends in `_lc` is length-controlled. A metric
that ends in `_all` includes the failed answers.

A *verdict* here is the outcome of comparing two scores, such as "better". It can change when the
answers that were not scored are counted too. The comparison's `depends_on` then lists the *reasons*
why those answers were not scored, such as "truncated", "no_marker" or being undecided.
"""

import math
from collections.abc import Iterator

from lm_eval_uspace.analysis.cell import describe_how_to_complete, describe_lacking_answers
from lm_eval_uspace.analysis.columns import TRUNCATED
from lm_eval_uspace.analysis.counting import UNDECIDED, UNDECIDED_ADVICE
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS, AUROC_ALL, accuracy_bounds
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
_CHECK_THE_MARKER = (
    "A finding depends on answers whose thinking did not end exactly once. Check think_end_token "
    "and the chat template, or end the thinking with think_budget."
)
# Advice for each reason that `depends_on` can list. "truncated" has no entry, because
# `truncation_warning` gives the advice for it.
_REMEDIES = {
    "no_marker": _CHECK_THE_MARKER,
    "multi_marker": _CHECK_THE_MARKER,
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
    """Return the sentences of a scope's findings, and the shell commands that they refer to."""
    reasons = _reasons_that_verdicts_depend_on(scope, analysis)
    # The mean across models gives no advice, because each model's findings already give it.
    with_remedy = scope not in analysis.layout.across_models
    warnings, commands = truncation_warning(
        scope, with_remedy=with_remedy, changes_a_verdict=TRUNCATED in reasons
    )
    if with_remedy:
        warnings += [remedy for reason, remedy in _REMEDIES.items() if reason in reasons]
    distinct_warnings = list(dict.fromkeys(warnings))  # Two reasons can have the same remedy.
    return distinct_warnings + _sentences(scope, analysis), commands


def _reasons_that_verdicts_depend_on(scope: Scope, analysis: Analysis) -> set[str]:
    """Return the reasons, such as "truncated", on which any of a scope's verdicts depends."""
    # `analysis.lens_comparisons` holds the comparisons of U-Lens with the mean entropy.
    comparisons = _in_scope([*analysis.comparisons, *analysis.lens_comparisons], scope)
    # Two scores are also compared with length: the best-ranked one, and U-Lens.
    ranking = analysis.rankings[scope]  # None if no score can be ranked.
    if ranking:
        comparisons.append(ranking.against_length)
    ulens_against_length = analysis.against_length.get(scope)  # None if the scope has no U-Lens.
    if ulens_against_length:
        comparisons.append(ulens_against_length)
    return {reason for comparison in comparisons for reason in comparison.depends_on}


def _in_scope(comparisons: list[ScoreComparison], scope: Scope) -> list[ScoreComparison]:
    return [comparison for comparison in comparisons if comparison.scope is scope]


def _sentences(scope: Scope, analysis: Analysis) -> list[str]:
    """Return all of a scope's findings except the warnings and their remedies."""
    total = sum(cell.n_asked for cell in scope.cells)
    accuracy = scope.estimate(ANSWERS, "acc").value
    opening = f"{scope.n_scored:,} of {total:,} answers were scored"
    # An unfinished run is read up to its first unfinished item in the shuffled order, which gives
    # a random sample. `pending` is the number of remaining items.
    if any(cell.info.pending for cell in scope.cells):
        opening = f"The run is unfinished, so this is a random sample of its questions. {opening}"
    if scope.lacks_many_answers:
        return [f"{opening}. {why_no_finding(scope)}", describe_how_to_complete(scope.cells)]
    if math.isnan(accuracy):  # Some cell has no scored answer.
        return [f"{opening}. The status table says why.", *_with_truncated_sentences(scope)]
    article = "a mean" if len(scope.cells) > 1 else "an"
    return [
        f"{opening}, with {article} accuracy of {percent(accuracy)}%.",
        *labelled_sample_sentences(scope),
        *undecided_sentences(scope),
        *_forced_sentences(scope),
        *length_sentences(scope),
        *_fitted_sentences(scope),
        *_with_truncated_sentences(scope),
        *comparison_sentences(_in_scope(analysis.comparisons, scope)),
        *ulens_sentences(scope, analysis),
    ]


def why_no_finding(scope: Scope) -> str:
    """Say why a scope that lacks many answers has no finding, and what its accuracy could be."""
    accuracy = scope.estimate(ANSWERS, "acc")
    sentence = f"No finding can be stated, since {describe_lacking_answers(scope.cells)}."
    if not scope.n_scored:  # The accuracy could be anything from 0% to 100%.
        return sentence
    # When many answers are lacking, `low` and `high` are not a bootstrap interval. `low` counts all
    # lacking and undecided answers as wrong, and `high` counts them all as right.
    bounds = f"{percent(accuracy.low)}% and {percent(accuracy.high)}%"
    return f"{sentence} The accuracy lies between {bounds}."


def labelled_sample_sentences(scope: Scope) -> Iterator[str]:
    """Say how many answers the results use, if only a random sample of them was labelled."""
    n_unsampled = sum(int(cell.unsampled.sum()) for cell in scope.cells)
    if n_unsampled:  # Some answers are outside the labelled sample.
        # `cell.counted` marks the scored, failed and undecided answers in the sample.
        n_counted = sum(int(cell.counted.sum()) for cell in scope.cells)
        yield (
            "Not all answers have a label, so the results are for a random sample of "
            f"{n_counted:,}. It includes its share of the answers that failed, such as truncated "
            "ones."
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
            'think_budget. These results include them. "Without forced answers" leaves them out.'
        )


def _with_truncated_sentences(scope: Scope) -> Iterator[str]:
    """Give the results with failed answers included, if a built-in task's metric has graded them.

    For simplicity, the sentence calls all failed answers "truncated".
    """
    if not any(cell.task_graded_failures.any() for cell in scope.cells):
        return
    n_answers = scope.estimate("length", AUROC_ALL).n
    aurocs = {}
    # `rankable_scores` lists all scores except length, the fitted scores and the constant ones.
    for name in ("length", *scope.rankable_scores):
        auroc = scope.estimate(name, AUROC_ALL)
        # AUROCs are comparable only on the same answers, so skip a score that some answers lack.
        if auroc.n == n_answers and not math.isnan(auroc.value):
            aurocs[name] = auroc
    accuracy = percent(scope.estimate(ANSWERS, "acc_all").value)
    sentence = f"Counting truncated answers as the task grades them, the accuracy is {accuracy}%."
    if aurocs:
        best = max(aurocs, key=lambda name: aurocs[name].value)
        best_auroc = format_with_interval(aurocs[best])
        sentence += f" Then {score_title(best)} has the highest AUROC, {best_auroc}."
    yield sentence


def length_sentences(scope: Scope) -> list[str]:
    """Answer a question that the report asks: how much of the scores' AUROC comes from length?"""
    if scope.lacks_many_answers:
        return [f"That cannot be said, since {describe_lacking_answers(scope.cells)}."]
    if not all(cell.n_scored for cell in scope.cells):  # One empty cell makes the mean undefined.
        return ["That cannot be said, since there is no scored answer."]
    return [_length_alone_sentence(scope), *_ranking_sentences(scope)]


def _length_alone_sentence(scope: Scope) -> str:
    """Say how well length itself flags wrong answers, without and with length control."""
    raw = scope.estimate("length", "auroc")
    controlled = scope.estimate("length", "auroc_lc")
    if math.isnan(raw.value):
        # Whatever leaves the raw AUROC undefined, such as having no wrong answer, also prevents
        # length control. The same explanation therefore serves for both.
        return f"AUROC is undefined: {why_no_length_control(scope.cells)}."

    opening = f"Length alone has an AUROC of {format_with_interval(raw)}, where 50 is chance."
    cannot_say = f"{opening} How much of the other scores is length cannot be said"
    if scope.has_small_tasks:
        return f"{cannot_say}: most of the tasks are too small for length control."
    if math.isnan(controlled.value):
        return f"{cannot_say}: {why_no_length_control(scope.cells)}."
    if scope.has_constant_length:
        return "All answers are equally long, so length control has nothing to control here."
    if scope.has_single_length_bin:  # The lengths vary, but ties put a whole cell into one bin.
        return f"{cannot_say}: too many answers have the same length to sort them into bins."
    beats_chance = controlled.value > _CHANCE_AUROC
    remark = ", which is the number to beat" if beats_chance else ""
    return f"{opening} Under length control it has {format_with_interval(controlled)}{remark}."


def _ranking_sentences(scope: Scope) -> Iterator[str]:
    """Say which score comes highest, and which loses most to length control.

    Only scores that cover every scored item can be ranked against each other.
    """
    constant_scores = scope.constant_scores
    if constant_scores:
        yield f"Constant, and so not ranked: {join_titles(constant_scores)}."
    raw = {name: scope.estimate(name, "auroc") for name in scope.rankable_scores}
    below_chance = [name for name in raw if raw[name].high < _CHANCE_AUROC]
    has_enough_answers = _has_enough_answers_for_claim(scope)
    if below_chance and has_enough_answers:
        yield f"Below chance, with higher values on right answers: {join_titles(below_chance)}."
    complete_scores = [name for name in raw if raw[name].n == scope.n_scored]
    if not complete_scores:
        return
    lacks_length_control = scope.has_single_length_bin or scope.has_small_tasks
    if lacks_length_control:
        best = max(complete_scores, key=lambda name: raw[name].value)
        yield (
            f"Without length control {score_title(best)} comes highest, at "
            f"{format_with_interval(raw[best])}."
        )
        return
    controlled = {name: scope.estimate(name, "auroc_lc") for name in complete_scores}
    # These scores share their answers and bins, so if one result is undefined, all of them are.
    if math.isnan(controlled[complete_scores[0]].value):
        return
    best = max(complete_scores, key=lambda name: controlled[name].value)
    among = " of the scores that cover every item" if len(complete_scores) < len(raw) else ""
    yield (
        f"Under length control {score_title(best)} comes highest{among}, at "
        f"{format_with_interval(controlled[best])}. Without control it has "
        f"{percent(raw[best].value)}."
    )
    # `auroc_drop` is the raw AUROC minus the length-controlled AUROC, both measured on the answers
    # in usable bins only. `drop.in_bins` is the number of those answers.
    biggest_loser = max(complete_scores, key=lambda name: scope.estimate(name, "auroc_drop").value)
    drop = scope.estimate(biggest_loser, "auroc_drop")
    if drop.low > 0 and has_enough_answers:
        controlled_auroc = controlled[biggest_loser].value
        raw_auroc_in_bins = controlled_auroc + drop.value
        where = ""
        if drop.in_bins != scope.n_scored:
            where = f", on the {drop.in_bins:,} items in usable length bins"
        yield (
            f"Other than Length, {score_title(biggest_loser)} loses most under length control: "
            f"from {percent(raw_auroc_in_bins)} to {percent(controlled_auroc)}, a drop of "
            f"{format_with_interval(drop)}{where}."
        )


def _has_enough_answers_for_claim(scope: Scope) -> bool:
    """Return whether enough answers are right, and enough wrong, to base a claim on an interval."""
    # Only the answers that have `scores` are counted. Every answer has a length, so all count.
    return why_too_few_for_verdict(scope.cells, scores=["length"]) is None


def _fitted_sentences(scope: Scope) -> Iterator[str]:
    """Give the AUROC of each fitted score that all of the scope's cells have."""
    clauses = []
    for name in fitted_names(scope.cells):
        raw = scope.estimate(name, "auroc")
        controlled = scope.estimate(name, "auroc_lc")
        if raw.n_cells == len(scope.cells) and not math.isnan(raw.value):
            values = f"{percent(raw.value)} / {percent(controlled.value)}"
            clauses.append(f"{score_title(name)} has {values}")
    if clauses:
        yield (
            f"Among the scores trained on other graded answers, {join_with_and(clauses)} (AUROC, "
            "raw / length-controlled)."
        )


def comparison_sentences(comparisons: list[ScoreComparison]) -> Iterator[str]:
    """Give the verdicts of the first few comparisons, except undefined or redundant ones."""
    for comparison in comparisons[:_MOST_COMPARISONS]:
        is_length_controlled = comparison.pair.metric.endswith("_lc")
        # With a single length bin, a length-controlled metric only repeats the raw one.
        repeats_raw = comparison.scope.has_single_length_bin and is_length_controlled
        if _has_verdict(comparison) and not repeats_raw:
            yield _verdict_sentence(comparison)
    if len(comparisons) > _MOST_COMPARISONS:
        yield f"The table of comparisons has all {len(comparisons)}."


def _has_verdict(comparison: ScoreComparison) -> bool:
    return comparison.result.reason is None  # `reason` says why a verdict is undefined.


def _verdict_sentence(comparison: ScoreComparison) -> str:
    result = comparison.result
    metric = metric_title(comparison.pair.metric)
    first = score_title(comparison.pair.first)
    second = score_title(comparison.pair.second)
    if comparison.depends_on:
        depends_on_phrase = verdict_text(comparison)
        gap_change = describe_gap_change(comparison)
        return f"On {metric}, whether {first} beats {second} {depends_on_phrase}. {gap_change}"
    # `result.missing` counts the items that were left out because they lack one of the two scores.
    shared = f", on the {result.n:,} items that have both" if result.missing else ""
    return (
        f"On {metric}, {first} {_VERBS[result.verdict]} {second}: "
        f"{percent(result.difference, signed=True)}, with a "
        f"{percent_with_symbol(result.level)} interval of "
        f"{format_interval(result.low, result.high, signed=True)}{shared}."
    )


def ulens_sentences(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Say whether U-Lens beats the mean entropy on raw AUROC, and what A-cone achieves alone.

    A-cone is measured among answers of equal entropy, and is ranked among random bases.
    """
    for comparison in _in_scope(analysis.lens_comparisons, scope):
        if comparison.pair.metric == "auroc" and _has_verdict(comparison):
            yield _verdict_sentence(comparison)
    yield from entropy_sentences(scope, analysis)
    clauses = []
    # For each metric, `among_random` holds A-cone's values with many random bases in place of the
    # real one. It has no entry for a scope without stored read-outs.
    for metric, random_values in analysis.among_random.get(scope, {}).items():
        if metric != BALANCED_AUROC:  # Only the report's table shows it, to keep this text short.
            value = scope.estimate("a_cone", metric).value
            percent_below = 100 * percentile(value, random_values)
            clauses.append(
                f"its {metric_title(metric)} of {percent(value)} is above "
                f"{percent_below:.3g}% of {len(random_values)} random bases"
            )
    if clauses:
        yield f"For A-cone, {join_with_and(clauses)}."
