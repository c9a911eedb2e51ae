"""The report's notes on how its runs were made: their settings, items and unfinished parts.

Each public function looks for one problem or a few related ones, and yields a note for each case
that it finds. `notes.py` puts the notes in order.

Two objects describe each cell. `cell` is a `ScoredCell`, which has the graded answers.
`run_facts.cell` is the same cell as it is stored in the run folder, and has the set of items.
"""

from collections.abc import Iterator

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.table import RunFacts
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.scores.compute import absence_sentences
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.schema import diff
from lm_eval_uspace.utils.formatting import (
    counted,
    join_with_and,
    percent,
    remove_tag,
    truncate_text,
    utc_time,
)
from lm_eval_uspace.utils.grouping import group_by

RunCells = dict[ScoredCell, RunFacts]
"""The cells that were read from run folders, each with the facts about its run."""
_MAX_VALUE_CHARS = 40
"""The length to which a note shortens a setting's value."""


def leaked_text(run_cells: RunCells) -> Iterator[str]:
    """Note thinking or special tokens that ended up in the graded answers."""
    for cell, run_facts in run_cells.items():
        for sentence in run_facts.leaks.warnings():
            yield f"{cell.name}: {sentence}"


def absent_scores(run_cells: RunCells) -> Iterator[str]:
    """Note the scores that a run could not compute, and why."""
    for cell, run_facts in run_cells.items():
        reasons = {score_title(name): reason for name, reason in run_facts.absent.items()}
        for sentence in absence_sentences(reasons):
            yield f"{cell.model}: {sentence}"


def mixed_rules(run_cells: RunCells) -> Iterator[str]:
    """Note that runs of our tasks recorded different grading rules."""
    our_task_cells = []
    recorded_rules = set()
    for cell, run_facts in run_cells.items():
        if not run_facts.cell.items.is_builtin:
            our_task_cells.append(cell)
            recorded_rules.add(run_facts.cell.grading)
    rules = sorted(recorded_rules)
    if len(rules) > 1:
        report_rule = our_task_cells[0].info.rule  # The report grades all these cells by one rule.
        yield (
            f"The runs recorded different rules, {join_with_and(rules)}. To be comparable, "
            f"all are graded by {report_rule} here. --grading chooses another."
        )


def incomplete_answers(run_cells: RunCells) -> Iterator[str]:
    """Note unfinished runs, absent shards, inexact tokens, and unusable or damaged answers."""
    for cell, run_facts in run_cells.items():
        # `pending` is the number of items that are left out because the run is unfinished.
        if cell.info.pending:
            share = percent(len(cell.ids) / cell.n_asked)
            yield (
                f"{cell.name} is unfinished: {len(cell.ids):,} of {cell.n_asked:,} items "
                f"({share}%) count. Questions are asked in a random order, and only those before "
                "the first unfinished one count. Short answers finish first, so counting every "
                "finished answer would favour them. Run the same command again to finish the run."
            )
        if cell.info.n_in_other_shards:
            yield (
                f"{cell.name} is only a part: its shards hold {cell.n_asked:,} of "
                f"{cell.n_asked + cell.info.n_in_other_shards:,} items. Run the other shards, and "
                "report on all their folders together."
            )
        if run_facts.retokenised:
            yield (
                f"{cell.name}: {counted(run_facts.retokenised, 'answer')} came as text and had to "
                "be tokenised again. The model may have written other tokens, so their scores are "
                "close to the true ones but not the same."
            )
        # `unlisted` is [1, 3] if the server omitted 1 token of one answer and 3 of another.
        if run_facts.unlisted:
            yield (
                f"{cell.name}: the server counted {counted(sum(run_facts.unlisted), 'token')} in "
                f"{counted(len(run_facts.unlisted), 'answer')} but did not return them, which can "
                "happen with a stop token or part of a character. They count in length; the other "
                "scores come from the returned tokens, which hold the whole text."
            )
        # `problems` counts the void completions by reason, such as a request that broke off.
        for reason, count in run_facts.problems.items():
            yield (
                f"{cell.name}: {count:,} of the completions are kept but count as missing, "
                f"since {reason}."
            )
        for path in cell.info.damaged:
            yield f"{path} is damaged and left out. The same lm_eval command generates it again."


def _distinct_runs(run_cells: RunCells) -> list[RunFolder]:
    """Return one run for each set of settings. The shards of a run share their settings."""
    runs = {run_facts.run.settings.fingerprint: run_facts.run for run_facts in run_cells.values()}
    return list(runs.values())


def server_defaults(run_cells: RunCells) -> Iterator[str]:
    """Note the decoding settings that a server chose, because our requests did not set them."""
    for run in _distinct_runs(run_cells):
        generation = run.settings.generation  # None if the run only ranks multiple-choice options.
        if run.settings.source != "api" or not generation:
            continue
        left_to_server: list[str] | None
        server_was_not_probed = generation.request_fields is None
        if server_was_not_probed:
            # Without trial requests, we did not know which fields the server accepts. So we sent
            # none to turn off its repetition penalties or its sampling cut-offs, such as top-k.
            left_to_server = ["penalties", "cut-offs"]
        else:
            # The server uses its own value for each option that it refuses or ignores, like top_k.
            left_to_server = generation.servers_own
        if left_to_server:
            yield f"{run.model} was decoded with the server's own {join_with_and(left_to_server)}."


def differing_settings(run_cells: RunCells) -> Iterator[str]:
    """Note each model that was run under several settings, and list the differences."""
    for model, runs in group_by(_distinct_runs(run_cells), lambda run: run.model).items():
        if len(runs) < 2:
            continue
        # Each built-in task sets its own budget and stop strings, so one command with several tasks
        # can make several runs. The report shows such runs under one name, and they need no note.
        display_names = {
            cell.model for cell, run_facts in run_cells.items() if run_facts.run.model == model
        }
        if len(display_names) < 2:
            continue
        differences = []
        for difference in diff(*(run.settings for run in runs)):
            values = [truncate_text(value, _MAX_VALUE_CHARS) for value in difference.shown_values]
            differences.append(f"{difference.name} ({', '.join(values)})")
        # One setting can be stored as several values, such as a budget for each kind of item. Their
        # descriptions can be identical, so drop the repeats.
        distinct_differences = dict.fromkeys(differences)
        yield (
            f"{model} was run under {len(runs)} settings, which are kept apart "
            f"(fingerprints {', '.join(run.fingerprint for run in runs)}). "
            f"They differ in {join_with_and(distinct_differences)}."
        )


def several_item_sets(run_cells: RunCells) -> Iterator[str]:
    """Note each task that was run on several sets of items.

    `cell.task` then ends in a tag that identifies the set, as in `task [1a2b3c4d]`.
    """
    latest_facts = {}  # By the task's name with its tag.
    for cell in sorted(run_cells, key=lambda cell: run_cells[cell].date):
        latest_facts[cell.task] = run_cells[cell]  # A later run replaces an earlier one.
    tagged_names = sorted(latest_facts)
    for task, set_names in group_by(tagged_names, remove_tag).items():
        if len(set_names) < 2:
            continue
        latest_first = sorted(set_names, key=lambda name: latest_facts[name].date, reverse=True)
        descriptions = []
        for name in latest_first:
            run_facts = latest_facts[name]
            descriptions.append(
                f"{name} from {run_facts.cell.items.source}, last run {utc_time(run_facts.date)}"
            )
        listed = "; ".join(descriptions)
        yield f"{task} has {len(set_names)} sets of items, kept apart. The latest first: {listed}."


def unusual_item_sets(run_cells: RunCells) -> Iterator[str]:
    """Note the tasks whose items are not the paper's, and those that skipped rows of their file."""
    item_sets = {cell.task: run_facts.cell.items for cell, run_facts in run_cells.items()}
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


def limited_runs(run_cells: RunCells) -> Iterator[str]:
    """Note the runs that were asked for only some of a task's items, as with --limit."""
    # A cell whose other items are in other shards gets a note from `incomplete_answers` instead.
    limited = [
        cell
        for cell, run_facts in run_cells.items()
        if cell.n_asked < run_facts.cell.items.size and not cell.info.n_in_other_shards
    ]
    groups = group_by(limited, lambda cell: (cell.model, cell.task, cell.n_asked))
    for (model, task, n_asked), cells in groups.items():
        n_items = run_cells[cells[0]].cell.items.size
        seeds = join_with_and(cell.seed for cell in cells)
        yield (
            f"{model}, {task} was asked for only {n_asked:,} of its {n_items:,} "
            f"items (seed {seeds})."
        )


def added_score_mismatches(run_cells: RunCells) -> Iterator[str]:
    """Note scores from `uspace score` that mix settings, or were fitted under another rule."""
    yield from _added_under_several_settings(run_cells)
    yield from _fitted_under_another_rule(run_cells)


def _added_under_several_settings(run_cells: RunCells) -> Iterator[str]:
    """Note each method, which is a baseline or a user's formula, whose settings differ by cell."""
    # A method has one folder for each set of its settings, so we count the folders.
    folders_by_method: dict[tuple[str, ...], set[str]] = {}
    for run_facts in run_cells.values():
        for added in run_facts.added:
            # Two versions of a user's formula share the method's name, but their scores' names get
            # different tags. They are never averaged together, so they count as two methods here.
            method_and_score_names = (added.stored.method, *added.scores)
            settings_folder = added.stored.artifact_kind  # Such as "added/p_true/<settings' hash>".
            folders_by_method.setdefault(method_and_score_names, set()).add(settings_folder)
    for (method, *_score_names), settings_folders in folders_by_method.items():
        n_settings = len(settings_folders)
        if n_settings > 1:
            yield (
                f"{method} was added under {n_settings} different settings, and averages mix "
                "them. The table of added scores lists each."
            )


def _fitted_under_another_rule(run_cells: RunCells) -> Iterator[str]:
    """Note each baseline that was fitted on one rule's verdicts, but is evaluated on another's."""
    for cell, run_facts in run_cells.items():
        # This is "labels" if labels overrule the cell's grading rule, and otherwise that rule.
        rule_in_use = cell.info.rule_in_use
        for added in run_facts.added:
            was_fitted_on_verdicts = "grading" in added.stored.settings
            if not was_fitted_on_verdicts:
                continue
            fitted_rule = added.stored.settings["grading"]
            if fitted_rule == rule_in_use:
                continue
            # A fit on labels may store the name of the rule that they overrule, such as "careful".
            if fitted_rule == cell.info.rule:
                continue
            yield (
                f"{cell.model}, {cell.task}: {added.stored.method} was fitted on verdicts from "
                f"the {fitted_rule} rule, but is evaluated here by the {rule_in_use} rule."
            )
