"""The few lines with which the `lm_eval` command ends. They take no bootstrap but one."""

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import lens_against_length
from lm_eval_uspace.analysis.numbers.estimates import Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope, average, lay_out
from lm_eval_uspace.analysis.scored import ScoredCell, why_unfair
from lm_eval_uspace.analysis.stats.arrays import Floats, Observations
from lm_eval_uspace.analysis.stats.bootstrap import measure
from lm_eval_uspace.analysis.stats.intervals import RESAMPLES
from lm_eval_uspace.report.content.document import Entry, Grid
from lm_eval_uspace.report.content.leads import gap_text, short_verdict
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.words import percent

_MOST_TABLES = 2


def summaries(cells: list[ScoredCell]) -> list[Grid]:
    """Each score once, raw and controlled, with the finding as its caption."""
    scopes = [scope for scope in lay_out(cells).main if all(c.n_scored for c in scope.cells)]
    scopes = scopes[:_MOST_TABLES]
    compared = lens_against_length(scopes, Estimates(cells, RESAMPLES))
    grids = []
    for scope in scopes:
        names = [name for name in scope.scores if name in SCORES and SCORES[name].in_table]
        values = average({cell: _aurocs(cell, names) for cell in scope.cells})
        rows = [
            [Entry(title(name)), *(Entry(percent(value)) for value in own)]
            for name, own in zip(names, values, strict=True)
        ]
        finding = ""
        if scope.lacks_many:
            finding = f"No finding can be stated, since {why_unfair(scope.cells)}."
        elif one := compared.get(scope):
            finding = f"Does U-Lens beat length? {short_verdict(one)}: {gap_text(one)}."
        grids.append(Grid(_heading(scope), ["Score", "AUROC", "Controlled"], rows, finding))
    return grids


def _aurocs(cell: ScoredCell, names: list[str]) -> Floats:
    absent = np.full(len(cell.ids), np.nan)
    scores = np.array([cell.scores.get(name, absent)[cell.scored] for name in names])
    data = Observations(cell.wrong[cell.scored], cell.length[cell.scored], scores)
    return measure(data, ["auroc", "auroc_lc"])


def _heading(scope: Scope) -> str:
    accuracy = average(
        {cell: np.array([1 - cell.wrong[cell.scored].mean()]) for cell in scope.cells}
    )
    right = "" if scope.lacks_many else f", {percent(accuracy[0])}% of those right"
    total = sum(cell.n_asked for cell in scope.cells)
    is_part = any(cell.facts and cell.facts.of_other_shards for cell in scope.cells)
    name = scope.task + ", one shard" * is_part
    return f"{name}: {scope.n_scored:,} of {total:,} answers scored{right}"
