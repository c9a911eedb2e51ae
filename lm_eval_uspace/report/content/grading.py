"""Who gave the verdicts, and where the rules differ."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis.numbers.agreement import agreements, is_disputed, rules_of
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison, compare_scopes
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import Answer, ScoredCell
from lm_eval_uspace.grading.grader import FIRST_METRIC, HOW_TO_LABEL, NO_VERDICT
from lm_eval_uspace.grading.judge import FAILED
from lm_eval_uspace.grading.rules import JUDGE, RULES
from lm_eval_uspace.grading.string_rules import ECHO
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.report.content.document import ReportTable, TableEntry, answers_by_scope
from lm_eval_uspace.report.content.leads import gap_text, short_verdict
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.store.cell import TASK_VERDICTS
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.formatting import counted, join_with_and, percent, shortened
from lm_eval_uspace.utils.grouping import group_by

MANY_ECHOES = 0.05
"""As a share of the `paper` rule's accepts."""
MOST_DISPUTES = 50


def rule_definitions(cells: list[ScoredCell]) -> list[str]:
    meanings = {name: rule.meaning for name, rule in RULES.items()}
    meanings[LABELS] = "Your own verdicts. An answer without one keeps the rule's."
    return [
        f"{rule}: {meanings.get(rule, 'A metric of the task itself, with its filter.')}"
        for rule in rules_of(cells)
    ]


def labels_answer(analysis: Analysis) -> list[str]:
    """Whether U-Lens or the best score beats length under each other rule too."""
    sentences: dict[str, list[str]] = {}
    for scope in analysis.layout.by_model:
        used = analysis.lead(scope)
        if used and not used.result.reason and rules_of(scope.cells)[1:]:
            sentences[scope.name] = _under_other_rules(scope, used, analysis)
    found = answers_by_scope(sentences, named=len(analysis.layout.by_model) > 1)
    return found or ["There is no finding to hold against another rule."]


def _under_other_rules(scope: Scope, used: ScoreComparison, analysis: Analysis) -> list[str]:
    family = replace(used.family, pairs=[used.pair])
    family = replace(family, chosen_from=used.family.chosen_from or len(used.family.pairs))
    others, is_same = [], True
    for rule, layout in analysis.by_rule.items():
        for own in [own for own in layout.by_model if own.name == scope.name]:
            (one,) = compare_scopes(family, [own])
            accuracy = percent(own.estimate(ANSWERS, "acc").value)
            is_same &= one.result.verdict == used.result.verdict
            others.append(
                f"Under {rule}, the accuracy is {accuracy}% and the gap is {gap_text(one)}: "
                f"{short_verdict(one).lower()}."
            )
    if not others:
        return ["Yes. No other rule changes a verdict."]
    asked = f"Whether {title(used.pair.first)} beats Length"
    first = (
        f"Yes. {asked} is the same under each rule."
        if is_same
        else f"No. {asked} depends on the rule."
    )
    return [first, *others]


def grading_notes(analysis: Analysis) -> Iterator[str]:
    recorded = [cell for cell in analysis.cells if cell.facts]
    ours = [cell for cell in recorded if cell.facts and not cell.facts.cell.items.is_builtin]
    if grading := analysis.inputs.grading:
        yield f"Answers are graded by {grading}. {_string_rules(ours)}"
    yield from _problems(ours)
    for own in group_by(ours, lambda cell: (cell.model, cell.task)).values():
        yield from _echoes(own)
    yield from _judges(recorded)
    yield from _labels(recorded)
    by_task = [cell for cell in recorded if cell.facts and cell.facts.base_rule not in RULES]
    yield from _task_verdicts(by_task)
    for cell in [cell for cell in recorded if cell not in by_task]:
        waiting = [one for one in cell.answers if _used(cell, one).status == UNGRADED]
        if n := sum(not one.item.golds for one in waiting):
            yield f"{cell.name}: no gold and no verdict for {counted(n, 'answer')}. {HOW_TO_LABEL}"
        if n := sum(bool(one.item.golds) for one in waiting):
            yield (
                f"{cell.name}: the judge has given no verdict on {counted(n, 'answer')}, which the "
                "figures leave out. Run `uspace grade FOLDER --rule judge`."
            )


def _used(cell: ScoredCell, answer: Answer) -> Verdict:
    assert cell.facts
    return answer.verdicts[cell.facts.rule]


def _string_rules(cells: list[ScoredCell]) -> str:
    pairs = [
        one
        for c in cells
        for one in agreements(c)
        if (one.first, one.second) == ("paper", "careful")
    ]
    differing, unread = sum(one.differing for one in pairs), sum(one.read_by_one for one in pairs)
    total = counted(sum(len(cell.ids) for cell in cells), "item")
    kinds = f": {differing - unread:,} between right and wrong, {unread:,} on whether there is"
    ending = f"{kinds} an answer" if differing else ""
    return f"The paper and careful rules disagree on {differing:,} of {total}{ending}."


def _problems(cells: list[ScoredCell]) -> Iterator[str]:
    found = (_used(cell, answer).problem for cell in cells for answer in cell.answers)
    if problems := Counter(problem for problem in found if problem not in (None, FAILED)):
        each = ", ".join(f"{name} {n:,}" for name, n in sorted(problems.items()))
        yield (
            f"The grader could not finish on {counted(problems.total(), 'item')} ({each}). None of "
            "them counts as right."
        )


def _echoes(cells: list[ScoredCell]) -> Iterator[str]:
    accepted = [one for cell in cells for one in cell.answers if one.verdicts["paper"].correct]
    echoes = sum(one.verdicts["careful"].reason == ECHO for one in accepted)
    if echoes and echoes >= MANY_ECHOES * len(accepted):
        yield (
            f"{cells[0].model}, {cells[0].task}: {echoes:,} of the {len(accepted):,} answers that "
            f"the paper rule accepts ({percent(echoes / len(accepted))}%) are echoes: they only "
            "repeat an alias that stands in the question. The careful rule rejects them."
        )


def _judges(cells: list[ScoredCell]) -> Iterator[str]:
    verdicts = (one.verdicts.get(JUDGE) for cell in cells for one in cell.answers)
    if judges := Counter(one.by for one in verdicts if one and one.by):
        names = join_with_and(f"{name} ({counted(n, 'answer')})" for name, n in judges.items())
        mixed = " That mixes judges: let `uspace grade` finish with one." * (len(judges) > 1)
        yield f"The judge rule's verdicts are model-labelled, by {names}.{mixed}"
    unused = (c.facts.base_rule != JUDGE for c in cells if c.facts and JUDGE in rules_of([c]))
    if any(unused):
        yield "The main tables use the judge with --grading judge, or --grading judge+labels."


def _labels(cells: list[ScoredCell]) -> Iterator[str]:
    for cell in [cell for cell in cells if LABELS in rules_of([cell])]:
        assert cell.facts
        rule, answers = cell.facts.base_rule, cell.answers
        labelled = [one for one in answers if one.verdicts[LABELS] != one.verdicts[rule]]
        turned = sum(
            one.verdicts[rule].correct == (not one.verdicts[LABELS].correct) for one in labelled
        )
        unused = (
            ""
            if cell.facts.rule == LABELS
            else " The main tables leave them out, as --grading asks."
        )
        others = "" if rule == FIRST_METRIC else f" Any others keep the verdict of {rule}."
        yield (
            f"{cell.name}: {len(labelled):,} of {counted(len(answers), 'answer')} have a person's "
            f"label, and {turned:,} of those turn a verdict.{others}{unused}"
        )


def _task_verdicts(cells: list[ScoredCell]) -> Iterator[str]:
    recorded = [(cell, cell.facts) for cell in cells if cell.facts and cell.facts.rule != LABELS]
    for rule, own in group_by(recorded, lambda one: one[1].rule).items():
        if rule != FIRST_METRIC:
            tasks = shortened(join_with_and(dict.fromkeys(cell.task for cell, _ in own)))
            yield f"An answer to {tasks} counts as right by the task's own {rule}."
    for cell, facts in recorded:
        if facts.rule == FIRST_METRIC and facts.cell.records(TASK_VERDICTS):
            yield f"{cell.name} has no AUROC: {NO_VERDICT}"
        elif waiting := int((cell.status == UNGRADED).sum()):
            yield (
                f"{cell.name}: {counted(waiting, 'answer')} have no verdict, which the task gives "
                "only as lm_eval ends. Run the same command again, without --predict_only."
            )


def agreement_grids(cells: list[ScoredCell]) -> list[ReportTable]:
    rows = []
    for one in (one for cell in cells for one in agreements(cell)):
        names = (one.cell.model, one.cell.task, one.cell.seed, one.first, one.second)
        counts = (f"{n:,}" for n in (one.only_first, one.only_second, one.read_by_one))
        rows.append([*names, f"{one.n:,}", percent(1 - one.differing / one.n), *counts])
    header = ["Model", "Task", "Seed", "First rule", "Second rule", "Answers", "Agreement"]
    header += ["Right only by the first", "Right only by the second", "Only one finds an answer"]
    return [ReportTable("Agreement", header, rows, text_columns=5)] if rows else []


def dispute_grids(cells: list[ScoredCell]) -> list[ReportTable]:
    disputes = [(cell, one) for cell in cells for one in cell.answers if is_disputed(one)]
    rules, words = rules_of(cells), {True: "right", False: "wrong", None: "none"}
    rows = []
    for cell, answer in disputes[:: -(-len(disputes) // MOST_DISPUTES) or 1]:
        texts = (f"{cell.name}, {answer.item.id}", *answer.texts)
        verdicts = [answer.verdicts.get(rule, Verdict.none(UNGRADED)) for rule in rules]
        said = [TableEntry(words[one.correct], one.reason) for one in verdicts]
        rows.append([*map(TableEntry, map(shortened, texts)), *said])
    header = ["Item", "Question", "Gold", "Answer", *rules]
    caption = f"{len(rows):,} of {len(disputes):,}, evenly spread. disputes.csv has them all."
    heading = "Answers on which the rules differ"
    return [ReportTable(heading, header, rows, caption, len(header), folded=True)] if rows else []
