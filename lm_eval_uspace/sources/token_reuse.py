"""Never pay for a token twice: what a job can take from a run with another budget or lens.

The earlier run is only ever read.
"""

from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.engine.job import Job, stash_key
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Floats32, Trace


def best_first(cells: Sequence[Cell], run: Run, item: Item) -> list[Cell]:
    """The same budgets give the very same answers. Else the most tokens, then the most signals.

    Cells are ranked by their settings alone. To prefer a trace because it ended would favour short
    ones wherever two runs drew differently, as they can in half precision.
    """
    now = run.settings

    def worth(cell: Cell) -> tuple[int, ...]:
        then = cell.run.settings
        budget, thinking = then.budget(item.kind), then.think_budget
        same_budgets = (budget, thinking) == (now.budget(item.kind), now.think_budget)
        reach = budget if thinking in (None, now.think_budget) else thinking or 0
        same_lens = then.block == now.block, then.basis == now.basis
        return cell.run is run, same_budgets, min(reach, now.budget(item.kind)), *same_lens

    return sorted(cells, key=worth, reverse=True)


def adopt(job: Job, item: Item, cell: Cell, run: Run, *, reread: bool) -> bool:
    """Give the job the cell's tokens that it would have generated itself, and their signals.

    Args:
        run: The run that the job is for.
        reread: Under another basis, whether to replay where the stored state would do.

    Returns:
        Whether the cell holds anything for the job.
    """
    trace = cell.find(item.id)
    if trace and trace.item.kind == item.kind and trace.prompt_ids.tolist() == job.prompt_ids:
        _adopt_tokens(job, trace.token_ids.tolist(), trace)
        if cell.run.block == run.block:
            _adopt_signals(job, trace, run.basis, cell.run.basis, reread)
        return True
    then = cell.run.settings
    key = stash_key(job.prompt_ids, job.stream, then.budget(item.kind))
    # Bare tokens do not show which of them were forced.
    is_alike = then.think_budget is None or then.forcing == run.settings.forcing
    if kept := is_alike and cell.artifact("generated", item.id, key).read():
        _adopt_tokens(job, kept["tokens"], None)
    return bool(kept)


def _adopt_tokens(job: Job, tokens: list[int], trace: Trace | None) -> None:
    was_forced = trace.forced if trace else range(0)
    for place, token in enumerate(tokens):
        parts_ways = token != job.dictated[0] if job.dictated else place in was_forced
        if job.finish or parts_ways:
            break
        job.push(token)
    if len(job.tokens) == len(tokens):
        if trace and trace.finish == "non_finite":
            job.finish = "non_finite"
        elif not tokens:
            job.finish = "stop"
        if trace and job.finish:
            job.known_pieces = trace.pieces()


def _adopt_signals(
    job: Job, trace: Trace, basis: Floats32 | None, its_basis: Floats32 | None, reread: bool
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
