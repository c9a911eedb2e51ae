"""The report's notes on how its runs were made: their settings, items and unfinished parts.

Each public function looks for one problem or a few related ones, and yields a note for each case
that it finds. `notes.py` puts the notes in order, and drops repeated ones.
"""

from collections.abc import Iterable, Iterator

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.table import AddedMethod, RunFacts
from lm_eval_uspace.data.item import ItemSet
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.scores.compute import absence_sentences
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.schema import diff
from lm_eval_uspace.store.settings import GenerationSettings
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
"""Maps each cell's graded answers to what its run folder records about how they were made."""
_MAX_VALUE_CHARS = 40
"""The length to which a note shortens a setting's value."""


def _item_set(run_facts: RunFacts) -> ItemSet:
    """Return the description of the items of a cell's task, such as their number and origin."""
    return run_facts.cell.items


def _distinct_runs(run_cells: RunCells) -> list[RunFolder]:
    """Return one run for each set of settings. The shards of a run share their settings."""
    runs = {run_facts.run.settings.fingerprint: run_facts.run for run_facts in run_cells.values()}
    return list(runs.values())


def leaked_text(run_cells: RunCells) -> Iterator[str]:
    """Note *leaks*: thinking or special tokens that ended up in the graded answers."""
    for cell, run_facts in run_cells.items():
        for warning in run_facts.leaks.warnings():
            yield f"{cell.name}: {warning}"


def absent_scores(run_cells: RunCells) -> Iterator[str]:
    """Note, for each model, the scores that could not be computed, and why."""
    for cell, run_facts in run_cells.items():
        reason_by_score = run_facts.absent
        reason_by_title = {score_title(name): reason for name, reason in reason_by_score.items()}
        for sentence in absence_sentences(reason_by_title):
            yield f"{cell.model}: {sentence}"


def mixed_rules(run_cells: RunCells) -> Iterator[str]:
    """Note that the runs of our tasks were made with different grading rules."""
    our_task_cells = [cell for cell in run_cells if not _item_set(run_cells[cell]).is_builtin]
    original_rules = sorted({_original_rule(run_cells[cell]) for cell in our_task_cells})
    if len(original_rules) > 1:
        report_rule = our_task_cells[0].info.rule  # The report grades all these cells by one rule.
        yield (
            f"The runs recorded different rules, {join_with_and(original_rules)}. To be "
            f"comparable, all are graded by {report_rule} here. --grading chooses another."
        )


def _original_rule(run_facts: RunFacts) -> str:
    """Return the grading rule that is stored in the run folder. A report may use another."""
    return run_facts.cell.grading


def incomplete_answers(run_cells: RunCells) -> Iterator[str]:
    """Note the answers that a cell is short of, and those whose tokens are not exactly known."""
    for cell, run_facts in run_cells.items():
        yield from _items_still_to_run(cell)
        yield from _inexact_tokens(cell, run_facts)
        yield from _unusable_traces(cell, run_facts)


def _items_still_to_run(cell: ScoredCell) -> Iterator[str]:
    """Note that a cell's run has not ended, or that the report has only some of its shards."""
    n_planned = cell.n_asked  # The items that the user ran, whether or not they have an answer yet.
    n_answered = len(cell.ids)
    n_pending = cell.info.pending
    if n_pending > 0:
        yield (
            f"{cell.name} is unfinished: {n_answered:,} of {n_planned:,} items "
            f"({percent(n_answered / n_planned)}%) count. Questions are asked in a random order, "
            "and only those before the first unfinished one count. Short answers finish first, so "
            "counting every finished answer would favour them. Run the same command again to "
            "finish the run."
        )
    if cell.info.n_in_other_shards > 0:
        n_in_all_shards = n_planned + cell.info.n_in_other_shards
        yield (
            f"{cell.name} is only a part: its shards hold {n_planned:,} of {n_in_all_shards:,} "
            "items. Run the other shards, and report on all their folders together."
        )


def _inexact_tokens(cell: ScoredCell, run_facts: RunFacts) -> Iterator[str]:
    """Note the answers that came without their tokens, or with only some of them."""
    n_retokenised = run_facts.retokenised
    if n_retokenised > 0:
        yield (
            f"{cell.name}: {counted(n_retokenised, 'answer')} came as text and had to "
            "be tokenised again. The model may have written other tokens, so their scores are "
            "close to the true ones but not the same."
        )
    omitted_tokens_per_answer = run_facts.unlisted  # Answers that omit none have no entry.
    if omitted_tokens_per_answer:
        n_tokens = sum(omitted_tokens_per_answer)
        n_answers = len(omitted_tokens_per_answer)
        yield (
            f"{cell.name}: the server counted {counted(n_tokens, 'token')} in "
            f"{counted(n_answers, 'answer')} but did not return them, which can "
            "happen with a stop token or part of a character. They count in length; the other "
            "scores come from the returned tokens, which hold the whole text."
        )


def _unusable_traces(cell: ScoredCell, run_facts: RunFacts) -> Iterator[str]:
    """Note the completions that are incomplete, and the trace files that cannot be read."""
    n_incomplete_by_reason = run_facts.problems
    for reason, n_incomplete in n_incomplete_by_reason.items():
        yield (
            f"{cell.name}: {n_incomplete:,} of the completions are kept but count as missing, "
            f"since {reason}."
        )
    for trace_file in cell.info.damaged:
        yield f"{trace_file} is damaged and left out. The same lm_eval command generates it again."


def server_defaults(run_cells: RunCells) -> Iterator[str]:
    """Note the sampling options for which a server used its own values."""
    for run in _distinct_runs(run_cells):
        is_from_server = run.settings.source == "api"
        if is_from_server and run.settings.generation:
            options = _options_left_to_server(run.settings.generation)
            if options:
                yield f"{run.model} was decoded with the server's own {join_with_and(options)}."


def _options_left_to_server(settings: GenerationSettings) -> list[str]:
    """Return the names of the sampling options that a run's requests did not control."""
    # `request_fields` turn off the server's repetition penalties and its cut-offs, such as top-k.
    # They are None if the server's traits are unknown, since we cannot tell which fields it takes.
    if settings.request_fields is None:
        return ["penalties", "cut-offs"]
    refused_or_ignored_options = settings.servers_own
    return refused_or_ignored_options or []


def differing_settings(run_cells: RunCells) -> Iterator[str]:
    """Note each model whose runs the report shows separately, and how their settings differ."""
    for model, runs in group_by(_distinct_runs(run_cells), lambda run: run.model).items():
        # A cell's model name includes any tag, as in `model [block=25]`. Runs get no tags if they
        # differ only because their tasks do, as when two built-in tasks set different budgets.
        names_in_report = {
            cell.model for cell, run_facts in run_cells.items() if run_facts.run.model == model
        }
        if len(runs) > 1 and len(names_in_report) > 1:
            yield (
                f"{model} was run under {len(runs)} settings, which are kept apart "
                f"(fingerprints {', '.join(run.fingerprint for run in runs)}). "
                f"They differ in {join_with_and(_describe_differences(runs))}."
            )


def _describe_differences(runs: list[RunFolder]) -> list[str]:
    """Return a text for each difference in the runs' settings, such as "temperature (0, 0.6)"."""
    descriptions = []
    all_settings = [run.settings for run in runs]
    for difference in diff(*all_settings):
        values = [truncate_text(value, _MAX_VALUE_CHARS) for value in difference.shown_values]
        description = f"{difference.name} ({', '.join(values)})"
        # The budgets, for example, can give the same text once for each kind of item.
        if description not in descriptions:
            descriptions.append(description)
    return descriptions


def several_item_sets(run_cells: RunCells) -> Iterator[str]:
    """Note each task that was run in several versions, which have different items.

    A cell's task name then ends in a tag that identifies the version, as in `task [1a2b3c4d]`.
    """
    cells_by_version = group_by(run_cells, lambda cell: cell.task)
    last_run_by_version = {
        version: _last_run(run_cells[cell] for cell in cells)
        for version, cells in cells_by_version.items()
    }
    for task, versions in group_by(sorted(cells_by_version), remove_tag).items():
        if len(versions) < 2:
            continue
        versions.sort(key=lambda version: last_run_by_version[version].date, reverse=True)
        listed = "; ".join(
            _describe_version(version, last_run_by_version[version]) for version in versions
        )
        yield f"{task} has {len(versions)} sets of items, kept apart. The latest first: {listed}."


def _last_run(candidates: Iterable[RunFacts]) -> RunFacts:
    """Return the facts of the cell that was last added to."""
    return sorted(candidates, key=lambda run_facts: run_facts.date)[-1]


def _describe_version(version: str, last_run: RunFacts) -> str:
    origin_of_items = _item_set(last_run).source
    return f"{version} from {origin_of_items}, last run {utc_time(last_run.date)}"


def unusual_item_sets(run_cells: RunCells) -> Iterator[str]:
    """Note the tasks whose items are not the paper's, and those that skipped rows of their file."""
    item_set_by_task = {cell.task: _item_set(run_facts) for cell, run_facts in run_cells.items()}
    yield from _items_unlike_the_papers(item_set_by_task)
    yield from _skipped_rows(item_set_by_task)


def _items_unlike_the_papers(item_set_by_task: dict[str, ItemSet]) -> Iterator[str]:
    """Note those of our tasks whose items are not exactly the ones that the paper used."""
    our_tasks = [task for task, item_set in item_set_by_task.items() if not item_set.is_builtin]
    tasks = [task for task in our_tasks if not item_set_by_task[task].is_paper]
    if tasks:
        verb = "are" if len(tasks) > 1 else "is"
        yield (
            f"{join_with_and(tasks)} {verb} not the paper's set of items, so "
            "the results cannot be compared with the paper's."
        )


def _skipped_rows(item_set_by_task: dict[str, ItemSet]) -> Iterator[str]:
    for task, item_set in item_set_by_task.items():
        n_skipped = item_set.left_out
        if n_skipped > 0:
            yield f"{task} skips {counted(n_skipped, 'row')} with no question or reference answer."


def limited_runs(run_cells: RunCells) -> Iterator[str]:
    """Note the runs that were asked for only some of a task's items, as with --limit."""
    limited_cells = []
    for cell, run_facts in run_cells.items():
        if cell.info.n_in_other_shards > 0:
            continue  # `_items_still_to_run` already notes that this cell is only a part.
        if cell.n_asked < _item_set(run_facts).size:
            limited_cells.append(cell)
    groups = group_by(limited_cells, lambda cell: (cell.model, cell.task, cell.n_asked))
    for (model, task, n_asked), cells in groups.items():
        n_items = _item_set(run_cells[cells[0]]).size
        seeds = join_with_and(cell.seed for cell in cells)
        yield (
            f"{model}, {task} was asked for only {n_asked:,} of its {n_items:,} "
            f"items (seed {seeds})."
        )


def added_score_mismatches(run_cells: RunCells) -> Iterator[str]:
    """Note the methods that mix settings, or were trained under another grading rule.

    A *method* is a baseline or a user's formula that `uspace score` has added to a cell.
    """
    yield from _added_under_several_settings(run_cells)
    yield from _trained_under_another_rule(run_cells)


def _added_under_several_settings(run_cells: RunCells) -> Iterator[str]:
    """Note each method whose averages combine values that were computed with different settings."""
    methods = [method for run_facts in run_cells.values() for method in run_facts.added]
    # Values are averaged only within a column of the answer table. One method can have separate
    # columns, as with two versions of a user's formula, and their settings are then not mixed.
    for (name, _columns), averaged_together in group_by(methods, _name_and_columns).items():
        n_settings = len({_settings_folder(method) for method in averaged_together})
        if n_settings > 1:
            yield (
                f"{name} was added under {n_settings} different settings, and averages mix "
                "them. The table of added scores lists each."
            )


def _name_and_columns(method: AddedMethod) -> tuple[str, tuple[str, ...]]:
    """Return the method's name, and the names of its scores' columns in the answer table."""
    return method.stored.method, tuple(method.scores)


def _settings_folder(method: AddedMethod) -> str:
    """Return the folder of the method's results, such as "added/p_true/<hash of its settings>"."""
    return method.stored.artifact_kind


def _trained_under_another_rule(run_cells: RunCells) -> Iterator[str]:
    """Note each baseline that was trained on one rule's verdicts, but is evaluated on another's."""
    for cell, run_facts in run_cells.items():
        # A cell with labels has two rules: "labels" is in use, and `rule` grades the unlabelled
        # answers. Training under either is a match. In any other cell, the two are the same.
        matching_rules = (cell.info.rule_in_use, cell.info.rule)
        for method in run_facts.added:
            is_trained_on_verdicts = "grading" in method.stored.settings
            if not is_trained_on_verdicts:
                continue
            training_rule = method.stored.settings["grading"]
            if training_rule not in matching_rules:
                yield (
                    f"{cell.model}, {cell.task}: {method.stored.method} was fitted on verdicts "
                    f"from the {training_rule} rule, but is evaluated here by the "
                    f"{cell.info.rule_in_use} rule."
                )
