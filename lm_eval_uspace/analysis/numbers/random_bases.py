"""Compute A-cone under random orthonormal bases, to test whether the real basis is special.

If A-cone finds the wrong answers equally well along four random directions, then deriving the real
basis from the lens has gained nothing.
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
"""The raw AUROC, the length-controlled AUROC, and the AUROC under the balanced length control."""
# The number of states that are projected at once. This limits the memory use.
_BATCH_SIZE = 256


@lru_cache(maxsize=1)
def random_bases(width: int) -> Floats:
    """Return uniformly drawn orthonormal bases, with the shape [width, BASES, 4].

    `width` is the size of the model's hidden state. The seed is fixed, so every call gives the same
    bases.
    """
    n_directions = len(DOUBT_KINDS)  # 4, as in the real basis.
    normal = np.random.default_rng(0).normal(size=(BASES, width, n_directions))
    q, r = np.linalg.qr(normal)  # q is [BASES, width, 4], and r is [BASES, 4, 4].
    # The signs of q's columns matter, since positive coordinates give a higher A-cone than negative
    # ones. QR does not choose those signs at random. Multiplying each column by the sign of its
    # diagonal entry in r makes all bases equally likely.
    signs = np.sign(np.diagonal(r, axis1=1, axis2=2))  # [BASES, 4]
    bases = q * signs[:, None, :]  # [BASES, width, 4]
    return np.ascontiguousarray(bases.transpose(1, 0, 2))


def random_metrics(cell: ScoredCell) -> Floats:
    """Compute A-cone's metrics under each random basis, with the shape [BASES, len(METRICS)].

    The cell must have stored read-out states.
    """
    rows = cell.measured_rows  # A mask that selects the same answers as for the real basis.
    states = np.asarray(cell.states)[rows]  # [answers, width]
    bases = random_bases(states.shape[1])
    split_points = range(_BATCH_SIZE, len(states), _BATCH_SIZE)
    a_cone_batches = []
    for batch in np.split(states, split_points):
        coordinates = np.tensordot(batch.astype(float), bases, axes=1)  # [batch, BASES, 4]
        a_cone_batches.append(cone_norm(coordinates))  # A-cone, as [batch, BASES].
    # `measure` computes the metrics of each row of `scores`, so each basis acts as one score.
    scores = np.concatenate(a_cone_batches).T  # [BASES, answers]
    return measure(Observations(cell.wrong[rows], cell.length[rows], scores), METRICS)


def among_random(table: AnswerTable, layout: ScopeLayout) -> dict[Scope, dict[str, Floats]]:
    """Return A-cone's results under the random bases, averaged over the cells of each scope.

    `result[scope][metric]` has one value for each basis. A scope is omitted if any of its cells
    lacks read-out states or A-cone. A metric is omitted if it is undefined for any basis.
    """
    # Only cells that were read from run folders can have read-out states. A cell must also have the
    # real A-cone to compare with. `run_facts.absent` names the scores that the run could not
    # compute for some or all answers.
    calls = {
        cell: partial(random_metrics, cell)
        for cell, run_facts in table.run_folder_cells(layout.cells)
        if cell.info.states is not None and "a_cone" not in run_facts.absent
    }
    metrics_by_cell = in_parallel("Random bases", calls)
    results: dict[Scope, dict[str, Floats]] = {}
    for scope in layout.all_scopes:
        if all(cell in metrics_by_cell for cell in scope.cells):
            results[scope] = {}
            for column, metric in enumerate(METRICS):
                # Average the same cells as for the real basis. A length-controlled metric skips
                # the tasks that have too few answers for length bins.
                cells = scope.cells_for(metric)
                means = average({cell: metrics_by_cell[cell][:, column] for cell in cells})
                if not np.isnan(means).any():
                    results[scope][metric] = means
    return results


def percentile(value: float, others: Floats) -> float:
    """Return the share (0 to 1) of `others` that lie below `value`. A tie counts as half."""
    if np.isnan(value):
        return np.nan
    return float(np.mean(others < value) + np.mean(others == value) / 2)
