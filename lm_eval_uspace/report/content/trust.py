"""Answer "Can this run be trusted?" at the top of the report, and list every warning sign.

A scope's *lead* is the comparison that answers the main question, usually U-Lens against length. A
*dispute* is an answer on which the grading rules differ. The report prints the warnings under the
heading "Can this run be trusted?", so "It" in a warning means the run.
"""

import math
from collections.abc import Iterator

from lm_eval_uspace.analysis.cell import ScoredCell, describe_how_to_complete
from lm_eval_uspace.analysis.numbers.agreement import is_disputed
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE
from lm_eval_uspace.grading.rules import PAPER_RULE
from lm_eval_uspace.report.content.document import KeyQuestion
from lm_eval_uspace.report.content.findings import (
    labelled_sample_sentences,
    undecided_sentences,
    why_no_finding,
)
from lm_eval_uspace.report.content.grading import repeat_under_other_rules
from lm_eval_uspace.report.content.leads import (
    NO_WARNING,
    leading_comparison,
    short_verdict,
)
from lm_eval_uspace.report.content.truncation import MANY_TRUNCATED
from lm_eval_uspace.report.content.unscored import verdict_text
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.store.labels import LABELS
from lm_eval_uspace.utils.formatting import (
    counted,
    percent,
)

TRUST_QUESTION = "Can this run be trusted?"
# With fewer right answers or fewer wrong answers than this, the confidence interval of AUROC is
# about 0.2 wide or wider.
_FEWEST_OF_EACH = 30
# Warn if the grading rules disagree on more than this share of a cell's answers.
_DISPUTED_SHARE_OF_CELL = 0.1
# Also warn if the disputes reach this share of the right or the wrong answers, whichever are fewer.
# With 950 right answers and 50 wrong ones, 5 disputes cause a warning.
_DISPUTED_SHARE_OF_SMALLER_GROUP = 0.1
# The share of unscored answers that causes a warning. It is the same as for truncated answers.
_MANY_UNSCORED = MANY_TRUNCATED


def trust_question(scope: Scope, analysis: Analysis) -> KeyQuestion:
    """Say whether the run can be trusted, with the most serious warning first."""
    if scope.lacks_many_answers:  # Too many answers are lacking for any finding to be stated.
        sentences = [why_no_finding(scope), describe_how_to_complete(scope.cells)]
        return KeyQuestion(TRUST_QUESTION, "Not yet", sentences)
    serious = list(_serious_warnings(scope))
    minor = list(_minor_warnings(scope, analysis))
    sentences = [*serious, *minor, _accuracy_sentence(scope)]
    if serious:
        return KeyQuestion(TRUST_QUESTION, "Not yet", sentences)
    if minor:
        return KeyQuestion(TRUST_QUESTION, "With care", sentences)
    # A cell is read either from a run folder or from a score table.
    includes_score_table = len(scope.run_folder_cells) < len(scope.cells)
    if includes_score_table:
        sentences.append(
            "A table does not show how its answers were graded, or which were left out."
        )
    return KeyQuestion(TRUST_QUESTION, NO_WARNING, sentences)


def _accuracy_sentence(scope: Scope) -> str:
    accuracy = scope.estimate(ANSWERS, "acc").value
    total = sum(cell.n_asked for cell in scope.cells)
    opening = f"{scope.n_scored:,} of {total:,} answers were scored"
    if math.isnan(accuracy):
        return f"{opening}."
    if len(scope.cells) > 1:
        return f"{opening}, and the mean accuracy over tasks and seeds is {percent(accuracy)}%."
    return f"{opening}, and {percent(accuracy)}% of those are right."


def _serious_warnings(scope: Scope) -> Iterator[str]:
    """Yield the reasons not to use the scope's numbers yet."""
    # A leak is thinking, or a special token, that has ended up in the text that was graded.
    leaks = [run_facts.leaks for _, run_facts in scope.run_folder_cells]
    if any(leak.answers_with_tokens for leak in leaks):
        yield "Some graded answers contain an unknown special token, so they may include thinking."
    if any(leak.thinking for leak in leaks):
        yield "Thinking was graded as if it were the answer."
    if scope.has_small_tasks:
        # The scope is a mean over tasks, some of which are too small for length control. Such
        # tasks are expected to have few answers, so only the total over all cells is checked.
        n_smaller_group = sum(_smaller_group_size(cell) for cell in scope.cells)
        subject = "It"
    else:
        weakest_cell = min(scope.cells, key=_smaller_group_size)
        n_smaller_group = _smaller_group_size(weakest_cell)
        subject = weakest_cell.name if len(scope.cells) > 1 else "It"
    if n_smaller_group < _FEWEST_OF_EACH:
        yield (
            f"{subject} has under {_FEWEST_OF_EACH} right answers or under {_FEWEST_OF_EACH} wrong "
            "ones, which is too few."
        )


def _minor_warnings(scope: Scope, analysis: Analysis) -> Iterator[str]:
    """Yield the reasons to use the scope's numbers with care."""
    cells = scope.cells
    models = {cell.model for cell in cells}
    # A cell without answers is in no scope, so it is looked up among all cells of the analysis.
    empty = [cell.name for cell in analysis.cells if cell.model in models and not cell.ids]
    if empty:
        yield f"The results leave out {'; '.join(empty)}, where there is no answer yet."
    # `pending` is the number of items left out because the run is unfinished. `damaged` lists the
    # trace files that cannot be read.
    if any(cell.info.pending or cell.info.damaged for cell in cells):
        yield (
            "It is unfinished or has damaged files, so the results are for a sample of its "
            "questions."
        )
    if any(cell.info.n_in_other_shards for cell in cells):
        yield "It is incomplete: some of its shards are missing."
    yield from labelled_sample_sentences(scope)
    lead = leading_comparison(scope, analysis)
    if lead and lead.depends_on:  # Counting some unscored answers would change the verdict.
        depends_on_which_answers = verdict_text(lead)  # Such as "depends on the truncated answers".
        yield f"Its finding {depends_on_which_answers}."
        yield from undecided_sentences(scope)
    unscored_share = max(_unscored_share(cell) for cell in cells)
    if unscored_share >= _MANY_UNSCORED:
        prefix = "Up to " if len(cells) > 1 else ""
        yield (
            f"{prefix}{percent(unscored_share)}% of the answers failed or are ungraded, "
            "and are left out."
        )
    if _has_weak_length_control(scope):
        yield "There are too few answers, or too many of one length, for a full length control."
    if lead and not lead.result.reason:  # Only the verdict "undefined" has a `reason`.
        yield from _rule_dependence_warnings(lead, analysis)
    yield from _dispute_warnings(cells)
    if any(run_facts.retokenised for _, run_facts in scope.run_folder_cells):
        yield "Some answers came without their tokens, so their scores are approximate."


def _unscored_share(cell: ScoredCell) -> float:
    """Return the share of unscored answers, ignoring any answers outside the labelled sample."""
    n_in_sample = (~cell.unsampled).sum()
    return 1 - cell.n_scored / n_in_sample


def _has_weak_length_control(scope: Scope) -> bool:
    """Return whether the length bins of any cell are too poor to control for length."""
    if scope.has_constant_length:
        return False  # In every cell, all scored answers are equally long, so no control is needed.
    # `usable_share` is the share of the scored answers that are in a usable length bin.
    bins_hold_enough = all(cell.usable_share >= LOW_USABLE_SHARE for cell in scope.cells)
    return scope.has_single_length_bin or not bins_hold_enough


def _rule_dependence_warnings(lead: ScoreComparison, analysis: Analysis) -> Iterator[str]:
    """Warn if another grading rule gives the leading comparison another verdict."""
    first = score_title(lead.pair.first)
    second = score_title(lead.pair.second)
    for rule, comparison in repeat_under_other_rules(lead, analysis).items():
        if comparison.result.verdict != lead.result.verdict:
            yield (
                f"Whether {first} beats {second} changes with the grading rule. Under {rule}: "
                f"{short_verdict(comparison).lower()}."
            )


def _dispute_warnings(cells: list[ScoredCell]) -> Iterator[str]:
    """Yield at most one warning if the grading rules disagree on many answers."""
    # A user's labels are compared too, as if they came from one more rule.
    has_labels = any(LABELS in answer.verdicts for cell in cells for answer in cell.answers)
    graders = "Your labels and the grading rules" if has_labels else "The grading rules"
    # First, look for a cell with a large share of disputes between any of the rules.
    for cell in cells:
        n_disputed = sum(is_disputed(answer) for answer in cell.answers)
        if n_disputed > _DISPUTED_SHARE_OF_CELL * len(cell.answers):
            place = f" in {cell.name}" if len(cells) > 1 else ""
            yield (
                f"{graders} disagree on {n_disputed:,} of "
                f"{counted(len(cell.answers), 'answer')}{place}."
            )
            return
    # A small share of disputes can still change the AUROC if few answers are wrong, or few are
    # right. So compare the disputes with the smaller of those two groups.
    n_disputed = sum(_count_disputes_without_paper_rule(cell) for cell in cells)
    n_smaller_group = sum(_smaller_group_size(cell) for cell in cells)
    if n_disputed and n_disputed >= _DISPUTED_SHARE_OF_SMALLER_GROUP * n_smaller_group:
        yield f"{graders} disagree on {counted(n_disputed, 'answer')}."


def _count_disputes_without_paper_rule(cell: ScoredCell) -> int:
    """Count a cell's disputes, ignoring the `paper` rule unless it is the rule in use.

    The `paper` rule is known to make mistakes, which alone would often be enough for a warning.
    """
    ignored_rule = None if cell.info.rule_in_use == PAPER_RULE else PAPER_RULE
    return sum(is_disputed(answer, but=ignored_rule) for answer in cell.answers)


def _smaller_group_size(cell: ScoredCell) -> int:
    """Return the number of right answers or of wrong answers, whichever is smaller."""
    n_wrong = int(cell.wrong[cell.scored].sum())
    return min(n_wrong, cell.n_scored - n_wrong)
