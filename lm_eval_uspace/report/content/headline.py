"""Build the *first screen*, which is the summary at the top of the report.

`overview` builds its table of AUROCs. `headline` summarizes one scope, with two parts:

- The *main comparison* of two scores. This is the first pair in `--compare`. Without that flag, it
  is U-Lens against length, or the best score against length if the scope has no U-Lens. Its
  *verdict* says whether the first score is better, and its *gap* is the difference in the metric.
- The *key questions* that a reader may have: Which score is best? Does it beat length? Can the run
  be trusted?

A scope with a headline is in one of two lists. `analysis.layout.by_model` has each model's mean
over tasks, and each task that is left out of that mean. `analysis.layout.across_models` has the
means over all models.
"""

import dataclasses
import math

from lm_eval_uspace.analysis.cell import describe_lacking_answers
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import Estimate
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

_WHICH_IS_BEST = "Which score is best?"
_CHANCE_AUROC = 0.5  # The report prints it in percent, as 50.
# If `layout.by_model` has more scopes than this, the first screen's list of verdicts omits them.
_MOST_LISTED_SCOPES = 8


def overview(analysis: Analysis) -> ReportTable | None:
    """Return a short table of the models' AUROCs, or None if no scope has an AUROC.

    The result is also None if the scopes are too many to show side by side. The report then has
    the section from `many_models.py` instead.
    """
    all_scopes = analysis.layout.by_model
    scopes = [scope for scope in all_scopes if _has_auroc(scope)]
    if not scopes or len(all_scopes) > MOST_SIDE_BY_SIDE:
        return None

    shown_scores = _overview_scores(scopes, compared_scores(analysis))
    all_scores = {name for scope in scopes for name in scope.scores}
    n_hidden = len(all_scores) - len(shown_scores)
    hidden_note = f" The report has {counted(n_hidden, 'more score')}." if n_hidden else ""
    if len(scopes) == 1:
        table = narrow_auroc_table(scopes[0], shown_scores)
        # If other scopes were left out, the title says which scope the table shows.
        title = scopes[0].name if len(all_scopes) > 1 else ""
        caption = f"In percent, with 95% intervals; 50 is chance.{hidden_note}"
        return dataclasses.replace(table, title=title, caption=caption)
    table = side_by_side_table(scopes, shown_scores, ["auroc", "auroc_lc"])
    caption = f"AUROC in percent, raw / length-controlled; 50 is chance.{hidden_note}"
    return dataclasses.replace(table, caption=caption)


def _has_auroc(scope: Scope) -> bool:
    """Return whether AUROC is defined in a scope. It is not if, say, all answers are right."""
    # Length is the one score that every scope has.
    return not math.isnan(scope.estimate("length", "auroc").value)


def _overview_scores(scopes: list[Scope], compared: list[str]) -> list[str]:
    """Choose the few scores that get a row in the overview table.

    Args:
        scopes: The scopes that the table shows.
        compared: The scores that `--compare` names. These are kept when rows must be dropped.
    """
    user_chose_scores = scopes[0].show is not None  # Every scope holds the value of `--show`.
    if user_chose_scores:
        chosen_scores, _ = side_by_side_rows(scopes)
        return cut_to_first_screen(chosen_scores, compared)

    # Take the scores of one scope, preferably one with U-Lens. Then add any compared score that
    # only the other scopes have.
    base_scope = next((scope for scope in scopes if "ulens" in scope.scores), scopes[0])
    names = first_screen_scores(base_scope, compared)
    for name in compared:
        if name not in names and any(name in scope.scores for scope in scopes):
            names.append(name)
    return cut_to_first_screen(names, compared)


def headline(scope: Scope, analysis: Analysis) -> Headline:
    """Build one scope's summary."""
    main_comparison = leading_comparison(scope, analysis)
    # The report's writers expect the best score to come first, and trust to come last.
    key_questions = [
        _best_score_question(scope, analysis.rankings[scope]),
        *_questions_about_length(scope, analysis, main_comparison),
        trust_question(scope, analysis),
    ]
    is_mean_of_models = scope in analysis.layout.across_models
    if main_comparison:
        verdict = named_verdict(main_comparison)
        gap_or_reason = _gap_or_reason(main_comparison, scope, is_mean_of_models=is_mean_of_models)
    else:  # The scope has neither U-Lens nor a best score to compare with length.
        verdict = CANNOT_BE_SAID
        gap_or_reason = _why_no_ranking(scope).removesuffix(".")  # A phrase, like any other gap.
    finding_sentences, shell_commands = findings(scope, analysis)
    return Headline(
        scope_name=scope.name,
        entry_id=page_anchor(scope, analysis),
        is_mean_of_models=is_mean_of_models,
        is_listed=_is_in_verdict_list(scope, analysis, main_comparison),
        verdict=verdict,
        gap=gap_or_reason,
        key_questions=key_questions,
        findings=finding_sentences,
        commands=shell_commands,
    )


def _gap_or_reason(comparison: ScoreComparison, scope: Scope, *, is_mean_of_models: bool) -> str:
    """Return a phrase with the comparison's gap, or with the reason why there is no gap."""
    absent_scores = [name for name in comparison.pair.names if name not in scope.scores]
    is_one_model = not is_mean_of_models
    if absent_scores and is_one_model:
        return f"this model lacks {join_titles(absent_scores)}"
    return gap_text(comparison)


def _is_in_verdict_list(
    scope: Scope, analysis: Analysis, main_comparison: ScoreComparison | None
) -> bool:
    """Return whether a scope gets a line in the first screen's list of verdicts."""
    if scope in analysis.layout.across_models:
        return main_comparison is not None and _is_verdict_defined(main_comparison)
    return len(analysis.layout.by_model) <= _MOST_LISTED_SCOPES


def _is_verdict_defined(comparison: ScoreComparison) -> bool:
    why_undefined = comparison.result.reason
    return why_undefined is None


def _why_no_ranking(scope: Scope) -> str:
    """Return a sentence that says why no score can be ranked in this scope."""
    if scope.lacks_many_answers:
        return f"{describe_lacking_answers(scope.cells)}."
    has_scores_to_rank = bool(scope.rankable_scores)
    if has_scores_to_rank:  # Their AUROCs must all be undefined.
        # If the scope is a task that is left out of its model's mean, the reason for that usually
        # explains the undefined AUROC too, as when all its answers are right.
        reason = scope.why_set_apart or "no score covers these answers"
        return f"AUROC is undefined: {reason}."
    if scope.constant_scores:  # A score with the same value for every answer is not ranked.
        return (
            "Length is the only score here, apart from constant ones: "
            f"{join_titles(scope.constant_scores)}."
        )
    models = {cell.model for cell in scope.cells}
    if len(models) > 1:
        return "Length is the only score that all models have."
    return "Length is the only score here."


def _best_score_question(scope: Scope, ranking: ScoreRanking | None) -> KeyQuestion:
    """Name the best score and add any caveats, or say why no score can be called the best.

    Args:
        scope: The scope with all of its answers.
        ranking: The ranking of the scope's scores, or None if no score can be ranked. Length and
            fitted scores are never ranked.
    """
    if not ranking:
        return KeyQuestion(_WHICH_IS_BEST, CANNOT_BE_SAID, [_why_no_ranking(scope)])
    ranked_scope = _ranked_scope(ranking)
    best_name = ranking.ranked[0]
    why_too_few = why_too_few_for_verdict(ranked_scope.cells, scores=[best_name])
    if why_too_few:
        explanation = f"There are too few answers: {why_too_few}."
        return KeyQuestion(_WHICH_IS_BEST, CANNOT_BE_SAID, [explanation])

    best_auroc = ranked_scope.estimate(best_name, ranking.metric)
    auroc_title = metric_title(ranking.metric)  # The raw or the length-controlled AUROC.
    auroc_text = format_with_interval(best_auroc)
    n_ranked = len(ranking.ranked)
    if beats_chance(best_auroc, n_tried=n_ranked):
        conclusion = score_title(best_name)
        sentences = [f"Its {auroc_title} is {auroc_text}, where 50 is chance."]
    else:
        conclusion = "None is clearly better than chance"
        sentences = [
            f"{score_title(best_name)} has the highest {auroc_title}, {auroc_text}, "
            "where 50 is chance."
        ]
        # The interval can still lie above chance, because only `beats_chance` corrects for the
        # number of scores that were tried.
        if best_auroc.low > _CHANCE_AUROC:
            sentences.append(f"The highest of {n_ranked} scores can reach that by luck.")
    sentences += _describe_runners_up(ranking, best_auroc)
    sentences += _describe_ranking_caveats(ranking, scope)
    sentences += _describe_better_fitted_score(ranking, best_auroc)
    return KeyQuestion(_WHICH_IS_BEST, conclusion, sentences)


def _ranked_scope(ranking: ScoreRanking) -> Scope:
    """Return the ranking's scope, reduced to the answers that have every ranked score."""
    return ranking.against_length.scope


def _describe_runners_up(ranking: ScoreRanking, best_auroc: Estimate) -> list[str]:
    """Return a sentence on the scores whose AUROC lies in the best score's interval, if any."""
    scope = _ranked_scope(ranking)
    runners_up = [
        name
        for name in ranking.ranked[1:]
        if scope.estimate(name, ranking.metric).value >= best_auroc.low
    ]
    if not runners_up:
        return []
    second_best = score_title(runners_up[0])
    if len(runners_up) == 1:
        return [f"{second_best} is within that interval."]
    others = counted(len(runners_up) - 1, "other")
    return [f"{second_best} and {others} are within that interval."]


def _describe_ranking_caveats(ranking: ScoreRanking, full_scope: Scope) -> list[str]:
    """Return sentences on the answers and the scores that the ranking leaves out."""
    ranked_scope = _ranked_scope(ranking)
    # Another score can come first if failed or undecided answers are counted differently.
    # `best_by_way` holds only those cases.
    sentences = [
        f"Counting {describe_way(way, ranked_scope)}, {score_title(other_winner)} comes first."
        for way, other_winner in ranking.best_by_way.items()
    ]
    if ranked_scope.n_scored < full_scope.n_scored:
        sentences.append(
            f"All are compared on the {ranked_scope.n_scored:,} answers that have each score."
        )
    if ranking.sparse_scores:
        sentences.append(
            f"Too many answers lack {join_titles(ranking.sparse_scores)} to rank it here."
        )
    return sentences


def _describe_better_fitted_score(ranking: ScoreRanking, best_auroc: Estimate) -> list[str]:
    """Return a sentence on the best fitted score, if its AUROC exceeds the best ranked score's."""
    scope = _ranked_scope(ranking)
    higher_aurocs = {}
    for name in fitted_names(scope.cells):
        auroc = scope.estimate(name, ranking.metric)
        is_mean_over_all_cells = auroc.n_cells == len(scope.cells)
        if is_mean_over_all_cells and auroc.value > best_auroc.value:
            higher_aurocs[name] = auroc.value
    if not higher_aurocs:
        return []
    best_fitted = max(higher_aurocs, key=lambda name: higher_aurocs[name])
    auroc_text = percent(higher_aurocs[best_fitted])
    return [
        f"{score_title(best_fitted)} reaches {auroc_text}, but must be trained on graded answers."
    ]


def _questions_about_length(
    scope: Scope, analysis: Analysis, main_comparison: ScoreComparison | None
) -> list[KeyQuestion]:
    """Return up to two questions: whether U-Lens beats length, and whether the best score does.

    U-Lens gets no question if the headline's verdict is already about the same comparison. The best
    score gets none if it is U-Lens and was ranked on all answers.
    """
    ulens_vs_length = analysis.against_length.get(scope)  # None if the scope has no U-Lens.
    ranking = analysis.rankings[scope]

    # Where the same comparison is needed twice, the analysis reuses one object, hence `is not`.
    questions = []
    if ulens_vs_length and main_comparison is not ulens_vs_length:
        questions.append(_beats_length_question(ulens_vs_length))
    if ranking and ranking.against_length is not ulens_vs_length:
        questions.append(_beats_length_question(ranking.against_length))
    return questions


def _beats_length_question(comparison: ScoreComparison) -> KeyQuestion:
    """Say whether a score beats length.

    Args:
        comparison: The score's raw AUROC against length's, in that order.
    """
    scope = comparison.scope
    name = comparison.pair.first
    auroc = percent(scope.estimate(name, "auroc").value)
    length_auroc = percent(scope.estimate("length", "auroc").value)
    sentences = [f"Its AUROC is {auroc}, and Length alone has {length_auroc}."]

    verdict_depends_on_way = bool(comparison.depends_on)
    if verdict_depends_on_way:
        sentences.append(describe_gap_change(comparison))
    elif _is_verdict_defined(comparison):
        sentences.append(f"The gap is {gap_text(comparison)}.")

    # The balanced AUROC is extra information, and plays no part in the verdict.
    balanced_auroc = scope.estimate(name, "auroc_bal")
    if not math.isnan(balanced_auroc.value):
        sentences.append(
            "With the effect of length removed, its balanced AUROC is "
            f"{format_with_interval(balanced_auroc)}."
        )
    question = f"Does {score_title(name)} beat length?"
    return KeyQuestion(question, short_verdict(comparison), sentences)
