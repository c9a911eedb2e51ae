"""Which of the things that were derived from an earlier trace hold for the one that reuses it."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.stored_scores import StoredScore, stored_scores
from lm_eval_uspace.store.trace import Trace


def derived_files(earlier: Cell, cell: Cell, trace: Trace) -> dict[str, bytes]:
    """The baselines' files that hold for the new trace, by their paths within a cell.

    Each method that keeps a value is made the one that reports show, unless there is one.
    """
    then, now, stem = earlier.run.settings, cell.run.settings, file_stem(trace.item_id)
    has_any = any((earlier.path / name).is_dir() for name in ("added", "samples", "features"))
    if not has_any or earlier.run.differences(now, tokens_only=True):
        return {}
    samples = list(earlier.path.glob(f"samples/*/{stem}-*.json"))
    paths = [one for one in samples if _sample_holds(one.read_bytes(), then, now, trace.item.kind)]
    if (old := earlier.find(trace.item_id)) and _is_same(old, trace):
        for added in _methods_that_hold(earlier, cell, all_samples=len(paths) == len(samples)):
            if (path := added.artifact(trace.item_id, "").path).is_file():
                paths.append(path)
                if not (cell.path / "added" / added.method / "current.json").exists():
                    replace(added, cell=cell).start()
        paths += earlier.path.glob(f"features/*/{stem}.*")
    return {path.relative_to(earlier.path).as_posix(): path.read_bytes() for path in paths}


def _is_same(old: Trace, new: Trace) -> bool:
    same_tokens = np.array_equal(old.token_ids, new.token_ids)
    return same_tokens and (old.item, old.text, old.forced) == (new.item, new.text, new.forced)


def _methods_that_hold(earlier: Cell, cell: Cell, *, all_samples: bool) -> Iterator[StoredScore]:
    """A method's cost tells what it depends on beside the trace's own tokens."""
    same_budgets = earlier.run.settings.generation == cell.run.settings.generation
    for added in stored_scores(earlier):
        if added.cost["labels"]:
            holds = same_budgets and earlier.items == cell.items  # Its fit saw the other traces.
        elif added.cost["samples"]:
            has_samples = (earlier.path / "samples").is_dir()
            holds = same_budgets or (has_samples and all_samples)
        else:
            holds = bool(added.cost["passes"])  # A user's own score may read any signal.
        if holds:
            yield added


def _sample_holds(data: bytes, then: RunSettings, now: RunSettings, kind: str) -> bool:
    """Samples keep no tokens, so one that a budget cut or would cut is drawn again."""
    if (then.forcing, then.budget(kind)) == (now.forcing, now.budget(kind)):
        return True
    try:
        sample = json.loads(data)["sample"]
    except (ValueError, KeyError):
        return False
    limits = filter(None, (now.budget(kind), now.think_budget, then.think_budget))
    return bool(sample["finished"] and sample["length"] <= min(limits))
