"""Build the report's first screen, which answers three questions for each model.

They are whether a score beats length, which score is best, and whether the run can be trusted.
`scope.estimate(score, metric)` gives a value with its interval, and `ANSWERS` takes the place of a
score for accuracy.

A *verdict* here is the outcome of comparing two scores. A scope's *lead* is the comparison that
answers the main question, usually U-Lens against length. A *dispute* is an answer on which the
grading rules differ.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.cell import ScoredCell, how_to_complete, why_unfair
from lm_eval_uspace.analysis.numbers.agreement import is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.numbers.headline import ScoreRanking
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import why_too_few
from lm_eval_uspace.analysis.score_names import fitted_names
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content.document import Headline, KeyQuestion, ReportTable
from lm_eval_uspace.report.content.findings import (
    accuracy_range,
    findings,
    sample_sentences,
    undecided_sentences,
)
from lm_eval_uspace.report.content.grading import repeat_under_other_rules
from lm_eval_uspace.report.content.leads import (
    MOST_MODELS,
    NO_WARNING,
    UNDECIDED,
    beats_chance,
    compared_scores,
    entry_id,
    first_screen_rows,
    gap_text,
    leading_comparison,
    leading_scores,
    named_verdict,
    short_verdict,
    side_by_side,
)
from lm_eval_uspace.report.content.score_tables import leading_table
from lm_eval_uspace.report.content.shown import shown_side_by_side
from lm_eval_uspace.report.content.truncation import MANY_TRUNCATED
from lm_eval_uspace.report.content.unscored import describe_gap_change, describe_way, verdict_text
from lm_eval_uspace.report.glossary import list_titles, score_title
from lm_eval_uspace.utils.formatting import (
    counted,
    metric_name,
    percent,
    with_interval,
)

BEST_QUESTION = "Which score is best?"
TRUST_QUESTION = "Can this run be trusted?"
# With more models than this, the first screen has their summary in place of a line for each.
MOST_LISTED = 8
# With fewer right or wrong answers, an interval of AUROC is some 20 points wide.
_FEWEST_OF_EACH = 30
# Disputes get a warning at this share of all answers, or of the rarer class (right or wrong), on
# which AUROC rests.
_MANY_DISPUTES = 0.1


def overview(analysis: Analysis) -> ReportTable | None:
    """Return a short table of the leading scores, or None if the models are too many.

    It is also None if no model has an AUROC.
    """
    scopes = [
        scope
        for scope in analysis.layout.by_model
        if not math.isnan(scope.estimate("length", "auroc").value)
    ]
    if not scopes or len(analysis.layout.by_model) > MOST_MODELS:
        return None
    names = _overview_scores(scopes, compared_scores(analysis))
    all_names: set[str] = set()
    for scope in scopes:
        all_names.update(scope.scores)
    n_hidden = len(all_names) - len(names)
    more = f" The report has {counted(n_hidden, 'more score')}." if n_hidden else ""
    if len(scopes) == 1:
        caption = f"In percent, with 95% intervals; 50 is chance.{more}"
        title = scopes[0].name if len(analysis.layout.by_model) > 1 else ""
        return replace(leading_table(scopes[0], names), title=title, caption=caption)
    caption = f"AUROC in percent, raw / length-controlled; 50 is chance.{more}"
    return replace(side_by_side(scopes, names, ["auroc", "auroc_lc"]), caption=caption)


def _overview_scores(scopes: list[Scope], compared: list[str]) -> list[str]:
    """Return the scores of `--show`, or else the leading ones of the first scope with U-Lens."""
    if scopes[0].show is not None:
        names, _ = shown_side_by_side(scopes)
        return first_screen_rows(names, compared)
    with_lens = [scope for scope in scopes if "ulens" in scope.scores]
    names = leading_scores(with_lens[0] if with_lens else scopes[0], compared)
    for name in compared:  # Only another scope may have it.
        if name not in names and any(name in scope.scores for scope in scopes):
            names.append(name)
    return first_screen_rows(names, compared)


def headline(scope: Scope, analysis: Analysis) -> Headline:
    """Build the summary of one scope."""
    ranking = analysis.best[scope]
    lead = leading_comparison(scope, analysis)
    if ranking:
        questions = [_best_score_question(ranking, scope.n_scored)]
    else:
        questions = [KeyQuestion(BEST_QUESTION, UNDECIDED, [_why_no_ranking(scope)])]
    lens = analysis.against_length.get(scope)
    if lens and lens is not lead:  # `--compare` has put another comparison first.
        questions.append(_beats_length_question(lens))
    if ranking and ranking.against_length is not lens:  # The best score has its own comparison.
        questions.append(_beats_length_question(ranking.against_length))
    questions.append(_trust_question(scope, analysis))

    if lead is None:
        verdict = UNDECIDED
        gap = _why_no_ranking(scope).removesuffix(".")
    else:
        verdict = named_verdict(lead)
        absent = [name for name in lead.pair.names if name not in scope.scores]
        is_one_model = scope not in analysis.layout.across_models
        if absent and is_one_model:
            gap = f"this model lacks {list_titles(absent)}"
        else:
            gap = gap_text(lead)
    sentences, commands = findings(scope, analysis)
    is_listed = len(analysis.layout.by_model) <= MOST_LISTED
    if scope in analysis.layout.across_models:  # The mean is listed only if it has a verdict.
        is_listed = lead is not None and not lead.result.reason
    return Headline(
        scope_name=scope.name,
        entry_id=entry_id(scope, analysis),
        is_listed=is_listed,
        verdict=verdict,
        gap=gap,
        key_questions=questions,
        findings=sentences,
        commands=commands,
    )


def _why_no_ranking(scope: Scope) -> str:
    if scope.lacks_many:
        return f"{why_unfair(scope.cells)}."
    if scope.rivals:  # There are scores besides length.
        return f"AUROC is undefined: {scope.apart or 'no score covers these answers'}."
    if scope.constant:
        return (
            "Length is the only score here, apart from constant ones: "
            f"{list_titles(scope.constant)}."
        )
    if len({cell.model for cell in scope.cells}) > 1:
        return "Length is the only score that all models have."
    return "Length is the only score here."


def _best_score_question(ranking: ScoreRanking, n_scored: int) -> KeyQuestion:
    """Name the best score, with everything that qualifies its first place.

    No score is called the best if it may be no better than chance, or if there are too few wrong
    or right answers for a verdict.

    Args:
        ranking: The scores in order, on the answers that have all of them.
        n_scored: The number of all scored answers, which can be larger.
    """
    scope = ranking.against_length.scope
    metric = ranking.metric
    best_name, *other_names = ranking.ranked
    too_few = why_too_few(scope.cells, [best_name])
    if too_few:
        return KeyQuestion(BEST_QUESTION, UNDECIDED, [f"There are too few answers: {too_few}."])
    best = scope.estimate(best_name, metric)
    sentences = [f"Its {metric_name(metric)} is {with_interval(best)}, where 50 is chance."]
    short_answer = score_title(best_name)
    if not beats_chance(best, n_tried=len(ranking.ranked)):
        short_answer = "None is clearly better than chance"
        sentences = [
            f"{score_title(best_name)} has the highest {metric_name(metric)}, "
            f"{with_interval(best)}, where 50 is chance."
        ]
        if best.low > 0.5:
            sentences.append(f"The highest of {len(ranking.ranked)} scores can reach that by luck.")
    # The other scores whose values lie within the best one's interval.
    close = [name for name in other_names if scope.estimate(name, metric).value >= best.low]
    if len(close) == 1:
        sentences.append(f"{score_title(close[0])} is within that interval.")
    elif close:
        others = counted(len(close) - 1, "other")
        sentences.append(f"{score_title(close[0])} and {others} are within that interval.")
    for way, winner in ranking.other_winners.items():
        sentences.append(f"Counting {describe_way(way, scope)}, {score_title(winner)} comes first.")
    if scope.n_scored < n_scored:
        sentences.append(
            f"All are compared on the {scope.n_scored:,} answers that have each score."
        )
    if ranking.sparse:
        sentences.append(f"Too many answers lack {list_titles(ranking.sparse)} to rank it here.")
    better_fitted = {}
    for name in fitted_names(scope.cells):
        fitted = scope.estimate(name, metric)
        if fitted.value > best.value and fitted.cells == len(scope.cells):
            better_fitted[name] = fitted.value
    if better_fitted:
        best_fitted = max(better_fitted, key=lambda name: better_fitted[name])
        value = percent(better_fitted[best_fitted])
        sentences.append(
            f"{score_title(best_fitted)} reaches {value}, but must be trained on graded answers."
        )
    return KeyQuestion(BEST_QUESTION, short_answer, sentences)


def _beats_length_question(comparison: ScoreComparison) -> KeyQuestion:
    """Say whether a score has a higher AUROC than length, given their comparison."""
    scope = comparison.scope
    name = comparison.pair.first
    auroc = percent(scope.estimate(name, "auroc").value)
    length_auroc = percent(scope.estimate("length", "auroc").value)
    sentences = [f"Its AUROC is {auroc}, and Length alone has {length_auroc}."]
    if comparison.depends_on:
        sentences.append(describe_gap_change(comparison))
    elif comparison.result.reason is None:
        sentences.append(f"The gap is {gap_text(comparison)}.")
    balanced = scope.estimate(name, "auroc_bal")
    if not math.isnan(balanced.value):
        sentences.append(
            f"With the effect of length removed, its balanced AUROC is {with_interval(balanced)}."
        )
    question = f"Does {score_title(name)} beat length?"
    return KeyQuestion(question, short_verdict(comparison), sentences)


def _trust_question(scope: Scope, analysis: Analysis) -> KeyQuestion:
    """Say whether the run can be trusted, with the most serious warning first."""
    if scope.lacks_many:
        sentences = [accuracy_range(scope), how_to_complete(scope.cells)]
        return KeyQuestion(TRUST_QUESTION, "Not yet", sentences)
    serious = list(_serious_warnings(scope))
    minor = list(_minor_warnings(scope, analysis))
    sentences = [*serious, *minor, _accuracy_sentence(scope)]
    if serious:
        return KeyQuestion(TRUST_QUESTION, "Not yet", sentences)
    if minor:
        return KeyQuestion(TRUST_QUESTION, "With care", sentences)
    if len(scope.recorded) < len(scope.cells):  # Some cells are from no run folder.
        sentences.append(
            "A table does not show how its answers were graded, or which were left out."
        )
    return KeyQuestion(TRUST_QUESTION, NO_WARNING, sentences)


def _accuracy_sentence(scope: Scope) -> str:
    accuracy = scope.estimate(ANSWERS, "acc").value
    total = sum(cell.n_asked for cell in scope.cells)
    opening = f"{scope.n_scored:,} of {total:,} answers were scored"
    if math.isnan(accuracy):
        return f"{opening}."
    if len(scope.cells) > 1:
        return f"{opening}, and the mean accuracy over tasks and seeds is {percent(accuracy)}%."
    return f"{opening}, and {percent(accuracy)}% of those are right."


def _serious_warnings(scope: Scope) -> Iterator[str]:
    """Yield the reasons not to use the scope's numbers yet."""
    # A leak is thinking, or a special token, that has ended up in the text that was graded.
    leaks = [facts.leaks for _, facts in scope.recorded]
    if any(leak.answers_with_tokens for leak in leaks):
        yield "Some graded answers contain an unknown special token, so they may include thinking."
    if any(leak.thinking for leak in leaks):
        yield "Thinking was graded as if it were the answer."
    if scope.has_small_tasks:
        # In a mean over many small tasks, no single task has enough answers. Their total counts.
        if sum(map(_rarer_class_size, scope.cells)) < _FEWEST_OF_EACH:
            yield (
                f"It has under {_FEWEST_OF_EACH} right answers or under {_FEWEST_OF_EACH} wrong "
                "ones, which is too few."
            )
        return
    weakest_cell = min(scope.cells, key=_rarer_class_size)
    if _rarer_class_size(weakest_cell) < _FEWEST_OF_EACH:
        subject = weakest_cell.name if len(scope.cells) > 1 else "It"
        yield (
            f"{subject} has under {_FEWEST_OF_EACH} right answers or under {_FEWEST_OF_EACH} wrong "
            "ones, which is too few."
        )


def _minor_warnings(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Yield the reasons to use the scope's numbers with care."""
    cells = scope.cells
    models = {cell.model for cell in cells}
    empty = [cell.name for cell in analysis.cells if cell.model in models and not cell.ids]
    if empty:
        yield f"The results leave out {'; '.join(empty)}, where there is no answer yet."
    # `pending` counts the items that do not count yet, and `damaged` lists unreadable traces.
    if any(cell.info.pending or cell.info.damaged for cell in cells):
        yield (
            "It is unfinished or has damaged files, so the results are for a sample of its "
            "questions."
        )
    if any(cell.info.of_other_shards for cell in cells):
        yield "It is only a part: some of its shards are not here."
    yield from sample_sentences(scope)
    lead = leading_comparison(scope, analysis)
    if lead and lead.depends_on:
        yield f"Its finding {verdict_text(lead)}."
        yield from undecided_sentences(scope)
    # The worst cell's share. Answers outside a labelled sample are left out of both counts.
    unscored_share = max(1 - cell.n_scored / (~cell.unsampled).sum() for cell in cells)
    if unscored_share >= MANY_TRUNCATED:
        prefix = "Up to " if len(cells) > 1 else ""
        yield (
            f"{prefix}{percent(unscored_share)}% of the answers are unfinished or ungraded, "
            "and left out."
        )
    # `usable_share` is the share of the scored answers in length bins that can be measured.
    # `uncontrolled` means that the lengths tie into one bin.
    bins_hold_enough = all(cell.usable_share >= LOW_USABLE_SHARE for cell in cells)
    has_weak_control = scope.uncontrolled or not bins_hold_enough
    if has_weak_control and not scope.is_equally_long:
        yield "There are too few answers, or too many of one length, for a full length control."
    if lead and not lead.result.reason:
        yield from _rule_dependence_warnings(lead, analysis)
    yield from _dispute_warnings(cells)
    if any(facts.retokenised for _, facts in scope.recorded):
        yield "Some answers came without their tokens, so their scores are approximate."


def _rule_dependence_warnings(lead: ScoreComparison, analysis: Analysis) -> Iterator[str]:
    """Warn if another grading rule gives the leading comparison another verdict."""
    first = score_title(lead.pair.first)
    second = score_title(lead.pair.second)
    for rule, comparison in repeat_under_other_rules(lead, analysis).items():
        if comparison.result.verdict != lead.result.verdict:
            yield (
                f"Whether {first} beats {second} changes with the grading rule. Under {rule}: "
                f"{short_verdict(comparison).lower()}."
            )


def _dispute_warnings(cells: list[ScoredCell]) -> Iterator[str]:
    """Warn if the rules disagree on many of a cell's answers, or on many of the rarer class."""
    for cell in cells:
        n_disputed = sum(is_disputed(answer) for answer in cell.answers)
        if n_disputed > _MANY_DISPUTES * len(cell.answers):
            place = f" in {cell.name}" if len(cells) > 1 else ""
            yield (
                f"The grading rules disagree on {n_disputed:,} of "
                f"{counted(len(cell.answers), 'answer')}{place}."
            )
            return
    n_disputed = sum(_count_disputes(cell) for cell in cells)
    n_rarer = sum(_rarer_class_size(cell) for cell in cells)
    if n_disputed and n_disputed >= _MANY_DISPUTES * n_rarer:
        yield f"The grading rules disagree on {counted(n_disputed, 'answer')}."


def _count_disputes(cell: ScoredCell) -> int:
    """Count the answers on which the grading rules disagree.

    The `paper` rule is asked only if it is the one in use. It is known to make mistakes, so its
    dissent is no reason to doubt a better rule.
    """
    ignored_rule = None if cell.info.rule_in_use == PAPER_RULE else PAPER_RULE
    return sum(is_disputed(answer, but=ignored_rule) for answer in cell.answers)


def _rarer_class_size(cell: ScoredCell) -> int:
    """Return the number of right answers or of wrong answers, whichever is smaller."""
    n_wrong = int(cell.wrong[cell.scored].sum())
    return min(n_wrong, cell.n_scored - n_wrong)
