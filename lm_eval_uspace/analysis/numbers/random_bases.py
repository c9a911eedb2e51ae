"""Compute A-cone under random orthonormal bases, to test whether the real basis is special.

If four random directions in the read-out state do as well as the U-Space basis, the lens has added
nothing.
"""

from functools import lru_cache, partial

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.estimates import average
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.stats.arrays import Floats, Observations
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.store.trace import DOUBT_KINDS, cone_norm
from lm_eval_uspace.utils.parallel import in_parallel

BASES = 200
"""The number of random bases."""
METRICS = ("auroc", "auroc_lc", "auroc_bal")
# States that are projected at once, which bounds the memory.
_BATCH = 256


@lru_cache(maxsize=1)
def random_bases(width: int) -> Floats:
    """Return [width, BASES, 4] bases that are drawn uniformly, and are the same at every call."""
    normal = np.random.default_rng(0).normal(size=(BASES, width, len(DOUBT_KINDS)))
    q, r = np.linalg.qr(normal)
    # QR's sign convention would favour some directions, and A-cone depends on signs.
    signs = np.sign(np.diagonal(r, axis1=1, axis2=2))
    return np.ascontiguousarray((q * signs[:, None, :]).transpose(1, 0, 2))


def random_metrics(cell: ScoredCell) -> Floats:
    """Return [BASES, METRICS] A-cone's metrics under each random basis. The cell needs states."""
    # The scored answers, or none if the cell's labels are no fair sample.
    rows = cell.measured_rows
    states = np.asarray(cell.states)[rows]
    bases = random_bases(states.shape[1])
    batches = np.split(states, range(_BATCH, len(states), _BATCH))
    # The product gives coordinates [answers, BASES, 4], and `cone_norm` their A-cone values.
    cones = [cone_norm(np.tensordot(batch.astype(float), bases, 1)) for batch in batches]
    data = Observations(cell.wrong[rows], cell.length[rows], np.concatenate(cones).T)
    return measure(data, METRICS)  # Each basis is measured like a score of its own.


def among_random(table: AnswerTable, layout: ScopeLayout) -> dict[Scope, dict[str, Floats]]:
    """Return, for each scope with a lens and by metric, A-cone's result under each random basis.

    The cells are averaged as they are for the scope's own results.
    """
    # Only cells from run folders (`run_folder_cells`) can have read-out states. `facts.absent`
    # names the scores that a run could not give for some or all answers.
    jobs = {
        cell: partial(random_metrics, cell)
        for cell, run_facts in table.run_folder_cells(layout.cells)
        if cell.info.states is not None and "a_cone" not in run_facts.absent
    }
    by_cell = in_parallel("Random bases", jobs)
    results: dict[Scope, dict[str, Floats]] = {}
    for scope in layout.all_scopes:
        if all(cell in by_cell for cell in scope.cells):
            results[scope] = {}
            for column, metric in enumerate(METRICS):
                cells = scope.cells_for(metric)
                means = average({cell: by_cell[cell][:, column] for cell in cells})
                if not np.isnan(means).any():
                    results[scope][metric] = means
    return results


def percentile(value: float, others: Floats) -> float:
    """Return the share of `others` that lie below a value, with ties counting half."""
    if np.isnan(value):
        return np.nan
    return float(np.mean(others < value) + np.mean(others == value) / 2)
