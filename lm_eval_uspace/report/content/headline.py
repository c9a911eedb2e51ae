"""Build the report's first screen, which answers three questions for each model.

Does a score beat length? Which score is best? Can the run be trusted? `headline` answers them for
one scope, and `overview` builds a table of AUROCs for all models.

A *verdict* here is the outcome of comparing two scores, and the *gap* is the difference between
their metrics. A scope's *lead* is its main comparison: the first one that the user asked for with
`--compare`. Without that flag, the lead is U-Lens against length, or the best score against length
if the scope has no U-Lens.

`scope.estimate(score, metric)` gives the metric's `value`, and the bounds `low` and `high` of its
confidence interval. The metrics here are "auroc" (raw), "auroc_lc" (length-controlled) and
"auroc_bal" (balanced). `analysis.layout.by_model` holds a scope for each model's mean over tasks,
and one for each task that the mean leaves out, for example because the task is too small.
"""

import math
from dataclasses import replace

from lm_eval_uspace.analysis.cell import describe_lacking_answers
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.headline import ScoreRanking
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import why_too_few_for_verdict
from lm_eval_uspace.analysis.score_names import fitted_names
from lm_eval_uspace.report.content.document import Headline, KeyQuestion, ReportTable
from lm_eval_uspace.report.content.findings import findings
from lm_eval_uspace.report.content.leads import (
    CANNOT_BE_SAID,
    MOST_SIDE_BY_SIDE,
    beats_chance,
    compared_scores,
    cut_to_first_screen,
    first_screen_scores,
    gap_text,
    leading_comparison,
    named_verdict,
    page_anchor,
    short_verdict,
    side_by_side_table,
)
from lm_eval_uspace.report.content.score_tables import narrow_auroc_table
from lm_eval_uspace.report.content.shown import side_by_side_rows
from lm_eval_uspace.report.content.trust import trust_question
from lm_eval_uspace.report.content.unscored import describe_gap_change, describe_way
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.formatting import (
    counted,
    format_with_interval,
    metric_title,
    percent,
)

BEST_QUESTION = "Which score is best?"
# If `layout.by_model` has more scopes than this, the first screen lists only means across models.
MOST_LISTED = 8


def overview(analysis: Analysis) -> ReportTable | None:
    """Return a short table with the AUROCs of the most important scores.

    The result is None if `layout.by_model` has too many scopes to show side by side, or if none of
    them has an AUROC.
    """
    # Leave out the scopes in which AUROC is undefined, as when all answers are right. Length is
    # used for this test because it is the one score that every scope has.
    scopes = [
        scope
        for scope in analysis.layout.by_model
        if not math.isnan(scope.estimate("length", "auroc").value)
    ]
    if not scopes or len(analysis.layout.by_model) > MOST_SIDE_BY_SIDE:
        return None
    names = _overview_scores(scopes, compared_scores(analysis))
    all_names = {name for scope in scopes for name in scope.scores}
    n_hidden = len(all_names) - len(names)
    more = f" The report has {counted(n_hidden, 'more score')}." if n_hidden else ""
    if len(scopes) == 1:
        caption = f"In percent, with 95% intervals; 50 is chance.{more}"
        # If other scopes were left out, the title says which scope the table shows.
        title = scopes[0].name if len(analysis.layout.by_model) > 1 else ""
        return replace(narrow_auroc_table(scopes[0], names), title=title, caption=caption)
    caption = f"AUROC in percent, raw / length-controlled; 50 is chance.{more}"
    return replace(side_by_side_table(scopes, names, ["auroc", "auroc_lc"]), caption=caption)


def _overview_scores(scopes: list[Scope], compared: list[str]) -> list[str]:
    """Choose the scores that get a row in the overview table.

    The user can choose them with `--show`. Otherwise they are the most important scores of one
    scope, preferably a scope with U-Lens. `cut_to_first_screen` limits the number of rows.

    Args:
        scopes: The scopes that the table shows.
        compared: The scores that `--compare` names. `cut_to_first_screen` never removes them.
    """
    if scopes[0].show is not None:  # The user gave `--show`. Every scope holds the same value.
        selected_names, _caption_sentences = side_by_side_rows(scopes)
        return cut_to_first_screen(selected_names, compared)
    with_ulens = [scope for scope in scopes if "ulens" in scope.scores]
    reference_scope = with_ulens[0] if with_ulens else scopes[0]
    names = first_screen_scores(reference_scope, compared)
    # Add the compared scores that the reference scope lacks, but another scope has.
    for name in compared:
        if name not in names and any(name in scope.scores for scope in scopes):
            names.append(name)
    return cut_to_first_screen(names, compared)


def headline(scope: Scope, analysis: Analysis) -> Headline:
    """Build one scope's summary: the verdict and gap of its lead, and further questions."""
    ranking = analysis.rankings[scope]  # None if no score can be ranked.
    lead = leading_comparison(scope, analysis)
    if ranking:
        questions = [_best_score_question(ranking, scope.n_scored)]
    else:
        questions = [KeyQuestion(BEST_QUESTION, CANNOT_BE_SAID, [_why_no_ranking(scope)])]
    questions += _questions_about_length(scope, analysis, lead)
    questions.append(trust_question(scope, analysis))

    is_mean_of_models = scope in analysis.layout.across_models
    if lead is None:  # There is no `--compare`, no U-Lens and no ranking.
        verdict = CANNOT_BE_SAID
        gap = _why_no_ranking(scope).removesuffix(".")
    else:
        verdict = named_verdict(lead)
        absent = [name for name in lead.pair.names if name not in scope.scores]
        if absent and not is_mean_of_models:  # "This model" would be wrong for a mean of models.
            gap = f"this model lacks {join_titles(absent)}"
        else:
            gap = gap_text(lead)  # If the gap is undefined, this text gives the reason.
    # Sentences that state the results in full, and shell commands that continue truncated answers.
    sentences, commands = findings(scope, analysis)
    # `is_listed` says whether the first screen's list of verdicts has a line for this scope.
    if is_mean_of_models:
        # A mean is listed only if it has a verdict. `reason` is set if the verdict is undefined.
        is_listed = lead is not None and not lead.result.reason
    else:
        is_listed = len(analysis.layout.by_model) <= MOST_LISTED
    return Headline(
        scope_name=scope.name,
        entry_id=page_anchor(scope, analysis),
        is_mean_of_models=is_mean_of_models,
        is_listed=is_listed,
        verdict=verdict,
        gap=gap,
        key_questions=questions,
        findings=sentences,
        commands=commands,
    )


def _why_no_ranking(scope: Scope) -> str:
    """Return a sentence that says why no score can be ranked in this scope."""
    if scope.lacks_many_answers:
        return f"{describe_lacking_answers(scope.cells)}."
    if scope.rankable_scores:  # There are scores besides length, but none has an AUROC.
        # `why_set_apart` is the reason why a task is left out of the mean over tasks, or None.
        return f"AUROC is undefined: {scope.why_set_apart or 'no score covers these answers'}."
    if scope.constant_scores:
        return (
            "Length is the only score here, apart from constant ones: "
            f"{join_titles(scope.constant_scores)}."
        )
    if len({cell.model for cell in scope.cells}) > 1:
        return "Length is the only score that all models have."
    return "Length is the only score here."


def _best_score_question(ranking: ScoreRanking, n_scored: int) -> KeyQuestion:
    """Name the best score, and add any caveats.

    No score is called the best if it may be no better than chance, or if there are too few wrong
    or right answers for a verdict.

    Args:
        ranking: The scores, best first. They were ranked on only those answers that have a value
            for every ranked score.
        n_scored: The number of scored answers, including those that the ranking left out.
    """
    ranked_scope = ranking.against_length.scope  # Only the answers that the ranking used.
    metric = ranking.metric
    best_name, *other_names = ranking.ranked
    why_too_few = why_too_few_for_verdict(ranked_scope.cells, [best_name])
    if why_too_few:
        return KeyQuestion(
            BEST_QUESTION, CANNOT_BE_SAID, [f"There are too few answers: {why_too_few}."]
        )
    best = ranked_scope.estimate(best_name, metric)
    if beats_chance(best, n_tried=len(ranking.ranked)):
        short_answer = score_title(best_name)
        sentences = [
            f"Its {metric_title(metric)} is {format_with_interval(best)}, where 50 is chance."
        ]
    else:
        short_answer = "None is clearly better than chance"
        sentences = [
            f"{score_title(best_name)} has the highest {metric_title(metric)}, "
            f"{format_with_interval(best)}, where 50 is chance."
        ]
        # The interval can lie above chance although `beats_chance` is false, because that test
        # also corrects for the number of scores that were tried.
        if best.low > 0.5:
            sentences.append(f"The highest of {len(ranking.ranked)} scores can reach that by luck.")
    within_interval = [
        name for name in other_names if ranked_scope.estimate(name, metric).value >= best.low
    ]
    if len(within_interval) == 1:
        sentences.append(f"{score_title(within_interval[0])} is within that interval.")
    elif within_interval:
        runner_up = score_title(within_interval[0])
        others = counted(len(within_interval) - 1, "other")
        sentences.append(f"{runner_up} and {others} are within that interval.")
    # Another score may be the best if, say, truncated answers count as wrong. `best_by_way` lists
    # only the ways of counting that change the winner.
    for way, winner in ranking.best_by_way.items():
        sentences.append(
            f"Counting {describe_way(way, ranked_scope)}, {score_title(winner)} comes first."
        )
    if ranked_scope.n_scored < n_scored:
        sentences.append(
            f"All are compared on the {ranked_scope.n_scored:,} answers that have each score."
        )
    if ranking.sparse_scores:  # These scores have a value for too few answers to be ranked.
        sentences.append(
            f"Too many answers lack {join_titles(ranking.sparse_scores)} to rank it here."
        )
    # Fitted scores are not ranked, because they need graded answers to train on. The best of them
    # is still mentioned if its metric exceeds that of the best ranked score.
    better_fitted = _fitted_scores_above(best.value, ranked_scope, metric)
    if better_fitted:
        best_fitted = max(better_fitted, key=lambda name: better_fitted[name])
        value = percent(better_fitted[best_fitted])
        sentences.append(
            f"{score_title(best_fitted)} reaches {value}, but must be trained on graded answers."
        )
    return KeyQuestion(BEST_QUESTION, short_answer, sentences)


def _fitted_scores_above(threshold: float, scope: Scope, metric: str) -> dict[str, float]:
    """Return the metric of each fitted score that covers all cells and exceeds `threshold`."""
    values = {}
    for name in fitted_names(scope.cells):
        estimate = scope.estimate(name, metric)
        covers_all_cells = estimate.n_cells == len(scope.cells)
        if covers_all_cells and estimate.value > threshold:
            values[name] = estimate.value
    return values


def _questions_about_length(
    scope: Scope, analysis: Analysis, lead: ScoreComparison | None
) -> list[KeyQuestion]:
    """Ask whether U-Lens beats length, and whether the best score does."""
    questions = []
    ulens_comparison = analysis.against_length.get(scope)  # None if the scope lacks U-Lens.
    is_answered_by_lead = ulens_comparison is lead
    if ulens_comparison and not is_answered_by_lead:
        questions.append(_beats_length_question(ulens_comparison))

    ranking = analysis.rankings[scope]
    if ranking:
        # If U-Lens ranks first, the ranking holds the same comparison as above, unless it used only
        # some of the answers. U-Lens then gets a separate question about those answers.
        is_same_comparison = ranking.against_length is ulens_comparison
        if not is_same_comparison:
            questions.append(_beats_length_question(ranking.against_length))
    return questions


def _beats_length_question(comparison: ScoreComparison) -> KeyQuestion:
    """Say whether a score has a higher AUROC than length, given their comparison.

    The comparison always uses the raw AUROC, whichever metric the ranking used. Length control
    would push length's own AUROC towards chance.
    """
    scope = comparison.scope
    name = comparison.pair.first
    auroc = percent(scope.estimate(name, "auroc").value)
    length_auroc = percent(scope.estimate("length", "auroc").value)
    sentences = [f"Its AUROC is {auroc}, and Length alone has {length_auroc}."]
    if comparison.depends_on:  # The verdict changes if, say, the truncated answers are counted.
        sentences.append(describe_gap_change(comparison))
    elif comparison.result.reason is None:  # The verdict is defined.
        sentences.append(f"The gap is {gap_text(comparison)}.")
    balanced = scope.estimate(name, "auroc_bal")
    if not math.isnan(balanced.value):
        sentences.append(
            "With the effect of length removed, its balanced AUROC is "
            f"{format_with_interval(balanced)}."
        )
    question = f"Does {score_title(name)} beat length?"
    return KeyQuestion(question, short_verdict(comparison), sentences)
