"""Copy baseline results, such as samples and stored scores, from an earlier run into a new one.

`fill.py` calls `derived_files` whenever a run reuses an earlier run's trace, for example after the
budget was changed. A result is copied only if the settings that it depends on are unchanged.

A *method* is a baseline or a user's formula that `uspace score` has added to a cell. The cell keeps
the methods' results in three folders:

    added/       each method's scores
    samples/     further answers to the same item, for the baselines that compare several
    features/    hidden states, for the baselines that are fitted across items
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.stored_scores import StoredScore, stored_scores
from lm_eval_uspace.store.trace import Trace


def derived_files(earlier: Cell, cell: Cell, trace: Trace) -> dict[str, bytes]:
    """Collect the baseline results for one item that are still valid in a new cell.

    Side effect: if the new cell does not have a method yet, and the method's score is copied, the
    method is registered in the new cell, so that reports show it.

    Args:
        earlier: The cell whose trace was reused.
        cell: The new cell.
        trace: The item's trace in the new cell.

    Returns:
        The files' contents, by their paths relative to a cell's folder.
    """
    has_results = any((earlier.path / name).is_dir() for name in ("added", "samples", "features"))
    if not has_results:
        return {}
    # Nothing is valid if the runs differ in a setting that changes which tokens are generated, such
    # as the temperature. A budget is not such a setting, since it only decides where they stop.
    if earlier.run.differences(cell.run.settings, tokens_only=True):
        return {}
    # `engine` holds the source's name and options. Some of these options, such as a server's
    # `top_logprobs`, change no token but do change the baselines' results.
    if earlier.run.settings.engine != cell.run.settings.engine:
        return {}

    stem = file_stem(trace.item_id)  # A hash of fixed length, which names the item's files.
    # Each sample is one file, whose name ends in its number: `<stem>-0.json`, `<stem>-1.json`.
    samples = list(earlier.path.glob(f"samples/*/{stem}-*.json"))
    valid_samples = [
        path
        for path in samples
        if _is_sample_valid(path, earlier.run.settings, cell.run.settings, trace.item.kind)
    ]
    # `all_samples_valid` matters only for a score that was computed from the item's samples. If the
    # user has since deleted the folder of samples, they can no longer be checked.
    can_check_samples = (earlier.path / "samples").is_dir()
    all_samples_valid = can_check_samples and len(valid_samples) == len(samples)

    # Samples do not depend on the trace's answer, but scores and features do.
    valid_paths = list(valid_samples)
    earlier_trace = earlier.find(trace.item_id)
    if earlier_trace and _is_same_answer(earlier_trace, trace):
        for score in _valid_scores(earlier, cell, all_samples_valid=all_samples_valid):
            # Only the file's path is needed, which does not depend on `key` (the inputs' hash).
            path = score.artifact(trace.item_id, key="").path
            if path.is_file():
                valid_paths.append(path)
                _register_method(score, cell)
        # Features come from passes over the item and its answer, which are unchanged.
        valid_paths += earlier.path.glob(f"features/*/{stem}.*")
    return {path.relative_to(earlier.path).as_posix(): path.read_bytes() for path in valid_paths}


def _register_method(score: StoredScore, cell: Cell) -> None:
    """Make reports show the score's method for `cell`, unless they already do."""
    registration = cell.path / "added" / score.method / "current.json"
    if not registration.exists():
        replace(score, cell=cell).make_current()  # Writes the registration file.


def _is_same_answer(old: Trace, new: Trace) -> bool:
    """Return whether two traces have the same item, tokens, text and forced positions.

    The texts are compared too, because a token's id is -1 where the source did not give it.
    """
    return (
        np.array_equal(old.token_ids, new.token_ids)
        and old.item == new.item
        and old.text == new.text
        and old.forced == new.forced
    )


def _valid_scores(earlier: Cell, cell: Cell, *, all_samples_valid: bool) -> Iterator[StoredScore]:
    """Yield the earlier cell's scores that are still valid for an unchanged answer.

    A score's `cost` counts what its method needs besides the answer: verdicts to be fitted on
    (`labels`), further answers (`samples`) and further forward passes (`passes`). Each can be 0.
    """
    # `generation` holds the settings for generating, including the budgets.
    same_generation = earlier.run.settings.generation == cell.run.settings.generation
    for score in stored_scores(earlier):
        if score.formula_version:
            # Only a user's formula has a version. Such a formula may read any signal, and the new
            # run's signals can differ even for the same tokens, for example with another basis.
            is_valid = False
        elif score.cost["labels"]:
            # The method was fitted on the cell's other traces, which must be unchanged too. That
            # requires the same generation settings and the same set of items.
            is_valid = same_generation and earlier.items == cell.items
        elif score.cost["samples"]:
            # Unchanged settings would draw the same samples, so the stored ones need no check.
            is_valid = same_generation or all_samples_valid
        elif score.cost["passes"]:
            is_valid = True  # The passes read only the tokens, which are unchanged.
        else:
            is_valid = False  # The method reads the stored signals, which may have changed.
        if is_valid:
            yield score


def _is_sample_valid(path: Path, old: RunSettings, new: RunSettings, kind: str) -> bool:
    """Return whether the new settings would have drawn this same sample.

    A sample is stored without its tokens, so it cannot be shortened or continued. If the limits
    have changed, the sample is valid only if it finished within the new budget, and within both the
    old and the new `think_budget`. Its thinking is then cut short in neither run. The old budget
    needs no check, since a finished sample was not truncated.

    `kind` is the kind of question, which selects the budget.
    """
    # `forced_closing` says after how many tokens, and with which text, the thinking is made to end.
    if old.forced_closing == new.forced_closing and old.budget(kind) == new.budget(kind):
        return True
    try:
        sample = json.loads(path.read_bytes())["sample"]
    except (ValueError, KeyError):  # The file is damaged.
        return False
    limits = (new.budget(kind), new.think_budget, old.think_budget)
    limits_in_force = [limit for limit in limits if limit]  # `think_budget` is None if unset.
    return bool(sample["finished"] and sample["length"] <= min(limits_in_force))
