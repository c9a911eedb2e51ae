"""The report's section that compares our accuracy with that of a built-in lm-eval task.

`uspace report --leaderboard PATH` reads lm-eval's result files into `LeaderboardResult`s. This
section compares each result with our runs on the same benchmark. It also lists how the two
evaluations differ, for example in their prompts and their grading.

Throughout, `builtin` is one of lm-eval's results, and `scope` holds our answers for one model and
task, with a cell for each seed.
"""

import re
from pathlib import PurePosixPath

import numpy as np

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.estimates import (
    ANSWERS,
    LEVEL,
    BootstrapSeries,
    Estimate,
    average_with_interval,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.read.leaderboard import LeaderboardResult
from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.report.content.document import ReportTable, Section, TableEntry, interval_entry
from lm_eval_uspace.report.content.topic import Topic
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.utils.formatting import (
    NOT_AVAILABLE,
    counted,
    format_assignments,
    join_with_and,
    percent,
    remove_tag,
)

_HEADER = ["Ours", "Built-in task", "Items", "Built-in", "Ours, all", "Ours, scored", "Difference"]
_CAPTION = (
    "Accuracy in percent. The built-in lm-eval tasks exclude nothing, so the number to compare "
    "with theirs is ours over all items, with the failed answers counted as wrong."
)
_NOT_RECORDED = "not recorded"


def _section(analysis: Analysis) -> Section:
    """Build the section. It is empty unless `--leaderboard` has named some results."""
    results = analysis.leaderboard
    scopes = analysis.layout.tasks
    text = []
    accuracy_rows = []
    tables = []
    has_several_files = len({builtin.path for builtin in results}) > 1
    for builtin in results:
        matching_scopes = _matching_scopes(builtin, scopes)
        if not matching_scopes:
            text.append(
                f"{builtin.path.name} has {builtin.task.name} at {percent(builtin.accuracy)}% for "
                f"{builtin.model}. This report has no run of that model on that benchmark."
            )
        for scope in matching_scopes:
            accuracy_rows += _accuracy_rows(builtin, scope, show_file=has_several_files)
            title = f"What differs: {scope.name} and {builtin.task.name} ({builtin.path.name})"
            rows = _difference_rows(builtin, scope)
            # `text_columns` is the number of columns, from the left, that hold words.
            tables.append(ReportTable(title, ["", "Built-in task", "Ours"], rows, text_columns=3))
    if accuracy_rows:
        accuracy_table = ReportTable(
            "Accuracy", _HEADER, accuracy_rows, _CAPTION, text_columns=3, in_terminal=True
        )
        tables.insert(0, accuracy_table)
    # `text_is_intro=False` keeps the section in the report even if it has only text.
    return Section("Beside the leaderboard", text, tables, in_terminal=True, text_is_intro=False)


def _is_same_model(builtin: LeaderboardResult, scope: Scope) -> bool:
    """Compare the model names without their folders, so "./Qwen3-4B" equals "Qwen/Qwen3-4B"."""
    our_name = PurePosixPath(remove_tag(scope.model)).name
    builtin_name = PurePosixPath(builtin.model).name
    return our_name.lower() == builtin_name.lower()


def _matching_scopes(builtin: LeaderboardResult, scopes: list[Scope]) -> list[Scope]:
    """Return our scopes of the same benchmark and model.

    If the report has only one model, that model is compared whatever the built-in result's model
    is called. If the names differ, `_accuracy_rows` warns of it with the words "of ANOTHER MODEL".
    """
    # `report_names` lists our names for the benchmark. `remove_tag` drops a suffix like " [1a2b]".
    same_task = [scope for scope in scopes if remove_tag(scope.task) in builtin.task.report_names]
    if len({scope.model for scope in scopes}) == 1:
        return same_task
    return [scope for scope in same_task if _is_same_model(builtin, scope)]


def _accuracy_rows(
    builtin: LeaderboardResult, scope: Scope, *, show_file: bool
) -> list[list[TableEntry]]:
    """Return the rows of the accuracy table for one built-in result and one of our scopes.

    The first row gives each evaluation's accuracy on all the items that it ran. A second row
    compares the accuracies on only the shared items, where such a comparison is possible.
    """
    task = builtin.task.name
    if not _is_same_model(builtin, scope):
        task += f" of ANOTHER MODEL, {builtin.model}"
    file_name = builtin.path.stem if show_file else ""
    names = [TableEntry(scope.name), TableEntry(task, detail=file_name)]  # `detail` is small print.
    # An accuracy belongs to no score, so the placeholder `ANSWERS` stands in for a score's name.
    accuracy_with_failed_as_wrong = scope.estimate(ANSWERS, "acc_all")
    accuracy_on_scored = scope.estimate(ANSWERS, "acc")
    all_items_row = [
        *names,
        TableEntry("all that each ran"),  # The column "Items".
        TableEntry(percent(builtin.accuracy)),
        interval_entry(accuracy_with_failed_as_wrong),
        interval_entry(accuracy_on_scored),
        TableEntry(NOT_AVAILABLE),  # The column "Difference" needs shared items.
    ]
    # `builtin.right` maps item ids to verdicts. It is None unless lm-eval ran with --log_samples.
    builtin_right = builtin.right or {}
    n_shared = len(_item_ids(scope) & builtin_right.keys())
    if not n_shared or not _can_compare_on_shared_items(scope):
        return [all_items_row]
    builtin_accuracy, our_accuracy, gap = _on_shared_items(builtin_right, scope)
    shared_items_row = [
        *names,
        TableEntry(f"{n_shared:,} shared"),
        interval_entry(builtin_accuracy),
        interval_entry(our_accuracy),
        TableEntry(NOT_AVAILABLE),  # The column "Ours, scored" is not computed for shared items.
        interval_entry(gap, signed=True),
    ]
    return [all_items_row, shared_items_row]


def _can_compare_on_shared_items(scope: Scope) -> bool:
    """Return whether our answers are complete enough for `_on_shared_items`."""
    # `_on_shared_items` would count an ungraded answer as wrong, although it may be right.
    if not all(cell.is_fully_graded for cell in scope.cells):
        return False
    # An answer whose request broke off is not in `cell.ids`, so its item does not count as shared.
    # Such answers tend to be long and wrong, so losing many of them would inflate our accuracy.
    return not scope.lacks_many_answers


def _item_ids(scope: Scope) -> set[str]:
    ids: set[str] = set()
    for cell in scope.cells:
        ids.update(cell.ids)
    return ids


def _on_shared_items(
    builtin_right: dict[str, float], scope: Scope
) -> tuple[Estimate, Estimate, Estimate]:
    """Estimate both accuracies on the shared items, with a paired bootstrap.

    Args:
        builtin_right: By item id, 1 if the built-in task's answer was right, and otherwise 0.
        scope: Our answers.

    Returns:
        The built-in task's accuracy, our accuracy, and the difference (ours minus built-in). Our
        failed answers, such as truncated ones, count as wrong.
    """
    # Each dict maps a cell to its `BootstrapSeries`: a series, and the number of answers behind it.
    builtin_series = {}
    our_series = {}
    gap_series = {}
    for cell in scope.cells:
        # NaN marks an item that the built-in task lacks, which `mean_series` skips.
        builtin_values = np.array([builtin_right.get(item_id, np.nan) for item_id in cell.ids])
        is_shared = ~np.isnan(builtin_values)
        n_shared = int(is_shared.sum())
        if not n_shared:
            continue
        is_right = ~cell.wrong  # `cell.wrong` is also True for an answer without a verdict.
        our_values = np.where(is_shared, is_right, np.nan)
        # One resampler draws the same items for both accuracies, which pairs the bootstrap.
        resampler = scope.estimates.resamplers[cell]
        builtin_means = resampler.mean_series(builtin_values, resamples=scope.resamples)
        our_means = resampler.mean_series(our_values, resamples=scope.resamples)
        builtin_series[cell] = BootstrapSeries(builtin_means, n_shared)
        our_series[cell] = BootstrapSeries(our_means, n_shared)
        gap_series[cell] = BootstrapSeries(our_means - builtin_means, n_shared)
    # Average over the seeds. `LEVEL` is the confidence level of the intervals.
    return (
        average_with_interval(builtin_series, LEVEL),
        average_with_interval(our_series, LEVEL),
        average_with_interval(gap_series, LEVEL),
    )


def _difference_rows(builtin: LeaderboardResult, scope: Scope) -> list[tuple[str, str, str]]:
    """Return a row (aspect, built-in task, ours) for each aspect of the two evaluations."""
    ids = _item_ids(scope)
    n_answers = sum(len(cell.ids) for cell in scope.cells)
    builtin_items = _builtin_items(builtin, our_ids=ids)
    builtin_prompt = f"lm-eval's, {'with' if builtin.chat_template else 'without'} a chat template"
    # `shots` lists the distinct numbers of few-shot examples among the subjects, such as [5].
    builtin_shots = join_with_and(map(str, builtin.shots))

    our_shots = our_prompt = our_generation = our_grading = _NOT_RECORDED
    if scope.run_folder_cells:  # This list is empty if our answers came from a score table.
        scored_cell, run_facts = scope.run_folder_cells[0]  # The first seed stands for all seeds.
        cell_on_disk = run_facts.cell
        item_set = cell_on_disk.items
        settings = run_facts.run.settings
        our_shots = _our_shots(item_set, settings)
        our_prompt = _our_prompt(item_set, settings)
        our_generation = _our_generation(settings)
        our_grading = f"the {scored_cell.info.rule_in_use} rule, on the answer without its thinking"
    return [
        ("Model", builtin.model, scope.model),
        ("Shots", builtin_shots, our_shots),
        ("Items", builtin_items, f"{len(ids):,}, under {counted(len(scope.cells), 'seed')}"),
        ("Prompt", builtin_prompt, our_prompt),
        ("Generation", format_assignments(builtin.generation) or "none", our_generation),
        ("Grading", builtin.task.grading, our_grading),
        (
            "Exclusions",
            "none: an unfinished or unreadable answer is wrong",
            f"{n_answers - scope.n_scored:,} of {n_answers:,} unscored, and left out of "
            '"Ours, scored". The failed ones among them count as wrong in "Ours, all"',
        ),
    ]


def _builtin_items(builtin: LeaderboardResult, our_ids: set[str]) -> str:
    """Say how many items the built-in task ran, and how many of them we ran too."""
    text = f"{builtin.n:,}"
    # A task's *parts* are its subtasks in lm-eval, such as the subjects of MMLU-Pro.
    n_subjects = len(builtin.task.parts)
    n_subjects_run = len(builtin.parts)
    if n_subjects_run < n_subjects:
        text += f", from {n_subjects_run} of the {n_subjects} subjects"
    if builtin.right is None:
        text += "; run it with --log_samples to compare on shared items"
    else:
        text += f", with {len(our_ids & builtin.right.keys()):,} ids in common"
    return text


def _our_shots(item_set: ItemSet, settings: RunSettings) -> str:
    """Return the number of few-shot examples in our prompts, as a table entry."""
    if item_set.is_builtin:
        # `item_set.source` describes where the items came from. It ends like "triviaqa, 5-shot",
        # unless the answers were imported from a log.
        match = re.search(r", (\d+)-shot$", item_set.source)
        return match[1] if match else _NOT_RECORDED
    if settings.imported_from:
        return _NOT_RECORDED
    return "0"  # Our own tasks refuse few-shot examples.


def _our_prompt(item_set: ItemSet, settings: RunSettings) -> str:
    """Say whose wording our prompts have, and whether the run added an instruction."""
    if item_set.is_builtin:
        prompt = "lm-eval's"
    elif settings.imported_from:
        prompt = "that of the imported answers"
    elif item_set.wording:
        prompt = "your own wording"
    else:
        prompt = "the paper's"
    if settings.system:
        prompt += ", with a system instruction"
    return prompt


def _our_generation(settings: RunSettings) -> str:
    """List a run's generation settings, as a table entry."""
    generation = settings.to_json().get("generation", {})
    # Imported answers may have no generation settings, but their requests can state the sampling.
    if not generation and settings.request:
        sampling = {"temperature": settings.request.temperature, "top_p": settings.request.top_p}
        generation = {name: value for name, value in sampling.items() if value is not None}
    return format_assignments(generation) or _NOT_RECORDED


LEADERBOARD = Topic(_section)  # This topic has only a section, and no CSV files.
