"""The paper's tables: each score's metrics, raw and length-controlled."""

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.analysis.numbers.estimates import AUROC_ALL, RANDOM_AUPRC
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import (
    DISAGREEMENT,
    ScoredCell,
    fitted_names,
    score_name,
    score_names,
    why_unfair,
)
from lm_eval_uspace.analysis.stats.arrays import BALANCED
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content.decisions import NEEDS_LABELS
from lm_eval_uspace.report.content.document import ReportTable, TableEntry, interval_entry
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.scores.single_pass import DEEPCONF_WINDOW
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.utils.formatting import join_with_and, part_of_total

# AUROC and length-controlled AUROC, in percent, over the paper's three models, four tasks and
# three seeds (Braun et al. 2026, its project page at e0590eb). It gives one pair for TokUR,
# without naming the variant.
PAPER_MEANS = {
    "length": (68.6, 52.4),
    "msp": (53.3, 52.5),
    "mean_nll": (66.9, 65.3),
    "predictive_entropy": (67.3, 65.9),
    "self_certainty": (66.9, 62.5),
    "deepconf": (67.9, 66.1),
    "ulens": (71.1, 69.2),
    "semantic_entropy": (67.8, 66.0),
    "sentence_sar": (63.7, 57.9),
    "p_true": (56.7, 55.6),
    "feature_gaps": (68.8, 63.3),
    **dict.fromkeys(("tokur_total", "tokur_aleatoric", "tokur_epistemic"), (69.6, 60.2)),
}
_SECOND_CAPTION = (
    "A lower AURC is better. Read controlled AUPRC against what a random score gets in the same "
    "bins, which is higher the smaller they are."
)


_Column = tuple[str, Sequence[TableEntry | str]]
"""A heading, and an entry for each score."""


class _Table:
    """One scope's columns, each with a row for every score."""

    def __init__(self, scope: Scope, names: list[str] | None = None) -> None:
        self.scope, self.names = scope, names or scope.scores
        self.twins = scope.twins
        fitted = fitted_names(scope.cells)
        remarks = {name: f"(equals {title(first)})" for name, first in self.twins.items()}
        remarks |= dict.fromkeys(fitted, NEEDS_LABELS)
        if any(cell.is_added(DISAGREEMENT) for cell in scope.cells):
            remarks[DISAGREEMENT] = "(needs further samples)"
        remarks |= dict.fromkeys(scope.constant, "(constant)")
        self.head = ("Score", [TableEntry(title(n), remarks.get(n, "")) for n in self.names])
        self.coverage = _coverage(scope, self.names)

    def column(self, heading: str, metric: str) -> _Column:
        found = [self.scope.estimate(name, metric) for name in self.names]
        return (heading, [interval_entry(e, signed=metric.endswith("drop")) for e in found])

    def pair(self, metric: str) -> list[_Column]:
        columns = [self.column(metric.upper(), metric), self.column("Controlled", f"{metric}_lc")]
        return columns + [self.column("Random, same bins", RANDOM_AUPRC)] * (metric == "auprc")

    def with_drop(self, metric: str) -> list[_Column]:
        columns = self.pair(metric)
        found = [self.scope.estimate(name, f"{metric}_lc") for name in self.names]
        if any(one.in_bins and one.in_bins < self.scope.n_scored for one in found):
            counts = [TableEntry(f"{one.in_bins or 0:,}") for one in found]
            columns.append(("Items in its bins", counts))
        return [*columns, self.column("Drop", f"{metric}_drop")]

    @property
    def caption(self) -> str:
        return " ".join([_caption(self.scope), *_why_equal(self.twins)])


def leading_grid(scope: Scope, names: list[str]) -> ReportTable:
    """For the terminal."""
    table = _Table(scope, names)
    columns = [table.head, *table.pair("auroc"), table.column("Balanced (ours)", BALANCED)]
    return _grid("", columns + table.coverage, "")


def score_grids(scope: Scope) -> list[ReportTable]:
    table = _Table(scope)
    first = [table.head, *table.with_drop("auroc"), table.column("Balanced (ours)", BALANCED)]
    if not all(cell.scored.all() for cell in scope.cells):
        first.append(table.column(all_answers_title(scope.cells), AUROC_ALL))
    first += [*table.coverage, *_cost(scope, table.names), *_paper(scope, table.names)]
    second = [table.head, *table.with_drop("auprc"), *table.with_drop("aurc")]
    second += [table.column("PRR (ours)", "prr"), *table.coverage]
    further = _grid(f"AUPRC and AURC: {scope.name}", second, _SECOND_CAPTION)
    return [
        _grid(f"AUROC: {scope.name}", first, table.caption),
        replace(further, folded=True),
    ]


def paper_grids(scope: Scope) -> list[ReportTable]:
    """The same figures in tables that are narrow enough to print."""
    table = _Table(scope)
    unit = "In percent, with 95% bootstrap intervals. Controlled means within ten bins of length."
    groups = {
        "AUROC": [*table.pair("auroc"), table.column("Balanced", BALANCED)],
        "AUPRC and PRR": [*table.pair("auprc"), table.column("PRR", "prr")],
        "AURC, where lower is better": table.pair("aurc"),
    }
    return [
        _grid(
            f"{name}: {scope.name}",
            [table.head, *columns, *table.coverage],
            f"{unit} {table.caption}",
        )
        for name, columns in groups.items()
    ]


def _why_equal(twins: dict[str, str]) -> list[str]:
    if not any(
        name.startswith("deepconf_") and first == "deepconf" for name, first in twins.items()
    ):
        return []
    return [
        f"The DeepConf variants equal DeepConf by construction: no answer is longer than their "
        f"window of {DEEPCONF_WINDOW:,} tokens."
    ]


def all_answers_title(cells: list[ScoredCell]) -> str:
    """A stock task judges every answer itself."""
    return "All answers" if any(cell.judged.any() for cell in cells) else "Unscored as wrong"


def _grid(heading: str, columns: list[_Column], caption: str) -> ReportTable:
    header, entries = zip(*columns, strict=True)
    return ReportTable(heading, header, list(zip(*entries, strict=True)), caption)


def _caption(scope: Scope) -> str:
    sentences = [f"{scope.n_scored:,} scored answers."]
    if len(scope.cells) > 1:
        several = len({cell.model for cell in scope.cells}) > 1
        over = "models" if several else "seeds"
        sentences.append(
            f"Each model, task and seed is measured apart, and this is the mean of "
            f"{len(scope.cells)}. Any ± is the s.d. over {over}."
        )
    if scope.uncontrolled:
        sentences.append("Tied lengths leave one bin, in which the controlled figure is the raw.")
    if others := [name for name in score_names(scope.cells) if name not in scope.scores]:
        sentences.append(f"Not every model and task has {join_with_and(map(title, others))}.")
    if scope.lacks_many:
        sentences.append(f"These figures are no fair sample: {why_unfair(scope.cells)}.")
    if fitted := fitted_names(scope.cells):
        sentences.append(_fitted_caption(fitted))
    if scope.apart:
        sentences.append(f"Set apart from the averages: {scope.apart}.")
    return " ".join([*sentences, *scope.remarks])


def _coverage(scope: Scope, names: list[str]) -> list[_Column]:
    found = [scope.estimate(name, "auroc") for name in names]
    if all(one.n == scope.n_scored for one in found):
        return []
    entries = []
    for one in found:
        cells = f"({one.cells} of {len(scope.cells)} averaged)" * (one.cells < len(scope.cells))
        entries.append(TableEntry(part_of_total(one.n, scope.n_scored), cells))
    return [("Items", entries)]


def cost_text(added: StoredScore) -> str:
    passes, samples = added.cost.get("passes", 0), added.cost.get("samples", 0)
    return f"{passes} / {samples} / {'yes' if added.cost.get('labels') else 'no'}"


def _cost(scope: Scope, names: list[str]) -> list[_Column]:
    costs: dict[str, set[str]] = {}
    for cell in scope.cells:
        for added in cell.facts.added if cell.facts else ():
            for name in added.scores:
                costs.setdefault(score_name(name), set()).add(cost_text(added))
    entries = [TableEntry(" or ".join(sorted(costs.get(name, ())))) for name in names]
    return [("Extra passes / samples / labels", entries)] if costs else []


def _paper(scope: Scope, names: list[str]) -> list[_Column]:
    """Only under the paper's own rule, which the authors' score files have too."""
    if not all(c.facts.rule == PAPER_RULE if c.facts else c.source.is_dir() for c in scope.cells):
        return []
    means = [" / ".join(map(str, PAPER_MEANS.get(name, ()))) for name in names]
    return [("Paper (reference only)", [TableEntry(text) for text in means])]


def _fitted_caption(names: list[str]) -> str:
    return (
        f"Fitted on labels, and ours: {join_with_and(map(title, names))}. Such intervals take the "
        "fit as given, and so leave out how it would vary with other labelled items."
    )
