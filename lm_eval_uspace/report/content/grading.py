"""The report's sentences and tables on how answers were graded, and where the rules differ.

Each answer of a run has a verdict under several rules, in `answer.verdicts`. One of these rules is
the cell's own, `cell.info.rule`. If people have labelled answers, there is a further rule, named
`LABELS`: its verdict is the answer's label if there is one, and otherwise the verdict of the cell's
rule. The report's main tables use `cell.info.rule_in_use`, which is `LABELS` or the cell's rule.

A comparison of two scores has a verdict too, `result.verdict`, such as "better". The *leading*
comparison is the one that the report opens with, usually U-Lens against length.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from lm_eval_uspace.analysis import counting
from lm_eval_uspace.analysis.cell import ScoredCell, StoredAnswer
from lm_eval_uspace.analysis.columns import WHY_UNGRADED
from lm_eval_uspace.analysis.numbers.agreement import agreements, is_disputed, rules_of
from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.comparisons import ScoreComparison, compare_in_scopes
from lm_eval_uspace.analysis.numbers.estimates import ANSWERS
from lm_eval_uspace.analysis.table import RunFacts
from lm_eval_uspace.grading.grader import FIRST_METRIC_RULE, HOW_TO_LABEL, NO_BINARY_METRIC_MESSAGE
from lm_eval_uspace.grading.judge import JUDGE_FAILED
from lm_eval_uspace.grading.rules import JUDGE, RULES
from lm_eval_uspace.grading.short_answers import ECHO_REASON
from lm_eval_uspace.grading.verdict import UNGRADED, Verdict
from lm_eval_uspace.report.content.document import ReportTable, Section, TableEntry
from lm_eval_uspace.report.content.leads import gap_text, leading_comparison, short_verdict
from lm_eval_uspace.report.content.tallies import outcome_sentences
from lm_eval_uspace.report.content.topic import as_paragraph, section_from_parts
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.store.cell import TASK_VERDICTS_KIND
from lm_eval_uspace.store.verdicts import LABELS
from lm_eval_uspace.utils.formatting import counted, join_with_and, percent, truncate_text
from lm_eval_uspace.utils.grouping import group_by

# An *echo* is an answer that contains a gold only because it repeats words of the question. The
# report warns if at least this share of the answers that the `paper` rule accepts are echoes.
MANY_ECHOES = 0.05
# A dispute is an answer on which the rules differ. The report shows at most this many.
MOST_DISPUTES = 50
_SAME_UNDER_EACH_RULE = "The finding is the same under each rule"
_DEPENDS_ON_RULE = "The finding depends on the rule"
_VERDICT_WORDS = {True: "right", False: "wrong", None: "none"}


def rule_definitions(cells: list[ScoredCell]) -> list[str]:
    """Return a line that defines each grading rule of these cells."""
    meanings = {name: rule.meaning for name, rule in RULES.items()}
    meanings[LABELS] = "Your own labels. An answer without one is graded by the rule."
    task_metric = "A metric of the task itself, with its filter."
    return [f"{rule}: {meanings.get(rule, task_metric)}" for rule in rules_of(cells)]


def findings_under_other_rules(analysis: Analysis) -> Section:
    """Say whether the leading comparison has the same verdict under the other rules.

    Returns:
        A section without a title. Its opening paragraphs, in the field `answer`, give the result.
        If several models are checked, it opens with a summary and has a subsection for each model.
    """
    parts = []
    outcomes = {}
    for scope in analysis.layout.by_model:
        lead = leading_comparison(scope, analysis)
        # `result.reason` is set if the comparison has no verdict, and says why.
        if lead and not lead.result.reason and len(rules_of(scope.cells)) > 1:
            same_verdict, sentences = _check_under_other_rules(lead, analysis)
            parts.append(Section(scope.name, answer=as_paragraph(sentences)))
            outcomes[scope] = _SAME_UNDER_EACH_RULE if same_verdict else _DEPENDS_ON_RULE
    if not parts:
        return Section("", answer=["There is no finding to check under another rule."])
    summary = list(outcome_sentences(outcomes)) if len(parts) > 1 else None
    show_model_names = len(analysis.layout.by_model) > 1
    return section_from_parts(
        title="", text=[], parts=parts, summary=summary, named=show_model_names
    )


def repeat_under_other_rules(
    comparison: ScoreComparison, analysis: Analysis
) -> dict[str, ScoreComparison]:
    """Repeat a comparison of two scores under each rule that grades some answer differently."""
    # A *family* is a set of comparisons that share one Bonferroni correction. Only one comparison
    # is repeated, but it is still corrected for the size of its whole family. That size is
    # `n_corrected_for` if it is set (not 0), and otherwise the number of pairs of scores.
    n_comparisons = comparison.family.n_corrected_for or len(comparison.family.pairs)
    family = replace(comparison.family, pairs=[comparison.pair], n_corrected_for=n_comparisons)
    repeated = {}
    # Each `layout` holds the scopes with their answers regraded by `rule`. It omits a model if
    # `rule` changes the grade of none of the model's answers.
    for rule, layout in analysis.by_rule.items():
        for regraded_scope in layout.by_model:
            if regraded_scope.name == comparison.scope.name:
                (repeated[rule],) = compare_in_scopes(family, [regraded_scope])
    return repeated


def _check_under_other_rules(lead: ScoreComparison, analysis: Analysis) -> tuple[bool, list[str]]:
    """Return whether a comparison has the same verdict under each rule, and sentences on that.

    The sentences start with "Yes" if the verdict is the same, and with "No" otherwise.
    """
    sentences = []
    same_verdict = True
    for rule, comparison in repeat_under_other_rules(lead, analysis).items():
        if comparison.result.verdict != lead.result.verdict:
            same_verdict = False
        accuracy = percent(comparison.scope.estimate(ANSWERS, "acc").value)
        sentences.append(
            f"Under {rule}, the accuracy is {accuracy}% and the gap is {gap_text(comparison)}: "
            f"{short_verdict(comparison).lower()}."
        )
    if not sentences:
        return True, ["Yes. The other rules grade every answer in the same way."]
    subject = f"Whether {score_title(lead.pair.first)} beats {score_title(lead.pair.second)}"
    if same_verdict:
        return True, [f"Yes. {subject} is the same under each rule.", *sentences]
    return False, [f"No. {subject} depends on the rule.", *sentences]


def grading_notes(analysis: Analysis) -> Iterator[str]:
    """Yield the report's notes on who gave the verdicts, and on which verdicts are missing."""
    facts_of: dict[ScoredCell, RunFacts] = dict(analysis.table.run_folder_cells())
    run_cells = list(facts_of)
    our_task_cells = [cell for cell, facts in facts_of.items() if _is_our_task(facts)]
    # `RULES` holds the string rules and the judge. Any other rule is a built-in task's metric.
    graded_by_our_rule = [cell for cell in run_cells if cell.info.rule in RULES]
    graded_by_task_metric = {
        cell: facts for cell, facts in facts_of.items() if cell.info.rule not in RULES
    }

    # A phrase such as "the careful rule, as the runs recorded". Empty unless a run has our tasks.
    graded_by = analysis.inputs.grading
    if graded_by:
        yield f"Answers are graded by {graded_by}. {_string_rule_disagreement(our_task_cells)}"
    yield from _grader_problem_notes(our_task_cells)
    for task_cells in group_by(our_task_cells, lambda cell: (cell.model, cell.task)).values():
        yield from _echo_notes(task_cells)
    yield from _judge_notes(run_cells)
    yield from _label_notes(run_cells)
    yield from _task_verdict_notes(graded_by_task_metric)
    for cell in graded_by_our_rule:
        yield from _ungraded_notes(cell)


def _is_our_task(facts: RunFacts) -> bool:
    """Return whether the facts describe one of our tasks, as opposed to a built-in task."""
    stored_cell = facts.cell
    return not stored_cell.items.is_builtin


def _used_verdicts(cell: ScoredCell) -> list[Verdict]:
    """Return each answer's verdict under the rule that the main tables use."""
    return [answer.verdicts[cell.info.rule_in_use] for answer in cell.answers]


def _all_answers(cells: list[ScoredCell]) -> Iterator[StoredAnswer]:
    for cell in cells:
        yield from cell.answers


def _ungraded_notes(cell: ScoredCell) -> Iterator[str]:
    """Say how many answers wait for a label or for the judge, and how many are undecided."""
    reasons = Counter(cell.rows[WHY_UNGRADED])
    # Both reasons mean that an answer has neither a gold nor a label. `BIASED_LABELS` also means
    # that the cell's labelled answers are not a representative sample.
    n_without_gold = reasons[counting.NO_LABEL] + reasons[counting.BIASED_LABELS]
    n_unjudged = reasons[counting.NO_JUDGE_VERDICT]
    if n_undecided := reasons[counting.UNDECIDED]:
        yield (
            f"{cell.name}: the {cell.info.rule} rule cannot decide "
            f"{counted(n_undecided, 'answer')}. Each finding is checked with them counted as "
            f"right, and as wrong. {counting.UNDECIDED_ADVICE}"
        )
    if n_without_gold:
        answers = counted(n_without_gold, "answer")
        yield f"{cell.name}: no reference answer and no verdict for {answers}. {HOW_TO_LABEL}"
    if n_unjudged:
        yield (
            f"{cell.name}: the judge has given no verdict on {counted(n_unjudged, 'answer')}, "
            "which the results leave out. Run `uspace grade FOLDER --rule judge`."
        )


def _string_rule_disagreement(cells: list[ScoredCell]) -> str:
    """Say on how many items the `paper` and `careful` rules disagree."""
    n_differing = 0
    n_found_by_one_rule = 0  # Items on which only one of the two rules finds a prediction.
    for cell in cells:
        for agreement in agreements(cell):
            if agreement.first == "paper" and agreement.second == "careful":
                n_differing += agreement.differing
                n_found_by_one_rule += agreement.n_graded_by_one_rule
    total = counted(sum(len(cell.ids) for cell in cells), "item")
    sentence = f"The paper and careful rules disagree on {n_differing:,} of {total}"
    if not n_differing:
        return f"{sentence}."
    return (
        f"{sentence}: {n_differing - n_found_by_one_rule:,} between right and wrong, "
        f"{n_found_by_one_rule:,} on whether there is an answer."
    )


def _grader_problem_notes(cells: list[ScoredCell]) -> Iterator[str]:
    """Count the items on which grading broke off, for example because of a timeout.

    The judge's failures are not counted here, because `_ungraded_notes` reports those answers.
    """
    problems: Counter[str] = Counter()
    for cell in cells:
        for verdict in _used_verdicts(cell):
            if verdict.problem is not None and verdict.problem != JUDGE_FAILED:
                problems[verdict.problem] += 1
    if problems:
        details = ", ".join(f"{problem} {count:,}" for problem, count in sorted(problems.items()))
        yield (
            f"The grader could not finish on {counted(problems.total(), 'item')} ({details}). "
            "None of them counts as right."
        )


def _echo_notes(cells: list[ScoredCell]) -> Iterator[str]:
    """Warn if the `paper` rule accepts many echoes in these cells of one model and task."""
    accepted = [answer for answer in _all_answers(cells) if answer.verdicts["paper"].correct]
    echoes = sum(answer.verdicts["careful"].reason == ECHO_REASON for answer in accepted)
    if echoes and echoes >= MANY_ECHOES * len(accepted):
        yield (
            f"{cells[0].model}, {cells[0].task}: {echoes:,} of the {len(accepted):,} answers that "
            f"the paper rule accepts ({percent(echoes / len(accepted))}%) are echoes: they only "
            "repeat a reference answer that the question itself contains. The careful rule rejects "
            "them."
        )


def _judge_notes(cells: list[ScoredCell]) -> Iterator[str]:
    """Name the judge models, and say how to use their verdicts if the main tables do not."""
    judges: Counter[str] = Counter()
    for answer in _all_answers(cells):
        verdict = answer.verdicts.get(JUDGE)
        # `by` names the judge model that gave the verdict.
        if verdict and verdict.by:
            judges[verdict.by] += 1
    if judges:
        names = join_with_and(
            f"{name} ({counted(count, 'answer')})" for name, count in judges.items()
        )
        note = f"The judge rule's verdicts are model-labelled, by {names}."
        if len(judges) > 1:
            note += " That mixes judges. Run `uspace grade` to the end with a single judge."
        yield note
    judged_cells = [cell for cell in cells if JUDGE in rules_of([cell])]
    if any(cell.info.rule != JUDGE for cell in judged_cells):
        yield (
            "To use the judge's verdicts in the main tables, pass --grading judge or "
            "--grading judge+labels."
        )


def _label_notes(cells: list[ScoredCell]) -> Iterator[str]:
    """Say for each cell with labels how many there are, and how many reverse a verdict."""
    for cell in cells:
        if LABELS not in rules_of([cell]):
            continue
        base_rule = cell.info.rule
        labelled = [answer for answer in cell.answers if _has_label(answer, base_rule)]
        n_labelled = len(labelled)
        n_reversed = 0
        for answer in labelled:
            correct_by_label = answer.verdicts[LABELS].correct
            correct_by_rule = answer.verdicts[base_rule].correct
            if correct_by_rule is not None and correct_by_rule != correct_by_label:
                n_reversed += 1
        note = (
            f"{cell.name}: {n_labelled:,} of {counted(len(cell.answers), 'answer')} have a "
            f"person's label, and {n_reversed:,} of those labels disagree with the grading rule."
        )
        if _has_rule(cell):
            note += f" Answers without a label are graded by {base_rule}."
        if not cell.info.uses_labels:
            note += " The main tables ignore the labels, as --grading asks."
        yield note


def _has_label(answer: StoredAnswer, base_rule: str) -> bool:
    """Return whether a person has labelled the answer.

    Without a label, the verdict under `LABELS` is that of `base_rule`. With a label, the two differ
    at least in the field `by`, which names the label's file.
    """
    return answer.verdicts[LABELS] != answer.verdicts[base_rule]


def _has_rule(cell: ScoredCell) -> bool:
    """Return whether there is a rule that grades the cell's answers.

    A built-in task is graded by its first metric that is 0 or 1 on every item. If no such metric
    has been found, `cell.info.rule` is the placeholder `FIRST_METRIC_RULE`.
    """
    return cell.info.rule != FIRST_METRIC_RULE


def _task_verdict_notes(facts_of: dict[ScoredCell, RunFacts]) -> Iterator[str]:
    """Say which metric of a built-in task gives the verdicts, and which answers have no verdict.

    Cells whose results use labels are skipped, since `_label_notes` says how those are graded.
    """
    cells = [cell for cell in facts_of if not cell.info.uses_labels]
    cells_with_rule = [cell for cell in cells if _has_rule(cell)]
    for rule, rule_cells in group_by(cells_with_rule, lambda cell: cell.info.rule).items():
        tasks = truncate_text(join_with_and(dict.fromkeys(cell.task for cell in rule_cells)))
        yield f"An answer to {tasks} counts as right by the task's own {rule}."
    for cell in cells:
        n_ungraded = int((cell.status == UNGRADED).sum())
        stored_cell = facts_of[cell].cell
        # The task's own grading stores its metrics' values. If they are stored and there is still
        # no rule, then no metric is 0 or 1 on every item.
        has_no_binary_metric = not _has_rule(cell) and stored_cell.records(TASK_VERDICTS_KIND)
        if has_no_binary_metric:
            yield f"{cell.name} has no AUROC: {NO_BINARY_METRIC_MESSAGE}"
        elif n_ungraded:
            yield (
                f"{cell.name}: {counted(n_ungraded, 'answer')} have no verdict, since the task "
                "grades them only when lm_eval ends. Run the same command again, without "
                "--predict_only."
            )


def agreement_tables(cells: list[ScoredCell]) -> list[ReportTable]:
    """Return a table of how often each pair of rules agrees, or no table if there is no pair."""
    rows = []
    for cell in cells:
        for agreement in agreements(cell):
            rows.append(
                [
                    cell.model,
                    cell.task,
                    cell.seed,
                    agreement.first,
                    agreement.second,
                    f"{agreement.n:,}",
                    percent(1 - agreement.differing / agreement.n),
                    f"{agreement.only_first:,}",
                    f"{agreement.only_second:,}",
                    f"{agreement.n_graded_by_one_rule:,}",
                ]
            )
    header = ["Model", "Task", "Seed", "First rule", "Second rule", "Answers", "Agreement"]
    header += ["Right only by the first", "Right only by the second", "Only one finds an answer"]
    return [ReportTable("Agreement", header, rows, text_columns=5)] if rows else []


def dispute_tables(cells: list[ScoredCell]) -> list[ReportTable]:
    """Return a table with a sample of the answers on which rules differ, or no table if none do."""
    disputes = []
    for cell in cells:
        disputes += [(cell, answer) for answer in cell.answers if is_disputed(answer)]
    if not disputes:
        return []
    rules = rules_of(cells)
    step = math.ceil(len(disputes) / MOST_DISPUTES)
    evenly_spread_sample = disputes[::step]
    rows = []
    for cell, answer in evenly_spread_sample:
        question, golds, answer_text = answer.texts
        texts = [f"{cell.name}, {answer.item.id}", question, golds, answer_text]
        row = [TableEntry(truncate_text(text)) for text in texts]
        for rule in rules:
            verdict = answer.verdicts.get(rule, Verdict.none(UNGRADED))
            row.append(TableEntry(_VERDICT_WORDS[verdict.correct], detail=verdict.reason))
        rows.append(row)
    header = ["Item", "Question", "Reference answer", "Answer", *rules]
    caption = f"{len(rows):,} of {len(disputes):,}, evenly spread. disputes.csv has them all."
    title = "Answers on which the rules differ"
    return [ReportTable(title, header, rows, caption, text_columns=len(header), folded=True)]
