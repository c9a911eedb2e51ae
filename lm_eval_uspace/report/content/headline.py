"""The first screen: does U-Lens beat length, which score is best, and can the run be trusted."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.numbers.agreement import is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import DEPENDS
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS, Estimates
from lm_eval_uspace.analysis.numbers.headline import Best
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import HOW_TO_COMPLETE, ScoredCell, fitted_names, why_unfair
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE, usable_share
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content.budgets import MANY_TRUNCATED
from lm_eval_uspace.report.content.document import Grid, Headline, KeyQuestion, Lead
from lm_eval_uspace.report.content.findings import accuracy_range, both_ways
from lm_eval_uspace.report.content.leads import (
    MOST_MODELS,
    NO_WARNING,
    UNDECIDED,
    gap_text,
    leading_scores,
    short_verdict,
    side_by_side,
)
from lm_eval_uspace.report.content.score_grids import leading_grid
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.words import count, listed, metric_name, percent, with_interval

BEST, BEATS = "Which score is best?", "Does the best score beat length?"
TRUSTED = "Can this run be trusted?"
# With fewer right or wrong answers, an interval of AUROC is some 20 points wide.
_FEWEST_OF_EACH = 30
# As a share of the rarer verdict, which is what AUROC rests on.
_MANY_DISPUTES = 0.1


def leads(analysis: Analysis) -> tuple[str, list[Lead]]:
    """The question, and each model's answer. One that has no U-Lens answers for its best score."""
    found = []
    for scope, best in analysis.best.items():
        compared = analysis.against_length.get(scope) or (best and best.against_length)
        trust = _trust(scope, analysis.estimates).short
        if compared:
            score = title(compared.pair.first)
            found.append(
                Lead(scope.name, score, short_verdict(compared), gap_text(compared), trust)
            )
        else:
            why = _without_scores(scope)[0].sentences[0].removesuffix(".")
            found.append(Lead(scope.name, "", UNDECIDED, why, trust))
    whose = "U-Lens" if analysis.against_length else "the best score"
    return f"Does {whose} beat length?", found


def overview(analysis: Analysis) -> Grid | None:
    scopes = [s for s in analysis.layout.main if s is not analysis.layout.overall]
    estimates = analysis.estimates
    scopes = [s for s in scopes if not math.isnan(estimates.of(s.cells, "length", "auroc").value)]
    if not scopes or len(scopes) > MOST_MODELS:
        return None
    names = leading_scores(scopes[0], estimates)
    hidden = len({name for scope in scopes for name in scope.scores}) - len(names)
    more = f" The report has {count(hidden, 'more score')}." if hidden else ""
    if len(scopes) == 1:
        caption = f"In percent, with 95% intervals; 50 is chance.{more}"
        return replace(leading_grid(scopes[0], estimates, names), caption=caption)
    caption = f"AUROC in percent, raw / length-controlled; 50 is chance.{more}"
    return replace(side_by_side(scopes, names, estimates), caption=caption)


def headlines(analysis: Analysis) -> list[Headline]:
    found = []
    for scope, best in analysis.best.items():
        replies = _replies(scope.n_scored, best) if best else _without_scores(scope)
        if best and best.against_length is analysis.against_length.get(scope):
            del replies[1]  # Its line at the top has said so.
        found.append(Headline(scope.name, [*replies, _trust(scope, analysis.estimates)]))
    return found


def _without_scores(scope: Scope) -> list[KeyQuestion]:
    if scope.lacks_many:
        why = f"{why_unfair(scope.cells)}."
    elif not scope.rivals:
        but = (
            f", but for the constant {listed(map(title, scope.constant))}" if scope.constant else ""
        )
        why = f"Length is the only score here{but}."
    else:
        why = f"AUROC is undefined: {scope.apart or 'no score covers these answers'}."
    return [KeyQuestion(BEST, UNDECIDED, [why]), KeyQuestion(BEATS, UNDECIDED, [])]


def _replies(n_scored: int, best: Best) -> list[KeyQuestion]:
    scope, estimates = best.against_length.scope, best.estimates
    name, *others = best.ranked
    own = estimates.of(scope.cells, name, best.metric).interval
    first = [f"Its {metric_name(best.metric)} is {with_interval(own)}, where 50 is chance."]
    if not own.low > 0.5:
        first.append("That may be no better than chance.")
    if close := [n for n in others if estimates.of(scope.cells, n, best.metric).value >= own.low]:
        more = f" and {count(len(close) - 1, 'other')} are" if close[1:] else " is"
        first.append(f"{title(close[0])}{more} within that interval.")
    if best.with_truncated:
        first.append(f"With truncated answers as wrong, {title(best.with_truncated)} comes first.")
    if scope.n_scored < n_scored:
        first.append(f"All are compared on the {scope.n_scored:,} answers that have each score.")
    if best.sparse:
        first.append(f"Too many answers lack {listed(map(title, best.sparse))} to rank it here.")
    fitted = {n: estimates.of(scope.cells, n, best.metric) for n in fitted_names(scope.cells)}
    if higher := [
        n for n, one in fitted.items() if one.value > own.value and one.cells == len(scope.cells)
    ]:
        most = max(higher, key=lambda n: fitted[n].value)
        first.append(f"With labels to fit on, {title(most)} has {percent(fitted[most].value)}.")
    result = best.against_length.result
    raw, length = (estimates.of(scope.cells, n, "auroc").value for n in (name, "length"))
    second = [f"Its AUROC is {percent(raw)}, and Length alone has {percent(length)}."]
    if result.verdict == DEPENDS:
        second.append(both_ways(best.against_length))
    elif result.reason is None:
        second.append(f"The gap is {gap_text(best.against_length)}.")
    balanced = estimates.of(scope.cells, name, "auroc_bal").interval
    if not math.isnan(balanced.value):
        second.append(f"With length taken out, its balanced AUROC is {with_interval(balanced)}.")
    short = short_verdict(best.against_length)
    return [KeyQuestion(BEST, title(name), first), KeyQuestion(BEATS, short, second)]


def _trust(scope: Scope, estimates: Estimates) -> KeyQuestion:
    accuracy, cells = estimates.of(scope.cells, ANSWERS, "acc").value, scope.cells
    basis = f"{scope.n_scored:,} of {sum(cell.n_asked for cell in cells):,} answers were scored"
    basis += "." if math.isnan(accuracy) else f", and {percent(accuracy)}% of those are right."
    if scope.lacks_many:
        return KeyQuestion(TRUSTED, "Not yet", [accuracy_range(scope, estimates), HOW_TO_COMPLETE])
    grave, slight = [*_grave(scope)], [*_slight(scope)]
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
    if min(map(_rarer, scope.cells)) < _FEWEST_OF_EACH:
        yield f"It has under {_FEWEST_OF_EACH} right or wrong answers, which is too few."


def _slight(scope: Scope) -> Iterator[str]:
    cells = scope.cells
    if any(cell.facts and (cell.facts.pending or cell.facts.damaged) for cell in cells):
        yield "It is unfinished or has damaged files, so the figures rest on a fair part of it."
    if any(cell.facts and cell.facts.of_other_shards for cell in cells):
        yield "It is only a part: some of its shards are not here."
    left_out = max(1 - cell.n_scored / len(cell.ids) for cell in cells)
    if left_out >= MANY_TRUNCATED:
        most = "Up to " * (len(cells) > 1)
        yield f"{most}{percent(left_out)}% of the answers are unfinished or ungraded, and left out."
    shares = [usable_share(cell.wrong[cell.scored], cell.length[cell.scored]) for cell in cells]
    is_even = all(len(set(cell.length[cell.scored])) == 1 for cell in cells)
    if not is_even and (scope.uncontrolled or not all(one >= LOW_USABLE_SHARE for one in shares)):
        yield "There are too few answers, or too many of one length, for a full length control."
    # Where another rule is in use, the paper's known misreadings are no doubt about it.
    disputed = sum(
        is_disputed(answer, but=None if cell.facts.rule == PAPER_RULE else PAPER_RULE)
        for cell in cells
        if cell.facts
        for answer in cell.facts.answers
    )
    if disputed and disputed >= _MANY_DISPUTES * sum(map(_rarer, cells)):
        yield f"The grading rules disagree on {count(disputed, 'answer')}."
    if any(cell.facts and cell.facts.retokenised for cell in cells):
        yield "Some answers came as text and were tokenised again."


def _rarer(cell: ScoredCell) -> int:
    errors = int(cell.wrong[cell.scored].sum())
    return min(errors, cell.n_scored - errors)
