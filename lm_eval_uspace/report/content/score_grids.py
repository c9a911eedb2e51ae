"""The paper's tables: each score's metrics, raw and length-controlled."""

from dataclasses import dataclass, replace

from lm_eval_uspace.report.content.document import Entry, Grid, estimate_entry
from lm_eval_uspace.report.numbers.estimates import AUROC_ALL, Estimates
from lm_eval_uspace.report.numbers.scopes import Scope
from lm_eval_uspace.report.read.scored import ScoredCell, score_name, score_names
from lm_eval_uspace.report.words import part
from lm_eval_uspace.traces.added import Added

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
    "A lower AURC is better. AUPRC runs high in small bins, so a negative drop need not be a gain."
)


@dataclass(frozen=True)
class _Column:
    title: str
    entries: list[Entry]


def score_grids(scope: Scope, estimates: Estimates, *, in_terminal: bool) -> list[Grid]:
    names = score_names(scope.cells)

    def column(title: str, metric: str) -> _Column:
        found = [estimates.of(scope.cells, name, metric) for name in names]
        return _Column(title, [estimate_entry(e, signed=metric.endswith("drop")) for e in found])

    def triple(metric: str) -> list[_Column]:
        titles = {metric: metric.upper(), f"{metric}_lc": "Controlled", f"{metric}_drop": "Drop"}
        columns = [column(title, name) for name, title in titles.items()]
        found = [estimates.of(scope.cells, name, f"{metric}_lc") for name in names]
        if any(one.in_bins and one.in_bins < scope.n_scored for one in found):
            counts = [Entry(f"{one.in_bins or 0:,}") for one in found]
            columns.insert(2, _Column("Items in its bins", counts))
        return columns

    head = [_Column("Score", [Entry(name) for name in names]), *_coverage(scope, estimates, names)]
    first = [*head, *triple("auroc")]
    if not all(cell.scored.all() for cell in scope.cells):
        first.append(column(all_answers_title(scope.cells), AUROC_ALL))
    first += [*_cost(scope, names), *_paper(names)]
    second = [*head, *triple("auprc"), *triple("aurc")]
    further = _grid(f"AUPRC and AURC: {scope.name}", second, _SECOND_CAPTION, in_terminal)
    return [
        _grid(f"AUROC: {scope.name}", first, _caption(scope), in_terminal),
        replace(further, folded=True),
    ]


def all_answers_title(cells: list[ScoredCell]) -> str:
    """A stock task judges every answer itself."""
    return "Unscored as wrong" if all(cell.judged is None for cell in cells) else "All answers"


def _grid(title: str, columns: list[_Column], caption: str, in_terminal: bool) -> Grid:
    rows = list(zip(*(column.entries for column in columns), strict=True))
    return Grid(title, [c.title for c in columns], rows, caption, in_terminal=in_terminal)


def _caption(scope: Scope) -> str:
    sentences = [f"{scope.n_scored:,} scored answers."]
    if len(scope.cells) > 1:
        several = len({cell.model for cell in scope.cells}) > 1
        over = "models" if several else "seeds"
        sentences.append(f"The mean of {len(scope.cells)} cells; any ± is the s.d. over {over}.")
    if scope.uncontrolled:
        sentences.append("Tied lengths leave one bin, in which the controlled figure is the raw.")
    if scope.apart:
        sentences.append(f"Set apart from the averages: {scope.apart}.")
    return " ".join([*sentences, *scope.remarks])


def _coverage(scope: Scope, estimates: Estimates, names: list[str]) -> list[_Column]:
    found = [estimates.of(scope.cells, name, "auroc") for name in names]
    if all(one.interval.n == scope.n_scored for one in found):
        return []
    entries = []
    for one in found:
        cells = f"({one.cells} of {len(scope.cells)} cells)" * (one.cells < len(scope.cells))
        entries.append(Entry(part(one.interval.n, scope.n_scored), cells))
    return [_Column("Items", entries)]


def cost_text(added: Added) -> str:
    passes, samples = added.cost.get("passes", 0), added.cost.get("samples", 0)
    return f"{passes} / {samples} / {'yes' if added.cost.get('labels') else 'no'}"


def _cost(scope: Scope, names: list[str]) -> list[_Column]:
    costs: dict[str, set[str]] = {}
    for cell in scope.cells:
        for use in cell.facts.added if cell.facts else ():
            for name in use.added.scores:
                costs.setdefault(score_name(name), set()).add(cost_text(use.added))
    entries = [Entry(" or ".join(sorted(costs.get(name, ())))) for name in names]
    return [_Column("Extra passes / samples / labels", entries)] if costs else []


def _paper(names: list[str]) -> list[_Column]:
    means = [" / ".join(map(str, PAPER_MEANS.get(name, ()))) for name in names]
    return [_Column("Paper (reference only)", [Entry(text) for text in means])]
