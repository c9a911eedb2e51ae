"""The few lines with which the `lm_eval` command ends. They take no bootstrap but one."""

import numpy as np

from lm_eval_uspace.analysis.numbers.comparisons import lens_against_length
from lm_eval_uspace.analysis.numbers.estimates import average
from lm_eval_uspace.analysis.numbers.scopes import Scope, lay_out
from lm_eval_uspace.analysis.scored import ScoredCell, why_unfair
from lm_eval_uspace.analysis.stats.intervals import RESAMPLES
from lm_eval_uspace.report.content.document import ReportTable
from lm_eval_uspace.report.content.leads import gap_text, short_verdict
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.scores.registry import SCORES
from lm_eval_uspace.utils.formatting import percent

_MOST_TABLES = 2


def summaries(cells: list[ScoredCell]) -> list[ReportTable]:
    """Each score once, raw and controlled, with the finding as its caption."""
    main = lay_out(cells, RESAMPLES).main
    scopes = [scope for scope in main if all(cell.n_scored for cell in scope.cells)][:_MOST_TABLES]
    compared = lens_against_length(scopes)
    grids = []
    for scope in scopes:
        names = [name for name in scope.scores if name in SCORES and SCORES[name].in_table]
        values = average(
            {c: c.measure(names, ["auroc", "auroc_lc"], c.scored) for c in scope.cells}
        )
        rows = [[title(name), *map(percent, own)] for name, own in zip(names, values, strict=True)]
        finding = ""
        if scope.lacks_many:
            finding = f"No finding can be stated, since {why_unfair(scope.cells)}."
        elif one := compared.get(scope):
            finding = f"Does U-Lens beat length? {short_verdict(one)}: {gap_text(one)}."
        grids.append(ReportTable(_heading(scope), ["Score", "AUROC", "Controlled"], rows, finding))
    return grids


def _heading(scope: Scope) -> str:
    accuracy = average(
        {cell: np.array([1 - cell.wrong[cell.scored].mean()]) for cell in scope.cells}
    )
    whose = "right as the tasks' mean" if len(scope.cells) > 1 else "of those right"
    right = "" if scope.lacks_many else f", {percent(accuracy[0])}% {whose}"
    total = sum(cell.n_asked for cell in scope.cells)
    is_part = any(cell.of_other_shards for cell in scope.cells)
    name = scope.task + ", one shard" * is_part
    return f"{name}: {scope.n_scored:,} of {total:,} answers scored{right}"
