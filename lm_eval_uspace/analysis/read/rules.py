"""Decide which rule grades each task. Results under different rules cannot be compared.

All of our tasks share one rule. A built-in task is graded by one of its lm-eval metrics, such as
`exact_match`. Its runs and logs all get the same rule, if they have one in common. A *log* is a
file of answers that lm-eval wrote with `--log_samples`.

If a built-in task's rule is the judge, a metric still grades first. The judge then regrades a run's
answers that the metric has not found correct. A log is always graded by a metric alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lm_eval_uspace.data.logs import SampleLog
from lm_eval_uspace.grading.grader import Grader, choose_metric, split_grading, usable_metrics
from lm_eval_uspace.grading.rules import DEFAULT_RULE, JUDGE, RULES
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore


@dataclass(frozen=True)
class RuleChoice:
    """The grading rules for one answer table, and the graders that apply them."""

    store: VerdictStore
    asked: str | None
    """The value of `--grading`, or None if it was not given.

    Without `--grading`, a person's label overrules the rule. If the value names a rule, such as
    `careful`, labels are used only if it has the suffix "+labels", as in `careful+labels`.
    """
    our_rule: str
    """The rule for our own tasks."""
    explanation: str
    """A phrase such as "the careful rule, as --grading asks". Empty if no run has our tasks."""
    task_rules: dict[str, str]
    """The default rule for each built-in task: the name of a metric, or `JUDGE`.

    It replaces the rules that the task's runs recorded. A task is absent if its runs and logs have
    no rule in common.
    """

    def grader(self, parts: Sequence[Cell]) -> Grader:
        """Return the grader for one cell. It has several `parts` if it spans several folders."""
        if parts[0].items.is_builtin:
            recorded_rule = parts[0].grading
            default_rule = self.task_rules.get(parts[0].task, recorded_rule)
            # A `Grader` reads its default rule from the cell's `grading`. `asked` can override it.
            parts_with_rule = [replace(part, grading=default_rule) for part in parts]
            return Grader(parts_with_rule, self.store, self.asked)
        # Act as if `--grading` had named `our_rule`, and keep the user's choice about labels.
        _, labels_overrule = split_grading(self.asked)
        grading = f"{self.our_rule}+{LABELS}" if labels_overrule else self.our_rule
        return Grader(parts, self.store, grading)

    def metric_for_log(self, log: SampleLog) -> str | None:
        """Return the metric that grades a log, or None if the log has no binary (0/1) metric."""
        named, _ = split_grading(self.asked)
        preferences = (named, self.task_rules.get(log.task))  # The first usable one is chosen.
        return choose_metric(usable_metrics(log.metrics), *preferences)


def choose_rules(
    cells: Sequence[Cell],
    logs: Sequence[SampleLog],
    store: VerdictStore,
    asked: str | None,
    gate_rules: Sequence[str] = (),
    notes: list[str] | None = None,
) -> RuleChoice:
    """Choose the rules for some stored cells and logs.

    Args:
        cells, logs: The inputs of one answer table.
        store: The stored verdicts and labels.
        asked: The value of `--grading`. A rule that it names is used wherever it applies.
        gate_rules: If a stored gate is being applied, the rules that graded its calibration data.
            They take priority over the rules that the runs recorded.
        notes: If given, a sentence is appended to this list for each built-in task whose runs
            recorded different metrics.
    """
    named, _ = split_grading(asked)  # The rule's name without any "+labels", or None.
    # `cell.grading` is the rule that was recorded when the cell was run.
    recorded_rules = {cell.grading for cell in cells if not cell.items.is_builtin}
    # `RULES` are the rules for our tasks, so this drops the metrics of built-in tasks.
    our_gate_rules = [rule for rule in gate_rules if rule in RULES]
    if named in RULES:
        our_rule, why = str(named), "as --grading asks"
    elif our_gate_rules:
        our_rule, why = our_gate_rules[0], "as the gate was made"
    elif len(recorded_rules) == 1:
        our_rule, why = next(iter(recorded_rules)), "as the runs recorded"
    else:
        # Either the runs disagree, or no run has one of our tasks, so that no rule is needed.
        our_rule = DEFAULT_RULE
        why = "since the runs recorded different rules; --grading chooses"
    explanation = f"the {our_rule} rule, {why}" if recorded_rules else ""

    # `usable[task]` holds one list of binary metrics for each cell or log of a built-in task.
    # `preferred[task]` collects the rule that each cell or log would get if it were read alone.
    usable: dict[str, list[list[str]]] = defaultdict(list)
    preferred: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        if not cell.items.is_builtin:
            continue
        grader = Grader([cell], store)
        metrics = grader.rules  # For a built-in task, these are only its binary metrics, if any.
        if metrics:
            usable[cell.task].append(metrics)
            preferred[cell.task].add(grader.rule)  # One of `metrics`, or `JUDGE`.
    for log in logs:
        metrics = usable_metrics(log.metrics)
        if metrics:
            usable[log.task].append(metrics)
            preferred[log.task].add(metrics[0])

    task_rules = {}
    for task, metric_lists in usable.items():
        # The metrics that can grade every cell and log of the task.
        shared = [name for name in metric_lists[0] if all(name in each for each in metric_lists)]
        requested_metrics = [rule for rule in (named, *gate_rules) if rule in shared]
        if requested_metrics:
            task_rules[task] = str(requested_metrics[0])
        elif JUDGE in gate_rules:
            # The gate was made from the judge's verdicts, so these answers need the judge too.
            task_rules[task] = JUDGE
        elif len(preferred[task]) == 1:  # All cells and logs prefer the same rule.
            task_rules[task] = next(iter(preferred[task]))
        elif shared:
            task_rules[task] = shared[0]
            metric_grades_alone = named != JUDGE
            if notes is not None and metric_grades_alone:
                notes.append(
                    f"The runs of {task} recorded different metrics. To be comparable, all are "
                    f"graded by {shared[0]} here. --grading chooses another."
                )
    return RuleChoice(store, asked, our_rule, explanation, task_rules)
