"""Collect the caveats that the report lists under the heading "Before you quote a number".

`notes` builds the list. Most other functions here check for one type of problem, and yield a note
for each case that they find. The checks that need a run folder are in `run_notes.py`.
"""

import re
from collections import Counter
from collections.abc import Iterator

from lm_eval_uspace.analysis.cell import (
    ScoredCell,
    comparable_groups,
    describe_how_to_complete,
    describe_lacking_answers,
)
from lm_eval_uspace.analysis.cell_info import model_and_task
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.fitted import feature_names, unused_score_sentences
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.questions import repeat_sentences
from lm_eval_uspace.analysis.score_names import COMBINED, unfitted_names
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE, collapsed_bins_note
from lm_eval_uspace.analysis.stats.logistic import MIN_PER_CLASS
from lm_eval_uspace.report.content import run_notes
from lm_eval_uspace.report.content.grading import grading_notes
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.utils.formatting import (
    join_with_and,
    percent,
    truncate_text,
)
from lm_eval_uspace.utils.grouping import group_by

# Many models can get nearly the same note. The main list keeps at most this many such notes.
_MAX_SIMILAR_NOTES = 3


def notes(analysis: Analysis) -> tuple[list[str], list[str]]:
    """Return the main notes, and the notes that differ from a main note only in model or numbers.

    The most important notes come first, since the terminal has room for only a few.
    """
    run_cells = dict(analysis.table.run_folder_cells())
    all_notes = [
        *run_notes.leaked_text(run_cells),
        *run_notes.mixed_rules(run_cells),
        *run_notes.incomplete_answers(run_cells),
        *_repeats_and_lacking_answers(analysis),
        *analysis.inputs.notes,
        *_fitting_problems(analysis.cells, analysis.fit_on),
        *run_notes.absent_scores(run_cells),
        *run_notes.server_defaults(run_cells),
        *run_notes.differing_settings(run_cells),
        *run_notes.several_item_sets(run_cells),
        *run_notes.unusual_item_sets(run_cells),
        *run_notes.limited_runs(run_cells),
        *_uneven_averages(analysis),
        *_weak_length_control(analysis),
        *_dependent_seeds(analysis.cells),
        *_unmatched_tasks(analysis.cells),
        *_partial_coverage(analysis),
        *run_notes.added_score_mismatches(run_cells),
        *grading_notes(analysis),
    ]
    models = {cell.model for cell in analysis.cells}
    return _set_similar_apart(list(dict.fromkeys(all_notes)), models)


def _set_similar_apart(all_notes: list[str], models: set[str]) -> tuple[list[str], list[str]]:
    """Split the notes into the first few with each template, and the rest.

    A note's *template* is its text without model names and numbers.
    """
    # The longest names are tried first, so that `qwen-8b` is not matched as just `qwen`.
    longest_first = sorted(models, key=len, reverse=True)
    # A number can hold commas and points, as in "1,200" or "3.5".
    name_or_number = re.compile("|".join([*map(re.escape, longest_first), r"\d[\d,.]*"]))
    main_notes = []
    similar_notes = []
    seen: Counter[str] = Counter()
    for note in all_notes:
        template = name_or_number.sub("", note)
        seen[template] += 1
        if seen[template] <= _MAX_SIMILAR_NOTES:
            main_notes.append(note)
        else:
            similar_notes.append(note)
    return main_notes, similar_notes


def _uneven_averages(analysis: Analysis) -> Iterator[str]:
    """Note what the averages leave out, and where they combine runs with different items."""
    # The layout lists the scopes: `tasks` has one for each model and task, `means` has each model's
    # mean over its tasks, and `across_models` has the means over all models, if there are any.
    layout = analysis.layout
    for scope in layout.all_scopes:
        if scope.why_set_apart:  # None unless the scope is a task that no average includes.
            yield f"{scope.name} is left out of the averages: {scope.why_set_apart}."
        for remark in scope.remarks:
            yield f"{scope.name}: {remark}"
        # Items are compared between one model's seeds on a task, and between models.
        if scope in layout.tasks or scope in layout.across_models:
            yield from _different_items(scope)
    averaged_models = {scope.model for scope in layout.means}
    if len(averaged_models) > 1 and not layout.across_models:
        yield "There is no mean across models, since they share no usable task."
    omitted = sorted({cell.model for cell in analysis.cells} - averaged_models)
    if layout.across_models and omitted:
        yield (
            f"The mean across models leaves out {join_with_and(omitted)}, because none of their "
            "tasks can be averaged."
        )


def _different_items(scope: Scope) -> Iterator[str]:
    """Note the tasks on which a scope's cells do not all have the same items."""
    by_task = group_by(scope.cells, lambda cell: cell.task)
    uneven = [task for task, cells in by_task.items() if _hold_different_items(cells)]
    if uneven:
        tasks = join_with_and(uneven)
        yield f"{scope.name}: on {tasks}, not every seed or model answered the same items."


def _hold_different_items(cells: list[ScoredCell]) -> bool:
    # A cell `can_be_matched` if its rows have ids or question texts that identify their items.
    item_sets = {frozenset(cell.matched_ids) for cell in cells if cell.can_be_matched}
    return len(item_sets) > 1


def _weak_length_control(analysis: Analysis) -> Iterator[str]:
    """Note where tied lengths merge the length bins, or where few answers are in usable bins.

    A bin is *usable* if it has at least 20 answers, with both right and wrong ones among them.
    """

    def collapsed_bins_problem(cell: ScoredCell) -> str | None:
        return collapsed_bins_note(cell.wrong[cell.scored], cell.length[cell.scored])

    # Cells with the same problem share one note.
    by_problem = group_by(analysis.cells, collapsed_bins_problem)
    for problem, cells in by_problem.items():
        if problem:
            yield f"{truncate_text('; '.join(cell.name for cell in cells))}: {problem}."
    for scope in analysis.layout.tasks:
        shares = [cell.usable_share for cell in scope.cells]
        # A cell without usable bins has a share of 0, and no length-controlled AUROC to warn about.
        low_shares = [share for share in shares if 0 < share < LOW_USABLE_SHARE]
        if not low_shares:
            continue
        where = f", in {len(low_shares)} of its seeds" if len(shares) > 1 else ""
        at_worst = " at worst" if len(low_shares) > 1 else ""
        yield (
            f"{scope.name}{where}: length-controlled AUROC rests on only "
            f"{percent(min(low_shares))}% of the scored items{at_worst}. The other bins are too "
            "small, or all right or all wrong."
        )


def _repeats_and_lacking_answers(analysis: Analysis) -> Iterator[str]:
    """Note items that ask the same question, and cells that lack answers."""
    for scope in analysis.layout.tasks:
        for sentence in repeat_sentences(scope.cells):
            yield f"{scope.name}: {sentence}"
    for cell in analysis.cells:
        has_request_that_broke_off = cell.n_missing > 0
        if has_request_that_broke_off or cell.lacks_many_answers:
            problem = describe_lacking_answers([cell])
            yield f"{cell.name}: {problem}. {describe_how_to_complete([cell])}"


def _dependent_seeds(cells: list[ScoredCell]) -> Iterator[str]:
    """Note the models whose seeds are not independent."""
    for model, model_cells in group_by(cells, lambda cell: cell.model).items():
        greedy_seeds = {cell.seed for cell in model_cells if cell.info.is_greedy}
        if len(greedy_seeds) > 1:
            yield (
                f"{model} is greedy (temperature 0), so its seeds are not independent repeats, "
                "and their spread says nothing about sampling."
            )


def _unmatched_tasks(cells: list[ScoredCell]) -> Iterator[str]:
    """Note the tasks whose answers cannot be paired by question."""
    for task, task_cells in group_by(cells, lambda cell: cell.task).items():
        if len(task_cells) > 1 and not all(cell.can_be_matched for cell in task_cells):
            yield (
                f"{task} has rows without an id, so it is not known which questions its seeds and "
                "models share. Intervals on their averages therefore assume the worst case, that "
                "their results are fully correlated. To narrow them, add an id column."
            )


def _partial_coverage(analysis: Analysis) -> Iterator[str]:
    """Note the scores that only some answers have, and the tables that a model lacks.

    The report has two tables on subsets of the answers. The "unforced" table leaves out the answers
    whose marker was forced. The "like-for-like" table uses only the answers that have every score.
    """
    # A model has up to two groups: the tasks in which it generates text, and those in which it
    # ranks options by likelihood. They are counted separately because they have different scores.
    for cells in comparable_groups(analysis.cells):
        model = cells[0].model
        total = sum(cell.n_scored for cell in cells)
        # Scores that cover the same number of answers share one note.
        names_by_count: dict[int, list[str]] = {}
        for name in unfitted_names(cells):
            count = sum(int(cell.scored_rows_with(name).sum()) for cell in cells)
            names_by_count.setdefault(count, []).append(name)
        for count, names in names_by_count.items():
            if count < total:
                yield (
                    f"{model}: only {count:,} of the {total:,} scored items have "
                    f"{join_titles(names)}. Results on different items cannot be ranked: see the "
                    "paired comparisons and the like-for-like table."
                )
    # A subset's `unscored_models` are the models that have no scored answer within that subset.
    for model in analysis.subset_layouts["unforced"].unscored_models:
        yield f"{model} has no results without forced answers, since every scored one was forced."
    for model in analysis.subset_layouts["like_for_like"].unscored_models:
        yield f"{model} has no like-for-like table, since no item has every score."


def _fitting_problems(cells: list[ScoredCell], fit_on: list[str] | None) -> Iterator[str]:
    """Note which scores `combined` did not use, and where it could not be fitted at all.

    `fit_on` names the scores that the user chose as features of `combined`. None means the default.
    """
    # Skip the cells that get no metrics: those with no scored answer, and those in which many
    # answers lack a label and the labelled ones are a biased sample.
    measured_cells = [cell for cell in cells if cell.measured_rows.any()]
    not_fitted = []
    groups = group_by(measured_cells, lambda cell: model_and_task(cell.model, cell.task))
    for name, group in groups.items():
        # The group has one cell for each seed. Seeds are normally fitted together, so the first
        # cell stands for all.
        first_cell = group[0]
        # A cell can have a score named "combined" that we did not fit: the user's own column.
        has_combined = COMBINED in first_cell.scores
        we_fitted_combined = COMBINED in first_cell.info.fitted
        if we_fitted_combined:
            for sentence in unused_score_sentences(group, fit_on):
                yield f"{name}, {score_title(COMBINED)}: {sentence}"
        has_features = bool(feature_names(group, fit_on))
        if has_features and not has_combined:
            not_fitted.append(name)
    if not_fitted:
        yield (
            f"Nothing was fitted for {truncate_text('; '.join(not_fitted))}. The score Combined is "
            f"trained by five-fold cross-validation, and each training set needs {MIN_PER_CLASS} "
            f"right and {MIN_PER_CLASS} wrong answers that have every score."
        )
