"""The topics "Is the difference real?" and "Does the lens add anything?".

Both topics compare two scores on the same answers. In the second topic, "with and without the lens"
means U-Lens against the thinking entropy alone, which is U-Lens without its factor A-cone. That
topic also compares A-cone with versions of it that use random directions in place of the basis.

A comparison's `result` holds the difference on the scored answers, and `other_results` holds the
difference under each way of adding failed and undecided answers. `result.verdict` is the final
outcome, such as "better", and takes all these ways into account.

The *main* scopes are each model's mean over tasks, each task that is not part of such a mean, and
any means across models.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.random_bases import BASES, percentile
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import (
    UNDECIDED_RIGHT,
    UNDECIDED_WRONG,
    WITH_FAILURES,
    CountingWay,
)
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.report.content.controls import entropy_tables
from lm_eval_uspace.report.content.document import ReportTable, Section, TableEntry, interval_entry
from lm_eval_uspace.report.content.findings import (
    comparison_sentences,
    ulens_sentences,
)
from lm_eval_uspace.report.content.leads import outcome_clause
from lm_eval_uspace.report.content.tallies import count_out_of, outcome_sentences
from lm_eval_uspace.report.content.topic import Rows, Topic, as_paragraph, section_from_parts
from lm_eval_uspace.report.content.unscored import describe_way, verdict_text
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import (
    counted,
    format_interval,
    join_with_and,
    metric_title,
    part_of_total,
    percent,
    percent_with_symbol,
)
from lm_eval_uspace.utils.grouping import group_by

# The summary over several models covers at most this many pairs of scores, one paragraph for each.
_MOST_SUMMARISED = 5
# A table's first four columns are the pair, the metric, the verdict and the difference on the
# scored answers. Next comes the difference under each way of counting failed and undecided answers.
# The last column is the number of items.
_MAIN_COLUMNS = 4


def _comparisons_section(analysis: Analysis) -> Section:
    """Build the section of paired comparisons between scores."""
    comparisons = analysis.comparisons
    section = _section_by_scope(
        "Is the difference real?",
        list(_introduction(comparisons)),
        analysis,
        comparisons,
        table_title="Comparisons",
        sentences=lambda _scope, scope_comparisons: comparison_sentences(scope_comparisons),
    )
    tex_tables: list[ReportTable] = []  # The versions for the LaTeX file, tables.tex.
    for part in section.parts:
        tex_tables.extend(_narrow_for_print(table) for table in part.tables)
    # The terminal shows this section only if `--compare` names several pairs. The summary at the
    # top of the report already covers the first pair.
    return replace(section, tex_tables=tex_tables, in_terminal=len(analysis.options.compare) > 1)


def _introduction(comparisons: list[ScoreComparison]) -> Iterator[str]:
    """Yield a paragraph for each family, which is a set of pairs that are tested together."""
    # In some tasks the model generates no text, and only ranks the given options by likelihood.
    # Such tasks have other scores, and so can have a different family.
    by_family = group_by(comparisons, lambda comparison: tuple(comparison.family.pairs))
    for family_comparisons in by_family.values():
        family = family_comparisons[0].family
        scope = family_comparisons[0].scope
        # `family.about` is a sentence that says why these pairs were chosen.
        paragraph = (
            f"{family.about} Items are resampled within each task, in the same way for both scores "
            "and every seed. The intervals are widened for the "
            f"{counted(len(family.pairs), 'comparison')} in a table (Bonferroni). An interval that "
            "excludes 0 shows a difference. One that includes 0 leaves the question open."
        )
        if len(by_family) == 1:
            yield paragraph
        elif scope.cells[0].info.ranks_options:
            yield f"Tasks whose options are ranked: {paragraph}"
        else:
            yield f"Tasks with generated answers: {paragraph}"


def _lens_section(analysis: Analysis) -> Section:
    """Build the section on U-Lens against thinking entropy, and on A-cone with random bases."""
    section = _section_by_scope(
        "Does the lens add anything?",
        [analysis.lens_comparisons[0].family.about] if analysis.lens_comparisons else [],
        analysis,
        analysis.lens_comparisons,
        table_title="With and without the lens",
        sentences=lambda scope, _scope_comparisons: ulens_sentences(scope, analysis),
    )
    tables = entropy_tables(analysis) + _random_bases_tables(analysis.among_random)
    return replace(section, tables=tables)


def _section_by_scope(
    title: str,
    text: list[str],
    analysis: Analysis,
    comparisons: list[ScoreComparison],
    *,
    table_title: str,
    sentences: Callable[[Scope, list[ScoreComparison]], Iterable[str]],
) -> Section:
    """Build a section with a subsection for each scope that has the compared scores.

    Args:
        title: The section's title.
        text: The paragraphs that introduce it.
        analysis: The report's results.
        comparisons: The comparisons of all main scopes.
        table_title: The start of each table's title.
        sentences: A function that takes a scope and its comparisons, and returns the sentences
            that answer the section's question for that scope.
    """
    with_both_scores = [
        comparison
        for comparison in comparisons
        if all(name in comparison.scope.scores for name in comparison.pair.names)
    ]
    by_scope = group_by(with_both_scores, lambda comparison: comparison.scope)
    parts = []
    for scope, scope_comparisons in by_scope.items():
        conclusion = as_paragraph(
            [*sentences(scope, scope_comparisons), *_why_left_out(scope_comparisons)]
        )
        tables = _comparison_tables(f"{table_title}: {scope.name}", scope_comparisons)
        parts.append(Section(scope.name, answer=conclusion, tables=tables))

    # Phrases such as "2 of 6 models" skip the means across models, so that no model counts twice.
    tallied_scopes: list[Scope] = analysis.layout.by_model  # All the other main scopes.
    not_compared = [scope for scope in tallied_scopes if scope not in by_scope]
    if not_compared and parts:
        left_out = count_out_of(not_compared, tallied_scopes)
        text = [*text, f"Left out, since they lack these scores: {left_out}."]

    summary = None
    if len(parts) > 1:  # With a single subsection, its conclusion serves as the summary.
        to_summarise = [each for each in with_both_scores if each.scope in tallied_scopes]
        summary = list(_summary(to_summarise))
    # A conclusion that serves as the summary names its scope, unless the report has no other scope.
    must_name_scope = len(analysis.layout.main) > 1
    return section_from_parts(title, text, parts, summary, named=must_name_scope)


def _has_verdict(comparison: ScoreComparison) -> bool:
    return not comparison.result.reason  # `reason` explains why no verdict could be reached.


def _summary(comparisons: list[ScoreComparison]) -> Iterator[str]:
    """Count the verdicts on each of the first few pairs of scores, over all models."""
    with_verdict = [comparison for comparison in comparisons if _has_verdict(comparison)]
    by_pair = list(group_by(with_verdict, lambda comparison: comparison.pair).items())
    for pair, pair_comparisons in by_pair[:_MOST_SUMMARISED]:
        opening = f"On {metric_title(pair.metric)}, {score_title(pair.first)}"
        outcomes = {each.scope: f"{opening} {outcome_clause(each)}" for each in pair_comparisons}
        # This gives sentences such as "On AUROC, U-Lens beats Length in 2 of 6 models (a and b)."
        yield " ".join(outcome_sentences(outcomes))
    if len(by_pair) > _MOST_SUMMARISED:
        yield f"The tables have all {len(by_pair)} comparisons."
    if not with_verdict:
        yield "No comparison can be made on these answers. Each model's entry below says why."


def _why_left_out(comparisons: list[ScoreComparison]) -> Iterator[str]:
    """Explain why some comparisons have no verdict. The table has no row for them."""
    without_verdict = [comparison for comparison in comparisons if not _has_verdict(comparison)]
    for reason, affected in group_by(without_verdict, lambda each: each.result.reason).items():
        if len(affected) == len(comparisons):
            yield f"No comparison can be made: {reason}."
        else:
            pairs = join_with_and(dict.fromkeys(map(_pair_title, affected)))
            yield f"There is no verdict on {pairs}: {reason}."


def _pair_title(comparison: ScoreComparison) -> str:
    pair = comparison.pair
    return f"{score_title(pair.first)} against {score_title(pair.second)}"


def _comparison_tables(title: str, comparisons: list[ScoreComparison]) -> list[ReportTable]:
    """Return a list of one table, with a row for each verdict, or [] if there is no verdict."""
    with_verdict = [comparison for comparison in comparisons if _has_verdict(comparison)]
    if not with_verdict:
        return []
    # The comparisons in one table share their scope and their confidence level.
    scope = with_verdict[0].scope
    level = percent_with_symbol(with_verdict[0].result.level)
    ways = _ways_of(with_verdict)
    header = ["Comparison", "Metric", "Verdict", f"Difference ({level} interval)"]
    for way in ways:
        description = describe_way(way, scope)  # For example, "truncated answers as wrong".
        header.append("With " + description.replace(" answers", ""))
    header.append("Items")
    rows = [_table_row(comparison, ways) for comparison in with_verdict]
    return [ReportTable(title, header, rows, text_columns=3)]


def _narrow_for_print(table: ReportTable) -> ReportTable:
    """Drop the columns for the ways of counting failed and undecided answers, to fit a page."""
    header = [*table.header[:_MAIN_COLUMNS], table.header[-1]]
    if len(header) == len(table.header):
        return table
    rows = [[*row[:_MAIN_COLUMNS], row[-1]] for row in table.rows]
    caption = (
        "The difference is on the scored answers. A verdict holds however the failed and "
        "undecided answers are counted, unless it says that it depends on them."
    )
    return replace(table, header=header, rows=rows, caption=caption)


def _ways_of(comparisons: Sequence[ScoreComparison]) -> list[CountingWay]:
    """Return each way of counting failed and undecided answers that any comparison was run with."""
    return list(dict.fromkeys(way for each in comparisons for way in each.other_results))


def _table_row(comparison: ScoreComparison, ways: list[CountingWay]) -> list[TableEntry]:
    pair = comparison.pair
    result = comparison.result
    # A way that would add no answers is missing from `other_results`, and gives the same result.
    other_results = [comparison.other_results.get(way, result) for way in ways]
    n_items = result.n + result.missing  # `missing` counts the items that lack one of the scores.
    return [
        TableEntry(_pair_title(comparison)),
        TableEntry(metric_title(pair.metric)),
        TableEntry(verdict_text(comparison)),
        *(interval_entry(each, signed=True) for each in (result, *other_results)),
        TableEntry(part_of_total(result.n, n_items)),
    ]


def _result_rows(comparisons: Sequence[ScoreComparison]) -> Rows:
    """Yield a CSV header, and then a row for each comparison.

    The `*_undecided_*` columns are present only if some comparison has undecided answers.
    """
    # Despite their name, the `*_with_truncated` columns include all failed answers.
    way_by_suffix = {"with_truncated": WITH_FAILURES}
    if UNDECIDED_RIGHT in _ways_of(comparisons):  # `UNDECIDED_WRONG` always comes with it.
        way_by_suffix |= {"undecided_right": UNDECIDED_RIGHT, "undecided_wrong": UNDECIDED_WRONG}
    header = ["model", "task", "family", "first", "second", "metric"]
    header += ["difference", "low", "high", "level", "n", "verdict", "reason"]
    for suffix in way_by_suffix:
        header += [f"difference_{suffix}", f"low_{suffix}", f"high_{suffix}"]
    yield header
    for comparison in comparisons:
        scope = comparison.scope
        pair = comparison.pair
        result = comparison.result
        row: list[str | float | None] = [scope.model, scope.task, comparison.family.name]
        row += [pair.first, pair.second, pair.metric]
        row += [result.difference, result.low, result.high, result.level, result.n]
        row += [result.verdict, result.reason]
        for way in way_by_suffix.values():
            # A way that is missing here would add no answers, so it gives the same result.
            other = comparison.other_results.get(way, result)
            row += [other.difference, other.low, other.high]
        yield row


def _planned_rows(analysis: Analysis) -> Rows:
    """Yield the CSV rows of the comparisons whose pairs were chosen before seeing any result."""
    return _result_rows([*analysis.comparisons, *analysis.lens_comparisons])


def _best_score_rows(analysis: Analysis) -> Rows:
    """Yield the comparison of each scope's best score with length."""
    # A scope's ranking is None if the scope has no score to rank.
    return _result_rows(
        [ranking.against_length for ranking in analysis.rankings.values() if ranking]
    )


def _random_bases_tables(among_random: dict[Scope, dict[str, Floats]]) -> list[ReportTable]:
    """Return a list of one table that compares the real basis with random ones, or [] if empty.

    Args:
        among_random: `among_random[scope][metric]` is an array with one value for each random
            basis: the metric of A-cone when it is computed with that basis.
    """
    rows: list[list[TableEntry | str]] = []
    for scope, by_metric in among_random.items():
        for metric, random_values in by_metric.items():
            value = scope.estimate("a_cone", metric).value
            low, median, high = np.quantile(random_values, [0.025, 0.5, 0.975])
            random_entry = TableEntry(percent(median), format_interval(low, high))
            rank = percent(percentile(value, random_values))
            rows.append([scope.name, metric_title(metric), percent(value), random_entry, rank])
    if not rows:
        return []
    header = ["Answers of", "Metric", "A-cone", "Random bases: median (middle 95%)", "Percentile"]
    caption = (
        f"A-cone is computed again from the stored hidden states, with {BASES} random sets of four "
        "directions. A percentile near 50 means that four random directions do as well as the "
        "U-Space basis."
    )
    return [ReportTable("A-cone among random bases", header, rows, caption, text_columns=2)]


# `results` maps the name of each CSV file to the function that yields its rows.
COMPARISONS = Topic(
    _comparisons_section, results={"comparisons": _planned_rows, "best": _best_score_rows}
)
LENS = Topic(_lens_section)
