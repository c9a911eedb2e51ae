"""The report's two sections that need several answers to each question, from several seeds.

`WITHIN_QUESTION` measures each score's AUROC among the answers to one question.

`VOTES` asks whether a score can pick the right answer from a group of k = 1, 2, 4, ... answers. A
*method* picks one answer from a group. There are two *plain methods*: one takes the majority, and
the other (`SHORTEST`) takes the shortest answer. The fields of a `VoteResults` are:

- `accuracy[method, k]`: the method's accuracy on groups of k answers.
- `tokens[k]`: the mean total length of such a group.
- `gains[k]`: the majority's accuracy minus a single answer's, for k >= 2.
- `k`: the one group size at which the methods are compared, written `results.k` below.
- `best`: the most accurate method that uses a score. Length counts as a score here only if there is
  no other, and `best` can then be `SHORTEST`.
- `against[method]`: the accuracy of `best` minus that of a plain method, with a verdict.
- `like_for_like`: another `VoteResults`, computed on only the items that have at least `results.k`
  answers, so that the group sizes can be compared. It is None if all sizes use the same items.
"""

from collections.abc import Iterator, Mapping, Sequence

from lm_eval_uspace.analysis.counting import UNDECIDED_ADVICE
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.votes import MAJORITY, SHORTEST, VoteResults, votes
from lm_eval_uspace.analysis.numbers.within_questions import aurocs_within_questions
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    LINE_STYLES,
    draw_intervals,
    format_count_axis,
    small_figure,
)
from lm_eval_uspace.report.content.many_models import ranked_scores
from lm_eval_uspace.report.content.shown import filter_by_show
from lm_eval_uspace.report.content.tallies import (
    count_with_noun,
    median_and_range,
    outcome_sentences,
)
from lm_eval_uspace.report.content.topic import PerTaskCsv, Rows, per_task_topic, value_and_bounds
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.utils.formatting import format_with_interval, percent, printable, truncate_text

_VOTES_INTRODUCTION = (
    "An item's answers are cut into groups of k, in the order of their seeds. Each method picks "
    "one prediction from a group. Majority takes the most common prediction. Lowest takes the "
    "answer with the lowest score. Filtered keeps the half of the answers with the lower scores, "
    "and takes their majority. An answer without a prediction does not vote, and a group without "
    "any prediction counts as wrong. A tie gets the mean accuracy of the tied choices. This "
    "analysis is not in the U-Space paper."
)
_WITHIN_INTRODUCTION = (
    "Length control does not remove the effect of a question's difficulty: a score can look good "
    "just by being higher on hard questions. Here only answers to the same question are compared, "
    "on the questions that have both right and wrong ones. This analysis is not in the U-Space "
    "paper."
)
# A summary over several models has a sentence on length, and on this many other scores.
_MOST_SUMMARISED = 2
# The verb for each verdict of a comparison. The only other verdict is "depends on the undecided
# answers".
_VERBS = {
    "better": "beats",
    "worse": "loses to",
    "not distinguishable here": "cannot be told apart from",
    "undefined": "cannot be compared with",
}


def _method_name(method: str) -> str:
    """Return the title of a voting method: "lowest:ulens" becomes "Lowest U-Lens"."""
    if method == SHORTEST:
        return "Shortest answer"
    strategy, _, score = method.partition(":")  # `score` is "" for the method "majority".
    return f"{strategy.title()} {score_title(score)}".strip()


def _majority_sentences(scope: Scope, results: VoteResults) -> Iterator[str]:
    """Compare the majority with a single answer, on the items that have `results.k` answers."""
    majority = results.accuracy[MAJORITY, results.k]
    item_ids: set[str] = set()
    for cell in scope.cells:
        item_ids.update(cell.matched_ids)
    n_items_used = majority.n
    if n_items_used < len(item_ids):
        yield (
            f"This is on the {n_items_used:,} items that have {results.k} answers or more. "
            "Items that await a judge or a label, or lie outside a labelled sample, are left out."
        )
    gain = results.gains[results.k]
    # `results.accuracy[MAJORITY, 1]` would not do, since it can include items with fewer answers.
    single_accuracy = majority.value - gain.value
    yield (
        f"One answer is right on {percent(single_accuracy)}%, "
        f"and the majority of {results.k} on {percent(majority.value)}%. "
        f"On the same questions, that is a gain of "
        f"{format_with_interval(gain, signed=True)} points."
    )


def _vote_sentences(scope: Scope, results: VoteResults) -> Iterator[str]:
    """Say what the majority gains, and compare the best method with the two plain methods."""
    yield from _majority_sentences(scope, results)
    if any(cell.undecided.any() for cell in scope.cells):
        yield "Undecided answers count as wrong in these numbers."
    best = percent(results.accuracy[results.best, results.k].value)
    yield f"Of the ways to choose by a score, {_method_name(results.best)} is highest, at {best}%."
    for method, gap in results.against.items():
        rival = "the majority" if method == MAJORITY else "the shortest answer"
        outcome = _outcome("it", gap.verdict, rival)
        if gap.verdict in _VERBS:
            yield f"{outcome}: {format_with_interval(gap, signed=True)}."
        else:  # The verdict depends on the undecided answers, so say how to get them graded.
            yield f"{outcome}. {UNDECIDED_ADVICE}"


def _outcome(subject: str, verdict: str, rival: str) -> str:
    """Return a verdict as a sentence without its full stop, such as "It beats the majority"."""
    if verdict in _VERBS:
        return f"{subject.capitalize()} {_VERBS[verdict]} {rival}"
    # Here `verdict` is "depends on the undecided answers", which completes the sentence.
    return f"Whether {subject} beats {rival} {verdict}"


def _vote_summary(all_results: Mapping[Scope, VoteResults]) -> Iterator[str]:
    """Say for how many models the majority beats one answer, and a score beats the majority."""
    gains = {}
    against_majority = {}
    for scope, results in all_results.items():
        gains[scope] = results.gains[results.k]
        verdict = results.against[MAJORITY].verdict
        against_majority[scope] = _outcome("the best choice by a score", verdict, "the majority")
    median_gain = median_and_range([gain.value for gain in gains.values()], signed=True)
    yield (
        f"Over {count_with_noun(gains)}, a majority vote gains a median of {median_gain} points "
        "over a single answer."
    )
    outcomes = {
        scope: "The gain is clear" if gain.low > 0 else "There is no clear gain"
        for scope, gain in gains.items()
    }
    # `outcome_sentences` counts equal outcomes, as in "The gain is clear in 2 of 6 models".
    yield " ".join(outcome_sentences(outcomes))
    yield " ".join(outcome_sentences(against_majority))


def _vote_tables(scope: Scope, results: VoteResults) -> Iterator[ReportTable]:
    """Yield a table of accuracy, with a row for each method and a column for each k."""
    group_sizes = list(results.tokens)
    methods = dict.fromkeys(method for method, _ in results.accuracy)
    rows: list[Sequence[TableEntry | str]] = []
    for method in methods:
        accuracies = [interval_entry(results.accuracy[method, k]) for k in group_sizes]
        rows.append([_method_name(method), *accuracies])
    # The gains start at k = 2, so their row has a blank under k = 1.
    gains = [interval_entry(gain, signed=True) for gain in results.gains.values()]
    gains_row: list[TableEntry | str] = ["Majority's gain over one answer", "", *gains]
    rows.insert(1, gains_row)  # It goes below the majority, which is the first method.
    costs = [f"{results.tokens[k]:,.0f}" for k in group_sizes]
    rows.append([f"Cost of a group, in {_cost_unit(scope)}", *costs])
    rows.append(["Items"] + [f"{results.accuracy[MAJORITY, k].n:,}" for k in group_sizes])
    header = ["Method"] + [f"k = {k}" for k in group_sizes]
    caption = (
        "Accuracy in percent, with 95% intervals over the questions. Two accuracies can have "
        "overlapping intervals and still differ: the gain compares them question by question. The "
        "cost is the mean length of a group's k answers together."
    )
    yield ReportTable(f"Votes: {scope.name}", header, rows, caption)


def _cost_unit(scope: Scope) -> str:
    """Return the unit of the scope's lengths, or a generic phrase if a score table names none."""
    return scope.cells[0].info.unit or "units of the length column"


def _vote_plots(scope: Scope, results: VoteResults) -> Iterator[Plot]:
    """Yield a plot of accuracy against cost, for the two plain methods and the best one."""
    figure, axes = small_figure()
    methods = [SHORTEST, MAJORITY]
    if results.best not in methods:
        methods.append(results.best)
    on_same_items = results.like_for_like or results
    costs = list(on_same_items.tokens.values())
    lines = []
    for method, style in zip(methods, LINE_STYLES, strict=False):
        accuracies = [on_same_items.accuracy[method, k] for k in on_same_items.tokens]
        lines.append(draw_intervals(axes, costs, accuracies, style))
    costs_span_wide_range = min(costs) > 0 and max(costs) > 4 * min(costs)
    format_count_axis(axes, min(costs), max(costs), logarithmic=costs_span_wide_range)
    axes.set(xlabel=f"Cost, in {_cost_unit(scope)}", ylabel="Accuracy (%)")
    labels = [truncate_text(printable(_method_name(method)), 20) for method in methods]
    figure.legend(lines, labels, loc="upper center", ncols=2, columnspacing=0.8, borderaxespad=0)
    caption = (
        "Accuracy against what a group of answers costs, with 95% intervals. Every point is on "
        f"the same {on_same_items.accuracy[MAJORITY, 1].n:,} items."
    )
    yield Plot("votes", caption, figure)


def _vote_rows(results: VoteResults) -> Rows:
    for (method, k), accuracy in results.accuracy.items():
        yield [method, k, *value_and_bounds(accuracy), results.tokens[k]]


def _within_sentences(scope: Scope, aurocs: dict[str, Interval]) -> Iterator[str]:
    """Give the within-question AUROC for length, and for the best score on the same questions."""
    subject_by_score = {"length": score_title("length")}  # The words that begin each sentence.
    n_items = aurocs["length"].n  # A score with missing values can be measured on fewer items.
    # `rankable_scores` are the scores other than length that are neither fitted nor constant.
    comparable = [name for name in scope.rankable_scores if aurocs[name].n == n_items]
    if comparable:
        best = max(comparable, key=lambda name: aurocs[name].value)
        subject_by_score[best] = f"{score_title(best)}, the best score by this measure,"
    for name, subject in subject_by_score.items():
        yield (
            f"{subject} has an AUROC of {format_with_interval(aurocs[name])} within a "
            "question, and "
            f"{percent(scope.estimate(name, 'auroc').value)} across questions."
        )


def _within_summary(all_aurocs: Mapping[Scope, dict[str, Interval]]) -> Iterator[str]:
    """Give the median within-question AUROC for length and for the leading scores.

    `ranked_scores` decides which scores lead. It puts U-Lens first, and does not include length.
    """
    leading_scores = ranked_scores(list(all_aurocs))[:_MOST_SUMMARISED]
    for name in ["length", *leading_scores]:
        scopes = [scope for scope, aurocs in all_aurocs.items() if name in aurocs]
        within = median_and_range([all_aurocs[scope][name].value for scope in scopes])
        across = median_and_range([scope.estimate(name, "auroc").value for scope in scopes])
        yield (
            f"Over {count_with_noun(scopes)}, {score_title(name)} has a median AUROC of {within} "
            f"within a question, and of {across} across questions."
        )


def _within_tables(scope: Scope, aurocs: dict[str, Interval]) -> Iterator[ReportTable]:
    """Yield a table of each score's AUROC across questions and within a question."""
    rows: list[list[TableEntry | str]] = []
    for name in filter_by_show(scope.show, aurocs):  # All scores, unless `--show` selects some.
        within = aurocs[name]
        across = scope.estimate(name, "auroc")
        rows.append(
            [score_title(name), interval_entry(across), interval_entry(within), f"{within.n:,}"]
        )
    header = ["Score", "AUROC across questions", "Within a question", "Questions"]
    yield ReportTable(f"Within a question: {scope.name}", header, rows)


def _within_rows(aurocs: dict[str, Interval]) -> Rows:
    for name, auroc in aurocs.items():
        yield [name, *value_and_bounds(auroc), auroc.n]


VOTES = per_task_topic(
    question="Can a score pick the right answer among several?",
    text=[_VOTES_INTRODUCTION],
    measure=votes,
    sentences=_vote_sentences,
    summary=_vote_summary,
    tables=_vote_tables,
    results={"votes": PerTaskCsv("method,k,value,low,high,tokens", _vote_rows)},
    plots=_vote_plots,
    most_in_terminal=2,  # Also print the section in the terminal if at most 2 scopes have results.
)
WITHIN_QUESTION = per_task_topic(
    question="Does a score tell more than which questions are hard?",
    text=[_WITHIN_INTRODUCTION],
    measure=aurocs_within_questions,
    sentences=_within_sentences,
    summary=_within_summary,
    tables=_within_tables,
    results={"within": PerTaskCsv("score,value,low,high,n", _within_rows)},
)
