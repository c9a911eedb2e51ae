"""The sections that several seeds allow: votes, and AUROC within a question."""

from collections.abc import Iterator

from lm_eval_uspace.analysis.numbers.samples import (
    MAJORITY,
    SHORTEST,
    VoteResults,
    votes,
    within_questions,
)
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.intervals import Interval
from lm_eval_uspace.report.content.document import (
    Plot,
    ReportTable,
    TableEntry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    count_axis,
    draw_intervals,
    small_figure,
)
from lm_eval_uspace.report.content.topic import Rows, Topic, figures_of
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import percent, printable, shortened, with_interval

_OF_VOTES = (
    "An item's answers are cut into groups of k, in the order of their seeds. Each method picks "
    "one prediction from a group. Majority takes the commonest. Lowest takes the answer with the "
    "lowest score. Filtered takes the majority of the half with the lower scores. An answer "
    "without a prediction takes no part, a group with none is wrong, and a tie counts as the mean "
    "of the tied choices. This part is ours, and not the paper's."
)
_OF_WITHIN = (
    "Length control leaves a question's difficulty in: a score can look good just by being higher "
    "on hard questions. Here only answers to the same question are compared, on the questions that "
    "have both right and wrong ones. This part is ours, and not the paper's."
)
_VERBS = {"better": "beats", "worse": "loses to"}


def _method_name(method: str) -> str:
    way, _, score = method.partition(":")
    return "Shortest answer" if method == SHORTEST else f"{way.title()} {title(score)}".strip()


def _votes_answer(scope: Scope, found: VoteResults) -> Iterator[str]:
    one = (found.like_for_like or found).accuracy[MAJORITY, 1]
    majority, best = (percent(found.accuracy[m, found.k].value) for m in (MAJORITY, found.best))
    if one.n < len({id_ for cell in scope.cells for id_ in cell.ids}):
        yield f"This is on the {one.n:,} items that have {found.k} answers or more, all graded."
    alone = percent(one.value)
    yield f"One answer is right on {alone}%, and the majority of {found.k} on {majority}%."
    yield f"The best choice by a score, {_method_name(found.best)}, has {best}%."
    for other, gap in found.against.items():
        whom = "the majority" if other == MAJORITY else "the shortest answer"
        verb = _VERBS.get(gap.verdict, "cannot be told from")
        yield f"It {verb} {whom}: {with_interval(gap, signed=True)}."


def _votes_grids(scope: Scope, found: VoteResults) -> Iterator[ReportTable]:
    rows: list[list[TableEntry | str]] = [
        [_method_name(m), *(interval_entry(found.accuracy[m, k]) for k in found.tokens)]
        for m in dict.fromkeys(method for method, _ in found.accuracy)
    ]
    rows.append(["Cost of a group", *(f"{n:,.0f}" for n in found.tokens.values())])
    rows.append(["Items", *(f"{found.accuracy[MAJORITY, k].n:,}" for k in found.tokens)])
    header = ["Method", *(f"k = {k}" for k in found.tokens)]
    caption = "Accuracy in percent, with 95% intervals over the questions. The cost is its length."
    yield ReportTable(f"Votes: {scope.name}", header, rows, caption)


def _by_tokens(scope: Scope, found: VoteResults) -> Iterator[Plot]:
    figure, axes = small_figure()
    methods = list(dict.fromkeys([SHORTEST, MAJORITY, found.best]))
    found = found.like_for_like or found
    costs = [*found.tokens.values()]
    lines = [
        draw_intervals(axes, costs, [found.accuracy[method, k] for k in found.tokens], line)
        for line, method in enumerate(methods)
    ]
    count_axis(axes, min(costs), max(costs), logarithmic=max(costs) > 4 * min(costs) > 0)
    axes.set(xlabel=f"{scope.cells[0].unit or 'length'} spent".capitalize(), ylabel="Accuracy (%)")
    labels = [shortened(printable(_method_name(method)), 20) for method in methods]
    figure.legend(lines, labels, loc="upper center", ncols=2, columnspacing=0.8, borderaxespad=0)
    caption = (
        "Accuracy against what a group of answers costs, with 95% intervals. Every point is on "
        f"the same {found.accuracy[MAJORITY, 1].n:,} items."
    )
    yield Plot("votes", caption, figure)


def _votes_rows(found: VoteResults) -> Rows:
    return ([m, k, *figures_of(one), found.tokens[k]] for (m, k), one in found.accuracy.items())


def _within_answer(scope: Scope, within: dict[str, Interval]) -> Iterator[str]:
    full = [name for name in scope.rivals if within[name].n == within["length"].n]
    for name in ("length", *sorted(full, key=lambda name: -within[name].value)[:1]):
        yield (
            f"{title(name)}{', the highest there,' * (name != 'length')} has an AUROC of "
            f"{with_interval(within[name])} within a question, and "
            f"{percent(scope.estimate(name, 'auroc').value)} across questions."
        )


def _within_grids(scope: Scope, within: dict[str, Interval]) -> Iterator[ReportTable]:
    rows: list[list[TableEntry | str]] = [
        [title(n), interval_entry(scope.estimate(n, "auroc")), interval_entry(one), f"{one.n:,}"]
        for n, one in within.items()
    ]
    header = ["Score", "AUROC across questions", "Within a question", "Questions"]
    yield ReportTable(f"Within a question: {scope.name}", header, rows)


def _within_rows(within: dict[str, Interval]) -> Rows:
    return ([name, *figures_of(one), one.n] for name, one in within.items())


VOTES = Topic(
    "Can a score pick the right answer among several?",
    [_OF_VOTES],
    votes,
    _votes_answer,
    _votes_grids,
    {"votes.csv": ("method,k,value,low,high,tokens", _votes_rows)},
    _by_tokens,
    most_in_terminal=2,
)
WITHIN = Topic(
    "Does a score tell more than which questions are hard?",
    [_OF_WITHIN],
    within_questions,
    _within_answer,
    _within_grids,
    {"within.csv": ("score,value,low,high,n", _within_rows)},
)
