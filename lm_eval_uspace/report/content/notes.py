"""The report's list "Before you quote a number": all that limits or qualifies its results.

`notes` collects the list. Each function below checks for one kind of problem, and yields a note
for each case that it finds. A cell that was read from a run folder has `RunFacts`, in which
`facts.cell` is its folder in that run.
"""

import re
from collections import Counter
from collections.abc import Iterator

from lm_eval_uspace.analysis.cell import ScoredCell, comparable_groups, how_to_complete, why_unfair
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.fitted import feature_names, unused_sentences
from lm_eval_uspace.analysis.questions import repeat_sentences
from lm_eval_uspace.analysis.score_names import COMBINED, unfitted_names
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE, collapsed_bins_note
from lm_eval_uspace.analysis.stats.logistic import MIN_PER_CLASS
from lm_eval_uspace.analysis.table import RunFacts
from lm_eval_uspace.report.content.grading import grading_notes
from lm_eval_uspace.report.glossary import list_titles, score_title
from lm_eval_uspace.scores.compute import absence_sentences
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.schema import diff
from lm_eval_uspace.utils.formatting import (
    counted,
    join_with_and,
    percent,
    remove_tag,
    shortened,
    utc_time,
)
from lm_eval_uspace.utils.grouping import group_by

# Of the notes that differ only in a model's name and in numbers, this many are main notes.
_MOST_OF_A_KIND = 3
RunCells = dict[ScoredCell, RunFacts]
"""The cells that were read from run folders, each with the facts about its run."""


def notes(analysis: Analysis) -> tuple[list[str], list[str]]:
    """Return the main notes, and then those that only repeat one of them for further models.

    The most important come first, since the terminal has room for only a few.
    """
    run_cells = dict(analysis.table.recorded())
    all_notes = [
        *_leaked_text(run_cells),
        *_mixed_rules(run_cells),
        *_incomplete_answers(run_cells),
        *_repeats_and_missing_answers(analysis),
        *analysis.inputs.notes,
        *_fitting_problems(analysis.cells, analysis.fit_on),
        *_absent_scores(run_cells),
        *_server_defaults(run_cells),
        *_differing_settings(run_cells),
        *_several_item_sets(run_cells),
        *_unusual_item_sets(run_cells),
        *_limited_runs(run_cells),
        *_uneven_averages(analysis),
        *_weak_length_control(analysis),
        *_dependent_seeds(analysis.cells),
        *_partial_coverage(analysis),
        *_added_score_mismatches(run_cells),
        *grading_notes(analysis),
    ]
    models = {cell.model for cell in analysis.cells}
    return _set_similar_apart(list(dict.fromkeys(all_notes)), models)


def _set_similar_apart(all_notes: list[str], models: set[str]) -> tuple[list[str], list[str]]:
    """Split the notes into the first few of each kind, and the rest.

    Two notes are of one kind if they differ only in a model's name and in numbers.
    """
    # The longest names are tried first, so that `qwen-8b` is not matched as just `qwen`.
    longest_first = sorted(models, key=len, reverse=True)
    # A number can hold commas and points, as in "1,200" or "3.5".
    name_or_number = re.compile("|".join([*map(re.escape, longest_first), r"\d[\d,.]*"]))
    main_notes = []
    similar_notes = []
    seen: Counter[str] = Counter()
    for note in all_notes:
        kind = name_or_number.sub("", note)
        seen[kind] += 1
        if seen[kind] <= _MOST_OF_A_KIND:
            main_notes.append(note)
        else:
            similar_notes.append(note)
    return main_notes, similar_notes


def _leaked_text(run_cells: RunCells) -> Iterator[str]:
    """Note thinking or special tokens that ended up in the graded answers."""
    for cell, facts in run_cells.items():
        for sentence in facts.leaks.sentences():
            yield f"{cell.name}: {sentence}"


def _absent_scores(run_cells: RunCells) -> Iterator[str]:
    """Note the scores that a run could not compute, and why."""
    for cell, facts in run_cells.items():
        reasons = {score_title(name): reason for name, reason in facts.absent.items()}
        for sentence in absence_sentences(reasons):
            yield f"{cell.model}: {sentence}"


def _mixed_rules(run_cells: RunCells) -> Iterator[str]:
    """Note that runs of our tasks recorded different grading rules."""
    of_our_tasks = [cell for cell, facts in run_cells.items() if not facts.cell.items.is_builtin]
    rules = sorted({run_cells[cell].cell.grading for cell in of_our_tasks})
    if len(rules) > 1:
        yield (
            f"The runs recorded different rules, {join_with_and(rules)}. To be comparable, "
            f"all are graded by {of_our_tasks[0].info.rule} here. --grading chooses another."
        )


def _incomplete_answers(run_cells: RunCells) -> Iterator[str]:
    """Note unfinished runs, absent shards, inexact tokens, and unusable or damaged answers."""
    for cell, facts in run_cells.items():
        if cell.info.pending:
            share = percent(len(cell.ids) / cell.n_asked)
            yield (
                f"{cell.name} is unfinished: {len(cell.ids):,} of {cell.n_asked:,} items "
                f"({share}%) count. Questions are asked in a random order, and only those before "
                "the first unfinished one count, since the others would favour short answers. Run "
                "the same command again to finish it."
            )
        if cell.info.of_other_shards:
            yield (
                f"{cell.name} is only a part: its shards hold {cell.n_asked:,} of "
                f"{cell.n_asked + cell.info.of_other_shards:,} items. Run the other shards, and "
                "report on all their folders together."
            )
        if facts.retokenised:
            yield (
                f"{cell.name}: {counted(facts.retokenised, 'answer')} came as text and had to be "
                "tokenised again. The model may have written other tokens, so their scores are "
                "close to the true ones but not the same."
            )
        # `unlisted` has a count of tokens for each answer in which the server left some out.
        if facts.unlisted:
            yield (
                f"{cell.name}: the server counted {counted(sum(facts.unlisted), 'token')} in "
                f"{counted(len(facts.unlisted), 'answer')} but did not return them, which can "
                "happen with a stop token or part of a character. They count in length; the other "
                "scores come from the returned tokens, which hold the whole text."
            )
        for reason, count in facts.problems.items():
            yield (
                f"{cell.name}: {count:,} of the replies are kept but count as missing, "
                f"since {reason}."
            )
        for path in cell.info.damaged:
            yield f"{path} is damaged and left out. The same lm_eval command generates it again."


def _distinct_runs(run_cells: RunCells) -> list[RunFolder]:
    """Return one run for each set of settings. The shards of a run share their settings."""
    runs = {facts.run.settings.fingerprint: facts.run for facts in run_cells.values()}
    return list(runs.values())


def _server_defaults(run_cells: RunCells) -> Iterator[str]:
    """Note the decoding settings that a server chose, because our requests did not set them."""
    for run in _distinct_runs(run_cells):
        generation = run.settings.generation
        if run.settings.source != "api" or not generation:
            continue
        # The names of the settings for which the server used its own values.
        left_to_server = generation.servers_own
        # Our requests usually turn off penalties and cut-offs, such as top-k, by extra fields. A
        # run without any such fields has left all of them to the server.
        if generation.request_fields is None:
            left_to_server = ["penalties", "cut-offs"]
        if left_to_server:
            yield f"{run.model} was decoded with the server's own {join_with_and(left_to_server)}."


def _differing_settings(run_cells: RunCells) -> Iterator[str]:
    """Note each model that was run under several settings, and list the differences."""
    for model, runs in group_by(_distinct_runs(run_cells), lambda run: run.model).items():
        names = {cell.model for cell, facts in run_cells.items() if facts.run.model == model}
        # Built-in tasks bring their own settings. Runs that differ only by those have one name in
        # the report, and need no note.
        if len(runs) < 2 or len(names) < 2:
            continue
        differences = []
        for difference in diff(*(run.settings for run in runs)):
            listed = ", ".join(shortened(value, 40) for value in difference.shown_values)
            differences.append(f"{difference.name} ({listed})")
        yield (
            f"{model} was run under {len(runs)} settings, which are kept apart "
            f"(fingerprints {', '.join(run.fingerprint for run in runs)}). "
            f"They differ in {join_with_and(dict.fromkeys(differences))}."
        )


def _several_item_sets(run_cells: RunCells) -> Iterator[str]:
    """Note each task that was run on several sets of items.

    Each set then has a display name, or `label`, of its own, such as `task [1a2b3c4d]`.
    """
    latest_facts = {}
    for cell in sorted(run_cells, key=lambda cell: run_cells[cell].date):
        latest_facts[cell.task] = run_cells[cell]  # A later run replaces an earlier one.
    for task, labels in group_by(sorted(latest_facts), remove_tag).items():
        if len(labels) < 2:
            continue
        descriptions = []
        for label in sorted(labels, key=lambda label: latest_facts[label].date, reverse=True):
            facts = latest_facts[label]
            descriptions.append(
                f"{label} from {facts.cell.items.source}, last run {utc_time(facts.date)}"
            )
        listed = "; ".join(descriptions)
        yield f"{task} has {len(labels)} sets of items, kept apart. The latest first: {listed}."


def _unusual_item_sets(run_cells: RunCells) -> Iterator[str]:
    """Note the tasks whose items are not the paper's, and those that skipped rows of their file."""
    item_sets = {cell.task: facts.cell.items for cell, facts in run_cells.items()}
    custom_tasks = [
        task for task, items in item_sets.items() if not items.is_paper and not items.is_builtin
    ]
    if custom_tasks:
        verb = "are" if len(custom_tasks) > 1 else "is"
        yield (
            f"{join_with_and(custom_tasks)} {verb} not the paper's set of items, so "
            "the results cannot be compared with the paper's."
        )
    for task, items in item_sets.items():
        if items.left_out:
            rows = counted(items.left_out, "row")
            yield f"{task} skips {rows} with no question or reference answer."


def _limited_runs(run_cells: RunCells) -> Iterator[str]:
    """Note the runs that were asked for only some of a task's items, as with --limit."""
    limited = [
        cell
        for cell, facts in run_cells.items()
        if cell.n_asked < facts.cell.items.size and not cell.info.of_other_shards
    ]
    groups = group_by(limited, lambda cell: (cell.model, cell.task, cell.n_asked))
    for (model, task, n_asked), cells in groups.items():
        n_items = run_cells[cells[0]].cell.items.size
        seeds = join_with_and(cell.seed for cell in cells)
        yield (
            f"{model}, {task} was asked for only {n_asked:,} of its {n_items:,} "
            f"items (seed {seeds})."
        )


def _uneven_averages(analysis: Analysis) -> Iterator[str]:
    """Note what the averages leave out, and where they combine runs of different items."""
    layout = analysis.layout
    for scope in layout.all_scopes:
        if scope.apart:
            yield f"{scope.name} is left out of the averages: {scope.apart}."
        for remark in scope.remarks:
            yield f"{scope.name}: {remark}"
        by_task = group_by(scope.cells, lambda cell: cell.task)
        uneven = [task for task, cells in by_task.items() if _hold_different_items(cells)]
        # A model's mean over tasks would only repeat the notes of its tasks.
        if uneven and scope in (*layout.tasks, *layout.across_models):
            yield (
                f"{scope.name}: the runs of {join_with_and(uneven)} do not all hold the same items."
            )
    averaged_models = {scope.model for scope in layout.means}
    if len(averaged_models) > 1 and not layout.across_models:
        yield "There is no mean across models, since they share no usable task."
    omitted = sorted({cell.model for cell in analysis.cells} - averaged_models)
    if layout.across_models and omitted:
        yield (
            f"The mean across models leaves out {join_with_and(omitted)}, where no task can be "
            "averaged."
        )


def _hold_different_items(cells: list[ScoredCell]) -> bool:
    return len({frozenset(cell.matched_ids) for cell in cells if cell.can_be_matched}) > 1


def _weak_length_control(analysis: Analysis) -> Iterator[str]:
    """Note where tied lengths merge the length bins, or where few answers are in usable bins."""
    by_problem = group_by(
        analysis.cells,
        lambda cell: collapsed_bins_note(cell.wrong[cell.scored], cell.length[cell.scored]),
    )
    for problem, cells in by_problem.items():
        if problem:
            yield f"{shortened('; '.join(cell.name for cell in cells))}: {problem}."
    for scope in analysis.layout.tasks:
        shares = [cell.usable_share for cell in scope.cells]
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


def _repeats_and_missing_answers(analysis: Analysis) -> Iterator[str]:
    """Note items that ask the same question, and cells that lack answers."""
    for scope in analysis.layout.tasks:
        for sentence in repeat_sentences(scope.cells):
            yield f"{scope.name}: {sentence}"
    for cell in analysis.cells:
        if cell.n_missing or cell.lacks_many:
            yield f"{cell.name}: {why_unfair([cell])}. {how_to_complete([cell])}"


def _dependent_seeds(cells: list[ScoredCell]) -> Iterator[str]:
    """Note seeds that are not independent repeats, or whose shared questions are unknown."""
    for model, model_cells in group_by(cells, lambda cell: cell.model).items():
        greedy_seeds = {cell.seed for cell in model_cells if cell.info.is_greedy}
        if len(greedy_seeds) > 1:
            yield (
                f"{model} is greedy (temperature 0), so its seeds are not independent repeats, "
                "and their spread says nothing about sampling."
            )
    for task, task_cells in group_by(cells, lambda cell: cell.task).items():
        if len(task_cells) > 1 and not all(cell.can_be_matched for cell in task_cells):
            yield (
                f"{task} has rows without an id, so it is not known which questions its seeds and "
                "models share. Their averages get the widest interval that they could have: add an "
                "id column to narrow it."
            )


def _partial_coverage(analysis: Analysis) -> Iterator[str]:
    """Note the scores that only some answers have, and the tables that a model lacks."""
    for cells in comparable_groups(analysis.cells):
        model = cells[0].model
        total = sum(cell.n_scored for cell in cells)
        names_by_count: dict[int, list[str]] = {}
        for name in unfitted_names(cells):
            count = sum(int(cell.covers(name).sum()) for cell in cells)
            names_by_count.setdefault(count, []).append(name)
        for count, names in names_by_count.items():
            if count < total:
                yield (
                    f"{model}: only {count:,} of the {total:,} scored items have "
                    f"{list_titles(names)}. Results on different items cannot be ranked: see the "
                    "paired comparisons and the like-for-like table."
                )
    for model in analysis.subsets["unforced"].unscored_models:
        yield f"{model} has no results without forced answers, since every scored one was forced."
    for model in analysis.subsets["like_for_like"].unscored_models:
        yield f"{model} has no like-for-like table, since no item has every score."


def _added_score_mismatches(run_cells: RunCells) -> Iterator[str]:
    """Note scores from `uspace score` that mix settings, or were fitted under another rule."""
    # An artifact kind stands for one method under one set of settings.
    # The key is the method's name, followed by the names of its scores.
    kinds_by_method: dict[tuple[str, ...], set[str]] = {}
    for facts in run_cells.values():
        for added, names, _ in facts.added:
            # Different formulas have different names in the table, and so are never mixed.
            kinds_by_method.setdefault((added.method, *names), set()).add(added.artifact_kind)
    for (method, *_), kinds in kinds_by_method.items():
        if len(kinds) > 1:
            yield (
                f"{method} was added under {len(kinds)} different settings, and averages mix "
                "them. The table of added scores lists each."
            )
    for cell, facts in run_cells.items():
        rule = cell.info.rule_in_use
        for added, _, _ in facts.added:
            # Only a method that was fitted on verdicts has the setting `grading`.
            fitted_rule = added.settings.get("grading", rule)
            if fitted_rule not in (rule, cell.info.rule):
                yield (
                    f"{cell.model}, {cell.task}: {added.method} was fitted on labels from the "
                    f"{fitted_rule} rule, but is judged here by the {rule} rule."
                )


def _fitting_problems(cells: list[ScoredCell], fit_on: list[str] | None) -> Iterator[str]:
    """Note which scores `combined` did not use, and where it could not be fitted at all.

    `fit_on` names the scores that the user chose for it, and is None for the default ones.
    """
    # `measured` marks the scored answers, or none if the cell's labels are no fair sample.
    scored_cells = [cell for cell in cells if cell.measured.any()]
    unfitted = []
    for name, group in group_by(scored_cells, lambda cell: f"{cell.model}, {cell.task}").items():
        # The first seed stands for all seeds of this model and task.
        if COMBINED in group[0].info.fitted:
            for sentence in unused_sentences(group, fit_on):
                yield f"{name}, {score_title(COMBINED)}: {sentence}"
        if feature_names(group, fit_on) and COMBINED not in group[0].scores:
            unfitted.append(name)
    if unfitted:
        yield (
            f"Nothing was fitted for {shortened('; '.join(unfitted))}. The score Combined is "
            f"trained by five-fold cross-validation, and each training set needs {MIN_PER_CLASS} "
            f"right and {MIN_PER_CLASS} wrong answers that have every score."
        )
