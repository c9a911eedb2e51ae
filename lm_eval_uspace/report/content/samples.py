"""The sections that several seeds allow: votes, and AUROC within a question."""

from collections.abc import Iterator

from matplotlib import rc_context

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.samples import MAJORITY, SHORTEST, Votes
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.report.content.document import (
    Entry,
    Grid,
    Picture,
    Section,
    answers_by_scope,
    estimate_entry,
    interval_entry,
)
from lm_eval_uspace.report.content.drawing import (
    STYLE,
    count_axis,
    draw_intervals,
    small_figure,
)
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.words import between, percent, printable, shortened, with_interval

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


def votes_section(analysis: Analysis, most_illustrated: int) -> Section:
    parts, several = [], len(analysis.votes) > 1
    for number, (scope, one) in enumerate(analysis.votes.items()):
        pictures = [_by_tokens(scope, one)] if number < most_illustrated else []
        parts.append(Section(scope.name, (), [_votes_grid(scope, one)], pictures, folded=several))
    answer = answers_by_scope({s.name: _votes_answer(one) for s, one in analysis.votes.items()})
    heading = "Can a score pick the right answer among several?"
    return Section(heading, [_OF_VOTES], parts=parts, answer=answer, in_terminal=len(parts) <= 2)


def _method_name(method: str) -> str:
    way, _, score = method.partition(":")
    return "Shortest answer" if method == SHORTEST else f"{way.title()} {title(score)}".strip()


def _votes_answer(votes: Votes) -> Iterator[str]:
    one, majority, best = (
        percent(votes.accuracy[key].value)
        for key in ((MAJORITY, 1), (MAJORITY, votes.k), (votes.best, votes.k))
    )
    yield f"One answer is right on {one}%, and the majority of {votes.k} on {majority}%."
    yield f"The best choice by a score, {_method_name(votes.best)}, has {best}%."
    for other, gap in votes.against.items():
        whom = "the majority" if other == MAJORITY else "the shortest answer"
        verb = _VERBS.get(gap.verdict, "cannot be told from")
        bounds = between(gap.low, gap.high, signed=True)
        yield f"It {verb} {whom}: {percent(gap.difference, signed=True)} {bounds}."


def _votes_grid(scope: Scope, votes: Votes) -> Grid:
    methods = dict.fromkeys(method for method, _ in votes.accuracy)
    rows = [
        [Entry(_method_name(m)), *(interval_entry(votes.accuracy[m, k]) for k in votes.tokens)]
        for m in methods
    ]
    rows.append([Entry("Cost of a group"), *(Entry(f"{n:,.0f}") for n in votes.tokens.values())])
    rows.append(
        [Entry("Items"), *(Entry(f"{votes.accuracy[MAJORITY, k].n:,}") for k in votes.tokens)]
    )
    caption = "Accuracy in percent, with 95% intervals over the questions. The cost is its length."
    return Grid(
        f"Votes: {scope.name}", ["Method", *(f"k = {k}" for k in votes.tokens)], rows, caption
    )


@rc_context(STYLE)
def _by_tokens(scope: Scope, votes: Votes) -> Picture:
    figure, axes = small_figure()
    methods, costs = list(dict.fromkeys([SHORTEST, MAJORITY, votes.best])), [*votes.tokens.values()]
    lines = [
        draw_intervals(axes, costs, [votes.accuracy[method, k] for k in votes.tokens], line)
        for line, method in enumerate(methods)
    ]
    count_axis(axes, min(costs), max(costs), logarithmic=max(costs) > 4 * min(costs) > 0)
    axes.set(xlabel=f"{scope.cells[0].unit or 'length'} spent".capitalize(), ylabel="Accuracy (%)")
    labels = [shortened(printable(_method_name(method)), 20) for method in methods]
    figure.legend(lines, labels, loc="upper center", ncols=2, columnspacing=0.8, borderaxespad=0)
    caption = "Accuracy against what a group of answers costs, with 95% intervals."
    return Picture("votes", caption, figure)


def within_section(analysis: Analysis) -> Section:
    grids, answers = [], {}
    for scope, within in analysis.within.items():
        across = {name: analysis.estimates.of(scope.cells, name, "auroc") for name in within}
        rows = [
            [Entry(title(n)), estimate_entry(across[n]), interval_entry(one), Entry(f"{one.n:,}")]
            for n, one in within.items()
        ]
        header = ["Score", "AUROC across questions", "Within a question", "Questions"]
        grids.append(
            Grid(f"Within a question: {scope.name}", header, rows, folded=len(analysis.within) > 1)
        )
        full = [name for name in scope.rivals if within[name].n == within["length"].n]
        best = sorted(full, key=lambda name: -within[name].value)[:1]
        answers[scope.name] = [
            f"{title(name)}{', the highest there,' * (name != 'length')} has an AUROC of "
            f"{with_interval(within[name])} within a question, and {percent(across[name].value)} "
            "across questions."
            for name in ("length", *best)
        ]
    heading = "Does a score tell more than which questions are hard?"
    return Section(heading, [_OF_WITHIN], grids, answer=answers_by_scope(answers))
