"""The report's main tables: a row for each score, with its raw and length-controlled metrics.

There are three layouts of the same numbers: `narrow_auroc_table` for the terminal,
`score_tables` for the page and Markdown, and `printable_score_tables` for LaTeX. Each is put
together from columns.

Metric names can have a suffix. For example, `auroc` is the raw AUROC, `auroc_lc` is the
length-controlled AUROC, and `auroc_drop` is the first minus the second.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lm_eval_uspace.analysis.cell import ScoredCell, describe_lacking_answers
from lm_eval_uspace.analysis.numbers.estimates import AUROC_ALL, RANDOM_AUPRC, Estimate
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.score_names import DISAGREEMENT, fitted_names, score_names
from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content.decisions import NEEDS_LABELS
from lm_eval_uspace.report.content.document import ReportTable, TableEntry, interval_entry
from lm_eval_uspace.report.content.shown import filter_by_show, omitted_row_sentences, shown_scores
from lm_eval_uspace.report.glossary import join_titles, score_title
from lm_eval_uspace.store.stored_scores import StoredScore
from lm_eval_uspace.utils.formatting import part_of_total

# Each score's (AUROC, length-controlled AUROC) in percent, averaged over the paper's three models,
# four tasks and three seeds. The source is the paper's project page, at commit e0590eb. The paper
# does not say which variant of the baseline TokUR it reports, so all three get the same numbers.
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
_AUPRC_CAPTION = (
    "A lower AURC is better. Compare the controlled AUPRC with what a random score gets in the "
    "same bins. The smaller the bins, the higher a random score's AUPRC."
)


class _Column(NamedTuple):
    heading: str
    entries: Sequence[TableEntry]
    """An entry for each score."""


class _ColumnBuilder:
    """Builds the columns of one scope's tables, each with an entry for every score in `names`.

    The methods for optional columns return a list, which is empty if the column does not apply.
    """

    def __init__(self, scope: Scope, names: list[str]) -> None:
        self.scope = scope
        self.names = names

    def titles(self) -> _Column:
        """Return the first column: each score's title, with a remark if it is a special case."""
        remarks = {}  # A later remark on a score replaces an earlier one.
        # `duplicate_of` maps a score to an earlier one that it equals on every scored answer.
        for name, earlier_name in self.scope.duplicate_of.items():
            remarks[name] = f"(equals {score_title(earlier_name)})"
        for name in fitted_names(self.scope.cells):
            remarks[name] = NEEDS_LABELS
        # Our score `disagreement` compares several answers to the same question. A user's unrelated
        # column can have the same name, but is then not among the `costly_scores`.
        if any(DISAGREEMENT in cell.info.costly_scores for cell in self.scope.cells):
            remarks[DISAGREEMENT] = "(needs further samples)"
        for name in self.scope.constant_scores:
            remarks[name] = "(constant)"
        entries = [TableEntry(score_title(name), remarks.get(name, "")) for name in self.names]
        return _Column("Score", entries)

    def metric(self, heading: str, metric: str) -> _Column:
        """Return the column of one metric, with intervals."""
        signed = metric.endswith("drop")  # A drop is a difference, so it is shown with its sign.
        entries = [interval_entry(estimate, signed=signed) for estimate in self._estimates(metric)]
        return _Column(heading, entries)

    def raw_and_controlled(self, metric: str) -> list[_Column]:
        """Return a metric's raw and controlled columns.

        AUPRC gets a third column, with the controlled AUPRC that a random score would reach.
        """
        columns = [self.metric(metric.upper(), metric), self.metric("Controlled", f"{metric}_lc")]
        if metric == "auprc":
            columns.append(self.metric("Random, same bins", RANDOM_AUPRC))
        return columns

    def with_drop(self, metric: str) -> list[_Column]:
        """Return a metric's raw and controlled columns, and a column with their difference.

        Length control uses only the bins that have at least 20 answers, including a right and a
        wrong one. If that leaves out some answers, a further column says how many were used.
        """
        columns = self.raw_and_controlled(metric)
        # `in_bins` is the number of answers in the usable bins, or None if they were not counted.
        # A score with a count of 0 has no controlled value at all, so it does not need the column.
        counts = [estimate.in_bins or 0 for estimate in self._estimates(f"{metric}_lc")]
        if any(0 < count < self.scope.n_scored for count in counts):
            entries = [TableEntry(f"{count:,}") for count in counts]
            columns.append(_Column("Items in its bins", entries))
        columns.append(self.metric("Drop", f"{metric}_drop"))
        return columns

    def coverage(self) -> list[_Column]:
        """Return a column of how many answers have each score, if any answer lacks a score."""
        # An estimate is computed from `estimate.n` answers in `estimate.n_cells` cells.
        estimates = self._estimates("auroc")
        n_scored = self.scope.n_scored
        if all(estimate.n == n_scored for estimate in estimates):
            return []
        n_cells = len(self.scope.cells)
        entries = []
        for estimate in estimates:
            omits_cells = estimate.n_cells < n_cells
            detail = f"({estimate.n_cells} of {n_cells} averaged)" if omits_cells else ""
            entries.append(TableEntry(part_of_total(estimate.n, n_scored), detail))
        return [_Column("Items", entries)]

    def cost(self) -> list[_Column]:
        """Return a column of costs, if the table has any score that `uspace score` added."""
        costs: dict[str, set[str]] = defaultdict(set)
        for _cell, run_facts in self.scope.run_folder_cells:
            for method in run_facts.added:  # The methods that `uspace score` added to the run.
                for name in method.scores:
                    costs[name].add(cost_text(method.stored))
        if not any(name in costs for name in self.names):
            return []
        # A score has several costs if the cells were scored with different settings. The entry is
        # blank for a score that was not added.
        entries = [TableEntry(" or ".join(sorted(costs[name]))) for name in self.names]
        return [_Column("Extra passes / samples / labels", entries)]

    def paper_means(self) -> list[_Column]:
        """Return a column of `PAPER_MEANS`, if every cell is graded as in the paper."""
        if not all(_has_paper_rule(cell) for cell in self.scope.cells):
            return []
        entries = []
        for name in self.names:
            means = PAPER_MEANS.get(name, ())  # The entry is blank for a score not in the paper.
            entries.append(TableEntry(" / ".join(map(str, means))))
        return [_Column("Paper (reference only)", entries)]

    def _estimates(self, metric: str) -> list[Estimate]:
        return [self.scope.estimate(name, metric) for name in self.names]


def narrow_auroc_table(scope: Scope, names: list[str]) -> ReportTable:
    """Return the AUROC of the named scores, in a table that is narrow enough for the terminal."""
    build = _ColumnBuilder(scope, names)
    columns = [
        build.titles(),
        *build.raw_and_controlled("auroc"),
        build.metric("Balanced (ours)", BALANCED_AUROC),
        *build.coverage(),
    ]
    return _from_columns("", columns, caption="")


def score_tables(scope: Scope) -> list[ReportTable]:
    """Return a scope's AUROC table, and a table of the other metrics that starts collapsed."""
    build = _ColumnBuilder(scope, shown_scores(scope))
    titles = build.titles()
    auroc_columns = [
        titles,
        *build.with_drop("auroc"),
        build.metric("Balanced (ours)", BALANCED_AUROC),
    ]
    # `AUROC_ALL` covers the scored and the failed answers. If every answer is scored, it would only
    # repeat the raw AUROC.
    is_every_answer_scored = all(cell.scored.all() for cell in scope.cells)
    if not is_every_answer_scored:
        auroc_columns.append(build.metric(all_answers_title(scope.cells), AUROC_ALL))
    auroc_columns += build.coverage() + build.cost() + build.paper_means()
    other_columns = [
        titles,
        *build.with_drop("auprc"),
        *build.with_drop("aurc"),
        build.metric("PRR (ours)", "prr"),
        *build.coverage(),
    ]
    auroc_table = _from_columns(f"AUROC: {scope.name}", auroc_columns, _caption(scope))
    other_caption = " ".join([_AUPRC_CAPTION, *omitted_row_sentences(scope)])
    other_table = _from_columns(f"AUPRC and AURC: {scope.name}", other_columns, other_caption)
    return [auroc_table, replace(other_table, folded=True)]


def printable_score_tables(scope: Scope) -> list[ReportTable]:
    """Return a scope's metrics in three tables that are narrow enough to print."""
    build = _ColumnBuilder(scope, shown_scores(scope))
    titles = build.titles()
    caption = (
        "In percent, with 95% bootstrap intervals. A controlled metric is computed within ten bins "
        "of length. " + _caption(scope)
    )
    groups = {
        "AUROC": [*build.raw_and_controlled("auroc"), build.metric("Balanced", BALANCED_AUROC)],
        "AUPRC and PRR": [*build.raw_and_controlled("auprc"), build.metric("PRR", "prr")],
        "AURC, where lower is better": build.raw_and_controlled("aurc"),
    }
    tables = []
    for name, metric_columns in groups.items():
        columns = [titles, *metric_columns, *build.coverage()]
        tables.append(_from_columns(f"{name}: {scope.name}", columns, caption))
    return tables


def all_answers_title(cells: list[ScoredCell]) -> str:
    """Return the heading of a metric that includes the failed answers.

    A failed answer, such as a truncated one, counts as wrong unless a built-in task graded it.
    """
    task_graded_failed_answers = any(cell.task_graded_failures.any() for cell in cells)
    return "All answers" if task_graded_failed_answers else "Unscored as wrong"


def cost_text(stored: StoredScore) -> str:
    """Format an added score's cost per item, as "passes / samples / whether it needs labels"."""
    passes, samples = stored.cost.get("passes", 0), stored.cost.get("samples", 0)
    needs_labels = "yes" if stored.cost.get("labels") else "no"
    return f"{passes} / {samples} / {needs_labels}"


def _from_columns(title: str, columns: list[_Column], caption: str) -> ReportTable:
    header = [column.heading for column in columns]
    rows = list(zip(*[column.entries for column in columns], strict=True))
    return ReportTable(title, header, rows, caption)


def _has_paper_rule(cell: ScoredCell) -> bool:
    """Return whether a cell's verdicts come from the paper's grading rule."""
    if cell.info.rule:
        # People's labels overrule the rule, so a cell that uses them is not graded as in the paper.
        return cell.info.rule == PAPER_RULE and not cell.info.uses_labels
    # A cell without a rule is from a score table. A user's table is a single file. A folder holds
    # the score files of the paper's authors, whose verdicts come from the paper's rule.
    return cell.info.source.is_dir()


def _caption(scope: Scope) -> str:
    """Return a table's caption: the number of answers, followed by any caveats."""
    sentences = [f"{scope.n_scored:,} scored answers."]
    if len(scope.cells) > 1:
        has_several_models = len({cell.model for cell in scope.cells}) > 1
        spread_over = "models" if has_several_models else "seeds"
        sentences.append(
            "Each model, task and seed is measured separately, and the table shows the mean of "
            f"these {len(scope.cells)} results. Any ± is the standard deviation over {spread_over}."
        )
    if scope.has_single_length_bin:
        sentences.append(
            "So many answers have the same length that there is only one bin, and length control "
            "changes nothing."
        )
    # `scope.scores` holds only the scores that every model and task in the scope has.
    omitted = [name for name in score_names(scope.cells) if name not in scope.scores]
    user_chose_rows = scope.show is not None
    if omitted and not user_chose_rows:
        sentences.append(f"Not every model and task has {join_titles(omitted)}.")
    if scope.lacks_many_answers:
        sentences.append(f"These results may be biased: {describe_lacking_answers(scope.cells)}.")
    fitted = filter_by_show(scope.show, fitted_names(scope.cells))
    if fitted:
        sentences.append(
            f"Fitted on labels, and not in the U-Space paper: {join_titles(fitted)}. Their "
            "intervals do not include how the fit would vary with other training answers."
        )
    if scope.why_set_apart:  # It is set only for a task that is excluded from the averages.
        sentences.append(f"Left out of the averages: {scope.why_set_apart}.")
    sentences += scope.remarks  # Caveats about the average, such as that tasks have unequal seeds.
    sentences += omitted_row_sentences(scope)
    return " ".join(sentences)
