"""The first screen: does U-Lens beat length, which score is best, and can the run be trusted."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.numbers.agreement import is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import DEPENDS
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.numbers.headline import ScoreRanking
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import ScoredCell, fitted_names, how_to_complete, why_unfair
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content.document import Headline, KeyQuestion, ReportTable
from lm_eval_uspace.report.content.findings import accuracy_range, both_ways, findings
from lm_eval_uspace.report.content.leads import (
    MOST_MODELS,
    NO_WARNING,
    UNDECIDED,
    gap_text,
    leading_scores,
    short_verdict,
    side_by_side,
)
from lm_eval_uspace.report.content.score_tables import leading_grid
from lm_eval_uspace.report.content.truncation import MANY_TRUNCATED
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.utils.formatting import (
    counted,
    join_with_and,
    metric_name,
    percent,
    with_interval,
)

BEST, BEATS = "Which score is best?", "Does the best score beat length?"
TRUSTED = "Can this run be trusted?"
# With fewer right or wrong answers, an interval of AUROC is some 20 points wide.
_FEWEST_OF_EACH = 30
# As a share of the rarer verdict, which is what AUROC rests on.
_MANY_DISPUTES = 0.1


def overview(analysis: Analysis) -> ReportTable | None:
    scopes = [
        s for s in analysis.layout.by_model if not math.isnan(s.estimate("length", "auroc").value)
    ]
    if not scopes or len(scopes) > MOST_MODELS:
        return None
    names = leading_scores(scopes[0])
    hidden = len({name for scope in scopes for name in scope.scores}) - len(names)
    more = f" The report has {counted(hidden, 'more score')}." if hidden else ""
    if len(scopes) == 1:
        caption = f"In percent, with 95% intervals; 50 is chance.{more}"
        whose = scopes[0].name * (len(analysis.layout.by_model) > 1)
        return replace(leading_grid(scopes[0], names), title=whose, caption=caption)
    caption = f"AUROC in percent, raw / length-controlled; 50 is chance.{more}"
    return replace(side_by_side(scopes, names), caption=caption)


def headline(scope: Scope, analysis: Analysis) -> Headline:
    best, lead = analysis.best[scope], analysis.lead(scope)
    replies = _replies(scope.n_scored, best) if best else _without_scores(scope)
    if best and best.against_length is analysis.against_length.get(scope):
        del replies[1]  # Its line at the top has said so.
    said = "", UNDECIDED, replies[0].sentences[0].removesuffix(".")
    if lead:
        said = title(lead.pair.first), short_verdict(lead), gap_text(lead)
    return Headline(
        scope.name, *said, [*replies, _trust(scope, analysis)], *findings(scope, analysis)
    )


def _without_scores(scope: Scope) -> list[KeyQuestion]:
    if scope.lacks_many:
        why = f"{why_unfair(scope.cells)}."
    elif not scope.rivals:
        but = (
            f", but for the constant {join_with_and(map(title, scope.constant))}"
            if scope.constant
            else ""
        )
        why = f"Length is the only score here{but}."
    else:
        why = f"AUROC is undefined: {scope.apart or 'no score covers these answers'}."
    return [KeyQuestion(BEST, UNDECIDED, [why]), KeyQuestion(BEATS, UNDECIDED, [])]


def _replies(n_scored: int, best: ScoreRanking) -> list[KeyQuestion]:
    scope = best.against_length.scope
    name, *others = best.ranked
    own = scope.estimate(name, best.metric)
    first = [f"Its {metric_name(best.metric)} is {with_interval(own)}, where 50 is chance."]
    if not own.low > 0.5:
        first.append("That may be no better than chance.")
    if close := [n for n in others if scope.estimate(n, best.metric).value >= own.low]:
        more = f" and {counted(len(close) - 1, 'other')} are" if close[1:] else " is"
        first.append(f"{title(close[0])}{more} within that interval.")
    if best.with_truncated:
        first.append(f"With truncated answers as wrong, {title(best.with_truncated)} comes first.")
    if scope.n_scored < n_scored:
        first.append(f"All are compared on the {scope.n_scored:,} answers that have each score.")
    if best.sparse:
        first.append(
            f"Too many answers lack {join_with_and(map(title, best.sparse))} to rank it here."
        )
    fitted = {n: scope.estimate(n, best.metric) for n in fitted_names(scope.cells)}
    if higher := [
        n for n, one in fitted.items() if one.value > own.value and one.cells == len(scope.cells)
    ]:
        most = max(higher, key=lambda n: fitted[n].value)
        first.append(f"With labels to fit on, {title(most)} has {percent(fitted[most].value)}.")
    result = best.against_length.result
    raw, length = (scope.estimate(n, "auroc").value for n in (name, "length"))
    second = [f"Its AUROC is {percent(raw)}, and Length alone has {percent(length)}."]
    if result.verdict == DEPENDS:
        second.append(both_ways(best.against_length))
    elif result.reason is None:
        second.append(f"The gap is {gap_text(best.against_length)}.")
    balanced = scope.estimate(name, "auroc_bal")
    if not math.isnan(balanced.value):
        second.append(f"With length taken out, its balanced AUROC is {with_interval(balanced)}.")
    short = short_verdict(best.against_length)
    return [KeyQuestion(BEST, title(name), first), KeyQuestion(BEATS, short, second)]


def _trust(scope: Scope, analysis: Analysis) -> KeyQuestion:
    accuracy, cells = scope.estimate(ANSWERS, "acc").value, scope.cells
    basis = f"{scope.n_scored:,} of {sum(cell.n_asked for cell in cells):,} answers were scored"
    if math.isnan(accuracy):
        basis += "."
    elif len(cells) > 1:
        basis += f", and the mean accuracy over tasks and seeds is {percent(accuracy)}%."
    else:
        basis += f", and {percent(accuracy)}% of those are right."
    if scope.lacks_many:
        return KeyQuestion(
            TRUSTED, "Not yet", [accuracy_range(scope), how_to_complete(scope.cells)]
        )
    grave, slight = [*_grave(scope)], [*_slight(scope)]
    models = {cell.model for cell in cells}
    if empty := [cell.name for cell in analysis.cells if cell.model in models and not cell.ids]:
        slight.insert(0, f"No figure has {'; '.join(empty)}, for want of any answer.")
    if grave or slight:
        return KeyQuestion(TRUSTED, "Not yet" if grave else "With care", [*grave, *slight, basis])
    if not all(cell.facts for cell in cells):
        unseen = "A table does not show how its verdicts were made, or what it leaves out."
        return KeyQuestion(TRUSTED, NO_WARNING, [basis, unseen])
    return KeyQuestion(TRUSTED, NO_WARNING, [basis])


def _grave(scope: Scope) -> Iterator[str]:
    facts = [cell.facts for cell in scope.cells if cell.facts]
    if any(one.leaks.with_tokens for one in facts):
        yield "Text on both sides of an unknown special token was graded."
    if any(one.leaks.thinking for one in facts):
        yield "Thinking was graded as if it were the answer."
    if _rarer(least := min(scope.cells, key=_rarer)) < _FEWEST_OF_EACH:
        whose = least.name if len(scope.cells) > 1 else "It"
        yield f"{whose} has under {_FEWEST_OF_EACH} right or wrong answers, which is too few."


def _slight(scope: Scope) -> Iterator[str]:
    cells = scope.cells
    if any(cell.pending or cell.damaged for cell in cells):
        yield "It is unfinished or has damaged files, so the figures rest on a fair part of it."
    if any(cell.of_other_shards for cell in cells):
        yield "It is only a part: some of its shards are not here."
    left_out = max(1 - cell.n_scored / len(cell.ids) for cell in cells)
    if left_out >= MANY_TRUNCATED:
        most = "Up to " * (len(cells) > 1)
        yield f"{most}{percent(left_out)}% of the answers are unfinished or ungraded, and left out."
    is_short = scope.uncontrolled or not all(c.usable_share >= LOW_USABLE_SHARE for c in cells)
    if is_short and not scope.is_equally_long:
        yield "There are too few answers, or too many of one length, for a full length control."
    # Where another rule is in use, the paper's known misreadings are no doubt about it.
    disputed = sum(
        is_disputed(answer, but=None if cell.facts.rule == PAPER_RULE else PAPER_RULE)
        for cell in cells
        if cell.facts
        for answer in cell.answers
    )
    if disputed and disputed >= _MANY_DISPUTES * sum(map(_rarer, cells)):
        yield f"The grading rules disagree on {counted(disputed, 'answer')}."
    if any(cell.facts and cell.facts.retokenised for cell in cells):
        yield "Some answers came as text and were tokenised again."


def _rarer(cell: ScoredCell) -> int:
    errors = int(cell.wrong[cell.scored].sum())
    return min(errors, cell.n_scored - errors)
