"""Never pay for a token twice: what a job can take from a run with another budget or lens.

The earlier run is only ever read.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.engine.job import Job, stash_key
from lm_eval_uspace.store.added import Added, added_scores
from lm_eval_uspace.store.cell import Cell, file_stem
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Floats, Trace
from lm_eval_uspace.store.trace_file import DamagedTraceError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Earlier:
    """An item's tokens in a stored cell. There is no `trace` if they were not yet replayed."""

    run: Run
    cell: Cell
    tokens: list[int]
    trace: Trace | None


def find_earlier(
    job: Job, item: Item, run: Run, cells: Sequence[tuple[Run, Cell]]
) -> Earlier | None:
    """The best of what `cells`, of the same task and seed, hold for the item.

    They are ranked by their settings alone. To prefer a trace because it ended would favour short
    ones wherever two runs drew differently, as they can in half precision.
    """
    for other, cell in sorted(cells, key=lambda pair: _worth(pair[0], run, item), reverse=True):
        try:
            trace = cell.read_checked(cell.trace_path(item.id))
            if trace.item.kind == item.kind and trace.prompt_ids.tolist() == job.prompt_ids:
                return Earlier(other, cell, trace.token_ids.tolist(), trace)
        except FileNotFoundError:
            pass
        except DamagedTraceError as error:
            logger.warning("%s It is not reused.", error)
        key = stash_key(job.prompt_ids, job.stream, _budget(other, item))
        # Bare tokens do not show which of them were forced.
        if _think_budget(other) in (None, _think_budget(run)) and (
            kept := cell.slot("generated", item.id, key).read()
        ):
            return Earlier(other, cell, kept["tokens"], None)
    return None


def adopt(job: Job, earlier: Earlier, run: Run, *, reread: bool) -> None:
    """Give the job the tokens that it would have generated itself, and what signals still hold.

    With `reread`, the stored state does not stand in for a replay under another basis.
    """
    trace = earlier.trace
    was_forced = trace.forced if trace else range(0)
    for place, token in enumerate(earlier.tokens):
        parts_ways = token != job.dictated[0] if job.dictated else place in was_forced
        if job.finish or parts_ways:
            break
        job.push(token)
    if len(job.tokens) == len(earlier.tokens):
        if trace and trace.finish == "non_finite":
            job.finish = "non_finite"
        elif not earlier.tokens:
            job.finish = "stop"
        if trace and job.finish:
            job.known_pieces = trace.pieces()
    if trace and earlier.run.block == run.block:
        _adopt_signals(job, trace, run.basis, earlier.run.basis, reread)


def _adopt_signals(
    job: Job, trace: Trace, basis: Floats | None, its_basis: Floats | None, reread: bool
) -> None:
    count = len(job.tokens)
    columns = (trace.logprob, trace.entropy, trace.mean_logprob, trace.top_logprob)
    signals, coordinates = np.stack(columns, 1)[:count], trace.coordinates[:count].copy()
    state = trace.state if job.readout == trace.readout else None
    if basis is None:
        coordinates[:] = 0  # None are stored, so none are missing.
    elif its_basis is None or not np.array_equal(basis, its_basis):
        coordinates[:] = np.nan
        if state is not None and count:
            coordinates[trace.readout] = state @ basis
    if job.finish != "non_finite":
        # A job that goes on needs the model anyway, so it may as well be read whole.
        wants_all = reread or not job.finish
        if not np.isfinite(signals).all() or (wants_all and np.isnan(coordinates).any()):
            return
        if (state is None and job.readout is not None) or (
            state is not None and np.isnan(state).any()
        ):
            return
    # The latest token of an unfinished job is about to be fed, which gives its coordinates.
    job.set_signals(signals, coordinates if job.finish else coordinates[:-1], state)


def carry_over(earlier: Earlier, trace: Trace, run: Run, cell: Cell) -> dict[str, bytes]:
    """The files that were derived from the earlier trace and hold for the new one, by their paths.

    Each method that keeps a value is made the one that reports show, unless there is one.
    """
    source, stem, old = earlier.cell.path, file_stem(trace.item_id), earlier.trace
    samples = list(source.glob(f"samples/*/{stem}-*.json"))
    paths = [
        path for path in samples if _sample_holds(path.read_bytes(), earlier.run, run, trace.item)
    ]
    if (
        old
        and old.item == trace.item
        and old.forced == trace.forced
        and np.array_equal(old.token_ids, trace.token_ids)
    ):
        for added in _methods_that_hold(earlier, run, all_samples=len(paths) == len(samples)):
            if (path := added.slot(trace.item_id, "").path).is_file():
                paths.append(path)
                if not (cell.path / "added" / added.method / "current.json").exists():
                    replace(added, cell=cell).start()
        paths += [*source.glob(f"verdicts/*/{stem}.json"), *source.glob(f"features/*/{stem}.*")]
    return {path.relative_to(source).as_posix(): path.read_bytes() for path in paths}


def _methods_that_hold(earlier: Earlier, run: Run, *, all_samples: bool) -> Iterator[Added]:
    """A method's cost tells what it depends on beside the trace's own tokens."""
    same_budgets = earlier.run.settings["generation"] == run.settings["generation"]
    for added in added_scores(earlier.cell):
        if added.cost["labels"]:
            holds = same_budgets  # Its fit saw the other traces.
        elif added.cost["samples"]:
            has_samples = (earlier.cell.path / "samples").is_dir()
            holds = same_budgets or (has_samples and all_samples)
        else:
            holds = bool(added.cost["passes"])  # A user's own score may read any signal.
        if holds:
            yield added


def _sample_holds(data: bytes, other: Run, run: Run, item: Item) -> bool:
    """Samples keep no tokens, so one that a budget cut or would cut is drawn again."""
    if _think_budget(other) == _think_budget(run) and _budget(other, item) == _budget(run, item):
        return True
    try:
        sample = json.loads(data)["sample"]
    except (ValueError, KeyError):
        return False
    limits = filter(None, (_budget(run, item), _think_budget(run), _think_budget(other)))
    return bool(sample["finished"] and sample["length"] <= min(limits))


def _worth(other: Run, run: Run, item: Item) -> tuple[int, ...]:
    """The same budgets give the very same answers. Else the most tokens, then the most signals."""
    budget, thinking = _budget(other, item), _think_budget(other)
    same_budgets = (budget, thinking) == (_budget(run, item), _think_budget(run))
    reach = budget if thinking in (None, _think_budget(run)) else thinking or 0
    same_block, same_basis = (
        other.settings[key] == run.settings[key] for key in ("block", "basis")
    )
    return other is run, same_budgets, min(reach, _budget(run, item)), same_block, same_basis


def _budget(run: Run, item: Item) -> int:
    return int(run.settings["generation"]["budgets"][item.kind])


def _think_budget(run: Run) -> int | None:
    return run.settings["generation"].get("think_budget")
