"""a_cone under random orthonormal bases: the null for "the lens found something"."""

from functools import lru_cache, partial

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import average
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.scored import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Floats, Observations
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.store.trace import CATEGORIES, cone_norm
from lm_eval_uspace.utils.parallel import in_parallel

BASES = 200
METRICS = ("auroc", "auroc_lc", "auroc_bal")
_BATCH = 256


@lru_cache(maxsize=1)
def random_bases(width: int) -> Floats:
    """[d, BASES, 4] Uniformly drawn, and the same for every cell of a model."""
    normal = np.random.default_rng(0).normal(size=(BASES, width, len(CATEGORIES)))
    q, r = np.linalg.qr(normal)
    # QR's sign convention would favour some directions, and a_cone depends on signs.
    signs = np.sign(np.diagonal(r, axis1=1, axis2=2))
    return np.ascontiguousarray((q * signs[:, None, :]).transpose(1, 0, 2))


def random_metrics(cell: ScoredCell) -> Floats | None:
    """[BASES, METRICS] a_cone's figures under each random basis. None without stored states."""
    if cell.states is None or not cell.facts or "a_cone" in cell.facts.absent:
        return None
    states, bases = cell.states[cell.scored], random_bases(cell.states.shape[1])
    batches = np.split(states, range(_BATCH, len(states), _BATCH))
    cones = np.concatenate(
        [cone_norm(np.tensordot(one.astype(float), bases, 1)) for one in batches]
    )
    return measure(
        Observations(cell.wrong[cell.scored], cell.length[cell.scored], cones.T), METRICS
    )


def among_random(layout: ScopeLayout) -> dict[Scope, dict[str, Floats]]:
    """By metric, a_cone's figure under each random basis, averaged as the scope's own are."""
    jobs = {cell: partial(random_metrics, cell) for cell in layout.cells if cell.states is not None}
    of_cells = {c: own for c, own in in_parallel("Random bases", jobs).items() if own is not None}
    found = {}
    for scope in [scope for scope in layout.every if of_cells.keys() >= set(scope.cells)]:
        means = zip(METRICS, average({cell: of_cells[cell] for cell in scope.cells}).T, strict=True)
        found[scope] = {metric: values for metric, values in means if not np.isnan(values).any()}
    return found


def percentile(value: float, others: Floats) -> float:
    """The share of `others` below `value`, with ties counting half."""
    share = np.mean(others < value) + np.mean(others == value) / 2
    return np.nan if np.isnan(value) else float(share)
